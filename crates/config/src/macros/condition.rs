//! `if`, `elif`, `else` and `endif`.

use std::cmp::Ordering;

use super::Scope;
use super::expand::Expansion;
use super::syntax::{is_name, split_first_word};
use crate::{Error, Origin, Setting};

/// The HTCondor version that `if version` compares with.
const LANGUAGE_VERSION: [u32; 3] = [25, 7, 2];

/// The `if` statements that are open in one file.
#[derive(Default)]
pub struct ConditionalStack(Vec<Conditional>);

struct Conditional {
    origin: Origin,
    state: BranchState,
    after_else: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum BranchState {
    /// No condition has been true so far.
    Pending,
    Taken,
    /// An earlier branch was taken, or the whole statement is skipped.
    Skipped,
}

impl ConditionalStack {
    /// Returns whether statements at the current position are executed.
    pub fn is_active(&self) -> bool {
        self.0.last().is_none_or(|conditional| conditional.state == BranchState::Taken)
    }

    /// Handles `if`, `elif`, `else` or `endif`, in lower case. `condition` is the rest of the line.
    pub fn handle_keyword(
        &mut self,
        keyword: &str,
        condition: &str,
        origin: &Origin,
        scope: &dyn Scope,
    ) -> Result<(), String> {
        if keyword == "if" {
            let state = if self.is_active() { BranchState::Pending } else { BranchState::Skipped };
            self.0.push(Conditional { origin: origin.clone(), state, after_else: false });
        }
        let conditional = self.0.last_mut().ok_or_else(|| format!("{keyword} has no if before it"))?;
        let takes_condition = matches!(keyword, "if" | "elif");
        if takes_condition && condition.is_empty() {
            return Err(format!("{keyword} needs a condition"));
        } else if !takes_condition && !condition.is_empty() && !condition.starts_with('#') {
            return Err(format!("{keyword} takes no condition; use elif for another condition"));
        } else if keyword == "endif" {
            self.0.pop();
            return Ok(());
        } else if conditional.after_else {
            return Err(format!("{keyword} comes after the else"));
        }
        conditional.after_else = !takes_condition;
        conditional.state = match conditional.state {
            BranchState::Pending if !takes_condition || evaluate_condition(condition, scope)? => BranchState::Taken,
            BranchState::Pending => BranchState::Pending,
            BranchState::Taken | BranchState::Skipped => BranchState::Skipped,
        };
        Ok(())
    }

    /// Checks, at the end of the file, that every `if` was closed.
    pub fn finish(self) -> Result<(), Error> {
        self.0.last().map_or(Ok(()), |conditional| Err(conditional.origin.error("this if has no endif")))
    }
}

fn evaluate_condition(condition: &str, scope: &dyn Scope) -> Result<bool, String> {
    let condition = Expansion::new(scope, None).expand_text(condition)?;
    let (is_negated, operand) =
        condition.strip_prefix('!').map_or((false, condition.as_str()), |rest| (true, rest.trim_start()));
    let (word, rest) = split_first_word(operand);
    let result = if operand.is_empty() {
        false
    } else if word.eq_ignore_ascii_case("defined") {
        is_defined(rest, scope)?
    } else if word.eq_ignore_ascii_case("version") {
        compare_version(rest).ok_or("expected a condition such as: version >= 8.2")?
    } else if word == operand {
        bool::parse(operand)?
    } else {
        // In `!a || b` the `!` belongs to the expression.
        return bool::parse(&condition);
    };
    Ok(result != is_negated)
}

/// A macro name is defined if its value is not empty. Other text comes from `defined $(NAME)`, and is true unless it is
/// empty.
fn is_defined(text: &str, scope: &dyn Scope) -> Result<bool, String> {
    if text.contains(char::is_whitespace) {
        return Err("defined takes one name".into());
    }
    let is_macro_name = is_name(text) && !text.starts_with(|c: char| c.is_ascii_digit());
    let has_value =
        || scope.get_literal(text, false).is_some() || scope.lookup(text).is_some_and(|text| !text.is_empty());
    Ok(if is_macro_name { has_value() } else { !text.is_empty() })
}

/// Compares only as many components as `condition` has, so that `version == 25` is true.
fn compare_version(condition: &str) -> Option<bool> {
    let (operator, version) = condition.split_at(condition.find(|c: char| c.is_ascii_digit())?);
    let parts = version.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>()?;
    let is_satisfied = match operator.trim() {
        "==" => Ordering::is_eq,
        "!=" => Ordering::is_ne,
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        ">" => Ordering::is_gt,
        ">=" => Ordering::is_ge,
        _ => return None,
    };
    Some(is_satisfied(LANGUAGE_VERSION.get(..parts.len())?.cmp(&parts)))
}
