//! Sorts rows by an expression's value, so that a comparison with a constant selects a range of rows.

use super::sorted_rows::{PrefixLayout, SortedRows, to_ordinal};
use super::{Row, RowSet};

/// A comparison of an expression with a constant. For `expr < limit`, both sides are negated.
#[derive(Clone, Copy)]
pub struct Bound {
    pub negated: bool,
    /// The ordinal of the smallest value that satisfies the comparison.
    pub min_ordinal: i64,
}

impl Bound {
    /// Returns the least integer that satisfies a lower bound, or `None` for an upper bound.
    pub fn to_min_integer(self) -> Option<i64> {
        let min_value =
            f64::from_bits(if self.min_ordinal < 0 { self.min_ordinal ^ i64::MAX } else { self.min_ordinal } as u64);
        (!self.negated).then(|| min_value.ceil() as i64)
    }

    pub fn contains(self, value: f64) -> bool {
        to_sort_key(value, self.negated) >= self.min_ordinal
    }
}

/// The rows in ascending order of their sort keys.
pub struct RangeIndex {
    sorted: SortedRows,
    /// The sort key of each run of equal values.
    values: Vec<i64>,
}

impl RangeIndex {
    /// Builds the index from `row_values`, which has one value per row.
    pub fn new(row_values: impl Iterator<Item = f64>, negated: bool) -> RangeIndex {
        let mut rows: Vec<_> = row_values.map(|value| to_sort_key(value, negated)).zip(0..).collect();
        rows.sort_unstable_by_key(|(value, _)| *value);
        let values = rows.chunk_by(|left, right| left.0 == right.0).map(|run| run[0].0).collect();
        RangeIndex { sorted: SortedRows::new(&rows, rows.len(), PrefixLayout::RunBoundaries), values }
    }

    /// Returns the rows that violate `bound`: most as a bitmap, and the remainder as an iterator.
    pub fn get_rows_out_of_range(&self, bound: Bound) -> (Option<&RowSet>, impl Iterator<Item = Row>) {
        self.sorted.get_first_runs(self.values.partition_point(|value| *value < bound.min_ordinal))
    }
}

/// Returns the sort key of `value`. NaN sorts first, and so satisfies no bound.
fn to_sort_key(value: f64, negated: bool) -> i64 {
    if value.is_nan() { i64::MIN } else { to_ordinal(if negated { -value } else { value }) }
}
