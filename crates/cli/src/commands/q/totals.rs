//! The footer of every view of the queue: counts by status, pending reasons, and event log errors.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_model::{JobId, JobStatus, SCHEDULER_UNIVERSE, attr};

use crate::condor_args::Dialect;
use crate::output::{Job, Stdout, View, buffered_stdout, text};

#[derive(Default)]
pub struct StatusCounts([usize; JobStatus::Suspended as usize + 1]);

impl StatusCounts {
    pub fn add(&mut self, job: &Ad, job_count: usize) {
        self.0[JobStatus::from_ad(job).map_or(0, |status| status as usize)] += job_count;
    }

    pub fn get(&self, status: JobStatus) -> usize {
        self.0[status as usize]
    }

    pub fn running_or_suspended(&self) -> usize {
        self.get(JobStatus::Running) + self.get(JobStatus::Suspended)
    }

    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }
}

pub struct Totals {
    dialect: Dialect,
    /// True if the ads are from `JobGroupsQuery`.
    pub is_grouped: bool,
    counts: StatusCounts,
    /// For each verb and reason: the first job that has it, and the job count.
    notes: BTreeMap<(&'static str, String), (JobId, usize)>,
    /// A last line, printed only in the `Kuntur` dialect.
    pub legend: Option<&'static str>,
}

impl Totals {
    pub fn new(dialect: Dialect, is_grouped: bool) -> Totals {
        Totals { dialect, is_grouped, counts: StatusCounts::default(), notes: BTreeMap::new(), legend: None }
    }

    pub fn counts(&self) -> &StatusCounts {
        &self.counts
    }

    /// Returns false in the `Condor` dialect, whose layouts have no field for reasons.
    pub fn shows_reasons(&self) -> bool {
        self.dialect == Dialect::Kuntur
    }

    /// Returns the number of jobs that the ad represents.
    pub fn record_job(&mut self, job: &Ad) -> usize {
        let job_count = if self.is_grouped { Job(job).group_size() } else { 1 };
        // As in HTCondor, a running DAG job is not counted beside its node jobs.
        let is_running_dag = job.int(&*attr::JOB_UNIVERSE) == Some(SCHEDULER_UNIVERSE)
            && JobStatus::from_ad(job) == Some(JobStatus::Running);
        self.counts.add(job, if is_running_dag { 0 } else { job_count });
        for (verb, name) in
            [("waits", &*attr::WAITING_REASON), ("is missing an event in its log", &*attr::USER_LOG_ERROR)]
        {
            if self.shows_reasons()
                && let Some(reason) = job.string(name)
            {
                self.notes.entry((verb, reason)).or_insert_with(|| (Job(job).id(), 0)).1 += job_count;
            }
        }
        job_count
    }

    pub fn write(&self, mut out: Stdout) -> io::Result<()> {
        use JobStatus::*;
        let [completed, removed, idle, running, held, suspended] =
            [Completed, Removed, Idle, Running, Held, Suspended].map(|status| self.counts.get(status));
        write!(out, "\nTotal for query: {} jobs; {completed} completed, {removed} removed, ", self.counts.total())?;
        writeln!(out, "{idle} idle, {running} running, {held} held, {suspended} suspended")?;
        for ((verb, reason), (first_job, count)) in &self.notes {
            writeln!(
                out,
                "{} {verb}: {}",
                text::format_job_group(*first_job, *count),
                text::escape_control_characters(reason)
            )?;
        }
        if let (Dialect::Kuntur, Some(legend)) = (self.dialect, self.legend) {
            writeln!(out, "{legend}")?;
        }
        out.flush()
    }
}

impl View for Totals {
    fn add(&mut self, job: &Ad) -> Result<()> {
        self.record_job(job);
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.write(buffered_stdout())?)
    }
}
