//! Splits the lines of a file into statements.

use super::syntax::split_first_word;
use crate::{Error, Origin};

/// The error for a line in which [`read_text`](super::read_text) has found a NUL or an invalid byte.
pub const NOT_UTF8_MESSAGE: &str = "expected UTF-8 text, but this line has another encoding or a NUL character";

/// One statement, with its continuation lines joined.
pub enum Statement {
    Assign {
        name: String,
        text: String,
    },
    /// A first word, in lower case, and the rest.
    Keyword {
        word: String,
        rest: String,
    },
}

/// An iterator over the statements of a text, each with its origin.
pub struct Statements<'a> {
    lines: std::iter::Zip<std::ops::RangeFrom<usize>, std::str::Lines<'a>>,
    /// Statements get their own line numbers unless this already has one, as for a template.
    origin: &'a Origin,
    /// The first line of the current statement that has a NUL character, and so was not UTF-8 text.
    invalid_line_number: Option<usize>,
}

impl<'a> Statements<'a> {
    pub fn new(text: &'a str, origin: &'a Origin) -> Self {
        Self { lines: (1..).zip(text.trim_start_matches('\u{feff}').lines()), origin, invalid_line_number: None }
    }

    /// Returns the next line that is not a comment, trimmed, with its number.
    fn next_line(&mut self) -> Option<(usize, &'a str)> {
        // With CR line endings, a leading comment would span the whole file, so it is returned for the caller to
        // reject.
        let is_comment = |line: &str| line.starts_with('#') && !line.contains('\r');
        let mut lines = self.lines.by_ref().map(|(number, line)| (number, line.trim()));
        let (number, line) = lines.find(|(_, line)| !is_comment(line))?;
        self.invalid_line_number = self.invalid_line_number.or(line.contains('\0').then_some(number));
        Some((number, line))
    }

    fn get_origin(&self, line_number: usize) -> Origin {
        Origin { source: self.origin.source.clone(), line: self.origin.line.or(Some(line_number)) }
    }

    fn join_continuations(&mut self, first_line: &str) -> String {
        let mut text = first_line.to_owned();
        while text.ends_with('\\') {
            text.pop();
            match self.next_line() {
                Some((_, next)) if !next.is_empty() => text.push_str(next),
                _ => break,
            }
        }
        text
    }

    fn parse_statement(&mut self, line: &str) -> Result<Statement, String> {
        let word = split_first_word(line.trim_prefix('+')).0;
        let (name, rest) = line.split_at(usize::from(line.starts_with('+')) + word.len());
        let rest = rest.trim();
        let assign = |text| Statement::Assign { name: name.to_owned(), text };
        if !word.is_empty() {
            if let Some(text) = rest.strip_prefix('=') {
                return Ok(assign(text.trim().to_owned()));
            } else if let Some(tag) = rest.strip_prefix("@=") {
                return self.read_until_tag(tag.trim()).map(assign);
            }
        }
        let word = name.to_ascii_lowercase();
        let opens_list = word == "queue" && rest.matches('(').count() > rest.matches(')').count();
        Ok(Statement::Keyword {
            rest: if opens_list { self.read_until_parenthesis(rest)? } else { rest.to_owned() },
            word,
        })
    }

    fn read_until_tag(&mut self, tag: &str) -> Result<String, String> {
        let mut body = Vec::new();
        while let Some((_, line)) = self.next_line() {
            if line.strip_prefix('@') == Some(tag) {
                return Ok(body.join("\n"));
            }
            body.push(line);
        }
        Err(format!("no line @{tag} terminates this multi-line value"))
    }

    fn read_until_parenthesis(&mut self, first_line: &str) -> Result<String, String> {
        let mut text = first_line.to_owned();
        while let Some((_, line)) = self.next_line() {
            text.extend(["\n", line]);
            if line.starts_with(')') {
                return Ok(text);
            }
        }
        Err("this list is never closed; put ) on a line of its own".into())
    }
}

impl Iterator for Statements<'_> {
    type Item = Result<(Origin, Statement), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let (number, first_line) = std::iter::from_fn(|| self.next_line()).find(|(_, line)| !line.is_empty())?;
        let origin = self.get_origin(number);
        if first_line.contains('\r') {
            return Some(Err(origin.error("expected UTF-8 text with lines that end in LF or CRLF")));
        }
        let line = self.join_continuations(first_line);
        let statement = self.parse_statement(&line);
        if let Some(number) = self.invalid_line_number.take() {
            return Some(Err(self.get_origin(number).error(NOT_UTF8_MESSAGE)));
        }
        Some(statement.map_err(|message| origin.error(message)).map(|statement| (origin, statement)))
    }
}
