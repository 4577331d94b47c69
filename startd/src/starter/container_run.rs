//! Runs a job in a container, and distinguishes runtime errors from job failures.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::Result;
use kuntur_model::hold_code::CANNOT_START;
use kuntur_model::redact_urls;
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use nix::errno::Errno;
use nix::sys::signal::Signal::SIGKILL;
use nix::unistd::User;

use super::container::{APPTAINER_WORK_DIRECTORY, Container, ContainerRuntime, Image};
use super::worker::{ProcessRole, Worker};
use super::{Launch, Privileges, cgroup, children, launch, mounts, synthetic_user};

/// Apptainer's exit code for its own errors.
const APPTAINER_FAILURE_EXIT_CODE: i32 = 255;
const APPTAINER_ERROR_PREFIXES: [&str; 2] = ["FATAL:   ", "ERROR  : "];
const STATE_FORMAT: &str = "--format={{if .State.OOMKilled}}oom{{else}}{{.State.Status}} {{.State.Error}}{{end}}";
const MAX_ERROR_BYTES: u64 = 2048;

/// Why a run ended early: with an outcome, or with an error in the starter.
enum RunError {
    Ended(RunOutcome),
    Internal(anyhow::Error),
}

impl From<io::Error> for RunError {
    fn from(error: io::Error) -> RunError {
        let reason = format!("cannot start the container runtime: {error}");
        RunError::Ended(match error.kind() {
            // The job's arguments or environment exceed the kernel's limit, as they would on every machine.
            io::ErrorKind::ArgumentListTooLong => {
                RunOutcome::Held { code: CANNOT_START, subcode: Errno::E2BIG as i64, reason }
            }
            _ => RunOutcome::Refused { reason },
        })
    }
}

struct ContainerRun<'a> {
    worker: &'a mut Worker,
    launch: &'a Launch,
    container: &'a Container,
    usage: &'a mut ResourceUsage,
}

/// Runs the job, and returns once all of the container's processes have exited.
pub fn run(
    worker: &mut Worker,
    launch: &Launch,
    container: &Container,
    usage: &mut ResourceUsage,
) -> Result<RunOutcome> {
    if let Image::Sif(path) | Image::Directory(path) = &container.image
        && container.is_machine_image
        && let Err(error) = launch.privileges.run_as_user(|| fs::metadata(path)).flatten()
    {
        return Ok(RunOutcome::Refused { reason: format!("cannot use SINGULARITY_IMAGE_EXPR {path:?}: {error}") });
    }
    let mut run = ContainerRun { worker, launch, container, usage };
    let result =
        if container.runtime == ContainerRuntime::Apptainer { run.run_with_apptainer() } else { run.run_with_engine() };
    children::kill_all(usage);
    container.remove();
    match result {
        Ok(outcome) | Err(RunError::Ended(outcome)) => Ok(outcome),
        Err(RunError::Internal(error)) => Err(error),
    }
}

impl ContainerRun<'_> {
    fn run_with_apptainer(&mut self) -> Result<RunOutcome, RunError> {
        let Launch { privileges, scratch, .. } = self.launch;
        privileges.run_as_user(|| fs::create_dir_all(scratch.join(APPTAINER_WORK_DIRECTORY)))??;
        let [input, output, error] = self.launch.open_streams().map_err(RunError::Ended)?;
        // Apptainer reports its own errors only on the job's stderr, so that must be a file.
        let error = error.map_or_else(|| self.create_temporary_file(), Ok)?;
        let mut apptainer = self.container.build_apptainer_command(self.launch);
        mounts::hide_devices(&mut apptainer, self.launch.hidden_devices.clone());
        if let Privileges::LeasedUid(user) | Privileges::Submitter(user) = privileges
            && matches!(User::from_uid(user.uid.into()), Ok(None))
        {
            synthetic_user::add_account(&mut apptainer, user, scratch)?;
        }
        let outcome = self.run_job(apptainer, [input, output, Some(error.try_clone()?)])?;
        if outcome != RunOutcome::Exited(APPTAINER_FAILURE_EXIT_CODE) {
            return Ok(outcome);
        }
        let stderr = privileges.run_as_user(|| read_tail(&error))?;
        let start = APPTAINER_ERROR_PREFIXES.iter().filter_map(|prefix| stderr.find(prefix)).min();
        Ok(start.map_or(outcome, |start| self.hold_for_runtime_error(&stderr[start..])))
    }

    /// Podman and Docker create the container in a separate step, so those errors are not mixed with the job's output.
    fn run_with_engine(&mut self) -> Result<RunOutcome, RunError> {
        let container = self.container;
        let streams = self.launch.open_streams().map_err(RunError::Ended)?;
        let (mut create_command, text) = container.build_create_command(self.launch);
        let variables = self.create_temporary_file()?;
        variables.write_all_at(text.as_bytes(), 0)?;
        self.run_setup_step(create_command.stdin(variables))?;
        if container.runtime == ContainerRuntime::Podman {
            self.run_setup_step(&mut container.build_engine_command(&["init"]))?;
        }
        let error = streams[2].as_ref().map(File::try_clone).transpose()?;
        let outcome = self.run_job(container.build_engine_command(&["start", "--attach", "--interactive"]), streams)?;
        if !matches!(outcome, RunOutcome::Exited(1..)) {
            return Ok(outcome);
        }
        let mut inspect_command = container.build_engine_command(&["container", "inspect", STATE_FORMAT]);
        let inspect_output = inspect_command.stdout(std::process::Stdio::piped()).output()?;
        let state = String::from_utf8_lossy_owned([inspect_output.stdout, inspect_output.stderr].concat());
        let memory_limit = self.launch.limits.memory_mib;
        Ok(match state.trim() {
            "oom" => memory_limit.map_or(outcome, cgroup::hold_for_memory_limit),
            // runc reports a program that cannot be loaded, say for lack of its interpreter, only on its stderr.
            "exited" | "stopped" => match error.as_ref().map(read_tail) {
                Some(stderr)
                    if outcome == RunOutcome::Exited(1)
                        && stderr.starts_with("exec /")
                        && stderr.lines().count() == 1 =>
                {
                    self.hold_for_runtime_error(&stderr)
                }
                _ => outcome,
            },
            "created" => self.hold_for_runtime_error(
                &error.map_or_else(|| "it did not start".to_owned(), |error| read_tail(&error)),
            ),
            state => self.hold_for_runtime_error(state.trim_start_matches("created")),
        })
    }

    fn run_setup_step(&mut self, step: &mut Command) -> Result<(), RunError> {
        let log = self.create_temporary_file()?;
        match self.spawn_and_wait(step.stderr(log.try_clone()?), ProcessRole::Setup)? {
            RunOutcome::Exited(0) => Ok(()),
            outcome if is_interruption(&outcome) => Err(RunError::Ended(outcome)),
            _ => Err(RunError::Ended(self.hold_for_runtime_error(&read_tail(&log)))),
        }
    }

    fn run_job(&mut self, mut command: Command, streams: [Option<File>; 3]) -> Result<RunOutcome, RunError> {
        let attached = Some(self.container).filter(|container| container.runtime != ContainerRuntime::Apptainer);
        self.spawn_and_wait(
            launch::attach_streams(&mut command, streams),
            attached.map_or(ProcessRole::Job, ProcessRole::EngineClient),
        )
    }

    fn spawn_and_wait(&mut self, command: &mut Command, role: ProcessRole) -> Result<RunOutcome, RunError> {
        self.launch.lower_priority(command);
        self.launch.privileges.apply_to_command(command)?;
        // Podman puts the container below the job's cgroup, which may then have no process of its own.
        let cgroup = self.worker.cgroup.as_ref().filter(|_| self.container.runtime == ContainerRuntime::Apptainer);
        let main_pid = launch::spawn(command, cgroup)?;
        self.worker.supervise_process(main_pid, role, self.usage).map_err(RunError::Internal)
    }

    fn create_temporary_file(&self) -> io::Result<File> {
        self.launch.privileges.run_as_user(|| tempfile::tempfile_in(&self.launch.scratch))?
    }

    fn hold_for_runtime_error(&self, stderr: &str) -> RunOutcome {
        let stderr = redact_urls(stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        let reason = format!("{:?} cannot run the job's container: {stderr}", self.container.runtime);
        RunOutcome::Held { code: CANNOT_START, subcode: 0, reason }
    }
}

/// Whether a signal from the startd or the expiry of the lease ended a step, rather than an error of the runtime.
fn is_interruption(outcome: &RunOutcome) -> bool {
    matches!(outcome, RunOutcome::Evicted { .. }) || *outcome == RunOutcome::Signalled(SIGKILL as i32)
}

/// Returns the last `MAX_ERROR_BYTES` of `file`, which may be open write-only.
fn read_tail(file: &File) -> String {
    let read = || {
        let length = Some(file.metadata().ok()?).filter(|file| file.is_file())?.len();
        let mut bytes = vec![0; length.min(MAX_ERROR_BYTES) as usize];
        let start = length - bytes.len() as u64;
        File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?.read_exact_at(&mut bytes, start).ok()?;
        Some(String::from_utf8_lossy_owned(bytes))
    };
    read().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::LEASE_EXPIRED;

    #[test]
    fn a_lease_that_expires_during_an_image_pull_is_not_a_runtime_error() {
        assert!(is_interruption(&RunOutcome::Evicted { reason: LEASE_EXPIRED.to_owned(), preemption_reason: None }));
        assert!(!is_interruption(&RunOutcome::Exited(125)));
    }

    #[test]
    fn an_oversized_environment_holds_the_job_and_a_process_shortage_does_not() {
        let to_run_error = |errno| RunError::from(io::Error::from(errno));
        assert!(matches!(
            to_run_error(Errno::E2BIG),
            RunError::Ended(RunOutcome::Held { code: CANNOT_START, subcode: 7, .. })
        ));
        assert!(matches!(to_run_error(Errno::EAGAIN), RunError::Ended(RunOutcome::Refused { .. })));
    }
}
