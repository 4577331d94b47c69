//! `rm`, `hold`, `release`, `vacate_job`, `suspend`, `continue` and `prio`.

use std::io::{Write, stdout};

use anyhow::{Context, Result, bail};
use clap::Args;
use kuntur_protocol::api::{
    JobAction, JobActionPerSelector, JobActionRequest, JobActionResponse, JobSelection, JobSelector,
};

use super::{AlreadyReported, create_client};
use crate::condor_args::Dialect;
use crate::output::{print_notice, text};
use crate::selection::{self, Constraint};

/// Keeps a request below `DEFAULT_MAX_BODY_BYTES`.
const MAX_SELECTORS_PER_REQUEST: usize = 65_536;

#[derive(Args)]
pub struct Targets {
    /// Clusters (12), jobs (12.0) or users
    #[arg(value_parser = selection::parse_selector)]
    jobs: Vec<JobSelector>,
    /// Every job in the queue
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    constraint: Constraint,
}

impl Targets {
    pub async fn run(self, action: JobAction, past_tense: &str) -> Result<()> {
        let selection = selection::build_selection(self.jobs, &self.constraint, self.all)?;
        print_results(&apply_action_per_selector(selection, action).await?, |target, response| {
            Some(match target.selectors.first() {
                Some(JobSelector::Job(id)) => format!("Job {id} {past_tense}"),
                _ if response.skipped.is_empty() => {
                    format!("{} have been {past_tense}", selection::describe(target).replacen("all", "All", 1))
                }
                _ => format!("{} {past_tense}", text::format_job_count(response.changed)),
            })
        })
    }
}

#[derive(Args)]
pub struct TargetsWithReason {
    #[command(flatten)]
    targets: Targets,
    /// The reason to record in the job's ad and event log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl TargetsWithReason {
    pub async fn run(self, action: impl FnOnce(Option<String>) -> JobAction, past_tense: &str) -> Result<()> {
        self.targets.run(action(self.reason), past_tense).await
    }
}

#[derive(Args)]
pub struct Hold {
    #[command(flatten)]
    targets: TargetsWithReason,
    /// The jobs' HoldReasonSubCode
    #[arg(long, value_name = "N", default_value_t = 0)]
    subcode: i32,
}

impl Hold {
    pub async fn run(self) -> Result<()> {
        self.targets.run(|reason| JobAction::Hold { reason, subcode: self.subcode }, "held").await
    }
}

#[derive(Args)]
pub struct Remove {
    #[command(flatten)]
    targets: TargetsWithReason,
    /// Also remove the jobs that `leave_in_queue` keeps in the queue, and kill running jobs immediately
    #[arg(long = "forcex", short, conflicts_with = "reason")]
    force: bool,
}

impl Remove {
    pub async fn run(self) -> Result<()> {
        if self.force {
            return self.targets.targets.run(JobAction::ForceRemove, "removed").await;
        }
        self.targets.run(|reason| JobAction::Remove { reason }, "marked for removal").await
    }
}

#[derive(Args)]
pub struct VacateJob {
    #[command(flatten)]
    targets: Targets,
    /// Kill the jobs immediately, with no soft-kill signal
    #[arg(long)]
    fast: bool,
}

impl VacateJob {
    pub async fn run(self) -> Result<()> {
        self.targets
            .run(JobAction::Vacate { fast: self.fast }, if self.fast { "fast-vacated" } else { "vacated" })
            .await
    }
}

#[derive(Args)]
pub struct Prio {
    /// `+N` to run sooner or `-N` to run later, and then clusters (12), jobs (12.0) or users
    #[arg(value_name = "+N|-N|JOBS")]
    arguments: Vec<String>,
    /// Set the priority to any 32-bit integer; higher runs first
    #[arg(long, short, value_name = "N")]
    priority: Option<i32>,
    /// Every job in the queue
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    constraint: Constraint,
}

impl Prio {
    pub async fn run(self, dialect: Dialect) -> Result<()> {
        let (deltas, jobs): (Vec<_>, Vec<_>) =
            self.arguments.iter().partition(|argument| argument.starts_with(['+', '-']));
        let (action, change) = match (self.priority, deltas.as_slice()) {
            (Some(priority), []) => (JobAction::SetPriority(priority), format!("set to {priority}")),
            (None, [delta]) => {
                let amount = delta.parse().with_context(|| format!("{delta:?} is not a change such as +5 or -5"))?;
                (JobAction::ShiftPriority(amount), format!("changed by {delta}"))
            }
            _ => bail!("give one of -p N, +N and -N; a higher priority runs first"),
        };
        let selectors = jobs.into_iter().map(|argument| selection::parse_selector(argument)).collect::<Result<_>>()?;
        let selection = selection::build_selection(selectors, &self.constraint, self.all)?;
        print_results(&apply_action_per_selector(selection, action).await?, |_, response| {
            let jobs = text::format_job_count(response.changed);
            (dialect == Dialect::Kuntur).then(|| format!("Priority of {jobs} {change} (higher runs first)"))
        })
    }
}

/// The jobs that an action was applied to, and the schedd's response.
type ActionResult = (JobSelection, JobActionResponse);

pub async fn apply_action(selection: JobSelection, action: JobAction) -> Result<ActionResult> {
    let request = JobActionRequest { selection, action };
    let response = create_client()?.call(&request).await?;
    Ok((request.selection, response))
}

/// Returns a result for each selector, or a single result if there is no selector.
async fn apply_action_per_selector(selection: JobSelection, action: JobAction) -> Result<Vec<ActionResult>> {
    if selection.selectors.len() <= 1 {
        return Ok(vec![apply_action(selection, action).await?]);
    }
    let client = create_client()?;
    let select = |selectors| JobSelection { selectors, constraint: selection.constraint.clone() };
    let mut results = Vec::new();
    for selectors in selection.selectors.chunks(MAX_SELECTORS_PER_REQUEST) {
        let request = JobActionRequest { selection: select(selectors.to_vec()), action: action.clone() };
        let responses = client.call(&JobActionPerSelector(request)).await?;
        results.extend(selectors.iter().map(|selector| select(vec![selector.clone()])).zip(responses));
    }
    Ok(results)
}

/// Fails if any of `results` changed no job, except for `-all` on an empty queue.
pub fn print_results(
    results: &[ActionResult],
    format_confirmation: impl Fn(&JobSelection, &JobActionResponse) -> Option<String>,
) -> Result<()> {
    let mut confirmations = String::new();
    let mut succeeded = true;
    for (target, response) in results {
        for (reason, count) in &response.skipped {
            print_notice(format_args!(
                "{}: {} skipped: {reason}",
                selection::describe(target),
                text::format_job_count(*count)
            ));
        }
        for warning in &response.warnings {
            print_notice(format_args!("warning: {warning}"));
        }
        if response.changed > 0 {
            confirmations.extend(format_confirmation(target, response).map(|line| line + "\n"));
            continue;
        }
        if response.skipped.is_empty() {
            print_notice(describe_empty_selection(target));
        }
        succeeded &= target.selectors.is_empty() && target.constraint.is_none();
    }
    // Written last, so that a closed pipe cannot stop the loop before all notices are printed.
    AlreadyReported::unless(succeeded, stdout().write_all(confirmations.as_bytes()))
}

fn describe_empty_selection(target: &JobSelection) -> String {
    match target.constraint.as_ref().filter(|_| !target.selectors.is_empty()) {
        Some(constraint) => {
            let jobs = selection::describe(&JobSelection { selectors: target.selectors.clone(), constraint: None });
            format!("{jobs}: no match for the constraint {constraint}")
        }
        None => format!("{}: not found in the queue", selection::describe(target)),
    }
}
