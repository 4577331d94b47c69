//! Read-only access to the queue.

mod groups;
pub mod listing;
mod pagination;
pub mod redaction;
mod schedd_ad;
pub mod selectors;
