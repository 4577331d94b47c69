//! Orders parent slots by name, which is the final tie-breaker.

use std::cell::{Cell, OnceCell};
use std::cmp::Ordering;

use super::Pool;
use crate::index::Row;

/// The approximate number of comparisons per name that sorting takes.
const COMPARISONS_PER_NAME: usize = 8;

/// Each row's position in name order, computed once the direct comparisons have cost as much as sorting.
#[derive(Default)]
pub struct NameOrder {
    positions: OnceCell<Vec<u32>>,
    comparison_count: Cell<usize>,
}

impl Pool {
    pub fn compare_names(&self, left: Row, right: Row) -> Ordering {
        let NameOrder { positions, comparison_count } = &self.name_order;
        if comparison_count.replace(comparison_count.get().saturating_add(1))
            < COMPARISONS_PER_NAME * self.parent_slots.len()
        {
            return self.parent_slots[left].name.cmp(&self.parent_slots[right].name);
        }
        let positions = positions.get_or_init(|| {
            let mut names: Vec<(&str, Row)> =
                self.parent_slots.iter().map(|parent_slot| &*parent_slot.name).zip(0..).collect();
            names.sort_unstable();
            let mut positions = vec![0; names.len()];
            for ((_, row), position) in names.into_iter().zip(0..) {
                positions[row] = position;
            }
            positions
        });
        positions[left].cmp(&positions[right])
    }
}
