//! Tracks each open match from the cycle that made it until its claim is confirmed to have ended.
//!
//! A match holds a slot and a job, and the startd and the schedd report on them in any order. The slot is held until
//! the startd reports the end of the claim or, if the startd is disconnected, until the schedd does. The job counts as
//! matched until the schedd responds to the claim, the startd refuses it or disconnects, or the ticket expires.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_matchmaker::ReportedClaim;
use kuntur_model::{ClaimId, JobId, Now, Refusal};
use kuntur_protocol::credentials::Ticket;
use kuntur_protocol::messages::*;

use super::Negotiator;
use super::waiting_matches::WaitingMatch;
use crate::store::{Change, MatchRecord};

/// How long a slot is not matched with an autocluster that it refused.
const MATCH_BACKOFF_SECONDS: i64 = 10;
/// The maximum expected delay between the startd's and the schedd's reports on a claim.
pub const MAX_REPORT_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct MatchTracker {
    /// The startd and schedd names of each open claim.
    claims: BTreeMap<ClaimId, (String, String)>,
    /// Claims whose startd is disconnected, with the last time at which they were known to exist.
    unconfirmed: BTreeMap<ClaimId, Duration>,
    /// The startd and schedd names of each claim that a schedd reports as being served.
    served: BTreeMap<ClaimId, (String, String)>,
    by_startd: BTreeSet<(String, ClaimId)>,
    pub(super) jobs: BTreeMap<ClaimId, MatchedJob>,
    /// Claims on a connected startd that wait for their victims to vacate.
    pub(super) waiting: BTreeMap<ClaimId, WaitingMatch>,
    /// The times at which claims must be checked for expiry.
    timers: BTreeSet<(Duration, ClaimId)>,
    /// Ended claims that are still in the store. Deleting them can wait for the next commit, because a stale record
    /// counts only until its startd reconnects.
    ended: Vec<ClaimId>,
}

pub struct MatchedJob {
    schedd: Rc<str>,
    pub id: JobId,
    /// The job's significant attributes. `None` for a match that was restored from the store.
    pub ad: Option<Arc<Ad>>,
    slot: Rc<str>,
    deadline: Duration,
    /// The reason why the startd released the claim without using it.
    failure: Option<Refusal>,
}

impl MatchTracker {
    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub fn take_ended(&mut self) -> impl Iterator<Item = Change> {
        self.ended.drain(..).map(Change::DeleteMatch)
    }

    #[cfg(feature = "audit")]
    pub fn claim_ids(&self) -> impl Iterator<Item = &ClaimId> {
        let indexed_ids = self.by_startd.iter().map(|(_, claim)| claim);
        indexed_ids.chain(self.unconfirmed.keys()).chain(self.jobs.keys()).chain(self.waiting.keys())
    }

    fn list_claims_of_startd(&self, startd: &str) -> Vec<ClaimId> {
        let range = (startd.to_owned(), ClaimId(0))..=(startd.to_owned(), ClaimId(u64::MAX));
        self.by_startd.range(range).map(|(_, claim)| *claim).collect()
    }

    /// Keeps `claim` in `by_startd` for as long as the startd or the schedd reports it.
    fn update_startd_index(&mut self, startd: &str, claim: ClaimId) {
        let entry = (startd.to_owned(), claim);
        match self.claims.contains_key(&claim) || self.served.contains_key(&claim) {
            true => self.by_startd.insert(entry),
            false => self.by_startd.remove(&entry),
        };
    }

    fn is_held_by(&self, claim: ClaimId, startd: &str) -> bool {
        self.claims.get(&claim).is_some_and(|(owner, _)| owner == startd)
    }
}

impl Negotiator {
    pub(super) fn send_matches(&mut self, matches: Vec<kuntur_matchmaker::Match>, now: Now) {
        if !matches.is_empty() {
            self.effects.changes.extend(self.matches.take_ended());
        }
        for new_match in matches {
            self.send_match(new_match, now);
        }
    }

    fn send_match(&mut self, new_match: kuntur_matchmaker::Match, now: Now) -> Option<()> {
        let id = new_match.claim;
        let startd = self.collector.get_startd(&new_match.slot)?.to_owned();
        let claim = Claim {
            id,
            schedd: new_match.schedd.to_string(),
            submitter: new_match.submitter.to_string(),
            parent_slot: new_match.slot.to_string(),
            slot: new_match.slot.to_string(),
            job: Some(new_match.job),
            info: self.matchmaker.get_claim_info(id)?.clone(),
            gang_position: new_match.member,
        };
        self.stats.record_match(&new_match);
        let (ticket, valid_for) = self.sign_ticket(&startd, &claim, new_match.job, now);
        let message = Match {
            claim: id,
            schedd: claim.schedd.clone(),
            submitter: claim.submitter.clone(),
            slot: claim.slot.clone(),
            job_id: new_match.job,
            job: Ad::clone(&new_match.job_ad),
            waits: new_match.is_waiting,
            victims: claim.info.victims.clone(),
            ticket,
            valid_for,
            gang_position: claim.gang_position,
        };
        self.send_schedd_address(&startd, &claim.schedd);
        self.track_claim(&startd, &claim);
        self.collector.expect_acknowledgement(&startd, id, now);
        match claim.gang_position {
            Some(_) => self.add_gang_member(&startd, &claim, Some(new_match.job_ad), now),
            None => self.bind_job(&claim, new_match.job, Some(new_match.job_ad), now),
        }
        self.effects.changes.push(Change::PutMatch(Box::new(MatchRecord { startd: startd.clone(), claim })));
        self.effects.to_startds.push((startd, NegotiatorToStartd::Match(Box::new(message))));
        Some(())
    }

    /// Returns a signed ticket for `claim` and `job`, and its validity period.
    pub(super) fn sign_ticket(&self, startd: &str, claim: &Claim, job: JobId, now: Now) -> (String, Duration) {
        let valid_for = self.matchmaker.policy().match_timeout;
        let schedd_time = self.schedds.get(&claim.schedd).map_or(Duration::ZERO, |schedd| schedd.estimate_clock(now));
        let ticket = Ticket {
            claim: claim.id,
            startd: startd.to_owned(),
            schedd: claim.schedd.clone(),
            submitter: claim.submitter.clone(),
            job,
            limits: claim.info.limits.clone(),
            expires: (schedd_time + valid_for).as_secs() as i64 + 1,
            term: self.term,
            gang_position: claim.gang_position,
        };
        (self.schedd_keys.get(&claim.schedd).unwrap_or(&self.key).sign_ticket(&ticket), valid_for)
    }

    /// Binds `claim` to job `id` for the lifetime of a new ticket, replacing any previously bound job.
    pub(super) fn bind_job(&mut self, claim: &Claim, id: JobId, ad: Option<Arc<Ad>>, now: Now) {
        self.release_job(claim.id);
        self.matchmaker.mark_job_matched(&claim.schedd, id);
        let schedd = claim.schedd.as_str().into();
        let slot = claim.parent_slot.as_str().into();
        let deadline = self.get_ticket_deadline(now);
        self.matches.jobs.insert(claim.id, MatchedJob { schedd, id, ad, slot, deadline, failure: None });
        self.matches.timers.insert((deadline, claim.id));
    }

    /// Returns the time by which a ticket signed at `now` has expired and any use of it has been reported.
    pub(super) fn get_ticket_deadline(&self, now: Now) -> Duration {
        now.monotonic + self.matchmaker.policy().match_timeout + MAX_REPORT_LAG
    }

    fn track_claim(&mut self, startd: &str, claim: &Claim) {
        self.matches.claims.insert(claim.id, (startd.to_owned(), claim.schedd.clone()));
        self.matches.update_startd_index(startd, claim.id);
        self.gang_claims.add_claim(claim);
    }

    pub(super) fn restore_match(&mut self, MatchRecord { startd, claim }: MatchRecord, now: Now) {
        let id = claim.id;
        self.add_gang_member(&startd, &claim, None, now);
        self.handle_claim_update(&startd, claim, now);
        self.mark_unconfirmed(id, now);
    }

    pub(super) fn handle_claim_update(&mut self, startd: &str, claim: Claim, now: Now) {
        if self.matches.claims.contains_key(&claim.id) && !self.matches.is_held_by(claim.id, startd) {
            return tracing::warn!("ignoring claim {} from startd {startd}: it belongs to another startd", claim.id);
        }
        self.track_claim(startd, &claim);
        self.matches.unconfirmed.remove(&claim.id);
        let Claim { id, submitter, parent_slot, slot, info, .. } = &claim;
        self.matchmaker.put_claim(ReportedClaim { id: *id, submitter, parent_slot, slot, claim_info: info.clone() });
        let is_served = self.matches.served.contains_key(id);
        if claim.gang_position.is_some() {
            return self.handle_member_update(startd, claim, is_served);
        }
        // After a restart, only the reported claim identifies its matched job.
        let is_known = is_served || self.matches.jobs.contains_key(id);
        if let Some(job) = claim.job.filter(|job| !is_known && !self.matchmaker.is_job_matched(&claim.schedd, *job)) {
            self.bind_job(&claim, job, None, now);
        }
        self.update_waiting_match(startd, claim, now);
    }

    pub(super) fn handle_claim_refused(&mut self, startd: &str, claim: ClaimId, reason: Refusal, now: Now) {
        if self.matches.is_held_by(claim, startd) {
            self.end_claim(claim, now);
            self.fail_match(claim, reason, now);
        }
    }

    pub(super) fn handle_claim_ended(&mut self, startd: &str, claim: ClaimId, end: ClaimEnd, now: Now) {
        if !self.matches.is_held_by(claim, startd) {
            return;
        }
        self.end_claim(claim, now);
        self.notify_schedd_if_claim_gone(claim);
        match &end {
            ClaimEnd::Served => self.handle_member_served(claim, now),
            ClaimEnd::Unused(reason) => self.abort_gang_match(claim, Some(reason.clone()), now),
            ClaimEnd::Withdrawn => self.abort_gang_match(claim, None, now),
        }
        if end == ClaimEnd::Withdrawn {
            self.release_job(claim);
        }
        self.schedule_job_release(claim, if let ClaimEnd::Unused(reason) = end { Some(reason) } else { None }, now);
    }

    /// Releases the job of `claim` within `MAX_REPORT_LAG`, which gives the schedd time to report whether it is still
    /// idle.
    fn schedule_job_release(&mut self, claim: ClaimId, failure: Option<Refusal>, now: Now) {
        if let Some(job) = self.matches.jobs.get_mut(&claim) {
            job.failure = failure;
            self.matches.timers.remove(&(job.deadline, claim));
            job.deadline = job.deadline.min(now.monotonic + MAX_REPORT_LAG);
            self.matches.timers.insert((job.deadline, claim));
        }
    }

    /// Ends every claim of `startd` that is missing from `reported_claims`, its complete list.
    pub(super) fn end_claims_of_startd(&mut self, startd: &str, reported_claims: &[Claim], now: Now) {
        let reported_claims: BTreeSet<_> = reported_claims.iter().map(|claim| claim.id).collect();
        for claim in
            self.matches.list_claims_of_startd(startd).into_iter().filter(|claim| !reported_claims.contains(claim))
        {
            match self.matches.is_held_by(claim, startd) {
                true => self.handle_claim_ended(startd, claim, ClaimEnd::Served, now),
                false => self.notify_schedd_if_claim_gone(claim),
            }
        }
    }

    /// Handles the disconnection of `startd`. Its claims still count, but their jobs may be matched elsewhere unless
    /// victims are vacating for them. If the startd fetches such a job anyway, the schedd gives it to only one claim.
    pub(super) fn mark_startd_claims_unconfirmed(&mut self, startd: &str, now: Now) {
        for claim in self.matches.list_claims_of_startd(startd) {
            if self.gang_matches.is_unacknowledged(claim) {
                self.abort_gang_match(claim, None, now);
            } else if self.matches.claims.contains_key(&claim) && !self.matches.waiting.contains_key(&claim) {
                self.schedule_job_release(claim, None, now);
            }
            self.mark_unconfirmed(claim, now);
        }
    }

    fn mark_unconfirmed(&mut self, claim: ClaimId, now: Now) {
        if self.matches.claims.contains_key(&claim) {
            let policy = self.matchmaker.policy();
            self.matches.unconfirmed.insert(claim, now.monotonic);
            self.gang_matches.mark_unacknowledged(claim);
            self.matches.waiting.remove(&claim);
            self.matches.timers.extend(
                [policy.match_timeout + 2 * MAX_REPORT_LAG, policy.ad_lifetime]
                    .map(|timeout| (now.monotonic + timeout, claim)),
            );
        }
    }

    /// Replaces the served claims of `schedd` with `claims`, its complete list.
    pub(super) fn replace_served_claims(&mut self, schedd: &str, claims: Vec<ServedClaim>, now: Now) {
        let old_claims: Vec<_> = self.matches.served.extract_if(.., |_, (_, owner)| owner == schedd).collect();
        for (claim, (startd, _)) in &old_claims {
            self.matches.update_startd_index(startd, *claim);
        }
        for claim in claims {
            self.handle_claim_opened(schedd, claim);
        }
        for claim in self.matches.unconfirmed.keys().copied().collect::<Vec<_>>() {
            self.expire_unconfirmed_claim(claim, now);
        }
    }

    /// Returns true if `claim` belongs to a schedd other than `schedd`, whose reports on it are then ignored.
    fn belongs_to_other_schedd(&self, schedd: &str, claim: ClaimId) -> bool {
        [&self.matches.claims, &self.matches.served]
            .iter()
            .any(|table| table.get(&claim).is_some_and(|(_, owner)| owner != schedd))
    }

    pub(super) fn handle_claim_opened(&mut self, schedd: &str, ServedClaim { id, startd }: ServedClaim) {
        if self.belongs_to_other_schedd(schedd, id) {
            return;
        }
        self.matches.served.insert(id, (startd.clone(), schedd.to_owned()));
        self.matches.update_startd_index(&startd, id);
        self.release_job(id);
        self.remove_gang_match(id);
        self.notify_schedd_if_claim_gone(id);
    }

    pub(super) fn handle_claim_closed(&mut self, schedd: &str, claim: ClaimId, now: Now) {
        if self.belongs_to_other_schedd(schedd, claim) {
            return;
        }
        if let Some((startd, _)) = self.matches.served.remove(&claim) {
            self.matches.update_startd_index(&startd, claim);
        }
        let failure = self.matches.jobs.get_mut(&claim).and_then(|job| job.failure.take());
        self.fail_match(
            claim,
            failure.unwrap_or_else(|| "the job does not match the slot that it was given".into()),
            now,
        );
        if self.matches.unconfirmed.contains_key(&claim) {
            self.end_claim(claim, now);
        }
    }

    pub(super) fn process_match_timers(&mut self, now: Now) {
        while let Some((_, claim)) = self.matches.timers.first().copied().filter(|(time, _)| *time <= now.monotonic) {
            self.matches.timers.pop_first();
            let expired_job = self.matches.jobs.get_mut(&claim).filter(|job| job.deadline <= now.monotonic);
            match expired_job.map(|job| job.failure.take()) {
                Some(Some(reason)) => self.fail_match(claim, reason, now),
                Some(None) => _ = self.release_job(claim),
                None => {}
            }
            self.expire_unconfirmed_claim(claim, now);
        }
    }

    /// Ends a claim of a disconnected startd once its ticket has expired and its schedd does not serve it. If the
    /// schedd is disconnected too, the job may still be running, so the claim is ended only if no limit, quota or
    /// ceiling counts it.
    fn expire_unconfirmed_claim(&mut self, claim: ClaimId, now: Now) {
        let (Some(unconfirmed_since), Some((_, schedd))) =
            (self.matches.unconfirmed.get(&claim), self.matches.claims.get(&claim))
        else {
            return;
        };
        let policy = self.matchmaker.policy();
        let elapsed = now.monotonic - *unconfirmed_since;
        let has_ended = match self.schedds.contains_key(schedd) {
            true => !self.matches.served.contains_key(&claim) && elapsed >= policy.match_timeout + 2 * MAX_REPORT_LAG,
            false => elapsed >= policy.ad_lifetime && !self.matchmaker.is_capped(claim),
        };
        if has_ended {
            self.end_claim(claim, now);
        }
    }

    /// Sends `ClaimGone`, so that the schedd can requeue the job without waiting for its lease to expire.
    fn notify_schedd_if_claim_gone(&mut self, claim: ClaimId) {
        let Some((startd, schedd)) = self.matches.served.get(&claim) else { return };
        if self.collector.is_connected(startd) && !self.matches.claims.contains_key(&claim) {
            self.effects.to_schedds.push((schedd.clone(), NegotiatorToSchedd::ClaimGone(claim)));
        }
    }

    fn end_claim(&mut self, claim: ClaimId, now: Now) {
        let Some((startd, _)) = self.matches.claims.remove(&claim) else { return };
        self.matches.update_startd_index(&startd, claim);
        self.matches.unconfirmed.remove(&claim);
        self.matches.waiting.remove(&claim);
        self.matches.ended.push(claim);
        self.free_slot(claim, now);
        self.needs_cycle = true;
    }

    /// Unbinds the job from `claim`, so that it can be matched again if it is still idle.
    fn release_job(&mut self, claim: ClaimId) -> Option<MatchedJob> {
        let job = self.matches.jobs.remove(&claim)?;
        self.matches.timers.remove(&(job.deadline, claim));
        self.matchmaker.release_job(&job.schedd, job.id);
        self.needs_cycle = true;
        Some(job)
    }

    /// Handles a match that started no job. If the job is still idle, its match with that slot backs off.
    fn fail_match(&mut self, claim: ClaimId, reason: Refusal, now: Now) {
        self.abort_gang_match(claim, Some(reason.clone()), now);
        if let Some(MatchedJob { schedd, id, ad: Some(ad), slot, .. }) = self.release_job(claim) {
            self.start_backoff(&schedd, id, &slot, ad, reason, now);
        }
    }

    pub(super) fn start_backoff(
        &mut self,
        schedd: &str,
        id: JobId,
        slot: &str,
        ad: Arc<Ad>,
        reason: Refusal,
        now: Now,
    ) {
        if self.matchmaker.has_request_in_range(schedd, id, id) {
            tracing::debug!("{slot} refused job {id}: {reason}");
            self.matchmaker.record_rejection(slot, ad, now.unix() + MATCH_BACKOFF_SECONDS, reason);
        }
    }
}
