//! A Boolean expression compiled for one job: an exact check of one slot, and a bitmap prefilter for many.

use std::cell::Cell;
use std::rc::Rc;

use kuntur_classad::{Ad, Expr};

use super::compiler::Compiler;
use super::range_index::Bound;
use super::{BooleanExpr, EvalContext, MemoizedExpr, Row, RowSet, SlotIndex};

pub enum Predicate {
    /// The result depends only on the job.
    Constant(bool),
    /// The clauses, and the index of the one that failed last, which is the most likely to fail again.
    And(Box<[Predicate]>, Cell<usize>),
    /// The whole expression, and branches of which one must be true.
    Or(Rc<MemoizedExpr>, Vec<Predicate>),
    /// The slot-dependent side of a comparison with a constant.
    Compare(Rc<MemoizedExpr>, Bound),
    IsTrue(Rc<MemoizedExpr>),
}

/// Which clauses may be used to prune slots.
#[derive(Clone, Copy, PartialEq)]
pub enum ClauseScope {
    All,
    /// Only the clauses that do not read a slot's free resources.
    ResourceIndependent,
}

impl Predicate {
    /// Compiles a configured expression, which belongs to neither ad, with the slot as MY.
    pub fn from_policy_expr(index: &SlotIndex, expr: &Expr, context: EvalContext) -> Predicate {
        Compiler::new(index, super::SLOT, context).compile(&BooleanExpr::from_expr(expr, &Ad::new()))
    }

    /// Returns the conjunction of `clauses`, without those that are constantly true.
    pub(super) fn from_conjunction(clauses: impl Iterator<Item = Predicate>) -> Predicate {
        Predicate::And(clauses.filter(|clause| !matches!(clause, Predicate::Constant(true))).collect(), Cell::new(0))
    }

    pub fn matches_row(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        match self {
            Predicate::Constant(value) => *value,
            Predicate::And(predicates, last_failed_clause) => {
                let mut clause_order = (last_failed_clause.get()..predicates.len()).chain(0..last_failed_clause.get());
                clause_order
                    .find(|clause_index| !predicates[*clause_index].matches_row(index, context, row))
                    .map(|clause_index| last_failed_clause.set(clause_index))
                    .is_none()
            }
            Predicate::IsTrue(memoized) => memoized.matches_row(index, context, row),
            Predicate::Or(whole_expr, branches) => {
                // The branches cannot change the result. They are evaluated so that each records its failure.
                whole_expr.matches_row(index, context, row) || {
                    branches.iter().for_each(|branch| _ = branch.matches_row(index, context, row));
                    false
                }
            }
            Predicate::Compare(memoized, bound) => memoized.is_row_in_range(index, context, row, *bound),
        }
    }

    /// Returns whether the clause that failed last also fails on `row`.
    pub fn fails_last_failed_clause(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        match self {
            Predicate::And(predicates, last_failed_clause) => predicates
                .get(last_failed_clause.get())
                .is_some_and(|predicate| !predicate.matches_row(index, context, row)),
            whole_expr => !whole_expr.matches_row(index, context, row),
        }
    }

    /// Removes from `rows` those in `scope` that are known to fail. Some failing rows may remain.
    pub fn prune_candidates(
        &self,
        index: &SlotIndex,
        context: EvalContext,
        clause_scope: ClauseScope,
        rows: &mut RowSet,
        scope: Option<&RowSet>,
    ) {
        let is_usable = |memoized: &MemoizedExpr| clause_scope == ClauseScope::All || !memoized.reads_resources();
        match self {
            _ if context.meter.is_spent() => rows.clear(),
            Predicate::Constant(false) => match scope {
                Some(scope) => rows.difference_with(scope),
                None => rows.clear(),
            },
            Predicate::And(predicates, _) => predicates
                .iter()
                .for_each(|predicate| predicate.prune_candidates(index, context, clause_scope, rows, scope)),
            Predicate::IsTrue(memoized) if is_usable(memoized) => {
                _ = memoized.remove_failing_rows(index, context, rows, scope)
            }
            Predicate::Compare(memoized, bound) if is_usable(memoized) => {
                memoized.remove_rows_out_of_range(index, context, *bound, rows, scope)
            }
            Predicate::Or(whole_expr, _)
                if is_usable(whole_expr) && whole_expr.remove_failing_rows(index, context, rows, scope) => {}
            Predicate::Or(_, branches) => {
                let before = std::mem::replace(rows, RowSet::with_capacity(rows.len()));
                for branch in branches {
                    let mut kept = before.clone();
                    branch.prune_candidates(index, context, clause_scope, &mut kept, scope);
                    rows.union_with(&kept);
                }
            }
            Predicate::Constant(true) | Predicate::IsTrue(_) | Predicate::Compare(..) => {}
        }
    }
}
