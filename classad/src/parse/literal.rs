//! Parses literals.

use std::cell::RefCell;

use crate::cache::Cache;
use crate::time::parse_rel_time;
use crate::{AbsTime, Text, Value};

thread_local! {
    static STRING_CACHE: RefCell<Cache<Text>> = const { RefCell::new(Cache::new(1 << 20)) };
}

/// Fast path: parses `text` if it is one keyword, simple number or string without escapes, as most attributes are.
pub(super) fn parse_simple(text: &str) -> Option<Value> {
    match text.as_bytes() {
        [b'"', inner @ .., b'"'] if memchr::memchr2(b'"', b'\\', inner).is_none() => {
            Some(Value::String(STRING_CACHE.with_borrow_mut(|cache| cache.get_or_insert_with(inner, || inner.into()))))
        }
        [b'0'..=b'9', rest @ ..] | [b'-', b'0'..=b'9', rest @ ..] => {
            let simple = rest.iter().all(|&byte| byte.is_ascii_digit() || byte == b'.') && !text.ends_with('.');
            simple.then(|| parse_number(text).ok())?
        }
        _ => parse_keyword(text),
    }
}

pub(super) fn parse_keyword(text: &str) -> Option<Value> {
    match text {
        _ if text.eq_ignore_ascii_case("true") => Some(Value::Bool(true)),
        _ if text.eq_ignore_ascii_case("false") => Some(Value::Bool(false)),
        _ if text.eq_ignore_ascii_case("undefined") => Some(Value::Undefined),
        _ => text.eq_ignore_ascii_case("error").then_some(Value::Error),
    }
}

pub(super) fn parse_number(text: &str) -> Result<Value, &'static str> {
    if text.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E')) {
        return text.parse().map(Value::Real).map_err(|_| "not a number");
    }
    if let [b'0', _, ..] = text.trim_start_matches('-').as_bytes() {
        return Err("an integer cannot start with 0");
    }
    text.parse().map(Value::Int).map_err(|_| "this integer does not fit in 64 bits")
}

/// Decodes the C escape sequences in `text`.
pub(super) fn unescape(text: &str) -> Result<Vec<u8>, &'static str> {
    let mut bytes = Vec::with_capacity(text.len());
    let mut rest = text.bytes().peekable();
    while let Some(byte) = rest.next() {
        bytes.push(match rest.next_if(|_| byte == b'\\') {
            None => byte,
            Some(b'a') => 0x07,
            Some(b'b') => 0x08,
            Some(b'f') => 0x0C,
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b't') => b'\t',
            Some(b'v') => 0x0B,
            Some(first @ b'0'..=b'7') => {
                let more = std::iter::from_fn(|| rest.next_if(|digit| matches!(digit, b'0'..=b'7')));
                match more
                    .take(if first <= b'3' { 2 } else { 1 })
                    .fold(first - b'0', |code, digit| code * 8 + (digit - b'0'))
                {
                    0 => return Err("`\\0` is not allowed"),
                    code => code,
                }
            }
            Some(other) => other,
        });
    }
    Ok(bytes)
}

/// Parses a call that represents a literal, such as `absTime("2024-02-29")` or `real("INF")`.
pub(super) fn parse_call(function: &str, argument: &str) -> Result<Option<Value>, &'static str> {
    Ok(match (function.to_ascii_lowercase().as_str(), argument) {
        ("abstime", _) => Some(AbsTime::parse(argument).ok_or("expected a time like \"2024-02-29T13:14:15Z\"")?.into()),
        ("reltime", _) => parse_rel_time(argument).map(Value::RelTime),
        ("real", "INF" | "-INF" | "NaN") => argument.parse().ok().map(Value::Real),
        _ => None,
    })
}
