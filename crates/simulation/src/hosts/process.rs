//! A simulated process, which runs for a fixed time unless a signal suspends or terminates it.

use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use nix::sys::signal::Signal;

/// The job attribute that gives a run's duration in seconds.
pub const RUN_SECONDS: &str = "SimulatedLength";
/// The job attribute that gives the seconds between the soft-kill signal and the exit.
pub const EXIT_DELAY_SECONDS: &str = "SimulatedReaction";
const KILL_DELAY: Duration = Duration::from_millis(5);

pub struct SimulatedProcess {
    started: Duration,
    exit_delay: Duration,
    /// The exit time, unless the process is suspended first.
    end: Duration,
    outcome: RunOutcome,
    stopped_since: Option<Duration>,
}

impl SimulatedProcess {
    pub fn start(job: &Ad, now: Duration) -> SimulatedProcess {
        let get_duration = |name| Duration::try_from_secs_f64(job.number(name).unwrap_or(0.0)).unwrap_or_default();
        let end = now + get_duration(RUN_SECONDS);
        let outcome = RunOutcome::Exited(0);
        SimulatedProcess {
            started: now,
            exit_delay: get_duration(EXIT_DELAY_SECONDS),
            end,
            outcome,
            stopped_since: None,
        }
    }

    pub fn get_end_time(&self) -> Option<Duration> {
        self.stopped_since.is_none().then_some(self.end)
    }

    pub fn handle_signal(&mut self, signal: i32, now: Duration) {
        match Signal::try_from(signal) {
            Ok(Signal::SIGSTOP) => _ = self.stopped_since.get_or_insert(now),
            Ok(Signal::SIGCONT) => self.resume(now),
            Ok(Signal::SIGKILL) => {
                self.resume(now);
                self.terminate_by(now + KILL_DELAY, signal);
            }
            _ => self.terminate_by(self.stopped_since.unwrap_or(now) + self.exit_delay, signal),
        }
    }

    fn resume(&mut self, now: Duration) {
        self.end += self.stopped_since.take().map_or(Duration::ZERO, |since| now - since);
    }

    fn terminate_by(&mut self, time: Duration, signal: i32) {
        if time < self.end {
            self.end = time;
            self.outcome = RunOutcome::Signalled(signal);
        }
    }

    pub fn reap(self) -> (RunOutcome, ResourceUsage) {
        (self.outcome, ResourceUsage { wall: self.end - self.started, ..ResourceUsage::default() })
    }
}
