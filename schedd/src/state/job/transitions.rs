//! Job status transitions: their changes to the job ad, and their event log records.

use std::path::Path;
use std::time::Duration;

use kuntur_classad::{Ad, Meter, Name, Value};
use kuntur_model::event_log::{Event, LogFormat};
use kuntur_model::{JobId, JobStatus, Now, RunId, Umask, attr, hold_code};

use super::expansion;
use crate::event_log::Record;
use crate::state::Schedd;
use crate::state::claims::Claim;
use crate::state::policy::periodic::INLINE_STEP_BUDGET;
use crate::state::policy::rules::PolicyContext;
use crate::state::policy::schedule::PolicyTask;
use crate::state::queue::Job;
use crate::store::{Change, ClaimRecord};

const MAX_TEXT_CHARS: usize = 2000;

pub struct Hold {
    pub reason: String,
    pub code: i64,
    pub subcode: i64,
}

impl Schedd {
    /// Assigns an idle job to the claim of `record`, and returns the id of the new run.
    pub(in crate::state) fn dispatch_job(
        &mut self,
        id: JobId,
        record: &ClaimRecord,
        expanded: Vec<(Name, String)>,
        now: Now,
    ) -> RunId {
        if !self.queue.get_job(id).is_local {
            self.start_window.record_start(&self.settings.start_limits, now);
        }
        RunId { job: id, attempt: self.edit_job(id, |job| mark_dispatched(job, record, expanded, now)) }
    }

    pub(in crate::state) fn record_start(&mut self, claim: &Claim, now: Now) {
        let id = claim.run.id.job;
        let machine_attributes = self.settings.machine_attributes.clone();
        self.edit_job(id, |job| {
            let ad = job.ad_mut();
            ad.set(&*attr::JOB_CURRENT_START_EXECUTING_DATE, now.unix());
            machine_attributes.record_slot(ad, &claim.record, now);
            if increment_counter(ad, &attr::NUM_JOB_STARTS) == 1 {
                ad.set(&*attr::JOB_START_DATE, ad.int(&*attr::JOB_CURRENT_START_DATE).unwrap_or(now.unix()));
            }
        });
        // After a hold event, a log reader would take an execute event to mean that the job runs again.
        if !claim.run.stopping {
            let event = Event::Executing { host: claim.startd().to_owned(), slot: claim.record.slot.clone() };
            self.log_event(id, event, now);
        }
    }

    /// For a job that is already suspended, only replaces the reason.
    pub(in crate::state) fn suspend_job(&mut self, id: JobId, reason: &str, now: Now) {
        let reason = truncate_text(reason);
        if self.queue.get_job(id).status == JobStatus::Suspended {
            return self.edit_job(id, |job| job.ad_mut().set(&*attr::SUSPEND_REASON, reason));
        }
        self.edit_job(id, |job| {
            let ad = set_status(job, JobStatus::Suspended, now);
            ad.set(&*attr::SUSPEND_REASON, reason);
            increment_counter(ad, &attr::TOTAL_SUSPENSIONS);
            ad.set(&*attr::LAST_SUSPENSION_TIME, now.unix());
        });
        self.log_event(id, Event::Suspended, now);
    }

    pub(in crate::state) fn resume_job(&mut self, id: JobId, now: Now) {
        self.edit_job(id, |job| _ = set_status(job, JobStatus::Running, now));
        self.log_event(id, Event::Unsuspended, now);
    }

    pub(in crate::state) fn hold_job(&mut self, id: JobId, Hold { reason, code, subcode }: Hold, now: Now) {
        self.edit_job(id, |job| mark_held(set_status(job, JobStatus::Held, now), &reason, code, subcode));
        self.log_event(id, Event::Held { reason, code, subcode }, now);
        self.stop_run(id);
    }

    pub(in crate::state) fn release_job(&mut self, id: JobId, reason: String, now: Now) {
        self.edit_job(id, |job| {
            let ad = set_status(job, JobStatus::Idle, now);
            for name in [&*attr::HOLD_REASON, &*attr::HOLD_REASON_CODE, &*attr::HOLD_REASON_SUB_CODE] {
                if let Some(value) = ad.remove(name) {
                    ad.set(format!("Last{name}").as_str(), value);
                }
            }
            ad.set(&*attr::RELEASE_REASON, reason.as_str());
        });
        self.log_event(id, Event::Released { reason }, now);
    }

    pub(in crate::state) fn remove_job(&mut self, id: JobId, reason: String, now: Now) {
        // A job's log must have only one terminal event.
        let has_ended = self.queue.get_job(id).has_ended();
        self.edit_job(id, |job| set_status(job, JobStatus::Removed, now).set(&*attr::REMOVE_REASON, reason));
        self.stop_run(id);
        if has_ended { self.archive_unless_retained(id, now) } else { self.abort_if_removed(id, now) }
    }

    pub(in crate::state) fn force_remove_job(&mut self, id: JobId, reason: String, now: Now) {
        let status = self.edit_job(id, |job| {
            job.ad_mut().set(&*attr::LEAVE_JOB_IN_QUEUE, false);
            job.status
        });
        self.vacate_job(id, true);
        match status {
            JobStatus::Removed | JobStatus::Completed => self.archive_unless_retained(id, now),
            _ => self.remove_job(id, reason, now),
        }
    }

    pub(in crate::state) fn abort_if_removed(&mut self, id: JobId, now: Now) {
        let job = self.queue.get_job(id);
        if job.has_ended() {
            let reason = job.ad.string(&*attr::REMOVE_REASON).unwrap_or_default();
            self.log_event(id, Event::Aborted { reason }, now);
            self.archive_unless_retained(id, now);
        }
    }

    /// Moves a job to the history if it has ended and `LeaveJobInQueue` is not true.
    pub(in crate::state) fn archive_unless_retained(&mut self, id: JobId, now: Now) {
        let job = self.queue.get_job(id);
        let meter = Meter::new(INLINE_STEP_BUDGET);
        if job.has_ended() && !PolicyContext::new(job, &meter, now).should_leave_in_queue() {
            self.archive_job(id);
        }
    }

    pub(in crate::state) fn archive_job(&mut self, id: JobId) {
        self.discard_pending_write(id);
        let owner = self.queue.get_owner(id).to_owned();
        let ad = self.queue.remove(id);
        self.export_history_ad(id, &ad);
        self.effects.changes.push(Change::ArchiveJob { id, owner, ad });
    }

    /// Applies `change` to a job, stores the job, cancels its back-off and schedules its periodic policy.
    pub(in crate::state) fn edit_job<T>(&mut self, id: JobId, change: impl FnOnce(&mut Job) -> T) -> T {
        self.discard_pending_write(id);
        self.recall_job(id);
        let result = self.queue.edit(id, |job| {
            job.is_backing_off = false;
            change(job)
        });
        let ad = self.queue.get_job(id).ad.clone();
        if self.settings.rules.applies_to(&ad) {
            self.schedule.schedule_task(PolicyTask::Job(id), Duration::ZERO);
        }
        self.effects.changes.push(Change::PutJob(id, ad));
        result
    }

    /// Drops the last pending change if it writes job `id`. A job that changes twice in a row is then stored once, and
    /// its ad is not copied.
    fn discard_pending_write(&mut self, id: JobId) {
        self.effects.changes.pop_if(|change| matches!(change, Change::PutJob(pending_id, _) if *pending_id == id));
    }

    pub(in crate::state) fn log_event(&mut self, id: JobId, event: Event, now: Now) {
        self.log_event_with(id, |_| event.clone(), now);
    }

    /// Logs the result of `build_event`, which is called only for an event log that exists.
    pub(in crate::state) fn log_event_with(&mut self, id: JobId, build_event: impl Fn(&Ad) -> Event, now: Now) {
        self.log_pool_event(id, &build_event, now);
        let job = self.queue.get_job(id);
        if job.has_dag_events() {
            self.record_dag_event(id, build_event(&job.ad), now);
        }
        let ad = &self.queue.get_job(id).ad;
        if let Some(name) = ad.string(&*attr::USER_LOG).filter(|name| !name.is_empty()) {
            let log = Path::new(&ad.string(&*attr::IWD).unwrap_or_default()).join(name);
            self.effects.records.push(Record {
                owner: self.queue.get_owner(id).to_owned(),
                log,
                umask: Umask::from_job(ad),
                format: if ad.holds(&*attr::USER_LOG_USE_XML) { LogFormat::Xml } else { LogFormat::Text },
                job: id,
                time: now.unix(),
                event: build_event(ad),
            });
        }
    }

    /// Sets `UserLogError` on job `id`, if it is still in the queue.
    pub(crate) fn record_event_log_error(&mut self, id: JobId, error: &str) {
        let error = &*truncate_text(error);
        if self.queue.get(id).is_some_and(|job| job.ad.string(&*attr::USER_LOG_ERROR).as_deref() != Some(error)) {
            self.edit_job(id, |job| job.ad_mut().set(&*attr::USER_LOG_ERROR, error));
        }
    }
}

/// Truncates external text for a job ad, which the store could not parse if it grew too large.
pub fn truncate_text(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// Returns the number of the new attempt.
pub fn mark_dispatched(job: &mut Job, record: &ClaimRecord, expanded: Vec<(Name, String)>, now: Now) -> u32 {
    job.claim = Some(record.ticket.claim);
    let ad = set_status(job, JobStatus::Running, now);
    ad.set(&*attr::REMOTE_HOST, record.slot.as_str());
    ad.extend(ad.int(&*attr::JOB_CURRENT_START_DATE).map(|date| (&*attr::JOB_LAST_START_DATE, date)));
    ad.set(&*attr::JOB_CURRENT_START_DATE, now.unix());
    ad.remove(&*attr::UNCOMMITTED_SUSPENSION_TIME);
    ad.remove(&*attr::JOB_CURRENT_START_EXECUTING_DATE);
    expansion::store_values(ad, expanded);
    increment_counter(ad, &attr::JOB_RUN_COUNT);
    increment_counter(ad, &attr::NUM_SHADOW_STARTS) as u32
}

pub fn set_status(job: &mut Job, status: JobStatus, now: Now) -> &mut Ad {
    let previous_status = std::mem::replace(&mut job.status, status);
    let ad = job.ad_mut();
    if previous_status == JobStatus::Suspended {
        let suspended_seconds = now.unix() - ad.int(&*attr::LAST_SUSPENSION_TIME).unwrap_or(now.unix());
        let total_seconds = ad.int(&*attr::CUMULATIVE_SUSPENSION_TIME).unwrap_or(0) + suspended_seconds.max(0);
        ad.set(&*attr::CUMULATIVE_SUSPENSION_TIME, total_seconds);
        let run_seconds = ad.int(&*attr::UNCOMMITTED_SUSPENSION_TIME).unwrap_or(0) + suspended_seconds.max(0);
        ad.set(&*attr::UNCOMMITTED_SUSPENSION_TIME, run_seconds);
        ad.set(&*attr::LAST_SUSPENSION_TIME, 0);
        ad.remove(&*attr::SUSPEND_REASON);
    }
    ad.set(&*attr::JOB_STATUS, status as i64);
    ad.set(&*attr::LAST_JOB_STATUS, previous_status as i64);
    ad.set(&*attr::ENTERED_CURRENT_STATUS, now.unix());
    ad
}

pub fn mark_held(ad: &mut Ad, reason: &str, code: i64, subcode: i64) {
    ad.set(&*attr::HOLD_REASON, truncate_text(reason));
    ad.set(&*attr::HOLD_REASON_CODE, code);
    ad.set(&*attr::HOLD_REASON_SUB_CODE, subcode);
    increment_counter(ad, &attr::NUM_HOLDS);
    if !matches!(code, hold_code::BY_USER | hold_code::SUBMITTED_ON_HOLD | hold_code::JOB_POLICY) {
        increment_counter(ad, &attr::NUM_SYSTEM_HOLDS);
    }
    let mut counts =
        if let Value::Ad(counts) = ad.value(&*attr::NUM_HOLDS_BY_REASON) { Ad::clone(&counts) } else { Ad::new() };
    increment_counter(&mut counts, &hold_code::get_name(code).into());
    ad.set(&*attr::NUM_HOLDS_BY_REASON, counts);
}

pub fn increment_counter(ad: &mut Ad, name: &Name) -> i64 {
    let count = ad.int(name).unwrap_or(0) + 1;
    ad.set(name, count);
    count
}

pub fn get_duration(ad: &Ad, name: &Name) -> Duration {
    Duration::try_from_secs_f64(ad.number(name).unwrap_or(0.0)).unwrap_or_default()
}
