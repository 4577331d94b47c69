//! Queue queries. Taking a listing is cheap, and filtering it can be done on another thread.

use std::sync::Arc;

use kuntur_classad::limits::MAX_STEPS;
use kuntur_classad::{Ad, Context, Expr, Meter};
use kuntur_model::{JobId, JobStatus, Now, PendingReason, attr};
use kuntur_protocol::api::{ClusterProgress, JobSelection, JobSelector, JobsQuery};
use kuntur_protocol::credentials::Identity;
use kuntur_server::AdSink;

use crate::state::policy::periodic::INLINE_STEP_BUDGET;
use crate::state::queue::requests::MatchStatus;
use crate::state::queue::{Job, MIN_JOB_ID};
use crate::state::{Redaction, Schedd, set_run_values};

/// A query's constraint and limit.
pub struct QueryFilter {
    constraint: Option<Expr>,
    meter: Meter,
    remaining_count: usize,
    now: Now,
}

impl QueryFilter {
    pub fn new(constraint: Option<Expr>, limit: Option<usize>, now: Now) -> QueryFilter {
        QueryFilter { constraint, meter: Meter::new(usize::MAX), remaining_count: limit.unwrap_or(usize::MAX), now }
    }

    /// Sends `job` to `sink` if it matches. Returns false if the query should stop.
    pub fn send_if_matching(&mut self, job: &Ad, sink: &mut AdSink) -> bool {
        sink.send(self.accept_job(job).then_some(job)) && !self.is_limit_reached()
    }

    fn accept_job(&mut self, job: &Ad) -> bool {
        let is_true =
            |constraint| Context::new(job).at(self.now.unix()).metered(&self.meter).evaluate(constraint).holds();
        let is_accepted = !self.is_limit_reached() && self.constraint.as_ref().is_none_or(is_true);
        self.remaining_count -= usize::from(is_accepted);
        is_accepted
    }

    pub fn is_limit_reached(&self) -> bool {
        self.remaining_count == 0
    }
}

/// A snapshot of some of the queue's jobs.
pub struct Listing {
    jobs: std::vec::IntoIter<(JobId, Arc<Ad>, Option<[Expr; 2]>)>,
    filter: QueryFilter,
    redaction: Redaction,
    /// The first job of the next page, if there is one.
    pub(crate) next_id: Option<JobId>,
}

impl Listing {
    pub fn redact_for(self, viewer: &Identity) -> Listing {
        Listing { redaction: Redaction::for_viewer(viewer), ..self }
    }

    pub fn into_ads(mut self) -> impl Iterator<Item = Ad> {
        std::iter::from_fn(move || self.next_selected()).map(|(_, ad)| ad)
    }

    /// Returns the ids of the matching jobs. This runs on the event loop's thread, so an expensive constraint is
    /// rejected.
    pub(in crate::state) fn into_ids(mut self) -> Result<Vec<JobId>, String> {
        self.filter.meter = Meter::new(MAX_STEPS + INLINE_STEP_BUDGET * self.jobs.len());
        let ids = std::iter::from_fn(|| self.next_selected()).map(|(id, _)| id).collect();
        if self.filter.meter.is_spent() {
            return Err("the constraint exceeds the evaluation step limit; simplify it, or select jobs by id".into());
        }
        Ok(ids)
    }

    fn next_selected(&mut self) -> Option<(JobId, Ad)> {
        while !self.filter.is_limit_reached() {
            let (id, ad, reason) = self.jobs.next()?;
            let mut ad = Arc::unwrap_or_clone(ad);
            ad.extend([&*attr::WAITING_CODE, &*attr::WAITING_REASON].into_iter().zip(reason.into_iter().flatten()));
            ad.set(&*attr::SERVER_TIME, self.filter.now.unix());
            set_run_values(&mut ad);
            let ad = self.redaction.redact_job(&ad).unwrap_or(ad);
            if self.filter.accept_job(&ad) {
                return Some((id, ad));
            }
        }
        None
    }
}

impl Schedd {
    pub fn list_jobs(&self, query: JobsQuery, now: Now) -> Listing {
        self.list_job_page(query, MIN_JOB_ID, usize::MAX, now)
    }

    /// Returns the listing for up to `page_size` selected jobs, starting at `start_id`.
    pub(crate) fn list_job_page(
        &self,
        JobsQuery { selection, limit }: JobsQuery,
        start_id: JobId,
        page_size: usize,
        now: Now,
    ) -> Listing {
        let job_count = limit.filter(|_| selection.constraint.is_none()).unwrap_or(page_size).min(page_size);
        let mut selected = self.queue.select_jobs(&selection.selectors, start_id);
        let mut cached = None;
        let jobs = selected.by_ref().take(job_count).map(|(id, job)| {
            let reason = self.find_idle_cause(id, job).map(|cause| match &cached {
                Some((cached_cause, attributes)) if *cached_cause == cause => <[Expr; 2]>::clone(attributes),
                _ => cached.insert((cause, self.describe_idle_cause(cause))).1.clone(),
            });
            (id, job.ad.clone(), reason)
        });
        let jobs = jobs.collect::<Vec<_>>().into_iter();
        let filter = QueryFilter::new(selection.constraint, limit, now);
        Listing { jobs, filter, redaction: Redaction::default(), next_id: selected.next().map(|(id, _)| id) }
    }

    /// Like `list_job_page`, for the jobs with one of `statuses`. A range of other jobs is skipped, and counts as one job.
    pub(crate) fn list_job_page_by_status(
        &self,
        selectors: &[JobSelector],
        statuses: &[i64],
        start_id: JobId,
        page_size: usize,
        now: Now,
    ) -> Listing {
        let has_status = |job: &Job| statuses.contains(&(job.status as i64));
        let get_last_id = |id| if has_status(self.queue.get_job(id)) { id } else { self.queue.ranges.get_last_job(id) };
        let mut ranges = self.queue.select_job_ranges(selectors, start_id, get_last_id);
        let matching = ranges.by_ref().take(page_size).filter(|(_, job, _)| has_status(job));
        let selectors: Vec<_> = matching.map(|(id, ..)| JobSelector::Job(id)).collect();
        // An empty list of selectors would select every job.
        let limit = Some(selectors.len());
        let listing = self.list_jobs(JobsQuery { selection: JobSelection { selectors, constraint: None }, limit }, now);
        Listing { next_id: ranges.next().map(|(id, ..)| id), ..listing }
    }

    /// Returns `None` if no job of `cluster` is in the queue.
    pub fn get_progress(&self, cluster: u32) -> Option<ClusterProgress> {
        let progress = self.queue.get_progress(cluster)?;
        Some(ClusterProgress { pending_reason: progress.pending_reason.map(PendingReason::into_public), ..progress })
    }

    pub(super) fn find_idle_cause(&self, id: JobId, job: &Job) -> Option<IdleCause<'_>> {
        (job.status == JobStatus::Idle || job.needs_replacement).then(|| {
            match self.queue.requests.find_containing(id) {
                Some(request) => self
                    .barriers
                    .count_members(id)
                    .map_or(IdleCause::Negotiated(&request.match_status), IdleCause::AtBarrier),
                None if job.is_owner_disabled => {
                    IdleCause::OwnerDisabled(&self.queue.disabled_users[self.queue.get_owner(id)])
                }
                None if job.is_unmaterialized => IdleCause::Unmaterialized,
                None if job.is_backing_off => IdleCause::BackingOff,
                None if self.is_prefetched(id) => IdleCause::Prefetched,
                None if job.claim.is_some() => IdleCause::Stopping,
                None if job.is_scheduler_universe => IdleCause::SchedulerUniverse,
                None => IdleCause::Local,
            }
        })
    }

    /// Returns the values of `WaitingCode` and `WaitingReason`.
    pub(super) fn describe_idle_cause(&self, cause: IdleCause) -> [Expr; 2] {
        let (code, reason): (_, String) = match cause {
            IdleCause::AtBarrier((arrived_count, gang_size)) => (
                "gathering",
                format!(
                    "{arrived_count} of its {gang_size} members have their slots, and it starts once the rest have theirs"
                ),
            ),
            IdleCause::OwnerDisabled(reason) => {
                ("user-disabled", format!("an administrator has disabled its owner: {reason}"))
            }
            IdleCause::Prefetched => {
                ("matched", "it has been sent to a slot, and starts after the short jobs before it".into())
            }
            IdleCause::Stopping => ("stopping", "its last run is still being stopped".into()),
            IdleCause::Unmaterialized => {
                ("max-idle", "its cluster has reached its max_idle or max_materialize limit".into())
            }
            IdleCause::BackingOff => {
                ("paused", "it has been requeued repeatedly, and is backing off before the next attempt".into())
            }
            IdleCause::SchedulerUniverse => (
                "local",
                format!(
                    "it is queued on the schedd's host, where MAX_SCHEDULER_JOBS allows {} at a time, and \
                     MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER {} for each user",
                    self.settings.max_scheduler_jobs, self.settings.max_scheduler_jobs_per_owner
                ),
            ),
            IdleCause::Local => {
                let max_local_jobs = self.settings.max_local_jobs;
                (
                    "local",
                    format!(
                        "it is queued on the schedd's host, where MAX_LOCAL_JOBS allows {max_local_jobs} at a time"
                    ),
                )
            }
            IdleCause::Negotiated(_) if !self.negotiator.is_connected() => {
                ("no-negotiator", "no negotiator is connected to the schedd".into())
            }
            IdleCause::Negotiated(MatchStatus::New) => ("new", "the negotiator has not considered it yet".into()),
            IdleCause::Negotiated(MatchStatus::Matched) => (
                "matched",
                "it has been matched, and starts once any jobs that it evicts have left and its machine has fetched it"
                    .into(),
            ),
            IdleCause::Negotiated(MatchStatus::Unmatched(reason @ PendingReason::ScheddLimit)) => {
                (reason.code(), self.describe_start_limit())
            }
            IdleCause::Negotiated(MatchStatus::Unmatched(reason)) => (reason.code(), reason.to_string()),
        };
        [code.into(), reason.into()]
    }
}

/// Why an idle job is not running.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IdleCause<'a> {
    Negotiated(&'a MatchStatus),
    AtBarrier((u32, u32)),
    OwnerDisabled(&'a str),
    Prefetched,
    Stopping,
    Unmaterialized,
    BackingOff,
    Local,
    SchedulerUniverse,
}
