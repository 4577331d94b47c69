//! Runs the jobs that a schedd has sent ahead, without waiting for it between them, and reports their results in
//! batches. [`ScheddToStartd::Prefetch`](kuntur_protocol::messages::ScheddToStartd::Prefetch) describes the protocol.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, Now, RunId};
use kuntur_protocol::messages::{InlineArchive, PrefetchedJob, RunOutcome, StartdToSchedd};

use super::claim::ClaimPhase;
use super::run::Run;
use super::{Effect, Startd};

/// The longest that a result waits for others, with which it then shares a write and a commit.
const MAX_REPORT_DELAY: Duration = Duration::from_millis(15);
/// With fewer jobs left, results are sent at once, so that the schedd's next jobs arrive in time.
const MIN_QUEUED_JOB_COUNT: usize = 6;

/// A claim's prefetched jobs and unacknowledged results.
#[derive(Default)]
pub struct PrefetchQueue {
    /// `None` while the claim ignores `Prefetch`.
    jobs: Option<VecDeque<QueuedJob>>,
    base: Arc<Ad>,
    /// The `Outputs` and `Continued` messages to resend on a new connection.
    unacknowledged: VecDeque<StartdToSchedd>,
}

struct QueuedJob {
    run: RunId,
    ad: Arc<Ad>,
    inputs: Option<InlineArchive>,
}

impl PrefetchQueue {
    /// Call this for a `Run`, which acknowledges all earlier results.
    pub fn open(&mut self) {
        self.jobs = Some(VecDeque::new());
        self.unacknowledged.clear();
    }

    pub fn close(&mut self) {
        self.jobs = None;
    }

    pub fn list_unacknowledged(&self) -> impl Iterator<Item = &StartdToSchedd> {
        self.unacknowledged.iter()
    }

    pub fn add_job(&mut self, PrefetchedJob { current_run, run, base, layer }: PrefetchedJob) {
        let is_last_stored =
            |report: &_| matches!(report, StartdToSchedd::Continued { next_run, .. } if *next_run == current_run);
        if let Some(index) = self.unacknowledged.iter().position(is_last_stored) {
            self.unacknowledged.drain(..=index);
        }
        if let Some(base) = base {
            self.base = Arc::new(base);
        }
        if let Some(jobs) = &mut self.jobs {
            jobs.push_back(QueuedJob { run, ad: Arc::new(layer.with_base(self.base.clone())), inputs: None });
        }
    }

    pub fn set_inputs(&mut self, run: RunId, archive: InlineArchive) {
        if let Some(job) = self.jobs.iter_mut().flatten().find(|job| job.run == run) {
            job.inputs = Some(archive);
        }
    }
}

/// The results that have not been sent yet.
#[derive(Default)]
pub struct DelayedReports {
    effects: Vec<Effect>,
    deadline: Option<Duration>,
}

impl DelayedReports {
    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Takes the results out of `effects`, or inserts all delayed ones if they are due or another message follows them.
    pub fn delay_or_release(&mut self, effects: &mut Vec<Effect>, now: Duration) {
        let Some(deadline) = self.deadline else { return };
        let is_result = |effect: &Effect| {
            matches!(effect, Effect::ToSchedd(_, StartdToSchedd::Continued { .. } | StartdToSchedd::Outputs { .. }))
        };
        if deadline <= now || effects.iter().any(|effect| matches!(effect, Effect::ToSchedd(..)) && !is_result(effect))
        {
            self.deadline = None;
            effects.splice(..0, self.effects.drain(..));
        } else {
            self.effects.extend(effects.extract_if(.., |effect| is_result(effect)));
        }
    }

    pub fn discard_messages_to(&mut self, schedd: &str) {
        self.effects.retain(|effect| !matches!(effect, Effect::ToSchedd(recipient, _) if recipient == schedd));
    }
}

impl Startd {
    /// Starts the next prefetched job of claim `id`, whose run has just ended. Returns false, and discards the claim's
    /// prefetched jobs, if it must ask the schedd instead.
    pub(super) fn start_prefetched_job(&mut self, id: ClaimId, now: Now) -> bool {
        let jobs = self.claims.update(id, |claim| claim.prefetch.jobs.take()).flatten();
        let Some(mut jobs) = jobs else { return false };
        let Some(QueuedJob { run: next_run, ad, inputs }) = jobs.pop_front() else { return false };
        let claim = &self.claims[id];
        let ClaimPhase::Reporting { run, outcome, usage, accepts_next_job: true, lease } = &claim.phase else {
            return false;
        };
        let can_start = matches!(outcome, RunOutcome::Exited(_) | RunOutcome::Signalled(_))
            && now.monotonic < lease.get_kill_time()
            && self.is_connected_to(&claim.record.schedd)
            && self.get_unavailable_reason().is_none()
            && self.slots.check_job(claim, &self.slots[claim.slot()], &ad, now).is_ok();
        if !can_start {
            return false;
        }
        let report =
            StartdToSchedd::Continued { claim: id, run: *run, outcome: outcome.clone(), usage: *usage, next_run };
        let phase = ClaimPhase::Running(Run::new(next_run, *lease, now.monotonic));
        let deadline =
            now.monotonic + if jobs.len() < MIN_QUEUED_JOB_COUNT { Duration::ZERO } else { MAX_REPORT_DELAY };
        self.delayed_reports.deadline = Some(self.delayed_reports.deadline.unwrap_or(deadline).min(deadline));
        self.claims.update(id, |claim| {
            claim.phase = phase;
            claim.prefetch.jobs = Some(jobs);
        });
        self.send_until_acknowledged(id, report);
        self.record_update(|updates| updates.record_deferred_claim_change(id));
        self.launch(id, next_run, ad, inputs, now);
        true
    }

    pub(super) fn handle_packed_outputs(&mut self, id: ClaimId, archive: InlineArchive) {
        if let Some(run) = self.claims.get(id).and_then(|claim| claim.run()) {
            self.send_until_acknowledged(id, StartdToSchedd::Outputs { run: run.id, archive });
        }
    }

    /// A claim without a run has already returned its prefetched jobs with `Ended`.
    pub(super) fn handle_recall(&mut self, schedd: &str, id: ClaimId) {
        if let Some(run) = self.get_schedd_claim(schedd, id).and_then(|claim| claim.run()) {
            self.send_to_schedd(schedd, StartdToSchedd::Returned { claim: id, run: run.id });
            self.claims.update(id, |claim| claim.prefetch.close());
        }
    }

    pub(super) fn update_prefetch_queue(&mut self, schedd: &str, id: ClaimId, update: impl FnOnce(&mut PrefetchQueue)) {
        if self.get_schedd_claim(schedd, id).is_some() {
            self.claims.update(id, |claim| update(&mut claim.prefetch));
        }
    }

    fn send_until_acknowledged(&mut self, id: ClaimId, report: StartdToSchedd) {
        self.claims.update(id, |claim| {
            claim.prefetch.unacknowledged.push_back(report.clone());
            self.effects.push(Effect::ToSchedd(claim.record.schedd.clone(), report));
        });
    }
}
