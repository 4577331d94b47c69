//! A static or partitionable slot, with the claims and open matches on it.

use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::{Ad, Context, Expr, Reads};
use kuntur_model::{ClaimId, ClaimInfo, ClaimStage, PreemptionReason, Refusal, attr};
use smallvec::{SmallVec, smallvec};

use super::capacity::SlotCapacity;
use crate::shares::{AccountId, Charge, UsageTracker, Weight};

pub struct ParentSlot {
    pub name: Rc<str>,
    /// `None` if the slot has claims but no ad.
    pub info: Option<SlotInfo>,
    pub allocations: Vec<Allocation>,
    /// The lowest Machine Rank of the active allocations.
    pub lowest_rank: f64,
    pub backoffs: Vec<MatchBackoff>,
}

pub struct SlotInfo {
    pub advertised: Arc<Ad>,
    /// The attributes that the slot will gain if its startd's pending probes succeed.
    pub probed_attributes: Option<Arc<Ad>>,
    /// Whether its state accepts a job without preemption.
    pub unclaimed: bool,
    /// Whether its state accepts jobs at all.
    pub in_service: bool,
    /// The weight of the empty slot. `min_weight` is the least that a job on it is charged.
    pub weight: Weight,
    pub min_weight: Weight,
    /// `None` for a static slot.
    pub capacity: Option<Box<SlotCapacity>>,
}

#[derive(Clone)]
pub struct Allocation {
    pub id: ClaimId,
    pub account: AccountId,
    /// The slot whose ad describes the claim. `None` for an open match, which no ad accounts for yet.
    pub slot_name: Option<Box<str>>,
    pub claim_info: ClaimInfo,
    /// The stage after the open matches take effect.
    pub planned_stage: ClaimStage,
}

/// An autocluster that the startd rejected, and that is not matched to this slot again before `until`.
pub struct MatchBackoff {
    pub job: Arc<Ad>,
    /// A change to one of these slot attributes ends the back-off early.
    pub reads: Reads,
    pub until: i64,
    pub reason: Refusal,
}

impl Allocation {
    pub fn to_charge(&self) -> Charge<'_> {
        Charge {
            account: self.account,
            weight: Weight::from_f64(self.claim_info.weight),
            limits: &self.claim_info.limits,
        }
    }

    /// Returns how many running jobs end if this allocation is evicted.
    pub fn get_gang_size(&self) -> u32 {
        self.claim_info.placement.gang_size.filter(|_| self.slot_name.is_some()).unwrap_or(1)
    }

    /// Returns whether this allocation or one of its victims is in `ids`.
    pub fn involves(&self, ids: &[ClaimId]) -> bool {
        ids.contains(&self.id) || self.claim_info.victims.iter().any(|(victim, _)| ids.contains(victim))
    }

    pub fn is_active(&self) -> bool {
        matches!(self.planned_stage, ClaimStage::Running | ClaimStage::Waiting)
    }
}

/// Evaluates the slot's `SlotWeight`, or else `default`. A negative or non-numeric result counts as 1.
pub fn compute_slot_weight(slot: &Ad, default: &Expr) -> Weight {
    let weight = Context::new(slot).evaluate(slot.get(&*attr::SLOT_WEIGHT).unwrap_or(default)).as_number();
    Weight::from_f64(weight.filter(|weight| *weight >= 0.0).unwrap_or(1.0))
}

impl ParentSlot {
    pub fn new(name: Rc<str>) -> ParentSlot {
        ParentSlot { name, info: None, allocations: Vec::new(), lowest_rank: f64::INFINITY, backoffs: Vec::new() }
    }

    pub fn capacity(&self) -> Option<&SlotCapacity> {
        self.info.as_ref()?.capacity.as_deref()
    }

    /// Returns the slot's ad as it would be without allocations.
    pub fn empty_slot_ad(&self) -> Option<&Ad> {
        self.info
            .as_ref()
            .map(|info| info.capacity.as_ref().map_or(&*info.advertised, |capacity| &capacity.empty_slot_ad))
    }

    pub fn add_allocation(&mut self, allocation: Allocation) {
        // Doubling the capacity would leave a third of a large pool's allocation memory unused.
        if self.allocations.len() == self.allocations.capacity() {
            self.allocations.reserve_exact(self.allocations.len() / 4 + 1);
        }
        self.allocations.push(allocation);
    }

    pub fn get_allocation(&self, id: ClaimId) -> Option<&Allocation> {
        self.allocations.iter().find(|allocation| allocation.id == id)
    }

    /// Returns the stage that a running job enters when it is preempted here for `reason`.
    pub fn get_victim_stage(&self, reason: PreemptionReason) -> ClaimStage {
        let suspends =
            reason == PreemptionReason::MachineRank && self.capacity().is_some_and(|capacity| capacity.suspends);
        if suspends { ClaimStage::Suspended } else { ClaimStage::Leaving }
    }

    /// Returns whether the waiting `victim` may be suspended instead of evicted. It can start before the startd learns
    /// of the preemption, and then keeps its units.
    pub fn may_yet_suspend(&self, victim: &Allocation) -> bool {
        victim.claim_info.stage == ClaimStage::Waiting
            && self.get_victim_stage(PreemptionReason::MachineRank) == ClaimStage::Suspended
    }

    pub fn is_in_service(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.in_service)
    }

    /// Returns whether slot selection may place a job here.
    pub fn is_free(&self) -> bool {
        let has_capacity = |info: &SlotInfo| {
            info.capacity.as_ref().map_or(self.allocations.is_empty(), |capacity| capacity.has_free_core())
        };
        self.info.as_ref().is_some_and(|info| info.unclaimed && has_capacity(info))
    }

    /// Returns whether preemption may find victims here.
    pub fn is_occupied(&self) -> bool {
        self.is_in_service() && self.lowest_rank < f64::INFINITY
    }

    /// Returns whether leaving claims will free capacity that is not committed to another job.
    pub fn has_pending_capacity(&self) -> bool {
        let all_leaving = || {
            !self.allocations.is_empty()
                && self.allocations.iter().all(|allocation| allocation.planned_stage == ClaimStage::Leaving)
        };
        let is_freeing = |info: &SlotInfo| {
            info.capacity.as_ref().map_or_else(all_leaving, |capacity| capacity.has_pending_capacity())
        };
        self.info.as_ref().is_some_and(|info| info.in_service && is_freeing(info))
    }

    /// Recomputes all state that is derived from the slot's ad and its allocations.
    pub fn recompute(&mut self, default_weight: &Expr) {
        for allocation in &mut self.allocations {
            allocation.planned_stage = allocation.claim_info.stage;
        }
        let open_matches = self.allocations.iter().filter(|allocation| allocation.slot_name.is_none());
        let victims: SmallVec<[_; 32]> =
            open_matches.flat_map(|open_match| &open_match.claim_info.victims).copied().collect();
        for (id, reason) in victims {
            let victim_stage = self.get_victim_stage(reason);
            if let Some(victim) =
                self.allocations.iter_mut().find(|allocation| allocation.id == id && allocation.is_active())
            {
                victim.planned_stage =
                    if victim.planned_stage == ClaimStage::Waiting { ClaimStage::Leaving } else { victim_stage };
            }
        }
        let ranks = self
            .allocations
            .iter()
            .filter(|allocation| allocation.is_active())
            .map(|allocation| allocation.claim_info.rank);
        self.lowest_rank = ranks.map(|rank| rank.min(f64::MAX)).fold(f64::INFINITY, f64::min);
        if let Some(SlotInfo { capacity: Some(capacity), weight, .. }) = &mut self.info {
            capacity.recompute(&self.allocations);
            *weight = compute_slot_weight(&capacity.empty_slot_ad, default_weight);
        }
    }

    /// Returns `id` and its victims, before and after `replacement` takes its place.
    pub fn list_changed_ids(&self, id: ClaimId, replacement: Option<&Allocation>) -> SmallVec<[ClaimId; 8]> {
        let mut ids = smallvec![id];
        for allocation in self.get_allocation(id).into_iter().chain(replacement) {
            ids.extend(allocation.claim_info.victims.iter().map(|(victim, _)| *victim));
        }
        ids
    }

    /// Adds `allocation` to `usage_tracker` if `sign` is 1, and removes it if `sign` is -1.
    pub fn apply_usage_delta(&self, allocation: &Allocation, usage_tracker: &mut UsageTracker, sign: i64) {
        usage_tracker.apply_claim_delta(allocation.account, &allocation.claim_info, allocation.planned_stage, sign);
        if allocation.planned_stage == ClaimStage::Waiting {
            let victims = allocation.claim_info.victims.iter().filter_map(|(id, _)| self.get_allocation(*id));
            let leaving: SmallVec<[_; 4]> = victims
                .filter(|victim| victim.planned_stage == ClaimStage::Leaving && !self.may_yet_suspend(victim))
                .map(Allocation::to_charge)
                .collect();
            usage_tracker.apply_credit_delta(allocation.to_charge(), &leaving, sign);
        }
    }
}
