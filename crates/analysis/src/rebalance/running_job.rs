//! A running job paired with its claim, and the checks that exempt it from moves.

use std::cmp::Reverse;

use kuntur_classad::{Ad, Context, Expr, Meter};
use kuntur_matchmaker::{RebalancePolicy, RunningClaim};
use kuntur_model::{ClaimStage, Gang, JobId, JobStatus, attr};
use rustc_hash::FxHashMap;

use super::SkipReason;
use crate::snapshot::get_schedd_name;

pub struct RunningJob<'a> {
    pub id: JobId,
    pub job: &'a Ad,
    pub claim: &'a RunningClaim,
    /// The static or dynamic slot.
    pub slot: String,
}

/// Pairs `claims` with `jobs` by `RemoteHost`. The newest runs come first, since evicting them loses the least work.
pub fn pair_claims_with_jobs<'a>(claims: &'a [RunningClaim], jobs: &'a [Ad]) -> Vec<RunningJob<'a>> {
    let mut by_slot = FxHashMap::<String, Vec<&Ad>>::default();
    for (slot, job) in jobs.iter().filter_map(|job| Some((job.string("RemoteHost")?, job))) {
        by_slot.entry(slot).or_default().push(job);
    }
    let run = |claim: &'a RunningClaim| {
        let slot = claim.slot_ad.string(&*attr::NAME)?;
        let job = by_slot.get(&slot)?.iter().find(|job| is_job_in_slot(job, &claim.slot_ad))?;
        Some(RunningJob { id: JobId::from_ad(job)?, job, claim, slot })
    };
    let mut runs: Vec<_> = claims.iter().filter_map(run).collect();
    runs.sort_by_cached_key(|run| (Reverse(run.claim.claim_info.started), run.id, run.slot.clone()));
    runs
}

/// Returns false if `slot` reports a different job. Slots and jobs are not fetched atomically, so the slot may have
/// started another.
fn is_job_in_slot(job: &Ad, slot: &Ad) -> bool {
    let agrees = |name, job_value: Option<String>| {
        slot.string(name).zip(job_value).is_none_or(|(slot_value, job_value)| slot_value == job_value)
    };
    agrees("JobId", JobId::from_ad(job).map(|id| id.to_string())) && agrees("RemoteScheddName", get_schedd_name(job))
}

impl RunningJob<'_> {
    pub fn is_in_gang(&self) -> bool {
        self.claim.claim_info.placement.is_in_gang() || Gang::is_gang_job(self.job)
    }

    pub fn is_leaving(&self) -> bool {
        let activity = self.claim.slot_ad.string("Activity");
        self.claim.planned_stage == ClaimStage::Leaving
            || matches!(activity.as_deref(), Some("Retiring" | "Vacating" | "Killing"))
    }

    /// Returns true if the job has its inputs and is executing on a connected machine, and is not being evicted.
    pub fn is_executing(&self) -> bool {
        let RunningJob { job, claim, .. } = self;
        let has_value = |name, expected| claim.slot_ad.string(name).is_none_or(|slot_value| slot_value == expected);
        let is_starting = job.contains("JobCurrentStartDate") && !job.contains("JobCurrentStartExecutingDate");
        (claim.planned_stage == ClaimStage::Running && has_value("State", "Claimed") && has_value("Activity", "Busy"))
            && (JobStatus::from_ad(job) == Some(JobStatus::Running) && !is_starting)
    }

    /// Checks the conditions that exempt a job from every strategy.
    pub fn check_movable(&self, policy: &RebalancePolicy, now: i64) -> Result<(), SkipReason> {
        let job = self.job;
        let slot = &self.claim.slot_ad;
        let retirement = Context::new(slot).at(now).attribute("RetirementTimeRemaining").as_number();
        match () {
            () if self.is_in_gang() => Err("it is part of a gang"),
            () if !self.is_executing() => Err("it is suspended, starting or disconnected"),
            () if !is_allowed(job, slot, job.get(&*attr::MOVABLE), now) => Err("its movable expression is not true"),
            () if !is_allowed(slot, job, Some(&policy.requirements), now) => Err("REBALANCE_REQUIREMENTS is not true"),
            () if retirement.is_some_and(|remaining| remaining > 0.0) => Err("it has retirement time remaining"),
            () if self.get_eviction_count() >= policy.max_evictions_per_job => {
                Err("REBALANCE_MAX_EVICTIONS_PER_JOB is reached")
            }
            () => Ok(()),
        }
    }

    fn get_eviction_count(&self) -> i64 {
        self.job.int("NumVacates").unwrap_or(0)
    }

    /// Returns the job's ad as it would be after its eviction.
    pub fn to_idle_ad(&self) -> Ad {
        let mut job = self.job.clone().with(&*attr::JOB_STATUS, JobStatus::Idle as i64);
        let host = job.remove("RemoteHost").unwrap_or_default();
        job.with("LastRemoteHost", host).with("NumVacates", self.get_eviction_count().saturating_add(1))
    }
}

/// Returns true if `condition` is absent or evaluates to true.
fn is_allowed(my: &Ad, target: &Ad, condition: Option<&Expr>, now: i64) -> bool {
    condition.is_none_or(|condition| evaluate_condition(my, target, condition, now) == Some(true))
}

/// Evaluates `condition`, which may be user-supplied. Returns `None` if it exceeds `STEP_BUDGET`.
pub fn evaluate_condition(my: &Ad, target: &Ad, condition: &Expr, now: i64) -> Option<bool> {
    const STEP_BUDGET: usize = 10_000;
    let meter = Meter::new(STEP_BUDGET);
    let holds = Context::new(my).target(target).at(now).metered(&meter).evaluate(condition).holds();
    (!meter.is_spent()).then_some(holds)
}
