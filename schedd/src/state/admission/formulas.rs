//! Replaces a formula for a job's account or concurrency limits by its value, because authorization and the
//! negotiator's counts need a value that cannot change.

use std::sync::{Arc, LazyLock};

use kuntur_classad::{Ad, Context, Expr, Mentions, Name, Value};
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::{Now, attr};
use kuntur_protocol::api::{ClusterJobs, SubmitRequest};

use super::{create_budget, evaluate_within_budget, prefix_with_job_id};

pub(super) static FOLDED_ATTRIBUTES: LazyLock<Vec<Name>> =
    LazyLock::new(|| attr::ACCOUNTING.map(Name::from).into_iter().chain([attr::CONCURRENCY_LIMITS.clone()]).collect());

/// Returns the value of `expr`, which is attribute `name`, or `None` if it is a literal.
pub(super) fn fold_formula(
    name: &Name,
    expr: &Expr,
    evaluate: impl FnOnce(&Expr) -> Result<Value, String>,
) -> Result<Option<Expr>, String> {
    if expr.as_literal().is_some() {
        return Ok(None);
    } else if let Some(slot_name) = Mentions::of(expr).other(|_| true).next() {
        return Err(format!("{name} is evaluated before the job is matched, so it cannot read TARGET.{slot_name}"));
    }
    match evaluate(expr).map_err(|error| format!("{name}: {error}"))? {
        value @ (Value::String(_) | Value::Undefined) => Ok(Some(value.into())),
        value => Err(format!("{name} must evaluate to a string, not to {:.100}", value.to_string())),
    }
}

/// Returns the values of the formulas in `job`.
pub(in crate::state) fn evaluate_formulas(job: &Ad, budget: &ExpansionBudget, now: Now) -> Result<Ad, String> {
    let mut values = Ad::new();
    for name in FOLDED_ATTRIBUTES.iter() {
        let evaluate = |expr: &Expr| evaluate_within_budget(Context::new(job).at(now.unix()), expr, budget);
        if let Some(expr) = job.get(name) {
            values.extend(fold_formula(name, expr, evaluate)?.map(|value| (name, value)));
        }
    }
    Ok(values)
}

/// Replaces the formulas in all jobs that `owner` submits.
pub(crate) fn fold_submission(submit: &mut SubmitRequest, owner: &str, now: Now) -> Result<(), String> {
    let has_formula =
        |ad: &Ad| FOLDED_ATTRIBUTES.iter().any(|name| ad.get(name).is_some_and(|expr| expr.as_literal().is_none()));
    let budget = create_budget(submit.job_count());
    for cluster in &mut submit.clusters {
        if has_formula(&cluster.ad) || cluster.jobs.iter().any(has_formula) {
            fold_cluster(cluster, owner, &budget, now)?;
        }
    }
    Ok(())
}

fn fold_cluster(cluster: &mut ClusterJobs, owner: &str, budget: &ExpansionBudget, now: Now) -> Result<(), String> {
    let base = Arc::new(cluster.ad.clone());
    let identity = Ad::new().with(&*attr::OWNER, owner).with(&*attr::CLUSTER_ID, cluster.id);
    let identity = identity.with(&*attr::Q_DATE, now.unix()).with(&*attr::PROC_ID, 0);
    for (proc, layer) in (0..).zip(&mut cluster.jobs) {
        let job = identity.clone().with(&*attr::PROC_ID, proc).with_base(layer.clone().with_base(base.clone()).into());
        let values = evaluate_formulas(&job, budget, now).map_err(prefix_with_job_id(cluster.id, proc))?;
        for (name, value) in values.own() {
            // The cluster gets the first value in place of its formula, and a job keeps only a different one.
            if cluster.ad.get(name).is_some_and(|expr| expr.as_literal().is_none()) {
                cluster.ad.set(name, value.clone());
            }
            if layer.contains(name) || cluster.ad.get(name) != Some(value) {
                layer.set(name, value.clone());
            }
        }
    }
    Ok(())
}
