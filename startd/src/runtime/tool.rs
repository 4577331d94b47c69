//! Runs an external program with a timeout and captures its output.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kuntur_config::Config;
use tokio::process::Command;
use tokio::time::timeout;

use crate::machine::find_program;

#[derive(Clone)]
pub struct Tool {
    pub program: PathBuf,
    pub timeout: Duration,
}

impl Tool {
    /// Returns the program that `knob` names, or `None` if it is not installed.
    pub fn from_knob(config: &Config, knob: &str) -> Result<Option<Tool>> {
        let name = config.get_text(knob);
        let timeout = config.get_required("DISCOVERY_TIMEOUT")?;
        let program = name.as_deref().and_then(find_program);
        if let Some(name) = name.filter(|name| program.is_none() && Path::new(name).is_absolute()) {
            tracing::warn!("{}", config.error(knob, format!("the program {name} does not exist")));
        }
        Ok(program.map(|program| Tool { program, timeout }))
    }

    /// Runs the program with `arguments`, and returns its trimmed stdout if it succeeds.
    pub async fn run(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(&self.program);
        let result = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
        let name = self.program.display();
        let result = timeout(self.timeout, result).await.ok();
        let result = result.with_context(|| format!("{name} timed out after {:?}", self.timeout))?;
        let result = result.with_context(|| format!("cannot run {name}"))?;
        let [output, error] =
            [result.stdout, result.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        ensure!(result.status.success(), "{name} failed: {}", if error.is_empty() { &output } else { &error });
        Ok(output)
    }
}
