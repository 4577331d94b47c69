//! The configured concurrency limits, quotas and ceilings, computed independently of the negotiator.
//!
//! Assumes that a slot's weight is its core count, and that each limit is set by its own knob.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use kuntur_config::Config;
use kuntur_model::ConcurrencyLimits;

#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub submitter: &'a str,
    pub weight: f64,
    pub limits: &'a ConcurrencyLimits,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cap {
    Limit(String),
    Quota(String),
    Ceiling(String),
}

impl Cap {
    fn get_units(&self, charge: Charge) -> f64 {
        let in_group = |group| charge.submitter.strip_prefix(group).is_some_and(|rest| rest.starts_with('.'));
        let nice_user = charge.submitter.strip_prefix("nice-user.");
        match self {
            Cap::Limit(limit) => charge.limits.iter().filter(|(name, _)| name == limit).map(|(_, units)| units).sum(),
            Cap::Quota(group) if in_group(group) => charge.weight,
            Cap::Ceiling(submitter) if [Some(charge.submitter), nice_user].contains(&Some(submitter)) => charge.weight,
            _ => 0.0,
        }
    }
}

#[derive(Default)]
pub struct Caps {
    /// Each time at which the caps changed, with the new caps.
    history: Vec<(Duration, BTreeMap<Cap, f64>)>,
    /// Ceilings that the negotiator has received but not committed.
    uncommitted_ceilings: Vec<(String, Option<f64>)>,
    /// How long after the negotiator's last reuse permission a claim may still start a job, if connections fail.
    pub max_reuse_delay: Duration,
}

impl Caps {
    pub fn configure(&mut self, config: &Config, pool_weight: f64, now: Duration) -> Result<()> {
        let mut caps = self.get_current_caps();
        caps.retain(|cap, _| matches!(cap, Cap::Ceiling(_)));
        for (knob, name) in config.find_with_suffix("_LIMIT") {
            caps.extend(config.get_number(&knob)?.map(|size| (Cap::Limit(name.to_ascii_lowercase()), size)));
        }
        let groups = config.get_list("GROUP_NAMES");
        for group in &groups {
            let accepts_surplus_setting = config.get_bool(&format!("GROUP_ACCEPT_SURPLUS_{group}"))?;
            if !accepts_surplus_setting.unwrap_or(config.get_required("GROUP_ACCEPT_SURPLUS")?) {
                let quota = compute_quota(config, &groups, group, pool_weight);
                caps.insert(Cap::Quota(group.clone()), if quota > 0.0 { quota.max(1.0) } else { 0.0 });
            }
        }
        self.history.push((now, caps));
        // A reuse permission lasts three intervals, and a job dispatched under it may start until its lease expires.
        let (interval, lease): (Duration, i64) =
            (config.get_required("NEGOTIATOR_INTERVAL")?, config.get_required("JOB_DEFAULT_LEASE_DURATION")?);
        self.max_reuse_delay = self.max_reuse_delay.max(3 * interval + Duration::from_secs(lease.unsigned_abs()));
        Ok(())
    }

    pub fn set_ceiling(&mut self, submitter: String, ceiling: Option<f64>) {
        self.uncommitted_ceilings.push((submitter, ceiling));
    }

    pub fn discard_uncommitted(&mut self) {
        self.uncommitted_ceilings.clear();
    }

    pub fn record_commit(&mut self, now: Duration) {
        for (submitter, ceiling) in std::mem::take(&mut self.uncommitted_ceilings) {
            let mut caps = self.get_current_caps();
            caps.insert(Cap::Ceiling(submitter), ceiling.unwrap_or(f64::INFINITY));
            self.history.push((now, caps));
        }
    }

    fn get_current_caps(&self) -> BTreeMap<Cap, f64> {
        self.history.last().map_or_default(|(_, caps)| caps.clone())
    }

    /// Returns the current quotas that apply to all of `submitters`.
    pub fn list_common_quotas(&self, submitters: &BTreeSet<String>) -> impl Iterator<Item = f64> {
        let is_common = |cap: &Cap| {
            let limits = &ConcurrencyLimits::default();
            submitters.iter().all(|submitter| cap.get_units(Charge { submitter, weight: 1.0, limits }) > 0.0)
        };
        self.get_current_caps().into_iter().filter(move |(cap, _)| is_common(cap)).map(|(_, quota)| quota)
    }

    /// Describes a cap of `new_charge` for which the sum of `charges` exceeds the cap's highest value since `since`.
    pub fn find_exceeded_cap(&self, new_charge: Charge, charges: &[Charge], since: Duration) -> Option<String> {
        let first_index = self.history.partition_point(|(time, _)| *time < since).saturating_sub(1);
        self.history.last()?.1.keys().filter(|cap| cap.get_units(new_charge) > 0.0).find_map(|cap| {
            let values =
                self.history[first_index..].iter().map(|(_, caps)| caps.get(cap).copied().unwrap_or(f64::INFINITY));
            let size = values.fold(0.0, f64::max);
            let used = charges.iter().map(|charge| cap.get_units(*charge)).sum::<f64>();
            (used > size + 1e-6).then(|| format!("{cap:?}, with {used} of {size}"))
        })
    }
}

/// Returns the quota of `group` when all machines are connected.
fn compute_quota(config: &Config, groups: &[String], group: &str, pool_weight: f64) -> f64 {
    let get_setting =
        |infix: &str, group: &str| config.get_number(&format!("GROUP_QUOTA_{infix}{group}")).ok().flatten();
    let Some(fraction) = get_setting("DYNAMIC_", group) else { return get_setting("", group).unwrap_or(0.0) };
    let get_parent = |group: &str| group.rsplit_once('.').map(|(parent, _)| parent.to_owned());
    let siblings = || groups.iter().filter(|other| get_parent(other) == get_parent(group));
    let sum_siblings = |infix| siblings().filter_map(|sibling| get_setting(infix, sibling)).sum::<f64>();
    let parent_quota =
        get_parent(group).map_or(pool_weight, |parent| compute_quota(config, groups, &parent, pool_weight));
    fraction / sum_siblings("DYNAMIC_").max(1.0) * (parent_quota - sum_siblings("")).max(0.0)
}
