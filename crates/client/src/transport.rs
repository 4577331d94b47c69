//! The HTTP transport to a daemon.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kuntur_protocol::transfer::{REQUEST_HEADER, StreamingEndpoint};
use kuntur_protocol::{CertificatePin, DaemonAddress};
use reqwest::{ClientBuilder, RequestBuilder};

use crate::tls;

/// The timeout for the TCP connection and the TLS handshake.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub const UNREACHABLE_HINT: &str =
    "check that it is running, that its port is open, and that NETWORK_HOSTNAME on its host is correct";

/// How long a server waits for the TLS handshake and for each request's headers. Clients close idle connections sooner.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A pool of keep-alive connections, with one HTTP client for each pin.
#[derive(Clone, Default)]
pub struct HttpTransport(Arc<Mutex<HashMap<Option<CertificatePin>, reqwest::Client>>>);

impl HttpTransport {
    pub fn build_request(&self, daemon: &DaemonAddress, path: &str) -> RequestBuilder {
        let mut clients = self.0.lock().expect("nothing panics while it is held");
        let client = clients.entry(daemon.pin).or_insert_with(|| build_client(reqwest::Client::builder(), daemon.pin));
        let scheme = if daemon.pin.is_some() { "https" } else { "http" };
        client.post(format!("{scheme}://{}{path}", daemon.address)).bearer_auth(&daemon.token)
    }

    pub async fn post<E: StreamingEndpoint>(
        &self,
        daemon: &DaemonAddress,
        request: &E,
        body: reqwest::Body,
    ) -> reqwest::Result<reqwest::Response> {
        let text = serde_json::to_string(request).expect("plain data");
        self.build_request(daemon, E::PATH).header(REQUEST_HEADER, text).body(body).send().await
    }
}

/// Builds a client for a Unix socket, on which the server authenticates callers by `SO_PEERCRED`.
pub(super) fn build_unix_socket_client(socket: &Path) -> reqwest::Client {
    build_client(reqwest::Client::builder().unix_socket(socket), None)
}

/// Proxies and redirects are disabled, because they would receive the token.
fn build_client(builder: ClientBuilder, pin: Option<CertificatePin>) -> reqwest::Client {
    let direct = builder.no_proxy().redirect(reqwest::redirect::Policy::none());
    let with_timeouts = direct.connect_timeout(CONNECT_TIMEOUT).tcp_user_timeout(Duration::from_secs(300));
    let client = with_timeouts
        .pool_idle_timeout(IDLE_TIMEOUT / 3)
        .tls_backend_preconfigured(tls::build_client_config(pin))
        .build();
    client.expect("these settings are valid")
}
