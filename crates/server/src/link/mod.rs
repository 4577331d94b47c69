//! A link between two daemons: a WebSocket whose frames are JSON arrays of messages.
//!
//! Each link's task sends [`LinkNotification`]s to the daemon's event loop. There, [`Links`] converts them to the
//! [`LinkEvent`]s that the state machine handles, and routes its outgoing messages.

mod connect;
mod version;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::HeaderName;
use axum::response::Response;
pub use connect::{maintain_link, maintain_link_and_report};
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt, future};
use hyper_util::rt::TokioIo;
use kuntur_protocol::ApiError;
use kuntur_protocol::credentials::{Credential, Role};
use kuntur_protocol::messages::LinkEvent;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{self, Message, WebSocketConfig};

use crate::{Authenticator, Caller};

/// Large enough for a schedd's update with several million distinct requests.
const MAX_FRAME_BYTES: usize = 1 << 30;
const MAX_MACHINE_FRAME_BYTES: usize = 64 << 20;
/// No further message is batched into a frame of this size. It is small, because both ends of a link keep a buffer as
/// large as its largest frame.
const BATCH_THRESHOLD_BYTES: usize = 4 << 10;
/// The header with which a client requests [`Heartbeat::FAST`].
const FAST_HEARTBEAT_HEADER: HeaderName = HeaderName::from_static("kuntur-fast-heartbeat");
/// The library clears its read buffer before each read, so a large one costs time and memory on every link.
const READ_BUFFER_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
struct Heartbeat {
    /// An idle endpoint sends an empty frame at this interval.
    interval: Duration,
    /// The link is closed if no frame arrives for this long.
    read_timeout: Duration,
}

impl Heartbeat {
    const DEFAULT: Heartbeat = Heartbeat { interval: Duration::from_secs(20), read_timeout: Duration::from_secs(90) };
    const FAST: Heartbeat = Heartbeat { interval: Duration::from_secs(2), ..Heartbeat::DEFAULT };
    const SHORT_TIMEOUT: Heartbeat = Heartbeat { read_timeout: Duration::from_secs(6), ..Heartbeat::DEFAULT };
}

pub trait WireMessage: Serialize + DeserializeOwned + Send + 'static {}
impl<T: Serialize + DeserializeOwned + Send + 'static> WireMessage for T {}

/// A callback that forwards a notification to a daemon's event loop.
pub trait NotificationHandler<In, Out>: Fn(LinkNotification<In, Out>) + Clone + Send + Sync + 'static {}
impl<In, Out, F: Fn(LinkNotification<In, Out>) + Clone + Send + Sync + 'static> NotificationHandler<In, Out> for F {}

/// A message or state change from one link's task.
pub struct LinkNotification<In, Out> {
    peer: String,
    link_id: u64,
    update: LinkUpdate<In, Out>,
}

impl<In, Out> LinkNotification<In, Out> {
    pub fn is_message(&self) -> bool {
        matches!(self.update, LinkUpdate::Received(_))
    }
}

enum LinkUpdate<In, Out> {
    Opened(mpsc::UnboundedSender<Out>, Option<Credential>),
    Received(In),
    Closed,
}

/// The open link with each peer.
pub struct Links<Out>(HashMap<String, Link<Out>>);

struct Link<Out> {
    id: u64,
    sender: mpsc::UnboundedSender<Out>,
    /// The peer's credential, if the peer opened the link.
    credential: Option<Credential>,
}

impl<Out> Default for Links<Out> {
    fn default() -> Links<Out> {
        Links(HashMap::new())
    }
}

impl<Out> Links<Out> {
    /// Updates the set of open links, and returns the peer and its event. Returns `None` if the link has been replaced.
    pub fn handle_notification<In>(
        &mut self,
        LinkNotification { peer, link_id, update }: LinkNotification<In, Out>,
    ) -> Option<(String, LinkEvent<In>)> {
        let event = match update {
            LinkUpdate::Opened(sender, credential) => {
                self.0.insert(peer.clone(), Link { id: link_id, sender, credential });
                LinkEvent::Opened
            }
            _ if self.0.get(&peer)?.id != link_id => return None,
            LinkUpdate::Received(message) => LinkEvent::Received(message),
            LinkUpdate::Closed => {
                self.0.remove(&peer);
                LinkEvent::Closed
            }
        };
        Some((peer, event))
    }

    /// Returns the sender of the current link with `peer`. Use it for a deferred message, which must not be sent on a
    /// later link.
    pub fn get_sender(&self, peer: &str) -> Option<&mpsc::UnboundedSender<Out>> {
        self.0.get(peer).map(|link| &link.sender)
    }

    pub fn get_credential(&self, peer: &str) -> Option<&Credential> {
        self.0.get(peer)?.credential.as_ref()
    }

    /// Returns the credentials of all peers that opened their links.
    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.0.values().filter_map(|link| link.credential.as_ref())
    }

    /// Closes the link after its queued messages have been written. A `Closed` event follows.
    pub fn close(&mut self, peer: &str) {
        if let Some(link) = self.0.get_mut(peer) {
            link.sender = mpsc::unbounded_channel().0;
        }
    }

    /// Drops `message` if no link with `peer` is open. Delivery is not guaranteed on an open link either.
    pub fn send(&self, peer: &str, message: Out) {
        if let Some(sender) = self.get_sender(peer) {
            drop(sender.send(message));
        }
    }
}

/// A bidirectional stream of binary frames.
trait Socket: Stream<Item = Result<Bytes>> + Sink<Bytes, Error = anyhow::Error> + Send {}
impl<T: Stream<Item = Result<Bytes>> + Sink<Bytes, Error = anyhow::Error> + Send> Socket for T {}

/// Accepts a WebSocket upgrade. The link is closed when the caller's token is revoked.
pub(super) fn accept_link<In: WireMessage, Out: WireMessage>(
    mut request: Request,
    caller: Caller,
    authenticator: Authenticator,
    deliver: impl NotificationHandler<In, Out>,
) -> Result<Response, ApiError> {
    let mut response = create_response_with_body(&request, Body::empty)
        .map_err(|error| ApiError::BadRequest(format!("the request is not a WebSocket handshake: {error}")))?;
    let peer = format!("{} {}", caller.role, caller.name);
    version::check_headers(request.headers(), &peer, "the daemon that it connects to").map_err(ApiError::Forbidden)?;
    version::add_headers(response.headers_mut());
    let max_frame_bytes = if caller.role == Role::Machine { MAX_MACHINE_FRAME_BYTES } else { MAX_FRAME_BYTES };
    let heartbeat =
        if request.headers().contains_key(FAST_HEARTBEAT_HEADER) { Heartbeat::FAST } else { Heartbeat::DEFAULT };
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let Ok(connection) = upgrade.await else { return };
        let config = Some(create_socket_config(max_frame_bytes));
        let socket = WebSocketStream::from_raw_socket(TokioIo::new(connection), protocol::Role::Server, config).await;
        let socket = keep_binary_frames(socket);
        tokio::select! {
            () = run_link(socket, caller.name.clone(), Some(caller.credential.clone()), heartbeat, deliver) => {}
            reason = authenticator.wait_until_revoked(&caller.credential) => {
                tracing::debug!("the link with {} is closed: {reason}", caller.name);
            }
        }
    });
    Ok(response)
}

fn create_socket_config(max_frame_bytes: usize) -> WebSocketConfig {
    let limit = Some(max_frame_bytes);
    WebSocketConfig::default().max_message_size(limit).max_frame_size(limit).read_buffer_size(READ_BUFFER_BYTES)
}

fn keep_binary_frames(socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin + Send>) -> impl Socket {
    let get_bytes = |frame: Message| future::ok(frame.is_binary().then(|| frame.into_data()));
    socket.with(|frame| future::ok(Message::Binary(frame))).try_filter_map(get_bytes).err_into()
}

/// Sends a link's notifications, and `Closed` on drop, so that a cancelled task also reports it.
struct Reporter<In, Out, D: NotificationHandler<In, Out>> {
    peer: String,
    link_id: u64,
    deliver: D,
    messages: std::marker::PhantomData<fn(In, Out)>,
}

impl<In, Out, D: NotificationHandler<In, Out>> Reporter<In, Out, D> {
    fn report(&self, update: LinkUpdate<In, Out>) {
        (self.deliver)(LinkNotification { peer: self.peer.clone(), link_id: self.link_id, update });
    }
}

impl<In, Out, D: NotificationHandler<In, Out>> Drop for Reporter<In, Out, D> {
    fn drop(&mut self) {
        self.report(LinkUpdate::Closed);
    }
}

async fn run_link<In: WireMessage, Out: WireMessage>(
    socket: impl Socket,
    peer: String,
    credential: Option<Credential>,
    heartbeat: Heartbeat,
    deliver: impl NotificationHandler<In, Out>,
) {
    static NEXT_LINK_ID: AtomicU64 = AtomicU64::new(0);
    let link_id = NEXT_LINK_ID.fetch_add(1, Ordering::Relaxed);
    let reporter = Reporter { peer, link_id, deliver, messages: std::marker::PhantomData };
    let (sender, outgoing) = mpsc::unbounded_channel();
    reporter.report(LinkUpdate::Opened(sender, credential));
    let (sink, stream) = socket.split();
    let report_message = |message| reporter.report(LinkUpdate::Received(message));
    let result = tokio::select! {
        result = write_frames(sink, outgoing, heartbeat.interval) => result,
        result = read_frames(stream, heartbeat.read_timeout, report_message) => result,
    };
    if let Err(error) = result {
        tracing::debug!("the link with {} closed: {error:#}", reporter.peer);
    }
}

async fn write_frames<Out: WireMessage>(
    sink: impl Sink<Bytes, Error = anyhow::Error>,
    mut outgoing: mpsc::UnboundedReceiver<Out>,
    interval: Duration,
) -> Result<()> {
    let mut sink = std::pin::pin!(sink);
    loop {
        let mut next = match timeout(interval, outgoing.recv()).await {
            Ok(None) => return sink.close().await,
            received => received.unwrap_or_default(),
        };
        let mut frame = b"[".to_vec();
        while let Some(message) = next {
            serde_json::to_writer(&mut frame, &message)?;
            next = if frame.len() < BATCH_THRESHOLD_BYTES { outgoing.try_recv().ok() } else { None };
            if next.is_some() {
                frame.push(b',');
            }
        }
        frame.push(b']');
        sink.send(frame.into()).await?;
    }
}

async fn read_frames<In: WireMessage>(
    stream: impl Stream<Item = Result<Bytes>>,
    read_timeout: Duration,
    receive: impl Fn(In),
) -> Result<()> {
    let mut stream = std::pin::pin!(stream);
    while let Some(frame) =
        timeout(read_timeout, stream.try_next()).await.context("timed out waiting for a frame")??
    {
        let batch: Vec<In> = serde_json::from_slice(&frame)
            .inspect_err(|error| tracing::warn!("cannot parse a message from a peer: {error}"))?;
        for message in batch {
            receive(message);
        }
    }
    Ok(())
}
