//! Searches the static slots for one autocluster's best victim. Their rank keys are fixed, so it visits them in rank order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use super::claim_index::PreemptionPredicate;
use super::claim_table::EvictionCost;
use super::search::Preemptor;
use super::victims::Selection;
use crate::index::{RankComparator, RankCursor, RankKey, Row, RowSet, should_reapply_prefilter};
use crate::pool::ParentSlot;
use crate::view::CycleView;

/// A cursor is opened only if more than one slot in this many is eligible.
const CURSOR_THRESHOLD_RATIO: usize = 256;

#[derive(Default)]
pub struct StaticSearch {
    /// A cursor over the static slots in `candidate_rows`.
    pub cursor: Option<RankCursor>,
    /// The static slots that this cycle has matched. They move here from `candidate_rows` when they become eligible.
    matched_slots: BinaryHeap<HeapEntry>,
}

/// A static slot's rank key, eviction cost, name and row. The greatest entry is the best.
type HeapEntry = (RankKey, Reverse<(EvictionCost, Rc<str>)>, Row);

/// Removes from `source`, and returns, the rows that are in all three `sets`. Reads only the words of `source` that it
/// needs.
fn take_intersection(source: &mut RowSet, sets: [&RowSet; 3]) -> Vec<Row> {
    let ([first, second, third], mut taken) = (sets.map(RowSet::as_slice), Vec::new());
    let common = first.iter().zip(second).zip(third).map(|((first, second), third)| first & second & third);
    for (word_index, (common, source)) in
        common.zip(source.as_mut_slice()).enumerate().filter(|(_, (rows, _))| *rows != 0)
    {
        while *source & common != 0 {
            let bit = (*source & common).trailing_zeros();
            *source ^= 1 << bit;
            taken.push(word_index * usize::BITS as usize + bit as usize);
        }
    }
    taken
}

/// Returns the minimum rank key of any candidate that could beat `best`.
fn get_rank_cutoff(best: &Option<Selection>) -> Option<RankKey> {
    best.as_ref()?.score.get_rank_cutoff()
}

impl Preemptor<'_> {
    /// Returns the better of `best` and the best static slot.
    pub(super) fn search_static_slots(&mut self, best: Option<Selection>) -> Option<Selection> {
        let best = self.search_unmatched_slots(best);
        self.search_matched_slots(best)
    }

    /// Returns the candidate rows among the unmatched static slots that may have a preemption reason.
    fn filter_eligible_rows(&self) -> RowSet {
        let mut eligible_rows = self.rank_eligible_rows.clone();
        if let Some(predicate) = self.victim_search.predicate.as_ref().filter(|_| self.may_use_priority) {
            self.preemption.claim_index.add_preemptible_slots(predicate, &mut eligible_rows);
        }
        eligible_rows.intersect_with(&self.preemption.unmatched);
        eligible_rows.intersect_with(&self.victim_search.candidate_rows);
        eligible_rows
    }

    fn search_unmatched_slots(&mut self, best: Option<Selection>) -> Option<Selection> {
        if self.victim_search.static_slots.cursor.is_none() {
            let eligible_rows = self.filter_eligible_rows();
            if eligible_rows.ones().nth(eligible_rows.len() / CURSOR_THRESHOLD_RATIO).is_none() {
                let mut heap = eligible_rows
                    .ones()
                    .map(|row| self.build_heap_entry(row, Some(self.get_eviction_costs())))
                    .collect();
                return self.search_heap(&mut heap, best, |_| true);
            }
        }
        self.search_with_cursor(best)
    }

    /// Searches the slots matched in this cycle. Displacing such a match costs nothing, so their positions in the rank
    /// index are stale.
    fn search_matched_slots(&mut self, best: Option<Selection>) -> Option<Selection> {
        let (rank_eligible_rows, mut heap) =
            (self.rank_eligible_rows, std::mem::take(&mut self.victim_search.static_slots.matched_slots));
        let sets = [
            &self.preemption.matched,
            rank_eligible_rows,
            self.victim_search
                .static_slots
                .cursor
                .as_ref()
                .and_then(RankCursor::get_rows_ranked_at_least)
                .unwrap_or(rank_eligible_rows),
        ];
        let rows = take_intersection(&mut self.victim_search.candidate_rows, sets);
        heap.extend(rows.into_iter().map(|row| self.build_heap_entry(row, None)));
        // Within a cycle, the Machine Rank of a static slot's match never decreases.
        let best = self.search_heap(&mut heap, best, |row| rank_eligible_rows.contains(row));
        self.victim_search.static_slots.matched_slots = heap;
        best
    }

    /// Evaluates static slots in order of rank key and eviction cost, until no later slot can beat `best`.
    fn search_with_cursor(&mut self, mut best: Option<Selection>) -> Option<Selection> {
        // Built from sets that all searches share, and that are therefore in the CPU cache.
        let mut eligible = self.rank_eligible_rows.clone();
        self.preemption
            .claim_index
            .get_preemptible_rows()
            .filter(|_| self.may_use_priority)
            .iter()
            .for_each(|rows| eligible.union_with(rows));
        eligible.intersect_with(&self.preemption.unmatched);
        let (CycleView { pool, policy, .. }, context, costs) = (self.view, self.context, self.get_eviction_costs());
        let break_tie =
            &|left: Row, right: Row| costs[left].cmp(&costs[right]).then_with(|| pool.compare_names(left, right));
        let comparator = RankComparator {
            index: &pool.index,
            context: context.eval_context(),
            rank_exprs: context.get_rank_exprs(&pool.index, policy),
            break_tie,
        };
        let mut cursor = self
            .victim_search
            .static_slots
            .cursor
            .take()
            .filter(|cursor| !cursor.has_better_index())
            .unwrap_or_else(|| self.open_cursor(comparator));
        cursor.restart(&eligible);
        while let Some(row) = cursor.peek(comparator, &eligible, &self.preemption.unmatched) {
            eligible.remove(row);
            // Skip `row` if an earlier fair-share rejection marked its claim as protected.
            if !self.rank_eligible_rows.contains(row)
                && self.preemption.claim_index.get_preemptible_rows().is_some_and(|rows| !rows.contains(row))
            {
                continue;
            }
            if get_rank_cutoff(&best)
                .is_some_and(|cutoff| cutoff > comparator.rank_exprs.get_key(comparator.index, comparator.context, row))
            {
                break;
            }
            let (rejection_count, candidate) = (self.victim_search.count_rejections(), self.evaluate_slot(row, None));
            let is_decisive = get_rank_cutoff(&candidate).is_some();
            best = self.select_better(best, candidate);
            if is_decisive {
                break;
            }
            if self.victim_search.count_rejections() > rejection_count {
                cursor.candidates.remove(row);
                if should_reapply_prefilter(self.victim_search.failure_count)
                    || self.victim_search.predicate.as_ref().is_some_and(PreemptionPredicate::was_just_pruned)
                {
                    cursor.candidates.intersect_with(&self.get_reachable_rows());
                }
            }
        }
        self.victim_search.static_slots.cursor = Some(cursor);
        best
    }

    fn open_cursor(&self, comparator: RankComparator) -> RankCursor {
        let mut domain = self.preemption.unmatched.clone();
        domain.union_with(&self.preemption.matched);
        // No static slot's ad changes within a cycle, so the cursor covers every candidate.
        self.preemption.rank_indexes.open_cursor(comparator, self.get_reachable_rows(), &domain).0
    }

    /// Returns the unmatched static slots that can still yield a candidate. None of them gains a preemption reason
    /// within a cycle.
    fn get_reachable_rows(&self) -> RowSet {
        let mut rows = self.rank_eligible_rows.clone();
        self.victim_search.predicate.iter().for_each(|predicate| rows.union_with(predicate.rows()));
        rows.intersect_with(&self.preemption.unmatched);
        rows.intersect_with(&self.victim_search.candidate_rows);
        rows
    }

    fn build_heap_entry(&self, row: Row, costs: Option<Rc<[EvictionCost]>>) -> HeapEntry {
        let CycleView { pool, policy, .. } = self.view;
        let key =
            self.context.get_rank_exprs(&pool.index, policy).get_key(&pool.index, self.context.eval_context(), row);
        let cost = costs.map_or_default(|costs| costs[row]);
        (key, Reverse((cost, pool.parent_slots[row].name.clone())), row)
    }

    /// Like `search_with_cursor`, for static slots that are in no rank index. Removes the rows that are no longer
    /// eligible from `heap`.
    fn search_heap(
        &mut self,
        heap: &mut BinaryHeap<HeapEntry>,
        mut best: Option<Selection>,
        is_eligible: impl Fn(Row) -> bool,
    ) -> Option<Selection> {
        let mut evaluated = Vec::new();
        while let Some(&(_, _, row)) =
            heap.peek().filter(|(key, ..)| get_rank_cutoff(&best).is_none_or(|cutoff| *key >= cutoff))
        {
            let candidate = is_eligible(row).then(|| self.evaluate_slot(row, None)).flatten();
            let is_decisive = get_rank_cutoff(&candidate).is_some();
            best = self.select_better(best, candidate);
            if is_decisive {
                break;
            }
            evaluated.extend(heap.pop().filter(|_| is_eligible(row)));
        }
        heap.extend(evaluated);
        best
    }

    /// Returns the cost of evicting each slot's allocations, computed on the first call in the cycle.
    fn get_eviction_costs(&self) -> Rc<[EvictionCost]> {
        let get_cost = |parent_slot: &ParentSlot| {
            let victims = parent_slot.allocations.iter().filter(|allocation| allocation.is_active());
            self.preemption.claim_table.compute_cost(victims)
        };
        self.preemption
            .eviction_costs
            .get_or_init(|| self.view.pool.parent_slots.iter().map(get_cost).collect())
            .clone()
    }
}
