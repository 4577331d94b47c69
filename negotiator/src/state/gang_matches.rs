//! The open matches of a gang. They are bound to its job, renewed and withdrawn as a unit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, ClaimStage, JobId, Now, Refusal};
use kuntur_protocol::messages::*;

use super::Negotiator;
use super::matches::MAX_REPORT_LAG;
use super::waiting_matches::{RENEWALS_PER_TICKET, is_job_unchanged};

#[derive(Default)]
pub struct GangMatches {
    by_first_claim: BTreeMap<ClaimId, GangMatch>,
    first_claims: BTreeMap<ClaimId, ClaimId>,
}

/// The matches of one gang, kept until the schedd has responded to them.
struct GangMatch {
    schedd: String,
    job: JobId,
    /// The job's significant attributes. `None` for a gang that was restored from the store.
    ad: Option<Arc<Ad>>,
    size: usize,
    members: BTreeMap<ClaimId, GangMember>,
    /// `None` once no member waits for victims, so that a gang that still does not start times out.
    renew_at: Option<Duration>,
    deadline: Duration,
    state: GangMatchState,
}

struct GangMember {
    startd: String,
    claim: Claim,
    /// Whether the startd is connected and has reported the claim.
    is_acknowledged: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum GangMatchState {
    Open,
    /// The schedd has responded to a member's startd, and has `MAX_REPORT_LAG` to report the result.
    Served,
    /// All members have been withdrawn. The job stays matched for `MAX_REPORT_LAG`, so that their slots are free when
    /// it is matched again.
    Aborted,
}

impl GangMatches {
    #[cfg(feature = "audit")]
    pub fn claim_ids(&self) -> impl Iterator<Item = &ClaimId> {
        self.first_claims.keys()
    }

    /// Returns the first renewal time or deadline after `now`. An overdue renewal waits for a daemon's message, which
    /// starts a cycle anyway.
    pub fn get_next_deadline(&self, now: Duration) -> Option<Duration> {
        let times = self.by_first_claim.values().flat_map(|gang| [gang.renew_at, Some(gang.deadline)]);
        times.flatten().filter(|time| now < *time).min()
    }

    pub fn mark_unacknowledged(&mut self, claim: ClaimId) {
        if let Some(member) = self.get_member_mut(claim) {
            member.is_acknowledged = false;
        }
    }

    pub fn is_unacknowledged(&mut self, claim: ClaimId) -> bool {
        self.get_member_mut(claim).is_some_and(|member| !member.is_acknowledged)
    }

    fn get_gang_mut(&mut self, claim: ClaimId) -> Option<&mut GangMatch> {
        self.by_first_claim.get_mut(self.first_claims.get(&claim)?)
    }

    fn get_member_mut(&mut self, claim: ClaimId) -> Option<&mut GangMember> {
        self.get_gang_mut(claim)?.members.get_mut(&claim)
    }
}

impl Negotiator {
    /// Adds `claim` to its gang. `ad` is `None` if the claim was restored from the store.
    pub(super) fn add_gang_member(&mut self, startd: &str, claim: &Claim, ad: Option<Arc<Ad>>, now: Now) {
        let Some((position, job)) = claim.gang_position.zip(claim.job) else { return };
        // A restored member has a ticket from a previous leader.
        let needs_renewal = ad.is_none() || claim.info.stage == ClaimStage::Waiting;
        let deadline = self.get_ticket_deadline(now);
        let gang = self.gang_matches.by_first_claim.entry(position.first_claim).or_insert_with(|| GangMatch {
            schedd: claim.schedd.clone(),
            job,
            ad,
            size: position.member_count as usize,
            members: BTreeMap::new(),
            renew_at: None,
            deadline,
            state: GangMatchState::Open,
        });
        gang.renew_at = gang.renew_at.or(needs_renewal.then_some(now.monotonic));
        let member = GangMember { startd: startd.to_owned(), claim: claim.clone(), is_acknowledged: false };
        gang.members.insert(claim.id, member);
        self.gang_matches.first_claims.insert(claim.id, position.first_claim);
    }

    /// Records a startd's report on a member. An unserved member whose gang match no longer exists is withdrawn.
    pub(super) fn handle_member_update(&mut self, startd: &str, claim: Claim, is_served: bool) {
        match self.gang_matches.get_member_mut(claim.id) {
            Some(member) => {
                member.claim = claim;
                member.is_acknowledged = true;
            }
            None if claim.job.is_some() && !is_served => self.withdraw_match(startd.to_owned(), claim.id),
            None => {}
        }
    }

    pub(super) fn handle_member_served(&mut self, claim: ClaimId, now: Now) {
        if let Some(gang) = self.gang_matches.get_gang_mut(claim).filter(|gang| gang.state == GangMatchState::Open) {
            gang.state = GangMatchState::Served;
            gang.deadline = now.monotonic + MAX_REPORT_LAG;
        }
    }

    /// Withdraws all members of the gang of `claim`. With a `slot_failure`, the job's match with that member's slot
    /// backs off.
    pub(super) fn abort_gang_match(&mut self, claim: ClaimId, slot_failure: Option<Refusal>, now: Now) {
        let Some(gang) = self.gang_matches.get_gang_mut(claim).filter(|gang| gang.state != GangMatchState::Aborted)
        else {
            return;
        };
        gang.state = GangMatchState::Aborted;
        gang.deadline = now.monotonic + MAX_REPORT_LAG;
        let schedd = gang.schedd.clone();
        let job = gang.job;
        let ad = gang.ad.clone();
        let slot = gang.members[&claim].claim.parent_slot.clone();
        let members: Vec<_> = gang.members.iter().map(|(id, member)| (member.startd.clone(), *id)).collect();
        for (startd, id) in members {
            self.withdraw_match(startd, id);
        }
        if let Some((ad, reason)) = ad.zip(slot_failure) {
            self.start_backoff(&schedd, job, &slot, ad, reason, now);
        }
    }

    /// Removes the gang match of `claim`, so that its job can be matched again if it is still idle.
    pub(super) fn remove_gang_match(&mut self, claim: ClaimId) {
        let first_claim = self.gang_matches.first_claims.get(&claim);
        let Some(gang) = first_claim.and_then(|first_claim| self.gang_matches.by_first_claim.remove(first_claim))
        else {
            return;
        };
        for id in gang.members.keys() {
            self.gang_matches.first_claims.remove(id);
        }
        self.matchmaker.release_job(&gang.schedd, gang.job);
        self.needs_cycle = true;
    }

    /// Renews the tickets of each complete gang whose job is still idle and unchanged, and withdraws the other gangs.
    pub(super) fn reconcile_gang_matches(&mut self, now: Now) {
        let claim_per_gang =
            self.gang_matches.by_first_claim.values().filter_map(|gang| gang.members.keys().next().copied());
        for claim in claim_per_gang.collect::<Vec<_>>() {
            self.reconcile_gang_match(claim, now);
        }
        // After a restart, one job may have two gang matches: one for its start and one for a replacement member.
        for gang in self.gang_matches.by_first_claim.values() {
            self.matchmaker.mark_job_matched(&gang.schedd, gang.job);
        }
    }

    fn reconcile_gang_match(&mut self, claim: ClaimId, now: Now) {
        let Some(gang) = self.gang_matches.get_gang_mut(claim) else { return };
        if gang.deadline <= now.monotonic {
            self.abort_gang_match(claim, None, now);
            return self.remove_gang_match(claim);
        }
        // While the schedd is disconnected or not synced, the tickets are not renewed and eventually expire.
        if gang.state != GangMatchState::Open || !self.schedds.get(&gang.schedd).is_some_and(|schedd| schedd.is_synced)
        {
            return;
        }
        let job = self.matchmaker.get_waiting_job_ad(&gang.schedd, gang.job);
        let job = job.filter(|job| gang.members.len() == gang.size && is_job_unchanged(gang.ad.as_deref(), job));
        let Some(job) = job else { return self.abort_gang_match(claim, None, now) };
        gang.ad.get_or_insert(job);
        if gang.renew_at.is_some_and(|time| time <= now.monotonic)
            && gang.members.values().all(|member| member.is_acknowledged)
        {
            self.renew_gang_tickets(claim, now);
        }
    }

    fn renew_gang_tickets(&mut self, claim: ClaimId, now: Now) {
        let deadline = self.get_ticket_deadline(now);
        let interval = self.matchmaker.policy().match_timeout / RENEWALS_PER_TICKET;
        let Some(gang) = self.gang_matches.get_gang_mut(claim) else { return };
        let has_waiting_member = gang.members.values().any(|member| member.claim.info.stage == ClaimStage::Waiting);
        gang.deadline = deadline;
        gang.renew_at = has_waiting_member.then_some(now.monotonic + interval);
        let gang = &self.gang_matches.by_first_claim[&self.gang_matches.first_claims[&claim]];
        for GangMember { startd, claim, .. } in gang.members.values() {
            let (ticket, valid_for) = self.sign_ticket(startd, claim, gang.job, now);
            let renewal = NegotiatorToStartd::Renew { claim: claim.id, job: gang.job, ticket, valid_for };
            self.effects.to_startds.push((startd.clone(), renewal));
        }
    }
}
