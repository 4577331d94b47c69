//! Version 2 cgroups: the startd's delegated cgroup, and a child cgroup for each job.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, ensure};
use kuntur_protocol::messages::RunOutcome;
use nix::libc;
use nix::unistd::Pid;

use crate::limits::{ResourceLimits, build_memory_hold};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The leaf for the startd and its starters, because a cgroup that enables controllers for its children cannot contain
/// processes.
const DAEMON_CGROUP: &str = "kuntur_daemon";
const JOB_CGROUP_PREFIX: &str = "job_";
/// The kernel's default.
pub const PERIOD_MICROSECONDS: i64 = 100_000;
/// The eviction reason for a job that the OOM killer killed while it was within its own limit.
pub const MACHINE_OUT_OF_MEMORY: &str = "the machine ran out of memory";
/// The kernel's `PID_MAX_LIMIT`, above which it rejects a `pids.max`.
const MAX_PIDS: i64 = 1 << 22;
const MAX_REMOVAL_ATTEMPTS: usize = 1000;

/// Enables controllers in this process's cgroup, if it is delegated, and returns its path. Call it before starting any
/// process.
pub fn acquire_delegated_cgroup() -> Result<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let own_cgroup = membership
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .context("the startd is not in a version 2 cgroup")?;
    let current_cgroup = Path::new(CGROUP_ROOT).join(own_cgroup);
    // A startd that has restarted itself is already in the leaf.
    let own_cgroup = Path::new(CGROUP_ROOT).join(own_cgroup.trim_suffix(&format!("/{DAEMON_CGROUP}")));
    let own_pid = process::id().to_string();
    let controllers = fs::read_to_string(own_cgroup.join("cgroup.controllers")).unwrap_or_default();
    let has_controller = |controller: &str| controllers.split_whitespace().any(|available| available == controller);
    ensure!(has_controller("memory"), "the startd's cgroup has no version 2 memory controller");
    ensure!(own_cgroup.join("cgroup.kill").exists(), "the startd is in the root cgroup, or Linux is older than 5.14");
    ensure!(
        fs::read_to_string(current_cgroup.join("cgroup.procs"))?.trim() == own_pid,
        "the startd's cgroup contains other processes"
    );
    let create_subtree = || {
        fs::create_dir_all(own_cgroup.join(DAEMON_CGROUP))?;
        write_control_file(&own_cgroup.join(DAEMON_CGROUP), "cgroup.procs", &own_pid)?;
        for controller in ["memory", "cpu", "pids"].into_iter().filter(|controller| has_controller(controller)) {
            write_control_file(&own_cgroup, "cgroup.subtree_control", &format!("+{controller}"))?;
        }
        let children = fs::read_dir(&own_cgroup)?.flatten();
        for stale in children.filter(|child| child.file_name().to_string_lossy().starts_with(JOB_CGROUP_PREFIX)) {
            remove(&stale.path());
        }
        io::Result::Ok(())
    };
    create_subtree().with_context(|| format!("cannot create child cgroups in {}", own_cgroup.display()))?;
    Ok(own_cgroup)
}

/// Returns the cgroup path for the job whose scratch directory is `scratch`.
pub fn get_job_cgroup_path(parent_cgroup: &Path, scratch: &Path) -> PathBuf {
    parent_cgroup.join(format!("{JOB_CGROUP_PREFIX}{}", scratch.file_name().unwrap_or_default().display()))
}

/// Returns `path` relative to the root of the hierarchy, as container runtimes expect it.
pub fn get_hierarchy_path(path: &Path) -> PathBuf {
    Path::new("/").join(path.strip_prefix(CGROUP_ROOT).unwrap_or(path))
}

/// A job's cgroup. Dropping it kills all of its processes.
pub struct Cgroup {
    path: PathBuf,
    memory_mib: Option<i64>,
}

impl Cgroup {
    pub fn create(path: &Path, limits: ResourceLimits) -> io::Result<Cgroup> {
        fs::create_dir(path)?;
        let cgroup = Cgroup { path: path.to_owned(), memory_mib: limits.memory_mib };
        // The kernel may lack swap accounting, and the CPU and process controllers may not be delegated.
        let write_if_present = |name, value: String| {
            if path.join(name).exists() { write_control_file(path, name, &value) } else { Ok(()) }
        };
        if let Some(mib) = limits.memory_mib {
            // At the limit the kernel drops the job's page cache, and kills only when that does not help.
            write_control_file(path, "memory.max", &format!("{mib}M"))?;
            write_control_file(path, "memory.oom.group", "1")?;
            write_if_present("memory.swap.max", "0".into())?;
        }
        write_if_present("cpu.weight", (limits.cores * 10).clamp(1, 10_000).to_string())?;
        if let Some(count) = limits.max_tasks {
            write_if_present("pids.max", count.min(MAX_PIDS).to_string())?;
        }
        if limits.has_cpu_quota {
            write_if_present(
                "cpu.max",
                format!("{} {PERIOD_MICROSECONDS}", limits.cores.max(1) * PERIOD_MICROSECONDS),
            )?;
        }
        Ok(cgroup)
    }

    /// Spawns `command` directly in this cgroup, because migrating a process takes milliseconds. The caller must be
    /// single-threaded.
    #[allow(unsafe_code)]
    pub fn spawn(&self, command: &mut Command) -> io::Result<Pid> {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        let directory = File::open(&self.path)?;
        let (mut errno_reader, mut errno_writer) = io::pipe()?;
        // The first, the fifth and the last field of `struct clone_args`: flags, exit signal and cgroup.
        let arguments = [CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, directory.as_raw_fd() as u64];
        // SAFETY: with these flags `clone3` acts as `fork`, and no other thread exists to hold a lock that the child
        // needs.
        match unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                let _ = errno_writer.write_all(&command.exec().raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
                // SAFETY: `_exit` has no preconditions. It keeps the child from running its parent's destructors.
                unsafe { libc::_exit(1) }
            }
            child => {
                drop(errno_writer);
                let mut errno = [0; 4];
                match errno_reader.read_exact(&mut errno) {
                    Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
                    Err(_) => Ok(Pid::from_raw(child as i32)),
                }
            }
        }
    }

    pub fn kill(&self) {
        let _ = write_control_file(&self.path, "cgroup.kill", "1");
    }

    /// Returns a hold if the OOM killer killed the job at its own limit, and an eviction if the machine ran out of
    /// memory.
    pub fn get_oom_outcome(&self) -> Option<RunOutcome> {
        let mib = self.memory_mib?;
        let events = fs::read_to_string(self.path.join("memory.events")).ok()?;
        let has_event = |event| {
            events.lines().filter_map(|line| line.split_once(' ')).any(|(name, count)| name == event && count != "0")
        };
        has_event("oom_kill").then(|| match has_event("oom") {
            true => hold_for_memory_limit(mib),
            false => RunOutcome::Evicted { reason: MACHINE_OUT_OF_MEMORY.to_owned(), preemption_reason: None },
        })
    }
}

/// Returns the outcome of a job that the kernel killed at its memory limit.
pub fn hold_for_memory_limit(limit_mib: i64) -> RunOutcome {
    build_memory_hold(
        &format!("the job needed more than the {limit_mib} MiB of memory that its slot has"),
        limit_mib as u64,
    )
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Kills all processes in the cgroup at `path`, and deletes it and its descendants.
pub fn remove(path: &Path) {
    for _ in 0..MAX_REMOVAL_ATTEMPTS {
        if !fs::remove_dir(path).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
            return;
        }
        let _ = write_control_file(path, "cgroup.kill", "1");
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        for child in entries.map(|entry| entry.path()).filter(|child| child.is_dir()) {
            remove(&child);
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn write_control_file(cgroup: &Path, name: &str, value: &str) -> io::Result<()> {
    File::options().write(true).open(cgroup.join(name))?.write_all(value.as_bytes())
}
