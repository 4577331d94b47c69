//! Stopping the startd: jobs vacate as they do for an eviction, results are reported, and the negotiator is notified.

use std::time::Duration;

use kuntur_classad::Context;
use kuntur_model::Now;
use kuntur_protocol::messages::{RunOutcome, StartdToNegotiator, VacateMode};

use super::claim::{Claim, ClaimPhase, ReleaseReason};
use super::commands::{Drain, DrainCompletion};
use super::run::{KillPolicy, build_eviction};
use super::{Effect, Lifecycle, STOPPING, Startd};

/// How long schedds have to store the last results, once no run is left.
pub const RESULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub struct Shutdown {
    /// When the remaining runs are killed. `None` once that has been done.
    kill_at: Option<Duration>,
    /// When the remaining claims are released. It is set once no run is left.
    release_at: Option<Duration>,
}

impl Shutdown {
    pub fn get_next_deadline(self) -> Option<Duration> {
        self.release_at.or(self.kill_at)
    }
}

impl Startd {
    pub(super) fn start_shutdown(&mut self, now: Now) {
        if self.lifecycle != Lifecycle::Serving {
            return;
        }
        let kill_at = Some(now.monotonic.saturating_add(self.policy.shutdown_timeout));
        self.lifecycle = Lifecycle::Stopping(Shutdown { kill_at, release_at: None });
        self.end_waiting_claims(STOPPING, now);
        // A job that has exited may use the whole timeout for output transfer, regardless of its vacate time.
        for id in self.claims.find_ids(|claim| claim.run().is_some_and(|run| !run.has_exited)) {
            self.retire_claim(id, Some(ReleaseReason::Vacate(VacateMode::Quick)), now);
        }
        self.publish_availability(now);
    }

    /// Drains the machine and then stops, if `DAEMON_SHUTDOWN_FAST` or `DAEMON_SHUTDOWN` is true for any slot.
    pub(super) fn apply_shutdown_policy(&mut self, now: Now) {
        for (knob, condition, mode) in &self.policy.shutdown_conditions {
            let is_exiting = self.get_drain_completion() == Some(DrainCompletion::Exit);
            let is_applied = is_exiting && self.drain.as_ref().is_some_and(|drain| drain.mode >= Some(*mode));
            let holds = |slot| Context::new(slot).at(now.unix()).evaluate(condition).holds();
            if !is_applied && self.slots().any(holds) {
                let reason = format!("{knob} is true");
                tracing::info!("the startd {} stops when its jobs have ended, because {reason}", self.name);
                let on_completion = Some(DrainCompletion::Exit);
                return self.start_draining(Drain { mode: Some(*mode), reason: Some(reason), on_completion }, now);
            }
        }
    }

    pub(super) fn kill_all_runs(&mut self, now: Now) {
        for id in self.claims.find_ids(|claim| claim.run().is_some()) {
            self.evict(id, build_eviction(STOPPING, None), KillPolicy::IMMEDIATE, now);
        }
    }

    pub(super) fn continue_shutdown(&mut self, now: Now) {
        let Lifecycle::Stopping(mut shutdown) = self.lifecycle else { return };
        if shutdown.kill_at.take_if(|deadline| *deadline <= now.monotonic).is_some() {
            self.kill_all_runs(now);
        }
        if self.claims.iter().all(|claim| claim.run().is_none()) {
            shutdown.release_at.get_or_insert(now.monotonic + RESULT_TIMEOUT);
        }
        self.lifecycle = Lifecycle::Stopping(shutdown);
        let has_timed_out = shutdown.release_at.is_some_and(|deadline| deadline <= now.monotonic);
        let awaits_schedd = |claim: &Claim| self.is_connected_to(&claim.record.schedd) || has_result_to_store(claim);
        for id in self.claims.find_ids(|claim| claim.run().is_none() && (has_timed_out || !awaits_schedd(claim))) {
            self.end_claim(id, |claim| claim.to_claim_end(STOPPING), now);
        }
        if self.claims.is_empty() {
            self.advertise_immediately(now);
            self.effects.push(Effect::ToNegotiator(StartdToNegotiator::Goodbye));
            self.lifecycle = Lifecycle::Stopped;
        }
    }
}

/// Returns true if the job ran to its end or saved files, so that releasing the claim would discard its work.
fn has_result_to_store(claim: &Claim) -> bool {
    let ClaimPhase::Reporting { outcome, usage, .. } = &claim.phase else { return false };
    matches!(outcome, RunOutcome::Exited(_) | RunOutcome::Signalled(_))
        || usage.transfer_stats.staged_upload.is_some()
        || claim.prefetch.list_unacknowledged().next().is_some()
}
