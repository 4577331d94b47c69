//! Reads a job event log, which may still be growing. It needs no running pool.

mod parse;
mod reader;
mod tracker;
mod xml;

pub use reader::{LogEntry, LogReader};
pub use tracker::JobTracker;
