//! The session with the negotiator: what has been sent on the current connection, and what has been received.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use kuntur_model::{ClaimId, JobId, Now, PendingReason};
use kuntur_protocol::messages::{
    LinkEvent, NegotiatorToSchedd, QueueUpdate, RequestChange, ScheddToNegotiator, ServedClaim,
};

use super::Schedd;
use super::claims::local::is_local_claim;
use super::queue::requests::{MatchStatus, RequestTable};

/// The maximum delay of an update that only reports jobs started by claim reuse.
const UPDATE_DEBOUNCE: Duration = Duration::from_millis(50);

/// A request as the negotiator knows it.
#[derive(Default)]
struct SentRequest {
    /// The sequence number of the update that carried its ad.
    sequence_number: u64,
    pending_reason: Option<PendingReason>,
}

#[derive(Default)]
pub(super) struct NegotiatorSession {
    /// The election term of the last negotiator that sent `Welcome`. It is the only field that outlives a connection.
    term: u64,
    is_connected: bool,
    /// Whether the negotiator has sent the significant attributes. No request is sent before that.
    has_significant_attributes: bool,
    sequence_number: u64,
    next_update: QueueUpdate,
    update_deadline: Option<Duration>,
    sent_start_allowance: Option<u32>,
    sent_requests: BTreeMap<JobId, SentRequest>,
    /// The requests that no cycle has processed, with the sequence number of the update that carried each.
    unacknowledged: VecDeque<(u64, JobId)>,
    reusing_submitters: BTreeSet<String>,
    reuse_deadline: Duration,
}

impl Schedd {
    pub(super) fn handle_negotiator_event(&mut self, event: LinkEvent<NegotiatorToSchedd>, now: Now) {
        match event {
            LinkEvent::Opened => {
                self.reset_negotiator_session(true);
                self.effects.to_negotiator.push(ScheddToNegotiator::Hello {
                    address: self.identity.address.clone(),
                    pin: self.identity.pin,
                    claims: self.claims.list_negotiated_claims(),
                });
            }
            LinkEvent::Closed => self.reset_negotiator_session(false),
            LinkEvent::Received(message) => self.handle_negotiator_message(message, now),
        }
    }

    fn handle_negotiator_message(&mut self, message: NegotiatorToSchedd, now: Now) {
        match message {
            NegotiatorToSchedd::Welcome { term, uid_domain } => {
                self.negotiator.term = term;
                self.queue.requests.uid_domain = uid_domain;
            }
            NegotiatorToSchedd::SignificantAttributes { version, attributes } => {
                self.queue.regroup(attributes);
                self.negotiator.reset_requests(version);
            }
            NegotiatorToSchedd::CycleResult {
                last_sequence_number,
                pending_reasons,
                reusing_submitters,
                reuse_duration,
            } => {
                self.negotiator.apply_cycle_result(last_sequence_number, pending_reasons, &mut self.queue.requests);
                self.negotiator.reusing_submitters = reusing_submitters.into_iter().collect();
                self.negotiator.reuse_deadline = now.monotonic.saturating_add(reuse_duration);
                self.recall_all_ineligible_jobs(now);
            }
            NegotiatorToSchedd::ClaimGone(claim) => self.handle_claim_gone(claim, now),
            NegotiatorToSchedd::Reconfig(command_id) => self.effects.reconfig_commands.push(command_id),
            // The runtime handles this, because it owns the authenticator.
            NegotiatorToSchedd::RevokedTokens(_) => {}
        }
    }

    fn reset_negotiator_session(&mut self, is_connected: bool) {
        self.negotiator = NegotiatorSession { term: self.negotiator.term, is_connected, ..Default::default() };
        self.effects.to_negotiator.clear();
        self.effects.reconfig_commands.clear();
    }

    pub(super) fn send_queue_update(&mut self, now: Now) {
        let start_allowance = self.get_start_allowance();
        if let Some(update) = self.negotiator.take_update(&mut self.queue.requests, start_allowance, now.monotonic) {
            let clock = self.epoch + now.monotonic;
            self.effects.to_negotiator.push(ScheddToNegotiator::Update(QueueUpdate { clock, ..update }));
        }
    }
}

impl NegotiatorSession {
    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Makes the next update replace all requests.
    fn reset_requests(&mut self, version: u64) {
        self.has_significant_attributes = true;
        self.next_update.significant_version = Some(version);
        self.sent_requests.clear();
        self.unacknowledged.clear();
    }

    pub fn record_claim_opened(&mut self, claim: ServedClaim) {
        self.next_update.opened.extend((self.is_connected && !is_local_claim(claim.id)).then_some(claim));
    }

    pub fn record_claim_closed(&mut self, claim: ClaimId) {
        self.next_update.closed.extend((self.is_connected && !is_local_claim(claim)).then_some(claim));
    }

    /// Returns the update to send at `now`, if any.
    fn take_update(
        &mut self,
        requests: &mut RequestTable,
        start_allowance: Option<u32>,
        now: Duration,
    ) -> Option<QueueUpdate> {
        if !self.has_significant_attributes {
            requests.dirty.clear();
        }
        let is_urgent = std::mem::take(&mut requests.is_urgent);
        let has_new_allowance = self.has_significant_attributes && start_allowance != self.sent_start_allowance;
        if self.next_update == QueueUpdate::default() && !has_new_allowance {
            if requests.dirty.is_empty() {
                return None;
            }
            if !is_urgent && now < *self.update_deadline.get_or_insert(now + UPDATE_DEBOUNCE) {
                return None;
            }
        }
        self.update_deadline = None;
        self.sent_start_allowance = start_allowance;
        self.sequence_number += 1;
        let dirty = std::mem::take(&mut requests.dirty);
        let changes = dirty.into_iter().filter_map(|last_job| self.build_request_change(last_job, requests)).collect();
        Some(QueueUpdate {
            sequence_number: self.sequence_number,
            requests: changes,
            start_allowance,
            ..std::mem::take(&mut self.next_update)
        })
    }

    fn build_request_change(&mut self, last_job: JobId, requests: &mut RequestTable) -> Option<RequestChange> {
        let Some(request) = requests.get_mut(last_job) else {
            return self.sent_requests.remove(&last_job).map(|_| RequestChange::Resize { last_job, count: 0 });
        };
        if std::mem::replace(&mut request.is_advertised, true) {
            return Some(RequestChange::Resize { last_job, count: request.count() });
        }
        self.sent_requests.entry(last_job).or_default().sequence_number = self.sequence_number;
        self.unacknowledged.push_back((self.sequence_number, last_job));
        Some(RequestChange::Put { last_job, count: request.count(), ad: request.build_ad() })
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.update_deadline
    }

    /// Updates the status of the requests sent up to `last_sequence_number`. `reasons` lists only changes, so other requests
    /// keep their last reason.
    fn apply_cycle_result(
        &mut self,
        last_sequence_number: u64,
        reasons: Vec<(JobId, Option<PendingReason>)>,
        requests: &mut RequestTable,
    ) {
        let acknowledged_count =
            self.unacknowledged.partition_point(|(sequence_number, _)| *sequence_number <= last_sequence_number);
        let mut updated_requests: Vec<JobId> =
            self.unacknowledged.drain(..acknowledged_count).map(|(_, last_job)| last_job).collect();
        for (last_job, pending_reason) in reasons {
            if let Some(sent) = self.sent_requests.get_mut(&last_job) {
                sent.pending_reason = pending_reason;
                updated_requests.push(last_job);
            }
        }
        for last_job in updated_requests {
            if let Some(sent) =
                self.sent_requests.get(&last_job).filter(|sent| sent.sequence_number <= last_sequence_number)
            {
                requests.set_match_status(
                    last_job,
                    sent.pending_reason.clone().map_or(MatchStatus::Matched, MatchStatus::Unmatched),
                );
            }
        }
    }

    pub fn permits_reuse(&self, submitter: &str, now: Duration) -> bool {
        now < self.reuse_deadline && self.reusing_submitters.contains(submitter)
    }
}
