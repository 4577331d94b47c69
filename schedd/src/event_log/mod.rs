//! Writes job event logs durably and exactly once. [`kuntur_model::event_log`] defines the format.

mod append;
mod owner_logs;
mod pool_files;
mod record;
mod writer;

pub use append::{Append, WriteOutcome, append_text};
pub(crate) use pool_files::{PoolFiles, Rotation};
pub use record::Record;
pub(crate) use writer::{EventLogWriter, WriterReport};
