//! The negotiator's simulated runtime, with an in-memory store.

use anyhow::Result;
use kuntur_config::Config;
use kuntur_matchmaker::Policy;
use kuntur_model::StateMachine;
use kuntur_negotiator::Negotiator;
use kuntur_negotiator::state::Event;
use kuntur_negotiator::store::{Sqlite, Store};

use super::{Host, HostStatus, ShutdownMode, SimulatedRuntime};
use crate::environment::Environment;
use crate::network::{UntypedLinkEvent, downcast_event};

const HOST: Host = Host::Negotiator;

pub struct NegotiatorRuntime {
    pub config: Config,

    store: Sqlite,
    verifies_cycles: bool,
}

impl NegotiatorRuntime {
    pub fn new(config: Config, verifies_cycles: bool) -> Result<NegotiatorRuntime> {
        Ok(NegotiatorRuntime { config, store: Sqlite::in_memory()?, verifies_cycles })
    }
}

impl SimulatedRuntime for NegotiatorRuntime {
    type Daemon = Negotiator;

    fn boot(&mut self, environment: &mut Environment) -> Result<Negotiator> {
        let mut daemon = Negotiator::new(
            Policy::new(&self.config)?,
            environment.key.clone(),
            self.store.load()?,
            environment.now(HOST),
        );
        daemon.set_cycle_verification(self.verifies_cycles);
        environment.audit.caps.discard_uncommitted();
        environment.network.listen(HOST, HOST.to_string(), &mut environment.event_queue);
        Ok(daemon)
    }

    fn to_event(peer: Host, event: UntypedLinkEvent) -> Event {
        match peer {
            Host::Startd(_) => Event::Startd(peer.to_string(), downcast_event(event)),
            _ => Event::Schedd(peer.to_string(), downcast_event(event)),
        }
    }

    fn flush(
        &mut self,
        daemon: &mut Negotiator,
        shutdown: Option<ShutdownMode>,
        environment: &mut Environment,
    ) -> Result<HostStatus> {
        let effects = daemon.flush(environment.now(HOST));
        self.store.commit(&effects.changes)?;
        environment.audit.caps.record_commit(environment.time());
        if shutdown == Some(ShutdownMode::CrashAfterCommit) && !effects.changes.is_empty() {
            return Ok(HostStatus::Stopped);
        }
        for (schedd, message) in effects.to_schedds {
            environment.send(HOST, Host::from_name(&schedd), message);
        }
        for (startd, message) in effects.to_startds {
            environment.audit.matches.record_sent_message(Host::from_name(&startd), &message, environment.time());
            environment.send(HOST, Host::from_name(&startd), message);
        }
        if shutdown == Some(ShutdownMode::Graceful) {
            self.store.commit(&daemon.stop(environment.now(HOST)))?;
            return Ok(HostStatus::Stopped);
        }
        Ok(HostStatus::Waiting(None))
    }
}
