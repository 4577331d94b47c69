//! The macro language. Configuration and submit files each supply a [`StatementHandler`]; [`read`] passes it the
//! statements of a file, and [`expand`] expands a definition on demand.

mod budget;
mod condition;
mod expand;
mod functions;
mod input;
mod lines;
mod reader;
mod syntax;
mod table;
mod templates;

use std::path::Path;

pub use budget::ExpansionBudget;
pub use condition::ConditionalStack;
pub use expand::expand;
pub use input::{read_command_output, read_file, read_text};
pub use lines::{NOT_UTF8_MESSAGE, Statement, Statements};
pub use reader::read;
pub use syntax::{is_name, split_list};
pub use table::{Definition, Macros};
pub use templates::iter_template_names;

use crate::{Error, Origin, Warning};

/// The maximum size of one expanded value.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// The macros, environment and file system that an expansion can read.
pub trait Scope {
    /// Returns the unexpanded text of a macro.
    fn lookup(&self, name: &str) -> Option<&str>;

    /// Returns the value of a name that refers to data, such as a job attribute, which is not expanded again. Macro
    /// functions pass `evaluated = true`.
    fn get_literal(&self, _name: &str, _evaluated: bool) -> Option<String> {
        None
    }

    /// Appends a literal or a function's result to `output`.
    fn append_literal(&self, text: &str, output: &mut String) -> Result<(), String> {
        output.push_str(text);
        Ok(())
    }

    /// Returns an environment variable, for `$ENV`.
    fn get_env_var(&self, name: &str) -> Option<String>;

    /// Returns a random number below `bound`, which is positive.
    fn draw_random(&self, bound: u64) -> u64;

    /// Returns the directory that relative paths are resolved against.
    fn get_base_directory(&self) -> &Path;

    /// Returns the base directory, or an error if this scope may not read files or run commands.
    fn get_accessible_directory(&self) -> Result<&Path, String> {
        Ok(self.get_base_directory())
    }

    /// Returns the budget that reading and expanding are charged to.
    fn get_budget(&self) -> &ExpansionBudget;

    /// Called for a reference to a macro that has neither a definition nor a default.
    fn record_undefined(&self, _name: &str, _origin: &Origin) {}
}

/// Receives the statements of a file.
pub trait StatementHandler: Scope {
    /// Records that a template reads the macro `name`, which a later line may still define.
    fn require_macro(&mut self, _name: String, _origin: &Origin) {}

    /// Handles an invalid statement. Reading continues with the next statement if this returns `Ok`.
    fn handle_error(&mut self, error: Error) -> Result<(), Error> {
        Err(error)
    }

    /// Handles `NAME = text`. Self references are not yet resolved; see [`Definition::resolve_self_references`].
    fn define(&mut self, definition: Definition) -> Result<(), Error>;

    /// Handles a `warning : text` statement.
    fn warn(&mut self, warning: Warning);

    /// Handles an HTCondor knob or template that has no effect.
    fn record_ignored(&mut self, name: &str, reason: &str, origin: &Origin) {
        self.warn(origin.warning(format!("{name} has no effect: {reason}")));
    }

    /// Handles a `queue` statement. A parenthesised list in `arguments` may span lines.
    fn handle_queue(&mut self, arguments: &str, origin: &Origin) -> Result<(), Error>;
}
