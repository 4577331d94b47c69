//! Admission control. Transforms and the priority class rewrite a job, and then submit requirements and quotas validate
//! it. Edits pass through the same steps.

mod ad_transform;
mod draft;
mod edits;
pub mod formulas;
mod interpreter;
mod layers;
mod priority_classes;
mod quotas;
mod requirements;
pub mod staging;
pub mod submit;
mod substitution;
mod transform;

use anyhow::Result;
use draft::{JobDraft, Rewrite};
use kuntur_classad::{Ad, Context, Expr, Meter, Value};
use kuntur_config::Config;
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{JobId, Now};
use priority_classes::PriorityClasses;
pub(super) use quotas::QuotaUsage;
use requirements::SubmitRequirements;
use transform::Transform;

use crate::store::StoredCluster;

const STEPS_PER_EVALUATION: usize = 100_000;
/// The steps that each job adds to the budget of a submission or an edit.
const STEPS_PER_JOB: usize = 5000;
const BUDGET_EXCEEDED: &str = "evaluation exceeds the step limit";

pub(crate) struct Admission {
    config: Config,
    transforms: Vec<Transform>,
    requirements: SubmitRequirements,
    classes: PriorityClasses,
}

/// A submission that may be queued if `quota_usage` fits the quotas.
pub(super) struct AdmittedSubmission {
    pub clusters: Vec<StoredCluster>,
    pub quota_usage: QuotaUsage,
    pub warnings: Vec<String>,
}

impl Admission {
    pub(super) fn new(config: &Config) -> Result<Admission> {
        let transforms =
            list_named_knobs(config, "JOB_TRANSFORM")?.into_iter().map(|knob| Transform::new(config, knob));
        Ok(Admission {
            transforms: transforms.collect::<Result<_>>()?,
            requirements: SubmitRequirements::new(config)?,
            classes: PriorityClasses::new(config)?,
            config: config.clone(),
        })
    }

    pub(super) fn admit(&self, mut clusters: Vec<StoredCluster>, now: Now) -> Result<AdmittedSubmission, String> {
        let budget = create_budget(clusters.iter().map(|cluster| cluster.jobs.len()).sum());
        for cluster in clusters.iter_mut().filter(|_| self.has_rewrite_rules()) {
            let rewrites = self.rewrite_cluster(cluster, &budget)?;
            layers::apply_rewrites(cluster, &rewrites, &budget)?;
        }
        let warnings = self.requirements.validate_submission(&clusters, &budget, now)?;
        let mut quota_usage = QuotaUsage::default();
        for (id, job) in iter_jobs(&clusters) {
            if !self.classes.is_empty() {
                self.classes.validate_quota_inputs(job).map_err(prefix_with_job_id(id.cluster, id.proc))?;
            }
            quota_usage.update_for_ad(job, 1);
        }
        Ok(AdmittedSubmission { clusters, quota_usage, warnings })
    }

    pub(super) fn check_quotas(&self, queued_usage: &QuotaUsage, usage_delta: &QuotaUsage) -> Result<(), String> {
        for quotas in self.classes.quotas() {
            quotas.check_usage(queued_usage, usage_delta)?;
        }
        Ok(())
    }

    fn has_rewrite_rules(&self) -> bool {
        !self.transforms.is_empty() || !self.classes.is_empty()
    }

    /// Returns each rewrite with the number of consecutive jobs that agree on all the attributes that it read.
    fn rewrite_cluster(
        &self,
        cluster: &StoredCluster,
        budget: &ExpansionBudget,
    ) -> Result<Vec<(Rewrite, usize)>, String> {
        let mut rewrites = Vec::new();
        let mut remaining = &cluster.jobs[..];
        while let [(proc, first), others @ ..] = remaining {
            let draft = self.rewrite_job(first, budget).map_err(prefix_with_job_id(cluster.id, *proc))?;
            let equivalent_count = others.iter().take_while(|(_, job)| draft.applies_equally_to(first, job)).count();
            rewrites.push((draft.into_rewrite(), 1 + equivalent_count));
            remaining = &others[equivalent_count..];
        }
        Ok(rewrites)
    }

    fn rewrite_job<'a>(&self, job: &Ad, budget: &'a ExpansionBudget) -> Result<JobDraft<'a>, String> {
        let mut draft = JobDraft::from_job(job, budget);
        for transform in &self.transforms {
            transform.apply(&mut draft, &self.config)?;
        }
        draft.fold_written_formulas()?;
        self.classes.apply(&mut draft)?;
        Ok(draft)
    }
}

/// Returns the distinct knobs that `<family>_NAMES` lists.
fn list_named_knobs(config: &Config, family: &str) -> Result<Vec<String>> {
    let names_knob = format!("{family}_NAMES");
    let mut knobs = Vec::<String>::new();
    for knob in config.get_list(&names_knob).iter().map(|name| format!("{family}_{name}")) {
        if config.get_raw(&knob).is_none_or(str::is_empty) {
            return Err(config.error(&names_knob, format!("{knob} is not set")).into());
        } else if !knobs.iter().any(|existing| existing.eq_ignore_ascii_case(&knob)) {
            knobs.push(knob);
        }
    }
    Ok(knobs)
}

pub(super) fn create_budget(job_count: usize) -> ExpansionBudget {
    let budget = ExpansionBudget::default();
    budget.add_steps(STEPS_PER_JOB * job_count);
    budget
}

/// Evaluates `expr`. Exceeding the budget is an error, or an expensive job could bypass a rule.
fn evaluate_within_budget(context: Context, expr: &Expr, budget: &ExpansionBudget) -> Result<Value, String> {
    // Charge in advance, so that once the budget is exhausted the remaining jobs are rejected without evaluation.
    budget.charge_steps(STEPS_PER_EVALUATION).map_err(|_| BUDGET_EXCEEDED)?;
    let meter = Meter::new(STEPS_PER_EVALUATION);
    let value = context.metered(&meter).evaluate(expr);
    budget.add_steps(STEPS_PER_EVALUATION.saturating_sub(meter.used()));
    (!meter.is_spent()).then_some(value).ok_or_else(|| BUDGET_EXCEEDED.into())
}

fn iter_jobs(clusters: &[StoredCluster]) -> impl Iterator<Item = (JobId, &Ad)> {
    clusters
        .iter()
        .flat_map(|cluster| cluster.jobs.iter().map(|(proc, job)| (JobId { cluster: cluster.id, proc: *proc }, &**job)))
}

fn prefix_with_job_id(cluster: u32, proc: u32) -> impl Fn(String) -> String {
    move |message| format!("job {}: {message}", JobId { cluster, proc })
}
