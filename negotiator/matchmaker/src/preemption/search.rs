//! One autocluster's search for victims, and its evaluation of a single slot.

use std::cell::RefCell;
use std::rc::Rc;

use kuntur_model::PreemptionReason;

use super::claim_index::PreemptionPredicate;
use super::partitionable_search::PartitionableSearch;
use super::rank_cache::RankCache;
use super::resource_demand::get_demand;
use super::static_search::StaticSearch;
use super::victims::{Selection, VictimSelector, compare_scored_slots};
use super::{Preemption, PreemptionCandidate};
use crate::index::{RankKey, Row, RowSet, Version, should_reapply_prefilter};
use crate::match_context::MatchContext;
use crate::pool::covers;
use crate::shares::Weight;
use crate::view::CycleView;

/// The evaluation steps charged for selecting a slot's victims, which is mostly arithmetic.
const STEPS_PER_SLOT: usize = 8;

/// The search state that an autocluster's consecutive jobs share.
#[derive(Default)]
pub struct VictimSearch {
    /// The rows that may match once they have free capacity.
    pub(super) candidate_rows: RowSet,
    pub(super) predicate: Option<PreemptionPredicate>,
    pub(super) static_slots: StaticSearch,
    pub(super) partitionable: PartitionableSearch,
    /// The slots whose pending capacity may be enough for the job, as of a version of `Pool::claim_changes`.
    pending_rows: Option<(RowSet, Version)>,
    /// The cache of each component of the rank key.
    pub(super) rank_caches: [Option<Rc<RefCell<RankCache>>>; 3],
    /// Whether a ceiling, a quota or a concurrency limit applies to the job.
    pub(super) is_capped: bool,
    pub(super) failure_count: usize,
    /// Whether a slot was rejected for a reason that can end without a change to that slot.
    pub(super) is_transient_failure: bool,
    /// Whether that reason was the eviction rate limit.
    pub(super) is_rate_limited: bool,
    /// A slot where only the priorities of the submitter's own jobs prevented preemption.
    pub(super) priority_conflict_slot: Option<Rc<str>>,
    /// The exclusions that the search has found are valid while this version is unchanged.
    exclusion_version: (u64, u64),
}

impl VictimSearch {
    /// Returns the search in `victim_search`, or starts a new one if it is absent or stale.
    pub(super) fn resume<'a>(
        victim_search: &'a mut Option<Box<VictimSearch>>,
        view: CycleView,
        context: &MatchContext,
    ) -> &'a mut VictimSearch {
        let exclusion_version = view.get_exclusion_version(context);
        victim_search.take_if(|victim_search| victim_search.exclusion_version != exclusion_version);
        victim_search.get_or_insert_with(|| {
            let mut candidate_rows = context.find_candidate_rows(view.pool);
            if let Some(exclusions) = view.gang_exclusions {
                candidate_rows.difference_with(&exclusions.rows);
            }
            Box::new(VictimSearch {
                candidate_rows,
                is_capped: view.usage_tracker.is_capped(context.to_charge(Weight::ZERO)),
                is_transient_failure: view.has_constraints(context),
                exclusion_version,
                ..VictimSearch::default()
            })
        })
    }

    /// Returns how many slots have been rejected permanently.
    pub(super) fn count_rejections(&self) -> usize {
        self.failure_count + self.predicate.as_ref().map_or(0, |predicate| predicate.failure_count)
    }
}

/// A job that is searching for victims.
pub struct Preemptor<'a> {
    pub view: CycleView<'a>,
    pub context: &'a MatchContext,
    /// The rows where Machine Rank may allow preemption.
    pub rank_eligible_rows: &'a RowSet,
    /// Whether user priority may allow preemption.
    pub may_use_priority: bool,
    pub preemption: &'a mut Preemption,
    pub victim_search: &'a mut VictimSearch,
}

impl Preemptor<'_> {
    pub fn find_best_selection(&mut self) -> Option<Selection> {
        let best = self.preemption.has_partitionable.then(|| self.search_partitionable_slots()).flatten();
        self.search_static_slots(best)
    }

    /// Returns the best selection that uses only capacity that other claims are already releasing.
    pub fn find_best_pending_capacity(&mut self) -> Option<Selection> {
        let pool = self.view.pool;
        if pool.sets.pending_capacity.is_clear() {
            return None;
        }
        let (mut rows, seen_version) = self
            .victim_search
            .pending_rows
            .take()
            .unwrap_or_else(|| (pool.sets.pending_capacity.clone(), pool.claim_changes.latest_version()));
        rows.extend(pool.claim_changes.list_changed_since(seen_version));
        rows.intersect_with(&pool.sets.pending_capacity);
        let mut best = None;
        let mut remaining_rows = RowSet::with_capacity(rows.len());
        for row in rows.ones() {
            if self.is_too_small(row) {
                continue;
            }
            self.victim_search.partitionable.is_score_volatile = false;
            let selection = self.select_on_slot(row, |selector| selector.select_without_victims());
            remaining_rows.set(row, selection.is_some() || self.victim_search.partitionable.is_score_volatile);
            best = self.select_better(best, selection);
        }
        self.victim_search.pending_rows = Some((remaining_rows, pool.claim_changes.latest_version()));
        best
    }

    /// Returns whether the uncommitted resources of `row` are known to be too few, without reading its claims.
    fn is_too_small(&self, row: Row) -> bool {
        let pool = self.view.pool;
        let Some(capacity) = pool.parent_slots[row].capacity() else { return false };
        let demand = pool.layouts.get_layout_id(row).map(|layout| get_demand(pool, self.context, layout));
        let min_amounts = demand.as_ref().and_then(|demand| demand.min_amounts.as_ref());
        min_amounts.is_some_and(|min_amounts| !covers(&capacity.uncommitted, min_amounts))
    }

    pub fn select_better(&self, left: Option<Selection>, right: Option<Selection>) -> Option<Selection> {
        let compare = |left: &Selection, right: &Selection| {
            compare_scored_slots(self.view.pool, (left.score, left.row), (right.score, right.row))
        };
        match (left, right) {
            (Some(left), Some(right)) => Some(std::cmp::max_by(left, right, compare)),
            (left, right) => left.or(right),
        }
    }

    pub fn build_candidate(&mut self, Selection { row, victims, .. }: &Selection) -> Option<PreemptionCandidate> {
        self.with_selector(*row, |selector| {
            let grant = selector.build_grant(&selector.sum_free_resources(victims))?;
            let victims = victims.iter().map(|(position, reason)| (selector.get_allocation(*position).id, *reason));
            Some(PreemptionCandidate { row: *row, grant, victims: victims.collect() })
        })
    }

    /// Selects victims on `row`. May return `None` if the slot's rank key is below `cutoff`.
    pub(super) fn evaluate_slot(&mut self, row: Row, cutoff: Option<RankKey>) -> Option<Selection> {
        let CycleView { pool, policy, .. } = self.view;
        let get_upper_bound = || {
            self.context.get_rank_exprs(&pool.index, policy).get_upper_bound(
                &pool.index,
                self.context.eval_context(),
                row,
            )
        };
        if !pool.sets.occupied.contains(row)
            || cutoff.is_some_and(|cutoff| get_upper_bound() < cutoff)
            || (!pool.sets.partitionable.contains(row) && self.is_protected_static_slot(row))
        {
            return None;
        }
        self.select_on_slot(row, |selector| selector.select(cutoff))
    }

    /// Returns whether the slot's only job is within its submitter's fair share. That is the cheapest failure to detect,
    /// and by far the most common.
    fn is_protected_static_slot(&mut self, row: Row) -> bool {
        self.with_selector(row, |selector| {
            matches!(&selector.get_parent_slot().allocations[..], [only] if only.claim_info.rank == selector.get_machine_rank())
                && !selector.is_fair(&[(0, PreemptionReason::UserPriority)])
        })
    }

    /// Calls `select` unless the job cannot use `row` with any victims, in which case the row stops being a candidate.
    fn select_on_slot(
        &mut self,
        row: Row,
        select: impl FnOnce(&mut VictimSelector) -> Option<Selection>,
    ) -> Option<Selection> {
        let (pool, context) = (self.view.pool, self.context);
        if self.view.find_exclusion(context, row).is_some() {
            self.victim_search.is_transient_failure = true;
        } else if !pool.has_backoff(row, &context.autocluster.ad)
            && (pool.sets.partitionable.contains(row) || context.matches_row(pool, row))
        {
            let (selection, is_mismatch) = self.with_selector(row, |selector| (select(selector), selector.is_mismatch));
            if !is_mismatch {
                return selection;
            }
        }
        self.victim_search.failure_count += 1;
        self.victim_search.candidate_rows.remove(row);
        if should_reapply_prefilter(self.victim_search.failure_count) {
            self.victim_search.candidate_rows.intersect_with(&context.find_candidate_rows(pool));
        }
        None
    }

    #[inline]
    fn with_selector<T>(&mut self, row: Row, callback: impl FnOnce(&mut VictimSelector) -> T) -> T {
        self.context.meter.spend(STEPS_PER_SLOT);
        let Preemption { claim_table, claim_index, priority_attributes, .. } = self.preemption;
        let slot_claims = claim_table.get_slot_claims(self.view, row, claim_index, priority_attributes);
        let demand = slot_claims.layout.map(|layout| get_demand(self.view.pool, self.context, layout));
        let uniform_grant = demand.as_ref().and_then(|demand| demand.uniform_grant.as_ref());
        callback(&mut VictimSelector {
            view: self.view,
            context: self.context,
            preemption: self.preemption,
            victim_search: self.victim_search,
            row,
            slot_claims: &slot_claims,
            demand: demand.as_deref(),
            gained_weight: uniform_grant.map(|(_, weight)| *weight),
            is_mismatch: false,
        })
    }
}
