//! Applies the machine owner's policy: when slots are available, and when jobs are suspended, retired, evicted and
//! killed.

use std::time::Duration;

use kuntur_classad::Context;
use kuntur_model::{ClaimId, ClaimStage, Now, PreemptionReason};
use kuntur_protocol::messages::{RunOutcome, VacateMode};

use super::claim::{Claim, ReleaseReason};
use super::commands::DRAINING;
use super::rules::PolicyAction;
use super::run::{KillPolicy, Run, build_eviction};
use super::slot::SlotKind;
use super::{Lifecycle, STOPPING, Startd};

/// How often a policy is evaluated if its result can change without an event.
pub const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The next step for a job that must be evicted.
enum EvictionStep {
    RetireFor(Duration),
    EvictNow(RunOutcome, KillPolicy),
}

impl Startd {
    /// Publishes the state of an unclaimed slot: `Drained`, `Owner` or `Unclaimed`.
    pub(super) fn publish_slot_availability(&mut self, parent_slot: &str, now: Now) {
        let slot = &self.slots[parent_slot];
        let status = match self.get_unavailable_reason() {
            _ if slot.is_claimed() => return,
            Some(_) if self.claims.is_empty() => ("Drained", "Idle"),
            Some(_) => ("Drained", "Retiring"),
            None if slot.is_in_owner_state(now) => ("Owner", "Idle"),
            None => ("Unclaimed", "Idle"),
        };
        self.slots.publish_status(parent_slot, status, now);
    }

    pub(super) fn publish_all_slot_availability(&mut self, now: Now) {
        for parent_slot in self.list_parent_slots().iter() {
            self.publish_slot_availability(parent_slot, now);
        }
        let depends_on_time = self.policy.slots.iter().any(|slot| slot.rules.is_owner_time_dependent);
        self.poll_at = depends_on_time.then_some(now.monotonic + POLL_INTERVAL);
    }

    /// Returns the names of the static and partitionable slots.
    pub(super) fn list_parent_slots(&self) -> Vec<String> {
        let parent_slots = self.slots.iter().filter(|(_, slot)| !matches!(slot.kind, SlotKind::Dynamic));
        parent_slots.map(|(name, _)| name.clone()).collect()
    }

    /// Updates the claim's process state and published status to match its current state.
    pub(super) fn reconcile_claim(&mut self, id: ClaimId, now: Now) {
        self.claims.update(id, |claim| claim.reconcile_suspension(now.monotonic, &mut self.effects));
        self.publish_claim_status(id, now);
    }

    pub(super) fn publish_claim_status(&mut self, id: ClaimId, now: Now) {
        let Some(claim) = self.claims.get(id).filter(|claim| claim.stage() != ClaimStage::Waiting) else { return };
        let (state, activity) = claim.get_status();
        // In any other state, the negotiator would match waiting jobs to this slot.
        let is_drained = self.get_unavailable_reason().is_some() && claim.slot() == claim.parent_slot();
        self.slots.publish_status(claim.slot(), (if is_drained { "Drained" } else { state }, activity), now);
    }

    /// Returns true if `claim`, whose job has ended, may request another.
    pub(super) fn can_reuse_claim(&self, claim: &Claim, now: Now) -> bool {
        let parent_slot = &self.slots[claim.parent_slot()];
        self.lifecycle == Lifecycle::Serving
            && self.fault.is_none()
            && claim.record.gang_position.is_none()
            && claim.stage() == ClaimStage::Running
            && parent_slot
                .policy
                .worklife
                .is_none_or(|worklife| now.monotonic.saturating_sub(claim.bound_at) < worklife)
            && !parent_slot
                .accounting
                .transitional_claims
                .iter()
                .any(|id| self.get_stage(*id) == Some(ClaimStage::Suspended))
            && !parent_slot.is_in_owner_state(now)
    }

    /// Marks the claim for release, so that its job is evicted when its retirement time expires. A suspended claim
    /// keeps its stage.
    pub(super) fn retire_claim(&mut self, id: ClaimId, reason: Option<ReleaseReason>, now: Now) {
        self.claims.update(id, |claim| {
            claim.release_reason = claim.release_reason.max(reason);
            claim.request_policy_evaluation();
        });
        if self.get_stage(id) == Some(ClaimStage::Running) {
            self.set_stage(id, ClaimStage::Leaving, now);
        }
    }

    /// Evaluates the policy for the claim's run, and schedules the next evaluation.
    pub(super) fn evaluate_policy(&mut self, id: ClaimId, now: Now) {
        let has_acted = self.apply_policy_action(id, now);
        self.publish_retirement_time(id, now);
        let retirement_left = self.signal_if_retirement_expired(id, now);
        self.reconcile_claim(id, now);
        self.claims.update(id, |claim| {
            let poll = (has_acted || self.slots[claim.slot()].policy.rules.can_change).then_some(POLL_INTERVAL);
            let Some(run) = claim.run_mut() else { return };
            let retirement_left = retirement_left.filter(|_| run.get_machine_suspension().is_none());
            run.next_policy_evaluation_at =
                poll.into_iter().chain(retirement_left).min().map(|delay| now.monotonic + delay);
        });
    }

    fn apply_policy_action(&mut self, id: ClaimId, now: Now) -> bool {
        let claim = &self.claims[id];
        let slot = &self.slots[claim.slot()];
        let run = claim.run().filter(|run| run.eviction.is_none());
        let context = slot.get_job_context(claim.get_measured_job(), now);
        let Some(action) =
            run.and_then(|run| slot.policy.rules.get_action(context, run, claim.release_reason.is_some()))
        else {
            return false;
        };
        match action {
            PolicyAction::Preempt => self.retire_claim(id, Some(ReleaseReason::Preempt), now),
            PolicyAction::Suspend | PolicyAction::Continue => {
                let rules = &slot.policy.rules;
                let reason = matches!(action, PolicyAction::Suspend).then(|| rules.format_suspension_reason());
                self.claims.update(id, |claim| claim.run_mut().map(|run| run.owner_suspension = reason));
            }
        }
        true
    }

    fn publish_retirement_time(&mut self, id: ClaimId, now: Now) {
        let claim = &self.claims[id];
        let time = self.get_retirement_time(claim, now).as_secs() as i64;
        if claim.run().is_some() && self.slots[claim.slot()].ad.int("JobRetirementTime").unwrap_or(0) != time {
            self.slots.get_mut(claim.slot()).publish_run_detail("JobRetirementTime", time);
        }
    }

    fn get_retirement_time(&self, claim: &Claim, now: Now) -> Duration {
        let slot = &self.slots[claim.slot()];
        let job = Context::new(&claim.job).target(&slot.ad).at(now.unix());
        slot.policy.rules.get_retirement_time(slot.get_job_context(claim.get_measured_job(), now), job)
    }

    /// Signals the job if its retirement time has expired. Otherwise returns the time until it should be checked again.
    fn signal_if_retirement_expired(&mut self, id: ClaimId, now: Now) -> Option<Duration> {
        if let EvictionStep::RetireFor(time) = self.get_eviction_step(id, now)? {
            return Some(time);
        }
        let parent_slot = self.claims[id].record.parent_slot.clone();
        self.end_unstartable_claims(&parent_slot, now);
        let EvictionStep::EvictNow(outcome, kill_policy) = self.get_eviction_step(id, now)? else {
            return Some(POLL_INTERVAL);
        };
        for waiting in self.list_claims_in_stage(&parent_slot, ClaimStage::Waiting) {
            self.claims.update(waiting, |waiting| waiting.has_signalled_victim |= waiting.has_victim(id));
        }
        self.claims.update(id, |claim| claim.was_signalled = true);
        self.evict(id, outcome, kill_policy, now);
        // `KILL` may be true from the start.
        if let Some(EvictionStep::EvictNow(outcome, kill_policy)) = self.get_eviction_step(id, now) {
            self.evict(id, outcome, kill_policy, now);
        }
        None
    }

    fn get_eviction_step(&self, id: ClaimId, now: Now) -> Option<EvictionStep> {
        let claim =
            Some(&self.claims[id]).filter(|claim| claim.stage() == ClaimStage::Leaving || self.must_release(claim))?;
        let run = claim.run()?;
        let slot = &self.slots[claim.slot()];
        let preemptor = claim.preempted_by.and_then(|(preemptor, _)| self.claims.get(preemptor));
        if preemptor.is_some_and(|preemptor| preemptor.is_tentative) && !self.must_release(claim) {
            return Some(EvictionStep::RetireFor(POLL_INTERVAL));
        }
        let rules = &slot.policy.rules;
        let is_peaceful = self.drain.as_ref().is_some_and(|drain| drain.mode.is_none());
        if is_peaceful && claim.release_reason.is_none() && !claim.was_signalled {
            return None;
        }
        let context = slot.get_job_context(claim.get_measured_job(), now);
        let commanded_mode =
            if let Some(ReleaseReason::Vacate(mode)) = claim.release_reason { Some(mode) } else { None };
        let mode = commanded_mode.max(self.drain.as_ref().and_then(|drain| drain.mode)).unwrap_or(VacateMode::Graceful);
        let kill_policy = if mode == VacateMode::Fast || (claim.was_signalled && context.evaluate(&rules.kill).holds())
        {
            KillPolicy::IMMEDIATE
        } else if claim.was_signalled {
            return None;
        } else {
            let (retirement_left, kill_policy) = self.get_retirement_and_kill_policy(claim, run, mode, now);
            // The vacate time overlaps the end of the retirement time.
            if retirement_left > kill_policy.grace_period {
                return Some(EvictionStep::RetireFor(retirement_left - kill_policy.grace_period));
            }
            kill_policy
        };
        Some(EvictionStep::EvictNow(self.get_eviction_outcome(claim, context), kill_policy))
    }

    /// Returns the remaining retirement time of `run`, and its kill policy.
    fn get_retirement_and_kill_policy(
        &self,
        claim: &Claim,
        run: &Run,
        mode: VacateMode,
        now: Now,
    ) -> (Duration, KillPolicy) {
        let slot = &self.slots[claim.slot()];
        let rules = &slot.policy.rules;
        let context = slot.get_job_context(claim.get_measured_job(), now);
        let retirement =
            if mode == VacateMode::Graceful { self.get_retirement_time(claim, now) } else { Duration::ZERO };
        let retirement_left = retirement.saturating_sub(run.get_run_time(now.monotonic));
        if claim.release_reason == Some(ReleaseReason::Preempt)
            && context.evaluate(&rules.want_vacate).truth() == Some(false)
        {
            return (retirement_left, KillPolicy::IMMEDIATE);
        }
        let job = Context::new(&claim.job).target(&slot.ad).at(now.unix());
        (retirement_left, KillPolicy::graceful(&claim.job, rules.get_vacate_time(context, job, retirement_left)))
    }

    fn get_eviction_outcome(&self, claim: &Claim, context: Context) -> RunOutcome {
        let preemption_reason = claim
            .preempted_by
            .map(|(_, preemption_reason)| preemption_reason)
            .filter(|_| claim.stage() == ClaimStage::Leaving);
        match (claim.release_reason, preemption_reason) {
            (Some(ReleaseReason::Preempt), _) => {
                self.slots[claim.slot()].policy.rules.get_preempt_outcome(context, &claim.job)
            }
            _ if self.lifecycle != Lifecycle::Serving => build_eviction(STOPPING, None),
            (Some(ReleaseReason::Vacate(_)), _) => {
                build_eviction(claim.move_reason.as_deref().unwrap_or("the slot was vacated"), None)
            }
            _ if self.drain.is_some() => build_eviction(DRAINING, None),
            (_, Some(PreemptionReason::MachineRank)) => {
                build_eviction("the machine ranks another job higher", preemption_reason)
            }
            _ => build_eviction("a user with a better priority needs the slot", preemption_reason),
        }
    }
}
