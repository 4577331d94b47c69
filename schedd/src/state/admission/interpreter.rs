//! Executes the lines of one transform on one job.

use std::collections::BTreeMap;
use std::path::Path;

use kuntur_classad::{Ad, Context, Expr, Name, Node, Side, Value};
use kuntur_config::macros::{ConditionalStack, Definition, ExpansionBudget, Macros, Scope, expand};
use kuntur_config::{Config, Origin, Setting};
use kuntur_model::attr;

use super::draft::JobDraft;
use super::substitution;
use super::transform::{Command, TransformLine};
use crate::state::job::expansion;

pub(super) struct TransformInterpreter<'a, 'd> {
    draft: &'a mut JobDraft<'d>,
    config: &'a Config,
    origin: &'a Origin,
    branches: ConditionalStack,
    macros: Macros,
    /// What `EVALMACRO` has set, by lower-case name.
    evaluated_macros: BTreeMap<String, String>,
    /// During validation, this replaces every value that would come from a job.
    placeholder: Option<&'a str>,
}

impl<'a, 'd> TransformInterpreter<'a, 'd> {
    pub fn new(draft: &'a mut JobDraft<'d>, config: &'a Config, origin: &'a Origin) -> Self {
        TransformInterpreter {
            draft,
            config,
            origin,
            branches: Default::default(),
            macros: Default::default(),
            evaluated_macros: BTreeMap::new(),
            placeholder: None,
        }
    }

    /// Executes every line regardless of conditions, with `placeholder` for the job's values.
    pub fn validate_transform(self, lines: &[TransformLine], placeholder: &'a str) -> Result<(), String> {
        TransformInterpreter { placeholder: Some(placeholder), ..self }.execute(lines)
    }

    pub fn execute(mut self, lines: &[TransformLine]) -> Result<(), String> {
        for line in lines {
            let is_applicable = self.execute_line(line).map_err(|error| format!("in `{}`: {error}", line.text))?;
            if !is_applicable && self.placeholder.is_none() {
                return Ok(());
            }
        }
        self.branches.finish().map_err(|error| error.message)
    }

    /// Returns false if the transform's `REQUIREMENTS` exclude this job.
    fn execute_line(
        &mut self,
        TransformLine { command, subject, argument, .. }: &TransformLine,
    ) -> Result<bool, String> {
        match command {
            Command::Branch => {
                let mut branches = std::mem::take(&mut self.branches);
                branches.handle_keyword(subject, argument, self.origin, self)?;
                self.branches = branches;
            }
            _ if !self.branches.is_active() && self.placeholder.is_none() => {}
            Command::Requirements => return Ok(self.evaluate_text(argument)?.holds()),
            Command::Define => self.define_macro(subject, argument)?,
            Command::EvalMacro => {
                let text = substitution::to_substitution_text(&self.evaluate_text(argument)?.into());
                self.evaluated_macros
                    .insert(subject.to_ascii_lowercase(), self.placeholder.map_or(text, str::to_owned));
            }
            Command::Set | Command::Default | Command::EvalSet => self.set_attribute(*command, subject, argument)?,
            Command::Copy | Command::Rename | Command::Delete => {
                self.copy_rename_or_delete(*command, subject, argument)?
            }
        }
        Ok(true)
    }

    fn define_macro(&mut self, name: &str, text: &str) -> Result<(), String> {
        let mut definition = Definition { name: name.into(), text: text.into(), origin: self.origin.clone() };
        // An `EVALMACRO` result must not be expanded again, so it gets an alias for `x = $(x) more` to refer to.
        let previous_reference = self.evaluated_macros.remove(&name.to_ascii_lowercase()).map(|value| {
            let alias = format!("{}.{}", name.to_ascii_lowercase(), self.evaluated_macros.len());
            self.evaluated_macros.insert(alias.clone(), value);
            format!("$({alias})")
        });
        let previous = || previous_reference.clone().or_else(|| self.lookup(name).map(str::to_owned));
        definition.resolve_self_references(name, previous).map_err(|error| error.message)?;
        self.macros.insert(definition);
        Ok(())
    }

    fn set_attribute(&mut self, command: Command, subject: &str, text: &str) -> Result<(), String> {
        let name = parse_writable_name(&self.expand_macros(subject)?)?;
        let value = match command {
            Command::Default if self.placeholder.is_none() && self.draft.get(&name).is_some() => return Ok(()),
            Command::EvalSet => self.evaluate_text(text)?.into(),
            _ => self.parse_expr(text)?,
        };
        self.draft.set_or_remove(&name, Some(value));
        Ok(())
    }

    fn copy_rename_or_delete(&mut self, command: Command, subject: &str, target: &str) -> Result<(), String> {
        let subject = self.expand_macros(subject)?;
        let target = self.expand_macros(target)?;
        if target.is_empty() && command != Command::Delete {
            return Err("the new attribute name is missing".into());
        }
        let pairs = match subject.strip_prefix('/') {
            Some(pattern) => self.find_matching_attributes(pattern, &target)?,
            None if command == Command::Copy => vec![(parse_attribute_name(&subject)?, target)],
            None => vec![(parse_writable_name(&subject)?, target)],
        };
        for (old_name, new_name) in pairs {
            let new_name = (command != Command::Delete).then(|| parse_writable_name(&new_name)).transpose()?;
            let value = new_name.as_ref().and_then(|_| self.draft.get(&old_name).cloned());
            if command != Command::Copy && !is_reserved(&old_name) {
                self.draft.set_or_remove(&old_name, None);
            }
            if let Some(new_name) = new_name.filter(|_| value.is_some()) {
                self.draft.set_or_remove(&new_name, value);
            }
        }
        Ok(())
    }

    /// Returns each attribute whose name matches `pattern`, with `target` after substitution of the capture groups.
    fn find_matching_attributes(&mut self, pattern: &str, target: &str) -> Result<Vec<(Name, String)>, String> {
        let pattern = pattern.strip_suffix('/').ok_or("a pattern must end with / and have no whitespace or options")?;
        let bindings = Ad::new().with("Pattern", pattern).with("New", target);
        let budget = self.draft.budget;
        let expr = Expr::parse(r#"regexp(Pattern, Old, "i") ? regexps(Pattern, Old, New, "i") : undefined"#);
        let expr = expr.expect("the expression is valid");
        let substitute_name = |old_name: &Name| match super::evaluate_within_budget(
            Context::new(&bindings.clone().with("Old", old_name.as_str())),
            &expr,
            budget,
        )? {
            Value::Error => {
                Err(format!("/{pattern}/ is not a valid regular expression, or lacks a referenced capture group"))
            }
            new => Ok(new.as_str().map(str::to_owned)),
        };
        substitute_name(&attr::OWNER)?;
        let to_name_pair = |old_name: Name| substitute_name(&old_name).map(|new| Some((old_name, new?))).transpose();
        self.draft.list_names().into_iter().filter_map(to_name_pair).collect()
    }

    fn expand_macros(&self, text: &str) -> Result<String, String> {
        expand(text, self.origin, self).map(Into::into).map_err(|error| error.message)
    }

    fn parse_expr(&self, text: &str) -> Result<Expr, String> {
        <Expr as Setting>::parse(&self.expand_macros(text)?)
    }

    fn evaluate_text(&self, text: &str) -> Result<Value, String> {
        self.draft.evaluate(&self.parse_expr(text)?)
    }
}

impl Scope for TransformInterpreter<'_, '_> {
    fn lookup(&self, name: &str) -> Option<&str> {
        self.macros.get(name).map(|definition| definition.text.as_str()).or_else(|| self.config.get_raw(name))
    }

    fn get_literal(&self, name: &str, evaluated: bool) -> Option<String> {
        let Some((_, name)) = name.split_once('.').filter(|(side, _)| side.eq_ignore_ascii_case("MY")) else {
            return self.evaluated_macros.get(&name.to_ascii_lowercase()).cloned();
        };
        if self.placeholder.is_some() {
            return self.placeholder.map(str::to_owned);
        }
        let expr = self.draft.get(&name.into())?;
        if !evaluated {
            return Some(substitution::to_substitution_text(expr));
        }
        let value = self.draft.evaluate(&Expr::new(Node::Scoped(Side::My, name.into())));
        Some(Expr::from(value.unwrap_or(Value::Error)).to_long())
    }

    fn append_literal(&self, text: &str, out: &mut String) -> Result<(), String> {
        substitution::append_escaped(text, out)
    }

    fn get_env_var(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn draw_random(&self, bound: u64) -> u64 {
        let random_call =
            Expr::parse(&format!("random({})", bound.min(i64::MAX as u64))).expect("the expression is valid");
        self.draft.evaluate(&random_call).ok().and_then(|number| number.as_int()).unwrap_or(0) as u64
    }

    fn get_base_directory(&self) -> &Path {
        Path::new("/")
    }

    fn get_budget(&self) -> &ExpansionBudget {
        self.draft.budget
    }
}

pub(super) fn parse_attribute_name(name: &str) -> Result<Name, String> {
    let is_alphanumeric = name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    let is_name = is_alphanumeric && name.starts_with(|first: char| !first.is_ascii_digit());
    is_name.then(|| name.into()).ok_or_else(|| format!("{name:?} is not the name of an attribute"))
}

pub(super) fn parse_writable_name(name: &str) -> Result<Name, String> {
    let name = parse_attribute_name(name)?;
    if is_reserved(&name) { Err(format!("only the schedd sets {name}")) } else { Ok(name) }
}

fn is_reserved(name: &Name) -> bool {
    attr::SCHEDD_MANAGED.contains(name) || *name == *attr::JOB_STATUS || expansion::get_original_name(name).is_some()
}
