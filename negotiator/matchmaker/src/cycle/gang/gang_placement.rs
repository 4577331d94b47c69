//! The state of a gang during placement, and what its allocation rule requires of the next host.

use std::rc::Rc;

use kuntur_model::{AllocationRule, Gang, PendingReason};

use crate::index::{Row, RowSet, Version};
use crate::match_context::MatchContext;
use crate::placement::SlotSelector;
use crate::pool::{Domain, TopologyDomains};
use crate::preemption::VictimSearch;
use crate::view::GangExclusions;

/// What the searches for one autocluster's gangs have found in the current cycle.
#[derive(Default)]
pub struct GangSearchCache {
    pub(super) gang_exclusions: GangExclusions,
    /// The rows of hosts with too little free capacity. Valid while `capacity_version` equals the displacement count
    /// and the exclusion version.
    pub(super) undersized_rows: RowSet,
    pub(super) capacity_version: (usize, (u64, u64)),
    /// The version of `Pool::claim_changes` after the last failure, and its reason.
    pub(super) last_failure: Option<(Version, PendingReason)>,
}

/// A gang that is being placed.
pub(super) struct GangPlacement<'a> {
    pub(super) gang: Gang,
    pub(super) context: &'a MatchContext,
    pub(super) slot_selector: &'a mut SlotSelector,
    pub(super) search_cache: &'a mut GangSearchCache,
    pub(super) victim_search: Option<Box<VictimSearch>>,
    pub(super) hosts: Rc<TopologyDomains>,
    /// The members' rows. Their claim ids start at `Matchmaker::next_claim`.
    pub(super) rows: Vec<Row>,
    pub(super) may_preempt: bool,
    pub(super) failure_count: usize,
}

impl GangPlacement<'_> {
    /// Returns the member count at which placement stops.
    fn get_target_size(&self) -> usize {
        let Gang { min_size, max_size, allocation_rule, .. } = self.gang;
        let multiple = if let AllocationRule::PerHost(per_host) = allocation_rule { per_host } else { 1 };
        (if self.may_preempt { min_size.next_multiple_of(multiple) } else { max_size - max_size % multiple }) as usize
    }

    /// Returns the minimum and maximum number of members for the next host.
    pub fn get_members_per_host(&self) -> (usize, usize) {
        match self.gang.allocation_rule {
            AllocationRule::FillUp => (1, self.get_target_size() - self.rows.len()),
            AllocationRule::RoundRobin => (1, 1),
            AllocationRule::OneHost => (self.gang.min_size as usize, self.get_target_size()),
            AllocationRule::PerHost(per_host) => (per_host as usize, per_host as usize),
        }
    }

    pub fn revisits_hosts(&self) -> bool {
        matches!(self.gang.allocation_rule, AllocationRule::FillUp | AllocationRule::RoundRobin)
    }

    pub fn is_complete(&self) -> bool {
        self.rows.len() >= self.get_target_size()
            || (self.gang.allocation_rule == AllocationRule::OneHost && !self.rows.is_empty())
    }

    pub fn start_round(&mut self) {
        let revisits_hosts = self.revisits_hosts();
        let GangSearchCache { gang_exclusions, undersized_rows, .. } = self.search_cache;
        gang_exclusions.reset_count += 1;
        gang_exclusions.rows.clear();
        if !self.may_preempt {
            gang_exclusions.rows.union_with(undersized_rows);
        }
        let used_hosts = self.rows.iter().filter_map(|row| self.hosts.get_domain(*row));
        if !revisits_hosts {
            for host in used_hosts {
                self.hosts.add_rows_to(host, &mut gang_exclusions.rows);
            }
        }
    }

    pub fn exclude_host(&mut self, host: Domain) {
        self.hosts.add_rows_to(host, &mut self.search_cache.gang_exclusions.rows);
        if !self.may_preempt {
            self.hosts.add_rows_to(host, &mut self.search_cache.undersized_rows);
        }
    }
}
