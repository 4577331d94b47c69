//! Remembers the results of one search's fair-share checks, and detects when usage changes have invalidated them.
//!
//! A check is monotonic: if a preemption is fair, so is one with a smaller gain and smaller losses. The greatest fair
//! transfers and the least unfair ones therefore represent all results.

use smallvec::SmallVec;

use crate::shares::{AccountId, UsageTransfer};

#[derive(Default)]
pub struct FairnessMemo {
    /// For each account, 1 plus its index in `frontiers`, or 0.
    positions: Vec<u32>,
    frontiers: Vec<Frontier>,
}

struct Frontier {
    account: AccountId,
    max_fair: SmallVec<[UsageTransfer; 1]>,
    min_unfair: SmallVec<[UsageTransfer; 1]>,
}

impl FairnessMemo {
    /// Returns whether `transfer` from `account` is fair. Calls `is_fair` unless an earlier result implies the answer.
    #[inline]
    pub fn check(&mut self, account: AccountId, transfer: UsageTransfer, is_fair: impl FnOnce() -> bool) -> bool {
        let frontier = self.get_frontier(account);
        if frontier.min_unfair.iter().any(|unfair| unfair.is_at_most(&transfer)) {
            return false;
        }
        if frontier.max_fair.iter().any(|fair| transfer.is_at_most(fair)) {
            return true;
        }
        let result = is_fair();
        if result {
            frontier.max_fair.retain(|fair| !fair.is_at_most(&transfer));
            frontier.max_fair.push(transfer);
        } else {
            frontier.min_unfair.retain(|unfair| !transfer.is_at_most(unfair));
            frontier.min_unfair.push(transfer);
        }
        result
    }

    #[inline]
    fn get_frontier(&mut self, account: AccountId) -> &mut Frontier {
        if account >= self.positions.len() {
            self.positions.resize(account + 1, 0);
        }
        if self.positions[account] == 0 {
            self.frontiers.push(Frontier { account, max_fair: SmallVec::new(), min_unfair: SmallVec::new() });
            self.positions[account] = self.frontiers.len() as u32;
        }
        &mut self.frontiers[self.positions[account] as usize - 1]
    }

    /// Removes the results of each account for which `is_fair` now disagrees with one, and returns those accounts.
    pub fn remove_outdated(&mut self, is_fair: impl Fn(AccountId, UsageTransfer) -> bool) -> Vec<AccountId> {
        let mut outdated_accounts = Vec::new();
        for Frontier { account, max_fair, min_unfair } in &mut self.frontiers {
            let is_current = max_fair.iter().all(|transfer| is_fair(*account, *transfer))
                && !min_unfair.iter().any(|transfer| is_fair(*account, *transfer));
            if !is_current {
                max_fair.clear();
                min_unfair.clear();
                outdated_accounts.push(*account);
            }
        }
        outdated_accounts
    }
}
