//! The startd's simulated runtime, with simulated processes.

use std::collections::BTreeMap;

use anyhow::Result;
use kuntur_config::Config;
use kuntur_model::{ClaimId, StateMachine};
use kuntur_protocol::messages::RunOutcome;
use kuntur_startd::{Effect, Event, Machine, Startd};

use super::process::SimulatedProcess;
use super::{Host, HostStatus, ShutdownMode, SimulatedRuntime};
use crate::audit::{GlobalJobId, RunEnd};
use crate::environment::Environment;
use crate::network::{UntypedLinkEvent, downcast_event};

const DISK_KIB: i64 = 1 << 30;

pub struct StartdRuntime {
    host: Host,
    pub config: Config,

    processes: BTreeMap<ClaimId, SimulatedProcess>,
}

impl StartdRuntime {
    pub fn new(host: Host, config: &str) -> Result<StartdRuntime> {
        let config = Config::parse(&format!("{config}\nSTARTD_NAME = {host}\nFULL_HOSTNAME = {host}"))?;
        Ok(StartdRuntime { host, config, processes: BTreeMap::new() })
    }

    /// Flushes the startd and applies its effects, until they cause no further event.
    fn apply_effects(&mut self, daemon: &mut Startd, environment: &mut Environment) {
        let host = self.host;
        let time = environment.time();
        let mut follow_up_events = Vec::new();
        let effects = daemon.flush(environment.now(host));
        for effect in effects {
            match effect {
                Effect::ToNegotiator(message) => {
                    environment.audit.matches.record_startd_update(&message, time);
                    environment.send(host, Host::Negotiator, message);
                }
                Effect::ToSchedd(schedd, message) => {
                    environment.audit.record_startd_report(&message);
                    environment.send(host, Host::from_name(&schedd), message);
                }
                Effect::Connect { schedd, address } => {
                    environment.network.connect(
                        (host, Host::from_name(&schedd)),
                        Some(address),
                        &mut environment.event_queue,
                    );
                }
                Effect::Disconnect { schedd } => {
                    environment.network.disconnect((host, Host::from_name(&schedd)), &mut environment.event_queue)
                }
                Effect::Launch { claim, run, job, slot, .. } => {
                    let schedd = environment.audit.matches.get_schedd(claim);
                    environment.audit.record_start(
                        (host, claim),
                        (GlobalJobId { schedd, id: run.job }, run.attempt),
                        &job,
                        &slot,
                        time,
                    );
                    self.processes.insert(claim, SimulatedProcess::start(&job, time));
                    follow_up_events.push(Event::Started { claim });
                }
                Effect::Signal { claim, signal } | Effect::Finish { claim, signal, .. } => {
                    self.send_signal(claim, signal, environment)
                }
                Effect::MeasureGpus => {}
                Effect::Reload(id) => follow_up_events.push(Event::Reloaded(id, Ok(self.config.clone()))),
            }
        }
        environment.audit.check_capacity(host);
        if !follow_up_events.is_empty() {
            for event in follow_up_events {
                daemon.handle(event, environment.now(host));
            }
            self.apply_effects(daemon, environment);
        }
    }

    fn send_signal(&mut self, claim: ClaimId, signal: i32, environment: &mut Environment) {
        if let Some(process) = self.processes.get_mut(&claim) {
            process.handle_signal(signal, environment.time());
            environment.audit.record_signal(claim, signal, environment.time());
        }
    }

    fn reap_processes(&mut self, daemon: &mut Startd, environment: &mut Environment) {
        let time = environment.time();
        for (claim, process) in
            self.processes.extract_if(.., |_, process| process.get_end_time().is_some_and(|end| end <= time))
        {
            let (outcome, usage) = process.reap();
            environment.audit.record_end(
                claim,
                if outcome == RunOutcome::Exited(0) { RunEnd::Finished } else { RunEnd::Killed },
                time,
            );
            daemon.handle(Event::Ended { claim, outcome, usage }, environment.now(self.host));
        }
    }
}

impl SimulatedRuntime for StartdRuntime {
    type Daemon = Startd;

    fn boot(&mut self, environment: &mut Environment) -> Result<Startd> {
        let machine = Machine { disk_kib: DISK_KIB, ..Machine::default() };
        let daemon = Startd::new(&self.config, machine, environment.now(self.host))?;
        environment.network.connect((self.host, Host::Negotiator), None, &mut environment.event_queue);
        Ok(daemon)
    }

    fn to_event(peer: Host, event: UntypedLinkEvent) -> Event {
        match peer {
            Host::Negotiator => Event::Negotiator(downcast_event(event)),
            _ => Event::Schedd(peer.to_string(), downcast_event(event)),
        }
    }

    fn flush(
        &mut self,
        daemon: &mut Startd,
        shutdown: Option<ShutdownMode>,
        environment: &mut Environment,
    ) -> Result<HostStatus> {
        match shutdown {
            Some(ShutdownMode::Crash | ShutdownMode::CrashAfterCommit) => return Ok(HostStatus::Stopped),
            Some(ShutdownMode::Graceful) => daemon.handle(Event::Stop, environment.now(self.host)),
            None => {}
        }
        self.reap_processes(daemon, environment);
        self.apply_effects(daemon, environment);
        if daemon.has_stopped() {
            return Ok(HostStatus::Stopped);
        }
        let next_end = self.processes.values().filter_map(SimulatedProcess::get_end_time).min();
        Ok(HostStatus::Waiting(next_end.map(|end| end - environment.boot_times[&self.host])))
    }

    /// Kills all processes, as starters do when their startd exits.
    fn handle_exit(&mut self, environment: &mut Environment) {
        for claim in std::mem::take(&mut self.processes).into_keys() {
            environment.audit.record_end(claim, RunEnd::Killed, environment.time());
        }
    }
}
