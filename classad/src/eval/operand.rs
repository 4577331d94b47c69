//! Intermediate values of an evaluation. They are small and `Copy`, and hold lists and ads unevaluated.

use super::{FrameId, List};
use crate::time::MAX_REL_TIME;
use crate::{AbsTime, Node, Text, Value};

#[derive(Clone, Copy)]
pub(crate) enum Operand<'a> {
    Undefined,
    Error,
    Bool(bool),
    Int(i64),
    Real(f64),
    String(&'a Text),
    /// The fields of an [`AbsTime`], inlined because the struct's padding would enlarge every operand.
    AbsTime(i64, i32),
    RelTime(f64),
    /// A [`Node::List`] and the frame in which its members are evaluated.
    ListLiteral(&'a Node, FrameId),
    /// An index into the evaluator's computed lists.
    ComputedList(usize),
    Ad(FrameId),
}

const _: () = assert!(size_of::<Operand>() == 16);

/// `Err` holds an early result, `error` or `undefined`, which `?` propagates.
pub(crate) type EvalResult<'a, T = Operand<'a>> = Result<T, Operand<'a>>;

/// The accessors return `error` for any other type.
impl<'a> Operand<'a> {
    /// Borrows `value`. A list or an ad is `error`.
    #[inline]
    pub(super) fn from_scalar(value: &'a Value) -> Self {
        match value {
            Value::Undefined => Self::Undefined,
            Value::Bool(truth) => Self::Bool(*truth),
            Value::Int(int) => Self::Int(*int),
            Value::Real(real) => Self::Real(*real),
            Value::String(text) => Self::String(text),
            Value::AbsTime(time) => Self::AbsTime(time.seconds, time.offset),
            Value::RelTime(seconds) => Self::RelTime(*seconds),
            Value::Error | Value::List(_) | Value::Ad(_) => Self::Error,
        }
    }

    pub(crate) fn text(self) -> EvalResult<'a, &'a [u8]> {
        if let Self::String(text) = self { Ok(text.as_bytes()) } else { Err(Self::Error) }
    }

    pub(crate) fn utf8(self) -> EvalResult<'a, &'a str> {
        str::from_utf8(self.text()?).map_err(|_| Self::Error)
    }

    pub(crate) fn int(self) -> EvalResult<'a, i64> {
        if let Self::Int(int) = self { Ok(int) } else { Err(Self::Error) }
    }

    /// Converts an integer, a real or a boolean (0 or 1) to `f64`.
    #[inline]
    pub(crate) fn number(self) -> EvalResult<'a, f64> {
        match self {
            Self::Bool(truth) => Ok(truth.into()),
            Self::Int(int) => Ok(int as f64),
            Self::Real(real) => Ok(real),
            _ => Err(Self::Error),
        }
    }

    pub(crate) fn list(self) -> EvalResult<'a, List<'a>> {
        match self {
            Self::ListLiteral(Node::List(members), frame_id) => Ok(List::Literal(members, frame_id)),
            Self::ComputedList(index) => Ok(List::Computed(index)),
            _ => Err(Self::Error),
        }
    }

    /// Converts the operand to a condition. `undefined` is propagated, and a non-numeric type is `error`.
    #[inline]
    pub(crate) fn truth(self) -> EvalResult<'a, bool> {
        match self {
            Self::Bool(truth) => Ok(truth),
            Self::Undefined => Err(self),
            _ => Ok(self.number()? != 0.0),
        }
    }

    pub(crate) fn is_undefined(self) -> bool {
        matches!(self, Self::Undefined)
    }

    /// Propagates `undefined` as an early result.
    pub(crate) fn require_defined(self) -> EvalResult<'a> {
        if self.is_undefined() { Err(self) } else { Ok(self) }
    }

    /// Applies strict semantics: returns `error` if any operand is `error`, or else `undefined` if any is `undefined`.
    pub(crate) fn check_strict(operands: &[Self]) -> EvalResult<'a, ()> {
        match operands {
            _ if operands.iter().any(|operand| matches!(operand, Self::Error)) => Err(Self::Error),
            _ if operands.iter().any(|operand| operand.is_undefined()) => Err(Self::Undefined),
            _ => Ok(()),
        }
    }

    pub(crate) fn abs_time(time: Option<AbsTime>) -> Self {
        time.map_or(Self::Error, |time| Self::AbsTime(time.seconds, time.offset))
    }

    pub(crate) fn rel_time(seconds: f64) -> Self {
        if seconds.abs() < MAX_REL_TIME { Self::RelTime(seconds + 0.0) } else { Self::Error }
    }
}

impl<'a> From<EvalResult<'a>> for Operand<'a> {
    #[inline]
    fn from(result: EvalResult<'a>) -> Self {
        let (Ok(operand) | Err(operand)) = result;
        operand
    }
}
