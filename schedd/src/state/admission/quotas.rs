//! Per-group CPU quotas of a priority class, and the usage that counts against them.

use std::collections::BTreeMap;

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::{Gang, attr};

use crate::state::queue::Job;

/// The CPUs that a set of jobs requests, or a change in them.
#[derive(Default)]
pub(in crate::state) struct QuotaUsage(BTreeMap<QuotaKey, i128>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct QuotaKey {
    class: String,
    /// In lower case, like the class.
    account: String,
    owner: String,
}

impl QuotaUsage {
    /// Adds `job` if `sign` is 1, or subtracts it if `sign` is -1. Jobs that have ended do not count.
    pub fn update_for_job(&mut self, job: &Job, sign: i128) {
        if !job.has_ended() {
            self.update_for_ad(&job.ad, sign);
        }
    }

    pub(super) fn update_for_ad(&mut self, job: &Ad, sign: i128) {
        let Some(key) = QuotaKey::from_job(job) else { return };
        // A non-literal counts as one CPU, because its value could change before the job is subtracted.
        let cpus_per_member = job.get(&*attr::REQUEST_CPUS).and_then(|cores| cores.as_literal()?.as_number());
        let member_count = Gang::from_ad(job).ok().flatten().map_or(1, |gang| gang.max_size);
        let cores = self.0.entry(key.clone()).or_default();
        *cores += sign * i128::from((cpus_per_member.unwrap_or(1.0).ceil() as i64).max(1)) * i128::from(member_count);
        if *cores == 0 {
            self.0.remove(&key);
        }
    }

    pub(super) fn add(&mut self, other: QuotaUsage) {
        for (key, cores) in other.0 {
            *self.0.entry(key).or_default() += cores;
        }
    }

    fn sum(&self, is_included: impl Fn(&QuotaKey) -> bool) -> i128 {
        self.0.iter().filter(|(key, _)| is_included(key)).map(|(_, cores)| cores).sum()
    }
}

impl QuotaKey {
    fn from_job(job: &Ad) -> Option<QuotaKey> {
        job.get(&*attr::PRIORITY_CLASS_VALUE)?.as_literal()?.as_int()?;
        let class = job.string(&*attr::PRIORITY_CLASS)?.to_ascii_lowercase();
        let owner = job.string(&*attr::OWNER)?;
        let account = job.string(&*attr::ACCOUNTING_GROUP).unwrap_or_else(|| owner.clone()).to_ascii_lowercase();
        Some(QuotaKey { class, account, owner })
    }

    fn is_in_group(&self, group: &str) -> bool {
        self.account.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '@']))
    }
}

/// The quotas of one priority class.
pub(super) struct ClassQuotas {
    class: String,
    /// A job counts against its group and all its ancestors.
    group_limits: Vec<(String, i64)>,
    /// The limit for each user's jobs that are in none of those groups.
    default_limit: i64,
}

impl ClassQuotas {
    /// Returns `None` if the class has no quota.
    pub fn new(config: &Config, class: &str, knob: &str) -> Result<Option<ClassQuotas>> {
        let parse_limit =
            |(knob, group): (String, String)| Ok((group.to_ascii_lowercase(), config.get_required(&knob)?));
        let group_limits: Vec<_> =
            config.find_with_prefix(&format!("{knob}_")).into_iter().map(parse_limit).collect::<Result<_>>()?;
        let default_limit = config.get_integer(knob)?.or((!group_limits.is_empty()).then_some(0));
        Ok(default_limit.map(|default_limit| ClassQuotas {
            class: class.to_ascii_lowercase(),
            group_limits,
            default_limit,
        }))
    }

    pub fn check_usage(&self, queued_usage: &QuotaUsage, usage_delta: &QuotaUsage) -> Result<(), String> {
        let is_in_no_group = |key: &QuotaKey| !self.group_limits.iter().any(|(group, _)| key.is_in_group(group));
        for (group, limit) in &self.group_limits {
            self.check_limit(group, *limit, |key| key.is_in_group(group), queued_usage, usage_delta)?;
        }
        for QuotaKey { owner, .. } in usage_delta.0.keys() {
            let is_covered = |key: &QuotaKey| key.owner == *owner && is_in_no_group(key);
            self.check_limit(owner, self.default_limit, is_covered, queued_usage, usage_delta)?;
        }
        Ok(())
    }

    /// Fails if `usage_delta` is positive and takes the usage over `limit`. A reduction is allowed even above the
    /// limit.
    fn check_limit(
        &self,
        subject: &str,
        limit: i64,
        is_covered: impl Fn(&QuotaKey) -> bool,
        queued_usage: &QuotaUsage,
        usage_delta: &QuotaUsage,
    ) -> Result<(), String> {
        let class = &self.class;
        let sum = |usage: &QuotaUsage| usage.sum(|key| key.class == *class && is_covered(key));
        match sum(usage_delta) {
            usage_delta if usage_delta <= 0 || sum(queued_usage) + usage_delta <= limit.into() => Ok(()),
            _ if limit == 0 => Err(format!(
                "{subject} has no quota in the priority class {class}; use another class, or an accounting_group that has one"
            )),
            usage_delta => Err(format!(
                "{subject} may have {limit} core(s) of the priority class {class} in the queue, has {}, and requests {usage_delta} more",
                sum(queued_usage)
            )),
        }
    }
}
