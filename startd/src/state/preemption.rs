//! Allocates resources to claims. A match creates a waiting claim, which is bound to a slot once its victims have left.

use std::time::Duration;

use kuntur_model::{ClaimId, ClaimStage, JobId, Now, PreemptionReason, Refusal};
use kuntur_protocol::messages::{ClaimEnd, Match};

use super::Startd;
use super::accounting::{CORES_INDEX, fits_within};
use super::claim::{Claim, get_job_priority};
use super::slot::SlotKind;

/// A claim that a match preempts, and the stage that it moves to.
struct Victim {
    id: ClaimId,
    preemption_reason: PreemptionReason,
    next_stage: ClaimStage,
}

impl Startd {
    /// Creates a claim for `matched`. On error, returns the reason and changes nothing.
    pub(super) fn accept_match(&mut self, matched: Match, now: Now) -> Result<(), Refusal> {
        let (claim, victims) = self.evaluate_match(matched, now)?;
        let id = claim.record.id;
        let parent_slot = claim.record.parent_slot.clone();
        let (waiting, started): (Vec<_>, Vec<_>) =
            victims.into_iter().partition(|victim| self.get_stage(victim.id) == Some(ClaimStage::Waiting));
        for victim in waiting {
            self.remove_claim(victim.id, |_| ClaimEnd::Withdrawn, now);
        }
        for victim in started {
            self.claims.update(victim.id, |claim| claim.preempted_by = Some((id, victim.preemption_reason)));
            self.set_stage(victim.id, victim.next_stage, now);
        }
        self.slots.reserve(&claim);
        self.connect_to_schedd(&claim.record.schedd);
        self.claims.insert(claim);
        self.record_update(|updates| updates.record_new_claim(id));
        self.reconcile_slot(&parent_slot, now);
        Ok(())
    }

    fn evaluate_match(&self, matched: Match, now: Now) -> Result<(Claim, Vec<Victim>), Refusal> {
        let slot = self.slots.get(&matched.slot).ok_or_else(|| format!("there is no slot {:?}", matched.slot))?;
        if let Some(reason) = self.get_unavailable_reason() {
            return Err(reason.into());
        }
        let rank = self.slots.evaluate_rank(&matched.slot, &matched.job, now);
        let victims = self.resolve_victims(&matched, rank, now)?;
        let mut accounting = slot.accounting.clone();
        for Victim { id, next_stage, .. } in &victims {
            let claim = &self.claims[*id];
            accounting.remove_claim(*id, &claim.allocation.amounts, claim.stage());
            accounting.add_claim(*id, &claim.allocation.amounts, *next_stage);
        }
        let available = if matched.waits { accounting.uncommitted } else { accounting.get_free() };
        let (allocation, name) = self.slots.plan_allocation(&matched.slot, &available, &matched.job, now)?;

        let mut claim = Claim::new(matched, allocation, name, now);
        // The schedd also checks this, but only after the victims have been evicted.
        if !victims.is_empty() && !self.slots.meets_job_requirements(&claim, now) {
            return Err(format!("the job's Requirements would be false on {}", claim.parent_slot()).into());
        }
        claim.update_job_info(rank, now);
        let started = || victims.iter().filter(|victim| self.get_stage(victim.id) != Some(ClaimStage::Waiting));
        claim.has_signalled_victim = started().any(|victim| self.claims[victim.id].was_signalled);
        claim.record.info.victims = started().map(|victim| (victim.id, victim.preemption_reason)).collect();
        claim.record.info.resources = self.slots.list_allocated_resources(&claim.allocation).into();
        claim.record.info.weight = self.slots.check_claim(&claim, now)?;
        Ok((claim, victims))
    }

    fn resolve_victims(&self, matched: &Match, rank: f64, now: Now) -> Result<Vec<Victim>, String> {
        let mut listed: Vec<_> = matched.victims.iter().copied().filter(|_| matched.waits).collect();
        listed.sort_by_key(|(id, _)| *id);
        listed.dedup_by_key(|(id, _)| *id);
        let suspends = self.slots[matched.slot.as_str()].policy.suspends_victims;
        let mut victims = Vec::new();
        for (id, preemption_reason) in listed {
            let Some(claim) = self.claims.get(id).filter(|claim| claim.parent_slot() == matched.slot) else { continue };
            let next_stage = match claim.stage() {
                stage @ (ClaimStage::Leaving | ClaimStage::Suspended) => stage,
                _ if !is_preemption_allowed(matched, rank, claim, preemption_reason, now) => {
                    return Err(format!("the job may not preempt the current job on {}", claim.slot()));
                }
                // A run that is already being evicted cannot be suspended, so its cores stay in use until it exits.
                ClaimStage::Running if claim.run().is_some_and(|run| run.eviction.is_some()) => ClaimStage::Leaving,
                ClaimStage::Running if suspends && preemption_reason == PreemptionReason::MachineRank => {
                    ClaimStage::Suspended
                }
                _ => ClaimStage::Leaving,
            };
            victims.push(Victim { id, preemption_reason, next_stage });
        }
        Ok(victims)
    }

    pub(super) fn handle_renew(&mut self, id: ClaimId, job: JobId, ticket: String, valid_for: Duration, now: Now) {
        let Some(claim) = self.get_waiting_claim(id) else { return };
        let has_new_job = claim.record.job != Some(job);
        let was_tentative = claim.is_tentative;
        for (victim, _) in claim.record.info.victims.clone().into_iter().filter(|_| was_tentative) {
            self.claims.update(victim, Claim::request_policy_evaluation);
        }
        self.claims.update(id, |claim| {
            claim.record.job = Some(job);
            claim.renew_ticket(ticket, now.monotonic.saturating_add(valid_for), &mut self.effects);
        });
        if has_new_job {
            self.record_update(|updates| updates.record_claim_change(id));
        }
    }

    pub(super) fn handle_withdraw(&mut self, id: ClaimId, only_if_no_victim_signalled: bool, now: Now) {
        if self.get_waiting_claim(id).is_some_and(|claim| !(only_if_no_victim_signalled && claim.has_signalled_victim))
        {
            self.end_claim(id, |_| ClaimEnd::Withdrawn, now);
        }
    }

    /// Returns the claim if it is waiting for resources or for its gang.
    fn get_waiting_claim(&self, id: ClaimId) -> Option<&Claim> {
        self.claims.get(id).filter(|claim| claim.stage() == ClaimStage::Waiting || claim.is_waiting_for_gang())
    }

    /// Performs all stage transitions that have become possible on a static or partitionable slot.
    pub(super) fn reconcile_slot(&mut self, parent_slot: &str, now: Now) {
        self.restore_unneeded_victims(parent_slot, now);
        self.resume_suspended_claims(parent_slot, now);
        for id in self.list_claims_in_stage(parent_slot, ClaimStage::Waiting) {
            self.bind_claim(id, now);
        }
        if matches!(self.slots[parent_slot].kind, SlotKind::Static) {
            let waiting =
                self.list_claims_in_stage(parent_slot, ClaimStage::Waiting).first().map(|id| &self.claims[*id]);
            self.slots.get_mut(parent_slot).publish_preemptor(waiting);
        }
        self.publish_slot_availability(parent_slot, now);
    }

    /// Returns victims to `Running` if no waiting claim needs their resources any more.
    fn restore_unneeded_victims(&mut self, parent_slot: &str, now: Now) {
        for id in self.list_claims_in_stage(parent_slot, ClaimStage::Leaving) {
            let waiting_claims = self.list_claims_in_stage(parent_slot, ClaimStage::Waiting);
            if waiting_claims.iter().any(|waiting| self.claims[*waiting].has_victim(id))
                || self.must_release(&self.claims[id])
            {
                continue;
            }
            let Some(blocking) = self.find_blocking_claims(id, waiting_claims) else { continue };
            for waiting in blocking {
                self.remove_claim(waiting, |_| ClaimEnd::Withdrawn, now);
            }
            self.unlink_victim(id);
            self.set_stage(id, ClaimStage::Running, now);
        }
    }

    /// Returns the waiting claims that must end for `victim` to keep its resources, newest first, or `None` if that is
    /// impossible. Only claims without victims qualify, because they have no right to preempt.
    fn find_blocking_claims(&self, victim: ClaimId, mut waiting_claims: Vec<ClaimId>) -> Option<Vec<ClaimId>> {
        let victim = &self.claims[victim];
        let mut accounting = self.slots[victim.parent_slot()].accounting.clone();
        let mut blocking = Vec::new();
        waiting_claims
            .retain(|id| self.claims[*id].record.info.victims.is_empty() && !self.claims[*id].has_signalled_victim);
        while !fits_within(&victim.allocation.amounts, &accounting.uncommitted) {
            let waiting = waiting_claims.pop()?;
            accounting.remove_claim(waiting, &self.claims[waiting].allocation.amounts, ClaimStage::Waiting);
            blocking.push(waiting);
        }
        Some(blocking)
    }

    /// Resumes suspended claims whose cores are free, by descending Machine Rank and then oldest first.
    fn resume_suspended_claims(&mut self, parent_slot: &str, now: Now) {
        let mut suspended = self.list_claims_in_stage(parent_slot, ClaimStage::Suspended);
        let rank = |id: &ClaimId| self.claims[*id].record.info.rank;
        suspended.sort_by(|left_id, right_id| rank(right_id).total_cmp(&rank(left_id)));
        for id in suspended {
            let claim = &self.claims[id];
            if claim.allocation.amounts[CORES_INDEX] <= self.slots[parent_slot].accounting.get_free()[CORES_INDEX] {
                let stage = if self.must_release(claim) { ClaimStage::Leaving } else { ClaimStage::Running };
                self.unlink_victim(id);
                self.set_stage(id, stage, now);
            }
        }
    }

    /// Binds a waiting claim to its slot and requests its job, if its victims have left and its resources are unused.
    fn bind_claim(&mut self, id: ClaimId, now: Now) {
        let Some(claim) = self.claims.get(id).filter(|claim| claim.stage() == ClaimStage::Waiting) else { return };
        let mut victims = claim.record.info.victims.iter();
        if victims.any(|(victim, _)| self.get_stage(*victim) == Some(ClaimStage::Leaving))
            || !fits_within(&claim.allocation.amounts, &self.slots[claim.parent_slot()].accounting.unused)
        {
            return;
        }
        // Skip the check if the claim was created, and therefore checked, at this same instant.
        if claim.bound_at != now.monotonic
            && let Err(reason) = self.slots.check_claim(claim, now)
        {
            return self.end_claim(id, |claim| claim.to_claim_end(reason), now);
        }
        self.slots.bind_claim(claim, now);
        self.slots.get_mut(claim.slot()).publish_preemptor(None);
        self.set_stage(id, ClaimStage::Running, now);
        self.claims.update(id, |claim| {
            claim.update_job_info(claim.record.info.rank, now);
            claim.request_first_job(
                self.slots[claim.slot()].ad.clone(),
                self.slots.build_offered_ad(claim),
                now.monotonic,
                &mut self.effects,
            );
        });
    }

    /// Ends the waiting claims whose jobs the machine would no longer start, so that no job is evicted for them.
    pub(super) fn end_unstartable_claims(&mut self, parent_slot: &str, now: Now) {
        for id in self.list_claims_in_stage(parent_slot, ClaimStage::Waiting) {
            let waiting = self.claims.get(id).filter(|claim| claim.stage() == ClaimStage::Waiting);
            if let Some(Err(reason)) = waiting.map(|claim| self.slots.check_claim(claim, now)) {
                self.end_claim(id, |claim| claim.to_claim_end(reason), now);
            }
        }
    }

    /// Removes claim `id` from its preemptor's victim list.
    pub(super) fn unlink_victim(&mut self, id: ClaimId) {
        let Some((preemptor, _)) = self.claims.update(id, |claim| claim.preempted_by.take()).flatten() else { return };
        let remove_victim = |claim: &mut Claim| claim.record.info.victims.retain(|(victim, _)| *victim != id);
        if self.claims.update(preemptor, remove_victim).is_some() {
            self.record_update(|updates| updates.record_claim_change(preemptor));
        }
    }

    /// Returns true if `claim` must be released even if no other claim needs its resources.
    pub(super) fn must_release(&self, claim: &Claim) -> bool {
        claim.was_signalled || claim.release_reason.is_some() || self.drain.is_some()
    }

    pub(super) fn set_stage(&mut self, id: ClaimId, stage: ClaimStage, now: Now) {
        self.claims.update(id, |claim| {
            self.slots.remove_from_accounting(claim);
            claim.record.info.stage = stage;
            self.slots.add_to_accounting(claim);
            claim.expire_if_preempted_gang_member();
            claim.request_policy_evaluation();
        });
        self.record_update(|updates| updates.record_claim_change(id));
        self.reconcile_claim(id, now);
    }

    pub(super) fn get_stage(&self, id: ClaimId) -> Option<ClaimStage> {
        self.claims.get(id).map(Claim::stage)
    }

    /// Returns the claims on `parent_slot` in `stage`, oldest first. `stage` must not be `Running`.
    pub(super) fn list_claims_in_stage(&self, parent_slot: &str, stage: ClaimStage) -> Vec<ClaimId> {
        let all = self.slots[parent_slot].accounting.transitional_claims.iter().copied();
        let mut ids: Vec<_> = all.filter(|id| self.get_stage(*id) == Some(stage)).collect();
        ids.sort_by_key(|id| self.claims[*id].record.info.started);
        ids
    }
}

/// Rechecks the preemption rule, because the victim's claim may have started another job since the negotiation cycle.
fn is_preemption_allowed(
    matched: &Match,
    rank: f64,
    victim: &Claim,
    preemption_reason: PreemptionReason,
    now: Now,
) -> bool {
    let info = &victim.record.info;
    let may_preempt_own_job = || info.job_priority.is_some_and(|priority| priority <= get_job_priority(&matched.job));
    match preemption_reason {
        PreemptionReason::MachineRank => {
            rank > info.rank && (victim.record.submitter != matched.submitter || may_preempt_own_job())
        }
        PreemptionReason::UserPriority => rank >= info.rank && info.protected_until <= now.unix(),
    }
}
