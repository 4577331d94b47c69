//! Evaluates periodic policy: when a job changes, and at intervals while the result depends on the time.

use std::time::Duration;

use kuntur_classad::{Meter, Name};
use kuntur_model::{JobId, JobStatus, Now, attr};

use super::rules::{PolicyAction, PolicyContext};
use super::schedule::{EVALUATION_INTERVAL, PolicyTask};
use crate::state::Schedd;
use crate::state::claims::RunPhase;

const JOBS_PER_SCAN_BATCH: usize = 100;
/// A policy that needs more steps than this is deferred to the queue of expensive jobs.
pub const INLINE_STEP_BUDGET: usize = 2000;
const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

impl Schedd {
    pub(in crate::state) fn run_due_policy_tasks(&mut self, now: Now) {
        self.reset_materialized_job_times(now);
        while let Some(task) = self.schedule.pop_due_task(now.monotonic) {
            match task {
                PolicyTask::Job(id) => {
                    if self.queue.get(id).is_some_and(|job| job.is_backing_off) {
                        self.queue.edit(id, |job| job.is_backing_off = false);
                    }
                    self.apply_policy_inline(id, now);
                }
                PolicyTask::Cluster(cluster) => self.scan_cluster_batch(cluster, now),
                PolicyTask::Expensive => self.apply_next_expensive_policy(now),
            }
            self.reset_materialized_job_times(now);
        }
    }

    /// Resets `EnteredCurrentStatus` of newly materialized jobs, so that policy does not count the time before
    /// materialization.
    fn reset_materialized_job_times(&mut self, now: Now) {
        for id in std::mem::take(&mut self.queue.newly_materialized) {
            if self.queue.get(id).is_some_and(|job| !job.has_ended() && self.settings.rules.applies_to(&job.ad)) {
                self.edit_job(id, |job| job.ad_mut().set(&*attr::ENTERED_CURRENT_STATUS, now.unix()));
            }
        }
    }

    fn scan_cluster_batch(&mut self, cluster: u32, now: Now) {
        let start_id = self.schedule.get_scan_position(cluster);
        let mut ids: Vec<JobId> = self.queue.iter_cluster_from(start_id).take(JOBS_PER_SCAN_BATCH + 1).collect();
        let next = if ids.len() > JOBS_PER_SCAN_BATCH { ids.pop() } else { None };
        for id in &ids {
            self.apply_policy_inline(*id, now);
        }
        self.schedule.record_scan_progress(cluster, ids.len(), next, now.monotonic);
    }

    fn apply_policy_inline(&mut self, id: JobId, now: Now) {
        let meter = Meter::new(INLINE_STEP_BUDGET);
        self.apply_periodic_policy(id, &meter, now);
        self.schedule.record_steps(meter.used());
    }

    fn apply_next_expensive_policy(&mut self, now: Now) {
        let Some(id) = self.schedule.pop_expensive_job() else { return };
        let meter = Meter::new(usize::MAX);
        self.apply_periodic_policy(id, &meter, now);
        self.schedule.start_cooldown(meter.used(), now.monotonic);
    }

    fn apply_periodic_policy(&mut self, id: JobId, meter: &Meter, now: Now) {
        let Some(job) = self.queue.get(id).filter(|job| self.settings.rules.applies_to(&job.ad)) else { return };
        let is_running = matches!(job.status, JobStatus::Running | JobStatus::Suspended);
        let phase = self.get_run_phase(id, job);
        // In each of these states, the policy is evaluated at the job's next change.
        if job.is_backing_off
            || phase == RunPhase::CommittingOutputs
            || (job.is_unmaterialized && !job.has_ended())
            || (job.claim.is_some() && !is_running)
        {
            return;
        }
        let mut context = PolicyContext::new(job, meter, now);
        if job.has_ended() && !context.should_leave_in_queue() {
            return self.archive_job(id);
        }
        let action = self.settings.rules.evaluate_periodic(&mut context, phase == RunPhase::Executing);
        if meter.is_spent() {
            return self.schedule.enqueue_expensive_job(id, is_running, now.monotonic);
        } else if is_running {
            self.schedule.schedule_task(PolicyTask::Job(id), now.monotonic + EVALUATION_INTERVAL);
        } else if context.is_time_dependent && action.is_none() {
            self.schedule.schedule_scan(id.cluster, now.monotonic + EVALUATION_INTERVAL);
        }
        drop(context);
        match action {
            Some(PolicyAction::Hold(hold)) => self.hold_job(id, hold, now),
            Some(PolicyAction::Remove(reason)) => self.remove_job(id, reason, now),
            Some(PolicyAction::Vacate) => self.vacate_by_policy(id),
            Some(PolicyAction::Release(reason)) => {
                let held_seconds =
                    now.unix() - self.queue.get_job(id).ad.int(&*attr::ENTERED_CURRENT_STATUS).unwrap_or(0);
                self.release_job(id, reason, now);
                // Subtract 1, because timestamps in whole seconds can overstate the interval by that much.
                self.start_backoff(
                    id,
                    &attr::NUM_HOLDS,
                    Duration::from_secs((held_seconds - 1).max(0).unsigned_abs()),
                    now,
                );
            }
            None => {}
        }
    }

    /// Applies exponential back-off once the job attribute `counter` reaches 2. `elapsed` is the time that this attempt
    /// has already taken. During the back-off the job is neither advertised nor evaluated, unless it changes.
    pub(in crate::state) fn start_backoff(&mut self, id: JobId, counter: &Name, elapsed: Duration, now: Now) {
        let Ok(exponent) = u32::try_from(self.queue.get_job(id).ad.int(counter).unwrap_or(0) - 2) else { return };
        let backoff = INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(exponent)).min(MAX_BACKOFF);
        if backoff > elapsed {
            self.queue.edit(id, |job| job.is_backing_off = true);
            self.schedule.schedule_task(PolicyTask::Job(id), now.monotonic + backoff - elapsed);
        }
    }
}
