//! Groups partitionable slots by the form of their resources and policies, so that a job's demand is derived once for
//! each group.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use kuntur_classad::{Expr, Name};
use kuntur_model::attr;
use rustc_hash::FxBuildHasher;

use super::{Pool, ResourceVector};
use crate::index::{ClauseSignature, Row, Version};
use crate::shares::Weight;

pub type LayoutId = usize;

#[derive(PartialEq, Eq, Hash)]
pub struct SlotLayout {
    clauses: ClauseSignature,
    /// The name of each resource, and whether the slot's ad defines it.
    pub resources: Vec<(Name, bool)>,
    /// The multiples to which requests are rounded up.
    quanta: Option<Expr>,
    pub weight: Expr,
}

/// What one job needs from any slot of one layout.
pub struct ResourceDemand {
    /// The minimum free amount of each resource, if `Requirements` read resources only through lower bounds.
    pub min_amounts: Option<ResourceVector>,
    /// The job's request and its weight, if they are the same on all these slots.
    pub uniform_grant: Option<(ResourceVector, Weight)>,
    /// The weight that the job is charged, if that is the same whatever resources are free.
    pub fixed_weight: Option<Weight>,
}

#[derive(Default)]
pub struct SlotLayouts {
    /// Each layout, with its slots.
    layouts: IndexMap<SlotLayout, BTreeSet<Row>, FxBuildHasher>,
    layout_by_row: Vec<Option<LayoutId>>,
    /// Incremented whenever the ids change their meaning.
    pub generation: u64,
    /// The epoch of the index, and the version of `Pool::ad_changes`, for which the table is valid.
    epoch: u64,
    seen_version: Version,
}

impl SlotLayouts {
    /// Returns `None` for a static slot.
    pub fn get_layout_id(&self, row: Row) -> Option<LayoutId> {
        *self.layout_by_row.get(row)?
    }

    /// Returns the layouts that have a slot.
    pub fn list_ids(&self) -> impl Iterator<Item = LayoutId> {
        (0..self.layouts.len()).filter(|id| !self.layouts[*id].is_empty())
    }

    /// Returns the layout and one of its slots.
    pub fn get_layout(&self, id: LayoutId) -> Option<(&SlotLayout, Row)> {
        let (layout, rows) = self.layouts.get_index(id)?;
        Some((layout, *rows.first()?))
    }

    pub fn clear(&mut self) {
        *self = SlotLayouts { generation: self.generation + 1, ..SlotLayouts::default() };
    }

    fn set_layout(&mut self, row: Row, layout: Option<SlotLayout>) {
        self.layout_by_row.resize(self.layout_by_row.len().max(row + 1), None);
        if let Some(id) = self.layout_by_row[row].take() {
            self.layouts[id].remove(&row);
        }
        if let Some(entry) = layout.map(|layout| self.layouts.entry(layout)) {
            self.layout_by_row[row] = Some(entry.index());
            entry.or_default().insert(row);
        }
    }
}

impl Pool {
    /// Brings `layouts` up to date with the slots' ads.
    pub fn update_layouts(&mut self) {
        if self.layouts.epoch != self.index.epoch() || self.layouts.layouts.len() > 2 * self.parent_slots.len() {
            self.layouts.clear();
            self.layouts.epoch = self.index.epoch();
        }
        let seen_version = std::mem::replace(&mut self.layouts.seen_version, self.ad_changes.latest_version());
        for row in self.ad_changes.list_changed_since(seen_version) {
            let layout = self.build_layout(row);
            self.layouts.set_layout(row, layout);
        }
    }

    fn build_layout(&self, row: Row) -> Option<SlotLayout> {
        let capacity = self.parent_slots[row].capacity()?;
        let slot = &capacity.empty_slot_ad;
        let resources = capacity.resources.iter();
        Some(SlotLayout {
            clauses: self.index.get_clause_signature(row),
            resources: resources.map(|resource| (resource.name.clone(), slot.contains(&resource.name))).collect(),
            quanta: slot.get(&*attr::RESOURCE_QUANTA).cloned(),
            weight: slot.get(&*attr::SLOT_WEIGHT).unwrap_or(&self.default_weight).clone(),
        })
    }
}
