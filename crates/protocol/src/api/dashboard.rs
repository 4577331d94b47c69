//! Dashboard pages, and the schedd queries behind them.

use kuntur_model::JobStatus;
use serde::{Deserialize, Serialize};

/// Requests a dashboard page, rendered with the caller's permissions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DashboardRequest {
    /// The relative URL, such as `queue?owner=ana`. It is empty for the home page.
    pub path: String,
    /// The error to display for a rejected form submission.
    pub form_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DashboardPage {
    /// The HTTP status for the browser.
    pub status: u16,
    pub media_type: String,
    pub body: String,
}

/// Returns one page of the queue, ordered by id.
///
/// With a `cluster`, the page has that cluster's jobs. Otherwise it has one representative job for each cluster: the
/// first with `status` or, by default, the first that is idle or else held. If a bounded search finds none, it is the
/// cluster's first job. The representative carries the job counts `ClusterIdle`, `ClusterRunning`, `ClusterSuspended`,
/// `ClusterHeld` and `ClusterEnded`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobPageQuery {
    pub cluster: Option<u32>,
    pub owner: Option<String>,
    /// Selects jobs with this status, or clusters that have such jobs. For clusters, `Completed` and `Removed` both
    /// mean ended.
    pub status: Option<JobStatus>,
    /// The first cluster id of the page or, within a cluster, the first `ProcId`.
    pub start_id: u32,
    pub limit: usize,
}

/// Returns an ad for each owner of queued jobs, with `Name`, `IdleJobs`, `RunningJobs`, `SuspendedJobs`, `HeldJobs` and
/// `TotalJobs`, which also counts the finished jobs that are still in the queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnersQuery;

/// Returns the schedd's own ad.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheddAdQuery;
