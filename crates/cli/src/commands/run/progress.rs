//! Shows a progress bar and pending reasons while `run` waits for its jobs.

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kuntur_client::Client;
use kuntur_client::submit::SubmitResult;
use kuntur_client::watch::{UnschedulableJobs, wait_for_cluster};
use kuntur_model::PendingReason;
use kuntur_protocol::api::ClusterProgress;

use crate::output::{print_notice, text};

/// The pool that the jobs are in.
#[derive(Clone, Copy, PartialEq)]
pub enum PoolKind {
    /// A pool that was already running, and that more machines may join.
    Existing,
    /// A pool of only this machine, so a job that does not match this machine will never run.
    Temporary,
}

/// Returns the number of jobs that are left idle. The clusters run concurrently, and their progress is shown in order.
pub async fn wait_for_jobs(client: &Client, submitted: &SubmitResult, pool_kind: PoolKind) -> Result<u32> {
    let unschedulable_jobs = match pool_kind {
        PoolKind::Existing => UnschedulableJobs::Wait,
        PoolKind::Temporary => UnschedulableJobs::Ignore,
    };
    let mut idle_count = 0;
    for cluster in submitted.clusters.keys() {
        let mut display = ProgressDisplay::new()?;
        match wait_for_cluster(client, *cluster, unschedulable_jobs, |progress| display.update(progress)).await {
            Ok(progress) => idle_count += progress.idle,
            Err(error) if pool_kind == PoolKind::Temporary => return Err(error.into()),
            Err(_) => bail!(
                "the pool stopped responding; the unfinished jobs of {} are still queued, and run when it is back",
                submitted.describe_clusters()
            ),
        }
    }
    Ok(idle_count)
}

struct ProgressDisplay {
    bar: ProgressBar,
    reported_reasons: Vec<PendingReason>,
}

impl ProgressDisplay {
    fn new() -> Result<ProgressDisplay> {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} ended, {wide_msg}")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(ProgressDisplay { bar, reported_reasons: Vec::new() })
    }

    fn update(&mut self, progress: &ClusterProgress) {
        let ClusterProgress { idle, running, suspended, held, ended, .. } = *progress;
        self.bar.set_length(u64::from(idle + running + suspended + held + ended));
        self.bar.set_position(ended.into());
        self.bar.set_message(format!("{running} running, {suspended} suspended, {idle} idle, {held} held"));
        if let Some(reason) = &progress.pending_reason
            && !self.reported_reasons.contains(reason)
        {
            let message = format!("The next job waits: {reason}.");
            self.bar.suspend(|| print_notice(text::escape_control_characters(&message)));
            self.reported_reasons.push(reason.clone());
        }
    }
}
