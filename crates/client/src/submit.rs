//! Submits the jobs of a submit file to the schedd.

use std::collections::BTreeMap;
use std::time::Duration;

use kuntur_classad::Expr;
use kuntur_model::format::pluralize;
use kuntur_protocol::api::{
    ClusterJobs, ClusterReservation, JobSelection, JobSelector, NewCluster, ReturnCluster, SlotsQuery, SubmitRequest,
};
use kuntur_submit::{Cluster, MatchPrecheck, Options, Submission, SubmitFile};
use tokio::sync::{mpsc, oneshot};

use crate::{Client, ClientError, with_timeout};

/// The time limit for checking whether any slot matches the submitted jobs.
const PRECHECK_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    /// The submit file is invalid, or names a file that cannot be used.
    #[error(transparent)]
    SubmitFile(#[from] kuntur_submit::Error),
    #[error(transparent)]
    Client(#[from] ClientError),
}

#[derive(Debug)]
pub struct SubmitResult {
    /// The job count of each cluster, by cluster id. It is empty if no queue statement had an item.
    pub clusters: BTreeMap<u32, usize>,
    pub warnings: Vec<String>,
    /// True if the submit file sets `output`, even to /dev/null.
    pub has_output_command: bool,
}

impl SubmitResult {
    /// Selects the submitted jobs that match `constraint`. There must be at least one cluster.
    pub fn select_jobs(&self, constraint: Option<Expr>) -> JobSelection {
        JobSelection { selectors: self.clusters.keys().copied().map(JobSelector::Cluster).collect(), constraint }
    }

    /// Returns `cluster 3` or `clusters 3, 4`.
    pub fn describe_clusters(&self) -> String {
        let ids: Vec<_> = self.clusters.keys().map(u32::to_string).collect();
        format!("{} {}", pluralize(ids.len(), "cluster"), ids.join(", "))
    }
}

/// Queues all the jobs of `file`, or none. If it queues none, it returns the cluster ids that it reserved.
pub async fn submit_jobs(file: &SubmitFile, client: &Client) -> Result<SubmitResult, SubmitError> {
    let mut reserved_ids = Vec::new();
    let result = try_submit(file, client, &mut reserved_ids).await;
    if !result.as_ref().is_ok_and(|submitted| !submitted.clusters.is_empty()) {
        for cluster in reserved_ids.into_iter().rev() {
            // If this call fails too, the only effect is a gap in the cluster ids.
            drop(client.call(&ReturnCluster { cluster }).await);
        }
    }
    result
}

async fn try_submit(
    file: &SubmitFile,
    client: &Client,
    reserved_ids: &mut Vec<u32>,
) -> Result<SubmitResult, SubmitError> {
    let (Submission { clusters, warnings, has_output_command }, precheck) =
        build_jobs(file.clone(), client, reserved_ids).await?;
    let mut warnings: Vec<_> = warnings.iter().map(ToString::to_string).collect();
    if clusters.is_empty() {
        return Ok(SubmitResult { clusters: BTreeMap::new(), warnings, has_output_command });
    }
    let clusters: Vec<_> = clusters.into_iter().map(|Cluster { id, ad, jobs }| ClusterJobs { id, ad, jobs }).collect();
    let job_counts = clusters.iter().map(|cluster| (cluster.id, cluster.jobs.len())).collect();
    let submitted = client.call(&SubmitRequest { clusters }).await?;

    warnings.extend(submitted.warnings);
    let caveat = if submitted.was_rewritten { "; the pool's admission rules may have changed that" } else { "" };
    // The jobs are queued by now, so a failed precheck only loses its warnings.
    for warning in with_timeout(PRECHECK_TIMEOUT, run_precheck(precheck, client)).await.unwrap_or_default() {
        warnings.push(warning + caveat);
    }
    Ok(SubmitResult { clusters: job_counts, warnings, has_output_command })
}

/// Evaluates `file` on a blocking thread, which requests a cluster id whenever it starts another cluster.
async fn build_jobs(
    file: SubmitFile,
    client: &Client,
    reserved_ids: &mut Vec<u32>,
) -> Result<(Submission, MatchPrecheck), SubmitError> {
    let ClusterReservation { cluster, config } = client.call(&NewCluster).await?;
    reserved_ids.push(cluster);
    let (request_sender, mut request_receiver) = mpsc::unbounded_channel();
    let build_task = tokio::task::spawn_blocking(move || {
        let options = Options { first_cluster_id: cluster, ..Options::from_process(&config)? };
        let submission = file.build_jobs_with_ids(&options, || {
            let (reply, id_receiver) = oneshot::channel();
            drop(request_sender.send(reply));
            id_receiver.blocking_recv().map_err(|_| "the schedd did not reserve a cluster id".to_owned())
        })?;
        let precheck = MatchPrecheck::new(&submission, &options);
        Ok((submission, precheck))
    });
    while let Some(reply) = request_receiver.recv().await {
        let cluster = client.call(&NewCluster).await?.cluster;
        reserved_ids.push(cluster);
        reply.send(cluster).ok();
    }
    build_task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Returns warnings about the jobs that match no slot.
async fn run_precheck(mut precheck: MatchPrecheck, client: &Client) -> Result<Vec<String>, ClientError> {
    let constraint = Some(Expr::parse("DynamicSlot =!= true").expect("the expression is valid"));
    let query = SlotsQuery { constraint, attributes: Some(precheck.get_projection()), ..SlotsQuery::default() };
    // `Err(None)` cancels the query as soon as every job has a match.
    let add_slot = |slot| {
        precheck.add_slot(slot);
        if precheck.is_satisfied() { Err(None) } else { Ok(()) }
    };
    match client.query::<_, Option<ClientError>>(&query, add_slot).await {
        Ok(()) => Ok(precheck.format_warnings()),
        Err(None) => Ok(Vec::new()),
        Err(Some(error)) => Err(error),
    }
}
