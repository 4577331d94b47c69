//! Adds matches to the cycle's plan, and rolls them back.

use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, ClaimInfo, ClaimStage, GangPosition, JobId, PreemptionReason};

use super::Cycle;
use crate::Matchmaker;
use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::{Allocation, Pool};
use crate::reservations::GlobalJobId;
use crate::resource_grant::ResourceGrant;
use crate::shares::UsageTracker;

/// The assignment of one job, or one gang member, to a slot.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub claim: ClaimId,
    pub schedd: Rc<str>,
    pub job: JobId,
    pub submitter: Rc<str>,
    /// The static or partitionable slot.
    pub slot: Rc<str>,
    /// The job's significant attributes.
    pub job_ad: Arc<Ad>,
    /// Whether the job must wait for other claims to end. This can be true even if `victims` is empty.
    pub is_waiting: bool,
    pub victims: Vec<Victim>,
    /// A gang has one match per member. They have the same `job` and are adjacent in the plan.
    pub member: Option<GangPosition>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Victim {
    pub claim: ClaimId,
    pub submitter: Rc<str>,
    /// The static or dynamic slot that the claim occupies.
    pub slot: String,
    pub reason: PreemptionReason,
}

/// A proposed allocation on a parent slot.
pub struct Assignment {
    pub row: Row,
    pub allocation: Allocation,
}

impl Cycle<'_> {
    /// Builds an assignment. If `victims` is `Some`, even if empty, the allocation waits for its capacity.
    pub(super) fn build_assignment(
        &self,
        context: &MatchContext,
        id: ClaimId,
        row: Row,
        grant: ResourceGrant,
        victims: Option<Vec<(ClaimId, PreemptionReason)>>,
    ) -> Assignment {
        let autocluster = &context.autocluster;
        let stage = if victims.is_some() { ClaimStage::Waiting } else { ClaimStage::Running };
        let claim_info = ClaimInfo {
            stage,
            weight: grant.weight.to_f64(),
            limits: autocluster.limits.clone(),
            resources: autocluster.intern_resources(grant.resources),
            // Only preemption reads the rank.
            rank: if self.preemption.is_some() { context.get_machine_rank(&self.matchmaker.pool, row) } else { 0.0 },
            job_priority: Some(autocluster.priority),
            started: self.now,
            victims: victims.unwrap_or_default(),
            placement: autocluster.placement.clone(),
            ..ClaimInfo::default()
        };
        Assignment {
            row,
            allocation: Allocation {
                id,
                account: autocluster.account,
                slot_name: None,
                claim_info,
                planned_stage: stage,
            },
        }
    }

    pub(super) fn commit_assignment(&mut self, context: &MatchContext, job: &GlobalJobId, assignment: Assignment) {
        let row = assignment.row;
        let is_waiting = assignment.allocation.planned_stage == ClaimStage::Waiting;
        self.record_match(context, job, row, is_waiting, None);
        if is_waiting {
            self.commit_preemption(context, assignment);
        } else {
            self.matchmaker.pool.add_match(&mut self.matchmaker.usage_tracker, row, assignment.allocation);
        }
        self.update_reservations(context, &[row]);
    }

    pub(super) fn record_match(
        &mut self,
        context: &MatchContext,
        job: &GlobalJobId,
        row: Row,
        is_waiting: bool,
        member: Option<GangPosition>,
    ) {
        let matchmaker = &mut *self.matchmaker;
        let autocluster = &context.autocluster;
        let claim = ClaimId(matchmaker.next_claim);
        matchmaker.next_claim += 1;
        matchmaker.queues.mark_matched(&job.0, job.1);
        self.evaluation_budget.record_match(autocluster.account);
        if let Some(preemption) = &mut self.preemption {
            preemption.record_match(row);
        }
        self.matches.push(Some(Match {
            claim,
            schedd: job.0.clone(),
            job: job.1,
            submitter: matchmaker.usage_tracker.accounts[autocluster.account].name.clone(),
            slot: matchmaker.pool.parent_slots[row].name.clone(),
            job_ad: autocluster.ad.clone(),
            is_waiting,
            victims: Vec::new(),
            member,
        }));
    }

    pub(super) fn commit_preemption(&mut self, context: &MatchContext, Assignment { row, mut allocation }: Assignment) {
        let id = allocation.id;
        let mut inherited_victims = Vec::<(ClaimId, PreemptionReason)>::new();
        for (victim, reason) in std::mem::take(&mut allocation.claim_info.victims) {
            let Some(victim_allocation) = self.matchmaker.pool.parent_slots[row].get_allocation(victim) else {
                continue;
            };
            if victim_allocation.claim_info.stage == ClaimStage::Waiting {
                inherited_victims.extend(&victim_allocation.claim_info.victims);
            }
            if victim.0 >= self.first_claim {
                self.displace_match(victim);
            } else {
                if let Some(preemption) = &mut self.preemption {
                    preemption.record_eviction(row, victim_allocation, reason);
                }
                allocation.claim_info.victims.push((victim, reason));
            }
        }
        allocation.claim_info.victims.extend(&inherited_victims);
        self.matchmaker.pool.add_match(&mut self.matchmaker.usage_tracker, row, allocation);
        for victim in inherited_victims.iter().rev() {
            self.remove_unneeded_victim(context, row, id, *victim);
        }
    }

    /// Rolls back a match of this cycle, or its whole gang, and requeues the job.
    fn displace_match(&mut self, claim: ClaimId) {
        let Some(displaced) = self.matches[(claim.0 - self.first_claim) as usize].take() else { return };
        let account = self.matchmaker.usage_tracker.get_or_insert_account(&displaced.submitter);
        let (first_claim, member_count) =
            displaced.member.map_or((claim, 1), |member| (member.first_claim, member.member_count));
        for id in first_claim.0..first_claim.0 + u64::from(member_count) {
            self.matches[(id - self.first_claim) as usize] = None;
            self.matchmaker.pool.remove_allocation(&mut self.matchmaker.usage_tracker, ClaimId(id));
        }
        self.matchmaker.queues.release_job(&displaced.schedd, displaced.job);
        self.displacement_count += 1;
        if displaced.member.is_some() {
            self.displaced_gangs.push((displaced.schedd.clone(), displaced.job));
        }
        let progress = &mut self.progress[account];
        if let Some((key, request)) = self.matchmaker.queues.find_request(&displaced.schedd, displaced.job) {
            progress.cursor.schedule_request(key.clone(), request.autocluster.clone());
        }
        progress.interrupted = progress.search_state.take().or(progress.interrupted.take());
        self.submitter_queue.insert(&self.matchmaker.usage_tracker, account);
    }

    /// Removes `victim`, which a displaced match had selected, unless `preemptor` needs its resources or its units of a
    /// cap.
    fn remove_unneeded_victim(
        &mut self,
        context: &MatchContext,
        row: Row,
        preemptor: ClaimId,
        (victim, reason): (ClaimId, PreemptionReason),
    ) {
        let Matchmaker { pool, usage_tracker, .. } = self.matchmaker;
        let is_still_running = |victim: &&Allocation| victim.claim_info.stage == ClaimStage::Running;
        let get_limit_excess = |pool: &Pool, usage_tracker: &UsageTracker| {
            pool.parent_slots[row]
                .get_allocation(victim)
                .filter(is_still_running)
                .map(|victim| usage_tracker.get_limit_excess(victim.to_charge()))
        };
        let Some(previous_excess) =
            get_limit_excess(pool, usage_tracker).filter(|_| pool.parent_slots[row].capacity().is_some())
        else {
            return;
        };
        // A displaced claim from an earlier cycle is counted together with its victims until it ends. That excess must
        // not justify another.
        let is_displaced = |allocation: &Allocation| {
            (allocation.claim_info.stage, allocation.planned_stage) == (ClaimStage::Waiting, ClaimStage::Leaving)
        };
        let previous_excess = if pool.parent_slots[row].allocations.iter().any(is_displaced) {
            Default::default()
        } else {
            previous_excess
        };
        let set_victim = |pool: &mut Pool, usage_tracker: &mut UsageTracker, is_victim: bool| {
            pool.update_parent_slot(usage_tracker, row, |parent_slot| {
                for allocation in parent_slot.allocations.iter_mut().filter(|allocation| allocation.id == preemptor) {
                    allocation.claim_info.victims.retain(|(id, _)| *id != victim);
                    allocation.claim_info.victims.extend(is_victim.then_some((victim, reason)));
                }
            });
        };
        set_victim(pool, usage_tracker, false);
        if !still_fits(pool, context, row, preemptor) || get_limit_excess(pool, usage_tracker) > Some(previous_excess) {
            set_victim(pool, usage_tracker, true);
        }
    }

    /// Returns the matches with their victims, which are now final.
    pub(super) fn finalize_plan(self) -> Vec<Match> {
        let Matchmaker { pool, usage_tracker, eviction_history, .. } = self.matchmaker;
        // Unlike `flatten`, this reuses the vector's allocation.
        #[expect(clippy::filter_map_identity)]
        let mut matches: Vec<Match> = self.matches.into_iter().filter_map(|planned| planned).collect();
        for planned in matches.iter_mut().filter(|planned| planned.is_waiting) {
            let Some(parent_slot) = pool.get_claim_row(planned.claim).map(|row| &pool.parent_slots[row]) else {
                continue;
            };
            for (id, reason) in
                parent_slot.get_allocation(planned.claim).iter().flat_map(|preemptor| &preemptor.claim_info.victims)
            {
                let Some(victim) = parent_slot.get_allocation(*id) else { continue };
                eviction_history.record_eviction(self.now, victim, *reason);
                planned.victims.push(Victim {
                    claim: *id,
                    submitter: usage_tracker.accounts[victim.account].name.clone(),
                    slot: victim.slot_name.as_deref().unwrap_or(&parent_slot.name).to_owned(),
                    reason: *reason,
                });
            }
        }
        matches
    }
}

/// Returns whether the waiting `claim` still has its capacity, and both `Requirements` are true for the resources
/// available to it.
fn still_fits(pool: &Pool, context: &MatchContext, row: Row, claim: ClaimId) -> bool {
    let Some((capacity, waiting_allocation)) =
        pool.parent_slots[row].capacity().zip(pool.parent_slots[row].get_allocation(claim))
    else {
        return false;
    };
    let mut free_resources = capacity.uncommitted.clone();
    capacity.add_resources(waiting_allocation, &mut free_resources);
    !capacity.is_overcommitted()
        && capacity.with_amounts(free_resources.into_iter(), |slot| context.matches_ad(pool, row, slot))
}
