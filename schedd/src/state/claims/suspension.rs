//! Runs that their machine or a user has suspended.
//!
//! On a new connection a startd repeats `Started`, followed by `Suspended` only if the run is still suspended. Resuming
//! at once would log two spurious events, so the resume is deferred until the next message or a timeout.

use std::collections::BTreeMap;
use std::time::Duration;

use kuntur_model::{ClaimId, JobId, JobStatus, Now, RunId};
use kuntur_protocol::messages::{LinkEvent, ScheddToStartd, StartdToSchedd};

use super::{Claim, RunPhase};
use crate::state::Schedd;

/// The two messages are sent together, so no `Suspended` follows after this timeout.
const RESUME_TIMEOUT: Duration = Duration::from_secs(2);

/// For each startd whose last message was `Started` for a suspended run: the claim, the run and the deadline.
#[derive(Default)]
pub struct PendingResumes(BTreeMap<String, (ClaimId, RunId, Duration)>);

impl PendingResumes {
    pub fn next_deadline(&self) -> Option<Duration> {
        self.0.values().map(|(.., deadline)| *deadline).min()
    }
}

impl Schedd {
    /// Suspends the job for `reason`, or resumes it. Gangs, and jobs that have been held, removed or suspended by a
    /// user, keep their status.
    pub(in crate::state) fn handle_suspended(
        &mut self,
        startd: &str,
        id: ClaimId,
        run: RunId,
        reason: Option<String>,
        now: Now,
    ) {
        let follows_machine = |claim: &Claim| claim.node().is_none() && claim.run.is_suspended_by_user != Some(true);
        let claim = self.find_claim_for_run(startd, id, run).filter(follows_machine);
        match (claim.map(|_| self.queue.get_job(run.job).status), reason) {
            (Some(JobStatus::Running | JobStatus::Suspended), Some(reason)) => self.suspend_job(run.job, &reason, now),
            (Some(JobStatus::Suspended), None) => self.resume_job(run.job, now),
            _ => {}
        }
    }

    /// Suspends a running job until `continue_for_user`. The error is the reason for skipping the job.
    pub(in crate::state) fn suspend_for_user(&mut self, id: JobId, user: &str, now: Now) -> Result<(), &'static str> {
        let claim = self.get_running_claim(id).ok_or("not running")?;
        if claim.node().is_some() {
            return Err("a gang, which cannot be suspended");
        } else if claim.run.is_suspended_by_user == Some(true) {
            return Err("already suspended");
        } else if claim.run.vacating.is_some()
            || matches!(claim.phase, RunPhase::TransferringOutput | RunPhase::CommittingOutputs)
        {
            return Err("already ending its run");
        }
        self.set_user_suspension(claim.id(), true);
        self.suspend_job(id, &format!("suspended by {user}; `kuntur continue {id}` resumes it"), now);
        Ok(())
    }

    pub(in crate::state) fn continue_for_user(&mut self, id: JobId, now: Now) -> Result<(), &'static str> {
        let is_suspended = self.queue.get_job(id).status == JobStatus::Suspended;
        let claim = self.get_running_claim(id).filter(|_| is_suspended).ok_or("not suspended")?;
        if claim.run.is_suspended_by_user != Some(true) {
            return Err("suspended by its machine's policy, which decides when it continues");
        }
        self.set_user_suspension(claim.id(), false);
        self.resume_job(id, now);
        Ok(())
    }

    fn get_running_claim(&self, id: JobId) -> Option<&Claim> {
        let job = self.queue.get_job(id);
        self.claims.get(job.claim?).filter(|_| matches!(job.status, JobStatus::Running | JobStatus::Suspended))
    }

    fn set_user_suspension(&mut self, id: ClaimId, is_suspended: bool) {
        let claim = self.edit_run(id, |run| run.is_suspended_by_user = Some(is_suspended));
        self.send_user_suspension(&claim);
    }

    pub(super) fn send_user_suspension(&mut self, claim: &Claim) {
        if let Some(is_suspended) = claim.run.is_suspended_by_user {
            let message = ScheddToStartd::SetSuspended { claim: claim.id(), run: claim.run.id, is_suspended };
            self.send_to_startd(claim.startd(), message);
        }
    }

    pub(in crate::state) fn defer_resume(&mut self, claim: &Claim, now: Now) {
        if self.queue.get_job(claim.run.id.job).status == JobStatus::Suspended {
            self.pending_resumes
                .0
                .insert(claim.startd().to_owned(), (claim.id(), claim.run.id, now.monotonic + RESUME_TIMEOUT));
        }
    }

    /// Applies or discards the deferred resume of `startd`. Call it before handling `next_event`.
    pub(in crate::state) fn resolve_pending_resume(
        &mut self,
        startd: &str,
        next_event: &LinkEvent<StartdToSchedd>,
        now: Now,
    ) {
        let Some((id, run, _)) = self.pending_resumes.0.remove(startd) else { return };
        match next_event {
            LinkEvent::Opened | LinkEvent::Closed => {}
            LinkEvent::Received(StartdToSchedd::Suspended { claim, .. }) if *claim == id => {}
            LinkEvent::Received(_) => self.handle_suspended(startd, id, run, None, now),
        }
    }

    pub(in crate::state) fn expire_pending_resumes(&mut self, now: Now) {
        let expired: Vec<_> =
            self.pending_resumes.0.extract_if(.., |_, (.., deadline)| *deadline <= now.monotonic).collect();
        for (startd, (id, run, _)) in expired {
            self.handle_suspended(&startd, id, run, None, now);
        }
    }
}
