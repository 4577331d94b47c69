//! Late expansion of `$(NAME)`, `$(NAME:default)` and `$FUNCTION(...)`.

use std::borrow::Cow;

use super::Scope;
use super::budget::STEPS_PER_REFERENCE;
use super::functions::Function;
use super::syntax::{
    check_value_size, format_unclosed_error, is_name, split_first_word, split_name_and_default, split_parenthesised,
};
use crate::{Error, Origin};

const MAX_DEPTH: usize = 64;
const MAX_REFERENCES: usize = 100_000;

/// Expands the macros in `text` and trims the result. Errors are located at `origin`.
pub fn expand<'t>(text: &'t str, origin: &Origin, scope: &dyn Scope) -> Result<Cow<'t, str>, Error> {
    if !text.contains('$') {
        return Ok(text.trim().into());
    }
    let mut expansion = Expansion::new(scope, Some(origin));
    expansion.expand_text(text).map(Cow::Owned).map_err(|message| origin.error(message))
}

/// The state of one value's expansion.
pub(super) struct Expansion<'a> {
    pub scope: &'a dyn Scope,
    /// Where undefined macros are reported. `None` in a condition, which may test for them.
    origin: Option<&'a Origin>,
    /// The definitions being expanded, outermost first.
    definition_stack: Vec<&'a str>,
    depth: usize,
    reference_count: usize,
}

impl<'a> Expansion<'a> {
    pub fn new(scope: &'a dyn Scope, origin: Option<&'a Origin>) -> Self {
        Self { scope, origin, definition_stack: Vec::new(), depth: 0, reference_count: 0 }
    }

    pub fn expand_text(&mut self, text: &str) -> Result<String, String> {
        let mut output = String::with_capacity(text.len());
        self.write(text, &mut output)?;
        Ok(if output.trim().len() == output.len() { output } else { output.trim().to_owned() })
    }

    /// Expands the macro that `argument` names, or returns `argument` if there is no such macro.
    pub fn expand_name_or_literal(&mut self, argument: &str) -> Result<String, String> {
        match self.scope.get_literal(argument, true) {
            Some(literal) => Ok(literal),
            None if self.scope.lookup(argument).is_some() => self.expand_reference(argument),
            None => Ok(argument.to_owned()),
        }
    }

    /// Expands `NAME` or `NAME:default`.
    pub fn expand_reference(&mut self, reference: &str) -> Result<String, String> {
        let (name, default) = split_name_and_default(reference);
        let mut output = String::new();
        self.write_macro(name, default, &mut output)?;
        Ok(output)
    }

    fn write(&mut self, mut text: &str, output: &mut String) -> Result<(), String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("macros nest more than {MAX_DEPTH} deep"));
        }
        self.scope.get_budget().charge_text(text)?;
        while let Some((before, after)) = text.split_once('$') {
            output.push_str(before);
            text = self.write_dollar(after, output)?;
        }
        output.push_str(text);
        self.depth -= 1;
        check_value_size(output)
    }

    /// Expands the construct after a `$`, and returns the remaining text. Other dollar signs, as in `$HOME`, are
    /// literal.
    fn write_dollar<'t>(&mut self, text: &'t str, output: &mut String) -> Result<&'t str, String> {
        self.reference_count += 1;
        if self.reference_count > MAX_REFERENCES {
            return Err(format!("a value uses macros more than {MAX_REFERENCES} times"));
        }
        self.scope.get_budget().charge_steps(STEPS_PER_REFERENCE)?;
        if let Some(rest) = text.strip_prefix('$') {
            output.push_str("$$");
            return Ok(rest);
        }
        let word = split_first_word(text).0;
        let call = &text[word.len()..];
        let function = Function::from_name(word).filter(|_| call.starts_with('('));
        if function.is_none() && !(word.is_empty() && starts_reference(call)) {
            output.push('$');
            return Ok(text);
        }
        let (contents, rest) = split_parenthesised(call).ok_or_else(|| format_unclosed_error(word))?;
        match function {
            Some(function) => {
                let arguments = self.expand_text(contents)?;
                let value =
                    function.call(&arguments, self).map_err(|message| format!("${word}({contents}): {message}"))?;
                self.scope.get_budget().charge_text(&value)?;
                self.scope.append_literal(&value, output)?;
            }
            None => self.write_reference(contents, output)?,
        }
        check_value_size(output).map(|()| rest)
    }

    fn write_reference(&mut self, contents: &str, output: &mut String) -> Result<(), String> {
        let (name, default) = split_name_and_default(contents);
        if is_name(name) {
            return self.write_macro(name, default, output);
        }
        let computed = self.expand_text(contents)?;
        let (name, default) = split_name_and_default(&computed);
        if is_name(name) {
            return self.write_macro(name, default, output);
        }
        output.extend(["$(", &computed, ")"]);
        Ok(())
    }

    fn write_macro(&mut self, name: &str, default: Option<&str>, output: &mut String) -> Result<(), String> {
        if name.eq_ignore_ascii_case("DOLLAR") {
            output.push('$');
            return Ok(());
        }
        if let Some(literal) =
            self.scope.get_literal(name, false).filter(|literal| !literal.is_empty() || default.is_none())
        {
            self.scope.get_budget().charge_text(&literal)?;
            return self.scope.append_literal(&literal, output);
        }
        match (self.scope.lookup(name), default) {
            (None | Some(""), Some(default)) => self.write(default, output)?,
            (Some(text), _) if text.contains('$') => self.write_definition(name, text, output)?,
            (Some(text), _) => {
                self.scope.get_budget().charge_text(text)?;
                output.push_str(text);
            }
            (None, None) => {
                if let Some(origin) = self.origin {
                    self.scope.record_undefined(name, origin);
                }
            }
        }
        Ok(())
    }

    fn write_definition(&mut self, name: &str, text: &'a str, output: &mut String) -> Result<(), String> {
        if self.definition_stack.iter().any(|active| std::ptr::eq(*active, text)) {
            return Err(format!("$({name}) is defined in terms of itself"));
        }
        self.definition_stack.push(text);
        self.write(text, output)?;
        self.definition_stack.pop();
        Ok(())
    }
}

/// Distinguishes `$(NAME)`, `$(NAME:...` and `$(A_$(B))` from a shell's `$(date +%s)`.
fn starts_reference(call: &str) -> bool {
    call.strip_prefix('(').is_some_and(|contents| {
        let name = split_first_word(contents).0;
        match contents[name.len()..].chars().next() {
            Some('$') => true,
            None | Some(')' | ':') => !name.is_empty(),
            Some(_) => false,
        }
    })
}
