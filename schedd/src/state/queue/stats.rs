//! Queue statistics. They are maintained incrementally, so reading them scans no job.

use kuntur_classad::Ad;
use kuntur_model::{JobStatus, SuccessExitCode, attr};
use kuntur_protocol::messages::RunOutcome;
use kuntur_server::metrics::Metrics;

use crate::state::Schedd;

const STATUS_LABELS: [(JobStatus, &str); 6] = [
    (JobStatus::Idle, "idle"),
    (JobStatus::Running, "running"),
    (JobStatus::Suspended, "suspended"),
    (JobStatus::Held, "held"),
    (JobStatus::Completed, "completed"),
    (JobStatus::Removed, "removed"),
];

/// The number of one owner's queued jobs, indexed by status.
#[derive(Default)]
pub struct JobCounts([usize; JobStatus::Suspended as usize + 1]);

impl JobCounts {
    pub fn get(&self, status: JobStatus) -> usize {
        self.0[status as usize]
    }

    pub fn get_mut(&mut self, status: JobStatus) -> &mut usize {
        &mut self.0[status as usize]
    }

    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }
}

/// The number of submitted jobs, and of runs with each outcome, since the schedd started.
#[derive(Default)]
pub struct RunOutcomeCounts {
    pub submitted: u64,
    succeeded: u64,
    failed: u64,
    evicted: u64,
    held: u64,
    refused: u64,
    stopped: u64,
}

impl RunOutcomeCounts {
    pub fn record_outcome(&mut self, outcome: &RunOutcome, success_code: SuccessExitCode, was_stopped: bool) {
        *match outcome {
            _ if was_stopped => &mut self.stopped,
            _ if outcome.is_success(success_code) => &mut self.succeeded,
            RunOutcome::Exited(_) | RunOutcome::Signalled(_) => &mut self.failed,
            RunOutcome::Evicted { .. } => &mut self.evicted,
            RunOutcome::Held { .. } => &mut self.held,
            RunOutcome::Refused { .. } => &mut self.refused,
        } += 1;
    }

    /// Returns the counts under their names in HTCondor's schedd ad.
    pub fn list_attributes(&self) -> [(&'static str, i64); 8] {
        let RunOutcomeCounts { submitted, succeeded, failed, evicted, held, refused, stopped } = *self;
        let counts = [
            ("JobsSubmitted", submitted),
            ("JobsExited", succeeded + failed + evicted + held + refused + stopped),
            ("JobsCompleted", succeeded + failed),
            ("JobsExitedNormally", succeeded + failed),
            ("JobsKilled", stopped),
            ("JobsShouldRequeue", evicted),
            ("JobsShouldHold", held),
            ("JobsNotStarted", refused),
        ];
        counts.map(|(name, count)| (name, count as i64))
    }
}

impl Schedd {
    /// Returns an ad for each owner with queued jobs, with the attributes that `api::OwnersQuery` lists.
    pub(crate) fn list_owner_ads(&self) -> Vec<Ad> {
        use JobStatus::*;
        let to_owner_ad = |(owner, counts): (&String, &JobCounts)| {
            let mut ad = Ad::new().with(&*attr::NAME, owner.as_str()).with("TotalJobs", counts.total() as i64);
            let names =
                [("IdleJobs", Idle), ("RunningJobs", Running), ("SuspendedJobs", Suspended), ("HeldJobs", Held)];
            ad.extend(names.map(|(name, status)| (name, counts.0[status as usize] as i64)));
            ad
        };
        self.queue.owners().filter(|(_, counts)| counts.total() > 0).map(to_owner_ad).collect()
    }

    pub(crate) fn collect_metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        let mut jobs = metrics.gauge("jobs", "Jobs in the queue, by owner and status.");
        for (owner, counts) in self.queue.owners() {
            for (status, label) in STATUS_LABELS {
                jobs.add(&[("owner", owner), ("status", label)], counts.0[status as usize] as f64);
            }
        }
        let RunOutcomeCounts { succeeded, failed, evicted, held, refused, stopped, .. } = self.outcome_counts;
        let mut runs = metrics.counter("runs_ended_total", "Runs of jobs that have ended, by outcome.");
        let outcomes = [
            ("succeeded", succeeded),
            ("failed", failed),
            ("evicted", evicted),
            ("held", held),
            ("refused", refused),
            ("stopped", stopped),
        ];
        for (outcome, count) in outcomes {
            runs.add(&[("outcome", outcome)], count as f64);
        }
        let is_connected = self.negotiator.is_connected();
        metrics
            .gauge("negotiator_connected", "1 if the schedd is connected to a negotiator.")
            .add(&[], is_connected.into());
        metrics
    }
}
