//! A cluster's job counts by status, and its `max_idle` and `max_materialize` limits.

use kuntur_classad::Ad;
use kuntur_model::{JobStatus, PendingReason, attr};
use kuntur_protocol::api::ClusterProgress;

use super::Job;
use crate::store::StoredCluster;

pub fn has_materialize_limit(job: &Ad) -> bool {
    job.contains(&*attr::JOB_MATERIALIZE_MAX_IDLE) || job.contains(&*attr::JOB_MATERIALIZE_LIMIT)
}

pub struct Cluster {
    pub owner: String,
    /// The number of its jobs that are in the queue.
    pub queued_count: usize,
    /// The jobs from this `ProcId` on are not materialized yet.
    pub first_unmaterialized: Option<u32>,
    /// Excludes the unmaterialized jobs that are idle or held.
    counts: ClusterProgress,
    unmaterialized_idle: u32,
    unmaterialized_held: u32,
}

impl Cluster {
    /// Returns a cluster whose queued jobs are not counted yet. Materialization is not stored, so it resumes after the
    /// last job that has run.
    pub fn new(StoredCluster { size, ad, jobs, .. }: &StoredCluster) -> Cluster {
        let is_limited = jobs.last().is_some_and(|(_, job)| has_materialize_limit(job));
        let find_last_started = || jobs.iter().rfind(|(_, job)| job.holds(&*attr::NUM_SHADOW_STARTS));
        Cluster {
            owner: ad.string(&*attr::OWNER).unwrap_or_default(),
            queued_count: jobs.len(),
            first_unmaterialized: is_limited.then(|| find_last_started().map_or(jobs[0].0, |(proc, _)| proc + 1)),
            counts: ClusterProgress { ended: size.saturating_sub(jobs.len() as u32), ..ClusterProgress::default() },
            unmaterialized_idle: 0,
            unmaterialized_held: 0,
        }
    }

    /// Returns this cluster with the later jobs of `added`, which are not counted yet.
    pub fn extend(self, added: &Cluster) -> Cluster {
        Cluster {
            queued_count: self.queued_count + added.queued_count,
            first_unmaterialized: self.first_unmaterialized.or(added.first_unmaterialized),
            ..self
        }
    }

    pub fn get_counter_mut(&mut self, job: &Job) -> &mut u32 {
        match job.status {
            _ if job.has_ended() => &mut self.counts.ended,
            JobStatus::Idle if job.is_unmaterialized => &mut self.unmaterialized_idle,
            JobStatus::Held if job.is_unmaterialized => &mut self.unmaterialized_held,
            JobStatus::Idle => &mut self.counts.idle,
            JobStatus::Held if job.claim.is_none() => &mut self.counts.held,
            JobStatus::Suspended => &mut self.counts.suspended,
            // A job that is held or removed still runs until it has been stopped.
            _ => &mut self.counts.running,
        }
    }

    /// Returns true if the limits in `job` allow another job. Held jobs count as idle, so that a cluster whose jobs all
    /// fail stops early.
    pub fn can_materialize(&self, job: &Ad) -> bool {
        let ClusterProgress { idle, held, running, suspended, .. } = self.counts;
        let is_below = |name, count: u32| job.int(name).is_none_or(|limit| limit <= 0 || i64::from(count) < limit);
        is_below(&*attr::JOB_MATERIALIZE_MAX_IDLE, idle + held)
            && is_below(&*attr::JOB_MATERIALIZE_LIMIT, idle + held + running + suspended)
    }

    /// Returns the counts. Unmaterialized jobs count as held or unmatchable if all the jobs that block them are, so
    /// that clients stop waiting.
    pub fn get_progress(&self, pending_reason: Option<PendingReason>, unmatchable: u32) -> ClusterProgress {
        // A running gang may have a request for a replacement.
        let unmatchable = unmatchable.min(self.counts.idle);
        let mut progress = ClusterProgress { pending_reason, unmatchable, ..self.counts.clone() };
        let is_blocked = progress.running + progress.suspended == 0 && progress.idle <= unmatchable;
        progress.held += self.unmaterialized_held;
        if is_blocked && progress.idle == 0 {
            progress.held += self.unmaterialized_idle;
        } else {
            progress.idle += self.unmaterialized_idle;
            progress.unmatchable += if is_blocked { self.unmaterialized_idle } else { 0 };
        }
        progress
    }
}
