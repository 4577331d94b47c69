//! The event loop, which passes inputs to the state machine and performs its effects.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kuntur_config::Config;
use kuntur_model::{ClaimId, Clock, StateMachine};
use kuntur_protocol::messages::LinkEvent::{Opened, Received};
use kuntur_protocol::messages::{
    CommandId, MachineCommand, NegotiatorToStartd, ScheddToStartd, StartdToNegotiator, StartdToSchedd,
};
use kuntur_server::sleep_until_deadline;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::connections::{Connections, NEGOTIATOR};
use super::container_runtimes::ContainerRuntimes;
use super::cron_runner::CronRunner;
use super::execute::ExecuteEnvironment;
use super::gpu_monitor::GpuMonitor;
use super::input::{EventSender, Input};
use super::resource_monitor::ResourceMonitor;
use super::saved_drain::SavedDrain;
use super::schedd_addresses::ScheddAddresses;
use super::signals::SignalRequest;
use super::starter_pool::StarterPool;
use super::task::Task;
use crate::starter::lease::get_monotonic_time;
use crate::state::RESULT_TIMEOUT;
use crate::{Effect, Event, Machine, Startd};

const MAX_BATCH_SIZE: usize = 256;
/// After killing its jobs, a stopping startd waits this long before it leaves unkillable processes to their starters.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(300);

pub struct EventLoop {
    startd: Startd,
    config: Config,
    clock: Clock,
    /// The time on `CLOCK_MONOTONIC` at which `clock` started.
    clock_origin: Duration,
    inputs: mpsc::UnboundedReceiver<Input>,
    pub event_sender: EventSender,
    pub connections: Connections,
    starters: StarterPool,
    cron_runner: CronRunner,
    gpu_monitor: Option<GpuMonitor>,
    /// `None` for the local universe's startd.
    saved_drain: Option<SavedDrain>,
    /// The monitor and the monotonic time of its last measurement. `None` while a measurement is in progress.
    resource_monitor: Option<(Box<ResourceMonitor>, Duration)>,
}

impl EventLoop {
    pub fn new(
        schedd_addresses: ScheddAddresses,
        config: Config,
        machine: Machine,
        execute: Arc<ExecuteEnvironment>,
    ) -> Result<EventLoop> {
        let clock_origin = get_monotonic_time();
        let clock = Clock::start();
        let gpu_monitor = if machine.gpus.is_some() { GpuMonitor::from_config(&config)? } else { None };
        let mut startd = Startd::new(&config, machine, clock.now())?;
        for warning in startd.warnings() {
            tracing::warn!("{warning}");
        }
        tracing::info!("the startd {} is up", startd.name());
        let mut resource_monitor = Box::<ResourceMonitor>::default();
        startd.handle(Event::Measured(resource_monitor.measure(&[], clock.now())), clock.now());
        let (event_sender, inputs) = EventSender::channel();
        let mut cron_runner = CronRunner::new(execute.clone(), event_sender.clone());
        cron_runner.set_cron_jobs(startd.cron_jobs());
        Ok(EventLoop {
            startd,
            config,
            clock,
            clock_origin,
            inputs,
            connections: Connections::new(schedd_addresses, event_sender.clone()),
            starters: StarterPool::new(execute, event_sender.clone()),
            event_sender,
            cron_runner,
            gpu_monitor,
            saved_drain: None,
            resource_monitor: Some((resource_monitor, clock.now().monotonic)),
        })
    }

    pub fn restore_drain(&mut self, saved_drain: SavedDrain) -> Result<()> {
        if let Some(command) = saved_drain.load()? {
            tracing::info!("the startd {0} is still drained; `kuntur drain -cancel {0}` ends that", self.startd.name());
            self.handle_command(CommandId(0), command);
        }
        self.saved_drain = Some(saved_drain);
        Ok(())
    }

    pub fn spawn_health_monitor(&self) -> Task {
        Task::spawn(self.starters.health.clone().run(self.event_sender.clone()))
    }

    /// Returns `None` if no container runtime is installed.
    pub fn spawn_runtime_probes(&mut self, execute: Arc<ExecuteEnvironment>) -> Result<Option<Task>> {
        let runtimes = ContainerRuntimes::find_installed(&self.config)?;
        Ok(runtimes.get_pending_attributes().map(|attributes| {
            self.apply_event(Event::Probed(attributes));
            Task::spawn(runtimes.probe_all(execute, self.event_sender.clone()))
        }))
    }

    /// Without this, jobs would be matched or rejected on ads that lack attributes that the policy reads.
    pub async fn wait_for_cron_jobs(&mut self) {
        while !self.startd.has_all_cron_outputs()
            && let Some(input) = self.inputs.recv().await
        {
            self.handle_input(input);
        }
    }

    /// Returns when the startd has stopped.
    pub async fn run(&mut self) {
        let mut batch = Vec::new();
        loop {
            let now = self.clock.now();
            for effect in self.startd.flush(now) {
                self.perform_effect(effect);
            }
            self.starters.stop_idle_starters(now.monotonic);
            if self.startd.has_stopped() {
                return;
            }
            self.measure_if_due(now.monotonic);
            let deadlines =
                [self.startd.next_deadline(), self.starters.get_next_idle_deadline(), self.get_next_measurement_time()];
            tokio::select! {
                biased;
                _ = self.inputs.recv_many(&mut batch, MAX_BATCH_SIZE) => {}
                () = sleep_until_deadline(self.clock, deadlines.into_iter().flatten().min()) => {}
            }
            for input in batch.drain(..) {
                self.handle_input(input);
            }
        }
    }

    pub fn should_restart(&self) -> bool {
        self.startd.should_restart()
    }

    /// Vacates the jobs and disconnects. SIGINT, as from a second Ctrl-C, kills them immediately.
    pub async fn shut_down(mut self) {
        self.cron_runner.set_cron_jobs(&[]);
        self.apply_event(Event::Stop);
        let shutdown_timeout = self.startd.get_shutdown_timeout();
        if let run_count @ 1.. = self.startd.claims().filter(|(_, run)| run.is_some()).count() {
            tracing::info!("waiting up to {shutdown_timeout:?} for {run_count} job(s) to vacate; SIGINT kills them");
        }
        let interrupt = async {
            match signal(SignalKind::interrupt()) {
                Ok(mut interrupts) => interrupts.recv().await,
                Err(_) => pending().await,
            }
        };
        tokio::select! {
            _ = timeout(shutdown_timeout.saturating_add(RESULT_TIMEOUT + KILL_TIMEOUT), self.run()) => {}
            _ = interrupt => {
                self.apply_event(Event::KillAll);
                _ = timeout(KILL_TIMEOUT, self.run()).await;
            }
        }
        if !self.startd.has_stopped() {
            tracing::warn!("some runs have not been reported, and their jobs will be requeued");
        }
        let _ = timeout(DISCONNECT_TIMEOUT, self.disconnect()).await;
    }

    /// Waits for the last messages to be written and for the starters to exit.
    async fn disconnect(mut self) {
        let links = &mut self.connections.negotiator;
        links.close(NEGOTIATOR);
        while links.get_sender(NEGOTIATOR).is_some()
            && let Some(input) = self.inputs.recv().await
        {
            if let Input::Negotiator(notification) = input
                && let Some((_, Opened)) = links.handle_notification(notification)
            {
                break;
            }
        }
        self.starters.shut_down().await;
    }

    fn get_next_measurement_time(&self) -> Option<Duration> {
        let (_, last_measured_at) = self.resource_monitor.as_ref()?;
        Some(*last_measured_at + self.startd.get_measurement_interval())
    }

    fn measure_if_due(&mut self, now: Duration) {
        if self.get_next_measurement_time().is_some_and(|time| time <= now)
            && let Some((mut resource_monitor, _)) = self.resource_monitor.take()
        {
            let starters = self.starters.list_monitored_starters();
            let clock = self.clock;
            let event_sender = self.event_sender.clone();
            tokio::task::spawn_blocking(move || {
                let measurements = resource_monitor.measure(&starters, clock.now());
                event_sender.send(Input::Measured(resource_monitor, measurements));
            });
        }
    }

    fn handle_input(&mut self, input: Input) {
        match input {
            Input::Event(event) => self.handle_event(event),
            Input::Negotiator(notification) => {
                if let Some((_, event)) = self.connections.negotiator.handle_notification(notification) {
                    self.handle_event(Event::Negotiator(event));
                }
            }
            Input::Schedd(notification) => {
                if let Some((schedd, event)) = self.connections.schedds.handle_notification(notification) {
                    self.handle_event(Event::Schedd(schedd, event));
                }
            }
            Input::Measured(resource_monitor, measurements) => {
                self.resource_monitor = Some((resource_monitor, self.clock.now().monotonic));
                self.apply_event(Event::Measured(measurements));
            }
            Input::Probed(runtimes, attributes) => {
                self.starters.runtimes = runtimes;
                self.apply_event(Event::Probed(attributes));
            }
            Input::Ended { claim, outcome, usage, outputs, starter } => {
                tracing::debug!("the job of claim {claim} ended: {outcome:?}");
                self.starters.release(claim, starter.map(|starter| *starter), self.clock.now().monotonic);
                if let Some(archive) = outputs {
                    self.apply_event(Event::OutputsPacked { claim, archive });
                }
                self.apply_event(Event::Ended { claim, outcome, usage });
            }
        }
    }

    /// Handles the events that need I/O, and passes the others to the state machine unchanged.
    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Negotiator(Received(NegotiatorToStartd::ScheddAccess(schedd, address))) => {
                self.connections.schedd_addresses.insert(schedd, address)
            }
            Event::Negotiator(Received(NegotiatorToStartd::Rejected(reason))) => tracing::warn!("{reason}"),
            Event::Negotiator(Received(NegotiatorToStartd::Command(id, command))) => self.handle_command(id, command),
            Event::Schedd(schedd, Received(ScheddToStartd::Tail { request_id, claim, stream, range })) => {
                let Some(sender) = self.connections.schedds.get_sender(&schedd).cloned() else { return };
                let tail = self.starters.read_tail(&schedd, claim, stream, range);
                tokio::spawn(async move {
                    let result = tail.await.map_err(|error| error.to_string());
                    drop(sender.send(StartdToSchedd::TailResult { request_id, result }));
                });
            }
            Event::Schedd(ref schedd, Received(ScheddToStartd::Heartbeat(_))) => {
                let claims: Vec<_> = self.starters.list_claims(schedd).collect();
                self.apply_event(event);
                for claim in claims {
                    self.send_lease_deadline(claim);
                }
            }
            Event::Health(Some(_)) => {
                // Idle starters use descriptors, processes and memory.
                self.starters.stop_idle_starters(Duration::MAX);
                self.apply_event(event);
            }
            Event::Reloaded(..) => {
                self.apply_event(event);
                self.cron_runner.set_cron_jobs(self.startd.cron_jobs());
            }
            event => self.apply_event(event),
        }
    }

    fn apply_event(&mut self, event: Event) {
        self.startd.handle(event, self.clock.now());
    }

    /// Saves a change to the drain state before the response is sent. If that fails, the response reports the error.
    fn handle_command(&mut self, id: CommandId, command: MachineCommand) {
        let changes_drain = matches!(command, MachineCommand::Drain { .. } | MachineCommand::CancelDrain);
        self.apply_event(Event::Negotiator(Received(NegotiatorToStartd::Command(id, command))));
        if changes_drain
            && let Some(saved_drain) = &self.saved_drain
            && let Err(error) = saved_drain.save(self.startd.get_persistent_drain())
        {
            for mut effect in self.startd.flush(self.clock.now()) {
                if let Effect::ToNegotiator(StartdToNegotiator::CommandResult(command_id, response)) = &mut effect
                    && *command_id == id
                {
                    *response = Err(format!("the command applies only until the startd restarts: {error:#}"));
                }
                self.perform_effect(effect);
            }
        }
    }

    fn send_lease_deadline(&self, claim: ClaimId) {
        let deadline = self.startd.get_starter_deadline(claim);
        self.starters.set_lease_deadline(claim, deadline.map(|monotonic| self.clock_origin.saturating_add(monotonic)));
    }

    fn perform_effect(&mut self, effect: Effect) {
        match effect {
            Effect::ToNegotiator(message) => self.connections.negotiator.send(NEGOTIATOR, message),
            Effect::ToSchedd(schedd, message) => self.connections.schedds.send(&schedd, message),
            Effect::Connect { schedd, .. } => self.connections.connect_to_schedd(schedd),
            Effect::Disconnect { schedd } => self.connections.disconnect_from_schedd(&schedd),
            Effect::Launch { claim, schedd, run, job, slot, inputs } => {
                tracing::debug!("claim {claim} starts job {}", run.job);
                let transfer_client = self.connections.create_transfer_client(schedd, inputs);
                self.starters.launch(claim, run, job, &slot, &self.startd, transfer_client);
                self.send_lease_deadline(claim);
            }
            Effect::Signal { claim, signal } => self.starters.send_signal(claim, SignalRequest::Send(signal)),
            Effect::Finish { claim, signal, timeout } => {
                self.starters.send_signal(claim, SignalRequest::Finish { signal, timeout })
            }
            Effect::MeasureGpus => {
                if let Some(gpu_monitor) = &mut self.gpu_monitor {
                    gpu_monitor.start_measurement(self.event_sender.clone());
                }
            }
            Effect::Reload(command_id) => {
                let config = self.config.reload().and_then(|config| {
                    config.load_user_maps("STARTD")?.install("STARTD");
                    Ok(config)
                });
                let config = config.map_err(|error| error.to_string());
                self.event_sender.send_event(Event::Reloaded(command_id, config));
            }
        }
    }
}
