//! The tree-walking evaluator and its step budget.

use super::scopes::Frame;
use super::{Arena, Context, EvalResult, FrameId, Meter, Operand, operators};
use crate::limits::{BYTES_PER_STEP, MAX_DEPTH, MAX_NESTING, MAX_STEPS};
use crate::{AbsTime, Ad, BinaryOp, Expr, Node, Value};

/// Depth charged per exported list or ad, which limits a result's nesting to about `MAX_NESTING`.
const LEVELS_PER_EXPORT: usize = MAX_DEPTH / MAX_NESTING;
/// Steps charged to a meter for starting an evaluation.
const STEPS_TO_START: usize = 4;

pub(crate) struct Evaluator<'a> {
    pub(super) context: &'a Context<'a>,
    /// If true, any access outside the MY ad aborts the evaluation.
    pub(super) is_isolated: bool,
    /// Negative after an abort. Every node then evaluates to `error` immediately.
    steps_left: isize,
    /// The initial step budget, minus the steps that were unused at an abort.
    granted_steps: isize,
    /// True if the evaluation was aborted before its step budget was exhausted.
    was_aborted_early: bool,
    depth: usize,
    /// The cached clock reading, so that one evaluation sees one time.
    now: Option<i64>,
    pub(super) nested_frames: Vec<Frame<'a>>,
    pub(super) lists: Vec<Vec<Operand<'a>>>,
    arena: &'a Arena,
}

impl<'a> Evaluator<'a> {
    #[inline]
    pub(super) fn new(context: &'a Context<'a>, is_isolated: bool, arena: &'a Arena) -> Self {
        let granted_steps = context.meter.map_or(isize::MAX, Meter::remaining).min(MAX_STEPS as isize);
        Self {
            context,
            is_isolated,
            steps_left: granted_steps,
            granted_steps,
            was_aborted_early: false,
            depth: 0,
            now: None,
            nested_frames: Vec::new(),
            lists: Vec::new(),
            arena,
        }
    }

    #[inline]
    pub(crate) fn evaluate(&mut self, expr: &'a Expr, frame_id: FrameId) -> Operand<'a> {
        match expr {
            Expr::Literal(value) => self.import(value),
            Expr::Tree(tree) => self.evaluate_tree(&tree.node, frame_id),
        }
    }

    fn evaluate_tree(&mut self, node: &'a Node, frame_id: FrameId) -> Operand<'a> {
        self.run_nested(1, |evaluator| evaluator.evaluate_top_node(node, frame_id))
    }

    #[inline]
    fn evaluate_top_node(&mut self, node: &'a Node, frame_id: FrameId) -> Operand<'a> {
        match node {
            Node::Attribute(name) => self.evaluate_attribute(name, frame_id),
            Node::Scoped(side, name) => self.evaluate_scoped(*side, name, frame_id),
            Node::Scope(scope) => self.evaluate_scope(*scope, frame_id),
            Node::Unary(op, operand) => operators::apply_unary(*op, self.evaluate(operand, frame_id)),
            Node::Binary(BinaryOp::And, left, right) => self.evaluate_logical(false, left, right, frame_id),
            Node::Binary(BinaryOp::Or, left, right) => self.evaluate_logical(true, left, right, frame_id),
            Node::Binary(op, left, right) => {
                operators::apply_binary(*op, self.evaluate(left, frame_id), self.evaluate(right, frame_id))
            }
            Node::Conditional(condition, if_true, if_false) => {
                self.evaluate_conditional(condition, if_true, if_false, frame_id)
            }
            Node::Elvis(value, fallback) => match self.evaluate(value, frame_id) {
                Operand::Undefined => self.evaluate(fallback, frame_id),
                value => value,
            },
            Node::Call(function, arguments) => function.call(self, arguments, frame_id),
            Node::List(_) => Operand::ListLiteral(node, frame_id),
            Node::Ad(ad) => Operand::Ad(self.push_nested_frame(ad, frame_id)),
            Node::Select(ad, name) => {
                let ad = self.evaluate(ad, frame_id);
                self.select(ad, name)
            }
            Node::Index(container, index) => {
                self.run_nested(1, |evaluator| evaluator.index(container, index, frame_id).into())
            }
            Node::Parens(inner) => self.evaluate(inner, frame_id),
        }
    }

    /// Evaluates `&&` (`short_circuit_value` is false) or `||` (`short_circuit_value` is true).
    #[inline]
    fn evaluate_logical(
        &mut self,
        short_circuit_value: bool,
        left: &'a Expr,
        right: &'a Expr,
        frame_id: FrameId,
    ) -> Operand<'a> {
        let left = self.evaluate(left, frame_id);
        match operators::short_circuit(short_circuit_value, left) {
            Ok(()) => operators::apply_logical(short_circuit_value, left, self.evaluate(right, frame_id)),
            Err(result) => result,
        }
    }

    pub(crate) fn evaluate_conditional(
        &mut self,
        condition: &'a Expr,
        if_true: &'a Expr,
        if_false: &'a Expr,
        frame_id: FrameId,
    ) -> Operand<'a> {
        match self.evaluate(condition, frame_id).truth() {
            Ok(truth) => self.evaluate(if truth { if_true } else { if_false }, frame_id),
            Err(other) => other,
        }
    }

    #[inline(never)]
    fn index(&mut self, container: &'a Expr, index: &'a Expr, frame_id: FrameId) -> EvalResult<'a> {
        let container = self.evaluate(container, frame_id);
        let index = self.evaluate(index, frame_id);
        Operand::check_strict(&[container, index])?;
        if let Operand::Ad(frame_id) = container {
            return Ok(self
                .get_ad(frame_id)
                .get(index.utf8()?)
                .map_or(Operand::Undefined, |expr| self.evaluate(expr, frame_id)));
        }
        let list = container.list()?;
        let position = usize::try_from(index.int()?).ok().filter(|&position| position < self.get_list_length(list));
        Ok(self.get_member(list, position.ok_or(Operand::Error)?))
    }

    #[inline]
    fn import(&mut self, value: &'a Value) -> Operand<'a> {
        match value {
            // Charging for the bytes here covers one later scan of the string.
            Value::String(text) => self.spend_bytes(text.as_bytes().len()).map(|()| Operand::String(text)).into(),
            Value::List(_) | Value::Ad(_) => self.import_compound(value),
            _ => Operand::from_scalar(value),
        }
    }

    #[cold]
    fn import_compound(&mut self, value: &Value) -> Operand<'a> {
        let expr = self.store_in_arena(value.clone().into());
        self.evaluate(expr, FrameId::MY)
    }

    /// Converts `operand` to an owned `Value`, evaluating the members of lists and ads.
    #[inline(always)]
    pub(crate) fn export(&mut self, operand: Operand<'a>) -> Value {
        match operand {
            Operand::Undefined => Value::Undefined,
            Operand::Error => Value::Error,
            Operand::Bool(truth) => Value::Bool(truth),
            Operand::Int(int) => Value::Int(int),
            Operand::Real(real) => Value::Real(real),
            Operand::String(text) => Value::String(text.clone()),
            Operand::AbsTime(seconds, offset) => Value::AbsTime(AbsTime { seconds, offset }),
            Operand::RelTime(seconds) => Value::RelTime(seconds),
            compound => self.export_compound(compound),
        }
    }

    #[cold]
    fn export_compound(&mut self, compound: Operand<'a>) -> Value {
        let mut value = Value::Error;
        self.run_nested(LEVELS_PER_EXPORT, |evaluator| {
            if let Operand::Ad(frame_id) = compound {
                value = evaluator.export_ad(frame_id).into();
            } else if let Ok(members) = compound.list().and_then(|list| evaluator.evaluate_members(list)) {
                value = Value::List(members.into_iter().map(|member| evaluator.export(member)).collect());
            }
            compound
        });
        value
    }

    fn export_ad(&mut self, frame_id: FrameId) -> Ad {
        let mut exported = Ad::new();
        for (name, expr) in self.get_ad(frame_id).iter() {
            if self.spend(1 + name.as_str().len() / BYTES_PER_STEP).is_err() {
                break;
            }
            let operand = self.evaluate(expr, frame_id);
            exported.set(name, self.export(operand));
        }
        exported
    }

    pub(crate) fn store_in_arena(&mut self, expr: Expr) -> &'a Expr {
        Arena::push(&mut self.arena, expr)
    }

    pub(crate) fn allocate_string(&mut self, bytes: impl AsRef<[u8]>) -> EvalResult<'a> {
        self.spend(1)?;
        let expr = self.store_in_arena(Expr::Literal(Value::String(bytes.into())));
        Ok(self.evaluate(expr, FrameId::MY))
    }
}

/// Step and depth accounting.
impl<'a> Evaluator<'a> {
    /// Charges one step and runs `work` with the depth increased by `levels`.
    #[inline]
    pub(crate) fn run_nested(&mut self, levels: usize, work: impl FnOnce(&mut Self) -> Operand<'a>) -> Operand<'a> {
        self.steps_left -= 1;
        if self.steps_left < 0 || self.depth + levels > MAX_DEPTH {
            return self.abort();
        }
        self.depth += levels;
        let result = work(self);
        self.depth -= levels;
        result
    }

    #[inline]
    pub(crate) fn spend(&mut self, steps: usize) -> EvalResult<'a, ()> {
        self.steps_left -= steps as isize;
        if self.steps_left < 0 { Err(self.abort()) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn spend_bytes(&mut self, bytes: usize) -> EvalResult<'a, ()> {
        self.spend(bytes / BYTES_PER_STEP)
    }

    /// Charges `steps` to the meter only, for work that is slower than its step count or that a cache miss caused. The
    /// evaluation's own budget is unchanged, so no value depends on this charge.
    pub(crate) fn surcharge(&mut self, steps: usize) -> EvalResult<'a, ()> {
        self.context.meter.inspect(|meter| meter.spend(steps));
        if self.context.meter.is_some_and(Meter::is_spent) { Err(self.abort()) } else { Ok(()) }
    }

    /// Charges `steps` to the evaluation's budget but not to the meter, for work that a cache may have avoided.
    pub(crate) fn spend_unmetered(&mut self, steps: usize) -> EvalResult<'a, ()> {
        self.spend(steps)?;
        self.context.meter.inspect(|meter| meter.refund(steps));
        Ok(())
    }

    #[cold]
    pub(crate) fn abort(&mut self) -> Operand<'a> {
        if self.steps_left >= 0 {
            (self.granted_steps, self.was_aborted_early) = (self.granted_steps - self.steps_left, true);
        }
        self.steps_left = -1;
        Operand::Error
    }

    /// Charges the used steps to the meter. Returns false if the evaluation was aborted.
    #[inline]
    pub(super) fn charge_meter(&self) -> bool {
        if let Some(meter) = self.context.meter {
            meter.spend((self.granted_steps - self.steps_left.max(0)).max(0) as usize + STEPS_TO_START);
            if self.steps_left < 0 && !self.was_aborted_early && self.granted_steps < MAX_STEPS as isize {
                meter.exhaust();
            }
        }
        self.steps_left >= 0
    }
}

/// Access to state outside the MY ad.
impl<'a> Evaluator<'a> {
    #[inline]
    pub(crate) fn check_external_access(&mut self) -> EvalResult<'a, ()> {
        if self.is_isolated { Err(self.abort()) } else { Ok(()) }
    }

    pub(crate) fn now(&mut self) -> EvalResult<'a, i64> {
        if let Some(fixed_time) = self.context.now {
            return Ok(fixed_time);
        }
        self.check_external_access()?;
        Ok(*self.now.get_or_insert_with(|| jiff::Timestamp::now().as_second()))
    }

    pub(crate) fn create_rng(&mut self) -> EvalResult<'a, fastrand::Rng> {
        self.check_external_access()?;
        Ok(self.context.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed))
    }
}
