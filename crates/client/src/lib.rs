//! The client library: everything that a user's program does with a pool.
//!
//! [`Client`] calls the daemons' HTTP API. [`PoolDir`] holds a pool's addresses and credentials on this host.
//! [`submit`] queues the jobs of a submit file, [`watch`] waits for them, and [`event_log`] reads their events.

mod ad_stream;
mod connection;
mod error;
pub mod event_log;
mod pool_dir;
pub mod submit;
pub mod tls;
mod transport;
pub mod watch;

pub use connection::Client;
pub use error::{ClientError, with_timeout};
pub use kuntur_protocol::{ApiError, api};
pub use pool_dir::{DaemonLock, PoolDir, STARTUP_POLL_INTERVAL};
pub use transport::{CONNECT_TIMEOUT, HttpTransport, IDLE_TIMEOUT, UNREACHABLE_HINT};
