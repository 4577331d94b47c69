//! The job's and the slots' `Requirements`, compiled for one job.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use kuntur_classad::Expr;
use kuntur_model::attr;

use super::boolean_expr::BooleanExpr;
use super::compiler::Compiler;
use super::rare_clause_failures::RareClauseFailures;
use super::slot_clauses::Clause;
use super::sorted_rows::is_intersection_empty;
use super::{ClauseScope, EvalContext, JOB, Predicate, Row, RowSet, SLOT, SlotIndex, build_my_attribute};

pub struct RequirementsFilter {
    job_predicate: Predicate,
    /// One predicate per shared slot clause, compiled when a candidate slot first needs it.
    slot_predicates: Vec<OnceCell<Predicate>>,
    /// The shared clause that failed last, which is the most likely to fail again.
    last_failed_clause: Cell<Option<usize>>,
    /// Looked up when a rare clause first fails.
    rare_clause_failures: OnceCell<Option<Rc<RareClauseFailures>>>,
    reads_clock: Cell<bool>,
    /// Whether the `Requirements` of any slot can read the clock.
    slots_read_clock: OnceCell<bool>,
}

impl RequirementsFilter {
    pub fn new(index: &SlotIndex, context: EvalContext) -> RequirementsFilter {
        let mut compiler = Compiler::new(index, JOB, context);
        let requirements =
            context.job_ad.get(&*attr::REQUIREMENTS).map(|expr| BooleanExpr::from_expr(expr, context.job_ad));
        RequirementsFilter {
            job_predicate: requirements
                .map_or(Predicate::Constant(false), |boolean_expr| compiler.compile(&boolean_expr)),
            slot_predicates: index.slot_clauses.shared_clauses().iter().map(|_| OnceCell::new()).collect(),
            last_failed_clause: Cell::new(None),
            rare_clause_failures: OnceCell::new(),
            reads_clock: Cell::new(compiler.reads_clock),
            slots_read_clock: OnceCell::new(),
        }
    }

    /// Returns whether any result so far depends on the current time.
    pub fn reads_clock(&self) -> bool {
        self.reads_clock.get()
    }

    pub fn matches_row(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        let matches_clause = |clause| match clause {
            Clause::Shared(clause_index) => {
                self.get_slot_predicate(index, context, clause_index).matches_row(index, context, row)
                    || self.record_failed_clause(clause_index)
            }
            Clause::Rare(expr) => {
                self.record_direct_evaluation(index, context, row);
                index.evaluate(SLOT, expr, context, row).holds() || self.record_failed_rare_clause(index, context, row)
            }
        };
        !self.fails_last_failed_slot_clause(index, context, row)
            && self.job_predicate.matches_row(index, context, row)
            && index.slot_clauses.list_clauses(row).all(matches_clause)
    }

    /// Returns whether a clause that failed last also fails on `row`. This cheap check finds most failures.
    pub fn fails_last_failed_clause(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        self.fails_last_failed_slot_clause(index, context, row)
            || self.job_predicate.fails_last_failed_clause(index, context, row)
    }

    fn fails_last_failed_slot_clause(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        let last_failed_clause = self
            .last_failed_clause
            .get()
            .filter(|clause_index| index.slot_clauses.shared_clauses()[*clause_index].rows.contains(row));
        last_failed_clause.is_some_and(|clause_index| {
            !self.get_slot_predicate(index, context, clause_index).matches_row(index, context, row)
        })
    }

    /// Returns the job's own `Requirements`.
    pub fn job_predicate(&self) -> &Predicate {
        &self.job_predicate
    }

    fn record_failed_clause(&self, clause_index: usize) -> bool {
        self.last_failed_clause.set(Some(clause_index));
        false
    }

    fn record_failed_rare_clause(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        if let Some(failures) = self.rare_clause_failures.get_or_init(|| RareClauseFailures::get_shared(index, context))
            && !context.meter.is_spent()
            && !index.slot_clauses.has_new_clause(row)
        {
            failures.insert_row(index, row);
        }
        false
    }

    /// Removes from `rows` those that are known to fail. Some failing rows may remain.
    pub fn prune_candidates(
        &self,
        index: &SlotIndex,
        context: EvalContext,
        clause_scope: ClauseScope,
        rows: &mut RowSet,
    ) {
        if let Some(Some(failures)) = self.rare_clause_failures.get() {
            failures.prune_candidates(index, clause_scope, rows);
        }
        self.job_predicate.prune_candidates(index, context, clause_scope, rows, None);
        for (clause_index, shared) in index.slot_clauses.shared_clauses().iter().enumerate() {
            if !is_intersection_empty([rows, &shared.rows, rows]) {
                self.get_slot_predicate(index, context, clause_index).prune_candidates(
                    index,
                    context,
                    clause_scope,
                    rows,
                    Some(&shared.rows),
                );
            }
        }
    }

    pub(super) fn get_slot_predicate(
        &self,
        index: &SlotIndex,
        context: EvalContext,
        clause_index: usize,
    ) -> &Predicate {
        self.slot_predicates[clause_index].get_or_init(|| {
            let mut compiler = Compiler::new(index, SLOT, context);
            let predicate = compiler.compile(&index.slot_clauses.shared_clauses()[clause_index].boolean_expr);
            self.record_clock_read(compiler.reads_clock);
            predicate
        })
    }

    /// Records that the `Requirements` of `row` were evaluated directly, so that `reads_clock` or the clock watch covers
    /// them.
    pub fn record_direct_evaluation(&self, index: &SlotIndex, context: EvalContext, row: Row) {
        let reads_clock = |expr: &Expr| index.get_dependencies(SLOT, expr, context).reads_clock;
        if self.reads_clock()
            || !self.slots_read_clock.get_or_init(|| reads_clock(&build_my_attribute(&attr::REQUIREMENTS)))
        {
            return;
        }
        for clause in index.slot_clauses.list_clauses(row) {
            match clause {
                Clause::Shared(clause_index) => _ = self.get_slot_predicate(index, context, clause_index),
                Clause::Rare(expr) => self.record_clock_read(reads_clock(expr)),
            }
        }
    }

    fn record_clock_read(&self, reads_clock: bool) {
        self.reads_clock.set(self.reads_clock() || reads_clock);
    }
}
