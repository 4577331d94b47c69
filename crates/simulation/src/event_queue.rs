//! The simulated clock and the queue of scheduled events.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Host;
use crate::network::NetworkEvent;

pub enum SimulationEvent {
    Network(NetworkEvent),
    Boot(Host),
    /// Ends the host's batch of events, unless its flush has been rescheduled.
    Flush(Host),
}

#[derive(Default)]
pub struct EventQueue {
    now: Duration,
    /// Events with equal times keep the order in which they were scheduled.
    events: BTreeMap<(Duration, u64), SimulationEvent>,
    sequence_number: u64,
}

impl EventQueue {
    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn schedule(&mut self, time: Duration, event: SimulationEvent) {
        self.sequence_number += 1;
        self.events.insert((time.max(self.now), self.sequence_number), event);
    }

    /// Advances the clock to the next event and returns it. If none is scheduled up to `end`, advances the clock to
    /// `end`.
    pub fn pop_next(&mut self, end: Duration) -> Option<SimulationEvent> {
        let entry = self.events.first_entry().filter(|entry| entry.key().0 <= end);
        self.now = entry.as_ref().map_or(end, |entry| entry.key().0);
        entry.map(|entry| entry.remove())
    }
}
