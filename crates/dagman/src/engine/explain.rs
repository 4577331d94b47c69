//! Explains the status of a node, for `why`.

use kuntur_model::format::format_count;
use serde::Serialize;

use super::{Engine, NodeStatus};
use crate::{NodeId, NodeKind};

const MAX_LISTED_NODES: usize = 10;

#[derive(Debug, Serialize)]
pub struct NodeExplanation {
    pub node: String,
    /// `NodeStatus` as a status file names it, in lower case.
    pub status: String,
    pub summary: String,
    /// The cluster of its current attempt, or of the attempt that failed.
    pub cluster: Option<u32>,
}

impl Engine {
    pub fn explain_node(&self, node: NodeId) -> NodeExplanation {
        let name = self.dag.get_name(node);
        let failed_job = self.failures.get(&node).and_then(|failure| failure.job);
        NodeExplanation {
            node: name.to_owned(),
            status: self.get_status(node).get_name().to_ascii_lowercase(),
            summary: format!("Node {name} {}.", self.describe_status(node)),
            cluster: self.find_first_job(node).or(failed_job).map(|job| job.cluster),
        }
    }

    /// Returns `StatusDetails` for a status file.
    pub(crate) fn get_status_details(&self, node: NodeId) -> &str {
        match self.get_status(node) {
            NodeStatus::Futile => "Had an ancestor node fail",
            NodeStatus::Submitted if self.get_job_counts(node).running > 0 => "not_idle",
            NodeStatus::Submitted => "idle",
            _ => self.failures.get(&node).map_or("", |failure| &failure.reason),
        }
    }

    fn describe_status(&self, node: NodeId) -> String {
        match self.get_status(node) {
            NodeStatus::NotReady if self.is_stopping(node) => "will not run, because the DAG is stopping".to_owned(),
            NodeStatus::NotReady if self.dag.get_kind(node) == NodeKind::Final => {
                "is the FINAL node, and waits until no other node can run".to_owned()
            }
            NodeStatus::NotReady => {
                let parents = self.dag.iter_parents(node).filter(|parent| self.get_status(*parent) != NodeStatus::Done);
                format!("waits for its parents: {}", self.list_nodes(parents.collect()))
            }
            NodeStatus::Ready => self.describe_ready_node(node),
            NodeStatus::PreScript => "is running its PRE script, or waiting to".to_owned(),
            NodeStatus::Submitted => {
                let counts = self.get_job_counts(node);
                let jobs = format_count(counts.count_queued(), "job");
                format!(
                    "has {jobs} in the queue: {} running, {} idle, {} held",
                    counts.running, counts.idle, counts.held
                )
            }
            NodeStatus::PostScript => "is running its POST script, or waiting to".to_owned(),
            NodeStatus::Done => "has succeeded".to_owned(),
            NodeStatus::Failed => {
                format!(
                    "has failed{}",
                    self.failures.get(&node).map_or_default(|failure| format!(": {}", failure.reason))
                )
            }
            NodeStatus::Futile => {
                format!(
                    "cannot run, because ancestors have failed: {}",
                    self.list_nodes(self.find_failed_ancestors(node))
                )
            }
        }
    }

    fn describe_ready_node(&self, node: NodeId) -> String {
        let submit_error = self.attempts.get(&node).and_then(|attempt| attempt.last_submit_error.as_ref());
        match (self.describe_job_throttle(self.dag.get_settings(node).category), submit_error) {
            (Some(throttle), _) => format!("is ready, but {throttle}"),
            (None, Some(error)) => format!("will be submitted again after this error: {error}"),
            (None, None) => "is ready, and is about to be submitted".to_owned(),
        }
    }

    fn find_failed_ancestors(&self, node: NodeId) -> Vec<NodeId> {
        let mut visited = indexmap::IndexSet::from([node]);
        let mut index = 0;
        while let Some(&ancestor) = visited.get_index(index) {
            if self.get_status(ancestor) == NodeStatus::Futile {
                let parents = self.dag.graph.get_parents(ancestor).iter();
                let blocking =
                    parents.filter(|parent| !parent.is_weak || self.get_status(parent.node) == NodeStatus::Futile);
                visited.extend(blocking.map(|parent| parent.node));
            }
            index += 1;
        }
        visited.into_iter().filter(|ancestor| self.get_status(*ancestor) == NodeStatus::Failed).collect()
    }

    fn list_nodes(&self, nodes: Vec<NodeId>) -> String {
        let names: Vec<_> = nodes.iter().take(MAX_LISTED_NODES).map(|node| self.dag.get_name(*node)).collect();
        match nodes.len() - names.len() {
            0 => names.join(", "),
            omitted_count => format!("{} and {omitted_count} more", names.join(", ")),
        }
    }
}
