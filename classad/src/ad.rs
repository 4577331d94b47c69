//! Ads: ordered maps from names to expressions, stored in layers that similar ads share.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};
use std::{fmt, ptr};

use rustc_hash::{FxBuildHasher, FxHasher};

use crate::cache::Cache;
use crate::names::Names;
use crate::{Context, Expr, Key, Name, Value};

/// Maximum number of layers. A deeper base is flattened, which bounds the cost of a lookup.
const MAX_LAYERS: usize = 8;
/// Number of attributes to preallocate when the iterator's size hint is inexact.
const DEFAULT_CAPACITY: usize = 64;

static EMPTY_NAMES: LazyLock<Arc<Names>> = LazyLock::new(Arc::default);

thread_local! {
    static RECENT_NAMES: RefCell<Cache<Arc<Names>>> = const { RefCell::new(Cache::new(2 << 20)) };
}

/// A set of named expressions, in the order in which they were first set.
///
/// An ad may be a layer [over](Ad::over) a shared base, which provides the attributes that the top layer lacks. Layers
/// are only an optimisation: evaluation, iteration, printing and `==` (which ignores order) see a single ad.
///
/// ```
/// # use {kuntur_classad::Ad, std::sync::Arc};
/// let cluster = Arc::new(Ad::new().with("Owner", "ana").with("ProcId", 0));
/// let job = Ad::over(cluster.clone()).with("ProcId", 7);
/// assert_eq!(job.to_string(), r#"[ Owner = "ana"; ProcId = 7 ]"#);
/// assert!(job.differences(&cluster).eq(["ProcId"].iter()));
/// ```
#[derive(Clone)]
pub struct Ad {
    names: Arc<Names>,
    exprs: Vec<Expr>,
    base: Option<Arc<Ad>>,
}

impl Ad {
    /// Creates an ad with no attributes.
    pub fn new() -> Self {
        Self { names: EMPTY_NAMES.clone(), exprs: Vec::new(), base: None }
    }

    /// Creates an empty layer on top of `base`.
    pub fn over(base: Arc<Ad>) -> Self {
        Self::new().with_base(base)
    }

    /// Returns this ad's top layer on top of `base`, replacing its previous base.
    pub fn with_base(self, base: Arc<Ad>) -> Self {
        let base = if base.layers().count() < MAX_LAYERS { base } else { Arc::new(base.flattened()) };
        Self { base: Some(base), ..self }
    }

    /// Returns the base ad, which provides the attributes that the top layer lacks.
    pub fn base(&self) -> Option<&Arc<Ad>> {
        self.base.as_ref()
    }

    /// Iterates over the attributes of the top layer.
    pub fn own(&self) -> impl ExactSizeIterator<Item = (&Name, &Expr)> {
        self.names.iter().zip(&self.exprs)
    }

    /// Returns the top layer as an ad without a base.
    pub fn own_ad(&self) -> Self {
        Self { names: self.names.clone(), exprs: self.exprs.clone(), base: None }
    }

    /// Returns a copy with all attributes in a single layer.
    pub fn flattened(&self) -> Self {
        self.iter().map(|(name, expr)| (name, expr.clone())).collect()
    }

    /// Returns the expression of the attribute `key`.
    #[inline]
    pub fn get(&self, key: impl Key) -> Option<&Expr> {
        let mut layer = self;
        loop {
            if let Some(expr) = layer.get_own(key) {
                return Some(expr);
            }
            layer = layer.base.as_deref()?;
        }
    }

    /// Returns true if the attribute `key` exists, even if it evaluates to `undefined`.
    pub fn contains(&self, key: impl Key) -> bool {
        self.get(key).is_some()
    }

    /// Adds or replaces an attribute. A Rust string becomes a string literal; it is not parsed.
    pub fn set(&mut self, name: impl Into<Name>, expr: impl Into<Expr>) {
        let name = name.into();
        match name.position_in(&self.names) {
            Some(position) => self.exprs[position] = expr.into(),
            None => {
                Arc::make_mut(&mut self.names).insert(name);
                self.exprs.push(expr.into());
            }
        }
    }

    /// The builder form of [`set`](Self::set).
    #[must_use]
    pub fn with(mut self, name: impl Into<Name>, expr: impl Into<Expr>) -> Self {
        self.set(name, expr);
        self
    }

    /// Removes the attribute `key`. If the base defines it, this ad is flattened first and no longer shares the base.
    pub fn remove(&mut self, key: impl Key) -> Option<Expr> {
        if self.base.as_ref().is_some_and(|base| base.contains(key)) {
            *self = self.flattened();
        }
        let position = key.position_in(&self.names)?;
        Arc::make_mut(&mut self.names).remove_at(position);
        Some(self.exprs.remove(position))
    }

    /// Sets every attribute of `other`.
    pub fn update(&mut self, other: &Ad) {
        self.extend(other.iter().map(|(name, expr)| (name, expr.clone())));
    }

    /// Iterates over all attributes, starting with those of the base.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Expr)> {
        let layers_from_base =
            (0..self.layers().count()).rev().filter_map(|depth| Some((depth, self.layers().nth(depth)?)));
        layers_from_base.flat_map(move |(depth, layer)| {
            layer.iter_added_attributes().map(move |(name, expr)| {
                (name, self.layers().take(depth).find_map(|above| above.get_own(name)).unwrap_or(expr))
            })
        })
    }

    /// Returns the number of attributes.
    pub fn len(&self) -> usize {
        self.base.as_ref().map_or(self.exprs.len(), |base| base.len() + self.iter_added_attributes().count())
    }

    /// Returns true if the ad has no attributes.
    pub fn is_empty(&self) -> bool {
        self.layers().all(|layer| layer.exprs.is_empty())
    }

    /// Iterates once over each name whose expression differs or that only one ad defines. Shared layers are skipped.
    pub fn differences<'a>(&'a self, other: &'a Ad) -> impl Iterator<Item = &'a Name> {
        let aligned = self.is_aligned_with(other);
        let pairs = self.own().zip(&other.exprs).take(if aligned { usize::MAX } else { 0 });
        let by_position = pairs.filter_map(|((name, left), right)| (left != right).then_some(name));
        by_position.chain((!aligned).then(|| self.find_differences_by_name(other)).into_iter().flatten())
    }

    /// Returns true if any of the [differences](Self::differences) is in a name that satisfies `is_relevant`.
    pub(crate) fn has_difference(&self, other: &Ad, is_relevant: impl Fn(&Name) -> bool) -> bool {
        if !self.is_aligned_with(other) {
            return self.find_differences_by_name(other).any(is_relevant);
        }
        self.own().zip(&other.exprs).any(|((name, left), right)| is_relevant(name) && left != right)
    }

    /// Returns true if both ads share their base and their name table, so that they can be compared by position.
    fn is_aligned_with(&self, other: &Ad) -> bool {
        self.base.as_ref().map(Arc::as_ptr) == other.base.as_ref().map(Arc::as_ptr)
            && Arc::ptr_eq(&self.names, &other.names)
    }

    /// Returns true if both top layers have the same names in the same order.
    pub fn has_same_names(&self, other: &Ad) -> bool {
        Arc::ptr_eq(&self.names, &other.names) || self.names.iter().eq(other.names.iter())
    }

    /// Returns true if both ads have the same names and differ only in literal values. This is a fast check, and can
    /// return a false negative if the ads are layered differently.
    pub fn has_same_formulas(&self, other: &Ad) -> bool {
        let is_same_formula =
            |(left, right): (&Expr, &Expr)| (left.node().is_none() && right.node().is_none()) || left == right;
        let have_same_base_formulas = || match (&self.base, &other.base) {
            (Some(left), Some(right)) => Arc::ptr_eq(left, right) || left.has_same_formulas(right),
            (left, right) => left.is_none() && right.is_none(),
        };
        self.has_same_names(other)
            && self.exprs.iter().zip(&other.exprs).all(is_same_formula)
            && have_same_base_formulas()
    }

    fn find_differences_by_name<'a>(&'a self, other: &'a Ad) -> impl Iterator<Item = &'a Name> {
        let unshared = move || self.iter_unshared_layers(other).chain(other.iter_unshared_layers(self));
        unshared().enumerate().flat_map(move |(depth, layer)| {
            let seen = move |name| unshared().take(depth).any(|earlier| earlier.get_own(name).is_some());
            layer.names.iter().filter(move |&name| !seen(name) && self.get(name) != other.get(name))
        })
    }

    #[inline]
    fn get_own(&self, key: impl Key) -> Option<&Expr> {
        self.exprs.get(key.position_in(&self.names)?)
    }

    /// Iterates over the top layer's attributes that the base does not define.
    fn iter_added_attributes(&self) -> impl Iterator<Item = (&Name, &Expr)> {
        self.own().filter(|&(name, _)| self.base.as_ref().is_none_or(|base| !base.contains(name)))
    }

    fn layers(&self) -> impl Iterator<Item = &Ad> {
        std::iter::successors(Some(self), |layer| layer.base.as_deref())
    }

    fn iter_unshared_layers<'a>(&'a self, other: &'a Ad) -> impl Iterator<Item = &'a Ad> {
        self.layers().take_while(|&layer| !other.layers().any(|other_layer| ptr::eq(layer, other_layer)))
    }
}

/// Accessors that evaluate an attribute with no target ad.
impl Ad {
    /// Returns the value of the attribute `key`, or `undefined` if it is missing.
    pub fn value(&self, key: impl Key) -> Value {
        Context::new(self).attribute(key)
    }

    /// Returns the value as an integer. A real is truncated toward zero and a boolean is 0 or 1, as in HTCondor.
    pub fn int(&self, key: impl Key) -> Option<i64> {
        let value = self.value(key);
        value.as_int().or_else(|| value.as_number().filter(|real| real.is_finite()).map(|real| real as i64))
    }

    /// Returns the value if it is an integer, a real or a boolean.
    pub fn number(&self, key: impl Key) -> Option<f64> {
        self.value(key).as_number()
    }

    /// Returns the value if it is a string, with invalid UTF-8 replaced by U+FFFD.
    pub fn string(&self, key: impl Key) -> Option<String> {
        if let Value::String(text) = self.value(key) { Some(text.to_string()) } else { None }
    }

    /// Returns true if the value is `true` or a non-zero number.
    pub fn holds(&self, key: impl Key) -> bool {
        self.value(key).holds()
    }
}

impl Default for Ad {
    fn default() -> Self {
        Self::new()
    }
}

impl<N: Into<Name>, E: Into<Expr>> Extend<(N, E)> for Ad {
    fn extend<I: IntoIterator<Item = (N, E)>>(&mut self, attributes: I) {
        for (name, expr) in attributes {
            self.set(name, expr);
        }
    }
}

/// Ads collected from the same names in the same order share one name table.
impl<N: Into<Name>, E: Into<Expr>> FromIterator<(N, E)> for Ad {
    fn from_iter<I: IntoIterator<Item = (N, E)>>(attributes: I) -> Self {
        let attributes = attributes.into_iter();
        let (lower_bound, upper_bound) = attributes.size_hint();
        let count = upper_bound.map_or(lower_bound, |upper_bound| upper_bound.min(lower_bound + DEFAULT_CAPACITY));
        let mut columns = (Vec::with_capacity(count), Vec::with_capacity(count));
        columns.extend(attributes.map(|(name, expr)| (name.into(), expr.into())));
        let (names, mut exprs) = columns;
        let shared = intern_names(&names);
        if shared.len() < names.len() {
            return names.into_iter().zip(exprs).fold(Self::new(), |ad, (name, expr)| ad.with(name, expr));
        }
        exprs.shrink_to_fit();
        Self { names: shared, exprs, base: None }
    }
}

fn intern_names(names: &[Name]) -> Arc<Names> {
    let mut hasher = FxHasher::default();
    names.hash(&mut hasher);
    let key = hasher.finish().to_le_bytes();
    let has_same_spelling =
        |cached: &&Arc<Names>| cached.len() == names.len() && cached.iter().zip(names).all(|(a, b)| a.is_identical(b));
    RECENT_NAMES.with_borrow_mut(|recent| {
        recent.get(&key).filter(has_same_spelling).cloned().unwrap_or_else(|| {
            let shared = Arc::new(names.iter().cloned().collect::<Names>());
            recent.insert(&key, shared.clone(), names.iter().map(|name| 32 + name.as_str().len()).sum());
            shared
        })
    })
}

impl PartialEq for Ad {
    fn eq(&self, other: &Self) -> bool {
        !self.has_difference(other, |_| true)
    }
}

impl Eq for Ad {}

impl Hash for Ad {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let add_hash = |sum: u64, attribute| sum.wrapping_add(FxBuildHasher.hash_one(attribute));
        state.write_u64(if self.base.is_none() { self.own().fold(0, add_hash) } else { self.iter().fold(0, add_hash) });
    }
}

impl fmt::Debug for Ad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
