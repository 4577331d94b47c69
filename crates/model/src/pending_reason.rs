//! The reasons for which a job is pending, with their codes and messages.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AffinityRule, JobId, Refusal};

/// Why a negotiation cycle did not match a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PendingReason {
    NoMachines,
    /// No slot meets the job's requirements, even in an empty pool.
    NoSlotMatches,
    /// Some slots meet the job's requirements, but their own policy rejects it.
    NotAdmitted,
    /// The matching slots are drained, or in use by their owners.
    OutOfService,
    /// The machines that might match are still probing their container runtimes.
    Probing,
    /// The job needs more than the total of this limit, quota or ceiling.
    TooLargeFor(String),
    /// The job could preempt others, but the pool has reached its eviction rate limit.
    EvictionsPaused,
    /// The matching slots are in use, or were matched to jobs of better priority.
    #[serde(rename = "NoRoom")]
    NoCapacity,
    /// The job would exceed this concurrency limit.
    LimitFull(String),
    /// The job would exceed this group's quota.
    QuotaFull(String),
    /// The job would exceed its submitter's ceiling.
    AtCeiling,
    /// The job's schedd has reached `MAX_JOBS_RUNNING` or its start rate.
    ScheddLimit,
    /// This slot ranks the job above a running job of the same submitter, which is not preempted because its job
    /// priority is higher.
    PriorityAgainstRank(String),
    /// The matching machines have rejected the job, most recently for this reason.
    Refused(#[schemars(with = "String")] Refusal),
    /// The search for a slot exceeded the evaluation budget of one job.
    #[serde(rename = "TooCostly")]
    OverBudget,
    /// Earlier jobs of the submitter used up the submitter's evaluation budget for the cycle.
    #[serde(rename = "BehindCostly")]
    SubmitterOverBudget,
    /// The job's gang or affinity attributes have this error.
    Malformed(String),
    /// There is no free capacity for this many gang members at once.
    #[serde(rename = "GangLacksRoom")]
    NoGangCapacity(u32),
    /// This many gang members would not fit even in an empty pool.
    GangTooLarge(u32),
    /// An affinity rule of the job uses this topology key, which no machine has.
    NoDomains(String),
    /// The job has an affinity for this label, and no job with the label is running.
    #[serde(rename = "NoneLabelled")]
    NoLabelledJob(String),
    /// This rule of the job excludes the best free slot.
    Affinity(Box<AffinityRule>),
    /// This anti-affinity rule of another job excludes the best free slot.
    #[serde(rename = "Shunned")]
    AntiAffinity(Box<AffinityRule>),
    Reserved(Box<ReservationInfo>),
    /// This slot has enough free resources, but is reserved for a larger job.
    ReservedForOther(String),
    /// `NEGOTIATOR_SUBMITTER_CONSTRAINT` is not true for the job's submitter.
    SubmitterExcluded,
}

/// The slots that are reserved for a job until they have enough free resources.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservationInfo {
    pub job: JobId,
    /// The first few of the `count` slots. `count` is 0 if the job lacks only units of a quota, a ceiling or a
    /// concurrency limit.
    pub slots: Vec<String>,
    pub count: usize,
    /// The Unix time by which all blocking jobs must end, if they all have time limits.
    pub start: Option<i64>,
}

impl ReservationInfo {
    pub const MAX_LISTED_SLOTS: usize = 3;
}

impl fmt::Display for ReservationInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count == 0 {
            let units = "units of its quota, ceiling or concurrency limits";
            return write!(f, "job {} has reserved {units}, and starts once enough are free", self.job);
        }
        write!(f, "job {} has reserved {}", self.job, self.slots.join(", "))?;
        if self.count > self.slots.len() {
            write!(f, " and {} more", self.count - self.slots.len())?;
        }
        match self.start.and_then(|start| jiff::Timestamp::from_second(start).ok()) {
            Some(start) => {
                let start = start.to_zoned_datetime(jiff::tz::TimeZone::system());
                write!(f, ", and should start by {}", start.strftime("%F %T %Z"))
            }
            None => f.write_str(", and starts once the jobs there end"),
        }
    }
}

impl PendingReason {
    /// Returns the value of the `WaitingCode` attribute.
    pub fn code(&self) -> &'static str {
        use PendingReason::*;
        match self {
            NoMachines => "no-machines",
            NoSlotMatches => "no-match",
            NotAdmitted => "not-admitted",
            OutOfService => "out-of-service",
            Probing => "probing",
            TooLargeFor(_) => "too-large",
            EvictionsPaused => "evictions-paused",
            NoCapacity => "busy",
            LimitFull(_) => "limit",
            QuotaFull(_) => "quota",
            AtCeiling => "ceiling",
            ScheddLimit => "schedd-limit",
            PriorityAgainstRank(_) => "job-priority",
            Refused(_) => "refused",
            OverBudget | SubmitterOverBudget => "costly",
            Malformed(_) => "malformed",
            NoGangCapacity(_) => "gang",
            GangTooLarge(_) => "gang-too-large",
            NoDomains(_) | NoLabelledJob(_) | Affinity(_) | AntiAffinity(_) => "affinity",
            Reserved(_) => "has-reserved",
            ReservedForOther(_) => "reserved",
            SubmitterExcluded => "excluded",
        }
    }

    /// Returns the reason as the HTTP API has it, where a refusal is a plain string.
    pub fn into_public(self) -> PendingReason {
        match self {
            PendingReason::Refused(refusal) => PendingReason::Refused(refusal.to_string().into()),
            reason => reason,
        }
    }

    /// Returns true if the job would stay pending even if every other job ended, so that later jobs cannot starve it.
    pub fn is_unschedulable(&self) -> bool {
        use PendingReason::*;
        self.is_permanent()
            || matches!(
                self,
                NoMachines
                    | NotAdmitted
                    | SubmitterExcluded
                    | OutOfService
                    | OverBudget
                    | SubmitterOverBudget
                    | Malformed(_)
                    | NoLabelledJob(_)
            )
    }

    /// Returns true if only new machines or a configuration change can make the job schedulable.
    pub fn is_permanent(&self) -> bool {
        matches!(
            self,
            PendingReason::NoSlotMatches
                | PendingReason::TooLargeFor(_)
                | PendingReason::GangTooLarge(_)
                | PendingReason::NoDomains(_)
        )
    }

    /// Returns true if a quota, a ceiling or a concurrency limit has too few free units for the job.
    pub fn is_limit_reached(&self) -> bool {
        matches!(self, PendingReason::LimitFull(_) | PendingReason::QuotaFull(_) | PendingReason::AtCeiling)
    }

    /// Returns true if only a lack of free resources blocks the job.
    pub fn is_lack_of_capacity(&self) -> bool {
        use PendingReason::*;
        matches!(self, NoCapacity | NoGangCapacity(_) | EvictionsPaused | PriorityAgainstRank(_))
    }
}

impl fmt::Display for PendingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            PendingReason::NoSlotMatches => f.write_str("no machine in the pool matches it"),
            PendingReason::SubmitterExcluded => f.write_str("NEGOTIATOR_SUBMITTER_CONSTRAINT excludes its submitter"),
            PendingReason::NoMachines => f.write_str("no machine is connected to the pool"),
            PendingReason::NotAdmitted => {
                f.write_str("the machines that meet its requirements do not admit it, by their START or size")
            }
            PendingReason::OutOfService => {
                f.write_str("the machines that match it are drained or in their owners' use")
            }
            PendingReason::Probing => {
                f.write_str("the machines that might run it are still probing their container runtimes")
            }
            PendingReason::TooLargeFor(limit) => write!(f, "it needs more than all of {limit}"),
            PendingReason::EvictionsPaused => {
                f.write_str("its machines are in use, and the pool has reached its eviction rate limit")
            }
            PendingReason::NoCapacity => f.write_str("the machines that match it are in use"),
            PendingReason::LimitFull(limit) => write!(f, "the concurrency limit {limit} is used up"),
            PendingReason::QuotaFull(group) => write!(f, "it would exceed the quota of {group}"),
            PendingReason::AtCeiling => f.write_str("it would exceed its submitter's ceiling"),
            PendingReason::ScheddLimit => {
                f.write_str("its schedd has reached MAX_JOBS_RUNNING, or JOB_START_COUNT starts in JOB_START_DELAY")
            }
            PendingReason::PriorityAgainstRank(slot) => write!(
                f,
                "{slot} would rather run it than another job of yours, but you gave that one a higher job priority"
            ),
            PendingReason::Refused(reason) => write!(f, "a machine refused it: {reason}"),
            PendingReason::Malformed(error) => write!(f, "its ad is invalid: {error}"),
            // A running gang requests one member as a replacement.
            PendingReason::NoGangCapacity(1) => {
                f.write_str("it needs a slot for one member, and its machines have no free capacity")
            }
            PendingReason::NoGangCapacity(min_size) => {
                write!(f, "its {min_size} members must start together, and its machines have too little free capacity")
            }
            PendingReason::GangTooLarge(min_size) => {
                write!(
                    f,
                    "the machines that match it could not hold its {min_size} members, even if empty; see its machine_count, allocation_rule and anti_affinity"
                )
            }
            PendingReason::NoDomains(topology_key) => {
                write!(f, "its affinity or spread uses the attribute {topology_key}, which no machine has")
            }
            PendingReason::NoLabelledJob(label) => {
                write!(f, "it has an affinity for your jobs labelled {label}, and none is running")
            }
            PendingReason::Affinity(rule) => write!(f, "{rule}, which rules out the free slots"),
            PendingReason::AntiAffinity(rule) => write!(
                f,
                "each {} with free capacity has a job of yours with an anti-affinity for the label {}",
                rule.topology_key, rule.label
            ),
            PendingReason::Reserved(reserved) => reserved.fmt(f),
            PendingReason::ReservedForOther(slot) => write!(
                f,
                "{slot} has free capacity, but is reserved for a larger job; a job can backfill it only if its allowed_execute_duration ends in time"
            ),
            PendingReason::OverBudget => f.write_str(
                "matching it exceeds the evaluation budget; simplify its requirements, its rank and what they read, \
                 above all patterns, eval and long strings",
            ),
            PendingReason::SubmitterOverBudget => f.write_str(
                "your jobs ahead of it used up a submitter's evaluation budget for the cycle; \
                 simplify their requirements and rank, or remove them",
            ),
        }
    }
}
