//! Expansion of `$$(Attr)`, `$$(Attr:default)` and `$$([expression])` from the matched slot.
//!
//! The values are stored in the job as `MATCH_EXP_<attribute>`, so that they are stable for the whole run.

use kuntur_classad::limits::BYTES_PER_STEP;
use kuntur_classad::{Ad, Context, Expr, Meter, Name, Value};
use kuntur_model::{Now, attr, inline_environment, to_node_ad};

use super::edits::strip_prefix_ignore_case;
use crate::store::{ClaimRecord, GangNode};

const MACRO_PREFIX: &str = "$$(";
/// The step budget for all values of one run. Output bytes count too, so this also bounds their size.
const MAX_EXPANSION_STEPS: usize = 100_000;

/// Returns the `MATCH_EXP_` attributes for a run on the claim of `record`, or why expansion failed.
pub fn expand_for_run(job: &Ad, record: &ClaimRecord, now: Now) -> Result<Vec<(Name, String)>, String> {
    let layers = std::iter::successors(Some(job), |layer| layer.base().map(|base| &**base));
    if !layers.flat_map(Ad::own).any(|(_, expr)| as_template(expr).is_some()) {
        return Ok(Vec::new());
    }
    let slot = record.build_slot_ad();
    let meter = Meter::new(MAX_EXPANSION_STEPS);
    let is_user_attribute = |name: &Name| !attr::SCHEDD_MANAGED.contains(name) && get_original_name(name).is_none();
    let templates = job
        .iter()
        .filter(|(name, _)| is_user_attribute(name))
        .filter_map(|(name, expr)| Some((name, as_template(expr)?)));
    let expanded = templates.map(|(name, text)| match expand_template(text, job, &slot, &meter, now) {
        Ok(text) => Ok((format!("{}{name}", attr::EXPANDED_PREFIX).into(), text)),
        Err(error) => Err(format!("cannot expand the job's {name} on {}: {error}", record.slot)),
    });
    let values: Vec<_> = expanded.collect::<Result<_, _>>()?;
    Ad::from_iter(values.clone())
        .check_headroom()
        .map(|()| values)
        .map_err(|error| format!("with $$() expanded, {error}"))
}

/// Returns the `MATCH_EXP_` attributes that depend on the `node` number of a gang member.
pub fn expand_for_node(job: &Ad, node: u32) -> Ad {
    let node_ad = to_node_ad(job, node);
    let changed = node_ad.differences(job).filter(|name| **name != *attr::NODE);
    changed
        .filter_map(|name| Some((Name::from(format!("{}{name}", attr::EXPANDED_PREFIX)), node_ad.get(name)?.clone())))
        .collect()
}

/// Returns the job ad to send to one member of a gang.
pub fn build_member_ad(job: &Ad, gang_node: &GangNode) -> Ad {
    let mut ad = job.clone().with(&*attr::NODE, i64::from(gang_node.node));
    store_values(&mut ad, Vec::new());
    ad.update(&gang_node.values);
    apply_values(&ad)
}

/// Replaces the previous run's `MATCH_EXP_` attributes with `values`.
pub fn store_values(job: &mut Ad, values: Vec<(Name, String)>) {
    let stale: Vec<Name> =
        job.own().filter(|(name, _)| get_original_name(name).is_some()).map(|(name, _)| name.clone()).collect();
    for name in &stale {
        job.remove(name);
    }
    job.extend(values);
}

/// Returns a copy of `job` in which each `MATCH_EXP_` value replaces its original attribute.
pub fn apply_values(job: &Ad) -> Ad {
    let mut ad = inline_environment(job).into_owned();
    // Values that a transform has deleted must not reach the machine.
    ad.remove(&*attr::UNTRANSFORMED);
    ad.extend(job.own().filter_map(|(name, value)| Some((get_original_name(name)?, value.clone()))));
    ad
}

/// Returns `name` without its `MATCH_EXP_` prefix, if it has one.
pub fn get_original_name(name: &Name) -> Option<&str> {
    strip_prefix_ignore_case(name, attr::EXPANDED_PREFIX)
}

fn as_template(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.as_str().filter(|text| text.contains(MACRO_PREFIX))
}

fn expand_template(mut remaining: &str, job: &Ad, slot: &Ad, meter: &Meter, now: Now) -> Result<String, String> {
    let mut output = String::new();
    while let Some((before, after)) = remaining.split_once(MACRO_PREFIX) {
        let (value, after) = match after.strip_prefix('[') {
            Some(after) => {
                let (source, after) = after.split_once("])").ok_or("$$([ has no closing ])")?;
                (evaluate_expression_macro(source, Context::new(job).target(slot).at(now.unix()).metered(meter)), after)
            }
            None => {
                let (source, after) = after.split_once(')').ok_or("$$( has no closing bracket")?;
                (evaluate_attribute_macro(source, Context::new(slot).target(job).at(now.unix()).metered(meter)), after)
            }
        };
        meter.spend(1 + value.as_ref().map_or(0, String::len) / BYTES_PER_STEP);
        if meter.is_spent() {
            return Err("its $$() values exceed the limit on size and evaluation steps".into());
        }
        output.extend([before, &value?]);
        remaining = after;
    }
    Ok(output + remaining)
}

fn evaluate_expression_macro(source: &str, job: Context) -> Result<String, String> {
    let expr: Expr = source.parse().map_err(|error| format!("$$([{source}]) is not a valid expression: {error}"))?;
    let value = job.evaluate(&expr);
    format_value(&value).ok_or_else(|| format!("$$([{source}]) is {value}"))
}

fn evaluate_attribute_macro(source: &str, slot: Context) -> Result<String, String> {
    let (name, default) = source.split_once(':').map_or((source, None), |(name, default)| (name, Some(default)));
    if name.eq_ignore_ascii_case("DOLLARDOLLAR") {
        return Ok("$$".into());
    }
    format_value(&slot.attribute(name.trim())).or(default.map(str::to_owned)).ok_or_else(|| {
        format!("the slot has no {name}; give a default, as in $$({name}:value), or ask for it in requirements")
    })
}

fn format_value(value: &Value) -> Option<String> {
    match value {
        Value::Undefined | Value::Error => None,
        Value::String(text) => Some(text.to_string()),
        other => Some(other.to_string()),
    }
}
