//! What `why` and `run` report about a workflow.

use anyhow::{Context, Result};
use kuntur_classad::{Ad, Value};
use kuntur_client::Client;
use kuntur_dagman::engine::NodeExplanation;
use kuntur_dagman::inspect_dag_job;
use kuntur_model::dag::attr;
use kuntur_model::format::format_count;
use kuntur_model::{JobId, JobStatus};
use kuntur_protocol::api::{HistoryQuery, JobSelection, JobSelector, JobsQuery};
use serde::Serialize;

/// The attribute with the count of each node status, and its description.
const NODE_COUNTS: [(&str, &str); 8] = [
    ("DAG_NodesDone", "done"),
    ("DAG_NodesFailed", "failed"),
    ("DAG_NodesFutile", "blocked by a failed ancestor"),
    ("DAG_NodesPrerun", "in a PRE script"),
    ("DAG_NodesQueued", "queued"),
    ("DAG_NodesPostrun", "in a POST script"),
    ("DAG_NodesReady", "ready"),
    ("DAG_NodesUnready", "not started"),
];

#[derive(Serialize)]
pub struct DagExplanation {
    pub dag: u32,
    pub summary: String,
    /// The throttle that keeps nodes from starting.
    pub throttle: Option<String>,
    /// Why the DAG job could not run the workflow.
    pub error: Option<String>,
    /// The first of them.
    pub failed_nodes: Vec<FailedNode>,
    #[serde(skip)]
    accepts_commands: bool,
}

#[derive(Serialize)]
pub struct FailedNode {
    pub node: String,
    pub reason: String,
    pub job: Option<JobId>,
}

impl DagExplanation {
    /// Returns `None` if `job` has not started a workflow.
    pub fn from_job(job: &Ad) -> Option<DagExplanation> {
        let dag = JobId::from_ad(job).filter(|_| job.contains(&*attr::DAG_STATUS))?.cluster;
        let get_count = |name: &str| job.int(name).unwrap_or(0) as usize;
        let counts = NODE_COUNTS.into_iter().filter(|(name, _)| get_count(name) > 0);
        let counts: Vec<_> = counts.map(|(name, description)| format!("{} {description}", get_count(name))).collect();
        let nodes = format_count(get_count(attr::DAG_NODES_TOTAL.as_str()), "node");
        let error = job.string("DAG_Error");
        let summary = match job.int(&*attr::DAG_STATUS) {
            _ if error.is_some() => format!("DAG {dag} could not run."),
            _ if counts.is_empty() => format!("DAG {dag} has {nodes}."),
            Some(3) => format!("DAG {dag} was aborted by ABORT-DAG-ON, and has {nodes}: {}.", counts.join(", ")),
            _ => format!("DAG {dag} has {nodes}: {}.", counts.join(", ")),
        };
        let failures = job.value(&*attr::DAG_FAILED_NODES);
        let failed_nodes = failures.as_list().unwrap_or_default().iter().filter_map(FailedNode::from_value).collect();
        let accepts_commands = JobStatus::from_ad(job) == Some(JobStatus::Running);
        let throttle = job.string(&*attr::DAG_WAITING_REASON).filter(|_| accepts_commands);
        Some(DagExplanation { dag, summary, throttle, error, failed_nodes, accepts_commands })
    }

    pub fn render(&self) -> Vec<Vec<String>> {
        let dag = self.dag;
        let throttle = self.throttle.iter().map(|throttle| format!("Nodes wait because {throttle}."));
        let failures =
            self.failed_nodes.iter().map(|failure| format!("Node {} failed: {}", failure.node, failure.reason));
        let mut hints = Vec::new();
        if self.accepts_commands {
            hints.push(format!("`kuntur why {dag} -node NAME` explains one node."));
            hints.extend(
                self.failed_nodes.first().map(|_| format!("`kuntur dag retry {dag}` runs the failed nodes again.")),
            );
        }
        vec![self.error.iter().cloned().chain(throttle).collect(), failures.collect(), hints]
    }
}

impl FailedNode {
    fn from_value(value: &Value) -> Option<FailedNode> {
        let Value::Ad(ad) = value else { return None };
        let job = ad.string("JobId").and_then(|id| id.parse().ok());
        Some(FailedNode { node: ad.string("Node")?, reason: ad.string("Reason")?, job })
    }
}

/// Returns the ad of job `id`, from the queue or else from the history.
pub async fn find_job(client: &Client, id: JobId) -> Result<Option<Ad>> {
    let selection = JobSelection { selectors: vec![JobSelector::Job(id)], constraint: None };
    match client.collect_ads(&JobsQuery { selection: selection.clone(), limit: None }).await?.pop() {
        None => Ok(client.collect_ads(&HistoryQuery { selection, limit: Some(1) }).await?.pop()),
        job => Ok(job),
    }
}

/// Returns `None` if job `cluster.0` has not started a workflow.
pub async fn explain_dag(client: &Client, cluster: u32) -> Result<Option<DagExplanation>> {
    Ok(find_job(client, JobId { cluster, proc: 0 }).await?.as_ref().and_then(DagExplanation::from_job))
}

pub async fn explain_node(client: &Client, cluster: u32, name: &str) -> Result<NodeExplanation> {
    let engine = inspect_dag_job(client, cluster).await?;
    let node = engine.dag().find_node(name).with_context(|| format!("DAG {cluster} has no node {name:?}"))?;
    Ok(engine.explain_node(node))
}
