//! Evaluation. A [`Context`] selects the ads, and an `Evaluator` performs one evaluation.

mod arena;
mod batch;
mod evaluator;
mod lists;
mod meter;
mod operand;
pub(crate) mod operators;
mod scopes;

use self::arena::Arena;
pub use self::batch::{AdTable, AttributeColumn};
pub(crate) use self::evaluator::Evaluator;
pub(crate) use self::lists::List;
pub use self::meter::Meter;
pub(crate) use self::operand::{EvalResult, Operand};
pub(crate) use self::scopes::FrameId;
use crate::{Ad, Expr, Key, Node, Side, Value};

/// The ads in which expressions are evaluated, with an optional fixed time, random seed and step budget.
///
/// ```
/// # use kuntur_classad::{Ad, Context, Expr, Value};
/// let job = Ad::new().with("QDate", 1000);
/// let waited: Expr = "time() - QDate".parse()?;
/// assert_eq!(Context::new(&job).at(1060).evaluate(&waited), Value::Int(60));
/// # Ok::<(), kuntur_classad::ParseError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    my: &'a Ad,
    target: Option<&'a Ad>,
    now: Option<i64>,
    seed: Option<u64>,
    meter: Option<&'a Meter>,
}

impl<'a> Context<'a> {
    /// Creates a context that evaluates in `my`, with no target ad and the system clock.
    #[inline]
    pub fn new(my: &'a Ad) -> Self {
        Self { my, target: None, now: None, seed: None, meter: None }
    }

    /// Sets the TARGET ad.
    #[inline]
    #[must_use]
    pub fn target(self, target: &'a Ad) -> Self {
        Self { target: Some(target), ..self }
    }

    /// Fixes the time that `time()`, `CurrentTime` and other clock functions return at `unix_seconds`.
    #[inline]
    #[must_use]
    pub fn at(self, unix_seconds: i64) -> Self {
        Self { now: Some(unix_seconds), ..self }
    }

    /// Makes every call of `random` a pure function of `seed` and its argument.
    #[inline]
    #[must_use]
    pub fn seeded(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Charges evaluations to `meter`. Once its budget is exceeded, any evaluation that takes a step returns `error`.
    #[inline]
    #[must_use]
    pub fn metered(self, meter: &'a Meter) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// Evaluates `expr` as if it were an attribute of MY.
    #[inline]
    pub fn evaluate(self, expr: &Expr) -> Value {
        match expr {
            Expr::Literal(value) => value.clone(),
            Expr::Tree(tree) => match self.resolve_literal_reference(&tree.node) {
                Some(value) => value.clone(),
                None => self.run_evaluator(expr, false, Value::Error),
            },
        }
    }

    /// Fast path: resolves a single reference to a literal without creating an evaluator.
    #[inline]
    fn resolve_literal_reference(self, node: &Node) -> Option<&'a Value> {
        match node {
            Node::Attribute(name) | Node::Scoped(Side::My, name) => self.my.get(name)?.as_literal(),
            Node::Scoped(Side::Target, name) => self.target?.get(name)?.as_literal(),
            _ => None,
        }
    }

    /// Evaluates `MY.key`.
    #[inline]
    pub fn attribute(self, key: impl Key) -> Value {
        self.my.get(key).map_or(Value::Undefined, |expr| self.evaluate(expr))
    }

    /// Evaluates `expr` without a target. Returns `None` if the evaluation accesses the other ad, the system clock,
    /// random numbers or the host, or exceeds a limit. Otherwise the value is the same for every target.
    ///
    /// ```
    /// # use kuntur_classad::{Ad, Context, Value};
    /// let job = Ad::new().with("WantGpu", false);
    /// let alone = |text: &str| Context::new(&job).evaluate_alone(&text.parse().unwrap());
    /// assert_eq!(alone("WantGpu && TARGET.Gpus > 0"), Some(Value::Bool(false)));
    /// assert_eq!(alone("WantGpu || Gpus > 0"), None);
    /// ```
    pub fn evaluate_alone(self, expr: &Expr) -> Option<Value> {
        self.run_evaluator(expr, true, None)
    }

    fn run_evaluator<T: From<Value>>(&self, expr: &Expr, is_isolated: bool, if_aborted: T) -> T {
        let arena = Arena::default();
        let mut evaluator = Evaluator::new(self, is_isolated, &arena);
        let result = evaluator.evaluate(expr, FrameId::MY);
        let value = evaluator.export(result);
        if evaluator.charge_meter() { value.into() } else { if_aborted }
    }
}
