//! The jobs to replay, read from an SWF trace or from a pool's history.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kuntur_classad::{Ad, read_ads};
use kuntur_model::{JobId, JobStatus, PlacementInfo, attr, get_submitter};

use super::{SimulatedPool, swf};
use crate::snapshot::is_slotless;

/// Upper bound on timestamps and durations, so that their sums cannot overflow.
pub const MAX_SECONDS: i64 = 10_000_000_000;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub struct Workload {
    /// Sorted by submit time, and never empty.
    pub(super) jobs: Vec<Job>,
    /// The number of records that do not describe a replayable job.
    pub(super) skipped: usize,
}

pub struct Job {
    pub submit_time: i64,
    /// The run time in seconds, on any machine.
    pub duration: i64,
    pub ad: Arc<Ad>,
}

impl Job {
    pub fn get_time_limit(&self) -> Option<i64> {
        PlacementInfo::from_ad(&self.ad).time_limit.map(i64::from)
    }
}

impl Workload {
    /// Reads `path`, detecting the format from its first bytes. Trace jobs wider than the largest machine of `pool`
    /// become gangs.
    pub fn read(path: &Path, pool: &SimulatedPool) -> Result<Workload> {
        let read = || Workload::parse(BufReader::with_capacity(1 << 16, File::open(path)?), pool);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(mut input: impl BufRead, pool: &SimulatedPool) -> Result<Workload> {
        if input.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
            input.consume(BYTE_ORDER_MARK.len());
        }
        let start = input.fill_buf()?.trim_ascii_start();
        ensure!(!start.starts_with(GZIP_MAGIC), "it is compressed; unpack it with gunzip");
        let is_trace = start.first().is_some_and(|first| *first == b';' || first.is_ascii_digit());
        let records = if is_trace { swf::read(input, pool)? } else { read_history(input, pool)? };
        let skipped = records.iter().filter(|record| record.is_none()).count();
        let mut jobs: Vec<Job> = records.into_iter().flatten().collect();
        ensure!(!jobs.is_empty(), "it has no job that ran on a slot");
        jobs.sort_by_cached_key(|job| (job.submit_time, JobId::from_ad(&job.ad)));
        Ok(Workload { jobs, skipped })
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }
}

fn read_history(input: impl BufRead, pool: &SimulatedPool) -> Result<Vec<Option<Job>>> {
    let read = |(index, ad): (usize, Result<Ad, _>)| {
        let ad = if index == 0 { ad.context("it is neither a trace nor what `history -long` prints")? } else { ad? };
        parse_history_job(ad, pool).with_context(|| format!("in ad {}", index + 1))
    };
    read_ads(input).enumerate().map(read).collect()
}

fn parse_history_job(mut ad: Ad, pool: &SimulatedPool) -> Result<Option<Job>> {
    let is_time = |seconds: &i64| (0..=MAX_SECONDS).contains(seconds);
    let submit_time = ad.int(&*attr::Q_DATE).filter(is_time).context("QDate is missing or is not a date")?;
    get_submitter(&ad, "").context("Owner is missing")?;
    let Some(duration) = get_duration(&ad).filter(|duration| is_time(duration) && !is_slotless(&ad)) else {
        return Ok(None);
    };
    for run_attribute in [&*attr::PRIORITY_GRACE, &*attr::GANG_RESTARTS, &*attr::GANG_SIZE] {
        ad.remove(run_attribute);
    }
    pool.adapt_job(&mut ad);
    Ok(Some(Job { submit_time, duration, ad: Arc::new(ad) }))
}

/// Returns the duration of a completed job's last run. For other jobs it returns the total wall-clock time of all runs.
fn get_duration(job: &Ad) -> Option<i64> {
    let last_run = || {
        let started = job.int("JobCurrentStartExecutingDate").or_else(|| job.int("JobCurrentStartDate"))?;
        job.int("CompletionDate")?
            .checked_sub(started)
            .filter(|_| JobStatus::from_ad(job) == Some(JobStatus::Completed))
    };
    let all_runs = || job.number("RemoteWallClockTime").filter(|wall| *wall > 0.0).map(|wall| wall.round() as i64);
    last_run().or_else(all_runs)
}
