//! Groups parent slots into topology domains by one attribute, such as the host, the rack or the zone.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use kuntur_classad::{Name, Value};
use kuntur_model::attr;

use super::{ParentSlot, Pool};
use crate::index::{Row, RowSet, Version};

/// A domain with more rows than this is faster to process as a bitmap.
const BITMAP_THRESHOLD: usize = 128;
const MAX_CACHED_TABLES: usize = 64;

/// Identifies the slots with one value of the topology key. Ids depend on the order of updates, so compare them only
/// for equality.
pub type Domain = usize;

#[derive(Clone, Default)]
pub struct TopologyDomains {
    domain_by_row: Vec<Option<u32>>,
    by_value: HashMap<String, u32>,
    members: Vec<Members>,
    /// The last version of `Pool::ad_changes` that was applied.
    seen_version: Version,
}

#[derive(Clone, Default)]
struct Members {
    rows: Vec<Row>,
    bitmap: OnceCell<RowSet>,
}

/// The domain tables that have been requested, by topology key.
#[derive(Default)]
pub struct TopologyCache(RefCell<HashMap<Name, Rc<TopologyDomains>>>);

impl TopologyCache {
    pub fn evict_unused(&mut self, slot_count: usize) {
        let tables = self.0.get_mut();
        let is_full = tables.len() > MAX_CACHED_TABLES;
        tables.retain(|_, table| !is_full && table.len() <= 2 * slot_count);
    }
}

impl Pool {
    pub fn has_domains(&self, topology_key: &Name) -> bool {
        self.topology_cache.0.borrow().contains_key(topology_key)
    }

    pub fn get_domains(&self, topology_key: &Name) -> Rc<TopologyDomains> {
        let mut tables = self.topology_cache.0.borrow_mut();
        let table = tables.entry(topology_key.clone()).or_default();
        if table.seen_version != self.ad_changes.latest_version() {
            let table = Rc::make_mut(table);
            for row in self
                .ad_changes
                .list_changed_since(std::mem::replace(&mut table.seen_version, self.ad_changes.latest_version()))
            {
                table.put_row(row, get_topology_value(&self.parent_slots[row], topology_key));
            }
        }
        table.clone()
    }

    pub fn get_hosts(&self) -> Rc<TopologyDomains> {
        self.get_domains(&attr::MACHINE)
    }
}

/// Returns the slot's value of `topology_key` in lower case, since `==` ignores case. A missing `Machine` attribute
/// defaults to the host part of the slot's name.
fn get_topology_value(parent_slot: &ParentSlot, topology_key: &Name) -> Option<String> {
    let text = match attr::evaluate_without_target(&parent_slot.info.as_ref()?.advertised, topology_key) {
        None | Some(Value::Undefined | Value::Error) => {
            parent_slot.name.rsplit('@').next().filter(|_| *topology_key == *attr::MACHINE)?.to_owned()
        }
        Some(value) => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
    };
    Some(text.to_ascii_lowercase())
}

impl TopologyDomains {
    fn put_row(&mut self, row: Row, value: Option<String>) {
        let next_domain = self.by_value.len() as u32;
        let domain = value.map(|value| *self.by_value.entry(value).or_insert(next_domain));
        let old = self.get_domain(row);
        let new = domain.map(|domain| domain as Domain);
        if old == new {
            return;
        }
        self.domain_by_row.resize(self.domain_by_row.len().max(row + 1), None);
        self.members.resize_with(self.by_value.len(), Members::default);
        self.domain_by_row[row] = domain;
        if let Some(old) = old {
            self.members[old].rows.retain(|other| *other != row);
        }
        if let Some(new) = new {
            self.members[new].rows.push(row);
        }
        for changed in old.into_iter().chain(new) {
            self.members[changed].bitmap.take();
        }
    }

    /// Returns one more than the greatest domain id. Some domains may be empty.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn get_domain(&self, row: Row) -> Option<Domain> {
        self.domain_by_row.get(row).copied().flatten().map(|domain| domain as Domain)
    }

    pub fn get_rows(&self, domain: Domain) -> &[Row] {
        &self.members[domain].rows
    }

    pub fn add_rows_to(&self, domain: Domain, set: &mut RowSet) {
        let Members { rows, bitmap } = &self.members[domain];
        if rows.len() > BITMAP_THRESHOLD {
            set.union_with(bitmap.get_or_init(|| rows.iter().copied().collect()));
        } else {
            for row in rows {
                set.grow_and_insert(*row);
            }
        }
    }
}
