//! Starts a job's process, and converts start failures to outcomes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use kuntur_model::Umask;
use kuntur_model::hold_code::{BAD_IWD, CANNOT_OPEN_INPUT, CANNOT_OPEN_OUTPUT, CANNOT_START};
use kuntur_protocol::messages::RunOutcome;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{Pid, chdir, execve};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::container::Container;
use super::scratch::{ScratchDirectory, write_ads};
use super::{Privileges, mounts, vfork};
use crate::limits::ResourceLimits;

/// A process to start. Every path is absolute, and a stream with no path is the null device.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    /// In a container, this may be a name on `PATH`, or empty for the image's default command.
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// If a name is repeated, the last value applies.
    pub environment: Vec<(String, String)>,
    pub iwd: PathBuf,
    pub input: Option<PathBuf>,
    pub output: Option<PathBuf>,
    pub error: Option<PathBuf>,
    pub scratch: PathBuf,
    /// If true, the startd has created `scratch` for file transfer and will delete it. Otherwise the starter does both.
    pub uses_file_transfer: bool,
    pub job_ad: String,
    pub machine_ad: String,
    pub container: Option<Container>,
    pub privileges: Privileges,
    pub umask: Umask,
    /// `USER_JOB_WRAPPER`.
    pub wrapper: Option<PathBuf>,
    pub nice_increment: i32,
    /// Device files that the process is to mount over, so that it cannot open them.
    pub hidden_devices: Vec<PathBuf>,
    /// The path at which the job's cgroup is created.
    pub cgroup: Option<PathBuf>,
    /// Enforced by `cgroup`, or by Docker's engine, whose containers cannot be placed in that cgroup.
    pub limits: ResourceLimits,
}

impl Launch {
    /// Checks `iwd` and creates the job's scratch directory and cgroup. An existing `scratch` is reused if possible.
    pub fn prepare(
        &self,
        scratch: &mut Option<ScratchDirectory>,
        cgroup: &mut Option<Cgroup>,
    ) -> Result<(), RunOutcome> {
        let access_result = self.privileges.run_as_user(|| fs::metadata(self.iwd.join("."))).flatten();
        access_result.map_err(|error| self.to_failure(BAD_IWD, "enter the working directory", &self.iwd, &error))?;
        let reusable = scratch.take();
        let ads = [&*self.job_ad, &*self.machine_ad];
        let prepared = match self.uses_file_transfer {
            true => self.privileges.run_as_user(|| write_ads(&self.scratch, ads)).flatten().map(|()| None),
            false => ScratchDirectory::prepare(reusable, &self.scratch, ads, &self.privileges).map(Some),
        };
        let to_rejection =
            |path: &Path, error| RunOutcome::Refused { reason: format!("cannot create {path:?}: {error}") };
        *scratch = prepared.map_err(|error| to_rejection(&self.scratch, error))?;
        if let Some(path) = &self.cgroup {
            *cgroup = Some(Cgroup::create(path, self.limits).map_err(|error| to_rejection(path, error))?);
        }
        Ok(())
    }

    /// Starts the process, as the leader of a new process group.
    pub fn start(&self, cgroup: Option<&Cgroup>) -> Result<Pid, RunOutcome> {
        let mut command = self.wrap_program(self.program.as_os_str(), |program| {
            let mut command = Command::new(program);
            command.env_clear().envs(self.environment.iter().map(|(name, value)| (name, value)));
            command
        });
        command.args(&self.arguments);
        let streams = self.open_streams()?;
        let start = || {
            // `Command` replaces a string with a NUL byte by a placeholder, and only its own `spawn` reports the error.
            let has_nul_byte = self.program.as_os_str().as_encoded_bytes().contains(&0)
                || self.arguments.iter().any(|argument| argument.contains('\0'));
            let has_hooks = cgroup.is_some() || !self.hidden_devices.is_empty() || self.nice_increment > 0;
            if !has_hooks && !has_nul_byte && vfork::supports_privileges(&self.privileges) {
                return vfork::spawn(&command, &streams, &self.iwd, &self.privileges);
            }
            attach_streams(&mut command, streams);
            self.lower_priority(&mut command);
            mounts::hide_devices(&mut command, self.hidden_devices.clone());
            self.privileges.apply_to_command(&mut command)?;
            set_chdir_and_exec(&mut command, self.iwd.clone())?;
            spawn(&mut command, cgroup)
        };
        start().map_err(|error| self.to_start_failure(&error))
    }

    /// Makes the process of `command` add `nice_increment` to its nice value.
    #[allow(unsafe_code)]
    pub fn lower_priority(&self, command: &mut Command) {
        let increment = self.nice_increment;
        if increment > 0 {
            // SAFETY: the hook only makes system calls.
            unsafe { command.pre_exec(move || Ok(rustix::process::nice(increment).map(drop)?)) };
        }
    }

    pub fn open_streams(&self) -> Result<[Option<File>; 3], RunOutcome> {
        let open_input = |path: &Path| {
            self.open(path, OFlag::O_RDONLY)
                .map_err(|error| self.to_failure(CANNOT_OPEN_INPUT, "read the input file", path, &error))
        };
        let open_output = |path: &Path, stdout: Option<&File>| {
            self.open(path, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC)
                .and_then(|file| share_if_same_file(file, stdout))
                .map_err(|error| self.to_failure(CANNOT_OPEN_OUTPUT, "write the output file", path, &error))
        };
        let input = self.input.as_deref().map(open_input).transpose()?;
        let output = self.output.as_deref().map(|path| open_output(path, None)).transpose()?;
        let error = self.error.as_deref().map(|path| open_output(path, output.as_ref())).transpose()?;
        Ok([input, output, error])
    }

    /// Opens `path` without blocking on a named pipe, because a blocked starter cannot receive commands.
    fn open(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let file = self.privileges.open(path, flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
        Ok(file)
    }

    fn to_start_failure(&self, error: &io::Error) -> RunOutcome {
        // Only an oversized command line is the job's fault if the wrapper cannot be started.
        if let Some(wrapper) = self.wrapper.as_ref().filter(|_| get_errno(error) != Errno::E2BIG) {
            return RunOutcome::Refused { reason: format!("cannot start USER_JOB_WRAPPER {wrapper:?}: {error}") };
        }
        let hint = match get_errno(error) {
            Errno::ENOENT if self.privileges.run_as_user(|| self.program.exists()).unwrap_or(false) => {
                "; the file exists, so the interpreter on its #! line does not, or that line ends in CRLF"
            }
            Errno::ENOEXEC => "; a script must begin with a line such as #!/bin/sh",
            _ => "",
        };
        let mut outcome = self.to_failure(CANNOT_START, "start", &self.program, error);
        if let RunOutcome::Held { reason, .. } = &mut outcome {
            reason.push_str(hint);
        }
        outcome
    }

    /// Returns a hold, or a rejection if `error` is a resource shortage on the machine.
    fn to_failure(&self, code: i64, action: &str, path: &Path, error: &io::Error) -> RunOutcome {
        let hint = if get_errno(error) == Errno::EACCES && !self.uses_file_transfer {
            self.privileges.get_permission_hint()
        } else {
            ""
        };
        let reason = format!("cannot {action} {path:?}: {error}{hint}");
        match get_errno(error) {
            Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE => RunOutcome::Refused { reason },
            errno => RunOutcome::Held { code, subcode: errno as i64, reason },
        }
    }
}

pub fn attach_streams(command: &mut Command, streams: [Option<File>; 3]) -> &mut Command {
    let [input, output, error] = streams.map(|file| file.map_or_else(Stdio::null, Stdio::from));
    command.stdin(input).stdout(output).stderr(error)
}

/// Spawns `command` as the leader of a new process group, in `cgroup` if given.
pub fn spawn(command: &mut Command, cgroup: Option<&Cgroup>) -> io::Result<Pid> {
    command.process_group(0);
    match cgroup {
        Some(cgroup) => cgroup.spawn(command),
        None => Ok(Pid::from_raw(command.spawn()?.id() as i32)),
    }
}

/// Adds the last `pre_exec` hook. `Command` itself would change directory before privileges are dropped, and would pass
/// a file that is not an executable to a shell.
#[allow(unsafe_code)]
fn set_chdir_and_exec(command: &mut Command, directory: PathBuf) -> io::Result<()> {
    let (arguments, variables) = vfork::build_exec_strings(command)?;
    // SAFETY: a starter is single-threaded, so its child is not limited to async-signal-safe calls.
    unsafe {
        command
            .pre_exec(move || match chdir(&directory).and_then(|()| execve(&arguments[0], &arguments, &variables))? {})
    };
    Ok(())
}

/// Two streams that write to one file must share a file offset, or they would overwrite each other.
fn share_if_same_file(file: File, stdout: Option<&File>) -> io::Result<File> {
    let get_file_id = |file: &File| file.metadata().map(|metadata| (metadata.dev(), metadata.ino()));
    match stdout {
        Some(stdout) if get_file_id(stdout)? == get_file_id(&file)? => stdout.try_clone(),
        _ => Ok(file),
    }
}

fn get_errno(error: &io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw)
}
