//! `watch_q`: shows the progress of jobs until a condition holds.

mod clusters;
mod report;

use std::io::{IsTerminal, Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};

use self::clusters::{ClusterTracker, JobCounts};
use self::report::ReportOptions;
use crate::output::print_notice;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(Args)]
pub struct WatchQ {
    #[command(flatten)]
    selection: Selection,
    /// Exit once all, any or none of the jobs are active, done, idle or held, as in `any,held,1`; may be repeated
    #[arg(long = "exit", value_name = "GROUPER,STATE[,STATUS]", value_parser = ExitCondition::parse)]
    exit_conditions: Vec<ExitCondition>,
    /// Redraw the screen, which is the default on a terminal
    #[arg(long, overrides_with = "no_refresh")]
    refresh: bool,
    /// Append each report to the output
    #[arg(long)]
    no_refresh: bool,
    #[command(flatten)]
    report: ReportOptions,
}

// By default, the caller's jobs. Clap would show a doc comment as the command's summary.
#[derive(Args)]
struct Selection {
    /// The jobs of these users
    #[arg(long, num_args = 1.., value_name = "USER")]
    users: Vec<String>,
    /// The jobs of these clusters
    #[arg(long, num_args = 1.., value_name = "CLUSTER")]
    clusters: Vec<u32>,
    /// The jobs of this cluster and all later ones
    #[arg(long = "larger-than", value_name = "CLUSTER")]
    min_cluster: Option<u32>,
    /// The jobs with these batch names
    #[arg(long, num_args = 1.., value_name = "NAME")]
    batches: Vec<String>,
    /// The jobs in these event logs; needs no pool
    #[arg(long, num_args = 1.., value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What each row counts
    #[arg(long = "groupby", value_name = "KEY", default_value = "batch")]
    group_key: GroupKey,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum GroupKey {
    Batch,
    Log,
    Cluster,
}

#[derive(Clone)]
struct ExitCondition {
    description: String,
    /// Takes the number of jobs in the state, and the number of all jobs.
    quantifier: fn(usize, usize) -> bool,
    count_jobs: fn(&JobCounts) -> usize,
    exit_status: u8,
}

impl ExitCondition {
    fn parse(argument: &str) -> Result<ExitCondition> {
        let argument = argument.to_ascii_lowercase();
        let (grouper, state, status) = match argument.split(',').map(str::trim).collect::<Vec<_>>()[..] {
            [grouper, state] => (grouper, state, "0"),
            [grouper, state, status] => (grouper, state, status),
            _ => bail!("expected GROUPER,STATE or GROUPER,STATE,STATUS, as in all,done"),
        };
        Ok(ExitCondition {
            description: format!("{grouper} {state}"),
            quantifier: match grouper {
                "all" => |count, total| count == total,
                "any" => |count, _| count > 0,
                "none" => |count, _| count == 0,
                _ => bail!("GROUPER must be all, any or none, not {grouper:?}"),
            },
            count_jobs: match state {
                "active" => JobCounts::count_active,
                "done" => |counts| counts.done,
                "idle" => |counts| counts.idle,
                "held" => |counts| counts.held,
                _ => bail!("STATE must be active, done, idle or held, not {state:?}"),
            },
            exit_status: status.parse().ok().with_context(|| format!("STATUS must be 0 to 255, not {status:?}"))?,
        })
    }

    fn is_met(&self, counts: &JobCounts) -> bool {
        (self.quantifier)((self.count_jobs)(counts), counts.count_all())
    }
}

impl WatchQ {
    pub async fn run(self) -> Result<()> {
        let refreshes = self.refresh || (!self.no_refresh && stdout().is_terminal());
        let mut tracker = ClusterTracker::new(self.selection).await?;
        loop {
            let rows = tracker.list_rows();
            let mut total = JobCounts::default();
            for row in rows.values() {
                total += row.counts;
            }
            if total.count_all() == 0 {
                print_notice("warning: no jobs found");
                return Ok(());
            }
            if refreshes {
                write!(stdout(), "{CLEAR_SCREEN}")?;
            }
            self.report.print_report(tracker.get_heading(), &rows, &total)?;
            if let Some(condition) = self.exit_conditions.iter().find(|condition| condition.is_met(&total)) {
                let ExitCondition { description, exit_status, .. } = condition;
                _ = writeln!(stdout(), "Exiting with code {exit_status} because of condition \"{description}\"");
                std::process::exit((*exit_status).into());
            }
            if !refreshes {
                writeln!(stdout(), "...")?;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            tracker.update().await?;
        }
    }
}
