//! The negotiator's configuration, parsed and validated once.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use kuntur_classad::{Expr, Name, Value};
use kuntur_config::knobs::{self, Knob};
use kuntur_config::{Config, Error};
use kuntur_model::NICE_GROUP;

use crate::constraints::Constraints;
use crate::error::InputError;
use crate::rebalance_policy::RebalancePolicy;

/// Returns the name of the user's ordinary account, if `submitter` is the account of `nice_user` jobs.
pub fn strip_nice_group(submitter: &str) -> Option<&str> {
    let is_nice = |group: &str| group.eq_ignore_ascii_case(NICE_GROUP);
    let (group, user) = submitter.split_once('.')?;
    // A nested name has no ordinary account, which keeps the relation one level deep.
    (is_nice(group) && !user.split('.').next().is_some_and(is_nice)).then_some(user)
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub uid_domain: String,
    pub pre_job_rank: Expr,
    pub post_job_rank: Expr,
    pub slot_weight: Expr,
    pub constraints: Constraints,
    pub steps_per_submitter: i64,
    pub preemption: Option<Rc<PreemptionPolicy>>,
    pub sample: Option<SamplePolicy>,
    /// `None` disables reservations.
    pub reservation_wait: Option<Duration>,
    pub reservation_max_share: f64,
    pub reservation_job_order_max_share: f64,
    pub shares: SharePolicy,
    pub priorities: PriorityPolicy,
    pub rebalancing: Option<RebalancePolicy>,
    pub interval: Duration,
    pub ad_lifetime: Duration,
    pub match_timeout: Duration,
}

#[derive(Debug)]
pub struct PreemptionPolicy {
    pub requirements: Expr,
    pub rank: Expr,
    pub dead_zone: f64,
    pub max_share_per_minute: f64,
    pub reclaim_fraction: f64,
}

/// How many of a job's slots are ranked when sampling is enabled.
#[derive(Clone, Debug)]
pub struct SamplePolicy {
    /// Zero derives the percentage from the pool's size.
    percent: i64,
    min_slots: i64,
    pub zone: Name,
}

#[derive(Clone, Debug)]
pub struct SharePolicy {
    pub groups: Vec<GroupPolicy>,
    pub allow_oversubscription: bool,
    /// Concurrency limits by lower-case name. `prefix_limits` has the defaults for names with a given prefix before a
    /// dot.
    pub limits: BTreeMap<String, f64>,
    prefix_limits: BTreeMap<String, f64>,
    default_limit: Option<f64>,
}

/// A group as configured.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupPolicy {
    /// The path from the root, such as `physics.hep`.
    pub name: String,
    pub quota: Quota,
    pub accepts_surplus: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quota {
    Static(f64),
    /// A fraction of the parent's quota that remains after static quotas.
    Dynamic(f64),
}

#[derive(Clone, Debug)]
pub struct PriorityPolicy {
    pub half_life: Duration,
    default_factor: f64,
    /// By lower-case group name.
    group_factors: BTreeMap<String, f64>,
}

impl Policy {
    pub fn new(config: &Config) -> Result<Policy, Error> {
        let config = &config.for_daemon("NEGOTIATOR");
        let considers_preemption: bool = config.get_required("NEGOTIATOR_CONSIDER_PREEMPTION")?;
        Ok(Policy {
            uid_domain: config.get_required("UID_DOMAIN")?,
            pre_job_rank: config.get_expr("NEGOTIATOR_PRE_JOB_RANK")?.unwrap_or_else(|| 0.into()),
            post_job_rank: config.get_expr("NEGOTIATOR_POST_JOB_RANK")?.unwrap_or_else(|| 0.into()),
            slot_weight: config.get_required("SLOT_WEIGHT")?,
            constraints: Constraints::new(config)?,
            steps_per_submitter: config.get_required("NEGOTIATOR_STEPS_PER_SUBMITTER")?,
            preemption: considers_preemption.then_some(Rc::new(PreemptionPolicy::new(config)?)),
            sample: Some(SamplePolicy::new(config)?).filter(|sample| sample.percent < 100),
            reservation_wait: Some(config.get_required("RESERVATION_WAIT")?),
            reservation_max_share: config.get_required("RESERVATION_MAX_SHARE")?,
            reservation_job_order_max_share: config.get_required("RESERVATION_JOB_ORDER_MAX_SHARE")?,
            shares: SharePolicy::new(config)?,
            priorities: PriorityPolicy::new(config)?,
            rebalancing: RebalancePolicy::new(config)?,
            interval: config.get_required("NEGOTIATOR_INTERVAL")?,
            ad_lifetime: config.get_required("CLASSAD_LIFETIME")?,
            match_timeout: config.get_required("MATCH_TIMEOUT")?,
        })
    }

    /// Returns the expressions that are evaluated with a job as TARGET.
    pub(crate) fn list_job_exprs(&self) -> impl Iterator<Item = &Expr> {
        let preemption = self.preemption.iter().flat_map(|policy| [&policy.requirements, &policy.rank]);
        [&self.pre_job_rank, &self.post_job_rank].into_iter().chain(preemption)
    }
}

impl PreemptionPolicy {
    fn new(config: &Config) -> Result<PreemptionPolicy, Error> {
        Ok(PreemptionPolicy {
            requirements: config.get_expr("PREEMPTION_REQUIREMENTS")?.unwrap_or_else(|| false.into()),
            rank: config.get_expr("PREEMPTION_RANK")?.unwrap_or_else(|| 0.into()),
            dead_zone: config.get_required("PREEMPTION_DEAD_ZONE")?,
            max_share_per_minute: config.get_required("PREEMPTION_MAX_SHARE_PER_MINUTE")?,
            reclaim_fraction: config.get_required("PREEMPTION_RECLAIM_FRACTION")?,
        })
    }

    pub fn allows_user_priority(&self) -> bool {
        self.requirements.as_literal().is_none_or(Value::holds)
    }

    pub fn is_rate_limited(&self) -> bool {
        self.max_share_per_minute < 1.0 || self.reclaim_fraction < 1.0
    }
}

impl SamplePolicy {
    fn new(config: &Config) -> Result<SamplePolicy, Error> {
        Ok(SamplePolicy {
            percent: config.get_required("NEGOTIATOR_SCORE_PERCENT")?,
            min_slots: config.get_required("NEGOTIATOR_SCORE_AT_LEAST")?,
            zone: config.get_required::<String>("NEGOTIATOR_ZONE_ATTRIBUTE")?.as_str().into(),
        })
    }

    pub fn get_sample_size(&self, slot_count: usize) -> usize {
        let percent =
            if self.percent == 0 { 50usize.saturating_sub(slot_count / 125).max(5) } else { self.percent as usize };
        (slot_count * percent / 100).max(self.min_slots as usize)
    }
}

impl SharePolicy {
    fn new(config: &Config) -> Result<SharePolicy, Error> {
        let names = config.get_list("GROUP_NAMES");
        check_groups(config, &names)?;
        let mut limits = config.find_with_suffix("_LIMIT");
        // Loading has rejected non-numeric values, except in user-defined macros.
        limits.retain(|(knob, _)| {
            knobs::find_knob(knob).is_some_and(Knob::is_pattern) && config.get_number(knob).is_ok()
        });
        // This knob describes the local machine, and every configuration has it.
        limits.retain(|(knob, _)| !knob.eq_ignore_ascii_case("DETECTED_CPUS_LIMIT"));
        Ok(SharePolicy {
            groups: names.iter().map(|name| parse_group(config, name)).collect::<Result<_, _>>()?,
            allow_oversubscription: config.get_required("NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION")?,
            limits: parse_numbers(config, limits)?,
            prefix_limits: parse_numbers(config, config.find_with_prefix("CONCURRENCY_LIMIT_DEFAULT_"))?,
            default_limit: config.get_number("CONCURRENCY_LIMIT_DEFAULT")?,
        })
    }

    /// Returns `submitter` with its group spelt as in `GROUP_NAMES`, which is how `submit` charges jobs.
    pub fn normalize_submitter(&self, submitter: &str) -> String {
        let is_prefix = |group: &&str| {
            let parts = submitter.split_at_checked(group.len());
            parts.is_some_and(|(start, rest)| start.eq_ignore_ascii_case(group) && rest.starts_with('.'))
        };
        let names = self.groups.iter().map(|group| group.name.as_str()).chain([NICE_GROUP]);
        let group = names.filter(is_prefix).max_by_key(|group| group.len()).unwrap_or_default();
        format!("{group}{}", &submitter[group.len()..])
    }

    pub fn get_limit(&self, name: &str) -> Option<f64> {
        let get_prefix_limit = || self.prefix_limits.get(name.split_once('.')?.0);
        self.limits.get(name).or_else(get_prefix_limit).copied().or(self.default_limit)
    }
}

fn parse_group(config: &Config, name: &str) -> Result<GroupPolicy, Error> {
    let dynamic = format!("GROUP_QUOTA_DYNAMIC_{name}");
    let quota = match (config.get_number(&format!("GROUP_QUOTA_{name}"))?, config.get_number(&dynamic)?) {
        (Some(_), Some(_)) => return Err(config.error(&dynamic, format!("{name} also has a static quota; keep one"))),
        (None, Some(fraction)) => Quota::Dynamic(fraction),
        (amount, None) => Quota::Static(amount.unwrap_or(0.0)),
    };
    let group_setting = config.get_bool(&format!("GROUP_ACCEPT_SURPLUS_{name}"))?;
    let accepts_surplus = group_setting.unwrap_or(config.get_required("GROUP_ACCEPT_SURPLUS")?);
    Ok(GroupPolicy { name: name.to_owned(), quota, accepts_surplus })
}

/// Rejects duplicate groups, groups without a parent and settings for undeclared groups, which would otherwise silently
/// have no effect.
fn check_groups(config: &Config, names: &[String]) -> Result<(), Error> {
    let count_declarations = |name: &str| names.iter().filter(|declared| declared.eq_ignore_ascii_case(name)).count();
    for name in names {
        if let Some((parent, _)) = name.rsplit_once('.').filter(|(parent, _)| count_declarations(parent) == 0) {
            return Err(config.error("GROUP_NAMES", format!("group {name} is listed, but not its parent, {parent}")));
        }
        if count_declarations(name) > 1 {
            return Err(config.error("GROUP_NAMES", format!("group {name} is listed more than once")));
        }
    }
    let dynamic = config.find_with_prefix("GROUP_QUOTA_DYNAMIC_");
    let static_quotas = config
        .find_with_prefix("GROUP_QUOTA_")
        .into_iter()
        .filter(|(knob, _)| dynamic.iter().all(|other| other.0 != *knob));
    let mut settings = static_quotas.chain(dynamic.clone()).chain(config.find_with_prefix("GROUP_ACCEPT_SURPLUS_"));
    match settings.find(|(knob, group)| count_declarations(group) == 0 && config.get_text(knob).is_some()) {
        Some((knob, group)) => Err(config.error(&knob, format!("GROUP_NAMES has no group {group}"))),
        None => Ok(()),
    }
}

/// Returns the values of `knobs`, keyed by the lower-case variable part of their names.
fn parse_numbers(config: &Config, knobs: Vec<(String, String)>) -> Result<BTreeMap<String, f64>, Error> {
    let parse = |(knob, suffix): (String, String)| {
        Some(config.get_number(&knob).transpose()?.map(|value| (suffix.to_ascii_lowercase(), value)))
    };
    knobs.into_iter().filter_map(parse).collect()
}

impl PriorityPolicy {
    fn new(config: &Config) -> Result<PriorityPolicy, Error> {
        let mut group_factors = parse_numbers(config, config.find_with_prefix("GROUP_PRIO_FACTOR_"))?;
        group_factors.insert(NICE_GROUP.into(), config.get_required("NICE_USER_PRIO_FACTOR")?);
        let half_life = config.get_required("PRIORITY_HALFLIFE")?;
        let default_factor = config.get_required("DEFAULT_PRIO_FACTOR")?;
        Ok(PriorityPolicy { half_life, default_factor, group_factors })
    }

    /// Returns the default factor of `submitter`: that of its deepest group that has one, or else
    /// `DEFAULT_PRIO_FACTOR`.
    pub fn get_factor(&self, submitter: &str) -> f64 {
        let path = submitter.split('@').next().unwrap_or(submitter);
        let get_group_factor = |(end, _): (usize, &str)| self.group_factors.get(&path[..end].to_ascii_lowercase());
        path.rmatch_indices('.').find_map(get_group_factor).copied().unwrap_or(self.default_factor)
    }

    /// The real priority of a submitter with no usage.
    pub const MIN_REAL_PRIORITY: f64 = 0.5;

    /// The ranges keep every effective priority, and its product with any usage, finite.
    pub const FACTOR_RANGE: RangeInclusive<f64> = 1.0..=knobs::MAX_PRIORITY_FACTOR;
    pub const REAL_PRIORITY_RANGE: RangeInclusive<f64> = PriorityPolicy::MIN_REAL_PRIORITY..=1e12;
}

/// Returns `value` if it is in `range`, and otherwise an error that names `description`.
pub fn check_range(description: &str, value: f64, range: RangeInclusive<f64>) -> Result<f64, InputError> {
    if range.contains(&value) {
        Ok(value)
    } else {
        Err(InputError::OutOfRange {
            description: description.to_owned(),
            value,
            min: *range.start(),
            max: *range.end(),
        })
    }
}
