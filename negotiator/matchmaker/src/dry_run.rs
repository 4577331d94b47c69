//! Dry runs: finds where a running job would be placed if it left its slot.

use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::{Ad, Name};
use kuntur_model::{AffinityRule, ClaimId, ClaimInfo, ClaimStage, JobId, PendingReason, attr};

use crate::affinity::find_violated_own_rule;
use crate::policy::Policy;
use crate::pool::Allocation;
use crate::queues::Queues;
use crate::shares::SubmitterPriority;
use crate::{Match, Matchmaker};

/// A claim that a slot ad describes.
pub struct RunningClaim {
    pub claim: ClaimId,
    pub submitter: Rc<str>,
    /// The static or partitionable slot.
    pub parent_slot: Rc<str>,
    /// The ad of the static or dynamic slot.
    pub slot_ad: Arc<Ad>,
    pub claim_info: ClaimInfo,
    /// The claim's stage after the open matches take effect.
    pub planned_stage: ClaimStage,
}

/// A claim that was removed from the pool, and its job's new match. It stays in effect until `undo_move`.
pub struct TentativeMove {
    pub outcome: Result<Match, PendingReason>,
    parent_slot: Rc<str>,
    advertised: Arc<Ad>,
    allocation: Allocation,
}

impl Matchmaker {
    /// Removes all requests and disables preemption, so that a cycle places only the job of `try_move`.
    pub fn begin_dry_run(&mut self) {
        self.queues = Queues::default();
        self.set_policy(Policy { preemption: None, ..self.policy.clone() });
        // A snapshot has no reservations, but its ads mark the slots that a live cycle would withhold.
        let advertised = self
            .pool
            .parent_slots
            .iter()
            .filter_map(|parent_slot| Some((&parent_slot.name, parent_slot.info.as_ref()?)));
        let reserved = advertised.filter(|(_, slot)| slot.unclaimed && slot.advertised.holds(&*attr::RESERVED));
        let to_claimed_ad = |ad: &Ad| Arc::new(ad.clone().with(&*attr::STATE, "Claimed"));
        for (name, ad) in
            reserved.map(|(name, slot)| (name.clone(), to_claimed_ad(&slot.advertised))).collect::<Vec<_>>()
        {
            self.put_slot(&name, ad);
        }
    }

    pub fn is_reserved(&self, parent_slot: &str) -> bool {
        self.pool.get_row(parent_slot).is_some_and(|row| self.reservations.is_reserved(row))
    }

    /// Returns how many evictions the disruption budget of the job on `slot` still allows, if it has a budget.
    pub fn get_allowed_disruptions(&self, parent_slot: &str, slot: &str) -> Option<i64> {
        let allocations = &self.pool.parent_slots[self.pool.get_row(parent_slot)?].allocations;
        let allocation = allocations.iter().find(|allocation| {
            allocation.slot_name.as_deref() == Some(slot) && allocation.planned_stage == ClaimStage::Running
        })?;
        let budget = allocation.claim_info.disruption_budget.as_ref()?;
        Some(
            self.usage_tracker.count_running_under_budget(allocation.account, &budget.name)
                - i64::from(budget.min_running),
        )
    }

    /// Returns the first of the affinity rules of the running `claim` that its current location violates.
    pub fn find_violated_affinity(&self, claim: ClaimId) -> Option<AffinityRule> {
        find_violated_own_rule(&self.pool, self.pool.get_claim_row(claim)?, self.get_allocation(claim)?)
    }

    /// Returns the name and the empty ad of each static or partitionable slot.
    pub fn list_empty_slot_ads(&self) -> impl Iterator<Item = (&Rc<str>, &Ad)> {
        self.pool.parent_slots.iter().filter_map(|parent_slot| Some((&parent_slot.name, parent_slot.empty_slot_ad()?)))
    }

    pub fn get_empty_slot_ad(&self, parent_slot: &str) -> Option<&Ad> {
        self.pool.parent_slots[self.pool.get_row(parent_slot)?].empty_slot_ad()
    }

    /// Returns the claimed or matched amount of `resource` on `parent_slot`, and its total amount.
    pub fn get_claimed_amount(&self, parent_slot: &str, resource: &Name) -> Option<(i64, i64)> {
        let row = self.pool.get_row(parent_slot)?;
        let parent_slot = &self.pool.parent_slots[row];
        let free = self.pool.index.get_ad(row)?.int(resource)?;
        let size = parent_slot.empty_slot_ad()?.int(resource)?;
        let is_claimed_static_slot = parent_slot.capacity().is_none() && !parent_slot.allocations.is_empty();
        Some((if is_claimed_static_slot { size } else { size.saturating_sub(free) }, size))
    }

    pub fn list_running_claims(&self) -> impl Iterator<Item = RunningClaim> {
        self.pool.parent_slots.iter().enumerate().flat_map(move |(row, parent_slot)| {
            parent_slot.allocations.iter().filter_map(move |allocation| {
                Some(RunningClaim {
                    claim: allocation.id,
                    submitter: self.usage_tracker.accounts[allocation.account].name.clone(),
                    parent_slot: parent_slot.name.clone(),
                    slot_ad: self.pool.get_allocation_ad(row, allocation)?.clone(),
                    claim_info: allocation.claim_info.clone(),
                    planned_stage: allocation.planned_stage,
                })
            })
        })
    }

    /// Returns the ad that the parent slot would advertise without `running_claim`.
    pub fn build_ad_without_claim(&self, running_claim: &RunningClaim) -> Option<Ad> {
        let slot = self.pool.parent_slots[self.pool.get_row(&running_claim.parent_slot)?].info.as_ref()?;
        let mut ad = Ad::clone(&slot.advertised);
        if slot.capacity.is_none() && slot.in_service {
            ad = ad.with(&*attr::STATE, "Unclaimed").with(&*attr::ACTIVITY, "Idle").with(&*attr::CURRENT_RANK, 0.0);
            ad.remove(&*attr::REMOTE_USER);
        }
        for (resource, amount) in running_claim.claim_info.resources.iter() {
            ad.extend(slot.advertised.int(resource).map(|free| (resource, free.saturating_add(*amount))));
        }
        let [free, allocated] = [&slot.advertised, &running_claim.slot_ad].map(|ad| ad.value(&*attr::AVAILABLE_GPUS));
        if let (Some(_), Some(free), Some(allocated)) = (&slot.capacity, free.as_list(), allocated.as_list()) {
            ad.set(&*attr::AVAILABLE_GPUS, [free, allocated].concat());
        }
        Some(ad)
    }

    /// Removes `running_claim` and runs a cycle for its `job`. Returns `None` if the claim has already been removed.
    pub fn try_move(
        &mut self,
        running_claim: &RunningClaim,
        job: Ad,
        (now, seed): (i64, u64),
        get_priority: &dyn Fn(&str) -> SubmitterPriority,
    ) -> Option<TentativeMove> {
        const SCHEDD: &str = "dry-run";
        let id = JobId::from_ad(&job)?;
        let ad_without_claim = self.build_ad_without_claim(running_claim)?;
        let parent_slot = &self.pool.parent_slots[self.pool.get_claim_row(running_claim.claim)?];
        let advertised = parent_slot.info.as_ref()?.advertised.clone();
        let allocation = parent_slot.get_allocation(running_claim.claim)?.clone();
        self.remove_claim(running_claim.claim);
        self.put_slot(&running_claim.parent_slot, ad_without_claim.into());
        self.queues.put_request(allocation.account, SCHEDD, id, 1, job.into());
        let new_match = self.run_cycle(now, seed, get_priority).pop();
        let pending_reason = self
            .queues
            .list_requests(allocation.account)
            .find_map(|(_, request)| request.autocluster.cycle_reason.take());
        self.withdraw_requests(SCHEDD);
        self.release_job(SCHEDD, id);
        let outcome = new_match.ok_or(pending_reason.unwrap_or(PendingReason::NoCapacity));
        Some(TentativeMove { outcome, parent_slot: running_claim.parent_slot.clone(), advertised, allocation })
    }

    /// Reverts a move. Moves must be reverted in reverse order.
    pub fn undo_move(&mut self, TentativeMove { outcome, parent_slot, advertised, allocation }: TentativeMove) {
        if let Ok(new_match) = outcome {
            self.remove_claim(new_match.claim);
        }
        self.put_slot(&parent_slot, advertised);
        self.pool.put_allocation(&mut self.usage_tracker, &parent_slot, allocation);
    }
}
