//! The startd's handle to a starter process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;

use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::execute::ExecuteEnvironment;
use super::signals::RunSignals;
use crate::starter::{self, Launch, StarterCommand, StarterReport};

/// A starter process. Dropping this closes its socket, which makes the process exit.
pub struct Starter {
    pub pid: Pid,
    process: Child,
    socket: Lines<BufReader<UnixStream>>,
}

impl Starter {
    pub fn spawn(execute: &ExecuteEnvironment) -> io::Result<Starter> {
        let (startd_socket, starter_socket) = std::os::unix::net::UnixStream::pair()?;
        startd_socket.set_nonblocking(true)?;
        let mut command = starter::build_command();
        command.arg(execute.job_open_file_limit.to_string());
        // A separate process group keeps it alive if the startd's whole group is signalled.
        command.stdin(OwnedFd::from(starter_socket)).stdout(execute.lock.try_clone()?).process_group(0);
        let process = Command::from(command).spawn()?;
        let pid = Pid::from_raw(process.id().unwrap_or_default() as i32);
        Ok(Starter { pid, process, socket: BufReader::new(UnixStream::from_std(startd_socket)?).lines() })
    }

    pub fn is_running(&mut self) -> io::Result<bool> {
        Ok(self.process.try_wait()?.is_none())
    }

    /// Closes the socket immediately, and returns a future that waits for the process to exit.
    pub fn shut_down(self) -> impl Future<Output = ()> {
        let Starter { mut process, socket, .. } = self;
        drop(socket);
        async move { _ = process.wait().await }
    }

    /// Runs `launch`. Returns `None` if the starter died or the signal channel was closed.
    pub async fn run(
        &mut self,
        launch: Launch,
        signals: &mut RunSignals,
        on_started: impl Fn(),
    ) -> Option<(RunOutcome, ResourceUsage)> {
        let mut deadlines = signals.lease_deadline.clone();
        let lease_deadline = *deadlines.borrow_and_update();
        self.send_command(&StarterCommand::Start { launch: Box::new(launch), lease_deadline }).await?;
        loop {
            tokio::select! {
                signal = signals.receive() => self.send_command(&StarterCommand::Signal(signal?)).await?,
                Ok(()) = deadlines.changed() => {
                    let deadline = *deadlines.borrow_and_update();
                    self.send_command(&StarterCommand::ExtendLease(deadline)).await?
                }
                line = self.socket.next_line() => match serde_json::from_str(&line.ok()??).ok()? {
                    StarterReport::Started => on_started(),
                    StarterReport::Ended(outcome, usage) => return Some((outcome, usage)),
                },
            }
        }
    }

    async fn send_command(&mut self, command: &StarterCommand) -> Option<()> {
        self.socket.get_mut().write_all(&starter::to_json_line(command)).await.ok()
    }
}
