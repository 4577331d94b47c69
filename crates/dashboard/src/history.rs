//! A bounded in-memory time series of pool samples for the past hour, day and week.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crate::sample::{AccountKind, AccountMetrics, AccountSample, PoolSample};

/// Each time range's name, duration and bucket width, in seconds.
pub const TIME_RANGES: [(&str, f64, f64); 3] =
    [("hour", 3600.0, 20.0), ("day", 86400.0, 480.0), ("week", 604_800.0, 3600.0)];
/// A bucket keeps this many of the largest submitters, and the same number of groups.
pub const MAX_ACCOUNTS: usize = 100;
/// A sample covers the time since the previous sample, unless that gap exceeds this limit.
const MAX_SAMPLE_GAP_SECONDS: f64 = 600.0;

#[derive(Clone, Default)]
pub struct History([VecDeque<Arc<Bucket>>; TIME_RANGES.len()]);

/// Mean values over a period, and the priorities at its end.
#[derive(Clone, Default)]
pub struct Bucket {
    pub period: Range<f64>,
    pub pool_weight: f64,
    pub total: AccountMetrics,
    /// Indexed by `AccountKind`, then keyed by `AccountSample::key`.
    accounts: [BTreeMap<u64, AccountMetrics>; 2],
}

impl History {
    pub fn record(&mut self, sample: &PoolSample) {
        let mut new_bucket = Bucket::from_sample(sample);
        let now = new_bucket.period.end;
        for (buckets, (_, length, step)) in self.0.iter_mut().zip(TIME_RANGES) {
            // The clock may have been set back.
            buckets.retain(|bucket| (now - length..=now).contains(&bucket.period.end));
            let previous_end =
                buckets.back().map(|last| last.period.end).filter(|end| now - end <= MAX_SAMPLE_GAP_SECONDS);
            new_bucket.period.start = previous_end.unwrap_or(now - 1.0);
            match buckets.back_mut() {
                Some(last) if previous_end.is_some() && (last.period.end / step).floor() == (now / step).floor() => {
                    Arc::make_mut(last).merge(&new_bucket);
                }
                _ => buckets.push_back(new_bucket.clone().into()),
            }
        }
    }

    pub(super) fn buckets(&self, range_index: usize) -> impl Iterator<Item = &Bucket> {
        self.0[range_index].iter().map(|bucket| &**bucket)
    }
}

impl Bucket {
    fn from_sample(sample: &PoolSample) -> Bucket {
        let now = sample.now.wall.as_secs_f64();
        let accounts = [AccountKind::User, AccountKind::Group];
        let accounts = accounts
            .map(|kind| keep_largest(sample.get_accounts(kind).iter().map(|account| (account.key, account.metrics))));
        Bucket { period: now..now, pool_weight: sample.pool_weight, total: sample.compute_total(), accounts }
    }

    pub fn get_account(&self, kind: AccountKind, account: &AccountSample) -> Option<&AccountMetrics> {
        self.accounts[kind as usize].get(&account.key)
    }

    pub fn users(&self) -> impl Iterator<Item = (&u64, &AccountMetrics)> {
        self.accounts[AccountKind::User as usize].iter()
    }

    /// Merges `next`, the bucket that directly follows this one, weighting both by duration.
    fn merge(&mut self, next: &Bucket) {
        self.period.end = next.period.end;
        let fraction = (next.period.end - next.period.start) / (self.period.end - self.period.start).max(f64::EPSILON);
        let mean = |old: f64, new: f64| old + (new - old) * fraction;
        let blend = |old: Option<&AccountMetrics>, new: Option<&AccountMetrics>| {
            let last = new.or(old).copied().unwrap_or_default();
            let [old, new] = [old, new].map(|metrics| metrics.copied().unwrap_or_default());
            AccountMetrics {
                used: mean(old.used, new.used),
                fair_share: mean(old.fair_share, new.fair_share),
                idle_jobs: mean(old.idle_jobs, new.idle_jobs),
                ..last
            }
        };
        self.pool_weight = mean(self.pool_weight, next.pool_weight);
        self.total = blend(Some(&self.total), Some(&next.total));
        for (old, new) in self.accounts.iter_mut().zip(&next.accounts) {
            let keys = old.keys().chain(new.keys().filter(|key| !old.contains_key(key)));
            *old = keep_largest(keys.map(|key| (*key, blend(old.get(key), new.get(key)))));
        }
    }
}

fn keep_largest(accounts: impl Iterator<Item = (u64, AccountMetrics)>) -> BTreeMap<u64, AccountMetrics> {
    let mut accounts: Vec<_> = accounts.collect();
    accounts.sort_by(|left, right| right.1.size().total_cmp(&left.1.size()));
    accounts.into_iter().take(MAX_ACCOUNTS).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kuntur_classad::Ad;
    use kuntur_model::Now;

    use super::*;

    fn build_sample(seconds: u64, usage: impl IntoIterator<Item = (u64, f64)>) -> PoolSample {
        let user =
            |(name, used): (u64, f64)| Ad::new().with("Name", name.to_string()).with("WeightedResourcesUsed", used);
        let now = Now { wall: Duration::from_secs(seconds), ..Now::default() };
        PoolSample::new(now, usage.into_iter().map(user).collect(), Vec::new(), 1, 8.0)
    }

    #[test]
    fn buckets_weight_samples_by_time_and_a_pause_leaves_a_gap() {
        let mut history = History::default();
        for (seconds, used) in [(3601, 2.0), (3610, 2.0), (3640, 6.0), (5000, 1.0)] {
            history.record(&build_sample(seconds, [(0, used)]));
        }
        let week = |history: &History| {
            Vec::from_iter(history.buckets(2).map(|bucket| (bucket.period.clone(), bucket.total.used)))
        };
        assert_eq!(week(&history), [(3600.0..3640.0, 5.0), (4999.0..5000.0, 1.0)]);
        history.record(&build_sample(3680, [(0, 1.0)]));
        assert_eq!(week(&history), [(3600.0..3680.0, 3.0)], "the clock was set back");
    }

    #[test]
    fn history_is_bounded_and_keeps_the_largest_accounts() {
        let mut history = History::default();
        for step in 1..=2500 {
            let transient_users = (0..if step > 2490 { 150 } else { 0 }).map(|user| (step * 1000 + user, 1.0));
            history.record(&build_sample(step * 300, transient_users.chain([(0, 5.0)])));
        }
        let reference_sample = &build_sample(0, [(0, 0.0)]);
        for (range_index, (_, length, step)) in TIME_RANGES.into_iter().enumerate() {
            assert!(history.buckets(range_index).count() as f64 <= length / step + 1.0);
            assert_eq!(history.buckets(range_index).map(|bucket| bucket.users().count()).max(), Some(MAX_ACCOUNTS));
            for bucket in history.buckets(range_index) {
                assert_eq!(
                    bucket
                        .get_account(AccountKind::User, &reference_sample.get_accounts(AccountKind::User)[0])
                        .unwrap()
                        .used,
                    5.0
                );
            }
        }
    }
}
