//! The schedd's simulated runtime, with an in-memory store.

use anyhow::Result;
use kuntur_config::Config;
use kuntur_model::StateMachine;
use kuntur_schedd::store::Store;
use kuntur_schedd::{Event, Schedd, ScheddIdentity};

use super::{Host, HostStatus, ShutdownMode, SimulatedRuntime};
use crate::environment::Environment;
use crate::network::{UntypedLinkEvent, downcast_event};

pub struct ScheddRuntime {
    host: Host,
    config: Config,

    store: Store,
    boot_count: u32,
    /// The id and size of each cluster that was submitted in this batch and is not acknowledged yet.
    pub unacknowledged_clusters: Vec<(u32, u32)>,
}

impl ScheddRuntime {
    pub fn new(host: Host, config: &str) -> Result<ScheddRuntime> {
        let config = Config::parse(&format!("{config}\nSCHEDD_NAME = {host}"))?;
        Ok(ScheddRuntime {
            host,
            config,

            store: Store::in_memory()?,
            boot_count: 0,
            unacknowledged_clusters: Vec::new(),
        })
    }
}

impl SimulatedRuntime for ScheddRuntime {
    type Daemon = Schedd;

    fn boot(&mut self, environment: &mut Environment) -> Result<Schedd> {
        self.boot_count += 1;
        self.unacknowledged_clusters.clear();
        // Every second restart reuses the previous port.
        let address = format!("{}:{}", self.host, self.boot_count / 2);
        let identity = ScheddIdentity::new(&self.config, environment.key.clone(), address.clone())?;
        let daemon = Schedd::new(identity, self.config.clone(), self.store.load()?, environment.now(self.host))?;
        environment.network.listen(self.host, address, &mut environment.event_queue);
        environment.network.connect((self.host, Host::Negotiator), None, &mut environment.event_queue);
        Ok(daemon)
    }

    fn to_event(peer: Host, event: UntypedLinkEvent) -> Event {
        match peer {
            Host::Negotiator => Event::Negotiator(downcast_event(event)),
            _ => Event::Startd(peer.to_string(), downcast_event(event)),
        }
    }

    fn flush(
        &mut self,
        daemon: &mut Schedd,
        shutdown: Option<ShutdownMode>,
        environment: &mut Environment,
    ) -> Result<HostStatus> {
        let host = self.host;
        let effects = daemon.flush(environment.now(host));
        if !effects.changes.is_empty() {
            self.store.commit(&effects.changes, &[], &[])?;
            for change in &effects.changes {
                environment.audit.record_schedd_change(host, change);
            }
            if shutdown == Some(ShutdownMode::CrashAfterCommit) {
                return Ok(HostStatus::Stopped);
            }
        }
        for (startd, message) in effects.to_startds {
            environment.send(host, Host::from_name(&startd), message);
        }
        for message in effects.to_negotiator {
            environment.send(host, Host::Negotiator, message);
        }
        for (cluster, size) in self.unacknowledged_clusters.drain(..) {
            environment.audit.queue.acknowledge(host, cluster, size);
        }
        for id in effects.reconfig_commands {
            environment.send(host, Host::Negotiator, daemon.reconfigure(id, Ok(self.config.clone())));
        }
        environment.audit.queue.check_no_job_is_lost(host, daemon);
        Ok(if shutdown == Some(ShutdownMode::Graceful) { HostStatus::Stopped } else { HostStatus::Waiting(None) })
    }
}
