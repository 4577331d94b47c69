//! Syntax errors with their source location.

use std::fmt;

use pest::error::{Error, ErrorVariant, InputLocation};

use super::Rule;
use crate::Name;
use crate::limits::{MAX_ATTRIBUTES, MAX_NAME_BYTES, MAX_NESTING, MAX_SOURCE_BYTES};

/// Number of characters shown on each side of the caret.
const CONTEXT_CHARACTERS: usize = 60;

/// A syntax error. It is displayed as the location and the message, followed by the source line and a caret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    line: usize,
    column: usize,
    message: String,
    before: String,
    after: String,
}

pub(crate) fn format_size_error() -> String {
    format!("longer than the limit of {} MiB", MAX_SOURCE_BYTES >> 20)
}

pub(crate) fn format_nesting_error() -> String {
    format!("brackets are nested more than {MAX_NESTING} deep")
}

pub(crate) fn check_name(name: &str) -> Result<Name, String> {
    if name.len() > MAX_NAME_BYTES {
        return Err(format!("a name may be {MAX_NAME_BYTES} bytes long at most"));
    }
    Ok(name.into())
}

pub(crate) fn check_attribute_count(attribute_count: usize) -> Result<(), String> {
    if attribute_count > MAX_ATTRIBUTES {
        return Err(format!("an ad may have {MAX_ATTRIBUTES} attributes at most"));
    }
    Ok(())
}

impl ParseError {
    /// Returns the 1-based line number.
    pub fn line(&self) -> usize {
        self.0.line
    }

    /// Returns the 1-based column, in characters.
    pub fn column(&self) -> usize {
        self.0.column
    }

    /// Returns the one-line message without the location.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn new(text: &str, offset: usize, message: impl Into<String>) -> Self {
        let (head, tail) = text.split_at(text.floor_char_boundary(offset));
        let left = head.rsplit('\n').next().unwrap_or_default();
        let width = left.chars().count();
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        Self(Box::new(Details {
            line: 1 + head.matches('\n').count(),
            column: 1 + width,
            message: message.into(),
            before: left.chars().skip(width.saturating_sub(CONTEXT_CHARACTERS)).map(printable).collect(),
            after: tail.lines().next().unwrap_or_default().chars().take(CONTEXT_CHARACTERS).map(printable).collect(),
        }))
    }

    /// Moves the location for text that is preceded by `lines` lines, and by `columns` characters on its first line.
    pub(crate) fn with_offset(mut self, lines: usize, columns: usize) -> Self {
        if self.0.line == 1 {
            self.0.column += columns;
        }
        self.0.line += lines;
        self
    }

    pub(super) fn from_pest(text: &str, error: &Error<Rule>) -> Self {
        let (InputLocation::Pos(offset) | InputLocation::Span((offset, _))) = error.location;
        let message = match &error.variant {
            ErrorVariant::ParsingError { negatives, .. } if negatives.contains(&Rule::too_deep) => {
                format_nesting_error()
            }
            ErrorVariant::ParsingError { positives, .. } => describe_expected(positives, &text[offset..]).into(),
            _ => error.variant.message().into_owned(),
        };
        // A file with CR line endings is read as one line, and displayed with spaces at its line ends.
        let has_cr_line_endings = text.trim_end().contains('\r') && !text.contains('\n');
        Self::new(
            text,
            offset,
            if has_cr_line_endings { "lines must end in LF or CRLF, not in CR alone".into() } else { message },
        )
    }
}

fn describe_expected(expected: &[Rule], rest: &str) -> &'static str {
    let expects = |rule| expected.contains(&rule);
    match rest.chars().next() {
        _ if expects(Rule::equals) => "expected `=` after the name",
        Some('=') if expects(Rule::infix) => "expected an operator; `==` compares",
        None if expects(Rule::infix) => "a bracket is not closed",
        _ if expects(Rule::infix) && expects(Rule::EOI) => "expected an operator or the end",
        _ if expects(Rule::infix) => "expected an operator, a separator or the closing bracket",
        Some('\'') => "this quoted name is not closed",
        _ if expects(Rule::identifier) && !expects(Rule::number) => "expected an attribute name",
        Some('"') => "this string is not closed",
        Some('0'..='9') => "not a number: write decimal digits, without a unit",
        _ => "expected a value",
    }
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { line, column, message, before, after } = &*self.0;
        let indent = before.chars().count();
        write!(f, "line {line}, column {column}: {message}\n  {before}{after}\n  {:indent$}^", "")
    }
}

impl std::error::Error for ParseError {}
