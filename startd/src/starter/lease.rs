//! The deadline at which a starter kills its job unless the startd has extended it, so that a frozen startd cannot leave
//! a job running beside its rerun. Deadlines are times on `CLOCK_MONOTONIC`, which both processes read.

use std::time::Duration;

use nix::poll::PollTimeout;
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

pub fn get_monotonic_time() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has CLOCK_MONOTONIC").into()
}

pub struct LeaseTimer {
    deadline: Option<Duration>,
    /// Sends this process `SIGCONT` at the deadline, in case it was stopped together with the startd.
    timer: Timer,
}

impl LeaseTimer {
    pub fn new() -> nix::Result<LeaseTimer> {
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
        Ok(LeaseTimer { deadline: None, timer: Timer::new(ClockId::CLOCK_MONOTONIC, event)? })
    }

    pub fn set_deadline(&mut self, deadline: Option<Duration>) -> nix::Result<()> {
        self.deadline = deadline;
        // A time of zero disarms the timer.
        let expiration = Expiration::OneShot(deadline.unwrap_or_default().into());
        self.timer.set(expiration, TimerSetTimeFlags::TFD_TIMER_ABSTIME)
    }

    pub fn has_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= get_monotonic_time())
    }

    /// Returns the time until the deadline, rounded up to a millisecond.
    pub fn get_poll_timeout(&self) -> PollTimeout {
        let Some(deadline) = self.deadline else { return PollTimeout::NONE };
        PollTimeout::try_from(deadline.saturating_sub(get_monotonic_time()).as_millis() + 1).unwrap_or(PollTimeout::MAX)
    }
}
