//! The claim data on which accounting, preemption and placement depend.

use std::sync::Arc;

use kuntur_classad::{Ad, Mentions, Name};
use serde::{Deserialize, Serialize};

use crate::{Affinities, ClaimId, ConcurrencyLimits, Gang, attr};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClaimInfo {
    pub stage: ClaimStage,
    /// The claim's contribution to its submitter's usage.
    pub weight: f64,
    pub limits: ConcurrencyLimits,
    /// The resources allocated to it from a partitionable slot.
    #[serde(rename = "holds")]
    pub resources: Arc<[(Name, i64)]>,
    /// The Machine Rank of its job, evaluated against the empty slot.
    pub rank: f64,
    pub job_priority: Option<i32>,
    /// Its job's start in Unix time. An eviction loses the work since then.
    pub started: i64,
    /// The Unix time until which its job cannot be preempted for user priority: its start plus `PriorityEvictionGrace`.
    /// The schedd sets that to twice the length of a run that was preempted for this reason.
    #[serde(rename = "safe_until")]
    pub protected_until: i64,
    /// The claims that it waits for, or that it has suspended.
    pub victims: Vec<(ClaimId, PreemptionReason)>,
    #[serde(rename = "budget")]
    pub disruption_budget: Option<Box<DisruptionBudget>>,
    #[serde(default, skip_serializing_if = "PlacementInfo::is_default")]
    #[serde(rename = "traits")]
    pub placement: PlacementInfo,
}

/// Optional job properties that affect the placement of other jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlacementInfo {
    pub affinities: Option<Arc<Affinities>>,
    /// `allowed_execute_duration` in seconds, if it is a constant.
    pub time_limit: Option<u32>,
    /// The current size of its gang, or else the minimum size.
    pub gang_size: Option<u32>,
}

impl PlacementInfo {
    /// `ad` is a job ad or a claimed slot's ad.
    pub fn from_ad(ad: &Ad) -> PlacementInfo {
        let is_constant = |limit: Mentions| limit.count() == 0 && !limit.clock && !limit.opaque;
        let time_limit = ad.get(&*attr::ALLOWED_EXECUTE_DURATION).filter(|limit| is_constant(Mentions::of(limit)));
        let time_limit =
            time_limit.and_then(|_| attr::evaluate_without_target(ad, &attr::ALLOWED_EXECUTE_DURATION)?.as_number());
        let time_limit = time_limit.filter(|seconds| *seconds >= 0.0);
        let get_size = |name: &Name| {
            u32::try_from(attr::evaluate_without_target(ad, name)?.as_int()?).ok().filter(|size| *size > 0)
        };
        let gang_size = Gang::is_gang_job(ad)
            .then(|| get_size(&attr::GANG_SIZE).or_else(|| get_size(&attr::MIN_HOSTS)).unwrap_or(1));
        let affinities = Affinities::from_ad(ad).unwrap_or_default();
        PlacementInfo { affinities, time_limit: time_limit.map(|seconds| seconds.ceil() as u32), gang_size }
    }

    pub fn is_in_gang(&self) -> bool {
        self.gang_size.is_some()
    }

    pub fn is_default(&self) -> bool {
        *self == PlacementInfo::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimStage {
    /// Its resources are committed, but victims or other claims still occupy them.
    Waiting,
    #[default]
    Running,
    /// It has released its cores to a job of higher Machine Rank, and keeps its other resources.
    Suspended,
    /// It is retiring or being evicted, and its resources are committed to other claims.
    Leaving,
}

/// Why one job may preempt another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PreemptionReason {
    MachineRank,
    UserPriority,
}

impl PreemptionReason {
    pub fn name(self) -> &'static str {
        match self {
            PreemptionReason::MachineRank => "Machine Rank",
            PreemptionReason::UserPriority => "user priority",
        }
    }
}

/// A named set of one submitter's jobs, of which preemption should leave at least `min_running` running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DisruptionBudget {
    pub name: String,
    pub min_running: u32,
}

impl DisruptionBudget {
    /// `ad` is a job ad or a claimed slot's ad.
    pub fn from_ad(ad: &Ad) -> Option<Box<DisruptionBudget>> {
        let name = ad.string(&*attr::DISRUPTION_BUDGET)?;
        let min_running = ad.int(&*attr::DISRUPTION_MIN_RUNNING).unwrap_or(0).clamp(0, u32::MAX.into()) as u32;
        Some(Box::new(DisruptionBudget { name, min_running }))
    }
}
