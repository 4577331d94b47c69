//! Converts one ad from and to JSON. An expression with no JSON equivalent is the string `"\/Expr(...)\/"`.

use std::io::{self, Write};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::limits::{MAX_HEIGHT, MAX_NESTING};
use crate::parse::{check_attribute_count, format_nesting_error};
use crate::{Ad, Expr, Name, Node, ParseError, Value};

pub(super) fn read(text: &str) -> Result<Ad, ParseError> {
    Document(text).parse_ad(text, 1)
}

/// The JSON text of one ad. Values are read raw, because only escaped slashes mark an expression.
struct Document<'t>(&'t str);

impl<'t> Document<'t> {
    fn parse_ad(&self, fragment: &'t str, depth: usize) -> Result<Ad, ParseError> {
        let attributes: IndexMap<Name, &RawValue> = self.decode(fragment)?;
        check_attribute_count(attributes.len()).map_err(|message| self.error(fragment, 0, message))?;
        attributes.into_iter().map(|(name, raw)| Ok((name, self.parse_expr(raw.get(), depth)?))).collect()
    }

    fn parse_expr(&self, fragment: &'t str, depth: usize) -> Result<Expr, ParseError> {
        let expr = match fragment.as_bytes().first() {
            Some(b'{' | b'[') if depth > MAX_NESTING => return Err(self.error(fragment, 0, format_nesting_error())),
            Some(b'{') => self.parse_ad(fragment, depth + 1)?.into(),
            Some(b'[') => {
                let members = self.decode::<Vec<&RawValue>>(fragment)?.into_iter();
                Expr::new(Node::List(
                    members.map(|raw| self.parse_expr(raw.get(), depth + 1)).collect::<Result<_, _>>()?,
                ))
            }
            Some(b'"') => self.parse_string(fragment)?,
            Some(b'n') => Value::Undefined.into(),
            _ => self.parse_embedded_expr(fragment, fragment)?,
        };
        if expr.height() > MAX_HEIGHT { Err(self.error(fragment, 0, format_nesting_error())) } else { Ok(expr) }
    }

    fn parse_string(&self, fragment: &'t str) -> Result<Expr, ParseError> {
        let text: String = self.decode(fragment)?;
        match text.strip_circumfix("/Expr(", ")/") {
            Some(source) if fragment.starts_with(r#""\/"#) && fragment.ends_with(r#"\/""#) => {
                self.parse_embedded_expr(fragment, source)
            }
            _ => Ok(text.into()),
        }
    }

    fn parse_embedded_expr(&self, fragment: &'t str, source: &str) -> Result<Expr, ParseError> {
        Expr::parse(source).map_err(|error| {
            self.error(fragment, 0, format!("at character {} of this expression: {}", error.column(), error.message()))
        })
    }

    fn decode<T: Deserialize<'t>>(&self, fragment: &'t str) -> Result<T, ParseError> {
        serde_json::from_str(fragment).map_err(|error| {
            let line_start: usize =
                fragment.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            self.error(fragment, line_start + error.column().saturating_sub(1), format!("not JSON: {cause}"))
        })
    }

    fn error(&self, fragment: &'t str, offset: usize, message: String) -> ParseError {
        ParseError::new(self.0, fragment.as_ptr().addr() - self.0.as_ptr().addr() + offset, message)
    }
}

/// Writes `ad` on one line if `indent` is `None`.
pub(super) fn write(out: &mut dyn Write, ad: &Ad, indent: Option<usize>) -> io::Result<()> {
    write_block(out, "{}", ad.iter().map(|(name, expr)| (Some(name), expr)), indent)
}

fn write_block<'e>(
    out: &mut dyn Write,
    brackets: &str,
    entries: impl Iterator<Item = (Option<&'e Name>, &'e Expr)>,
    indent: Option<usize>,
) -> io::Result<()> {
    let (opening, closing) = brackets.split_at(1);
    let inner_indent = indent.map(|indent| indent + 2);
    write!(out, "{opening}")?;
    for (index, (name, expr)) in entries.enumerate() {
        write!(out, "{}", if index > 0 { "," } else { "" })?;
        write_line_break(out, inner_indent)?;
        if let Some(name) = name {
            write!(out, "{}: ", serde_json::to_string(name)?)?;
        }
        write_expr(out, expr, inner_indent)?;
    }
    write_line_break(out, indent)?;
    write!(out, "{closing}")
}

fn write_line_break(out: &mut dyn Write, indent: Option<usize>) -> io::Result<()> {
    indent.map_or(Ok(()), |indent| write!(out, "\n{:indent$}", ""))
}

fn write_expr(out: &mut dyn Write, expr: &Expr, indent: Option<usize>) -> io::Result<()> {
    if let Some(text) = expr.as_literal().and_then(Value::as_str) {
        return Ok(serde_json::to_writer(out, text)?);
    }
    match (expr.as_literal(), expr.node()) {
        (Some(Value::Undefined), _) => write!(out, "null"),
        (Some(Value::Bool(_) | Value::Int(_)), _) => write!(out, "{expr}"),
        (Some(Value::Real(real)), _) if real.is_finite() => write!(out, "{expr}"),
        (_, Some(Node::List(members))) => write_block(out, "[]", members.iter().map(|member| (None, member)), indent),
        (_, Some(Node::Ad(ad))) => write(out, ad, indent),
        _ => {
            let quoted = serde_json::to_string(expr)?;
            write!(out, r#""\/Expr({})\/""#, &quoted[1..quoted.len() - 1])
        }
    }
}
