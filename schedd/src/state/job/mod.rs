//! Changes to one job: status transitions, the result of a run, and user actions.

pub mod accounting;
mod actions;
pub mod completion;
pub mod derived;
pub mod edits;
pub mod expansion;
mod pool_records;
mod release_warnings;
pub mod transitions;
pub mod usage;
