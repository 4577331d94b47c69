//! Indexes the clauses of the slots' `Requirements`, and which slots have each clause.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
use kuntur_classad::{Ad, Expr, Node};
use kuntur_model::attr;
use rustc_hash::FxBuildHasher;

use super::boolean_expr::BooleanExpr;
use super::catalog::AttributeCatalog;
use super::{Row, RowSet, Version, build_my_attribute};

/// How many ads with distinct expressions are remembered. A slot with the same expressions as one of them is not
/// analyzed again.
const MAX_RECENT_ADS: usize = 16;
/// A clause is shared if more than one slot in this many has it. Other clauses are evaluated directly.
const SHARED_CLAUSE_RATIO: usize = 32;

#[derive(Default)]
pub struct SlotClauseIndex {
    clauses: IndexSet<BooleanExpr, FxBuildHasher>,
    /// Each distinct `Requirements`, as indexes into `clauses`.
    clause_lists: IndexSet<Vec<usize>, FxBuildHasher>,
    clause_list_by_row: Vec<Option<u32>>,
    recent_ads: VecDeque<(Arc<Ad>, usize)>,
    shared_clauses: Vec<SharedClause>,
    /// For each clause, its index in `shared_clauses`.
    shared_indexes: Vec<Option<usize>>,
    /// A list of the clauses that the last selection did not share.
    rare_clauses: Expr,
    selected_at: Option<Version>,
}

/// A clause that enough slots have to be worth compiling for each job.
pub struct SharedClause {
    pub boolean_expr: BooleanExpr,
    pub rows: RowSet,
}

pub enum Clause<'a> {
    Shared(usize),
    Rare(&'a Expr),
}

impl SlotClauseIndex {
    pub fn put_slot(&mut self, row: Row, slot: &Arc<Ad>, catalog: &mut AttributeCatalog) {
        let equal_index = self.recent_ads.iter().position(|(recent_ad, _)| recent_ad.has_same_formulas(slot));
        let clause_list = match equal_index.and_then(|index| self.recent_ads.remove(index)) {
            Some((_, clause_list)) => clause_list,
            None => {
                catalog.register_slot(slot, self.recent_ads.front().map(|(recent_ad, _)| &**recent_ad));
                self.insert_clause_list(slot)
            }
        };
        self.recent_ads.truncate(MAX_RECENT_ADS);
        self.recent_ads.push_front((slot.clone(), clause_list));
        self.clause_list_by_row.resize(self.clause_list_by_row.len().max(row + 1), None);
        self.clause_list_by_row[row] = Some(clause_list as u32);
        self.shared_clauses
            .iter_mut()
            .filter(|shared| row < shared.rows.len())
            .for_each(|shared| shared.rows.remove(row));
        self.index_row(row);
    }

    fn insert_clause_list(&mut self, slot: &Ad) -> usize {
        let clauses = BooleanExpr::from_expr(&build_my_attribute(&attr::REQUIREMENTS), slot).into_clauses();
        self.clause_lists.insert_full(clauses.into_iter().map(|clause| self.clauses.insert_full(clause).0).collect()).0
    }

    fn index_row(&mut self, row: Row) {
        let Some(clause_list) = self.clause_list_by_row[row] else { return };
        for index in
            self.clause_lists[clause_list as usize].iter().filter_map(|clause| *self.shared_indexes.get(*clause)?)
        {
            self.shared_clauses[index].rows.grow_and_insert(row);
        }
    }

    pub fn needs_compaction(&self, row_count: usize) -> bool {
        self.clause_lists.len() > 2 * row_count + 1000
    }

    /// Selects the shared clauses again if many slots were replaced by `version`. Returns whether the selection
    /// changed.
    pub fn select_shared_clauses(&mut self, version: Version) -> bool {
        let row_count = self.clause_list_by_row.len();
        if self.selected_at.is_some_and(|selected_at| version - selected_at <= row_count as Version / 8) {
            return false;
        }
        self.selected_at = Some(version);
        let mut counts = vec![0; self.clauses.len()];
        for (clause_list, rows) in list_runs(&self.clause_list_by_row) {
            for clause in &self.clause_lists[clause_list] {
                counts[*clause] += rows.len();
            }
        }
        let mut next_indexes = 0..;
        let shared_indexes: Vec<_> = counts
            .iter()
            .map(|count| if count * SHARED_CLAUSE_RATIO > row_count { next_indexes.next() } else { None })
            .collect();
        if shared_indexes == self.shared_indexes {
            return false;
        }
        let selected = self.clauses.iter().zip(&shared_indexes).filter(|(_, index)| index.is_some());
        self.shared_clauses = selected
            .map(|(boolean_expr, _)| SharedClause {
                boolean_expr: boolean_expr.clone(),
                rows: RowSet::with_capacity(row_count),
            })
            .collect();
        let rare = self.clauses.iter().zip(&shared_indexes).filter(|(_, index)| index.is_none());
        self.rare_clauses = Expr::new(Node::List(rare.map(|(clause, _)| clause.expr.clone()).collect()));
        self.shared_indexes = shared_indexes;
        for (clause_list, rows) in list_runs(&self.clause_list_by_row) {
            for index in self.clause_lists[clause_list].iter().filter_map(|clause| self.shared_indexes[*clause]) {
                self.shared_clauses[index].rows.insert_range(rows.clone());
            }
        }
        true
    }

    pub fn shared_clauses(&self) -> &[SharedClause] {
        &self.shared_clauses
    }

    pub fn rare_clauses(&self) -> &Expr {
        &self.rare_clauses
    }

    /// Returns whether `row` has a clause that was added after the last selection, and so is not in `rare_clauses`.
    pub fn has_new_clause(&self, row: Row) -> bool {
        self.list_clause_indexes(row).any(|clause| *clause >= self.shared_indexes.len())
    }

    fn list_clause_indexes(&self, row: Row) -> impl Iterator<Item = &usize> {
        self.clause_list_by_row[row].into_iter().flat_map(|clause_list| &self.clause_lists[clause_list as usize])
    }

    pub fn list_clauses(&self, row: Row) -> impl Iterator<Item = Clause<'_>> {
        self.list_clause_indexes(row).map(|clause| match self.shared_indexes.get(*clause) {
            Some(Some(index)) => Clause::Shared(*index),
            _ => Clause::Rare(&self.clauses[*clause].expr),
        })
    }
}

/// Returns each range of adjacent rows that have the same clause list, with that list.
fn list_runs(clause_list_by_row: &[Option<u32>]) -> impl Iterator<Item = (usize, Range<Row>)> {
    let mut end = 0;
    clause_list_by_row.chunk_by(|previous, next| previous == next).filter_map(move |run| {
        end += run.len();
        Some((run[0]? as usize, end - run.len()..end))
    })
}
