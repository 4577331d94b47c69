//! The protocol with the negotiator: turning matches into claims, and advertising changes.

use kuntur_config::Config;
use kuntur_model::{ClaimId, ClaimStage, Now};
use kuntur_protocol::messages::{
    ClaimEnd, CommandId, CommandResult, LinkEvent, Match, NegotiatorToStartd, StartdToNegotiator, StartdToSchedd,
};

use super::claim::Claim;
use super::collector_updates::CollectorUpdates;
use super::policy::Policy;
use super::{Effect, Lifecycle, Startd};

impl Startd {
    pub(super) fn handle_negotiator_event(&mut self, event: LinkEvent<NegotiatorToStartd>, now: Now) {
        match event {
            LinkEvent::Opened if self.lifecycle == Lifecycle::Stopped => self.collector_updates = None,
            LinkEvent::Opened => {
                let claims = self.claims.iter().map(|claim| claim.record.clone()).collect();
                let (updates, hello) = CollectorUpdates::build_hello(&mut self.slots, claims);
                self.collector_updates = Some(updates);
                self.effects.push(Effect::ToNegotiator(hello));
            }
            LinkEvent::Closed => self.collector_updates = None,
            LinkEvent::Received(message) => self.handle_negotiator_message(message, now),
        }
    }

    fn handle_negotiator_message(&mut self, message: NegotiatorToStartd, now: Now) {
        use NegotiatorToStartd::{
            Command, Match, Reconfig, Rejected, Renew, RepeatHello, ScheddAccess, ScheddAddress, Withdraw,
        };
        match message {
            ScheddAddress { name, address } => self.handle_schedd_address(&name, address),
            Match(matched) => self.handle_match(*matched, now),
            RepeatHello => self.handle_negotiator_event(LinkEvent::Opened, now),
            Renew { claim, job, ticket, valid_for } => self.handle_renew(claim, job, ticket, valid_for, now),
            Withdraw { claim, only_if_no_victim_signalled } => {
                self.handle_withdraw(claim, only_if_no_victim_signalled, now)
            }
            Command(id, command) => {
                let response = self.execute_command(command, now);
                self.send_response(id, response, now);
            }
            ScheddAccess(..) | Rejected(_) => {}
            Reconfig(command_id) => self.effects.push(Effect::Reload(command_id)),
        }
    }

    fn handle_match(&mut self, matched: Match, now: Now) {
        if self.claims.get(matched.claim).is_some() {
            return;
        }
        // Advertise released resources before a new match allocates them.
        if self.collector_updates.as_ref().is_some_and(CollectorUpdates::has_unsent_claim_ends) {
            self.advertise(now);
        }
        let id = matched.claim;
        if let Err(reason) = self.accept_match(matched, now) {
            self.record_update(|updates| updates.record_rejection(id, reason));
        }
    }

    /// Ends a claim that has no processes, and passes its resources to waiting claims.
    pub(super) fn end_claim(&mut self, id: ClaimId, get_end: impl FnOnce(&Claim) -> ClaimEnd, now: Now) {
        let Some(parent_slot) = self.claims.get(id).map(|claim| claim.record.parent_slot.clone()) else { return };
        self.remove_claim(id, get_end, now);
        self.reconcile_slot(&parent_slot, now);
        self.continue_draining(now);
    }

    /// Removes all waiting claims before reconciling the slots, so that none of them is bound.
    pub(super) fn end_waiting_claims(&mut self, reason: &str, now: Now) {
        for id in self.claims.find_ids(|claim| claim.stage() == ClaimStage::Waiting || claim.is_waiting_for_gang()) {
            self.remove_claim(id, |claim| claim.to_claim_end(reason), now);
        }
        for parent_slot in self.list_parent_slots().iter() {
            self.reconcile_slot(parent_slot, now);
        }
    }

    pub(super) fn remove_claim(&mut self, id: ClaimId, get_end: impl FnOnce(&Claim) -> ClaimEnd, now: Now) {
        // An update must not both create and end the same claim.
        if self.collector_updates.as_ref().is_some_and(|updates| updates.has_unsent_claim(id)) {
            self.advertise(now);
        }
        self.unlink_victim(id);
        let Some(claim) = self.claims.remove(id) else { return };
        self.slots.release(&claim);
        if claim.is_waiting_for_gang() {
            self.send_to_schedd(&claim.record.schedd, StartdToSchedd::ClaimAbandoned { claim: id });
        }
        self.record_update(|updates| updates.record_claim_end(id, get_end(&claim)));
        self.disconnect_if_unused(&claim.record.schedd);
    }

    pub(super) fn handle_reloaded_config(&mut self, command_id: CommandId, config: Result<Config, String>, now: Now) {
        let response = config.and_then(|config| {
            let policy = Policy::from_config(&config.for_daemon("STARTD"), &self.machine, &self.layout);
            self.policy = policy.map_err(|error| error.to_string())?;
            self.cron_outputs.retain(|name, _| self.policy.cron_jobs.iter().any(|cron_job| cron_job.name == *name));
            self.republish_all_slots(now);
            Ok(config
                .warnings()
                .iter()
                .map(ToString::to_string)
                .chain(self.warnings().iter().map(ToString::to_string))
                .collect())
        });
        self.send_response(command_id, response, now);
    }

    /// Sends the pending ad updates first, so that the recipient of `response` can rely on them.
    fn send_response(&mut self, command_id: CommandId, response: CommandResult, now: Now) {
        self.advertise_immediately(now);
        self.effects.push(Effect::ToNegotiator(StartdToNegotiator::CommandResult(command_id, response)));
    }

    pub(super) fn advertise_immediately(&mut self, now: Now) {
        self.record_update(CollectorUpdates::flush_immediately);
        self.advertise(now);
    }

    pub(super) fn advertise(&mut self, now: Now) {
        let updates = self.collector_updates.as_mut().filter(|_| self.lifecycle != Lifecycle::Stopped);
        let update = updates.and_then(|updates| updates.take_update(&mut self.slots, &self.claims, now.monotonic));
        self.effects.extend(update.map(Effect::ToNegotiator));
    }

    /// Does nothing while disconnected, because the next connection starts with the full state.
    pub(super) fn record_update(&mut self, record: impl FnOnce(&mut CollectorUpdates)) {
        if let Some(updates) = self.collector_updates.as_mut().filter(|_| self.lifecycle != Lifecycle::Stopped) {
            record(updates);
        }
    }
}
