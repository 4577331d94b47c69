//! Each slot's active claims in eviction order, in a compact form that all searches of a cycle share.

use std::cmp::Reverse;
use std::rc::Rc;

use kuntur_model::{ClaimStage, PreemptionReason};

use super::claim_index::RunningClaimIndex;
use super::priority_attributes::PriorityAttributes;
use crate::index::{Row, Version, to_ordinal};
use crate::pool::{Allocation, LayoutId, ParentSlot};
use crate::shares::{AccountId, Weight};
use crate::view::CycleView;

/// The number of running jobs that an eviction ends, and the work that they lose.
pub type EvictionCost = (usize, Weight);

#[derive(Clone, Copy)]
pub struct Claim {
    /// The index in `ParentSlot::allocations`.
    pub allocation_index: u32,
    /// Its row in the `RunningClaimIndex`, if user priority may preempt it.
    pub priority_row: Option<u32>,
    pub account: AccountId,
    pub machine_rank: f64,
    /// The usage that its submitter loses, which for a gang member is that of the whole gang.
    pub lost_weight: Weight,
    /// Whether it is a match of this cycle or a waiting claim. Displacing those loses no work.
    pub is_costless: bool,
    pub has_victims: bool,
    pub may_yet_suspend: bool,
}

pub struct SlotClaims {
    pub claims: Vec<Claim>,
    /// The slot's uncommitted resources, followed by the resources of each claim. Empty for a static slot.
    amounts: Vec<i64>,
    resource_count: usize,
    /// `None` for a static slot.
    pub layout: Option<LayoutId>,
    /// False if `PREEMPTION_RANK` reads the job, so that each search must sort `claims` itself.
    pub is_sorted: bool,
    pub has_budgets: bool,
    /// Whether victims of Machine Rank are suspended instead of evicted.
    suspends: bool,
    /// The slot's version, and whether the `RunningClaimIndex` was built.
    version: (Version, bool),
}

impl SlotClaims {
    pub fn get_uncommitted(&self) -> &[i64] {
        &self.amounts[..self.resource_count]
    }

    /// Returns whether preempting the claim at `position` ends it. A suspended job releases only its cores.
    pub fn is_evicted(&self, position: usize, reason: PreemptionReason) -> bool {
        !self.suspends || reason != PreemptionReason::MachineRank || self.claims[position].is_costless
    }

    pub fn add_released_resources(&self, position: usize, reason: PreemptionReason, free_resources: &mut [i64]) {
        let released_count = if self.is_evicted(position, reason) { self.resource_count } else { 1 };
        let released = &self.amounts[(position + 1) * self.resource_count..];
        for (free, amount) in free_resources.iter_mut().zip(released).take(released_count) {
            *free = free.saturating_add(*amount);
        }
    }
}

/// Entries are built on first use, and rebuilt when their slots have changed.
pub struct ClaimTable {
    now: i64,
    /// Claims from this id on are this cycle's matches.
    pub first_claim: u64,
    slots: Vec<Option<Rc<SlotClaims>>>,
}

impl ClaimTable {
    pub fn new(now: i64, first_claim: u64) -> ClaimTable {
        ClaimTable { now, first_claim, slots: Vec::new() }
    }

    pub fn get_slot_claims(
        &mut self,
        view: CycleView,
        row: Row,
        claim_index: &RunningClaimIndex,
        priority_attributes: &PriorityAttributes,
    ) -> Rc<SlotClaims> {
        let version = (view.pool.claim_changes.get_version(row), claim_index.is_built());
        match self.slots.get(row) {
            Some(Some(slot_claims)) if slot_claims.version == version => return slot_claims.clone(),
            Some(_) => {}
            None => self.slots.resize(view.pool.parent_slots.len(), None),
        }
        let slot_claims = Rc::new(self.build_slot_claims(view, row, version, claim_index, priority_attributes));
        self.slots[row].insert(slot_claims).clone()
    }

    fn build_slot_claims(
        &self,
        view: CycleView,
        row: Row,
        version: (Version, bool),
        claim_index: &RunningClaimIndex,
        priority_attributes: &PriorityAttributes,
    ) -> SlotClaims {
        let parent_slot = &view.pool.parent_slots[row];
        let mut claims = Vec::with_capacity(parent_slot.allocations.len());
        let mut has_budgets = false;
        for (allocation, allocation_index) in parent_slot.allocations.iter().zip(0..) {
            if allocation.is_active() {
                has_budgets |= allocation.claim_info.disruption_budget.is_some();
                claims.push(Claim {
                    allocation_index,
                    priority_row: claim_index.find_claim_row(row, allocation),
                    account: allocation.account,
                    machine_rank: allocation.claim_info.rank,
                    lost_weight: allocation.to_charge().weight * allocation.get_gang_size().into(),
                    is_costless: self.is_costless(allocation),
                    has_victims: !allocation.claim_info.victims.is_empty(),
                    may_yet_suspend: parent_slot.may_yet_suspend(allocation),
                });
            }
        }
        let mut is_sorted = true;
        sort_for_eviction(
            parent_slot,
            &mut claims,
            |claim| *claim,
            |victim| {
                let rank = priority_attributes.get_shared_rank(view, row, victim, self.now);
                is_sorted &= rank.is_some();
                rank.flatten()
            },
        );

        let mut amounts = Vec::new();
        let mut resource_count = 0;
        if let Some(capacity) = parent_slot.capacity() {
            resource_count = capacity.uncommitted.len();
            amounts.resize((claims.len() + 1) * resource_count, 0);
            amounts[..resource_count].copy_from_slice(&capacity.uncommitted);
            for (claim, claim_amounts) in claims.iter().zip(amounts.chunks_mut(resource_count).skip(1)) {
                capacity.add_resources(&parent_slot.allocations[claim.allocation_index as usize], claim_amounts);
            }
        }
        SlotClaims {
            claims,
            amounts,
            resource_count,
            layout: view.pool.layouts.get_layout_id(row),
            is_sorted,
            has_budgets,
            suspends: parent_slot.get_victim_stage(PreemptionReason::MachineRank) == ClaimStage::Suspended,
            version,
        }
    }

    fn is_costless(&self, allocation: &Allocation) -> bool {
        allocation.id.0 >= self.first_claim || allocation.claim_info.stage == ClaimStage::Waiting
    }

    pub fn compute_cost<'a>(&self, victims: impl Iterator<Item = &'a Allocation>) -> EvictionCost {
        let mut cost = EvictionCost::default();
        for victim in victims.filter(|victim| !self.is_costless(victim)) {
            let job_count = victim.get_gang_size();
            let seconds = self.now.saturating_sub(victim.claim_info.started).clamp(0, i32::MAX.into());
            cost.0 += job_count as usize;
            cost.1 += victim.to_charge().weight * (seconds * i64::from(job_count));
        }
        cost
    }
}

/// Sorts `items` into eviction order: the claims that lose no work first, by ascending Machine Rank; then the others by
/// descending `PREEMPTION_RANK`, and newest first.
pub fn sort_for_eviction<T>(
    parent_slot: &ParentSlot,
    items: &mut [T],
    get_claim: impl Fn(&T) -> Claim,
    mut get_preemption_rank: impl FnMut(&Allocation) -> Option<f64>,
) {
    items.sort_by_cached_key(|item| {
        let claim = get_claim(item);
        let victim = &parent_slot.allocations[claim.allocation_index as usize];
        let rank = if claim.is_costless { Some(-claim.machine_rank) } else { get_preemption_rank(victim) };
        let rank_and_start = Reverse((rank.map(to_ordinal), victim.claim_info.started));
        (!claim.is_costless, rank_and_start, &victim.slot_name, Reverse(victim.id))
    });
}
