//! Schedules and rate-limits the evaluation of periodic policy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kuntur_model::JobId;

use super::rules::PolicyRules;
use crate::store::StoredCluster;

/// The interval at which a time-dependent policy is evaluated.
pub const EVALUATION_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum number of jobs evaluated in each `WINDOW`, which takes a few percent of a core.
const JOBS_PER_WINDOW: usize = 1000;
const WINDOW: Duration = Duration::from_millis(20);
/// This many evaluation steps count as one additional job.
const STEPS_PER_JOB: usize = 200;
/// The cooldown after an expensive evaluation, per step. It is about ten times the duration of a step.
const COOLDOWN_PER_STEP: Duration = Duration::from_nanos(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PolicyTask {
    /// A job that has changed, is running, or is backing off.
    Job(JobId),
    /// The next batch of a scan of a cluster. Clusters are scanned round-robin, so a large one delays no other.
    Cluster(u32),
    /// The next job whose policy exceeds the inline step budget.
    Expensive,
}

/// The deadline, and a sequence number that breaks ties.
type ScheduleKey = (Duration, u64);

#[derive(Default)]
struct ClusterScan {
    next_proc: u32,
    needs_rescan: bool,
}

#[derive(Default)]
pub struct PolicySchedule {
    keys_by_task: BTreeMap<PolicyTask, ScheduleKey>,
    tasks_by_key: BTreeMap<ScheduleKey, PolicyTask>,
    last_sequence: u64,
    scans: BTreeMap<u32, ClusterScan>,
    window_end: Duration,
    window_job_count: usize,
    /// Running jobs come first, because policy may have to stop them. The order is otherwise FIFO.
    expensive_jobs: BTreeMap<(bool, u64), JobId>,
    expensive_job_ids: BTreeSet<JobId>,
}

impl PolicySchedule {
    /// Schedules `task` for `deadline`, replacing any existing entry.
    pub fn schedule_task(&mut self, task: PolicyTask, deadline: Duration) {
        self.last_sequence += 1;
        if let Some(previous_key) = self.keys_by_task.insert(task, (deadline, self.last_sequence)) {
            self.tasks_by_key.remove(&previous_key);
        }
        self.tasks_by_key.insert((deadline, self.last_sequence), task);
    }

    /// Schedules a full scan of `cluster` for `deadline`, or after the scan that is in progress.
    pub fn schedule_scan(&mut self, cluster: u32, deadline: Duration) {
        match self.scans.get_mut(&cluster) {
            Some(scan) => scan.needs_rescan = true,
            None => {
                self.scans.insert(cluster, ClusterScan::default());
                self.schedule_task(PolicyTask::Cluster(cluster), deadline);
            }
        }
    }

    /// Schedules an immediate scan of a newly queued `cluster`, if any of its jobs has a periodic policy.
    pub fn schedule_scan_if_needed(&mut self, cluster: &StoredCluster, rules: &PolicyRules) {
        if rules.applies_to_any(&cluster.ad, cluster.jobs.iter().map(|(_, job)| &**job)) {
            self.schedule_scan(cluster.id, Duration::ZERO);
        }
    }

    pub fn get_scan_position(&self, cluster: u32) -> JobId {
        JobId { cluster, proc: self.scans[&cluster].next_proc }
    }

    /// Records a scan batch of `job_count` jobs. `next` is the first job of the next batch, if there is one.
    pub fn record_scan_progress(&mut self, cluster: u32, job_count: usize, next: Option<JobId>, now: Duration) {
        self.window_job_count += job_count;
        let Some(scan) = self.scans.remove(&cluster) else { return };
        if let Some(next) = next {
            self.scans.insert(cluster, ClusterScan { next_proc: next.proc, ..scan });
            self.schedule_task(PolicyTask::Cluster(cluster), now);
        } else if scan.needs_rescan {
            self.schedule_scan(cluster, now + EVALUATION_INTERVAL);
        }
    }

    /// Counts the `step_count` of an inline evaluation against the current window.
    pub fn record_steps(&mut self, step_count: usize) {
        self.window_job_count += step_count / STEPS_PER_JOB;
    }

    pub fn enqueue_expensive_job(&mut self, id: JobId, is_running: bool, now: Duration) {
        if self.expensive_job_ids.insert(id) {
            self.last_sequence += 1;
            self.expensive_jobs.insert((!is_running, self.last_sequence), id);
        }
        if !self.keys_by_task.contains_key(&PolicyTask::Expensive) {
            self.schedule_task(PolicyTask::Expensive, now);
        }
    }

    pub fn pop_expensive_job(&mut self) -> Option<JobId> {
        self.expensive_jobs.pop_first().map(|(_, id)| id).inspect(|id| _ = self.expensive_job_ids.remove(id))
    }

    /// Delays all expensive jobs in proportion to `step_count`, which bounds their share of CPU time.
    pub fn start_cooldown(&mut self, step_count: usize, now: Duration) {
        self.schedule_task(
            PolicyTask::Expensive,
            now + COOLDOWN_PER_STEP.saturating_mul(step_count.try_into().unwrap_or(u32::MAX)),
        );
    }

    pub fn pop_due_task(&mut self, now: Duration) -> Option<PolicyTask> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        if self.window_end <= now {
            self.window_end = now + WINDOW;
            self.window_job_count = 0;
        }
        self.window_job_count += 1;
        let (_, task) = self.tasks_by_key.pop_first()?;
        self.keys_by_task.remove(&task);
        Some(task)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let (deadline, _) = *self.tasks_by_key.keys().next()?;
        Some(if self.window_job_count < JOBS_PER_WINDOW { deadline } else { deadline.max(self.window_end) })
    }
}
