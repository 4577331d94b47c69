//! User actions on queued jobs: remove, hold, release, vacate, suspend, continue, set priority and edit.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::slice;

use kuntur_classad::Ad;
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{JobId, JobStatus, Now, attr, hold_code, to_untransformed_ad};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{JobAction, JobActionRequest, JobActionResponse, JobSelection, JobSelector, JobsQuery};
use kuntur_protocol::credentials::Identity;

use super::edits;
use super::release_warnings::get_release_warning;
use super::transitions::Hold;
use crate::state::batch::{MAX_BATCH_COST, estimate_write_cost};
use crate::state::claims::RunPhase;
use crate::state::queue::MIN_JOB_ID;
use crate::state::{Schedd, admission};

/// Bounded because every selected job stores a copy of the reason.
const MAX_REASON_BYTES: usize = 4096;

impl Schedd {
    /// Returns the jobs that match `selectors`, in the order in which to process them in batches. Jobs with a claim
    /// come last, so that their claims are not reused by jobs that are about to be removed.
    pub(crate) fn list_action_targets(&self, selectors: &[JobSelector]) -> Vec<JobId> {
        let mut unclaimed = Vec::new();
        let mut claimed = Vec::new();
        for (id, job) in self.queue.select_jobs(selectors, MIN_JOB_ID) {
            if job.claim.is_some() { claimed.push(id) } else { unclaimed.push(id) }
        }
        unclaimed.append(&mut claimed);
        unclaimed
    }

    /// Applies an action to all the selected jobs, whatever its cost.
    pub fn apply_action(
        &mut self,
        caller: &Identity,
        request: JobActionRequest,
        now: Now,
    ) -> Result<JobActionResponse, ApiError> {
        self.apply_action_batch(caller, request, usize::MAX, now).map(|(response, _)| response)
    }

    /// Applies an action until the cost of its writes reaches `max_cost`. Also returns the selected jobs that remain.
    pub fn apply_action_batch(
        &mut self,
        caller: &Identity,
        JobActionRequest { selection, action }: JobActionRequest,
        max_cost: usize,
        now: Now,
    ) -> Result<(JobActionResponse, Vec<JobId>), ApiError> {
        let ids = self.select_action_jobs(caller, selection, &action, now)?;
        let budget = admission::create_budget(ids.len());
        let action_bytes = measure_action_bytes(&action);
        let mut response = JobActionResponse::default();
        let mut remaining_ids = ids.into_iter();
        let mut cost = 0;
        while cost < max_cost
            && let Some(id) = remaining_ids.next()
        {
            cost += action_bytes + estimate_write_cost(&self.queue.get_job(id).ad);
            response.merge(self.apply_action_and_report(id, caller, &action, &budget, now));
        }
        Ok((response, remaining_ids.collect()))
    }

    /// Returns how many leading selectors of `request` are disjoint and fit in one batch, and their job count.
    pub(crate) fn measure_selector_batch(&self, request: &JobActionRequest) -> (usize, usize) {
        let selectors = &request.selection.selectors;
        let action_bytes = measure_action_bytes(&request.action);
        let mut ids = BTreeSet::new();
        let mut cost = 0;
        for (index, selector) in selectors.iter().enumerate() {
            let job_count = ids.len();
            for (id, job) in self.queue.select_jobs(slice::from_ref(selector), MIN_JOB_ID) {
                cost += action_bytes + estimate_write_cost(&job.ad);
                if !ids.insert(id) || cost > MAX_BATCH_COST {
                    return (index, job_count);
                }
            }
        }
        (selectors.len(), ids.len())
    }

    /// Returns a response for each selector. The selectors must be disjoint, and share the step budgets of one action.
    pub(crate) fn apply_action_per_selector(
        &mut self,
        caller: &Identity,
        JobActionRequest { selection, action }: JobActionRequest,
        now: Now,
    ) -> Result<Vec<JobActionResponse>, ApiError> {
        let matching_ids = self.select_action_jobs(caller, selection.clone(), &action, now)?;
        let budget = admission::create_budget(matching_ids.len());
        let mut responses = Vec::new();
        for selector in &selection.selectors {
            let mut response = JobActionResponse::default();
            let jobs = self.queue.select_jobs(slice::from_ref(selector), MIN_JOB_ID);
            for id in jobs.map(|(id, _)| id).collect::<Vec<_>>() {
                if matching_ids.binary_search(&id).is_ok() {
                    response.merge(self.apply_action_and_report(id, caller, &action, &budget, now));
                }
            }
            responses.push(response);
        }
        Ok(responses)
    }

    /// Validates `action`, and returns the sorted ids of the jobs in `selection`.
    fn select_action_jobs(
        &self,
        caller: &Identity,
        selection: JobSelection,
        action: &JobAction,
        now: Now,
    ) -> Result<Vec<JobId>, ApiError> {
        if let JobAction::Remove { reason } | JobAction::Hold { reason, .. } | JobAction::Release { reason } = action
            && reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON_BYTES)
        {
            return Err(ApiError::BadRequest(format!("the reason exceeds the limit of {MAX_REASON_BYTES} bytes")));
        }
        if let JobAction::Edit { attributes } = action {
            edits::authorize_edit(attributes, caller)?;
        }
        let listing = self.list_jobs(JobsQuery { selection, limit: None }, now);
        listing.redact_for(caller).into_ids().map_err(ApiError::BadRequest)
    }

    /// Returns the response for job `id` alone.
    fn apply_action_and_report(
        &mut self,
        id: JobId,
        caller: &Identity,
        action: &JobAction,
        budget: &ExpansionBudget,
        now: Now,
    ) -> JobActionResponse {
        match self.apply_action_to_job(id, caller, action, budget, now) {
            Ok(warnings) => JobActionResponse { changed: 1, skipped: Vec::new(), warnings },
            Err(reason) => {
                JobActionResponse { skipped: vec![(reason.into_owned(), 1)], ..JobActionResponse::default() }
            }
        }
    }

    /// Returns the warnings for the user, or the reason for skipping the job.
    fn apply_action_to_job(
        &mut self,
        id: JobId,
        caller: &Identity,
        action: &JobAction,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Vec<String>, Cow<'static, str>> {
        if !caller.can_manage_jobs_of(self.queue.get_owner(id)) {
            return Err("owned by another user".into());
        }
        let reason_or_default = |reason: &Option<String>, verb| {
            let user_reason = reason.clone().filter(|reason| !reason.trim().is_empty());
            user_reason.unwrap_or_else(|| format!("{verb} by {}", caller.name))
        };
        let job = self.queue.get_job(id);
        match (action, job.status) {
            (JobAction::Edit { attributes }, _) => return Ok(self.edit_attributes(id, attributes, budget, now)?),
            (JobAction::ForceRemove, _) => self.force_remove_job(id, reason_or_default(&None, "removed"), now),
            (_, JobStatus::Removed) => return Err("already being removed".into()),
            (JobAction::Remove { reason }, _) => self.remove_job(id, reason_or_default(reason, "removed"), now),
            (_, JobStatus::Completed) => return Err("already completed".into()),
            (JobAction::Hold { .. }, JobStatus::Held) => return Err("already held".into()),
            (JobAction::Hold { .. }, _) if self.get_run_phase(id, job) == RunPhase::CommittingOutputs => {
                return Err("already committing its result".into());
            }
            (JobAction::Hold { reason, subcode }, _) => self.hold_job(
                id,
                Hold {
                    reason: reason_or_default(reason, "held"),
                    code: hold_code::BY_USER,
                    subcode: (*subcode).into(),
                },
                now,
            ),
            (JobAction::Release { reason }, JobStatus::Held) => {
                self.release_job(id, reason_or_default(reason, "released"), now);
                return Ok(Vec::from_iter(get_release_warning(&self.queue.get_job(id).ad)));
            }
            (JobAction::Release { .. }, _) => return Err("not held".into()),
            (JobAction::Vacate { .. }, _) if self.list_job_claims(id).is_empty() => return Err("not running".into()),
            (JobAction::Vacate { fast }, _) => self.vacate_job(id, *fast),
            (JobAction::Suspend, _) => self.suspend_for_user(id, &caller.name, now)?,
            (JobAction::Continue, _) => self.continue_for_user(id, now)?,
            (JobAction::SetPriority(priority), _) => return Ok(self.set_priority(id, *priority, budget, now)?),
            (JobAction::ShiftPriority(delta), _) => {
                let new_priority =
                    to_untransformed_ad(&job.ad).int(&*attr::JOB_PRIO).unwrap_or(0).saturating_add(*delta);
                let priority = new_priority.try_into().map_err(|_| "outside the range of JobPrio after this change")?;
                return Ok(self.set_priority(id, priority, budget, now)?);
            }
        }
        Ok(Vec::new())
    }

    fn set_priority(
        &mut self,
        id: JobId,
        priority: i32,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Vec<String>, String> {
        self.edit_attributes(id, &Ad::from_iter([(&*attr::JOB_PRIO, i64::from(priority))]), budget, now)
    }
}

fn measure_action_bytes(action: &JobAction) -> usize {
    serde_json::to_vec(action).map_or(0, |text| text.len())
}
