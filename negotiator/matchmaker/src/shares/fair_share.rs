//! Computes each submitter's fair share: the allocation to which submitter order converges if any job can run on any
//! slot.

use super::groups::ROOT;
use super::{Account, AccountId, UsageTracker};

/// A submitter or group among which an amount is divided.
struct Consumer {
    /// Shares are proportional to this. Consumers with zero weight divide the remainder equally.
    weight: f64,
    floor: f64,
    max_share: f64,
}

/// Returns each account's fair share. `get_waiting_weight` gives an account's demand beyond its current usage.
pub fn compute_fair_shares(usage_tracker: &UsageTracker, get_waiting_weight: impl Fn(AccountId) -> f64) -> Vec<f64> {
    let groups = &usage_tracker.groups.0;
    let mut members = vec![Vec::new(); groups.len()];
    for (id, account) in usage_tracker.accounts.iter().enumerate() {
        members[account.group].push(id);
    }
    let get_ceiling = |id: AccountId| usage_tracker.accounts[id].priority.ceiling.unwrap_or(f64::INFINITY);
    let get_demand =
        |id: AccountId| (usage_tracker.accounts[id].usage.to_f64() + get_waiting_weight(id)).min(get_ceiling(id));
    let to_consumer = |id: &AccountId| {
        let Account { priority, base_account, .. } = usage_tracker.accounts[*id];
        // `nice_user` jobs get what the user's ordinary jobs leave of their shared ceiling.
        let max_share =
            base_account.map_or(f64::INFINITY, |base| get_ceiling(base) - get_demand(base)).min(get_demand(*id));
        Consumer { weight: 1.0 / priority.effective, floor: priority.floor, max_share }
    };
    let own_demand: Vec<f64> = members.iter().map(|ids| ids.iter().map(|id| to_consumer(id).max_share).sum()).collect();
    let mut demand = own_demand.clone();
    for (id, group) in groups.iter().enumerate().rev() {
        demand[id] = demand[id].min(group.get_cap().map_or(f64::INFINITY, |cap| cap.to_f64()));
        if let Some(parent) = group.parent {
            demand[parent] += demand[id];
        }
    }

    let mut group_shares = vec![0.0; groups.len()];
    let mut account_shares = vec![0.0; usage_tracker.accounts.len()];
    group_shares[ROOT] = groups[ROOT].subtree.quota;
    for (id, group) in groups.iter().enumerate() {
        let child_to_consumer =
            |id: &usize| Consumer { weight: groups[*id].subtree.quota, floor: 0.0, max_share: demand[*id] };
        let own = Consumer { weight: group.own.quota, floor: 0.0, max_share: own_demand[id] };
        let parts = divide_max_min(
            group_shares[id],
            &[own].into_iter().chain(group.children.iter().map(child_to_consumer)).collect::<Vec<_>>(),
        );
        for (child, part) in group.children.iter().zip(&parts[1..]) {
            group_shares[*child] = *part;
        }
        let own_parts = divide_max_min(parts[0], &members[id].iter().map(to_consumer).collect::<Vec<_>>());
        for (account, part) in members[id].iter().zip(own_parts) {
            account_shares[*account] = part;
        }
    }
    account_shares
}

/// Divides `amount` by weighted max-min fairness: floors first, then by weight, then equally.
fn divide_max_min(amount: f64, consumers: &[Consumer]) -> Vec<f64> {
    let floors = water_fill(amount, consumers, |consumer, level| (level * consumer.weight).min(consumer.floor));
    if floors.iter().sum::<f64>() >= amount * (1.0 - 1e-9) {
        return floors;
    }
    let weighted = water_fill(amount, consumers, |consumer, level| (level * consumer.weight).max(consumer.floor));
    let remaining = amount - weighted.iter().sum::<f64>();
    let equal = water_fill(remaining, consumers, |consumer, level| if consumer.weight > 0.0 { 0.0 } else { level });
    weighted.iter().zip(equal).map(|(weighted, equal)| weighted + equal).collect()
}

/// Returns the shares at the highest common level at which their sum is at most `amount`.
fn water_fill(amount: f64, consumers: &[Consumer], get_share: impl Fn(&Consumer, f64) -> f64 + Copy) -> Vec<f64> {
    let list_shares = |level: u64| {
        consumers.iter().map(move |consumer| get_share(consumer, f64::from_bits(level)).min(consumer.max_share))
    };
    // Positive floats have the same order as their bits, so this is a binary search over those bits.
    let fits = |level: &u64| *level <= 1e100f64.to_bits() && list_shares(*level).sum::<f64>() <= amount;
    list_shares((0..63).rev().fold(0, |level, bit| Some(level | 1 << bit).filter(fits).unwrap_or(level))).collect()
}
