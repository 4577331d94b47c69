//! The collector, which stores the slot ads of each startd.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::{Ad, Name};
use kuntur_model::{ClaimId, Now, attr, share_base};
use kuntur_protocol::messages::*;

use super::Negotiator;
use super::commands::Recipient;

/// Includes dynamic slots.
const MAX_SLOTS_PER_STARTD: usize = 100_000;
/// A startd that leaves a match unacknowledged for this many checks is treated as absent. Checks are counted instead of
/// time, so that a long cycle, during which no message is read, does not count against any startd.
const MAX_UNACKNOWLEDGED_CHECKS: u32 = 5;
const ACKNOWLEDGEMENT_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Collector {
    startds: BTreeMap<String, StartdSession>,
    /// Each slot's startd and ad. The slots of a disconnected startd are returned by queries but not matched.
    slots: BTreeMap<String, (Arc<str>, Arc<Ad>)>,
    /// The disconnected startds, with the expiry time of their ads.
    disconnected: BTreeMap<String, Duration>,
    expiries: BTreeSet<(Duration, String)>,
    /// For each startd that has not acknowledged its last match: that match, and the number of checks since its last
    /// update.
    unacknowledged: BTreeMap<String, (ClaimId, u32)>,
    next_acknowledgement_check: Duration,
}

#[derive(Default)]
struct StartdSession {
    slots: BTreeSet<String>,
    /// The schedds whose addresses have been sent to this startd.
    schedds: BTreeSet<String>,
    /// The base that the ads of its dynamic slots share.
    dynamic_slot_base: Option<Arc<Ad>>,
}

impl StartdSession {
    /// Returns `ad` in the form in which it is stored. Dynamic slots are most of a busy pool, and differ in few attributes.
    fn compact_ad(&mut self, ad: Ad) -> Ad {
        if !ad.holds(&*attr::DYNAMIC_SLOT) {
            return ad;
        }
        let layer = share_base(&ad, self.dynamic_slot_base.as_ref());
        self.dynamic_slot_base = layer.base().cloned();
        layer
    }
}

impl Collector {
    pub fn is_connected(&self, startd: &str) -> bool {
        self.startds.contains_key(startd) && !self.disconnected.contains_key(startd)
    }

    pub fn connected_startds(&self) -> impl Iterator<Item = &String> {
        self.startds.keys().filter(|startd| !self.disconnected.contains_key(*startd))
    }

    pub fn get_startd(&self, slot: &str) -> Option<&str> {
        self.slots.get(slot).map(|(startd, _)| &**startd)
    }

    pub fn get_ad(&self, slot: &str) -> Option<&Arc<Ad>> {
        self.slots.get(slot).map(|(_, ad)| ad)
    }

    /// Returns the slots whose names sort after `slot`, in name order.
    pub fn list_ads_after(&self, slot: &str) -> impl Iterator<Item = (&String, &Arc<Ad>)> {
        self.slots.range::<str, _>((Excluded(slot), Unbounded)).map(|(name, (_, ad))| (name, ad))
    }

    /// Returns the slots of `startd` whose names sort after `slot`, in name order.
    pub fn list_startd_slots(&self, startd: &str, slot: &str) -> impl Iterator<Item = &String> {
        let remaining_slots =
            self.startds.get(startd).map(|session| session.slots.range::<str, _>((Excluded(slot), Unbounded)));
        remaining_slots.into_iter().flatten()
    }

    /// Returns the slots of the startd called `name` (case-insensitive), or else the slot called `name`.
    pub fn find_slots_by_name(&self, name: &str) -> Vec<&String> {
        let find_ignoring_case = || self.startds.iter().find(|(startd, _)| startd.eq_ignore_ascii_case(name));
        match self.startds.get_key_value(name).or_else(find_ignoring_case) {
            Some((_, startd)) => startd.slots.iter().collect(),
            None => self.slots.get_key_value(name).map(|(slot, _)| slot).into_iter().collect(),
        }
    }

    pub fn get_next_deadline(&self) -> Option<Duration> {
        let acknowledgement_check = (!self.unacknowledged.is_empty()).then_some(self.next_acknowledgement_check);
        self.expiries.first().map(|(time, _)| *time).into_iter().chain(acknowledgement_check).min()
    }

    /// Starts waiting for `startd` to acknowledge `claim`. A startd accepts or refuses matches immediately and in
    /// order.
    pub fn expect_acknowledgement(&mut self, startd: &str, claim: ClaimId, now: Now) {
        if self.unacknowledged.is_empty() {
            self.next_acknowledgement_check = now.monotonic + ACKNOWLEDGEMENT_CHECK_INTERVAL;
        }
        self.unacknowledged.entry(startd.to_owned()).or_insert((claim, 0)).0 = claim;
    }

    fn record_update(&mut self, startd: &str, update: &MachineUpdate) {
        let Some((last_match, check_count)) = self.unacknowledged.get_mut(startd) else { return };
        *check_count = 0;
        let mut acknowledged_ids =
            update.claims.iter().map(|claim| &claim.id).chain(update.refused.iter().map(|(id, _)| id));
        if acknowledged_ids.any(|id| id == last_match) {
            self.unacknowledged.remove(startd);
        }
    }
}

fn apply_patch(old: &Ad, set: &Ad, unset: &[Name]) -> Ad {
    let mut ad = old.clone();
    ad.update(set);
    for attribute in unset {
        ad.remove(attribute);
    }
    // Changing the set of attribute names gives the ad a private name table, which is larger than its values.
    // Flattening shares it again.
    if unset.is_empty() && ad.len() == old.len() { ad } else { ad.flattened() }
}

/// Returns true if the update changes only attributes in `attr::MEASURED`.
pub fn is_metrics_only_update(MachineUpdate { slots, claims, refused, ended }: &MachineUpdate) -> bool {
    let is_measured = |name: &Name| attr::MEASURED.iter().any(|measured| name == measured);
    let is_metrics_patch = |change: &SlotChange| match change {
        SlotChange::Patch { set, unset, .. } => unset.is_empty() && set.own().all(|(name, _)| is_measured(name)),
        SlotChange::Copy { .. } => false,
        SlotChange::Put(_) | SlotChange::Remove(_) => false,
    };
    claims.is_empty() && refused.is_empty() && ended.is_empty() && slots.iter().all(is_metrics_patch)
}

impl Negotiator {
    pub(super) fn handle_startd_event(&mut self, startd: &str, event: LinkEvent<StartdToNegotiator>, now: Now) {
        use StartdToNegotiator::*;
        match event {
            LinkEvent::Opened | LinkEvent::Closed => self.disconnect_startd(startd, now),
            LinkEvent::Received(Hello { slots, claims }) => self.register_startd(startd, slots, claims, now),
            LinkEvent::Received(_) if !self.collector.is_connected(startd) => {}
            LinkEvent::Received(Update(update)) => self.apply_machine_update(startd, update, now),
            LinkEvent::Received(CommandResult(id, response)) => {
                self.handle_response(id, Recipient::Startd(startd.into()), response)
            }
            LinkEvent::Received(Goodbye) => {
                self.end_claims_of_startd(startd, &[], now);
                self.disconnect_startd(startd, now);
                self.remove_startd(startd);
            }
        }
    }

    fn register_startd(&mut self, startd: &str, slots: Vec<Ad>, claims: Vec<Claim>, now: Now) {
        tracing::info!("startd {startd} has connected with {} slot(s)", slots.len());
        self.remove_startd(startd);
        self.collector.startds.insert(startd.to_owned(), StartdSession::default());
        self.end_claims_of_startd(startd, &claims, now);
        let slots = slots.into_iter().map(SlotChange::Put).collect();
        self.apply_machine_update(startd, MachineUpdate { slots, claims, ..MachineUpdate::default() }, now);
    }

    fn apply_machine_update(&mut self, startd: &str, update: MachineUpdate, now: Now) {
        self.collector.record_update(startd, &update);
        for change in update.slots {
            self.apply_slot_change(startd, change);
        }
        for claim in update.claims {
            self.send_schedd_address(startd, &claim.schedd);
            self.handle_claim_update(startd, claim, now);
        }
        for (claim, reason) in update.refused {
            self.handle_claim_refused(startd, claim, reason, now);
        }
        for (claim, end) in update.ended {
            self.handle_claim_ended(startd, claim, end, now);
        }
    }

    fn apply_slot_change(&mut self, startd: &str, change: SlotChange) {
        let (name, ad) = match change {
            SlotChange::Put(ad) => (ad.string(&*attr::NAME).unwrap_or_default(), Some(ad)),
            SlotChange::Copy { source, set, unset } => {
                let Some(ad) = self.collector.get_ad(&source).map(|ad| apply_patch(ad, &set, &unset)) else { return };
                (ad.string(&*attr::NAME).unwrap_or_default(), Some(ad))
            }
            SlotChange::Remove(name) => (name, None),
            SlotChange::Patch { name, set, unset } => {
                let Some(ad) = self.collector.get_ad(&name).map(|ad| apply_patch(ad, &set, &unset)) else { return };
                (name, Some(ad))
            }
        };
        if name.is_empty() || self.collector.get_startd(&name).is_some_and(|owner| owner != startd) {
            return tracing::warn!(
                "ignoring slot {name:?} from startd {startd}: the name is empty or belongs to another startd"
            );
        }
        let Some(session) = self.collector.startds.get_mut(startd) else { return };
        if session.slots.len() >= MAX_SLOTS_PER_STARTD && !session.slots.contains(&name) {
            return tracing::warn!(
                "ignoring slot {name:?}: startd {startd} has reached the limit of {MAX_SLOTS_PER_STARTD} slots"
            );
        }
        if let Some(ad) = ad.map(|ad| Arc::new(session.compact_ad(ad))) {
            self.matchmaker.put_slot(&name, ad.clone());
            match self.collector.slots.get_mut(&name) {
                Some((_, stored_ad)) => *stored_ad = ad,
                None => {
                    session.slots.insert(name.clone());
                    self.collector.slots.insert(name, (startd.into(), ad));
                }
            }
        } else {
            self.matchmaker.remove_slot(&name);
            session.slots.remove(&name);
            self.collector.slots.remove(&name);
        }
    }

    /// Reports every connected slot to the matchmaker again.
    pub(super) fn reload_slots(&mut self) {
        for (name, (startd, ad)) in &self.collector.slots {
            if self.collector.is_connected(startd) {
                self.matchmaker.put_slot(name, ad.clone());
            }
        }
    }

    /// Sends the address of `schedd` to `startd`, unless it has been sent already.
    pub(super) fn send_schedd_address(&mut self, startd: &str, schedd: &str) {
        let Some(known_schedds) = self.collector.startds.get_mut(startd).map(|startd| &mut startd.schedds) else {
            return;
        };
        if !known_schedds.contains(schedd)
            && known_schedds.insert(schedd.to_owned())
            && let Some(session) = self.schedds.get(schedd)
        {
            let message =
                NegotiatorToStartd::ScheddAddress { name: schedd.to_owned(), address: session.address.clone() };
            self.effects.to_startds.push((startd.to_owned(), message));
        }
    }

    /// Sends the current address of `schedd` to every startd that has had a claim from it.
    pub(super) fn resend_schedd_address(&mut self, schedd: &str) {
        let connected_startds: Vec<String> = self.collector.connected_startds().cloned().collect();
        for startd in connected_startds {
            if self.collector.startds.get_mut(&startd).is_some_and(|session| session.schedds.remove(schedd)) {
                self.send_schedd_address(&startd, schedd);
            }
        }
    }

    /// Stops matching the slots of `startd` until it reconnects. Its claims still count, because their jobs may be
    /// running.
    fn disconnect_startd(&mut self, startd: &str, now: Now) {
        if !self.collector.is_connected(startd) {
            return;
        }
        self.collector.unacknowledged.remove(startd);
        let expiry = now.monotonic + self.matchmaker.policy().ad_lifetime;
        self.collector.disconnected.insert(startd.to_owned(), expiry);
        self.collector.expiries.insert((expiry, startd.to_owned()));
        for slot in &self.collector.startds[startd].slots {
            self.matchmaker.remove_slot(slot);
            if let Some((_, ad)) = self.collector.slots.get_mut(slot) {
                *ad = Arc::new(Ad::clone(ad).with(&*attr::STATE, "Absent").with("Absent", true));
            }
        }
        self.mark_startd_claims_unconfirmed(startd, now);
        self.cancel_pending_responses(&Recipient::Startd(startd.into()));
    }

    fn remove_startd(&mut self, startd: &str) {
        if let Some((startd, expiry)) = self.collector.disconnected.remove_entry(startd) {
            self.collector.expiries.remove(&(expiry, startd));
        }
        for slot in self.collector.startds.remove(startd).into_iter().flat_map(|startd| startd.slots) {
            self.matchmaker.remove_slot(&slot);
            self.collector.slots.remove(&slot);
        }
    }

    /// A frozen or partitioned startd keeps its connection open for much longer than its matched jobs should wait.
    fn disconnect_unresponsive_startds(&mut self, now: Now) {
        if now.monotonic < self.collector.next_acknowledgement_check {
            return;
        }
        self.collector.next_acknowledgement_check = now.monotonic + ACKNOWLEDGEMENT_CHECK_INTERVAL;
        let unresponsive_startds = self.collector.unacknowledged.extract_if(.., |_, (_, check_count)| {
            *check_count += 1;
            *check_count >= MAX_UNACKNOWLEDGED_CHECKS
        });
        for (startd, _) in unresponsive_startds.collect::<Vec<_>>() {
            tracing::warn!("startd {startd} does not acknowledge its matches, and gets none until it responds");
            self.disconnect_startd(&startd, now);
            self.effects.to_startds.push((startd, NegotiatorToStartd::RepeatHello));
            self.needs_cycle = true;
        }
    }

    pub(super) fn expire_ads(&mut self, now: Now) {
        self.disconnect_unresponsive_startds(now);
        while let Some((_, startd)) =
            self.collector.expiries.first().filter(|(time, _)| *time <= now.monotonic).cloned()
        {
            tracing::warn!("removing the slots of startd {startd}: it has not reconnected within CLASSAD_LIFETIME");
            self.remove_startd(&startd);
        }
    }
}
