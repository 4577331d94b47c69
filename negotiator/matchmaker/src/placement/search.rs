//! Iterates over one autocluster's free slots from the best to the worst, while the cycle modifies them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use kuntur_model::PendingReason;

use super::MinRejectedWeight;
use crate::index::{ClauseScope, RankComparator, RankCursor, RankKey, Row, RowSet, Version, should_reapply_prefilter};
use crate::match_context::MatchContext;
use crate::pool::Pool;
use crate::resource_grant::ResourceGrant;
use crate::view::{CycleView, Exclusion};

/// A slot with its rank key. The greatest entry is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct HeapEntry {
    key: RankKey,
    name: Reverse<Rc<str>>,
    row: Row,
    version: Version,
}

/// Merges a cursor over a rank index with a heap of the slots that changed after the index was built.
pub struct SlotSearch {
    cursor: Option<RankCursor>,
    heap: BinaryHeap<HeapEntry>,
    /// The heap's size after stale entries were last removed.
    compacted_size: usize,
    /// The last version of `Pool::free_slot_changes` that was applied.
    seen_version: Version,
    /// The rows that could match with some amount of free resources.
    candidate_rows: Option<RowSet>,
    failure_count: usize,
    pub min_rejected_weight: MinRejectedWeight,
    excluded: Option<ExcludedSlots>,
}

/// The slots from which the job is known to be excluded. Valid while the exclusion version is unchanged.
struct ExcludedSlots {
    rows: RowSet,
    exclusion_version: (u64, u64),
    /// The excluded rows that were removed from the cursor or the heap.
    deferred: RowSet,
}

impl ExcludedSlots {
    fn new(view: CycleView, context: &MatchContext) -> ExcludedSlots {
        let pool = view.pool;
        let no_rows = RowSet::with_capacity(view.pool.sets.free.len());
        let mut rows = no_rows.clone();
        if let Some(constraints) = &context.affinity_constraints {
            constraints.add_excluded_rows(&pool.sets.advertised, &mut rows, &context.is_feasible_when_empty(pool));
        }
        ExcludedSlots { rows, exclusion_version: view.get_exclusion_version(context), deferred: no_rows }
    }

    /// Defers `row` if it is known to be excluded, and returns whether it did.
    fn defer_if_excluded(excluded: &mut Option<ExcludedSlots>, view: CycleView, row: Row) -> bool {
        excluded
            .as_mut()
            .filter(|excluded| excluded.rows.contains(row) || view.is_excluded_for_gang(row))
            .map(|excluded| excluded.deferred.insert(row))
            .is_some()
    }
}

impl SlotSearch {
    pub fn new(view: CycleView, context: &MatchContext) -> SlotSearch {
        let pool = view.pool;
        let seen_version = pool.free_slot_changes.latest_version();
        let excluded = view.has_constraints(context).then(|| ExcludedSlots::new(view, context));
        let mut search = SlotSearch {
            cursor: Default::default(),
            heap: Default::default(),
            compacted_size: Default::default(),
            seen_version,
            candidate_rows: Default::default(),
            failure_count: Default::default(),
            min_rejected_weight: Default::default(),
            excluded,
        };
        let mut candidates = pool.sets.free.clone();
        context.cache.filter.prune_candidates(&pool.index, context.eval_context(), ClauseScope::All, &mut candidates);
        if !candidates.is_clear() {
            let (cursor, uncovered) = with_comparator(view, context, |comparator| {
                view.rank_indexes.open_cursor(comparator, candidates, &pool.sets.free)
            });
            search.add_to_heap(view, context, uncovered);
            search.cursor = Some(cursor);
        }
        search
    }

    /// Returns whether a cap now allows a rejected weight, or a new search would be faster.
    pub fn is_stale(&self, view: CycleView, context: &MatchContext) -> bool {
        (self.min_rejected_weight.0.is_some()
            && self.min_rejected_weight.get_pending_reason(view, context) == PendingReason::NoCapacity)
            || self.cursor.as_ref().is_some_and(RankCursor::has_better_index)
    }

    pub fn has_exclusions(&self) -> bool {
        self.excluded.is_some()
    }

    pub fn find_best(&mut self, view: CycleView, context: &MatchContext) -> Option<(Row, ResourceGrant)> {
        self.refresh_exclusions(view, context);
        self.apply_slot_changes(view, context);
        loop {
            let row = self.pop_best(view, context)?;
            if ExcludedSlots::defer_if_excluded(&mut self.excluded, view, row) {
                continue;
            } else if !context.matches_row(view.pool, row) {
                self.record_failure(view.pool, context);
            } else if let Some(exclusion) = view.find_exclusion(context, row) {
                let excluded = self.excluded.get_or_insert_with(|| ExcludedSlots::new(view, context));
                excluded.deferred.insert(row);
                if let Exclusion::Affinity(rule) = exclusion {
                    rule.add_domain_rows(row, &mut excluded.rows);
                }
            } else if let Some(grant) = self.min_rejected_weight.try_grant(view, context, row) {
                return Some((row, grant));
            }
        }
    }

    /// Reconsiders the deferred slots if the exclusion version has changed.
    fn refresh_exclusions(&mut self, view: CycleView, context: &MatchContext) {
        let Some(ExcludedSlots { mut deferred, .. }) =
            self.excluded.take_if(|excluded| excluded.exclusion_version != view.get_exclusion_version(context))
        else {
            return;
        };
        self.excluded = Some(ExcludedSlots::new(view, context));
        deferred.intersect_with(&view.pool.sets.free);
        self.add_to_heap(view, context, deferred.ones());
        if let Some(cursor) = &mut self.cursor {
            cursor.restart(&view.pool.sets.free);
        }
    }

    fn add_to_heap(&mut self, view: CycleView, context: &MatchContext, rows: impl IntoIterator<Item = Row>) {
        let rows = rows.into_iter().filter(|row| !ExcludedSlots::defer_if_excluded(&mut self.excluded, view, *row));
        self.heap.extend(rows.map(|row| build_heap_entry(view, context, row)));
    }

    /// Adds the slots that were partitioned or freed since the last call as candidates, with new keys.
    fn apply_slot_changes(&mut self, view: CycleView, context: &MatchContext) {
        let pool = view.pool;
        if self.heap.len() > 2 * self.compacted_size {
            self.heap.retain(|entry| pool.free_slot_changes.get_version(entry.row) == entry.version);
            self.compacted_size = self.heap.len();
        }
        for row in pool
            .free_slot_changes
            .list_changed_since(std::mem::replace(&mut self.seen_version, pool.free_slot_changes.latest_version()))
        {
            let candidate_rows = self.candidate_rows.get_or_insert_with(|| {
                let mut rows = pool.sets.advertised.clone();
                context.cache.filter.prune_candidates(
                    &pool.index,
                    context.eval_context(),
                    ClauseScope::ResourceIndependent,
                    &mut rows,
                );
                rows
            });
            if candidate_rows.contains(row)
                && !ExcludedSlots::defer_if_excluded(&mut self.excluded, view, row)
                && !context.cache.filter.fails_last_failed_clause(&pool.index, context.eval_context(), row)
            {
                self.heap.push(build_heap_entry(view, context, row));
            }
            if let Some(cursor) = &mut self.cursor {
                cursor.candidates.remove(row);
            }
        }
    }

    /// Removes and returns the best slot that has not been tried.
    fn pop_best(&mut self, view: CycleView, context: &MatchContext) -> Option<Row> {
        let pool = view.pool;
        while self.heap.peek().is_some_and(|top| pool.free_slot_changes.get_version(top.row) != top.version) {
            self.heap.pop();
        }
        let free_rows = &pool.sets.free;
        let allowed_rows = self.excluded.as_ref().map(|excluded| {
            let mut rows = free_rows.clone();
            for excluded in view.gang_exclusions.iter().map(|exclusions| &exclusions.rows).chain([&excluded.rows]) {
                rows.difference_with(excluded);
            }
            rows
        });
        let eligible = allowed_rows.as_ref().unwrap_or(free_rows);
        let next = self.cursor.as_mut().and_then(|cursor| {
            with_comparator(view, context, |comparator| cursor.peek(comparator, eligible, free_rows))
        });
        let Some(row) =
            next.filter(|row| self.heap.peek().is_none_or(|top| *top < build_heap_entry(view, context, *row)))
        else {
            return self.heap.pop().map(|entry| entry.row);
        };
        if let Some(cursor) = &mut self.cursor {
            cursor.candidates.remove(row);
        }
        Some(row)
    }

    fn record_failure(&mut self, pool: &Pool, context: &MatchContext) {
        self.failure_count += 1;
        if should_reapply_prefilter(self.failure_count) {
            self.candidate_rows = None;
            if let Some(cursor) = &mut self.cursor {
                context.cache.filter.prune_candidates(
                    &pool.index,
                    context.eval_context(),
                    ClauseScope::All,
                    &mut cursor.candidates,
                );
            }
        }
    }
}

/// Calls `callback` with this job's slot selection order: by rank key, and then by name.
fn with_comparator<T>(
    CycleView { pool, policy, .. }: CycleView,
    context: &MatchContext,
    callback: impl FnOnce(RankComparator) -> T,
) -> T {
    let break_tie = &|left: Row, right: Row| pool.compare_names(left, right);
    callback(RankComparator {
        index: &pool.index,
        context: context.eval_context(),
        rank_exprs: context.get_rank_exprs(&pool.index, policy),
        break_tie,
    })
}

pub fn build_heap_entry(view: CycleView, context: &MatchContext, row: Row) -> HeapEntry {
    let pool = view.pool;
    let key = context.get_rank_exprs(&pool.index, view.policy).get_key(&pool.index, context.eval_context(), row);
    HeapEntry {
        key,
        name: Reverse(pool.parent_slots[row].name.clone()),
        row,
        version: pool.free_slot_changes.get_version(row),
    }
}
