//! Concurrency limits, ceilings and quotas.

use super::groups::Branch;
use super::{Allocation, ReferenceMatcher, sum_amounts};

#[derive(PartialEq)]
pub enum Cap {
    Limit(String),
    Ceiling(String),
    Quota(Branch),
}

impl ReferenceMatcher<'_> {
    /// Returns the configured caps that `allocation` counts against, with their sizes.
    pub(super) fn list_caps(&self, allocation: &Allocation) -> Vec<(Cap, f64)> {
        let get_limit = |name: &str| self.config.get_number(&format!("{name}_LIMIT")).unwrap();
        let limits = allocation.limits.iter().map(|(name, _)| (Cap::Limit(name.into()), get_limit(name)));
        let ceiling =
            (Cap::Ceiling(allocation.submitter.clone()), self.pool.get_priority(&allocation.submitter).ceiling);
        let to_quota = |branch: Branch| {
            let Branch::Group(group) = &branch else { return None };
            let accepts_surplus = self.config.get_bool(&format!("GROUP_ACCEPT_SURPLUS_{group}")).unwrap() == Some(true);
            let quota = self.get_quota(&branch);
            Some((Cap::Quota(branch), (!accepts_surplus).then_some(if quota > 0.0 { quota.max(1.0) } else { 0.0 })))
        };
        let quotas = self.list_branches(&allocation.submitter).into_iter().filter_map(to_quota);
        limits.chain([ceiling]).chain(quotas).filter_map(|(cap, size)| Some((cap, size?))).collect()
    }

    pub(super) fn get_units(&self, cap: &Cap, allocation: &Allocation) -> f64 {
        match cap {
            Cap::Limit(name) => {
                sum_amounts(allocation.limits.iter().filter(|limit| limit.0 == name).map(|limit| limit.1))
            }
            Cap::Ceiling(submitter) if *submitter == allocation.submitter => allocation.weight,
            Cap::Quota(branch) if self.is_in_branch(&allocation.submitter, branch) => allocation.weight,
            _ => 0.0,
        }
    }

    /// Returns the units of `cap` in use. A match that waits for victims takes over their units.
    pub(super) fn get_held_units(&self, cap: &Cap) -> f64 {
        let get_units = |allocation: &Allocation| self.get_units(cap, allocation);
        let get_credit = |allocation: &Allocation| {
            let victims = allocation.list_leaving_victims().filter(|victim| !self.may_yet_suspend(victim));
            get_units(allocation).min(sum_amounts(victims.map(get_units)))
        };
        sum_amounts(self.list_with_leaving().map(get_units)) - sum_amounts(self.allocations.iter().map(get_credit))
    }

    /// Returns the units of `cap` that are reserved for clusters other than `own_cluster`.
    pub(super) fn get_reserved_units(&self, cap: &Cap, own_cluster: Option<u32>) -> f64 {
        let others = self.reservations.iter().filter(|reservation| Some(reservation.get_cluster()) != own_cluster);
        sum_amounts(others.map(|reservation| self.get_units(cap, &reservation.allocation)))
    }

    /// Returns the amount by which each cap of `allocation` is exceeded, after subtracting the units of `credited`.
    pub(super) fn list_excesses(&self, allocation: &Allocation, credited: &[&Allocation]) -> Vec<f64> {
        let get_excess = |(cap, size): (Cap, f64)| {
            let free = size - self.get_held_units(&cap);
            let required = allocation.job().map_or(0.0, |job| {
                self.get_units(&cap, allocation) + self.get_reserved_units(&cap, Some(job.cluster)).min(free.max(0.0))
            });
            required - free - sum_amounts(credited.iter().map(|victim| self.get_units(&cap, victim)))
        };
        self.list_caps(allocation).into_iter().map(get_excess).collect()
    }
}
