//! The startd's state machine, which performs no I/O.
//!
//! `negotiator` and `schedd` handle the messages from those daemons, `commands` handles administrative commands, and
//! `measurements` and `usage` handle measurements and cron output. `preemption` allocates resources to claims,
//! `owner_policy` applies the machine owner's policy, `availability` decides whether jobs may start, and `shutdown`
//! stops the startd. The other modules define the data structures.

mod accounting;
mod availability;
mod claim;
mod claims;
mod collector_updates;
mod commands;
mod events;
pub(crate) mod gpus;
mod inventory;
mod layout;
mod measurements;
mod memory;
mod negotiator;
mod owner_policy;
mod policy;
mod preemption;
mod prefetch;
mod rounding;
mod rules;
mod run;
mod schedd;
mod shutdown;
mod slot;
mod slots;
mod usage;

use std::collections::BTreeMap;
use std::time::Duration;

use claim::ClaimTimer;
use claims::ClaimTable;
use collector_updates::CollectorUpdates;
use commands::{Drain, DrainCompletion};
pub use events::{Effect, Event};
use kuntur_classad::Ad;
use kuntur_config::{Config, Error};
use kuntur_model::{ClaimId, ClaimStage, Now, RunId, StateMachine};
use kuntur_protocol::messages::{Claim, LinkEvent, MachineCommand};
use layout::SlotLayout;
pub use measurements::Measurements;
use policy::Policy;
use prefetch::DelayedReports;
pub(crate) use run::LEASE_EXPIRED;
use schedd::ScheddLink;
pub(crate) use shutdown::RESULT_TIMEOUT;
use shutdown::Shutdown;
use slots::SlotTable;
pub use usage::{GpuMeasurement, JobMeasurement};

use crate::cron_job::CronJob;
use crate::launch_policy::LaunchPolicy;
use crate::limits::ResourceLimits;
use crate::machine::{Machine, get_startd_name};

/// The measurement interval when no policy depends on measurements.
const IDLE_MEASUREMENT_INTERVAL: Duration = Duration::from_secs(10);
const STOPPING: &str = "the startd is stopping";

pub struct Startd {
    name: String,
    machine: Machine,
    layout: SlotLayout,
    policy: Policy,
    /// The last output of each cron job, by name.
    cron_outputs: BTreeMap<String, Ad>,
    runtimes: Ad,
    /// Whether a job may be running, in which case memory is measured every second.
    monitors_memory: bool,
    /// When loads are next published, if memory monitoring is the only reason for frequent measurements.
    next_load_update_at: Duration,
    next_gpu_measurement_at: Duration,
    drain: Option<Drain>,
    /// The last [`Event::Health`].
    fault: Option<String>,
    /// When `IS_OWNER` is next evaluated, if it depends on the time.
    poll_at: Option<Duration>,
    /// When the last claim ended. `None` while there are claims.
    idle_since: Option<Duration>,
    slots: SlotTable,
    claims: ClaimTable,
    /// `Some` while the negotiator is connected.
    collector_updates: Option<CollectorUpdates>,
    schedds: BTreeMap<String, ScheddLink>,
    delayed_reports: DelayedReports,
    lifecycle: Lifecycle,
    /// The effects that the next `flush` returns.
    effects: Vec<Effect>,
}

#[derive(Clone, Copy, PartialEq)]
enum Lifecycle {
    Serving,
    Stopping(Shutdown),
    Stopped,
}

impl StateMachine for Startd {
    type Event = Event;
    type Effects = Vec<Effect>;

    fn handle(&mut self, event: Event, now: Now) {
        self.discard_stale_messages(&event);
        match event {
            Event::Negotiator(event) => self.handle_negotiator_event(event, now),
            Event::Schedd(schedd, event) => self.handle_schedd_event(&schedd, event, now),
            Event::Unreachable(schedd, reason) => self.handle_unreachable_schedd(&schedd, &reason, now),
            Event::Started { claim } => self.handle_run_started(claim, now),
            Event::Exited { claim } => {
                _ = self.claims.update(claim, |claim| claim.record_exit(now.monotonic, &mut self.effects))
            }
            Event::DiskMeasured { claim, used_kib } => self.handle_disk_measurement(claim, used_kib, now),
            Event::GpusMeasured(measurements) => self.handle_gpu_measurements(&measurements, now),
            Event::Ended { claim, outcome, usage } => self.handle_run_ended(claim, outcome, usage, now),
            Event::OutputsPacked { claim, archive } => self.handle_packed_outputs(claim, archive),
            Event::Reloaded(command_id, config) => self.handle_reloaded_config(command_id, config, now),
            Event::Measured(measurements) => self.handle_measurements(measurements, now),
            Event::CronOutput { cron_job, attributes } => self.handle_cron_output(cron_job, attributes, now),
            Event::Probed(runtimes) => self.handle_probe_result(runtimes, now),
            Event::Health(fault) => self.set_fault(fault, now),
            Event::Stop => self.start_shutdown(now),
            Event::KillAll => self.kill_all_runs(now),
        }
    }

    fn flush(&mut self, now: Now) -> Vec<Effect> {
        self.process_claim_timers(now);
        self.apply_policy(now);
        self.shut_down_if_idle(now);
        self.continue_shutdown(now);
        self.advertise(now);
        self.delayed_reports.delay_or_release(&mut self.effects, now.monotonic);
        self.take_effects()
    }

    fn next_deadline(&self) -> Option<Duration> {
        let shutdown_deadline =
            if let Lifecycle::Stopping(shutdown) = self.lifecycle { shutdown.get_next_deadline() } else { None };
        let collector_updates = self.collector_updates.as_ref().and_then(CollectorUpdates::next_deadline);
        [self.claims.next_deadline(), collector_updates, self.poll_at, self.get_idle_shutdown_time(), shutdown_deadline]
            .into_iter()
            .chain([self.delayed_reports.next_deadline()])
            .flatten()
            .min()
    }
}

impl Startd {
    pub fn new(config: &Config, machine: Machine, now: Now) -> Result<Startd, Error> {
        let config = config.for_daemon("STARTD");
        let name = get_startd_name(&config)?;
        let layout = SlotLayout::from_config(&config, &machine)?;
        let policy = Policy::from_config(&config, &machine, &layout)?;
        let mut startd = Startd {
            slots: SlotTable::new(&name, &layout, &policy.slots),
            name,
            machine,
            layout,
            policy,
            cron_outputs: BTreeMap::new(),
            runtimes: Ad::new(),
            monitors_memory: false,
            next_load_update_at: Duration::ZERO,
            next_gpu_measurement_at: Duration::ZERO,
            drain: None,
            fault: None,
            poll_at: None,
            idle_since: Some(now.monotonic),
            claims: ClaimTable::default(),
            collector_updates: None,
            schedds: BTreeMap::new(),
            delayed_reports: DelayedReports::default(),
            lifecycle: Lifecycle::Serving,
            effects: Vec::new(),
        };
        startd.publish_all_slot_availability(now);
        Ok(startd)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the warnings about the current policy.
    pub fn warnings(&self) -> &[Error] {
        &self.policy.warnings
    }

    pub fn get_measurement_interval(&self) -> Duration {
        if self.policy.reads_measurements || self.monitors_memory {
            owner_policy::POLL_INTERVAL
        } else {
            IDLE_MEASUREMENT_INTERVAL
        }
    }

    pub(crate) fn has_all_cron_outputs(&self) -> bool {
        self.cron_jobs().iter().all(|cron_job| self.cron_outputs.contains_key(&cron_job.name))
    }

    pub(crate) fn get_resource_limits(&self, job: &Ad, slot: &Ad) -> ResourceLimits {
        self.policy.enforcement.get_limits(job, slot)
    }

    pub(crate) fn get_launch_policy(&self) -> &LaunchPolicy {
        &self.policy.launch
    }

    /// Returns the monotonic time at which the starter of `claim` kills its run, if the startd has not done so.
    pub(crate) fn get_starter_deadline(&self, claim: ClaimId) -> Option<Duration> {
        Some(self.claims.get(claim)?.run()?.lease.get_starter_deadline())
    }

    pub(crate) fn get_shutdown_timeout(&self) -> Duration {
        self.policy.shutdown_timeout
    }

    /// Returns the command that restores the drain after a restart. A drain with an action on completion is not
    /// restored, because a restart completes it.
    pub(crate) fn get_persistent_drain(&self) -> Option<MachineCommand> {
        let Drain { mode, reason, .. } = self.drain.as_ref().filter(|drain| drain.on_completion.is_none())?;
        Some(MachineCommand::Drain { mode: (*mode)?, resume: false, reason: reason.clone() })
    }

    pub(crate) fn cron_jobs(&self) -> &[CronJob] {
        &self.policy.cron_jobs
    }

    /// Returns all slot ads, sorted by name.
    pub fn slots(&self) -> impl Iterator<Item = &Ad> {
        self.slots.ads().map(|(_, ad)| ad)
    }

    /// Returns all claims, each with its run if that may still have processes.
    pub fn claims(&self) -> impl Iterator<Item = (&Claim, Option<RunId>)> {
        self.claims.iter().map(|claim| (&claim.record, claim.run().map(|run| run.id)))
    }

    pub fn has_stopped(&self) -> bool {
        self.lifecycle == Lifecycle::Stopped
    }

    /// Returns true if the startd has stopped for a restart.
    pub fn should_restart(&self) -> bool {
        self.has_stopped() && self.get_drain_completion() == Some(DrainCompletion::Restart)
    }

    /// A new connection must start with `Hello`, so it does not get the messages that were buffered before it opened.
    fn discard_stale_messages(&mut self, event: &Event) {
        match event {
            Event::Negotiator(LinkEvent::Opened) => {
                self.effects.retain(|effect| !matches!(effect, Effect::ToNegotiator(_)))
            }
            Event::Schedd(schedd, LinkEvent::Opened) => {
                self.delayed_reports.discard_messages_to(schedd);
                self.effects.retain(|effect| !matches!(effect, Effect::ToSchedd(recipient, _) if recipient == schedd))
            }
            _ => {}
        }
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        let mut effects = std::mem::take(&mut self.effects);
        effects.retain(|effect| match effect {
            Effect::ToNegotiator(_) => self.collector_updates.is_some(),
            Effect::ToSchedd(schedd, _) => self.is_connected_to(schedd),
            _ => true,
        });
        effects
    }

    fn process_claim_timers(&mut self, now: Now) {
        for id in self.claims.list_due(now.monotonic) {
            while let Some(timer) =
                self.claims.update(id, |claim| claim.poll_timer(now.monotonic, &mut self.effects)).flatten()
            {
                match timer {
                    ClaimTimer::LeaseRenewal => self.renew_lease(id, now),
                    ClaimTimer::GangHeartbeat => self.send_gang_heartbeat(id, now),
                    ClaimTimer::Kill => self.publish_claim_status(id, now),
                    ClaimTimer::Expiry if self.get_stage(id) == Some(ClaimStage::Waiting) => {
                        self.end_claim(
                            id,
                            |claim| claim.to_claim_end("its ticket expired while it waited for resources"),
                            now,
                        );
                    }
                    ClaimTimer::Expiry if self.claims[id].is_waiting_for_gang() => {
                        self.end_claim(
                            id,
                            |claim| claim.to_claim_end("its ticket expired while it waited for the rest of its gang"),
                            now,
                        );
                    }
                    ClaimTimer::Expiry => self.end_claim(
                        id,
                        |claim| claim.to_claim_end("its ticket expired before the schedd sent a job"),
                        now,
                    ),
                }
            }
        }
    }

    /// Runs after the claim timers, so that no victim is signalled for a claim whose ticket has just expired.
    fn apply_policy(&mut self, now: Now) {
        while let Some(id) = self.claims.find_first_due(now.monotonic) {
            // A gang member's timer can expire immediately when it is bound or preempted.
            if self.claims[id].is_waiting_for_gang() {
                self.process_claim_timers(now)
            } else {
                self.evaluate_policy(id, now)
            }
        }
        if self.poll_at.is_some_and(|time| time <= now.monotonic) {
            self.publish_all_slot_availability(now);
        }
    }

    fn get_idle_shutdown_time(&self) -> Option<Duration> {
        (self.lifecycle == Lifecycle::Serving).then_some(self.idle_since? + self.policy.idle_timeout?)
    }

    fn shut_down_if_idle(&mut self, now: Now) {
        self.idle_since = self.claims.is_empty().then(|| self.idle_since.unwrap_or(now.monotonic));
        if self.get_idle_shutdown_time().is_some_and(|time| time <= now.monotonic) {
            tracing::info!(
                "the startd {} is stopping, because it has had no claim for STARTD_NOCLAIM_SHUTDOWN",
                self.name
            );
            self.start_shutdown(now);
        }
        if self.lifecycle == Lifecycle::Serving
            && self.claims.is_empty()
            && let Some(completion @ (DrainCompletion::Exit | DrainCompletion::Restart)) = self.get_drain_completion()
        {
            let action = if completion == DrainCompletion::Exit { "stopping" } else { "restarting" };
            tracing::info!("the startd {} is {action}, because it has been drained", self.name);
            self.start_shutdown(now);
        }
    }
}
