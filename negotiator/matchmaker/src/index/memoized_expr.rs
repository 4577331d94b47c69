//! An expression bound to one set of job attribute values, with its cached results across slots.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use kuntur_classad::{Ad, Expr, Meter, Name, Side};

use super::adaptive::{AdaptiveIndex, BuildThreshold, IndexSnapshot};
use super::catalog::ExprDependencies;
use super::column::Column;
use super::equivalence_classes::EquivalenceClasses;
use super::range_index::{Bound, RangeIndex};
use super::{ChangeLog, EvalContext, Row, RowSet, SlotIndex, Version, list_rows};

/// Jobs with an equal key share a `MemoizedExpr`.
#[derive(PartialEq, Eq, Hash)]
pub struct MemoKey {
    side: Side,
    expr: Expr,
    job_values: Vec<Option<Expr>>,
    time: Option<i64>,
}

impl MemoKey {
    pub fn new(dependencies: &ExprDependencies, context: EvalContext) -> MemoKey {
        let job_values = dependencies.job_names.iter().map(|name| context.job_ad.get(name).cloned()).collect();
        MemoKey {
            side: dependencies.side,
            expr: dependencies.expr.clone(),
            job_values,
            time: dependencies.reads_clock.then_some(context.now),
        }
    }

    pub(super) fn without_time(self) -> MemoKey {
        MemoKey { time: None, ..self }
    }
}

/// The cost of evaluating a single row. All costs are in rows of a batch.
const SCALAR_COST: usize = 64;
/// The same for an opaque expression, whose batches usually fall back to the scalar evaluator.
const OPAQUE_SCALAR_COST: usize = 8;
/// The cost of a candidate that a prefilter must keep because it changed after the build.
const STALE_ROW_COST: usize = 16;

/// An expression with cached results. Every method takes the context of any job with this expression's `MemoKey`; all
/// give the same results.
pub struct MemoizedExpr {
    pub(super) dependencies: Rc<ExprDependencies>,
    classes: Option<Rc<AdaptiveIndex<Option<EquivalenceClasses>>>>,
    /// If the classes are few, the version of their snapshot and one bit for each class on which the expression is true.
    passing_classes: Cell<Option<(Version, u128)>>,
    by_row: RefCell<Column>,
    /// The cost of the evaluations that `by_row` would have saved.
    uncached_cost: Cell<usize>,
    /// The number of single rows that failed since the last batch that pruned candidates.
    failure_count: Cell<usize>,
    /// The greatest step budget that was too small to evaluate every row.
    failed_build_budget: Cell<usize>,
    failing_rows: AdaptiveIndex<RowSet>,
    /// The indexes for lower and for upper bounds.
    ranges: [AdaptiveIndex<RangeIndex>; 2],
}

impl MemoizedExpr {
    pub(super) fn new(
        dependencies: Rc<ExprDependencies>,
        classes: Option<Rc<AdaptiveIndex<Option<EquivalenceClasses>>>>,
    ) -> MemoizedExpr {
        let (passing_classes, by_row, uncached_cost, failure_count, failing_rows, ranges) = Default::default();
        MemoizedExpr {
            dependencies,
            classes,
            passing_classes,
            by_row,
            uncached_cost,
            failure_count,
            failed_build_budget: Cell::new(0),
            failing_rows,
            ranges,
        }
    }

    pub fn reads_resources(&self) -> bool {
        self.dependencies.reads_resources
    }

    /// Returns the slot attributes that the expression can read, or `None` if they are unknown.
    pub fn list_slot_names(&self) -> Option<&[Name]> {
        (!self.dependencies.opaque).then_some(&self.dependencies.slot_names)
    }

    pub fn reads_clock(&self) -> bool {
        self.dependencies.reads_clock
    }

    pub(super) fn get_change_log<'a>(&self, index: &'a SlotIndex) -> &'a ChangeLog {
        index.get_change_log(self.dependencies.reads_resources)
    }

    fn get_scalar_cost(&self) -> usize {
        if self.dependencies.opaque { OPAQUE_SCALAR_COST } else { SCALAR_COST }
    }

    fn evaluate_row(&self, index: &SlotIndex, context: EvalContext, row: Row) -> Option<f64> {
        index.evaluate(self.dependencies.side, &self.dependencies.expr, context, row).as_number()
    }

    /// Returns the value on each of `rows`, or `default` if it is not numeric.
    fn evaluate_rows(&self, index: &SlotIndex, context: EvalContext, rows: &[u32], default: f64) -> Vec<f64> {
        let ExprDependencies { side, expr, .. } = &*self.dependencies;
        let evaluate = |rows: &[u32]| index.evaluate_rows(*side, expr, context, rows, default);
        if let Some(snapshot) = self.get_classes(index, rows.len())
            && let Some(classes) = &snapshot.value
        {
            return classes.evaluate_by_class(rows, &snapshot.get_stale_rows(self.get_change_log(index)), evaluate);
        }
        evaluate(rows)
    }

    pub(super) fn evaluate_all_rows(&self, index: &SlotIndex, context: EvalContext, default: f64) -> Vec<f64> {
        self.evaluate_rows(index, context, &Vec::from_iter(0..index.len() as u32), default)
    }

    /// Runs `build`, which evaluates every row, on a quarter of the unused steps. A search that needs only a few rows
    /// therefore stays within its budget if the build fails. A failed build is retried only with twice as many steps.
    fn try_build<T>(&self, context: EvalContext, build: impl FnOnce(EvalContext) -> T) -> Option<T> {
        let budget = context.meter.unused() / 4;
        if budget / 2 <= self.failed_build_budget.get() {
            return None;
        }
        let meter = Meter::new(budget);
        let value = build(EvalContext { meter: &meter, ..context });
        context.meter.spend(meter.used().min(budget));
        if meter.is_spent() {
            self.failed_build_budget.set(budget);
            return None;
        }
        Some(value)
    }

    /// Returns the equivalence classes if they are built or now worth building, given that `pending_count` more rows
    /// are about to be evaluated.
    fn get_classes(
        &self,
        index: &SlotIndex,
        pending_count: usize,
    ) -> Option<Rc<IndexSnapshot<Option<EquivalenceClasses>>>> {
        let (classes, changes) = (self.classes.as_ref()?, self.get_change_log(index));
        classes.record_scan_cost(match classes.get_snapshot() {
            None => pending_count,
            Some(snapshot) => pending_count.min((changes.latest_version() - snapshot.version) as usize),
        });
        let threshold = BuildThreshold { initial: index.len() / 2, rebuild: 8 * index.len() };
        classes
            .get_or_build(threshold, changes, || Some(EquivalenceClasses::build(index, &self.dependencies.slot_names)))
    }

    /// Records that `row_count` rows are about to be ranked one at a time, and caches the value of every row if that is
    /// cheaper.
    pub fn precompute_column(&self, index: &SlotIndex, context: EvalContext, row_count: usize) {
        self.record_uncached_cost(index, context, row_count * self.get_scalar_cost());
    }

    fn record_uncached_cost(&self, index: &SlotIndex, context: EvalContext, cost: usize) {
        if self.by_row.borrow().len() > 0 || self.dependencies.expr.as_literal().is_some() {
            return;
        }
        self.uncached_cost.update(|total| total + cost);
        if self.uncached_cost.get() > get_build_threshold(index).initial
            && let Some(values) = self.try_build(context, |context| self.evaluate_all_rows(index, context, f64::NAN))
        {
            self.by_row.replace(Column::new(values, self.get_change_log(index)));
        }
    }

    /// Returns the value on `row` as a rank, or `default` if it is not numeric.
    pub fn get_rank(&self, index: &SlotIndex, context: EvalContext, row: Row, default: f64) -> f64 {
        to_rank(self.get_value(index, context, row), default)
    }

    /// Returns the value on each of `rows`, or NaN if it is not numeric.
    pub(super) fn get_values(&self, index: &SlotIndex, context: EvalContext, rows: &[u32]) -> Vec<f64> {
        self.record_uncached_cost(index, context, rows.len());
        let (mut by_row, changes) = (self.by_row.borrow_mut(), self.get_change_log(index));
        if by_row.len() == 0 {
            return self.evaluate_rows(index, context, rows, f64::NAN);
        }
        let mut misses = Vec::new();
        let get_cached_value = |(position, row): (usize, &u32)| {
            by_row.get(*row as Row, changes).unwrap_or_else(|| {
                misses.push(position);
                f64::NAN
            })
        };
        let mut values: Vec<_> = rows.iter().enumerate().map(get_cached_value).collect();
        if !misses.is_empty() {
            let missed_rows: Vec<_> = misses.iter().map(|position| rows[*position]).collect();
            for (position, value) in misses.into_iter().zip(self.evaluate_rows(index, context, &missed_rows, f64::NAN))
            {
                values[position] = value;
                context.discard_if_over_budget(value).inspect(|value| by_row.set(rows[position] as Row, *value));
            }
        }
        values
    }

    #[inline]
    fn get_value(&self, index: &SlotIndex, context: EvalContext, row: Row) -> f64 {
        if let Some(value) = self.dependencies.expr.as_literal() {
            return value.as_number().unwrap_or(f64::NAN);
        }
        let cached = self.by_row.borrow_mut().get(row, self.get_change_log(index));
        cached.unwrap_or_else(|| self.evaluate_and_cache(index, context, row))
    }

    fn evaluate_and_cache(&self, index: &SlotIndex, context: EvalContext, row: Row) -> f64 {
        self.precompute_column(index, context, 1);
        let mut by_row = self.by_row.borrow_mut();
        by_row.get(row, self.get_change_log(index)).unwrap_or_else(|| {
            let value = self.evaluate_row(index, context, row).unwrap_or(f64::NAN);
            context.discard_if_over_budget(value).inspect(|value| by_row.set(row, *value));
            value
        })
    }

    /// Returns the rank of a hypothetical `slot` ad that is not in the index.
    pub fn evaluate_rank_on_ad(&self, context: EvalContext, slot: &Ad, slot_seed: u64, default: f64) -> f64 {
        let value =
            context.to_classad_context(slot, slot_seed, self.dependencies.side).evaluate(&self.dependencies.expr);
        to_rank(value.as_number().unwrap_or(f64::NAN), default)
    }

    #[inline]
    pub(super) fn matches_row(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        self.find_indexed_match(index, row).unwrap_or_else(|| self.evaluate_match(index, context, row))
    }

    #[inline]
    fn find_indexed_match(&self, index: &SlotIndex, row: Row) -> Option<bool> {
        self.failing_rows.read_if_current(row, self.get_change_log(index), |failing_rows| !failing_rows.contains(row))
    }

    fn evaluate_match(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        if let Some(is_match) = self.get_failing_rows(index, context).and_then(|_| self.find_indexed_match(index, row))
        {
            return is_match;
        }
        let is_match = self.evaluate_row(index, context, row).is_some_and(is_true);
        self.failing_rows.record_scan_cost(self.get_scalar_cost());
        self.failure_count.update(|count| count + usize::from(!is_match));
        is_match
    }

    /// Returns the rows on which the expression is not true, if that bitmap is built or now worth building.
    fn get_failing_rows(&self, index: &SlotIndex, context: EvalContext) -> Option<Rc<IndexSnapshot<RowSet>>> {
        self.failing_rows.get_or_build(get_build_threshold(index), self.get_change_log(index), || {
            let failing_rows = self.try_build(context, |context| {
                self.get_classes(index, index.len());
                self.compute_failing_rows_by_class(index, context).unwrap_or_else(|| {
                    let values = self.evaluate_all_rows(index, context, 0.0);
                    (0..index.len()).filter(|row| !is_true(values[*row])).collect()
                })
            })?;
            // Many clauses are true for every slot. An empty bitmap makes pruning free for them.
            Some(if failing_rows.is_clear() { RowSet::new() } else { failing_rows })
        })
    }

    /// Removes the rows on which the expression is not true, if that is worth its cost. Returns whether it was.
    pub(super) fn remove_failing_rows(
        &self,
        index: &SlotIndex,
        context: EvalContext,
        rows: &mut RowSet,
        scope: Option<&RowSet>,
    ) -> bool {
        if let Some(failing_rows) = self.get_failing_rows(index, context) {
            self.prune_except_stale(index, &self.failing_rows, &failing_rows, rows, |rows| {
                remove_rows(rows, &failing_rows.value, scope)
            });
            return true;
        }
        // With few classes the bitmap is cheap to compute, and is not stored for an expression that only one
        // autocluster has.
        if self.failure_count.get() > 0
            && let Some(failing_rows) = self.compute_failing_rows_by_class(index, context)
        {
            self.failing_rows.record_scan_cost(get_build_threshold(index).initial / 4);
            remove_rows(rows, &failing_rows, scope);
            return true;
        }
        let evaluated_count =
            self.prune_by_batch(rows, scope, |batch| self.evaluate_rows(index, context, batch, 0.0), is_true);
        self.failing_rows.record_scan_cost(evaluated_count);
        evaluated_count > 0
    }

    /// Returns the rows on which the expression is not true, if there are few equivalence classes.
    fn compute_failing_rows_by_class(&self, index: &SlotIndex, context: EvalContext) -> Option<RowSet> {
        let snapshot = self.get_classes(index, self.get_scalar_cost())?;
        let members = snapshot.value.as_ref()?.get_members()?;
        let stale_rows = snapshot.get_stale_rows(self.get_change_log(index));
        let evaluate =
            |rows: &[u32]| index.evaluate_rows(self.dependencies.side, &self.dependencies.expr, context, rows, 0.0);
        if self.passing_classes.get().is_none_or(|(version, _)| version != snapshot.version) {
            // A class whose rows are all stale has no effect on the result, so any row can represent it.
            let find_representative =
                |class: &RowSet| class.ones().find(|row| !stale_rows.contains(*row)).unwrap_or(0) as u32;
            let values = evaluate(&Vec::from_iter(members.iter().map(find_representative)));
            let bits = values.into_iter().rev().fold(0, |bits, value| bits << 1 | u128::from(is_true(value)));
            self.passing_classes.set(context.discard_if_over_budget((snapshot.version, bits)));
        }
        let (_, passing_classes) = self.passing_classes.get()?;
        let mut passing_rows = RowSet::with_capacity(index.len());
        for (class, rows) in members.iter().enumerate() {
            if passing_classes >> class & 1 == 1 {
                passing_rows.union_with(rows);
            }
        }
        let stale_rows = list_rows(&stale_rows);
        for (row, value) in stale_rows.iter().zip(evaluate(&stale_rows)) {
            passing_rows.set(*row as Row, is_true(value));
        }
        passing_rows.toggle_range(..);
        Some(passing_rows)
    }

    /// Removes the `rows` in `scope` whose value from `evaluate` fails `is_match`, once the failures of single rows have
    /// cost as much. Returns the number of rows evaluated.
    fn prune_by_batch(
        &self,
        rows: &mut RowSet,
        scope: Option<&RowSet>,
        evaluate: impl FnOnce(&[u32]) -> Vec<f64>,
        is_match: impl Fn(f64) -> bool,
    ) -> usize {
        let failure_cost = self.failure_count.get() * self.get_scalar_cost();
        if failure_cost == 0 || failure_cost < rows.intersection_count(scope.unwrap_or(rows)) {
            return 0;
        }
        self.failure_count.set(0);
        let mut rows_in_scope = rows.clone();
        scope.inspect(|scope| rows_in_scope.intersect_with(scope));
        let batch = list_rows(&rows_in_scope);
        for (row, value) in batch.iter().zip(evaluate(&batch)) {
            rows.set(*row as Row, is_match(value));
        }
        batch.len()
    }

    #[inline]
    pub(super) fn is_row_in_range(&self, index: &SlotIndex, context: EvalContext, row: Row, bound: Bound) -> bool {
        let is_in_range = bound.contains(self.get_value(index, context, row));
        let range = &self.ranges[usize::from(bound.negated)];
        if !is_in_range && range.read_if_current(row, self.get_change_log(index), |_| ()).is_none() {
            range.record_scan_cost(self.get_scalar_cost());
            self.failure_count.update(|count| count + 1);
        }
        is_in_range
    }

    /// Removes the rows that violate `bound`, if that is worth its cost.
    pub(super) fn remove_rows_out_of_range(
        &self,
        index: &SlotIndex,
        context: EvalContext,
        bound: Bound,
        rows: &mut RowSet,
        scope: Option<&RowSet>,
    ) {
        let adaptive_index = &self.ranges[usize::from(bound.negated)];
        let build = || {
            let values = self.try_build(context, |context| {
                self.get_values(index, context, &Vec::from_iter(0..index.len() as u32))
            })?;
            Some(RangeIndex::new(values.into_iter(), bound.negated))
        };
        let Some(range) = adaptive_index.get_or_build(get_build_threshold(index), self.get_change_log(index), build)
        else {
            let evaluate = |batch: &[u32]| self.get_values(index, context, batch);
            let evaluated_count = self.prune_by_batch(rows, scope, evaluate, |value| bound.contains(value));
            return adaptive_index.record_scan_cost(evaluated_count);
        };
        self.prune_except_stale(index, adaptive_index, &range, rows, |rows| {
            let ((failed_prefix, rest), length) = (range.value.get_rows_out_of_range(bound), rows.len());
            failed_prefix.into_iter().for_each(|failed| remove_rows(rows, failed, scope));
            let rest = rest.filter(|row| *row < length && scope.is_none_or(|scope| scope.contains(*row)));
            rest.for_each(|row| rows.remove(row));
        });
    }

    /// Applies `prune` to `rows`, but keeps the rows that changed after `snapshot` was built.
    fn prune_except_stale<T>(
        &self,
        index: &SlotIndex,
        adaptive_index: &AdaptiveIndex<T>,
        snapshot: &IndexSnapshot<T>,
        rows: &mut RowSet,
        prune: impl FnOnce(&mut RowSet),
    ) {
        if snapshot.version == self.get_change_log(index).latest_version() {
            return prune(rows);
        }
        let mut stale_rows = snapshot.get_stale_rows(self.get_change_log(index)).clone();
        stale_rows.intersect_with(rows);
        adaptive_index.record_scan_cost(stale_rows.count_ones(..) * STALE_ROW_COST);
        prune(rows);
        rows.union_with(&stale_rows);
    }
}

fn remove_rows(rows: &mut RowSet, failed: &RowSet, scope: Option<&RowSet>) {
    let Some(scope) = scope else { return rows.difference_with(failed) };
    let words = failed.as_slice().iter().zip(scope.as_slice());
    rows.as_mut_slice().iter_mut().zip(words).for_each(|(rows, (failed, scope))| *rows &= !(failed & scope));
}

pub(super) fn to_rank(value: f64, default: f64) -> f64 {
    if value.is_nan() { default } else { value }
}

pub(super) fn is_true(value: f64) -> bool {
    value != 0.0
}

/// Returns the build threshold of a column or a prefilter, which one search that prunes by batch does not reach.
fn get_build_threshold(index: &SlotIndex) -> BuildThreshold {
    BuildThreshold { initial: 4 * index.len(), rebuild: 32 * index.len() }
}
