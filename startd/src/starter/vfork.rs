//! Starts a process without copying the starter's page tables. `Command` does that only without `pre_exec` hooks, and
//! then also resets every signal and maps a new stack.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{io, ptr};

use nix::libc;
use nix::sched::{CloneFlags, clone};
use nix::unistd::{Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, setpgid};

use super::Privileges;

const STACK_BYTES: usize = 64 << 10;

/// With `fs.suid_dumpable = 1`, a user could trace the child after its change of uid, and so write the starter's memory.
static IS_UID_CHANGE_SAFE: LazyLock<bool> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/fs/suid_dumpable").is_ok_and(|mode| mode.trim() != "1"));

/// Returns true if a child that shares the starter's memory can drop to `privileges`.
pub fn supports_privileges(privileges: &Privileges) -> bool {
    match privileges {
        Privileges::Daemon => true,
        Privileges::Submitter(_) | Privileges::LeasedUid(_) => *IS_UID_CHANGE_SAFE,
        // Its hook consumes a ruleset.
        Privileges::Landlock(_) => false,
    }
}

/// Runs the program, arguments and environment of `command` in `directory`, as the leader of a new process group. The
/// caller must be single-threaded, and have no signal handler.
#[allow(unsafe_code)]
pub fn spawn(
    command: &Command,
    streams: &[Option<File>; 3],
    directory: &Path,
    privileges: &Privileges,
) -> io::Result<Pid> {
    let (arguments, variables) = build_exec_strings(command)?;
    let [argument_pointers, variable_pointers] = [&arguments, &variables].map(|strings| to_pointer_array(strings));
    let directory = CString::new(directory.as_os_str().as_encoded_bytes())?;
    let null_device = File::options().read(true).write(true).open("/dev/null")?;
    let [input, output, error] = streams.each_ref().map(|file| file.as_ref().unwrap_or(&null_device).as_fd());
    let mut drop_privileges = privileges.create_drop_hook()?;
    let mut exec = |directory: &CStr| -> io::Result<()> {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        dup2_stdin(input)?;
        dup2_stdout(output)?;
        dup2_stderr(error)?;
        drop_privileges.as_mut().map_or(Ok(()), |hook| hook())?;
        chdir(directory)?;
        // SAFETY: both arrays end with a null pointer, and their strings outlive the call.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(argument_pointers[0], argument_pointers.as_ptr(), variable_pointers.as_ptr());
        }
        Err(io::Error::last_os_error())
    };
    let mut result = Ok(());
    let run_child = Box::new(|| {
        result = exec(&directory);
        1
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this process is suspended until the child has called `execve` or exited, and the child only makes system
    // calls, so it leaves no lock or allocation in the shared memory.
    let pid = unsafe { clone(run_child, &mut [0; STACK_BYTES], flags, Some(libc::SIGCHLD)) }?;
    result.map(|()| pid)
}

/// Returns the arguments, beginning with the program, and the `NAME=value` strings of `command`.
pub fn build_exec_strings(command: &Command) -> io::Result<(Vec<CString>, Vec<CString>)> {
    let arguments = [command.get_program()].into_iter().chain(command.get_args());
    let arguments = arguments.map(|argument| CString::new(argument.as_encoded_bytes()));
    let variables = command.get_envs().map(|(name, value)| [name, "=".as_ref(), value.unwrap_or_default()]);
    let variables = variables.map(|parts| CString::new(parts.map(OsStr::as_encoded_bytes).concat()));
    Ok((arguments.collect::<Result<_, _>>()?, variables.collect::<Result<_, _>>()?))
}

fn to_pointer_array(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}
