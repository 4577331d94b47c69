//! The units of quotas, ceilings and concurrency limits that are reserved for starved submitters.

use super::usage_tracker::{Cap, add_to_total};
use super::{Charge, UsageTracker, Weight};

/// What a job needs of each cap. A job that is not a gang has one member.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    /// The weight of all members together, and the limits of one member.
    pub charge: Charge<'a>,
    pub member_count: u32,
}

impl Demand<'_> {
    /// Returns the maximum that the job needs of any one cap.
    pub fn get_max_units(self) -> Weight {
        let limit_units =
            self.charge.limits.iter().map(|(_, amount)| Weight::from_f64(amount) * self.member_count.into());
        limit_units.fold(self.charge.weight, Weight::max)
    }
}

/// How the caps of a waiting job relate to another job that is about to start.
#[derive(Clone, Copy, PartialEq)]
pub enum Contention {
    /// Every cap has enough unreserved units for the waiting job.
    Available,
    /// The other job takes units of a cap that has too few.
    Contended,
    /// A cap has too few units, and stopping the other job would not provide them.
    Blocked,
}

impl UsageTracker {
    /// Counts a reservation as usage and withholds its units if `sign` is 1, and reverts that if `sign` is -1.
    pub fn post_reservation(&mut self, demand: Demand, sign: i64) {
        self.add_usage(demand.charge.account, demand.charge.weight * sign);
        for (cap, amount) in self.list_charges(demand).collect::<Vec<_>>() {
            match cap {
                Cap::Ceiling(account) => self.accounts[account].reserved += amount * sign,
                Cap::Quota(group) => self.groups.0[group].reserved += amount * sign,
                Cap::Limit(name) => add_to_total(&mut self.reserved_limits, name, amount * sign),
            }
        }
    }

    fn list_charges<'a>(&self, demand: Demand<'a>) -> impl Iterator<Item = (Cap<'a>, Weight)> {
        self.list_cap_charges(demand.charge).map(move |(cap, amount)| match cap {
            Cap::Limit(_) => (cap, amount * demand.member_count.into()),
            Cap::Ceiling(_) | Cap::Quota(_) => (cap, amount),
        })
    }

    pub fn get_reserved_units(&self, cap: Cap) -> Weight {
        match cap {
            Cap::Ceiling(account) => self.accounts[account].reserved,
            Cap::Quota(group) => self.groups.0[group].reserved,
            Cap::Limit(name) => self.reserved_limits.get(name).copied().unwrap_or_default(),
        }
    }

    /// Returns the units of `cap` that are neither held nor reserved, if it is configured. The result can be negative.
    fn get_unreserved_units(&self, cap: Cap) -> Option<Weight> {
        Some(self.get_free_units(cap)? - self.get_reserved_units(cap))
    }

    /// Returns the first cap that `claim` would exceed, with the units of `victims` credited.
    ///
    /// The claim may use the units of `own_reservations`. Other reservations withhold only free units, never a
    /// victim's.
    pub fn find_exceeded_cap<'a, 'b>(
        &self,
        claim: Charge<'a>,
        victims: &[Charge],
        own_reservations: impl Iterator<Item = Demand<'b>> + Clone,
    ) -> Option<Cap<'a>> {
        let get_withheld_units = |cap: Cap| match self.get_reserved_units(cap) {
            Weight::ZERO => Weight::ZERO,
            reserved => {
                let own_charges = own_reservations.clone().flat_map(|demand| self.list_charges(demand));
                reserved - own_charges.filter(|charge| charge.0 == cap).map(|charge| charge.1).sum()
            }
        };
        let is_exceeded = |(cap, amount): &(Cap, Weight)| {
            self.get_free_units(*cap).is_some_and(|free| {
                *amount > free - get_withheld_units(*cap).min(free.max(Weight::ZERO)) + self.sum_units(victims, *cap)
            })
        };
        self.list_cap_charges(claim).find(is_exceeded).map(|(cap, _)| cap)
    }

    /// Returns the minimum of the unreserved units of the configured caps that apply to `claim`.
    pub fn get_min_unreserved_units(&self, claim: Charge) -> Option<Weight> {
        self.list_cap_charges(claim).filter_map(|(cap, _)| self.get_unreserved_units(cap)).min()
    }

    /// Returns whether every cap of `claim` has unreserved units, which another job could take.
    pub fn has_unreserved_units(&self, claim: Charge) -> bool {
        self.get_min_unreserved_units(claim).is_none_or(|units| units > Weight::ZERO)
    }

    /// Returns whether a cap of `claim` has fewer free units than are reserved.
    pub fn is_overcommitted(&self, claim: Charge) -> bool {
        self.get_min_unreserved_units(claim).is_some_and(|units| units < Weight::ZERO)
    }

    /// Returns whether a cap of `claim` was lowered below its reserved units, so that the reservations would block each
    /// other.
    pub fn is_overreserved(&self, claim: Charge) -> bool {
        self.list_cap_charges(claim)
            .any(|(cap, _)| self.get_held_and_limit(cap).is_some_and(|(_, size)| self.get_reserved_units(cap) > size))
    }

    /// Returns whether both claims count against the same configured cap.
    pub fn have_common_cap(&self, claim: Charge, competitor: Charge) -> bool {
        self.list_cap_charges(claim)
            .any(|(cap, _)| self.get_free_units(cap).is_some() && self.is_charged_to(competitor, cap))
    }

    fn is_charged_to(&self, claim: Charge, cap: Cap) -> bool {
        self.list_cap_charges(claim).any(|charge| charge.0 == cap)
    }

    pub fn get_contention(&self, demand: Demand, competitor: Charge) -> Contention {
        let mut is_contended = false;
        let mut is_lacking = false;
        for (cap, amount) in self.list_charges(demand) {
            let Some((held, size)) = self.get_held_and_limit(cap) else { continue };
            let required = self.get_reserved_units(cap) + amount;
            if held + required <= size {
                continue;
            }
            let is_shared = self.is_charged_to(competitor, cap);
            // A job with two limits can lose each to a different competitor, so an unshared limit does not block it.
            if required > size || !(is_shared || matches!(cap, Cap::Limit(_))) {
                return Contention::Blocked;
            }
            is_contended = is_contended || is_shared;
            is_lacking = true;
        }
        match (is_contended, is_lacking) {
            (true, _) => Contention::Contended,
            (false, true) => Contention::Blocked,
            (false, false) => Contention::Available,
        }
    }
}
