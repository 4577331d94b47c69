//! Sends a claim that runs very short jobs its next jobs in advance. [`ScheddToStartd::Prefetch`] describes the protocol.
//!
//! A prefetched job is idle and has a claim, so it cannot be matched. It is stored as such before it is sent, because
//! the startd can start it at any time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, JobId, JobPriorities, Now, RunId, attr};
use kuntur_protocol::messages::{PrefetchedJob, ResourceUsage, RunOutcome, ScheddToStartd};

use super::{Claim, RunPhase};
use crate::state::Schedd;
use crate::state::job::transitions::{increment_counter, mark_dispatched};
use crate::state::job::{accounting, expansion};
use crate::store::{Change, PrefetchedRun};

/// For a longer run, the round trip between two jobs is negligible.
const MAX_SHORT_RUN_TIME: Duration = Duration::from_millis(20);
/// After this many consecutive short runs, a claim may prefetch one more job for each further one.
const MIN_SHORT_RUN_COUNT: usize = 8;
const MAX_PREFETCHED_JOBS: usize = 16;
/// The prefetched jobs are recalled once their claim has reported no result for this long.
const PROGRESS_TIMEOUT: Duration = Duration::from_millis(100);
/// A `Recall` is lost if the startd is disconnected.
const RECALL_INTERVAL: Duration = Duration::from_secs(1);

/// The state of a claim whose last run was short, or that has prefetched jobs.
#[derive(Default)]
struct PrefetchQueue {
    runs: VecDeque<PrefetchedRun>,
    short_run_count: usize,
    /// The last base that the startd was sent.
    base: Option<Arc<Ad>>,
    is_recalled: bool,
    /// The startd no longer has the claim, but some of its results are still being committed.
    is_lost: bool,
    recall_deadline: Duration,
}

#[derive(Default)]
pub struct PrefetchTable {
    queues: BTreeMap<ClaimId, PrefetchQueue>,
    recall_deadlines: BTreeSet<(Duration, ClaimId)>,
    /// The claims whose `runs` have changed since the last flush.
    changed: BTreeSet<ClaimId>,
}

impl PrefetchTable {
    pub fn next_deadline(&self) -> Option<Duration> {
        self.recall_deadlines.first().map(|(time, _)| *time)
    }

    pub fn find_run(&self, claim: Option<ClaimId>, job: JobId) -> Option<&PrefetchedRun> {
        self.queues.get(&claim?)?.runs.iter().find(|run| run.id.job == job)
    }

    /// Returns `None` unless `job` is prefetched by `claim`.
    pub fn edit_run(&mut self, claim: Option<ClaimId>, job: JobId) -> Option<&mut PrefetchedRun> {
        let run = self.queues.get_mut(&claim?)?.runs.iter_mut().find(|run| run.id.job == job)?;
        self.changed.extend(claim);
        Some(run)
    }

    /// Returns true if a result of `claim` is being committed, in which case the claim is lost after that.
    pub fn defer_loss(&mut self, claim: &Claim) -> bool {
        let is_committing = claim.phase == RunPhase::CommittingOutputs;
        let Some(queue) = self.queues.get_mut(&claim.id()) else { return is_committing };
        queue.is_lost = true;
        is_committing || queue.runs.iter().any(|run| run.is_committing_outputs)
    }

    fn set_recall_deadline(&mut self, claim: ClaimId, deadline: Duration) {
        let queue = self.queues.entry(claim).or_default();
        self.recall_deadlines.remove(&(std::mem::replace(&mut queue.recall_deadline, deadline), claim));
        self.recall_deadlines.extend((!queue.runs.is_empty()).then_some((deadline, claim)));
    }

    fn remove_queue(&mut self, claim: ClaimId) -> PrefetchQueue {
        let queue = self.queues.remove(&claim).unwrap_or_default();
        self.recall_deadlines.remove(&(queue.recall_deadline, claim));
        self.changed.extend((!queue.runs.is_empty()).then_some(claim));
        queue
    }
}

impl Schedd {
    pub(in crate::state) fn restore_prefetched_runs(&mut self, claim: ClaimId, runs: VecDeque<PrefetchedRun>) {
        for run in &runs {
            self.queue.edit(run.id.job, |job| job.claim = Some(claim));
        }
        self.prefetches.queues.insert(claim, PrefetchQueue { runs, ..PrefetchQueue::default() });
        self.prefetches.set_recall_deadline(claim, Duration::ZERO);
    }

    /// Counts the run of `claim` that has just ended after `run_time`, and tops up its prefetched jobs.
    pub(super) fn prefetch_jobs(
        &mut self,
        claim: ClaimId,
        previous_short_run_count: usize,
        run_time: Duration,
        now: Now,
    ) {
        let short_run_count = if run_time <= MAX_SHORT_RUN_TIME { previous_short_run_count + 1 } else { 0 };
        if short_run_count == 0 && !self.prefetches.queues.contains_key(&claim) {
            return;
        }
        self.recall_ineligible_jobs(claim, now);
        let queue = self.prefetches.queues.entry(claim).or_default();
        queue.short_run_count = short_run_count;
        if !queue.is_recalled {
            let capacity = short_run_count.saturating_sub(MIN_SHORT_RUN_COUNT).min(MAX_PREFETCHED_JOBS);
            for _ in queue.runs.len()..capacity {
                if self.prefetch_next_job(claim, now).is_none() {
                    break;
                }
            }
        }
        self.prefetches.set_recall_deadline(claim, now.monotonic + PROGRESS_TIMEOUT);
    }

    fn prefetch_next_job(&mut self, id: ClaimId, now: Now) -> Option<()> {
        // Jobs under a concurrency limit may rely on the previous job's outputs having been delivered.
        let claim = self.claims.get(id).filter(|claim| claim.record.ticket.limits.is_empty())?.clone();
        let job_id = self.select_next_job(&claim.record, now).ok()?;
        let mut job = self.queue.get_job(job_id).clone();
        expansion::expand_for_run(&job.ad, &claim.record, now).ok().filter(Vec::is_empty)?;
        if self.settings.get_lease_duration(&job.ad) != claim.run.lease {
            return None;
        }
        let run = RunId { job: job_id, attempt: mark_dispatched(&mut job, &claim.record, Vec::new(), now) };
        self.queue.requests.remove_without_urgency(job_id);
        self.queue.edit(job_id, |job| job.claim = Some(id));

        let mut ad = expansion::apply_values(&job.ad);
        accounting::add_allocation(&mut ad, &claim.record);
        let base = ad.base().cloned().unwrap_or_default();
        let queue = self.prefetches.queues.entry(id).or_default();
        let is_new_base = queue.base.replace(base.clone()).is_none_or(|previous| !Arc::ptr_eq(&previous, &base));
        queue.runs.push_back(PrefetchedRun { id: run, is_stopping: false, is_committing_outputs: false });
        self.prefetches.changed.insert(id);
        let base = is_new_base.then(|| Ad::clone(&base));
        let job = PrefetchedJob { current_run: claim.run.id, run, base, layer: ad.own_ad() };
        self.send_to_startd(claim.startd(), ScheddToStartd::Prefetch { claim: id, job });
        Some(())
    }

    /// Handles the result of the current run of `claim`, and makes `next_run` current.
    pub(super) fn handle_continued(
        &mut self,
        claim: &Claim,
        outcome: RunOutcome,
        usage: ResourceUsage,
        next_run: RunId,
        now: Now,
    ) {
        let id = claim.id();
        let Some(queue) = self.prefetches.queues.get_mut(&id) else { return };
        let Some(next) = queue.runs.pop_front_if(|next| next.id == next_run) else { return };
        let (short_run_count, is_lost) = (queue.short_run_count, queue.is_lost);
        self.prefetches.changed.insert(id);
        self.handle_run_end(claim, outcome, usage, now);
        if next.is_stopping {
            self.edit_job(next_run.job, |job| increment_counter(job.ad_mut(), &attr::NUM_SHADOW_STARTS));
        } else {
            self.dispatch_job(next_run.job, &claim.record, Vec::new(), now);
        }
        self.assign_run(claim.record.clone(), next_run, now);
        if next.is_stopping {
            self.stop_run(next_run.job);
        }
        if next.is_committing_outputs {
            self.claims.set_phase(id, RunPhase::CommittingOutputs);
        }
        if is_lost {
            self.handle_claim_gone(id, now);
        } else {
            self.prefetch_jobs(id, short_run_count, usage.wall, now);
        }
    }

    /// Makes the jobs that `claim` has prefetched to follow `last_run` runnable again. `last_run` is itself still
    /// prefetched if the `Continued` that started it waits for a delivery of outputs.
    pub(super) fn handle_returned(&mut self, claim: &Claim, last_run: RunId, now: Now) {
        let id = claim.id();
        let Some(queue) = self.prefetches.queues.get_mut(&id) else { return };
        let started_count = match queue.runs.iter().position(|run| run.id == last_run) {
            Some(index) => index + 1,
            None if claim.run.id == last_run => 0,
            None => return,
        };
        queue.is_recalled = true;
        let returned_runs = queue.runs.split_off(started_count);
        let recall_deadline = queue.recall_deadline;
        self.prefetches.set_recall_deadline(id, recall_deadline);
        self.prefetches.changed.extend((!returned_runs.is_empty()).then_some(id));
        self.requeue_prefetched_runs(returned_runs, false, now);
    }

    /// Makes the jobs that `claim` has prefetched runnable again. Returns its count of consecutive short runs.
    pub(super) fn take_back_prefetched_jobs(&mut self, claim: ClaimId, may_have_run: bool, now: Now) -> usize {
        let queue = self.prefetches.remove_queue(claim);
        self.requeue_prefetched_runs(queue.runs, may_have_run, now);
        queue.short_run_count
    }

    fn requeue_prefetched_runs(&mut self, runs: VecDeque<PrefetchedRun>, may_have_run: bool, now: Now) {
        for run in runs {
            self.edit_job(run.id.job, |job| {
                job.claim = None;
                if may_have_run {
                    increment_counter(job.ad_mut(), &attr::NUM_SHADOW_STARTS);
                }
            });
            self.abort_if_removed(run.id.job, now);
        }
    }

    pub(in crate::state) fn is_prefetched(&self, id: JobId) -> bool {
        self.find_prefetching_claim(id).is_some()
    }

    fn find_prefetching_claim(&self, id: JobId) -> Option<ClaimId> {
        let claim = self.queue.get_job(id).claim;
        self.prefetches.find_run(claim, id).and(claim)
    }

    /// If job `id` is prefetched, recalls it, because the startd has an outdated copy of it.
    pub(in crate::state) fn recall_job(&mut self, id: JobId) {
        if let Some(claim) = self.find_prefetching_claim(id)
            && !self.prefetches.queues[&claim].is_recalled
        {
            self.send_recall(claim);
        }
    }

    pub(in crate::state) fn recall_all_ineligible_jobs(&mut self, now: Now) {
        for (_, claim) in self.prefetches.recall_deadlines.clone() {
            self.recall_ineligible_jobs(claim, now);
        }
    }

    /// Recalls the jobs of claim `id` if its submitter may no longer reuse it, or has a runnable job of higher priority.
    fn recall_ineligible_jobs(&mut self, id: ClaimId, now: Now) {
        let queue = self.prefetches.queues.get(&id).filter(|queue| !queue.is_recalled);
        let Some((last_run, claim)) = queue.and_then(|queue| queue.runs.back()).zip(self.claims.get(id)) else {
            return;
        };
        let submitter = &claim.record.ticket.submitter;
        // Ids are not compared, because the jobs that one claim returns would then recall those of all others.
        let get_priorities = |job| JobPriorities::from_ad(&self.queue.get_job(job).ad);
        let sorts_earlier = |job| get_priorities(job) < get_priorities(last_run.id.job);
        if !self.negotiator.permits_reuse(submitter, now.monotonic)
            || self.queue.requests.find_next_job(submitter).is_some_and(sorts_earlier)
        {
            self.send_recall(id);
        }
    }

    /// If `job` is prefetched, stops its run. The startd may have started it long ago, while the `Continued` waits for a
    /// delivery of outputs, and otherwise ignores the `Stop`.
    pub(super) fn stop_prefetched_run(&mut self, job: JobId) {
        let Some(claim) = self.find_prefetching_claim(job) else { return };
        self.recall_job(job);
        let Some(run) = self.prefetches.edit_run(Some(claim), job) else { return };
        run.is_stopping = true;
        let stop = ScheddToStartd::Stop { claim, run: run.id, fast: false };
        self.send_to_prefetching_claim(claim, stop);
    }

    /// Also resends each `Stop`, which is lost if the startd is disconnected.
    fn send_recall(&mut self, id: ClaimId) {
        let queue = self.prefetches.queues.entry(id).or_default();
        queue.is_recalled = true;
        let stopping_runs: Vec<_> = queue.runs.iter().filter(|run| run.is_stopping).map(|run| run.id).collect();
        self.send_to_prefetching_claim(id, ScheddToStartd::Recall { claim: id });
        for run in stopping_runs {
            self.send_to_prefetching_claim(id, ScheddToStartd::Stop { claim: id, run, fast: false });
        }
    }

    fn send_to_prefetching_claim(&mut self, id: ClaimId, message: ScheddToStartd) {
        let startd = self.claims.get(id).expect("only an open claim prefetches").startd().to_owned();
        self.send_to_startd(&startd, message);
    }

    /// Recalls the jobs of the claims that make no progress, and stores the changes.
    pub(in crate::state) fn flush_prefetches(&mut self, now: Now) {
        while let Some(&(_, claim)) =
            self.prefetches.recall_deadlines.first().filter(|(time, _)| *time <= now.monotonic)
        {
            self.send_recall(claim);
            self.prefetches.set_recall_deadline(claim, now.monotonic + RECALL_INTERVAL);
        }
        for claim in std::mem::take(&mut self.prefetches.changed) {
            let runs = self.prefetches.queues.get(&claim).map_or_default(|queue| queue.runs.clone());
            self.effects.changes.push(Change::PutPrefetchedRuns(claim, runs));
        }
    }
}
