//! The slot table: allocating resources to a claim, binding it to a slot, and releasing it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use kuntur_classad::{Ad, Context, Name, Reads};
use kuntur_model::{ClaimStage, Now, Refusal, Resources, attr, meets_requirements};

use super::accounting::{CORES_INDEX, ResourceVector};
use super::claim::Claim;
use super::gpus::Gpus;
use super::inventory::{ResourceInventory, ResourceQuantity};
use super::layout::SlotLayout;
use super::policy::SlotPolicy;
use super::slot::{Slot, SlotKind, SlotStatus, check_requirements};

pub struct SlotTable {
    startd: String,
    resources: Resources,
    gpus: Gpus,
    changed_by_partitioning: Reads,
    by_name: BTreeMap<String, Slot>,
    /// The names of the slots that were changed, created or removed since the last `take_changed`.
    changed: BTreeSet<String>,
}

/// The attributes of a static slot that a policy may use to test whether it is free.
const CHANGED_BY_CLAIMING: [&str; 5] = ["State", "Activity", "RemoteUser", "RemoteOwner", "CurrentRank"];

/// The part of a static or partitionable slot that is allocated or reserved for a claim.
pub struct ClaimAllocation {
    pub amounts: ResourceVector,
    /// The number of its dynamic slot, if it has one.
    slot_number: Option<i64>,
    /// The attributes that claiming changes, with their values at match time.
    offered_attributes: Ad,
}

impl SlotTable {
    pub fn new(startd: &str, layout: &SlotLayout, policies: &[SlotPolicy]) -> SlotTable {
        let startd = startd.to_owned();
        let resources = layout.resources.clone();
        let mut by_name = BTreeMap::new();
        for (index, (definition, policy)) in layout.slots.iter().zip(policies).enumerate() {
            let name = format!("slot{}@{startd}", index + 1);
            let mut ad = Ad::over(policy.ad.clone())
                .with(&*attr::NAME, name.as_str())
                .with("SlotID", index as i64 + 1)
                .with("SlotTypeID", i64::from(definition.type_id))
                .with(&*attr::SLOT_TYPE, "Static");
            let mut kind = SlotKind::Static;
            if definition.partitionable {
                kind = SlotKind::Partitionable { child_count: 0, highest_number: 0, unused_numbers: BTreeSet::new() };
                ad = ad.with(&*attr::SLOT_TYPE, "Partitionable").with(&*attr::PARTITIONABLE_SLOT, true);
            }
            by_name.insert(
                name,
                Slot::new(ad, policy.clone(), index, kind, definition.inventory.clone(), &resources, &layout.gpus),
            );
        }
        let resource_attributes =
            resources.iter().flat_map(|resource| [resource.name.to_string(), format!("Assigned{}", resource.name)]);
        let resource_attributes: Vec<String> = resource_attributes.collect();
        let changed_by_partitioning = resource_attributes
            .iter()
            .map(String::as_str)
            .chain(["NumDynamicSlots", attr::AVAILABLE_GPUS.as_str()])
            .collect();
        SlotTable {
            startd,
            resources,
            gpus: layout.gpus.clone(),
            changed_by_partitioning,
            by_name,
            changed: BTreeSet::new(),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Slot> {
        self.by_name.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Slot)> {
        self.by_name.iter()
    }

    pub fn ads(&self) -> impl Iterator<Item = (&String, &Ad)> {
        self.iter().map(|(name, slot)| (name, &slot.ad))
    }

    pub fn take_changed(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed)
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Returns the slot and marks it as changed. `name` must be a bound claim's slot or a parent slot.
    pub fn get_mut(&mut self, name: &str) -> &mut Slot {
        if !self.changed.contains(name) {
            self.changed.insert(name.to_owned());
        }
        self.by_name.get_mut(name).expect("a slot outlives its claim and its children")
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&String, &mut Slot)> {
        self.changed.extend(self.by_name.keys().cloned());
        self.by_name.iter_mut()
    }

    pub fn publish_status(&mut self, name: &str, status: SlotStatus, now: Now) {
        if self[name].status != status {
            self.get_mut(name).publish_status(status, now);
        }
    }

    /// Returns the Machine Rank of `job`, evaluated against the slot with all of its resources free.
    pub fn evaluate_rank(&self, parent_slot: &str, job: &Ad, now: Now) -> f64 {
        let slot = &self[parent_slot];
        let rank = slot.ad.get(&*attr::RANK).and_then(|rank| rank.as_literal().cloned()).unwrap_or_else(|| {
            let empty_slot_ad = slot.to_ad_with_amounts(&self.resources, &slot.accounting.capacity);
            Context::new(&empty_slot_ad).target(job).at(now.unix()).attribute(&*attr::RANK)
        });
        rank.as_number().filter(|rank| !rank.is_nan()).unwrap_or(0.0)
    }

    /// Returns the allocation that `job` would get from `available`, and its slot's name. The error is the reason for
    /// rejecting the job.
    pub fn plan_allocation(
        &self,
        parent_slot: &str,
        available: &[i64],
        job: &Ad,
        now: Now,
    ) -> Result<(ClaimAllocation, String), String> {
        let slot = &self[parent_slot];
        let ad = slot.to_ad_with_amounts(&self.resources, available);
        match &slot.kind {
            SlotKind::Partitionable { highest_number, unused_numbers, .. } => {
                check_requirements(&ad, job, now)?;
                let request = Context::new(job).target(&ad).at(now.unix());
                let amounts = slot
                    .policy
                    .resources
                    .iter()
                    .zip(available)
                    .map(|(resource, available)| resource.get_allocated(request, *available));
                let slot_number = unused_numbers.first().copied().unwrap_or(highest_number + 1);
                let name = format!("slot{}_{slot_number}@{}", slot.layout_index + 1, self.startd);
                let gpus = self.gpus.select_for_job(job, &ad, available, now)?;
                let mut offered_attributes = self.changed_by_partitioning.project(&ad);
                // Later jobs on this claim are limited to these GPUs.
                if gpus.contains(&1) {
                    self.gpus.publish_assigned(&mut offered_attributes, &gpus);
                }
                Ok((
                    ClaimAllocation {
                        amounts: amounts.chain(gpus).collect(),
                        slot_number: Some(slot_number),
                        offered_attributes,
                    },
                    name,
                ))
            }
            SlotKind::Static if available[CORES_INDEX] > 0 => {
                check_requirements(&ad, job, now)?;
                let offered_attributes =
                    CHANGED_BY_CLAIMING.map(|name| (name, ad.get(name).cloned().unwrap_or_default()));
                Ok((
                    ClaimAllocation {
                        amounts: available.to_vec(),
                        slot_number: None,
                        offered_attributes: offered_attributes.into_iter().collect(),
                    },
                    parent_slot.to_owned(),
                ))
            }
            _ => Err(format!("{parent_slot} is already claimed")),
        }
    }

    /// Returns the amounts of `allocation` by resource name, or an empty list for a static slot.
    pub fn list_allocated_resources(&self, allocation: &ClaimAllocation) -> Vec<(Name, i64)> {
        let names = self.resources.iter().map(|resource| resource.name.clone()).chain(self.gpus.names());
        names.zip(allocation.amounts.iter().copied()).filter(|_| allocation.slot_number.is_some()).collect()
    }

    /// Returns the ad that the claim's jobs are evaluated against: the parent slot with its free resources at match
    /// time.
    pub fn build_offered_ad(&self, claim: &Claim) -> Ad {
        let mut ad = self[claim.parent_slot()].ad.clone();
        ad.update(&claim.allocation.offered_attributes);
        ad
    }

    /// Returns true if the matched job's `Requirements`, if any, accept the offered ad.
    pub fn meets_job_requirements(&self, claim: &Claim, now: Now) -> bool {
        !claim.job.contains(&*attr::REQUIREMENTS) || meets_requirements(&claim.job, &self.build_offered_ad(claim), now)
    }

    /// Checks that `claim` may start `job` on `claim_slot`. The error is the reason why not.
    pub fn check_job(&self, claim: &Claim, claim_slot: &Slot, job: &Ad, now: Now) -> Result<(), Refusal> {
        check_requirements(&self.build_offered_ad(claim), job, now)?;
        claim_slot.select_gpus(job, now)?;
        if claim_slot.would_evict_immediately(job, now) {
            return Err(Refusal::WouldPreempt { slot: claim.parent_slot().to_owned() });
        }
        Ok(())
    }

    /// Returns the usage that `claim` adds to its submitter.
    pub fn get_claim_weight(&self, claim: &Claim, now: Now) -> f64 {
        if claim.stage() == ClaimStage::Waiting {
            self.build_tentative_slot(claim, now).get_weight()
        } else {
            self[claim.slot()].get_weight()
        }
    }

    /// Returns the weight that `claim` would have if it were bound now, or the reason why its job would be rejected.
    pub fn check_claim(&self, claim: &Claim, now: Now) -> Result<f64, Refusal> {
        if self[claim.parent_slot()].is_in_owner_state(now) {
            return Err(format!("{} is in use by its owner", claim.record.parent_slot).into());
        }
        let slot = self.build_tentative_slot(claim, now);
        self.check_job(claim, &slot, &claim.job, now).map(|()| slot.get_weight())
    }

    /// Builds the slot that a waiting claim would have if it were bound now.
    fn build_tentative_slot(&self, claim: &Claim, now: Now) -> Slot {
        let inventory =
            ResourceInventory(claim.allocation.amounts.iter().copied().map(ResourceQuantity::from_count).collect());
        let mut slot = self.build_dynamic_slot(claim, inventory).unwrap_or_else(|| self[claim.parent_slot()].clone());
        slot.publish_claim(claim, now);
        slot
    }

    fn build_dynamic_slot(&self, claim: &Claim, inventory: ResourceInventory) -> Option<Slot> {
        let parent = &self[claim.parent_slot()];
        let slot_number = claim.allocation.slot_number?;
        let mut ad =
            (parent.ad.clone().with(&*attr::NAME, claim.record.slot.as_str()).with(&*attr::SLOT_TYPE, "Dynamic"))
                .with(&*attr::DYNAMIC_SLOT, true)
                .with("DSlotId", slot_number)
                .with(&*attr::PARENT_SLOT, claim.record.parent_slot.as_str());
        ad.remove(&*attr::PARTITIONABLE_SLOT);
        ad.remove(&*attr::NUM_DYNAMIC_SLOTS);
        ad.remove(&*attr::SETTLED_CPUS);
        Some(Slot::new(
            ad,
            parent.policy.clone(),
            parent.layout_index,
            SlotKind::Dynamic,
            inventory,
            &self.resources,
            &self.gpus,
        ))
    }

    /// Adds `claim`, at its current stage, to its parent slot's accounting.
    pub fn add_to_accounting(&mut self, claim: &Claim) {
        self.update_parent_slot(claim, |slot| {
            slot.accounting.add_claim(claim.record.id, &claim.allocation.amounts, claim.stage())
        });
    }

    pub fn remove_from_accounting(&mut self, claim: &Claim) {
        self.update_parent_slot(claim, |slot| {
            slot.accounting.remove_claim(claim.record.id, &claim.allocation.amounts, claim.stage())
        });
    }

    /// Reserves the resources and dynamic slot number of a new claim.
    pub fn reserve(&mut self, claim: &Claim) {
        if let SlotKind::Partitionable { highest_number, unused_numbers, .. } =
            &mut self.get_mut(&claim.record.parent_slot).kind
            && let Some(slot_number) = claim.allocation.slot_number
            && !unused_numbers.remove(&slot_number)
        {
            *highest_number = slot_number;
        }
        self.add_to_accounting(claim);
    }

    /// Binds `claim` to its slot. Resource ids are assigned only now, because victims may have held them until now.
    pub fn bind_claim(&mut self, claim: &Claim, now: Now) {
        let parent_slot = self.get_mut(&claim.record.parent_slot);
        if let SlotKind::Partitionable { child_count, .. } = &mut parent_slot.kind {
            *child_count += 1;
            let inventory = parent_slot.inventory.allocate(&claim.allocation.amounts);
            self.by_name
                .extend(self.build_dynamic_slot(claim, inventory).map(|slot| (claim.record.slot.clone(), slot)));
        }
        self.get_mut(&claim.record.slot).publish_claim(claim, now);
    }

    pub fn release(&mut self, claim: &Claim) {
        self.remove_from_accounting(claim);
        if claim.stage() != ClaimStage::Waiting {
            self.get_mut(&claim.record.slot).unpublish_claim();
        }
        let Some(slot_number) = claim.allocation.slot_number else { return };
        let child = self.by_name.remove(&claim.record.slot);
        self.update_parent_slot(claim, |parent| {
            if let SlotKind::Partitionable { child_count, unused_numbers, .. } = &mut parent.kind {
                *child_count -= i64::from(child.is_some());
                unused_numbers.insert(slot_number);
            }
            if let Some(child) = child {
                parent.inventory.release(child.inventory);
            }
        });
    }

    fn update_parent_slot(&mut self, claim: &Claim, update: impl FnOnce(&mut Slot)) {
        update(self.get_mut(&claim.record.parent_slot));
        if let Some(slot) = self.by_name.get_mut(&claim.record.parent_slot).filter(|slot| slot.is_partitionable()) {
            slot.publish_resources(&self.resources);
        }
    }

    /// Rebases every slot ad on its new policy ad merged with `shared`. The caller must republish the job attributes.
    pub fn set_policies(&mut self, policies: &[SlotPolicy], shared: &Ad) {
        let mut bases = BTreeMap::new();
        for (_, slot) in self.iter_mut() {
            slot.unpublish_job();
            slot.policy = policies[slot.layout_index].clone();
            let base = bases.entry(Arc::as_ptr(&slot.policy.ad));
            let base = base.or_insert_with(|| {
                Arc::new(
                    slot.policy
                        .ad
                        .iter()
                        .chain(shared.iter())
                        .map(|(name, value)| (name, value.clone()))
                        .collect::<Ad>(),
                )
            });
            slot.ad = slot.ad.own_ad().with_base(base.clone());
        }
    }
}

impl Index<&str> for SlotTable {
    type Output = Slot;

    fn index(&self, name: &str) -> &Slot {
        &self.by_name[name]
    }
}
