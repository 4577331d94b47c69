//! Receives the state machine's signal requests for one run, and tracks the resulting state.

use std::time::Duration;

use kuntur_protocol::messages::RunOutcome;
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout_at};

pub enum SignalRequest {
    Send(i32),
    /// See [`crate::Effect::Finish`].
    Finish {
        signal: i32,
        timeout: Duration,
    },
}

pub struct RunSignals {
    receiver: mpsc::UnboundedReceiver<SignalRequest>,
    /// When a finishing run is killed.
    finish_deadline: Option<Instant>,
    /// When the starter kills the run, on `CLOCK_MONOTONIC`. A cron job has no lease.
    pub lease_deadline: watch::Receiver<Option<Duration>>,
    pub is_suspended: bool,
    /// Whether the run has been sent a terminating signal.
    pub is_vacating: bool,
    pub is_killed: bool,
    /// Whether its gang has completed. Unlike `is_vacating`, this does not affect output transfer.
    pub is_finishing: bool,
}

impl RunSignals {
    pub fn channel() -> (mpsc::UnboundedSender<SignalRequest>, RunSignals) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let lease_deadline = watch::channel(None).1;
        (
            sender,
            RunSignals {
                receiver,
                finish_deadline: None,
                lease_deadline,
                is_suspended: false,
                is_vacating: false,
                is_killed: false,
                is_finishing: false,
            },
        )
    }

    /// Returns the next signal to send, or `None` if the channel is closed.
    pub async fn receive(&mut self) -> Option<i32> {
        let signal = loop {
            let request = match self.finish_deadline {
                Some(deadline) => timeout_at(deadline, self.receiver.recv()).await,
                None => Ok(self.receiver.recv().await),
            };
            match request {
                Ok(None) => break None,
                Ok(Some(SignalRequest::Send(signal))) => break Some(signal),
                // The schedd repeats its request after each reconnection.
                Ok(Some(SignalRequest::Finish { .. })) if self.is_finishing => {}
                Ok(Some(SignalRequest::Finish { signal, timeout })) => {
                    self.is_finishing = true;
                    self.finish_deadline = Instant::now().checked_add(timeout);
                    return Some(signal);
                }
                Err(_) => return self.finish_deadline.take().map(|_| SIGKILL as i32),
            }
        };
        match signal.unwrap_or(SIGKILL as i32) {
            number if number == SIGSTOP as i32 || number == SIGCONT as i32 => {
                self.is_suspended = number == SIGSTOP as i32
            }
            number => {
                self.is_vacating = true;
                self.is_killed |= number == SIGKILL as i32;
            }
        }
        signal
    }

    /// Runs `step`, which precedes the job, and then waits while the run is suspended. Returns the run's outcome as the
    /// error if the job must not start.
    pub async fn run_before_start<T>(
        &mut self,
        step: impl Future<Output = Result<T, RunOutcome>>,
    ) -> Result<T, RunOutcome> {
        let result = tokio::select! {
            biased;
            result = step => Some(result?),
            () = self.wait_until(|signals| signals.is_vacating || signals.is_finishing) => None,
        };
        self.wait_until(|signals| signals.is_vacating || signals.is_finishing || !signals.is_suspended).await;
        if self.is_finishing {
            return Err(RunOutcome::stopped());
        }
        // The state machine replaces this outcome with its reason for the signal.
        result.filter(|_| !self.is_vacating).ok_or(RunOutcome::Signalled(SIGKILL as i32))
    }

    /// Receives signals, without forwarding them to a process, until `condition` is true.
    pub async fn wait_until(&mut self, condition: impl Fn(&RunSignals) -> bool) {
        while !condition(self) {
            self.receive().await;
        }
    }
}
