//! The changes that the state machine writes to the store, and the records that it loads at startup.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use kuntur_classad::{Ad, Name};
use kuntur_model::dag::DagEntry;
use kuntur_model::{ClaimId, JobId, RunId};
use kuntur_protocol::credentials::Ticket;
use kuntur_protocol::messages::{ResourceUsage, RunOutcome};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub enum Change {
    /// The highest cluster id that has been reserved.
    LastCluster(u32),
    AddCluster {
        id: u32,
        size: u32,
        ad: Arc<Ad>,
    },
    /// Marks cluster `id` as part of an uncommitted submission. [`Store::load`](super::Store::load) omits its jobs.
    StageCluster {
        id: u32,
        submission: u32,
    },
    /// Commits all the staged clusters of a submission.
    CommitSubmission(u32),
    /// The jobs of a staged cluster before `next_proc` have their submit events.
    AdvanceStagedCluster {
        id: u32,
        next_proc: u32,
    },
    UnstageCluster(u32),
    /// Deletes an uncommitted cluster and its jobs.
    DeleteCluster(u32),
    /// The ad is a layer over its cluster's.
    PutJob(JobId, Arc<Ad>),
    /// Moves a job from the queue to the history.
    ArchiveJob {
        id: JobId,
        owner: String,
        ad: Arc<Ad>,
    },
    /// Deletes up to `max_deleted` jobs from the history, keeping at least the last `keep_count`.
    TrimHistory {
        keep_count: i64,
        max_deleted: i64,
    },
    AppendDagJournal {
        cluster: u32,
        entries: Vec<DagEntry>,
    },
    DeleteDagJournal(u32),
    OpenClaim(Arc<ClaimRecord>),
    PutRun(ClaimId, RunRecord),
    /// Replaces the runs that the claim may start after its current one.
    PutPrefetchedRuns(ClaimId, VecDeque<PrefetchedRun>),
    /// The claim is remembered until its ticket expires, so that the ticket cannot open it again.
    CloseClaim {
        id: ClaimId,
        ticket_expires: i64,
    },
    DeleteClosedClaim(ClaimId),
    /// A `reason` of `None` enables the user.
    SetUserDisabled {
        name: String,
        reason: Option<String>,
    },
    /// `None` deletes the state, once no member is running.
    PutGangState(JobId, Option<Box<GangState>>),
}

/// The immutable part of an open claim.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClaimRecord {
    pub ticket: Ticket,
    /// The name of the claimed slot.
    pub slot: String,
    /// The ad that jobs are evaluated against: a static slot, or the partitionable slot at the time of the match.
    #[serde(rename = "offered")]
    pub offered_slot: Ad,
    /// The attributes in which the claimed slot differs from `offered_slot`.
    #[serde(default)]
    #[serde(rename = "carved")]
    pub slot_overrides: Ad,
    /// The key of the claim's first job, which later jobs are compared with.
    #[serde(rename = "fit")]
    pub reuse_key: ReuseKey,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "seat")]
    pub gang_node: Option<GangNode>,
}

/// A member's position in its gang.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GangNode {
    pub node: u32,
    /// The member's own `$$()` values.
    pub values: Ad,
}

/// The state of a running gang, including the results of the members that have ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GangState {
    pub has_started: bool,
    #[serde(rename = "spent")]
    pub usage: ResourceUsage,
    /// The exit of node 0.
    pub exit: Option<MemberExit>,
    /// The member exit that failed the run. It takes precedence over `exit`.
    #[serde(rename = "upset")]
    pub failure: Option<MemberExit>,
    /// The nodes that need a replacement.
    #[serde(rename = "vacant")]
    pub vacant_nodes: BTreeSet<u32>,
    #[serde(rename = "loss")]
    pub last_loss: Option<MemberExit>,
    /// Whether the members have been told to stop.
    #[serde(rename = "is_disbanding")]
    pub is_stopping: bool,
}

/// The result of one member's run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberExit {
    #[serde(rename = "terms")]
    pub record: ClaimRecord,
    pub run: RunRecord,
    pub outcome: RunOutcome,
}

impl ClaimRecord {
    /// Returns the ad of the claimed slot at the time when the claim opened.
    pub fn build_slot_ad(&self) -> Ad {
        self.slot_overrides.flattened().with_base(self.offered_slot.clone().into())
    }

    /// Returns the amount of `resource` in the claimed slot.
    pub fn get_resource_amount(&self, resource: &Name) -> i64 {
        self.slot_overrides.int(resource).or_else(|| self.offered_slot.int(resource)).unwrap_or(0)
    }
}

/// The properties of a job that decide whether it may reuse a claim.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReuseKey {
    pub machine_rank: f64,
    /// The requested amount of each resource of a dynamic slot. Empty for a static slot.
    pub size: Vec<i64>,
}

/// A run that has been sent to a claim before the claim's previous run has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PrefetchedRun {
    pub id: RunId,
    /// The job was held or removed, so the run is stopped if the startd has started it.
    pub is_stopping: bool,
    #[serde(skip)]
    pub is_committing_outputs: bool,
}

/// The current run of a claim.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub id: RunId,
    pub lease: std::time::Duration,
    pub started: bool,
    /// The job was held or removed, so the result will be discarded.
    pub stopping: bool,
    /// A user or a policy has requested an eviction. If the job exits first, that result is accepted.
    pub vacating: Option<VacateMode>,
    #[serde(default)]
    pub is_vacated_by_policy: bool,
    /// `None` if no user has suspended this run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_suspended_by_user: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum VacateMode {
    Graceful,
    Fast,
}

#[derive(Debug, Default)]
pub struct StoredState {
    pub last_cluster: u32,
    pub clusters: Vec<StoredCluster>,
    /// Each staged cluster, with the first `ProcId` that has no submit event, or `None` if it is uncommitted.
    pub staged_clusters: Vec<(u32, Option<u32>)>,
    pub claims: Vec<(ClaimRecord, RunRecord)>,
    pub prefetched_runs: Vec<(ClaimId, VecDeque<PrefetchedRun>)>,
    pub closed_claims: Vec<(ClaimId, i64)>,
    /// Each name, with the reason.
    pub disabled_users: Vec<(String, String)>,
    pub gangs: Vec<(JobId, GangState)>,
}

/// A cluster that has jobs in the queue.
#[derive(Debug)]
pub struct StoredCluster {
    pub id: u32,
    /// The number of jobs that were submitted.
    pub size: u32,
    pub ad: Arc<Ad>,
    /// The queued jobs, ordered by `ProcId`.
    pub jobs: Vec<(u32, Arc<Ad>)>,
}

impl StoredCluster {
    pub(crate) fn has_first_job(&self) -> bool {
        self.jobs.first().is_some_and(|(proc, _)| *proc == 0)
    }

    /// Returns the `ProcId` after that of the last element of `jobs`.
    pub(crate) fn get_end_proc(&self) -> u32 {
        self.jobs.last().map_or(0, |(proc, _)| proc + 1)
    }
}
