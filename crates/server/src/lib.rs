//! The runtime that the daemons share: the HTTP server, authentication, WebSocket links, TLS, metrics and SQLite.

mod ad_stream;
mod audit;
mod authenticator;
pub mod database;
mod dedicated_thread;
mod error_response;
pub mod link;
mod listener;
pub mod metrics;
mod openapi;
mod rate_limiter;
mod routes;
mod streaming;
mod thread_pool;
mod timer;
pub mod tls;
pub mod x509;

pub use ad_stream::{AdSink, AdStream, stream_ads};
pub use audit::AuditLog;
pub use authenticator::{Authenticator, Caller, TokenPolicy};
pub use axum::body::Body;
pub use dedicated_thread::run_on_dedicated_thread;
pub use listener::{Server, raise_open_file_limit};
pub use routes::{AccessRule, Routes};
pub use streaming::{consume_stream, produce_stream};
pub use thread_pool::run_on_thread;
pub use timer::sleep_until_deadline;
