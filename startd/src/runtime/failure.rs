//! Classifies a failed run as a job failure or a machine failure.

use std::path::PathBuf;
use std::time::Instant;

use kuntur_classad::Ad;
use kuntur_model::hold_code::{OUT_OF_RESOURCES, OUTPUT_TRANSFER};
use kuntur_model::{SuccessExitCode, attr};
use kuntur_protocol::messages::RunOutcome;
use nix::sys::signal::Signal::SIGKILL;

use super::disk::measure_used_kib;
use super::health::HealthMonitor;
use crate::limits::build_disk_hold;
use crate::starter::cgroup::MACHINE_OUT_OF_MEMORY;

const FAILED_DURING_FAULT: &str = "it failed during a machine fault";
/// A job whose runs keep failing during faults probably causes them, so after this many evictions its failure is accepted.
const MAX_RERUN_COUNT: i64 = 3;

pub struct FailureClassifier {
    health: HealthMonitor,
    start_time: Instant,
    scratch_directory: PathBuf,
    slot_disk_kib: i64,
    success_exit_code: SuccessExitCode,
    may_rerun: bool,
}

impl FailureClassifier {
    pub fn new(health: HealthMonitor, job: &Ad, slot: &Ad, scratch_directory: PathBuf) -> FailureClassifier {
        FailureClassifier {
            health,
            start_time: Instant::now(),
            scratch_directory,
            slot_disk_kib: slot.int(&*attr::DISK).unwrap_or(i64::MAX),
            success_exit_code: SuccessExitCode::from_ad(job),
            may_rerun: may_rerun(job),
        }
    }

    /// Replaces a failure with an outcome that requeues the job, if the machine has had a fault since the run began.
    pub async fn classify_outcome(&self, outcome: RunOutcome) -> RunOutcome {
        if outcome.is_success(self.success_exit_code)
            || matches!(outcome, RunOutcome::Held { code: OUT_OF_RESOURCES, .. })
        {
            return outcome;
        }
        if matches!(&outcome, RunOutcome::Evicted { reason, .. } if reason == MACHINE_OUT_OF_MEMORY) {
            return classify_oom_kill(self.may_rerun);
        }
        let Some(fault) = self.health.find_fault_since(self.start_time).await else { return outcome };
        let used_kib = measure_used_kib(&self.scratch_directory).await;
        let exceeds_slot = used_kib > self.slot_disk_kib as u64;
        let outcome = match outcome {
            RunOutcome::Held { code, reason, .. } if code != OUTPUT_TRANSFER => RunOutcome::Refused { reason },
            outcome => outcome,
        };
        match outcome {
            // Its inputs would fill the next machine's disk too.
            RunOutcome::Refused { .. } if exceeds_slot => build_disk_hold(used_kib, self.slot_disk_kib),
            RunOutcome::Refused { .. } | RunOutcome::Evicted { .. } => outcome,
            _ if exceeds_slot || !self.may_rerun => outcome,
            _ => evict_for_fault(&fault),
        }
    }
}

fn may_rerun(job: &Ad) -> bool {
    let is_rerun = job.string(&*attr::VACATE_REASON).is_some_and(|reason| reason.contains(FAILED_DURING_FAULT));
    !is_rerun || job.int(&*attr::NUM_VACATES) < Some(MAX_RERUN_COUNT)
}

/// A job whose slot has all the machine's memory exhausts that before it reaches its own limit, in every run.
fn classify_oom_kill(may_rerun: bool) -> RunOutcome {
    if may_rerun { evict_for_fault(MACHINE_OUT_OF_MEMORY) } else { RunOutcome::Signalled(SIGKILL as i32) }
}

fn evict_for_fault(fault: &str) -> RunOutcome {
    RunOutcome::Evicted { reason: format!("{FAILED_DURING_FAULT}: {fault}"), preemption_reason: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_exhausts_the_machines_memory_in_every_run_is_rerun_three_times() {
        let mut job = Ad::new().with("NumVacates", 0);
        for vacate_count in 1..=3 {
            let RunOutcome::Evicted { reason, .. } = classify_oom_kill(may_rerun(&job)) else { panic!("{job:?}") };
            job = job.with("NumVacates", vacate_count).with("VacateReason", reason);
        }
        assert_eq!(classify_oom_kill(may_rerun(&job)), RunOutcome::Signalled(9));
    }
}
