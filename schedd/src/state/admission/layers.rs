//! Applies rewrites to a cluster, storing shared values in the cluster ad.
//!
//! Each layer's `Untransformed` has the submitted values of the rewritten attributes, with `undefined` for absent ones.
//! An edit starts from those, so that no transform is applied to its own output.

use std::collections::BTreeMap;
use std::sync::Arc;

use kuntur_classad::limits::MAX_NESTING;
use kuntur_classad::{Ad, Expr, Name, Node};
use kuntur_config::macros::ExpansionBudget;
use kuntur_model::attr;

use super::draft::Rewrite;
use super::prefix_with_job_id;
use super::submit::validate_job;
use crate::store::StoredCluster;

/// The cost of storing one expression node in a job's layer. It bounds the growth of a submission.
const STEPS_PER_STORED_NODE: usize = 4;

/// Applies `rewrites`, each of which is paired with the number of consecutive jobs that it is for.
pub(super) fn apply_rewrites(
    cluster: &mut StoredCluster,
    rewrites: &[(Rewrite, usize)],
    budget: &ExpansionBudget,
) -> Result<(), String> {
    let rewrites_by_job = || rewrites.iter().flat_map(|(rewrite, count)| std::iter::repeat_n(rewrite, *count));
    let mut shared: BTreeMap<&Name, Option<&Expr>> = BTreeMap::new();
    shared.extend(rewrites.iter().flat_map(|(rewrite, _)| rewrite).map(|(name, _)| (name, None)));
    if shared.is_empty() {
        return Ok(());
    }
    let jobs = std::mem::take(&mut cluster.jobs);
    for (name, shared_value) in &mut shared {
        // Share the first job's value, unless another job has none, because a layer cannot remove an attribute.
        let mut values =
            jobs.iter().zip(rewrites_by_job()).map(|((_, job), rewrite)| get_rewritten_value(job, rewrite, name));
        *shared_value = values.next().flatten().filter(|_| values.all(|value| value.is_some()));
    }
    let base =
        Arc::new(build_cluster_ad(&cluster.ad, &shared).map_err(|error| format!("cluster {}: {error}", cluster.id))?);
    for ((proc, job), rewrite) in jobs.iter().zip(rewrites_by_job()) {
        let job = build_job_ad(job, rewrite, &shared, &base, budget).map_err(prefix_with_job_id(cluster.id, *proc))?;
        cluster.jobs.push((*proc, job.into()));
    }
    cluster.ad = base;
    Ok(())
}

fn get_rewritten_value<'a>(job: &'a Ad, rewrite: &'a Rewrite, name: &Name) -> Option<&'a Expr> {
    rewrite
        .iter()
        .find(|(written_name, _)| written_name == name)
        .map_or_else(|| job.get(name), |(_, value)| value.as_ref())
}

fn build_cluster_ad(untransformed: &Ad, shared: &BTreeMap<&Name, Option<&Expr>>) -> Result<Ad, String> {
    let mut ad = untransformed.clone();
    for (name, value) in shared {
        match value {
            Some(value) => ad.set(*name, check_storable(value)?),
            None => drop(ad.remove(*name)),
        }
    }
    let originals = shared.keys().map(|name| (*name, untransformed.get(*name).cloned().unwrap_or_default()));
    ad.set(&*attr::UNTRANSFORMED, to_untransformed_attribute(originals.collect())?);
    ad.check_headroom()?;
    attr::check_literal_attributes(&ad)?;
    Ok(ad)
}

fn build_job_ad(
    untransformed: &Ad,
    rewrite: &Rewrite,
    shared: &BTreeMap<&Name, Option<&Expr>>,
    base: &Arc<Ad>,
    budget: &ExpansionBudget,
) -> Result<Ad, String> {
    let layer_attributes = untransformed.own().map(|(name, expr)| (name, expr.clone()));
    let (originals, mut layer): (Vec<_>, Vec<_>) = layer_attributes.partition(|(name, _)| shared.contains_key(name));
    for (name, shared_value) in shared {
        if let Some(value) =
            get_rewritten_value(untransformed, rewrite, name).filter(|value| Some(*value) != *shared_value)
        {
            let too_large = |_| "the pool's transforms make this submission too large; submit it in parts";
            budget.charge_steps(STEPS_PER_STORED_NODE * value.size()).map_err(too_large)?;
            layer.push((name, check_storable(value)?));
        }
    }
    if !originals.is_empty() {
        layer.push((&attr::UNTRANSFORMED, to_untransformed_attribute(originals.into_iter().collect())?));
    }
    let mut job = layer.into_iter().collect::<Ad>().with_base(base.clone());
    validate_job(&mut job).map(|()| job)
}

pub(super) fn to_untransformed_attribute(originals: Ad) -> Result<Expr, String> {
    check_storable(&Expr::new(Node::Ad(originals)))
}

/// Returns a copy of `expr`, or an error if it is nested too deeply to be parsed from the store.
pub(super) fn check_storable(expr: &Expr) -> Result<Expr, String> {
    if expr.height() >= MAX_NESTING / 2 {
        Expr::parse(&expr.to_string()).map_err(|error| format!("after the transforms, {}", error.message()))?;
    }
    Ok(expr.clone())
}
