//! Which attributes of a queued job may be edited, and when.

use std::sync::LazyLock;

use kuntur_classad::{Ad, Name, Reads};
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{JobId, Now, attr};
use kuntur_protocol::ApiError;
use kuntur_protocol::credentials::{Identity, Role};

use super::expansion;
use crate::state::Schedd;
use crate::state::admission::formulas::evaluate_formulas;
use crate::state::admission::submit::validate_job;
use crate::state::queue::cluster::has_materialize_limit;

/// The attributes that determine a run's accounting, file transfer, time limit and gang policy.
const IMMUTABLE_WHILE_RUNNING: &str = "AccountingGroup AcctGroup AcctGroupUser ConcurrencyLimits Cmd Err In Iwd Out \
    AllowedExecuteDuration PriorityClass PreserveRelativePaths ShouldTransferFiles WhenToTransferOutput \
    AllocationRule MaxHosts MinHosts OnMemberLoss ParallelShutdownPolicy ReplacementTimeout";
const IMMUTABLE_PREFIXES: [&str; 3] = ["request", "stream", "transfer"];

/// Rejects `attributes` that `caller` may not set on any job.
pub fn authorize_edit(attributes: &Ad, caller: &Identity) -> Result<(), ApiError> {
    for (name, _) in attributes.iter() {
        if *name == *attr::JOB_STATUS {
            return Err(ApiError::BadRequest("JobStatus cannot be edited; use hold, release or rm".into()));
        } else if *name == *attr::JOB_UNIVERSE {
            return Err(ApiError::BadRequest("JobUniverse cannot be edited; submit the job again".into()));
        } else if *name == *kuntur_model::dag::attr::DAGMAN_JOB_ID {
            return Err(ApiError::BadRequest(
                "DAGManJobId cannot be edited, because its DAG would lose the job".into(),
            ));
        } else if attr::SCHEDD_MANAGED.contains(name)
            || expansion::get_original_name(name).is_some()
            || strip_prefix_ignore_case(name, "MachineAttr").is_some()
        {
            return Err(ApiError::Forbidden(format!("{name} cannot be edited, because only the schedd sets it")));
        } else if caller.role != Role::Admin && attr::ACCOUNTING.iter().any(|accounting_name| name == accounting_name) {
            let hint = "submit the job again, or have an administrator run `kuntur qedit`";
            return Err(ApiError::Forbidden(format!(
                "{name} determines the job's account, so a user cannot edit it; {hint}"
            )));
        }
    }
    Ok(())
}

impl Schedd {
    /// Applies an edit, and returns the warnings for the user.
    pub(in crate::state) fn edit_attributes(
        &mut self,
        id: JobId,
        attributes: &Ad,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Vec<String>, String> {
        let (edited, warnings) = self.build_edited_ad(id, attributes, budget, now)?;
        self.edit_job(id, |job| job.ad = edited.into());
        self.notify_dag_of_edit(id, attributes);
        self.archive_unless_retained(id, now);
        Ok(warnings)
    }

    /// Returns the ad of job `id` after the edit and the warnings, or an error if the edit is not allowed.
    pub(in crate::state) fn build_edited_ad(
        &self,
        id: JobId,
        attributes: &Ad,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<(Ad, Vec<String>), String> {
        let job = self.queue.get_job(id);
        let admission = &self.settings.admission;
        let mut warnings = Vec::new();
        let changes = admission.transform_edit(&job.ad, attributes, budget, &mut warnings)?;
        if let Some((name, _)) =
            changes.iter().find(|(name, _)| job.claim.is_some() && is_immutable_while_running(name))
        {
            return Err(format!("{name} cannot change during a run; hold the job first"));
        }
        if has_materialize_limit(&changes) && !has_materialize_limit(&job.ad) {
            return Err("submitted without max_idle or max_materialize, so its cluster is fully materialized".into());
        }
        let mut edited = Ad::clone(&job.ad);
        edited.update(&changes);
        edited.update(&evaluate_formulas(&edited, budget, now)?);
        if attributes.contains(&*attr::REQUEST_MEMORY) {
            edited.set(&*attr::HAS_EXPLICIT_REQUEST_MEMORY, true);
        }
        validate_job(&mut edited)?;
        warnings.extend(admission.validate_edit(job, &edited, &self.queue.quota_usage, budget, now)?);
        Ok((edited, warnings))
    }
}

fn is_immutable_while_running(name: &Name) -> bool {
    static NAMES: LazyLock<Reads> = LazyLock::new(|| IMMUTABLE_WHILE_RUNNING.split_whitespace().collect());
    NAMES.contains(name) || IMMUTABLE_PREFIXES.iter().any(|prefix| strip_prefix_ignore_case(name, prefix).is_some())
}

pub fn strip_prefix_ignore_case<'a>(name: &'a Name, prefix: &str) -> Option<&'a str> {
    let (head, rest) = name.as_str().split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}
