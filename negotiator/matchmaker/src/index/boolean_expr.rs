//! Decomposes an expression at its Boolean operators. The result is valid only for deciding whether the expression is
//! true.

use kuntur_classad::{Ad, BinaryOp, Expr, Node, Side};

/// Bounds the decomposition, since attribute references can repeat or form a cycle.
const MAX_STEPS: usize = 512;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BooleanExpr {
    pub expr: Expr,
    pub decomposition: Decomposition,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Decomposition {
    Leaf,
    /// True exactly when all operands are true.
    And(Vec<BooleanExpr>),
    /// True only if an operand is true. Order matters, since an error before a true operand makes the result an error.
    Or(Vec<BooleanExpr>),
    /// A condition, with the branches for true and for false.
    Conditional(Expr, Box<[BooleanExpr; 2]>),
}

impl BooleanExpr {
    /// Decomposes `expr`, following references to the attributes of `ad`.
    pub fn from_expr(expr: &Expr, ad: &Ad) -> BooleanExpr {
        Decomposer { ad, steps_left: MAX_STEPS }.decompose(expr)
    }

    pub fn into_clauses(self) -> Vec<BooleanExpr> {
        if let Decomposition::And(clauses) = self.decomposition { clauses } else { vec![self] }
    }
}

struct Decomposer<'a> {
    ad: &'a Ad,
    steps_left: usize,
}

impl<'a> Decomposer<'a> {
    fn decompose(&mut self, expr: &'a Expr) -> BooleanExpr {
        let expr = self.resolve(expr);
        let decomposition = match expr.node().filter(|_| self.take_step()) {
            Some(Node::Binary(BinaryOp::And, ..)) => Decomposition::And(self.collect_operands(BinaryOp::And, expr)),
            Some(Node::Binary(BinaryOp::Or, ..)) => Decomposition::Or(self.collect_operands(BinaryOp::Or, expr)),
            Some(Node::Conditional(condition, then, otherwise)) => {
                self.decompose_conditional(condition, then, otherwise)
            }
            Some(Node::Call(function, arguments)) if function.name().eq_ignore_ascii_case("ifThenElse") => {
                match &arguments[..] {
                    [condition, then, otherwise] => self.decompose_conditional(condition, then, otherwise),
                    _ => Decomposition::Leaf,
                }
            }
            _ => Decomposition::Leaf,
        };
        BooleanExpr { expr: expr.clone(), decomposition }
    }

    fn decompose_conditional(&mut self, condition: &Expr, then: &'a Expr, otherwise: &'a Expr) -> Decomposition {
        Decomposition::Conditional(condition.clone(), Box::new([self.decompose(then), self.decompose(otherwise)]))
    }

    /// Returns the operands of a `chain` of one `operator`, from left to right.
    fn collect_operands(&mut self, operator: BinaryOp, chain: &'a Expr) -> Vec<BooleanExpr> {
        let (mut operands, mut pending) = (Vec::new(), vec![chain]);
        while let Some(expr) = pending.pop() {
            let expr = self.resolve(expr);
            match expr.node() {
                Some(Node::Binary(op, left, right)) if *op == operator && self.take_step() => {
                    pending.extend([right, left])
                }
                _ => operands.push(self.decompose(expr)),
            }
        }
        operands
    }

    /// Skips parentheses and follows references to non-literal attributes.
    fn resolve(&mut self, mut expr: &'a Expr) -> &'a Expr {
        loop {
            let inner = match expr.node() {
                Some(Node::Parens(inner)) => Some(inner),
                Some(Node::Attribute(name) | Node::Scoped(Side::My, name)) => {
                    self.ad.get(name).filter(|inner| inner.as_literal().is_none() && self.take_step())
                }
                _ => None,
            };
            match inner {
                Some(inner) => expr = inner,
                None => return expr,
            }
        }
    }

    fn take_step(&mut self) -> bool {
        self.steps_left = self.steps_left.saturating_sub(1);
        self.steps_left > 0
    }
}
