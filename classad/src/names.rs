//! An ordered set of names, optimised for lookups, which dominate evaluation time.

use std::cell::Cell;
use std::hash::BuildHasherDefault;
use std::ops::Deref;

use indexmap::IndexSet;
use rustc_hash::FxHasher;

use crate::name::{Folded, Name};

type Set = IndexSet<Name, BuildHasherDefault<FxHasher>>;

const HINT_COUNT: usize = 4096;
const MASK_WORDS: usize = 8;

thread_local! {
    /// The index at which a name was last found, keyed by its hash. Most ads list their names in the same order, so
    /// checking the hint is faster than a hash table lookup.
    static INDEX_HINTS: [Cell<u16>; HINT_COUNT] = const { [const { Cell::new(0) }; HINT_COUNT] };
}

#[derive(Clone, Debug, Default)]
pub struct Names {
    set: Set,
    /// A Bloom filter with one bit per name. Most lookups are for a name that the layer lacks, and stop here.
    mask: [u64; MASK_WORDS],
}

fn get_mask_position(name: &Name) -> (usize, u64) {
    let hash = name.folded_hash() >> 32;
    ((hash / 64) as usize % MASK_WORDS, 1 << (hash % 64))
}

impl Names {
    pub(crate) fn insert(&mut self, name: Name) {
        let (word, bit) = get_mask_position(&name);
        self.mask[word] |= bit;
        self.set.insert(name);
    }

    pub(crate) fn remove_at(&mut self, position: usize) {
        self.set.shift_remove_index(position);
    }

    #[inline]
    fn position(&self, name: &Name) -> Option<usize> {
        let (word, bit) = get_mask_position(name);
        if self.mask[word] & bit == 0 {
            return None;
        }
        // Different ad types store a name at different indexes and usually differ in length, so the length is part of
        // the key.
        let entry = (name.folded_hash() as usize ^ self.len()) % HINT_COUNT;
        let hint = INDEX_HINTS.with(|hints| hints[entry].get()).into();
        if self.get_index(hint).is_some_and(|candidate| candidate.is_identical(name)) {
            return Some(hint);
        }
        self.search(name, entry)
    }

    #[inline(never)]
    fn search(&self, name: &Name, entry: usize) -> Option<usize> {
        self.get_index_of(name).inspect(|position| INDEX_HINTS.with(|hints| hints[entry].set(*position as u16)))
    }

    #[inline]
    pub(crate) fn contains(&self, name: &Name) -> bool {
        self.position(name).is_some()
    }
}

impl Deref for Names {
    type Target = Set;
    fn deref(&self) -> &Set {
        &self.set
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Names) -> bool {
        self.set == other.set
    }
}

impl Eq for Names {}

impl Extend<Name> for Names {
    fn extend<I: IntoIterator<Item = Name>>(&mut self, names: I) {
        for name in names {
            self.insert(name);
        }
    }
}

impl FromIterator<Name> for Names {
    fn from_iter<I: IntoIterator<Item = Name>>(names: I) -> Names {
        let names = names.into_iter();
        let mut result = Names::default();
        result.set.reserve_exact(names.size_hint().0);
        result.extend(names);
        result
    }
}

/// A key for looking up an attribute: a `&Name`, whose hash is precomputed, or a `&str`.
pub trait Key: Copy {
    #[doc(hidden)]
    fn position_in(self, names: &Names) -> Option<usize>;
}

impl Key for &Name {
    #[inline]
    fn position_in(self, names: &Names) -> Option<usize> {
        names.position(self)
    }
}

impl Key for &str {
    fn position_in(self, names: &Names) -> Option<usize> {
        names.get_index_of(&Folded(self))
    }
}

impl Key for &String {
    fn position_in(self, names: &Names) -> Option<usize> {
        self.as_str().position_in(names)
    }
}
