//! The parser. Simple literals and cached inputs bypass the grammar.

mod error;
mod interning;
mod literal;
mod tree;

use std::cell::RefCell;
use std::str::FromStr;
use std::thread::LocalKey;

use pest::Parser;
use pest::iterators::Pairs;

pub use self::error::ParseError;
pub(crate) use self::error::{check_attribute_count, check_name, format_nesting_error, format_size_error};
use self::grammar::{Grammar, Rule};
use self::tree::Builder;
use crate::cache::Cache;
use crate::limits::MAX_SOURCE_BYTES;
use crate::{Ad, Expr, Name, Node};

mod grammar {
    #[derive(pest_derive::Parser)]
    #[grammar = "parse/grammar.pest"]
    pub(super) struct Grammar;
}

type ExprCache = RefCell<Cache<Expr>>;

thread_local! {
    static NEW_FORM_CACHE: ExprCache = const { RefCell::new(Cache::new(1 << 20)) };
    static LONG_FORM_CACHE: ExprCache = const { RefCell::new(Cache::new(1 << 20)) };
}

impl Expr {
    /// Parses an expression whose strings have C's escapes.
    ///
    /// ```
    /// # use kuntur_classad::Expr;
    /// let error = Expr::parse("Cpus >= * 2").unwrap_err();
    /// assert_eq!(error.to_string(), "line 1, column 9: expected a value\n  Cpus >= * 2\n          ^");
    /// ```
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        parse_cached(&NEW_FORM_CACHE, text, Rule::new_expression)
    }

    /// Parses an expression as long-form ads, configuration and submit files write it: a backslash is itself, except
    /// that `\"` is a quote unless that quote ends the text.
    ///
    /// ```
    /// # use kuntur_classad::Expr;
    /// assert_eq!(Expr::parse_long(r#""C:\new\""#), Ok(Expr::from(r"C:\new\")));
    /// ```
    pub fn parse_long(text: &str) -> Result<Self, ParseError> {
        parse_cached(&LONG_FORM_CACHE, text, Rule::long_expression)
    }
}

impl FromStr for Expr {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text)
    }
}

/// Parses one `name = expression` line of the long form. It is faster if the line defines `expected_name`.
pub(crate) fn parse_long_attribute(line: &str, expected_name: Option<&Name>) -> Result<(Name, Expr), ParseError> {
    if let Some(name) = expected_name.filter(|name| name.is_plain())
        && let Some(text) = line.strip_prefix(name.as_str()).and_then(|rest| rest.strip_prefix(" = "))
        && let Ok(expr) = Expr::parse_long(text.trim_ascii())
    {
        return Ok((name.clone(), expr));
    }
    if let Some((name, text)) = line.split_once('=')
        && is_plain_name(name.trim_ascii())
        && let Ok(expr) = Expr::parse_long(text.trim_ascii())
        && let Ok(name) = check_name(name.trim_ascii())
    {
        return Ok((name, expr));
    }
    Builder::new(line).parse_attribute(&mut tokenize(line, Rule::long_attribute)?)
}

/// Parses one ad in the new form.
pub(crate) fn parse_new_ad(text: &str) -> Result<Ad, ParseError> {
    match Builder::for_ad(text).next_expr(&mut tokenize(text, Rule::new_expression)?)?.node() {
        Some(Node::Ad(ad)) => Ok(ad.clone()),
        _ => Err(ParseError::new(text, 0, "expected an ad")),
    }
}

/// Returns true if `text` is a valid attribute name without quotes.
pub(crate) fn is_plain_name(text: &str) -> bool {
    const KEYWORDS: [&str; 6] = ["true", "false", "undefined", "error", "is", "isnt"];
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !KEYWORDS.iter().any(|keyword| text.eq_ignore_ascii_case(keyword))
}

fn parse_cached(cache: &'static LocalKey<ExprCache>, text: &str, rule: Rule) -> Result<Expr, ParseError> {
    check_size(text)?;
    if let Some(value) = literal::parse_simple(text) {
        return Ok(Expr::Literal(value));
    }
    if let Some(expr) = cache.with_borrow(|cache| cache.get(text.as_bytes()).cloned()) {
        return Ok(expr);
    }
    let expr = Builder::new(text).next_expr(&mut tokenize(text, rule)?)?;
    cache.with_borrow_mut(|cache| cache.insert(text.as_bytes(), expr.clone(), 0));
    Ok(expr)
}

fn tokenize(text: &str, rule: Rule) -> Result<Pairs<'_, Rule>, ParseError> {
    check_size(text)?;
    Grammar::parse(rule, text).map_err(|error| ParseError::from_pest(text, &error))
}

fn check_size(text: &str) -> Result<(), ParseError> {
    if text.len() > MAX_SOURCE_BYTES { Err(ParseError::new(text, 0, format_size_error())) } else { Ok(()) }
}
