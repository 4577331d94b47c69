//! The starter's worker process, which executes the startd's commands.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

use anyhow::{Context, Result};
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, setsid};

use super::cgroup::Cgroup;
use super::children::{self, ReapResult};
use super::container::Container;
use super::lease::LeaseTimer;
use super::scratch::{self, ScratchDirectory};
use super::{Launch, StarterCommand, StarterReport, container_run, process_tree};
use crate::state::LEASE_EXPIRED;

/// A job that runs for this long is reported as started.
const SHORT_JOB_MILLISECONDS: u16 = 5;
/// How long an unmodified scratch directory is kept for the next job.
const SCRATCH_REUSE_MILLISECONDS: u16 = 100;

/// Runs jobs until the startd closes the socket.
pub fn run_worker() -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr().context("only a startd can run this command")?;
    // Jobs must not have access to the startd's terminal.
    setsid()?;
    let child_signal_fd =
        SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let lease = LeaseTimer::new()?;
    let mut worker = Worker { startd: BufReader::new(socket), child_signal_fd, lease, scratch: None, cgroup: None };
    let mut transfer_directory = None;
    while let Some(command) = worker.read_command() {
        if let StarterCommand::Start { launch, lease_deadline } = command {
            worker.lease.set_deadline(lease_deadline)?;
            worker.run_job(&launch)?;
            transfer_directory = launch.uses_file_transfer.then_some(launch.scratch);
        }
    }
    // If the startd was killed, it has not deleted the last job's directory.
    if let Some(directory) = transfer_directory {
        let _ = scratch::remove(&directory);
    }
    Ok(())
}

pub struct Worker {
    startd: BufReader<UnixStream>,
    child_signal_fd: SignalFd,
    lease: LeaseTimer,
    /// The running job's directory, or one that is kept for reuse.
    scratch: Option<ScratchDirectory>,
    pub cgroup: Option<Cgroup>,
}

/// The role of a supervised process.
#[derive(Clone, Copy)]
pub enum ProcessRole<'a> {
    /// A step before the job. Any terminating signal kills it with `SIGKILL`.
    Setup,
    Job,
    /// The Podman or Docker client that is attached to this container.
    EngineClient(&'a Container),
}

#[derive(PartialEq)]
enum WakeReason {
    Command,
    ChildEnded,
    Timeout,
}

impl Worker {
    fn run_job(&mut self, launch: &Launch) -> Result<()> {
        let start_time = Instant::now();
        let mut usage = ResourceUsage::default();
        let prepared = launch.prepare(&mut self.scratch, &mut self.cgroup);
        // The job inherits it, and its stdout and stderr are created with it.
        let previous_umask = launch.umask.get_bits().map(|bits| umask(Mode::from_bits_truncate(bits)));
        let outcome = match (prepared, &launch.container) {
            (Ok(()), _) if self.lease.has_expired() => RunOutcome::Refused { reason: LEASE_EXPIRED.to_owned() },
            (Ok(()), None) => launch
                .start(self.cgroup.as_ref())
                .map_or_else(Ok, |main_pid| self.supervise_process(main_pid, ProcessRole::Job, &mut usage))?,
            (Ok(()), Some(container)) => container_run::run(self, launch, container, &mut usage)?,
            (Err(outcome), _) => outcome,
        };
        _ = previous_umask.map(umask);
        if let Some(cgroup) = &self.cgroup {
            cgroup.kill();
        }
        children::kill_all(&mut usage);
        let outcome = launch.read_wrapper_failure(&outcome).unwrap_or(outcome);
        let outcome = self.cgroup.as_ref().and_then(Cgroup::get_oom_outcome).unwrap_or(outcome);
        self.send_report(&StarterReport::Ended(outcome, ResourceUsage { wall: start_time.elapsed(), ..usage }));
        // Clean up after the report, so that the schedd stores the result concurrently.
        self.cgroup = None;
        self.scratch = self
            .scratch
            .take()
            .filter(|_| scratch::is_reusable_under(&launch.privileges))
            .and_then(ScratchDirectory::recycle_if_unmodified);
        if self.wait_for_event(SCRATCH_REUSE_MILLISECONDS.into())? != WakeReason::Command {
            self.scratch = None;
        }
        Ok(())
    }

    /// Forwards signals until `main_pid` exits, `SIGKILL` is requested, or the lease expires.
    pub fn supervise_process(
        &mut self,
        main_pid: Pid,
        role: ProcessRole,
        usage: &mut ResourceUsage,
    ) -> Result<RunOutcome> {
        // `SIGCHLD` is blocked only while a job runs, because a new job would inherit the mask.
        let child_signal = SigSet::from(Signal::SIGCHLD);
        child_signal.thread_block()?;
        let mut unreported_since = (!matches!(role, ProcessRole::Setup)).then(Instant::now);
        let outcome = loop {
            let wake_reason = match children::reap_child(usage) {
                ReapResult::Child(pid, status) if pid == main_pid => break to_outcome(status),
                ReapResult::Child(..) => continue,
                _ if unreported_since.is_some() => self.wait_for_event(SHORT_JOB_MILLISECONDS.into())?,
                _ => self.wait_for_event(self.lease.get_poll_timeout())?,
            };
            let is_short = |start_time: &Instant| start_time.elapsed().as_millis() < SHORT_JOB_MILLISECONDS.into();
            if unreported_since
                .take_if(|start_time| wake_reason != WakeReason::ChildEnded || !is_short(start_time))
                .is_some()
            {
                self.send_report(&StarterReport::Started);
            }
            // Handle pending commands first, because one of them may extend the lease.
            if self.lease.has_expired()
                && wake_reason != WakeReason::Command
                && self.wait_for_event(PollTimeout::ZERO)? != WakeReason::Command
            {
                break RunOutcome::Evicted { reason: LEASE_EXPIRED.to_owned(), preemption_reason: None };
            }
            if wake_reason != WakeReason::Command {
                continue;
            }
            let signal = match self.read_command() {
                Some(StarterCommand::Signal(number)) => Signal::try_from(number).unwrap_or(Signal::SIGTERM),
                Some(StarterCommand::ExtendLease(deadline)) => {
                    self.lease.set_deadline(deadline)?;
                    continue;
                }
                _ => Signal::SIGKILL,
            };
            match (signal, role) {
                (Signal::SIGKILL, _) => break RunOutcome::Signalled(Signal::SIGKILL as i32),
                (_, ProcessRole::EngineClient(container)) if container.send_signal(signal) => {}
                (Signal::SIGSTOP, _) => process_tree::stop_descendants(),
                (Signal::SIGCONT, _) => process_tree::continue_descendants(),
                (_, ProcessRole::Setup) => break RunOutcome::Signalled(Signal::SIGKILL as i32),
                _ => _ = kill(main_pid, signal),
            }
        };
        child_signal.thread_unblock()?;
        Ok(outcome)
    }

    /// Waits until a command is readable, a child exits, or `timeout` elapses.
    fn wait_for_event(&self, timeout: PollTimeout) -> Result<WakeReason> {
        if !self.startd.buffer().is_empty() {
            return Ok(WakeReason::Command);
        }
        let sources = [self.startd.get_ref().as_fd(), self.child_signal_fd.as_fd()];
        let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
        if poll(&mut sources, timeout)? == 0 {
            return Ok(WakeReason::Timeout);
        }
        Ok(self.child_signal_fd.read_signal()?.map_or(WakeReason::Command, |_| WakeReason::ChildEnded))
    }

    /// Returns `None` once the startd has closed the socket.
    fn read_command(&mut self) -> Option<StarterCommand> {
        let mut line = String::new();
        self.startd.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }

    /// Write errors are ignored, because the next read detects a closed socket.
    fn send_report(&self, report: &StarterReport) {
        let _ = self.startd.get_ref().write_all(&super::to_json_line(report));
    }
}

fn to_outcome(status: ExitStatus) -> RunOutcome {
    status.signal().map_or_else(|| RunOutcome::Exited(status.code().unwrap_or_default()), RunOutcome::Signalled)
}
