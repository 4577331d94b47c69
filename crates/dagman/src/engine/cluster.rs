//! The jobs of a node's current attempt.

use kuntur_model::JobId;
use kuntur_model::dag::NodeJobEvent;
use serde::{Deserialize, Serialize};

use super::attempt::{JOB_REMOVED, describe_return_value};
use super::{Engine, Note, Removal};
use crate::{NodeId, ScriptKind};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubmittedCluster {
    pub id: u32,
    pub job_count: u32,
    /// Whether its jobs were submitted on hold.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_held: bool,
    /// Whether it is in the scheduler universe, and so may be a DAG job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_scheduler_universe: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct JobCounts {
    pub submitted: usize,
    pub idle: usize,
    pub running: usize,
    pub held: usize,
    pub succeeded: usize,
    pub failed: usize,
}

impl JobCounts {
    fn get_mut(&mut self, status: JobStatus) -> &mut usize {
        match status {
            JobStatus::Idle => &mut self.idle,
            JobStatus::Running => &mut self.running,
            JobStatus::Held => &mut self.held,
            JobStatus::Ended(0) => &mut self.succeeded,
            JobStatus::Ended(_) => &mut self.failed,
        }
    }

    /// Counts new jobs.
    fn add_jobs(&mut self, status: JobStatus, job_count: usize) {
        self.submitted += job_count;
        *self.get_mut(status) += job_count;
    }

    fn move_job(&mut self, previous_status: JobStatus, status: JobStatus) {
        *self.get_mut(previous_status) -= 1;
        *self.get_mut(status) += 1;
    }

    pub fn count_queued(self) -> usize {
        self.idle + self.running + self.held
    }
}

#[derive(Clone, Copy, PartialEq)]
enum JobStatus {
    Idle,
    Running,
    Held,
    /// With its return value.
    Ended(i32),
}

#[derive(Clone, Copy)]
struct Job {
    status: JobStatus,
    hold_count: u32,
}

pub(super) struct Cluster {
    submitted: SubmittedCluster,
    jobs: Vec<Job>,
    pub counts: JobCounts,
    /// The `ProcId` and the return value of the job that failed first.
    first_failure: Option<(u32, i32)>,
    is_being_removed: bool,
}

impl Cluster {
    /// Also adds its jobs to `total_counts`.
    pub fn new(submitted: SubmittedCluster, total_counts: &mut JobCounts) -> Cluster {
        let status = if submitted.is_held { JobStatus::Held } else { JobStatus::Idle };
        let jobs = vec![Job { status, hold_count: 0 }; submitted.job_count as usize];
        let mut counts = JobCounts::default();
        counts.add_jobs(status, jobs.len());
        total_counts.add_jobs(status, jobs.len());
        Cluster { submitted, jobs, counts, first_failure: None, is_being_removed: false }
    }

    pub fn id(&self) -> u32 {
        self.submitted.id
    }

    pub fn may_be_running_dag(&self) -> bool {
        self.submitted.is_scheduler_universe && self.counts.count_queued() > 0
    }

    pub fn find_first_failure(&self) -> Option<(JobId, i32)> {
        self.first_failure.map(|(proc, return_value)| (JobId { cluster: self.id(), proc }, return_value))
    }

    /// Iterates over the return values of the jobs that have ended, in `ProcId` order.
    pub fn iter_return_values(&self) -> impl Iterator<Item = i32> {
        self.jobs.iter().filter_map(|job| if let JobStatus::Ended(value) = job.status { Some(value) } else { None })
    }
}

impl Engine {
    /// Returns the counts of the jobs of the current attempt of `node`.
    pub(crate) fn get_job_counts(&self, node: NodeId) -> JobCounts {
        self.attempts.get(&node).and_then(|attempt| attempt.cluster.as_ref()).map_or_default(|cluster| cluster.counts)
    }

    fn get_cluster(&mut self, node: NodeId) -> &mut Cluster {
        let cluster = self.attempts.get_mut(&node).and_then(|attempt| attempt.cluster.as_mut());
        cluster.expect("a submitted node has a cluster")
    }

    /// Updates the status of job `id`, and returns its node. Returns `None` if it is not a queued job of a node.
    pub(super) fn apply_job_event(&mut self, id: JobId, event: NodeJobEvent) -> Option<NodeId> {
        let node = *self.nodes_by_cluster.get(&id.cluster)?;
        let cluster = self.get_cluster(node);
        let job = cluster.jobs.get_mut(id.proc as usize).filter(|job| !matches!(job.status, JobStatus::Ended(_)))?;
        let status = match event {
            NodeJobEvent::Executing => JobStatus::Running,
            NodeJobEvent::Evicted | NodeJobEvent::Released => JobStatus::Idle,
            NodeJobEvent::Held(_) => JobStatus::Held,
            NodeJobEvent::Terminated(return_value) => JobStatus::Ended(return_value),
            NodeJobEvent::Aborted => JobStatus::Ended(JOB_REMOVED),
        };
        let previous_status = std::mem::replace(&mut job.status, status);
        job.hold_count += u32::from(status == JobStatus::Held);
        if let JobStatus::Ended(return_value) = status
            && return_value != 0
        {
            cluster.first_failure.get_or_insert((id.proc, return_value));
        }
        cluster.counts.move_job(previous_status, status);
        self.job_counts.move_job(previous_status, status);
        self.add_note(node, Note::Job(id, event));
        Some(node)
    }

    pub(super) fn handle_job_event(&mut self, id: JobId, event: NodeJobEvent) {
        let is_hold = matches!(event, NodeJobEvent::Held(_));
        let Some(node) = self.apply_job_event(id, event) else { return };
        if is_hold {
            self.handle_hold(node, id);
        }
        self.reconcile_cluster(node);
    }

    pub(super) fn handle_hold(&mut self, node: NodeId, id: JobId) {
        if self.dag.get_settings(node).get_script(ScriptKind::Hold).is_some() && !self.is_stopping(node) {
            self.waiting_scripts[ScriptKind::Hold as usize].push_back(node);
        }
        let hold_count = self.get_cluster(node).jobs[id.proc as usize].hold_count;
        if (1..=hold_count).contains(&self.settings.max_job_holds) {
            let reason = "it has been held DAGMAN_MAX_JOB_HOLDS times";
            self.effects.removals.push(Removal { cluster: id.cluster, proc: Some(id.proc), reason });
        }
    }

    /// Finishes the jobs of a submitted node if all have ended, and removes them if they are no longer needed.
    pub(super) fn reconcile_cluster(&mut self, node: NodeId) {
        let tolerance = self.dag.get_settings(node).tolerance;
        let cluster = self.get_cluster(node);
        let counts = cluster.counts;
        let failure = cluster.find_first_failure().filter(|_| tolerance.is_exceeded(counts.failed, counts.submitted));
        match failure {
            Some((job, return_value)) if counts.count_queued() == 0 => {
                self.finish_jobs(node, return_value, format!("job {job} {}", describe_return_value(return_value)))
            }
            None if counts.count_queued() == 0 => self.finish_jobs(node, 0, String::new()),
            Some(_) if !tolerance.waits => self.remove_cluster(node, "another job of its DAG node failed"),
            _ if self.is_stopping(node) => self.remove_cluster(node, "its DAG was stopped"),
            _ => {}
        }
    }

    /// Does nothing while the submission of `node` has no result.
    pub(super) fn remove_cluster(&mut self, node: NodeId, reason: &'static str) {
        if let Some(cluster) = self.attempts.get_mut(&node).and_then(|attempt| attempt.cluster.as_mut())
            && !std::mem::replace(&mut cluster.is_being_removed, true)
        {
            self.effects.removals.push(Removal { cluster: cluster.id(), proc: None, reason });
        }
    }
}
