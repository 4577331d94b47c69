//! Searches the partitionable slots for one autocluster's best victims.
//!
//! A slot's score depends on its victims, so no shared order of the slots exists. The search scores every slot once and
//! keeps the best few. For each later job it scores only the slots whose result may have changed.

use std::cmp::Ordering;
use std::iter::once;

use super::VictimSearch;
use super::dynamic_claims::DynamicClaims;
use super::fairness_memo::FairnessMemo;
use super::resource_demand::get_min_dynamic_gain;
use super::search::Preemptor;
use super::victims::{Score, Selection, compare_scored_slots};
use crate::index::{Row, RowSet, Version};
use crate::pool::Pool;
use crate::shares::{AccountId, UsageTransfer, Weight};
use crate::view::CycleView;

/// How many slots a search keeps at first. The number doubles whenever other jobs have taken all of them.
const INITIAL_CAPACITY: usize = 16;

#[derive(Default)]
pub struct PartitionableSearch {
    /// The best slots, in ascending order.
    best_slots: Vec<(Score, Row)>,
    capacity: usize,
    /// An upper bound of every scored slot that is not in `best_slots`. `None` if none of those has victims.
    cutoff: Option<(Score, Row)>,
    /// The slots without a current score.
    stale_rows: RowSet,
    seen_version: Version,
    pub fairness_memo: FairnessMemo,
    /// The greatest weight that was found to be within the caps without any victim's units.
    pub max_uncapped_weight: Option<Weight>,
    /// Whether the slot being scored read state whose changes are not tracked, so that its score serves one job only.
    pub is_score_volatile: bool,
}

impl PartitionableSearch {
    fn insert(&mut self, pool: &Pool, entry: (Score, Row)) {
        let compare = |other: &(Score, Row)| compare_scored_slots(pool, entry, *other);
        if self.cutoff.as_ref().is_some_and(|cutoff| compare(cutoff) == Ordering::Less) {
            return;
        }
        let position = self.best_slots.partition_point(|other| compare(other) == Ordering::Greater);
        self.best_slots.insert(position, entry);
        if self.best_slots.len() > self.capacity {
            self.cutoff = Some(self.best_slots.remove(0));
        }
    }
}

impl Preemptor<'_> {
    pub(super) fn search_partitionable_slots(&mut self) -> Option<Selection> {
        let pool = self.view.pool;
        self.invalidate_scores();
        self.score_stale_slots();
        loop {
            let search = &mut self.victim_search.partitionable;
            let Some((score, row)) = search.best_slots.pop() else {
                search.cutoff?;
                search.capacity *= 2;
                self.discard_scores();
                self.score_stale_slots();
                continue;
            };
            // Exclusions and the rate limit only become stricter, so it is enough to check them again for the best slot.
            let Some(selection) = self.evaluate_slot(row, None) else { continue };
            self.victim_search.partitionable.insert(pool, (selection.score, row));
            if selection.score == score {
                return Some(selection);
            }
        }
    }

    /// Marks the slots as stale whose claims have changed, or for which a fair-share or cap check may now differ.
    fn invalidate_scores(&mut self) {
        let (view, context) = (self.view, self.context);
        let search = &mut self.victim_search.partitionable;
        let dead_zone = self.preemption.policy.dead_zone;
        let outdated_accounts = search.fairness_memo.remove_outdated(|victim, transfer| {
            view.usage_tracker.is_transfer_fair(context.autocluster.account, victim, transfer, dead_zone)
        });
        let exceeds_cap = |weight| view.find_exceeded_cap(context, weight, &[]).is_some();
        if search.capacity == 0 || search.max_uncapped_weight.is_some_and(exceeds_cap) {
            return self.discard_scores();
        }
        let changes = &view.pool.claim_changes;
        search.stale_rows.extend(changes.list_changed_since(search.seen_version));
        search.seen_version = changes.latest_version();
        self.mark_accounts_stale(outdated_accounts);
        let search = &mut self.victim_search.partitionable;
        search.best_slots.retain(|(_, row)| !search.stale_rows.contains(*row));
    }

    fn discard_scores(&mut self) {
        let pool = self.view.pool;
        let search = &mut self.victim_search.partitionable;
        search.best_slots.clear();
        search.capacity = search.capacity.max(INITIAL_CAPACITY);
        search.cutoff = None;
        search.max_uncapped_weight = None;
        search.seen_version = pool.claim_changes.latest_version();
        search.stale_rows.clone_from(self.rank_eligible_rows);
        let accounts = self.list_preemptible_accounts();
        self.mark_accounts_stale(accounts);
    }

    /// Returns the submitters from which the job could fairly take their smallest claim on a dynamic slot.
    fn list_preemptible_accounts(&mut self) -> Vec<AccountId> {
        let CycleView { pool, usage_tracker, .. } = self.view;
        if self.victim_search.predicate.is_none() {
            return Vec::new();
        }
        let min_gain = get_min_dynamic_gain(pool, self.context);
        let preemptor = self.context.autocluster.account;
        let dead_zone = self.preemption.policy.dead_zone;
        let dynamic_claims = self.preemption.claim_index.get_dynamic_claims(pool);
        let mut accounts = Vec::new();
        for (account, min_loss) in dynamic_claims.into_iter().flat_map(DynamicClaims::list_min_weights) {
            let transfer = UsageTransfer::new(usage_tracker, preemptor, min_gain, account, once((account, min_loss)));
            let is_fair = || usage_tracker.is_transfer_fair(preemptor, account, transfer, dead_zone);
            if self.victim_search.partitionable.fairness_memo.check(account, transfer, is_fair) {
                accounts.push(account);
            } else {
                self.victim_search.is_transient_failure = true;
            }
        }
        accounts
    }

    /// Marks the slots as stale on which `PREEMPTION_REQUIREMENTS` may allow a victim from one of `accounts`.
    fn mark_accounts_stale(&mut self, accounts: Vec<AccountId>) {
        let VictimSearch { predicate, partitionable, .. } = self.victim_search;
        if !accounts.is_empty()
            && let Some(predicate) = predicate
            && let Some(dynamic_claims) = self.preemption.claim_index.get_dynamic_claims(self.view.pool)
        {
            for account in accounts {
                dynamic_claims.add_parent_rows(account, predicate.rows(), &mut partitionable.stale_rows);
            }
        }
    }

    fn score_stale_slots(&mut self) {
        let pool = self.view.pool;
        let mut rows = self.victim_search.partitionable.stale_rows.clone();
        rows.intersect_with(&pool.sets.partitionable);
        rows.intersect_with(&self.victim_search.candidate_rows);
        if !self.may_use_priority {
            rows.intersect_with(self.rank_eligible_rows);
        }
        for row in rows.ones() {
            let search = &mut self.victim_search.partitionable;
            search.is_score_volatile = false;
            // A slot that needs no victims is preferred whatever its rank key.
            let needs_victims = !pool.sets.free.contains(row) && !pool.sets.pending_capacity.contains(row);
            let cutoff = search.cutoff.filter(|_| needs_victims).and_then(|(score, _)| score.get_rank_cutoff());
            let is_candidate = self.victim_search.candidate_rows.contains(row);
            let selection = is_candidate.then(|| self.evaluate_slot(row, cutoff)).flatten();
            let search = &mut self.victim_search.partitionable;
            search.stale_rows.set(row, search.is_score_volatile);
            if let Some(selection) = selection {
                search.insert(pool, (selection.score, row));
            }
        }
    }
}
