//! The table of supported knobs: the source of defaults, validation and `docs/admins/configuration.md`.

mod aliases;
mod dagman;
mod negotiator;
mod pool;
mod schedd;
mod startd;
mod submit;

use std::fmt;

use kuntur_classad::Expr;
pub use negotiator::MAX_PRIORITY_FACTOR;

use crate::Setting;
use crate::htcondor::UnimplementedKnob;
use crate::macros::split_list;
use crate::setting::{get_comment_hint, is_constant_string};

/// The knobs, grouped by their heading in `docs/admins/configuration.md`.
pub const SECTIONS: &[(&str, &[Knob])] = &[
    ("Pool", pool::KNOBS),
    ("Negotiator", negotiator::KNOBS),
    ("Schedd", schedd::KNOBS),
    ("Startd", startd::KNOBS),
    ("Submit", submit::KNOBS),
    ("Workflows", dagman::KNOBS),
    ("HTCondor's aliases", aliases::KNOBS),
];

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Knob {
    /// A name, or a pattern in which `<n>` matches a number and any other `<word>` matches a name.
    pub name: &'static str,
    pub value_type: ValueType,
    /// Macro text; empty if there is none.
    pub default: &'static str,
    pub description: &'static str,
    /// Whether a change needs a restart. Other knobs are reloaded by `kuntur reconfig`.
    pub needs_restart: bool,
}

/// The type of a knob's value. Ranges are inclusive.
#[derive(Clone, Copy, Debug)]
pub enum ValueType {
    Boolean,
    Integer(i64, i64),
    Number(f64, f64),
    /// At least this many seconds, and at most about thirty years. Fractions are allowed.
    Seconds(f64),
    /// An expression that evaluates to a number or a boolean.
    Expression,
    StringExpression,
    Text,
    List,
    /// Text in which quotes are significant.
    Arguments,
    /// Commands whose macros are expanded for each job, and which the schedd checks.
    Transform,
}

/// Returns whether `name` is a job transform, which can be expanded only for a job.
pub fn is_transform(name: &str) -> bool {
    find_knob(name).is_some_and(|knob| matches!(knob.value_type, ValueType::Transform))
}

/// Returns whether `name` is a negotiator knob that a reconfig reloads.
pub fn is_negotiator_policy(name: &str) -> bool {
    find_knob(name).is_some_and(|knob| {
        !knob.needs_restart && negotiator::KNOBS.iter().any(|negotiator_knob| negotiator_knob.name == knob.name)
    })
}

const MAX_SECONDS: f64 = 1e9;

const fn reloadable_knob(
    name: &'static str,
    value_type: ValueType,
    default: &'static str,
    description: &'static str,
) -> Knob {
    Knob { name, value_type, default, description, needs_restart: false }
}

const fn startup_knob(
    name: &'static str,
    value_type: ValueType,
    default: &'static str,
    description: &'static str,
) -> Knob {
    Knob { name, value_type, default, description, needs_restart: true }
}

/// Iterates over all knobs.
pub fn iter() -> impl Iterator<Item = &'static Knob> {
    SECTIONS.iter().flat_map(|(_, knobs)| *knobs)
}

/// Returns the knob called `name`, or else the first pattern that matches `name`.
pub fn find_knob(name: &str) -> Option<&'static Knob> {
    iter()
        .find(|knob| knob.name.eq_ignore_ascii_case(name))
        .or_else(|| iter().find(|knob| matches_pattern(knob.name, name)).filter(|_| !is_listed_as_unimplemented(name)))
}

/// Returns whether `name` is an HTCondor knob such as `GROUP_QUOTA_ROUND_ROBIN_RATE`, which no pattern may match.
pub(crate) fn is_listed_as_unimplemented(name: &str) -> bool {
    UnimplementedKnob::iter_names().any(|listed| listed.eq_ignore_ascii_case(name))
}

pub(crate) fn get_default(name: &str) -> Option<&'static str> {
    find_knob(name).map(|knob| knob.default).filter(|default| !default.is_empty())
}

pub(crate) fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((head, (placeholder, tail))) =
        pattern.split_once('<').and_then(|(head, rest)| Some((head, rest.split_once('>')?)))
    else {
        return pattern.eq_ignore_ascii_case(name);
    };
    name.split_at_checked(head.len()).is_some_and(|(start, rest)| {
        let is_allowed_byte = |c: &u8| if placeholder == "n" { c.is_ascii_digit() } else { c.is_ascii() };
        start.eq_ignore_ascii_case(head)
            && (1..=rest.bytes().take_while(is_allowed_byte).count()).any(|end| matches_pattern(tail, &rest[end..]))
    })
}

impl Knob {
    /// Returns whether the name has a placeholder.
    pub fn is_pattern(&self) -> bool {
        self.name.contains('<')
    }
}

impl ValueType {
    /// Checks a knob's expanded `text` against the type and its range.
    pub fn validate(self, text: &str) -> Result<(), String> {
        let is_in_range = match self {
            Self::Boolean => bool::parse(text).map(|_| true)?,
            Self::Integer(min, max) => (min..=max).contains(&i64::parse(text)?),
            Self::Number(min, max) => (min..=max).contains(&f64::parse(text)?),
            Self::Seconds(min) => (min..=MAX_SECONDS).contains(&f64::parse(text)?),
            Self::Expression if is_constant_string(text) => {
                return Err(format!("expected a number or a boolean, not the string {text}"));
            }
            Self::Expression | Self::StringExpression => <Expr as Setting>::parse(text).map(|_| true)?,
            // HTCondor would include the comment in the value, which is never intended.
            Self::Text | Self::List | Self::Arguments if text.contains(" # ") => {
                return Err(format!("`{text}` has a comment{}", get_comment_hint(text)));
            }
            // It would include quotes too.
            Self::Text | Self::List if split_list(text).any(|item| item.starts_with(['"', '\''])) => {
                return Err(format!("`{text}` has quotes, which would be part of the value; remove them"));
            }
            Self::Text | Self::List | Self::Arguments | Self::Transform => true,
        };
        is_in_range.ok_or_else(|| format!("`{text}` is out of range ({self})"))
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Boolean => f.write_str("boolean"),
            Self::Integer(min, i64::MAX) => write!(f, "integer, at least {min}"),
            Self::Integer(min, max) => write!(f, "integer, {min} to {max}"),
            Self::Number(min, f64::MAX) => write!(f, "number, at least {min}"),
            Self::Number(min, max) => write!(f, "number, {min} to {max}"),
            Self::Seconds(min) => write!(f, "seconds, {min} to {MAX_SECONDS:e}"),
            Self::Expression => f.write_str("expression"),
            Self::StringExpression => f.write_str("string expression"),
            Self::Text => f.write_str("text"),
            Self::Arguments => f.write_str("arguments"),
            Self::List => f.write_str("list"),
            Self::Transform => f.write_str("transform"),
        }
    }
}
