//! Clause-by-clause match analysis of one subject ad against a table of ads: a job against slots, or a slot against
//! jobs.

use std::cmp::Reverse;

use indexmap::IndexMap;
use kuntur_classad::{Ad, Expr, Side};
use kuntur_matchmaker::{BooleanExpr, RowSet};
use kuntur_model::{JobId, attr};
use rustc_hash::FxBuildHasher;
use serde::Serialize;

use super::ad_table::{AdTable, ResultColumn};
use super::{Finding, format};

const MAX_REJECTIONS: usize = 5;

/// The result of a match analysis. A partitionable slot is treated as empty, except in `fitting_count`.
#[derive(Clone, Debug, Serialize)]
pub struct MatchAnalysis {
    #[serde(rename = "all")]
    pub total_count: usize,
    /// The number of ads that satisfy the subject's `Requirements`.
    #[serde(rename = "accepted")]
    pub accepted_count: usize,
    /// The number of ads whose `Requirements` the subject satisfies.
    #[serde(rename = "accepting")]
    pub accepting_count: usize,
    #[serde(rename = "mutual")]
    pub mutual_count: usize,
    /// The number of mutual matches that fit in the currently free resources.
    #[serde(rename = "with_room")]
    pub fitting_count: usize,
    pub clauses: Vec<Clause>,
    /// Minimal sets of clause numbers that no ad satisfies together.
    pub conflicts: Vec<Vec<usize>>,
    /// The clauses by which accepted ads reject the subject, most frequent first.
    #[serde(rename = "refusals")]
    pub rejections: Vec<Rejection>,
    #[serde(skip)]
    pub(super) rows: RowSet,
}

#[derive(Clone, Debug, Serialize)]
pub struct Clause {
    /// The 1-based position in `Requirements`.
    pub number: usize,
    pub expr: Expr,
    pub source: ClauseSource,
    #[serde(rename = "alone")]
    pub match_count: usize,
    /// The number of ads that satisfy this clause and all preceding clauses.
    #[serde(rename = "together")]
    pub cumulative_count: usize,
    pub hints: Vec<Finding>,
    #[serde(skip)]
    pub(super) rows: RowSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ClauseSource {
    User,
    Submit,
    Transform,
    /// The machine owner's `START` expression.
    Start,
    /// The rest of a slot's `Requirements`, such as its resource checks.
    Startd,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rejection {
    pub expr: Expr,
    pub in_start: bool,
    pub count: usize,
    /// The name of one rejecting slot or job. `values` has the attributes that the clause references in that match.
    pub example: String,
    pub values: Vec<String>,
}

impl MatchAnalysis {
    /// Returns `None` if the step budget is exceeded.
    pub(super) fn compute(
        subject: &Ad,
        table: &AdTable,
        source: impl Fn(&Expr) -> ClauseSource,
    ) -> Option<MatchAnalysis> {
        table.meter.reset();
        let mut accepted = table.all_rows();
        let mut clauses = Vec::new();
        for (expr, number) in get_requirements_clauses(subject).into_iter().zip(1..) {
            let rows = table.evaluate(subject, Side::My, &expr).get_true_rows();
            accepted &= &rows;
            let match_count = rows.count_ones(..);
            let cumulative_count = accepted.count_ones(..);
            clauses.push(Clause {
                number,
                source: source(&expr),
                expr,
                match_count,
                cumulative_count,
                hints: Vec::new(),
                rows,
            });
        }
        let results = table.evaluate_attribute(subject, Side::Target, &attr::REQUIREMENTS);
        let accepting = results.get_true_rows();
        let rows = &accepted & &accepting;
        let analysis = MatchAnalysis {
            total_count: table.ads.len(),
            accepted_count: accepted.count_ones(..),
            accepting_count: accepting.count_ones(..),
            mutual_count: rows.count_ones(..),
            fitting_count: 0,
            conflicts: find_conflicts(&clauses, table),
            rejections: find_rejections(subject, table, &results, &accepted),
            clauses,
            rows,
        };
        (!table.meter.is_spent()).then_some(analysis)
    }

    /// Returns the first clause that no ad satisfies, or else the first set of conflicting clauses.
    pub(super) fn find_failing_clauses(&self) -> Vec<&Clause> {
        match self.clauses.iter().find(|clause| clause.match_count == 0) {
            Some(clause) => vec![clause],
            None => self.conflicts.iter().take(1).flatten().map(|number| &self.clauses[number - 1]).collect(),
        }
    }
}

impl ClauseSource {
    pub fn as_str(self) -> &'static str {
        match self {
            ClauseSource::User => "user",
            ClauseSource::Submit => "submit",
            ClauseSource::Transform => "transform",
            ClauseSource::Start => "START",
            ClauseSource::Startd => "startd",
        }
    }
}

impl Rejection {
    /// Formats the rejection, for example `KeyboardIdle > 900 (for slot1@desk, KeyboardIdle = 12)`.
    pub fn describe(&self) -> String {
        match self.values.is_empty() {
            true => format!("{} (as for {})", self.expr, self.example),
            false => format!("{} (for {}, {})", self.expr, self.example, self.values.join(", ")),
        }
    }
}

/// Splits `expr` into its conjuncts, following references to attributes of `ad`.
pub fn split_clauses(expr: &Expr, ad: &Ad) -> Vec<Expr> {
    BooleanExpr::from_expr(expr, ad).into_clauses().into_iter().map(|clause| clause.expr).collect()
}

pub fn get_requirements_clauses(ad: &Ad) -> Vec<Expr> {
    split_clauses(&ad.get(&*attr::REQUIREMENTS).cloned().unwrap_or_default(), ad)
}

/// Returns the clauses of the slot's `START`, in the form in which they appear among those of its `Requirements`.
pub fn get_start_clauses(slot: &Ad) -> Vec<Expr> {
    split_clauses(&Expr::new(kuntur_classad::Node::Attribute("Start".into())), slot)
}

/// Finds disjoint minimal conflicts. Each is reduced by removing every clause without which the rest still conflict.
fn find_conflicts(clauses: &[Clause], table: &AdTable) -> Vec<Vec<usize>> {
    let is_unsatisfiable = |set: &[usize], excluded_number: usize| {
        let mut rows = table.all_rows();
        for number in set.iter().filter(|number| **number != excluded_number) {
            rows &= &clauses[number - 1].rows;
        }
        rows.is_clear()
    };
    let is_partly_met = |clause: &&Clause| (1..table.ads.len()).contains(&clause.match_count);
    let mut remaining: Vec<_> = clauses.iter().filter(is_partly_met).map(|clause| clause.number).collect();
    let mut found = Vec::new();
    while !remaining.is_empty() && is_unsatisfiable(&remaining, 0) {
        let mut set = remaining.clone();
        for number in remaining.iter().rev() {
            if is_unsatisfiable(&set, *number) {
                set.retain(|other| other != number);
            }
        }
        remaining.retain(|number| !set.contains(number));
        found.push(set);
    }
    found
}

fn find_rejections(subject: &Ad, table: &AdTable, results: &ResultColumn, accepted: &RowSet) -> Vec<Rejection> {
    let mut found = IndexMap::<Expr, Rejection, FxBuildHasher>::default();
    let mut previous = None::<&Ad>;
    let mut other_clauses = Vec::new();
    for class in results.group_by_class(accepted).filter(|class| !class.value.holds()) {
        let other = &*table.ads[class.first_row];
        let context = table.build_context(subject, class.first_row, Side::Target);
        if !previous.replace(other).is_some_and(|previous| previous.has_same_formulas(other)) {
            other_clauses = get_requirements_clauses(other);
        }
        for expr in other_clauses.iter().filter(|expr| !context.evaluate(expr).holds()) {
            let new = || Rejection {
                expr: expr.clone(),
                in_start: get_start_clauses(other).contains(expr),
                count: 0,
                example: JobId::from_ad(other).map_or_else(|| super::get_name(other), |id| format!("job {id}")),
                values: format::format_referenced_values(expr, context),
            };
            found.entry(expr.clone()).or_insert_with(new).count += class.row_count;
        }
    }
    let mut rejections: Vec<_> = found.into_values().collect();
    rejections.sort_by_key(|rejection| Reverse(rejection.count));
    rejections.truncate(MAX_REJECTIONS);
    rejections
}
