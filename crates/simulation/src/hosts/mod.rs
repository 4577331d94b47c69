//! Simulated runtimes. Each passes events to a daemon's state machine and applies its effects in the same order as the
//! real runtime.

mod negotiator;
mod process;
mod schedd;
mod startd;

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use kuntur_model::StateMachine;
pub use negotiator::NegotiatorRuntime;
pub use process::{EXIT_DELAY_SECONDS, RUN_SECONDS};
pub use schedd::ScheddRuntime;
pub use startd::StartdRuntime;

use crate::environment::Environment;
use crate::network::UntypedLinkEvent;

/// Identifies a daemon. Its `Display` output is its name in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Negotiator,
    Schedd(usize),
    Startd(usize),
}

impl Host {
    pub(crate) fn from_name(name: &str) -> Host {
        let parse_index = |prefix| name.strip_prefix(prefix)?.parse().ok();
        let host = parse_index("schedd").map(Host::Schedd).or_else(|| parse_index("node").map(Host::Startd));
        host.unwrap_or_else(|| panic!("the pool has no daemon named {name}"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Negotiator => f.write_str("negotiator"),
            Host::Schedd(index) => write!(f, "schedd{index}"),
            Host::Startd(index) => write!(f, "node{index}"),
        }
    }
}

/// How a daemon stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownMode {
    /// It shuts down on request.
    Graceful,
    /// It exits immediately, and loses uncommitted state.
    Crash,
    /// It exits after its next commit, before sending the messages of that batch. A startd has no store and exits
    /// immediately.
    CrashAfterCommit,
}

/// A host's status after a flush.
pub enum HostStatus {
    /// It waits for events, or until this monotonic deadline.
    Waiting(Option<Duration>),
    Stopped,
}

/// The part of a host that is specific to its daemon. It outlives restarts, like a disk.
pub trait SimulatedRuntime {
    type Daemon: StateMachine;

    /// Creates the state machine, and starts listening and connecting.
    fn boot(&mut self, environment: &mut Environment) -> Result<Self::Daemon>;

    fn to_event(peer: Host, event: UntypedLinkEvent) -> <Self::Daemon as StateMachine>::Event;

    /// Flushes `daemon` and applies its effects, up to the point that `shutdown` specifies. `Waiting` has the deadline of the runtime's own next event.
    fn flush(
        &mut self,
        daemon: &mut Self::Daemon,
        shutdown: Option<ShutdownMode>,
        environment: &mut Environment,
    ) -> Result<HostStatus>;

    /// Called after the daemon has stopped or crashed.
    fn handle_exit(&mut self, _environment: &mut Environment) {}
}

/// A state machine and its runtime.
pub struct DaemonHost<Runtime: SimulatedRuntime> {
    host: Host,
    /// `None` while the daemon is stopped.
    pub daemon: Option<Runtime::Daemon>,
    pub runtime: Runtime,
}

impl<Runtime: SimulatedRuntime> DaemonHost<Runtime> {
    pub fn new(host: Host, runtime: Runtime) -> Self {
        DaemonHost { host, daemon: None, runtime }
    }
}

/// The interface of any [`DaemonHost`]. Only `boot` may be called while the daemon is stopped.
pub trait SimulatedHost {
    fn boot(&mut self, environment: &mut Environment) -> Result<()>;
    fn handle_link_event(&mut self, peer: Host, event: UntypedLinkEvent, environment: &mut Environment);
    /// Ends a batch of events, and stops at the point that `shutdown` specifies.
    fn flush(&mut self, shutdown: Option<ShutdownMode>, environment: &mut Environment) -> Result<HostStatus>;
}

impl<Runtime: SimulatedRuntime> SimulatedHost for DaemonHost<Runtime> {
    fn boot(&mut self, environment: &mut Environment) -> Result<()> {
        self.daemon = Some(self.runtime.boot(environment)?);
        Ok(())
    }

    fn handle_link_event(&mut self, peer: Host, event: UntypedLinkEvent, environment: &mut Environment) {
        let daemon = self.daemon.as_mut().expect("the daemon is running");
        daemon.handle(Runtime::to_event(peer, event), environment.now(self.host));
    }

    fn flush(&mut self, shutdown: Option<ShutdownMode>, environment: &mut Environment) -> Result<HostStatus> {
        let daemon = self.daemon.as_mut().expect("the daemon is running");
        if shutdown != Some(ShutdownMode::Crash)
            && let HostStatus::Waiting(runtime_deadline) = self.runtime.flush(daemon, shutdown, environment)?
        {
            return Ok(HostStatus::Waiting(daemon.next_deadline().into_iter().chain(runtime_deadline).min()));
        }
        self.daemon = None;
        self.runtime.handle_exit(environment);
        Ok(HostStatus::Stopped)
    }
}
