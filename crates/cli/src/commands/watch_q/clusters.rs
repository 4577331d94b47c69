//! Counts the jobs of the watched clusters, from the schedd's summaries or from event logs.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use anyhow::Result;
use indexmap::IndexMap;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_model::{JobId, JobStatus};
use kuntur_protocol::api::{JobGroupsQuery, JobSelection, JobSelector, JobsQuery, WatchCluster};

use super::{GroupKey, Selection};
use crate::ad_files::UserLog;
use crate::commands::create_client;
use crate::output::Job;

#[derive(Clone, Copy, Default)]
pub struct JobCounts {
    pub held: usize,
    pub idle: usize,
    /// Includes suspended jobs.
    pub running: usize,
    /// Completed and removed jobs.
    pub done: usize,
}

impl JobCounts {
    pub fn count_active(&self) -> usize {
        self.held + self.idle + self.running
    }

    pub fn count_all(&self) -> usize {
        self.count_active() + self.done
    }
}

impl AddAssign for JobCounts {
    fn add_assign(&mut self, other: JobCounts) {
        self.held += other.held;
        self.idle += other.idle;
        self.running += other.running;
        self.done += other.done;
    }
}

#[derive(Clone, Default)]
pub struct Progress {
    pub counts: JobCounts,
    /// The lowest and the highest id of the active jobs.
    pub active_ids: Option<(JobId, JobId)>,
}

impl Progress {
    pub fn merge(&mut self, other: &Progress) {
        self.counts += other.counts;
        let ranges = self.active_ids.into_iter().chain(other.active_ids);
        self.active_ids = ranges.reduce(|left, right| (left.0.min(right.0), left.1.max(right.1)));
    }

    /// Adds `job_count` jobs with the status of `first_job`.
    fn add_jobs(&mut self, first_job: &Ad, last_id: JobId, job_count: usize) {
        let mut counts = JobCounts::default();
        match JobStatus::from_ad(first_job).unwrap_or(JobStatus::Idle) {
            JobStatus::Held => counts.held = job_count,
            JobStatus::Idle => counts.idle = job_count,
            JobStatus::Running | JobStatus::Suspended => counts.running = job_count,
            JobStatus::Completed | JobStatus::Removed => counts.done = job_count,
        }
        self.merge(&Progress { counts, active_ids: (counts.done == 0).then(|| (Job(first_job).id(), last_id)) });
    }
}

struct WatchedCluster {
    row_name: String,
    /// The number of jobs that it was submitted with. Those that have left the queue are done.
    size: usize,
    progress: Progress,
}

pub struct ClusterTracker {
    selection: Selection,
    /// `None` if only event logs are watched.
    client: Option<Client>,
    logs: Vec<UserLog>,
    /// Every selected cluster that has been seen in the queue.
    clusters: BTreeMap<u32, WatchedCluster>,
}

impl ClusterTracker {
    pub async fn new(mut selection: Selection) -> Result<ClusterTracker> {
        let logs: Vec<_> = selection.files.iter().map(|path| UserLog::read(path)).collect::<Result<_>>()?;
        let selects_queued_jobs = selection.reads_whole_queue() || !selection.list_selectors().is_empty();
        let client = (selects_queued_jobs || logs.is_empty()).then(create_client).transpose()?;
        if !selects_queued_jobs {
            selection.users.extend(client.as_ref().map(Client::get_user_name));
        }
        let mut tracker = ClusterTracker { selection, client, logs, clusters: BTreeMap::new() };
        tracker.update().await?;
        tracker.add_finished_clusters().await?;
        Ok(tracker)
    }

    /// Adds the clusters of `-clusters` that have already left the queue.
    async fn add_finished_clusters(&mut self) -> Result<()> {
        let Some(client) = &self.client else { return Ok(()) };
        for &cluster in &self.selection.clusters {
            if !self.clusters.contains_key(&cluster) {
                let size = client.call(&WatchCluster { cluster, last_progress: None }).await?.ended as usize;
                let row_name = self.selection.get_row_name(&Ad::new().with("ClusterId", i64::from(cluster)));
                self.clusters.insert(cluster, WatchedCluster { row_name, size, progress: Progress::default() });
            }
        }
        Ok(())
    }

    pub async fn update(&mut self) -> Result<()> {
        for log in &mut self.logs {
            log.read_new_events()?;
        }
        let Some(client) = &self.client else { return Ok(()) };
        let selection = &self.selection;
        let selectors = if selection.reads_whole_queue() { Vec::new() } else { selection.list_selectors() };
        let groups = client.collect_ads(&JobGroupsQuery { selectors, by_cluster: true }).await?;
        for cluster in self.clusters.values_mut() {
            cluster.progress = Progress::default();
        }
        for group in groups.iter().filter(|group| selection.selects(Job(group))) {
            let job = Job(group);
            let id = job.id();
            let cluster = match self.clusters.get_mut(&id.cluster) {
                Some(cluster) => cluster,
                None => {
                    let row_name = selection.fetch_row_name(client, group).await?;
                    let size = job.cluster_size().unwrap_or(0);
                    let cluster = WatchedCluster { row_name, size, progress: Progress::default() };
                    self.clusters.entry(id.cluster).or_insert(cluster)
                }
            };
            cluster.progress.add_jobs(group, job.last_id_in_group(), job.group_size());
        }
        Ok(())
    }

    pub fn get_heading(&self) -> &'static str {
        match self.selection.group_key {
            GroupKey::Batch => "BATCH",
            GroupKey::Log => "LOG",
            GroupKey::Cluster => "CLUSTER",
        }
    }

    /// Returns the progress of each row, by its name.
    pub fn list_rows(&self) -> IndexMap<String, Progress> {
        let mut rows = IndexMap::<String, Progress>::new();
        for WatchedCluster { row_name, size, progress } in self.clusters.values() {
            let row = rows.entry(row_name.clone()).or_default();
            row.merge(progress);
            row.counts.done += size.saturating_sub(progress.counts.count_all());
        }
        for (id, job) in self.logs.iter().flat_map(|log| &log.jobs) {
            if !self.clusters.contains_key(&id.cluster) {
                rows.entry(self.selection.get_row_name(job)).or_default().add_jobs(job, *id, 1);
            }
        }
        rows
    }
}

impl Selection {
    fn reads_whole_queue(&self) -> bool {
        self.min_cluster.is_some() || !self.batches.is_empty()
    }

    fn list_selectors(&self) -> Vec<JobSelector> {
        let owners = self.users.iter().cloned().map(JobSelector::Owner);
        owners.chain(self.clusters.iter().copied().map(JobSelector::Cluster)).collect()
    }

    fn selects(&self, job: Job) -> bool {
        self.users.contains(&job.owner())
            || self.clusters.contains(&job.id().cluster)
            || self.min_cluster.is_some_and(|min_cluster| job.id().cluster >= min_cluster)
            || job.batch_name().is_some_and(|name| self.batches.contains(&name))
    }

    fn get_row_name(&self, job: &Ad) -> String {
        let cluster = job.int("ClusterId").unwrap_or(0);
        match self.group_key {
            GroupKey::Batch => Job(job).batch_name().unwrap_or_else(|| format!("ID: {cluster}")),
            GroupKey::Log => job.string("UserLog").unwrap_or_else(|| "(none)".into()),
            GroupKey::Cluster => cluster.to_string(),
        }
    }

    /// Like `get_row_name`, for an ad from `JobGroupsQuery`, which lacks `UserLog`.
    async fn fetch_row_name(&self, client: &Client, group: &Ad) -> Result<String> {
        if self.group_key != GroupKey::Log {
            return Ok(self.get_row_name(group));
        }
        let selection =
            JobSelection { selectors: vec![JobSelector::Cluster(Job(group).id().cluster)], constraint: None };
        let jobs = client.collect_ads(&JobsQuery { selection, limit: Some(1) }).await?;
        Ok(self.get_row_name(jobs.first().unwrap_or(group)))
    }
}
