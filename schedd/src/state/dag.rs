//! The journals of DAG jobs.
//!
//! A DAG job is the first job of a cluster in the scheduler universe. Its journal has the events of its node jobs, the
//! commands for it and its engine's own records, each committed with the change that it reports. The engine runs in the
//! job's process, and recovers from the journal. When the job ends, so do its journal and its node jobs.

use std::collections::BTreeMap;
use std::path::Path;

use kuntur_classad::Ad;
use kuntur_model::dag::{DagCommand, DagEntry, NOOP_JOB_ID, NodeJobEvent, NodeLogEvent, attr as dag_attr};
use kuntur_model::event_log::{Event, Exit, LogFormat, UsageSummary};
use kuntur_model::{JobId, JobStatus, Now, RunId, Umask, attr};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{ControlDag, JobSelector, UpdateDag};
use kuntur_protocol::credentials::Identity;

use super::job::edits::strip_prefix_ignore_case;
use super::job::transitions::truncate_text;
use super::queue::{Job, MIN_JOB_ID};
use super::{PreparedSubmission, Schedd, SubmissionId, SubmissionPhase};
use crate::event_log::Record;
use crate::store::Change;

/// The limits of one update.
const MAX_RECORD_BYTES: usize = 16 << 20;
const MAX_LOG_EVENTS: usize = 10_000;
const MAX_RESERVED_IDS: usize = 10_000;
const MAX_PATH_BYTES: usize = 4096;
/// The limit on the node names of one command.
const MAX_COMMAND_BYTES: usize = 1 << 20;

/// The changes of the current batch.
#[derive(Default)]
pub(super) struct DagJournals {
    entries: BTreeMap<u32, Vec<DagEntry>>,
    /// The cluster and the owner of each DAG job that has ended.
    ended_jobs: Vec<(u32, String)>,
}

impl Job {
    /// Returns true if it is a node job, or may be a DAG job.
    pub(super) fn has_dag_events(&self) -> bool {
        self.is_scheduler_universe || self.ad.contains(&*dag_attr::DAGMAN_JOB_ID)
    }
}

fn get_dag_job_id(cluster: u32) -> JobId {
    JobId { cluster, proc: 0 }
}

impl Schedd {
    /// Returns the DAG job `cluster` if it has not ended, and its owner.
    fn find_dag_job(&self, cluster: u32) -> Option<(&Job, &str)> {
        let id = get_dag_job_id(cluster);
        let job = self.queue.get(id).filter(|job| job.is_scheduler_universe && !job.has_ended())?;
        Some((job, self.queue.get_owner(id)))
    }

    /// Fails unless `caller` may read and control the DAG job `cluster`.
    pub fn authorize_dag_access(&self, caller: &Identity, cluster: u32) -> Result<(), ApiError> {
        match self.find_dag_job(cluster) {
            Some((_, owner)) if !caller.can_manage_jobs_of(owner) => {
                Err(ApiError::Forbidden(format!("DAG job {cluster}.0 is owned by another user")))
            }
            Some(_) => Ok(()),
            None => Err(ApiError::BadRequest(format!("there is no DAG job {cluster}.0 in the queue"))),
        }
    }

    pub fn control_dag(&mut self, caller: &Identity, request: ControlDag) -> Result<(), ApiError> {
        self.authorize_dag_access(caller, request.cluster)?;
        if let DagCommand::Retry(names) = &request.command
            && names.iter().map(|name| name.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES
        {
            return Err(ApiError::PayloadTooLarge(format!("the node names exceed {MAX_COMMAND_BYTES} bytes")));
        }
        self.append_dag_entry(request.cluster, DagEntry::Command(request.command));
        Ok(())
    }

    fn check_dag_run(&self, caller: &Identity, run: RunId) -> Result<(), ApiError> {
        let job = self.find_dag_job(run.job.cluster).filter(|(_, owner)| *owner == caller.name);
        let claim = job.and_then(|(job, _)| self.claims.get(job.claim.filter(|_| job.status != JobStatus::Held)?));
        match claim.is_some_and(|claim| claim.run.id == run) {
            true => Ok(()),
            false => Err(ApiError::Unavailable(format!(
                "run {} of job {} is not a current run of yours",
                run.attempt, run.job
            ))),
        }
    }

    /// Applies all of `update` but its `reserve_count`, however many batches its submission takes.
    pub fn update_dag(&mut self, caller: &Identity, mut update: UpdateDag, now: Now) -> Result<(), ApiError> {
        let submission = update.take_submission();
        let prepared = PreparedSubmission::new(&self.identity, &self.settings.admission, caller, submission, now)?;
        if let Some(id) = self.begin_dag_update(caller, &mut update, prepared, now)? {
            while self.advance_dag_update(caller, &mut update, id, now)? != SubmissionPhase::Complete {}
        }
        Ok(())
    }

    /// Admits the `prepared` submission of `update`. If that takes several batches, returns the id for
    /// [`Self::advance_dag_update`].
    pub(crate) fn begin_dag_update(
        &mut self,
        caller: &Identity,
        update: &mut UpdateDag,
        prepared: PreparedSubmission,
        now: Now,
    ) -> Result<Option<SubmissionId>, ApiError> {
        self.check_dag_run(caller, update.run)?;
        check_update_size(update)?;
        let has_jobs = prepared.iter_cluster_parts().next().is_some();
        let first_index = self.effects.records.len();
        let staged_id = if has_jobs { self.accept_submission(prepared, now)?.1 } else { None };
        if staged_id.is_none() {
            let submit_event_count = self.effects.records.len() - first_index;
            self.append_dag_records(update, now);
            // The end of a parent must precede the submission of its children.
            self.effects.records[first_index..].rotate_left(submit_event_count);
        }
        Ok(staged_id)
    }

    /// Processes the next batch. The records of `update` are in the batch that commits the submission.
    pub(crate) fn advance_dag_update(
        &mut self,
        caller: &Identity,
        update: &mut UpdateDag,
        id: SubmissionId,
        now: Now,
    ) -> Result<SubmissionPhase, ApiError> {
        if let Err(error) = self.check_dag_run(caller, update.run)
            && self.cancel_submission(id)
        {
            return Err(error);
        }
        let phase = self.advance_submission(id, now)?;
        if phase != SubmissionPhase::Storing {
            self.append_dag_records(update, now);
        }
        Ok(phase)
    }

    /// Takes the records and the log events out of `update`.
    fn append_dag_records(&mut self, update: &mut UpdateDag, now: Now) {
        if let Some(records) = update.records.take() {
            self.append_dag_entry(update.run.job.cluster, DagEntry::Records(records));
        }
        for log_event in std::mem::take(&mut update.log_events) {
            let (id, events) = to_log_events(log_event);
            for event in events {
                self.write_to_node_log(update.run.job, &update.node_log, id, event, now);
            }
        }
    }

    fn append_dag_entry(&mut self, cluster: u32, entry: DagEntry) {
        self.dag_journals.entries.entry(cluster).or_default().push(entry);
    }

    /// Logs `event` of job `id` with the owner and the umask of the queued job `author`.
    fn write_to_node_log(&mut self, author: JobId, log: &str, id: JobId, event: Event, now: Now) {
        if log.starts_with('/') {
            self.effects.records.push(Record {
                owner: self.queue.get_owner(author).to_owned(),
                log: Path::new(log).to_owned(),
                umask: Umask::from_job(&self.queue.get_job(author).ad),
                format: LogFormat::Text,
                job: id,
                time: now.unix(),
                event,
            });
        }
    }

    /// Reports `event` of job `id`, which `has_dag_events`, to its node log and to its DAG job.
    pub(super) fn record_dag_event(&mut self, id: JobId, event: Event, now: Now) {
        let job = self.queue.get_job(id);
        let owner = self.queue.get_owner(id);
        if job.is_scheduler_universe
            && id.proc == 0
            && matches!(event, Event::Terminated { .. } | Event::Aborted { .. })
        {
            self.dag_journals.ended_jobs.push((id.cluster, owner.to_owned()));
        }
        let dag_cluster = get_parent_dag(&job.ad)
            .filter(|cluster| self.find_dag_job(*cluster).is_some_and(|(_, dag_owner)| dag_owner == owner));
        // A node's own log may be the node log.
        let node_log = job.ad.string(&*dag_attr::DAGMAN_NODES_LOG);
        let node_log = node_log.filter(|log| Some(log) != job.ad.string(&*attr::USER_LOG).as_ref());
        if let Some((cluster, event)) = dag_cluster.zip(to_node_job_event(&event)) {
            self.append_dag_entry(cluster, DagEntry::Job(id, event));
        }
        if let Some(log) = node_log {
            self.write_to_node_log(id, &log, id, event, now);
        }
    }

    /// If job `id` has been removed and reads its journal, tells it so and returns true. It then ends by itself.
    pub(super) fn notify_dag_of_removal(&mut self, id: JobId) -> bool {
        let is_removed_dag =
            |(job, _): (&Job, _)| job.status == JobStatus::Removed && job.ad.contains(&*dag_attr::DAG_STATUS);
        let reads_journal = id.proc == 0 && self.find_dag_job(id.cluster).is_some_and(is_removed_dag);
        if reads_journal {
            self.append_dag_entry(id.cluster, DagEntry::Removed);
        }
        reads_journal
    }

    /// Tells job `id`, if it is a DAG job, about the throttles among the edited `attributes`.
    pub(super) fn notify_dag_of_edit(&mut self, id: JobId, attributes: &Ad) {
        let Some((job, _)) = self.find_dag_job(id.cluster).filter(|_| id.proc == 0) else { return };
        let names = attributes.iter().map(|(name, _)| name);
        let limit_names = names.filter(|name| strip_prefix_ignore_case(name, "DAGMan_Max").is_some());
        let limits: Ad =
            limit_names.filter_map(|name| Some((name, job.ad.get(name)?.as_literal()?.as_int()?))).collect();
        if !limits.is_empty() {
            self.append_dag_entry(id.cluster, DagEntry::Edited(limits));
        }
    }

    /// Stores the batch's entries, and cleans up after the DAG jobs that have ended.
    pub(super) fn flush_dag_journals(&mut self, now: Now) {
        while let Some((cluster, owner)) = self.dag_journals.ended_jobs.pop() {
            self.dag_journals.entries.remove(&cluster);
            self.effects.changes.push(Change::DeleteDagJournal(cluster));
            for id in self.list_node_jobs(cluster, &owner) {
                self.remove_job(id, format!("its DAG job {cluster}.0 has ended"), now);
            }
        }
        for (cluster, entries) in std::mem::take(&mut self.dag_journals.entries) {
            self.effects.changes.push(Change::AppendDagJournal { cluster, entries });
        }
    }

    /// Returns the node jobs of DAG job `cluster` that are neither completed nor removed.
    fn list_node_jobs(&self, cluster: u32, owner: &str) -> Vec<JobId> {
        let is_node = |later_cluster: &u32| {
            let first_id = self.queue.iter_cluster_from(get_dag_job_id(*later_cluster)).next();
            first_id.is_some_and(|id| get_parent_dag(&self.queue.get_job(id).ad) == Some(cluster))
        };
        let clusters = self.queue.iter_clusters_from(cluster, Some(owner)).filter(is_node);
        let selectors: Vec<_> = clusters.map(JobSelector::Cluster).collect();
        if selectors.is_empty() {
            return Vec::new();
        }
        let jobs = self.queue.select_jobs(&selectors, MIN_JOB_ID);
        jobs.filter(|(_, job)| !matches!(job.status, JobStatus::Completed | JobStatus::Removed))
            .map(|(id, _)| id)
            .collect()
    }
}

fn get_parent_dag(job: &Ad) -> Option<u32> {
    job.int(&*dag_attr::DAGMAN_JOB_ID)?.try_into().ok()
}

fn check_update_size(update: &UpdateDag) -> Result<(), ApiError> {
    let sizes = [
        ("bytes of records", update.records.as_ref().map_or(0, String::len), MAX_RECORD_BYTES),
        ("log events", update.log_events.len(), MAX_LOG_EVENTS),
        ("reserved cluster ids", update.reserve_count, MAX_RESERVED_IDS),
        ("bytes in the node log's path", update.node_log.len(), MAX_PATH_BYTES),
    ];
    match sizes.into_iter().find(|(_, size, max_size)| size > max_size) {
        Some((what, size, max_size)) => Err(ApiError::PayloadTooLarge(format!(
            "the update has {size} {what}, which exceeds the limit of {max_size}"
        ))),
        None => Ok(()),
    }
}

fn to_node_job_event(event: &Event) -> Option<NodeJobEvent> {
    Some(match event {
        Event::Executing { .. } => NodeJobEvent::Executing,
        Event::Evicted { .. } | Event::Requeued { .. } => NodeJobEvent::Evicted,
        Event::Held { reason, .. } => NodeJobEvent::Held(truncate_text(reason)),
        Event::Released { .. } => NodeJobEvent::Released,
        Event::Terminated { exit, .. } => NodeJobEvent::Terminated(match *exit {
            Exit::Code(code) => code,
            Exit::Signal(signal) => signal.saturating_neg(),
        }),
        Event::Aborted { .. } => NodeJobEvent::Aborted,
        _ => return None,
    })
}

fn to_log_events(event: NodeLogEvent) -> (JobId, Vec<Event>) {
    match event {
        NodeLogEvent::NoopJob { node } => {
            let usage = UsageSummary::default();
            let submitted = Event::DagNodeSubmitted { host: "dummy-submit-for-noop-job".to_owned(), node };
            let terminated = Event::Terminated { exit: Exit::Code(0), run: usage, total: usage, resources: Vec::new() };
            (NOOP_JOB_ID, vec![submitted, terminated])
        }
        NodeLogEvent::PostScriptEnded { node, job, return_value } => {
            let exit =
                if return_value < 0 { Exit::Signal(return_value.saturating_neg()) } else { Exit::Code(return_value) };
            (job, vec![Event::PostScriptTerminated { node, exit }])
        }
    }
}
