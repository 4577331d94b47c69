//! The pool of starter processes. Each running job has a supervisor task, and idle starters are reused.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kuntur_classad::Ad;
use kuntur_model::transfer::{ByteRange, Stream};
use kuntur_model::{ClaimId, RunId};
use kuntur_protocol::api::TailResponse;
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use kuntur_sandbox::Manifest;
use kuntur_server::run_on_thread;
use nix::unistd::Pid;
use tokio::sync::{mpsc, watch};

use super::ad_printer::AdPrinter;
use super::container_runtimes::ContainerRuntimes;
use super::execute::ExecuteEnvironment;
use super::failure::FailureClassifier;
use super::health::{self, HealthMonitor};
use super::input::EventSender;
use super::resource_monitor::MonitoredStarter;
use super::signals::{RunSignals, SignalRequest};
use super::starter_process::Starter;
use super::submitter_lookup::SubmitterLookup;
use super::supervisor::RunSupervisor;
use super::transfer::{SandboxDirectory, Transfer};
use super::transfer_client::TransferClient;
use super::{job_gpus, job_process};
use crate::starter::cgroup;
use crate::{Event, Startd};

/// How long an idle starter is kept.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct StarterPool {
    execute: Arc<ExecuteEnvironment>,
    event_sender: EventSender,
    pub health: HealthMonitor,
    /// The runtimes that passed their probes.
    pub runtimes: ContainerRuntimes,
    /// Oldest first, each with the monotonic time at which it is stopped.
    idle: VecDeque<(Duration, Starter)>,
    running: HashMap<ClaimId, ActiveRun>,
    /// Used to name scratch directories. It starts at a random value, so that names are not reused after a restart.
    launch_count: u64,
    job_printer: AdPrinter,
    slot_printer: AdPrinter,
}

struct ActiveRun {
    starter: Pid,
    run: RunId,
    signal_sender: mpsc::UnboundedSender<SignalRequest>,
    lease_deadline: watch::Sender<Option<Duration>>,
    schedd: String,
    sandbox_directory: Option<Arc<SandboxDirectory>>,
}

impl StarterPool {
    pub fn new(execute: Arc<ExecuteEnvironment>, event_sender: EventSender) -> StarterPool {
        StarterPool {
            health: HealthMonitor::new(execute.clone()),
            execute,
            event_sender,
            runtimes: ContainerRuntimes::default(),
            idle: VecDeque::new(),
            running: HashMap::new(),
            launch_count: fastrand::u64(..1 << 20),
            job_printer: AdPrinter::default(),
            slot_printer: AdPrinter::default(),
        }
    }

    pub fn launch(
        &mut self,
        claim: ClaimId,
        run: RunId,
        job: Arc<Ad>,
        slot: &Ad,
        startd: &Startd,
        transfer_client: TransferClient,
    ) {
        let to_rejection = |action| move |error| RunOutcome::Refused { reason: format!("cannot {action}: {error}") };
        self.launch_count += 1;
        let scratch = format!("{}/{:x}", self.execute.directory, self.launch_count);
        let try_launch = || {
            health::check_descriptors(&self.execute).map_err(to_rejection("start a starter"))?;
            let manifest = Manifest::is_needed(&job, slot).then(|| Manifest::from_ad(&job));
            let relocated = manifest.as_ref().map(|manifest| manifest.relocate(&job, &scratch));
            let launched_job = relocated.as_ref().unwrap_or(&job);
            let mut launch =
                job_process::build_launch(launched_job, slot, &scratch, &self.runtimes, startd.get_launch_policy())?;
            launch.job_ad = self.job_printer.format_ad(launched_job);
            launch.machine_ad = self.slot_printer.format_ad(slot);
            launch.cgroup =
                self.execute.cgroup.as_ref().map(|parent| cgroup::get_job_cgroup_path(parent, &launch.scratch));
            launch.limits = startd.get_resource_limits(&job, slot);
            if self.execute.hides_gpus {
                launch.hidden_devices = job_gpus::find_unassigned_device_files(slot);
            }
            let classifier = FailureClassifier::new(self.health.clone(), &job, slot, launch.scratch.clone());
            let schedd = transfer_client.schedd.clone();
            let has_soft_uid_domain = self.execute.identity_mapper.has_soft_uid_domain;
            let submitter_lookup =
                has_soft_uid_domain.then(|| SubmitterLookup { run, client: transfer_client.clone() });
            let transfer = manifest.map(|manifest| Transfer::new(run, transfer_client, &job, manifest, scratch.into()));
            let transfer = transfer.transpose().map_err(to_rejection("create a scratch directory"))?;
            let starter = self.acquire().map_err(to_rejection("start a starter"))?;
            let (signal_sender, mut signals) = RunSignals::channel();
            let sandbox_directory = transfer.as_ref().map(|transfer| transfer.directory.clone());
            let lease_deadline = watch::Sender::new(None);
            signals.lease_deadline = lease_deadline.subscribe();
            self.running.insert(
                claim,
                ActiveRun { starter: starter.pid, run, signal_sender, lease_deadline, schedd, sandbox_directory },
            );
            let supervisor = RunSupervisor {
                claim,
                starter,
                signals,
                submitter_lookup,
                outputs: None,
                classifier,
                event_sender: self.event_sender.clone(),
            };
            Ok(tokio::spawn(supervisor.supervise_run(self.execute.identity_mapper.clone(), job, launch, transfer)))
        };
        if let Err(outcome) = try_launch() {
            let health = self.health.clone();
            let event_sender = self.event_sender.clone();
            tokio::spawn(async move {
                // The probe takes the machine out of service if a machine fault caused the failure.
                health.find_fault_since(Instant::now()).await;
                event_sender.send_event(Event::Ended { claim, outcome, usage: ResourceUsage::default() });
            });
        }
    }

    /// Reads `range` of the stdout or stderr file in the scratch directory of `claim`.
    pub fn read_tail(
        &self,
        schedd: &str,
        claim: ClaimId,
        stream: Stream,
        range: ByteRange,
    ) -> impl Future<Output = io::Result<TailResponse>> + use<> {
        let sandbox_directory = self
            .running
            .get(&claim)
            .filter(|active| active.schedd == schedd)
            .map(|active| active.sandbox_directory.clone());
        let read = move || match sandbox_directory {
            Some(sandbox_directory) => {
                sandbox_directory.map_or(Ok(None), |sandbox_directory| sandbox_directory.read_stream(stream, range))
            }
            None => Err(io::Error::other("the job is not running")),
        };
        async { run_on_thread(read).await? }
    }

    pub fn send_signal(&self, claim: ClaimId, request: SignalRequest) {
        if let Some(active) = self.running.get(&claim) {
            let _ = active.signal_sender.send(request);
        }
    }

    /// Sets the time on `CLOCK_MONOTONIC` at which the claim's starter kills its job.
    pub fn set_lease_deadline(&self, claim: ClaimId, deadline: Option<Duration>) {
        if let Some(active) = self.running.get(&claim) {
            active.lease_deadline.send_replace(deadline);
        }
    }

    pub fn list_claims(&self, schedd: &str) -> impl Iterator<Item = ClaimId> {
        self.running.iter().filter(move |(_, active)| active.schedd == schedd).map(|(claim, _)| *claim)
    }

    /// Records that the job of `claim` has ended, and keeps `starter` for reuse if it is still alive.
    pub fn release(&mut self, claim: ClaimId, starter: Option<Starter>, monotonic: Duration) {
        self.running.remove(&claim);
        self.idle.extend(starter.map(|starter| (monotonic + IDLE_TIMEOUT, starter)));
    }

    pub fn list_monitored_starters(&self) -> Vec<MonitoredStarter> {
        let active = self.running.iter().map(|(claim, active)| (active.starter, Some((*claim, active.run))));
        active.chain(self.idle.iter().map(|(_, starter)| (starter.pid, None))).collect()
    }

    pub fn get_next_idle_deadline(&self) -> Option<Duration> {
        self.idle.front().map(|(time, _)| *time)
    }

    pub fn stop_idle_starters(&mut self, monotonic: Duration) {
        while self.idle.pop_front_if(|(time, _)| *time <= monotonic).is_some() {}
    }

    /// Disconnects all starters, and waits for the idle ones to clean up and exit.
    pub async fn shut_down(self) {
        drop(self.running);
        let exits: Vec<_> = self.idle.into_iter().map(|(_, starter)| starter.shut_down()).collect();
        for exit in exits {
            exit.await;
        }
        let _ = std::fs::remove_dir(&self.execute.directory);
    }

    fn acquire(&mut self) -> io::Result<Starter> {
        while let Some((_, mut starter)) = self.idle.pop_back() {
            if starter.is_running()? {
                return Ok(starter);
            }
        }
        Starter::spawn(&self.execute)
    }
}
