//! The time, as it is passed to the state machines.

use std::time::{Duration, Instant, SystemTime};

/// One instant on the wall clock and on the monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Now {
    /// The time since the Unix epoch. It can jump, so it is used only for ads and logs.
    pub wall: Duration,
    /// The time since the daemon started. Leases and timers use it.
    pub monotonic: Duration,
}

impl Now {
    /// Returns the wall clock in whole seconds, as `time()` does in an expression.
    pub fn unix(self) -> i64 {
        self.wall.as_secs() as i64
    }
}

/// The system clocks. Only a daemon's runtime reads them, never its state machine.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Clock {
        Clock(Instant::now())
    }

    /// Returns the current Unix time in seconds.
    pub fn unix() -> i64 {
        Clock::start().now().unix()
    }

    pub fn now(self) -> Now {
        Now { wall: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), monotonic: self.0.elapsed() }
    }

    /// Converts a monotonic time of this clock to an `Instant`. Returns `None` on overflow.
    pub fn to_instant(self, monotonic: Duration) -> Option<Instant> {
        self.0.checked_add(monotonic)
    }
}
