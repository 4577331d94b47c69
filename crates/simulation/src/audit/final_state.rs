//! Invariants of the final state, once no job runs any more.

use std::time::Duration;

use kuntur_classad::{Ad, Context};
use kuntur_model::{AllocationRule, ConcurrencyLimits, Gang, JobStatus, attr, get_submitter};

use super::Auditor;
use super::caps::Charge;

/// The `WaitingCode` values that a schedd gives before a cycle has decided on a job.
const TRANSIENT_CODES: [&str; 3] = ["new", "matched", "stopping"];

impl Auditor {
    /// Checks that `job` is held, or is idle with a pending reason and cannot run on the empty `slots`.
    pub fn check_remaining_job(&self, job: &Ad, slots: &[&Ad]) {
        let status = JobStatus::from_ad(job);
        let name = job.string(&*attr::GLOBAL_JOB_ID).unwrap_or_default();
        if status == Some(JobStatus::Held) {
            return;
        }
        assert_eq!(status, Some(JobStatus::Idle), "the status of {name}, with nothing running");
        let reason =
            job.string(&*attr::WAITING_REASON).unwrap_or_else(|| panic!("{name} is idle without a pending reason"));
        let code = job.string("WaitingCode").unwrap_or_else(|| panic!("{name} is idle without a WaitingCode"));
        assert!(!TRANSIENT_CODES.contains(&code.as_str()), "{name} stays idle with a transient reason: {reason}");
        assert!(!self.could_run(job, slots), "{name} could run, but waits because {reason}");
    }

    /// A gang is tried with one member in each of the heaviest slots. Returns false if its rules may forbid that
    /// placement.
    fn could_run(&self, job: &Ad, slots: &[&Ad]) -> bool {
        let slot_count = match Gang::from_ad(job).unwrap() {
            None => 1,
            Some(_)
                if [&*attr::AFFINITY, &*attr::ANTI_AFFINITY, &*attr::SPREAD].iter().any(|rule| job.contains(*rule)) =>
            {
                return false;
            }
            Some(Gang { min_size, allocation_rule: AllocationRule::FillUp | AllocationRule::RoundRobin, .. }) => {
                min_size as usize
            }
            Some(_) => return false,
        };
        let accepts = |my: &Ad, target: &Ad| Context::new(my).target(target).attribute(&*attr::REQUIREMENTS).holds();
        let submitter = get_submitter(job, &self.uid_domain).unwrap_or_default();
        let limits = ConcurrencyLimits::from_ad(job);
        let to_charge = |slot: &&Ad| {
            let is_partitionable = slot.holds(&*attr::PARTITIONABLE_SLOT);
            let weight = if is_partitionable { job.number(&*attr::REQUEST_CPUS) } else { slot.number(&*attr::CPUS) };
            Charge { submitter: &submitter, weight: weight.unwrap_or(1.0), limits: &limits }
        };
        let mut charges: Vec<_> =
            slots.iter().filter(|slot| accepts(job, slot) && accepts(slot, job)).map(to_charge).collect();
        charges.sort_by(|left, right| right.weight.total_cmp(&left.weight));
        let mut choices = charges.windows(slot_count).take(if Gang::is_gang_job(job) { 1 } else { usize::MAX });
        choices.any(|selection| self.caps.find_exceeded_cap(selection[0], selection, Duration::MAX).is_none())
    }

    /// Checks that every eviction had a preemptor. Does nothing after an injected fault, which can lose a preemptor
    /// after its victims have exited.
    pub fn check_evictions_are_justified(&self) {
        for run in self.runs.iter().filter(|run| run.preempted.is_some() && !self.had_faults) {
            assert!(
                self.matches.was_eviction_justified(run.claim, &self.runs),
                "an eviction had no preemptor: {run:?}"
            );
        }
    }
}
