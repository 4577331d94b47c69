//! A bounded cache of reference-counted values.

use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use rustc_hash::FxBuildHasher;

/// Up to this size the cache keeps unreferenced values, since they may soon be requested again.
const MIN_EVICTION_SIZE: usize = 256;

pub struct Cache<K, V> {
    values: HashMap<K, Rc<V>, FxBuildHasher>,
    size_after_eviction: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Cache<K, V> {
        Cache { values: HashMap::default(), size_after_eviction: 0 }
    }
}

impl<K: Eq + Hash, V> Cache<K, V> {
    pub fn get_or_insert_with(&mut self, key: K, create: impl FnOnce() -> V) -> Rc<V> {
        self.values.entry(key).or_insert_with(|| Rc::new(create())).clone()
    }

    pub fn get(&self, key: &K) -> Option<&Rc<V>> {
        self.values.get(key)
    }

    /// Evicts all unreferenced values if the cache has doubled in size. Otherwise it takes constant time.
    pub fn evict_if_doubled(&mut self) {
        if self.has_doubled() {
            self.evict_unused(|_| false);
        }
    }

    fn has_doubled(&self) -> bool {
        self.values.len() > MIN_EVICTION_SIZE.max(2 * self.size_after_eviction)
    }

    /// Evicts the unreferenced values for which `is_short_lived` is true, or all unreferenced values if the cache has
    /// doubled in size.
    pub fn evict_unused(&mut self, is_short_lived: impl Fn(&V) -> bool) {
        let has_doubled = self.has_doubled();
        self.values.retain(|_, value| Rc::strong_count(value) > 1 || !(has_doubled || is_short_lived(value)));
        if has_doubled {
            self.size_after_eviction = self.values.len();
        }
    }
}
