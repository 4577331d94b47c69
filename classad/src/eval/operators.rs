//! The operators, applied to evaluated operands.

use std::cmp::Ordering;

use super::EvalResult;
use super::Operand::{self, Bool, Error, Int, Real, RelTime, Undefined};
use crate::name::compare_folded;
use crate::{AbsTime, BinaryOp, UnaryOp};

#[inline]
pub(super) fn apply_unary(op: UnaryOp, operand: Operand<'_>) -> Operand<'_> {
    match (op, operand) {
        (UnaryOp::Not, _) => operand.truth().map(|truth| Bool(!truth)).into(),
        (_, Undefined) | (UnaryOp::Plus, Int(_) | Real(_) | RelTime(_)) => operand,
        (UnaryOp::Minus, Int(int)) => Int(int.wrapping_neg()),
        (UnaryOp::Minus, Real(real)) => Real(-real),
        (UnaryOp::Minus, RelTime(seconds)) => Operand::rel_time(-seconds),
        (UnaryOp::BitNot, Int(int)) => Int(!int),
        _ => Error,
    }
}

/// Returns the result of `&&` (`short_circuit_value` is false) or `||` (it is true) as `Err`, if `left` determines it.
#[inline]
pub(super) fn short_circuit(short_circuit_value: bool, left: Operand<'_>) -> EvalResult<'_, ()> {
    match left.truth() {
        Ok(truth) if truth == short_circuit_value => Err(Bool(truth)),
        Ok(_) | Err(Undefined) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Applies `&&` or `||` to operands for which `short_circuit` returned `Ok`.
#[inline]
pub(super) fn apply_logical<'a>(short_circuit_value: bool, left: Operand<'a>, right: Operand<'a>) -> Operand<'a> {
    match right.truth() {
        Ok(truth) if truth != short_circuit_value && left.is_undefined() => Undefined,
        Ok(truth) => Bool(truth),
        Err(other) => other,
    }
}

/// Applies any binary operator except `&&` and `||`.
#[inline]
pub(crate) fn apply_binary<'a>(op: BinaryOp, left: Operand<'a>, right: Operand<'a>) -> Operand<'a> {
    match (left, right) {
        (Int(a), Int(b)) => apply_to_integers(op, a, b),
        _ => apply_to_mixed_types(op, left, right),
    }
}

fn apply_to_mixed_types<'a>(op: BinaryOp, left: Operand<'a>, right: Operand<'a>) -> Operand<'a> {
    use BinaryOp::*;
    match (op, left, right) {
        (Is | Isnt, ..) => are_identical(left, right).map_or(Error, |same| Bool(same == (op == Is))),
        (_, Error, _) | (_, _, Error) => Error,
        (_, Undefined, _) | (_, _, Undefined) => Undefined,
        (_, Operand::String(a), Operand::String(b)) => apply_to_strings(op, a.as_bytes(), b.as_bytes()),
        (BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight | ShiftRightUnsigned, ..) => Error,
        (_, Bool(a), Bool(b)) => apply_to_integers(op, a.into(), b.into()),
        (_, Bool(a), Int(b)) => apply_to_integers(op, a.into(), b),
        (_, Int(a), Bool(b)) => apply_to_integers(op, a, b.into()),
        _ => match (left.number(), right.number()) {
            (Ok(a), Ok(b)) => apply_to_reals(op, a, b),
            _ => apply_to_times(op, left, right),
        },
    }
}

/// Returns `None` for two lists or two ads, which cannot be compared.
fn are_identical(left: Operand<'_>, right: Operand<'_>) -> Option<bool> {
    Some(match (left, right) {
        (Undefined, Undefined) | (Error, Error) => true,
        (Bool(a), Bool(b)) => a == b,
        (Real(a), Real(b)) | (RelTime(a), RelTime(b)) => a == b,
        (Operand::String(a), Operand::String(b)) => a == b,
        (Operand::AbsTime(a, a_offset), Operand::AbsTime(b, b_offset)) => (a, a_offset) == (b, b_offset),
        (Operand::Ad(_), Operand::Ad(_)) => return None,
        _ if left.list().is_ok() && right.list().is_ok() => return None,
        _ => false,
    })
}

/// Returns the result of the comparison `op` given `order`, or `error` if `op` is not a comparison.
#[inline(always)]
fn compare<'a>(op: BinaryOp, order: Option<Ordering>) -> Operand<'a> {
    match op {
        BinaryOp::Equal | BinaryOp::Is => Bool(order.is_some_and(Ordering::is_eq)),
        BinaryOp::NotEqual | BinaryOp::Isnt => Bool(order.is_none_or(Ordering::is_ne)),
        BinaryOp::Less => Bool(order.is_some_and(Ordering::is_lt)),
        BinaryOp::LessOrEqual => Bool(order.is_some_and(Ordering::is_le)),
        BinaryOp::Greater => Bool(order.is_some_and(Ordering::is_gt)),
        BinaryOp::GreaterOrEqual => Bool(order.is_some_and(Ordering::is_ge)),
        _ => Error,
    }
}

#[inline(always)]
pub(super) fn apply_to_integers<'a>(op: BinaryOp, a: i64, b: i64) -> Operand<'a> {
    Int(match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Subtract => a.wrapping_sub(b),
        BinaryOp::Multiply => a.wrapping_mul(b),
        BinaryOp::Divide | BinaryOp::Remainder if b == 0 => return Error,
        BinaryOp::Divide => a.saturating_div(b),
        BinaryOp::Remainder => a.wrapping_rem(b),
        BinaryOp::BitAnd => a & b,
        BinaryOp::BitOr => a | b,
        BinaryOp::BitXor => a ^ b,
        BinaryOp::ShiftLeft => a.wrapping_shl(b as u32),
        BinaryOp::ShiftRight => a.wrapping_shr(b as u32),
        BinaryOp::ShiftRightUnsigned => a.cast_unsigned().wrapping_shr(b as u32).cast_signed(),
        _ => return compare(op, Some(a.cmp(&b))),
    })
}

#[inline(always)]
pub(super) fn apply_to_reals<'a>(op: BinaryOp, a: f64, b: f64) -> Operand<'a> {
    let result = match op {
        BinaryOp::Add => a + b,
        BinaryOp::Subtract => a - b,
        BinaryOp::Multiply => a * b,
        BinaryOp::Divide => a / b,
        _ => return compare(op, a.partial_cmp(&b)),
    };
    if result == f64::INFINITY { Error } else { Real(result) }
}

fn apply_to_strings<'a>(op: BinaryOp, a: &[u8], b: &[u8]) -> Operand<'a> {
    match op {
        BinaryOp::Equal | BinaryOp::NotEqual => Bool(a.eq_ignore_ascii_case(b) == (op == BinaryOp::Equal)),
        _ => compare(op, Some(compare_folded(a, b))),
    }
}

#[cold]
fn apply_to_times<'a>(op: BinaryOp, left: Operand<'a>, right: Operand<'a>) -> Operand<'a> {
    use BinaryOp::{Add, Divide, Multiply, Subtract};
    let add_seconds = |seconds: i64, offset: i32, delta: f64| {
        Operand::abs_time(AbsTime::new(seconds.saturating_add(delta as i64), offset.into()))
    };
    match (op, left, right) {
        (Add, Operand::AbsTime(timestamp, offset), RelTime(delta))
        | (Add, RelTime(delta), Operand::AbsTime(timestamp, offset)) => add_seconds(timestamp, offset, delta),
        (Subtract, Operand::AbsTime(timestamp, offset), RelTime(delta)) => add_seconds(timestamp, offset, -delta),
        (Subtract, Operand::AbsTime(a, _), Operand::AbsTime(b, _)) => Operand::rel_time((a - b) as f64),
        (Add, RelTime(a), RelTime(b)) => Operand::rel_time(a + b),
        (Subtract, RelTime(a), RelTime(b)) => Operand::rel_time(a - b),
        (Multiply, RelTime(a), Real(b)) | (Multiply, Real(b), RelTime(a)) => Operand::rel_time(a * b),
        (Multiply, RelTime(a), Int(b)) | (Multiply, Int(b), RelTime(a)) => Operand::rel_time(a * b as f64),
        (Divide, RelTime(a), Real(b)) => Operand::rel_time(a / b),
        (Divide, RelTime(a), Int(b)) => Operand::rel_time(a / b as f64),
        (_, Operand::AbsTime(a, _), Operand::AbsTime(b, _)) => compare(op, Some(a.cmp(&b))),
        (_, RelTime(a), RelTime(b)) => compare(op, a.partial_cmp(&b)),
        _ => Error,
    }
}
