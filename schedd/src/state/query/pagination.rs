//! Pagination of a large queue. It uses the per-cluster counts, so it reads only the ads on the page.

use kuntur_classad::Ad;
use kuntur_model::{JobId, JobStatus, Now};
use kuntur_protocol::api::{ClusterProgress, JobPageQuery, JobSelection, JobSelector, JobsQuery};
use kuntur_protocol::credentials::Identity;

use crate::state::{Listing, Schedd};

/// The maximum number of jobs scanned to find a cluster's representative.
const MAX_REPRESENTATIVE_SCAN: usize = 1000;

pub struct QueuePage {
    jobs: Listing,
    /// The cluster's counts for each job, if the page lists clusters.
    counts: Vec<ClusterProgress>,
    /// The query for the rest of the page, if it may have more entries.
    pub next_query: Option<JobPageQuery>,
}

impl QueuePage {
    pub fn redact_for(self, viewer: &Identity) -> impl Iterator<Item = Ad> {
        let mut counts = self.counts.into_iter();
        self.jobs.redact_for(viewer).into_ads().map(move |mut ad| {
            if let Some(ClusterProgress { idle, running, suspended, held, ended, .. }) = counts.next() {
                let names = ["ClusterIdle", "ClusterRunning", "ClusterSuspended", "ClusterHeld", "ClusterEnded"];
                ad.extend(names.into_iter().zip([idle, running, suspended, held, ended].map(i64::from)));
            }
            ad
        })
    }
}

impl Schedd {
    /// Returns the results of `query` among at most `max_scanned` jobs or clusters.
    pub(crate) fn get_queue_page(&self, query: JobPageQuery, max_scanned: usize, now: Now) -> QueuePage {
        let (ids, counts, next) = match query.cluster {
            Some(cluster) => {
                let jobs = self.queue.iter_cluster_from(JobId { cluster, proc: query.start_id });
                let jobs =
                    jobs.take_while(|id| query.owner.as_ref().is_none_or(|owner| owner == self.queue.get_owner(*id)));
                let select =
                    |id| query.status.is_none_or(|status| self.queue.get_job(id).status == status).then_some(id);
                let (ids, next) = select_page(jobs, max_scanned, query.limit, select);
                (ids, Vec::new(), next.map(|id| id.proc))
            }
            None => {
                let clusters = self.queue.iter_clusters_from(query.start_id, query.owner.as_deref());
                let (summaries, next) = select_page(clusters, max_scanned, query.limit, |cluster| {
                    self.summarize_cluster(cluster, query.status)
                });
                let (ids, counts) = summaries.into_iter().unzip();
                (ids, counts, next)
            }
        };
        let job_count = ids.len();
        let limit = query.limit - ids.len();
        let selection = JobSelection { selectors: ids.into_iter().map(JobSelector::Job).collect(), constraint: None };
        let next_query = next.filter(|_| limit > 0).map(|start_id| JobPageQuery { start_id, limit, ..query });
        QueuePage { jobs: self.list_jobs(JobsQuery { selection, limit: Some(job_count) }, now), counts, next_query }
    }

    /// Returns a representative job and the counts of `cluster`, or `None` if it has no job with `status`.
    fn summarize_cluster(&self, cluster: u32, status: Option<JobStatus>) -> Option<(JobId, ClusterProgress)> {
        let counts = self.queue.get_progress(cluster)?;
        let count_with_status = |status| match status {
            JobStatus::Idle => counts.idle,
            JobStatus::Running => counts.running,
            JobStatus::Suspended => counts.suspended,
            JobStatus::Held => counts.held,
            JobStatus::Completed | JobStatus::Removed => counts.ended,
        };
        if status.map(count_with_status) == Some(0) {
            return None;
        }
        let jobs = || self.queue.iter_cluster_from(JobId { cluster, proc: 0 });
        let find_first_with = |status| match status {
            JobStatus::Idle => self.queue.requests.find_first_job(cluster),
            _ if count_with_status(status) == 0 => None,
            _ => jobs().take(MAX_REPRESENTATIVE_SCAN).find(|id| self.queue.get_job(*id).status == status),
        };
        let representative = status.map_or_else(
            || find_first_with(JobStatus::Idle).or_else(|| find_first_with(JobStatus::Held)),
            find_first_with,
        );
        Some((representative.or_else(|| jobs().next())?, counts))
    }
}

/// Returns up to `limit` results of `select` among the first `max_scanned` candidates, and the first unscanned
/// candidate.
fn select_page<C, T>(
    mut candidates: impl Iterator<Item = C>,
    max_scanned: usize,
    limit: usize,
    select: impl FnMut(C) -> Option<T>,
) -> (Vec<T>, Option<C>) {
    (candidates.by_ref().take(max_scanned).filter_map(select).take(limit).collect(), candidates.next())
}
