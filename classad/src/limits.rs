//! The limits that let any input be parsed and evaluated in bounded time and on a 2 MiB stack.
//!
//! Input that exceeds a limit is rejected with a [`ParseError`](crate::ParseError). An evaluation that exceeds a limit
//! is aborted and returns `error` as a whole, which `isError` cannot catch.

/// Bytes in the text of one expression or one ad.
pub const MAX_SOURCE_BYTES: usize = 4 << 20;

/// Attributes in one ad.
pub const MAX_ATTRIBUTES: usize = 20_000;

/// Bytes in the name of an attribute or function.
pub const MAX_NAME_BYTES: usize = 1024;

/// Nesting depth of brackets of any kind. The new form allows one more level, for the enclosing ad.
pub const MAX_NESTING: usize = 100;

/// The [height](crate::Expr::height) of a parsed expression. Chains of `&&` or `||` are stored balanced, so their
/// height is logarithmic in their length.
pub const MAX_HEIGHT: usize = 500;

/// Recursion depth of an evaluation, in operators and references; a function call counts as four. This terminates
/// circular references.
pub const MAX_DEPTH: usize = 1000;

/// Steps in one evaluation. An operator, a reference, a call and a list member take one each.
pub const MAX_STEPS: usize = 1_000_000;

/// Bytes of string that one step reads or creates. With [`MAX_STEPS`] this bounds the size of any result.
pub const BYTES_PER_STEP: usize = 32;

/// Backtracking steps in one regular expression search.
pub const MAX_BACKTRACKS: usize = 1_000_000;

/// Bytes in a regular expression.
pub const MAX_PATTERN_BYTES: usize = 64 << 10;

/// The weight of a regular expression with its repetitions expanded. A character counts 1, and a class or group 8.
pub const MAX_PATTERN_WEIGHT: usize = 250_000;

/// The width and the precision in a [`printf::Pattern`](crate::printf::Pattern).
pub const MAX_FIELD_WIDTH: usize = 4096;
