//! Groups slots by host, and computes each host's utilisation from the resources that its jobs requested.

use std::collections::BTreeMap;
use std::rc::Rc;

use kuntur_matchmaker::Matchmaker;
use kuntur_model::attr;
use rustc_hash::FxHashMap;

pub type HostId = usize;

pub struct Hosts {
    host_by_slot: FxHashMap<Rc<str>, HostId>,
    slots: Vec<Vec<Rc<str>>>,
}

impl Hosts {
    /// Groups slots by their `Machine` attribute. Hosts are numbered in name order, so the result does not depend on
    /// the order of the ads.
    pub fn new(matchmaker: &Matchmaker) -> Hosts {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (slot, ad) in matchmaker.list_empty_slot_ads() {
            by_name
                .entry(ad.string(&*attr::MACHINE).unwrap_or_else(|| slot.to_string()))
                .or_default()
                .push(slot.clone());
        }
        let slots: Vec<_> = by_name.into_values().collect();
        let hosts = slots.iter().zip(0..).flat_map(|(slots, host)| slots.iter().map(move |slot| (slot.clone(), host)));
        Hosts { host_by_slot: hosts.collect(), slots }
    }

    /// Returns the host of `slot`, which must be a static or partitionable slot of the pool.
    pub fn get_host(&self, slot: &str) -> HostId {
        self.host_by_slot[slot]
    }

    pub fn ids(&self) -> impl Iterator<Item = HostId> + use<> {
        0..self.slots.len()
    }

    /// Returns the claimed fraction of the host's cores or of its memory, whichever is greater.
    pub fn compute_utilization(&self, host: HostId, matchmaker: &Matchmaker) -> f64 {
        let get_claimed_fraction = |resource| {
            let parts = self.slots[host].iter().filter_map(|slot| matchmaker.get_claimed_amount(slot, resource));
            let (claimed, size) = parts.fold((0.0, 0.0), |sum, part| (sum.0 + part.0 as f64, sum.1 + part.1 as f64));
            claimed / f64::max(size, 1.0)
        };
        get_claimed_fraction(&attr::CPUS).max(get_claimed_fraction(&attr::MEMORY))
    }
}
