//! The errors of [`Client`](crate::Client).

use std::path::PathBuf;
use std::time::Duration;

use kuntur_protocol::{ApiError, Daemon};

use crate::UNREACHABLE_HINT;

/// Why a request failed. Each message is complete: it includes the underlying causes.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no pool is running in {} (it has no {daemon}). Start one with `kuntur pool`, or set KUNTUR_DIR to the \
         directory of a running pool",
        directory.display()
    )]
    NotRunning { directory: PathBuf, daemon: Daemon },
    #[error(
        "you have no user's token, and this host has no schedd that can authenticate you; run this on the manager, \
         or run `kuntur invite user {user}` or `kuntur invite admin {user}` there, and its output here"
    )]
    NoCredential { user: String },
    /// A file in the pool directory cannot be used.
    #[error("{0:#}")]
    PoolDir(anyhow::Error),
    #[error("request body for {path} is {} MiB, which exceeds the limit of {} MiB", bytes >> 20, max_bytes >> 20)]
    RequestTooLarge { path: &'static str, bytes: usize, max_bytes: usize },
    /// The connection failed before a response arrived.
    #[error("the {daemon} {}: {cause:#}", describe_no_response(address.as_deref()))]
    Unreachable {
        daemon: Daemon,
        /// `None` for the local Unix socket.
        address: Option<String>,
        /// False if no connection was made, so that the request certainly had no effect.
        was_sent: bool,
        cause: anyhow::Error,
    },
    /// The response is truncated or malformed.
    #[error("cannot read the {daemon}'s response: {cause:#}")]
    InvalidResponse { daemon: Daemon, cause: anyhow::Error },
    /// The daemon failed after it had started to send a query's results.
    #[error("{0}")]
    QueryFailed(String),
    /// See [`with_timeout`].
    #[error("a daemon did not respond within {} s", .0.as_secs())]
    Timeout(Duration),
    /// The daemon responded with an error.
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl ClientError {
    /// Returns true if the request got no complete response from a daemon.
    pub fn is_unavailable(&self) -> bool {
        use ClientError::*;
        matches!(
            self,
            NotRunning { .. } | NoCredential { .. } | Unreachable { .. } | InvalidResponse { .. } | Timeout(_)
        )
    }

    pub(crate) fn invalid_response(daemon: Daemon, cause: impl Into<anyhow::Error>) -> ClientError {
        ClientError::InvalidResponse { daemon, cause: cause.into() }
    }
}

fn describe_no_response(address: Option<&str>) -> String {
    match address {
        Some(address) => format!("at {address} did not respond ({UNREACHABLE_HINT})"),
        None => "on this host did not respond (check that it is running)".to_owned(),
    }
}

/// Cancels `request` with [`ClientError::Timeout`] if it takes longer than `timeout`.
pub async fn with_timeout<T>(
    timeout: Duration,
    request: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, ClientError> {
    tokio::time::timeout(timeout, request).await.unwrap_or(Err(ClientError::Timeout(timeout)))
}
