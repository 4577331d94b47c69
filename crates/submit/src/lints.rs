//! Lints: warnings about values that are valid but seldom intended.

use kuntur_classad::{Expr, Mentions, Name, Node};
use kuntur_config::htcondor::describe_missing_attribute;
use kuntur_config::macros::{Definition, is_name};
use kuntur_config::{Error, Origin, Warning};
use kuntur_model::attr;

use crate::command_value::CommandValue;
use crate::commands::{self, Command, ERROR, EXECUTABLE, INITIALDIR, INPUT, LOG, OUTPUT};
use crate::job::JobBuilder;

const PATH_COMMANDS: [Command; 6] = [EXECUTABLE, INITIALDIR, INPUT, OUTPUT, ERROR, LOG];
const POLICY_COMMANDS: [Command; 9] = [
    commands::REQUIREMENTS,
    commands::RANK,
    commands::PERIODIC_HOLD,
    commands::PERIODIC_RELEASE,
    commands::PERIODIC_REMOVE,
    commands::PERIODIC_VACATE,
    commands::ON_EXIT_HOLD,
    commands::ON_EXIT_REMOVE,
    commands::RETRY_UNTIL,
];
/// Common slot and job attributes, other than requests and those that the schedd sets.
const COMMON_ATTRIBUTES: &str = "Arch Capability Cpus CurrentTime Disk DiskUsage FileSystemDomain GPUs ImageSize Machine \
    Memory MemoryUsage Name OpSys OpSysAndVer OpSysMajorVer OpSysName ResidentSetSize \
    AccountingGroup AcctGroup AcctGroupUser Arguments Cmd Iwd JobBatchName JobPrio JobStatus";

/// Warns of `output = "a.out"`, in which the quotes are part of the file name.
pub fn check_quoted_path(Definition { name, text, origin }: &Definition) -> Option<Warning> {
    let is_path = || PATH_COMMANDS.iter().copied().flatten().any(|path| path.eq_ignore_ascii_case(name));
    (text.starts_with('"') && is_path())
        .then(|| origin.warning(format!("{name}: the quotes are part of the file's name; remove them")))
}

/// Warns of a `#` that follows whitespace outside quotes.
pub fn check_trailing_comment(name: &str, text: &str, origin: &Origin) -> Option<Warning> {
    let mut quote = None;
    let (index, _) = text.char_indices().find(|&(index, character)| {
        let starts_word = text[..index].chars().next_back().is_none_or(|before| !before.is_alphanumeric());
        match quote {
            None if character == '"' || (character == '\'' && starts_word) => quote = Some(character),
            Some(open) if open == character => quote = None,
            _ => {}
        }
        character == '#' && quote.is_none() && text[..index].ends_with([' ', '\t'])
    })?;
    let comment = text[index..].lines().next()?;
    Some(origin.warning(format!("{name}: `{comment}` is part of the value; put a comment on a line of its own")))
}

/// Warns of `+Project = physics` or `+Project = TG-42`, which reference undefined attributes.
pub fn check_unquoted_string(job: &mut JobBuilder<'_>, value: &CommandValue<'_>, expr: &Expr) {
    let is_word = value.text.chars().all(|character| character.is_alphanumeric() || "_-./".contains(character));
    let is_known = |name: &Name| {
        let is_custom = job.variables.macros.get(&format!("MY.{name}")).is_some_and(|other| other.name != value.name);
        is_custom || is_common_attribute(name.as_str()) || attr::SCHEDD_MANAGED.contains(name)
    };
    let references = Mentions::of(expr);
    let lower = value.text.to_ascii_lowercase();
    if (is_word || value.text.starts_with('\''))
        && !(lower.starts_with("my.") || lower.starts_with("target."))
        && references.count() > 0
        && !references.all().any(is_known)
    {
        job.warn(
            value,
            format!(
                "{} references an attribute that the job does not define; {}",
                value.text,
                value.format_quoting_hint()
            ),
        );
    }
}

/// Warns of `"OpSys" == "LINUX"`, which compares two constants.
pub fn check_quoted_attribute(job: &mut JobBuilder<'_>, value: &CommandValue<'_>, expr: &Expr) {
    let Some(node) = expr.node() else { return };
    if let Node::Binary(op, left, right) = node
        && op.is_comparison()
        && let (Some(left), Some(right)) = (left.as_literal(), right.as_literal())
        && left.as_str() != right.as_str()
    {
        // A quoted macro reference is meant as a string.
        let raw_text = job.variables.get_definition(value.name).map_or("", |definition| &definition.text);
        let mut names = [right.as_str().filter(|name| is_common_attribute(name)), left.as_str()].into_iter().flatten();
        if let Some(name) = names.find(|name| is_name(name) && raw_text.contains(&format!("\"{name}\""))) {
            job.warn(value, format!("\"{name}\" is a string, not the attribute; write {name} without the quotes"));
        }
    }
    for child in node.children() {
        check_quoted_attribute(job, value, child);
    }
}

/// Warns of `rank = Mips`, which reads an attribute that HTCondor publishes and Kuntur does not.
pub fn check_missing_attributes(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if !job.is_first {
        return Ok(());
    }
    for command in POLICY_COMMANDS {
        let Some(value) = job.get_value(command)? else { continue };
        let references = Mentions::of(&value.parse()?);
        let is_custom = |name: &&Name| job.variables.macros.get(&format!("MY.{name}")).is_some();
        let message = references.all().filter(|name| !is_custom(name)).find_map(describe_missing_attribute);
        if let Some(message) = message {
            job.warn(&value, message);
        }
    }
    Ok(())
}

/// Warns of `"A=1;B=2"` and `A=1 B=2`, which set only `A`.
pub fn check_joined_variables(job: &mut JobBuilder<'_>, value: &CommandValue<'_>, entries: &[String]) {
    let separator = if value.text.starts_with('"') { ';' } else { ' ' };
    let is_variable = |part: &str| part.split_once('=').is_some_and(|(name, _)| is_name(name));
    let has_several_variables =
        |entry: &&String| entry.ends_with(';') || entry.split(separator).skip(1).any(is_variable);
    // An entry with single quotes does not occur verbatim in the value, so it gets no warning.
    if let Some(entry) = entries.iter().filter(has_several_variables).find(|entry| value.text.contains(entry.as_str()))
    {
        job.warn(value, format!("`{entry}` is parsed as one variable; write several as \"A=1 B=2\""));
    }
}

fn is_common_attribute(name: &str) -> bool {
    name.to_ascii_lowercase().starts_with("request")
        || COMMON_ATTRIBUTES.split_whitespace().any(|common| common.eq_ignore_ascii_case(name))
}
