//! Decomposes an expression into the operands of a chain, and recognises comparisons with a constant.

use crate::{BinaryOp, Expr, Node, Value};

/// A comparison with a constant, normalised to `variable op constant`. See [`Expr::as_comparison`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison<'a> {
    /// The operand that is compared with the constant.
    pub variable: &'a Expr,
    /// The operator, mirrored if the constant is the left operand in the source.
    pub op: BinaryOp,
    /// The constant operand.
    pub constant: &'a Expr,
    /// The value of `constant`.
    pub value: Value,
}

impl Expr {
    /// Returns the expression inside any enclosing parentheses.
    pub fn strip_parens(&self) -> &Self {
        if let Some(Node::Parens(inner)) = self.node() { inner.strip_parens() } else { self }
    }

    /// Returns the operands of a chain of `op`, in source order. An expression in parentheses is a single operand.
    ///
    /// ```
    /// # use kuntur_classad::{BinaryOp, Expr};
    /// let expr: Expr = "(a && b) && c && (d || e)".parse()?;
    /// assert_eq!(format!("{:?}", expr.operands(BinaryOp::And)), "[(a && b), c, (d || e)]");
    /// assert_eq!(format!("{:?}", expr.flat_operands(BinaryOp::And)), "[a, b, c, d || e]");
    /// assert_eq!(expr.operands(BinaryOp::Or), [&expr]);
    /// # Ok::<(), kuntur_classad::ParseError>(())
    /// ```
    pub fn operands(&self, op: BinaryOp) -> Vec<&Self> {
        self.split_chain(op, |expr| expr)
    }

    /// Like [`operands`](Self::operands), but strips parentheses and splits the chains of `op` inside them too.
    pub fn flat_operands(&self, op: BinaryOp) -> Vec<&Self> {
        self.split_chain(op, Self::strip_parens)
    }

    fn split_chain(&self, chain_op: BinaryOp, normalize: fn(&Self) -> &Self) -> Vec<&Self> {
        let mut operands = Vec::new();
        let mut pending = vec![self];
        while let Some(expr) = pending.pop().map(normalize) {
            match expr.node() {
                Some(Node::Binary(op, left, right)) if *op == chain_op => pending.extend([right, left]),
                _ => operands.push(expr),
            }
        }
        operands
    }

    /// Recognises `variable op constant` or `constant op variable`, where `op` is a comparison operator.
    ///
    /// `evaluate_constant` returns the value of an operand that the caller regards as constant. The right operand is
    /// tried first.
    ///
    /// ```
    /// # use kuntur_classad::{BinaryOp, Expr, Value};
    /// let expr: Expr = "4 < Cpus".parse()?;
    /// let comparison = expr.as_comparison(|operand| operand.as_literal().cloned()).unwrap();
    /// assert_eq!(comparison.variable.to_string(), "Cpus");
    /// assert_eq!((comparison.op, comparison.value), (BinaryOp::Greater, Value::Int(4)));
    /// assert_eq!(expr.as_comparison(|_| None), None);
    /// # Ok::<(), kuntur_classad::ParseError>(())
    /// ```
    pub fn as_comparison(&self, mut evaluate_constant: impl FnMut(&Self) -> Option<Value>) -> Option<Comparison<'_>> {
        let Node::Binary(op, left, right) = self.node()? else { return None };
        let mirrored_op = match op {
            BinaryOp::Less => BinaryOp::Greater,
            BinaryOp::LessOrEqual => BinaryOp::GreaterOrEqual,
            BinaryOp::Greater => BinaryOp::Less,
            BinaryOp::GreaterOrEqual => BinaryOp::LessOrEqual,
            op if op.is_comparison() => *op,
            _ => return None,
        };
        [(left, *op, right), (right, mirrored_op, left)].into_iter().find_map(|(variable, op, constant)| {
            Some(Comparison { variable, op, constant, value: evaluate_constant(constant)? })
        })
    }
}
