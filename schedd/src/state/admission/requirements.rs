//! `SUBMIT_REQUIREMENT_<name>`: a condition that each job must satisfy, and the message if it does not.

use anyhow::Result;
use kuntur_classad::{Ad, Context, Expr, Mentions, Reads, Value};
use kuntur_config::Config;
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{Now, attr};

use super::{evaluate_within_budget, iter_jobs, list_named_knobs, prefix_with_job_id};
use crate::state::job::transitions::truncate_text;
use crate::store::StoredCluster;

pub(super) struct SubmitRequirements {
    /// `MY` in the rules, whose `TARGET` is the job.
    schedd_ad: Ad,
    rules: Vec<SubmitRequirement>,
}

struct SubmitRequirement {
    knob: String,
    condition: Expr,
    references: Reads,
    reason: Expr,
    is_warning: bool,
}

impl SubmitRequirements {
    pub fn new(config: &Config) -> Result<SubmitRequirements> {
        let parse_rule = |knob: String| {
            let condition = config.get_required(&knob)?;
            let mut references = Reads::default();
            references.add(&Mentions::of(&condition));
            let reason = config.get_expr(&format!("{knob}_REASON"))?.unwrap_or_default();
            let is_warning = config.get_bool(&format!("{knob}_IS_WARNING"))?.unwrap_or(false);
            Ok(SubmitRequirement { knob, condition, references, reason, is_warning })
        };
        Ok(SubmitRequirements {
            schedd_ad: Ad::new().with(&*attr::NAME, config.get_required::<String>("SCHEDD_NAME")?),
            rules: list_named_knobs(config, "SUBMIT_REQUIREMENT")?
                .into_iter()
                .map(parse_rule)
                .collect::<Result<_>>()?,
        })
    }

    /// Returns the first rejection, or else one warning for each warning rule that any job fails.
    pub fn validate_submission(
        &self,
        clusters: &[StoredCluster],
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Vec<String>, String> {
        let mut warnings = Vec::new();
        for rule in &self.rules {
            for (id, job) in iter_jobs(clusters) {
                let add_job_id = prefix_with_job_id(id.cluster, id.proc);
                if let Some(warning) = self.evaluate_rule(rule, job, budget, now).map_err(&add_job_id)? {
                    warnings.push(add_job_id(warning));
                    break;
                }
            }
        }
        Ok(warnings)
    }

    /// Evaluates only the rules that reference a changed attribute, so that a job that predates a rule can still be
    /// edited.
    pub fn validate_edit(
        &self,
        job: &Ad,
        edited: &Ad,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Vec<String>, String> {
        let affected_rules = self.rules.iter().filter(|rule| !rule.references.through(edited).alike(job, edited));
        affected_rules.filter_map(|rule| self.evaluate_rule(rule, edited, budget, now).transpose()).collect()
    }

    /// Returns `Ok(None)` if `job` satisfies `rule`, and otherwise a warning or an error.
    fn evaluate_rule(
        &self,
        rule: &SubmitRequirement,
        job: &Ad,
        budget: &ExpansionBudget,
        now: Now,
    ) -> Result<Option<String>, String> {
        let SubmitRequirement { knob, condition, reason, is_warning, .. } = rule;
        let context = Context::new(&self.schedd_ad).target(job).at(now.unix());
        let evaluate_expr =
            |expr| evaluate_within_budget(context, expr, budget).map_err(|error| format!("the pool's {knob}: {error}"));
        let result = evaluate_expr(condition)?;
        if result.holds() {
            return Ok(None);
        }
        let message = match evaluate_expr(reason)?.as_str() {
            Some(reason) => format!("{} ({knob})", truncate_text(reason)),
            None if matches!(result, Value::Undefined) => {
                format!("the pool's {knob}, which is {condition}, is undefined: it reads an attribute that is not set")
            }
            None => format!("it does not meet the pool's {knob}, which is {condition}"),
        };
        if *is_warning { Ok(Some(message)) } else { Err(message) }
    }
}
