//! Bounds the total work of expanding a configuration or submit file.

use std::cell::Cell;

/// A step costs about as much as one step of ClassAd evaluation.
const INITIAL_STEPS: usize = 30_000_000;
const BYTES_PER_STEP: usize = 16;
pub(super) const STEPS_PER_REFERENCE: usize = 4;
pub(super) const STEPS_PER_STATEMENT: usize = 32;

/// The remaining steps.
#[derive(Debug)]
pub struct ExpansionBudget(Cell<usize>);

impl Default for ExpansionBudget {
    fn default() -> Self {
        Self(Cell::new(INITIAL_STEPS))
    }
}

impl ExpansionBudget {
    /// Subtracts `steps`, or fails if fewer remain.
    pub fn charge_steps(&self, steps: usize) -> Result<(), String> {
        let remaining = self.0.get().checked_sub(steps).ok_or(
            "the file exceeds the macro expansion budget at this line; look for macros or includes that expand exponentially",
        )?;
        self.0.set(remaining);
        Ok(())
    }

    /// Subtracts the cost of reading or producing `text`.
    pub fn charge_text(&self, text: &str) -> Result<(), String> {
        self.charge_steps(text.len() / BYTES_PER_STEP)
    }

    /// Adds `steps`. Submit calls this for each job that it has built.
    pub fn add_steps(&self, steps: usize) {
        self.0.set(self.0.get() + steps);
    }
}
