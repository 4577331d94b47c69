//! File transfer for one run: inputs before the job starts, stdout and stderr while it runs, and outputs after it ends.

mod url_fetch;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::hold_code::{CANNOT_OPEN_OUTPUT, INPUT_TRANSFER, OUT_OF_RESOURCES};
use kuntur_model::transfer::{ByteRange, Stream, StreamChunk, TransferError, TransferStats, UploadOutputs};
use kuntur_model::{RunId, SuccessExitCode};
use kuntur_protocol::messages::{InlineArchive, RunOutcome};
use kuntur_protocol::transfer::{AppendStream, DownloadInputs};
use kuntur_sandbox::{ArchiveError, Manifest, OutputSelection, OutputTransferMode, Sandbox, SendSummary};
use kuntur_server::{consume_stream, produce_stream, run_on_thread};
use reqwest::Body;

use super::identity::JobIdentity;
use super::signals::RunSignals;
use super::transfer_client::{AttemptError, RetryPolicy, TransferClient, TransferFailure, retry_with_backoff};
use crate::starter::{Privileges, scratch};

const STREAM_INTERVAL: Duration = Duration::from_millis(250);
/// The time allowed for uploading a killed job's stdout and stderr. Another job may be waiting for the slot.
const FINAL_STREAMS_TIMEOUT: Duration = Duration::from_secs(30);
/// Small outputs of a shorter run are sent with its result. For a longer one, an upload's cost is negligible.
const MAX_INLINE_RUN_TIME: Duration = Duration::from_secs(1);

pub struct Transfer {
    run: RunId,
    client: TransferClient,
    manifest: Manifest,
    pub directory: Arc<SandboxDirectory>,
    success_exit_code: SuccessExitCode,
    upload_count: AtomicU32,
    /// The uploaded byte counts of stdout and stderr. `None` until the schedd has truncated the file.
    streamed_bytes: [Option<u64>; 2],
    pub stats: TransferStats,
    /// The outputs, if they are to be sent with the result.
    pub inline_outputs: Option<InlineArchive>,
}

/// A scratch directory, which is deleted when the last reference is dropped.
pub struct SandboxDirectory {
    path: PathBuf,
    sandbox: RwLock<Sandbox>,
    /// The directory is empty until this is set.
    identity: OnceLock<Arc<JobIdentity>>,
}

impl SandboxDirectory {
    pub fn read_stream(&self, stream: Stream, range: ByteRange) -> io::Result<Option<StreamChunk>> {
        self.with_sandbox(|sandbox| sandbox.read_stream(stream, range))?
    }

    /// Allows absolute symlinks that start with `path`, at which a container mounts this directory.
    pub fn add_alias(&self, path: &Path) {
        self.sandbox.write().unwrap_or_else(PoisonError::into_inner).add_alias(path);
    }

    fn privileges(&self) -> &Privileges {
        self.identity.get().map_or(&Privileges::Daemon, |identity| &identity.privileges)
    }

    fn with_sandbox<T>(&self, action: impl FnOnce(&Sandbox) -> T) -> io::Result<T> {
        self.privileges().run_as_user(|| action(&self.sandbox.read().unwrap_or_else(PoisonError::into_inner)))
    }

    fn with_sandbox_mut<T>(&self, action: impl FnOnce(&mut Sandbox) -> T) -> io::Result<T> {
        self.privileges().run_as_user(|| action(&mut self.sandbox.write().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Drop for SandboxDirectory {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        let identity = self.identity.take();
        drop(run_on_thread(move || {
            let _ = scratch::remove(&path).inspect_err(|error| tracing::warn!("cannot delete {path:?}: {error}"));
            drop(identity);
        }));
    }
}

impl Transfer {
    /// Creates the scratch directory at `path`.
    pub fn new(
        run: RunId,
        client: TransferClient,
        job: &Ad,
        manifest: Manifest,
        path: PathBuf,
    ) -> io::Result<Transfer> {
        scratch::create(&path)?;
        let sandbox = Sandbox::new(manifest.clone(), &path, &[scratch::JOB_AD_FILE, scratch::MACHINE_AD_FILE])?.into();
        let directory = Arc::new(SandboxDirectory { path, sandbox, identity: OnceLock::new() });
        let success_exit_code = SuccessExitCode::from_ad(job);
        Ok(Transfer {
            run,
            client,
            manifest,
            directory,
            success_exit_code,
            upload_count: 0.into(),
            streamed_bytes: [None; 2],
            stats: TransferStats::default(),
            inline_outputs: None,
        })
    }

    /// Makes `identity` the directory's owner and downloads the inputs. The error is the outcome of a run that cannot
    /// start.
    pub async fn transfer_inputs(&mut self, identity: Arc<JobIdentity>) -> Result<(), RunOutcome> {
        let result = self.directory.identity.get_or_init(|| identity.clone()).privileges.chown(&self.directory.path);
        result.map_err(|error| RunOutcome::Refused {
            reason: format!("cannot change the owner of the scratch directory: {error}"),
        })?;
        self.stats.input_bytes =
            self.download_inputs(&identity).await.map_err(to_outcome(INPUT_TRANSFER, "input transfer failed"))?;
        // Truncate the streamed files now. If the job's exit cancelled that request, it could arrive after later
        // appends.
        self.upload_streams(RetryPolicy::Inputs)
            .await
            .map_err(to_outcome(CANNOT_OPEN_OUTPUT, "its output cannot be streamed"))
    }

    /// Uploads streamed output as it is written. Never returns; failed uploads are retried when the job ends.
    pub async fn stream_continuously(&mut self) -> ! {
        while self.manifest.list_streams(true).next().is_some()
            && self.upload_streams(RetryPolicy::Outputs).await.is_ok()
        {
            tokio::time::sleep(STREAM_INTERVAL).await;
        }
        std::future::pending().await
    }

    /// Uploads the files that `outcome` calls for, and returns the run's final outcome.
    pub async fn transfer_outputs(
        &mut self,
        outcome: RunOutcome,
        run_time: Duration,
        signals: &mut RunSignals,
    ) -> RunOutcome {
        let succeeded = outcome.is_success(self.success_exit_code);
        let was_vacating = signals.is_vacating;
        let is_finishing = signals.is_finishing;
        let selection = match (&outcome, self.manifest.output_transfer_mode) {
            (RunOutcome::Held { code: OUT_OF_RESOURCES, .. }, _) => OutputSelection::StreamsOnly,
            (RunOutcome::Held { .. } | RunOutcome::Refused { .. } | RunOutcome::Evicted { .. }, _) => return outcome,
            (_, OutputTransferMode::OnExitOrEvict) if signals.is_vacating && !signals.is_killed => {
                OutputSelection::Checkpoint
            }
            (_, mode)
                if signals.is_vacating || (mode == OutputTransferMode::OnSuccess && !succeeded && !is_finishing) =>
            {
                OutputSelection::StreamsOnly
            }
            _ => OutputSelection::Results,
        };
        let policy = if was_vacating && selection == OutputSelection::StreamsOnly {
            RetryPolicy::BestEffort
        } else {
            RetryPolicy::Outputs
        };
        let may_inline = succeeded && selection == OutputSelection::Results && run_time < MAX_INLINE_RUN_TIME;
        let deadline = async {
            signals.wait_until(|signals| signals.is_killed).await;
            tokio::time::sleep(if selection == OutputSelection::StreamsOnly {
                FINAL_STREAMS_TIMEOUT
            } else {
                Duration::ZERO
            })
            .await;
        };
        let result = tokio::select! {
            result = self.upload_outputs(selection, policy, may_inline) => result,
            () = deadline => {
                let eviction = RunOutcome::Evicted { reason: "output transfer timed out".into(), preemption_reason: None };
                return if was_vacating { outcome } else { eviction };
            }
        };
        match result {
            // Missing outputs are an error only if the job succeeded and was not stopped early.
            Ok(Some(error)) if succeeded && !is_finishing && selection == OutputSelection::Results => {
                outcome.with_transfer_error(error)
            }
            Err(TransferFailure::Job(error)) if !was_vacating => outcome.with_transfer_error(error),
            Err(TransferFailure::Machine(cause)) if !was_vacating => RunOutcome::Evicted {
                reason: format!("the machine cannot read its outputs: {cause}"),
                preemption_reason: None,
            },
            _ => outcome,
        }
    }

    async fn download_inputs(&self, identity: &JobIdentity) -> Result<u64, TransferFailure> {
        if let Some(archive) = self.client.inputs.as_ref().filter(|_| self.manifest.urls.is_empty()) {
            return retry_with_backoff(RetryPolicy::Inputs, || self.unpack_inputs(archive.clone())).await;
        }
        let mut bytes = retry_with_backoff(RetryPolicy::Inputs, || async {
            let response = self.client.post(&DownloadInputs(self.run), Body::default()).await?;
            let directory = self.directory.clone();
            Ok(consume_stream(response.bytes_stream(), move |archive| {
                directory.with_sandbox_mut(|sandbox| sandbox.receive_inputs(archive))
            })
            .await???)
        })
        .await?;
        for url in &self.manifest.urls {
            let create_file = || async { Ok(self.directory.with_sandbox(|sandbox| sandbox.create_url_file(url))??) };
            if let Some(file) = retry_with_backoff(RetryPolicy::Inputs, create_file).await? {
                bytes += url_fetch::fetch_url(url, &file, &self.directory.path, identity).await?;
            }
        }
        let snapshot_inputs = || async {
            let directory = self.directory.clone();
            Ok(run_on_thread(move || directory.with_sandbox_mut(Sandbox::snapshot_inputs)).await???)
        };
        retry_with_backoff(RetryPolicy::Inputs, snapshot_inputs).await.map(|()| bytes)
    }

    async fn unpack_inputs(&self, archive: InlineArchive) -> Result<u64, AttemptError> {
        let directory = self.directory.clone();
        let unpack = move |sandbox: &mut Sandbox| {
            let byte_count = sandbox.receive_inputs(&mut archive.as_bytes())?;
            sandbox.snapshot_inputs().map(|()| byte_count)
        };
        Ok(run_on_thread(move || directory.with_sandbox_mut(unpack)).await???)
    }

    /// Returns the error for the first output that is missing or unreadable, if any.
    async fn upload_outputs(
        &mut self,
        selection: OutputSelection,
        policy: RetryPolicy,
        may_inline: bool,
    ) -> Result<Option<TransferError>, TransferFailure> {
        let stream_result = match self.upload_streams(policy).await {
            Err(error @ TransferFailure::Machine(_)) => return Err(error),
            result => result,
        };
        if may_inline && let Some((archive, sent)) = self.pack_outputs(selection).await {
            self.inline_outputs = Some(archive);
            self.record_upload(0, sent.byte_count);
            return stream_result.and(Ok(sent.first_omission));
        }
        let send_archive = |selection| {
            let transfer = &*self;
            retry_with_backoff(policy, move || transfer.upload_once(selection))
        };
        let (sequence_number, SendSummary { byte_count, first_omission }, error) = match send_archive(selection).await {
            // The archive was rejected as a whole, so retry with only stdout and stderr.
            Err(TransferFailure::Job(error)) => match send_archive(OutputSelection::StreamsOnly).await {
                Ok((sequence_number, sent, _)) => (sequence_number, sent, Some(error)),
                Err(_) => return Err(TransferFailure::Job(error)),
            },
            result => result?,
        };
        self.record_upload(sequence_number, byte_count);
        error.map_or(stream_result.and(Ok(first_omission)), |error| Err(TransferFailure::Job(error)))
    }

    /// Returns `None` if the outputs are too large for a message, or cannot be read.
    async fn pack_outputs(&self, selection: OutputSelection) -> Option<(InlineArchive, SendSummary)> {
        let directory = self.directory.clone();
        let pack = move |sandbox: &Sandbox| InlineArchive::pack(|writer| sandbox.send_outputs(selection, writer));
        run_on_thread(move || directory.with_sandbox(pack)).await.ok()?.ok()?
    }

    fn record_upload(&mut self, sequence_number: u32, byte_count: u64) {
        self.stats.staged_upload = Some(sequence_number);
        self.stats.output_bytes = byte_count + self.streamed_bytes.iter().flatten().sum::<u64>();
    }

    /// Returns the upload's sequence number, a summary of what was sent, and the first output that the schedd could not stage.
    async fn upload_once(
        &self,
        selection: OutputSelection,
    ) -> Result<(u32, SendSummary, Option<TransferError>), AttemptError> {
        let directory = self.directory.clone();
        let sequence_number = self.upload_count.fetch_add(1, Ordering::Relaxed);
        let (archive, sent) =
            produce_stream(move |writer| directory.with_sandbox(|sandbox| sandbox.send_outputs(selection, writer)));
        let response =
            self.client.upload(&UploadOutputs { run: self.run, sequence_number }, Body::wrap_stream(archive)).await;
        match (sent.await??, response) {
            // The request's error is the cause of the broken stream.
            (Ok(_) | Err(ArchiveError::Stream(_)), Err(error)) => Err(error),
            (sent, response) => Ok((sequence_number, sent?, response?)),
        }
    }

    /// Uploads the new data of each streamed file.
    async fn upload_streams(&mut self, policy: RetryPolicy) -> Result<(), TransferFailure> {
        for stream in self.manifest.list_streams(true) {
            while let Some(end) = retry_with_backoff(policy, || self.upload_stream_chunk(stream)).await? {
                self.streamed_bytes[stream as usize] = Some(end);
            }
        }
        Ok(())
    }

    /// Uploads one chunk of `stream`. Returns the new end offset, or `None` if there was nothing to send.
    async fn upload_stream_chunk(&self, stream: Stream) -> Result<Option<u64>, AttemptError> {
        let sent = self.streamed_bytes[stream as usize];
        let directory = self.directory.clone();
        let range = ByteRange { offset: sent.or(Some(0)), max_bytes: ByteRange::MAX_BYTES };
        let chunk = tokio::task::spawn_blocking(move || directory.read_stream(stream, range)).await;
        let chunk = chunk.map_err(io::Error::other)?.map_err(|error| ArchiveError::from_worker_error(error.into()));
        let StreamChunk { offset, bytes } = chunk?.unwrap_or_default();
        let is_restart = offset == 0 && sent != Some(0);
        let bytes = if is_restart { Vec::new() } else { bytes };
        let end = Some(offset + bytes.len() as u64).filter(|end| Some(*end) != sent);
        if end.is_some()
            && let Some(error) =
                self.client.upload(&AppendStream { run: self.run, stream, offset }, bytes.into()).await?
        {
            return Err(AttemptError::File(error));
        }
        Ok(end)
    }
}

/// Returns a `map_err` function that converts a failure to the outcome of a run that cannot start.
fn to_outcome(hold_code: i64, context: &str) -> impl Fn(TransferFailure) -> RunOutcome {
    move |error| match error {
        TransferFailure::Job(TransferError { errno, reason }) => {
            RunOutcome::Held { code: hold_code, subcode: errno, reason: format!("{context}: {reason}") }
        }
        TransferFailure::Machine(cause) => RunOutcome::Refused { reason: format!("{context}: {cause}") },
    }
}
