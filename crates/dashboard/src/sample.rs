//! A sample of each account's usage and fair share at one time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use kuntur_classad::Ad;
use kuntur_model::{Now, attr};

pub struct PoolSample {
    pub(super) now: Now,
    pub(super) machine_count: usize,
    pub(super) pool_weight: f64,
    /// Sorted by usage or fair share, whichever is greater, in descending order.
    users: Vec<AccountSample>,
    /// Each parent precedes its children.
    groups: Vec<AccountSample>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AccountKind {
    User,
    Group,
}

/// A submitter or a group.
pub struct AccountSample {
    pub name: String,
    /// A hash of `name`. The history stores this, so that its size does not depend on name lengths.
    pub key: u64,
    pub metrics: AccountMetrics,
    /// The ad from `AccountsQuery` or `GroupsQuery`.
    pub ad: Ad,
}

#[derive(Clone, Copy, Default)]
pub struct AccountMetrics {
    pub used: f64,
    pub fair_share: f64,
    pub idle_jobs: f64,
    pub priority: f64,
    pub real_priority: f64,
}

impl PoolSample {
    pub fn new(now: Now, users: Vec<Ad>, groups: Vec<Ad>, machine_count: usize, pool_weight: f64) -> PoolSample {
        let [mut users, groups] =
            [users, groups].map(|ads| ads.into_iter().map(AccountSample::new).collect::<Vec<_>>());
        let get_size = |user: &AccountSample| user.metrics.used.max(user.metrics.fair_share);
        users.sort_by(|left, right| get_size(right).total_cmp(&get_size(left)));
        PoolSample { now, machine_count, pool_weight, users, groups }
    }

    pub(super) fn get_accounts(&self, kind: AccountKind) -> &[AccountSample] {
        if kind == AccountKind::User { &self.users } else { &self.groups }
    }

    /// Sums the metrics of all submitters.
    pub(super) fn compute_total(&self) -> AccountMetrics {
        let sum =
            |get_metric: fn(&AccountMetrics) -> f64| self.users.iter().map(|user| get_metric(&user.metrics)).sum();
        AccountMetrics {
            used: sum(|metrics| metrics.used),
            fair_share: sum(|metrics| metrics.fair_share),
            idle_jobs: sum(|metrics| metrics.idle_jobs),
            ..AccountMetrics::default()
        }
    }
}

impl AccountSample {
    fn new(ad: Ad) -> AccountSample {
        let name = ad.string(&*attr::NAME).unwrap_or_default();
        let names = ["WeightedResourcesUsed", "DueShare", "IdleJobs", "Priority", "RealPriority"];
        let [used, fair_share, idle_jobs, priority, real_priority] = names.map(|name| ad.number(name).unwrap_or(0.0));
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(&name);
        AccountSample {
            name,
            key,
            metrics: AccountMetrics { used, fair_share, idle_jobs, priority, real_priority },
            ad,
        }
    }

    pub fn get_number(&self, name: &str) -> f64 {
        self.ad.number(name).unwrap_or(0.0)
    }
}

impl AccountMetrics {
    /// Returns the size by which accounts are ranked. It includes real priority, which is past usage, so an account
    /// that just became idle still ranks.
    pub fn size(&self) -> f64 {
        self.used.max(self.fair_share).max(self.real_priority)
    }
}
