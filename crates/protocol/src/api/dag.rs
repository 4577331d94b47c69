//! The calls of a DAG job to its schedd, and the commands for it.

use kuntur_model::RunId;
use kuntur_model::dag::{DagCommand, DagEntry, NodeLogEvent};
use serde::{Deserialize, Serialize};

use super::SubmitRequest;

/// Adds records to a DAG job's journal and submits its node jobs, atomically.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateDag {
    /// The caller's run. The request fails unless it is the DAG job's current one, so that a process that has been
    /// replaced cannot submit a node again.
    pub run: RunId,
    pub records: Option<String>,
    /// The absolute path of the event log for `log_events`.
    pub node_log: String,
    pub log_events: Vec<NodeLogEvent>,
    pub submission: SubmitRequest,
    /// The number of cluster ids to reserve and return.
    pub reserve_count: usize,
}

pub type ClusterIds = Vec<u32>;

impl UpdateDag {
    /// Returns an update that changes nothing.
    pub fn new(run: RunId) -> UpdateDag {
        UpdateDag {
            run,
            records: None,
            node_log: String::new(),
            log_events: Vec::new(),
            submission: SubmitRequest { clusters: Vec::new() },
            reserve_count: 0,
        }
    }

    pub fn take_submission(&mut self) -> SubmitRequest {
        SubmitRequest { clusters: std::mem::take(&mut self.submission.clusters) }
    }
}

/// Returns the entries of a DAG job's journal that follow the position `after`, which is 0 at first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadDagJournal {
    pub cluster: u32,
    pub after: u64,
    /// If false, the engine's own records are omitted, and the call waits some seconds for an entry.
    pub is_replay: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DagJournalPage {
    pub entries: Vec<DagEntry>,
    /// The `after` of the next call.
    pub position: u64,
}

/// Adds a command to a DAG job's journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ControlDag {
    pub cluster: u32,
    pub command: DagCommand,
}
