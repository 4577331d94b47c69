//! Tracks the totals behind fair share and caps.
//!
//! *Usage* determines submitter order, and stops counting a victim as soon as it is selected. *Held* units are checked
//! against caps, and count a victim until its claim ends, so that only its preemptor can be credited with them.

use std::collections::BTreeMap;
use std::rc::Rc;

use kuntur_model::{ClaimInfo, ClaimStage, ConcurrencyLimits, PendingReason};
use rustc_hash::{FxHashMap, FxHashSet};

use super::groups::{Groups, ROOT};
use super::{GroupId, Weight};
use crate::policy::{SharePolicy, strip_nice_group};

pub type AccountId = usize;

/// A submitter's priority, floor and ceiling, from the accountant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SubmitterPriority {
    /// The effective priority. Lower is better.
    pub effective: f64,
    pub floor: f64,
    pub ceiling: Option<f64>,
}

pub struct Account {
    pub name: Rc<str>,
    pub group: GroupId,
    pub priority: SubmitterPriority,
    pub usage: Weight,
    pub claim_count: i64,
    /// An upper bound of the weight of any one of its claims.
    pub max_claim_weight: Weight,
    /// For an account of `nice_user` jobs, the same user's ordinary account, whose ceiling covers both.
    pub base_account: Option<AccountId>,
    held: Weight,
    /// The reserved weight that counts against its ceiling.
    pub(super) reserved: Weight,
    /// The number of running jobs under each disruption budget.
    running_by_budget: BTreeMap<String, i64>,
}

impl Account {
    /// Returns `(usage + added) * effective priority`. Lower is served first.
    pub fn get_weighted_usage(&self, added: Weight) -> f64 {
        (self.usage + added).to_f64() * self.priority.effective
    }
}

/// An upper limit on held units.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap<'a> {
    Ceiling(AccountId),
    Quota(GroupId),
    Limit(&'a str),
}

/// What an existing or proposed claim counts against caps.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub account: AccountId,
    pub weight: Weight,
    pub limits: &'a ConcurrencyLimits,
}

pub struct UsageTracker {
    policy: SharePolicy,
    pub accounts: Vec<Account>,
    ids: FxHashMap<Rc<str>, AccountId>,
    /// The ids of removed accounts, for reuse. `baseline_count` is the account count after the last removal.
    free_ids: Vec<AccountId>,
    baseline_count: usize,
    pub groups: Groups,
    limits: BTreeMap<String, Weight>,
    pub(super) reserved_limits: BTreeMap<String, Weight>,
    /// The accounts whose usage changed since this list was last cleared.
    pub changed_accounts: Vec<AccountId>,
}

impl UsageTracker {
    pub fn new(policy: SharePolicy) -> UsageTracker {
        let groups = Groups::new(&policy.groups);
        UsageTracker {
            groups,
            policy,
            accounts: Default::default(),
            ids: Default::default(),
            free_ids: Default::default(),
            baseline_count: Default::default(),
            limits: Default::default(),
            reserved_limits: Default::default(),
            changed_accounts: Default::default(),
        }
    }

    /// Returns a tracker with the same accounts, `policy`, and no usage.
    pub fn clone_without_usage(&self, policy: SharePolicy) -> UsageTracker {
        let mut tracker = UsageTracker::new(policy);
        tracker.accounts = self
            .accounts
            .iter()
            .map(|account| tracker.create_account(account.name.clone(), account.base_account))
            .collect();
        tracker.ids = self.ids.clone();
        tracker.free_ids = self.free_ids.clone();
        tracker.baseline_count = self.baseline_count;
        tracker
    }

    pub fn get_or_insert_account(&mut self, submitter: &str) -> AccountId {
        self.ids.get(submitter).copied().unwrap_or_else(|| {
            let base_account = strip_nice_group(submitter).map(|user| self.get_or_insert_account(user));
            let account = self.create_account(submitter.into(), base_account);
            let id = self.free_ids.pop().unwrap_or(self.accounts.len());
            self.ids.insert(account.name.clone(), id);
            match self.accounts.get_mut(id) {
                Some(account_entry) => *account_entry = account,
                None => self.accounts.push(account),
            }
            id
        })
    }

    fn create_account(&self, name: Rc<str>, base_account: Option<AccountId>) -> Account {
        let priority = SubmitterPriority { effective: 1.0, floor: 0.0, ceiling: None };
        let group = self.groups.find_parent_group(&name);
        Account {
            group,
            name,
            priority,
            usage: Default::default(),
            claim_count: Default::default(),
            max_claim_weight: Default::default(),
            base_account,
            held: Default::default(),
            reserved: Default::default(),
            running_by_budget: Default::default(),
        }
    }

    pub fn needs_compaction(&self) -> bool {
        self.ids.len() > 2 * self.baseline_count + 256
    }

    /// Removes all accounts that are not in `used`. Their ids must not be referenced anywhere.
    pub fn retain_accounts(&mut self, mut used: FxHashSet<AccountId>) {
        used.extend(used.iter().filter_map(|id| self.accounts[*id].base_account).collect::<Vec<_>>());
        for (_, id) in self.ids.extract_if(|_, id| !used.contains(id)) {
            self.accounts[id].name = Rc::default();
            self.free_ids.push(id);
        }
        self.baseline_count = self.ids.len();
    }

    /// Recomputes the quotas and priorities, which change between cycles.
    pub fn refresh(&mut self, pool_weight: Weight, get_priority: &dyn Fn(&str) -> SubmitterPriority) {
        self.changed_accounts.clear();
        self.groups.compute_quotas(pool_weight, self.policy.allow_oversubscription);
        for account in &mut self.accounts {
            account.priority = get_priority(&account.name);
        }
    }

    /// Adds a claim at `stage` to the totals if `sign` is 1, and removes it if `sign` is -1.
    pub fn apply_claim_delta(&mut self, account: AccountId, claim_info: &ClaimInfo, stage: ClaimStage, sign: i64) {
        let weight = Weight::from_f64(claim_info.weight);
        self.apply_held_delta(Charge { account, weight, limits: &claim_info.limits }, sign, |_, amount| amount);
        if stage == ClaimStage::Leaving {
            return;
        }
        self.add_usage(account, weight * sign);
        let account = &mut self.accounts[account];
        account.claim_count += sign;
        account.max_claim_weight =
            if account.claim_count == 0 { Weight::ZERO } else { account.max_claim_weight.max(weight) };
        if let Some(budget) = claim_info.disruption_budget.as_ref().filter(|_| stage == ClaimStage::Running) {
            add_to_total(&mut account.running_by_budget, &budget.name, sign);
        }
    }

    /// Adds `weight` to the usage, which determines submitter order, but not to the held units.
    pub(super) fn add_usage(&mut self, account: AccountId, weight: Weight) {
        self.changed_accounts.push(account);
        let account = &mut self.accounts[account];
        account.usage += weight;
        self.groups.0[account.group].own.usage += weight;
        let mut next_group = Some(account.group);
        while let Some(group) = next_group.map(|group| &mut self.groups.0[group]) {
            group.subtree.usage += weight;
            next_group = group.parent;
        }
    }

    /// Credits a waiting `claim` with the units of its `victims`, so that they are not held twice. A `sign` of -1
    /// reverts that.
    pub fn apply_credit_delta(&mut self, claim: Charge, victims: &[Charge], sign: i64) {
        self.apply_held_delta(claim, -sign, |(tracker, cap), amount| amount.min(tracker.sum_units(victims, cap)));
    }

    fn apply_held_delta(
        &mut self,
        claim: Charge,
        sign: i64,
        get_amount: impl Fn((&UsageTracker, Cap), Weight) -> Weight,
    ) {
        for account in [claim.account].into_iter().chain(self.accounts[claim.account].base_account) {
            let amount = get_amount((self, Cap::Ceiling(account)), claim.weight);
            self.accounts[account].held += amount * sign;
        }
        let mut next_group = Some(self.accounts[claim.account].group);
        while let Some(group) = next_group {
            let amount = get_amount((self, Cap::Quota(group)), claim.weight);
            self.groups.0[group].held += amount * sign;
            next_group = self.groups.0[group].parent;
        }
        for (name, amount) in claim.limits.iter() {
            let amount = get_amount((self, Cap::Limit(name)), Weight::from_f64(amount));
            add_to_total(&mut self.limits, name, amount * sign);
        }
    }

    /// Returns each cap that applies to `claim`, with the amount charged to it.
    pub(super) fn list_cap_charges<'a>(&self, claim: Charge<'a>) -> impl Iterator<Item = (Cap<'a>, Weight)> {
        let limits = claim.limits.iter().map(|(name, amount)| (Cap::Limit(name), Weight::from_f64(amount)));
        let groups = self.groups.ancestors(self.accounts[claim.account].group).map(Cap::Quota);
        let ceilings = [claim.account].into_iter().chain(self.accounts[claim.account].base_account).map(Cap::Ceiling);
        limits.chain(ceilings.chain(groups).map(move |cap| (cap, claim.weight)))
    }

    pub(super) fn sum_units(&self, claims: &[Charge], cap: Cap) -> Weight {
        claims
            .iter()
            .flat_map(|claim| self.list_cap_charges(*claim))
            .filter(|charge| charge.0 == cap)
            .map(|charge| charge.1)
            .sum()
    }

    /// Returns the held units and the limit of `cap`, if it is configured.
    pub(super) fn get_held_and_limit(&self, cap: Cap) -> Option<(Weight, Weight)> {
        Some(match cap {
            Cap::Ceiling(id) => (self.accounts[id].held, Weight::from_f64(self.accounts[id].priority.ceiling?)),
            Cap::Quota(id) => (self.groups.0[id].held, self.groups.0[id].get_cap()?),
            Cap::Limit(name) => {
                (self.limits.get(name).copied().unwrap_or_default(), Weight::from_f64(self.policy.get_limit(name)?))
            }
        })
    }

    /// Returns the free units of `cap`, which are negative if its limit was lowered below the held units.
    pub(super) fn get_free_units(&self, cap: Cap) -> Option<Weight> {
        self.get_held_and_limit(cap).map(|(held, limit)| limit - held)
    }

    /// Returns the pending reason if `count` such claims would exceed a cap even with nothing else held.
    pub fn find_too_small_cap_reason(&self, claim: Charge, count: u32) -> Option<PendingReason> {
        let find_exceeded = |(cap, amount): (_, Weight)| {
            self.get_held_and_limit(cap)
                .filter(|(_, limit)| amount * count.into() > *limit)
                .map(|(_, limit)| (cap, limit.to_f64()))
        };
        Some(PendingReason::TooLargeFor(match self.list_cap_charges(claim).find_map(find_exceeded)? {
            (Cap::Ceiling(_), limit) => format!("its submitter's ceiling, which is {limit}"),
            (Cap::Quota(group), limit) => {
                format!("the quota of {}, which is {limit}", self.groups.0[group].policy.name)
            }
            (Cap::Limit(name), limit) => format!("the concurrency limit {name}, which is {limit}"),
        }))
    }

    /// Returns whether submitter order would serve a job of `weight` no later than the next job of `competitor`.
    ///
    /// What `account` has already reserved is deducted from the competitor's usage, since the competitor will release
    /// it.
    pub fn comes_before(&self, account: AccountId, weight: Weight, competitor: AccountId) -> bool {
        let ours = &self.accounts[account];
        let theirs = &self.accounts[competitor];
        let competitor_weight = Weight::ONE - ours.reserved;
        if ours.group != theirs.group {
            let [(ours, _), (theirs, _)] = self.groups.find_diverging_shares(ours.group, theirs.group);
            return ours.get_weighted_usage(weight) <= theirs.get_weighted_usage(competitor_weight);
        }
        let meets_floor = |account: &Account| account.usage.to_f64() >= account.priority.floor;
        account == competitor
            || (meets_floor(ours), ours.get_weighted_usage(weight))
                <= (meets_floor(theirs), theirs.get_weighted_usage(competitor_weight))
    }

    /// Returns the total amount by which the caps that apply to `claim` are exceeded.
    pub fn get_limit_excess(&self, claim: Charge) -> Weight {
        Weight::ZERO
            - self
                .list_cap_charges(claim)
                .filter_map(|(cap, _)| self.get_free_units(cap))
                .map(|free_units| free_units.min(Weight::ZERO))
                .sum()
    }

    /// Returns whether any configured cap applies to `claim`.
    pub fn is_capped(&self, claim: Charge) -> bool {
        self.list_cap_charges(claim).any(|(cap, _)| self.get_free_units(cap).is_some())
    }

    /// Returns the name, held units and size of each concurrency limit that is in use or configured by name.
    pub fn list_limits(&self) -> impl Iterator<Item = (&str, Weight, Option<f64>)> {
        let names: std::collections::BTreeSet<_> = self.limits.keys().chain(self.policy.limits.keys()).collect();
        names
            .into_iter()
            .map(|name| (&**name, self.limits.get(name).copied().unwrap_or_default(), self.policy.get_limit(name)))
    }

    pub fn get_pool_weight(&self) -> f64 {
        self.groups.0[ROOT].subtree.quota
    }

    pub fn count_running_under_budget(&self, account: AccountId, name: &str) -> i64 {
        self.accounts[account].running_by_budget.get(name).copied().unwrap_or(0)
    }

    pub fn get_pending_reason(&self, cap: Cap) -> PendingReason {
        match cap {
            Cap::Ceiling(_) => PendingReason::AtCeiling,
            Cap::Quota(group) => PendingReason::QuotaFull(self.groups.0[group].policy.name.clone()),
            Cap::Limit(name) => PendingReason::LimitFull(name.to_owned()),
        }
    }
}

/// Adds `amount` to the total of `name`. A zero total is removed.
pub(super) fn add_to_total<T: Copy + Default + PartialEq + std::ops::AddAssign>(
    totals: &mut BTreeMap<String, T>,
    name: &str,
    amount: T,
) {
    let total = totals.entry(name.to_owned()).or_default();
    *total += amount;
    if *total == T::default() {
        totals.remove(name);
    }
}
