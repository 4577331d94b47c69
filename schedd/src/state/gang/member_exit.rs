//! The effect of one member's exit on the rest of its gang.

use std::time::Duration;

use kuntur_model::event_log::{Event, Exit};
use kuntur_model::{
    GangFailurePolicy, JobId, MemberLossAction, Now, PreemptionReason, SuccessExitCode, attr, hold_code,
};
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use kuntur_sandbox::{Manifest, OutputTransferMode};

use crate::state::Schedd;
use crate::state::job::completion::mark_evicted;
use crate::state::job::transitions::{increment_counter, truncate_text};
use crate::store::{ClaimRecord, GangState, MemberExit};

/// The job is held after every this many members killed by signals, or a crashing program would restart forever.
const SIGNAL_DEATHS_PER_HOLD: i64 = 3;

impl Schedd {
    pub(super) fn get_failure_policy(&self, id: JobId) -> GangFailurePolicy {
        GangFailurePolicy::from_ad(&self.queue.get_job(id).ad).unwrap_or_default()
    }

    pub(super) fn get_replacement_timeout(&self, id: JobId) -> Option<Duration> {
        if let MemberLossAction::Wait(timeout) = self.get_failure_policy(id).on_member_loss {
            Some(timeout)
        } else {
            None
        }
    }

    /// Returns true if the exit of node 0 has completed the gang, and the member with `record` must transfer its
    /// outputs.
    pub(in crate::state) fn expects_member_outputs(&self, record: &ClaimRecord) -> bool {
        let id = record.ticket.job;
        let Some(GangState { exit: Some(exit), failure: None, .. }) =
            record.gang_node.as_ref().and(self.gangs.get_state(id))
        else {
            return false;
        };
        let job = &self.queue.get_job(id).ad;
        let succeeded = exit.outcome.is_success(SuccessExitCode::from_ad(job));
        !self.get_failure_policy(id).waits_for_all
            && Manifest::is_needed(job, &record.build_slot_ad())
            && (succeeded || Manifest::from_ad(job).output_transfer_mode != OutputTransferMode::OnSuccess)
    }

    pub(super) fn handle_member_exit(
        &mut self,
        node: u32,
        mut member_exit: MemberExit,
        usage: ResourceUsage,
        now: Now,
    ) {
        let id = member_exit.run.id.job;
        let has_outputs = member_exit.run.started && self.expects_member_outputs(&member_exit.record);
        let waits_for_all = self.get_failure_policy(id).waits_for_all;
        let success_code = SuccessExitCode::from_ad(&self.queue.get_job(id).ad);
        let state = self.gangs.get_state_mut(id);
        if state.failure.is_some() {
            return;
        }
        let node_zero_outcome = state.exit.as_ref().filter(|_| !waits_for_all).map(|exit| exit.outcome.clone());
        let exit = match member_exit.outcome {
            RunOutcome::Exited(code) => Some(Exit::Code(code)),
            RunOutcome::Signalled(signal) => Some(Exit::Signal(signal)),
            _ => None,
        };
        if let Some(exit) = exit {
            self.log_event(id, Event::NodeTerminated { node, exit, run: usage.into() }, now);
        }
        match &mut member_exit.outcome {
            RunOutcome::Exited(_) | RunOutcome::Signalled(_) if node == 0 => {
                self.gangs.get_state_mut(id).exit = Some(member_exit);
                if !waits_for_all {
                    self.vacate_job(id, false);
                }
            }
            RunOutcome::Exited(code) if member_exit.run.vacating.is_none() => self.record_failed_node(id, node, *code),
            RunOutcome::Exited(_) => {}
            RunOutcome::Held { reason, .. } => {
                *reason = format!("node {node}: {reason}");
                self.fail_gang(member_exit);
            }
            // Node 0 may fail because another member was lost, and be reported first. If it succeeds, a lost member
            // matters only if its outputs were lost too.
            outcome
                if node_zero_outcome.is_some_and(|exit| {
                    (exit.is_success(success_code) && !has_outputs) || !is_machine_failure(outcome)
                }) => {}
            outcome if member_exit.run.vacating.is_some() && *outcome == RunOutcome::stopped() => {
                self.fail_gang(member_exit)
            }
            RunOutcome::Signalled(signal) => {
                let signal = *signal;
                self.handle_member_signal(node, signal, member_exit, usage, now);
            }
            RunOutcome::Evicted { reason, preemption_reason } => {
                let cause = (reason.clone(), *preemption_reason);
                self.handle_member_loss(node, cause, member_exit, usage, now);
            }
            RunOutcome::Refused { reason } => {
                *reason = format!("node {node} was not started: {reason}");
                self.fail_gang(member_exit);
            }
        }
    }

    /// Records the first other member that fails in separate attributes, because `ExitCode` is that of node 0.
    fn record_failed_node(&mut self, id: JobId, node: u32, code: i32) {
        let ad = &self.queue.get_job(id).ad;
        if !SuccessExitCode::from_ad(ad).matches(code) && !ad.contains(&*attr::FAILED_NODE) {
            self.edit_job(id, |job| {
                job.ad_mut().set(&*attr::FAILED_NODE, i64::from(node));
                job.ad_mut().set(&*attr::FAILED_NODE_CODE, i64::from(code));
            });
        }
    }

    fn handle_member_signal(
        &mut self,
        node: u32,
        signal: i32,
        member_exit: MemberExit,
        usage: ResourceUsage,
        now: Now,
    ) {
        let death_count =
            self.edit_job(member_exit.run.id.job, |job| increment_counter(job.ad_mut(), &attr::NUM_MEMBERS_KILLED));
        if death_count % SIGNAL_DEATHS_PER_HOLD != 0 {
            let cause = format!("it was killed by signal {signal}");
            return self.handle_member_loss(node, (cause, None), member_exit, usage, now);
        }
        let reason =
            format!("node {node} was killed by signal {signal}; {death_count} members have now been killed by signals");
        self.fail_gang(MemberExit {
            outcome: RunOutcome::Held { code: hold_code::JOB_POLICY, subcode: signal.into(), reason },
            ..member_exit
        });
    }

    fn handle_member_loss(
        &mut self,
        node: u32,
        (cause, preemption_reason): (String, Option<PreemptionReason>),
        mut member_exit: MemberExit,
        usage: ResourceUsage,
        now: Now,
    ) {
        let id = member_exit.run.id.job;
        let reason = truncate_text(&format!("node {node} was lost: {cause}"));
        member_exit.outcome = RunOutcome::Evicted { reason: reason.clone(), preemption_reason };
        self.edit_job(id, |job| increment_counter(job.ad_mut(), &attr::NUM_MEMBERS_LOST));
        // If the member never started, the gang restarts regardless of its policy.
        let policy = if member_exit.run.started {
            self.get_failure_policy(id).on_member_loss
        } else {
            MemberLossAction::Restart
        };
        let can_continue = self.gangs.has_members(id) && !self.gangs.get_state_mut(id).is_stopping;
        match policy {
            MemberLossAction::Fail => self.remove_job(id, reason, now),
            MemberLossAction::Wait(_) if can_continue => {
                self.edit_job(id, |job| mark_evicted(job.ad_mut(), &reason, preemption_reason, usage.wall, now));
                self.log_event(id, Event::NodeLost { node, reason: cause }, now);
                let state = self.gangs.get_state_mut(id);
                state.vacant_nodes.insert(node);
                let outcome = RunOutcome::Evicted {
                    reason: format!("{reason}; no replacement started within replacement_timeout"),
                    preemption_reason: None,
                };
                state.last_loss = Some(MemberExit { outcome, ..member_exit });
            }
            MemberLossAction::Wait(_) | MemberLossAction::Restart => {
                // The schedd's stop command was not the cause of this exit.
                member_exit.run.vacating = None;
                self.fail_gang(member_exit);
            }
        }
    }

    /// Stops the other members, and makes `member_exit` the result of the job.
    fn fail_gang(&mut self, member_exit: MemberExit) {
        let id = member_exit.run.id.job;
        self.gangs.get_state_mut(id).failure = Some(member_exit);
        self.vacate_job(id, false);
    }

    pub(in crate::state) fn expire_replacement_timeouts(&mut self, now: Now) {
        let expired: Vec<_> =
            self.gangs.replacement_deadlines.extract_if(.., |_, deadline| *deadline <= now.monotonic).collect();
        for (id, _) in expired {
            if let Some(loss) = self.gangs.get_state_mut(id).last_loss.take() {
                self.fail_gang(loss);
            }
            self.store_gang_state(id, now);
        }
    }
}

/// Returns true if the machine evicted the member or was lost, as opposed to stopping it on request.
fn is_machine_failure(outcome: &RunOutcome) -> bool {
    matches!(outcome, RunOutcome::Evicted { .. }) && *outcome != RunOutcome::stopped()
}
