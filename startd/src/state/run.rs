//! One execution of a job on a claim, from its launch until all of its processes have exited.

use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::{PreemptionReason, RunId, attr};
use kuntur_protocol::messages::RunOutcome;
use nix::sys::signal::Signal;

use super::usage::RunUsage;

pub const LEASE_EXPIRED: &str = "the lease expired without a response from the schedd";

pub struct Run {
    pub id: RunId,
    pub lease: Lease,
    /// When its process was reported as started.
    pub started_at: Option<Duration>,
    /// Whether the job exited without being signalled, and only its output transfer remains.
    pub has_exited: bool,
    /// The reason, if the owner's `SUSPEND` expression has suspended it.
    pub owner_suspension: Option<String>,
    /// Whether the schedd has suspended it for a user. That time counts as run time, so that it cannot extend a
    /// retirement.
    pub is_suspended_by_user: bool,
    /// Whether its processes have been sent `SIGSTOP`, for any reason.
    pub is_stopped: bool,
    /// The reason for which the machine has suspended it.
    machine_suspension: Option<String>,
    pub next_policy_evaluation_at: Option<Duration>,
    pub eviction: Option<Eviction>,
    pub usage: Option<Box<RunUsage>>,
    /// Its run time up to the last suspension.
    accumulated_run_time: Duration,
    /// When it was last started or resumed. `None` during a `machine_suspension`.
    running_since: Option<Duration>,
}

/// The startd's decision to end a run.
pub struct Eviction {
    pub outcome: RunOutcome,
    /// When `SIGKILL` is due. `None` once it has been sent.
    pub kill_at: Option<Duration>,
}

pub fn build_eviction(reason: &str, preemption_reason: Option<PreemptionReason>) -> RunOutcome {
    RunOutcome::Evicted { reason: reason.to_owned(), preemption_reason }
}

/// The signal that asks a run to exit, and the time until `SIGKILL`.
#[derive(Clone, Copy)]
pub struct KillPolicy {
    pub signal: Signal,
    pub grace_period: Duration,
}

impl KillPolicy {
    pub const IMMEDIATE: KillPolicy = KillPolicy { signal: Signal::SIGKILL, grace_period: Duration::ZERO };

    /// Uses the job's `KillSig`, which is a number or a name with or without `SIG`.
    pub fn graceful(job: &Ad, grace_period: Duration) -> KillPolicy {
        let text =
            job.string(&*attr::KILL_SIG).or_else(|| Some(job.int(&*attr::KILL_SIG)?.to_string())).unwrap_or_default();
        let signal = match text.parse::<i32>() {
            Ok(number) => Signal::try_from(number),
            Err(_) => format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG")).parse(),
        };
        KillPolicy { signal: signal.unwrap_or(Signal::SIGTERM), grace_period }
    }
}

#[derive(Clone, Copy)]
pub struct Lease {
    pub duration: Duration,
    /// The send time of the last message that the schedd acknowledged.
    pub start: Duration,
    /// The time of the last renewal attempt.
    pub last_attempt_at: Duration,
}

impl Lease {
    pub fn get_renewal_time(self) -> Duration {
        self.start.max(self.last_attempt_at).saturating_add((self.duration / 4).max(Duration::from_millis(10)))
    }

    /// Returns a time early enough for the processes to have exited when the lease expires.
    pub fn get_kill_time(self) -> Duration {
        self.get_expiry_time().saturating_sub((self.duration / 10).min(Duration::from_secs(10)))
    }

    /// Returns a time after `get_kill_time`, so that a responsive startd acts first.
    pub fn get_starter_deadline(self) -> Duration {
        self.get_kill_time() + (self.get_expiry_time() - self.get_kill_time()) / 4
    }

    pub fn get_expiry_time(self) -> Duration {
        self.start.saturating_add(self.duration)
    }
}

impl Run {
    pub fn new(id: RunId, lease: Lease, now: Duration) -> Run {
        Run {
            id,
            lease,
            started_at: None,
            has_exited: false,
            owner_suspension: None,
            is_suspended_by_user: false,
            is_stopped: false,
            machine_suspension: None,
            next_policy_evaluation_at: None,
            eviction: None,
            usage: None,
            accumulated_run_time: Duration::ZERO,
            running_since: Some(now),
        }
    }

    pub fn has_started(&self) -> bool {
        self.started_at.is_some()
    }

    pub fn get_machine_suspension(&self) -> Option<&str> {
        self.machine_suspension.as_deref()
    }

    pub fn set_machine_suspension(&mut self, reason: Option<String>, now: Duration) {
        self.accumulated_run_time = self.get_run_time(now);
        self.running_since = reason.is_none().then_some(now);
        self.machine_suspension = reason;
    }

    /// Returns the run time, excluding suspensions by the machine.
    pub fn get_run_time(&self, now: Duration) -> Duration {
        self.accumulated_run_time + self.running_since.map_or(Duration::ZERO, |since| now.saturating_sub(since))
    }

    /// Starts or escalates an eviction, and returns the signal to send, if any. The first `outcome` is kept, and a
    /// later call can only advance the kill time.
    pub fn evict(&mut self, outcome: RunOutcome, kill_policy: KillPolicy, now: Duration) -> Option<Signal> {
        let is_first = self.eviction.is_none();
        let eviction = self.eviction.get_or_insert(Eviction { outcome, kill_at: Some(Duration::MAX) });
        let kill_at = eviction.kill_at?.min(now.saturating_add(kill_policy.grace_period));
        eviction.kill_at = (now < kill_at && kill_policy.signal != Signal::SIGKILL).then_some(kill_at);
        if eviction.kill_at.is_none() { Some(Signal::SIGKILL) } else { is_first.then_some(kill_policy.signal) }
    }

    /// Returns when `SIGKILL` is due, or `None` once it has been sent.
    pub fn get_kill_time(&self) -> Option<Duration> {
        let eviction_kill_time = self.eviction.as_ref().map_or(Some(Duration::MAX), |eviction| eviction.kill_at);
        eviction_kill_time.map(|time| time.min(self.lease.get_kill_time()))
    }
}
