//! The conditions that prevent the machine from starting jobs: a shutdown, a machine fault or a drain.

use kuntur_model::Now;

use super::collector_updates::CollectorUpdates;
use super::commands::DRAINING;
use super::{Lifecycle, STOPPING, Startd};

impl Startd {
    /// Returns the reason why the machine cannot start jobs, or `None` if it can.
    pub(super) fn get_unavailable_reason(&self) -> Option<&str> {
        let stopping = (self.lifecycle != Lifecycle::Serving).then_some(STOPPING);
        stopping.or(self.fault.as_deref()).or(self.drain.as_ref().map(|_| DRAINING))
    }

    /// Running jobs continue during a fault, since their processes may be unaffected.
    pub(super) fn set_fault(&mut self, fault: Option<String>, now: Now) {
        let fault = fault.map(|reason| format!("machine fault: {reason}"));
        if fault == self.fault {
            return;
        }
        self.fault = fault.clone();
        match fault {
            Some(reason) => {
                tracing::warn!("the startd {} accepts no jobs until it recovers from a {reason}", self.name);
                self.end_waiting_claims(&reason, now);
            }
            None => tracing::info!("the startd {} has recovered from its machine fault", self.name),
        }
        self.publish_availability(now);
    }

    /// Call this whenever the result of `get_unavailable_reason` has changed.
    pub(super) fn publish_availability(&mut self, now: Now) {
        self.republish_all_slots(now);
        self.record_update(CollectorUpdates::flush_immediately);
    }
}
