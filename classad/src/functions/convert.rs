//! Conversions between types.

use std::borrow::Cow;
use std::fmt;

use crate::AbsTime;
use crate::eval::{EvalResult, Evaluator, List, Operand};
use crate::print::{Printer, Style};
use crate::time::format_rel_time;

pub(super) fn to_real(operand: Operand<'_>) -> EvalResult<'_, f64> {
    match operand {
        Operand::String(text) => parse_leading_number(text.as_bytes()).ok_or(Operand::Error),
        Operand::AbsTime(seconds, _) => Ok(seconds as f64),
        Operand::RelTime(seconds) => Ok(seconds),
        _ => operand.number(),
    }
}

pub(super) fn to_int(operand: Operand<'_>, round: fn(f64) -> f64) -> EvalResult<'_, i64> {
    const LIMIT: f64 = i64::MAX as f64;
    operand.int().or_else(|_| {
        let rounded = round(to_real(operand)?);
        if (-LIMIT..LIMIT).contains(&rounded) { Ok(rounded as i64) } else { Err(Operand::Error) }
    })
}

pub(super) fn to_bool(operand: Operand<'_>) -> EvalResult<'_, bool> {
    match operand {
        Operand::String(text) if text.as_bytes().eq_ignore_ascii_case(b"true") => Ok(true),
        Operand::String(text) if text.as_bytes().eq_ignore_ascii_case(b"false") => Ok(false),
        Operand::String(_) => Err(Operand::Undefined),
        Operand::RelTime(seconds) => Ok(seconds != 0.0),
        _ => operand.truth(),
    }
}

/// Parses the number at the start of `text`, like C's `strtod`.
pub(super) fn parse_leading_number(text: &[u8]) -> Option<f64> {
    let text = text.trim_ascii_start().utf8_chunks().next()?.valid();
    let unsigned = text.trim_prefix(['+', '-']);
    let magnitude = parse_leading_hexadecimal(unsigned).or_else(|| parse_leading_decimal(unsigned)).or_else(|| {
        unsigned.get(..3).filter(|word| word.starts_with(char::is_alphabetic))?.parse().ok() // inf and nan
    })?;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

fn parse_leading_hexadecimal(text: &str) -> Option<f64> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"))?.chars().map_while(|c| c.to_digit(16));
    digits.map(f64::from).reduce(|number, digit| number * 16.0 + digit)
}

fn parse_leading_decimal(text: &str) -> Option<f64> {
    fn skip_digits(text: &str) -> &str {
        text.trim_start_matches(|c: char| c.is_ascii_digit())
    }
    let after_integer = skip_digits(text);
    let mantissa = after_integer.strip_prefix('.').map_or(after_integer, skip_digits);
    let exponent = mantissa.strip_prefix(['e', 'E']).map(|rest| skip_digits(rest.trim_prefix(['+', '-'])));
    exponent.into_iter().chain([mantissa]).find_map(|rest| text[..text.len() - rest.len()].parse().ok())
}

/// Converts `operand` as `string()` does. `undefined` and `error` are propagated.
pub(super) fn to_text<'a>(ev: &mut Evaluator<'a>, operand: Operand<'a>) -> EvalResult<'a, Cow<'a, [u8]>> {
    let text = match operand {
        Operand::Undefined | Operand::Error => return Err(operand),
        Operand::String(text) => return Ok(text.as_bytes().into()),
        Operand::AbsTime(seconds, offset) => AbsTime { seconds, offset }.to_string(),
        Operand::RelTime(seconds) => format_rel_time(seconds),
        _ => to_source(ev, operand)?,
    };
    Ok(text.into_bytes().into())
}

/// Formats `operand` as an expression, with the members of lists and ads unevaluated.
pub(super) fn to_source<'a>(ev: &mut Evaluator<'a>, operand: Operand<'a>) -> EvalResult<'a, String> {
    match operand {
        Operand::ListLiteral(node, _) => print_to_string(ev, |_, printer| printer.node(node)),
        Operand::Ad(frame_id) => print_to_string(ev, |ev, printer| printer.ad(ev.get_ad(frame_id))),
        Operand::ComputedList(index) => {
            let mut members = Vec::new();
            for member in ev.evaluate_members(List::Computed(index))? {
                members.push(to_source(ev, member)?);
            }
            let text = format!("{{ {} }}", members.join(","));
            ev.spend_bytes(text.len()).map(|()| text)
        }
        scalar => print_to_string(ev, |ev, printer| printer.value(&ev.export(scalar))),
    }
}

pub(super) fn print_to_string<'a>(
    ev: &mut Evaluator<'a>,
    print: impl FnOnce(&mut Evaluator<'a>, &mut Printer<String>) -> fmt::Result,
) -> EvalResult<'a, String> {
    let mut printer = Printer { out: String::new(), style: Style::Builtin };
    print(ev, &mut printer).map_err(|_| Operand::Error)?;
    ev.surcharge(printer.out.len())?;
    ev.spend_bytes(printer.out.len()).map(|()| printer.out)
}
