//! Turns the passing of time into changes of slots, so that a clause that reads the clock does not expire every cache.
//!
//! A pilot's `time() < GLIDEIN_ToRetire` changes value once for each slot. Such a clause is *watched*: when the time
//! changes, it is evaluated on all rows at both times, and only the rows on which it differs are marked as changed.

use std::cell::RefCell;
use std::rc::Rc;

use indexmap::IndexMap;
use indexmap::map::Entry;
use kuntur_classad::{Ad, Meter, Side};
use rustc_hash::FxBuildHasher;

use super::catalog::ExprDependencies;
use super::memoized_expr::{MemoKey, is_true};
use super::{EvalContext, MemoizedExpr, RowSet, SLOT, SlotIndex};

/// Each watched clause costs two scans per second. The results of further clauses are valid for one second.
const MAX_CLAUSE_COUNT: usize = 128;
/// The step budget of all scans for one change of time.
const STEPS_PER_ROW: usize = 400;
const MIN_STEPS: usize = 100_000;
/// For how long an exceeded budget lowers the number of clauses.
const OVERRUN_SECONDS: i64 = 60;

#[derive(Default)]
pub struct ClockWatch {
    /// The time for which the cached results of the watched clauses are valid.
    time: Option<i64>,
    /// Each clause, with a job that has its `MemoKey`.
    clauses: RefCell<IndexMap<MemoKey, (Rc<MemoizedExpr>, Ad), FxBuildHasher>>,
    /// When the scans last exceeded their budget, and how many clauses it covered.
    last_overrun: Option<(i64, usize)>,
}

impl ClockWatch {
    pub fn clear(&mut self) {
        self.clauses.take();
    }

    /// Returns whether another clause of `side` may be watched. Jobs' clauses leave half of the capacity to those of slots.
    fn has_capacity(&self, side: Side, now: i64) -> bool {
        let recent_overrun = self.last_overrun.filter(|(time, _)| (0..OVERRUN_SECONDS).contains(&(now - time)));
        let max_count = recent_overrun.map_or(MAX_CLAUSE_COUNT, |(_, scanned_count)| scanned_count);
        self.clauses.borrow().len() < if side == SLOT { max_count } else { max_count / 2 }
    }
}

impl SlotIndex {
    /// Returns the clause as an expression whose cached results stay valid when the time changes, if it can be watched.
    pub(super) fn watch_clause(
        &self,
        dependencies: &Rc<ExprDependencies>,
        context: EvalContext,
    ) -> Option<Rc<MemoizedExpr>> {
        // The scans cover neither hypothetical amounts of resources nor the earlier state of the host.
        if dependencies.reads_resources
            || dependencies.reads_host
            || dependencies.is_constant()
            || self.clock_watch.time != Some(context.now)
        {
            return None;
        }
        let has_capacity = self.clock_watch.has_capacity(dependencies.side, context.now);
        match self.clock_watch.clauses.borrow_mut().entry(MemoKey::new(dependencies, context).without_time()) {
            Entry::Occupied(entry) => Some(entry.get().0.clone()),
            Entry::Vacant(entry) => has_capacity.then(|| {
                let clause = Rc::new(self.create_memoized_expr(dependencies.clone()));
                entry.insert((clause, context.job_ad.clone())).0.clone()
            }),
        }
    }

    /// Sets the time of the following evaluations. Returns the rows on which a watched clause has changed value.
    pub fn set_time(&mut self, now: i64) -> RowSet {
        let Some(previous) = self.clock_watch.time.replace(now).filter(|previous| *previous != now) else {
            return RowSet::new();
        };
        self.clock_watch.clauses.get_mut().retain(|_, (clause, _)| Rc::strong_count(clause) > 1);
        match self.find_changed_rows([previous, now]) {
            Ok(rows) => {
                for row in rows.ones() {
                    self.mark_ad_changed(row);
                }
                rows
            }
            Err(scanned_count) => {
                self.clock_watch.last_overrun = Some((now, scanned_count));
                self.discard_compiled_exprs();
                RowSet::new()
            }
        }
    }

    /// Returns the rows on which a clause differs between `times`, or how many clauses the step budget covered.
    fn find_changed_rows(&self, times: [i64; 2]) -> Result<RowSet, usize> {
        let meter = &Meter::new(MIN_STEPS + STEPS_PER_ROW * self.len());
        let mut changed_rows = RowSet::new();
        for (scanned_count, (clause, job_ad)) in self.clock_watch.clauses.borrow().values().enumerate() {
            let [before, after] =
                times.map(|now| clause.evaluate_all_rows(self, EvalContext { job_ad, now, seed: 0, meter }, 0.0));
            if meter.is_spent() {
                return Err(scanned_count);
            }
            for (row, (before, after)) in before.into_iter().zip(after).enumerate() {
                if is_true(before) != is_true(after) {
                    changed_rows.grow_and_insert(row);
                }
            }
        }
        Ok(changed_rows)
    }
}
