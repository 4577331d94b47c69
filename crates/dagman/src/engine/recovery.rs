//! The engine's records in the journal, and the recovery of its state from them.
//!
//! A node's submission is committed together with its record, so a node that has no record has no job. A step whose
//! result has no record runs again, unless the journal's job events show that result.

use std::collections::VecDeque;
use std::path::PathBuf;

use kuntur_model::dag::{DagCommand, DagEntry, NodeJobEvent};
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::{Engine, Failure, NodeStatus, Note, Stop, SubmittedCluster};
use crate::{DagSource, NodeId};

/// Stored by the schedd, so a DAG job that a released version started must keep decoding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// The first record of a run. `rescue_file` has the file that the run resumes from, and its number.
    Started {
        source: DagSource,
        rescue_file: Option<(PathBuf, u32)>,
    },
    /// A node is identified by name, because the DAG file may be edited while the DAG job is held.
    Node(String, NodeRecord),
    /// The oldest `Retry` command without such a record has been applied.
    RetryCommandHandled,
    Stopped(Stop),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeRecord {
    PreScriptSucceeded,
    SubmitFailed(String),
    Submitted(SubmittedCluster),
    /// The attempt has ended, and the next one has this retry count.
    Retrying(u32),
    Done,
    Failed(Failure),
}

pub fn encode_records(records: &[Record]) -> serde_json::Result<String> {
    serde_json::to_string(records)
}

pub fn decode_records(text: &str) -> serde_json::Result<Vec<Record>> {
    serde_json::from_str(text)
}

impl Engine {
    pub(super) fn record_and_apply(&mut self, node: NodeId, record: NodeRecord) {
        self.effects.records.push(Record::Node(self.dag.get_name(node).to_owned(), record.clone()));
        self.apply_record(node, record);
    }

    /// Changes the state of `node` alone.
    pub(super) fn apply_record(&mut self, node: NodeId, record: NodeRecord) {
        match record {
            NodeRecord::PreScriptSucceeded => self.attempts.entry(node).or_default().pre_script_return = Some(0),
            NodeRecord::SubmitFailed(error) => self.attempts.entry(node).or_default().last_submit_error = Some(error),
            NodeRecord::Submitted(cluster) => {
                self.attempts.entry(node).or_default().cluster = Some(Cluster::new(cluster, &mut self.job_counts));
                self.nodes_by_cluster.insert(cluster.id, node);
                self.set_status(node, NodeStatus::Submitted);
            }
            NodeRecord::Retrying(retry_count) => {
                self.end_attempt(node, NodeStatus::NotReady);
                self.nodes[node as usize].retry_count = retry_count;
                self.nodes[node as usize].has_been_retried = true;
            }
            NodeRecord::Done => self.end_attempt(node, NodeStatus::Done),
            NodeRecord::Failed(failure) => {
                self.end_attempt(node, NodeStatus::Failed);
                if self.is_counted(node) {
                    self.failures.insert(node, failure);
                }
            }
        }
    }

    fn end_attempt(&mut self, node: NodeId, status: NodeStatus) {
        if let Some(cluster) = self.attempts.remove(&node).and_then(|attempt| attempt.cluster) {
            self.nodes_by_cluster.remove(&cluster.id());
        }
        self.failures.remove(&node);
        self.set_status(node, status);
    }

    pub(super) fn recover(&mut self, journal: impl IntoIterator<Item = DagEntry>) -> serde_json::Result<()> {
        let dag = self.dag.clone();
        self.status_counts[NodeStatus::NotReady as usize] = dag.iter_nodes().filter(|id| self.is_counted(*id)).count();
        for node in dag.iter_nodes().filter(|node| dag.nodes[*node as usize].is_done) {
            self.set_status(node, NodeStatus::Done);
        }
        let mut retry_commands = VecDeque::new();
        let mut is_removed = false;
        for entry in journal {
            match entry {
                DagEntry::Job(id, event) => _ = self.apply_job_event(id, event),
                DagEntry::Command(DagCommand::Retry(names)) => retry_commands.push_back(names),
                DagEntry::Command(command) => self.is_paused = Some(command == DagCommand::Pause),
                DagEntry::Removed => is_removed = true,
                DagEntry::Edited(attributes) => self.settings.update_limits(&attributes),
                DagEntry::Records(text) => self.replay_records(decode_records(&text)?, &mut retry_commands),
            }
        }
        self.resume();
        for names in retry_commands {
            self.retry_failed_nodes(&names);
        }
        if is_removed {
            self.handle_entry(DagEntry::Removed);
        }
        Ok(())
    }

    fn replay_records(&mut self, records: Vec<Record>, retry_commands: &mut VecDeque<Vec<String>>) {
        // The previous process was running when it wrote these, so it has logged the events before them.
        self.effects.notes.clear();
        for record in records {
            match record {
                Record::Started { .. } => {}
                Record::Node(name, record) => {
                    if let Some(node) = self.dag.find_node(&name) {
                        self.apply_record(node, record);
                    }
                }
                Record::RetryCommandHandled => drop(retry_commands.pop_front()),
                Record::Stopped(stop) => self.stop = Some(stop),
            }
        }
    }

    /// Starts whatever follows from the replayed state.
    fn resume(&mut self) {
        let mut missed_holds = Vec::new();
        for (node, note) in &self.effects.notes {
            if let Note::Job(id, NodeJobEvent::Held(_)) = note {
                missed_holds.push((*node, *id));
            }
        }
        for (node, id) in missed_holds {
            self.handle_hold(node, id);
        }
        self.resolve_dependencies();
        self.forward_pause();
        for node in self.nodes_by_cluster.values().copied().collect::<Vec<_>>() {
            self.reconcile_cluster(node);
        }
    }
}
