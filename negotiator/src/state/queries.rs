//! Builds the ads that queries return.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_matchmaker::{Account, AccountId, Cap, Group, Match, Quota, Weight, strip_nice_group};
use kuntur_model::{Now, PreemptionReason, attr};

use super::Negotiator;

/// Counters since this negotiator became the leader.
#[derive(Clone, Copy, Default)]
pub(crate) struct NegotiatorStats {
    pub cycle_count: u64,
    pub match_count: u64,
    pub rank_preemption_count: u64,
    pub priority_preemption_count: u64,
    /// This field and the next two are Unix times.
    pub start_time: i64,
    pub reconfig_time: i64,
    pub last_cycle_time: i64,
    /// The seconds between the starts of the last two cycles.
    pub last_cycle_period: i64,
    pub last_cycle_match_count: u64,
}

impl NegotiatorStats {
    pub(super) fn starting_at(now: Now) -> NegotiatorStats {
        let time = now.unix();
        NegotiatorStats { start_time: time, reconfig_time: time, last_cycle_time: time, ..NegotiatorStats::default() }
    }

    pub(super) fn record_cycle(&mut self, now: Now) {
        self.cycle_count += 1;
        self.last_cycle_period = now.unix() - self.last_cycle_time;
        self.last_cycle_time = now.unix();
        self.last_cycle_match_count = 0;
    }

    pub(super) fn record_match(&mut self, new_match: &Match) {
        self.match_count += 1;
        self.last_cycle_match_count += 1;
        for victim in &new_match.victims {
            match victim.reason {
                PreemptionReason::MachineRank => self.rank_preemption_count += 1,
                PreemptionReason::UserPriority => self.priority_preemption_count += 1,
            }
        }
    }
}

/// The sums over the accounts in a group's subtree.
#[derive(Clone, Default)]
struct GroupTotals {
    idle_count: u64,
    claim_count: i64,
    fair_share: f64,
    usage: Account,
}

fn create_accounting_ad(name: &str, is_group: bool, now: Now) -> Ad {
    Ad::new()
        .with("Name", name)
        .with("MyType", "Accounting")
        .with("IsAccountingGroup", is_group)
        .with("LastUpdate", now.unix())
}

impl Negotiator {
    pub(crate) fn stats(&self) -> NegotiatorStats {
        self.stats
    }

    /// Returns the number of connected startds.
    pub(crate) fn count_startds(&self) -> usize {
        self.collector.connected_startds().count()
    }

    /// Returns up to `limit` slots whose names sort after `after`, in name order. `names` filters them as in
    /// `api::SlotsQuery`.
    pub fn list_slots(&self, names: &[String], after: &str, limit: usize) -> Vec<(String, Arc<Ad>)> {
        let to_entry = |(slot, ad): (&String, _)| self.to_query_result(slot, ad);
        if names.is_empty() {
            return self.collector.list_ads_after(after).take(limit).map(to_entry).collect();
        }
        let named_slots: BTreeSet<_> = names.iter().flat_map(|name| self.collector.find_slots_by_name(name)).collect();
        let remaining_slots = named_slots.into_iter().filter(|slot| slot.as_str() > after);
        remaining_slots
            .filter_map(|slot| Some((slot, self.collector.get_ad(slot)?)))
            .take(limit)
            .map(to_entry)
            .collect()
    }

    /// Like `list_slots`, but for exactly `startd`. It never matches the name of another startd or slot.
    pub fn list_startd_slots(&self, startd: &str, after: &str, limit: usize) -> Vec<(String, Arc<Ad>)> {
        let remaining_slots = self.collector.list_startd_slots(startd, after);
        remaining_slots
            .filter_map(|slot| Some(self.to_query_result(slot, self.collector.get_ad(slot)?)))
            .take(limit)
            .collect()
    }

    fn to_query_result(&self, slot: &str, ad: &Arc<Ad>) -> (String, Arc<Ad>) {
        let is_excluded = self.matchmaker.policy().constraints.excludes_slot(ad);
        match self.matchmaker.is_reserved(slot) {
            _ if is_excluded => (slot.to_owned(), Arc::new(Ad::clone(ad).with("ExcludedByNegotiator", true))),
            true => (slot.to_owned(), Arc::new(Ad::clone(ad).with(&*attr::RESERVED, true))),
            false => (slot.to_owned(), ad.clone()),
        }
    }

    fn compute_fair_shares(&mut self, now: Now) -> Vec<f64> {
        self.matchmaker
            .compute_fair_shares(&|submitter| self.accountant.get_submitter_priority(submitter, now), |_| 0.0)
    }

    /// Returns the account ads, with the attributes that `api::AccountsQuery` documents.
    pub fn list_accounts(&mut self, active_since: Option<i64>, now: Now) -> Vec<Ad> {
        let fair_shares = self.compute_fair_shares(now);
        let share_limits = self.matchmaker.find_share_limits(&fair_shares, now.unix());
        let matchmaker = &self.matchmaker;
        let usage_tracker = self.matchmaker.usage_tracker();
        let mut active: BTreeMap<&str, _> = self.accountant.list_names(active_since).map(|name| (name, None)).collect();
        let has_jobs =
            |id: &AccountId| usage_tracker.accounts[*id].claim_count > 0 || matchmaker.count_idle_jobs(*id) > 0;
        active.extend(
            (0..usage_tracker.accounts.len()).filter(has_jobs).map(|id| (&*usage_tracker.accounts[id].name, Some(id))),
        );
        let to_ad = |(name, id): (&str, Option<AccountId>)| {
            let account = self.accountant.get_account(name, now);
            let (real_priority, factor) = self.accountant.get_real_priority_and_factor(name, &account);
            let (usage, claims) = id.map_or((0.0, 0), |id| {
                (usage_tracker.accounts[id].usage.to_f64(), usage_tracker.accounts[id].claim_count)
            });
            let (idle_count, fair_share) = id.map_or((0, 0.0), |id| (matchmaker.count_idle_jobs(id), fair_shares[id]));
            let base_ceiling = strip_nice_group(name).and_then(|user| self.accountant.get_account(user, now).ceiling);
            let group = &usage_tracker.groups.0[usage_tracker.groups.find_parent_group(name)];
            let pool_weight = usage_tracker.get_pool_weight();
            let mut ad = create_accounting_ad(name, false, now)
                .with("Priority", real_priority * factor)
                .with("RealPriority", real_priority)
                .with("PriorityFactor", factor);
            ad.extend([
                ("WeightedResourcesUsed", usage),
                ("WeightedAccumulatedUsage", account.accumulated),
                ("AccumulatedUsage", account.accumulated_unweighted),
                ("DueShare", fair_share),
                ("SubmitterLimit", fair_share),
                ("SubmitterShare", if pool_weight > 0.0 { fair_share / pool_weight } else { 0.0 }),
            ]);
            ad.extend([("ResourcesUsed", claims), ("IdleJobs", idle_count as i64)]);
            ad.extend([("PoolWeight", pool_weight), ("Floor", account.floor)]);
            ad.extend(account.ceiling.map(|ceiling| ("Ceiling", ceiling)));
            ad.extend(base_ceiling.map(|ceiling| ("SharedCeiling", ceiling)));
            ad.extend(id.and_then(|id| share_limits[id]).map(|limit| ("ShareLimitedBy", limit.get_code())));
            ad.extend(account.first_used.map(|time| ("BeginUsageTime", time)));
            ad.extend(account.last_used.map(|time| ("LastUsageTime", time)));
            ad.extend(group.parent.map(|_| ("AccountingGroup", group.policy.name.as_str())));
            (real_priority * factor, ad)
        };
        let mut ads: Vec<_> = active.into_iter().map(to_ad).collect();
        ads.sort_by(|left, right| left.0.total_cmp(&right.0));
        ads.into_iter().map(|(_, ad)| ad).collect()
    }

    /// Returns the group ads, with the attributes that `api::GroupsQuery` documents.
    pub fn list_groups(&mut self, now: Now) -> Vec<Ad> {
        let fair_shares = self.compute_fair_shares(now);
        let usage_tracker = self.matchmaker.usage_tracker();
        let groups = &usage_tracker.groups;
        let mut totals = vec![GroupTotals::default(); groups.0.len()];
        for (id, (account, fair_share)) in usage_tracker.accounts.iter().zip(fair_shares).enumerate() {
            let idle_count = self.matchmaker.count_idle_jobs(id);
            for group in groups.ancestors(account.group) {
                totals[group].idle_count += idle_count;
                totals[group].claim_count += account.claim_count;
                totals[group].fair_share += fair_share;
            }
        }
        for name in self.accountant.list_names(None) {
            let account = self.accountant.get_account(name, now);
            for group in groups.ancestors(groups.find_parent_group(name)) {
                let GroupTotals { usage, .. } = &mut totals[group];
                usage.accumulated += account.accumulated;
                usage.accumulated_unweighted += account.accumulated_unweighted;
                usage.first_used = usage.first_used.into_iter().chain(account.first_used).min();
                usage.last_used = usage.last_used.max(account.last_used);
            }
        }
        let named_groups = groups.0.iter().zip(totals).filter(|(group, _)| group.parent.is_some());
        let to_ad = |(group, totals): (&Group, GroupTotals)| {
            let (Quota::Static(configured_quota) | Quota::Dynamic(configured_quota)) = group.policy.quota;
            let mut ad = create_accounting_ad(&group.policy.name, true, now)
                .with("AcceptsSurplus", group.policy.accepts_surplus)
                .with("SurplusPolicy", if group.policy.accepts_surplus { "byquota" } else { "no" });
            ad.extend([
                ("ConfigQuota", configured_quota),
                ("EffectiveQuota", group.subtree.quota),
                ("SubtreeQuota", group.subtree.quota),
                ("WeightedResourcesUsed", group.subtree.usage.to_f64()),
                ("WeightedAccumulatedUsage", totals.usage.accumulated),
                ("AccumulatedUsage", totals.usage.accumulated_unweighted),
                ("DueShare", totals.fair_share),
                ("PoolWeight", usage_tracker.get_pool_weight()),
            ]);
            ad.extend([("ResourcesUsed", totals.claim_count), ("IdleJobs", totals.idle_count as i64)]);
            ad.extend(totals.usage.first_used.map(|time| ("BeginUsageTime", time)));
            ad.extend(totals.usage.last_used.map(|time| ("LastUsageTime", time)));
            ad
        };
        named_groups.map(to_ad).collect()
    }

    pub fn schedd_addresses(&self) -> impl Iterator<Item = (&str, &str)> {
        self.schedds.iter().map(|(name, schedd)| (name.as_str(), schedd.address.as_str()))
    }

    /// Returns the schedd ads, with the attributes that `api::ScheddsQuery` documents.
    pub fn list_schedds(&self) -> Vec<Ad> {
        self.schedd_addresses().map(|(name, address)| Ad::new().with("Name", name).with("MyAddress", address)).collect()
    }

    /// Returns the limit ads, with the attributes that `api::ConcurrencyLimitsQuery` documents.
    pub fn list_limits(&self) -> Vec<Ad> {
        let to_ad = |(name, used_units, size): (&str, Weight, Option<f64>)| {
            let mut ad = Ad::new().with("Name", name).with("InUse", used_units.to_f64());
            let reserved = self.matchmaker.usage_tracker().get_reserved_units(Cap::Limit(name));
            ad.extend(size.map(|size| ("Limit", size)));
            ad.extend((reserved > Weight::ZERO).then(|| ("Reserved", reserved.to_f64())));
            ad
        };
        self.matchmaker.usage_tracker().list_limits().map(to_ad).collect()
    }
}
