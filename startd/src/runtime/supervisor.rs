//! The task that supervises one run: identity mapping, input transfer, execution and output transfer.

use std::sync::Arc;
use std::time::Instant;

use kuntur_classad::Ad;
use kuntur_model::ClaimId;
use kuntur_protocol::messages::{InlineArchive, ResourceUsage, RunOutcome};

use super::failure::FailureClassifier;
use super::identity::{IdentityMapper, JobIdentity};
use super::input::{EventSender, Input};
use super::signals::RunSignals;
use super::starter_process::Starter;
use super::submitter_lookup::SubmitterLookup;
use super::transfer::Transfer;
use super::{disk, job_process};
use crate::Event;
use crate::starter::{Launch, cgroup, orphans, scratch};

pub struct RunSupervisor {
    pub claim: ClaimId,
    pub starter: Starter,
    pub signals: RunSignals,
    /// `None` without `SOFT_UID_DOMAIN`.
    pub submitter_lookup: Option<SubmitterLookup>,
    /// Set if the outputs are sent with the result.
    pub outputs: Option<InlineArchive>,
    pub classifier: FailureClassifier,
    pub event_sender: EventSender,
}

/// `None` if the starter died or the signal channel was closed.
type RunResult = Option<(RunOutcome, ResourceUsage)>;

impl RunSupervisor {
    pub async fn supervise_run(
        mut self,
        identity_mapper: Arc<IdentityMapper>,
        job: Arc<Ad>,
        mut launch: Launch,
        transfer: Option<Transfer>,
    ) {
        let claim = self.claim;
        let start_time = Instant::now();
        let resolve_identity = identity_mapper.resolve_identity(&job, &launch.scratch, self.submitter_lookup.take());
        let identity = match self.signals.run_before_start(resolve_identity).await {
            Ok(identity) => Arc::new(identity),
            Err(outcome) => {
                let outcome = self.classify_outcome(outcome).await;
                return self.report_result(outcome, ResourceUsage::default());
            }
        };
        job_process::apply_identity(&mut launch, &identity);
        let scratch_directory = launch.scratch.clone();
        let container = launch.container.clone();
        let job_cgroup = launch.cgroup.clone();
        let result = match transfer {
            Some(transfer) => self.run_with_files(launch, transfer, identity.clone()).await,
            None => self.run_without_files(launch).await,
        };
        if let Some((outcome, usage)) = result {
            return self.report_result(outcome, usage);
        }
        self.starter.shut_down().await;
        let _ = tokio::task::spawn_blocking(move || {
            if let Some(container) = container {
                container.remove();
            }
            if let Some(path) = job_cgroup {
                cgroup::remove(&path);
            }
            if let Some(leased_uid) = &identity.leased_uid {
                orphans::kill_by_uid(leased_uid.to_user().uid);
            }
            orphans::kill_by_scratch_directory(&scratch_directory);
            scratch::remove(&scratch_directory)
        })
        .await;
        tracing::warn!("the starter of claim {claim} ended before its job did");
        let outcome =
            RunOutcome::Evicted { reason: "the job's starter was killed".to_owned(), preemption_reason: None };
        let outcome = self.classifier.classify_outcome(outcome).await;
        let usage = ResourceUsage { wall: start_time.elapsed(), ..ResourceUsage::default() };
        self.event_sender.send(Input::Ended { claim, outcome, usage, outputs: None, starter: None });
    }

    fn report_result(self, outcome: RunOutcome, usage: ResourceUsage) {
        self.event_sender.send(Input::Ended {
            claim: self.claim,
            outcome,
            usage,
            outputs: self.outputs,
            starter: Some(Box::new(self.starter)),
        });
    }

    /// A run that the startd signalled to end has not failed, whatever its exit status.
    async fn classify_outcome(&mut self, outcome: RunOutcome) -> RunOutcome {
        if self.signals.is_vacating || self.signals.is_finishing {
            outcome
        } else {
            self.classifier.classify_outcome(outcome).await
        }
    }

    async fn run_without_files(&mut self, launch: Launch) -> RunResult {
        let (outcome, usage) = self.run_job(launch).await?;
        Some((self.classify_outcome(outcome).await, usage))
    }

    async fn run_with_files(
        &mut self,
        launch: Launch,
        mut transfer: Transfer,
        identity: Arc<JobIdentity>,
    ) -> RunResult {
        if let Some(container) = &launch.container {
            transfer.directory.add_alias(&container.inner_scratch);
        }
        if let Err(outcome) = self.signals.run_before_start(transfer.transfer_inputs(identity)).await {
            return Some((self.classify_outcome(outcome).await, ResourceUsage::default()));
        }
        let scratch_directory = launch.scratch.clone();
        let (outcome, usage) = tokio::select! {
            result = self.run_job(launch) => result?,
            never = transfer.stream_continuously() => never,
        };
        if !self.signals.is_vacating {
            self.event_sender.send_event(Event::Exited { claim: self.claim });
            // Jobs often write their largest files last.
            if usage.wall >= disk::INITIAL_INTERVAL {
                let used_kib = disk::measure_used_kib(&scratch_directory).await;
                self.event_sender.send_event(Event::DiskMeasured { claim: self.claim, used_kib });
            }
        }
        let process_outcome = self.classify_outcome(outcome).await;
        let mut outcome = transfer.transfer_outputs(process_outcome.clone(), usage.wall, &mut self.signals).await;
        self.outputs = transfer.inline_outputs.take();
        if outcome != process_outcome {
            outcome = self.classify_outcome(outcome).await;
        }
        Some((outcome, ResourceUsage { transfer_stats: transfer.stats, ..usage }))
    }

    async fn run_job(&mut self, launch: Launch) -> RunResult {
        let claim = self.claim;
        let send_event = |event| self.event_sender.send_event(event);
        let scratch_directory = launch.scratch.clone();
        let watch_disk = disk::measure_repeatedly(&scratch_directory, |used_kib| {
            send_event(Event::DiskMeasured { claim, used_kib })
        });
        tokio::select! {
            result = self.starter.run(launch, &mut self.signals, || send_event(Event::Started { claim })) => result,
            never = watch_disk => match never {},
        }
    }
}
