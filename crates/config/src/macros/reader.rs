//! Executes the statements of a file, in order.

use super::budget::STEPS_PER_STATEMENT;
use super::condition::ConditionalStack;
use super::lines::{Statement, Statements};
use super::templates::TemplateInstance;
use super::{Definition, StatementHandler, expand, read_command_output, read_file, templates};
use crate::{Error, Origin};

const MAX_INCLUDE_DEPTH: usize = 20;
const MAX_INCLUDES: usize = 10_000;
const MAX_WARNING_CHARS: usize = 2000;

/// Reads `text`, which came from `origin`, and all that it includes.
pub fn read(text: &str, origin: &Origin, handler: &mut dyn StatementHandler) -> Result<(), Error> {
    Reader { handler, depth: 0, include_count: 0 }.read(text, origin)
}

struct Reader<'a> {
    handler: &'a mut dyn StatementHandler,
    depth: usize,
    include_count: usize,
}

impl Reader<'_> {
    fn read(&mut self, text: &str, source: &Origin) -> Result<(), Error> {
        let mut conditionals = ConditionalStack::default();
        for statement in Statements::new(text, source) {
            let (origin, statement) = statement?;
            self.handler.get_budget().charge_steps(STEPS_PER_STATEMENT).map_err(|message| origin.error(message))?;
            let result = match statement {
                Statement::Keyword { word, rest } if matches!(&*word, "if" | "elif" | "else" | "endif") => {
                    Ok(conditionals
                        .handle_keyword(&word, &rest, &origin, self.handler)
                        .map_err(|message| origin.error(message))?)
                }
                _ if !conditionals.is_active() => Ok(()),
                Statement::Keyword { word, rest } => self.handle_keyword(&word, &rest, &origin),
                Statement::Assign { name, text } => self.handler.define(Definition { name, text, origin }),
            };
            result.or_else(|error| self.handler.handle_error(error))?;
        }
        conditionals.finish()
    }

    fn handle_keyword(&mut self, word: &str, rest: &str, origin: &Origin) -> Result<(), Error> {
        let (options, argument) = match (word, rest.split_once(':')) {
            ("queue", _) => return self.handler.handle_queue(rest, origin),
            ("include" | "use" | "error" | "warning", Some((options, argument))) => (options.trim(), argument),
            ("include" | "use" | "error" | "warning", None) => {
                return Err(origin.error(format!("{word} needs a colon")));
            }
            ("", _) => return Err(origin.error("expected NAME = value")),
            _ => return Err(origin.error(format!("expected = after {word}"))),
        };
        let argument = expand(argument, origin, self.handler)?;
        match word {
            "include" => self.handle_include(options, &argument, origin),
            "use" => self.use_templates(options, &argument, origin),
            "error" => Err(origin.error(argument)),
            _ => {
                self.handler.warn(origin.warning(format!("{argument:.MAX_WARNING_CHARS$}")));
                Ok(())
            }
        }
    }

    fn handle_include(&mut self, options: &str, source: &str, origin: &Origin) -> Result<(), Error> {
        let mut is_optional = false;
        let mut command = source.strip_suffix('|');
        for option in options.to_ascii_lowercase().split_whitespace() {
            match option {
                "ifexist" => is_optional = true,
                "command" => command = command.or(Some(source)),
                _ => return Err(origin.error(format!("include {option} is not supported; use ifexist or command"))),
            }
        }
        let directory =
            self.handler.get_accessible_directory().map_err(|message| origin.error(format!("include: {message}")))?;
        let (text, name) = match command {
            Some(command) => (read_command_output(command, directory), format!("the output of `{}`", command.trim())),
            None if is_optional && matches!(directory.join(source).try_exists(), Ok(false)) => return Ok(()),
            None => (read_file(&directory.join(source)), directory.join(source).display().to_string()),
        };
        self.read_nested(&text.map_err(|message| origin.error(message))?, &Origin::new(&name), origin)
    }

    fn use_templates(&mut self, category: &str, calls: &str, origin: &Origin) -> Result<(), Error> {
        let instances = templates::instantiate(category, calls).map_err(|message| origin.error(message))?;
        for instance in instances {
            match instance {
                TemplateInstance::Text { text, required_macro } => {
                    if let Some(name) = required_macro {
                        self.handler.require_macro(name, origin);
                    }
                    self.read_nested(&text, origin, origin)?;
                }
                TemplateInstance::Ignored { name, reason } => self.handler.record_ignored(name, reason, origin),
            }
        }
        Ok(())
    }

    fn read_nested(&mut self, text: &str, source: &Origin, referrer: &Origin) -> Result<(), Error> {
        self.include_count += 1;
        if self.depth == MAX_INCLUDE_DEPTH {
            return Err(referrer
                .error(format!("includes nest more than {MAX_INCLUDE_DEPTH} deep; does a file include itself?")));
        } else if self.include_count > MAX_INCLUDES {
            return Err(referrer.error(format!("there are more than {MAX_INCLUDES} includes")));
        }
        self.handler.get_budget().charge_text(text).map_err(|message| referrer.error(message))?;
        self.depth += 1;
        let result = self.read(text, source);
        self.depth -= 1;
        result
    }
}
