//! Waits for the jobs of a cluster by long polling the schedd.

use std::time::Duration;

use kuntur_classad::{Context, Expr};
use kuntur_model::{Clock, JobStatus, hold_code};
use kuntur_protocol::api::{ClusterProgress, JobSelection, JobSelector, JobsQuery, WatchCluster};

use crate::{Client, ClientError};

/// Batches the changes between two polls, so that watching does not slow a busy schedd.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A held job is waited for if its `periodic_release` would be true this many seconds from now.
const RELEASE_LOOKAHEAD_SECONDS: i64 = 3600;

/// Whether to wait for idle jobs that no slot in the pool matches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnschedulableJobs {
    /// A matching machine may still join the pool.
    Wait,
    Ignore,
}

/// Waits until every job of `cluster` has finished, is held and will not be released automatically, or is ignored as
/// `unschedulable_jobs` specifies. Calls `on_progress` for each intermediate state, and returns the final state.
pub async fn wait_for_cluster(
    client: &Client,
    cluster: u32,
    unschedulable_jobs: UnschedulableJobs,
    mut on_progress: impl FnMut(&ClusterProgress),
) -> Result<ClusterProgress, ClientError> {
    let mut last_progress = None;
    loop {
        let progress = client.call(&WatchCluster { cluster, last_progress }).await?;
        let ignored_count = if unschedulable_jobs == UnschedulableJobs::Ignore { progress.unmatchable } else { 0 };
        let is_quiescent = progress.running + progress.suspended == 0 && progress.idle <= ignored_count;
        if is_quiescent && (progress.held == 0 || !may_resume(client, cluster, &progress).await?) {
            return Ok(progress);
        }
        on_progress(&progress);
        last_progress = Some(progress);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns true if `periodic_release` will release a held job soon, or if the cluster has changed since
/// `last_progress`.
async fn may_resume(client: &Client, cluster: u32, last_progress: &ClusterProgress) -> Result<bool, ClientError> {
    let releasable = format!("JobStatus == {} && HoldReasonCode != {}", JobStatus::Held as i64, hold_code::BY_USER);
    let constraint = Some(Expr::parse(&releasable).expect("the expression is valid"));
    let selection = JobSelection { selectors: vec![JobSelector::Cluster(cluster)], constraint };
    let lookahead_time = Clock::unix() + RELEASE_LOOKAHEAD_SECONDS;
    let mut will_be_released = false;
    let check_job = |job| {
        will_be_released |= Context::new(&job).at(lookahead_time).attribute("PeriodicRelease").holds();
    };
    client.for_each_ad(&JobsQuery { selection, limit: None }, check_job).await?;
    Ok(will_be_released || client.call(&WatchCluster { cluster, last_progress: None }).await? != *last_progress)
}
