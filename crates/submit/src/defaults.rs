//! The default attributes that the pool's `SUBMIT_ATTRS` and `SUBMIT_EXPRS` give to every job.

use kuntur_classad::{Ad, Expr};
use kuntur_config::macros::Definition;
use kuntur_config::{Config, Warning};

use crate::command_value::CommandValue;
use crate::commands::{self, Command};

#[derive(Default)]
pub struct JobDefaults {
    /// The attributes that are also spellings of commands, such as `RequestMemory`. They replace the built-in defaults
    /// of those commands.
    commands: Vec<Definition>,
    pub attributes: Ad,
    pub warnings: Vec<Warning>,
}

impl JobDefaults {
    /// Skips a listed macro that has no value, and warns of one that is not an expression.
    pub fn from_config(config: &Config) -> JobDefaults {
        let mut defaults = JobDefaults::default();
        for item in ["SUBMIT_ATTRS", "SUBMIT_EXPRS"].into_iter().flat_map(|knob| config.get_list(knob)) {
            let name = item.trim_prefix('+').trim_prefix("MY.");
            let Some(text) = config.get_text(name) else { continue };
            let origin = config.get_origin(name);
            match config.get_required::<Expr>(name) {
                Ok(_) if is_attribute_command(name) => {
                    defaults.commands.push(Definition { name: name.to_owned(), text, origin })
                }
                Ok(expr) => defaults.attributes.set(name, expr),
                Err(_) => defaults.warnings.push(origin.warning(format!(
                    "{name} is listed in the pool's SUBMIT_ATTRS, but is skipped because it is not an expression"
                ))),
            }
        }
        defaults
    }

    pub fn find_command_value(&self, command: Command) -> Option<CommandValue<'_>> {
        let is_spelling = |name: &str| command.iter().any(|spelling| spelling.eq_ignore_ascii_case(name));
        let Definition { name, text, origin } = self.commands.iter().find(|default| is_spelling(&default.name))?;
        Some(CommandValue { name, text: text.into(), origin })
    }
}

/// Returns whether the attribute `name` is a spelling of a command that sets it, and that has a built-in default.
fn is_attribute_command(name: &str) -> bool {
    let commands = [
        commands::REQUEST_CPUS,
        commands::REQUEST_MEMORY,
        commands::REQUEST_DISK,
        commands::REQUEST_GPUS,
        commands::REQUIREMENTS,
        commands::RANK,
        commands::PRIORITY,
        commands::JOB_LEASE_DURATION,
        commands::SHOULD_TRANSFER_FILES,
        commands::WHEN_TO_TRANSFER_OUTPUT,
    ];
    commands.into_iter().flatten().any(|spelling| spelling.eq_ignore_ascii_case(name))
}
