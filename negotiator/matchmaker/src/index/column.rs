//! A cache of one expression's value for each row.

use super::{ChangeLog, Row, Version};

/// A NaN bit pattern that no evaluation result is stored as.
const UNKNOWN: u64 = u64::MAX;

#[derive(Default)]
pub struct Column {
    /// The bits of each `f64`. A non-numeric value is stored as NaN.
    values: Vec<u64>,
    /// Rows that changed up to this version have been reset to `UNKNOWN`.
    seen_version: Version,
}

impl Column {
    pub fn new(values: Vec<f64>, changes: &ChangeLog) -> Column {
        Column { values: values.into_iter().map(to_bits).collect(), seen_version: changes.latest_version() }
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    #[inline]
    pub fn get(&mut self, row: Row, changes: &ChangeLog) -> Option<f64> {
        if self.seen_version != changes.latest_version() && !self.values.is_empty() {
            self.invalidate_changed_rows(changes);
        }
        self.values.get(row).filter(|bits| **bits != UNKNOWN).map(|bits| f64::from_bits(*bits))
    }

    /// Stores `value`, which `get` did not find for `row`, unless the column is empty.
    pub fn set(&mut self, row: Row, value: f64) {
        if !self.values.is_empty() {
            self.values.resize(self.len().max(row + 1), UNKNOWN);
            self.values[row] = to_bits(value);
        }
    }

    fn invalidate_changed_rows(&mut self, changes: &ChangeLog) {
        for row in changes.list_changed_since(std::mem::replace(&mut self.seen_version, changes.latest_version())) {
            self.values.get_mut(row).into_iter().for_each(|bits| *bits = UNKNOWN);
        }
    }
}

fn to_bits(value: f64) -> u64 {
    if value.is_nan() { f64::NAN } else { value }.to_bits()
}
