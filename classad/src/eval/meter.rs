//! A step budget shared by several evaluations.

use std::cell::Cell;

/// A step budget for the evaluations of a [metered](crate::Context::metered) context, which are aborted once it is
/// exceeded.
///
/// A core executes about 100 million steps per second. Unlike the [limit on one evaluation](crate::limits::MAX_STEPS),
/// it counts the actual work, so a pattern costs more on a cache miss than on a hit. A result is invalid if
/// [`is_spent`](Self::is_spent) is true afterwards.
///
/// ```
/// # use kuntur_classad::{Ad, Context, Meter, Value};
/// let (ad, meter) = (Ad::new(), Meter::new(100));
/// let sum = || Context::new(&ad).metered(&meter).evaluate(&"sum({1, 2, 3})".parse().unwrap());
/// assert_eq!(sum(), Value::Int(6));
/// assert!(meter.used() > 3 && !meter.is_spent());
/// assert_eq!((0..20).map(|_| sum()).last(), Some(Value::Error));
/// assert!(meter.is_spent());
/// ```
#[derive(Debug)]
pub struct Meter {
    budget: isize,
    remaining: Cell<isize>,
}

/// Upper bound on a budget, low enough that charges and refunds cannot overflow.
const MAX_BUDGET: usize = isize::MAX as usize / 4;

impl Meter {
    /// Creates a meter with a budget of `steps`. With `usize::MAX` it counts steps without limiting them.
    pub fn new(steps: usize) -> Self {
        let budget = steps.min(MAX_BUDGET) as isize;
        Self { budget, remaining: Cell::new(budget) }
    }

    /// Returns the number of steps used, which may exceed the budget.
    pub fn used(&self) -> usize {
        (self.budget - self.remaining()).max(0) as usize
    }

    /// Returns the number of steps that are left.
    pub fn unused(&self) -> usize {
        self.remaining().max(0) as usize
    }

    /// Returns true if the budget was exceeded.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.remaining() < 0
    }

    /// Charges `steps` for work done outside an evaluation.
    #[inline]
    pub fn spend(&self, steps: usize) {
        self.remaining.set(self.remaining() - steps as isize);
    }

    /// Restores the full budget.
    #[inline]
    pub fn reset(&self) {
        self.remaining.set(self.budget);
    }

    #[inline]
    pub(super) fn remaining(&self) -> isize {
        self.remaining.get()
    }

    pub(super) fn refund(&self, steps: usize) {
        self.remaining.set(self.remaining() + steps as isize);
    }

    pub(super) fn exhaust(&self) {
        self.remaining.set(self.remaining().min(-1));
    }
}
