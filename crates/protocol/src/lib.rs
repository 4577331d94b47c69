//! The wire types of Kuntur's daemons and clients. It performs no network I/O.
//!
//! - [`messages`]: the WebSocket messages between daemons.
//! - [`api`]: the HTTP requests of clients, and [`ad_stream`], the encoding of their query results.
//! - [`transfer`]: a startd's requests for a run's files.
//! - [`credentials`]: tokens and match tickets. [`membership`]: how a host joins a shared pool.

pub mod ad_stream;
mod address;
pub mod api;
mod api_error;
pub mod credentials;
mod jwt;
pub mod membership;
pub mod messages;
pub mod transfer;

pub use address::{CertificatePin, Daemon, DaemonAddress};
pub use api_error::ApiError;
