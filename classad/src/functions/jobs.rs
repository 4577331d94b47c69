//! Functions for a job's arguments, environment and user.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use nix::unistd::User;

use super::lists;
use crate::eval::Operand::{self, Error, Undefined};
use crate::eval::{EvalResult, Evaluator};
use crate::words::{self, WordsError};

/// A user lookup may query a directory server, so this cost limits the lookups per evaluation.
const STEPS_TO_FIND_USER: usize = 10_000;

/// Returns true if the optional second argument selects the V1 syntax, which has no quoting.
fn is_v1_syntax<'a>(args: &[Operand<'a>]) -> EvalResult<'a, bool> {
    match args.get(1) {
        Some(Operand::Int(1)) => Ok(true),
        Some(Operand::Int(2)) | None => Ok(false),
        Some(_) => Err(Error),
    }
}

pub(super) fn arguments_to_list<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let text = args[0].utf8()?;
    if is_v1_syntax(args)? {
        return lists::build_string_list(ev, text.split_ascii_whitespace());
    }
    lists::build_string_list(ev, words::split_arguments(text).map_err(|_| Error)?)
}

pub(super) fn list_to_arguments<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let words: Vec<_> =
        ev.evaluate_members(args[0].list()?)?.into_iter().map(Operand::utf8).collect::<Result<_, _>>()?;
    match is_v1_syntax(args)? {
        false => ev.allocate_string(words::join_arguments(words)),
        true if words.iter().all(|word| word.split_ascii_whitespace().eq([*word])) => {
            ev.allocate_string(words.join(" "))
        }
        true => Err(Error),
    }
}

pub(super) fn upgrade_environment<'a>(ev: &mut Evaluator<'a>, v1: Operand<'a>) -> EvalResult<'a> {
    let entries = v1.utf8()?.split([';', '\n']).map(str::trim_ascii_start).filter(|entry| !entry.is_empty());
    let variables: Result<BTreeMap<_, _>, WordsError> = entries.map(words::parse_variable).collect();
    ev.allocate_string(words::join_environment(variables.map_err(|_| Error)?))
}

pub(super) fn merge_environment<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    let mut variables = BTreeMap::new();
    for environment in args.iter().filter(|environment| !environment.is_undefined()) {
        variables.extend(words::split_environment(environment.utf8()?).map_err(|_| Error)?);
    }
    ev.allocate_string(words::join_environment(variables))
}

pub(super) fn user_home<'a>(ev: &mut Evaluator<'a>, args: &[Operand<'a>]) -> EvalResult<'a> {
    ev.check_external_access()?;
    ev.spend(STEPS_TO_FIND_USER)?;
    let default = args.get(1).copied().filter(|default| default.text().is_ok());
    let name = args[0].require_defined().and_then(Operand::utf8).map_err(|error| default.unwrap_or(error))?;
    let user = User::from_name(name).ok().flatten().ok_or(default.unwrap_or(Undefined))?;
    ev.allocate_string(user.dir.as_os_str().as_bytes())
}
