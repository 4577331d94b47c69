//! Warns about group quotas that are valid individually but inconsistent together.

use kuntur_config::{Config, Error};

use super::Group;
use super::groups::Groups;
use crate::policy::{Policy, Quota};

/// The rounding error allowed in sums of decimal fractions.
const TOLERANCE: f64 = 1e-6;

/// Returns the problems in the negotiator's knobs. The pool's size is unknown, so quotas are not compared with it.
pub fn check_config(config: &Config) -> Vec<Error> {
    let groups = match Policy::new(config) {
        Ok(policy) => Groups::new(&policy.shares.groups),
        Err(error) => return vec![error],
    };
    let config = &config.for_daemon("NEGOTIATOR");
    let check_group = |group: &Group| {
        let children: Vec<_> = group.children.iter().map(|child| &groups.0[*child]).collect();
        [
            check_missing_quota(config, group),
            check_dynamic_quotas(config, &children),
            check_static_quotas(config, group, &children),
        ]
    };
    groups.0.iter().flat_map(check_group).flatten().collect()
}

fn get_quota_knob(group: &Group) -> String {
    let prefix = if matches!(group.policy.quota, Quota::Dynamic(_)) { "DYNAMIC_" } else { "" };
    format!("GROUP_QUOTA_{prefix}{}", group.policy.name)
}

fn check_missing_quota(config: &Config, group: &Group) -> Option<Error> {
    let problem = format!("{} has no quota and accepts no surplus, so its jobs can never run", group.policy.name);
    (!group.policy.accepts_surplus && config.get_text(&get_quota_knob(group)).is_none())
        .then(|| config.error("GROUP_NAMES", problem))
}

fn check_dynamic_quotas(config: &Config, siblings: &[&Group]) -> Option<Error> {
    let (last_knob, sum, description) =
        sum_quotas(siblings, |quota| if let Quota::Dynamic(fraction) = quota { fraction } else { 0.0 })?;
    (sum > 1.0 + TOLERANCE)
        .then(|| config.error(&last_knob, format!("{description}, which is more than 1, so each is scaled down")))
}

fn check_static_quotas(config: &Config, parent: &Group, children: &[&Group]) -> Option<Error> {
    let (Quota::Static(parent_quota), name) = (parent.policy.quota, &parent.policy.name) else { return None };
    let (last_knob, sum, description) =
        sum_quotas(children, |quota| if let Quota::Static(amount) = quota { amount } else { 0.0 })?;
    let oversubscription_knob = "NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION";
    let is_intended = config.is_set(oversubscription_knob) && config.get_bool(oversubscription_knob) == Ok(Some(true));
    if sum > parent_quota + TOLERANCE && !is_intended {
        return Some(
            config.error(&last_knob, format!("{description}, which is more than the {parent_quota} of {name}")),
        );
    }
    let starved =
        children.iter().find(|child| matches!(child.policy.quota, Quota::Dynamic(fraction) if fraction > 0.0))?;
    let problem =
        format!("no quota is left for this fraction: {description}, and the quota of {name} is {parent_quota}");
    (sum > parent_quota - TOLERANCE).then(|| config.error(&get_quota_knob(starved), problem))
}

/// For the `groups` with a positive amount, returns the last one's knob, the sum, and a description of the sum.
fn sum_quotas(groups: &[&Group], get_amount: fn(Quota) -> f64) -> Option<(String, f64, String)> {
    let parts = groups.iter().map(|group| (*group, get_amount(group.policy.quota)));
    let parts: Vec<_> = parts.filter(|(_, amount)| *amount > 0.0).collect();
    let terms: Vec<_> = parts.iter().map(|(group, amount)| format!("{} ({amount})", group.policy.name)).collect();
    let sum: f64 = parts.iter().map(|(_, amount)| amount).sum();
    let description = format!("the quotas of {} add up to {}", terms.join(", "), (sum * 1e6).round() / 1e6);
    Some((get_quota_knob(parts.last()?.0), sum, description))
}
