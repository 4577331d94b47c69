//! Slots in rank order, shared by the jobs that have the same rank expressions.

use std::cell::{Cell, RefCell};
use std::cmp::{Ordering, Reverse};
use std::rc::Rc;

use super::adaptive::{AdaptiveIndex, BuildThreshold, IndexSnapshot};
use super::available_rows::AvailableRows;
use super::rank_cursor::RankCursor;
use super::sorted_rows::{PrefixLayout, SortedRows};
use super::{ChangeLog, EvalContext, MemoizedExpr, RankExprs, Row, RowSet, SlotIndex, list_rows};
use crate::cache::Cache;

/// Compares slots for one job.
#[derive(Clone, Copy)]
pub struct RankComparator<'a> {
    pub index: &'a SlotIndex,
    pub context: EvalContext<'a>,
    pub rank_exprs: &'a RankExprs,
    /// Orders two rows with equal keys, the better one first.
    pub break_tie: &'a dyn Fn(Row, Row) -> Ordering,
}

impl RankComparator<'_> {
    pub(super) fn get_components(&self, component: usize, rows: &[u32]) -> Vec<i64> {
        self.rank_exprs.get_components(component, self.index, self.context, rows)
    }
}

/// The key components `start..end` by which a rank index is sorted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct KeyRange {
    start: usize,
    end: usize,
}

const ALL_KEYS: KeyRange = KeyRange { start: 0, end: 3 };
/// Used for jobs whose Job Rank no other job shares.
const FIRST_KEY: KeyRange = KeyRange { start: 0, end: 1 };

pub(super) struct RankIndex {
    /// Keeps the expressions alive, since their addresses are this index's cache key.
    exprs: Vec<Rc<MemoizedExpr>>,
    sorted_rows: AdaptiveIndex<AvailableRows>,
    /// Identifies the autocluster that last requested this index.
    last_requester: Cell<*const RankExprs>,
}

impl RankIndex {
    pub(super) fn is_built(&self) -> bool {
        self.sorted_rows.get_snapshot().is_some()
    }

    fn get_change_log<'a>(&self, index: &'a SlotIndex) -> &'a ChangeLog {
        index.get_change_log(self.exprs.iter().any(|memoized| memoized.reads_resources()))
    }

    /// Records the scan cost of a request. Requests from a single autocluster never trigger a build, since it can sort
    /// just the slots that it reaches.
    fn record_request(&self, rank_exprs: &RankExprs, candidates: &RowSet) {
        let last = self.last_requester.replace(rank_exprs);
        if !self.is_built() && !last.is_null() && !std::ptr::eq(last, rank_exprs) {
            self.sorted_rows.record_scan_cost(candidates.count_ones(..));
        }
    }
}

/// The rank indexes of one set of slots, all with the same tie-breaker.
#[derive(Default)]
pub struct RankIndexCache(RefCell<Cache<(KeyRange, [*const MemoizedExpr; 3]), RankIndex>>);

impl RankIndexCache {
    pub fn evict_unused(&mut self) {
        self.0.get_mut().evict_unused(|rank_index| rank_index.exprs.iter().any(|memoized| memoized.reads_clock()));
    }

    /// Opens a cursor over `candidates`, a subset of `domain`. Also returns the candidates that changed after the index
    /// was built, which the caller must rank itself.
    pub fn open_cursor(
        &self,
        comparator: RankComparator,
        mut candidates: RowSet,
        domain: &RowSet,
    ) -> (RankCursor, Vec<Row>) {
        let get_built_index = |key_range| {
            let rank_index = self.get_rank_index(comparator.rank_exprs, key_range);
            rank_index.record_request(comparator.rank_exprs, &candidates);
            Some((self.get_sorted_rows(comparator, domain, &rank_index, key_range)?, rank_index, key_range))
        };
        let Some((snapshot, rank_index, key_range)) = get_built_index(ALL_KEYS).or_else(|| get_built_index(FIRST_KEY))
        else {
            return (
                RankCursor::new(candidates, None, Some(self.get_rank_index(comparator.rank_exprs, ALL_KEYS))),
                Vec::new(),
            );
        };
        let mut covered = snapshot.value.get_rows().clone();
        covered.difference_with(&snapshot.get_stale_rows(rank_index.get_change_log(comparator.index)));
        let mut uncovered = candidates.clone();
        uncovered.difference_with(&covered);
        candidates.intersect_with(&covered);
        let uncovered: Vec<Row> = uncovered.into_ones().collect();
        rank_index.sorted_rows.record_scan_cost(uncovered.len());
        let full_index = (key_range != ALL_KEYS).then(|| self.get_rank_index(comparator.rank_exprs, ALL_KEYS));
        let mut cursor = RankCursor::new(candidates, Some(snapshot), full_index);
        cursor.restart(domain);
        (cursor, uncovered)
    }

    fn get_rank_index(&self, rank_exprs: &RankExprs, key_range: KeyRange) -> Rc<RankIndex> {
        let components = key_range.start..key_range.end;
        let get_address = |component| {
            if components.contains(&component) { Rc::as_ptr(&rank_exprs.0[component]) } else { std::ptr::null() }
        };
        let create = || RankIndex {
            exprs: rank_exprs.0[components.clone()].to_vec(),
            sorted_rows: AdaptiveIndex::default(),
            last_requester: Cell::default(),
        };
        self.0.borrow_mut().get_or_insert_with((key_range, std::array::from_fn(get_address)), create)
    }

    fn get_sorted_rows(
        &self,
        comparator: RankComparator,
        domain: &RowSet,
        rank_index: &RankIndex,
        key_range: KeyRange,
    ) -> Option<Rc<IndexSnapshot<AvailableRows>>> {
        let threshold = BuildThreshold { initial: comparator.index.len() / 8, rebuild: comparator.index.len() / 2 };
        rank_index.sorted_rows.get_or_build(threshold, rank_index.get_change_log(comparator.index), || {
            self.sort_rows(comparator, domain, key_range)
        })
    }

    /// Sorts stably by the first component of `key_range`, starting from the index of the later components, which other
    /// ranges share.
    fn sort_rows(&self, comparator: RankComparator, domain: &RowSet, key_range: KeyRange) -> Option<AvailableRows> {
        let later_keys = KeyRange { start: key_range.start + 1, ..key_range };
        let rows: Vec<u32> = if later_keys.start < later_keys.end {
            let snapshot = self.get_covering_snapshot(comparator, domain, later_keys)?;
            snapshot.value.sorted.order().iter().copied().filter(|row| domain.contains(*row as Row)).collect()
        } else {
            list_rows(domain)
        };
        // The jobs that share this index also rank single rows.
        comparator.rank_exprs.0[key_range.start].precompute_column(comparator.index, comparator.context, rows.len());
        let keys = comparator.get_components(key_range.start, &rows);
        let mut keyed_rows: Vec<_> = keys.into_iter().map(Reverse).zip(rows).collect();
        if key_range.start == 2 {
            keyed_rows.sort_unstable_by(|left, right| {
                left.0.cmp(&right.0).then_with(|| (comparator.break_tie)(left.1 as Row, right.1 as Row))
            });
        } else {
            keyed_rows.sort_by_key(|(key, _)| *key);
        }
        // Only ranges that start at component 0 are scanned by cursors.
        let prefixes = if key_range.start == 0 { PrefixLayout::Uniform } else { PrefixLayout::FullOnly };
        comparator.context.discard_if_over_budget(AvailableRows::new(SortedRows::new(
            &keyed_rows,
            comparator.index.len(),
            prefixes,
        )))
    }

    /// Returns a snapshot for `key_range` that is current for every row of `domain`, rebuilding it if necessary.
    fn get_covering_snapshot(
        &self,
        comparator: RankComparator,
        domain: &RowSet,
        key_range: KeyRange,
    ) -> Option<Rc<IndexSnapshot<AvailableRows>>> {
        let rank_index = self.get_rank_index(comparator.rank_exprs, key_range);
        let changes = rank_index.get_change_log(comparator.index);
        let covers_domain = |snapshot: &Rc<IndexSnapshot<AvailableRows>>| {
            domain.is_subset(snapshot.value.sorted.members()) && domain.is_disjoint(&snapshot.get_stale_rows(changes))
        };
        rank_index.sorted_rows.get_snapshot().filter(covers_domain).or_else(|| {
            Some(rank_index.sorted_rows.replace_snapshot(changes, self.sort_rows(comparator, domain, key_range)?))
        })
    }
}
