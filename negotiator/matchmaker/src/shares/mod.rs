//! Fair share: usage, submitter order, and caps (quotas, ceilings and concurrency limits).

mod check;
mod fair_share;
mod groups;
mod reserved;
mod submitter_queue;
mod transfer;
mod usage_tracker;
mod weight;

pub use check::check_config;
pub use fair_share::compute_fair_shares;
pub use groups::{Group, GroupId};
pub use reserved::{Contention, Demand};
pub use submitter_queue::SubmitterQueue;
pub use transfer::UsageTransfer;
pub use usage_tracker::{Account, AccountId, Cap, Charge, SubmitterPriority, UsageTracker};
pub use weight::Weight;
