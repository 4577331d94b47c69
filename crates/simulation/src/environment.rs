//! The state that all simulated hosts share.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use kuntur_model::Now;
use kuntur_protocol::credentials::PoolKey;

use crate::Host;
use crate::audit::Auditor;
use crate::event_queue::EventQueue;
use crate::network::Network;

/// The wall time at which a simulation starts.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);
const HOUR: u64 = 3600;

pub struct Environment {
    pub event_queue: EventQueue,
    pub network: Network,
    pub audit: Auditor,
    pub key: PoolKey,
    /// The boot time of each running host.
    pub boot_times: BTreeMap<Host, Duration>,
}

impl Environment {
    pub fn time(&self) -> Duration {
        self.event_queue.now()
    }

    /// Returns the clocks of the running `host`. A schedd's wall clock has an offset of up to an hour, which changes
    /// with each boot.
    pub fn now(&self, host: Host) -> Now {
        let boot_time = self.boot_times[&host];
        let offset_seconds = if let Host::Schedd(_) = host { boot_time.as_micros() as u64 % (2 * HOUR) } else { HOUR };
        Now {
            wall: EPOCH + self.time() + Duration::from_secs(offset_seconds) - Duration::from_secs(HOUR),
            monotonic: self.time() - boot_time,
        }
    }

    pub fn send(&mut self, from: Host, to: Host, message: impl Any + Debug) {
        self.network.send((from, to), message, &mut self.event_queue);
    }
}
