//! `run`: submits jobs, waits for them and prints the results. Starts a temporary pool if none is running.

mod progress;
mod results;
mod workflow;

use std::collections::HashSet;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use kuntur_analysis::explain::explain_jobs;
use kuntur_classad::{BinaryOp, Expr};
use kuntur_client::submit::{SubmitResult, submit_jobs};
use kuntur_client::{Client, PoolDir, STARTUP_POLL_INTERVAL};
use kuntur_model::{JobId, JobStatus, attr};
use kuntur_protocol::Daemon;
use kuntur_protocol::api::{JobAction, JobActionRequest, JobSelection, JobSelector, JobsQuery, SlotsQuery};
use kuntur_schedd::{CLUSTER_COUNTER_FILE, update_cluster_counter};
use kuntur_submit::SubmitFile;
use nix::unistd::geteuid;
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;

use self::progress::{PoolKind, wait_for_jobs};
use super::ConfigFile;
use super::submit::SubmitFileArgs;
use crate::output::{print_notice, print_warnings, text};
use crate::{pool, selection};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    submit_file: SubmitFileArgs,
    /// Start a temporary pool with this configuration, even if a pool is running
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How much a temporary pool logs on stderr: off, error, warn, info, debug or trace
    #[arg(long, env = "KUNTUR_LOG", value_name = "LEVEL", default_value = "warn")]
    log_level: LevelFilter,
}

impl Run {
    pub async fn run(self) -> Result<()> {
        let file = self.submit_file.read()?;
        let dir = PoolDir::from_env()?;
        let interrupt = pool::listen_for_stop_or_hangup()?;
        if self.config.is_none() && (dir.is_shared() || dir.wait_for_address(Daemon::Schedd).await?.is_some()) {
            return submit_and_wait(&file, &Client::new(dir), PoolKind::Existing, &interrupt).await;
        }
        self.run_on_temporary_pool(&file, &interrupt).await
    }

    /// The pool has its own directory, which isolates it from another `run` and from the queue of a stopped pool.
    async fn run_on_temporary_pool(&self, file: &SubmitFile, interrupt: &CancellationToken) -> Result<()> {
        let config = ConfigFile { config: self.config.clone() }.load()?;
        pool::init_logging(self.log_level, &config);
        let temporary_directory =
            tempfile::TempDir::with_prefix("kuntur-").context("cannot create a directory for a temporary pool")?;
        let dir = PoolDir::new(temporary_directory.path())?;
        let stop = CancellationToken::new();
        if let Err(error) = link_cluster_counter(&dir) {
            print_warnings([format!("cluster ids start at 1, so outputs may replace an earlier run's: {error:#}")]);
        }
        let work = async {
            let _stop_afterwards = stop.drop_guard_ref();
            let client = Client::new(dir.clone());
            interrupt.run_until_cancelled(wait_until_ready(&dir, &client)).await.context("interrupted")??;
            submit_and_wait(file, &client, PoolKind::Temporary, interrupt).await
        };
        // A daemon that fails cancels `stop`, and its error is the one to report.
        let (pool_result, outcome) =
            tokio::join!(pool::serve(dir.clone(), config, true, stop.clone()), stop.run_until_cancelled(work));
        pool_result?;
        outcome.context("the temporary pool stopped")?
    }
}

/// Makes a temporary pool take its cluster ids from the personal pool's counter, so that `$(Cluster)` does not repeat.
fn link_cluster_counter(temporary_dir: &PoolDir) -> Result<()> {
    let personal_dir = PoolDir::personal()?;
    let directory = personal_dir.path();
    let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    created.with_context(|| format!("cannot create {}", directory.display()))?;
    // A counter that root created would lock the owner's pool out.
    ensure!(directory.metadata()?.uid() == geteuid().as_raw(), "{} belongs to another user", directory.display());
    update_cluster_counter(directory, |_| ())?;
    Ok(symlink(directory.join(CLUSTER_COUNTER_FILE), temporary_dir.path().join(CLUSTER_COUNTER_FILE))?)
}

/// Waits for the schedd and for the first slot ad. Without a slot, every job would appear unschedulable.
async fn wait_until_ready(dir: &PoolDir, client: &Client) -> Result<()> {
    while dir.read_address(Daemon::Schedd)?.is_none()
        || client.collect_ads(&SlotsQuery { limit: Some(1), ..SlotsQuery::default() }).await?.is_empty()
    {
        tokio::time::sleep(STARTUP_POLL_INTERVAL).await;
    }
    Ok(())
}

async fn submit_and_wait(
    file: &SubmitFile,
    client: &Client,
    pool_kind: PoolKind,
    interrupt: &CancellationToken,
) -> Result<()> {
    if workflow::is_dag_file(file) {
        return workflow::run_workflow(file, client, pool_kind, interrupt).await;
    }
    let submitted = submit_jobs(file, client).await?;
    if submitted.clusters.is_empty() {
        print_warnings(&submitted.warnings);
        return Ok(());
    }
    let pool_description = if pool_kind == PoolKind::Temporary { " of a temporary pool" } else { "" };
    print_notice(format_args!(
        "{} submitted to {}{pool_description}.",
        text::format_job_count(submitted.clusters.values().sum()),
        submitted.describe_clusters()
    ));
    print_warnings(&submitted.warnings);

    let Some(idle) = interrupt.run_until_cancelled(wait_for_jobs(client, &submitted, pool_kind)).await.transpose()?
    else {
        let removed = remove_unfinished_jobs(client, &submitted).await?;
        bail!("interrupted; {} removed", text::format_job_count(removed));
    };
    let mut hints = Vec::new();
    if idle > 0 {
        hints = explain_idle_jobs(client, &submitted).await?;
        remove_idle_jobs(client, &submitted).await?;
    }
    results::print_results(client, &submitted, pool_kind, &hints).await
}

/// Returns the distinct details that `why` gives for the first `MAX_LISTED_JOBS` idle jobs.
async fn explain_idle_jobs(client: &Client, submitted: &SubmitResult) -> Result<Vec<String>> {
    let idle = submitted.select_jobs(Some(selection::build_status_constraint(JobStatus::Idle)));
    let sample_jobs =
        client.collect_ads(&JobsQuery { selection: idle.clone(), limit: Some(results::MAX_LISTED_JOBS) }).await?;
    let selectors = sample_jobs.iter().filter_map(JobId::from_ad).map(JobSelector::Job).collect();
    let query = JobsQuery { selection: JobSelection { selectors, ..idle }, limit: None };
    let explanations = explain_jobs(client, &query).await?.0;
    let mut seen_hints = HashSet::new();
    let hints = explanations.into_iter().filter_map(|explanation| Some((explanation.job, explanation.detail?)));
    let new_hints = hints.filter(|(_, hint)| seen_hints.insert(hint.clone()));
    Ok(new_hints.map(|(job, hint)| format!("Why job {job} could not run: {hint}")).collect())
}

/// Removes the idle jobs, with each job's `WaitingReason` as its `RemoveReason`.
async fn remove_idle_jobs(client: &Client, submitted: &SubmitResult) -> Result<()> {
    let idle = submitted.select_jobs(Some(selection::build_status_constraint(JobStatus::Idle)));
    while let Some(job) = client.collect_ads(&JobsQuery { selection: idle.clone(), limit: Some(1) }).await?.pop() {
        let same_reason = format!("WaitingReason =?= {}", Expr::from(job.value(&*attr::WAITING_REASON)));
        let selection = submitted
            .select_jobs(Expr::chain(BinaryOp::And, idle.constraint.clone().into_iter().chain([same_reason.parse()?])));
        client
            .call(&JobActionRequest {
                selection,
                action: JobAction::Remove { reason: job.string(&*attr::WAITING_REASON) },
            })
            .await?;
    }
    Ok(())
}

/// Removes the unfinished jobs, waits until their processes have exited, and returns their count.
async fn remove_unfinished_jobs(client: &Client, submitted: &SubmitResult) -> Result<usize> {
    let action = JobAction::Remove { reason: Some("kuntur run was interrupted".to_owned()) };
    let unfinished = format!("JobStatus != {}", JobStatus::Completed as i64).parse()?;
    let removed =
        client.call(&JobActionRequest { selection: submitted.select_jobs(Some(unfinished)), action }).await?.changed;
    // Another Ctrl-C ends the wait.
    pool::listen_for_stop_signal()?
        .run_until_cancelled(wait_for_jobs(client, submitted, PoolKind::Existing))
        .await
        .transpose()?;
    Ok(removed)
}
