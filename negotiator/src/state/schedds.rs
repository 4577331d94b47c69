//! Receives the requests of schedds, and sends them the result of each cycle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Reads;
use kuntur_model::{JobId, Now, PendingReason, attr};
use kuntur_protocol::messages::*;

use super::Negotiator;
use super::commands::Recipient;

/// A permission to reuse claims is valid for this many renewal intervals.
const REUSE_INTERVAL_COUNT: u32 = 3;

pub struct ScheddSession {
    pub address: String,
    /// Whether the schedd groups its requests by the current significant attributes. Its requests are ignored until it
    /// does.
    pub is_synced: bool,
    last_sequence_number: u64,
    reusing_submitters: Vec<String>,
    /// The requests that `NEGOTIATOR_SUBMITTER_CONSTRAINT` has excluded since the last cycle.
    excluded_requests: Vec<JobId>,
    renew_at: Duration,
    /// The schedd's clock in its last update, and the local monotonic time at which that update arrived.
    clock: (Duration, Duration),
}

impl ScheddSession {
    /// Returns a lower bound on the schedd's clock, so that a ticket expires there no later than the negotiator
    /// assumes.
    pub fn estimate_clock(&self, now: Now) -> Duration {
        self.clock.0 + (now.monotonic - self.clock.1)
    }
}

/// The job attributes by which the schedds were last told to group their requests.
#[derive(Default)]
pub struct SignificantAttributes {
    version: u64,
    attributes: Reads,
}

impl SignificantAttributes {
    /// Makes the next cycle ask the schedds for all their requests again.
    pub fn invalidate(&mut self) {
        self.attributes = Reads::default();
    }

    fn to_message(&self) -> NegotiatorToSchedd {
        NegotiatorToSchedd::SignificantAttributes { version: self.version, attributes: self.attributes.clone() }
    }
}

impl Negotiator {
    pub(super) fn handle_schedd_event(&mut self, schedd: &str, event: LinkEvent<ScheddToNegotiator>, now: Now) {
        use ScheddToNegotiator::*;
        match event {
            LinkEvent::Opened | LinkEvent::Closed => self.disconnect_schedd(schedd),
            LinkEvent::Received(Hello { address, claims, .. }) => self.register_schedd(schedd, address, claims, now),
            LinkEvent::Received(Update(update)) => self.apply_queue_update(schedd, update, now),
            LinkEvent::Received(CommandResult(id, response)) => {
                self.handle_response(id, Recipient::Schedd(schedd.into()), response)
            }
        }
    }

    fn register_schedd(&mut self, schedd: &str, address: String, claims: Vec<ServedClaim>, now: Now) {
        tracing::info!("schedd {schedd} has connected");
        self.disconnect_schedd(schedd);
        self.publish_significant_attributes();
        self.schedds.insert(
            schedd.to_owned(),
            ScheddSession {
                address,
                is_synced: false,
                last_sequence_number: 0,
                reusing_submitters: Vec::new(),
                excluded_requests: Vec::new(),
                renew_at: now.monotonic,
                clock: Default::default(),
            },
        );
        let term = self.term;
        let uid_domain = self.matchmaker.policy().uid_domain.clone();
        self.effects.to_schedds.push((schedd.to_owned(), NegotiatorToSchedd::Welcome { term, uid_domain }));
        self.effects.to_schedds.push((schedd.to_owned(), self.significant_attributes.to_message()));
        self.resend_schedd_address(schedd);
        self.replace_served_claims(schedd, claims, now);
    }

    fn disconnect_schedd(&mut self, schedd: &str) {
        self.schedds.remove(schedd);
        self.matchmaker.set_start_allowance(schedd, None);
        self.matchmaker.withdraw_requests(schedd);
        self.cancel_pending_responses(&Recipient::Schedd(schedd.into()));
    }

    fn apply_queue_update(&mut self, name: &str, update: QueueUpdate, now: Now) {
        let Some(schedd) = self.schedds.get_mut(name) else { return };
        schedd.last_sequence_number = update.sequence_number;
        schedd.clock = (update.clock, now.monotonic);
        self.matchmaker.set_start_allowance(name, update.start_allowance);
        if let Some(version) = update.significant_version {
            schedd.is_synced = version == self.significant_attributes.version;
            self.matchmaker.withdraw_requests(name);
            schedd.excluded_requests.clear();
        }
        for change in update.requests.into_iter().filter(|_| schedd.is_synced) {
            let policy = self.matchmaker.policy();
            match change {
                RequestChange::Put { last_job, ad, .. }
                    if policy.constraints.excludes_job(&ad, name, &policy.uid_domain) =>
                {
                    self.matchmaker.resize_request(name, last_job, 0);
                    schedd.excluded_requests.push(last_job);
                }
                RequestChange::Resize { last_job, count } => self.matchmaker.resize_request(name, last_job, count),
                RequestChange::Put { last_job, count, ad } => {
                    let result = attr::check_literal_attributes(&ad).map_err(String::from).and_then(|()| {
                        self.matchmaker
                            .put_request(name, last_job, count, Arc::new(ad))
                            .map_err(|error| error.to_string())
                    });
                    if let Err(reason) = result {
                        tracing::warn!("ignoring an invalid request from schedd {name}: {reason}");
                    }
                }
            }
        }
        for claim in update.opened {
            self.handle_claim_opened(name, claim);
        }
        for claim in update.closed {
            self.handle_claim_closed(name, claim, now);
        }
    }

    /// Tells the schedds to regroup their jobs if the set of significant attributes has changed.
    pub(super) fn publish_significant_attributes(&mut self) {
        let attributes = self.matchmaker.get_significant_attributes();
        if attributes == self.significant_attributes.attributes {
            return;
        }
        self.significant_attributes =
            SignificantAttributes { version: self.significant_attributes.version + 1, attributes };
        for (name, schedd) in &mut self.schedds {
            schedd.is_synced = false;
            self.matchmaker.withdraw_requests(name);
            self.effects.to_schedds.push((name.clone(), self.significant_attributes.to_message()));
        }
    }

    pub(super) fn send_cycle_results(&mut self, now: Now, seed: u64) {
        let mut reasons = BTreeMap::<_, Vec<_>>::new();
        for reason in self.matchmaker.take_reason_updates(now.unix(), seed) {
            reasons.entry(reason.schedd).or_default().push((reason.last_job, reason.pending_reason));
        }
        // Claim reuse is allowed only if all schedds are synced, because an unknown request may be entitled to a claim.
        let reuse = if self.schedds.values().all(|schedd| schedd.is_synced) {
            self.matchmaker.list_reuse_permissions()
        } else {
            Vec::new()
        };
        let interval = self.matchmaker.policy().interval;
        let constraints = &self.matchmaker.policy().constraints;
        for (name, schedd) in &mut self.schedds {
            let permits =
                reuse.iter().filter(|reuse| reuse.schedd.as_deref().is_none_or(|only_schedd| only_schedd == name));
            let permits = permits.filter(|reuse| !constraints.excludes_submitter(&reuse.submitter, name));
            let reusing_submitters: Vec<String> = permits.map(|reuse| reuse.submitter.to_string()).collect();
            let excluded = schedd.excluded_requests.drain(..).map(|job| (job, Some(PendingReason::SubmitterExcluded)));
            let pending_reasons: Vec<_> = excluded.chain(reasons.remove(name.as_str()).unwrap_or_default()).collect();
            if pending_reasons.is_empty()
                && reusing_submitters == schedd.reusing_submitters
                && (reusing_submitters.is_empty() || now.monotonic < schedd.renew_at)
            {
                continue;
            }
            schedd.reusing_submitters = reusing_submitters.clone();
            schedd.renew_at = now.monotonic + interval;
            let message = NegotiatorToSchedd::CycleResult {
                last_sequence_number: schedd.last_sequence_number,
                pending_reasons,
                reusing_submitters,
                reuse_duration: interval * REUSE_INTERVAL_COUNT,
            };
            self.effects.to_schedds.push((name.clone(), message));
        }
    }
}
