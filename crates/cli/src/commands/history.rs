//! `history`.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use kuntur_classad::{Ad, BinaryOp, Context, Expr};
use kuntur_protocol::api::{self, JobSelection, JobSelector};

use super::create_client;
use crate::ad_files::{self, UserLog};
use crate::condor_args::Dialect;
use crate::output::Align::{Left, Right};
use crate::output::{Job, Output, Table, View};
use crate::selection;

#[derive(Args)]
#[command(mut_arg("limit", |limit| limit.visible_alias("match")))]
pub struct History {
    /// Clusters (12), jobs (12.0) or users
    #[arg(value_parser = selection::parse_selector)]
    jobs: Vec<JobSelector>,
    /// Only the jobs that left the queue after this job or cluster, or after the last job for which this expression is
    /// true
    #[arg(long, value_name = "JOB|EXPR", value_parser = parse_since)]
    since: Option<Expr>,
    /// Stop at the first job that completed at or before this Unix time, which may be an expression
    #[arg(long = "completedsince", value_name = "TIME", value_parser = parse_completed_since)]
    completed_since: Option<Expr>,
    /// Read at most this many jobs, whether they match or not
    #[arg(long = "scanlimit", value_name = "N")]
    scan_limit: Option<usize>,
    /// Oldest first; -limit then keeps the oldest jobs
    #[arg(long, overrides_with = "backwards")]
    forwards: bool,
    /// Newest first, which is the default
    #[arg(long)]
    backwards: bool,
    /// Read HTCondor's history file, or what `history -long` or `-json` printed; needs no pool
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    /// List all the jobs of an event log, by id; needs no pool
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    userlog: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

fn parse_since(argument: &str) -> Result<Expr> {
    selection::parse_expression(&match selection::parse_selector(argument) {
        Ok(JobSelector::Cluster(cluster)) => format!("ClusterId == {cluster}"),
        Ok(JobSelector::Job(job)) => format!("ClusterId == {} && ProcId == {}", job.cluster, job.proc),
        _ => argument.to_owned(),
    })
}

fn parse_completed_since(argument: &str) -> Result<Expr> {
    let time = selection::parse_expression(argument)?;
    ensure!(
        Context::new(&Ad::new()).evaluate(&time).as_number().is_some()
            && argument.parse::<jiff::civil::Date>().is_err(),
        "expected a Unix time, such as $(date -d yesterday +%s)"
    );
    selection::parse_expression(&format!("CompletionDate > 0 && CompletionDate <= ({time})"))
}

impl History {
    pub async fn run(self, dialect: Dialect) -> Result<()> {
        let constraint = self.output.build_constraint(None)?;
        let view = self.output.create_view(dialect, || Box::new(HistoryView::new()))?;
        let reads_file = self.file.is_some() || self.userlog.is_some();
        if reads_file || self.forwards || self.scan_limit.is_some() || self.build_stop_condition().is_some() {
            return self.filter_locally(constraint, view).await;
        }
        let query = api::HistoryQuery {
            selection: JobSelection { selectors: self.jobs, constraint },
            limit: self.output.get_read_limit(),
        };
        self.output.print_queries(&[&create_client()?], &query, view).await
    }

    fn build_stop_condition(&self) -> Option<Expr> {
        Expr::chain(BinaryOp::Or, self.since.iter().chain(&self.completed_since).cloned())
    }

    /// Filters in the client, because the job that `-since` stops at need not match the selection.
    async fn filter_locally(&self, constraint: Option<Expr>, mut view: Box<dyn View>) -> Result<()> {
        let stop_condition = self.build_stop_condition();
        let is_reversed = self.forwards || (self.userlog.is_some() && !self.backwards);
        let limit = self.output.get_read_limit().unwrap_or(usize::MAX);
        let mut remaining = limit;
        let mut unscanned = 0..self.scan_limit.unwrap_or(usize::MAX);
        let mut buffered_jobs = VecDeque::new();
        let visit = |job: Ad| {
            let is_true = |expr: &Expr| Context::new(&job).evaluate(expr).holds();
            if remaining == 0 || unscanned.next().is_none() || stop_condition.as_ref().is_some_and(is_true) {
                return Err(anyhow::Error::msg(StopScan));
            }
            if !selection::matches_selectors(&self.jobs, &job) || !constraint.as_ref().is_none_or(is_true) {
                return Ok(());
            }
            if is_reversed {
                buffered_jobs.push_front(job);
                buffered_jobs.truncate(limit);
                return Ok(());
            }
            remaining -= 1;
            view.add(&job)
        };
        let result = match (&self.file, &self.userlog) {
            (Some(path), _) => ad_files::read_newest_first(path)?.into_iter().try_for_each(visit),
            (_, Some(path)) => UserLog::read(path)?.jobs.into_values().rev().try_for_each(visit),
            _ => create_client()?.query(&self.build_candidate_query(constraint.clone()), visit).await,
        };
        result.or_else(|error| if error.is::<StopScan>() { Ok(()) } else { Err(error) })?;
        for job in &buffered_jobs {
            view.add(job)?;
        }
        view.finish()
    }

    /// Returns a query for the jobs that are selected or that can end the scan.
    fn build_candidate_query(&self, constraint: Option<Expr>) -> api::HistoryQuery {
        let selection = match self.build_stop_condition() {
            _ if self.scan_limit.is_some() => JobSelection::default(),
            Some(stop_condition) => JobSelection {
                selectors: Vec::new(),
                constraint: constraint.and_then(|constraint| Expr::chain(BinaryOp::Or, [stop_condition, constraint])),
            },
            None => JobSelection { selectors: self.jobs.clone(), constraint },
        };
        api::HistoryQuery { selection, limit: self.scan_limit }
    }
}

/// Ends a scan early.
#[derive(Debug)]
struct StopScan;

impl fmt::Display for StopScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the scan stopped early")
    }
}

struct HistoryView(Table);

impl HistoryView {
    fn new() -> HistoryView {
        let leading_columns = [(" ID", Left), ("OWNER", Left), ("SUBMITTED", Right), ("RUN_TIME", Right)];
        HistoryView(Table::new(leading_columns.into_iter().chain([("ST", Left), ("COMPLETED", Right), ("CMD", Left)])))
    }
}

impl View for HistoryView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        let job = Job(ad);
        let id = job.id();
        let status = job.status_letter();
        Ok(self.0.add_row(&[
            &id,
            &job.owner(),
            &job.submitted(),
            &job.run_time(),
            &status,
            &job.completed(),
            &job.full_command(),
        ])?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.0.finish()?.flush()?)
    }
}
