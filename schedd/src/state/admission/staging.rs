//! Adds a submission to the queue in batches, so that a large one does not delay other requests.
//!
//! Its batches are first written to the store as staged clusters, which a restart discards. One small change then
//! commits them all. After that each batch is enqueued and gets its submit events, and a restart completes the rest.

use std::collections::VecDeque;

use kuntur_classad::Ad;
use kuntur_model::dag::attr::DAG_NODE_NAME;
use kuntur_model::event_log::Event;
use kuntur_model::{JobId, Now};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::JobSelector;

use crate::state::Schedd;
use crate::state::batch::{MAX_BATCH_COST, estimate_write_cost};
use crate::store::{Change, StoredCluster};

/// Each element has consecutive jobs of one cluster, and at least one.
pub(super) type Batch = Vec<StoredCluster>;

/// The id of a submission's first cluster.
pub type SubmissionId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubmissionPhase {
    /// A restart would discard the submission.
    Storing,
    /// The submission is durable, and some of its jobs are not in the queue yet.
    Enqueuing,
    Complete,
}

pub(in crate::state) struct StagedSubmission {
    pub(super) owner: String,
    /// The number of its jobs that are not in the queue yet.
    pub(super) pending_job_count: usize,
    batches: VecDeque<Batch>,
    /// The index of the next batch to store, or `None` once the submission is committed.
    next_stored_index: Option<usize>,
}

impl StagedSubmission {
    /// Returns true if `selector` could match one of the jobs that are not in the queue yet.
    fn could_match(&self, selector: &JobSelector) -> bool {
        let has_cluster = |id: u32| self.batches.iter().flatten().any(|part| part.id == id);
        match selector {
            JobSelector::Cluster(id) => has_cluster(*id),
            JobSelector::Job(id) => has_cluster(id.cluster),
            JobSelector::Owner(owner) => *owner == self.owner,
        }
    }
}

pub(super) fn split_into_batches(clusters: Vec<StoredCluster>) -> VecDeque<Batch> {
    let mut batches = VecDeque::new();
    let mut batch = Batch::new();
    let mut cost = 0;
    for StoredCluster { id, size, ad, jobs } in clusters {
        for (proc, job) in jobs {
            if cost >= MAX_BATCH_COST {
                batches.push_back(std::mem::take(&mut batch));
                cost = 0;
            }
            cost += estimate_write_cost(&job) + if proc == 0 { estimate_write_cost(&ad) } else { 0 };
            match batch.last_mut().filter(|part| part.id == id) {
                Some(part) => part.jobs.push((proc, job)),
                None => batch.push(StoredCluster { id, size, ad: ad.clone(), jobs: vec![(proc, job)] }),
            }
        }
    }
    batches.push_back(batch);
    batches
}

/// Appends the changes that store the jobs of `part`, and its cluster if it has the first job.
fn store_part(part: &StoredCluster, changes: &mut Vec<Change>) {
    if part.has_first_job() {
        changes.push(Change::AddCluster { id: part.id, size: part.size, ad: part.ad.clone() });
    }
    for (proc, ad) in &part.jobs {
        changes.push(Change::PutJob(JobId { cluster: part.id, proc: *proc }, ad.clone()));
    }
}

impl Schedd {
    /// Enqueues a single batch at once. Stages several, and returns the id for [`Self::advance_submission`].
    pub(super) fn add_submission(
        &mut self,
        owner: String,
        job_count: usize,
        mut batches: VecDeque<Batch>,
        now: Now,
    ) -> Option<SubmissionId> {
        if batches.len() > 1 {
            let id = batches[0][0].id;
            let staged = StagedSubmission { owner, pending_job_count: job_count, batches, next_stored_index: Some(0) };
            self.staged_submissions.insert(id, staged);
            return Some(id);
        }
        for cluster in batches.pop_front()? {
            store_part(&cluster, &mut self.effects.changes);
            self.enqueue_part(cluster, now);
        }
        None
    }

    /// Stores or enqueues the next batch of submission `id`. Fails if the state was reloaded after a failed commit.
    pub fn advance_submission(&mut self, id: SubmissionId, now: Now) -> Result<SubmissionPhase, ApiError> {
        let staged = self.staged_submissions.get_mut(&id).ok_or_else(|| {
            ApiError::Unavailable("the schedd could not write its queue to disk during the submission".into())
        })?;
        if let Some(index) = staged.next_stored_index {
            let changes = &mut self.effects.changes;
            for part in &staged.batches[index] {
                changes.extend(part.has_first_job().then_some(Change::StageCluster { id: part.id, submission: id }));
                store_part(part, changes);
            }
            staged.next_stored_index = Some(index + 1).filter(|next_index| *next_index < staged.batches.len());
            if staged.next_stored_index.is_some() {
                return Ok(SubmissionPhase::Storing);
            }
            changes.push(Change::CommitSubmission(id));
            return Ok(SubmissionPhase::Enqueuing);
        }
        let batch = staged.batches.pop_front().expect("a complete submission is removed");
        staged.pending_job_count -= batch.iter().map(|part| part.jobs.len()).sum::<usize>();
        let is_complete = staged.batches.is_empty();
        for part in batch {
            let next_proc = part.get_end_proc();
            self.effects.changes.push(match next_proc < part.size {
                true => Change::AdvanceStagedCluster { id: part.id, next_proc },
                false => Change::UnstageCluster(part.id),
            });
            self.enqueue_part(part, now);
        }
        if !is_complete {
            return Ok(SubmissionPhase::Enqueuing);
        }
        self.staged_submissions.remove(&id);
        Ok(SubmissionPhase::Complete)
    }

    /// Discards submission `id` and releases its quota. Returns false if it is committed or is not staged.
    pub fn cancel_submission(&mut self, id: SubmissionId) -> bool {
        let Some(staged) = self.staged_submissions.get(&id) else { return false };
        let Some(stored_count) = staged.next_stored_index else { return false };
        for part in staged.batches.iter().take(stored_count).flatten().filter(|part| part.has_first_job()) {
            self.effects.changes.extend([Change::DeleteCluster(part.id), Change::UnstageCluster(part.id)]);
        }
        for (_, job) in staged.batches.iter().flatten().flat_map(|part| &part.jobs) {
            self.queue.quota_usage.update_for_ad(job, -1);
        }
        self.staged_submissions.remove(&id);
        true
    }

    /// Returns true if `selectors` could match a committed job that is not in the queue yet. An empty list matches all
    /// jobs.
    pub fn is_enqueuing_jobs(&self, selectors: &[JobSelector]) -> bool {
        let mut committed = self.staged_submissions.values().filter(|staged| staged.next_stored_index.is_none());
        committed.any(|staged| selectors.is_empty() || selectors.iter().any(|selector| staged.could_match(selector)))
    }

    fn enqueue_part(&mut self, part: StoredCluster, now: Now) {
        let first_job = JobId { cluster: part.id, proc: part.jobs[0].0 };
        tracing::debug!("{} jobs are queued, starting at {first_job}", part.jobs.len());
        // The queue counts these jobs from now on, in place of the usage that their admission reserved.
        for (_, job) in &part.jobs {
            self.queue.quota_usage.update_for_ad(job, -1);
        }
        self.outcome_counts.submitted += part.jobs.len() as u64;
        self.schedule.schedule_scan_if_needed(&part, &self.settings.rules);
        // The queue takes a job below `size` that it lacks to have ended.
        self.queue.add_jobs(StoredCluster { size: part.get_end_proc(), ..part });
        self.log_submit_events(first_job, now);
    }

    /// Logs a submit event for `first_job` and for the later jobs of its cluster that are in the queue.
    fn log_submit_events(&mut self, first_job: JobId, now: Now) {
        let host = self.identity.address.clone();
        for id in self.queue.iter_cluster_from(first_job).collect::<Vec<_>>() {
            let build_event = |job: &Ad| match job.string(&*DAG_NODE_NAME) {
                Some(node) => Event::DagNodeSubmitted { host: host.clone(), node },
                None => Event::Submitted { host: host.clone() },
            };
            self.log_event_with(id, build_event, now);
        }
    }

    /// Discards or completes the clusters that an earlier process left staged.
    pub(in crate::state) fn recover_staged_clusters(&mut self, clusters: Vec<(u32, Option<u32>)>, now: Now) {
        for (cluster, next_proc) in clusters {
            match next_proc {
                Some(proc) => self.log_submit_events(JobId { cluster, proc }, now),
                None => self.effects.changes.push(Change::DeleteCluster(cluster)),
            }
            self.effects.changes.push(Change::UnstageCluster(cluster));
        }
    }
}
