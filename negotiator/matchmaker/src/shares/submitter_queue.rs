//! The submitter order rule: which submitter is served next.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::groups::{GroupShare, ROOT};
use super::usage_tracker::Account;
use super::{AccountId, GroupId, UsageTracker, Weight};

/// A submitter's sort key within its group. The smallest key is served first. Positive floats have the same order as
/// their bits.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SubmitterKey {
    meets_floor: bool,
    weighted_usage: u64,
    priority: u64,
    name: Rc<str>,
    account: AccountId,
}

impl SubmitterKey {
    /// Returns the key that `account` would have with `deducted` less usage.
    fn new(id: AccountId, account: &Account, deducted: Weight) -> SubmitterKey {
        SubmitterKey {
            meets_floor: account.usage - deducted >= Weight::from_f64(account.priority.floor),
            weighted_usage: account.get_weighted_usage(Weight::ONE - deducted).max(0.0).to_bits(),
            priority: account.priority.effective.to_bits(),
            name: account.name.clone(),
            account: id,
        }
    }
}

/// A priority queue of the submitters with waiting jobs.
pub struct SubmitterQueue {
    by_group: Vec<BTreeSet<SubmitterKey>>,
    /// The number of queued submitters in each group's subtree.
    counts: Vec<usize>,
    keys: Vec<Option<SubmitterKey>>,
}

impl SubmitterQueue {
    pub fn new(usage_tracker: &UsageTracker, accounts: impl Iterator<Item = AccountId>) -> SubmitterQueue {
        let group_count = usage_tracker.groups.0.len();
        let keys = vec![None; usage_tracker.accounts.len()];
        let mut queue =
            SubmitterQueue { by_group: vec![BTreeSet::new(); group_count], counts: vec![0; group_count], keys };
        for account in accounts {
            queue.insert(usage_tracker, account);
        }
        queue
    }

    pub fn insert(&mut self, usage_tracker: &UsageTracker, id: AccountId) {
        self.remove(usage_tracker, id);
        let account = &usage_tracker.accounts[id];
        let key = self.keys[id].insert(SubmitterKey::new(id, account, Weight::ZERO));
        self.by_group[account.group].insert(key.clone());
        for group in usage_tracker.groups.ancestors(account.group) {
            self.counts[group] += 1;
        }
    }

    pub fn remove(&mut self, usage_tracker: &UsageTracker, id: AccountId) {
        let Some(key) = self.keys[id].take() else { return };
        self.by_group[usage_tracker.accounts[id].group].remove(&key);
        for group in usage_tracker.groups.ancestors(usage_tracker.accounts[id].group) {
            self.counts[group] -= 1;
        }
    }

    /// Repositions a submitter whose usage has changed.
    pub fn update(&mut self, usage_tracker: &UsageTracker, id: AccountId) {
        if self.keys[id].is_some() {
            self.insert(usage_tracker, id);
        }
    }

    pub fn peek(&self, usage_tracker: &UsageTracker) -> Option<AccountId> {
        let mut group = ROOT;
        // `min_by` returns the first of equal shares, and they are sorted by name.
        while let (_, Some(child)) =
            self.list_waiting_shares(usage_tracker, group).min_by(|left, right| left.0.compare_priority(right.0))?
        {
            group = child;
        }
        self.by_group[group].first().map(|key| key.account)
    }

    /// Returns whether any queued submitter would come before the account `id`, if that had `deducted` less usage.
    pub fn has_submitter_before(&self, usage_tracker: &UsageTracker, id: AccountId, deducted: Weight) -> bool {
        let account = &usage_tracker.accounts[id];
        let competitor = self.by_group[account.group].iter().find(|key| key.account != id);
        let mut previous_group = None;
        competitor.is_some_and(|competitor| *competitor < SubmitterKey::new(id, account, deducted))
            || usage_tracker.groups.ancestors(account.group).any(|group| {
                let child_on_path = previous_group.replace(group);
                let ours = child_on_path
                    .map_or(usage_tracker.groups.0[group].own, |child| usage_tracker.groups.0[child].subtree);
                let ours = GroupShare { usage: ours.usage - deducted, ..ours };
                self.list_waiting_shares(usage_tracker, group)
                    .any(|(theirs, child)| child != child_on_path && theirs.compare_priority(ours).is_le())
            })
    }

    /// Returns the shares of group `id` that have a queued submitter: its direct submitters, then its children.
    fn list_waiting_shares(
        &self,
        usage_tracker: &UsageTracker,
        id: GroupId,
    ) -> impl Iterator<Item = (GroupShare, Option<GroupId>)> {
        let groups = &usage_tracker.groups.0;
        let own = (!self.by_group[id].is_empty()).then_some((groups[id].own, None));
        let children = groups[id].children.iter().filter(|child| self.counts[**child] > 0);
        own.into_iter().chain(children.map(|child| (groups[*child].subtree, Some(*child))))
    }
}
