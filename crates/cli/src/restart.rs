//! Replaces the process of a startd that was told to restart.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use kuntur_startd::RestartRequested;

/// Returns `result`, unless it is `RestartRequested`. Then executes `subcommand` with this process's flags. The program
/// is looked up by its original name, so a newly installed binary is used.
pub fn restart_if_requested(result: Result<()>, subcommand: &str) -> Result<()> {
    if !result.as_ref().is_err_and(|error| error.is::<RestartRequested>()) {
        return result;
    }
    let mut arguments = env::args_os();
    let program = arguments.next().unwrap_or_default();
    kuntur_startd::restore_open_file_limit()?;
    let error = Command::new(&program).arg(subcommand).args(arguments.skip(1)).exec();
    Err(error).with_context(|| format!("cannot restart {}", program.display()))
}
