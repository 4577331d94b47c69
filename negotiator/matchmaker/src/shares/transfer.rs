//! The fair-share condition for preemption by user priority.

use super::{AccountId, UsageTracker, Weight};

/// The usage that a preemption moves from one victim's submitter to the preemptor.
#[derive(Clone, Copy, Default)]
pub struct UsageTransfer {
    gained: Weight,
    lost: Weight,
    /// The loss of the victim's side of the quota tree, if the two submitters are in different groups.
    lost_by_branch: Weight,
}

impl UsageTransfer {
    /// `losses` has the account and the weight of each victim on the slot.
    #[inline]
    pub fn new(
        usage_tracker: &UsageTracker,
        preemptor: AccountId,
        gained: Weight,
        victim: AccountId,
        losses: impl Iterator<Item = (AccountId, Weight)> + Clone,
    ) -> UsageTransfer {
        let UsageTracker { accounts, groups, .. } = usage_tracker;
        let lost = losses.clone().filter(|(account, _)| *account == victim).map(|(_, weight)| weight).sum();
        if !usage_tracker.has_groups() || accounts[preemptor].group == accounts[victim].group {
            return UsageTransfer { gained, lost, lost_by_branch: Weight::ZERO };
        }
        let [_, (_, victim_subtree)] = groups.find_diverging_shares(accounts[preemptor].group, accounts[victim].group);
        let is_in_branch = |(account, _): &(AccountId, Weight)| match victim_subtree {
            Some(subtree) => groups.ancestors(accounts[*account].group).any(|group| group == subtree),
            None => accounts[*account].group == accounts[victim].group,
        };
        UsageTransfer { gained, lost, lost_by_branch: losses.filter(is_in_branch).map(|(_, weight)| weight).sum() }
    }

    #[inline]
    pub fn is_at_most(&self, other: &UsageTransfer) -> bool {
        self.gained <= other.gained && self.lost <= other.lost && self.lost_by_branch <= other.lost_by_branch
    }
}

impl UsageTracker {
    pub fn has_groups(&self) -> bool {
        self.groups.0.len() > 1
    }

    /// Returns whether `victim` keeps its floor after `transfer`, and could not reverse the preemption.
    pub fn is_transfer_fair(
        &self,
        preemptor: AccountId,
        victim: AccountId,
        transfer: UsageTransfer,
        dead_zone: f64,
    ) -> bool {
        let preemptor_account = &self.accounts[preemptor];
        let victim_account = &self.accounts[victim];
        if preemptor == victim || victim_account.usage - transfer.lost < Weight::from_f64(victim_account.priority.floor)
        {
            return false;
        }
        if preemptor_account.group == victim_account.group {
            return preemptor_account.get_weighted_usage(transfer.gained) * (1.0 + dead_zone)
                < victim_account.get_weighted_usage(Weight::ONE - transfer.lost);
        }
        let [(preemptor_share, _), (victim_share, _)] =
            self.groups.find_diverging_shares(preemptor_account.group, victim_account.group);
        preemptor_share.get_weighted_usage(transfer.gained)
            < victim_share.get_weighted_usage(Weight::ONE - transfer.lost_by_branch)
    }
}
