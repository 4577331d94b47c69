//! An arena that owns an evaluation's temporary expressions, so that operands can borrow them.

use std::cell::OnceCell;

use crate::Expr;

/// An append-only linked list that grows through a shared reference and does not allocate while empty.
#[derive(Default)]
pub(crate) struct Arena(OnceCell<Box<(Expr, Arena)>>);

impl Arena {
    /// Appends `expr` at `tail`, which must be the end of the list, and advances `tail`.
    pub(super) fn push<'a>(tail: &mut &'a Self, expr: Expr) -> &'a Expr {
        let (stored, rest) = &**tail.0.get_or_init(|| Box::new((expr, Self::default())));
        *tail = rest;
        stored
    }
}

/// Drops iteratively: the default implementation would recurse once per entry.
impl Drop for Arena {
    #[inline]
    fn drop(&mut self) {
        let mut next = self.0.take();
        while let Some(mut entry) = next {
            next = entry.1.0.take();
        }
    }
}
