//! Frees the slots of a gang together, so that its submitter's next gang can use them.
//!
//! Members end one at a time, and each end starts a cycle. Otherwise smaller jobs would take each slot before the last
//! one is free.

use std::collections::BTreeMap;
use std::time::Duration;

use kuntur_model::{ClaimId, Now};
use kuntur_protocol::messages::Claim;

use super::Negotiator;

/// How long the slots of ended members are retained while other members of the gang still run.
const RETENTION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct GangClaims {
    /// Maps the claim of each live member to the claim of its gang's first member.
    first_claims: BTreeMap<ClaimId, ClaimId>,
    /// The number of live members, keyed by the first member's claim.
    live_counts: BTreeMap<ClaimId, usize>,
    /// The retention deadline and the ended claims whose slots are retained, keyed by the first member's claim.
    retained: BTreeMap<ClaimId, (Duration, Vec<ClaimId>)>,
}

impl GangClaims {
    pub fn add_claim(&mut self, claim: &Claim) {
        if let Some(position) = claim.gang_position
            && self.first_claims.insert(claim.id, position.first_claim).is_none()
        {
            *self.live_counts.entry(position.first_claim).or_default() += 1;
        }
    }

    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.retained.values().map(|(deadline, _)| *deadline).min()
    }
}

impl Negotiator {
    /// Frees the slot of the ended `claim`, or retains it until the rest of its gang has ended.
    pub(super) fn free_slot(&mut self, claim: ClaimId, now: Now) {
        let GangClaims { first_claims, live_counts, retained } = &mut self.gang_claims;
        let Some(first_claim) = first_claims.remove(&claim) else { return self.matchmaker.remove_claim(claim) };
        live_counts.entry(first_claim).and_modify(|live_count| *live_count -= 1);
        if live_counts[&first_claim] == 0 {
            live_counts.remove(&first_claim);
            let earlier_claims = retained.remove(&first_claim).into_iter().flat_map(|(_, claims)| claims);
            for id in earlier_claims.chain([claim]) {
                self.matchmaker.remove_claim(id);
            }
        } else if self.matchmaker.retain_slot_for_gang(claim) {
            retained.entry(first_claim).or_insert((now.monotonic + RETENTION_TIMEOUT, Vec::new())).1.push(claim);
        } else {
            self.matchmaker.remove_claim(claim);
        }
    }

    pub(super) fn free_expired_slots(&mut self, now: Now) {
        for (_, (_, claims)) in self.gang_claims.retained.extract_if(.., |_, (deadline, _)| *deadline <= now.monotonic)
        {
            for claim in claims {
                self.matchmaker.remove_claim(claim);
            }
            self.needs_cycle = true;
        }
    }
}
