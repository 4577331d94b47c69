//! The client side of a link.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use axum::http::header;
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kuntur_client::{CONNECT_TIMEOUT, UNREACHABLE_HINT, tls};
use kuntur_protocol::membership::parse_host;
use kuntur_protocol::{ApiError, DaemonAddress};
use nix::sys::socket::{setsockopt, sockopt};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_util::either::Either;

use super::{
    FAST_HEARTBEAT_HEADER, Heartbeat, MAX_FRAME_BYTES, NotificationHandler, Socket, WireMessage, create_socket_config,
    keep_binary_frames, run_link, version,
};

const INITIAL_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(INITIAL_BACKOFF).with_max_delay(MAX_BACKOFF).without_max_times();
/// With its default retransmission back-off, TCP takes minutes to recover after a network partition.
const TCP_USER_TIMEOUT_MILLISECONDS: u32 = 15_000;

/// Keeps a link to `peer` open, and reconnects after every failure, until the future is dropped. `get_addresses`
/// returns the peer's candidate addresses, of which at most one accepts the link.
pub async fn maintain_link<In: WireMessage, Out: WireMessage>(
    peer: String,
    get_addresses: impl Fn() -> Vec<DaemonAddress>,
    path: &str,
    deliver: impl NotificationHandler<In, Out>,
) {
    maintain_link_and_report(peer, get_addresses, path, deliver, |_| ()).await;
}

/// Like [`maintain_link`], and calls `report_error` for each failed attempt once it has been disconnected for
/// `CONNECT_TIMEOUT`.
pub async fn maintain_link_and_report<In: WireMessage, Out: WireMessage>(
    peer: String,
    get_addresses: impl Fn() -> Vec<DaemonAddress>,
    path: &str,
    deliver: impl NotificationHandler<In, Out>,
    report_error: impl Fn(&str),
) {
    let mut backoff = BACKOFF.build();
    let mut last_logged_error = None;
    let mut last_connected_at = Instant::now();
    loop {
        let addresses = get_addresses();
        // If there is a standby, a frozen or partitioned leader must be detected quickly.
        let has_standby = addresses.len() > 1;
        match connect_to_any(&addresses, path, has_standby).await {
            Ok(socket) => {
                if last_logged_error.take().is_some() {
                    tracing::info!("reconnected to {peer}");
                }
                let opened_at = Instant::now();
                let heartbeat = if has_standby { Heartbeat::SHORT_TIMEOUT } else { Heartbeat::DEFAULT };
                run_link(socket, peer.clone(), None, heartbeat, deliver.clone()).await;
                // A link that closes immediately counts as a failed attempt.
                if opened_at.elapsed() > MAX_BACKOFF {
                    backoff = BACKOFF.build();
                }
                last_connected_at = Instant::now();
            }
            Err(reasons) if !reasons.is_empty() && last_connected_at.elapsed() >= MAX_BACKOFF => {
                if last_connected_at.elapsed() >= CONNECT_TIMEOUT {
                    report_error(&reasons);
                }
                if last_logged_error.as_ref() != Some(&reasons) {
                    tracing::warn!(
                        "cannot connect to {peer}, and will keep trying: {}",
                        last_logged_error.insert(reasons)
                    );
                }
            }
            Err(_) => {}
        }
        sleep(backoff.next().unwrap_or(MAX_BACKOFF)).await;
    }
}

/// Tries all `addresses` concurrently, so that an unresponsive one causes no delay. The error lists the
/// failure at each address.
async fn connect_to_any(
    addresses: &[DaemonAddress],
    path: &str,
    wants_fast_heartbeat: bool,
) -> Result<impl Socket + use<>, String> {
    let attempt = async |daemon: &DaemonAddress| {
        let connected = timeout(CONNECT_TIMEOUT, connect(daemon, path, wants_fast_heartbeat)).await;
        connected
            .unwrap_or_else(|_| Err(anyhow!("the connection timed out; {UNREACHABLE_HINT}")))
            .map_err(|error| format!("at {}, {error:#}", daemon.address))
    };
    let mut attempts = FuturesUnordered::new();
    for daemon in addresses {
        attempts.push(attempt(daemon));
    }
    let mut reasons = Vec::new();
    let mut time_limit = CONNECT_TIMEOUT * 2;
    while let Ok(Some(outcome)) = timeout(time_limit, attempts.next()).await {
        match outcome {
            Ok(socket) => return Ok(socket),
            // A manager that rejected the link may become the leader before an unresponsive one times out.
            Err(reason) => {
                reasons.push(reason);
                time_limit = MAX_BACKOFF * 2;
            }
        }
    }
    reasons.sort();
    Err(reasons.join("; "))
}

async fn connect(daemon: &DaemonAddress, path: &str, wants_fast_heartbeat: bool) -> Result<impl Socket + use<>> {
    let mut request = format!("ws://{}{path}", daemon.address).into_client_request()?;
    request.headers_mut().insert(header::AUTHORIZATION, format!("Bearer {}", daemon.token).parse()?);
    request.headers_mut().extend(wants_fast_heartbeat.then(|| (FAST_HEARTBEAT_HEADER, 1.into())));
    version::add_headers(request.headers_mut());

    let tcp_stream =
        TcpStream::connect(&daemon.address).await.map_err(|error| anyhow!("{error}; {UNREACHABLE_HINT}"))?;
    tcp_stream.set_nodelay(true)?;
    let stream = match daemon.pin {
        Some(_) => {
            setsockopt(&tcp_stream, sockopt::TcpUserTimeout, &TCP_USER_TIMEOUT_MILLISECONDS)?;
            let name = ServerName::try_from(parse_host(&daemon.address).to_owned())?;
            Either::Left(
                TlsConnector::from(std::sync::Arc::new(tls::build_client_config(daemon.pin)))
                    .connect(name, tcp_stream)
                    .await?,
            )
        }
        None => Either::Right(tcp_stream),
    };

    let config = Some(create_socket_config(MAX_FRAME_BYTES));
    let (socket, response) =
        tokio_tungstenite::client_async_with_config(request, stream, config).await.map_err(convert_handshake_error)?;
    version::check_headers(response.headers(), "that daemon", "this one").map_err(anyhow::Error::msg)?;
    Ok(keep_binary_frames(socket))
}

/// Converts a rejected WebSocket handshake to the daemon's `ApiError`.
fn convert_handshake_error(error: tungstenite::Error) -> anyhow::Error {
    let tungstenite::Error::Http(response) = error else { return error.into() };
    ApiError::from_response(
        response.status(),
        String::from_utf8_lossy(response.body().as_deref().unwrap_or_default()).into(),
    )
    .into()
}
