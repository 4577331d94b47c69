//! Consistency checks for simulations: a matchmaker rebuilt from the same inputs must decide as the incrementally
//! updated one.

use kuntur_model::ClaimId;

use crate::index::Row;
use crate::pool::{Allocation, MatchBackoff, ParentSlot};
use crate::shares::{SubmitterPriority, Weight};
use crate::{Match, Matchmaker, ReasonUpdate};

/// The result of a cycle that uses no cached state.
pub struct ReferencePlan {
    plan: Vec<Match>,
    reasons: Vec<ReasonUpdate>,
}

impl ReferencePlan {
    pub fn assert_same_plan(&self, plan: &[Match]) {
        assert_eq!(plan, self.plan, "cached state changed the matches");
    }

    /// Call it after `take_reason_updates` on `incremental`.
    pub fn assert_same_reasons(&self, incremental: &Matchmaker) {
        let queues = &incremental.queues;
        let actual: Vec<_> = queues
            .list_waiting_accounts()
            .flat_map(|account| queues.list_requests(account))
            .map(|(key, request)| (&key.schedd, key.last_job, request.last_sent_reason.as_ref()))
            .collect();
        let expected: Vec<_> =
            self.reasons.iter().map(|update| (&update.schedd, update.last_job, Some(&update.pending_reason))).collect();
        assert_eq!(actual, expected, "cached state changed the pending reasons");
    }
}

impl Matchmaker {
    /// Runs a cycle on a rebuilt copy. Call it just before `run_cycle`, with the same arguments.
    pub fn plan_without_caches(
        &mut self,
        now: i64,
        seed: u64,
        get_priority: &dyn Fn(&str) -> SubmitterPriority,
    ) -> ReferencePlan {
        self.update_autoclusters();
        let mut reference = Matchmaker::new(self.policy.clone(), ClaimId(self.next_claim));
        reference.usage_tracker = self.usage_tracker.clone_without_usage(self.policy.shares.clone());
        reference.eviction_history = self.eviction_history.clone();
        reference.pool.has_constant_ads = self.pool.has_constant_ads;
        reference.reservations = self.reservations.clone();
        reference.reservations.add_usage_to(&mut reference.usage_tracker);
        for row in 0..self.pool.parent_slots.len() {
            self.copy_parent_slot(row, &mut reference);
        }
        self.copy_requests(&mut reference);
        // Attributes stay significant after the last slot that read them is removed.
        reference.update_autoclusters();
        reference.queues.set_significant_attributes(self.queues.reads().clone());
        ReferencePlan {
            plan: reference.run_cycle(now, seed, get_priority),
            reasons: reference.take_reason_updates(now, seed),
        }
    }

    fn copy_parent_slot(&self, row: Row, reference: &mut Matchmaker) {
        let ParentSlot { name, info, allocations, backoffs, .. } = &self.pool.parent_slots[row];
        if let Some(info) = info {
            reference.put_slot(name, info.advertised.clone());
        }
        for allocation @ Allocation { id, account, slot_name, claim_info, .. } in allocations {
            if let Some((name, ad)) = slot_name.as_ref().zip(self.pool.get_allocation_ad(row, allocation)) {
                reference.put_slot(name, ad.clone());
            }
            let copy = Allocation {
                id: *id,
                account: *account,
                slot_name: slot_name.clone(),
                claim_info: claim_info.clone(),
                planned_stage: claim_info.stage,
            };
            reference.pool.put_allocation(&mut reference.usage_tracker, name, copy);
        }
        let Some(row) = reference.pool.get_row(name) else { return };
        for MatchBackoff { job, reads, until, reason } in backoffs {
            let copy = MatchBackoff { job: job.clone(), reads: reads.clone(), until: *until, reason: reason.clone() };
            reference.pool.add_backoff(row, copy);
        }
    }

    fn copy_requests(&self, reference: &mut Matchmaker) {
        for account in self.queues.list_waiting_accounts() {
            for (key, request) in self.queues.list_requests(account) {
                reference.queues.put_request(
                    account,
                    &key.schedd,
                    key.last_job,
                    request.count_jobs(key) as u32,
                    request.ad.clone(),
                );
            }
        }
        reference.queues.start_allowances = self.queues.start_allowances.clone();
        for (schedd, job) in self.queues.list_matched_jobs() {
            reference.queues.mark_matched(schedd, job);
        }
    }

    /// Describes each remaining claim, matched job and nonzero total.
    pub fn list_outstanding_charges(&self) -> Vec<String> {
        let allocations = self.pool.parent_slots.iter().flat_map(|parent_slot| &parent_slot.allocations);
        let accounts = self
            .usage_tracker
            .accounts
            .iter()
            .filter(|account| account.usage != Weight::ZERO || account.claim_count != 0);
        let groups =
            self.usage_tracker.groups.0.iter().filter(|group| [group.held, group.subtree.usage] != [Weight::ZERO; 2]);
        let limits = self.usage_tracker.list_limits().filter(|(_, held, _)| *held != Weight::ZERO);
        allocations
            .map(|allocation| format!("the claim {}", allocation.id))
            .chain(
                self.queues
                    .list_matched_jobs()
                    .map(|(schedd, job)| format!("the matched job {job} of schedd {schedd}")),
            )
            .chain(accounts.map(|account| format!("usage by {}", account.name)))
            .chain(groups.map(|group| format!("usage by the group {:?}", group.policy.name)))
            .chain(limits.map(|(name, ..)| format!("units of {name}")))
            .collect()
    }
}
