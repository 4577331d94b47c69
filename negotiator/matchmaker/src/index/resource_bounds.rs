//! Splits both `Requirements` into lower bounds on a slot's resources and clauses that read no resource.
//!
//! Where that is possible, whether a job fits into hypothetical free resources is integer arithmetic.

use kuntur_classad::{Mentions, Name, Node, Side};

use super::slot_clauses::Clause;
use super::{EvalContext, JOB, MemoizedExpr, Predicate, RequirementsFilter, Row, SLOT, SlotIndex};

/// The slot attributes that must be at least the given amounts.
pub type ResourceBounds = Vec<(Name, i64)>;

/// One element per distinct clause of a slot's `Requirements`. Slots with equal signatures have equal bounds.
pub type ClauseSignature = Vec<ClauseKey>;

#[derive(PartialEq, Eq, Hash)]
pub enum ClauseKey {
    Shared(usize),
    /// The references of a rare clause by scope, and whether it can also read other attributes.
    Rare([Vec<Name>; 3], bool),
}

impl SlotIndex {
    pub fn get_clause_signature(&self, row: Row) -> ClauseSignature {
        let to_key = |clause| match clause {
            Clause::Shared(clause_index) => ClauseKey::Shared(clause_index),
            Clause::Rare(expr) => {
                let mentions = Mentions::of(expr);
                let list_other = |is_local| mentions.other(move |_| is_local).cloned().collect();
                let references = [mentions.own().cloned().collect(), list_other(true), list_other(false)];
                ClauseKey::Rare(references, mentions.opaque || mentions.crosses_scopes)
            }
        };
        self.slot_clauses.list_clauses(row).map(to_key).collect()
    }
}

impl RequirementsFilter {
    /// Returns `None` if a clause reads the resources of `row` in any other way than through a lower bound.
    pub fn find_resource_bounds(&self, index: &SlotIndex, context: EvalContext, row: Row) -> Option<ResourceBounds> {
        let mut bounds = Vec::new();
        self.job_predicate().add_resource_bounds(context, &mut bounds)?;
        for clause in index.slot_clauses.list_clauses(row) {
            match clause {
                Clause::Shared(clause_index) => {
                    self.get_slot_predicate(index, context, clause_index).add_resource_bounds(context, &mut bounds)?;
                }
                Clause::Rare(expr) if index.get_dependencies(SLOT, expr, context).reads_resources => return None,
                Clause::Rare(_) => {}
            }
        }
        Some(bounds)
    }

    /// Evaluates the clauses other than the bounds. `find_resource_bounds` must have succeeded for `row`.
    pub fn matches_except_bounds(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        let matches_clause = |clause| match clause {
            Clause::Shared(clause_index) => {
                self.get_slot_predicate(index, context, clause_index).matches_except_bounds(index, context, row)
            }
            Clause::Rare(expr) => {
                self.record_direct_evaluation(index, context, row);
                index.evaluate(SLOT, expr, context, row).holds()
            }
        };
        self.job_predicate().matches_except_bounds(index, context, row)
            && index.slot_clauses.list_clauses(row).all(matches_clause)
    }
}

impl Predicate {
    fn add_resource_bounds(&self, context: EvalContext, bounds: &mut ResourceBounds) -> Option<()> {
        match self {
            Predicate::Constant(_) => {}
            Predicate::And(clauses, _) => {
                for clause in clauses {
                    clause.add_resource_bounds(context, bounds)?;
                }
            }
            Predicate::Compare(memoized, bound) if memoized.reads_resources() => {
                bounds.push((memoized.as_slot_attribute(context)?.clone(), bound.to_min_integer()?));
            }
            Predicate::Compare(memoized, _) | Predicate::IsTrue(memoized) | Predicate::Or(memoized, _) => {
                return (!memoized.reads_resources()).then_some(());
            }
        }
        Some(())
    }

    fn matches_except_bounds(&self, index: &SlotIndex, context: EvalContext, row: Row) -> bool {
        match self {
            Predicate::And(clauses, _) => {
                clauses.iter().all(|clause| clause.matches_except_bounds(index, context, row))
            }
            Predicate::Compare(memoized, _) if memoized.reads_resources() => true,
            clause => clause.matches_row(index, context, row),
        }
    }
}

impl MemoizedExpr {
    /// Returns the name if this expression is a single reference that resolves to a slot which defines the name.
    fn as_slot_attribute(&self, context: EvalContext) -> Option<&Name> {
        match (self.dependencies.side, self.dependencies.expr.node()?) {
            (SLOT, Node::Scoped(Side::My, name) | Node::Attribute(name)) => Some(name),
            (JOB, Node::Attribute(name)) if !context.job_ad.contains(name) => Some(name),
            _ => None,
        }
    }
}
