//! The protocol with schedds: receiving jobs, reporting results and renewing leases.

use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, ClaimStage, Now, Refusal, RunId, attr};
use kuntur_protocol::messages::{
    ClaimEnd, InlineArchive, LinkEvent, ResourceUsage, RunOutcome, ScheddToStartd, StartdToSchedd,
};

use super::claim::Claim;
use super::run::{KillPolicy, build_eviction};
use super::{Effect, Startd};

#[derive(Default)]
pub struct ScheddLink {
    address: Option<String>,
    /// The address that the runtime is connected or connecting to.
    connect_address: Option<String>,
    is_open: bool,
    /// When the last heartbeat was sent on this connection.
    last_heartbeat_at: Option<Duration>,
}

impl Startd {
    pub(super) fn handle_schedd_event(&mut self, schedd: &str, event: LinkEvent<ScheddToStartd>, now: Now) {
        use ScheddToStartd::{Finish, Heartbeat, ReleaseClaim, Run, SetSuspended, Stop, Tail};
        match event {
            LinkEvent::Opened => self.send_hello(schedd, now),
            LinkEvent::Closed => {
                self.get_schedd_link(schedd).is_open = false;
                self.disconnect_if_unused(schedd);
            }
            LinkEvent::Received(Run { claim, run, job, lease }) => self.handle_run(schedd, claim, run, job, lease, now),
            LinkEvent::Received(ReleaseClaim { claim, reason }) => {
                self.handle_release_claim(schedd, claim, reason, now)
            }
            LinkEvent::Received(Stop { claim, run, fast }) => self.handle_stop_run(schedd, claim, run, fast, now),
            LinkEvent::Received(Finish { claim, run }) => self.handle_finish_run(schedd, claim, run),
            LinkEvent::Received(SetSuspended { claim, run, is_suspended }) => {
                self.handle_set_suspended(schedd, claim, run, is_suspended, now)
            }
            LinkEvent::Received(Tail { .. }) => {}
            LinkEvent::Received(ScheddToStartd::Prefetch { claim, job }) => {
                self.update_prefetch_queue(schedd, claim, |queue| queue.add_job(job))
            }
            LinkEvent::Received(ScheddToStartd::Inputs { claim, run, archive }) => {
                self.update_prefetch_queue(schedd, claim, |queue| queue.set_inputs(run, archive))
            }
            LinkEvent::Received(ScheddToStartd::Recall { claim }) => self.handle_recall(schedd, claim),
            LinkEvent::Received(Heartbeat(sent_at)) => {
                for id in self.list_schedd_claims(schedd) {
                    self.claims.update(id, |claim| claim.renew_lease(sent_at.min(now.monotonic)));
                }
            }
        }
    }

    /// Ends the claims that have not had a job, which would otherwise hold resources with no visible reason.
    pub(super) fn handle_unreachable_schedd(&mut self, schedd: &str, reason: &str, now: Now) {
        let reason = Refusal::ScheddUnreachable { startd: self.name.to_string(), error: reason.to_owned() };
        for id in self.list_schedd_claims(schedd) {
            if self.claims.get(id).is_some_and(|claim| claim.record.job.is_some()) {
                self.end_claim(id, |claim| claim.to_claim_end(reason.clone()), now);
            }
        }
    }

    fn send_hello(&mut self, schedd: &str, now: Now) {
        let link = self.get_schedd_link(schedd);
        link.is_open = true;
        link.last_heartbeat_at = None;
        let claims = self.list_schedd_claims(schedd);
        self.send_to_schedd(schedd, StartdToSchedd::Hello { claims: claims.clone() });
        for &id in &claims {
            self.claims.update(id, |claim| {
                claim.prefetch.close();
                let reports = claim.prefetch.list_unacknowledged();
                self.effects.extend(reports.map(|report| Effect::ToSchedd(schedd.to_owned(), report.clone())));
                claim.report_state(now.monotonic, &mut self.effects)
            });
        }
        if let Some(&id) = claims.iter().find(|id| self.claims.get(**id).and_then(Claim::run_id).is_some()) {
            self.renew_lease(id, now);
        }
    }

    fn handle_run(&mut self, schedd: &str, id: ClaimId, run: RunId, job: Ad, lease: Duration, now: Now) {
        match self.get_schedd_claim(schedd, id) {
            Some(claim) if claim.run_id() == Some(run) => return,
            Some(claim) if claim.run().is_none() => {}
            _ => {
                let outcome = RunOutcome::Refused { reason: "the claim has ended".to_owned() };
                let usage = ResourceUsage::default();
                return self.send_to_schedd(
                    schedd,
                    StartdToSchedd::Ended { claim: id, run, outcome, usage, accepts_next_job: false },
                );
            }
        }
        let accepted = self.claims.update(id, |claim| claim.accept_run(run, lease, now.monotonic));
        self.record_update(|updates| updates.record_deferred_claim_change(id));
        let availability = self.get_unavailable_reason().map_or(Ok(()), |reason| Err(reason.to_owned()));
        let claim = &self.claims[id];
        let check =
            |()| self.slots.check_job(claim, &self.slots[claim.slot()], &job, now).map_err(|error| error.to_string());
        match availability.and(accepted.unwrap_or(Ok(()))).and_then(check) {
            Ok(()) => self.launch(id, run, Arc::new(job), None, now),
            Err(reason) => self.handle_run_ended(id, RunOutcome::Refused { reason }, ResourceUsage::default(), now),
        }
    }

    pub(super) fn launch(&mut self, id: ClaimId, run: RunId, job: Arc<Ad>, inputs: Option<InlineArchive>, now: Now) {
        self.monitors_memory = true;
        let has_changed = self.claims.update(id, |claim| {
            claim.job = job.clone();
            let has_changed = claim.update_job_info(self.slots.evaluate_rank(claim.parent_slot(), &job, now), now);
            let slot = self.slots.get_mut(claim.slot());
            slot.publish_job(claim);
            slot.publish_run(run.job, now);
            slot.publish_status(claim.get_status(), now);
            self.effects.push(Effect::Launch {
                claim: id,
                schedd: claim.record.schedd.clone(),
                run,
                job,
                slot: slot.to_ad_for_job(&claim.job, now),
                inputs,
            });
            has_changed
        });
        if has_changed == Some(true) {
            self.record_update(|updates| updates.record_claim_change(id));
        }
    }

    fn handle_release_claim(&mut self, schedd: &str, id: ClaimId, reason: String, now: Now) {
        match self.get_schedd_claim(schedd, id).map(|claim| claim.run().is_some()) {
            Some(true) => self.evict(id, build_eviction(&reason, None), KillPolicy::IMMEDIATE, now),
            Some(false) => self.end_claim(id, |_| ClaimEnd::Served, now),
            None => {}
        }
    }

    fn handle_stop_run(&mut self, schedd: &str, id: ClaimId, run: RunId, fast: bool, now: Now) {
        if let Some(claim) =
            self.get_schedd_claim(schedd, id).filter(|claim| claim.run().is_some_and(|current| current.id == run))
        {
            let graceful = KillPolicy::graceful(&claim.job, self.slots[claim.slot()].policy.killing_timeout);
            self.evict(id, RunOutcome::stopped(), if fast { KillPolicy::IMMEDIATE } else { graceful }, now);
        }
    }

    fn handle_finish_run(&mut self, schedd: &str, id: ClaimId, run: RunId) {
        if let Some(claim) =
            self.get_schedd_claim(schedd, id).filter(|claim| claim.run().is_some_and(|current| current.id == run))
        {
            let KillPolicy { signal, grace_period } =
                KillPolicy::graceful(&claim.job, self.slots[claim.slot()].policy.killing_timeout);
            self.effects.push(Effect::Finish { claim: id, signal: signal as i32, timeout: grace_period });
        }
    }

    fn handle_set_suspended(&mut self, schedd: &str, id: ClaimId, run: RunId, is_suspended: bool, now: Now) {
        if self.get_schedd_claim(schedd, id).and_then(Claim::run).is_none_or(|current| current.id != run) {
            return;
        }
        self.claims.update(id, |claim| {
            claim.run_mut().map(|run| run.is_suspended_by_user = is_suspended)?;
            // The schedd has ignored the machine's suspension during the user's.
            (!is_suspended).then(|| claim.repeat_suspension_report(&mut self.effects))
        });
        self.reconcile_claim(id, now);
    }

    pub(super) fn evict(&mut self, id: ClaimId, outcome: RunOutcome, kill_policy: KillPolicy, now: Now) {
        self.claims.update(id, |claim| claim.evict(outcome, kill_policy, now.monotonic, &mut self.effects));
        self.reconcile_claim(id, now);
    }

    pub(super) fn handle_run_started(&mut self, id: ClaimId, now: Now) {
        self.claims.update(id, |claim| {
            claim.record_start(now.monotonic, &mut self.effects);
            if let Some(global_id) = claim.job.string(&*attr::GLOBAL_JOB_ID).filter(|_| claim.run().is_some()) {
                self.slots.get_mut(claim.slot()).publish_run_detail("GlobalJobId", global_id);
            }
            if claim.run().is_some() && !self.slots[claim.slot()].policy.rules.is_inert {
                claim.request_policy_evaluation();
            }
        });
    }

    pub(super) fn handle_run_ended(&mut self, id: ClaimId, outcome: RunOutcome, usage: ResourceUsage, now: Now) {
        let Some(claim) = self.claims.get(id).filter(|claim| claim.run().is_some()) else { return };
        self.slots.get_mut(claim.slot()).unpublish_run();
        let can_reuse_claim = self.can_reuse_claim(claim, now);
        self.claims.update(id, |claim| claim.record_end(outcome, usage, can_reuse_claim));
        if !self.start_prefetched_job(id, now) {
            self.claims.update(id, |claim| claim.report_state(now.monotonic, &mut self.effects));
            self.publish_claim_status(id, now);
        }
    }

    /// First rechecks that the machine would start the member, so that the rest of the gang does not start without it.
    pub(super) fn send_gang_heartbeat(&mut self, id: ClaimId, now: Now) {
        let claim = &self.claims[id];
        match self.slots.check_job(claim, &self.slots[claim.slot()], &claim.job, now) {
            Ok(()) => self.renew_lease(id, now),
            Err(reason) => self.end_claim(id, |claim| claim.to_claim_end(reason), now),
        }
    }

    /// Sends one heartbeat for all of a schedd's claims whose renewals are due at the same instant.
    pub(super) fn renew_lease(&mut self, id: ClaimId, now: Now) {
        let Some(schedd) = self.claims.get(id).map(|claim| claim.record.schedd.clone()) else { return };
        if self.get_schedd_link(&schedd).last_heartbeat_at.replace(now.monotonic) != Some(now.monotonic) {
            self.send_to_schedd(&schedd, StartdToSchedd::Heartbeat(now.monotonic));
        }
    }

    pub(super) fn handle_schedd_address(&mut self, schedd: &str, address: String) {
        let link = self.get_schedd_link(schedd);
        link.address = Some(address);
        if link.connect_address.is_some() || self.has_claims_for(schedd) {
            self.connect_to_schedd(schedd);
        }
    }

    pub(super) fn connect_to_schedd(&mut self, schedd: &str) {
        let link = self.get_schedd_link(schedd);
        if let Some(address) = link.address.clone().filter(|_| link.connect_address != link.address) {
            link.connect_address = Some(address.clone());
            link.is_open = false;
            self.effects.push(Effect::Connect { schedd: schedd.to_owned(), address });
        }
    }

    /// An open connection is kept for later claims, but a closed one is reopened only while a claim needs it.
    pub(super) fn disconnect_if_unused(&mut self, schedd: &str) {
        if !self.is_connected_to(schedd)
            && !self.has_claims_for(schedd)
            && self.get_schedd_link(schedd).connect_address.take().is_some()
        {
            self.effects.push(Effect::Disconnect { schedd: schedd.to_owned() });
        }
    }

    pub(super) fn is_connected_to(&self, schedd: &str) -> bool {
        self.schedds.get(schedd).is_some_and(|link| link.is_open)
    }

    fn has_claims_for(&self, schedd: &str) -> bool {
        self.claims.iter().any(|claim| claim.record.schedd == schedd)
    }

    fn get_schedd_link(&mut self, name: &str) -> &mut ScheddLink {
        self.schedds.entry(name.to_owned()).or_default()
    }

    /// Returns the bound claims of `schedd`. A schedd is not told about waiting claims.
    fn list_schedd_claims(&self, schedd: &str) -> Vec<ClaimId> {
        self.claims.find_ids(|claim| claim.record.schedd == schedd && claim.stage() != ClaimStage::Waiting)
    }

    /// Returns the claim only if it is bound and belongs to `schedd`, so that a schedd cannot affect another's claims.
    pub(super) fn get_schedd_claim(&self, schedd: &str, id: ClaimId) -> Option<&Claim> {
        self.claims.get(id).filter(|claim| claim.record.schedd == schedd && claim.stage() != ClaimStage::Waiting)
    }

    pub(super) fn send_to_schedd(&mut self, schedd: &str, message: StartdToSchedd) {
        self.effects.push(Effect::ToSchedd(schedd.to_owned(), message));
    }
}
