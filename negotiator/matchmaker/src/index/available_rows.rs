//! The rows of a rank index that are still available. A row that one cursor finds unavailable is removed for all
//! cursors.

use std::cell::{Ref, RefCell};

use super::sorted_rows::SortedRows;
use super::{Row, RowSet};

pub struct AvailableRows {
    pub sorted: SortedRows,
    remaining: RefCell<Remaining>,
}

struct Remaining {
    positions: RowSet,
    rows: RowSet,
}

impl AvailableRows {
    pub fn new(sorted: SortedRows) -> AvailableRows {
        let mut positions = RowSet::with_capacity(sorted.order().len());
        positions.insert_range(..);
        AvailableRows { remaining: RefCell::new(Remaining { positions, rows: sorted.members().clone() }), sorted }
    }

    pub fn get_rows(&self) -> Ref<'_, RowSet> {
        Ref::map(self.remaining.borrow(), |remaining| &remaining.rows)
    }

    /// Returns the first position from `start` on whose row is eligible. Returns `Err` with the position reached once
    /// the scan has cost about as much as a skip. Removes the visited rows that are not in `available`.
    pub fn find_next(
        &self,
        start: usize,
        is_eligible: impl Fn(Row) -> bool,
        available: &RowSet,
    ) -> Result<usize, usize> {
        const BITS: usize = usize::BITS as usize;
        let (order, Remaining { positions, rows }) = (self.sorted.order(), &mut *self.remaining.borrow_mut());
        let mut steps = 0;
        for (word_index, word) in positions.as_mut_slice().iter_mut().enumerate().skip(start / BITS) {
            let mut unvisited = *word & usize::MAX << start.saturating_sub(word_index * BITS);
            while unvisited != 0 {
                let bit = unvisited.trailing_zeros() as usize;
                let row = order[word_index * BITS + bit] as Row;
                if !available.contains(row) {
                    *word &= !(1 << bit);
                    rows.remove(row);
                } else if is_eligible(row) {
                    return Ok(word_index * BITS + bit);
                }
                unvisited &= unvisited - 1;
                steps += 1;
            }
            if steps >= self.sorted.get_skip_cost() {
                return Err((word_index + 1) * BITS);
            }
        }
        Err(order.len())
    }
}
