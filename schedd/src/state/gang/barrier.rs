//! The start barrier of a gang. Each member sends a `Fetch`, and none gets the job until all have.
//!
//! Barriers are not stored, because a startd repeats its `Fetch` on a new connection.

use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_model::{ClaimId, Gang, GangPosition, JobId, Now};
use kuntur_protocol::credentials::Ticket;

use crate::state::Schedd;
use crate::state::claims::reuse::can_member_run;
use crate::state::claims::startd::UNKNOWN_TICKET_TTL_SECONDS;
use crate::store::ClaimRecord;

/// The members that have arrived, by job and first claim id, and then by member index.
#[derive(Default)]
pub struct GangBarriers(BTreeMap<BarrierKey, BTreeMap<u32, ClaimRecord>>);

type BarrierKey = (JobId, ClaimId);

impl GangBarriers {
    /// Returns the number of members of `job` that have arrived, and the gang's size.
    pub fn count_members(&self, job: JobId) -> Option<(u32, u32)> {
        let (_, members) = self.0.range((job, ClaimId(0))..=(job, ClaimId(u64::MAX))).next_back()?;
        Some((members.len() as u32, members.values().next()?.ticket.gang_position?.member_count))
    }

    /// Returns the first job from `start_id` on that has a barrier.
    pub fn find_next_job(&self, start_id: JobId) -> Option<JobId> {
        self.0.range((start_id, ClaimId(0))..).next().map(|((job, _), _)| *job)
    }

    pub fn remove_startd(&mut self, startd: &str) {
        for members in self.0.values_mut() {
            members.retain(|_, record| record.ticket.startd != startd);
        }
        self.0.retain(|_, members| !members.is_empty());
    }
}

impl Schedd {
    pub(in crate::state) fn handle_member_fetch(
        &mut self,
        ticket: Ticket,
        member: GangPosition,
        slot: &Ad,
        offered_slot: Ad,
        now: Now,
    ) {
        let key = (ticket.job, member.first_claim);
        let claim = ticket.claim;
        let startd = ticket.startd.clone();
        let record = self
            .validate_gang_size(ticket.job, member)
            .and_then(|()| if self.gangs.has_members(ticket.job) { Ok(()) } else { self.check_start_allowance() })
            .and_then(|()| self.build_claim_record(ticket.job, ticket, slot, offered_slot, now));
        match record {
            Ok(record) => _ = self.barriers.0.entry(key).or_default().insert(member.index, record),
            Err(reason) => {
                self.reject_claim(&startd, claim, reason, now);
                return self.reject_barrier(key, reason, now);
            }
        }
        // A member with a stale ticket is about to present a new one, or to leave.
        let members = &self.barriers.0[&key];
        if members.len() == member.member_count as usize
            && members.values().all(|record| self.check_ticket_validity(&record.ticket, now).is_ok())
        {
            self.release_barrier(key, now);
        }
    }

    /// Checks the size of the match: an idle gang needs all its members, and a running one needs one replacement.
    fn validate_gang_size(&self, id: JobId, member: GangPosition) -> Result<(), &'static str> {
        let job = self.queue.get(id).and_then(|job| job.get_request_ad()).ok_or("the job is no longer runnable")?;
        let gang = Gang::from_ad(&job)
            .ok()
            .flatten()
            .filter(|gang| (gang.min_size..=gang.max_size).contains(&member.member_count));
        gang.map(drop).ok_or("the match has the wrong number of members for the job")
    }

    fn release_barrier(&mut self, key @ (id, _): BarrierKey, now: Now) {
        let job = &self.queue.get_job(id).ad;
        let unsuitable =
            self.barriers.0[&key].iter().find(|(_, record)| !can_member_run(job, record, now)).map(|(index, _)| *index);
        // Reject it first, because the negotiator attributes the failure to the first claim that closes.
        let unsuitable = unsuitable.and_then(|index| self.barriers.0.get_mut(&key)?.remove(&index));
        let result = match unsuitable {
            Some(ClaimRecord { ticket, .. }) => {
                self.reject_claim(&ticket.startd, ticket.claim, "the job does not match this slot", now);
                Err("the job does not match another member's slot")
            }
            None => self.start_members(id, self.barriers.0[&key].values().cloned().collect(), now),
        };
        match result {
            Ok(()) => drop(self.barriers.0.remove(&key)),
            Err(reason) => self.reject_barrier(key, reason, now),
        }
    }

    /// Rejects all members of the barrier that `claim` was waiting at, if any.
    pub(in crate::state) fn handle_member_left(&mut self, startd: &str, claim: ClaimId, now: Now) {
        let is_leaving_member = |record: &ClaimRecord| record.ticket.claim == claim && record.ticket.startd == startd;
        let barrier_key = self.barriers.0.iter_mut().find_map(|(key, members)| {
            members.extract_if(.., |_, record| is_leaving_member(record)).next().map(|_| *key)
        });
        if let Some(key) = barrier_key {
            self.reject_claim(startd, claim, "the startd abandoned the claim", now);
            self.reject_barrier(key, "another member's claim was abandoned", now);
        }
    }

    /// Rejects the members whose job has been held or removed, or has started on other claims.
    pub(in crate::state) fn reject_obsolete_barriers(&mut self, now: Now) {
        let is_obsolete =
            |(id, _): &BarrierKey| self.queue.get(*id).is_none_or(|job| !job.is_runnable() && !job.needs_replacement);
        for key in self.barriers.0.keys().copied().filter(is_obsolete).collect::<Vec<_>>() {
            self.reject_barrier(key, "the job is no longer runnable", now);
        }
    }

    fn reject_barrier(&mut self, key: BarrierKey, reason: &str, now: Now) {
        for ClaimRecord { ticket, .. } in self.barriers.0.remove(&key).into_iter().flat_map(BTreeMap::into_values) {
            self.reject_claim(&ticket.startd, ticket.claim, reason, now);
        }
    }

    /// Closes `claim` for the maximum ticket lifetime, because it may have a newer ticket than the one presented.
    fn reject_claim(&mut self, startd: &str, claim: ClaimId, reason: &str, now: Now) {
        self.close_claim(claim, self.get_ticket_time(now) + UNKNOWN_TICKET_TTL_SECONDS);
        self.send_release_claim(startd, claim, reason);
    }
}
