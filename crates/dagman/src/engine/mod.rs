//! The workflow's state machine. It performs no I/O and reads no clock.
//!
//! A node waits for its parents in `dependencies`, and then goes through the steps of an `attempt`: its PRE script, its
//! `cluster` of jobs and its POST script. `throttles` decides which waiting steps start. `recovery` rebuilds the state
//! from the journal, which has the jobs' events and the engine's own [`Record`]s.

mod attempt;
mod cluster;
mod dependencies;
mod effects;
mod explain;
mod macros;
mod progress;
mod recovery;
mod throttles;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use attempt::Attempt;
use cluster::JobCounts;
pub use cluster::SubmittedCluster;
pub use effects::{Effects, Note, Removal, ScriptRun};
pub use explain::NodeExplanation;
use kuntur_model::dag::{DagCommand, DagEntry};
use kuntur_model::{JobId, Now, StateMachine};
pub use progress::{DagStatus, NodeStatus, Progress};
pub use recovery::{NodeRecord, Record, decode_records, encode_records};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use throttles::ReadyQueue;

use crate::{Dag, NodeId, NodeKind, ScriptKind, Settings};

#[derive(Debug)]
pub enum Event {
    Journal(DagEntry),
    /// The schedd has committed the cluster and its [`NodeRecord::Submitted`].
    Submitted(NodeId, SubmittedCluster),
    SubmitFailed(NodeId, String),
    /// The node was not submitted, and goes to the front of the ready queue.
    SubmitPostponed(NodeId),
    /// The script ended with this exit code, or with minus the number of a signal.
    ScriptEnded(NodeId, ScriptKind, i32),
    /// Whether the halt file exists.
    Halted(bool),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    /// The node's first failed job or, if a script failed, its first job.
    pub job: Option<JobId>,
}

/// Why the workflow ends early.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    status: DagStatus,
    exit_code: u8,
}

#[derive(Clone, Copy)]
struct NodeState {
    status: NodeStatus,
    /// The number of edges from parents that have not finished.
    pending_parent_count: u32,
    retry_count: u32,
    /// Whether an attempt has ended in this run. A `Retry` command resets `retry_count`, but not this.
    has_been_retried: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Script(ScriptKind),
    Submit,
}

pub struct Engine {
    dag: Arc<Dag>,
    settings: Settings,
    /// The DAG job's cluster.
    dag_id: u32,
    nodes: Vec<NodeState>,
    /// The number of nodes in each status, without SERVICE nodes and join nodes.
    status_counts: [usize; 8],
    job_counts: JobCounts,
    attempts: FxHashMap<NodeId, Attempt>,
    nodes_by_cluster: BTreeMap<u32, NodeId>,
    failures: BTreeMap<NodeId, Failure>,
    ready: ReadyQueue,
    waiting_scripts: [VecDeque<NodeId>; 3],
    running_script_counts: [usize; 3],
    timers: BTreeSet<(Duration, NodeId, Timer)>,
    stop: Option<Stop>,
    /// `None` until the first `Pause` or `Resume` command.
    is_paused: Option<bool>,
    is_halted: bool,
    effects: Effects,
}

impl Engine {
    /// Returns an engine that has replayed `journal`, which is empty for a new run. `dag_id` is the DAG job's cluster.
    pub fn new(
        dag: Arc<Dag>,
        settings: Settings,
        dag_id: u32,
        journal: impl IntoIterator<Item = DagEntry>,
    ) -> serde_json::Result<Engine> {
        let initial_state = NodeState {
            status: NodeStatus::NotReady,
            pending_parent_count: 0,
            retry_count: 0,
            has_been_retried: false,
        };
        let mut engine = Engine {
            nodes: vec![initial_state; dag.nodes.len()],
            ready: ReadyQueue::new(dag.categories.len()),
            dag,
            settings,
            dag_id,
            status_counts: [0; 8],
            job_counts: JobCounts::default(),
            attempts: FxHashMap::default(),
            nodes_by_cluster: BTreeMap::new(),
            failures: BTreeMap::new(),
            waiting_scripts: Default::default(),
            running_script_counts: [0; 3],
            timers: BTreeSet::new(),
            stop: None,
            is_paused: None,
            is_halted: false,
            effects: Effects::default(),
        };
        engine.recover(journal)?;
        Ok(engine)
    }

    pub fn dag(&self) -> &Dag {
        &self.dag
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn get_status(&self, node: NodeId) -> NodeStatus {
        self.nodes[node as usize].status
    }

    pub fn get_retry_count(&self, node: NodeId) -> u32 {
        self.nodes[node as usize].retry_count
    }

    pub(crate) fn is_first_attempt(&self, node: NodeId) -> bool {
        !self.nodes[node as usize].has_been_retried
    }

    pub fn iter_failures(&self) -> impl Iterator<Item = (NodeId, &Failure)> {
        self.failures.iter().map(|(node, failure)| (*node, failure))
    }

    /// Returns false once the workflow is stopping or has started its FINAL node.
    pub fn accepts_retries(&self) -> bool {
        self.stop.is_none() && !self.has_final_node_started()
    }

    pub(crate) fn count_idle_jobs(&self) -> usize {
        self.job_counts.idle
    }

    pub(crate) fn count(&self, status: NodeStatus) -> usize {
        self.status_counts[status as usize]
    }

    fn is_counted(&self, node: NodeId) -> bool {
        !matches!(self.dag.get_kind(node), NodeKind::Service | NodeKind::Join)
    }

    fn set_status(&mut self, node: NodeId, status: NodeStatus) {
        let previous_status = std::mem::replace(&mut self.nodes[node as usize].status, status);
        if self.is_counted(node) {
            self.status_counts[previous_status as usize] -= 1;
            self.status_counts[status as usize] += 1;
        }
        let is_queued = status == NodeStatus::Submitted;
        if is_queued != (previous_status == NodeStatus::Submitted)
            && let Some(category) = self.dag.get_settings(node).category
        {
            self.ready.update_category(category, is_queued);
        }
    }

    fn handle_entry(&mut self, entry: DagEntry) {
        match entry {
            DagEntry::Job(id, event) => self.handle_job_event(id, event),
            DagEntry::Command(DagCommand::Retry(names)) => self.retry_failed_nodes(&names),
            DagEntry::Command(command) => {
                self.is_paused = Some(command == DagCommand::Pause);
                self.forward_pause();
            }
            DagEntry::Removed => self.stop_workflow(Stop { status: DagStatus::Removed, exit_code: 2 }),
            DagEntry::Edited(attributes) => self.settings.update_limits(&attributes),
            DagEntry::Records(_) => {}
        }
    }

    fn retry_failed_nodes(&mut self, names: &[String]) {
        self.effects.records.push(Record::RetryCommandHandled);
        if !self.accepts_retries() {
            return;
        }
        let nodes: Vec<_> = match names.is_empty() {
            true => self.failures.keys().copied().collect(),
            false => names.iter().filter_map(|name| self.dag.find_node(name)).collect(),
        };
        for node in nodes {
            if self.get_status(node) == NodeStatus::Failed {
                self.record_and_apply(node, NodeRecord::Retrying(0));
                self.add_note(node, Note::RetryRequested);
            }
        }
        self.resolve_dependencies();
    }

    fn forward_pause(&mut self) {
        for node in self.nodes_by_cluster.values().copied().collect::<Vec<_>>() {
            self.forward_pause_to(node);
        }
    }

    fn forward_pause_to(&mut self, node: NodeId) {
        let cluster = self.attempts[&node].cluster.as_ref().filter(|cluster| cluster.may_be_running_dag());
        if let Some((cluster, is_paused)) = cluster.zip(self.is_paused) {
            let command = if is_paused { DagCommand::Pause } else { DagCommand::Resume };
            self.effects.sub_dag_commands.push((cluster.id(), command));
        }
    }

    fn has_final_node_started(&self) -> bool {
        self.dag.final_node.is_some_and(|node| self.get_status(node) != NodeStatus::NotReady)
    }

    /// Returns true if `node` may start no further step. The FINAL node runs even then.
    fn is_stopping(&self, node: NodeId) -> bool {
        self.stop.is_some() && Some(node) != self.dag.final_node
    }

    fn stop_workflow(&mut self, stop: Stop) {
        if self.stop.is_some() {
            return;
        }
        self.stop = Some(stop);
        self.effects.records.push(Record::Stopped(stop));
        if self.has_final_node_started() {
            return;
        }
        self.ready.clear();
        self.timers.clear();
        self.waiting_scripts = Default::default();
        self.running_script_counts = [0; 3];
        self.effects.kills_scripts = true;
        let dag = self.dag.clone();
        for node in dag.iter_nodes() {
            match self.get_status(node) {
                NodeStatus::Ready | NodeStatus::PreScript => self.set_status(node, NodeStatus::NotReady),
                NodeStatus::Submitted => self.remove_cluster(node, "its DAG was stopped"),
                NodeStatus::PostScript => {
                    self.fail_node(node, "the DAG was stopped before its POST script ended".into())
                }
                _ => {}
            }
        }
    }

    fn is_busy(&self) -> bool {
        use NodeStatus::*;
        [Ready, PreScript, Submitted, PostScript].into_iter().any(|status| self.count(status) > 0)
    }

    /// Stops a halted workflow once its running nodes have ended.
    fn stop_if_halted(&mut self) {
        let running_count = self.count(NodeStatus::Submitted)
            + self.count(NodeStatus::PostScript)
            + self.running_script_counts[ScriptKind::Pre as usize];
        if self.is_halted && running_count == 0 && self.is_busy() {
            self.stop_workflow(Stop { status: DagStatus::Halted, exit_code: 1 });
        }
    }

    /// Returns the exit code of a workflow that has nothing left to run.
    fn get_exit_code(&self) -> u8 {
        match (self.stop, self.dag.final_node) {
            (Some(stop), _) if stop.status == DagStatus::Removed => stop.exit_code,
            (_, Some(node)) => u8::from(self.get_status(node) != NodeStatus::Done),
            (Some(stop), None) => stop.exit_code,
            (None, None) => u8::from(self.count(NodeStatus::Failed) > 0),
        }
    }

    /// Returns true if the workflow has failed, whatever the result of its FINAL node.
    pub fn needs_rescue_file(&self) -> bool {
        self.get_exit_code() != 0 || self.stop.map_or(self.count(NodeStatus::Failed) > 0, |stop| stop.exit_code != 0)
    }

    fn add_note(&mut self, node: NodeId, note: Note) {
        self.effects.notes.push((node, note));
    }
}

impl StateMachine for Engine {
    type Event = Event;
    type Effects = Effects;

    fn handle(&mut self, event: Event, now: Now) {
        match event {
            Event::Journal(entry) => self.handle_entry(entry),
            Event::Submitted(node, cluster) => self.handle_submitted(node, cluster),
            Event::SubmitFailed(node, reason) => self.handle_submit_failure(node, reason, now),
            Event::SubmitPostponed(node) => self.enqueue_job(node, true),
            Event::ScriptEnded(node, kind, return_value) => self.handle_script_end(node, kind, return_value, now),
            Event::Halted(is_halted) => self.is_halted = is_halted,
        }
    }

    fn flush(&mut self, now: Now) -> Effects {
        self.run_timers(now);
        self.stop_if_halted();
        if let Some(node) = self.dag.final_node.filter(|_| !self.is_busy() && !self.has_final_node_started()) {
            self.start_attempt(node);
        }
        self.start_ready_jobs();
        self.start_waiting_scripts();
        if !self.is_busy() && (self.dag.final_node.is_none() || self.has_final_node_started()) {
            self.effects.exit_code = Some(self.get_exit_code());
        }
        std::mem::take(&mut self.effects)
    }

    fn next_deadline(&self) -> Option<Duration> {
        let has_pending_work = !self.effects.notes.is_empty() || !self.is_busy() || self.can_start_job();
        if has_pending_work { Some(Duration::ZERO) } else { self.timers.first().map(|(time, ..)| *time) }
    }
}
