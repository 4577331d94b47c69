//! The durable job queue.
//!
//! - [`Schedd`] is the state machine. It takes events and the current time, and returns [`Effects`].
//! - [`serve`] commits the effects to the [`store`], and only then sends messages and writes each [`event_log`].
//! - [`Users`] runs file operations with the privileges of a job's owner.

mod cluster_counter;
pub mod event_log;
mod runtime;
mod state;
pub mod store;
mod users;

pub use cluster_counter::{CLUSTER_COUNTER_FILE, update_cluster_counter};
pub use runtime::{REVOKED_FILE, STORE_FILE, serve};
pub use state::{
    Effects, Event, Listing, Schedd, ScheddIdentity, SubmissionId, SubmissionPhase, check_config, derive_selectors,
};
pub use users::{SPOOL_DIRECTORY, Users};
