//! `qedit`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuntur_classad::{Ad, Expr, Mentions, Name, Value};
use kuntur_config::find_closest_name;
use kuntur_config::macros::is_name;
use kuntur_protocol::api::{JobAction, JobSelection, JobSelector, JobsQuery};
use kuntur_submit::parse_request_command;

use super::create_client;
use super::job_actions::{apply_action, print_results};
use crate::output::print_notice;
use crate::selection::{self, Constraint};

#[derive(Args)]
#[command(after_help = "A value is a ClassAd expression, so a string needs quotes that the shell leaves: '\"text\"'.")]
pub struct Qedit {
    /// Clusters (12) and jobs (12.0), or one user; and then pairs of `NAME VALUE` or `NAME=VALUE`. A NAME such as
    /// request_memory takes a size, as in a submit file
    #[arg(required = true, value_name = "JOBS NAME VALUE")]
    arguments: Vec<String>,
    #[command(flatten)]
    constraint: Constraint,
}

impl Qedit {
    pub async fn run(self) -> Result<()> {
        let (selectors, edit_arguments) = self.parse_selectors()?;
        let edits = parse_edits(edit_arguments)?;
        let selection = JobSelection { selectors, constraint: self.constraint.and(None)? };
        let sample = create_client()?.collect_ads(&JobsQuery { selection: selection.clone(), limit: Some(1) }).await?;
        let attributes: Ad = edits.iter().map(|edit| (&edit.name, edit.value.clone())).collect();
        if let Some(mut job) = sample.into_iter().next() {
            for edit in &edits {
                edit.warn_if_misspelt(&job);
            }
            job.update(&attributes);
            for edit in edits.iter().filter(|edit| edit.is_unquoted_string(&job)) {
                edit.warn_unquoted_string();
            }
        }
        print_results(&[apply_action(selection, JobAction::Edit { attributes }).await?], |_, response| {
            let format_line =
                |edit: &Edit| format!("Set attribute \"{}\" for {} matching jobs.", edit.name, response.changed);
            Some(edits.iter().map(format_line).collect::<Vec<_>>().join("\n"))
        })
    }

    /// Returns the job selectors and the remaining arguments. The first argument is a user name only if there is no job
    /// id and no constraint.
    fn parse_selectors(&self) -> Result<(Vec<JobSelector>, &[String])> {
        let id_count = self
            .arguments
            .iter()
            .take_while(|argument| argument.starts_with(|first: char| first.is_ascii_digit()))
            .count();
        let count = if self.constraint.is_given() { id_count } else { id_count.max(1) };
        let (selector_arguments, rest) = self.arguments.split_at(count);
        Ok((
            selector_arguments.iter().map(|argument| selection::parse_selector(argument)).collect::<Result<_>>()?,
            rest,
        ))
    }
}

const USAGE_HINT: &str = "give the jobs, an attribute and a value, as in `qedit 12.0 RequestMemory 2048`";

fn parse_edits(arguments: &[String]) -> Result<Vec<Edit<'_>>> {
    let mut arguments = arguments.iter().map(String::as_str).peekable();
    let mut edits = Vec::new();
    while let Some(argument) = arguments.next() {
        // An unquoted `NAME = VALUE` is three arguments.
        arguments.next_if_eq(&"=");
        let pair = argument.split_once('=').or_else(|| Some((argument, arguments.next()?)));
        let (name, text) = pair.with_context(|| format!("{argument:?} has no value; {USAGE_HINT}"))?;
        edits.push(Edit::new(name.trim(), text.trim())?);
    }
    ensure!(!edits.is_empty(), "there is nothing to set; {USAGE_HINT}");
    Ok(edits)
}

struct Edit<'a> {
    name: Name,
    text: &'a str,
    value: Expr,
}

impl<'a> Edit<'a> {
    fn new(name: &'a str, text: &'a str) -> Result<Edit<'a>> {
        let is_attribute = is_name(name) && !name.contains('.') && !name.starts_with(char::is_numeric);
        ensure!(is_attribute, "{name:?} is not an attribute's name; {USAGE_HINT}");
        let (name, amount) = parse_request_command(name, text).unwrap_or((name.into(), None));
        if let Some(amount) = amount {
            return Ok(Edit { name, text, value: amount.into() });
        }
        ensure!(
            !has_unit(text),
            "cannot set {name} to {text}: a number cannot have a unit here; only request_memory and request_disk take a size"
        );
        let value = selection::parse_expression(text)
            .with_context(|| format!("cannot set {name} ({})", format_quoting_hint(text)))?;
        Ok(Edit { name, text, value })
    }

    /// Returns true for a value such as `blue` or `out.txt` that names no attribute of `job` and cannot refer to a
    /// machine attribute.
    fn is_unquoted_string(&self, job: &Ad) -> bool {
        let is_word = self.text.chars().all(|character| character.is_alphanumeric() || "_.-/".contains(character));
        let is_scoped = ["my.", "target."].iter().any(|scope| self.text.to_lowercase().starts_with(scope));
        let reads_machine = ["Rank", "Requirements"].iter().any(|name| name.eq_ignore_ascii_case(self.name.as_str()));
        let has_no_value = matches!(job.value(&self.name), Value::Undefined | Value::Error);
        is_word && !is_scoped && !reads_machine && has_no_value && Mentions::of(&self.value).count() > 0
    }

    /// Warns about a name such as `RequestMemroy`, or `job_prio`, which would create an unused
    /// attribute.
    fn warn_if_misspelt(&self, job: &Ad) {
        let name = self.name.as_str();
        let attribute_names = || job.iter().map(|(attribute_names, _)| attribute_names);
        let without_underscores =
            attribute_names().find(|existing_name| **existing_name == *name.replace('_', "")).map(ToString::to_string);
        if !job.contains(name)
            && let Some(suggestion) = without_underscores.or_else(|| find_closest_name(name, attribute_names()))
        {
            print_notice(format_args!("warning: {name} is a new attribute of the job; did you mean {suggestion}?"));
        }
    }

    fn warn_unquoted_string(&self) {
        let Edit { name, text, .. } = self;
        print_notice(format_args!(
            "warning: {name} = {text} refers to an attribute that the job lacks; {}",
            format_quoting_hint(text)
        ));
    }
}

fn format_quoting_hint(text: &str) -> String {
    format!("for a string, write '{}'", Expr::from(text).to_string().replace('\'', r"'\''"))
}

/// Returns true for a value such as `2G`. As an expression it is a number of bytes, and no attribute is measured in
/// bytes.
fn has_unit(text: &str) -> bool {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    !unit.is_empty() && number.trim_end().parse::<f64>().is_ok()
}
