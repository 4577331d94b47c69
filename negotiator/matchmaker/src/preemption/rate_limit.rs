//! Limits the weight that is evicted in any sliding window of one minute.

use std::collections::VecDeque;

use kuntur_model::{ClaimStage, PreemptionReason};

use crate::policy::PreemptionPolicy;
use crate::pool::Allocation;
use crate::queues::Queues;
use crate::shares::{AccountId, UsageTracker, Weight, compute_fair_shares};

const WINDOW_SECONDS: i64 = 60;

/// The evictions of the last minute.
#[derive(Clone, Default)]
pub struct EvictionHistory(VecDeque<Eviction>);

#[derive(Clone)]
struct Eviction {
    time: i64,
    account: AccountId,
    weight: Weight,
    reason: PreemptionReason,
}

/// Returns whether preempting `victim` counts as an eviction. A job that has not started, or is already leaving, does
/// not.
fn is_running(victim: &Allocation) -> bool {
    victim.claim_info.stage == ClaimStage::Running
}

impl EvictionHistory {
    pub fn record_eviction(&mut self, time: i64, victim: &Allocation, reason: PreemptionReason) {
        if is_running(victim) {
            self.0.push_back(Eviction { time, account: victim.account, weight: victim.to_charge().weight, reason });
        }
    }

    pub fn list_accounts(&self) -> impl Iterator<Item = AccountId> {
        self.0.iter().map(|eviction| eviction.account)
    }

    /// Returns the time at which the oldest eviction leaves the window.
    pub fn get_next_expiry(&self) -> Option<i64> {
        self.0.front().map(|eviction| eviction.time + WINDOW_SECONDS)
    }

    pub fn create_rate_limiter(
        &mut self,
        now: i64,
        policy: &PreemptionPolicy,
        pool_weight: Weight,
        usage_tracker: &UsageTracker,
        queues: &Queues,
    ) -> EvictionRateLimiter {
        self.0.retain(|eviction| (0..WINDOW_SECONDS).contains(&(now - eviction.time)));
        let mut limiter = EvictionRateLimiter {
            pool: EvictionQuota {
                max_weight: (policy.max_share_per_minute < 1.0)
                    .then(|| Weight::from_f64(policy.max_share_per_minute * pool_weight.to_f64())),
                evicted_weight: Weight::ZERO,
            },
            accounts: vec![EvictionQuota::default(); usage_tracker.accounts.len()],
        };
        self.0.iter().for_each(|eviction| limiter.charge(eviction.account, eviction.weight, eviction.reason));
        if policy.reclaim_fraction < 1.0 && policy.allows_user_priority() {
            let fair_shares = compute_fair_shares(usage_tracker, |account| queues.sum_requested_cores(account));
            for ((quota, account), fair_share) in
                limiter.accounts.iter_mut().zip(&usage_tracker.accounts).zip(fair_shares)
            {
                let excess = (account.usage + quota.evicted_weight - Weight::from_f64(fair_share)).to_f64().max(0.0);
                quota.max_weight =
                    Some(Weight::from_f64(Weight::from_f64(excess * policy.reclaim_fraction).to_f64().ceil()));
            }
        }
        limiter
    }
}

#[derive(Clone, Default)]
struct EvictionQuota {
    max_weight: Option<Weight>,
    evicted_weight: Weight,
}

impl EvictionQuota {
    /// Returns whether `amount` may be evicted. The first eviction in a window is always allowed; otherwise a large job
    /// could never be evicted or placed.
    fn allows(&self, amount: Weight) -> bool {
        amount == Weight::ZERO
            || self.evicted_weight == Weight::ZERO
            || self.max_weight.is_none_or(|max_weight| self.evicted_weight + amount <= max_weight)
    }
}

/// The remaining eviction quota of the pool, and of each submitter for preemption by user priority.
pub struct EvictionRateLimiter {
    pool: EvictionQuota,
    accounts: Vec<EvictionQuota>,
}

impl EvictionRateLimiter {
    fn charge(&mut self, account: AccountId, weight: Weight, reason: PreemptionReason) {
        self.pool.evicted_weight += weight;
        if reason == PreemptionReason::UserPriority {
            self.accounts[account].evicted_weight += weight;
        }
    }

    pub fn record_eviction(&mut self, victim: &Allocation, reason: PreemptionReason) {
        if is_running(victim) {
            self.charge(victim.account, victim.to_charge().weight, reason);
        }
    }

    pub fn has_quota(&self) -> bool {
        self.pool.evicted_weight == Weight::ZERO
            || self.pool.max_weight.is_none_or(|max_weight| self.pool.evicted_weight < max_weight)
    }

    pub fn allows<'a>(&self, victims: impl Iterator<Item = (&'a Allocation, PreemptionReason)> + Clone) -> bool {
        let victims = victims.filter(|(victim, _)| is_running(victim));
        let reclaimed = victims
            .clone()
            .filter(|(_, reason)| *reason == PreemptionReason::UserPriority)
            .map(|(victim, _)| victim.to_charge());
        let sum_for_account =
            |account| reclaimed.clone().filter(|loss| loss.account == account).map(|loss| loss.weight).sum();
        self.pool.allows(victims.map(|(victim, _)| victim.to_charge().weight).sum())
            && reclaimed.clone().all(|loss| self.accounts[loss.account].allows(sum_for_account(loss.account)))
    }
}
