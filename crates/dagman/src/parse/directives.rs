//! The commands that apply to the whole workflow.

use std::time::Duration;

use kuntur_config::macros::is_name;

use super::words::Words;
use super::{Location, ScopeState};
use crate::dag::{DotFile, StatusFile};
use crate::options::parse_environment;

const DEFAULT_STATUS_INTERVAL_SECONDS: u32 = 60;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parser {
    Config,
    Environment,
    JobAttribute,
    StatusFile,
    JobStateLog,
    Dot,
    Reject,
}

impl super::Parser<'_> {
    pub(super) fn parse_directive(
        &mut self,
        scope: &ScopeState,
        words: &mut Words,
        parser: Parser,
        location: Location,
    ) -> Result<(), String> {
        let directives = &mut self.dag.directives;
        let mut is_repeated = false;
        match parser {
            Parser::Config => {
                let path = scope.directory.join(words.read_path("a file")?);
                let first_path = directives.config_file.get_or_insert_with(|| path.clone());
                if *first_path != path {
                    return Err(format!("the workflow already has the configuration file {}", first_path.display()));
                }
            }
            Parser::Environment => match words.read_option(&[("GET", true), ("SET", false)]) {
                Some(true) => directives.imported_variables.extend(words.map(str::to_owned)),
                Some(false) => directives.environment.extend(parse_environment(std::mem::take(&mut words.0))?),
                None => return Err("expected GET or SET".to_owned()),
            },
            Parser::JobAttribute => {
                let definition = std::mem::take(&mut words.0).trim_ascii();
                if !definition.split_once('=').is_some_and(|(name, _)| is_name(name.trim_ascii())) {
                    return Err("expected NAME = expression".to_owned());
                }
                directives.job_attributes.push(definition.to_owned());
            }
            Parser::StatusFile => is_repeated = set_once(&mut directives.status_file, parse_status_file(words)?),
            Parser::JobStateLog => {
                is_repeated = set_once(&mut directives.job_state_log, words.read_path("a file")?.into())
            }
            Parser::Dot => is_repeated = set_once(&mut directives.dot_file, parse_dot_file(words)?),
            Parser::Reject => return Err("this file is marked as invalid".to_owned()),
        }
        if is_repeated {
            self.warn(location, "this has no effect, because the workflow already has such a command");
        }
        Ok(())
    }
}

/// Returns true if `setting` already has a value, which it keeps.
fn set_once<T>(setting: &mut Option<T>, value: T) -> bool {
    let is_repeated = setting.is_some();
    setting.get_or_insert(value);
    is_repeated
}

fn parse_status_file(words: &mut Words) -> Result<StatusFile, String> {
    let path = words.read_path("a file")?.into();
    let mut always_updates = words.skip_keyword("ALWAYS-UPDATE");
    let seconds = match words.get_rest().is_empty() {
        true => DEFAULT_STATUS_INTERVAL_SECONDS,
        false => words.read_number("an interval in seconds, or ALWAYS-UPDATE")?,
    };
    always_updates |= words.skip_keyword("ALWAYS-UPDATE");
    Ok(StatusFile { path, min_interval: Duration::from_secs(seconds.into()), always_updates })
}

fn parse_dot_file(words: &mut Words) -> Result<DotFile, String> {
    let path = words.read_path("a file")?.into();
    let mut file = DotFile { path, updates: false, overwrites: true, header_path: None };
    loop {
        if let Some(updates) = words.read_option(&[("UPDATE", true), ("DONT-UPDATE", false)]) {
            file.updates = updates;
        } else if let Some(overwrites) = words.read_option(&[("OVERWRITE", true), ("DONT-OVERWRITE", false)]) {
            file.overwrites = overwrites;
        } else if words.skip_keyword("INCLUDE") {
            file.header_path = Some(words.read_path("a file")?.into());
        } else {
            return Ok(file);
        }
    }
}
