//! The journal that the schedd keeps for each DAG job, and the attributes of DAG jobs and node jobs.

use kuntur_classad::Ad;
use serde::{Deserialize, Serialize};

use crate::JobId;

/// The names of attributes. Use them as `ad.get(&*dag::attr::DAG_NODE_NAME)`.
pub mod attr {
    use std::sync::LazyLock;

    use kuntur_classad::Name;

    crate::attr::names! {
        // Node jobs
        DAGMAN_JOB_ID = "DAGManJobId",
        DAGMAN_NODES_LOG = "DAGManNodesLog",
        DAG_NODE_NAME = "DAGNodeName",
        // DAG jobs. A job that has `DAG_Status` reads its journal.
        DAG_FAILED_NODES = "DAG_FailedNodes",
        DAG_NODES_DONE = "DAG_NodesDone",
        DAG_NODES_TOTAL = "DAG_NodesTotal",
        DAG_STATUS = "DAG_Status",
        DAG_WAITING_REASON = "DAG_WaitingReason",
    }
}

/// An entry of a DAG job's journal. It is committed together with the change that it reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DagEntry {
    Job(JobId, NodeJobEvent),
    Command(DagCommand),
    /// The DAG job has been removed. It keeps running, so that it can run its FINAL node and write a rescue file.
    Removed,
    /// These `DAGMan_*` attributes of the DAG job have been edited.
    Edited(Ad),
    /// The engine's own records, which the schedd does not interpret.
    Records(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeJobEvent {
    Executing,
    /// The job is idle again.
    Evicted,
    Held(String),
    Released,
    /// The job has completed with this exit code, or with minus the number of the signal that killed it.
    Terminated(i32),
    /// The job has been removed.
    Aborted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DagCommand {
    /// Start no further node, here or in any sub-DAG.
    Pause,
    Resume,
    /// Run these failed nodes again, or all of them if the list is empty.
    Retry(Vec<String>),
}

/// An event that the engine asks the schedd to write to the node log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeLogEvent {
    /// The submission and the successful end of a NOOP node's job.
    NoopJob {
        node: String,
    },
    PostScriptEnded {
        node: String,
        job: JobId,
        return_value: i32,
    },
}

/// The id that HTCondor logs for the job of a NOOP node.
pub const NOOP_JOB_ID: JobId = JobId { cluster: 0, proc: i32::MAX as u32 };
