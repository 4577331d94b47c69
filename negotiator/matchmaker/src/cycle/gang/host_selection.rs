//! Assigns a gang's members to slots, host by host.

use kuntur_model::{ClaimId, ClaimStage, PendingReason, attr};

use super::gang_placement::GangPlacement;
use crate::affinity::AffinityConstraints;
use crate::autocluster::get_finite_number;
use crate::cycle::{Assignment, Cycle};
use crate::index::{Row, RowSet};
use crate::placement::{SlotSelector, find_best_slot};
use crate::pool::{Allocation, Domain};
use crate::view::{CycleView, GangExclusions};

/// After this many undersized hosts, it is faster to estimate the capacity of all hosts at once.
const CAPACITY_SCAN_THRESHOLD: usize = 8;
/// Bounds the attempts, since each searches the whole pool for victims.
const MAX_PREEMPTION_FAILURES: usize = 64;
/// Restarting a search is charged one step per this many slots.
const SLOTS_PER_STEP: usize = 8;

impl Cycle<'_> {
    /// Assigns the members. If affinity ties them to the first member's domain, each domain is tried in turn. If none
    /// has the capacity, the first attempt is repeated and kept.
    pub(super) fn assign_members_in_any_domain(&mut self, placement: &mut GangPlacement) -> Result<(), PendingReason> {
        let context = placement.context;
        let min_members = placement.gang.min_size as usize;
        let affinity_domains = context
            .affinity_constraints
            .as_ref()
            .filter(|constraints| constraints.must_follow_first_member())
            .map(AffinityConstraints::list_self_affinity_domains);
        let result = self.assign_members(placement);
        let get_first_row_if_incomplete =
            |placement: &GangPlacement| placement.rows.first().copied().filter(|_| placement.rows.len() < min_members);
        let Some((affinity_domains, mut first_row)) = affinity_domains.zip(get_first_row_if_incomplete(placement))
        else {
            return result;
        };
        self.reset_gang_placement(placement, RowSet::new());
        let domains = affinity_domains.iter().flat_map(|table| (0..table.len()).map(|domain| table.get_rows(domain)));
        let mut tried_rows: RowSet = domains
            .filter(|rows| self.estimate_max_members(placement, rows) < min_members)
            .flatten()
            .copied()
            .collect();
        loop {
            let is_in_same_domain =
                |row: &Row| affinity_domains.iter().all(|table| table.get_domain(*row) == table.get_domain(first_row));
            tried_rows.extend(
                affinity_domains[0]
                    .get_domain(first_row)
                    .iter()
                    .flat_map(|domain| affinity_domains[0].get_rows(*domain))
                    .copied()
                    .filter(is_in_same_domain),
            );
            context.meter.spend(self.matchmaker.pool.parent_slots.len() / SLOTS_PER_STEP);
            self.reset_gang_placement(placement, tried_rows.clone());
            let result = self.assign_members(placement);
            match get_first_row_if_incomplete(placement).filter(|_| !context.meter.is_spent()) {
                Some(row) => first_row = row,
                None if placement.rows.is_empty() => break,
                None => return result,
            }
        }
        self.reset_gang_placement(placement, RowSet::new());
        self.assign_members(placement)
    }

    fn reset_gang_placement(&mut self, placement: &mut GangPlacement, excluded_rows: RowSet) {
        self.unassign_members(0..std::mem::take(&mut placement.rows).len());
        *placement.slot_selector = SlotSelector::default();
        placement.search_cache.undersized_rows = excluded_rows;
        placement.failure_count = 0;
    }

    /// Fills hosts, in the order of their best slots, until the gang is complete.
    pub(super) fn assign_members(&mut self, placement: &mut GangPlacement) -> Result<(), PendingReason> {
        let mut size_at_round_start = placement.rows.len();
        placement.start_round();
        while !placement.is_complete() {
            match self.find_next_host(placement) {
                Ok(host) => self.fill_host(placement, host)?,
                Err(_) if placement.revisits_hosts() && placement.rows.len() > size_at_round_start => {
                    size_at_round_start = placement.rows.len();
                    placement.start_round();
                }
                Err(pending_reason) => return Err(pending_reason),
            }
        }
        Ok(())
    }

    fn find_next_host(&mut self, placement: &mut GangPlacement) -> Result<Domain, PendingReason> {
        let view =
            CycleView { gang_exclusions: Some(&placement.search_cache.gang_exclusions), ..self.matchmaker.view() };
        let row = match self.preemption.as_mut().filter(|_| placement.may_preempt) {
            Some(_) if placement.failure_count >= MAX_PREEMPTION_FAILURES => {
                return Err(PendingReason::NoCapacity);
            }
            Some(preemption) => {
                preemption
                    .find_candidate_for_member(
                        view,
                        &self.matchmaker.rank_preemption_index,
                        placement.context,
                        &mut placement.victim_search,
                    )?
                    .row
            }
            None => placement.slot_selector.find_slot(view, self.sample.as_ref(), placement.context)?.0,
        };
        placement.hosts.get_domain(row).ok_or(PendingReason::NoCapacity)
    }

    /// Assigns as many members to `host` as the allocation rule allows, or none if fewer than its minimum fit.
    fn fill_host(&mut self, placement: &mut GangPlacement, host: Domain) -> Result<(), PendingReason> {
        let (min_count, max_count) = placement.get_members_per_host();
        let previous_count = placement.rows.len();
        let is_too_small = |cycle: &Self, placement: &GangPlacement, host| {
            cycle.estimate_max_members(placement, placement.hosts.get_rows(host)) < min_count
        };
        let mut result =
            if min_count > 1 && is_too_small(self, placement, host) { Err(PendingReason::NoCapacity) } else { Ok(()) };
        while result.is_ok() && placement.rows.len() < previous_count + max_count {
            result = self.assign_member(placement, host);
        }
        if placement.rows.len() >= previous_count + min_count {
            placement.hosts.add_rows_to(host, &mut placement.search_cache.gang_exclusions.rows);
            return Ok(());
        }
        self.unassign_members(previous_count..placement.rows.len());
        placement.rows.truncate(previous_count);
        placement.failure_count += 1;
        placement.exclude_host(host);
        if placement.failure_count == CAPACITY_SCAN_THRESHOLD {
            for host in
                (0..placement.hosts.len()).filter(|host| is_too_small(self, placement, *host)).collect::<Vec<_>>()
            {
                placement.exclude_host(host);
            }
        }
        // A cap would reject the members on any other host too.
        result.or_else(|pending_reason| {
            if pending_reason.is_lack_of_capacity() || placement.may_preempt { Ok(()) } else { Err(pending_reason) }
        })
    }

    /// Returns an upper bound of the members that fit on `rows`, counting only cores.
    fn estimate_max_members(&self, placement: &GangPlacement, rows: &[Row]) -> usize {
        let pool = &self.matchmaker.pool;
        let context = placement.context;
        let cores = get_finite_number(&context.autocluster.ad, &attr::REQUEST_CPUS).unwrap_or(1.0).max(1.0) as usize;
        let preempts_equal_rank =
            self.matchmaker.policy.preemption.as_ref().is_some_and(|policy| policy.allows_user_priority());
        let estimate_for_slot = |row: &Row| {
            let parent_slot = &pool.parent_slots[*row];
            let rank = placement.may_preempt.then(|| context.get_machine_rank(pool, *row));
            let is_preemptible = |allocation: &&Allocation| {
                rank.is_some_and(|rank| {
                    allocation.claim_info.rank < rank || (preempts_equal_rank && allocation.claim_info.rank == rank)
                })
            };
            let mut active =
                parent_slot.allocations.iter().filter(|allocation| allocation.planned_stage != ClaimStage::Leaving);
            let Some(capacity) = parent_slot.capacity() else {
                return active.all(|allocation| is_preemptible(&allocation)).into();
            };
            let mut free_resources = capacity.uncommitted.clone();
            for victim in active.filter(is_preemptible) {
                capacity.add_resources(victim, &mut free_resources);
            }
            usize::try_from(free_resources[0]).unwrap_or(0).div_ceil(cores)
        };
        rows.iter().map(estimate_for_slot).sum()
    }

    fn assign_member(&mut self, placement: &mut GangPlacement, host: Domain) -> Result<(), PendingReason> {
        let view = self.matchmaker.view();
        let context = placement.context;
        let rows = placement.hosts.get_rows(host);
        let id = ClaimId(self.matchmaker.next_claim + placement.rows.len() as u64);
        // A host's slots may belong to several domains, some of which have already been tried.
        let untried_rows = rows
            .iter()
            .copied()
            .filter(|row| placement.may_preempt || !placement.search_cache.undersized_rows.contains(*row));
        let free_slot = find_best_slot(view, context, untried_rows, usize::MAX);
        let Assignment { row, allocation } =
            match (free_slot, self.preemption.as_mut().filter(|_| placement.may_preempt)) {
                (Ok((row, grant)), _) => self.build_assignment(context, id, row, grant, None),
                (Err(pending_reason), None) => return Err(pending_reason),
                (Err(_), Some(preemption)) => {
                    let mut other_hosts = GangExclusions { rows: view.pool.sets.advertised.clone(), reset_count: 0 };
                    for row in rows {
                        other_hosts.rows.remove(*row);
                    }
                    let view = CycleView { gang_exclusions: Some(&other_hosts), ..view };
                    let candidate = preemption.find_candidate_for_member(
                        view,
                        &self.matchmaker.rank_preemption_index,
                        context,
                        &mut None,
                    )?;
                    self.build_assignment(context, id, candidate.row, candidate.grant, Some(candidate.victims))
                }
            };
        self.matchmaker.pool.add_match(&mut self.matchmaker.usage_tracker, row, allocation);
        placement.rows.push(row);
        Ok(())
    }
}
