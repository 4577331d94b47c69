//! `wait`, which needs only the event log and no pool.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kuntur_client::event_log::{JobTracker, LogReader};
use kuntur_model::event_log::code;
use kuntur_protocol::api::JobSelector;

use super::AlreadyReported;
use crate::condor_args::Dialect;
use crate::output::text;
use crate::selection;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Wait {
    /// The file that the submit file's `log` names
    log: PathBuf,
    /// Only this cluster (12) or job (12.0)
    #[arg(value_parser = parse_cluster_or_job)]
    job: Option<JobSelector>,
    /// Exit with status 1 after this timeout
    #[arg(long = "wait", value_name = "SECONDS")]
    timeout_seconds: Option<u64>,
    /// Return once this many jobs have finished
    #[arg(long = "num", value_name = "N")]
    job_count: Option<usize>,
    /// Print each job event
    #[arg(long = "status")]
    print_events: bool,
    /// Keep waiting while a job is held, as condor_wait always does
    #[arg(long)]
    ignore_holds: bool,
}

fn parse_cluster_or_job(argument: &str) -> Result<JobSelector> {
    let id = selection::parse_selector(argument).ok().filter(|selector| !matches!(selector, JobSelector::Owner(_)));
    id.context("expected a cluster such as 12 or a job such as 12.0")
}

enum Outcome {
    Done(String),
    Failed(String),
}

impl Wait {
    pub fn run(self, dialect: Dialect) -> Result<()> {
        match self.wait_for_outcome(dialect)? {
            Outcome::Done(message) => Ok(writeln!(stdout(), "{message}")?),
            Outcome::Failed(message) => AlreadyReported::unless(false, writeln!(stdout(), "{message}")),
        }
    }

    fn wait_for_outcome(&self, dialect: Dialect) -> Result<Outcome> {
        let mut log = LogReader::open(&self.log).with_context(|| format!("cannot open {}", self.log.display()))?;
        let started = Instant::now();
        let mut jobs = JobTracker::default();
        let bar = if dialect == Dialect::Kuntur && !self.print_events {
            create_progress_bar()?
        } else {
            ProgressBar::hidden()
        };
        loop {
            self.read_new_events(&mut log, &mut jobs)?;
            bar.set_length((jobs.finished_count + jobs.queued.len()) as u64);
            bar.set_position(jobs.finished_count as u64);
            bar.set_message(format!("{} running", jobs.running.len()));
            if let Some(outcome) = self.get_outcome(&jobs, started.elapsed(), dialect)? {
                return Ok(outcome);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn read_new_events(&self, log: &mut LogReader, jobs: &mut JobTracker) -> Result<()> {
        while let Some(entry) = log.next_entry().with_context(|| format!("cannot read {}", self.log.display()))? {
            let selectors = [JobSelector::Job(entry.job), JobSelector::Cluster(entry.job.cluster)];
            if self.job.as_ref().is_some_and(|selector| !selectors.contains(selector)) {
                continue;
            }
            jobs.record_entry(&entry);
            if let Some(description) = describe_event(entry.code).filter(|_| self.print_events) {
                writeln!(stdout(), "{} {description}", entry.job)?;
            }
        }
        Ok(())
    }

    /// Returns `None` if the wait should continue.
    fn get_outcome(&self, jobs: &JobTracker, elapsed: Duration, dialect: Dialect) -> Result<Option<Outcome>> {
        let held = jobs.held.first_key_value().filter(|_| dialect == Dialect::Kuntur && !self.ignore_holds);
        Ok(Some(match (self.job_count, held) {
            (Some(count), _) if jobs.finished_count >= count => {
                Outcome::Done(format!("{} done.", text::format_job_count(count)))
            }
            (None, _) if jobs.queued.is_empty() => {
                let such = if self.job.is_some() { "such " } else { "" };
                ensure!(jobs.finished_count > 0, "{} mentions no {such}job", self.log.display());
                Outcome::Done("All jobs done.".into())
            }
            (_, Some((job, reason))) => Outcome::Failed(format!(
                "{} is held: {}",
                text::format_job_group(*job, jobs.held.len()),
                text::escape_control_characters(reason)
            )),
            _ if self.timeout_seconds.is_some_and(|seconds| elapsed.as_secs() >= seconds) => {
                Outcome::Failed("Time expired.".into())
            }
            _ => return Ok(None),
        }))
    }
}

/// The bar is drawn only on a terminal.
fn create_progress_bar() -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:24.green} {pos}/{len} ended, {wide_msg}")?;
    Ok(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
}

fn describe_event(event: u16) -> Option<&'static str> {
    Some(match event {
        code::SUBMITTED => "submitted",
        code::EXECUTING => "executing",
        code::EVICTED => "evicted",
        code::TERMINATED => "completed",
        code::ABORTED => "aborted",
        code::SUSPENDED => "suspended",
        code::UNSUSPENDED => "unsuspended",
        code::HELD => "held",
        code::RELEASED => "released",
        _ => return None,
    })
}
