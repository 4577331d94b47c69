//! Records the events of a replay and computes its statistics. Times are in seconds, and cores are slot weight.

use std::collections::BTreeMap;
use std::ops::Range;

use indexmap::IndexSet;
use kuntur_matchmaker::{Policy, ReasonUpdate};
use kuntur_model::get_submitter;
use serde::Serialize;

use super::{JobIndex, Workload};

const MAX_PERIODS: u64 = 200;

#[derive(Debug, Serialize)]
pub struct Report {
    /// The time of the first submission. `seconds` is the duration from then to the last event.
    pub start: i64,
    pub seconds: i64,
    pub cores: f64,
    /// The fraction of the pool's core-seconds that jobs used.
    #[serde(rename = "used")]
    pub utilization: f64,
    pub cycles: u64,
    pub skipped: usize,
    pub total: SubmitterStats,
    /// Sorted by usage, in descending order.
    pub submitters: Vec<SubmitterStats>,
    /// The number of jobs still idle at the end, by pending reason.
    #[serde(rename = "left_waiting")]
    pub idle_by_reason: BTreeMap<String, u64>,
    pub periods: Vec<Period>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct SubmitterStats {
    pub name: String,
    pub jobs: usize,
    pub finished: usize,
    pub over_limit: usize,
    /// Wait times cover the jobs that ended, and include their waits after evictions.
    pub mean_wait: f64,
    pub median_wait: i64,
    pub p95_wait: i64,
    pub max_wait: i64,
    pub core_seconds: f64,
    /// The fraction of the total usage.
    pub share: f64,
    pub evictions: usize,
    pub lost_core_seconds: f64,
    #[serde(skip)]
    waits: Vec<i64>,
}

/// Mean values over one interval of the replay.
#[derive(Debug, Serialize)]
pub struct Period {
    /// Seconds since the start of the replay.
    pub from: i64,
    pub to: i64,
    pub waiting: f64,
    /// In the order of the report's submitters.
    pub cores: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RunOutcome {
    Finished,
    OverLimit,
    Evicted,
}

struct JobTimeline {
    submitter: usize,
    waiting_since: Option<i64>,
    wait_seconds: i64,
}

#[derive(Default)]
pub struct StatsRecorder {
    pub cycles: u64,
    pub ended_count: usize,
    start: i64,
    cores: f64,
    skipped: usize,
    timelines: Vec<JobTimeline>,
    submitter_stats: Vec<SubmitterStats>,
    waits: Vec<Range<i64>>,
    /// Each run's time range, submitter index and slot weight.
    runs: Vec<(Range<i64>, usize, f64)>,
}

impl StatsRecorder {
    pub fn new(Workload { jobs, skipped }: &Workload, policy: &Policy, cores: f64) -> StatsRecorder {
        let mut names = IndexSet::new();
        let mut timelines = Vec::new();
        for job in jobs {
            let (submitter, _) = names.insert_full(get_submitter(&job.ad, &policy.uid_domain).unwrap_or_default());
            timelines.push(JobTimeline { submitter, waiting_since: Some(job.submit_time), wait_seconds: 0 });
        }
        let mut submitter_stats: Vec<_> =
            names.into_iter().map(|name| SubmitterStats { name, ..SubmitterStats::default() }).collect();
        for timeline in &timelines {
            submitter_stats[timeline.submitter].jobs += 1;
        }
        StatsRecorder {
            start: jobs[0].submit_time,
            cores,
            skipped: *skipped,
            timelines,
            submitter_stats,
            ..StatsRecorder::default()
        }
    }

    pub fn record_start(&mut self, job: JobIndex, now: i64) {
        let timeline = &mut self.timelines[job];
        let since = timeline.waiting_since.take().unwrap_or(now);
        timeline.wait_seconds += now - since;
        self.waits.push(since..now);
    }

    pub fn record_end(&mut self, job: JobIndex, run: Range<i64>, weight: f64, outcome: RunOutcome) {
        let timeline = &mut self.timelines[job];
        let stats = &mut self.submitter_stats[timeline.submitter];
        let core_seconds = weight * (run.end - run.start) as f64;
        stats.core_seconds += core_seconds;
        if outcome == RunOutcome::Evicted {
            stats.evictions += 1;
            stats.lost_core_seconds += core_seconds;
            timeline.waiting_since = Some(run.end);
        } else {
            *(if outcome == RunOutcome::Finished { &mut stats.finished } else { &mut stats.over_limit }) += 1;
            stats.waits.push(timeline.wait_seconds);
            self.ended_count += 1;
        }
        self.runs.push((run, timeline.submitter, weight));
    }

    pub fn build_report(mut self, end: i64, reasons: &[ReasonUpdate]) -> Report {
        self.waits.extend(self.timelines.iter().filter_map(|timeline| Some(timeline.waiting_since?..end)));
        let mut order: Vec<usize> = (0..self.submitter_stats.len()).collect();
        order.sort_by(|left, right| {
            self.submitter_stats[*right].core_seconds.total_cmp(&self.submitter_stats[*left].core_seconds)
        });
        let mut idle_by_reason = BTreeMap::new();
        for ReasonUpdate { pending_reason, unmatched_count, .. } in reasons {
            if let Some(reason) = pending_reason {
                *idle_by_reason.entry(reason.to_string()).or_default() += unmatched_count;
            }
        }
        let total = self
            .submitter_stats
            .iter()
            .fold(SubmitterStats { name: "all".into(), ..SubmitterStats::default() }, SubmitterStats::merge);
        let seconds = end - self.start;
        let total_core_seconds = total.core_seconds;
        Report {
            start: self.start,
            seconds,
            cores: self.cores,
            utilization: divide_or_zero(total_core_seconds, self.cores * seconds as f64),
            cycles: self.cycles,
            skipped: self.skipped,
            total: total.finalize(total_core_seconds),
            submitters: order
                .iter()
                .map(|index| self.submitter_stats[*index].clone().finalize(total_core_seconds))
                .collect(),
            idle_by_reason,
            periods: self.compute_periods(seconds, &order),
        }
    }

    fn compute_periods(&self, seconds: i64, order: &[usize]) -> Vec<Period> {
        let width = seconds.unsigned_abs().div_ceil(MAX_PERIODS).max(1) as i64;
        let period =
            |from: i64| Period { from, to: seconds.min(from + width), waiting: 0.0, cores: vec![0.0; order.len()] };
        let mut periods: Vec<Period> = (0..seconds).step_by(width as usize).map(period).collect();
        let mut distribute = |span: &Range<i64>, add: &dyn Fn(&mut Period, f64)| {
            let from = span.start - self.start;
            let to = span.end - self.start;
            for period in periods.iter_mut().skip((from / width) as usize).take_while(|period| period.from < to) {
                add(period, (to.min(period.to) - from.max(period.from)) as f64 / (period.to - period.from) as f64);
            }
        };
        for wait in &self.waits {
            distribute(wait, &|period, fraction| period.waiting += fraction);
        }
        for (run, submitter, weight) in &self.runs {
            distribute(run, &|period, fraction| period.cores[*submitter] += weight * fraction);
        }
        for period in &mut periods {
            period.cores = order.iter().map(|index| period.cores[*index]).collect();
        }
        periods
    }
}

impl SubmitterStats {
    fn merge(mut self, other: &SubmitterStats) -> SubmitterStats {
        self.jobs += other.jobs;
        self.finished += other.finished;
        self.over_limit += other.over_limit;
        self.core_seconds += other.core_seconds;
        self.evictions += other.evictions;
        self.lost_core_seconds += other.lost_core_seconds;
        self.waits.extend(&other.waits);
        self
    }

    fn finalize(mut self, total_core_seconds: f64) -> SubmitterStats {
        let mut waits = std::mem::take(&mut self.waits);
        waits.sort_unstable();
        let get_percentile =
            |percent: usize| (waits.len() * percent).div_ceil(100).checked_sub(1).map_or(0, |index| waits[index]);
        SubmitterStats {
            mean_wait: divide_or_zero(waits.iter().map(|wait| *wait as f64).sum(), waits.len() as f64),
            median_wait: get_percentile(50),
            p95_wait: get_percentile(95),
            max_wait: get_percentile(100),
            share: divide_or_zero(self.core_seconds, total_core_seconds),
            ..self
        }
    }
}

fn divide_or_zero(numerator: f64, denominator: f64) -> f64 {
    if denominator > 0.0 { numerator / denominator } else { 0.0 }
}
