//! Queries and actions on a schedd's jobs.

use kuntur_classad::{Ad, Expr};
use kuntur_model::JobId;
use kuntur_model::transfer::{ByteRange, Stream, StreamChunk};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schemas::{AdText, ExprText};

/// Long-polls a cluster. Returns when its progress differs from the given one, or after a timeout of some seconds.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WatchCluster {
    pub cluster: u32,
    #[serde(rename = "known")]
    pub last_progress: Option<ClusterProgress>,
}

/// A cluster's job counts by status. `ended` jobs are in the history, or kept in the queue by `LeaveJobInQueue`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterProgress {
    pub idle: u32,
    pub running: u32,
    pub suspended: u32,
    pub held: u32,
    pub ended: u32,
    /// Why the first idle job is pending, once the negotiator has reported it.
    #[serde(rename = "waiting")]
    pub pending_reason: Option<kuntur_model::PendingReason>,
    /// The idle jobs that no slot in the pool matches.
    pub unmatchable: u32,
}

/// Selects jobs by cluster, id or owner.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum JobSelector {
    Cluster(u32),
    Job(JobId),
    Owner(String),
}

/// The jobs that match any selector (all jobs if there is none) and satisfy `constraint`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobSelection {
    #[serde(rename = "picks")]
    pub selectors: Vec<JobSelector>,
    #[schemars(with = "Option<ExprText>")]
    pub constraint: Option<Expr>,
}

/// Returns the jobs in the queue, ordered by id. An idle job has a `WaitingReason` and a `WaitingCode`. A large result
/// is read in batches, so it is not a consistent snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobsQuery {
    pub selection: JobSelection,
    pub limit: Option<usize>,
}

/// Summarizes the jobs that match any of `selectors`, or all jobs if it is empty, as one ad for each group of similar
/// jobs, ordered by the id of the first job.
///
/// The jobs of a group are equal in `Owner`, `AccountingGroup`, `JobUniverse`, `JobStatus`, `HoldReason`,
/// `UserLogError`, `WaitingCode`, `WaitingReason` and `RefusalCode`. The ad has these, `JobCount`, and the first job's
/// `ClusterId`, `ProcId` and `EnteredCurrentStatus`. A large result may have several groups with equal attributes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobGroupsQuery {
    pub selectors: Vec<JobSelector>,
    /// Also groups by `ClusterId` and `JobBatchName`, and adds `JobBatchName`, `LastProcId`, `QDate` and
    /// `TotalSubmitProcs`.
    pub by_cluster: bool,
}

impl JobGroupsQuery {
    pub const JOB_COUNT: &str = "JobCount";
    pub const LAST_PROC_ID: &str = "LastProcId";
    pub const REFUSAL_CODE: &str = "RefusalCode";
}

/// Returns the jobs that have left the queue, most recent first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HistoryQuery {
    pub selection: JobSelection,
    pub limit: Option<usize>,
}

/// Returns a byte range of a running job's stdout or stderr. The response is null if the job writes directly to its
/// `output` or `error` file.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TailRequest {
    pub job: JobId,
    pub stream: Stream,
    #[serde(rename = "span")]
    pub range: ByteRange,
}

pub type TailResponse = Option<StreamChunk>;

/// Removes, holds, releases or edits jobs. A large selection is processed in batches and is not atomic: after a
/// failure, earlier batches stay applied.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobActionRequest {
    pub selection: JobSelection,
    pub action: JobAction,
}

/// Has the effect of one `JobActionRequest` for each selector, in order, and returns their responses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobActionPerSelector(pub JobActionRequest);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum JobAction {
    Remove {
        reason: Option<String>,
    },
    /// Removes jobs regardless of `LeaveJobInQueue`, including jobs that are already in the Removed state. A running
    /// job is killed immediately, and leaves the queue when its run has ended.
    ForceRemove,
    Hold {
        reason: Option<String>,
        /// The jobs' `HoldReasonSubCode`.
        #[serde(default)]
        subcode: i32,
    },
    Release {
        reason: Option<String>,
    },
    /// Evicts running jobs, which become idle again.
    Vacate {
        fast: bool,
    },
    /// Stops the processes of running jobs, which keep their slots.
    Suspend,
    /// Undoes `Suspend`.
    Continue,
    SetPriority(i32),
    ShiftPriority(i64),
    /// Sets attributes. The request fails if one is managed by the schedd. A running job is skipped if its run depends
    /// on one of them.
    Edit {
        #[schemars(with = "AdText")]
        attributes: Ad,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobActionResponse {
    /// The number of jobs that were changed.
    pub changed: usize,
    /// Each reason for which selected jobs were skipped, such as "already held", with its job count.
    pub skipped: Vec<(String, usize)>,
    /// Warnings about the changes, such as those of the pool's admission rules.
    #[serde(default)]
    pub warnings: Vec<String>,
}

pub type JobActionResponses = Vec<JobActionResponse>;

impl JobActionResponse {
    /// Adds `warnings`, keeping at most `MAX_WARNING_COUNT` distinct ones, since each job can produce its own.
    pub fn add_warnings(&mut self, warnings: Vec<String>) {
        const MAX_WARNING_COUNT: usize = 20;
        for warning in warnings {
            if self.warnings.len() < MAX_WARNING_COUNT && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// Adds the results of another batch.
    pub fn merge(&mut self, other: JobActionResponse) {
        self.changed += other.changed;
        self.add_warnings(other.warnings);
        for (reason, count) in other.skipped {
            match self.skipped.binary_search_by(|(existing_reason, _)| existing_reason.cmp(&reason)) {
                Ok(index) => self.skipped[index].1 += count,
                Err(index) => self.skipped.insert(index, (reason, count)),
            }
        }
    }
}
