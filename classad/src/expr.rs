//! Expression trees.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::limits::BYTES_PER_STEP;
use crate::{Ad, BinaryOp, Function, Name, UnaryOp, Value};

/// An expression. Clones share their nodes, and `==` compares structure, ignoring the case of names.
///
/// ```
/// # use kuntur_classad::{BinaryOp, Expr, Node};
/// let sum: Expr = "a+1".parse()?;
/// let twice = Expr::new(Node::Binary(BinaryOp::Multiply, sum, 2.into()));
/// assert_eq!(twice.to_string(), "(a + 1) * 2");
/// # Ok::<(), kuntur_classad::ParseError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Expr {
    /// A scalar. Lists and ads are nodes.
    Literal(Value),
    /// A non-literal expression; see [`Expr::node`].
    Tree(Arc<Tree>),
}

const _: () = assert!(size_of::<Expr>() <= 24);

/// A [`Node`] with its precomputed hash, height and size.
#[derive(Debug, PartialEq, Eq)]
pub struct Tree {
    // Declared first, so that the derived `==` rejects unequal trees without recursing.
    hash: u64,
    height: u32,
    size: u32,
    pub(crate) node: Node,
}

impl Hash for Tree {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// One of the two ads in a match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Side {
    /// The ad that contains the expression.
    My,
    /// The other ad.
    Target,
}

impl Side {
    /// Returns the opposite side.
    pub fn other(self) -> Self {
        match self {
            Self::My => Self::Target,
            Self::Target => Self::My,
        }
    }
}

/// A keyword that refers to a whole ad.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// `MY` or `self`: the innermost ad.
    My,
    /// `TARGET` or `other`.
    Target,
    /// `parent`: the ad that encloses the innermost one.
    Parent,
    /// `root`, `toplevel` or a leading dot: the outermost ad, and `undefined` in a match.
    Root,
}

impl Scope {
    /// The first keyword of each scope is the one that is printed.
    pub(crate) const KEYWORDS: [(&str, Self); 7] = [
        ("MY", Self::My),
        ("TARGET", Self::Target),
        ("parent", Self::Parent),
        ("root", Self::Root),
        ("self", Self::My),
        ("other", Self::Target),
        ("toplevel", Self::Root),
    ];

    /// Returns the scope for which `name` is a keyword, if any.
    pub fn named(name: &Name) -> Option<Self> {
        Self::KEYWORDS.iter().find(|(keyword, _)| name == keyword).map(|&(_, scope)| scope)
    }
}

/// The root node of a non-literal expression.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// An unscoped name, looked up in the containing ad, its enclosing ads and then the other ad. If none defines it,
    /// `CurrentTime` reads the clock.
    Attribute(Name),
    /// `MY.name` or `TARGET.name`.
    Scoped(Side, Name),
    /// `MY`, `TARGET`, `parent` or `root` used as a value.
    Scope(Scope),
    /// `op a`
    Unary(UnaryOp, Expr),
    /// `a op b`. Long chains of `&&` or `||` nest on both sides; see [`Expr::chain`].
    Binary(BinaryOp, Expr, Expr),
    /// `a ? b : c`
    Conditional(Expr, Expr, Expr),
    /// `a ?: b`
    Elvis(Expr, Expr),
    /// `f(a, b)`
    Call(Function, Box<[Expr]>),
    /// `{ a, b }`
    List(Box<[Expr]>),
    /// `[ x = a; y = b ]`
    Ad(Ad),
    /// `a.name`
    Select(Expr, Name),
    /// `a[b]`
    Index(Expr, Expr),
    /// `(a)`
    Parens(Expr),
}

impl Node {
    /// Iterates over the direct subexpressions, in source order.
    pub fn children(&self) -> impl Iterator<Item = &Expr> {
        let (operands, members, ad): (_, &[Expr], _) = match self {
            Self::Attribute(_) | Self::Scoped(..) | Self::Scope(_) => ([None; 3], &[], None),
            Self::Unary(_, a) | Self::Select(a, _) | Self::Parens(a) => ([Some(a), None, None], &[], None),
            Self::Binary(_, a, b) | Self::Elvis(a, b) | Self::Index(a, b) => ([Some(a), Some(b), None], &[], None),
            Self::Conditional(a, b, c) => ([Some(a), Some(b), Some(c)], &[], None),
            Self::Call(_, members) | Self::List(members) => ([None; 3], members, None),
            Self::Ad(ad) => ([None; 3], &[], Some(ad)),
        };
        let attributes = ad.into_iter().flat_map(Ad::iter).map(|(_, expr)| expr);
        operands.into_iter().flatten().chain(members).chain(attributes)
    }
}

impl Expr {
    /// Creates an expression with `node` as its root. Printing, comparing and dropping are recursive, so callers should
    /// keep trees within [`MAX_HEIGHT`](crate::limits::MAX_HEIGHT).
    pub fn new(node: Node) -> Self {
        let (height, size) = node.children().fold((1, 1u32), |(height, size), child| {
            (height.max(1 + child.height() as u32), size.saturating_add(child.size() as u32))
        });
        Self::Tree(Arc::new(Tree { hash: FxBuildHasher.hash_one(&node), height, size, node }))
    }

    /// Joins `operands` with `op`, or returns `None` if `operands` is empty. A chain of `&&` or `||` is balanced, so
    /// its height is logarithmic in its length.
    pub fn chain(op: BinaryOp, operands: impl IntoIterator<Item = Expr>) -> Option<Self> {
        let group_size = if op.is_logical() { 8 } else { usize::MAX };
        let join = |operands: &[Self]| operands.iter().cloned().reduce(|a, b| Self::new(Node::Binary(op, a, b)));
        let mut operands: Vec<_> = operands.into_iter().collect();
        while operands.len() > 1 {
            operands = operands.chunks(group_size).filter_map(join).collect();
        }
        operands.pop()
    }

    /// Returns the value if this is a literal.
    #[inline]
    pub fn as_literal(&self) -> Option<&Value> {
        if let Self::Literal(value) = self { Some(value) } else { None }
    }

    /// Returns the root node, or `None` for a literal.
    #[inline]
    pub fn node(&self) -> Option<&Node> {
        if let Self::Tree(tree) = self { Some(&tree.node) } else { None }
    }

    /// Returns the number of nodes on the longest path from the root. A literal has height 0.
    pub fn height(&self) -> usize {
        if let Self::Tree(tree) = self { tree.height as usize } else { 0 }
    }

    /// Estimates the steps of one traversal: one per node and literal, plus one per `BYTES_PER_STEP` bytes of string.
    pub fn size(&self) -> usize {
        match self {
            Self::Tree(tree) => tree.size as usize,
            Self::Literal(Value::String(text)) => 1 + text.as_bytes().len() / BYTES_PER_STEP,
            Self::Literal(_) => 1,
        }
    }
}

impl<T: Into<Value>> From<T> for Expr {
    fn from(value: T) -> Self {
        match value.into() {
            Value::List(members) => Self::new(Node::List(members.iter().cloned().map(Self::from).collect())),
            Value::Ad(ad) => Self::new(Node::Ad(Arc::unwrap_or_clone(ad))),
            scalar => Self::Literal(scalar),
        }
    }
}

/// Returns the literal `undefined`.
impl Default for Expr {
    fn default() -> Self {
        Self::Literal(Value::Undefined)
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
