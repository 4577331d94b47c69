//! Evaluates one autocluster's expressions against the pool's slots.

use std::rc::Rc;

use kuntur_classad::{Ad, Meter};
use kuntur_model::attr;

use crate::affinity::AffinityConstraints;
use crate::autocluster::{Autocluster, MatchCache};
use crate::index::{
    ClauseScope, EvalContext, JOB, MemoizedExpr, RankExprs, Row, RowSet, SLOT, SlotIndex, build_my_attribute,
};
use crate::policy::Policy;
use crate::pool::Pool;
use crate::shares::{Charge, Weight};

/// The context for matching one autocluster in one cycle.
pub struct MatchContext {
    pub autocluster: Rc<Autocluster>,
    pub cache: Rc<MatchCache>,
    pub meter: Meter,
    pub affinity_constraints: Option<AffinityConstraints>,
    now: i64,
    seed: u64,
}

impl MatchContext {
    pub fn new(autocluster: Rc<Autocluster>, pool: &Pool, now: i64, seed: u64, meter: Meter) -> MatchContext {
        let seed = seed ^ autocluster.seed;
        let cache =
            autocluster.get_cache(&pool.index, EvalContext { job_ad: &autocluster.ad, now, seed, meter: &meter });
        let affinity_constraints = autocluster
            .placement
            .affinities
            .as_ref()
            .map(|rules| AffinityConstraints::new(pool, autocluster.account, rules, &meter));
        MatchContext { autocluster, cache, meter, affinity_constraints, now, seed }
    }

    pub fn eval_context(&self) -> EvalContext<'_> {
        EvalContext { job_ad: &self.autocluster.ad, now: self.now, seed: self.seed, meter: &self.meter }
    }

    pub fn to_charge(&self, weight: Weight) -> Charge<'_> {
        self.autocluster.to_charge(weight)
    }

    pub fn get_rank_exprs(&self, index: &SlotIndex, policy: &Policy) -> &RankExprs {
        self.cache
            .rank_exprs
            .get_or_init(|| RankExprs::new(index, self.eval_context(), &policy.pre_job_rank, &policy.post_job_rank))
    }

    pub fn get_machine_rank_expr(&self, index: &SlotIndex) -> &Rc<MemoizedExpr> {
        self.cache
            .machine_rank
            .get_or_init(|| index.get_memoized_expr(SLOT, &build_my_attribute(&attr::RANK), self.eval_context()))
    }

    /// Returns the Machine Rank on the empty slot. If it depended on free resources, two jobs could preempt each other
    /// indefinitely.
    pub fn get_machine_rank(&self, pool: &Pool, row: Row) -> f64 {
        let memoized = self.get_machine_rank_expr(&pool.index);
        match memoized.reads_resources().then(|| pool.parent_slots[row].capacity()).flatten() {
            Some(capacity) => memoized.evaluate_rank_on_ad(
                self.eval_context(),
                &capacity.empty_slot_ad,
                pool.index.get_seed(row),
                0.0,
            ),
            None => memoized.get_rank(&pool.index, self.eval_context(), row, 0.0),
        }
    }

    /// Returns whether `row`, in its current state, accepts this job.
    pub fn matches_row(&self, pool: &Pool, row: Row) -> bool {
        self.cache.filter.matches_row(&pool.index, self.eval_context(), row)
            && !pool.has_backoff(row, &self.autocluster.ad)
    }

    /// Returns the rows that may match once they have free capacity. A static slot must match in its current state.
    pub fn find_candidate_rows(&self, pool: &Pool) -> RowSet {
        let mut static_rows = pool.sets.advertised.clone();
        let mut partitionable_rows = pool.sets.partitionable.clone();
        static_rows.difference_with(&partitionable_rows);
        for (rows, clause_scope) in
            [(&mut static_rows, ClauseScope::All), (&mut partitionable_rows, ClauseScope::ResourceIndependent)]
        {
            if !rows.is_clear() {
                self.cache.filter.prune_candidates(&pool.index, self.eval_context(), clause_scope, rows);
            }
        }
        static_rows.union_with(&partitionable_rows);
        static_rows
    }

    /// Returns whether both `Requirements` would be true if `row` were empty.
    pub fn matches_when_empty(&self, pool: &Pool, row: Row) -> bool {
        match pool.parent_slots[row].capacity() {
            Some(capacity) => self.matches_ad(pool, row, &capacity.empty_slot_ad),
            None => self.cache.filter.matches_row(&pool.index, self.eval_context(), row),
        }
    }

    /// Returns a check of whether a row is in service and would accept this job if it were empty.
    pub fn is_feasible_when_empty(&self, pool: &Pool) -> impl Fn(Row) -> bool {
        move |row| pool.parent_slots[row].is_in_service() && self.matches_when_empty(pool, row)
    }

    /// Returns whether both `Requirements` would be true if `row` had the ad `slot`.
    pub fn matches_ad(&self, pool: &Pool, row: Row, slot: &Ad) -> bool {
        let accepts = |side| {
            self.eval_context()
                .to_classad_context(slot, pool.index.get_seed(row), side)
                .attribute(&*attr::REQUIREMENTS)
                .holds()
        };
        self.cache.filter.record_direct_evaluation(&pool.index, self.eval_context(), row);
        accepts(JOB) && accepts(SLOT)
    }
}
