//! Decides which claims on a slot a job may preempt.

use kuntur_model::{ClaimStage, PreemptionReason};
use rustc_hash::FxHashMap;

use super::claim_table::Claim;
use super::victims::{VictimRef, VictimRefs, VictimSelector};
use crate::resource_grant::ResourceGrant;
use crate::shares::{UsageTransfer, Weight};

impl VictimSelector<'_> {
    /// Returns the reason for which the claim at `position` may be preempted. `UserPriority` is provisional until
    /// `satisfies_requirements` confirms it, which costs more than most checks that reject a victim.
    #[inline]
    pub(super) fn find_provisional_reason(&mut self, position: usize, machine_rank: f64) -> Option<PreemptionReason> {
        let claim = &self.slot_claims.claims[position];
        let is_restricted = self.context.autocluster.never_preempts || !self.preemption.pinned_claims.is_empty();
        if machine_rank < claim.machine_rank || (is_restricted && self.is_pinned(position)) {
            return None;
        }
        if machine_rank > claim.machine_rank {
            return self.respects_job_priority(position).then_some(PreemptionReason::MachineRank);
        }
        let predicate = self.victim_search.predicate.as_ref()?;
        predicate.rows().contains(claim.priority_row? as usize).then_some(PreemptionReason::UserPriority)
    }

    /// Returns false if the victim needs `PREEMPTION_REQUIREMENTS` to be true and it is not.
    pub(super) fn satisfies_requirements(&mut self, (position, reason): VictimRef) -> bool {
        let priority_row = self.slot_claims.claims[position].priority_row;
        reason == PreemptionReason::MachineRank
            || self.victim_search.predicate.as_mut().zip(priority_row).is_some_and(|(predicate, row)| {
                self.preemption.claim_index.permits_preemption(predicate, self.context, row as usize)
            })
    }

    /// Returns all claims that have a preemption reason.
    pub(super) fn list_eligible_victims(&mut self) -> VictimRefs {
        let machine_rank = self.get_machine_rank();
        let positions = 0..self.slot_claims.claims.len();
        let check_claim = |position| {
            let victim = (position, self.find_provisional_reason(position, machine_rank)?);
            self.satisfies_requirements(victim).then_some(victim)
        };
        positions.filter_map(check_claim).collect()
    }

    /// Returns whether the claim is a member of a preempting gang, or the job may displace only this cycle's matches.
    fn is_pinned(&mut self, position: usize) -> bool {
        let allocation = self.get_allocation(position);
        let is_new = allocation.id.0 >= self.preemption.claim_table.first_claim;
        let is_just_planned = is_new && allocation.claim_info.stage == ClaimStage::Running;
        let is_pinned = self.preemption.pinned_claims.contains(&allocation.id)
            || (self.context.autocluster.never_preempts && !is_just_planned);
        self.victim_search.is_transient_failure |= is_pinned && is_new;
        is_pinned
    }

    /// Returns false if preempting the claim would evict a job of the same submitter with a higher or unknown job
    /// priority. This includes the victims that would be inherited from a waiting claim.
    fn respects_job_priority(&mut self, position: usize) -> bool {
        let autocluster = &self.context.autocluster;
        let claim = &self.slot_claims.claims[position];
        if claim.account != autocluster.account && !claim.has_victims {
            return true;
        }
        let parent_slot = self.get_parent_slot();
        let allocation = self.get_allocation(position);
        let inherited_victims =
            allocation.claim_info.victims.iter().filter_map(|(id, _)| parent_slot.get_allocation(*id));
        let running_victims = inherited_victims.filter(|victim| victim.claim_info.stage == ClaimStage::Running);
        let Some(own_job) = [allocation].into_iter().chain(running_victims).find(|affected| {
            affected.account == autocluster.account
                && affected.claim_info.job_priority.is_none_or(|priority| priority > autocluster.priority)
        }) else {
            return true;
        };
        if own_job.claim_info.job_priority.is_some()
            && self.victim_search.priority_conflict_slot.as_ref().is_none_or(|first| parent_slot.name < *first)
            && let Some(empty_slot_ad) = parent_slot.empty_slot_ad()
            && self.context.matches_ad(self.view.pool, self.row, empty_slot_ad)
        {
            self.victim_search.priority_conflict_slot = Some(parent_slot.name.clone());
        }
        false
    }

    /// Returns whether every submitter that is preempted by user priority keeps its floor and could not reverse the
    /// preemption. That must already hold without the last of `victims`.
    #[inline]
    pub(super) fn is_fair(&mut self, victims: &[VictimRef]) -> bool {
        let claims = &self.slot_claims.claims;
        let Some((last_position, _)) = victims.last() else { return true };
        let has_groups = self.view.usage_tracker.has_groups();
        for (position, reason) in victims {
            let claim = &claims[*position];
            // Without groups, a victim changes only its own submitter's loss.
            if *reason == PreemptionReason::UserPriority
                && (has_groups || claim.account == claims[*last_position].account)
            {
                let is_fair = self.is_fair_to(claim, victims);
                if !is_fair || !has_groups {
                    return is_fair;
                }
            }
        }
        true
    }

    #[inline]
    fn is_fair_to(&mut self, claim: &Claim, victims: &[VictimRef]) -> bool {
        let slot_claims = self.slot_claims;
        let usage_tracker = self.view.usage_tracker;
        let preemptor = self.context.autocluster.account;
        let losses = self.list_leaving_positions(victims).map(|position| {
            let victim = &slot_claims.claims[position];
            (victim.account, victim.lost_weight)
        });
        let transfer = UsageTransfer::new(usage_tracker, preemptor, self.get_gained_weight(), claim.account, losses);
        let dead_zone = self.preemption.policy.dead_zone;
        let check_transfer = || usage_tracker.is_transfer_fair(preemptor, claim.account, transfer, dead_zone);
        let is_static = slot_claims.layout.is_none();
        let is_fair = if is_static {
            check_transfer()
        } else {
            self.victim_search.partitionable.fairness_memo.check(claim.account, transfer, check_transfer)
        };
        self.victim_search.is_transient_failure |= !is_fair;
        if is_static && !is_fair {
            let charge = self.get_parent_slot().allocations[claim.allocation_index as usize].to_charge();
            self.preemption.claim_index.record_unfair_preemption(
                self.view,
                self.context,
                &self.preemption.policy,
                charge,
            );
        }
        is_fair
    }

    /// Returns the weight that the job would gain on this slot.
    #[inline]
    fn get_gained_weight(&mut self) -> Weight {
        let compute_weight = || {
            ResourceGrant::for_empty_slot(self.context, self.view.pool, self.row).map_or_default(|grant| grant.weight)
        };
        *self.gained_weight.get_or_insert_with(compute_weight)
    }

    pub(super) fn would_lose_affinity(&self, victims: &[VictimRef]) -> bool {
        let allocations = victims.iter().map(|(position, _)| self.get_allocation(*position));
        let constraints = self.context.affinity_constraints.as_ref();
        constraints.is_some_and(|constraints| constraints.would_lose_affinity(self.row, allocations))
    }

    /// Partitions `victims` into those that can be evicted, in order, without violating a disruption budget, and the
    /// rest.
    pub(super) fn split_by_budgets(&self, victims: &[VictimRef]) -> (VictimRefs, VictimRefs) {
        let mut disruption_counts = FxHashMap::<_, i64>::default();
        victims.iter().copied().partition(|(position, _)| {
            let victim = self.get_allocation(*position);
            let budget = victim.claim_info.disruption_budget.as_ref();
            budget.filter(|_| victim.planned_stage == ClaimStage::Running).is_none_or(|budget| {
                let disruption_count = disruption_counts.entry((victim.account, &budget.name)).or_default();
                *disruption_count += 1;
                let running_count = self.view.usage_tracker.count_running_under_budget(victim.account, &budget.name);
                running_count - *disruption_count >= budget.min_running.into()
            })
        })
    }
}
