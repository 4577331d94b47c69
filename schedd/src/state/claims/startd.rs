//! Handles messages from startds: opening claims, starting runs and closing claims.

use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, JobId, Now, RunId, attr, hold_code};
use kuntur_protocol::credentials::Ticket;
use kuntur_protocol::messages::{LinkEvent, ResourceUsage, RunOutcome, ScheddToStartd, ServedClaim, StartdToSchedd};

use super::{Claim, RunPhase, local};
use crate::state::Schedd;
use crate::state::job::transitions::{Hold, truncate_text};
use crate::state::job::{accounting, expansion};
use crate::store::{Change, ClaimRecord, ReuseKey, RunRecord, VacateMode};

/// How long a closed claim is remembered if its ticket's expiry is unknown. It exceeds the lifetime of any ticket.
pub const UNKNOWN_TICKET_TTL_SECONDS: i64 = 3600;

impl Schedd {
    pub(in crate::state) fn handle_startd_event(&mut self, startd: &str, event: LinkEvent<StartdToSchedd>, now: Now) {
        self.resolve_pending_resume(startd, &event, now);
        let LinkEvent::Received(message) = event else {
            self.barriers.remove_startd(startd);
            // Messages for the previous connection must not be sent on the next one.
            return self.effects.to_startds.retain(|(peer, _)| peer != startd);
        };
        self.claims.renew_leases(startd, now.monotonic);
        match message {
            StartdToSchedd::Hello { claims } => self.handle_hello(startd, &claims, now),
            StartdToSchedd::Fetch { claim, ticket, slot, offered: offered_slot } => {
                self.handle_fetch(startd, claim, &ticket, &slot, offered_slot, now)
            }
            StartdToSchedd::ClaimAbandoned { claim } => match self.find_startd_claim(startd, claim) {
                Some(_) => self.handle_claim_gone(claim, now),
                None => self.handle_member_left(startd, claim, now),
            },
            StartdToSchedd::Started { claim, run } => self.handle_started(startd, claim, run, RunPhase::Executing, now),
            StartdToSchedd::Exited { claim, run } => {
                self.handle_started(startd, claim, run, RunPhase::TransferringOutput, now)
            }
            StartdToSchedd::Ended { claim, run, outcome, usage, accepts_next_job } => match self
                .find_startd_claim(startd, claim)
            {
                Some(claim) if claim.run.id == run => self.handle_ended(&claim, outcome, usage, accepts_next_job, now),
                Some(claim) => self.send_run(&claim),
                None => self.send_release_claim(startd, claim, "the claim is closed"),
            },
            StartdToSchedd::Suspended { claim, run, reason } => self.handle_suspended(startd, claim, run, reason, now),
            StartdToSchedd::Usage { claim, run, usage } => {
                if let Some(claim) = self.find_claim_for_run(startd, claim, run).filter(|claim| !claim.run.stopping) {
                    self.record_usage(&claim, usage, now);
                }
            }
            StartdToSchedd::Continued { claim, run, outcome, usage, next_run } => {
                if let Some(claim) = self.find_claim_for_run(startd, claim, run) {
                    self.handle_continued(&claim, outcome, usage, next_run, now);
                }
            }
            StartdToSchedd::Returned { claim, run } => {
                if let Some(claim) = self.find_startd_claim(startd, claim) {
                    self.handle_returned(&claim, run, now);
                }
            }
            // The runtime handles this, because it writes the files.
            StartdToSchedd::Outputs { .. } => {}
            StartdToSchedd::Heartbeat(time) => self.send_to_startd(startd, ScheddToStartd::Heartbeat(time)),
            // The runtime handles this, because it owns the pending requests.
            StartdToSchedd::TailResult { .. } => {}
        }
    }

    /// Returns claim `id` if it is on `startd` and `run` is its current run.
    pub(in crate::state) fn find_claim_for_run(&self, startd: &str, id: ClaimId, run: RunId) -> Option<Claim> {
        self.find_startd_claim(startd, id).filter(|claim| claim.run.id == run)
    }

    fn find_startd_claim(&self, startd: &str, id: ClaimId) -> Option<Claim> {
        self.claims.get(id).filter(|claim| claim.startd() == startd).cloned()
    }

    fn handle_hello(&mut self, startd: &str, reported_claims: &[ClaimId], now: Now) {
        let mut missing_claims = self.claims.get_startd_claims(startd);
        for id in reported_claims {
            missing_claims.remove(id);
        }
        for id in missing_claims {
            self.handle_claim_gone(id, now);
        }
    }

    fn handle_fetch(&mut self, startd: &str, id: ClaimId, ticket: &str, slot: &Ad, offered_slot: Ad, now: Now) {
        if let Some(claim) = self.find_startd_claim(startd, id) {
            return self.send_run(&claim);
        }
        let result = self.verify_ticket(startd, id, ticket).and_then(|ticket| match ticket.gang_position {
            Some(member) => {
                self.handle_member_fetch(ticket, member, slot, offered_slot, now);
                Ok(())
            }
            None => self.redeem_ticket(ticket, slot, offered_slot, now),
        });
        if let Err(reason) = result {
            self.send_release_claim(startd, id, reason);
        }
    }

    /// Verifies the signature and the scope of a ticket. A failure leaves the claim unchanged, because the sender may
    /// not own it.
    fn verify_ticket(&self, startd: &str, id: ClaimId, signed_ticket: &str) -> Result<Ticket, &'static str> {
        let ticket =
            self.identity.key.verify_ticket(signed_ticket).ok_or("the ticket is not signed with the pool's key")?;
        if ticket.claim != id || ticket.schedd != self.identity.name || ticket.startd != startd {
            return Err("the ticket is for another claim, schedd or machine");
        }
        if self.claims.is_closed(id) || self.claims.get(id).is_some() {
            return Err("the ticket has been used");
        }
        Ok(ticket)
    }

    fn redeem_ticket(&mut self, ticket: Ticket, slot: &Ad, offered_slot: Ad, now: Now) -> Result<(), &'static str> {
        let claim = ticket.claim;
        let expires = ticket.expires;
        self.local_matches.remove_match(ticket.job);
        let selection = self
            .check_ticket_validity(&ticket, now)
            .and_then(|()| self.select_first_job(&ticket, slot, &offered_slot, now));
        let result = selection.and_then(|job| {
            let record = self.build_claim_record(job, ticket, slot, offered_slot, now)?;
            let record = self.open_claim(record);
            self.dispatch_and_start(record, job, now)
        });
        result.inspect_err(|_| self.close_claim(claim, expires))
    }

    pub(in crate::state) fn check_ticket_validity(&self, ticket: &Ticket, now: Now) -> Result<(), &'static str> {
        if self.get_ticket_time(now) >= ticket.expires {
            return Err("the ticket has expired");
        }
        if ticket.term < self.negotiator.term() {
            return Err("the ticket is from a previous leader's term");
        }
        Ok(())
    }

    pub(in crate::state) fn build_claim_record(
        &self,
        job: JobId,
        ticket: Ticket,
        slot: &Ad,
        offered_slot: Ad,
        now: Now,
    ) -> Result<ClaimRecord, &'static str> {
        slot.check_headroom().and(offered_slot.check_headroom()).map_err(|_| "the slot's ad is too large to store")?;
        let reuse_key = ReuseKey::from_job(&self.queue.get_job(job).ad, &offered_slot, now);
        let slot_overrides =
            slot.differences(&offered_slot).map(|name| (name, slot.get(name).cloned().unwrap_or_default())).collect();
        let slot = truncate_text(&slot.string(&*attr::NAME).unwrap_or_else(|| ticket.startd.clone()));
        Ok(ClaimRecord { ticket, slot, offered_slot, slot_overrides, reuse_key, gang_node: None })
    }

    pub(in crate::state) fn open_claim(&mut self, record: ClaimRecord) -> Arc<ClaimRecord> {
        let record = self.claims.share_slot_ad(record);
        self.negotiator
            .record_claim_opened(ServedClaim { id: record.ticket.claim, startd: record.ticket.startd.clone() });
        self.effects.changes.push(Change::OpenClaim(record.clone()));
        record
    }

    fn dispatch_and_start(&mut self, record: Arc<ClaimRecord>, job: JobId, now: Now) -> Result<(), &'static str> {
        let expanded = expansion::expand_for_run(&self.queue.get_job(job).ad, &record, now).map_err(|reason| {
            self.hold_job(job, Hold { reason, code: hold_code::CANNOT_START, subcode: 0 }, now);
            "the job was held because $$() expansion failed"
        })?;
        let run = self.dispatch_job(job, &record, expanded, now);
        self.start_run(record, job, run.attempt, now);
        Ok(())
    }

    pub(in crate::state) fn start_run(&mut self, record: Arc<ClaimRecord>, job: JobId, attempt: u32, now: Now) {
        let claim = self.assign_run(record, RunId { job, attempt }, now);
        self.send_run(&claim);
    }

    /// Makes `id` the current run of the claim of `record`.
    pub(super) fn assign_run(&mut self, record: Arc<ClaimRecord>, id: RunId, now: Now) -> Claim {
        let claim = record.ticket.claim;
        let job = id.job;
        tracing::debug!("job {job} goes to {} under claim {claim}", record.ticket.startd);
        let lease = self.settings.get_lease_duration(&self.queue.get_job(job).ad);
        let run = RunRecord {
            id,
            lease,
            started: false,
            stopping: false,
            vacating: None,
            is_vacated_by_policy: false,
            is_suspended_by_user: None,
        };
        self.claims.assign_run(record, run, now.monotonic);
        self.edit_run(claim, |_| {})
    }

    fn handle_started(&mut self, startd: &str, id: ClaimId, run: RunId, phase: RunPhase, now: Now) {
        let Some(claim) = self.find_claim_for_run(startd, id, run) else {
            return self.send_to_startd(startd, ScheddToStartd::Stop { claim: id, run, fast: false });
        };
        self.claims.set_phase(id, phase);
        if !claim.run.started {
            self.edit_run(id, |run| run.started = true);
            match claim.node() {
                Some(node) => self.record_member_start(&claim, node, now),
                None => self.record_start(&claim, now),
            }
            self.queue.compact_job(run.job);
        }
        self.defer_resume(&claim, now);
        self.send_user_suspension(&claim);
        self.send_stop_if_requested(&claim);
    }

    fn handle_ended(
        &mut self,
        claim: &Claim,
        outcome: RunOutcome,
        usage: ResourceUsage,
        accepts_next_job: bool,
        now: Now,
    ) {
        let can_reuse_claim =
            accepts_next_job && claim.run.vacating.is_none() && !matches!(outcome, RunOutcome::Refused { .. });
        let short_run_count = self.take_back_prefetched_jobs(claim.id(), false, now);
        self.handle_run_end(claim, outcome, usage, now);
        let next = if can_reuse_claim && claim.node().is_none() {
            self.select_next_job(&claim.record, now)
        } else {
            Err("the claim is not reusable")
        };
        let result = next.and_then(|job| {
            self.queue.requests.remove_without_urgency(job);
            self.dispatch_and_start(claim.record.clone(), job, now)?;
            self.prefetch_jobs(claim.id(), short_run_count, usage.wall, now);
            Ok(())
        });
        if let Err(reason) = result {
            self.close_claim(claim.id(), claim.record.ticket.expires);
            self.send_release_claim(claim.startd(), claim.id(), reason);
        }
    }

    pub(in crate::state) fn handle_claim_gone(&mut self, id: ClaimId, now: Now) {
        if self.claims.get(id).is_some() {
            self.handle_claim_loss(id, "its machine no longer has the claim", now);
        } else if !self.claims.is_closed(id) {
            // Its `Fetch` may still be in transit.
            self.close_claim(id, self.get_ticket_time(now) + UNKNOWN_TICKET_TTL_SECONDS);
        }
    }

    /// Requeues the job of a claim whose run is known to have ended without a result, and closes the claim.
    pub(in crate::state) fn handle_claim_loss(&mut self, id: ClaimId, reason: &str, now: Now) {
        let Some(claim) = self.claims.get(id).filter(|claim| !self.prefetches.defer_loss(claim)).cloned() else {
            return;
        };
        tracing::info!("the run of job {} on {} is lost: {reason}", claim.run.id.job, claim.startd());
        let outcome = RunOutcome::Evicted { reason: reason.to_owned(), preemption_reason: None };
        self.take_back_prefetched_jobs(id, true, now);
        self.handle_run_end(&claim, outcome, ResourceUsage::default(), now);
        self.close_claim(id, claim.record.ticket.expires);
    }

    pub(in crate::state) fn close_claim(&mut self, id: ClaimId, ticket_expires: i64) {
        self.claims.close(id, ticket_expires);
        self.negotiator.record_claim_closed(id);
        self.effects.changes.push(Change::CloseClaim { id, ticket_expires });
    }

    /// Stops the run of `job`, if any, and discards its result. The job keeps its claim until the startd reports the
    /// end.
    pub(in crate::state) fn stop_run(&mut self, job: JobId) {
        self.stop_prefetched_run(job);
        self.stop_claims(job, |run| run.stopping = true);
    }

    /// Evicts the run of `job`, if any. The job stays running until the startd reports the end.
    pub(in crate::state) fn vacate_job(&mut self, job: JobId, fast: bool) {
        let mode = if fast { VacateMode::Fast } else { VacateMode::Graceful };
        self.stop_claims(job, |run| run.vacating = run.vacating.max(Some(mode)));
    }

    pub(in crate::state) fn vacate_by_policy(&mut self, job: JobId) {
        let claim = self.queue.get_job(job).claim.and_then(|claim| self.claims.get(claim));
        if claim.is_some_and(|claim| claim.run.vacating.is_none()) {
            self.stop_claims(job, |run| {
                run.vacating = Some(VacateMode::Graceful);
                run.is_vacated_by_policy = true;
            });
        }
    }

    fn stop_claims(&mut self, job: JobId, update_run: impl Fn(&mut RunRecord)) {
        self.mark_gang_stopping(job);
        for id in self.list_job_claims(job) {
            let claim = self.edit_run(id, &update_run);
            self.send_stop_if_requested(&claim);
        }
    }

    pub(super) fn edit_run(&mut self, id: ClaimId, change: impl FnOnce(&mut RunRecord)) -> Claim {
        let claim = self.claims.edit_run(id, change).clone();
        self.effects.changes.push(Change::PutRun(id, claim.run));
        claim
    }

    /// Sends or resends the `Run` message of `claim`.
    fn send_run(&mut self, claim: &Claim) {
        let run = claim.run.id;
        let job = self.build_run_ad(claim);
        self.send_to_startd(
            claim.startd(),
            ScheddToStartd::Run { claim: claim.id(), run, job, lease: claim.run.lease },
        );
        self.send_stop_if_requested(claim);
    }

    /// Returns the job ad to send to the startd of `claim`.
    pub(in crate::state) fn build_run_ad(&self, claim: &Claim) -> Ad {
        let job = self.queue.get_job(claim.run.id.job);
        let mut ad = match &claim.record.gang_node {
            Some(gang_node) => expansion::build_member_ad(&job.ad, gang_node),
            None if job.is_local => return local::to_local_job_ad(expansion::apply_values(&job.ad)),
            None => expansion::apply_values(&job.ad),
        };
        accounting::add_allocation(&mut ad, &claim.record);
        ad
    }

    fn send_stop_if_requested(&mut self, claim: &Claim) {
        if claim.run.stopping && claim.run.vacating.is_none() && self.notify_dag_of_removal(claim.run.id.job) {
            return;
        }
        if !claim.run.stopping
            && claim.run.vacating == Some(VacateMode::Graceful)
            && self.expects_member_outputs(&claim.record)
        {
            self.send_to_startd(claim.startd(), ScheddToStartd::Finish { claim: claim.id(), run: claim.run.id });
        } else if claim.run.stopping || claim.run.vacating.is_some() {
            let fast = claim.run.vacating == Some(VacateMode::Fast);
            self.send_to_startd(claim.startd(), ScheddToStartd::Stop { claim: claim.id(), run: claim.run.id, fast });
        }
    }

    pub(in crate::state) fn send_release_claim(&mut self, startd: &str, claim: ClaimId, reason: &str) {
        self.send_to_startd(startd, ScheddToStartd::ReleaseClaim { claim, reason: reason.to_owned() });
    }

    pub(super) fn send_to_startd(&mut self, startd: &str, message: ScheddToStartd) {
        self.effects.to_startds.push((startd.to_owned(), message));
    }
}
