//! The value of one submit command, and its parsers.

use std::borrow::Cow;
use std::fmt::Display;

use kuntur_classad::Expr;
use kuntur_config::{Error, Origin, Setting};

/// A command's expanded value, which is not empty.
pub struct CommandValue<'a> {
    pub name: &'a str,
    pub text: Cow<'a, str>,
    pub origin: &'a Origin,
}

impl CommandValue<'_> {
    pub fn error(&self, message: impl Display) -> Error {
        self.origin.error(format!("{}: {message}", self.name))
    }

    pub fn parse<T: Setting>(&self) -> Result<T, Error> {
        T::parse(&self.text).map_err(|message| self.error(message))
    }

    pub fn unsupported_error(&self, alternatives: &str) -> Error {
        self.origin.error(format!("{} = {} is not supported; use {alternatives}", self.name, self.text))
    }

    pub fn parse_in_range(&self, min: i64, max: i64) -> Result<i64, Error> {
        let number = self.parse()?;
        if !(min..=max).contains(&number) {
            return Err(self.error(format!("{number} is not between {min} and {max}")));
        }
        Ok(number)
    }

    /// Parses a boolean expression. Rejects a string literal.
    pub fn parse_condition(&self) -> Result<Expr, Error> {
        let expr = self.parse()?;
        if is_string_literal(&expr) {
            return Err(self.error("a string is never true; remove the double quotes around the expression"));
        }
        Ok(expr)
    }

    /// Parses a duration in seconds, which may be an expression.
    pub fn parse_seconds(&self) -> Result<Expr, Error> {
        match self.parse::<Expr>() {
            Ok(expr) if !is_string_literal(&expr) && !self.parse().is_ok_and(|seconds: f64| seconds < 0.0) => Ok(expr),
            _ => Err(self.error(format!("expected 0 or more seconds, such as 2 * 3600, not `{}`", self.text))),
        }
    }

    /// Parses any expression. The error suggests quotes, in case a string was intended.
    pub fn parse_expression(&self) -> Result<Expr, Error> {
        self.parse().map_err(|mut error: Error| {
            if !self.text.contains('"') {
                error.message.push_str(&format!("\n{}", self.format_quoting_hint()));
            }
            error
        })
    }

    pub fn format_quoting_hint(&self) -> String {
        format!("if it is a string, write {} = \"{}\"", self.name.replacen("MY.", "+", 1), self.text.trim_matches('\''))
    }

    /// Returns the text without enclosing double quotes.
    pub fn strip_quotes(&self) -> &str {
        self.text.strip_circumfix('"', '"').unwrap_or(&self.text)
    }
}

fn is_string_literal(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(|value| value.as_str().is_some())
}
