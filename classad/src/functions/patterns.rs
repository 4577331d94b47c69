//! Regular expression functions.

use std::cell::Cell;

use fancy_regex::{Captures, Regex};

use super::compile::{CompiledPattern, Options, get_or_compile};
use super::get_text_argument;
use crate::eval::Operand::{self, Bool, Error, Undefined};
use crate::eval::{EvalResult, Evaluator};
use crate::limits::{BYTES_PER_STEP, MAX_BACKTRACKS, MAX_PATTERN_BYTES};

/// A search is retried with each of these limits in turn and is charged for each attempt. This bounds the backtracking
/// of a whole evaluation, although the engine does not report how much a search used.
const BACKTRACK_LIMITS: [usize; 5] = [100, 1000, 10_000, 100_000, MAX_BACKTRACKS];
const STEPS_TO_SEARCH: usize = 20;
const BACKTRACKS_PER_STEP: usize = 20;
const STEPS_TO_COMPILE: usize = 200;
/// A search may compare each node of the pattern with each byte of the subject.
const PAIRS_PER_STEP: usize = 1024;

/// The step costs above admit any reasonable pattern. A meter is charged the worst-case cost, which is higher by this
/// factor, except for the first `UNMETERED_PREFIX_BYTES` of a subject, whose DFA states are usually cached.
const WORST_CASE_FACTOR: usize = 16;
const UNMETERED_PREFIX_BYTES: usize = 64;

pub(super) struct Pattern<'p> {
    text: &'p [u8],
    flags: [bool; 4],
    /// One bit per compiled variant that this call has been charged for.
    charged_variants: Cell<u16>,
}

impl<'p> Pattern<'p> {
    pub(super) fn new(text: &'p [u8], options: &[u8]) -> Self {
        Self { text, flags: b"imsx".map(|flag| options.contains(&flag)), charged_variants: Cell::new(0) }
    }

    pub(super) fn is_match<'a>(&self, ev: &mut Evaluator<'a>, subject: &[u8]) -> EvalResult<'a, bool> {
        self.search(ev, subject, 0, |regex| regex.is_match(subject).ok())
    }

    /// `run` searches `subject` from the offset `start`, and returns `None` if it reaches the backtracking limit.
    fn search<'a, T>(
        &self,
        ev: &mut Evaluator<'a>,
        subject: &[u8],
        start: usize,
        run: impl Fn(&Regex) -> Option<T>,
    ) -> EvalResult<'a, T> {
        for (attempt, backtracks) in BACKTRACK_LIMITS.into_iter().enumerate() {
            let CompiledPattern { regex, weight } = self.compile_and_charge(ev, attempt, subject.ends_with(b"\n"))?;
            // A search that continues after a previous match rarely scans the whole remainder.
            let scan_steps = weight * (subject.len() - start) / PAIRS_PER_STEP;
            ev.spend(STEPS_TO_SEARCH + if start == 0 { scan_steps } else { scan_steps / 4 })?;
            ev.surcharge(
                WORST_CASE_FACTOR * weight * subject.len().saturating_sub(start + UNMETERED_PREFIX_BYTES)
                    / PAIRS_PER_STEP,
            )?;
            if attempt > 0 {
                // After each backtrack the engine may rescan the whole subject.
                let steps = backtracks * (1 + subject.len() / BYTES_PER_STEP) / BACKTRACKS_PER_STEP;
                ev.spend(steps)?;
                ev.surcharge(WORST_CASE_FACTOR * steps)?;
            }
            if let Some(result) = run(&*regex.ok_or(Error)?) {
                return Ok(result);
            }
        }
        Err(ev.abort())
    }

    /// Charges the same steps for a cache hit and a cache miss, so that no value depends on the cache.
    fn compile_and_charge<'a>(
        &self,
        ev: &mut Evaluator<'a>,
        attempt: usize,
        final_newline: bool,
    ) -> EvalResult<'a, CompiledPattern> {
        if self.text.len() > MAX_PATTERN_BYTES {
            return Err(ev.abort());
        }
        ev.spend_bytes(self.text.len())?;
        let options = Options { flags: self.flags, final_newline, backtrack_limit: BACKTRACK_LIMITS[attempt] };
        let (compiled, is_new) = get_or_compile(self.text, options);
        let steps = STEPS_TO_COMPILE + compiled.weight;
        let variant_bit = 1 << (2 * attempt + usize::from(final_newline));
        if is_new {
            ev.surcharge(WORST_CASE_FACTOR * steps)?;
        }
        if self.charged_variants.replace(self.charged_variants.get() | variant_bit) & variant_bit == 0 {
            ev.spend_unmetered(steps)?;
        }
        Ok(compiled)
    }
}

pub(super) fn matches<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    Pattern::new(args[0].text()?, get_text_argument(args, 2, b"")?).is_match(ev, args[1].text()?).map(Bool)
}

pub(super) fn any_matches<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let pattern = Pattern::new(args[0].text()?, get_text_argument(args, 2, b"")?);
    let list = args[1].list()?;
    let mut result = Bool(false);
    for index in ev.charge_list_scan(list)? {
        match ev.get_member(list, index) {
            Undefined => result = Undefined,
            member if pattern.is_match(ev, member.text()?)? => return Ok(Bool(true)),
            _ => {}
        }
    }
    Ok(result)
}

/// Returns the replacement for the first match, or for every match with option `g`. Option `f` keeps the unmatched
/// text.
pub(super) fn substitute<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>], implied: &[u8]) -> EvalResult<'a> {
    let subject = args[1].text()?;
    let replacement = args[2].text()?;
    let options = get_text_argument(args, 3, b"")?;
    let [full, global] = b"fg".map(|option| options.contains(&option) || implied.contains(&option));
    let pattern = Pattern::new(args[0].text()?, options);
    let mut out = Vec::new();
    let mut copied = 0;
    let mut start = 0;
    while start <= subject.len()
        && let Some(captures) =
            pattern.search(ev, subject, start, |regex| regex.captures_from_pos(subject, start).ok())?
    {
        let found = captures.get(0).ok_or(Error)?.range();
        out.extend(subject.get(copied..found.start).filter(|_| full).unwrap_or_default());
        expand(ev, replacement, &captures, &mut out)?;
        copied = found.end;
        start = if global { found.end + usize::from(found.is_empty()) } else { usize::MAX };
    }
    out.extend(if full { &subject[copied..] } else { b"" });
    ev.allocate_string(out)
}

/// Expands `\0` to `\9` in `replacement`. A group after the last one that participated in the match is an error.
pub(super) fn expand<'a>(
    ev: &mut Evaluator<'a>,
    mut replacement: &[u8],
    captures: &Captures<'_, [u8]>,
    out: &mut Vec<u8>,
) -> EvalResult<'a, ()> {
    ev.spend_bytes(replacement.len())?;
    let groups = captures.iter().enumerate().filter_map(|(group, found)| found.and(Some(group + 1))).last();
    loop {
        let piece;
        (piece, replacement) = match replacement {
            [] => return Ok(()),
            [b'\\', digit @ b'0'..=b'9', rest @ ..] => {
                let group = Some(usize::from(digit - b'0')).filter(|&group| Some(group) < groups).ok_or(Error)?;
                ev.spend(1)?;
                (captures.get(group).map_or(&[][..], |found| found.as_bytes()), rest)
            }
            _ => replacement.split_at(1),
        };
        ev.spend_bytes(piece.len())?;
        out.extend(piece);
    }
}
