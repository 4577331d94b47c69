//! The jobs in the queue. Every change goes through [`Queue`], which keeps the counts and the requests consistent.

pub mod cluster;
pub mod ranges;
pub mod requests;
pub mod stats;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use cluster::Cluster;
use kuntur_classad::{Ad, Reads};
use kuntur_model::{ClaimId, JobId, JobStatus, SCHEDULER_UNIVERSE, attr, runs_on_schedd_host};
use kuntur_protocol::api::{ClusterProgress, JobSelector};
use ranges::JobRanges;
use requests::RequestTable;
use stats::JobCounts;

use crate::state::admission::QuotaUsage;
use crate::store::StoredCluster;

#[derive(Clone)]
pub struct Job {
    /// A layer over the cluster ad. It is copy-on-write, because readers on other threads share it.
    pub ad: Arc<Ad>,
    pub status: JobStatus,
    /// Set from its dispatch or prefetch until the run is known to have ended, regardless of `status`. For a gang, the
    /// claim of its first member.
    pub claim: Option<ClaimId>,
    /// The job is in the local or the scheduler universe.
    pub is_local: bool,
    pub is_scheduler_universe: bool,
    /// The job is idle, and is not advertised until its back-off ends.
    pub is_backing_off: bool,
    /// The job is blocked by its cluster's `max_idle` or `max_materialize`.
    pub is_unmaterialized: bool,
    /// The job is a running gang that needs a replacement member.
    pub needs_replacement: bool,
    pub is_owner_disabled: bool,
}

impl Job {
    pub fn is_runnable(&self) -> bool {
        if self.is_owner_disabled {
            return false;
        }
        self.status == JobStatus::Idle && self.claim.is_none() && !self.is_backing_off && !self.is_unmaterialized
    }

    /// Returns the ad to advertise to the negotiator, for the job itself or for one replacement member.
    pub fn get_request_ad(&self) -> Option<Arc<Ad>> {
        if self.is_owner_disabled {
            return None;
        }
        if self.needs_replacement {
            let replacement = Ad::over(self.ad.clone()).with(&*attr::MIN_HOSTS, 1).with(&*attr::MAX_HOSTS, 1);
            let restarts = self.ad.int(&*attr::GANG_RESTARTS).unwrap_or(0).max(1);
            return Some(Arc::new(replacement.with(&*attr::GANG_RESTARTS, restarts)));
        }
        (self.is_runnable() && !self.is_local).then(|| self.ad.clone())
    }

    /// Returns true if the job is completed or removed, and has no run.
    pub fn has_ended(&self) -> bool {
        matches!(self.status, JobStatus::Completed | JobStatus::Removed) && self.claim.is_none()
    }

    pub fn ad_mut(&mut self) -> &mut Ad {
        Arc::make_mut(&mut self.ad)
    }

    /// Rebuilds the job's layer so that it shares its name table with similar jobs, which it stops doing when an
    /// attribute is added.
    fn compact(&mut self) {
        if let Some(base) = self.ad.base().cloned() {
            self.ad = Arc::new(self.ad.own().map(|(name, expr)| (name, expr.clone())).collect::<Ad>().with_base(base));
        }
    }
}

pub struct Queue {
    jobs: BTreeMap<JobId, Job>,
    clusters: BTreeMap<u32, Cluster>,
    clusters_by_owner: BTreeSet<(String, u32)>,
    counts_by_owner: BTreeMap<String, JobCounts>,
    pub ranges: JobRanges,
    /// The runnable jobs, except for those in the next two sets.
    pub requests: RequestTable,
    pub runnable_local_jobs: BTreeSet<JobId>,
    /// By owner. An owner who has none has no entry.
    pub runnable_scheduler_jobs: BTreeMap<String, BTreeSet<JobId>>,
    /// The jobs that have been materialized since this was last drained.
    pub newly_materialized: Vec<JobId>,
    /// The CPUs requested in each priority class by jobs that have not ended.
    pub quota_usage: QuotaUsage,
    /// The reason for each disabled user.
    pub disabled_users: BTreeMap<String, String>,
}

pub const MIN_JOB_ID: JobId = JobId { cluster: 0, proc: 0 };

pub fn get_id_range(cluster: u32) -> RangeInclusive<JobId> {
    JobId { cluster, proc: 0 }..=JobId { cluster, proc: u32::MAX }
}

impl Queue {
    pub fn new(uid_domain: String) -> Queue {
        Queue {
            jobs: BTreeMap::new(),
            clusters: BTreeMap::new(),
            clusters_by_owner: BTreeSet::new(),
            counts_by_owner: BTreeMap::new(),
            ranges: JobRanges::default(),
            requests: RequestTable::new(uid_domain),
            runnable_local_jobs: BTreeSet::new(),
            runnable_scheduler_jobs: BTreeMap::new(),
            newly_materialized: Vec::new(),
            quota_usage: QuotaUsage::default(),
            disabled_users: BTreeMap::new(),
        }
    }

    /// Adds the jobs of `stored`, which follow any jobs of their cluster that are already in the queue.
    pub fn add_jobs(&mut self, stored: StoredCluster) {
        let id = stored.id;
        let first_job = JobId { cluster: id, proc: stored.jobs.first().map_or(0, |(proc, _)| *proc) };
        let mut cluster = Cluster::new(&stored);
        if let Some(existing) = self.clusters.remove(&id) {
            cluster = existing.extend(&cluster);
        }
        let counts = self.counts_by_owner.entry(cluster.owner.clone()).or_default();
        let is_owner_disabled = self.disabled_users.contains_key(&cluster.owner);
        for (proc, ad) in stored.jobs {
            let job = Job {
                status: JobStatus::from_ad(&ad).unwrap_or(JobStatus::Held),
                claim: None,
                is_local: runs_on_schedd_host(&ad),
                is_scheduler_universe: ad.int(&*attr::JOB_UNIVERSE) == Some(SCHEDULER_UNIVERSE),
                is_backing_off: false,
                needs_replacement: false,
                is_owner_disabled,
                is_unmaterialized: cluster.first_unmaterialized.is_some_and(|first| first <= proc),
                ad,
            };
            *cluster.get_counter_mut(&job) += 1;
            *counts.get_mut(job.status) += 1;
            self.quota_usage.update_for_job(&job, 1);
            let id = JobId { cluster: id, proc };
            if job.is_scheduler_universe {
                index_scheduler_job(&mut self.runnable_scheduler_jobs, &cluster.owner, id, &job);
            } else if job.is_local && job.is_runnable() {
                self.runnable_local_jobs.insert(id);
            }
            self.jobs.insert(id, job);
        }
        let added_jobs = self.jobs.range(first_job..=*get_id_range(id).end());
        self.ranges.add_jobs(added_jobs.clone());
        self.requests.extend(iter_request_ads(added_jobs));
        self.clusters_by_owner.insert((cluster.owner.clone(), id));
        self.clusters.insert(id, cluster);
        self.materialize_jobs(id);
    }

    pub fn cluster_ids(&self) -> impl Iterator<Item = u32> {
        self.clusters.keys().copied()
    }

    /// Returns the cluster ids starting at `from`, optionally only those of `owner`.
    pub fn iter_clusters_from(&self, from: u32, owner: Option<&str>) -> Box<dyn Iterator<Item = u32> + '_> {
        match owner {
            Some(owner) => Box::new(
                self.clusters_by_owner.range((owner.into(), from)..=(owner.into(), u32::MAX)).map(|entry| entry.1),
            ),
            None => Box::new(self.clusters.range(from..).map(|(id, _)| *id)),
        }
    }

    pub fn iter_cluster_from(&self, from: JobId) -> impl Iterator<Item = JobId> {
        self.jobs.range(from..=*get_id_range(from.cluster).end()).map(|(id, _)| *id)
    }

    pub fn get_job(&self, id: JobId) -> &Job {
        &self.jobs[&id]
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    /// Returns true if job `id` is in the queue, is runnable, and runs on the schedd's host.
    pub fn is_runnable_locally(&self, id: JobId) -> bool {
        self.get(id).is_some_and(|job| job.is_local && job.is_runnable())
    }

    pub fn get_owner(&self, id: JobId) -> &str {
        &self.clusters[&id.cluster].owner
    }

    pub fn count_owner_jobs(&self, owner: &str) -> usize {
        self.counts_by_owner.get(owner).map_or(0, JobCounts::total)
    }

    /// Returns the counts of every owner who has had a job in the queue since it was loaded.
    pub fn owners(&self) -> impl Iterator<Item = (&String, &JobCounts)> {
        self.counts_by_owner.iter()
    }

    pub fn edit<T>(&mut self, id: JobId, change: impl FnOnce(&mut Job) -> T) -> T {
        let result = self.edit_and_reindex(id, change);
        self.materialize_jobs(id.cluster);
        result
    }

    /// Reduces the memory of a job that is not expected to change soon.
    pub fn compact_job(&mut self, id: JobId) {
        self.jobs.entry(id).and_modify(Job::compact);
    }

    /// Materializes the jobs of `cluster` in order, until it reaches a limit.
    fn materialize_jobs(&mut self, cluster: u32) {
        while let Some(proc) = self.clusters[&cluster].first_unmaterialized {
            let next = self.iter_cluster_from(JobId { cluster, proc }).next();
            let state = self.clusters.get_mut(&cluster).expect("the cluster is in the queue");
            state.first_unmaterialized = next.map(|id| id.proc);
            let Some(id) = next.filter(|id| state.can_materialize(&self.jobs[id].ad)) else { return };
            state.first_unmaterialized = Some(id.proc + 1);
            self.edit_and_reindex(id, |job| job.is_unmaterialized = false);
            self.newly_materialized.push(id);
        }
    }

    fn edit_and_reindex<T>(&mut self, id: JobId, change: impl FnOnce(&mut Job) -> T) -> T {
        let job = self.jobs.get_mut(&id).expect("only a queued job is changed");
        let cluster = self.clusters.get_mut(&id.cluster).expect("a queued job has a cluster");
        self.requests.remove(id);
        self.runnable_local_jobs.remove(&id);
        *cluster.get_counter_mut(job) -= 1;
        self.quota_usage.update_for_job(job, -1);
        let previous_status = job.status;
        let result = change(job);
        if job.status != previous_status {
            let counts = self.counts_by_owner.get_mut(&cluster.owner).expect("a queued job is counted");
            *counts.get_mut(previous_status) -= 1;
            *counts.get_mut(job.status) += 1;
        }
        self.quota_usage.update_for_job(job, 1);
        *cluster.get_counter_mut(job) += 1;
        if job.is_scheduler_universe {
            index_scheduler_job(&mut self.runnable_scheduler_jobs, &cluster.owner, id, job);
        } else if job.is_runnable() && job.is_local {
            self.runnable_local_jobs.insert(id);
        } else if job.is_runnable() {
            job.compact();
        }
        if let Some(ad) = job.get_request_ad() {
            self.requests.insert(id, &ad);
        }
        self.ranges.update(id, &self.jobs);
        result
    }

    /// Removes a job that has ended, and returns its final ad.
    pub fn remove(&mut self, id: JobId) -> Arc<Ad> {
        let job = self.jobs.remove(&id).expect("only a queued job leaves");
        self.ranges.update(id, &self.jobs);
        let cluster = self.clusters.get_mut(&id.cluster).expect("a queued job has a cluster");
        cluster.queued_count -= 1;
        *self.counts_by_owner.get_mut(&cluster.owner).expect("a queued job is counted").get_mut(job.status) -= 1;
        if cluster.queued_count == 0 {
            self.clusters_by_owner.remove(&(std::mem::take(&mut cluster.owner), id.cluster));
            self.clusters.remove(&id.cluster);
        }
        job.ad
    }

    pub fn regroup(&mut self, significant: Reads) {
        self.requests.regroup(significant, iter_request_ads(self.jobs.iter()));
    }

    pub fn get_progress(&self, cluster: u32) -> Option<ClusterProgress> {
        Some(
            self.clusters.get(&cluster)?.get_progress(
                self.requests.find_first_pending_reason(cluster),
                self.requests.count_unmatchable(cluster),
            ),
        )
    }

    /// Returns the jobs that match any of `selectors`, or all jobs if it is empty, in id order starting at `from`.
    pub fn select_jobs(&self, selectors: &[JobSelector], from: JobId) -> impl Iterator<Item = (JobId, &Job)> {
        let jobs = self.select_id_ranges(selectors, from).into_iter().flat_map(|range| self.jobs.range(range));
        jobs.map(|(id, job)| (*id, job))
    }

    /// Like `select_jobs`, but returns only the first job of each range and the range's last id. `get_last_id` maps the
    /// first id to the last, which must be in the same cluster.
    pub fn select_job_ranges(
        &self,
        selectors: &[JobSelector],
        from: JobId,
        get_last_id: impl Fn(JobId) -> JobId + Copy,
    ) -> impl Iterator<Item = (JobId, &Job, JobId)> {
        self.select_id_ranges(selectors, from).into_iter().flat_map(move |ids| {
            let end_id = *ids.end();
            let find_range = move |start| {
                let (first_id, job) = self.jobs.range((start, Bound::Included(end_id))).next()?;
                Some((*first_id, job, get_last_id(*first_id).min(end_id)))
            };
            let first_range = find_range(Bound::Included(*ids.start()));
            std::iter::successors(first_range, move |(.., last_id)| find_range(Bound::Excluded(*last_id)))
        })
    }

    /// Returns the sorted, disjoint ranges of the ids that `select_jobs` covers.
    fn select_id_ranges(&self, selectors: &[JobSelector], from: JobId) -> Vec<RangeInclusive<JobId>> {
        let mut ranges = Vec::new();
        for selector in selectors {
            match selector {
                JobSelector::Cluster(cluster) => ranges.push(get_id_range(*cluster)),
                JobSelector::Job(id) => ranges.push(*id..=*id),
                JobSelector::Owner(owner) => {
                    ranges.extend(self.iter_clusters_from(from.cluster, Some(owner)).map(get_id_range));
                }
            }
        }
        if selectors.is_empty() {
            ranges.push(from..=*get_id_range(u32::MAX).end());
        }
        // Two ranges are either disjoint or nested.
        ranges.sort_by_key(|range| (*range.start(), std::cmp::Reverse(*range.end())));
        ranges.dedup_by(|range, previous| previous.contains(range.start()));
        ranges.retain(|range| from <= *range.end());
        ranges.into_iter().map(|range| from.max(*range.start())..=*range.end()).collect()
    }
}

fn index_scheduler_job(runnable_jobs: &mut BTreeMap<String, BTreeSet<JobId>>, owner: &str, id: JobId, job: &Job) {
    let ids = runnable_jobs.entry(owner.to_owned()).or_default();
    if job.is_runnable() {
        ids.insert(id);
    } else {
        ids.remove(&id);
    }
    if ids.is_empty() {
        runnable_jobs.remove(owner);
    }
}

fn iter_request_ads<'a>(jobs: impl Iterator<Item = (&'a JobId, &'a Job)>) -> impl Iterator<Item = (JobId, Arc<Ad>)> {
    jobs.filter_map(|(id, job)| Some((*id, job.get_request_ad()?)))
}
