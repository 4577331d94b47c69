//! The matchmaker's model of the pool: the startds' ads, with the open matches applied.

mod capacity;
mod gpus;
mod label_index;
mod name_order;
mod parent_slot;
mod slot_layouts;
mod topology;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

pub use capacity::{ResourceVector, STANDARD_RESOURCE_COUNT, SlotCapacity, covers};
use kuntur_classad::{Ad, Expr, Reads, Value};
use kuntur_model::{ClaimId, ClaimStage, Resources, attr};
pub use label_index::CountsByDomain;
pub use parent_slot::{Allocation, MatchBackoff, ParentSlot, SlotInfo, compute_slot_weight};
use rustc_hash::FxHashMap;
pub use slot_layouts::{LayoutId, ResourceDemand, SlotLayout};
pub use topology::{Domain, TopologyDomains};

use self::label_index::LabelIndex;
use self::name_order::NameOrder;
use self::slot_layouts::SlotLayouts;
use self::topology::TopologyCache;
use crate::cache::Cache;
use crate::index::{ChangeLog, Row, RowSet, SlotIndex, compute_seed};
use crate::shares::{UsageTracker, Weight};

#[derive(Default)]
pub struct Pool {
    /// Indexes each parent slot's ad, with its resources reduced to the free amounts.
    pub index: SlotIndex,
    pub parent_slots: Vec<ParentSlot>,
    row_by_name: FxHashMap<Rc<str>, Row>,
    unused_rows: Vec<Row>,
    claim_rows: FxHashMap<ClaimId, Row>,
    dynamic_slots: FxHashMap<String, Arc<Ad>>,
    resources: Cache<[Option<Expr>; 2], Resources>,
    /// The job attributes that partitioning reads.
    pub request_attributes: BTreeSet<kuntur_classad::Name>,
    pub default_weight: Expr,
    /// Whether a partitionable slot's ad shows its total resources instead of the unclaimed ones.
    pub has_constant_ads: bool,
    pub sets: SlotSets,
    /// The free rows, ordered by their last change.
    pub free_slot_changes: ChangeLog,
    /// Logs changes to a row's ad or allocations. `ad_changes` logs only changes to its ad.
    pub claim_changes: ChangeLog,
    pub ad_changes: ChangeLog,
    pub weight: Weight,
    /// The number of parent slots with each minimum weight.
    min_weight_counts: BTreeMap<Weight, usize>,
    backoff_rows: BTreeSet<Row>,
    /// Valid after `update_layouts`.
    pub layouts: SlotLayouts,
    name_order: NameOrder,
    topology_cache: TopologyCache,
    pub label_index: RefCell<LabelIndex>,
}

/// The rows that have each property.
#[derive(Default)]
pub struct SlotSets {
    pub advertised: RowSet,
    pub partitionable: RowSet,
    pub free: RowSet,
    pub occupied: RowSet,
    pub pending_capacity: RowSet,
    pub probing: RowSet,
}

impl Pool {
    pub fn new(default_weight: Expr) -> Pool {
        Pool { default_weight, ..Pool::default() }
    }

    /// Returns the lowest weight that any job can be charged.
    pub fn get_min_weight(&self) -> Weight {
        self.min_weight_counts.keys().next().copied().unwrap_or_default()
    }

    /// Returns the number of static, partitionable and dynamic slots.
    pub fn count_slots(&self) -> usize {
        self.sets.advertised.count_ones(..) + self.dynamic_slots.len()
    }

    pub fn get_row(&self, slot: &str) -> Option<Row> {
        self.row_by_name.get(slot).copied()
    }

    pub fn has_slot(&self, name: &str) -> bool {
        self.dynamic_slots.contains_key(name)
            || self.get_row(name).is_some_and(|row| self.parent_slots[row].info.is_some())
    }

    pub fn get_claim_row(&self, id: ClaimId) -> Option<Row> {
        self.claim_rows.get(&id).copied()
    }

    /// Returns the ad of the static or dynamic slot that `allocation` occupies.
    pub fn get_allocation_ad(&self, row: Row, allocation: &Allocation) -> Option<&Arc<Ad>> {
        match self.parent_slots[row].info.as_ref()? {
            SlotInfo { capacity: None, advertised, .. } => allocation.slot_name.as_ref().map(|_| advertised),
            SlotInfo { capacity: Some(_), .. } => self.dynamic_slots.get(&**allocation.slot_name.as_ref()?),
        }
    }

    pub fn put_slot(&mut self, usage_tracker: &mut UsageTracker, name: &str, ad: Arc<Ad>) {
        if ad.holds(&*attr::DYNAMIC_SLOT) {
            self.dynamic_slots.insert(name.to_owned(), ad);
            return;
        }
        let row = self.get_or_insert_row(name);
        let info = self.parse_slot_ad(&ad);
        self.index.put_slot(row, ad, compute_seed(name));
        self.ad_changes.mark_changed(row);
        self.update_parent_slot(usage_tracker, row, |parent_slot| {
            if let Some(old) = &parent_slot.info {
                parent_slot.backoffs.retain(|backoff| !has_relevant_change(old, &info, &backoff.reads));
            }
            parent_slot.info = Some(info);
        });
    }

    fn parse_slot_ad(&mut self, ad: &Arc<Ad>) -> SlotInfo {
        let state = ad.value(&*attr::STATE);
        let is_state = |name: &str| state.as_str().is_some_and(|state| state.eq_ignore_ascii_case(name));
        let unclaimed = is_state("Unclaimed") || state == Value::Undefined;
        let in_service = unclaimed || is_state("Claimed") || is_state("Preempting");
        let capacity = ad
            .holds(&*attr::PARTITIONABLE_SLOT)
            .then(|| Box::new(SlotCapacity::new(ad, self.get_resources(ad), !self.has_constant_ads)));
        if capacity.as_ref().is_some_and(|capacity| capacity.has_gpus()) {
            self.index.register_resource(&attr::AVAILABLE_GPUS);
            self.request_attributes.insert(attr::REQUIRE_GPUS.clone());
        }
        let weight = capacity.as_ref().map_or_else(
            || compute_slot_weight(ad, &self.default_weight),
            |capacity| capacity.compute_min_weight(&self.default_weight),
        );
        let probed_attributes =
            if let Value::Ad(attributes) = ad.value(&*attr::BEING_PROBED) { Some(attributes) } else { None };
        SlotInfo {
            advertised: ad.clone(),
            probed_attributes,
            unclaimed,
            in_service,
            weight,
            min_weight: weight,
            capacity,
        }
    }

    fn get_resources(&mut self, slot: &Ad) -> Rc<Resources> {
        let key = [&*attr::MACHINE_RESOURCES, &*attr::RESOURCE_QUANTA].map(|name| slot.get(name).cloned());
        self.resources.get_or_insert_with(key, || {
            let resources = Resources::from_ad(slot);
            for resource in resources.iter() {
                self.index.register_resource(&resource.name);
            }
            self.request_attributes.extend(resources.iter().map(|resource| resource.request.clone()));
            resources
        })
    }

    pub fn remove_slot(&mut self, usage_tracker: &mut UsageTracker, name: &str) {
        if let (None, Some(row)) = (self.dynamic_slots.remove(name), self.get_row(name)) {
            self.index.remove_slot(row);
            self.ad_changes.mark_changed(row);
            self.update_parent_slot(usage_tracker, row, |parent_slot| parent_slot.info = None);
        }
    }

    pub fn put_allocation(&mut self, usage_tracker: &mut UsageTracker, slot_name: &str, allocation: Allocation) {
        if self.get_claim_row(allocation.id).is_some_and(|row| *self.parent_slots[row].name != *slot_name) {
            self.remove_allocation(usage_tracker, allocation.id);
        }
        let row = self.get_or_insert_row(slot_name);
        self.claim_rows.insert(allocation.id, row);
        let changed_ids = self.parent_slots[row].list_changed_ids(allocation.id, Some(&allocation));
        self.update_allocations(
            usage_tracker,
            row,
            |other| other.involves(&changed_ids),
            |parent_slot| {
                parent_slot.allocations.retain(|other| other.id != allocation.id);
                parent_slot.add_allocation(allocation);
            },
        );
    }

    pub fn remove_allocation(&mut self, usage_tracker: &mut UsageTracker, id: ClaimId) {
        if let Some(row) = self.claim_rows.remove(&id) {
            let changed_ids = self.parent_slots[row].list_changed_ids(id, None);
            self.update_allocations(
                usage_tracker,
                row,
                |other| other.involves(&changed_ids),
                |parent_slot| parent_slot.allocations.retain(|allocation| allocation.id != id),
            );
        }
    }

    /// Adds a match. Equivalent to `put_allocation`, but skips the recomputation for a job that starts immediately.
    pub fn add_match(&mut self, usage_tracker: &mut UsageTracker, row: Row, allocation: Allocation) {
        if allocation.planned_stage == ClaimStage::Waiting {
            return self.put_allocation(usage_tracker, &self.parent_slots[row].name.clone(), allocation);
        }
        self.label_index.get_mut().apply_delta(row, &allocation, 1);
        let parent_slot = &mut self.parent_slots[row];
        usage_tracker.apply_claim_delta(allocation.account, &allocation.claim_info, allocation.planned_stage, 1);
        parent_slot.lowest_rank = parent_slot.lowest_rank.min(allocation.claim_info.rank.min(f64::MAX));
        if let Some(SlotInfo { capacity: Some(capacity), .. }) = &mut parent_slot.info {
            capacity.subtract_resources(&allocation.claim_info.resources);
            self.index.set_free_resources(row, capacity.to_attributes(capacity.list_free_amounts()));
        }
        self.claim_rows.insert(allocation.id, row);
        parent_slot.add_allocation(allocation);
        self.update_sets(row);
    }

    pub fn add_backoff(&mut self, row: Row, backoff: MatchBackoff) {
        self.parent_slots[row].backoffs.push(backoff);
        self.backoff_rows.insert(row);
        self.update_sets(row);
    }

    /// Removes the back-offs that have expired at `now`.
    pub fn expire_backoffs(&mut self, now: i64) {
        for row in std::mem::take(&mut self.backoff_rows) {
            if self.parent_slots[row].backoffs.extract_if(.., |backoff| backoff.until <= now).count() > 0 {
                self.update_sets(row);
            }
            if !self.parent_slots[row].backoffs.is_empty() {
                self.backoff_rows.insert(row);
            }
        }
    }

    /// Returns whether the slot in `row` has recently rejected `job`.
    #[inline]
    pub fn has_backoff(&self, row: Row, job: &Arc<Ad>) -> bool {
        !self.backoff_rows.is_empty() && self.parent_slots[row].backoffs.iter().any(|backoff| backoff.job == *job)
    }

    pub fn list_backoffs(&self) -> impl Iterator<Item = (Row, &MatchBackoff)> {
        self.backoff_rows.iter().flat_map(|row| self.parent_slots[*row].backoffs.iter().map(|backoff| (*row, backoff)))
    }

    /// Adds every slot to the empty `usage_tracker`, and recomputes the weights with `default_weight`.
    pub fn recompute_weights(&mut self, usage_tracker: &mut UsageTracker, default_weight: Expr) {
        self.default_weight = default_weight;
        self.layouts.clear();
        for parent_slot in &self.parent_slots {
            for allocation in &parent_slot.allocations {
                parent_slot.apply_usage_delta(allocation, usage_tracker, 1);
            }
        }
        for row in self.sets.advertised.clone().ones() {
            let info = self.parent_slots[row]
                .info
                .as_ref()
                .map(|slot| slot.advertised.clone())
                .map(|ad| self.parse_slot_ad(&ad));
            self.update_parent_slot(usage_tracker, row, |parent_slot| parent_slot.info = info);
        }
    }

    /// Sets the time of the following evaluations, and marks the slots as changed whose `Requirements` it affects.
    pub fn set_time(&mut self, now: i64) {
        for row in self.index.set_time(now).ones() {
            self.ad_changes.mark_changed(row);
            self.update_sets(row);
        }
    }

    pub fn evict_unused(&mut self) {
        self.index.prepare();
        self.resources.evict_unused(|_| false);
        self.label_index.get_mut().evict_unused();
        self.topology_cache.evict_unused(self.parent_slots.len());
    }

    fn get_or_insert_row(&mut self, name: &str) -> Row {
        self.get_row(name).unwrap_or_else(|| {
            let row = self.unused_rows.pop().unwrap_or(self.parent_slots.len());
            let name = Rc::<str>::from(name);
            self.row_by_name.insert(name.clone(), row);
            self.name_order = NameOrder::default();
            match self.parent_slots.get_mut(row) {
                Some(unused) => *unused = ParentSlot::new(name),
                None => self.parent_slots.push(ParentSlot::new(name)),
            }
            self.index.remove_slot(row);
            row
        })
    }

    /// Applies `update` to `row`, and brings the index, the sets and `usage_tracker` up to date.
    pub fn update_parent_slot(
        &mut self,
        usage_tracker: &mut UsageTracker,
        row: Row,
        update: impl FnOnce(&mut ParentSlot),
    ) {
        self.update_allocations(usage_tracker, row, |_| true, update);
    }

    /// Like `update_parent_slot`, for an `update` that changes the usage of only the allocations that satisfy
    /// `is_affected`.
    fn update_allocations(
        &mut self,
        usage_tracker: &mut UsageTracker,
        row: Row,
        is_affected: impl Fn(&Allocation) -> bool,
        update: impl FnOnce(&mut ParentSlot),
    ) {
        self.apply_delta(usage_tracker, row, &is_affected, -1);
        let parent_slot = &mut self.parent_slots[row];
        update(parent_slot);
        parent_slot.recompute(&self.default_weight);
        if let Some((slot, capacity)) = parent_slot.info.as_ref().zip(parent_slot.capacity()) {
            let is_unmodified = self.index.get_ad(row).is_some_and(|ad| Arc::ptr_eq(ad, &slot.advertised));
            if !(is_unmodified && capacity.is_as_advertised()) {
                self.index.set_free_resources(row, capacity.to_attributes(capacity.list_free_amounts()));
            }
        }
        if parent_slot.info.is_none() && parent_slot.allocations.is_empty() {
            parent_slot.backoffs.clear();
            self.row_by_name.remove(&parent_slot.name);
            self.unused_rows.push(row);
        }
        self.apply_delta(usage_tracker, row, &is_affected, 1);
        self.update_sets(row);
    }

    fn apply_delta(
        &mut self,
        usage_tracker: &mut UsageTracker,
        row: Row,
        is_affected: impl Fn(&Allocation) -> bool,
        sign: i64,
    ) {
        let parent_slot = &self.parent_slots[row];
        for allocation in parent_slot.allocations.iter().filter(|allocation| is_affected(allocation)) {
            parent_slot.apply_usage_delta(allocation, usage_tracker, sign);
            self.label_index.get_mut().apply_delta(row, allocation, sign);
        }
        let Some(info) = &self.parent_slots[row].info else { return };
        self.weight += info.weight * sign;
        let count = self.min_weight_counts.entry(info.min_weight).or_default();
        *count = count.saturating_add_signed(sign as isize);
        if *count == 0 {
            self.min_weight_counts.remove(&info.min_weight);
        }
    }

    fn update_sets(&mut self, row: Row) {
        let parent_slot = &self.parent_slots[row];
        let sets = &mut self.sets;
        for (set, is_member) in [
            (&mut sets.advertised, parent_slot.info.is_some()),
            (&mut sets.partitionable, parent_slot.capacity().is_some()),
            (&mut sets.free, parent_slot.is_free()),
            (&mut sets.occupied, parent_slot.is_occupied()),
            (&mut sets.pending_capacity, parent_slot.has_pending_capacity()),
            (&mut sets.probing, parent_slot.info.as_ref().is_some_and(|slot| slot.probed_attributes.is_some())),
        ] {
            if row >= set.len() {
                set.grow((row + 1).next_multiple_of(1024));
            }
            set.set(row, is_member);
        }
        self.claim_changes.mark_changed(row);
        if sets.free.contains(row) {
            self.free_slot_changes.mark_changed(row)
        } else {
            self.free_slot_changes.remove_row(row)
        }
    }
}

/// Returns whether an attribute in `reads`, other than a resource amount, differs between `old` and `new`.
fn has_relevant_change(old: &SlotInfo, new: &SlotInfo, reads: &Reads) -> bool {
    let is_resource = |name| new.capacity.as_ref().is_some_and(|capacity| capacity.has_resource(name));
    old.advertised.differences(&new.advertised).any(|name| reads.contains(name) && !is_resource(name))
}
