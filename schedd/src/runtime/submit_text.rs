//! Server-side expansion of a submit file, for clients such as `curl`.

use std::path::Path;
use std::time::{Duration, Instant};

use kuntur_model::Umask;
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{ClusterReservation, NewCluster, QueuedCluster, ReturnCluster, SubmitRequest, SubmitText};
use kuntur_server::Caller;
use kuntur_submit::{Cluster, Options, Submission, SubmitFile};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::routes::{self, RouteState};

/// Serializes expansions to bound memory use, because a short submit file can produce many jobs.
static EXPANSION_PERMIT: Semaphore = Semaphore::const_new(1);
const EXPANSION_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn handle_submit_text(
    state: RouteState,
    caller: Caller,
    request: SubmitText,
) -> Result<QueuedCluster, ApiError> {
    if !Path::new(&request.submit_directory).is_absolute() {
        return Err(ApiError::BadRequest(format!(
            "folder must be an absolute path, but is {:?}",
            request.submit_directory
        )));
    }
    let permit = EXPANSION_PERMIT.acquire().await;
    // Use a task, so that a disconnection does not release the permit while the expansion still runs.
    let task = tokio::spawn(async move {
        let _permit = permit;
        let reservation = routes::handle_new_cluster(state.clone(), caller.clone(), NewCluster).await?;
        let cluster = reservation.cluster;
        let queued = expand_and_submit(state.clone(), caller.clone(), request, reservation).await;
        if queued.is_err() {
            // If this fails too, only a cluster id is wasted.
            drop(routes::handle_return_cluster(state, caller, ReturnCluster { cluster }).await);
        }
        queued
    });
    task.await.map_err(|_| ApiError::stopping())?
}

async fn expand_and_submit(
    state: RouteState,
    caller: Caller,
    request: SubmitText,
    reservation: ClusterReservation,
) -> Result<QueuedCluster, ApiError> {
    let owner = caller.name.clone();
    let now = state.clock.now().unix();
    let submission = spawn_blocking(move || expand_submit_file(request, reservation, owner, now)).await;
    let Submission { mut clusters, warnings, .. } = submission.map_err(|_| ApiError::stopping())??;
    let no_jobs_error = || ApiError::BadRequest("no job is queued: the count is 0 or there are no items".into());
    let Cluster { id, ad, jobs } = clusters.pop().ok_or_else(no_jobs_error)?;
    let job_count = jobs.len();
    let submitted = routes::handle_submit(state, caller, SubmitRequest::from_cluster(id, ad, jobs)).await?;
    let warnings = warnings.iter().map(ToString::to_string).chain(submitted.warnings).collect();
    Ok(QueuedCluster { cluster: id, jobs: job_count, warnings })
}

fn expand_submit_file(
    request: SubmitText,
    reservation: ClusterReservation,
    owner: String,
    now: i64,
) -> Result<Submission, ApiError> {
    let SubmitText { text, submit_directory, environment } = request;
    let ClusterReservation { cluster, config } = reservation;
    let umask = Umask::default();
    let options = Options {
        first_cluster_id: cluster,
        submit_directory: submit_directory.into(),
        owner,
        environment,
        config: &config,
        now,
        umask,
    };
    let mut file = SubmitFile::from_text(text, "text");
    file.is_untrusted = true;
    file.deadline = Some(Instant::now() + EXPANSION_TIMEOUT);
    let reject_next_cluster =
        || Err("a second executable needs its own cluster; submit it in a separate request".to_owned());
    file.build_jobs_with_ids(&options, reject_next_cluster).map_err(|error| ApiError::BadRequest(error.to_string()))
}
