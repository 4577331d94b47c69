//! `MAX_JOBS_RUNNING` and the start rate. The negotiator is told how many more jobs may start, so that it does not
//! match, or preempt for, a job that the schedd would refuse.

use std::time::Duration;

use anyhow::Result;
use kuntur_config::Config;
use kuntur_model::Now;
use kuntur_protocol::messages::LOCAL_STARTD;

use crate::state::Schedd;

pub struct StartLimits {
    pub max_running_jobs: Option<u32>,
    /// The number of jobs that may start in each `interval`, unless that is zero.
    starts_per_interval: u32,
    interval: Duration,
}

impl StartLimits {
    pub fn new(config: &Config) -> Result<StartLimits> {
        let to_count = |count: i64| u32::try_from(count).unwrap_or(u32::MAX);
        Ok(StartLimits {
            max_running_jobs: config.get_integer("MAX_JOBS_RUNNING")?.map(to_count),
            starts_per_interval: to_count(config.get_required("JOB_START_COUNT")?),
            interval: config.get_required("JOB_START_DELAY")?,
        })
    }
}

/// The interval of the start rate, which begins with its first start.
#[derive(Default)]
pub struct StartWindow {
    start_count: u32,
    end: Option<Duration>,
}

impl StartWindow {
    pub fn next_deadline(&self) -> Option<Duration> {
        self.end
    }

    pub fn expire(&mut self, now: Now) {
        if self.end.is_some_and(|end| end <= now.monotonic) {
            *self = StartWindow::default();
        }
    }

    pub fn record_start(&mut self, limits: &StartLimits, now: Now) {
        if !limits.interval.is_zero() {
            self.expire(now);
            self.end.get_or_insert(now.monotonic + limits.interval);
            self.start_count += 1;
        }
    }
}

impl Schedd {
    /// Returns how many more jobs may get a new claim now, or `None` if there is no limit.
    pub(in crate::state) fn get_start_allowance(&self) -> Option<u32> {
        let StartLimits { max_running_jobs, starts_per_interval, interval } = self.settings.start_limits;
        let by_count = max_running_jobs.map(|max| max.saturating_sub(self.count_running_jobs()));
        let by_rate = (!interval.is_zero()).then(|| starts_per_interval.saturating_sub(self.start_window.start_count));
        by_count.into_iter().chain(by_rate).min()
    }

    /// Fails if no job may get a new claim. The negotiator can match a job before it learns of a lower limit.
    pub(in crate::state) fn check_start_allowance(&self) -> Result<(), &'static str> {
        (self.get_start_allowance() != Some(0)).ok_or("the schedd has reached MAX_JOBS_RUNNING or its start rate")
    }

    /// Returns whether an open claim may run another job. Under a start rate it may not, because the negotiator has
    /// been promised the allowance.
    pub(in crate::state) fn do_limits_allow_reuse(&self) -> bool {
        let limits = &self.settings.start_limits;
        limits.interval.is_zero() && limits.max_running_jobs.is_none_or(|max| self.count_running_jobs() <= max)
    }

    /// Returns the `WaitingReason` of a job that the start allowance excludes.
    pub(in crate::state) fn describe_start_limit(&self) -> String {
        let StartLimits { max_running_jobs, starts_per_interval, interval } = self.settings.start_limits;
        match max_running_jobs.filter(|max| interval.is_zero() || self.count_running_jobs() >= *max) {
            Some(max) => format!("its schedd has reached MAX_JOBS_RUNNING, which is {max}"),
            None => format!(
                "its schedd starts at most {starts_per_interval} job(s) every {} s (JOB_START_COUNT and JOB_START_DELAY)",
                interval.as_secs_f64()
            ),
        }
    }

    /// Counts the jobs that have a slot. A gang counts once, and not while it needs a replacement member.
    fn count_running_jobs(&self) -> u32 {
        let mut job_count = self.claims.count_open() - self.claims.count_startd_claims(LOCAL_STARTD);
        for (id, member_count) in self.gangs.list_sizes() {
            job_count += usize::from(!self.queue.get_job(id).needs_replacement);
            job_count = job_count.saturating_sub(member_count);
        }
        job_count as u32
    }
}
