//! Numeric functions.

use super::convert;
use crate::BinaryOp;
use crate::eval::Operand::{self, Error, Int, Real};
use crate::eval::{EvalResult, Evaluator, operators};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aggregation {
    Sum,
    Average,
    Min,
    Max,
}

impl Aggregation {
    /// Adds `number` to `accumulator`. The result is real if either is real. For `Average` it returns the sum.
    pub(super) fn add<'a>(self, accumulator: Option<Operand<'a>>, number: Operand<'a>) -> EvalResult<'a> {
        let number = if let Operand::Bool(truth) = number { Int(truth.into()) } else { number };
        let real = number.number()?;
        Ok(match (self, accumulator, number) {
            (_, None, _) => number,
            (Self::Sum | Self::Average, Some(sum), _) => operators::apply_binary(BinaryOp::Add, sum, number),
            (Self::Min, Some(Int(min)), Int(int)) => Int(min.min(int)),
            (Self::Max, Some(Int(max)), Int(int)) => Int(max.max(int)),
            (Self::Min, Some(min), _) => Real(min.number()?.min(real)),
            (Self::Max, Some(max), _) => Real(max.number()?.max(real)),
        })
    }

    /// Returns the result for an empty list.
    pub(super) fn get_empty_result(self, zero: Operand<'_>) -> Operand<'_> {
        if matches!(self, Self::Sum | Self::Average) { zero } else { Operand::Undefined }
    }
}

pub(super) fn power<'a>(base: Operand<'a>, exponent: Operand<'a>) -> EvalResult<'a> {
    Ok(match (base, exponent) {
        (Int(base), Int(exponent @ 0..)) => Int(base.wrapping_pow(exponent.try_into().map_err(|_| Error)?)),
        _ => Real(convert::to_real(base)?.powf(convert::to_real(exponent)?)),
    })
}

/// Rounds `number` up to a multiple of `steps`. If `steps` is a list, returns its first member that is at least
/// `number`, or else rounds up to a multiple of its last member.
pub(super) fn quantize<'a>(ev: &mut Evaluator<'a>, number: Operand<'a>, steps: Operand<'a>) -> EvalResult<'a> {
    let threshold = convert::to_real(number)?;
    let Ok(list) = steps.list() else { return round_up(number, steps) };
    let mut step = Int(0);
    for index in ev.charge_list_scan(list)? {
        step = ev.get_member(list, index);
        if convert::to_real(step)? >= threshold {
            return Ok(step);
        }
    }
    round_up(number, step)
}

fn round_up<'a>(number: Operand<'a>, step: Operand<'a>) -> EvalResult<'a> {
    Ok(match (number, step, convert::to_real(step)?) {
        (_, _, 0.0) => number,
        (Int(number), Int(step), _) => {
            let needs_rounding = number.wrapping_rem(step) != 0 && (number < 0) == (step < 0);
            Int((number.wrapping_div(step) + i64::from(needs_rounding)).wrapping_mul(step))
        }
        (_, _, step) => Real((convert::to_real(number)? / step).ceil() * step),
    })
}

pub(super) fn random<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    match args.first().copied().unwrap_or(Real(1.0)) {
        Int(limit @ 1..) => Ok(Int(ev.create_rng()?.i64(0..limit))),
        Real(limit) if limit > 0.0 => Ok(Real(ev.create_rng()?.f64() * limit)),
        _ => Err(Error),
    }
}
