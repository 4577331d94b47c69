//! Incremental slot and claim updates for the negotiator's collector.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kuntur_classad::{Ad, Name};
use kuntur_model::{ClaimId, Refusal, attr};
use kuntur_protocol::messages::{Claim, ClaimEnd, MachineUpdate, SlotChange, StartdToNegotiator};

use super::claims::ClaimTable;
use super::slots::SlotTable;

/// How long a change that neither frees nor allocates resources is delayed, to batch it with others.
const UPDATE_DEBOUNCE: Duration = Duration::from_millis(250);

/// The update state of one connection.
#[derive(Default)]
pub struct CollectorUpdates {
    last_sent: BTreeMap<String, Ad>,
    /// The rejections and claim ends for the next update.
    pending: MachineUpdate,
    new_claims: BTreeSet<ClaimId>,
    changed_claims: BTreeSet<ClaimId>,
    deadline: Option<Duration>,
}

impl CollectorUpdates {
    pub fn build_hello(slots: &mut SlotTable, claims: Vec<Claim>) -> (CollectorUpdates, StartdToNegotiator) {
        slots.take_changed();
        let last_sent: BTreeMap<_, _> = slots.ads().map(|(name, ad)| (name.clone(), ad.clone())).collect();
        let hello = StartdToNegotiator::Hello { slots: last_sent.values().cloned().collect(), claims };
        (CollectorUpdates { last_sent, ..CollectorUpdates::default() }, hello)
    }

    pub fn record_new_claim(&mut self, claim: ClaimId) {
        self.new_claims.insert(claim);
        self.record_claim_change(claim);
    }

    pub fn record_claim_change(&mut self, claim: ClaimId) {
        self.record_deferred_claim_change(claim);
        self.flush_immediately();
    }

    /// Records a claim change without advancing the deadline. The accompanying slot change starts the debounce timer.
    pub fn record_deferred_claim_change(&mut self, claim: ClaimId) {
        self.changed_claims.insert(claim);
    }

    pub fn record_rejection(&mut self, claim: ClaimId, reason: Refusal) {
        self.pending.refused.push((claim, reason));
        self.flush_immediately();
    }

    pub fn record_claim_end(&mut self, claim: ClaimId, end: ClaimEnd) {
        self.pending.ended.push((claim, end));
        self.flush_immediately();
    }

    pub fn flush_immediately(&mut self) {
        self.deadline = Some(Duration::ZERO);
    }

    pub fn has_unsent_claim(&self, claim: ClaimId) -> bool {
        self.new_claims.contains(&claim)
    }

    pub fn has_unsent_claim_ends(&self) -> bool {
        !self.pending.ended.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Returns the accumulated changes if the deadline has passed and there are any.
    pub fn take_update(
        &mut self,
        slots: &mut SlotTable,
        claims: &ClaimTable,
        now: Duration,
    ) -> Option<StartdToNegotiator> {
        self.deadline = self.deadline.or(slots.has_changes().then_some(now + UPDATE_DEBOUNCE));
        self.deadline.take_if(|deadline| *deadline <= now)?;
        self.new_claims.clear();
        let mut update = std::mem::take(&mut self.pending);
        let changed = std::mem::take(&mut self.changed_claims).into_iter().filter_map(|id| claims.get(id));
        update.claims = changed.map(|claim| claim.record.clone()).collect();
        update.slots = slots.take_changed().into_iter().filter_map(|name| self.diff_slot(name, slots)).collect();
        (update != MachineUpdate::default()).then_some(StartdToNegotiator::Update(update))
    }

    fn diff_slot(&mut self, name: String, slots: &SlotTable) -> Option<SlotChange> {
        let Some(ad) = slots.get(&name).map(|slot| &slot.ad) else {
            return self.last_sent.remove(&name).map(|_| SlotChange::Remove(name));
        };
        if let Some(old) = self.last_sent.insert(name.clone(), ad.clone()) {
            let (set, unset) = diff_ads(&old, ad);
            return (!set.is_empty() || !unset.is_empty()).then_some(SlotChange::Patch { name, set, unset });
        }
        Some(match ad.string(&*attr::PARENT_SLOT).and_then(|parent| self.last_sent.get_key_value(&parent)) {
            Some((source, parent_ad)) => {
                let (set, unset) = diff_ads(parent_ad, ad);
                SlotChange::Copy { source: source.clone(), set, unset }
            }
            None => SlotChange::Put(ad.clone()),
        })
    }
}

/// Returns the attributes to set and to remove in `old` to get `new`.
fn diff_ads(old: &Ad, new: &Ad) -> (Ad, Vec<Name>) {
    let mut set = Ad::new();
    let mut unset = Vec::new();
    for attribute in new.differences(old) {
        match new.get(attribute) {
            Some(value) => set.set(attribute, value.clone()),
            None => unset.push(attribute.clone()),
        }
    }
    (set, unset)
}
