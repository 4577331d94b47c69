//! A size-bounded cache keyed by bytes. It is cleared when it reaches its capacity.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

/// Estimated size of an entry, excluding its key.
const ENTRY_OVERHEAD_BYTES: usize = 64;

pub(crate) struct Cache<V> {
    entries: IndexMap<Box<[u8]>, V, FxBuildHasher>,
    bytes: usize,
    capacity: usize,
}

impl<V> Cache<V> {
    pub(crate) const fn new(capacity: usize) -> Self {
        Self { entries: IndexMap::with_hasher(FxBuildHasher), bytes: 0, capacity }
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<&V> {
        self.entries.get(key)
    }

    /// Inserts `value`, whose heap size is about `extra_bytes`. Clears the cache first if it would exceed its capacity.
    pub(crate) fn insert(&mut self, key: &[u8], value: V, extra_bytes: usize) {
        let entry_bytes = ENTRY_OVERHEAD_BYTES + key.len() + extra_bytes;
        if self.bytes + entry_bytes > self.capacity {
            self.entries.clear();
            self.bytes = 0;
        }
        self.bytes += entry_bytes;
        self.entries.insert(key.into(), value);
    }

    pub(crate) fn get_or_insert_with(&mut self, key: &[u8], make: impl FnOnce() -> V) -> V
    where
        V: Clone,
    {
        self.get(key).cloned().unwrap_or_else(|| {
            let value = make();
            self.insert(key, value.clone(), 0);
            value
        })
    }
}
