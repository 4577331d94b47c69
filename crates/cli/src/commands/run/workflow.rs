//! `run` for a DAG file.

use std::env;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_client::submit::submit_jobs;
use kuntur_client::watch::{UnschedulableJobs, wait_for_cluster};
use kuntur_dagman::submit_file::{SUBMIT_FILE_SUFFIX, SubmitOptions, write_submit_file};
use kuntur_dagman::{DagFiles, DagOptions};
use kuntur_model::dag::attr as dag_attr;
use kuntur_model::format::format_count;
use kuntur_model::{JobId, JobStatus, SCHEDULER_UNIVERSE, attr};
use kuntur_protocol::api::{JobAction, JobActionRequest, JobSelection, JobSelector, JobsQuery};
use kuntur_submit::SubmitFile;
use tokio_util::sync::CancellationToken;

use super::progress::PoolKind;
use super::results::{has_run, write_all_streams};
use crate::commands::AlreadyReported;
use crate::commands::dag::explain::{DagExplanation, find_job};
use crate::output::text::escape_control_characters;
use crate::output::{Job, buffered_stdout, print_notice, print_warnings};
use crate::pool;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// A workflow that has no running job for this many intervals is checked for jobs that can never run.
const STALL_INTERVAL_COUNT: usize = 4;
/// The time within which a cluster that can never run is recognised as such.
const STALL_CHECK_TIMEOUT: Duration = Duration::from_millis(500);
/// The failed nodes of sub-DAGs are listed to this depth.
const MAX_LISTED_DEPTH: usize = 3;

pub fn is_dag_file(file: &SubmitFile) -> bool {
    file.name().ends_with(".dag")
}

/// Runs the workflow in `file`, which resumes from its rescue file if it has one.
pub async fn run_workflow(
    file: &SubmitFile,
    client: &Client,
    pool_kind: PoolKind,
    interrupt: &CancellationToken,
) -> Result<()> {
    let files = DagFiles::new(env::current_dir()?, vec![file.name().to_owned()], &DagOptions::default());
    let cluster = submit_workflow(file, &files, client, pool_kind).await?;
    let wait_for_end = || wait_for_cluster(client, cluster, UnschedulableJobs::Wait, |_| {});
    tokio::select! {
        result = wait_for_end() => drop(result?),
        Err(error) = show_progress(client, cluster, pool_kind) => return Err(error),
        () = interrupt.cancelled() => {
            remove_cluster(client, cluster, "kuntur run was interrupted".to_owned()).await?;
            // Another Ctrl-C ends the wait.
            pool::listen_for_stop_signal()?.run_until_cancelled(wait_for_end()).await.transpose()?;
            bail!("interrupted; to resume, run: kuntur run {}", file.name());
        }
    }
    print_results(client, cluster, &files).await
}

/// Returns the DAG job's cluster.
async fn submit_workflow(file: &SubmitFile, files: &DagFiles, client: &Client, pool_kind: PoolKind) -> Result<u32> {
    ensure!(file.settings.is_empty() && file.queue.is_none(), "a DAG file takes neither NAME=VALUE nor -queue");
    let is_unfinished = files.get_lock_path().exists();
    let options = DagOptions {
        force: !is_unfinished && files.find_last_rescue_number() == 0,
        // Only a pool that is running can still have its DAG job.
        recovers: pool_kind == PoolKind::Temporary,
        environment: vec!["_CONDOR_DAGMAN_MAX_SUBMIT_ATTEMPTS=1".to_owned()],
        ..DagOptions::default()
    };
    let submit_options = SubmitOptions {
        batch_name: file.batch_name.clone(),
        appended_lines: file.append.clone(),
        ..Default::default()
    };
    let prepared = write_submit_file(files, &options, &submit_options)?;
    let submitted = submit_jobs(&SubmitFile::read(files.get_name(SUBMIT_FILE_SUFFIX).as_ref())?, client).await?;
    let cluster = *submitted.clusters.keys().next().context("the DAG job's submit file has no job")?;
    let pool_description = if pool_kind == PoolKind::Temporary { " of a temporary pool" } else { "" };
    print_notice(format_args!("{} submitted as DAG {cluster}{pool_description}.", file.name()));
    if prepared.rescue_path.is_some() {
        let name = files.get_rescue_name(files.find_last_rescue_number());
        print_notice(format_args!("It resumes from {name}; delete its rescue files to start from the beginning."));
    }
    print_warnings(prepared.warnings.iter().chain(&submitted.warnings));
    Ok(cluster)
}

/// Returns only on an error.
async fn show_progress(client: &Client, cluster: u32, pool_kind: PoolKind) -> Result<()> {
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} nodes done, {wide_msg}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let mut last_counts = [0; 6];
    let mut unchanged_count = 0;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let job = find_job(client, JobId { cluster, proc: 0 }).await?.unwrap_or_default();
        let counts = ["NodesTotal", "NodesDone", "NodesFailed", "JobsRunning", "JobsIdle", "JobsHeld"]
            .map(|name| job.int(&format!("DAG_{name}")).unwrap_or(0).unsigned_abs());
        let [total, done, failed, running, idle, held] = counts;
        bar.set_length(total);
        bar.set_position(done);
        bar.set_message(format!("{failed} failed; jobs: {running} running, {idle} idle, {held} held"));
        unchanged_count = if std::mem::replace(&mut last_counts, counts) == counts { unchanged_count + 1 } else { 0 };
        match pool_kind {
            PoolKind::Temporary if unchanged_count >= STALL_INTERVAL_COUNT => {
                remove_stalled_nodes(client, cluster).await?;
                unchanged_count = 0;
            }
            PoolKind::Existing if unchanged_count == STALL_INTERVAL_COUNT => {
                if let Some(job) = list_stalled_jobs(client, cluster).await?.first() {
                    let node = job.string(&*dag_attr::DAG_NODE_NAME).unwrap_or_default();
                    let message = format!("Job {} of node {node} {}.", Job(job).id(), describe_stall(job));
                    bar.suspend(|| print_notice(escape_control_characters(&message)));
                }
            }
            _ => {}
        }
    }
}

/// Returns the first job of each cluster of the workflow and its sub-DAGs, unless one of their jobs is running.
async fn list_stalled_jobs(client: &Client, cluster: u32) -> Result<Vec<Ad>> {
    let is_active = format!("JobUniverse != {SCHEDULER_UNIVERSE} || JobStatus == {}", JobStatus::Held as i64);
    let constraint =
        format!(r#"JobBatchId =?= "{cluster}.0" && DAGManJobId =!= undefined && ({is_active})"#).parse()?;
    let selection =
        JobSelection { selectors: vec![JobSelector::Owner(client.get_user_name())], constraint: Some(constraint) };
    let mut jobs = client.collect_ads(&JobsQuery { selection, limit: None }).await?;
    if jobs.iter().any(|job| JobStatus::from_ad(job) == Some(JobStatus::Running)) {
        return Ok(Vec::new());
    }
    jobs.retain(|job| matches!(JobStatus::from_ad(job), Some(JobStatus::Idle | JobStatus::Held)));
    jobs.dedup_by_key(|job| Job(job).id().cluster);
    Ok(jobs)
}

fn describe_stall(job: &Ad) -> String {
    match job.string(&*attr::HOLD_REASON) {
        Some(reason) => format!("is held: {reason}"),
        None => format!("waits: {}", job.string(&*attr::WAITING_REASON).unwrap_or_default()),
    }
}

/// Removes the node jobs that are held or match no slot, since nobody can help them in a temporary pool.
async fn remove_stalled_nodes(client: &Client, cluster: u32) -> Result<()> {
    for job in list_stalled_jobs(client, cluster).await? {
        let node_cluster = Job(&job).id().cluster;
        let wait = wait_for_cluster(client, node_cluster, UnschedulableJobs::Ignore, |_| {});
        let Ok(progress) = tokio::time::timeout(STALL_CHECK_TIMEOUT, wait).await else { break };
        if progress.map(|progress| progress.idle + progress.held)? > 0 {
            remove_cluster(client, node_cluster, format!("it {:.1000}", describe_stall(&job))).await?;
        }
    }
    Ok(())
}

async fn remove_cluster(client: &Client, cluster: u32, reason: String) -> Result<()> {
    let selection = JobSelection { selectors: vec![JobSelector::Cluster(cluster)], constraint: None };
    client.call(&JobActionRequest { selection, action: JobAction::Remove { reason: Some(reason) } }).await?;
    Ok(())
}

async fn print_results(client: &Client, cluster: u32, files: &DagFiles) -> Result<()> {
    let job = find_job(client, JobId { cluster, proc: 0 }).await?.context("the DAG job is not in the history")?;
    let Some(explanation) = DagExplanation::from_job(&job).filter(|_| !job.contains(&*attr::HOLD_REASON)) else {
        let reason = job.string(&*attr::HOLD_REASON).unwrap_or_else(|| format!("see {}", files.get_name("lib.err")));
        bail!("DAG job {cluster}.0 has not finished the workflow: {reason}");
    };
    let mut text = Vec::new();
    write_failures(&mut text, client, &explanation, "", 0).await?;
    let succeeded = JobStatus::from_ad(&job) == Some(JobStatus::Completed) && job.int(&*attr::EXIT_CODE) == Some(0);
    let node_count = job.int(&*dag_attr::DAG_NODES_TOTAL).unwrap_or(0);
    if succeeded && job.int(&*dag_attr::DAG_NODES_DONE) == Some(node_count) {
        // The next run starts from the beginning.
        files.retire_rescue_files(0)?;
        writeln!(text, "{} succeeded.", format_count(node_count as usize, "node"))?;
    } else {
        writeln!(text, "{}", explanation.summary)?;
        if files.find_last_rescue_number() > 0 {
            writeln!(text, "To run the unfinished nodes again: kuntur run {}", files.get_dag_name())?;
        }
    }
    let mut out = buffered_stdout();
    AlreadyReported::unless(succeeded, out.write_all(&text).and_then(|()| out.flush()))
}

/// Writes each failed node with the end of its stderr. `prefix` is the path of the sub-DAG at `depth`.
async fn write_failures(
    out: &mut Vec<u8>,
    client: &Client,
    dag: &DagExplanation,
    prefix: &str,
    depth: usize,
) -> Result<()> {
    if let Some(error) = &dag.error {
        writeln!(out, "{}", escape_control_characters(error))?;
    }
    for failure in &dag.failed_nodes {
        let name = format!("{prefix}{}", failure.node);
        writeln!(out, "{}", escape_control_characters(&format!("Node {name} failed: {}", failure.reason)))?;
        let Some(id) = failure.job else { continue };
        let Some(job) = find_job(client, id).await? else { continue };
        if let Some(reason) = job.string(&*attr::REMOVE_REASON) {
            writeln!(out, "  because {}", escape_control_characters(&reason))?;
        }
        match DagExplanation::from_job(&job) {
            Some(sub_dag) if depth < MAX_LISTED_DEPTH => {
                Box::pin(write_failures(out, client, &sub_dag, &format!("{name}/"), depth + 1)).await?
            }
            None if has_run(&job) => write_all_streams(out, &job, false)?,
            _ => {}
        }
    }
    Ok(())
}
