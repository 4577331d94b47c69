//! What the engine asks its runtime to do.

use std::path::PathBuf;

use kuntur_model::JobId;
use kuntur_model::dag::{DagCommand, NodeJobEvent, NodeLogEvent};

use super::{Record, SubmittedCluster};
use crate::{NodeId, ScriptKind};

/// The runtime applies the fields in order.
#[derive(Debug, Default)]
pub struct Effects {
    /// Whether all running scripts must be killed, without a `ScriptEnded` event.
    pub kills_scripts: bool,
    pub notes: Vec<(NodeId, Note)>,
    /// For the journal. Unless [`Effects::needs_commit`], they may wait for a later commit, because recovery would
    /// derive them again.
    pub records: Vec<Record>,
    pub log_events: Vec<NodeLogEvent>,
    /// Whether `records` has the result of a script.
    pub has_script_result: bool,
    /// The nodes to submit, in the same commit as `records`. Each needs a `Submitted`, `SubmitFailed` or
    /// `SubmitPostponed` event before any other event.
    pub submissions: Vec<NodeId>,
    /// Once the submissions have this many jobs, the rest must be postponed.
    pub job_capacity: usize,
    pub removals: Vec<Removal>,
    /// The commands for node jobs that may be DAG jobs, by cluster.
    pub sub_dag_commands: Vec<(u32, DagCommand)>,
    pub scripts: Vec<ScriptRun>,
    /// Set once the workflow has ended.
    pub exit_code: Option<u8>,
}

impl Effects {
    pub fn needs_commit(&self) -> bool {
        self.has_script_result
            || !(self.submissions.is_empty() && self.log_events.is_empty() && self.removals.is_empty())
            || self.exit_code.is_some()
    }
}

#[derive(Debug)]
pub struct Removal {
    pub cluster: u32,
    /// `None` for all jobs of the cluster.
    pub proc: Option<u32>,
    pub reason: &'static str,
}

/// Its paths are relative to `directory`, which is relative to the DAG job's.
#[derive(Debug)]
pub struct ScriptRun {
    pub node: NodeId,
    pub kind: ScriptKind,
    pub directory: PathBuf,
    pub program: String,
    pub arguments: Vec<String>,
    /// The files to which the streams are appended. `None` discards a stream.
    pub stdout_path: Option<String>,
    pub stderr_path: Option<String>,
}

/// What has happened to a node, for the output files.
#[derive(Debug)]
pub enum Note {
    /// The node starts for the first time, and has a `SAVE_POINT_FILE` command with this file name.
    SavePoint(Option<String>),
    ScriptStarted(ScriptKind),
    ScriptEnded(ScriptKind, i32),
    Submitted(SubmittedCluster),
    SubmitFailed(String),
    Job(JobId, NodeJobEvent),
    /// All its jobs have ended, with this return value.
    ClusterEnded(i32),
    Retrying {
        retry_count: u32,
        max_count: u32,
    },
    RetryRequested,
    Done,
    Failed(String),
}
