//! Places all members of a gang, or none.
//!
//! Members are assigned one at a time as tentative allocations, so that each sees the capacity, the units of caps and
//! the labels left by the previous ones. If too few are assigned, all are rolled back.

mod gang_placement;
mod host_selection;

pub use gang_placement::GangSearchCache;
use kuntur_model::{ClaimId, ClaimStage, Gang, GangPosition, PendingReason, PreemptionReason};

use self::gang_placement::GangPlacement;
use super::{Assignment, Cycle, SearchState};
use crate::index::{Row, RowSet};
use crate::match_context::MatchContext;
use crate::placement::SlotSelector;
use crate::pool::Allocation;
use crate::reservations::GlobalJobId;

impl Cycle<'_> {
    pub(super) fn place_gang(
        &mut self,
        gang: Gang,
        search_state: &mut SearchState,
        job: &GlobalJobId,
    ) -> Result<(), PendingReason> {
        let gang = Gang { has_restarted: gang.has_restarted || self.displaced_gangs.contains(job), ..gang };
        let last_failure =
            search_state.search_cache.as_ref().and_then(|search_cache| search_cache.last_failure.clone());
        if let Some((_, reason)) =
            last_failure.filter(|(version, _)| *version == self.matchmaker.pool.claim_changes.latest_version())
        {
            return Err(reason);
        }
        let (rows, result) = self.assign_gang(gang, search_state);
        let result = self.evaluation_budget.charge_search(&search_state.context).and(result);
        let starts_immediately =
            result.is_ok() && self.list_members(&rows).all(|(_, member)| member.planned_stage == ClaimStage::Running);
        let starved_job = rows
            .iter()
            .take_while(|_| starts_immediately)
            .find_map(|row| self.find_starved_job(&search_state.context, *row));
        if result.is_ok() && starved_job.is_none() {
            self.commit_gang(&search_state.context, job, &rows, starts_immediately);
            return Ok(());
        }
        self.unassign_members(0..rows.len());
        let last_failure =
            result.clone().err().map(|reason| (self.matchmaker.pool.claim_changes.latest_version(), reason));
        search_state.search_cache = Some(Box::new(GangSearchCache { last_failure, ..GangSearchCache::default() }));
        search_state.slot_selector = SlotSelector::default();
        if let Some(job) = starved_job {
            self.reserve(job, &search_state.context.autocluster);
        }
        result
    }

    /// Assigns members to free capacity first, and preempts only to reach the gang's minimum size. Returns the members'
    /// rows and the result.
    fn assign_gang(&mut self, gang: Gang, search_state: &mut SearchState) -> (Vec<Row>, Result<(), PendingReason>) {
        let SearchState { context, slot_selector, search_cache, .. } = search_state;
        let view = self.matchmaker.view();
        let search_cache = &mut **search_cache.get_or_insert_default();
        let min_charge = context.to_charge(view.pool.get_min_weight());
        if let Some(reason) = view.usage_tracker.find_too_small_cap_reason(min_charge, gang.min_size) {
            return (Vec::new(), Err(reason));
        }
        let capacity_version = (self.displacement_count, view.get_exclusion_version(context));
        if std::mem::replace(&mut search_cache.capacity_version, capacity_version) != capacity_version
            && !search_cache.undersized_rows.is_clear()
        {
            *slot_selector = SlotSelector::default();
            search_cache.undersized_rows = RowSet::new();
        }
        // The attempt to preempt also finds out whether a cap is too small for the whole gang.
        let may_preempt = self.preemption.as_ref().is_some_and(|preemption| {
            view.usage_tracker.is_capped(min_charge)
                || preemption.may_have_gang_victims(view, &self.matchmaker.rank_preemption_index, context)
        });
        let hosts = view.pool.get_hosts();
        let rows = Vec::new();
        let mut placement = GangPlacement {
            gang,
            context,
            slot_selector,
            search_cache,
            victim_search: None,
            hosts,
            rows,
            may_preempt: false,
            failure_count: 0,
        };
        let mut result = self.assign_members_in_any_domain(&mut placement);
        if placement.rows.len() >= gang.min_size as usize {
            result = Ok(());
        } else if may_preempt {
            placement.may_preempt = true;
            placement.failure_count = 0;
            let preemption_result =
                self.assign_members(&mut placement).and_then(|()| self.check_gang_preemption(&placement));
            result = preemption_result.map_err(|preemption_failure| {
                result
                    .err()
                    .filter(|placement_failure| *placement_failure != PendingReason::NoCapacity)
                    .unwrap_or(preemption_failure)
            });
        }
        let to_gang_reason = |reason| {
            if reason == PendingReason::NoCapacity { PendingReason::NoGangCapacity(gang.min_size) } else { reason }
        };
        (placement.rows, result.map_err(to_gang_reason))
    }

    fn unassign_members(&mut self, indexes: std::ops::Range<usize>) {
        for index in indexes.rev() {
            self.matchmaker.pool.remove_allocation(
                &mut self.matchmaker.usage_tracker,
                ClaimId(self.matchmaker.next_claim + index as u64),
            );
        }
    }

    fn list_members<'a>(&'a self, rows: &'a [Row]) -> impl Iterator<Item = (Row, &'a Allocation)> + Clone {
        let ids = (self.matchmaker.next_claim..).map(ClaimId);
        rows.iter()
            .zip(ids)
            .filter_map(|(row, id)| Some((*row, self.matchmaker.pool.parent_slots[*row].get_allocation(id)?)))
    }

    /// Repeats the checks of the preemption rule for the gang as a whole.
    fn check_gang_preemption(&self, placement: &GangPlacement) -> Result<(), PendingReason> {
        let members = self.list_members(&placement.rows);
        let victims = members.clone().flat_map(|(row, member)| {
            let parent_slot = &self.matchmaker.pool.parent_slots[row];
            member
                .claim_info
                .victims
                .iter()
                .filter_map(|(id, reason)| Some((parent_slot.get_allocation(*id)?, *reason)))
        });
        let lowest_rank = members.map(|(_, member)| member.claim_info.rank).fold(f64::INFINITY, f64::min);
        // Gangs could otherwise evict each other indefinitely, each from the slots that rank it higher.
        let could_livelock = |(victim, reason): (&Allocation, PreemptionReason)| {
            placement.gang.has_restarted
                && reason == PreemptionReason::MachineRank
                && victim.claim_info.rank >= lowest_rank
        };
        // A gang without victims of its own would hold free capacity only to wait for more.
        if victims.clone().next().is_none() || victims.clone().any(could_livelock) {
            return Err(PendingReason::NoCapacity);
        }
        let usage_tracker = &self.matchmaker.usage_tracker;
        let account = placement.context.autocluster.account;
        self.preemption
            .as_ref()
            .map_or(Ok(()), |preemption| preemption.check_gang_victims(usage_tracker, account, victims))
    }

    fn commit_gang(&mut self, context: &MatchContext, job: &GlobalJobId, rows: &[Row], starts_immediately: bool) {
        let first_claim = ClaimId(self.matchmaker.next_claim);
        let member_count = rows.len() as u32;
        for (row, index) in rows.iter().copied().zip(0..) {
            let id = ClaimId(self.matchmaker.next_claim);
            let waiting_allocation = self.matchmaker.pool.parent_slots[row]
                .get_allocation(id)
                .filter(|member| member.planned_stage == ClaimStage::Waiting)
                .cloned();
            self.record_match(
                context,
                job,
                row,
                waiting_allocation.is_some(),
                Some(GangPosition { first_claim, index, member_count }),
            );
            if let Some(allocation) = waiting_allocation {
                self.commit_preemption(context, Assignment { row, allocation });
            }
            if let Some(preemption) = &mut self.preemption
                && !starts_immediately
            {
                preemption.pin_claim(id);
            }
        }
        self.update_reservations(context, rows);
    }
}
