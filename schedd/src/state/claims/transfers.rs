//! The queries and updates that the runtime needs for file transfer.

use std::collections::BTreeSet;
use std::path::PathBuf;

use kuntur_classad::Ad;
use kuntur_model::event_log::Event;
use kuntur_model::file_lists::parse_file_list;
use kuntur_model::{ClaimId, JobId, Now, RunId, attr};
use kuntur_protocol::ApiError;
use kuntur_protocol::credentials::Identity;
use kuntur_sandbox::Manifest;

use super::{Claim, RunPhase};
use crate::state::Schedd;
use crate::state::job::transitions::truncate_text;

impl Schedd {
    /// Returns the job ad as it was sent to `startd`, if `run` is current or prefetched on that startd.
    pub(crate) fn get_job_for_run(&self, startd: &str, run: RunId) -> Option<Ad> {
        let current_job = self.find_current_claim(startd, run).map(|claim| self.build_run_ad(&claim));
        current_job.or_else(|| self.find_prefetched_job(startd, run).map(|(_, job)| Ad::clone(job)))
    }

    /// Returns the job of `run`, if `startd` has prefetched it and it uses file transfer there.
    pub(crate) fn get_prefetched_transfer_job(&self, startd: &str, run: RunId) -> Option<Ad> {
        let (claim, job) = self.find_prefetched_job(startd, run)?;
        Manifest::is_needed(job, &claim.record.offered_slot).then(|| job.clone())
    }

    fn find_prefetched_job(&self, startd: &str, run: RunId) -> Option<(&Claim, &Ad)> {
        let job = self.queue.get(run.job)?;
        self.prefetches.find_run(job.claim, run.job).filter(|prefetched| prefetched.id == run)?;
        Some((self.claims.get(job.claim?).filter(|claim| claim.startd() == startd)?, &job.ad))
    }

    /// Returns true if the result of `run` will be accepted. If so, nothing can invalidate it until its `Ended` is
    /// handled.
    pub fn pin_run_result(&mut self, startd: &str, run: RunId) -> bool {
        let prefetching_claim = self.find_prefetched_job(startd, run).map(|(claim, _)| claim.id());
        if let Some(prefetched) = self.prefetches.edit_run(prefetching_claim, run.job) {
            prefetched.is_committing_outputs = !prefetched.is_stopping;
            return prefetched.is_committing_outputs;
        }
        let has_gang_failed = self.gangs.get_state(run.job).is_some_and(|state| state.failure.is_some());
        let claim = self.find_current_claim(startd, run).filter(|claim| !claim.run.stopping && !has_gang_failed);
        claim.map(|claim| self.claims.set_phase(claim.id(), RunPhase::CommittingOutputs)).is_some()
    }

    /// Records the outputs that were renamed to `paths` because their names collided with those of another job or
    /// member.
    pub(crate) fn record_renamed_outputs(&mut self, id: JobId, paths: &[PathBuf], now: Now) {
        let Some(job) = self.queue.get(id) else { return };
        let iwd = job.ad.string(&*attr::IWD).unwrap_or_default();
        let names: Vec<_> =
            paths.iter().map(|path| path.strip_prefix(&iwd).unwrap_or(path).to_string_lossy()).collect();
        let previous_list = job.ad.string(&*attr::RENAMED_OUTPUTS).unwrap_or_default();
        let all_names: BTreeSet<_> = parse_file_list(&previous_list).chain(names.iter().map(|name| &**name)).collect();
        let list = truncate_text(&Vec::from_iter(all_names).join(", "));
        self.edit_job(id, |job| job.ad_mut().set(&*attr::RENAMED_OUTPUTS, list));
        self.log_event(id, Event::OutputsRenamed { paths: names.join(", ") }, now);
    }

    fn find_current_claim(&self, startd: &str, run: RunId) -> Option<Claim> {
        self.list_job_claims(run.job).into_iter().find_map(|claim| self.find_claim_for_run(startd, claim, run))
    }

    /// Returns the startd and the claim that run job `id`, if `caller` may read its output.
    pub(crate) fn locate_run(&self, caller: &Identity, id: JobId) -> Result<(String, ClaimId), ApiError> {
        let job = self.queue.get(id).ok_or_else(|| ApiError::BadRequest(format!("job {id} is not in the queue")))?;
        if !caller.can_manage_jobs_of(self.queue.get_owner(id)) {
            return Err(ApiError::Forbidden(format!(
                "job {id} is not yours; only its owner and administrators may read its output"
            )));
        }
        let claim = job.claim.filter(|_| !self.is_prefetched(id)).and_then(|claim| self.claims.get(claim));
        let claim = claim.ok_or_else(|| ApiError::BadRequest(format!("job {id} is not running")))?;
        Ok((claim.startd().to_owned(), claim.id()))
    }
}
