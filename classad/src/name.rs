//! Case-insensitive attribute names.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use indexmap::Equivalent;
use rustc_hash::FxHasher;

use crate::cache::Cache;
use crate::parse::is_plain_name;

/// The name of an attribute. It keeps its spelling, and compares without regard to ASCII case.
///
/// ```
/// # use kuntur_classad::Name;
/// let name = Name::from("RequestCpus");
/// assert_eq!(name, Name::from("requestcpus"));
/// assert_eq!(name.as_str(), "RequestCpus");
/// ```
#[derive(Clone)]
pub struct Name(Arc<InternedName>);

struct InternedName {
    hash: u64,
    text: Box<str>,
    is_plain: bool,
}

/// Interns names, so that equal spellings usually share one allocation and compare by pointer.
static GLOBAL_CACHE: Mutex<Cache<Name>> = Mutex::new(Cache::new(512 << 10));

thread_local! {
    /// A per-thread cache that avoids locking `GLOBAL_CACHE`.
    static THREAD_CACHE: RefCell<Cache<Name>> = const { RefCell::new(Cache::new(512 << 10)) };
}

impl Name {
    /// Returns the name with its original letter case.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    #[inline]
    pub(crate) fn folded_hash(&self) -> u64 {
        self.0.hash
    }

    /// Returns true if the name needs no quotes.
    pub(crate) fn is_plain(&self) -> bool {
        self.0.is_plain
    }

    /// Returns true if both names share one allocation.
    #[inline]
    pub(crate) fn is_identical(&self, other: &Name) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

fn compute_folded_hash(text: &str) -> u64 {
    const LOWER_CASE: u64 = 0x2020_2020_2020_2020;
    let mut hasher = FxHasher::default();
    let (words, rest) = text.as_bytes().as_chunks();
    for &word in words.iter() {
        hasher.write_u64(u64::from_le_bytes(word) | LOWER_CASE);
    }
    hasher.write_u64(rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)) | LOWER_CASE);
    hasher.finish()
}

fn is_equal_ignoring_case(left: &str, right: &str) -> bool {
    left == right || left.eq_ignore_ascii_case(right)
}

/// Compares ignoring ASCII case. This is the order of names, and of strings under `<`.
pub(crate) fn compare_folded(left: &[u8], right: &[u8]) -> Ordering {
    left.iter().map(u8::to_ascii_lowercase).cmp(right.iter().map(u8::to_ascii_lowercase))
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let make = || {
            Self(Arc::new(InternedName {
                hash: compute_folded_hash(text),
                text: text.into(),
                is_plain: is_plain_name(text),
            }))
        };
        let shared =
            || GLOBAL_CACHE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(text.as_bytes(), make);
        THREAD_CACHE.with_borrow_mut(|cache| cache.get_or_insert_with(text.as_bytes(), shared))
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Name {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<&Name> for Name {
    fn from(name: &Name) -> Self {
        name.clone()
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl PartialEq for Name {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.is_identical(other)
            || (self.0.hash == other.0.hash && is_equal_ignoring_case(self.as_str(), other.as_str()))
    }
}

impl Eq for Name {}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        is_equal_ignoring_case(self.as_str(), other)
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        self == *other
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        compare_folded(self.as_str().as_bytes(), other.as_str().as_bytes())
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Name {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// A lookup key that finds a `Name` by its text without interning it.
pub(crate) struct Folded<'a>(pub &'a str);

impl Hash for Folded<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(compute_folded_hash(self.0));
    }
}

impl Equivalent<Name> for Folded<'_> {
    fn equivalent(&self, name: &Name) -> bool {
        name == self.0
    }
}
