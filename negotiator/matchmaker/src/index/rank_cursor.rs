//! Iterates over one job's candidate slots, from the best to the worst.
//!
//! With an index on all three key components, this is a scan. With an index on the first component only, each *tie
//! group* of slots with an equal first component is sorted when the cursor reaches it. Without an index, all candidates
//! form one tie group. Within a group, the later components are evaluated only for the best rows by the earlier one.

use std::cmp::Reverse;
use std::rc::Rc;

use super::adaptive::IndexSnapshot;
use super::available_rows::AvailableRows;
use super::rank_index::{RankComparator, RankIndex};
use super::{Row, RowSet, list_rows};

/// How many of a tie group's best rows are sorted at first. Each later batch is larger.
const INITIAL_BATCH_SIZE: usize = 32;

pub struct RankCursor {
    /// The caller may remove rows at any time.
    pub candidates: RowSet,
    available_rows: Option<Rc<IndexSnapshot<AvailableRows>>>,
    /// The index on all key components, if `available_rows` does not come from it.
    full_index: Option<Rc<RankIndex>>,
    position: usize,
    /// The prefix at which the last skip ended.
    prefix_hint: usize,
    tie_groups: Vec<TieGroup>,
    /// The index of the current tie group, and the position within it.
    tie_position: Option<(usize, usize)>,
}

struct TieGroup {
    /// The group's end position in the rank index.
    end: usize,
    /// The first key component that can differ within the group.
    leading_component: usize,
    /// The rows with a lower leading component than all of `rows`, and its value for each.
    pending_rows: Vec<u32>,
    pending_keys: Vec<i64>,
    /// The approximate number of pending rows that are ranked next.
    batch_size: usize,
    rows: Vec<RankedRow>,
    /// How many rows are in their final positions. Most cursors stop long before the end of the group.
    sorted_count: usize,
}

type RankedRow = (Reverse<[i64; 3]>, u32);

impl RankCursor {
    pub(super) fn new(
        candidates: RowSet,
        available_rows: Option<Rc<IndexSnapshot<AvailableRows>>>,
        full_index: Option<Rc<RankIndex>>,
    ) -> RankCursor {
        RankCursor {
            candidates,
            available_rows,
            full_index,
            position: 0,
            prefix_hint: 0,
            tie_groups: Vec::new(),
            tie_position: None,
        }
    }

    /// Returns whether the full index has since been built, so that a new cursor would be faster.
    pub fn has_better_index(&self) -> bool {
        self.full_index.as_ref().is_some_and(|rank_index| rank_index.is_built())
    }

    /// Rewinds the cursor to the best candidate in `eligible`.
    pub fn restart(&mut self, eligible: &RowSet) {
        let start = self.available_rows.as_ref().map(|available_rows| {
            available_rows.value.sorted.find_first_position([&self.candidates, eligible], &mut self.prefix_hint)
        });
        (self.position, self.tie_position) = (start.unwrap_or(0), None);
    }

    /// Returns the best candidate in `eligible`. Other candidates are skipped until the next `restart`. Rows that are
    /// not in `available` must never become eligible again.
    pub fn peek(&mut self, comparator: RankComparator, eligible: &RowSet, available: &RowSet) -> Option<Row> {
        if self.full_index.is_none() {
            return self.scan_index(eligible, available);
        }
        loop {
            let (tie_group, position) = match self.tie_position {
                Some(tie_position) => tie_position,
                None => (self.enter_tie_group(comparator, eligible, available)?, 0),
            };
            let is_eligible = |row: Row| self.candidates.contains(row) && eligible.contains(row);
            self.tie_position = self.tie_groups[tie_group]
                .find_next(comparator, position, is_eligible, &self.candidates, available)
                .map(|position| (tie_group, position));
            match self.tie_position {
                Some((_, position)) => return Some(self.tie_groups[tie_group].rows[position].1 as Row),
                None => self.position = self.tie_groups[tie_group].end,
            }
        }
    }

    /// Returns a superset of the rows whose first key component is at least that of the last row from `peek`.
    pub fn get_rows_ranked_at_least(&self) -> Option<&RowSet> {
        let sorted =
            Some(&self.available_rows.as_ref()?.value.sorted).filter(|sorted| self.position < sorted.order().len())?;
        Some(sorted.get_covering_prefix(sorted.get_run(self.position).end))
    }

    fn scan_index(&mut self, eligible: &RowSet, available: &RowSet) -> Option<Row> {
        let available_rows = &self.available_rows.as_ref()?.value;
        while self.position < available_rows.sorted.order().len() {
            // `&` avoids a branch: each condition alone is true too often to be predicted well.
            let found = available_rows.find_next(
                self.position,
                |row| self.candidates.contains(row) & eligible.contains(row),
                available,
            );
            self.position = found.unwrap_or_else(|last_position| {
                last_position
                    .max(available_rows.sorted.find_first_position([&self.candidates, eligible], &mut self.prefix_hint))
            });
            if found.is_ok() {
                return Some(available_rows.sorted.order()[self.position] as Row);
            }
        }
        None
    }

    /// Returns the index of the next tie group that has an eligible candidate.
    fn enter_tie_group(&mut self, comparator: RankComparator, eligible: &RowSet, available: &RowSet) -> Option<usize> {
        let positions = match self.available_rows.clone() {
            Some(available_rows) => {
                self.scan_index(eligible, available).map(|_| available_rows.value.sorted.get_run(self.position))?
            }
            None => (self.position == 0).then_some(0..1)?,
        };
        self.tie_groups.iter().position(|tie_group| tie_group.end == positions.end).or_else(|| {
            self.candidates.intersect_with(available);
            let (rows, leading_component) = match &self.available_rows {
                Some(available_rows) => {
                    let rows = available_rows.value.sorted.order()[positions.clone()].iter().copied();
                    (rows.filter(|row| self.candidates.contains(*row as Row)).collect(), 1)
                }
                None => (list_rows(&self.candidates), 0),
            };
            self.tie_groups.push(TieGroup::new(comparator, rows, leading_component, positions.end));
            Some(self.tie_groups.len() - 1)
        })
    }
}

impl TieGroup {
    fn new(comparator: RankComparator, pending_rows: Vec<u32>, leading_component: usize, end: usize) -> TieGroup {
        let pending_keys = comparator.get_components(leading_component, &pending_rows);
        TieGroup {
            end,
            leading_component,
            pending_rows,
            pending_keys,
            batch_size: INITIAL_BATCH_SIZE,
            rows: Vec::new(),
            sorted_count: 0,
        }
    }

    /// Moves the best pending rows to `rows`, with their whole keys.
    fn rank_pending_rows(&mut self, comparator: RankComparator, candidates: &RowSet) {
        // About `batch_size` keys are at least the maximum of a sample with that stride.
        let sample = self.pending_keys.iter().skip(self.batch_size).step_by(self.batch_size);
        let min_key = sample.max().copied().unwrap_or(i64::MIN);
        self.batch_size *= 4;
        let mut rows = Vec::new();
        let mut keys = Vec::new();
        for position in (0..self.pending_keys.len()).rev() {
            if self.pending_keys[position] >= min_key {
                let row = self.pending_rows.swap_remove(position);
                let key = self.pending_keys.swap_remove(position);
                if candidates.contains(row as Row) {
                    rows.push(row);
                    keys.push([key; 3]);
                }
            }
        }
        for component in self.leading_component + 1..3 {
            for (key, value) in keys.iter_mut().zip(comparator.get_components(component, &rows)) {
                key[component] = value;
            }
        }
        self.rows.extend(keys.into_iter().map(Reverse).zip(rows));
    }

    /// Returns the first position from `start` on whose row is eligible.
    fn find_next(
        &mut self,
        comparator: RankComparator,
        start: usize,
        is_eligible: impl Fn(Row) -> bool,
        candidates: &RowSet,
        available: &RowSet,
    ) -> Option<usize> {
        (start..)
            .map_while(|position| {
                if position == self.sorted_count {
                    self.sort_next_batch(comparator, candidates, available);
                }
                Some((position, self.rows.get(position)?.1 as Row))
            })
            .find_map(|(position, row)| is_eligible(row).then_some(position))
    }

    fn sort_next_batch(&mut self, comparator: RankComparator, candidates: &RowSet, available: &RowSet) {
        let is_removed = |row: Row| !candidates.contains(row) || !available.contains(row);
        self.rows.extract_if(self.sorted_count.., |(_, row)| is_removed(*row as Row)).for_each(drop);
        while self.rows.len() == self.sorted_count && !self.pending_rows.is_empty() {
            self.rank_pending_rows(comparator, candidates);
        }
        let compare = |left: &RankedRow, right: &RankedRow| {
            left.0.cmp(&right.0).then_with(|| (comparator.break_tie)(left.1 as Row, right.1 as Row))
        };
        let rest = &mut self.rows[self.sorted_count..];
        let batch_size = rest.len().min(INITIAL_BATCH_SIZE + self.sorted_count);
        if batch_size < rest.len() {
            rest.select_nth_unstable_by(batch_size, compare);
        }
        rest[..batch_size].sort_unstable_by(compare);
        self.sorted_count += batch_size;
    }
}
