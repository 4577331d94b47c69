//! Matches that wait for their victims to vacate, which can take hours. A match is withdrawn once it has no job, so
//! that no victim is evicted needlessly.

use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, ClaimStage, JobId, Now};
use kuntur_protocol::messages::*;

use super::Negotiator;
use super::matches::MatchTracker;

/// How many times a ticket is renewed within its validity period.
pub const RENEWALS_PER_TICKET: u32 = 3;

pub struct WaitingMatch {
    startd: String,
    claim: Claim,
    renew_at: Duration,
    /// Whether the startd has been asked to release the match, so that the job can use a free slot.
    is_rematch_requested: bool,
}

impl MatchTracker {
    pub fn list_waiting_claims(&self) -> impl Iterator<Item = &Claim> {
        self.waiting.values().map(|waiting_match| &waiting_match.claim)
    }

    pub fn get_next_renewal(&self) -> Option<Duration> {
        self.waiting.values().map(|waiting_match| waiting_match.renew_at).min()
    }
}

impl Negotiator {
    pub(super) fn update_waiting_match(&mut self, startd: &str, claim: Claim, now: Now) {
        if claim.info.stage == ClaimStage::Waiting {
            let waiting_match =
                WaitingMatch { startd: startd.to_owned(), claim, renew_at: now.monotonic, is_rematch_requested: false };
            self.matches.waiting.entry(waiting_match.claim.id).or_insert(waiting_match);
        } else {
            self.matches.waiting.remove(&claim.id);
        }
    }

    /// Renews the ticket of each waiting match that has a job, and withdraws the others.
    pub(super) fn reconcile_waiting_matches(&mut self, now: Now) {
        for (id, mut waiting_match) in std::mem::take(&mut self.matches.waiting) {
            let needs_renewal = now.monotonic >= waiting_match.renew_at;
            if needs_renewal {
                waiting_match.renew_at = now.monotonic + self.matchmaker.policy().match_timeout / RENEWALS_PER_TICKET;
            }
            // While the schedd is disconnected or not synced, the ticket is not renewed and eventually expires.
            let is_synced = self.schedds.get(&waiting_match.claim.schedd).is_some_and(|schedd| schedd.is_synced);
            match is_synced.then(|| self.find_job_for_claim(&waiting_match.claim)) {
                Some(None) => {
                    self.withdraw_match(waiting_match.startd, id);
                    continue;
                }
                Some(Some((job, is_new))) if is_new || needs_renewal => self.renew_ticket(&waiting_match, job, now),
                _ => {}
            }
            self.matches.waiting.insert(id, waiting_match);
        }
    }

    pub(super) fn withdraw_match(&mut self, startd: String, claim: ClaimId) {
        self.effects
            .to_startds
            .push((startd, NegotiatorToStartd::Withdraw { claim, only_if_no_victim_signalled: false }));
    }

    /// Returns the job for `claim`, and whether it replaces the matched job, which another claim may have run.
    fn find_job_for_claim(&mut self, claim: &Claim) -> Option<(JobId, bool)> {
        let matched = self.matches.jobs.get(&claim.id)?;
        let job = self.matchmaker.get_waiting_job_ad(&claim.schedd, matched.id);
        if job.is_some_and(|job| is_job_unchanged(matched.ad.as_deref(), &job)) {
            return Some((matched.id, false));
        }
        Some((self.matchmaker.find_equivalent_job(&claim.submitter, &claim.schedd, matched.ad.as_ref()?)?, true))
    }

    fn renew_ticket(&mut self, WaitingMatch { startd, claim, .. }: &WaitingMatch, job: JobId, now: Now) {
        let ad = self.matchmaker.get_waiting_job_ad(&claim.schedd, job);
        self.bind_job(claim, job, ad, now);
        let (ticket, valid_for) = self.sign_ticket(startd, claim, job, now);
        self.effects
            .to_startds
            .push((startd.clone(), NegotiatorToStartd::Renew { claim: claim.id, job, ticket, valid_for }));
    }

    /// Asks a startd to release a waiting match whose job fits a slot that the cycle left free. At most one match is
    /// released per cycle, because two jobs could fit the same slot.
    pub(super) fn rematch_to_free_slot(&mut self, now: Now, seed: u64) {
        for (id, waiting_match) in
            self.matches.waiting.iter_mut().filter(|(_, waiting_match)| !waiting_match.is_rematch_requested)
        {
            let job = self.matches.jobs.get(id);
            let schedd = &waiting_match.claim.schedd;
            if job.is_some_and(|job| self.matchmaker.has_free_slot_for(*id, schedd, job.id, now.unix(), seed)) {
                waiting_match.is_rematch_requested = true;
                let message = NegotiatorToStartd::Withdraw { claim: *id, only_if_no_victim_signalled: true };
                return self.effects.to_startds.push((waiting_match.startd.clone(), message));
            }
        }
    }
}

/// Returns true if `current` has all attribute values of `original`. Victim selection depends on them, especially on
/// the job priority.
pub fn is_job_unchanged(original: Option<&Ad>, current: &Ad) -> bool {
    original.iter().flat_map(|original| original.iter()).all(|(name, original)| current.get(name) == Some(original))
}
