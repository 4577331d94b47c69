//! Checks that at least one queued job can run.

use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_client::{Client, PoolDir};
use kuntur_model::{Clock, JobStatus, Refusal, attr, runs_on_schedd_host};
use kuntur_protocol::api::JobGroupsQuery;

use super::daemons::diagnose_call_error;
use super::{CheckFailure, CheckResult};
use crate::output::Job;

/// An idle job whose `WaitingCode` is in `STARTING_CODES` counts as starting for this long.
const GRACE_PERIOD_SECONDS: i64 = 30;
const STARTING_CODES: [&str; 3] = ["new", "matched", "gathering"];
/// The `WaitingCode` values that do not clear when other jobs finish.
const UNSCHEDULABLE_CODES: [&str; 10] = [
    "excluded",
    "user-disabled",
    "no-match",
    "not-admitted",
    "out-of-service",
    "too-large",
    "gang-too-large",
    "refused",
    "costly",
    "malformed",
];

/// The jobs that are idle or held for one reason.
struct BlockedJobs {
    job_count: usize,
    /// The ad of their first group, and its schedd.
    first_group: Ad,
    schedd: String,
}

#[derive(Default)]
struct JobsByReason(BTreeMap<String, BlockedJobs>);

impl JobsByReason {
    fn add(&mut self, reason: String, group: &Ad, schedd: &str) {
        let create_entry = || BlockedJobs { job_count: 0, first_group: group.clone(), schedd: schedd.to_owned() };
        self.0.entry(reason).or_insert_with(create_entry).job_count += Job(group).group_size();
    }

    fn total(&self) -> usize {
        self.0.values().map(|jobs| jobs.job_count).sum()
    }

    /// Returns a problem such as `job 3.0 (and 2 more) waits: ...`, with the fix that `suggest` gives for the first
    /// group and the arguments that select its first job.
    fn describe_most_common(
        &self,
        verb: &str,
        has_many_schedds: bool,
        suggest: fn(&Ad, &str) -> String,
    ) -> Option<CheckFailure> {
        let (reason, BlockedJobs { job_count, first_group, schedd }) =
            self.0.iter().rev().max_by_key(|(_, jobs)| jobs.job_count)?;
        let job = Job(first_group).id();
        let others = if *job_count > 1 { format!(" (and {} more)", job_count - 1) } else { String::new() };
        let job_arguments = if has_many_schedds { format!("-name {schedd} {job}") } else { job.to_string() };
        Some(CheckFailure::new(format!("job {job}{others} {verb}: {reason}"), suggest(first_group, &job_arguments)))
    }
}

#[derive(Default)]
struct QueueSummary {
    running: usize,
    starting: usize,
    waiting: JobsByReason,
    /// The waiting jobs whose code is in `UNSCHEDULABLE_CODES`.
    unschedulable: JobsByReason,
    held: JobsByReason,
}

impl QueueSummary {
    fn add(&mut self, group: &Ad, schedd: &str, now: i64) {
        let job = Job(group);
        let code = job.waiting_code().unwrap_or_default();
        let is_recent = job.status_entry_time().is_some_and(|since| now - since < GRACE_PERIOD_SECONDS);
        match JobStatus::from_ad(group) {
            Some(JobStatus::Held) => self.held.add(job.hold_reason(), group, schedd),
            // Local universe jobs use no slot, so they do not show whether the pool works.
            _ if runs_on_schedd_host(group) => {}
            Some(JobStatus::Running | JobStatus::Suspended) => self.running += job.group_size(),
            Some(JobStatus::Idle) if is_recent && STARTING_CODES.contains(&&*code) => self.starting += job.group_size(),
            Some(JobStatus::Idle) => {
                let reason = group.string(&*attr::WAITING_REASON).unwrap_or_default();
                if UNSCHEDULABLE_CODES.contains(&&*code) {
                    self.unschedulable.add(reason.clone(), group, schedd);
                }
                self.waiting.add(reason, group, schedd);
            }
            _ => {}
        }
    }
}

/// `is_busy` is true if the machine check found a claimed slot. Short jobs may never appear as running in the queue.
pub async fn check_jobs(
    dir: &PoolDir,
    schedds: &[(String, Client)],
    is_busy: bool,
    notes: &mut Vec<CheckFailure>,
) -> CheckResult {
    let mut summary = QueueSummary::default();
    let now = Clock::unix();
    for (name, schedd) in schedds {
        let add_group = |group: Ad| summary.add(&group, name, now);
        let result = schedd.for_each_ad(&JobGroupsQuery::default(), add_group).await;
        result.map_err(|error| diagnose_call_error(dir, Some(name), error))?;
    }
    let QueueSummary { running, starting, waiting, unschedulable, held } = summary;
    let counts = format!("{running} running, {} idle, {} held", starting + waiting.total(), held.total());
    let has_many_schedds = schedds.len() > 1;
    let held = held.describe_most_common("is held", has_many_schedds, |_, job| {
        format!("fix the cause, and run `kuntur release {job}`")
    });
    if running + starting > 0 || (is_busy && waiting.total() > 0) {
        notes
            .extend(unschedulable.describe_most_common("waits", has_many_schedds, suggest_fix).into_iter().chain(held));
        return Ok(counts);
    }
    let (state, CheckFailure { problem, fix }) =
        match (waiting.describe_most_common("waits", has_many_schedds, suggest_fix), held) {
            (Some(waiting), _) => ("no job runs", waiting),
            (None, Some(held)) => ("every job is held", held),
            (None, None) => return Ok("none needs a slot; `kuntur submit FILE` queues some".into()),
        };
    Err(CheckFailure::new(format!("{state} ({counts}); {problem}"), fix))
}

fn suggest_fix(group: &Ad, job: &str) -> String {
    let why_command = format!("`kuntur why {job}`");
    let waiting_code = Job(group).waiting_code().unwrap_or_default();
    match (&*waiting_code, group.string(JobGroupsQuery::REFUSAL_CODE).as_deref()) {
        ("no-match", _) => {
            format!(
                "request what a machine has, with `kuntur qedit {job} NAME VALUE`; {why_command} shows what is missing"
            )
        }
        ("not-admitted", _) => {
            format!(
                "change the machines' START and run `kuntur reconfig`, or change the job; {why_command} shows which clause fails"
            )
        }
        ("too-large", _) => {
            "raise that limit, and run `kuntur reconfig`; for a ceiling, run `kuntur userprio -setceiling USER CORES`"
                .into()
        }
        ("user-disabled", _) => format!("have an administrator run `kuntur qusers -enable {}`", Job(group).owner()),
        ("out-of-service", _) => "find them in `kuntur status`, and run `kuntur drain -cancel MACHINE`".into(),
        ("refused", Some(Refusal::WOULD_PREEMPT_CODE)) => {
            "change PREEMPT on that machine, and run `kuntur reconfig`".into()
        }
        ("refused", Some(Refusal::SCHEDD_UNREACHABLE_CODE)) | ("matched", _) => {
            "check that the workers can connect to the schedd's port and NETWORK_HOSTNAME; a startd's log has the cause"
                .into()
        }
        _ => format!("{why_command} explains the reason"),
    }
}
