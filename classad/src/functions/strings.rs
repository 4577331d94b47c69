//! String and version functions. Strings are bytes, and case conversion applies only to ASCII letters.

use std::cmp::Ordering;

use super::string_lists::ByteSet;
use super::{convert, get_text_argument, lists};
use crate::eval::Operand::{self, Bool, Error, Int};
use crate::eval::{EvalResult, Evaluator};

pub(super) fn concatenate<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    join_with(ev, b"", args)
}

/// `join(list)`, `join(separator, list)` or `join(separator, items...)`.
pub(super) fn join<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let (separator, mut items) = match args {
        [] => (Operand::Undefined, Vec::new()),
        [only @ Operand::Undefined] => return Err(*only),
        [only] if let Ok(list) = only.list() => (Operand::Undefined, ev.evaluate_members(list)?),
        [separator, only] if let Ok(list) = only.list() => (*separator, ev.evaluate_members(list)?),
        [separator, items @ ..] => (*separator, items.to_vec()),
    };
    let separator = if separator.is_undefined() { Default::default() } else { convert::to_text(ev, separator)? };
    if !items.iter().all(|item| item.is_undefined()) {
        items.retain(|item| !item.is_undefined());
    }
    join_with(ev, &separator, &items)
}

fn join_with<'a>(ev: &mut Evaluator<'a>, separator: &[u8], items: &[Operand<'a>]) -> EvalResult<'a> {
    ev.spend_bytes(separator.len() * items.len())?;
    let mut joined = Vec::new();
    for (index, &item) in items.iter().enumerate() {
        joined.extend(if index > 0 { separator } else { b"" });
        joined.extend(&*convert::to_text(ev, item)?);
    }
    ev.allocate_string(joined)
}

pub(super) fn convert_case<'a>(
    ev: &mut Evaluator<'a>,
    operand: Operand<'a>,
    convert_bytes: fn(&[u8]) -> Vec<u8>,
) -> EvalResult<'a> {
    let text = convert::to_text(ev, operand)?;
    ev.allocate_string(convert_bytes(&text))
}

/// A negative offset or length counts from the end.
pub(super) fn substring<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let resolve_offset = |text: &[u8], count: i64| {
        let distance = count.unsigned_abs().min(text.len() as u64) as usize;
        if count < 0 { text.len() - distance } else { distance }
    };
    let text = args[0].text()?;
    let tail = &text[resolve_offset(text, args[1].int()?)..];
    let length = args.get(2).map_or(Ok(i64::MAX), |length| length.int())?;
    ev.allocate_string(&tail[..resolve_offset(tail, length)])
}

/// Splits a string. An empty item is produced only where the same non-white-space separator occurs twice with no item
/// between.
pub(super) fn split<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let separators = ByteSet::new(get_text_argument(args, 1, b", \t")?);
    let mut previous = None;
    let items = args[0].text()?.split_inclusive(|&byte| separators.contains(byte)).filter_map(|piece| {
        let Some((&separator, item)) = piece.split_last().filter(|&(&last, _)| separators.contains(last)) else {
            return Some(piece);
        };
        let repeated = !separator.is_ascii_whitespace() && previous.replace(separator) == Some(separator);
        (repeated || !item.is_empty()).then_some(item)
    });
    lists::build_string_list(ev, items)
}

/// Splits `name` at the first `@`. `if_missing` returns the two halves for a name without one.
pub(super) fn split_at_sign<'a>(
    ev: &mut Evaluator<'a>,
    name: Operand<'a>,
    if_missing: fn(&[u8]) -> [&[u8]; 2],
) -> EvalResult<'a> {
    let name = name.text()?;
    lists::build_string_list(
        ev,
        memchr::memchr(b'@', name).map_or(if_missing(name), |index| [&name[..index], &name[index + 1..]]),
    )
}

type Comparator = fn(&[u8], &[u8]) -> Ordering;

fn compare_operands<'a>(
    ev: &mut Evaluator<'a>,
    left: Operand<'a>,
    right: Operand<'a>,
    comparator: Comparator,
) -> EvalResult<'a, Ordering> {
    Ok(comparator(&convert::to_text(ev, left)?, &convert::to_text(ev, right)?))
}

pub(super) fn compare<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>], comparator: Comparator) -> EvalResult<'a> {
    compare_operands(ev, args[0], args[1], comparator).map(|order| Int(order as i64))
}

pub(super) fn test_version_order<'a>(
    ev: &mut Evaluator<'a>,
    args: &[Operand<'a>],
    predicate: fn(Ordering) -> bool,
) -> EvalResult<'a> {
    compare_operands(ev, args[0], args[1], compare_versions).map(|order| Bool(predicate(order)))
}

pub(super) fn version_in_range<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    args[1].require_defined().and(args[2].require_defined())?;
    let version = args[0].require_defined().map_err(|_| Error)?;
    Operand::check_strict(args)?;
    let from_lowest = compare_operands(ev, args[1], version, compare_versions)?;
    Ok(Bool(from_lowest.is_le() && compare_operands(ev, version, args[2], compare_versions)?.is_le()))
}

/// Compares like `strverscmp`: digit sequences compare as numbers, or as fractions if they start with 0.
pub(super) fn compare_versions(left: &[u8], right: &[u8]) -> Ordering {
    let shared = left.iter().zip(right).take_while(|(a, b)| a == b).count();
    let start = left[..shared].iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |index| index + 1);
    let [a, b] =
        [left, right].map(|text| text[start..].split(|byte| !byte.is_ascii_digit()).next().unwrap_or_default());
    let shared_digits = &left[start..shared];
    let by_digits = match (a, b) {
        ([b'1'..=b'9', ..], [b'1'..=b'9', ..]) => a.len().cmp(&b.len()),
        // After equal leading zeros, the longer digit sequence is the smaller.
        ([b'0', ..], [b'0', ..]) if shared_digits.iter().all(|&digit| digit == b'0') => {
            (a.len() == shared_digits.len()).cmp(&(b.len() == shared_digits.len()))
        }
        _ => Ordering::Equal,
    };
    by_digits.then_with(|| left[shared..].cmp(&right[shared..]))
}
