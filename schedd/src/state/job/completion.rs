//! Completes, holds or requeues a job when its run has ended.

use std::time::Duration;

use kuntur_classad::{Ad, Value};
use kuntur_model::event_log::{Event, Exit};
use kuntur_model::hold_code::{MACHINE_POLICY, OUT_OF_MEMORY, OUT_OF_RESOURCES, OUTPUT_TRANSFER};
use kuntur_model::{JobId, JobStatus, Now, PreemptionReason, SuccessExitCode, attr};
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};

use super::accounting::{commit_last_run, record_slot_time};
use super::transitions::{Hold, get_duration, increment_counter, set_status, truncate_text};
use super::usage::{get_cumulative_usage, list_resource_usage, set_usage_attributes};
use crate::state::Schedd;
use crate::state::claims::Claim;
use crate::state::policy::rules::ExitAction;
use crate::state::queue::Job;

impl Schedd {
    /// Handles the `outcome` of a run that is known to have ended.
    pub(in crate::state) fn handle_run_end(
        &mut self,
        claim: &Claim,
        outcome: RunOutcome,
        usage: ResourceUsage,
        now: Now,
    ) {
        match claim.node() {
            Some(node) => self.record_member_end(claim, node, outcome, usage, now),
            None => self.finalize_run(claim, outcome, usage, now),
        }
    }

    /// Updates a job that has no running process left.
    pub(in crate::state) fn finalize_run(
        &mut self,
        claim: &Claim,
        outcome: RunOutcome,
        usage: ResourceUsage,
        now: Now,
    ) {
        let id = claim.run.id.job;
        tracing::debug!("the run of job {id} ended: {outcome:?}");
        let success_code = SuccessExitCode::from_ad(&self.queue.get_job(id).ad);
        self.outcome_counts.record_outcome(&outcome, success_code, claim.run.stopping);
        let started = claim.run.started || has_executed(&outcome, usage);
        if started && !claim.run.started {
            // The run was too short for a `Started` message, or that was lost in a disconnection.
            self.record_start(claim, now);
        }
        let release = |job: &mut Job| release_slot(job, claim, usage);
        match outcome {
            _ if claim.run.stopping => {
                self.edit_job(id, release);
                self.abort_if_removed(id, now);
            }
            RunOutcome::Exited(code) => self.record_exit(claim, Exit::Code(code), usage, now),
            RunOutcome::Signalled(signal) => self.record_exit(claim, Exit::Signal(signal), usage, now),
            RunOutcome::Held { code, subcode, reason } => {
                self.edit_job(id, |job| {
                    release(job);
                    if !started {
                        mark_failed_start(job.ad_mut(), &claim.record.slot, &reason, now);
                    }
                });
                self.hold_or_retry_with_more_memory(id, Hold { reason, code, subcode }, usage, now);
            }
            // A preemption during input transfer counts as an eviction too.
            RunOutcome::Evicted { reason, preemption_reason } if started || preemption_reason.is_some() => {
                self.record_eviction(claim, reason, preemption_reason, usage, now)
            }
            RunOutcome::Evicted { .. } if claim.run.vacating.is_some() => {
                self.edit_job(id, |job| {
                    release(job);
                    set_status(job, JobStatus::Idle, now);
                });
                self.start_backoff(id, &attr::NUM_SHADOW_STARTS, Duration::ZERO, now);
            }
            RunOutcome::Evicted { reason, .. } | RunOutcome::Refused { reason } => {
                self.edit_job(id, |job| {
                    release(job);
                    mark_failed_start(set_status(job, JobStatus::Idle, now), &claim.record.slot, &reason, now);
                });
                self.start_backoff(id, &attr::NUM_FAILED_STARTS, Duration::ZERO, now);
            }
        }
    }

    fn record_exit(&mut self, claim: &Claim, exit: Exit, usage: ResourceUsage, now: Now) {
        let id = claim.run.id.job;
        let run = usage.into();
        self.edit_job(id, |job| {
            release_slot(job, claim, usage);
            mark_exit(job.ad_mut(), exit);
        });
        match self.settings.rules.evaluate_on_exit(self.queue.get_job(id), now) {
            ExitAction::Complete => {
                self.edit_job(id, |job| {
                    let ad = set_status(job, JobStatus::Completed, now);
                    ad.set(&*attr::COMPLETION_DATE, now.unix());
                    commit_last_run(ad, &claim.record);
                });
                let build_event = |job: &Ad| Event::Terminated {
                    exit,
                    run,
                    total: get_cumulative_usage(job),
                    resources: list_resource_usage(job, &claim.record),
                };
                self.log_event_with(id, build_event, now);
                self.archive_unless_retained(id, now);
            }
            ExitAction::Hold(hold) => self.hold_job(id, hold, now),
            ExitAction::Requeue(reason) => {
                self.edit_job(id, |job| set_status(job, JobStatus::Idle, now).set(&*attr::REQUEUE_REASON, &reason));
                self.log_event(id, Event::Requeued { exit, reason, run }, now);
                self.start_backoff(id, &attr::NUM_JOB_COMPLETIONS, usage.wall, now);
            }
        }
    }

    fn record_eviction(
        &mut self,
        claim: &Claim,
        reason: String,
        preemption_reason: Option<PreemptionReason>,
        usage: ResourceUsage,
        now: Now,
    ) {
        let id = claim.run.id.job;
        let reason = match (claim.run.vacating, preemption_reason) {
            (Some(_), None) if claim.run.is_vacated_by_policy => "a periodic vacate expression was true".to_owned(),
            (Some(_), None) => "it was vacated with vacate_job".to_owned(),
            _ => reason,
        };
        self.edit_job(id, |job| {
            release_slot(job, claim, usage);
            mark_evicted(set_status(job, JobStatus::Idle, now), &reason, preemption_reason, usage.wall, now);
        });
        self.log_event(id, Event::Evicted { reason, run: usage.into() }, now);
        if claim.run.is_vacated_by_policy {
            self.start_backoff(id, &attr::NUM_VACATES, usage.wall, now);
        }
    }

    /// Holds the job, unless it exceeded its memory and `RetryRequestMemory` has a larger value.
    fn hold_or_retry_with_more_memory(&mut self, id: JobId, hold: Hold, usage: ResourceUsage, now: Now) {
        let is_out_of_memory = (hold.code, hold.subcode) == (OUT_OF_RESOURCES, OUT_OF_MEMORY);
        let Some((retry_ad, memory_mib)) = is_out_of_memory.then(|| self.build_retry_ad(id, now)).flatten() else {
            return self.hold_job(id, hold, now);
        };
        let reason = format!("it ran out of memory, and runs again with {memory_mib} MiB");
        self.edit_job(id, |job| {
            job.ad = retry_ad.into();
            mark_evicted(set_status(job, JobStatus::Idle, now), &reason, None, usage.wall, now);
        });
        self.log_event(id, Event::Evicted { reason, run: usage.into() }, now);
    }

    /// Returns the ad with the next `RequestMemory`, and that value. This is an ordinary edit, so admission rules may
    /// change or reject it.
    fn build_retry_ad(&self, id: JobId, now: Now) -> Option<(Ad, i64)> {
        let job = &self.queue.get_job(id).ad;
        let (retry_ad, _) = self
            .build_edited_ad(
                id,
                &Ad::new().with(&*attr::REQUEST_MEMORY, find_next_memory_request(job)?),
                &Default::default(),
                now,
            )
            .ok()?;
        let memory_mib = retry_ad
            .int(&*attr::REQUEST_MEMORY)
            .filter(|memory_mib| Some(*memory_mib) > job.int(&*attr::REQUEST_MEMORY))?;
        Some((retry_ad, memory_mib))
    }
}

fn find_next_memory_request(job: &Ad) -> Option<i64> {
    let amounts = job.value(&*attr::RETRY_REQUEST_MEMORY);
    let requested_mib = job.int(&*attr::REQUEST_MEMORY).unwrap_or(0);
    let amounts = amounts.as_list().unwrap_or(std::slice::from_ref(&amounts));
    amounts
        .iter()
        .filter_map(Value::as_number)
        .map(|memory_mib| memory_mib as i64)
        .find(|memory_mib| *memory_mib > requested_mib)
}

pub fn has_executed(outcome: &RunOutcome, usage: ResourceUsage) -> bool {
    match outcome {
        RunOutcome::Exited(_) | RunOutcome::Signalled(_) => true,
        RunOutcome::Evicted { .. }
        | RunOutcome::Held { code: OUTPUT_TRANSFER | MACHINE_POLICY | OUT_OF_RESOURCES, .. } => !usage.wall.is_zero(),
        RunOutcome::Held { .. } | RunOutcome::Refused { .. } => false,
    }
}

fn release_slot(job: &mut Job, claim: &Claim, usage: ResourceUsage) {
    job.claim = None;
    let ad = job.ad_mut();
    ad.remove(&*attr::REMOTE_HOST);
    ad.set(&*attr::LAST_REMOTE_HOST, claim.record.slot.as_str());
    set_usage_attributes(ad, usage);
    record_slot_time(ad, &claim.record, usage.wall);
}

fn mark_exit(ad: &mut Ad, exit: Exit) {
    increment_counter(ad, &attr::NUM_JOB_COMPLETIONS);
    ad.set(&*attr::EXIT_BY_SIGNAL, matches!(exit, Exit::Signal(_)));
    let (name, number, stale_name) = match exit {
        Exit::Code(code) => (&*attr::EXIT_CODE, code, &*attr::EXIT_SIGNAL),
        Exit::Signal(signal) => (&*attr::EXIT_SIGNAL, signal, &*attr::EXIT_CODE),
    };
    ad.set(name, i64::from(number));
    ad.remove(stale_name);
}

pub fn mark_failed_start(ad: &mut Ad, slot: &str, reason: &str, now: Now) {
    increment_counter(ad, &attr::NUM_FAILED_STARTS);
    ad.set(&*attr::LAST_FAILED_START_HOST, slot);
    ad.set(&*attr::LAST_FAILED_START_REASON, truncate_text(reason));
    ad.set(&*attr::LAST_FAILED_START_TIME, now.unix());
}

pub fn mark_evicted(
    ad: &mut Ad,
    reason: &str,
    preemption_reason: Option<PreemptionReason>,
    wall_time: Duration,
    now: Now,
) {
    increment_counter(ad, &attr::NUM_VACATES);
    ad.set(
        &*attr::VACATED_WALL_CLOCK_TIME,
        get_duration(ad, &attr::VACATED_WALL_CLOCK_TIME).saturating_add(wall_time).as_secs_f64(),
    );
    ad.set(&*attr::LAST_VACATE_TIME, now.unix());
    ad.set(&*attr::VACATE_REASON, truncate_text(reason));
    match preemption_reason {
        Some(PreemptionReason::MachineRank) => _ = increment_counter(ad, &attr::NUM_VACATES_BY_MACHINE_RANK),
        Some(PreemptionReason::UserPriority) => {
            increment_counter(ad, &attr::NUM_VACATES_BY_USER_PRIORITY);
            // Each priority preemption doubles the time for which the next run is protected, so that the job eventually
            // completes. That time includes transfers. Subtract 1, because timestamps in whole seconds can overstate it
            // by that much.
            let seconds_with_transfers = now.unix() - ad.int(&*attr::JOB_CURRENT_START_DATE).unwrap_or(now.unix()) - 1;
            let grace = (2.0 * wall_time.as_secs_f64().max(seconds_with_transfers as f64)).ceil().max(1.0) as i64;
            ad.set(&*attr::PRIORITY_GRACE, grace.max(ad.int(&*attr::PRIORITY_GRACE).unwrap_or(0)));
        }
        None => {}
    }
}
