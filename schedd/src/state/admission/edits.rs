//! Admission of edits. An edit has the same effect as it would have had in the submit file.

use std::borrow::Cow;
use std::collections::BTreeSet;

use kuntur_classad::{Ad, Name};
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{Now, attr, get_untransformed_attributes, to_untransformed_ad};

use super::layers::{check_storable, to_untransformed_attribute};
use super::{Admission, JobDraft, QuotaUsage};
use crate::state::queue::Job;

impl Admission {
    /// Returns the attributes to set for `edit`. The untransformed job is rewritten with and without `edit`, and only
    /// the difference is applied, so that a rule that is newer than the job does not change unrelated attributes.
    pub(in crate::state) fn transform_edit<'a>(
        &self,
        job: &Ad,
        edit: &'a Ad,
        budget: &ExpansionBudget,
        warnings: &mut Vec<String>,
    ) -> Result<Cow<'a, Ad>, String> {
        if !self.has_rewrite_rules() && get_untransformed_attributes(job).is_none() {
            return Ok(Cow::Borrowed(edit));
        }
        let mut untransformed = to_untransformed_ad(job);
        // The current rules may reject the job without the edit that fixes it.
        let before = self.rewrite_job(&untransformed, budget).map_or_else(|_| job.clone(), JobDraft::into_job);
        untransformed.update(edit);
        let after = self.rewrite_job(&untransformed, budget)?.into_job();
        if after.get(&*attr::JOB_UNIVERSE) != before.get(&*attr::JOB_UNIVERSE) {
            return Err("the pool's transforms would change its universe; submit the job again".into());
        }
        let overridden = edit.iter().filter(|(name, expr)| after.get(*name) != Some(expr));
        warnings.extend(overridden.map(|(name, _)| format!("the pool's rules have changed the {name} that you gave")));

        let mut names: BTreeSet<&Name> = edit.iter().map(|(name, _)| name).collect();
        names.extend(before.differences(&after).filter(|name| **name != *attr::UNTRANSFORMED));
        // Update the value only together with its class, or it would count against no quota.
        let is_stale = |name: &Name| job.get(name) != after.get(name);
        if names.contains(&*attr::PRIORITY_CLASS) || !is_stale(&attr::PRIORITY_CLASS) {
            names.extend(
                [&*attr::PRIORITY_CLASS_VALUE, &*attr::NEVER_PREEMPTS].into_iter().filter(|name| is_stale(name)),
            );
        }
        build_changes(job, &untransformed, &after, names).map(Cow::Owned)
    }

    /// Checks `edited` against the submit requirements and the quotas. Returns the warnings for the user.
    pub(in crate::state) fn validate_edit(
        &self,
        job: &Job,
        edited: &Ad,
        queued_usage: &QuotaUsage,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Vec<String>, String> {
        let warnings = self.requirements.validate_edit(&job.ad, edited, budget, now)?;
        if !self.classes.is_empty() && !job.has_ended() {
            self.classes.validate_quota_inputs(edited)?;
            let mut usage_delta = QuotaUsage::default();
            usage_delta.update_for_ad(edited, 1);
            usage_delta.update_for_ad(&job.ad, -1);
            self.check_quotas(queued_usage, &usage_delta)?;
        }
        Ok(warnings)
    }
}

/// Returns the new values of `names`, and the updated `Untransformed`. A job's layer cannot remove an attribute of its
/// cluster, so a deleted attribute becomes `undefined`.
fn build_changes(job: &Ad, untransformed: &Ad, after: &Ad, names: BTreeSet<&Name>) -> Result<Ad, String> {
    let job_layer = job.own_ad();
    let job_originals = get_untransformed_attributes(&job_layer).cloned().unwrap_or_default();
    let cluster_originals = job.base().and_then(|base| get_untransformed_attributes(base));
    let mut changes = Ad::new();
    let mut new_originals = job_originals.clone();
    for name in names {
        let [original, value] = [untransformed, after].map(|ad| ad.get(name).cloned().unwrap_or_default());
        if after.contains(name) || job.contains(name) {
            changes.set(name, check_storable(&value)?);
        }
        let is_redundant =
            *cluster_originals.and_then(|cluster_originals| cluster_originals.get(name)).unwrap_or(&value) == original;
        if is_redundant { drop(new_originals.remove(name)) } else { new_originals.set(name, original) }
    }
    if new_originals != job_originals {
        changes.set(&*attr::UNTRANSFORMED, to_untransformed_attribute(new_originals)?);
    }
    Ok(changes)
}
