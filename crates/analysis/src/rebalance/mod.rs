//! Moves running jobs whose placement is no longer good. It only evicts; the next cycle matches each evicted job like
//! any other.
//!
//! `planner` is a pure function of a snapshot. `live` fetches the snapshot from a pool and executes the plan.

mod dependents;
mod dry_runner;
mod hosts;
mod live;
mod move_limits;
mod planner;
mod running_job;
mod strategies;

use std::borrow::Cow;
use std::fmt;

use kuntur_matchmaker::Strategy;
use kuntur_model::JobId;
use serde::{Serialize, Serializer};

pub use self::live::plan_rebalance;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct RebalancePlan {
    pub moves: Vec<Move>,
    #[serde(rename = "stays")]
    pub skipped: Vec<SkippedMove>,
}

/// A running job that a strategy selected for a move.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MoveCandidate {
    #[serde(serialize_with = "serialize_display")]
    pub job: JobId,
    pub submitter: String,
    /// The static or dynamic slot in which the job runs.
    pub slot: String,
    /// The start time, which distinguishes this run from a later run in the same slot.
    #[serde(skip)]
    pub started: i64,
    #[serde(serialize_with = "serialize_display")]
    pub strategy: Strategy,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Move {
    #[serde(flatten)]
    pub candidate: MoveCandidate,
    /// The static or partitionable slot that a cycle would match now. The slot is not reserved for the job.
    #[serde(rename = "to")]
    pub destination: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SkippedMove {
    #[serde(flatten)]
    pub candidate: MoveCandidate,
    #[serde(rename = "obstacle")]
    pub skip_reason: Cow<'static, str>,
}

/// The reason why a candidate is not moved.
type SkipReason = &'static str;

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Move { candidate: MoveCandidate { job, submitter, slot, strategy, reason, .. }, destination } = self;
        let [submitter, slot, destination] = [submitter, slot, destination].map(|name| name.escape_debug());
        write!(f, "{job} of {submitter} moves from {slot} to {destination} ({strategy}: {reason})")
    }
}

fn serialize_display<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
