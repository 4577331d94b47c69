//! Compiles regular expressions into a per-thread cache, and computes the weight by which their searches are charged.

use std::cell::RefCell;
use std::rc::Rc;
use std::thread;

use fancy_regex::{BytesMode, Expr, Regex, RegexBuilder};

use super::pcre;
use crate::cache::Cache;
use crate::limits::MAX_PATTERN_WEIGHT;

const SHALLOW_NESTING: usize = 16;
const COMPILER_STACK_BYTES: usize = 16 << 20;
const MAX_COMPILED_BYTES: usize = 2 << 20;
const TYPICAL_COMPILED_BYTES: usize = 16 << 10;
const BYTES_PER_WEIGHT: usize = 64;
/// Base size of the lazy DFA's state cache. The pattern's weight adds to it.
const STATE_CACHE_BYTES: usize = 128 << 10;

const CLASS_OR_GROUP_WEIGHT: usize = 8;
/// Weight of a construct such as a lookahead or a backreference, which makes the engine compile the surrounding parts
/// separately.
const BACKTRACKING_WEIGHT: usize = 256;
/// The engine inlines subroutine calls, so the weight of a pattern that has one is multiplied by this factor, and its
/// program is limited to `MAX_INSTRUCTIONS_WITH_CALLS`.
const SUBROUTINE_WEIGHT_FACTOR: usize = 100;
const MAX_INSTRUCTIONS_WITH_CALLS: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Options {
    /// Whether the flags `i`, `m`, `s` and `x` are set.
    pub flags: [bool; 4],
    pub final_newline: bool,
    pub backtrack_limit: usize,
}

#[derive(Clone)]
pub(super) struct CompiledPattern {
    /// `None` if the pattern is invalid or exceeds `MAX_PATTERN_WEIGHT`.
    pub regex: Option<Rc<Regex>>,
    pub weight: usize,
}

thread_local! {
    /// For each pattern, its compiled variants by options.
    static PATTERN_CACHE: RefCell<Cache<Vec<(Options, CompiledPattern)>>> = const { RefCell::new(Cache::new(32 << 20)) };
}

/// Returns the compiled pattern, and true if it was a cache miss.
pub(super) fn get_or_compile(text: &[u8], options: Options) -> (CompiledPattern, bool) {
    PATTERN_CACHE.with_borrow_mut(|cache| {
        let cached = cache.get(text).map_or(&[][..], Vec::as_slice);
        if let Some((_, compiled)) = cached.iter().find(|(cached, _)| *cached == options) {
            return (compiled.clone(), false);
        }
        let (regex, weight) = compile(text, options).unwrap_or((None, 0));
        let compiled = CompiledPattern { regex: regex.map(Rc::new), weight: weight.max(text.len()) };
        let variants = [cached, &[(options, compiled.clone())]].concat();
        cache.insert(text, variants, TYPICAL_COMPILED_BYTES + BYTES_PER_WEIGHT * compiled.weight);
        (compiled, true)
    })
}

/// The compiler recurses with large stack frames for each group and repetition, so a pattern with more than
/// `SHALLOW_NESTING` of them is compiled on a thread with a larger stack.
#[cold]
pub(super) fn compile(text: &[u8], options: Options) -> Option<(Option<Regex>, usize)> {
    if text.iter().filter(|byte| b"({*+?".contains(byte)).count() <= SHALLOW_NESTING {
        return build(text, options);
    }
    let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
    thread::scope(|scope| compiler.spawn_scoped(scope, || build(text, options)).ok()?.join().ok()?)
}

/// Returns the regular expression and its weight, or `None` if the pattern is rejected before compilation.
fn build(text: &[u8], options: Options) -> Option<(Option<Regex>, usize)> {
    let [ignore_case, multi_line, dot_all, extended] = options.flags;
    let pattern = pcre::translate(text, options.final_newline)?;
    let tree = Expr::parse_tree(&format!("{}{pattern}", if extended { "(?x)" } else { "" })).ok()?.expr;
    let has_calls = has_calls(&tree);
    let weight = compute_weight(&tree).saturating_mul(if has_calls { SUBROUTINE_WEIGHT_FACTOR } else { 1 });
    if weight > MAX_PATTERN_WEIGHT {
        return None;
    }
    let regex = RegexBuilder::new(&pattern)
        .bytes_mode(BytesMode::Ascii)
        .case_insensitive(ignore_case)
        .multi_line(multi_line)
        .dot_matches_new_line(dot_all)
        .ignore_whitespace(extended)
        .backtrack_limit(options.backtrack_limit)
        .delegate_size_limit(MAX_COMPILED_BYTES)
        .delegate_dfa_size_limit(STATE_CACHE_BYTES + BYTES_PER_WEIGHT * weight)
        .max_prog_size(if has_calls { MAX_INSTRUCTIONS_WITH_CALLS } else { usize::MAX })
        .build();
    Some((regex.ok(), weight))
}

fn has_calls(node: &Expr) -> bool {
    matches!(node, Expr::SubroutineCall(_)) || node.children_iter().any(has_calls)
}

fn compute_weight(node: &Expr) -> usize {
    let child_weight = node.children_iter().map(compute_weight).fold(0, usize::saturating_add);
    let own_weight = match node {
        Expr::Empty | Expr::Concat(_) => 0,
        Expr::Literal { val, .. } => val.len(),
        Expr::LiteralBytes { bytes } => bytes.len(),
        Expr::Repeat { lo, hi, .. } => {
            let copies = if *hi == usize::MAX { *lo } else { *hi };
            return child_weight.saturating_add(CLASS_OR_GROUP_WEIGHT / 2).saturating_mul(copies.max(1));
        }
        Expr::Any { .. } | Expr::Delegate { .. } | Expr::Assertion(_) | Expr::Alt(_) | Expr::Group(_) => {
            CLASS_OR_GROUP_WEIGHT
        }
        Expr::SubroutineCall(_) => CLASS_OR_GROUP_WEIGHT,
        _ => BACKTRACKING_WEIGHT,
    };
    child_weight.saturating_add(own_weight)
}
