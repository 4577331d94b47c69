//! Rows sorted by a value, with bitmaps of prefixes of the order, so that a range can be tested one word at a time.

use std::ops::Range;

use super::{Row, RowSet};

/// The approximate number of prefixes that get a bitmap.
const PREFIX_COUNT: usize = 64;

pub struct SortedRows {
    order: Vec<u32>,
    /// The end position of each run of equal values.
    run_ends: Vec<u32>,
    /// The length and the rows of each prefix. The last prefix is the whole order.
    prefixes: Vec<(usize, RowSet)>,
}

/// Which prefixes get a bitmap.
#[derive(Clone, Copy, PartialEq)]
pub enum PrefixLayout {
    /// Only the whole order.
    FullOnly,
    Uniform,
    /// Prefixes that end at the end of a run of equal values.
    RunBoundaries,
}

impl SortedRows {
    /// Builds the order from `sorted` pairs of value and row. `row_count` is the size of the slot index.
    pub fn new<T: PartialEq>(sorted: &[(T, u32)], row_count: usize, layout: PrefixLayout) -> SortedRows {
        let is_run_end = |end: &usize| layout != PrefixLayout::FullOnly && sorted[end - 1].0 != sorted[*end].0;
        let run_ends: Vec<u32> =
            (1..sorted.len()).filter(is_run_end).chain([sorted.len()]).map(|end| end as u32).collect();
        let step = sorted.len() / PREFIX_COUNT + 1;
        let ends: Vec<usize> = match layout {
            PrefixLayout::Uniform => (step..sorted.len()).step_by(step).chain([sorted.len()]).collect(),
            _ => select_prefix_ends(&run_ends, if run_ends.len() > PREFIX_COUNT { step } else { 0 }),
        };
        let order: Vec<u32> = sorted.iter().map(|(_, row)| *row).collect();
        let (mut prefix, mut start) = (RowSet::with_capacity(row_count), 0);
        let extend = |end: usize| {
            order[std::mem::replace(&mut start, end)..end].iter().for_each(|row| prefix.insert(*row as Row));
            (end, prefix.clone())
        };
        SortedRows { prefixes: ends.into_iter().map(extend).collect(), order, run_ends }
    }

    pub fn order(&self) -> &[u32] {
        &self.order
    }

    pub fn members(&self) -> &RowSet {
        &self.prefixes[self.prefixes.len() - 1].1
    }

    /// Returns the positions that have the same value as `position`.
    pub fn get_run(&self, position: usize) -> Range<usize> {
        let run = self.run_ends.partition_point(|end| *end as usize <= position);
        run.checked_sub(1).map_or(0, |before| self.run_ends[before] as usize)..self.run_ends[run] as usize
    }

    /// Returns the shortest prefix with at least `length` rows.
    pub fn get_covering_prefix(&self, length: usize) -> &RowSet {
        &self.prefixes[self.prefixes.partition_point(|(end, _)| *end < length)].1
    }

    /// Returns the rows of the first `run_count` runs: the longest prefix within them, and the remaining rows.
    pub fn get_first_runs(&self, run_count: usize) -> (Option<&RowSet>, impl Iterator<Item = Row>) {
        let length = run_count.checked_sub(1).map_or(0, |last| self.run_ends[last] as usize);
        let prefix = self.prefixes[..self.prefixes.partition_point(|(end, _)| *end <= length)].last();
        let rest = &self.order[prefix.map_or(0, |(end, _)| *end)..length];
        (prefix.map(|(_, rows)| rows), rest.iter().map(|row| *row as Row))
    }

    /// Returns a lower bound of the position of any row that is in both `sets`. The search starts at `prefix_hint`, and
    /// sets it to the first prefix that has such a row.
    pub fn find_first_position(&self, sets: [&RowSet; 2], prefix_hint: &mut usize) -> usize {
        let is_disjoint = |(_, prefix): &(usize, RowSet)| is_intersection_empty([prefix, sets[0], sets[1]]);
        let (before, after) = self.prefixes.split_at(*prefix_hint);
        *prefix_hint = match (before.last().is_none_or(is_disjoint), after.split_first()) {
            (false, _) => before.partition_point(is_disjoint),
            (true, Some((hinted, later))) if is_disjoint(hinted) => {
                *prefix_hint + 1 + later.partition_point(is_disjoint)
            }
            (true, _) => *prefix_hint,
        };
        prefix_hint.checked_sub(1).map_or(0, |last| self.prefixes[last].0)
    }

    /// Returns the number of scan steps that cost about as much as `find_first_position`.
    pub fn get_skip_cost(&self) -> usize {
        self.order.len() / PREFIX_COUNT + 16
    }
}

/// Selects `ends` that are about `step` apart. Both ends of a long run are kept, so that it is never merged with its
/// neighbours.
fn select_prefix_ends(ends: &[u32], step: usize) -> Vec<usize> {
    let mut selected = Vec::new();
    for (position, end) in ends.iter().enumerate() {
        if ends.get(position + 1).is_none_or(|next| *next as usize - selected.last().unwrap_or(&0) > step) {
            selected.push(*end as usize);
        }
    }
    selected
}

pub fn is_intersection_empty(sets: [&RowSet; 3]) -> bool {
    // Each chunk compiles to a vectorized loop, and the first common row still ends the scan early.
    let [first, second, third] = sets.map(|set| set.as_slice().chunks(32));
    let intersect = |((first, second), third): ((&[usize], &[usize]), &[usize])| {
        first
            .iter()
            .zip(second)
            .zip(third)
            .fold(0, |intersection, ((first, second), third)| intersection | first & second & third)
    };
    first.zip(second).zip(third).all(|chunks| intersect(chunks) == 0)
}

/// Returns an integer with the same ordering as `number`.
pub fn to_ordinal(number: f64) -> i64 {
    // Adding zero normalizes -0.0 to 0.0.
    let bits = (number + 0.0).to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}
