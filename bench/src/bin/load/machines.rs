//! Simulated machines: the real startd state machine and links, without job processes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_model::{ClaimId, Clock, StateMachine};
use kuntur_protocol::Daemon;
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_protocol::messages::*;
use kuntur_server::link::{LinkNotification, Links, WireMessage, maintain_link};
use kuntur_server::sleep_until_deadline;
use kuntur_startd::{Effect, Event, Machine, Measurements, Startd};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

/// A job with this attribute set to true exits as soon as it starts. Any other job runs until it is signalled.
pub const EXITS_IMMEDIATELY: &str = "Brief";
const NEGOTIATOR: &str = "the negotiator";

/// Cumulative counts over all machines.
#[derive(Clone, Copy)]
pub struct FleetStats {
    pub match_count: u32,
    pub last_match: Instant,
    pub start_count: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Idle,
    /// Each machine reports a new load average at every measurement, which changes all its slot ads.
    Measuring,
    Stopping,
}

/// A set of simulated machines. Dropping it aborts them.
pub struct Fleet {
    pool_dir: PoolDir,
    stats: watch::Sender<FleetStats>,
    mode: watch::Sender<Mode>,
    machines: JoinSet<()>,
}

impl Fleet {
    pub fn new(pool_dir: PoolDir) -> Fleet {
        let stats = watch::Sender::new(FleetStats { match_count: 0, last_match: Instant::now(), start_count: 0 });
        Fleet { pool_dir, stats, mode: watch::Sender::new(Mode::Idle), machines: JoinSet::new() }
    }

    /// Starts a machine with 4 GiB of memory per core and the extra configuration in `settings`.
    pub fn add(&mut self, name: &str, cores: u32, settings: &str) -> Result<()> {
        let size = format!("NUM_CPUS = {cores}\nMEMORY = {}", cores * 4096);
        let config = Config::parse(&format!("STARTD_NAME = {name}\n{size}\n{settings}"))?;
        let clock = Clock::start();
        let (event_sender, inputs) = mpsc::unbounded_channel();
        let machine = SimulatedMachine {
            startd: Startd::new(&config, Machine { disk_kib: 1 << 30, ..Machine::default() }, clock.now())?,
            token: self.pool_dir.load_key()?.issue_self_token(&Identity { name: name.to_owned(), role: Role::Machine }),
            pool_dir: self.pool_dir.clone(),
            clock,
            event_sender,
            stats: self.stats.clone(),
            negotiator: Links::default(),
            schedds: Links::default(),
            link_tasks: HashMap::new(),
        };
        self.machines.spawn(machine.run(inputs, self.mode.subscribe()));
        Ok(())
    }

    pub fn set_mode(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }

    /// Shuts down every machine gracefully, so that each sends `Goodbye`.
    pub async fn stop_all(&mut self) {
        self.set_mode(Mode::Stopping);
        std::mem::take(&mut self.machines).join_all().await;
    }

    pub fn get_stats(&self) -> FleetStats {
        *self.stats.borrow()
    }

    pub async fn wait_for_starts(&self, start_count: u32) -> Result<FleetStats> {
        Ok(*self.stats.subscribe().wait_for(|stats| stats.start_count >= start_count).await?)
    }
}

enum Input {
    Negotiator(LinkNotification<NegotiatorToStartd, StartdToNegotiator>),
    Schedd(LinkNotification<ScheddToStartd, StartdToSchedd>),
}

struct SimulatedMachine {
    startd: Startd,
    pool_dir: PoolDir,
    token: String,
    clock: Clock,
    event_sender: mpsc::UnboundedSender<Input>,
    stats: watch::Sender<FleetStats>,
    negotiator: Links<StartdToNegotiator>,
    schedds: Links<StartdToSchedd>,
    /// The task that maintains each link. Dropping its `JoinSet` aborts it.
    link_tasks: HashMap<String, JoinSet<()>>,
}

impl SimulatedMachine {
    async fn run(mut self, mut inputs: mpsc::UnboundedReceiver<Input>, mut mode: watch::Receiver<Mode>) {
        self.measure();
        self.connect(NEGOTIATOR.to_owned(), Daemon::Negotiator, STARTD_LINK, Input::Negotiator);
        let mut batch = Vec::new();
        let mut next_measurement = None;
        while !self.startd.has_stopped() {
            tokio::select! {
                _ = inputs.recv_many(&mut batch, 256) => {
                    for input in batch.drain(..) {
                        self.handle_input(input);
                    }
                }
                () = sleep_until_deadline(self.clock, self.startd.next_deadline()) => {}
                () = sleep_until_deadline(self.clock, next_measurement) => next_measurement = Some(self.measure()),
                Ok(()) = mode.changed() => next_measurement = self.set_mode(*mode.borrow()),
            }
            self.flush();
        }
        self.negotiator.close(NEGOTIATOR);
        while self.negotiator.get_sender(NEGOTIATOR).is_some()
            && let Some(input) = inputs.recv().await
        {
            self.handle_input(input);
        }
    }

    /// Returns the time of the next measurement, if `mode` takes any.
    fn set_mode(&mut self, mode: Mode) -> Option<Duration> {
        if mode == Mode::Stopping {
            self.handle(Event::Stop);
        }
        let offset = self.startd.get_measurement_interval().mul_f64(fastrand::f64());
        (mode == Mode::Measuring).then_some(self.clock.now().monotonic + offset)
    }

    /// Reports a random load average, and returns the time of the next measurement.
    fn measure(&mut self) -> Duration {
        self.handle(Event::Measured(Measurements { load: 20.0 * fastrand::f64(), ..Measurements::default() }));
        self.clock.now().monotonic + self.startd.get_measurement_interval()
    }

    fn handle_input(&mut self, input: Input) {
        let event = match input {
            Input::Negotiator(notification) => {
                self.negotiator.handle_notification(notification).map(|(_, event)| Event::Negotiator(event))
            }
            Input::Schedd(notification) => {
                self.schedds.handle_notification(notification).map(|(schedd, event)| Event::Schedd(schedd, event))
            }
        };
        if let Some(Event::Negotiator(LinkEvent::Received(NegotiatorToStartd::Match(_)))) = event {
            self.stats.send_modify(|stats| {
                stats.match_count += 1;
                stats.last_match = Instant::now();
            });
        }
        if let Some(event) = event {
            self.handle(event);
        }
    }

    fn handle(&mut self, event: Event) {
        self.startd.handle(event, self.clock.now());
    }

    /// Flushes until no effect is left, because applying an effect can pass another event to the startd.
    fn flush(&mut self) {
        while let effects = self.startd.flush(self.clock.now())
            && !effects.is_empty()
        {
            for effect in effects {
                self.apply_effect(effect);
            }
        }
    }

    fn apply_effect(&mut self, effect: Effect) {
        match effect {
            Effect::ToNegotiator(message) => self.negotiator.send(NEGOTIATOR, message),
            Effect::ToSchedd(schedd, message) => self.schedds.send(&schedd, message),
            Effect::Connect { schedd, .. } => self.connect(schedd, Daemon::Schedd, CLAIMS_LINK, Input::Schedd),
            Effect::Disconnect { schedd } => drop(self.link_tasks.remove(&schedd)),
            Effect::Launch { claim, job, .. } => {
                self.handle(Event::Started { claim });
                self.stats.send_modify(|stats| stats.start_count += 1);
                if job.holds(EXITS_IMMEDIATELY) {
                    self.end_run(claim, RunOutcome::Exited(0));
                }
            }
            Effect::Signal { claim, signal } | Effect::Finish { claim, signal, .. } => {
                self.end_run(claim, RunOutcome::Signalled(signal))
            }
            Effect::MeasureGpus => {}
            Effect::Reload(command_id) => {
                self.handle(Event::Reloaded(command_id, Err("it has no configuration file".into())))
            }
        }
    }

    fn end_run(&mut self, claim: ClaimId, outcome: RunOutcome) {
        self.handle(Event::Ended { claim, outcome, usage: ResourceUsage::default() });
    }

    fn connect<In: WireMessage, Out: WireMessage>(
        &mut self,
        peer: String,
        daemon: Daemon,
        path: &'static str,
        input: fn(LinkNotification<In, Out>) -> Input,
    ) {
        let event_sender = self.event_sender.clone();
        let mut task = JoinSet::new();
        let pool_dir = self.pool_dir.clone();
        let token = self.token.clone();
        task.spawn(maintain_link(
            peer.clone(),
            move || Vec::from_iter(pool_dir.get_daemon_address(daemon, &token)),
            path,
            move |notification| drop(event_sender.send(input(notification))),
        ));
        self.link_tasks.insert(peer, task);
    }
}
