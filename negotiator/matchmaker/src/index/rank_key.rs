//! The sort key of slot selection: the pre-job rank, the Job Rank and the post-job rank.

use std::cmp::Ordering;
use std::rc::Rc;

use kuntur_classad::Expr;
use kuntur_model::attr;

use super::memoized_expr::to_rank;
use super::sorted_rows::to_ordinal;
use super::{EvalContext, JOB, MemoizedExpr, Row, SLOT, SlotIndex};

/// Greater is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RankKey([i64; 3]);

/// The value of each component when its expression is not numeric.
const DEFAULT_RANKS: [f64; 3] = [f64::NEG_INFINITY, 0.0, f64::NEG_INFINITY];

/// The three rank expressions, compiled for one job.
pub struct RankExprs(pub(super) [Rc<MemoizedExpr>; 3]);

impl RankExprs {
    pub fn new(index: &SlotIndex, context: EvalContext, pre_job_rank: &Expr, post_job_rank: &Expr) -> RankExprs {
        let rank = context.job_ad.get(&*attr::RANK).cloned().unwrap_or_else(|| 0.into());
        // Expressions that are constant across slots all give the same order. Replacing them with 0 lets more jobs
        // share a rank index.
        let compile_rank = |(side, expr)| match index.get_dependencies(side, expr, context) {
            dependencies if dependencies.is_constant() => index.get_memoized_expr(JOB, &0.into(), context),
            dependencies => index.memoize(dependencies, context),
        };
        RankExprs([(SLOT, pre_job_rank), (JOB, &rank), (SLOT, post_job_rank)].map(compile_rank))
    }

    pub fn reads_clock(&self) -> bool {
        self.0.iter().any(|memoized| memoized.reads_clock())
    }

    fn get_component(&self, component: usize, index: &SlotIndex, context: EvalContext, row: Row) -> i64 {
        to_ordinal(self.0[component].get_rank(index, context, row, DEFAULT_RANKS[component]))
    }

    /// Returns one component of the key of each of `rows`.
    pub(super) fn get_components(
        &self,
        component: usize,
        index: &SlotIndex,
        context: EvalContext,
        rows: &[u32],
    ) -> Vec<i64> {
        let values = self.0[component].get_values(index, context, rows);
        values.into_iter().map(|value| to_ordinal(to_rank(value, DEFAULT_RANKS[component]))).collect()
    }

    pub fn get_key(&self, index: &SlotIndex, context: EvalContext, row: Row) -> RankKey {
        RankKey(std::array::from_fn(|component| self.get_component(component, index, context, row)))
    }

    /// Returns an upper bound of the key of `row`, for any amount of free resources.
    pub fn get_upper_bound(&self, index: &SlotIndex, context: EvalContext, row: Row) -> RankKey {
        let fixed_count = self.0.iter().take_while(|memoized| !memoized.reads_resources()).count();
        RankKey(std::array::from_fn(|component| {
            if component < fixed_count { self.get_component(component, index, context, row) } else { i64::MAX }
        }))
    }

    /// Builds a key from `get_rank`, which receives a component's index, expression and default value. Returns `None` as
    /// soon as the key is known to be below `cutoff`.
    #[inline]
    pub fn compute_key(
        &self,
        mut cutoff: Option<RankKey>,
        mut get_rank: impl FnMut(usize, &Rc<MemoizedExpr>, f64) -> Option<f64>,
    ) -> Option<RankKey> {
        let mut key = [0; 3];
        for (component, rank) in self.0.iter().enumerate() {
            key[component] = to_ordinal(get_rank(component, rank, DEFAULT_RANKS[component])?);
            match cutoff.map(|cutoff| key[component].cmp(&cutoff.0[component])) {
                Some(Ordering::Less) => return None,
                Some(Ordering::Greater) => cutoff = None,
                _ => {}
            }
        }
        Some(RankKey(key))
    }
}
