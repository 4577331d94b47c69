//! Offline use of the matchmaker. Nothing here runs inside a live cycle.
//!
//! - [`Snapshot`] runs one cycle on ads from files or from a running pool.
//! - [`explain`] reports why a job is pending and why a slot is idle.
//! - [`RebalancePlan`] lists the running jobs to move.
//! - [`replay`] runs a recorded workload through the matchmaker and the accountant, on a simulated clock.

pub mod explain;
mod rebalance;
pub mod replay;
mod snapshot;

pub use rebalance::{Move, MoveCandidate, RebalancePlan, SkippedMove, plan_rebalance};
pub use snapshot::{
    BeforeAfter, Comparison, Eviction, NegotiationResult, PriorityTable, Snapshot, SubmitterAllocation,
    SubmitterComparison, split_accounts,
};
