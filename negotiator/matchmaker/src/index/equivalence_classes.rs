//! Partitions slots by their values of some attributes. An expression that reads only those has one value per class.

use std::cell::OnceCell;

use kuntur_classad::{AdTable, Name};
use rustc_hash::FxHashMap;

use super::{Row, RowSet, SlotIndex};

/// Above this number of classes, a bitmap per class costs more than it saves.
const MAX_BITMAP_CLASSES: usize = u128::BITS as usize;

pub struct EquivalenceClasses {
    class_by_row: Vec<u32>,
    count: usize,
    members: OnceCell<Vec<RowSet>>,
}

impl EquivalenceClasses {
    /// Partitions the slots by the attributes `names`. Returns `None` if the classes are too many to save work.
    pub fn build(index: &SlotIndex, names: &[Name]) -> Option<EquivalenceClasses> {
        let mut class_by_row: Vec<u32> = index.slots.iter().map(|slot| slot.is_none().into()).collect();
        let mut count = 2;
        for column in names.iter().filter_map(|name| index.get_column(name)) {
            let mut subclasses = FxHashMap::default();
            let mut previous = None;
            for (class, row) in class_by_row.iter_mut().zip(0..) {
                let key = (*class, column.get_code(row));
                let next_class = subclasses.len() as u32;
                // The slots of one machine are adjacent, and usually in the same class.
                *class = match previous {
                    Some((previous_key, previous_class)) if previous_key == key => previous_class,
                    _ => *subclasses.entry(key).or_insert(next_class),
                };
                previous = Some((key, *class));
                if subclasses.len() > index.len() / 4 + 5 {
                    return None;
                }
            }
            count = subclasses.len();
        }
        Some(EquivalenceClasses { class_by_row, count, members: OnceCell::new() })
    }

    /// Calls `evaluate` with one of `rows` from each class, and with those in `stale_rows`. Returns the value of each of
    /// `rows`.
    pub fn evaluate_by_class(
        &self,
        rows: &[u32],
        stale_rows: &RowSet,
        evaluate: impl FnOnce(&[u32]) -> Vec<f64>,
    ) -> Vec<f64> {
        let mut representatives = Vec::new();
        let mut position_by_class = vec![None; self.count];
        let get_position = |row: &u32| {
            let mut add_representative = || {
                representatives.push(*row);
                representatives.len() as u32 - 1
            };
            match self.class_by_row.get(*row as Row).filter(|_| !stale_rows.contains(*row as Row)) {
                Some(class) => *position_by_class[*class as usize].get_or_insert_with(add_representative),
                None => add_representative(),
            }
        };
        let positions: Vec<u32> = rows.iter().map(get_position).collect();
        let values = evaluate(&representatives);
        positions.iter().map(|position| values[*position as usize]).collect()
    }

    /// Returns the rows of each class, unless there are more than `MAX_BITMAP_CLASSES` classes.
    pub fn get_members(&self) -> Option<&[RowSet]> {
        let build_bitmaps = || {
            let mut members = vec![RowSet::with_capacity(self.class_by_row.len()); self.count];
            self.class_by_row.iter().enumerate().for_each(|(row, class)| members[*class as usize].insert(row));
            members
        };
        (self.count <= MAX_BITMAP_CLASSES).then(|| &self.members.get_or_init(build_bitmaps)[..])
    }
}
