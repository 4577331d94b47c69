//! A startd's claims, indexed by id and by next deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::time::Duration;

use kuntur_model::ClaimId;

use super::claim::Claim;

#[derive(Default)]
pub struct ClaimTable {
    by_id: BTreeMap<ClaimId, Claim>,
    by_deadline: BTreeSet<(Duration, ClaimId)>,
}

impl ClaimTable {
    pub fn get(&self, id: ClaimId) -> Option<&Claim> {
        self.by_id.get(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Claim> {
        self.by_id.values()
    }

    pub fn find_ids(&self, predicate: impl Fn(&Claim) -> bool) -> Vec<ClaimId> {
        self.iter().filter(|claim| predicate(claim)).map(|claim| claim.record.id).collect()
    }

    pub fn insert(&mut self, claim: Claim) {
        self.by_deadline.insert((claim.next_deadline(), claim.record.id));
        self.by_id.insert(claim.record.id, claim);
    }

    pub fn remove(&mut self, id: ClaimId) -> Option<Claim> {
        let claim = self.by_id.remove(&id)?;
        self.by_deadline.remove(&(claim.next_deadline(), id));
        Some(claim)
    }

    pub fn update<T>(&mut self, id: ClaimId, update: impl FnOnce(&mut Claim) -> T) -> Option<T> {
        let claim = self.by_id.get_mut(&id)?;
        let old_deadline = claim.next_deadline();
        let result = update(claim);
        if claim.next_deadline() != old_deadline {
            self.by_deadline.remove(&(old_deadline, id));
            self.by_deadline.insert((claim.next_deadline(), id));
        }
        Some(result)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn find_first_due(&self, now: Duration) -> Option<ClaimId> {
        self.by_deadline.first().filter(|(deadline, _)| *deadline <= now).map(|(_, id)| *id)
    }

    pub fn list_due(&self, now: Duration) -> Vec<ClaimId> {
        self.by_deadline.iter().take_while(|(deadline, _)| *deadline <= now).map(|(_, id)| *id).collect()
    }
}

impl Index<ClaimId> for ClaimTable {
    type Output = Claim;

    fn index(&self, id: ClaimId) -> &Claim {
        &self.by_id[&id]
    }
}
