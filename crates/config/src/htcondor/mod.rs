//! HTCondor's names that Kuntur does not implement. Each either has no effect or is unsupported. The tables also
//! generate the lists in the manual.

pub(crate) mod access_rules;
pub(crate) mod aliases;
mod attributes;
mod ignored_knobs;
mod submit_commands;
mod templates;
mod unsupported_knobs;

use std::sync::LazyLock;

pub use attributes::{MISSING_ATTRIBUTES, describe_missing_attribute};
pub use ignored_knobs::IGNORED_KNOBS;
pub use submit_commands::{IGNORED_COMMANDS, NO_MAIL_REASON, UNSUPPORTED_COMMANDS};
pub use templates::{IGNORED_TEMPLATES, UNSUPPORTED_TEMPLATES};
pub use unsupported_knobs::UNSUPPORTED_KNOBS;

use crate::Setting;
use crate::knobs::matches_pattern;

/// Names that share a class and a reason.
#[derive(Debug)]
pub struct NameGroup {
    /// Why the names have no effect or, if they are unsupported, their nearest equivalent.
    pub reason: &'static str,
    /// Separated by whitespace. `NAME=a|b` is an unsupported name that has no effect at the values `a` and `b`, which
    /// are written without whitespace.
    pub names: &'static str,
}

/// Creates a row of a table.
pub const fn name_group(reason: &'static str, names: &'static str) -> NameGroup {
    NameGroup { reason, names }
}

impl NameGroup {
    /// Iterates over the names and patterns, each with the values at which it has no effect.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.names.split_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "")))
    }
}

/// One name or pattern of the tables of knobs.
pub(crate) struct UnimplementedKnob {
    pub name: &'static str,
    pub reason: &'static str,
    pub is_pattern: bool,
    pub is_unsupported: bool,
    pub accepted_values: &'static str,
}

/// The names, and then the patterns. In each part those without effect come first.
static UNIMPLEMENTED_KNOBS: LazyLock<Vec<UnimplementedKnob>> = LazyLock::new(|| {
    let mut knobs = Vec::new();
    for (groups, is_unsupported) in [(IGNORED_KNOBS, false), (UNSUPPORTED_KNOBS, true)] {
        for group in groups {
            for (name, accepted_values) in group.iter() {
                let (reason, is_pattern) = (group.reason, name.contains('<'));
                knobs.push(UnimplementedKnob { name, reason, is_pattern, is_unsupported, accepted_values });
            }
        }
    }
    knobs.sort_by_key(|knob| knob.is_pattern);
    knobs
});

impl UnimplementedKnob {
    /// Returns the first entry that matches `name`. An implemented knob takes precedence over it.
    pub fn find(name: &str) -> Option<&'static Self> {
        UNIMPLEMENTED_KNOBS
            .iter()
            .find(|knob| knob.name.eq_ignore_ascii_case(name) || (knob.is_pattern && matches_pattern(knob.name, name)))
    }

    /// Iterates over the entries that are not patterns.
    pub fn iter_names() -> impl Iterator<Item = &'static str> {
        UNIMPLEMENTED_KNOBS.iter().take_while(|knob| !knob.is_pattern).map(|knob| knob.name)
    }
}

/// Returns whether the expanded `text` is one of the `|`-separated `accepted_values`, at which its name has no effect.
pub fn is_accepted_value(accepted_values: &str, text: &str) -> bool {
    let compact_text: String = text.split_whitespace().collect();
    accepted_values.split('|').any(|accepted| match accepted.parse::<bool>() {
        Ok(flag) => bool::parse(text) == Ok(flag),
        Err(_) => matches_pattern(accepted, &compact_text),
    })
}

/// Formats `groups` as a Markdown table with the two `headings`.
pub fn format_table(headings: [&str; 2], groups: &[NameGroup]) -> String {
    let format_entry = |(name, accepted_values): (&str, &str)| match accepted_values {
        "" => format!("`{name}`"),
        _ => format!("`{name}` (except `{}`)", accepted_values.replace('|', "`, `")),
    };
    let mut table = format!("| {} |\n|---|---|\n", headings.join(" | "));
    for group in groups {
        let names: Vec<_> = group.iter().map(format_entry).collect();
        table += &format!("| {} | {} |\n", names.join(", "), group.reason);
    }
    table
}
