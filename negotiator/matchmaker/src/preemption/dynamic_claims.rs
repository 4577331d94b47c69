//! Lists the claims on dynamic slots by submitter, so that a search visits only the partitionable slots on which a
//! submitter above its fair share has a preemptible claim.

use kuntur_model::{ClaimId, ClaimStage};
use rustc_hash::FxHashMap;

use crate::index::{Row, RowSet, Version};
use crate::pool::{Allocation, Pool};
use crate::shares::{AccountId, Weight};

#[derive(Default)]
pub struct DynamicClaims {
    /// Each claim's row in the `RunningClaimIndex`.
    pub rows: FxHashMap<ClaimId, Row>,
    by_account: Vec<AccountClaims>,
    /// The claims that no match has selected as victims, as of `seen_version` of `Pool::claim_changes`.
    unselected: RowSet,
    seen_version: Version,
}

#[derive(Default)]
struct AccountClaims {
    min_weight: Option<Weight>,
    /// The row of each claim, and that of its parent slot.
    rows: Vec<(u32, u32)>,
}

impl DynamicClaims {
    pub fn insert(&mut self, claim: &Allocation, row: Row, parent_row: Row) {
        self.rows.insert(claim.id, row);
        self.by_account.resize_with(self.by_account.len().max(claim.account + 1), AccountClaims::default);
        let account_claims = &mut self.by_account[claim.account];
        let weight = claim.to_charge().weight;
        account_claims.min_weight = Some(account_claims.min_weight.map_or(weight, |min_weight| min_weight.min(weight)));
        account_claims.rows.push((row as u32, parent_row as u32));
        self.unselected.grow(row + 1);
    }

    pub fn apply_changes(&mut self, pool: &Pool) {
        let seen_version = std::mem::replace(&mut self.seen_version, pool.claim_changes.latest_version());
        for parent_row in pool.claim_changes.list_changed_since(seen_version) {
            for claim in pool.parent_slots[parent_row].allocations.iter().filter(|claim| claim.slot_name.is_some()) {
                if let Some(row) = self.rows.get(&claim.id) {
                    self.unselected.set(*row, claim.planned_stage == ClaimStage::Running);
                }
            }
        }
    }

    /// Returns each submitter that has claims, with the weight of its smallest one.
    pub fn list_min_weights(&self) -> impl Iterator<Item = (AccountId, Weight)> {
        self.by_account.iter().enumerate().filter_map(|(account, claims)| Some((account, claims.min_weight?)))
    }

    /// Adds to `parent_rows` the slots on which `account` has an unselected claim in `allowed_rows`.
    pub fn add_parent_rows(&self, account: AccountId, allowed_rows: &RowSet, parent_rows: &mut RowSet) {
        for (row, parent_row) in &self.by_account[account].rows {
            if allowed_rows.contains(*row as Row) && self.unselected.contains(*row as Row) {
                parent_rows.insert(*parent_row as Row);
            }
        }
    }
}
