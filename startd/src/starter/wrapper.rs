//! `USER_JOB_WRAPPER`: a program that gets a job's command line as its arguments, and executes it.

use std::ffi::OsStr;
use std::io::Read;
use std::process::Command;

use kuntur_protocol::messages::RunOutcome;
use nix::fcntl::OFlag;

use super::Launch;

/// The variable with the path of `ERROR_FILE`.
const ERROR_FILE_VARIABLE: &str = "_CONDOR_WRAPPER_ERROR_FILE";
/// The file in the scratch directory that a wrapper creates to report its own failure.
const ERROR_FILE: &str = ".job_wrapper_failure";
const MAX_ERROR_BYTES: u64 = 1024;

impl Launch {
    /// Returns a command for `program`, or for the wrapper with `program` as its first argument.
    pub fn wrap_program(&self, program: &OsStr, create_command: impl Fn(&OsStr) -> Command) -> Command {
        let Some(wrapper) = &self.wrapper else { return create_command(program) };
        let mut command = create_command(wrapper.as_os_str());
        command.arg(program).env(ERROR_FILE_VARIABLE, self.scratch.join(ERROR_FILE));
        command
    }

    /// Returns an outcome that requeues the job, if `outcome` is a non-zero exit code and the wrapper has reported a
    /// failure.
    pub fn read_wrapper_failure(&self, outcome: &RunOutcome) -> Option<RunOutcome> {
        let wrapper = self.wrapper.as_ref().filter(|_| matches!(outcome, RunOutcome::Exited(1..)))?;
        let file = self.privileges.open(&self.scratch.join(ERROR_FILE), OFlag::O_RDONLY | OFlag::O_NONBLOCK).ok()?;
        let mut bytes = Vec::new();
        _ = file.take(MAX_ERROR_BYTES).read_to_end(&mut bytes);
        let message = String::from_utf8_lossy(&bytes);
        Some(RunOutcome::Refused { reason: format!("USER_JOB_WRAPPER {wrapper:?} failed: {}", message.trim()) })
    }
}
