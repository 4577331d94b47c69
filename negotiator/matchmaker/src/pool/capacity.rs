//! The free capacity of a partitionable slot, now and after its victims have left.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::{Ad, Context, Expr, Name};
use kuntur_model::{ClaimStage, Resources, attr, gpus};
use smallvec::{SmallVec, smallvec};

use super::gpus::Gpus;
use super::parent_slot::{Allocation, compute_slot_weight};
use crate::shares::Weight;

/// An amount of each of a slot's resources, cores first, followed by one amount per GPU.
pub type ResourceVector = SmallVec<[i64; 6]>;
const CORES: usize = 0;
/// Cores, memory and disk are the first resources of every slot.
pub const STANDARD_RESOURCE_COUNT: usize = 3;

/// Returns whether each of `free_resources` is at least the amount at its position in `amounts`.
#[inline]
pub fn covers(free_resources: &[i64], amounts: &[i64]) -> bool {
    free_resources.iter().zip(amounts).all(|(free, amount)| free >= amount)
}

pub struct SlotCapacity {
    pub resources: Rc<Resources>,
    gpus: Gpus,
    /// The name of each amount in a `ResourceVector`.
    amount_names: Vec<Name>,
    advertised: ResourceVector,
    /// Whether the reported claims have been subtracted from `advertised`.
    ad_counts_claims: bool,
    /// The amounts that no started claim uses. `uncommitted` is what will remain once leaving claims have ended and
    /// waiting ones have started. A job that starts immediately must fit in both.
    unused: ResourceVector,
    pub uncommitted: ResourceVector,
    pub empty_slot_ad: Ad,
    /// Whether victims of Machine Rank are suspended instead of evicted.
    pub suspends: bool,
    scratch_ad: RefCell<Ad>,
}

impl SlotCapacity {
    pub fn new(slot: &Arc<Ad>, resources: Rc<Resources>, ad_counts_claims: bool) -> SlotCapacity {
        let gpus = Gpus::from_ad(slot);
        let amounts = resources.iter().map(|resource| slot.int(&resource.name).unwrap_or(0));
        let advertised: ResourceVector = amounts.chain(gpus.list_advertised_amounts(slot)).collect();
        let names = resources.iter().map(|resource| &resource.name);
        let empty_slot_ad = names
            .zip(advertised.iter().copied())
            .filter(|(name, _)| slot.contains(*name))
            .collect::<Ad>()
            .with_base(slot.clone());
        let unused = advertised.clone();
        let uncommitted = advertised.clone();
        let scratch_ad = RefCell::new(empty_slot_ad.clone());
        SlotCapacity {
            amount_names: resources.iter().map(|resource| &resource.name).chain(gpus.list_names()).cloned().collect(),
            resources,
            gpus,
            advertised,
            ad_counts_claims,
            unused,
            uncommitted,
            empty_slot_ad,
            suspends: slot.holds(&*attr::SUSPEND_VICTIMS),
            scratch_ad,
        }
    }

    pub fn recompute(&mut self, allocations: &[Allocation]) {
        let zeros: ResourceVector = smallvec![0; self.advertised.len()];
        let mut as_reported = [zeros.clone(), zeros.clone()];
        let mut as_planned = [zeros.clone(), zeros];
        for allocation in allocations {
            let is_reported = self.ad_counts_claims && allocation.slot_name.is_some();
            let stage = allocation.claim_info.stage;
            for (index, amount) in self.list_indexed_amounts(allocation) {
                add_amount(&mut as_planned, index, amount, stage, allocation.planned_stage);
                if is_reported {
                    add_amount(&mut as_reported, index, amount, stage, stage);
                }
            }
        }
        let [in_use, committed] = as_planned;
        // The startd advertises the minimum of the unused and the uncommitted amounts.
        let get_total =
            |index: usize| self.advertised[index].saturating_add(as_reported[0][index].max(as_reported[1][index]));
        for (index, (in_use, committed)) in in_use.into_iter().zip(committed).enumerate() {
            self.unused[index] = get_total(index).saturating_sub(in_use);
            self.uncommitted[index] = get_total(index).saturating_sub(committed);
            if let Some(resource) =
                self.resources.get(index).filter(|resource| self.empty_slot_ad.contains(&resource.name))
            {
                self.empty_slot_ad.set(&resource.name, get_total(index));
            }
        }
        if self.has_gpus() {
            self.empty_slot_ad.set(
                &*attr::AVAILABLE_GPUS,
                self.gpus.to_available_gpus((self.resources.len()..self.advertised.len()).map(get_total)),
            );
        }
    }

    #[inline]
    fn list_indexed_amounts(&self, allocation: &Allocation) -> impl Iterator<Item = (usize, i64)> {
        // A claim usually lists its resources in the slot's order.
        let find_index = |position: usize, name: &Name| match self.amount_names.get(position) {
            Some(expected) if expected == name => Some(position),
            _ => self.amount_names.iter().position(|other| other == name),
        };
        let resources = allocation.claim_info.resources.iter().enumerate();
        resources.filter_map(move |(position, (name, amount))| Some((find_index(position, name)?, *amount)))
    }

    /// Subtracts the `resources` of a job that starts immediately.
    pub fn subtract_resources(&mut self, resources: &[(Name, i64)]) {
        for (index, (_, amount)) in resources.iter().enumerate() {
            self.unused[index] -= amount;
            self.uncommitted[index] -= amount;
        }
    }

    /// Adds the resources of `allocation` to `amounts`.
    pub fn add_resources(&self, allocation: &Allocation, amounts: &mut [i64]) {
        for (index, amount) in self.list_indexed_amounts(allocation) {
            amounts[index] = amounts[index].saturating_add(amount);
        }
    }

    /// Returns the index of the first amount that the slot attribute `name` shows.
    pub fn find_amount_index(&self, name: &Name) -> Option<usize> {
        let resource_index = self.resources.iter().position(|resource| resource.name == *name);
        resource_index.or_else(|| (self.has_gpus() && *name == *attr::AVAILABLE_GPUS).then(|| self.resources.len()))
    }

    /// Returns the amounts available to a job that starts immediately.
    pub fn list_free_amounts(&self) -> impl Iterator<Item = i64> {
        self.unused.iter().zip(&self.uncommitted).map(|(unused, uncommitted)| *unused.min(uncommitted))
    }

    /// Returns the total amount of each resource.
    pub fn get_totals(&self) -> ResourceVector {
        self.resources.iter().map(|resource| self.empty_slot_ad.int(&resource.name).unwrap_or(0)).collect()
    }

    pub fn is_as_advertised(&self) -> bool {
        self.list_free_amounts().eq(self.advertised.iter().copied())
    }

    pub fn is_overcommitted(&self) -> bool {
        self.uncommitted.iter().any(|amount| *amount < 0)
    }

    pub fn has_free_core(&self) -> bool {
        self.unused[CORES].min(self.uncommitted[CORES]) > 0
    }

    pub fn has_pending_capacity(&self) -> bool {
        self.uncommitted[CORES] > 0
            && self.uncommitted.iter().zip(&self.unused).any(|(uncommitted, unused)| uncommitted > unused)
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty()
    }

    pub fn has_resource(&self, name: &Name) -> bool {
        self.resources.iter().any(|resource| resource.name == *name)
    }

    /// Returns the attributes that represent `amounts`, except those that the slot's ad does not define.
    pub fn to_attributes(&self, mut amounts: impl Iterator<Item = i64>) -> impl Iterator<Item = (&Name, Expr)> {
        let mut resources = self.resources.iter();
        let mut gpus = self.has_gpus().then_some(&self.gpus);
        let next = move || match resources.next() {
            Some(resource) => Some((&resource.name, amounts.next()?.into())),
            None => gpus.take().map(|gpus| (&*attr::AVAILABLE_GPUS, gpus.to_available_gpus(&mut amounts))),
        };
        std::iter::from_fn(next).filter(|(name, _)| self.empty_slot_ad.contains(*name))
    }

    /// Calls `callback` with the slot's ad as it would be with `amounts` free.
    pub fn with_amounts<T>(&self, amounts: impl Iterator<Item = i64>, callback: impl FnOnce(&Ad) -> T) -> T {
        let mut slot = self.scratch_ad.borrow_mut();
        for (name, amount) in self.to_attributes(amounts) {
            slot.set(name, amount);
        }
        callback(&slot)
    }

    /// Returns what `job` would be allocated out of `free`. `classad_context` has the job as MY and the slot as TARGET.
    pub fn allocate(
        &self,
        job: &Ad,
        classad_context: Context,
        mut free: impl Iterator<Item = i64>,
    ) -> Vec<(Name, i64)> {
        let allocated = self
            .resources
            .iter()
            .zip(&mut free)
            .map(|(resource, free)| (resource.name.clone(), resource.get_allocated(classad_context, free)));
        let mut resources: Vec<_> = allocated.collect();
        if self.has_gpus() {
            let count = resources.iter().find(|(name, _)| *name == *attr::GPUS).map_or(0, |(_, count)| *count);
            resources.extend(self.gpus.list_names().cloned().zip(gpus::select_gpus(job, classad_context, count, free)));
        }
        resources
    }

    pub fn compute_weight(&self, resources: &[(Name, i64)], default: &Expr) -> Weight {
        self.with_amounts(resources.iter().map(|(_, amount)| *amount), |slot_ad| compute_slot_weight(slot_ad, default))
    }

    /// Returns the weight of the smallest possible allocation.
    pub fn compute_min_weight(&self, default: &Expr) -> Weight {
        self.with_amounts((0..).map(|index| i64::from(index == CORES)), |slot_ad| compute_slot_weight(slot_ad, default))
    }
}

/// Adds a claim's `amount` of one resource to the totals in use and committed.
#[inline]
fn add_amount(
    [in_use, committed]: &mut [ResourceVector; 2],
    index: usize,
    amount: i64,
    stage: ClaimStage,
    planned_stage: ClaimStage,
) {
    if (index, planned_stage) == (CORES, ClaimStage::Suspended) {
        return;
    }
    if stage != ClaimStage::Waiting {
        in_use[index] = in_use[index].saturating_add(amount);
    }
    if planned_stage != ClaimStage::Leaving {
        committed[index] = committed[index].saturating_add(amount);
    }
}
