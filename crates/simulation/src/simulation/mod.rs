//! The simulated pool and its event loop.

mod commands;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::{JobId, JobStatus, get_submitter};
use kuntur_protocol::api::JobsQuery;
use kuntur_protocol::credentials::PoolKey;
use kuntur_schedd::Schedd;

use crate::audit::{Auditor, GlobalJobId, RunRecord, ShareOutcome};
use crate::environment::Environment;
use crate::event_queue::{EventQueue, SimulationEvent};
use crate::hosts::{
    DaemonHost, Host, HostStatus, NegotiatorRuntime, ScheddRuntime, ShutdownMode, SimulatedHost, StartdRuntime,
};
use crate::network::Network;

/// More events than this in one simulated second indicate a livelock.
const MAX_EVENTS_PER_SECOND: u32 = 50_000;
/// The maximum time between a host's first event and the end of its batch.
const MAX_BATCH_DURATION: Duration = Duration::from_millis(1);

/// The configuration of a simulated pool.
#[derive(Clone, Debug, Default)]
pub struct PoolSpec {
    /// The configuration text that all daemons share.
    pub config: String,
    pub schedd_count: usize,
    /// Each startd's additional configuration, which must set `NUM_CPUS` and `MEMORY`.
    pub startd_configs: Vec<String>,
    /// Whether each cycle is repeated on a newly built index, which must give the same decisions.
    pub verifies_cycles: bool,
}

/// A command returns an error if its daemon rejects it or is stopped. A violated invariant panics.
pub struct Simulation {
    environment: Environment,
    negotiator: DaemonHost<NegotiatorRuntime>,
    schedds: Vec<DaemonHost<ScheddRuntime>>,
    startds: Vec<DaemonHost<StartdRuntime>>,
    flush_at: BTreeMap<Host, Duration>,
    /// The hosts that are to be stopped, with the mode and the downtime.
    pending_shutdowns: BTreeMap<Host, (ShutdownMode, Duration)>,
}

impl Simulation {
    pub fn new(spec: &PoolSpec, seed: u64) -> Result<Simulation> {
        let config = Config::parse(&spec.config)?;
        let mut audit = Auditor::default();
        audit.uid_domain = config.get_required("UID_DOMAIN")?;
        let mut schedds = Vec::new();
        for host in (0..spec.schedd_count).map(Host::Schedd) {
            schedds.push(DaemonHost::new(host, ScheddRuntime::new(host, &spec.config)?));
        }
        let mut startds = Vec::new();
        for (index, startd_config) in spec.startd_configs.iter().enumerate() {
            let host = Host::Startd(index);
            let runtime = StartdRuntime::new(host, &format!("{}\n{startd_config}", spec.config))?;
            let size = [runtime.config.get_required("NUM_CPUS")?, runtime.config.get_required("MEMORY")?];
            audit.machine_sizes.insert(host, size);
            startds.push(DaemonHost::new(host, runtime));
        }
        let (network, key) = (Network::new(Rng::with_seed(seed)), PoolKey::new(&[7; 32]));
        let mut simulation = Simulation {
            environment: Environment {
                event_queue: EventQueue::default(),
                network,
                audit,
                key,
                boot_times: BTreeMap::new(),
            },
            negotiator: DaemonHost::new(Host::Negotiator, NegotiatorRuntime::new(config, spec.verifies_cycles)?),
            schedds,
            startds,
            flush_at: BTreeMap::new(),
            pending_shutdowns: BTreeMap::new(),
        };
        simulation.record_caps()?;
        for host in simulation.hosts() {
            simulation.boot(host)?;
        }
        Ok(simulation)
    }

    pub fn run_for(&mut self, duration: Duration) -> Result<()> {
        let end = self.time() + duration;
        let mut second = 0;
        let mut event_count = 0;
        while let Some(event) = self.environment.event_queue.pop_next(end) {
            self.process_event(event).with_context(|| format!("at {:?}", self.time()))?;
            let previous_second = std::mem::replace(&mut second, self.time().as_secs());
            event_count = if second == previous_second { event_count + 1 } else { 0 };
            ensure!(
                event_count < MAX_EVENTS_PER_SECOND,
                "livelock: {MAX_EVENTS_PER_SECOND} events in one second at {:?}",
                self.time()
            );
        }
        Ok(())
    }

    fn process_event(&mut self, event: SimulationEvent) -> Result<()> {
        match event {
            SimulationEvent::Network(network_event) => {
                if let Some(((from, to), link_event)) =
                    self.environment.network.deliver(network_event, &mut self.environment.event_queue)
                {
                    let (simulated_host, environment) = self.get_host(to);
                    simulated_host.handle_link_event(from, link_event, environment);
                    self.schedule_batch_end(to);
                }
            }
            SimulationEvent::Boot(host) => self.boot(host)?,
            SimulationEvent::Flush(host) if self.flush_at.get(&host) == Some(&self.time()) => self.flush(host)?,
            SimulationEvent::Flush(_) => {}
        }
        Ok(())
    }

    fn boot(&mut self, host: Host) -> Result<()> {
        tracing::trace!("{:.4?} {host} boots", self.time());
        self.environment.boot_times.insert(host, self.time());
        self.schedule_batch_end(host);
        let (simulated_host, environment) = self.get_host(host);
        simulated_host.boot(environment)
    }

    fn flush(&mut self, host: Host) -> Result<()> {
        self.flush_at.remove(&host);
        let shutdown = self.pending_shutdowns.get(&host).map(|(shutdown, _)| *shutdown);
        let (simulated_host, environment) = self.get_host(host);
        match simulated_host.flush(shutdown, environment)? {
            HostStatus::Waiting(None) => {}
            HostStatus::Waiting(Some(deadline)) => {
                self.schedule_flush(host, self.environment.boot_times[&host].saturating_add(deadline))
            }
            HostStatus::Stopped => {
                tracing::trace!("{:.4?} {host} stops: {shutdown:?}", self.time());
                let (_, downtime) =
                    self.pending_shutdowns.remove(&host).context("a daemon stopped without a shutdown request")?;
                self.environment.boot_times.remove(&host);
                self.environment.network.remove_host(host, &mut self.environment.event_queue);
                self.environment.event_queue.schedule(self.time() + downtime, SimulationEvent::Boot(host));
            }
        }
        Ok(())
    }

    fn schedule_batch_end(&mut self, host: Host) {
        let batch = self.environment.network.sample_delay(MAX_BATCH_DURATION);
        self.schedule_flush(host, self.time() + batch);
    }

    fn schedule_flush(&mut self, host: Host, time: Duration) {
        let time = time.max(self.time());
        if self.flush_at.get(&host).is_none_or(|scheduled| time < *scheduled) {
            self.flush_at.insert(host, time);
            self.environment.event_queue.schedule(time, SimulationEvent::Flush(host));
        }
    }

    fn get_host(&mut self, host: Host) -> (&mut dyn SimulatedHost, &mut Environment) {
        let simulated_host: &mut dyn SimulatedHost = match host {
            Host::Negotiator => &mut self.negotiator,
            Host::Schedd(index) => &mut self.schedds[index],
            Host::Startd(index) => &mut self.startds[index],
        };
        (simulated_host, &mut self.environment)
    }

    /// Runs for `duration`, and checks fair shares over that period. No job is submitted in it, so the submitters with
    /// full queues are those that still have an idle job at its end.
    pub fn run_with_fair_share_audit(&mut self, duration: Duration) -> Result<BTreeMap<String, ShareOutcome>> {
        let start = self.time();
        self.run_for(duration)?;
        let idle_jobs =
            self.list_jobs().into_iter().filter(|(_, job)| JobStatus::from_ad(job) == Some(JobStatus::Idle));
        let submitters =
            idle_jobs.filter_map(|(_, job)| get_submitter(&job, &self.environment.audit.uid_domain)).collect();
        Ok(self.environment.audit.check_fair_shares(&submitters, start..self.time()))
    }

    /// Runs until no job has run for `idle_period`, then checks the invariants of the final state. Fails at `deadline`.
    pub fn run_until_idle(&mut self, idle_period: Duration, deadline: Duration) -> Result<()> {
        let mut is_busy = true;
        while is_busy {
            ensure!(self.time() < deadline, "jobs still run at {:?}", self.time());
            let before = (self.runs().len(), self.running().count());
            self.run_for(idle_period)?;
            is_busy = before != (self.runs().len(), 0);
        }
        let daemons = self.startds.iter().flat_map(|host| &host.daemon);
        let slots: Vec<&Ad> = daemons.clone().flat_map(|startd| startd.slots()).collect();
        for (_, job) in self.list_jobs().iter() {
            self.environment.audit.check_remaining_job(job, &slots);
        }
        let claims: Vec<_> = daemons.flat_map(|startd| startd.claims()).collect();
        assert!(claims.is_empty(), "the startds still have {claims:?}");
        let leaked_state = self.get_negotiator()?.0.list_leaked_state();
        assert!(leaked_state.is_empty(), "the negotiator has leaked {leaked_state:?}");
        self.environment.audit.check_evictions_are_justified();
        self.environment.audit.check_no_partial_gangs();
        Ok(())
    }
}

/// Queries.
impl Simulation {
    pub fn time(&self) -> Duration {
        self.environment.time()
    }

    pub fn hosts(&self) -> Vec<Host> {
        let schedds = (0..self.schedds.len()).map(Host::Schedd);
        let startds = (0..self.startds.len()).map(Host::Startd);
        [Host::Negotiator].into_iter().chain(schedds).chain(startds).collect()
    }

    /// Returns all processes so far, in start order.
    pub fn runs(&self) -> &[RunRecord] {
        &self.environment.audit.runs
    }

    pub fn running(&self) -> impl Iterator<Item = &RunRecord> {
        self.environment.audit.running_processes()
    }

    /// Returns the number of matches that the negotiator has sent.
    pub fn match_count(&self) -> usize {
        self.environment.audit.matches.count()
    }

    /// Returns the queued jobs of the running schedds.
    pub fn list_jobs(&self) -> Vec<(GlobalJobId, Ad)> {
        let daemons = self.schedds.iter().enumerate().filter_map(|(index, host)| Some((index, host.daemon.as_ref()?)));
        let jobs = |(index, daemon): (usize, &Schedd)| {
            let schedd = Host::Schedd(index);
            let ads = daemon.list_jobs(JobsQuery::default(), self.environment.now(schedd)).into_ads();
            ads.filter_map(move |ad| Some((GlobalJobId { schedd, id: JobId::from_ad(&ad)? }, ad)))
        };
        daemons.flat_map(jobs).collect()
    }

    /// Returns the ads that `kuntur status` shows.
    pub fn list_slots(&mut self) -> Result<Vec<Ad>> {
        Ok(self.get_negotiator()?.0.list_slots(&[], "", usize::MAX).iter().map(|(_, ad)| Ad::clone(ad)).collect())
    }

    /// Returns the ads that `kuntur userprio` shows.
    pub fn list_accounts(&mut self) -> Result<Vec<Ad>> {
        self.get_negotiator().map(|(negotiator, now)| negotiator.list_accounts(None, now))
    }
}
