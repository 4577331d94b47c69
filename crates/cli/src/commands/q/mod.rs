//! `q`.

mod batches;
mod dag_tree;
mod listing;
mod totals;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use kuntur_classad::{Ad, BinaryOp, Expr};
use kuntur_client::Client;
use kuntur_model::JobStatus;
use kuntur_protocol::api::{JobGroupsQuery, JobSelection, JobSelector, JobsQuery};

use self::batches::BatchView;
use self::dag_tree::{DagTreeView, include_node_jobs};
use self::listing::{Columns, JobListView};
pub use self::totals::StatusCounts;
use self::totals::Totals;
use super::{create_client, why};
use crate::ad_files::{self, UserLog};
use crate::condor_args::Dialect;
use crate::output::{LAYOUT, Output, View};
use crate::selection;

#[derive(Args)]
pub struct Q {
    /// Clusters (12), jobs (12.0) or users; by default, your own jobs
    #[arg(value_parser = selection::parse_selector)]
    jobs: Vec<JobSelector>,
    /// All users' jobs
    #[arg(long)]
    allusers: bool,
    /// The jobs that this user owns or is charged for, with or without the pool's domain
    #[arg(long, value_name = "USER")]
    submitter: Option<String>,
    /// The jobs of every schedd
    #[arg(long, short)]
    global: bool,
    /// Read the jobs from what `q -long` or `-json` printed; needs no pool
    #[arg(long, value_name = "FILE", conflicts_with_all = ["userlog", "global", "analyze", "better_analyze"])]
    jobads: Option<PathBuf>,
    /// Read the jobs from an event log; needs no pool
    #[arg(long, value_name = "FILE", conflicts_with_all = ["global", "analyze", "better_analyze"])]
    userlog: Option<PathBuf>,
    /// A row for each batch, which is the default except with -hold, -run and -idle
    #[arg(long, overrides_with = "nobatch")]
    batch: bool,
    /// A row for each job. PRI is its job priority: higher runs first among one user's jobs
    #[arg(long)]
    nobatch: bool,
    /// Also select the node jobs of the DAG jobs that are named; with -nobatch, list them under their DAG job
    #[arg(long)]
    dag: bool,
    /// Only held jobs, with the reasons
    #[arg(long, alias = "held", group = "state")]
    hold: bool,
    /// Only running and suspended jobs, with their slots
    #[arg(long, short, group = "state")]
    run: bool,
    /// Only idle jobs
    #[arg(long, group = "state")]
    idle: bool,
    /// Only the totals
    #[arg(long, conflicts_with = LAYOUT)]
    totals: bool,
    /// Explain the jobs, as `why` does
    #[arg(long, conflicts_with_all = [LAYOUT, "totals"])]
    better_analyze: bool,
    /// The same as -better-analyze
    #[arg(long, conflicts_with_all = [LAYOUT, "totals"])]
    analyze: bool,
    #[command(flatten)]
    output: Output,
}

impl Q {
    pub async fn run(self, dialect: Dialect) -> Result<()> {
        let statuses = self.get_status_filter().into_iter().chain(self.run.then_some(JobStatus::Suspended));
        let state = Expr::chain(BinaryOp::Or, statuses.map(selection::build_status_constraint));
        let submitter = self.submitter.as_deref().map(build_submitter_constraint).transpose()?;
        let constraint =
            self.output.build_constraint(Expr::chain(BinaryOp::And, state.into_iter().chain(submitter)))?;
        if let Some(mut jobs) = self.read_job_file()? {
            jobs.retain(|job| selection::matches_selectors(&self.jobs, job));
            return self.output.print_filtered(&jobs, constraint, self.create_view(dialect, false)?);
        }
        let client = create_client()?;
        let mut selectors = self.jobs.clone();
        if selectors.is_empty() && !self.allusers && self.submitter.is_none() {
            selectors.push(JobSelector::Owner(client.get_user_name()));
        }
        let mut selection = JobSelection { selectors, constraint };
        if self.dag {
            selection = include_node_jobs(selection)?;
        }
        let query = JobsQuery { selection, limit: self.output.get_read_limit() };
        if !self.global {
            return self.print_jobs(&[&client], &query, dialect).await;
        }
        let schedds = client.connect_all_schedds().await?;
        if schedds.len() == 1 || !self.output.is_table() {
            let clients: Vec<_> = schedds.iter().map(|(_, client)| client).collect();
            return self.print_jobs(&clients, &query, dialect).await;
        }
        // Job ids are unique only within one schedd, so each schedd gets its own table.
        for (name, client) in &schedds {
            writeln!(io::stdout(), "\n-- Schedd: {name}")?;
            self.print_jobs(&[client], &query, dialect).await?;
        }
        Ok(())
    }

    fn read_job_file(&self) -> Result<Option<Vec<Ad>>> {
        match (&self.jobads, &self.userlog) {
            (Some(path), _) => Ok(Some(ad_files::read_newest_first(path)?)),
            (_, Some(path)) => Ok(Some(UserLog::read(path)?.jobs.into_values().collect())),
            _ => Ok(None),
        }
    }

    async fn print_jobs(&self, schedds: &[&Client], query: &JobsQuery, dialect: Dialect) -> Result<()> {
        if self.analyze || self.better_analyze {
            for schedd in schedds {
                why::analyze(schedd, query).await?;
            }
            return Ok(());
        }
        let is_summary = self.output.is_table() && (self.totals || self.shows_batches());
        let is_grouped = is_summary && query.selection.constraint.is_none() && query.limit.is_none();
        let view = self.create_view(dialect, is_grouped)?;
        if !is_grouped {
            return self.output.print_queries(schedds, query, view).await;
        }
        let groups_query = JobGroupsQuery { selectors: query.selection.selectors.clone(), by_cluster: !self.totals };
        self.output.print_queries(schedds, &groups_query, view).await
    }

    fn shows_batches(&self) -> bool {
        self.batch || (self.get_status_filter().is_none() && !self.nobatch)
    }

    fn get_status_filter(&self) -> Option<JobStatus> {
        let flags = [(self.hold, JobStatus::Held), (self.run, JobStatus::Running), (self.idle, JobStatus::Idle)];
        flags.into_iter().find_map(|(is_set, status)| is_set.then_some(status))
    }

    fn create_view(&self, dialect: Dialect, is_grouped: bool) -> Result<Box<dyn View>> {
        let view = self.output.create_view(dialect, || self.create_table(dialect, is_grouped))?;
        Ok(self.output.add_summary(view, || Box::new(Totals::new(dialect, is_grouped))))
    }

    fn create_table(&self, dialect: Dialect, is_grouped: bool) -> Box<dyn View> {
        let totals = Totals::new(dialect, is_grouped);
        let columns = match self.get_status_filter() {
            _ if self.totals => return Box::new(totals),
            _ if self.shows_batches() => return Box::new(BatchView::new(self.has_complete_clusters(), totals)),
            Some(JobStatus::Held) => Columns::Held,
            Some(JobStatus::Running) => Columns::Running,
            _ if dialect == Dialect::Kuntur => Columns::WithReasons,
            _ => Columns::Standard,
        };
        match self.dag {
            true => Box::new(DagTreeView::new(Box::new(JobListView::new(columns, "OWNER/NODENAME", totals)))),
            false => Box::new(JobListView::new(columns, "OWNER", totals)),
        }
    }

    fn has_complete_clusters(&self) -> bool {
        let selects_single_job = self.jobs.iter().any(|selector| matches!(selector, JobSelector::Job(_)));
        !selects_single_job
            && self.get_status_filter().is_none()
            && !self.output.constraint.is_given()
            && self.output.limit.is_none()
    }
}

fn build_submitter_constraint(name: &str) -> Result<Expr> {
    let group_in_domain = r#"strcat(AccountingGroup ?: Owner, "@", splitUserName(User)[1])"#;
    let clauses =
        ["Owner", "User", "AccountingGroup", group_in_domain].map(|expr| format!("{expr} =?= {}", Expr::from(name)));
    selection::parse_expression(&clauses.join(" || "))
}
