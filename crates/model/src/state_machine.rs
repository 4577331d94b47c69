//! The interface of the three daemons' state machines.

use std::time::Duration;

use crate::Now;

/// A daemon's logic, without I/O. A runtime drives it in production, and the simulation does so in tests.
///
/// The runtime passes a batch of events to `handle`, calls `flush`, performs the effects, and then waits for the next
/// event or for `next_deadline`.
pub trait StateMachine {
    type Event;
    type Effects;

    /// Applies `event`. Its effects are buffered until the next `flush`.
    fn handle(&mut self, event: Self::Event, now: Now);

    /// Runs the timers that have expired at `now`, and returns all buffered effects.
    fn flush(&mut self, now: Now) -> Self::Effects;

    /// Returns the monotonic time at which `flush` must be called if no event arrives first.
    fn next_deadline(&self) -> Option<Duration>;
}
