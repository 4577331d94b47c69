//! Functions for delimited string lists, such as `"a, b, c"`.

use std::borrow::Cow;
use std::collections::HashSet;

use super::numbers::Aggregation;
use super::patterns::Pattern;
use super::{convert, get_text_argument};
use crate::BinaryOp;
use crate::eval::Operand::{self, Bool, Error, Int, Real, Undefined};
use crate::eval::{EvalResult, Evaluator, operators};

const DELIMITERS: &[u8] = b", \t\r\n";
/// The prefilter could take quadratic time for a longer item, so it is skipped.
const MAX_PREFILTER_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct ByteSet([u64; 4]);

impl ByteSet {
    pub(super) fn new(bytes: &[u8]) -> Self {
        let mut words = [0; 4];
        for &byte in bytes.iter() {
            words[usize::from(byte / 64)] |= 1 << (byte % 64);
        }
        Self(words)
    }

    pub(super) fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Case {
    Sensitive,
    Insensitive,
}

fn split_untrimmed(list: &[u8], delimiters: ByteSet) -> impl Iterator<Item = &[u8]> {
    list.split(move |&byte| delimiters.contains(byte)).filter(|piece| !piece.is_empty())
}

fn split_items(list: &[u8], delimiters: ByteSet) -> impl Iterator<Item = &[u8]> {
    split_untrimmed(list, delimiters).map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Splits `args[0]` at the delimiters in `args[1]`, or at the default delimiters.
fn get_list_items<'a>(args: &[Operand<'a>]) -> EvalResult<'a, impl Iterator<Item = &'a [u8]> + use<'a>> {
    Ok(split_items(args[0].text()?, ByteSet::new(get_text_argument(args, 1, DELIMITERS)?)))
}

/// Returns two strings and the delimiters. A single `undefined` string is treated as empty.
fn parse_lenient_arguments<'a>(args: &[Operand<'a>]) -> EvalResult<'a, (&'a [u8], &'a [u8], ByteSet)> {
    let read = |index: usize, default| match args.get(index) {
        None | Some(Undefined) => Ok(default),
        Some(argument) => argument.text(),
    };
    let read = (read(0, b"")?, read(1, b"")?, ByteSet::new(read(2, DELIMITERS)?));
    if let [Undefined, Undefined, ..] = args { Err(Undefined) } else { Ok(read) }
}

pub(super) fn size<'a>(args: &[Operand<'a>]) -> EvalResult<'a> {
    Ok(Int(get_list_items(args)?.count() as i64))
}

pub(super) fn aggregate<'a>(args: &[Operand<'a>], aggregation: Aggregation) -> EvalResult<'a> {
    let mut result = None;
    let mut count = 0;
    for item in get_list_items(args)? {
        let int = str::from_utf8(item).ok().and_then(|item| item.parse().ok());
        let number = int.map(Int).or_else(|| convert::parse_leading_number(item).map(Real));
        result = Some(aggregation.add(result, number.ok_or(Error)?)?);
        count += 1;
    }
    Ok(match result {
        None => aggregation.get_empty_result(Real(0.0)),
        Some(sum) if aggregation == Aggregation::Average => operators::apply_binary(BinaryOp::Divide, sum, Int(count)),
        Some(result) => result,
    })
}

pub(super) fn member<'a>(args: &[Operand<'a>], case: Case) -> EvalResult<'a> {
    let (needle, list, delimiters) = parse_lenient_arguments(args)?;
    let is_equal =
        |item: &[u8]| if case == Case::Sensitive { item == needle } else { item.eq_ignore_ascii_case(needle) };
    // Prefilter: most lists do not contain `needle` at all, which a search for its last byte shows without splitting.
    // Host names tend to differ in their last byte.
    let last = needle.last().copied().unwrap_or_default();
    let mut ends = memchr::memchr2_iter(last.to_ascii_lowercase(), last.to_ascii_uppercase(), list);
    let ends_at = |end: usize| (end + 1).checked_sub(needle.len()).is_some_and(|start| is_equal(&list[start..=end]));
    Ok(Bool((needle.len() > MAX_PREFILTER_BYTES || ends.any(ends_at)) && split_items(list, delimiters).any(is_equal)))
}

pub(super) fn subset<'a>(args: &[Operand<'a>], case: Case) -> EvalResult<'a> {
    let (part, superset, delimiters) = parse_lenient_arguments(args)?;
    let key =
        |item: &'a [u8]| if case == Case::Sensitive { Cow::Borrowed(item) } else { item.to_ascii_lowercase().into() };
    let superset: HashSet<_> = split_items(superset, delimiters).map(key).collect();
    Ok(Bool(split_items(part, delimiters).all(|item| superset.contains(&key(item)))))
}

/// Unlike the other string list functions, this one does not trim white space from items.
pub(super) fn intersect<'a>(args: &[Operand<'a>]) -> EvalResult<'a> {
    let delimiters = ByteSet::new(get_text_argument(args, 2, DELIMITERS)?);
    let first: HashSet<_> = split_untrimmed(args[0].text()?, delimiters).collect();
    Ok(Bool(split_untrimmed(args[1].text()?, delimiters).any(|piece| first.contains(piece))))
}

pub(super) fn any_matches<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let pattern = Pattern::new(args[0].text()?, &get_text_argument(args, 3, b"")?.to_ascii_lowercase());
    let mut result = Undefined;
    for item in get_list_items(&args[1..])? {
        if pattern.is_match(ev, item)? {
            return Ok(Bool(true));
        }
        result = Bool(false);
    }
    Ok(result)
}
