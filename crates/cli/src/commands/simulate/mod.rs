//! `simulate`.

mod page;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kuntur_analysis::Snapshot;
use kuntur_analysis::replay::{Options, Report, SimulatedPool, SubmitterStats, Workload};
use kuntur_config::Config;

use crate::output::text::{escape_control_characters, format_duration, format_job_count};
use crate::output::{Align, Table, create_output_file, print_notice};

const HEADINGS: [&str; 10] = [
    "SUBMITTER",
    "JOBS",
    "MEAN_WAIT",
    "MEDIAN_WAIT",
    "P95_WAIT",
    "MAX_WAIT",
    "CORE_HOURS",
    "SHARE_%",
    "EVICTIONS",
    "LOST_HOURS",
];

#[derive(Args)]
pub struct Simulate {
    /// The output of `history -long`, or a trace in the Standard Workload Format
    #[arg(value_name = "FILE")]
    workload: PathBuf,
    /// Run it on the slots of this snapshot, and under its pool.conf
    #[arg(long, value_name = "DIR", required_unless_present = "machines", conflicts_with_all = ["machines", "cores"])]
    snapshot: Option<PathBuf>,
    /// Run it on this many identical machines
    #[arg(long, value_name = "N", requires = "cores", value_parser = value_parser!(u32).range(1..=1_000_000))]
    machines: Option<u32>,
    /// The number of cores of each machine
    #[arg(long, value_name = "N", requires = "machines", value_parser = value_parser!(u32).range(1..=1_000_000))]
    cores: Option<u32>,
    /// The policy, instead of the snapshot's or the default
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// An additional line of the policy, such as 'RESERVATION_WAIT = 0'; may be repeated
    #[arg(long = "with", value_name = "LINE")]
    extra_lines: Vec<String>,
    /// The minimum interval between cycles: a longer one makes the replay faster, and wait times longer
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    cycle_gap: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write an HTML page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The seed for random()
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Simulate {
    pub fn run(self) -> Result<()> {
        let pool = self.build_pool()?;
        let workload = Workload::read(&self.workload, &pool)?;
        // Create the file first, so that an unwritable path fails before the replay.
        let create =
            |path: &PathBuf| create_output_file(path, "an HTML page", |text| text.starts_with("<!DOCTYPE html>"));
        let html = self.html.as_ref().map(create).transpose()?;
        let style = ProgressStyle::with_template("{bar:24.green} {pos}/{len} jobs replayed, {eta} left")?;
        let bar = ProgressBar::new(workload.job_count() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let options = Options { seed: self.seed, cycle_gap: self.cycle_gap };
        let report = pool.replay(workload, options, move |ended| bar.set_position(ended as u64))?;
        if let Some(mut file) = html {
            let title = self.workload.file_name().unwrap_or_default().to_string_lossy();
            file.write_all(page::render(&report, &title).as_bytes()).context("cannot write the page")?;
        }
        if !self.json {
            return write_text(&report);
        }
        Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&report)?)?)
    }

    fn build_pool(&self) -> Result<SimulatedPool> {
        let snapshot = self.snapshot.as_deref().map(Snapshot::read).transpose()?;
        let file = self.policy.as_deref().map(Config::read).transpose()?;
        let config = file.or_else(|| Some(snapshot.as_ref()?.config.clone())).unwrap_or_default();
        let config = if self.extra_lines.is_empty() {
            config
        } else {
            config.reload_with_amendment(&self.extra_lines.join("\n"), "--with")?
        };
        for warning in config.warnings() {
            print_notice(format_args!("warning: {warning}"));
        }
        let pool = match &snapshot {
            Some(snapshot) => SimulatedPool::from_snapshot(snapshot, config)?,
            None => SimulatedPool::uniform(self.machines.unwrap_or(0), self.cores.unwrap_or(0), config)?,
        };
        let unused = pool.find_unused_knobs();
        if !unused.is_empty() {
            print_notice(format_args!("warning: a replay does not use {}", unused.join(", ")));
        }
        Ok(pool)
    }
}

fn write_text(report: &Report) -> Result<()> {
    let align = |(index, heading)| (heading, if index == 0 { Align::Left } else { Align::Right });
    let mut table = Table::new(HEADINGS.into_iter().enumerate().map(align));
    for row in format_rows(report) {
        table.add_cells(row)?;
    }
    let mut out = table.finish()?;
    writeln!(out)?;
    for line in format_summary(report) {
        writeln!(out, "{}", escape_control_characters(&line))?;
    }
    Ok(out.flush()?)
}

fn format_rows(report: &Report) -> impl Iterator<Item = [String; HEADINGS.len()]> {
    let row = |stats: &SubmitterStats| {
        let has_waits = stats.finished + stats.over_limit > 0;
        let wait = |seconds| if has_waits { format_duration(seconds).to_string() } else { "-".into() };
        [
            stats.name.clone(),
            stats.jobs.to_string(),
            wait(stats.mean_wait.round() as i64),
            wait(stats.median_wait),
            wait(stats.p95_wait),
            wait(stats.max_wait),
            format!("{:.1}", stats.core_seconds / 3600.0),
            format!("{:.1}", stats.share * 100.0),
            stats.evictions.to_string(),
            format!("{:.1}", stats.lost_core_seconds / 3600.0),
        ]
    };
    report.submitters.iter().chain([&report.total]).map(row)
}

fn format_summary(Report { total, seconds, utilization, cores, skipped, idle_by_reason, .. }: &Report) -> Vec<String> {
    let finished = format_job_count(total.finished);
    let time = format_duration(*seconds);
    let percent = utilization * 100.0;
    let mut lines = vec![format!("{finished} finished in {time}. The pool's {cores} core(s) were {percent:.1}% used.")];
    if total.over_limit > 0 {
        lines.push(format!("{} stopped at the time limit.", format_job_count(total.over_limit)));
    }
    lines
        .extend(idle_by_reason.iter().map(|(reason, count)| format!("{count} job(s) still wait; for each, {reason}.")));
    if *skipped > 0 {
        lines.push(format!("{skipped} record(s) were skipped, because they describe no complete run on a slot."));
    }
    lines
}
