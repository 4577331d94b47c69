//! Feeds the engine with journal entries, script results and the time, and performs its effects.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use kuntur_client::api::ClusterJobs;
use kuntur_client::{ApiError, ClientError};
use kuntur_model::{Clock, JobStatus, SCHEDULER_UNIVERSE, StateMachine, attr};
use tokio::task::JoinSet;

use super::node_jobs::NodeJobBuilder;
use super::schedd::{ScheddSession, wait_for_entries};
use super::scripts::{START_FAILED, run_script};
use crate::engine::{Effects, Event, NodeRecord, NodeStatus, Progress, Record, SubmittedCluster};
use crate::output::Outputs;
use crate::{DagFiles, Engine, NodeId, ScriptKind};

/// The minimum interval between updates of the DAG job's attributes.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(500);
/// With this many idle jobs the pool has enough work, so events are collected for `BACKLOG_DELAY` and share one commit.
const BACKLOG_THRESHOLD: usize = 64;
const BACKLOG_DELAY: Duration = Duration::from_millis(20);
/// The cluster ids that are reserved ahead, so that a submission needs only one commit.
const MAX_SPARE_IDS: usize = 64;
/// Once a commit has this many jobs, further nodes wait for the next one.
const MAX_BATCH_JOBS: usize = 4096;
/// The exit codes with which the DAG job's submit file lets it leave the queue.
const MAX_FINAL_EXIT_CODE: u8 = 2;

pub(super) struct EventLoop<'a, 'c> {
    engine: Engine,
    session: &'a mut ScheddSession<'c>,
    builder: NodeJobBuilder<'a>,
    outputs: Outputs<'a>,
    directory: PathBuf,
    halt_path: PathBuf,
    clock: Clock,
    scripts: JoinSet<(NodeId, ScriptKind, Result<i32>)>,
    published_progress: Option<Progress>,
    next_publish_time: Duration,
}

impl<'a, 'c> EventLoop<'a, 'c> {
    pub fn new(
        engine: Engine,
        session: &'a mut ScheddSession<'c>,
        builder: NodeJobBuilder<'a>,
        outputs: Outputs<'a>,
        files: &DagFiles,
        clock: Clock,
    ) -> EventLoop<'a, 'c> {
        EventLoop {
            engine,
            session,
            builder,
            outputs,
            directory: files.source.directory.clone(),
            halt_path: files.get_path("halt"),
            clock,
            scripts: JoinSet::new(),
            published_progress: None,
            next_publish_time: clock.now().monotonic + PUBLISH_INTERVAL,
        }
    }

    /// Runs the workflow from the journal's `position`, and returns its exit code.
    pub async fn run(mut self, position: u64) -> Result<u8> {
        let client = self.session.client;
        let dag_id = self.session.get_dag_id();
        let mut next_page = pin!(wait_for_entries(client, dag_id, position, Duration::ZERO));
        loop {
            self.handle(Event::Halted(self.halt_path.exists()));
            let effects = self.engine.flush(self.clock.now());
            if let Some(exit_code) = self.apply_effects(effects).await? {
                return self.finish(exit_code).await;
            }
            let publish_deadline = self.publish_progress_if_due().await?;
            self.outputs.update(&self.engine, self.clock.now());
            let deadlines = [self.engine.next_deadline(), self.outputs.next_deadline(), publish_deadline];
            let deadline = deadlines.into_iter().flatten().min();
            tokio::select! {
                biased;
                Some(result) = self.scripts.join_next() => {
                    let (node, kind, result) = result?;
                    let return_value = *result.as_ref().unwrap_or(&START_FAILED);
                    self.outputs.log.write_if_error(result.map(drop));
                    self.handle(Event::ScriptEnded(node, kind, return_value));
                }
                page = &mut next_page => {
                    let page = page?;
                    for entry in page.entries {
                        self.handle(Event::Journal(entry));
                    }
                    let has_backlog = self.engine.count_idle_jobs() >= BACKLOG_THRESHOLD;
                    let delay = if has_backlog { BACKLOG_DELAY } else { Duration::ZERO };
                    next_page.set(wait_for_entries(client, dag_id, page.position, delay));
                }
                () = sleep_until(self.clock, deadline) => {}
            }
        }
    }

    fn handle(&mut self, event: Event) {
        self.engine.handle(event, self.clock.now());
    }

    /// Returns the exit code, once the workflow has ended.
    async fn apply_effects(&mut self, effects: Effects) -> Result<Option<u8>> {
        let needs_commit = effects.needs_commit();
        if effects.kills_scripts {
            self.scripts = JoinSet::new();
        }
        self.outputs.write_notes(&self.engine, &effects.notes);
        self.session.pending_records.extend(effects.records);
        self.session.pending_log_events.extend(effects.log_events);
        self.submit_nodes(effects.submissions, effects.job_capacity).await?;
        if needs_commit {
            self.session.commit_pending().await?;
        }
        self.session.remove_jobs(effects.removals).await?;
        for (cluster, command) in effects.sub_dag_commands {
            self.session.send_command(cluster, command).await?;
        }
        for run in effects.scripts {
            let directory = self.directory.clone();
            self.scripts.spawn(async move { (run.node, run.kind, run_script(&run, &directory).await) });
        }
        Ok(effects.exit_code)
    }

    /// Submits `nodes` in one commit. If the schedd rejects that, submits each alone to find which it rejects.
    async fn submit_nodes(&mut self, nodes: Vec<NodeId>, job_capacity: usize) -> Result<()> {
        let mut batches = vec![nodes];
        while let Some(nodes) = batches.pop().filter(|nodes| !nodes.is_empty()) {
            let missing_id_count = nodes.len().saturating_sub(self.session.cluster_ids.len());
            if missing_id_count > 0 {
                self.session.commit(Vec::new(), Vec::new(), missing_id_count).await?;
            }
            let (nodes, clusters) = self.build_clusters(nodes, job_capacity.min(MAX_BATCH_JOBS));
            match self.commit_clusters(&nodes, clusters).await {
                Ok(()) => {}
                Err(error) if !is_rejection(&error) || nodes.is_empty() => return Err(error.into()),
                Err(_) if nodes.len() > 1 => batches.extend(nodes.iter().rev().map(|node| vec![*node])),
                Err(error) => {
                    // A schedd that has reloaded its store has forgotten them.
                    self.session.cluster_ids.clear();
                    self.handle(Event::SubmitFailed(nodes[0], error.to_string()));
                }
            }
        }
        Ok(())
    }

    /// Returns the nodes that are to be committed and their clusters, and reports the other `nodes` to the engine.
    fn build_clusters(&mut self, nodes: Vec<NodeId>, job_capacity: usize) -> (Vec<NodeId>, Vec<ClusterJobs>) {
        let mut remaining_nodes = nodes.into_iter();
        let mut built_nodes = Vec::new();
        let mut clusters = Vec::new();
        let mut job_count = 0;
        while job_count < job_capacity
            && let Some(node) = remaining_nodes.next()
        {
            match self.builder.build_cluster(&self.engine, node, self.session.cluster_ids[0]) {
                Ok(cluster) => {
                    self.session.cluster_ids.pop_front();
                    job_count += cluster.jobs.len();
                    built_nodes.push(node);
                    clusters.push(cluster);
                }
                Err(error) => self.handle(Event::SubmitFailed(node, format!("{error:#}"))),
            }
        }
        for node in remaining_nodes.rev() {
            self.handle(Event::SubmitPostponed(node));
        }
        (built_nodes, clusters)
    }

    async fn commit_clusters(&mut self, nodes: &[NodeId], clusters: Vec<ClusterJobs>) -> Result<(), ClientError> {
        let summaries: Vec<_> = clusters.iter().map(summarize_cluster).collect();
        let mut records = Vec::new();
        for (node, cluster) in nodes.iter().zip(&summaries) {
            records.push(Record::Node(self.engine.dag().get_name(*node).to_owned(), NodeRecord::Submitted(*cluster)));
        }
        let future_node_count = [NodeStatus::NotReady, NodeStatus::Ready].map(|status| self.engine.count(status));
        let spare_count = self.session.cluster_ids.len();
        let expected_count = if spare_count < MAX_SPARE_IDS / 2 { future_node_count.iter().sum() } else { 0 };
        self.session.commit(clusters, records, expected_count.min(MAX_SPARE_IDS).saturating_sub(spare_count)).await?;
        for (node, cluster) in nodes.iter().zip(summaries) {
            self.handle(Event::Submitted(*node, cluster));
        }
        Ok(())
    }

    /// Returns when to call this again, if there is something to publish that has to wait.
    async fn publish_progress_if_due(&mut self) -> Result<Option<Duration>> {
        if self.clock.now().monotonic < self.next_publish_time {
            return Ok(Some(self.next_publish_time));
        }
        let progress = self.engine.get_progress();
        self.session.commit_pending().await?;
        if self.published_progress.as_ref() != Some(&progress) {
            self.outputs.write_progress(&progress);
            self.session.edit_own_job(self.engine.build_progress_ad()).await?;
            self.published_progress = Some(progress);
            self.next_publish_time = self.clock.now().monotonic + PUBLISH_INTERVAL;
        }
        Ok(None)
    }

    async fn finish(mut self, exit_code: u8) -> Result<u8> {
        let mut attributes = self.engine.build_progress_ad();
        if exit_code > MAX_FINAL_EXIT_CODE {
            attributes.set(&*attr::ON_EXIT_REMOVE, true);
        }
        self.session.edit_own_job(attributes).await?;
        self.outputs.write_progress(&self.engine.get_progress());
        self.outputs.finish(&self.engine, exit_code)?;
        Ok(exit_code)
    }
}

fn summarize_cluster(cluster: &ClusterJobs) -> SubmittedCluster {
    SubmittedCluster {
        id: cluster.id,
        job_count: cluster.jobs.len() as u32,
        is_held: JobStatus::from_ad(&cluster.ad) == Some(JobStatus::Held),
        is_scheduler_universe: cluster.ad.int(&*attr::JOB_UNIVERSE) == Some(SCHEDULER_UNIVERSE),
    }
}

/// Returns true if the submission certainly had no effect, and its jobs may be the cause.
fn is_rejection(error: &ClientError) -> bool {
    use ApiError::{BadRequest, Forbidden, PayloadTooLarge};
    matches!(
        error,
        ClientError::Api(BadRequest(_) | Forbidden(_) | PayloadTooLarge(_)) | ClientError::RequestTooLarge { .. }
    )
}

async fn sleep_until(clock: Clock, deadline: Option<Duration>) {
    match deadline.and_then(|deadline| clock.to_instant(deadline)) {
        // A timer takes a millisecond even if it has expired.
        Some(instant) if instant <= std::time::Instant::now() => tokio::task::yield_now().await,
        Some(instant) => tokio::time::sleep_until(instant.into()).await,
        None => std::future::pending().await,
    }
}
