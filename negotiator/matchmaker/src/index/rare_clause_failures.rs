//! Remembers the slots on which a rare clause of their `Requirements` has failed.
//!
//! Jobs that are equal in what any rare clause reads share the result, so a slot that rejects them is evaluated once.

use std::cell::RefCell;
use std::rc::Rc;

use super::catalog::ExprDependencies;
use super::memoized_expr::MemoKey;
use super::{ClauseScope, EvalContext, Row, RowSet, SLOT, SlotIndex, Version};

pub struct RareClauseFailures {
    pub dependencies: Rc<ExprDependencies>,
    /// The failing rows, and the version up to which changed rows have been removed from them.
    rows: RefCell<(RowSet, Version)>,
}

impl RareClauseFailures {
    /// Returns the failures for the job of `context`, or `None` if a rare clause has unknown dependencies.
    pub fn get_shared(index: &SlotIndex, context: EvalContext) -> Option<Rc<RareClauseFailures>> {
        let dependencies = index.get_dependencies(SLOT, index.slot_clauses.rare_clauses(), context);
        if dependencies.opaque {
            return None;
        }
        let key = MemoKey::new(&dependencies, context);
        let version = index.get_change_log(dependencies.reads_resources).latest_version();
        let create = || RareClauseFailures { dependencies, rows: RefCell::new((RowSet::new(), version)) };
        Some(index.rare_clause_failures.borrow_mut().get_or_insert_with(key, create))
    }

    pub fn insert_row(&self, index: &SlotIndex, row: Row) {
        self.remove_changed_rows(index);
        self.rows.borrow_mut().0.grow_and_insert(row);
    }

    pub fn prune_candidates(&self, index: &SlotIndex, clause_scope: ClauseScope, candidates: &mut RowSet) {
        if clause_scope == ClauseScope::All || !self.dependencies.reads_resources {
            self.remove_changed_rows(index);
            candidates.difference_with(&self.rows.borrow().0);
        }
    }

    fn remove_changed_rows(&self, index: &SlotIndex) {
        let changes = index.get_change_log(self.dependencies.reads_resources);
        let (rows, seen_version) = &mut *self.rows.borrow_mut();
        for row in changes.list_changed_since(std::mem::replace(seen_version, changes.latest_version())) {
            if rows.contains(row) {
                rows.remove(row);
            }
        }
    }
}
