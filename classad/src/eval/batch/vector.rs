//! The intermediate values of a batch, and the typed loops over them.

use std::borrow::Cow;

use crate::BinaryOp;
use crate::eval::Operand;
use crate::eval::operators::{apply_to_integers, apply_to_reals};

/// One value for each row of a batch.
pub(super) enum Vector<'a> {
    Constant(Operand<'a>),
    Bools(Vec<bool>),
    Ints(Vec<i64>),
    Reals(Vec<f64>),
    Mixed(Vec<Operand<'a>>),
}

impl<'a> Vector<'a> {
    /// Collects `operands` into a typed vector, or returns `None` if they differ in type or are not numeric. Where the
    /// compiler can infer their type, the checks disappear and the loop is vectorized.
    #[inline]
    fn collect_typed(operands: impl Iterator<Item = Operand<'a>> + Clone) -> Option<Self> {
        macro_rules! collect {
            ($variant:ident) => {{
                let mut is_uniform = true;
                let extract = |operand| {
                    if let Operand::$variant(value) = operand {
                        return value;
                    }
                    is_uniform = false;
                    Default::default()
                };
                let values = operands.map(extract).collect();
                is_uniform.then_some(values)
            }};
        }
        match operands.clone().next()? {
            Operand::Bool(_) => collect!(Bool).map(Self::Bools),
            Operand::Int(_) => collect!(Int).map(Self::Ints),
            Operand::Real(_) => collect!(Real).map(Self::Reals),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn from_operands(operands: impl Iterator<Item = Operand<'a>> + Clone) -> Self {
        Self::collect_typed(operands.clone()).unwrap_or_else(|| Self::Mixed(operands.collect()))
    }

    pub(super) fn from_vec(operands: Vec<Operand<'a>>) -> Self {
        Self::collect_typed(operands.iter().copied()).unwrap_or(Self::Mixed(operands))
    }

    #[inline]
    pub(super) fn get(&self, position: usize) -> Operand<'a> {
        match self {
            Self::Constant(operand) => *operand,
            Self::Bools(values) => Operand::Bool(values[position]),
            Self::Ints(values) => Operand::Int(values[position]),
            Self::Reals(values) => Operand::Real(values[position]),
            Self::Mixed(operands) => operands[position],
        }
    }

    /// Returns the values if all are integers or booleans.
    fn to_ints(&self, row_count: usize) -> Option<Cow<'_, [i64]>> {
        match self {
            Self::Constant(Operand::Bool(truth)) => Some(vec![i64::from(*truth); row_count].into()),
            Self::Constant(Operand::Int(int)) => Some(vec![*int; row_count].into()),
            Self::Bools(values) => Some(values.iter().map(|truth| i64::from(*truth)).collect()),
            Self::Ints(values) => Some(values.into()),
            _ => None,
        }
    }

    /// Returns the values if the vector has one numeric type.
    pub(super) fn to_reals(&self, row_count: usize) -> Option<Cow<'_, [f64]>> {
        match self {
            Self::Constant(operand) => Some(vec![operand.number().ok()?; row_count].into()),
            Self::Bools(values) => Some(values.iter().map(|truth| f64::from(*truth)).collect()),
            Self::Ints(values) => Some(values.iter().map(|int| *int as f64).collect()),
            Self::Reals(values) => Some(values.into()),
            Self::Mixed(_) => None,
        }
    }

    /// Applies an arithmetic or ordering operator to two numeric vectors. Returns `None` for other operators and types.
    pub(super) fn apply_numeric(op: BinaryOp, left: &Self, right: &Self, row_count: usize) -> Option<Self> {
        // Each operator gets its own loop, in which the scalar definition is inlined.
        macro_rules! specialize {
            ($apply:ident, $operands:ident) => {
                specialize!($apply, $operands, Add Subtract Multiply Divide Remainder
                    Equal NotEqual Less LessOrEqual Greater GreaterOrEqual)
            };
            ($apply:ident, $operands:ident, $($variant:ident)+) => {{
                let pairs = $operands.0.iter().zip($operands.1.iter());
                match op {
                    $(BinaryOp::$variant => {
                        Some(Self::from_operands(pairs.map(|(a, b)| $apply(BinaryOp::$variant, *a, *b))))
                    })+
                    _ => None,
                }
            }};
        }
        if let Some(operands) = left.to_ints(row_count).zip(right.to_ints(row_count)) {
            return specialize!(apply_to_integers, operands);
        }
        let operands = (left.to_reals(row_count)?, right.to_reals(row_count)?);
        specialize!(apply_to_reals, operands)
    }
}
