//! The starter: a process that runs one job at a time for a startd, and cleans up its processes and files.
//!
//! Its stdin is a socket to the startd, with one JSON message per line. When the socket closes, for any reason, the
//! starter kills the job and exits. It also kills the job when the startd stops extending its lease. Its stdout is the
//! startd's lock file, which it only keeps open.
//!
//! A starter consists of two processes: a guard and its child, the worker. Both are subreapers, so if either is killed
//! the other is still an ancestor of all of the job's processes.

pub(crate) mod cgroup;
mod children;
pub(crate) mod container;
mod container_run;
pub(crate) mod landlock;
mod launch;
pub(crate) mod lease;
mod mounts;
pub(crate) mod orphans;
mod privileges;
pub(crate) mod process_tree;
pub(crate) mod scratch;
mod seccomp;
mod synthetic_user;
mod vfork;
mod worker;
mod wrapper;

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
pub(crate) use launch::Launch;
use nix::libc;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
pub(crate) use privileges::Privileges;
use serde::{Deserialize, Serialize};

const WORKER_ARGUMENT: &str = "worker";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StarterCommand {
    /// The job is killed at `lease_deadline`, a time on `CLOCK_MONOTONIC`.
    Start { launch: Box<Launch>, lease_deadline: Option<Duration> },
    /// Replaces `lease_deadline`. It is ignored between jobs.
    ExtendLease(Option<Duration>),
    /// Signals the job's main process. `SIGKILL`, `SIGSTOP` and `SIGCONT` go to all of its processes. It is ignored
    /// between jobs.
    Signal(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StarterReport {
    /// Omitted for a job that ends within `SHORT_JOB_MILLISECONDS`, which saves the schedd a commit.
    Started,
    /// All of the job's processes have exited.
    Ended(RunOutcome, ResourceUsage),
}

pub(crate) fn to_json_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("all paths in a starter message are UTF-8");
    line.push(b'\n');
    line
}

/// Builds a command that runs this executable as a starter. `/proc/self/exe` still works after the file has been
/// replaced.
pub(crate) fn build_command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("kuntur").arg("starter").current_dir("/");
    command
}

/// The entry point of `kuntur starter`. Call it before starting any thread.
pub fn starter_main() -> ExitCode {
    let argument = std::env::args_os().nth(2).unwrap_or_default();
    match reset_process_state()
        .and_then(|()| if argument == WORKER_ARGUMENT { worker::run_worker() } else { run_guard(&argument) })
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kuntur starter: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// `open_file_limit` is the soft `RLIMIT_NOFILE` that jobs get.
fn run_guard(open_file_limit: &OsStr) -> Result<()> {
    let soft_limit = open_file_limit.to_str().and_then(|text| text.parse::<u64>().ok());
    let soft_limit = soft_limit.context("only a startd can run this command")?;
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft_limit.min(hard_limit), hard_limit)?;
    let mut worker = build_command().arg(WORKER_ARGUMENT).spawn()?;
    SigSet::all().thread_block()?;
    worker.wait()?;
    children::kill_all(&mut ResourceUsage::default());
    Ok(())
}

/// Resets the descriptors and signal state that the startd inherited, so that jobs do not inherit them.
fn reset_process_state() -> Result<()> {
    prctl::set_name(c"kuntur-starter")?;
    prctl::set_child_subreaper(true)?;
    // Otherwise a job could name a file in `/proc/self` as its input and read this process's secrets.
    prctl::set_dumpable(false)?;
    close_inherited_files()?;
    restore_default_signals();
    Ok(SigSet::empty().thread_set_mask()?)
}

fn close_inherited_files() -> Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
    let descriptors: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|descriptor| *descriptor > 2) {
        // The listing's own descriptor is closed already.
        let _ = nix::unistd::close(descriptor);
    }
    Ok(())
}

/// `SIGPIPE` stays ignored here, and `Command` restores it for the job.
#[allow(unsafe_code)]
fn restore_default_signals() {
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: the default disposition runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}
