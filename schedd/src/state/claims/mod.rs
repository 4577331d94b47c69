//! The open claims with their leases, and the closed claims whose tickets have not expired.

pub mod local;
pub mod prefetch;
pub mod reuse;
pub mod startd;
pub mod suspension;
pub mod throttle;
mod transfers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kuntur_model::{ClaimId, share_base};
use kuntur_protocol::messages::{LOCAL_STARTD, ServedClaim};

use crate::store::{ClaimRecord, RunRecord};

/// An open claim always has a run: it is closed as soon as there is no next job.
#[derive(Clone)]
pub struct Claim {
    pub record: Arc<ClaimRecord>,
    pub run: RunRecord,
    pub phase: RunPhase,
    /// When the lease expires, unless the startd has sent a message since this was set.
    lease_deadline: Duration,
}

/// The last known phase of a run. It is not stored, because the startd reports it again on a new connection.
#[derive(Clone, Copy, PartialEq)]
pub enum RunPhase {
    Unknown,
    Executing,
    TransferringOutput,
    /// Its outputs are being committed, so nothing may invalidate its result.
    CommittingOutputs,
}

impl Claim {
    /// Returns a claim that is not in the table and has no lease.
    pub fn new_closed(record: Arc<ClaimRecord>, run: RunRecord) -> Claim {
        Claim { record, run, phase: RunPhase::Unknown, lease_deadline: Duration::ZERO }
    }

    /// Returns the node number, if the claim belongs to a gang.
    pub fn node(&self) -> Option<u32> {
        self.record.gang_node.as_ref().map(|gang_node| gang_node.node)
    }

    pub fn id(&self) -> ClaimId {
        self.record.ticket.claim
    }

    pub fn startd(&self) -> &str {
        &self.record.ticket.startd
    }
}

#[derive(Default)]
struct StartdClaims {
    last_contact: Duration,
    claims: BTreeSet<ClaimId>,
}

#[derive(Default)]
pub struct ClaimTable {
    open: BTreeMap<ClaimId, Claim>,
    startds: BTreeMap<String, StartdClaims>,
    lease_deadlines: BTreeSet<(Duration, ClaimId)>,
    closed: BTreeSet<ClaimId>,
    closed_by_expiry: BTreeSet<(i64, ClaimId)>,
}

impl ClaimTable {
    pub fn new(closed: Vec<(ClaimId, i64)>) -> ClaimTable {
        let mut claims = ClaimTable::default();
        for (id, ticket_expires) in closed {
            claims.close(id, ticket_expires);
        }
        claims
    }

    pub fn get(&self, id: ClaimId) -> Option<&Claim> {
        self.open.get(&id)
    }

    pub fn count_open(&self) -> usize {
        self.open.len()
    }

    pub fn is_closed(&self, id: ClaimId) -> bool {
        self.closed.contains(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Claim> {
        self.open.values()
    }

    /// Returns the claims that the negotiator matched, which excludes local universe claims.
    pub fn list_negotiated_claims(&self) -> Vec<ServedClaim> {
        self.iter()
            .filter(|claim| claim.startd() != LOCAL_STARTD)
            .map(|claim| ServedClaim { id: claim.id(), startd: claim.startd().to_owned() })
            .collect()
    }

    pub fn get_startd_claims(&self, startd: &str) -> BTreeSet<ClaimId> {
        self.startds.get(startd).map_or_default(|startd| startd.claims.clone())
    }

    pub fn count_startd_claims(&self, startd: &str) -> usize {
        self.startds.get(startd).map_or(0, |startd| startd.claims.len())
    }

    /// Returns `record` with its slot ads as layers over bases that the other claims of its startd share. These ads differ
    /// in few attributes, and are most of a running job's memory.
    pub fn share_slot_ad(&self, mut record: ClaimRecord) -> Arc<ClaimRecord> {
        let sibling = self.startds.get(&record.ticket.startd).and_then(|startd| startd.claims.last());
        let sibling = sibling.map(|id| &self.open[id].record);
        record.offered_slot = share_base(&record.offered_slot, sibling.and_then(|sibling| sibling.offered_slot.base()));
        record.slot_overrides =
            share_base(&record.slot_overrides, sibling.and_then(|sibling| sibling.slot_overrides.base()));
        Arc::new(record)
    }

    /// Sets the claim's `run` and renews its lease. Opens the claim if it is new.
    pub fn assign_run(&mut self, record: Arc<ClaimRecord>, run: RunRecord, now: Duration) {
        let claim = Claim { record, run, phase: RunPhase::Unknown, lease_deadline: now + run.lease };
        let id = claim.id();
        let lease_deadline = claim.lease_deadline;
        let startd = self.startds.entry(claim.startd().to_owned()).or_default();
        startd.claims.insert(id);
        startd.last_contact = now;
        if let Some(previous) = self.open.insert(id, claim) {
            self.lease_deadlines.remove(&(previous.lease_deadline, id));
        }
        self.lease_deadlines.insert((lease_deadline, id));
    }

    pub fn edit_run(&mut self, id: ClaimId, change: impl FnOnce(&mut RunRecord)) -> &Claim {
        let claim = self.open.get_mut(&id).expect("only an open claim has a run");
        change(&mut claim.run);
        claim
    }

    /// A run that is committing its outputs stays in that phase.
    pub fn set_phase(&mut self, id: ClaimId, phase: RunPhase) {
        if let Some(claim) = self.open.get_mut(&id).filter(|claim| claim.phase != RunPhase::CommittingOutputs) {
            claim.phase = phase;
        }
    }

    pub fn get_phase(&self, id: Option<ClaimId>) -> RunPhase {
        id.and_then(|id| self.open.get(&id)).map_or(RunPhase::Unknown, |claim| claim.phase)
    }

    pub fn close(&mut self, id: ClaimId, ticket_expires: i64) {
        self.closed.insert(id);
        self.closed_by_expiry.insert((ticket_expires, id));
        let Some(claim) = self.open.remove(&id) else { return };
        self.lease_deadlines.remove(&(claim.lease_deadline, id));
        if let Some(startd) = self.startds.get_mut(claim.startd()) {
            startd.claims.remove(&id);
            if startd.claims.is_empty() {
                self.startds.remove(claim.startd());
            }
        }
    }

    /// Removes the closed claims whose tickets expired before `time`, and returns their ids.
    pub fn remove_expired_closed_claims(&mut self, time: i64) -> impl Iterator<Item = ClaimId> {
        let expired = self.closed_by_expiry.extract_if(..(time, ClaimId(0)), |_| true).map(|(_, id)| id);
        expired.inspect(|id| _ = self.closed.remove(id))
    }

    /// Renews the leases of all runs on `startd`.
    pub fn renew_leases(&mut self, startd: &str, now: Duration) {
        if let Some(startd) = self.startds.get_mut(startd) {
            startd.last_contact = now;
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.lease_deadlines.first().map(|(time, _)| *time)
    }

    /// Returns a claim whose lease has expired, which the caller must close.
    pub fn pop_expired_claim(&mut self, now: Duration) -> Option<ClaimId> {
        while self.next_deadline()? <= now {
            let (_, id) = self.lease_deadlines.pop_first()?;
            let claim = self.open.get_mut(&id)?;
            claim.lease_deadline = self.startds[claim.startd()].last_contact + claim.run.lease;
            if claim.lease_deadline <= now {
                return Some(id);
            }
            self.lease_deadlines.insert((claim.lease_deadline, id));
        }
        None
    }
}
