//! Runs scripts as child processes.

use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::engine::ScriptRun;

/// The return value of a script that could not be started, as in a shell.
pub(super) const START_FAILED: i32 = 127;

/// Returns the script's exit code, or minus its signal. Dropping the future kills the script.
pub(super) async fn run_script(run: &ScriptRun, base_directory: &Path) -> Result<i32> {
    let directory = base_directory.join(&run.directory);
    let open_stream = |name: &Option<String>| match name {
        Some(name) => File::options().append(true).create(true).open(directory.join(name)).map(Stdio::from),
        None => io::Result::Ok(Stdio::null()),
    };
    // The program is never looked up in `PATH`.
    let program = directory.join(&run.program);
    let mut command = Command::new(&program);
    command.args(&run.arguments).current_dir(&directory).stdin(Stdio::null()).kill_on_drop(true);
    command.stdout(open_stream(&run.stdout_path).context("cannot open a script's DEBUG file")?);
    command.stderr(open_stream(&run.stderr_path).context("cannot open a script's DEBUG file")?);
    let status = command.status().await.with_context(|| format!("cannot run the script {}", program.display()))?;
    Ok(status.code().unwrap_or_else(|| -status.signal().unwrap_or(1)))
}
