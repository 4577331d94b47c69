//! The statuses of nodes and of the workflow, and the counts that the DAG job publishes.

use kuntur_classad::{Ad, Value};
use kuntur_model::dag::attr;
use serde::{Deserialize, Serialize};

use super::Engine;
use super::cluster::JobCounts;
use crate::Limit;

/// `DAG_FailedNodes` has at most this many nodes.
const MAX_PUBLISHED_FAILURES: usize = 20;

/// The values of `NodeStatus` in a status file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeStatus {
    NotReady,
    Ready,
    PreScript,
    Submitted,
    PostScript,
    Done,
    Failed,
    /// An ancestor has failed.
    Futile,
}

impl NodeStatus {
    pub(crate) fn get_name(self) -> &'static str {
        ["NOT_READY", "READY", "PRERUN", "SUBMITTED", "POSTRUN", "DONE", "ERROR", "FUTILE"][self as usize]
    }
}

/// The values of `DAG_Status`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DagStatus {
    Ok = 0,
    Error = 1,
    NodeFailed = 2,
    Aborted = 3,
    Removed = 4,
    Halted = 6,
}

impl DagStatus {
    pub(crate) fn get_name(self) -> &'static str {
        ["OK", "ERROR", "NODE_FAILED", "ABORT", "RM", "CYCLE", "HALTED"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub status: DagStatus,
    /// SERVICE nodes are not counted.
    pub node_count: usize,
    status_counts: [usize; 8],
    pub(crate) job_counts: JobCounts,
    waiting_reason: Option<String>,
}

impl Progress {
    pub fn count(&self, status: NodeStatus) -> usize {
        self.status_counts[status as usize]
    }
}

impl Engine {
    pub(super) fn get_dag_status(&self) -> DagStatus {
        match self.stop {
            Some(stop) => stop.status,
            None if self.count(NodeStatus::Failed) > 0 => DagStatus::NodeFailed,
            None if self.is_halted && self.is_busy() => DagStatus::Halted,
            None => DagStatus::Ok,
        }
    }

    pub fn get_progress(&self) -> Progress {
        Progress {
            status: self.get_dag_status(),
            node_count: self.status_counts.iter().sum(),
            status_counts: self.status_counts,
            job_counts: self.job_counts,
            waiting_reason: self.describe_binding_throttle(),
        }
    }

    /// Returns the DAG job's attributes that change as the workflow runs.
    pub fn build_progress_ad(&self) -> Ad {
        let Progress { status, node_count, job_counts, waiting_reason, .. } = self.get_progress();
        let counts = [
            (attr::DAG_NODES_TOTAL.as_str(), node_count),
            (attr::DAG_NODES_DONE.as_str(), self.count(NodeStatus::Done)),
            ("DAG_NodesPrerun", self.count(NodeStatus::PreScript)),
            ("DAG_NodesQueued", self.count(NodeStatus::Submitted)),
            ("DAG_NodesPostrun", self.count(NodeStatus::PostScript)),
            ("DAG_NodesReady", self.count(NodeStatus::Ready)),
            ("DAG_NodesUnready", self.count(NodeStatus::NotReady)),
            ("DAG_NodesFailed", self.count(NodeStatus::Failed)),
            ("DAG_NodesFutile", self.count(NodeStatus::Futile)),
            ("DAG_JobsSubmitted", job_counts.submitted),
            ("DAG_JobsIdle", job_counts.idle),
            ("DAG_JobsRunning", job_counts.running),
            ("DAG_JobsHeld", job_counts.held),
            ("DAG_JobsCompleted", job_counts.succeeded + job_counts.failed),
        ];
        let mut failed_nodes = Vec::new();
        for (node, failure) in self.iter_failures().take(MAX_PUBLISHED_FAILURES) {
            let ad = Ad::new().with("Node", self.dag.get_name(node)).with("Reason", &failure.reason);
            let job = failure.job.map_or(Value::Undefined, |job| job.to_string().into());
            failed_nodes.push(Value::from(ad.with("JobId", job)));
        }
        let ad: Ad = counts.into_iter().map(|(name, count)| (name, count as i64)).collect();
        ad.with(&*attr::DAG_STATUS, status as i64)
            .with(&*attr::DAG_WAITING_REASON, waiting_reason.map_or(Value::Undefined, Value::from))
            .with(&*attr::DAG_FAILED_NODES, failed_nodes)
    }

    pub(crate) fn build_limits_ad(&self) -> Ad {
        Limit::ALL.into_iter().map(|limit| (limit.get_attribute(), self.settings.get_limit(limit) as i64)).collect()
    }
}
