//! Arguments and environment. A value in double quotes has HTCondor's new syntax, and any other the old. The ad gets
//! the new syntax, except that old-syntax arguments stay in `Args`, which users' scripts read and edit.

use std::collections::BTreeMap;

use glob::{MatchOptions, Pattern};
use kuntur_classad::Expr;
use kuntur_classad::words::{join_arguments, split_arguments, split_environment};
use kuntur_config::Error;
use kuntur_config::macros::split_list;
use kuntur_model::{attr, build_environment_expr};

use crate::command_value::CommandValue;
use crate::job::JobBuilder;
use crate::{commands, lints};

/// The limit in an untrusted file. Each name is matched against each pattern, and each `*` uses stack space.
const MAX_GETENV_BYTES: usize = 1000;
/// The schedd expands these macros for each run, and only in string literals.
const RUN_MACRO_PREFIX: &str = "$$(";

pub fn set_arguments(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let shell = job.get_value(commands::SHELL)?;
    let words = match job.get_value(commands::ARGUMENTS)? {
        Some(value) if shell.is_some() => {
            return Err(
                value.error("shell and arguments cannot both be set; put the arguments in the shell command line")
            );
        }
        Some(value) if value.text.starts_with('"') => parse_new_syntax(&value)?,
        Some(value) if value.text.contains(RUN_MACRO_PREFIX) => parse_old_syntax(&value)?,
        Some(value) => {
            job.set("Args", parse_old_syntax(&value)?.join(" "));
            return Ok(());
        }
        None => shell.map_or_default(|line| vec!["-c".to_owned(), line.text.into_owned()]),
    };
    job.set("Arguments", join_words(words));
    Ok(())
}

pub fn set_environment(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let getenv = job.get_value(commands::GETENV)?;
    let inherited = getenv.as_ref().map(|getenv| get_inherited_environment(job, getenv)).transpose()?.flatten();
    let mut own_variables = BTreeMap::new();
    let value = job.get_value(commands::ENVIRONMENT)?;
    let entries = match &value {
        Some(value) if value.text.starts_with('"') => parse_new_syntax(value)?,
        Some(value) => {
            value.text.split(';').map(str::trim_start).filter(|entry| !entry.is_empty()).map(str::to_owned).collect()
        }
        None => Vec::new(),
    };
    if let Some(value) = &value {
        lints::check_joined_variables(job, value, &entries);
    }
    for (value, entry) in value.iter().cycle().zip(&entries) {
        let pair = entry.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains(char::is_whitespace));
        let (name, text) = pair.ok_or_else(|| value.error(format!("expected NAME=value, not `{entry}`")))?;
        own_variables.insert(name, text);
    }
    let own_text = join_variables(&own_variables);
    if let Some(inherited) = inherited
        && !own_text.contains(RUN_MACRO_PREFIX)
        && let Some(environment) = build_environment_expr(&own_text)
    {
        job.set(&*attr::INHERITED_ENVIRONMENT, inherited);
        job.set(&*attr::ENVIRONMENT, environment);
        return Ok(());
    }
    let mut variables = getenv.map(|getenv| import_variables(job, &getenv)).transpose()?.unwrap_or_default();
    variables.extend(own_variables);
    job.set(&*attr::ENVIRONMENT, join_variables(&variables));
    Ok(())
}

/// Returns the variables that `getenv` selects, as a string that all jobs share. Returns `None` if there are none, or
/// if `mergeEnvironment` could not reproduce them.
fn get_inherited_environment(job: &mut JobBuilder<'_>, getenv: &CommandValue<'_>) -> Result<Option<Expr>, Error> {
    if let Some((list, cached)) = &job.cache.inherited_environment
        && *list == getenv.text
    {
        return Ok(cached.clone());
    }
    let text = join_variables(&import_variables(job, getenv)?);
    let is_shareable = !text.is_empty() && !text.contains(RUN_MACRO_PREFIX) && split_environment(&text).is_ok();
    let inherited = is_shareable.then(|| Expr::from(text));
    job.cache.inherited_environment = Some((getenv.text.to_string(), inherited.clone()));
    Ok(inherited)
}

fn join_variables(variables: &BTreeMap<&str, &str>) -> String {
    join_words(variables.iter().map(|(name, value)| format!("{name}={value}")))
}

/// A word with `$$(...)` is quoted as a whole, so that no quote falls inside what the schedd expands.
fn join_words(words: impl IntoIterator<Item = String>) -> String {
    let quote = |word: String| match word.contains(RUN_MACRO_PREFIX) && word.contains(char::is_whitespace) {
        true => format!("'{}'", word.replace('\'', "''")),
        false => join_arguments([word]),
    };
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// Inside the outer double quotes, `""` is an escaped double quote.
fn parse_new_syntax(value: &CommandValue<'_>) -> Result<Vec<String>, Error> {
    let inside =
        value.text[1..].strip_suffix('"').filter(|inside| !inside.split("\"\"").any(|part| part.contains('"')));
    let inside = inside.ok_or_else(|| {
        value.error(
            "a value that starts with \" must end with one; inside it, group words with '...' and write \"\" for \"",
        )
    })?;
    split_arguments(&inside.replace("\"\"", "\"")).map_err(|problem| value.error(problem))
}

fn parse_old_syntax(value: &CommandValue<'_>) -> Result<Vec<String>, Error> {
    if value.text.split("\\\"").any(|part| part.contains('"')) {
        return Err(value.error("write \\\" for a double quote; to group words, quote the whole value: \"a 'b c'\""));
    }
    Ok(value.text.split_ascii_whitespace().map(|word| word.replace("\\\"", "\"")).collect())
}

/// Returns the variables that `getenv` selects. It is a boolean or a list of names, in which `*` is a wildcard and `!`
/// excludes.
fn import_variables<'a>(job: &JobBuilder<'a>, value: &CommandValue<'_>) -> Result<BTreeMap<&'a str, &'a str>, Error> {
    let list = match value.parse() {
        Ok(true) => "*",
        Ok(false) => return Ok(BTreeMap::new()),
        Err(_) => value.strip_quotes(),
    };
    if job.variables.is_untrusted && list.len() > MAX_GETENV_BYTES {
        return Err(value.error(format!(
            "the list has more than {MAX_GETENV_BYTES} bytes; send only the required variables, and set getenv = true"
        )));
    }
    let mut included = Vec::new();
    let mut excluded = Vec::new();
    for item in list.split(';').flat_map(split_list) {
        let (patterns, text) = item.strip_prefix('!').map_or((&mut included, item), |text| (&mut excluded, text));
        patterns.push(Pattern::new(text).map_err(|problem| value.error(format!("{item}: {}", problem.msg)))?);
    }
    let match_options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    let matches_any =
        |patterns: &[Pattern], name| patterns.iter().any(|pattern| pattern.matches_with(name, match_options));
    let variables = job.options.environment.iter().map(|(name, text)| (name.as_str(), text.as_str()));
    Ok(variables
        .filter(|(name, _)| (included.is_empty() || matches_any(&included, name)) && !matches_any(&excluded, name))
        .collect())
}
