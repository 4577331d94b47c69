//! Compiles a Boolean expression into a predicate for one job.

use std::rc::Rc;

use kuntur_classad::BinaryOp::{Greater, GreaterOrEqual, Less, LessOrEqual};
use kuntur_classad::{Comparison, Expr, Node, Side, Value};

use super::boolean_expr::{BooleanExpr, Decomposition};
use super::catalog::{ExprDependencies, Inequality};
use super::range_index::Bound;
use super::{EvalContext, Predicate, SlotIndex, to_ordinal};

/// With more branches, pruning by each costs more than evaluating the whole expression.
const MAX_BRANCHES: usize = 8;
/// Above this, adjacent integers convert to the same `f64`, and a range index could prune the wrong rows.
const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;

pub(super) struct Compiler<'a> {
    index: &'a SlotIndex,
    side: Side,
    context: EvalContext<'a>,
    /// Whether any compiled expression depends on the current time.
    pub reads_clock: bool,
}

impl<'a> Compiler<'a> {
    pub fn new(index: &'a SlotIndex, side: Side, context: EvalContext<'a>) -> Compiler<'a> {
        Compiler { index, side, context, reads_clock: false }
    }

    pub fn compile(&mut self, BooleanExpr { expr, decomposition }: &BooleanExpr) -> Predicate {
        if let Decomposition::And(clauses) = decomposition {
            return Predicate::from_conjunction(clauses.iter().map(|clause| self.compile(clause)));
        }
        let dependencies = self.index.get_dependencies(self.side, expr, self.context);
        if dependencies.reads_clock
            && let Some(clause) = self.index.watch_clause(&dependencies, self.context)
        {
            return Predicate::IsTrue(clause);
        }
        let decomposed = match decomposition {
            Decomposition::Or(branches) => self.compile_or(&dependencies, branches),
            Decomposition::Conditional(condition, branches) => {
                self.compile_conditional(&dependencies, condition, branches)
            }
            Decomposition::And(_) | Decomposition::Leaf => None,
        };
        decomposed.unwrap_or_else(|| self.compile_leaf(expr, dependencies))
    }

    fn compile_or(&mut self, whole_expr: &Rc<ExprDependencies>, branches: &[BooleanExpr]) -> Option<Predicate> {
        let mut undecided = Vec::new();
        for branch in branches {
            match self.evaluate_constant(&branch.expr) {
                None => undecided.push(branch),
                Some(value) if value == Value::Undefined || value.truth() == Some(false) => {}
                // The branch is true or an error, so later branches are never evaluated.
                Some(value) if undecided.is_empty() => return Some(Predicate::Constant(value.holds())),
                Some(_) => return None,
            }
        }
        match undecided[..] {
            [] => Some(Predicate::Constant(false)),
            [only] => Some(self.compile(only)),
            _ => self.compile_branches(whole_expr, &undecided),
        }
    }

    fn compile_conditional(
        &mut self,
        whole_expr: &Rc<ExprDependencies>,
        condition: &Expr,
        [then, otherwise]: &[BooleanExpr; 2],
    ) -> Option<Predicate> {
        match self.evaluate_constant(condition).map(|value| value.truth()) {
            Some(Some(true)) => Some(self.compile(then)),
            Some(Some(false)) => Some(self.compile(otherwise)),
            Some(None) => Some(Predicate::Constant(false)),
            None => self.compile_branches(whole_expr, &[then, otherwise]),
        }
    }

    fn compile_branches(&mut self, whole_expr: &Rc<ExprDependencies>, branches: &[&BooleanExpr]) -> Option<Predicate> {
        (branches.len() <= MAX_BRANCHES).then(|| {
            self.reads_clock |= whole_expr.reads_clock;
            let whole_expr = self.index.memoize(whole_expr.clone(), self.context);
            Predicate::Or(whole_expr, branches.iter().map(|branch| self.compile(branch)).collect())
        })
    }

    fn compile_leaf(&mut self, expr: &Expr, dependencies: Rc<ExprDependencies>) -> Predicate {
        self.reads_clock |= dependencies.reads_clock;
        if dependencies.is_constant() {
            return Predicate::Constant(self.evaluate_without_slot(expr).holds());
        }
        self.compile_inequality(&dependencies)
            .unwrap_or_else(|| Predicate::IsTrue(self.index.memoize(dependencies, self.context)))
    }

    fn compile_inequality(&mut self, dependencies: &ExprDependencies) -> Option<Predicate> {
        if dependencies.inequality.get().is_none() {
            let inequality = self.parse_inequality(&dependencies.expr);
            _ = dependencies.inequality.set(self.context.discard_if_over_budget(inequality)?);
        }
        let Inequality { variable, op, constant } = dependencies.inequality.get()?.as_ref()?;
        let negated = matches!(op, Less | LessOrEqual);
        let value = self.evaluate_without_slot(constant).as_number().filter(|value| value.abs() < MAX_EXACT_INTEGER)?;
        let min_ordinal = to_ordinal(if negated { -value } else { value }) + i64::from(matches!(op, Greater | Less));
        Some(Predicate::Compare(self.index.memoize(variable.clone(), self.context), Bound { negated, min_ordinal }))
    }

    fn parse_inequality(&mut self, expr: &Expr) -> Option<Inequality> {
        let Node::Binary(Greater | GreaterOrEqual | Less | LessOrEqual, ..) = expr.node()? else { return None };
        let Comparison { variable, op, constant, .. } =
            expr.as_comparison(|operand| self.evaluate_constant(operand))?;
        let variable = self.index.get_dependencies(self.side, variable, self.context);
        Some(Inequality { variable, op, constant: constant.clone() })
    }

    /// Returns the value of `expr` if it is the same for every slot.
    fn evaluate_constant(&mut self, expr: &Expr) -> Option<Value> {
        if let Some(value) = expr.as_literal() {
            return Some(value.clone());
        }
        let dependencies = self.index.get_dependencies(self.side, expr, self.context);
        self.reads_clock |= dependencies.reads_clock && dependencies.is_constant();
        dependencies.is_constant().then(|| self.evaluate_without_slot(expr))
    }

    fn evaluate_without_slot(&self, expr: &Expr) -> Value {
        self.context.to_classad_context(&self.index.empty_ad, 0, self.side).evaluate(expr)
    }
}
