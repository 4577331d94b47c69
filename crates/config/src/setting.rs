//! Parses a macro's expanded text as a typed value.

use std::time::Duration;

use kuntur_classad::{Ad, Context, Expr, Mentions, Value};

/// A type that a knob or a submit command can hold. Booleans and numbers may be constant ClassAd expressions.
pub trait Setting: Sized {
    /// Parses expanded text. The error is a message for the user.
    fn parse(text: &str) -> Result<Self, String>;
}

impl Setting for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

impl Setting for Expr {
    fn parse(text: &str) -> Result<Self, String> {
        Expr::parse_long(text).map_err(|error| format!("not a ClassAd expression{}: {error}", get_comment_hint(text)))
    }
}

impl Setting for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "t" | "yes" => Ok(true),
            "false" | "f" | "no" => Ok(false),
            _ => f64::parse(text).map(|number| number != 0.0).map_err(|_| format_type_error("true or false", text)),
        }
    }
}

impl Setting for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().or_else(|| match evaluate_text(text).ok()? {
            Value::Bool(flag) => Some(f64::from(u8::from(flag))),
            Value::Int(number) => Some(number as f64),
            Value::Real(number) => Some(number),
            _ => None,
        });
        number.filter(|number| number.is_finite()).ok_or_else(|| format_type_error("a number", text))
    }
}

impl Setting for i64 {
    /// Truncates the result of an expression, as in `$(DETECTED_MEMORY) * 0.9`, but rejects a literal such as `1.5`.
    fn parse(text: &str) -> Result<Self, String> {
        let truncate = |number: f64| (number.abs() < i64::MAX as f64).then_some(number as i64);
        let number = text.parse().ok().or_else(|| match text.parse::<f64>() {
            Ok(number) => truncate(number).filter(|_| number.fract() == 0.0),
            Err(_) => match evaluate_text(text).ok()? {
                Value::Int(number) => Some(number),
                Value::Real(number) => truncate(number),
                _ => None,
            },
        });
        number.ok_or_else(|| format_type_error("an integer", text))
    }
}

impl Setting for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let seconds = f64::parse(text).ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        seconds.ok_or_else(|| format_type_error("a number of seconds", text))
    }
}

/// Parses `text` and evaluates it against an empty ad.
fn evaluate_text(text: &str) -> Result<Value, String> {
    let expr = <Expr as Setting>::parse(text)?;
    Ok(Context::new(&Ad::new()).evaluate(&expr))
}

pub(crate) fn is_constant_string(text: &str) -> bool {
    let is_constant = <Expr as Setting>::parse(text).is_ok_and(|expr| Mentions::of(&expr).count() == 0);
    is_constant && evaluate_text(text).is_ok_and(|value| value.as_str().is_some())
}

pub(crate) fn format_type_error(expected_type: &str, text: &str) -> String {
    format!("expected {expected_type}, not `{text}`{}", get_comment_hint(text))
}

pub(crate) fn get_comment_hint(text: &str) -> &'static str {
    if text.contains(" #") { " (# starts a comment only at the start of a line)" } else { "" }
}
