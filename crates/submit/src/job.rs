//! The context in which a rule runs for one job: the commands that it reads and the attributes that it sets.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use kuntur_classad::{Expr, Name};
use kuntur_config::macros::expand;
use kuntur_config::{Error, Origin, Warning};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::command_value::CommandValue;
use crate::commands::Command;
use crate::extensions::GANG_COMMANDS;
use crate::rules::{Amount, RequirementsKey};
use crate::variables::Variables;

pub type Attributes = Vec<(Name, Expr)>;

pub struct JobBuilder<'a> {
    pub variables: &'a Variables<'a>,
    pub options: &'a Options<'a>,
    /// The location of the queue statement.
    pub origin: &'a Origin,
    /// Whether this is that statement's first job.
    pub is_first: bool,
    /// The names of the custom resources that the file requests.
    pub resources: &'a [String],
    pub cache: &'a mut RuleCache,
    pub attributes: &'a mut Attributes,
}

/// Results and warnings that rules keep from one job to the next.
#[derive(Default)]
pub struct RuleCache {
    pub default_requests: FxHashMap<&'static str, Amount>,
    /// Each directory as it was written, with its `initialdir`.
    pub checked_directories: FxHashSet<(Option<String>, String)>,
    pub requirements: FxHashMap<RequirementsKey, Expr>,
    /// Each executable, with whether it is always transferred.
    pub checked_executables: FxHashSet<(PathBuf, bool)>,
    /// The size of each executable in bytes, by its name in the file.
    pub executable_sizes: FxHashMap<String, u64>,
    /// The size of each input in bytes. A `PathBuf` key would not distinguish `a` from `a/`.
    pub input_sizes: FxHashMap<OsString, u64>,
    /// The last value of `getenv`, and its `InheritedEnvironment` if jobs can share one.
    pub inherited_environment: Option<(String, Option<Expr>)>,
    /// The first warning for each line and command.
    pub warnings: BTreeMap<(Origin, String), Warning>,
}

impl<'a> JobBuilder<'a> {
    pub fn get_value(&self, command: Command) -> Result<Option<CommandValue<'a>>, Error> {
        let mut spellings = command.iter().filter(|spelling| {
            !self.variables.shadowed_commands.contains(spelling) || GANG_COMMANDS.contains(&command)
        });
        let value = spellings.find_map(|spelling| self.get_value_by_name(spelling).transpose()).transpose()?;
        Ok(value.or_else(|| self.variables.defaults.find_command_value(command)))
    }

    /// Returns the value of a variable that has the name of `command`.
    pub fn get_shadowing_variable(&self, command: Command) -> Result<Option<CommandValue<'a>>, Error> {
        let mut spellings = command.iter().filter(|spelling| self.variables.shadowed_commands.contains(spelling));
        spellings.find_map(|spelling| self.get_value_by_name(spelling).transpose()).transpose()
    }

    pub fn warn_of_shadowed_command(&mut self, variable: &CommandValue<'_>) {
        let message =
            "this is a variable and not a command, because the file refers to it; to have both, rename the variable";
        self.warn(variable, message);
    }

    pub fn get_value_by_name(&self, name: &str) -> Result<Option<CommandValue<'a>>, Error> {
        let Some(definition) = self.variables.get_definition(name) else { return Ok(None) };
        let text = expand(&definition.text, &definition.origin, self.variables)?;
        let value = CommandValue { name: &definition.name, text, origin: &definition.origin };
        if value.text.contains('\0') {
            return Err(value.error("the value contains a NUL character"));
        }
        self.variables.record_value_size(&value.text).map_err(|message| value.error(message))?;
        Ok(Some(value).filter(|value| !value.text.is_empty()))
    }

    pub fn get_bool(&self, command: Command) -> Result<Option<bool>, Error> {
        self.parse_value(command, CommandValue::parse)
    }

    pub fn parse_value<T>(
        &self,
        command: Command,
        parse: impl Fn(&CommandValue<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get_value(command)?.as_ref().map(parse).transpose()
    }

    /// Returns the element of `choices` that `command` selects. The first is the default.
    pub fn get_choice(&self, command: Command, choices: &[&'static str]) -> Result<&'static str, Error> {
        let Some(value) = self.get_value(command)? else { return Ok(choices[0]) };
        let chosen = choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(value.strip_quotes()));
        chosen.ok_or_else(|| value.unsupported_error(&choices.join(" or ")))
    }

    /// For each pair whose command has a value, parses the value and sets the attribute.
    pub fn set_from_commands<T: Into<Expr>>(
        &mut self,
        pairs: &[(Command, impl Into<Name> + Copy)],
        parse: impl Fn(&CommandValue<'a>) -> Result<T, Error>,
    ) -> Result<(), Error> {
        for (command, attribute) in pairs {
            self.set_if_some(*attribute, self.parse_value(command, &parse)?);
        }
        Ok(())
    }

    pub fn warn(&mut self, value: &CommandValue<'_>, message: impl Display) {
        let warning = || value.origin.warning(format!("{}: {message}", value.name));
        self.cache.warnings.entry((value.origin.clone(), value.name.to_owned())).or_insert_with(warning);
    }

    pub fn set(&mut self, name: impl Into<Name>, value: impl Into<Expr>) {
        self.attributes.push((name.into(), value.into()));
    }

    pub fn set_if_some(&mut self, name: impl Into<Name>, value: Option<impl Into<Expr>>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }
}
