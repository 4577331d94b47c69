//! The slots' attributes as columns. A column is built when a batch first reads it, and is then updated by change.

use std::cell::{OnceCell, RefCell};

use kuntur_classad::{Ad, AdTable, AttributeColumn, Expr, Name, Side};
use rustc_hash::FxHashMap;

use super::{EvalContext, Row, SlotIndex};

/// The number of rows in one batch, whose intermediate values fit in the processor's first-level cache.
const BATCH_SIZE: usize = 1024;
/// Fewer rows than this are evaluated faster one at a time.
const MIN_BATCH_SIZE: usize = 4;

/// Has an entry for each attribute that at least one slot defines.
#[derive(Default)]
pub struct AttributeColumns {
    by_name: FxHashMap<Name, OnceCell<AttributeColumn>>,
    built_names: RefCell<Vec<Name>>,
}

impl AttributeColumns {
    /// Returns whether `name` is new.
    pub fn register_name(&mut self, name: &Name) -> bool {
        !self.contains(name) && self.by_name.insert(name.clone(), OnceCell::new()).is_none()
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn list_names(&self) -> impl ExactSizeIterator<Item = &Name> {
        self.by_name.keys()
    }

    /// Copies the attributes of `slot` into `row` of each built column.
    pub fn update_row(&mut self, row: Row, slot: Option<&Ad>) {
        for name in self.built_names.get_mut().iter() {
            if let Some(column) = self.by_name.get_mut(name).and_then(OnceCell::get_mut) {
                column.set_expr(row, slot.and_then(|slot| slot.get(name)));
            }
        }
    }

    pub fn update_attribute(&mut self, row: Row, name: &Name, expr: &Expr) {
        if let Some(column) = self.by_name.get_mut(name).and_then(OnceCell::get_mut) {
            column.set_expr(row, Some(expr));
        }
    }
}

impl AdTable for SlotIndex {
    fn get_column(&self, name: &Name) -> Option<&AttributeColumn> {
        let AttributeColumns { by_name, built_names } = &self.catalog.columns;
        Some(by_name.get(name)?.get_or_init(|| {
            built_names.borrow_mut().push(name.clone());
            (0..self.len()).map(|row| self.get_ad(row)?.get(name)).collect()
        }))
    }
}

impl SlotIndex {
    /// Returns the value of `expr` on each of `rows` as a number, or `default` if it is not numeric.
    pub(super) fn evaluate_rows(
        &self,
        side: Side,
        expr: &Expr,
        context: EvalContext,
        rows: &[u32],
        default: f64,
    ) -> Vec<f64> {
        let job_context = context.to_classad_context(&self.empty_ad, 0, super::JOB);
        let evaluate_row = |row: &u32| self.evaluate(side, expr, context, *row as Row).as_number().unwrap_or(default);
        let mut values = Vec::with_capacity(rows.len());
        for batch in rows.chunks(BATCH_SIZE) {
            if batch.len() >= MIN_BATCH_SIZE
                && let Some(batch_values) = job_context.evaluate_batch(expr, side, self, batch, default)
            {
                // A row without a slot has no value.
                let pairs = batch.iter().zip(batch_values);
                values
                    .extend(pairs.map(|(row, value)| if self.slots[*row as Row].is_some() { value } else { default }));
            } else {
                values.extend(batch.iter().map(evaluate_row));
            }
        }
        values
    }
}
