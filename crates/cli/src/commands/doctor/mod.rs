//! `doctor`: checks each component that a job depends on, in order, and stops at the first failure.

mod daemons;
mod jobs;
mod machines;

use std::io::Write;

use anyhow::Result;
use clap::Args;
use kuntur_client::{Client, PoolDir};
use serde::Serialize;

use super::AlreadyReported;
use crate::output::{buffered_stdout, text};

#[derive(Args)]
#[command(after_help = "It changes nothing, and exits with status 1 if a check fails.")]
pub struct Doctor {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// `Ok` holds the description of a check that passed.
type CheckResult = Result<String, CheckFailure>;

#[derive(Serialize)]
struct CheckFailure {
    problem: String,
    fix: String,
}

impl CheckFailure {
    fn new(problem: impl Into<String>, fix: impl Into<String>) -> CheckFailure {
        CheckFailure { problem: problem.into(), fix: fix.into() }
    }
}

#[derive(Default, Serialize)]
struct Report {
    steps: Vec<CheckRecord>,
    /// Problems that keep some machines or jobs idle, although the pool works.
    notes: Vec<CheckFailure>,
}

#[derive(Serialize)]
struct CheckRecord {
    step: &'static str,
    ok: bool,
    finding: String,
    fix: Option<String>,
}

impl Doctor {
    pub async fn run(self) -> Result<()> {
        let mut report = Report::default();
        let is_healthy = report.run_checks(PoolDir::from_env()?).await.is_some();
        let output = if self.json { serde_json::to_string(&report)? + "\n" } else { report.format_text() };
        let mut out = buffered_stdout();
        AlreadyReported::unless(is_healthy, out.write_all(output.as_bytes()).and_then(|()| out.flush()))
    }
}

impl Report {
    async fn run_checks(&mut self, dir: PoolDir) -> Option<()> {
        let client = Client::new(dir.clone());
        let mut schedds = Vec::new();
        let mut is_busy = false;
        self.record_check("negotiator", daemons::check_negotiator(&dir, &client, &mut schedds).await)?;
        self.notes.extend(daemons::check_certificate_expiry(&dir, &client).await);
        self.record_check("schedds", daemons::check_schedds(&dir, &schedds).await)?;
        let machines = machines::check_machines(&dir, &client, &mut is_busy, &mut self.notes).await;
        self.record_check("machines", machines)?;
        let jobs = jobs::check_jobs(&dir, &schedds, is_busy, &mut self.notes).await;
        self.record_check("jobs", jobs)
    }

    /// Returns `None` if the check failed.
    fn record_check(&mut self, step: &'static str, result: CheckResult) -> Option<()> {
        let ok = result.is_ok();
        let (finding, fix) =
            result.map_or_else(|CheckFailure { problem, fix }| (problem, Some(fix)), |finding| (finding, None));
        self.steps.push(CheckRecord { step, ok, finding, fix });
        ok.then_some(())
    }

    fn format_text(&self) -> String {
        let format_step = |CheckRecord { step, finding, fix, .. }: &CheckRecord| match fix {
            None => format!("ok      {step}: {}\n", text::escape_control_characters(finding)),
            Some(fix) => format!(
                "BROKEN  {step}: {}\nFix: {}\n",
                text::escape_control_characters(finding),
                text::escape_control_characters(fix)
            ),
        };
        let format_note = |CheckFailure { problem, fix }: &CheckFailure| {
            format!(
                "note    {}\n        {}\n",
                text::escape_control_characters(problem),
                text::escape_control_characters(fix)
            )
        };
        self.steps.iter().map(format_step).chain(self.notes.iter().map(format_note)).collect()
    }
}
