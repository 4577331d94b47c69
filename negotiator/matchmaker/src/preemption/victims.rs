//! Selects the victims for one job on one slot.

use std::cmp::{Ordering, Reverse};

use kuntur_model::{ClaimStage, PreemptionReason};
use smallvec::SmallVec;

use super::claim_table::{EvictionCost, SlotClaims, sort_for_eviction};
use super::{Preemption, VictimSearch};
use crate::index::{RankKey, Row};
use crate::match_context::MatchContext;
use crate::pool::{Allocation, ParentSlot, Pool, ResourceDemand, ResourceVector, covers};
use crate::resource_grant::ResourceGrant;
use crate::shares::Weight;
use crate::view::CycleView;

/// A position in `SlotClaims::claims`, and the reason that allows the claim's preemption.
pub type VictimRef = (usize, PreemptionReason);
pub type VictimRefs = SmallVec<[VictimRef; 8]>;

/// How good a slot is for one job. Greater is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    has_no_victims: bool,
    budget_violation_count: Reverse<usize>,
    key: RankKey,
    cost: Reverse<EvictionCost>,
}

impl Score {
    /// Returns the minimum rank key with which a slot that needs victims could beat this score.
    pub fn get_rank_cutoff(self) -> Option<RankKey> {
        (self.budget_violation_count.0 == 0).then_some(self.key)
    }
}

/// Orders two slots with their scores. Greater is better.
pub fn compare_scored_slots(pool: &Pool, left: (Score, Row), right: (Score, Row)) -> Ordering {
    left.0.cmp(&right.0).then_with(|| pool.compare_names(right.1, left.1))
}

/// A slot on which the job could run, with the victims that it would evict.
pub struct Selection {
    pub row: Row,
    pub score: Score,
    pub victims: VictimRefs,
}

/// Selects victims for one job on the slot in `row`.
pub struct VictimSelector<'a> {
    pub view: CycleView<'a>,
    pub context: &'a MatchContext,
    pub preemption: &'a mut Preemption,
    pub victim_search: &'a mut VictimSearch,
    pub row: Row,
    pub slot_claims: &'a SlotClaims,
    /// `None` for a static slot, whose `Requirements` the caller checks.
    pub demand: Option<&'a ResourceDemand>,
    pub gained_weight: Option<Weight>,
    /// Whether a clause that reads no resource was found to be false, so that no set of victims can help.
    pub is_mismatch: bool,
}

impl<'a> VictimSelector<'a> {
    pub(super) fn get_parent_slot(&self) -> &'a ParentSlot {
        &self.view.pool.parent_slots[self.row]
    }

    pub(super) fn get_machine_rank(&self) -> f64 {
        self.context.get_machine_rank(self.view.pool, self.row)
    }

    pub(super) fn get_allocation(&self, position: usize) -> &'a Allocation {
        &self.get_parent_slot().allocations[self.slot_claims.claims[position].allocation_index as usize]
    }

    /// Returns a selection that uses only capacity that other claims are already releasing.
    pub fn select_without_victims(&mut self) -> Option<Selection> {
        self.fits(&[], self.slot_claims.get_uncommitted()).then(|| self.score_victims(VictimRefs::new(), None))?
    }

    /// Returns the slot's selection, unless its rank key is below `cutoff`.
    pub fn select(&mut self, cutoff: Option<RankKey>) -> Option<Selection> {
        let is_monotonic = self.demand.is_none_or(|demand| demand.min_amounts.is_some());
        self.victim_search.partitionable.is_score_volatile |=
            self.slot_claims.has_budgets || self.context.affinity_constraints.is_some();
        let victims = if is_monotonic && self.slot_claims.is_sorted && !self.slot_claims.has_budgets {
            self.select_minimal_victims(0..self.slot_claims.claims.len())?
        } else {
            self.select_from_all_eligible()?
        };
        // A slot that needs no victims counts as pending capacity, unless it has a claim that could be one.
        if victims.is_empty() && !self.list_eligible_victims().into_iter().any(|victim| self.is_fair(&[victim])) {
            return None;
        }
        self.score_victims(victims, cutoff)
    }

    /// Handles a `PREEMPTION_RANK` that reads the job, disruption budgets, and `Requirements` of any form.
    fn select_from_all_eligible(&mut self) -> Option<VictimRefs> {
        let mut eligible = self.list_eligible_victims();
        if !eligible.iter().any(|victim| self.is_fair(&[*victim]))
            || !self.fits_resources(&eligible, &self.sum_free_resources(&eligible))
        {
            return None;
        }
        if !self.slot_claims.is_sorted {
            let get_claim = |(position, _): &VictimRef| self.slot_claims.claims[*position];
            sort_for_eviction(self.get_parent_slot(), &mut eligible, get_claim, |victim| {
                self.preemption.priority_attributes.get_preemption_rank(self.view, self.context, self.row, victim)
            });
        }
        let (within_budget, over_budget) = self.split_by_budgets(&eligible);
        let positions = within_budget.iter().chain(&over_budget).map(|(position, _)| *position);
        self.select_minimal_victims(positions.clone().take(within_budget.len()))
            .or_else(|| (!over_budget.is_empty()).then(|| self.select_minimal_victims(positions))?)
    }

    /// Adds the claims at `positions` in order until the job fits, then removes the unneeded ones in reverse order.
    fn select_minimal_victims(&mut self, mut positions: impl Iterator<Item = usize>) -> Option<VictimRefs> {
        let machine_rank = self.get_machine_rank();
        let mut victims = VictimRefs::new();
        let mut free_resources = ResourceVector::from_slice(self.slot_claims.get_uncommitted());
        while !self.fits(&victims, &free_resources) {
            let (position, reason) =
                positions.find_map(|position| self.try_add_victim(&mut victims, position, machine_rank))?;
            self.slot_claims.add_released_resources(position, reason, &mut free_resources);
        }
        for index in (0..victims.len().saturating_sub(1)).rev() {
            let removed = victims.remove(index);
            if !self.fits(&victims, &self.sum_free_resources(&victims)) {
                victims.insert(index, removed);
            }
        }
        self.is_within_rate_limit(&victims).then_some(victims)
    }

    #[inline]
    fn try_add_victim(&mut self, victims: &mut VictimRefs, position: usize, machine_rank: f64) -> Option<VictimRef> {
        let victim = (position, self.find_provisional_reason(position, machine_rank)?);
        victims.push(victim);
        if self.is_fair(victims) && self.satisfies_requirements(victim) && !self.would_lose_affinity(victims) {
            return Some(victim);
        }
        victims.pop();
        None
    }

    fn is_within_rate_limit(&mut self, victims: &[VictimRef]) -> bool {
        if !self.preemption.policy.is_rate_limited() {
            return true;
        }
        let allocations = victims.iter().map(|(position, reason)| (self.get_allocation(*position), *reason));
        let evicted = allocations.filter(|(victim, _)| victim.id.0 < self.preemption.claim_table.first_claim);
        let is_allowed = self.preemption.rate_limiter.allows(evicted);
        if !is_allowed && self.matches_except_bounds() {
            self.victim_search.is_transient_failure = true;
            self.victim_search.is_rate_limited = true;
        }
        is_allowed
    }

    pub(super) fn sum_free_resources(&self, victims: &[VictimRef]) -> ResourceVector {
        let mut free_resources = ResourceVector::from_slice(self.slot_claims.get_uncommitted());
        for (position, reason) in victims {
            self.slot_claims.add_released_resources(*position, *reason, &mut free_resources);
        }
        free_resources
    }

    /// Returns the positions of the `victims` that release their units of caps. A suspended job keeps them.
    pub(super) fn list_leaving_positions<'b>(
        &self,
        victims: &'b [VictimRef],
    ) -> impl Iterator<Item = usize> + Clone + use<'a, 'b> {
        let slot_claims = self.slot_claims;
        let is_leaving = move |(position, reason): &&VictimRef| {
            slot_claims.is_evicted(*position, *reason) && !slot_claims.claims[*position].may_yet_suspend
        };
        victims.iter().filter(is_leaving).map(|(position, _)| *position)
    }

    /// Returns whether the job fits into `free_resources`, which `victims` leave, without exceeding a cap.
    #[inline]
    fn fits(&mut self, victims: &[VictimRef], free_resources: &[i64]) -> bool {
        self.fits_resources(victims, free_resources)
            && (!self.victim_search.is_capped || self.fits_caps(victims, free_resources))
    }

    #[inline]
    fn fits_resources(&self, victims: &[VictimRef], free_resources: &[i64]) -> bool {
        match self.demand.map(|demand| &demand.min_amounts) {
            Some(Some(min_amounts)) => covers(free_resources, min_amounts),
            Some(None) => {
                let matches_ad = |slot: &_| self.context.matches_ad(self.view.pool, self.row, slot);
                let capacity = self.get_parent_slot().capacity().filter(|_| free_resources[0] > 0);
                capacity.is_some_and(|capacity| capacity.with_amounts(free_resources.iter().copied(), matches_ad))
            }
            None => {
                let allocations = self.get_parent_slot().allocations.iter();
                allocations.filter(|allocation| allocation.planned_stage != ClaimStage::Leaving).count()
                    == victims.len()
            }
        }
    }

    fn fits_caps(&mut self, victims: &[VictimRef], free_resources: &[i64]) -> bool {
        let weight = match self.demand.and_then(|demand| demand.uniform_grant.as_ref()) {
            Some((request, weight)) if covers(free_resources, request) => *weight,
            _ => self.build_grant(free_resources).map_or_default(|grant| grant.weight),
        };
        let search = &mut self.victim_search.partitionable;
        if self.view.find_exceeded_cap(self.context, weight, &[]).is_none() {
            search.max_uncapped_weight = search.max_uncapped_weight.max(Some(weight));
            return true;
        }
        search.is_score_volatile = true;
        let leaving = self.list_leaving_positions(victims).map(|position| self.get_allocation(position).to_charge());
        let exceeds_cap = self.view.find_exceeded_cap(self.context, weight, &leaving.collect::<Vec<_>>()).is_some();
        self.victim_search.is_transient_failure |= exceeds_cap;
        !exceeds_cap
    }

    /// Checks the clauses that `fits_resources` skips.
    fn matches_except_bounds(&mut self) -> bool {
        let filter = &self.context.cache.filter;
        self.is_mismatch |= self.demand.is_some_and(|demand| demand.min_amounts.is_some())
            && !filter.matches_except_bounds(&self.view.pool.index, self.context.eval_context(), self.row);
        !self.is_mismatch
    }

    fn score_victims(&mut self, victims: VictimRefs, cutoff: Option<RankKey>) -> Option<Selection> {
        let key = self.compute_key(&self.sum_free_resources(&victims), cutoff)?;
        if !self.matches_except_bounds() {
            return None;
        }
        let violation_count = if self.slot_claims.has_budgets { self.split_by_budgets(&victims).1.len() } else { 0 };
        let allocations = victims.iter().map(|(position, _)| self.get_allocation(*position));
        let score = Score {
            has_no_victims: victims.is_empty(),
            budget_violation_count: Reverse(violation_count),
            key,
            cost: Reverse(self.preemption.claim_table.compute_cost(allocations)),
        };
        Some(Selection { row: self.row, score, victims })
    }

    /// Returns the slot's rank key with `free_resources`, unless it is below `cutoff`.
    fn compute_key(&mut self, free_resources: &[i64], cutoff: Option<RankKey>) -> Option<RankKey> {
        let (pool, row) = (self.view.pool, self.row);
        let eval_context = self.context.eval_context();
        let rank_exprs = self.context.get_rank_exprs(&pool.index, self.view.policy);
        let get_capacity = || pool.parent_slots[row].capacity();
        rank_exprs.compute_key(cutoff, |component, rank, default| {
            if self.demand.is_none() || !rank.reads_resources() {
                return Some(rank.get_rank(&pool.index, eval_context, row, default));
            }
            let evaluate = || {
                let value = get_capacity()?.with_amounts(free_resources.iter().copied(), |slot| {
                    rank.evaluate_rank_on_ad(eval_context, slot, pool.index.get_seed(row), f64::NAN)
                });
                (!eval_context.meter.is_spent()).then_some(value)
            };
            let rank_cache = self.victim_search.rank_caches[component]
                .get_or_insert_with(|| self.preemption.rank_caches.get_or_insert(rank));
            let value = rank_cache.borrow_mut().get_rank(row, get_capacity, free_resources, evaluate)?;
            Some(if value.is_nan() { default } else { value })
        })
    }

    /// Returns what the job is allocated out of `free_resources`, or a whole static slot.
    pub(super) fn build_grant(&self, free_resources: &[i64]) -> Option<ResourceGrant> {
        let (pool, row) = (self.view.pool, self.row);
        let amounts = free_resources.iter().copied();
        let build_grant = |slot: &_| ResourceGrant::new(self.context, pool, row, slot, amounts.clone());
        let grant = match self.get_parent_slot().capacity() {
            Some(capacity) => capacity.with_amounts(amounts.clone(), build_grant),
            None => build_grant(pool.index.get_ad(row)?),
        };
        Some(grant.with_weight(pool, row))
    }
}
