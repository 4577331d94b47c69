//! The preemption rule: frees capacity for a job by evicting other jobs.
//!
//! [`static_search`] and [`partitionable_search`] find the best slot. For each slot that they visit, [`victims`] selects
//! from the [`claim_table`] the victims that [`eligibility`] allows. [`rank_preemption_index`] and [`claim_index`] index
//! the two preemption reasons, and [`rate_limit`] bounds the eviction rate.

mod claim_index;
mod claim_table;
mod dynamic_claims;
mod eligibility;
mod fairness_memo;
mod partitionable_search;
mod priority_attributes;
mod protected_claims;
mod rank_cache;
mod rank_preemption_index;
mod rate_limit;
mod resource_demand;
mod search;
mod static_search;
mod victims;

use std::cell::OnceCell;
use std::rc::Rc;

use kuntur_model::{ClaimId, PendingReason, PreemptionReason};
pub use rank_preemption_index::RankPreemptionIndex;
pub use rate_limit::EvictionHistory;
use rustc_hash::FxHashSet;
pub use search::VictimSearch;

use self::claim_index::RunningClaimIndex;
use self::claim_table::{ClaimTable, EvictionCost};
use self::partitionable_search::PartitionableSearch;
use self::priority_attributes::PriorityAttributes;
use self::rank_cache::RankCaches;
use self::rate_limit::EvictionRateLimiter;
use self::resource_demand::get_min_dynamic_gain;
use self::search::Preemptor;
use crate::Matchmaker;
use crate::index::{RankIndexCache, Row, RowSet};
use crate::match_context::MatchContext;
use crate::policy::PreemptionPolicy;
use crate::pool::Allocation;
use crate::resource_grant::ResourceGrant;
use crate::shares::{AccountId, UsageTracker, UsageTransfer, Weight};
use crate::view::CycleView;

/// A slot on which a job can run, with the victims that it evicts.
pub struct PreemptionCandidate {
    pub row: Row,
    pub grant: ResourceGrant,
    pub victims: Vec<(ClaimId, PreemptionReason)>,
}

/// The preemption state of one cycle.
pub struct Preemption {
    policy: Rc<PreemptionPolicy>,
    claim_table: ClaimTable,
    rank_caches: RankCaches,
    rate_limiter: EvictionRateLimiter,
    priority_attributes: PriorityAttributes,
    claim_index: RunningClaimIndex,
    /// Rank indexes of the static slots, with ties broken by least lost work.
    rank_indexes: RankIndexCache,
    eviction_costs: OnceCell<Rc<[EvictionCost]>>,
    /// The static slots to which this cycle has matched no job. `matched` has the others.
    unmatched: RowSet,
    matched: RowSet,
    has_static: bool,
    has_partitionable: bool,
    /// This cycle's members of preempting gangs. Displacing one would leave the other members' victims without a
    /// preemptor.
    pinned_claims: FxHashSet<ClaimId>,
}

impl Preemption {
    pub fn new(matchmaker: &mut Matchmaker, now: i64) -> Option<Preemption> {
        let policy = matchmaker.policy.preemption.clone()?;
        matchmaker.pool.update_layouts();
        let mut unmatched = matchmaker.pool.sets.advertised.clone();
        unmatched.difference_with(&matchmaker.pool.sets.partitionable);
        Some(Preemption {
            rate_limiter: matchmaker.eviction_history.create_rate_limiter(
                now,
                &policy,
                matchmaker.pool.weight,
                &matchmaker.usage_tracker,
                &matchmaker.queues,
            ),
            priority_attributes: PriorityAttributes::new(&matchmaker.usage_tracker, policy.rank.clone()),
            claim_index: RunningClaimIndex::new(&matchmaker.usage_tracker),
            rank_indexes: RankIndexCache::default(),
            eviction_costs: OnceCell::new(),
            matched: RowSet::with_capacity(unmatched.len()),
            has_static: !unmatched.is_clear(),
            unmatched,
            has_partitionable: !matchmaker.pool.sets.partitionable.is_clear(),
            pinned_claims: FxHashSet::default(),
            claim_table: ClaimTable::new(now, matchmaker.next_claim),
            rank_caches: RankCaches::default(),
            policy,
        })
    }

    pub fn record_match(&mut self, row: Row) {
        if self.unmatched.contains(row) {
            self.unmatched.remove(row);
            self.matched.insert(row);
        }
    }

    pub fn record_eviction(&mut self, row: Row, victim: &Allocation, reason: PreemptionReason) {
        self.rate_limiter.record_eviction(victim, reason);
        self.claim_index.record_eviction(row);
    }

    pub fn pin_claim(&mut self, claim: ClaimId) {
        self.pinned_claims.insert(claim);
    }

    /// Checks a gang's victims together. `usage_tracker` must already include all members and exclude all victims.
    pub fn check_gang_victims<'a>(
        &self,
        usage_tracker: &UsageTracker,
        account: AccountId,
        victims: impl Iterator<Item = (&'a Allocation, PreemptionReason)> + Clone,
    ) -> Result<(), PendingReason> {
        let mut reclaimed = victims.clone().filter(|(_, reason)| *reason == PreemptionReason::UserPriority);
        if !reclaimed.all(|(victim, _)| {
            usage_tracker.is_transfer_fair(account, victim.account, UsageTransfer::default(), self.policy.dead_zone)
        }) {
            return Err(PendingReason::NoCapacity);
        }
        let is_within_rate_limit =
            self.rate_limiter.allows(victims.filter(|(victim, _)| victim.id.0 < self.claim_table.first_claim));
        is_within_rate_limit.ok_or(PendingReason::EvictionsPaused)
    }

    pub fn record_usage_change(&mut self, usage_tracker: &UsageTracker, account: AccountId) {
        self.claim_index.record_usage_change(usage_tracker, account);
    }

    /// Returns false if user priority cannot allow any job of `account` to preempt.
    pub fn may_preempt_by_priority(&self, view: CycleView, account: AccountId) -> bool {
        self.may_gain_by_priority(view, account, view.pool.get_min_weight())
    }

    fn may_gain_by_priority(&self, view: CycleView, account: AccountId, gain: Weight) -> bool {
        self.policy.allows_user_priority() && self.claim_index.may_have_victims(view, account, &self.policy, gain)
    }

    /// Returns false if user priority cannot allow the job of `context` to preempt for `slot_count` slots.
    fn may_use_priority(&self, view: CycleView, context: &MatchContext, slot_count: u32) -> bool {
        let may_gain =
            |weight: Weight| self.may_gain_by_priority(view, context.autocluster.account, weight * slot_count.into());
        !context.autocluster.never_preempts
            && may_gain(view.pool.get_min_weight())
            && (self.has_static || may_gain(get_min_dynamic_gain(view.pool, context)))
    }

    /// Returns false if no preemption reason can apply to the whole gang of `context`, which must have no members yet.
    pub fn may_have_gang_victims(
        &self,
        view: CycleView,
        rank_preemption_index: &RankPreemptionIndex,
        context: &MatchContext,
    ) -> bool {
        self.may_use_priority(view, context, context.autocluster.get_min_members())
            || !rank_preemption_index.get_eligible_slots(view.pool, context).borrow().is_empty()
    }

    /// Returns `EvictionsPaused` if the rate limit may be what keeps the job pending.
    fn get_rate_limit_reason(
        &self,
        view: CycleView,
        context: &MatchContext,
        victim_search: Option<&VictimSearch>,
    ) -> Option<PendingReason> {
        let is_below_fair_share = || self.may_preempt_by_priority(view, context.autocluster.account);
        (victim_search.is_some_and(|victim_search| victim_search.is_rate_limited)
            || (!self.rate_limiter.has_quota() && is_below_fair_share()))
        .then_some(PendingReason::EvictionsPaused)
    }

    pub fn find_candidate(
        &mut self,
        view: CycleView,
        rank_preemption_index: &RankPreemptionIndex,
        context: &MatchContext,
        victim_search: &mut Option<Box<VictimSearch>>,
    ) -> Result<PreemptionCandidate, PendingReason> {
        let pool = view.pool;
        let may_use_priority = self.rate_limiter.has_quota() && self.may_use_priority(view, context, 1);
        if may_use_priority {
            self.claim_index.prepare(view, context, &self.policy, &self.priority_attributes);
        }
        let rank_eligible = rank_preemption_index.get_eligible_slots(pool, context);
        let rank_eligible = rank_eligible.borrow();
        if !may_use_priority && let Some(reason) = rank_eligible.get_cached_failure(pool, context) {
            return Err(self.get_rate_limit_reason(view, context, victim_search.as_deref()).unwrap_or(reason));
        }
        let victim_search = VictimSearch::resume(victim_search, view, context);
        if may_use_priority && victim_search.predicate.is_none() {
            victim_search.predicate = Some(self.claim_index.compile_predicate(
                self.priority_attributes.build_job_ad(view, context),
                context,
                &self.policy,
            ));
            victim_search.static_slots.cursor = None;
            victim_search.partitionable = PartitionableSearch::default();
        }
        let mut preemptor = Preemptor {
            view,
            context,
            rank_eligible_rows: &rank_eligible.rows,
            may_use_priority,
            preemption: self,
            victim_search,
        };
        let Some(best) = preemptor.find_best_selection() else {
            let reason = victim_search
                .priority_conflict_slot
                .as_ref()
                .map_or(PendingReason::NoCapacity, |slot| PendingReason::PriorityAgainstRank(slot.to_string()));
            context.cache.no_victims.replace(
                (!victim_search.is_transient_failure).then(|| (pool.claim_changes.latest_version(), reason.clone())),
            );
            return Err(self.get_rate_limit_reason(view, context, Some(victim_search)).unwrap_or(reason));
        };
        // Capacity that other jobs' victims are already releasing is preferred to any new eviction.
        let pending = preemptor.find_best_pending_capacity();
        let best = preemptor.select_better(Some(best), pending);
        best.and_then(|best| preemptor.build_candidate(&best)).ok_or(PendingReason::NoCapacity)
    }

    /// Like `find_candidate`, but a gang member may also use capacity left over from another member's victim.
    pub fn find_candidate_for_member(
        &mut self,
        view: CycleView,
        rank_preemption_index: &RankPreemptionIndex,
        context: &MatchContext,
        victim_search: &mut Option<Box<VictimSearch>>,
    ) -> Result<PreemptionCandidate, PendingReason> {
        self.find_candidate(view, rank_preemption_index, context, victim_search).or_else(|pending_reason| {
            let (rank_eligible_rows, victim_search) =
                (&RowSet::new(), VictimSearch::resume(victim_search, view, context));
            let mut preemptor = Preemptor {
                view,
                context,
                rank_eligible_rows,
                may_use_priority: false,
                preemption: self,
                victim_search,
            };
            let pending = preemptor.find_best_pending_capacity();
            pending.and_then(|pending| preemptor.build_candidate(&pending)).ok_or(pending_reason)
        })
    }
}
