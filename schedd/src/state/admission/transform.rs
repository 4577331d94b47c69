//! Parses and validates a `JOB_TRANSFORM_<name>` when the configuration is loaded.

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_config::macros::{ExpansionBudget, Statement, Statements};
use kuntur_config::{Config, Origin};

use super::ad_transform::AdTransform;
use super::draft::JobDraft;
use super::interpreter::TransformInterpreter;

const COMMANDS: &str = "REQUIREMENTS, SET, DEFAULT, EVALSET, EVALMACRO, COPY, RENAME, DELETE, NAME, if and macros";

pub(super) struct Transform {
    knob: String,
    body: TransformBody,
}

enum TransformBody {
    Commands(Origin, Vec<TransformLine>),
    Ad(AdTransform),
}

/// One line of a transform, before macro expansion.
pub(super) struct TransformLine {
    pub command: Command,
    /// An attribute, a `/pattern/`, a macro, or a keyword such as `if`.
    pub subject: String,
    pub argument: String,
    /// The whole line, for error messages.
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Command {
    Define,
    Branch,
    Requirements,
    Set,
    Default,
    EvalSet,
    EvalMacro,
    Copy,
    Rename,
    Delete,
}

impl Transform {
    pub fn new(config: &Config, knob: String) -> Result<Transform> {
        if config.get_raw(&knob).is_some_and(|text| text.trim_start().starts_with('[')) {
            let transform = AdTransform::parse(&config.get_required::<String>(&knob)?);
            let body = TransformBody::Ad(transform.map_err(|error| config.error(&knob, error))?);
            return Ok(Transform { knob, body });
        }
        let origin = config.get_origin(&knob);
        let lines = parse_transform(config.get_raw(&knob).unwrap_or_default(), &origin)
            .map_err(|error| config.error(&knob, error))?;
        // The job's values are unknown and may have to be numbers or names, so try a placeholder of each kind.
        let validate = |placeholder| {
            let budget = ExpansionBudget::default();
            TransformInterpreter::new(&mut JobDraft::from_job(&Ad::new(), &budget), config, &origin)
                .validate_transform(&lines, placeholder)
        };
        validate("1").or_else(|error| validate("x").map_err(|_| config.error(&knob, error)))?;
        Ok(Transform { knob, body: TransformBody::Commands(origin, lines) })
    }

    pub fn apply(&self, draft: &mut JobDraft, config: &Config) -> Result<(), String> {
        let result = match &self.body {
            TransformBody::Commands(origin, lines) => TransformInterpreter::new(draft, config, origin).execute(lines),
            TransformBody::Ad(transform) => transform.apply(draft),
        };
        result.map_err(|error| format!("the pool's {} fails: {error}", self.knob))
    }
}

fn parse_transform(text: &str, origin: &Origin) -> Result<Vec<TransformLine>, String> {
    let mut lines = Vec::new();
    for statement in Statements::new(text, origin) {
        match parse_line(statement.map_err(|error| error.message)?.1)? {
            Some(line) if line.command == Command::Requirements => lines.insert(find_requirements_index(&lines)?, line),
            other => lines.extend(other),
        }
    }
    Ok(lines)
}

/// Returns the index at which to insert `REQUIREMENTS`, so that it is evaluated before any attribute changes.
fn find_requirements_index(lines: &[TransformLine]) -> Result<usize, String> {
    let count_keyword =
        |keyword| lines.iter().filter(|line| line.command == Command::Branch && line.subject == keyword).count();
    if count_keyword("if") > count_keyword("endif") || lines.iter().any(|line| line.command == Command::Requirements) {
        return Err("a transform has at most one REQUIREMENTS, outside any if".into());
    }
    Ok(lines.iter().take_while(|line| line.command == Command::Define).count())
}

/// Returns `None` for a statement that has no effect.
fn parse_line(statement: Statement) -> Result<Option<TransformLine>, String> {
    let (keyword, argument) = match statement {
        Statement::Assign { name, .. } if name.eq_ignore_ascii_case("requirements") => {
            return Err("REQUIREMENTS is written without =; to change the job's, use SET Requirements".into());
        }
        Statement::Assign { name, .. } if name.starts_with('+') || name.contains('.') => {
            return Err(format!("{name} cannot name a macro; an attribute is set with SET"));
        }
        Statement::Assign { name, text: argument } => {
            return Ok(Some(TransformLine {
                command: Command::Define,
                text: format!("{name} = {argument}"),
                subject: name,
                argument,
            }));
        }
        Statement::Keyword { word: keyword, rest: argument } => (keyword, argument),
    };
    let text = format!("{} {argument}", keyword.to_ascii_uppercase()).trim().to_owned();
    let (command, (subject, argument)) = match keyword.as_str() {
        "name" => return Ok(None),
        "if" | "elif" | "else" | "endif" => (Command::Branch, (keyword.as_str(), argument.as_str())),
        "requirements" => (Command::Requirements, ("", argument.as_str())),
        "set" => (Command::Set, split_operands(&argument)),
        "default" => (Command::Default, split_operands(&argument)),
        "evalset" => (Command::EvalSet, split_operands(&argument)),
        "evalmacro" => (Command::EvalMacro, split_operands(&argument)),
        "copy" => (Command::Copy, split_operands(&argument)),
        "rename" => (Command::Rename, split_operands(&argument)),
        "delete" => (Command::Delete, split_operands(&argument)),
        _ => return Err(format!("`{text}` is not supported; a transform has {COMMANDS}")),
    };
    if command == Command::Delete && !argument.is_empty() {
        return Err(format!("in `{text}`: DELETE takes one attribute or /pattern/"));
    }
    Ok(Some(TransformLine { command, subject: subject.into(), argument: argument.into(), text }))
}

/// Splits `text` into the subject and the argument, which an optional `=` separates.
fn split_operands(text: &str) -> (&str, &str) {
    let ends_subject = |character: char| character.is_whitespace() || character == '=' && !text.starts_with('/');
    let (subject, argument) = text.split_at(text.find(ends_subject).unwrap_or(text.len()));
    (subject, argument.trim_start().strip_prefix('=').unwrap_or(argument).trim_start())
}
