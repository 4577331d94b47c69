//! Interns subexpressions. Different expressions usually have clauses in common; sharing them saves memory and lets
//! them be compared by pointer.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::ptr;

use rustc_hash::FxBuildHasher;

use crate::cache::Cache;
use crate::{Expr, Node};

/// Estimated size of a node.
const NODE_BYTES: usize = 128;
/// Only clauses and their subexpressions are likely to recur.
const MAX_INTERNED_HEIGHT: usize = 5;

thread_local! {
    static EXPR_CACHE: RefCell<Cache<Expr>> = const { RefCell::new(Cache::new(1 << 20)) };
}

/// Returns a cached expression with exactly the same spelling as `expr`, or else caches and returns `expr`. Its
/// children must already be interned.
pub(super) fn intern(expr: Expr) -> Expr {
    let Some(node) = expr.node().filter(|_| expr.height() <= MAX_INTERNED_HEIGHT) else { return expr };
    let key = FxBuildHasher.hash_one(&expr).to_le_bytes();
    EXPR_CACHE.with_borrow_mut(|cache| {
        let cached =
            cache.get(&key).filter(|cached| cached.node().is_some_and(|cached| has_same_spelling(cached, node)));
        cached.cloned().unwrap_or_else(|| {
            let text = node.children().filter_map(|child| child.as_literal()?.as_str()).map(str::len).sum::<usize>();
            cache.insert(&key, expr.clone(), NODE_BYTES + text);
            expr.clone()
        })
    })
}

/// Equality ignores the case of names, but printing does not.
fn has_same_spelling(left: &Node, right: &Node) -> bool {
    let same_child =
        |(left, right): (&Expr, &Expr)| left.node().zip(right.node()).is_none_or(|(left, right)| ptr::eq(left, right));
    let same_spelling = match (left, right) {
        (Node::Attribute(left) | Node::Scoped(_, left), Node::Attribute(right) | Node::Scoped(_, right))
        | (Node::Select(_, left), Node::Select(_, right)) => left.as_str() == right.as_str(),
        (Node::Call(left, _), Node::Call(right, _)) => left.name() == right.name(),
        (Node::Ad(_), _) => false,
        _ => true,
    };
    same_spelling && left == right && left.children().zip(right.children()).all(same_child)
}
