//! Adaptive indexing: builds an index once the scans that it would replace have cost about as much as the build.
//!
//! No index is therefore built for a clause that only one job has, and an index with many stale rows is rebuilt.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;

use super::{ChangeLog, Row, RowSet, Version};

pub struct IndexSnapshot<T> {
    /// Rows that changed after this version are stale.
    pub version: Version,
    pub value: T,
    /// The stale rows, and the version up to which they have been collected.
    stale_rows: RefCell<(Version, RowSet)>,
}

impl<T> IndexSnapshot<T> {
    pub fn is_current_for(&self, row: Row, changes: &ChangeLog) -> bool {
        changes.latest_version() == self.version || changes.get_version(row) <= self.version
    }

    /// Returns the rows that changed after the snapshot was built.
    pub fn get_stale_rows(&self, changes: &ChangeLog) -> Ref<'_, RowSet> {
        if self.stale_rows.borrow().0 != changes.latest_version() {
            let (seen_version, rows) = &mut *self.stale_rows.borrow_mut();
            changes
                .list_changed_since(std::mem::replace(seen_version, changes.latest_version()))
                .for_each(|row| rows.grow_and_insert(row));
        }
        Ref::map(self.stale_rows.borrow(), |(_, rows)| rows)
    }
}

pub struct AdaptiveIndex<T> {
    snapshot: RefCell<Option<Rc<IndexSnapshot<T>>>>,
    scan_cost: Cell<usize>,
}

/// The scan cost, in rows, that triggers the initial build and each rebuild.
#[derive(Clone, Copy)]
pub struct BuildThreshold {
    pub initial: usize,
    pub rebuild: usize,
}

impl<T> Default for AdaptiveIndex<T> {
    fn default() -> AdaptiveIndex<T> {
        AdaptiveIndex { snapshot: RefCell::new(None), scan_cost: Cell::new(0) }
    }
}

impl<T> AdaptiveIndex<T> {
    pub fn record_scan_cost(&self, row_count: usize) {
        self.scan_cost.set(self.scan_cost.get() + row_count);
    }

    pub fn get_snapshot(&self) -> Option<Rc<IndexSnapshot<T>>> {
        self.snapshot.borrow().clone()
    }

    /// Calls `read` with the index, if that is built and `row` has not changed since.
    #[inline]
    pub fn read_if_current<R>(&self, row: Row, changes: &ChangeLog, read: impl FnOnce(&T) -> R) -> Option<R> {
        let snapshot = self.snapshot.borrow();
        snapshot.as_ref().filter(|snapshot| snapshot.is_current_for(row, changes)).map(|snapshot| read(&snapshot.value))
    }

    /// Returns the snapshot, building it first if the scan cost exceeds `threshold`. `build` returns `None` if it could
    /// not finish.
    pub fn get_or_build(
        &self,
        threshold: BuildThreshold,
        changes: &ChangeLog,
        build: impl FnOnce() -> Option<T>,
    ) -> Option<Rc<IndexSnapshot<T>>> {
        let required_cost = if self.snapshot.borrow().is_some() { threshold.rebuild } else { threshold.initial };
        if self.scan_cost.get() > required_cost
            && let Some(value) = build()
        {
            return Some(self.replace_snapshot(changes, value));
        }
        self.get_snapshot()
    }

    pub fn replace_snapshot(&self, changes: &ChangeLog, value: T) -> Rc<IndexSnapshot<T>> {
        self.scan_cost.set(0);
        let (version, stale_rows) = (changes.latest_version(), RefCell::new((changes.latest_version(), RowSet::new())));
        self.snapshot.borrow_mut().insert(Rc::new(IndexSnapshot { version, value, stale_rows })).clone()
    }
}

/// Returns true when `failure_count` is a power of two and at least 8. The caller then reapplies the bitmap prefilter,
/// because failures may have triggered new indexes.
pub fn should_reapply_prefilter(failure_count: usize) -> bool {
    failure_count >= 8 && failure_count.is_power_of_two()
}
