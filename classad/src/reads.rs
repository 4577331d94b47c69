//! Static analysis of the attributes that an expression references. Caches and indexes depend on it.

use serde::{Deserialize, Serialize};

use crate::names::Names;
use crate::{Ad, Expr, Name, Nature, Node, Side};

/// The attributes that expressions reference directly, and their other dependencies. References are not followed.
///
/// ```
/// # use kuntur_classad::Mentions;
/// let mentions = Mentions::of(&"TARGET.Memory >= MY.Need && time() < Deadline".parse()?);
/// assert!(mentions.own().eq(["Need", "Deadline"].iter()));
/// assert!(mentions.other(|_| false).eq(["Memory", "Deadline"].iter()));
/// assert!(mentions.clock && !mentions.opaque);
/// # Ok::<(), kuntur_classad::ParseError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Mentions {
    own: Names,
    other: Names,
    unscoped: Names,
    /// True if the value depends on the clock or the host, and so can change while no ad changes.
    pub clock: bool,
    /// True if it depends on the host, as `userMap` does. `clock` is then true too.
    pub host: bool,
    /// True if it can read attributes that it does not name (`eval`, `unresolved`, a whole ad as a value), or calls
    /// `random`.
    pub opaque: bool,
    /// True if it can evaluate one ad's expression in the other ad, so that any name may be looked up on either side.
    pub crosses_scopes: bool,
}

impl Mentions {
    /// Collects the references of `expr`.
    pub fn of(expr: &Expr) -> Self {
        let mut mentions = Self::default();
        mentions.add(expr);
        mentions
    }

    /// Adds the references of `expr`. Returns true if any is new.
    pub fn add(&mut self, expr: &Expr) -> bool {
        let summary = |this: &Self| (this.count(), this.clock, this.host, this.opaque, this.crosses_scopes);
        let before = summary(self);
        visit(expr, &mut |node| self.record_node(node));
        summary(self) != before
    }

    fn record_node(&mut self, node: &Node) {
        let (names, name) = match node {
            Node::Attribute(name) => (&mut self.unscoped, name),
            Node::Scoped(Side::My, name) => (&mut self.own, name),
            Node::Scoped(Side::Target, name) => (&mut self.other, name),
            // Selection also searches the enclosing ads of the selected ad, which may be on either side.
            Node::Select(_, name) => {
                self.own.insert(name.clone());
                (&mut self.other, name)
            }
            Node::Call(function, arguments) => {
                let nature = function.nature(arguments.len());
                self.clock |= matches!(nature, Nature::Clock | Nature::Host);
                self.host |= nature == Nature::Host;
                self.crosses_scopes |= nature == Nature::Reflective;
                return self.opaque |= is_opaque(node);
            }
            _ => return self.opaque |= is_opaque(node),
        };
        self.clock |= name == "CurrentTime";
        names.insert(name.clone());
    }

    /// Iterates over the names that are looked up in the expression's own ad.
    pub fn own(&self) -> impl Iterator<Item = &Name> {
        self.own.iter().chain(self.unscoped.iter())
    }

    /// Iterates over the names that may be looked up in the other ad. `defined` returns true for the names that the
    /// expression's own ad is known to define.
    pub fn other(&self, defined: impl Fn(&Name) -> bool) -> impl Iterator<Item = &Name> {
        self.other.iter().chain(self.unscoped.iter().filter(move |name| !defined(name)))
    }

    /// Iterates over all names, possibly with duplicates.
    pub fn all(&self) -> impl Iterator<Item = &Name> {
        self.own().chain(self.other.iter())
    }

    /// Returns the number of names that [`all`](Self::all) yields.
    pub fn count(&self) -> usize {
        self.own.len() + self.other.len() + self.unscoped.len()
    }
}

fn visit(expr: &Expr, visitor: &mut impl FnMut(&Node)) {
    let Some(node) = expr.node() else { return };
    visitor(node);
    match node {
        // Fast path for the most common nodes, which avoids the general iterator.
        Node::Attribute(_) | Node::Scoped(..) => {}
        Node::Parens(inner) => visit(inner, visitor),
        Node::Binary(_, left, right) => {
            visit(left, visitor);
            visit(right, visitor);
        }
        // An unknown function returns `error` without evaluating its arguments.
        Node::Call(function, _) if !function.exists() => {}
        _ => {
            for child in node.children() {
                visit(child, visitor);
            }
        }
    }
}

fn is_opaque(node: &Node) -> bool {
    match node {
        Node::Scope(_) => true,
        Node::Call(function, arguments) => {
            function.nature(arguments.len()) == Nature::Random
                || ["eval", "unresolved"].iter().any(|name| function.name().eq_ignore_ascii_case(name))
        }
        _ => false,
    }
}

/// A set of attribute names, which may be the set of all attributes. It is used to compare and project ads.
///
/// ```
/// # use kuntur_classad::{Ad, Reads};
/// let job: Ad = "Rank = Weight * 2\nWeight = 3\nArgs = \"a\"".parse()?;
/// let reads = Reads::from_iter(["Rank"]).through(&job);
/// assert!(reads.alike(&job, &job.clone().with("Args", "b")));
/// assert!(!reads.alike(&job, &job.clone().with("Weight", 4)));
/// assert_eq!(reads.project(&job).len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Option<Vec<Name>>", into = "Option<Vec<Name>>")]
pub struct Reads(Option<Names>);

impl Reads {
    /// Returns the set of all attributes.
    pub fn everything() -> Self {
        Self(None)
    }

    /// Returns true if the set contains `name`.
    pub fn contains(&self, name: &Name) -> bool {
        self.0.as_ref().is_none_or(|names| names.contains(name))
    }

    /// Adds all names in `mentions`, from both sides.
    pub fn add(&mut self, mentions: &Mentions) {
        self.extend(mentions.all());
        self.0.take_if(|_| mentions.opaque);
    }

    /// Returns the transitive closure of these names over the references in `ad`.
    #[must_use]
    pub fn through(&self, ad: &Ad) -> Self {
        let (Some(mut names), mut visited_count, mut opaque) = (self.0.clone(), 0, false) else { return Self(None) };
        while let Some(name) = names.get_index(visited_count) {
            visited_count += 1;
            let Some(expr) = ad.get(name) else { continue };
            visit(expr, &mut |node| match node {
                Node::Attribute(name) | Node::Scoped(_, name) | Node::Select(_, name) => {
                    // A name that `ad` lacks is still included, since an ad that defines it could evaluate differently.
                    if !names.contains(name) {
                        names.insert(name.clone());
                    }
                }
                _ => opaque |= is_opaque(node),
            });
        }
        Self((!opaque).then_some(names))
    }

    /// Returns true if `left` and `right` are equal on all attributes in the set.
    pub fn alike(&self, left: &Ad, right: &Ad) -> bool {
        !left.has_difference(right, |name| self.contains(name))
    }

    /// Returns the projection of `ad` onto the set.
    pub fn project(&self, ad: &Ad) -> Ad {
        match &self.0 {
            Some(names) => names.iter().filter_map(|name| Some((name, ad.get(name)?.clone()))).collect(),
            None => ad.clone(),
        }
    }
}

/// Returns the empty set.
impl Default for Reads {
    fn default() -> Self {
        Self(Some(Names::default()))
    }
}

impl<N: Into<Name>> Extend<N> for Reads {
    fn extend<I: IntoIterator<Item = N>>(&mut self, new_names: I) {
        if let Some(names) = &mut self.0 {
            names.extend(new_names.into_iter().map(Into::into));
        }
    }
}

impl<N: Into<Name>> FromIterator<N> for Reads {
    fn from_iter<I: IntoIterator<Item = N>>(names: I) -> Self {
        Self(Some(names.into_iter().map(Into::into).collect()))
    }
}

impl From<Option<Vec<Name>>> for Reads {
    fn from(names: Option<Vec<Name>>) -> Self {
        names.map_or(Self(None), Self::from_iter)
    }
}

impl From<Reads> for Option<Vec<Name>> {
    fn from(reads: Reads) -> Self {
        reads.0.map(|names| names.iter().cloned().collect())
    }
}
