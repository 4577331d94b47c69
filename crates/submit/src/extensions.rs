//! Distinguishes Kuntur's own submit commands from variables of the same name.
//!
//! HTCondor lacks these commands, so a file written for it can have `affinity = cosine` and `arguments = $(affinity)`.
//! A name that the file refers to, other than in one of these commands, is a variable and not a command.

use std::cell::Cell;

use kuntur_config::macros::Definition;

use crate::commands::{self, Command};

const PLACEMENT_COMMANDS: [Command; 4] =
    [commands::LABELS, commands::AFFINITY, commands::ANTI_AFFINITY, commands::SPREAD];
/// These are variables only outside the parallel universe, because a gang passes them on to its launcher, as in
/// `arguments = --nnodes=$(min_machine_count):$(machine_count)`.
pub const GANG_COMMANDS: [Command; 5] = [
    commands::MIN_MACHINE_COUNT,
    commands::ALLOCATION_RULE,
    commands::ON_MEMBER_LOSS,
    commands::REPLACEMENT_TIMEOUT,
    commands::PARALLEL_SHUTDOWN_POLICY,
];
pub const OTHER_COMMANDS: [Command; 5] = [
    commands::PRIORITY_CLASS,
    commands::NEVER_PREEMPTS,
    commands::MOVABLE,
    commands::DISRUPTION_BUDGET,
    commands::DISRUPTION_MIN_RUNNING,
];

/// The commands that the file has used as variables so far, with one bit for each spelling.
#[derive(Default)]
pub struct ShadowedCommands(Cell<u32>);

impl ShadowedCommands {
    pub fn contains(&self, name: &str) -> bool {
        self.0.get() != 0 && self.0.get() & get_bit(name) != 0
    }

    pub fn record_reference(&self, name: &str) {
        self.0.update(|bits| bits | get_bit(name));
    }

    /// Records each `$(name)` and `$FUNCTION(name, ...)` in the value of `definition`.
    pub fn record_references_in(&self, definition: &Definition) {
        let text = &definition.text;
        // `$$(name)` is an attribute of the slot.
        for (index, _) in text.match_indices('$').filter(|(index, _)| !text[..*index].ends_with('$')) {
            let call = &text[index + 1..];
            if let Some(arguments) = call.trim_start_matches(|c: char| c.is_ascii_alphabetic()).strip_prefix('(')
                && !call.starts_with("ENV(")
                && get_bit(&definition.name) == 0
            {
                let mut words = arguments.trim_start().split(|c: char| !(c.is_alphanumeric() || "_.".contains(c)));
                self.record_reference(words.next().unwrap_or_default());
            }
        }
    }
}

/// Returns 0 unless `name` is one of Kuntur's own commands.
fn get_bit(name: &str) -> u32 {
    let mut spellings = PLACEMENT_COMMANDS.into_iter().chain(GANG_COMMANDS).chain(OTHER_COMMANDS).flatten();
    spellings.position(|spelling| spelling.eq_ignore_ascii_case(name)).map_or(0, |index| 1 << index)
}
