//! File transfer routes. Only the startd that has the job's current run may use them.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use kuntur_classad::Ad;
use kuntur_model::transfer::{ByteRange, StreamChunk, TransferError, UploadOutputs};
use kuntur_model::{RunId, attr};
use kuntur_protocol::ApiError;
use kuntur_protocol::transfer::{AppendStream, DownloadInputs, GetSubmitterIds};
use kuntur_sandbox::{ArchiveError, Manifest, OutputStaging, append_stream, send_input_error, send_inputs};
use kuntur_server::{Body, Caller, consume_stream, produce_stream, run_on_thread};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::routes::RouteState;
use crate::state::TransferLimits;

/// The limit for each user and kind of transfer. One user whose file system blocks would exhaust a global limit.
const MAX_CONCURRENT_TRANSFERS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum TransferKind {
    Download,
    Upload,
    Append,
}

/// A job owner or `None` for all users, the kind of transfer, and the limit. A changed limit gets a new semaphore, and
/// so does not count the transfers that have already started.
type SemaphoreKey = (Option<String>, TransferKind, usize);

#[derive(Default)]
pub(super) struct TransferPermits(Mutex<HashMap<SemaphoreKey, Arc<Semaphore>>>);

impl TransferPermits {
    /// Returns the only semaphore that limits the transfer of an inline archive of `job`.
    pub fn get_owner_semaphore(&self, job: &Ad, kind: TransferKind, limits: TransferLimits) -> Arc<Semaphore> {
        self.list_semaphores(job, kind, limits).swap_remove(0)
    }

    /// Returns the semaphores for a transfer of `job`. The owner's comes first, so that a transfer that waits for it
    /// holds no permit that another user could use.
    fn list_semaphores(&self, job: &Ad, kind: TransferKind, limits: TransferLimits) -> Vec<Arc<Semaphore>> {
        let total_limit = match kind {
            TransferKind::Download => limits.max_input_transfers,
            TransferKind::Upload => limits.max_output_transfers,
            TransferKind::Append => 0,
        };
        let owner = job.string(&*attr::OWNER).unwrap_or_default();
        // One user's blocked transfers must leave a permit for the others.
        let owner_limit =
            if total_limit > 1 { MAX_CONCURRENT_TRANSFERS.min(total_limit - 1) } else { MAX_CONCURRENT_TRANSFERS };
        let keys = [(Some(owner), kind, owner_limit), (None, kind, total_limit)];
        let mut semaphores = self.0.lock().expect("not poisoned");
        let get_semaphore = |key @ (_, _, limit): SemaphoreKey| {
            semaphores.entry(key).or_insert_with(|| Semaphore::new(limit).into()).clone()
        };
        keys.into_iter().filter(|(.., limit)| *limit > 0).map(get_semaphore).collect()
    }
}

pub(super) async fn handle_download(
    state: RouteState,
    caller: Caller,
    DownloadInputs(run): DownloadInputs,
    _: Body,
) -> Result<Body, ApiError> {
    let (job, permit) = acquire_permit(&state, &caller, run, TransferKind::Download).await?;
    let (archive, _) = produce_stream(move |writer| {
        let _permit = permit;
        let send = |spool: &_| {
            send_inputs(&Manifest::from_ad(&job), &OutputStaging::get_saved_directory(spool, run.job, &job), writer)
        };
        state.users.run_as_job_owner(&job, send).unwrap_or_else(|error| send_input_error(&error, writer)).is_ok()
    });
    Ok(Body::from_stream(archive))
}

/// Stages the upload in a separate task, so that cleanup still runs if the sender disconnects.
pub(super) async fn handle_upload(
    state: RouteState,
    caller: Caller,
    upload: UploadOutputs,
    body: Body,
) -> Result<Body, ApiError> {
    tokio::spawn(stage_outputs(state, caller, upload, body)).await.map_err(|_| ApiError::stopping())?
}

async fn stage_outputs(state: RouteState, caller: Caller, upload: UploadOutputs, body: Body) -> Result<Body, ApiError> {
    let (job, _permit) = acquire_permit(&state, &caller, upload.run, TransferKind::Upload).await?;
    let users = state.users.clone();
    let stage = move |archive: &mut dyn Read| {
        let staged = users
            .run_as_job_owner(&job, |spool| OutputStaging::new(upload.run.job, &job, spool).stage(upload, archive));
        // Drain the body, because a sender whose write fails would never read the response.
        _ = io::copy(archive, &mut io::sink());
        (job, staged.unwrap_or_else(|error| Err(error.into())))
    };
    let (job, staged) = consume_stream(body.into_data_stream(), stage).await.map_err(to_unavailable_error)?;
    if let Err(rejection @ ApiError::Forbidden(_)) = get_job_for_run(&state, &caller, upload.run).await {
        let discard = move || {
            state.users.run_as_job_owner(&job, |spool| OutputStaging::new(upload.run.job, &job, spool).discard(upload))
        };
        drop(run_on_thread(discard));
        return Err(rejection);
    }
    match staged {
        Ok(()) => create_response(None),
        Err(ArchiveError::File(error) | ArchiveError::Machine(error)) => create_response(Some(error)),
        Err(ArchiveError::Stream(error)) => Err(to_unavailable_error(error)),
    }
}

pub(super) async fn handle_append(
    state: RouteState,
    caller: Caller,
    append: AppendStream,
    body: Body,
) -> Result<Body, ApiError> {
    let (job, permit) = acquire_permit(&state, &caller, append.run, TransferKind::Append).await?;
    let write = move |chunk: &mut dyn Read| {
        let _permit = permit;
        let mut stream_chunk = StreamChunk { offset: append.offset, bytes: Vec::new() };
        chunk.take(ByteRange::MAX_BYTES).read_to_end(&mut stream_chunk.bytes)?;
        io::Result::Ok(
            state
                .users
                .run_as_job_owner(&job, |_| append_stream(&Manifest::from_ad(&job), append.stream, &stream_chunk))
                .flatten()
                .err(),
        )
    };
    consume_stream(body.into_data_stream(), write)
        .await
        .flatten()
        .map_err(to_unavailable_error)
        .and_then(create_response)
}

pub(super) async fn handle_submitter_ids(
    state: RouteState,
    caller: Caller,
    GetSubmitterIds(run): GetSubmitterIds,
    _: Body,
) -> Result<Body, ApiError> {
    let (job, _) = get_job_for_run(&state, &caller, run).await?;
    let owner = job.string(&*attr::OWNER).unwrap_or_default();
    let user = run_on_thread(move || state.users.find_user(&owner)).await.flatten().map_err(to_unavailable_error)?;
    Ok(serde_json::to_vec(&user.as_deref()).expect("plain data").into())
}

/// Waits for the permits of a transfer of `run`, and returns the job if `run` is still current then.
async fn acquire_permit(
    state: &RouteState,
    startd: &Caller,
    run: RunId,
    kind: TransferKind,
) -> Result<(Ad, Vec<OwnedSemaphorePermit>), ApiError> {
    let (job, limits) = get_job_for_run(state, startd, run).await?;
    let mut permits = Vec::new();
    let mut has_waited = false;
    for semaphore in state.transfer_permits.list_semaphores(&job, kind, limits) {
        has_waited |= semaphore.available_permits() == 0;
        permits.push(semaphore.acquire_owned().await.map_err(|_| ApiError::stopping())?);
    }
    Ok((if has_waited { get_job_for_run(state, startd, run).await?.0 } else { job }, permits))
}

async fn get_job_for_run(state: &RouteState, startd: &Caller, run: RunId) -> Result<(Ad, TransferLimits), ApiError> {
    let startd = startd.name.clone();
    let rejection =
        ApiError::Forbidden(format!("run {} of job {} is not current on this startd", run.attempt, run.job));
    state
        .call(move |schedd, _| {
            Ok((schedd.get_job_for_run(&startd, run).ok_or(rejection)?, schedd.get_transfer_limits()))
        })
        .await
}

/// Serializes `error`. A transient error originates in the schedd, so it makes the startd retry and does not hold the
/// job.
fn create_response(error: Option<TransferError>) -> Result<Body, ApiError> {
    match error {
        Some(error) if error.is_transient() => Err(ApiError::Unavailable(error.reason)),
        error => Ok(serde_json::to_vec(&error).expect("plain data").into()),
    }
}

fn to_unavailable_error(error: io::Error) -> ApiError {
    ApiError::Unavailable(error.to_string())
}
