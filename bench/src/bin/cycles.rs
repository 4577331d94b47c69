//! Times a cold negotiation cycle over a snapshot, and then warm cycles on the resulting matchmaker.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kuntur_analysis::{NegotiationResult, Snapshot};
use kuntur_classad::Ad;
use kuntur_matchmaker::{Match, Matchmaker, SubmitterPriority};
use kuntur_model::{Clock, JobId};

/// Prints the median seconds of each kind of cycle, as JSON
#[derive(Parser)]
struct Options {
    snapshot: PathBuf,
    #[arg(long, default_value_t = 3)]
    cold: usize,
    #[arg(long, default_value_t = 101)]
    warm: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let snapshot = Snapshot::read(&options.snapshot)?;
    let now = Clock::start().now().unix();
    let mut cold_times = Vec::new();
    let mut last_outcome = None;
    for _ in 0..options.cold {
        drop(last_outcome.take());
        cold_times.push(last_outcome.insert(snapshot.clone().negotiate(now, 0)?).cycle_duration);
    }
    let NegotiationResult { matchmaker, matches, priorities, .. } =
        last_outcome.context("there must be a cold cycle")?;
    let mut pool = WarmMatchmaker { matchmaker, priorities: &|submitter| priorities.get(submitter), now };
    while pool.time_cycle(|_| {}).1 > 0 {}
    // An autocluster is parked once two cycles have given it the same reason.
    pool.time_cycle(|_| {});
    let new_jobs = sample_evenly(&snapshot.jobs, options.warm)
        .enumerate()
        .map(|(number, job)| pool.time_new_job(number, job))
        .collect();
    let freed_slots = sample_evenly(&matches, options.warm).map(|ended| pool.time_freed_slot(ended)).collect();
    let clock_ticks = (0..options.warm.min(5)).map(|_| pool.time_clock_tick()).collect();
    ensure!(!matches.is_empty(), "the snapshot gives no match");
    let report = serde_json::json!({
        "matches": matches.len(),
        "cold_seconds": get_median_seconds(cold_times),
        "new_job_seconds": get_median_seconds(new_jobs),
        "freed_slot_seconds": get_median_seconds(freed_slots),
        "next_second_seconds": get_median_seconds(clock_ticks),
    });
    println!("{report}");
    Ok(())
}

struct WarmMatchmaker<'a> {
    matchmaker: Matchmaker,
    priorities: &'a dyn Fn(&str) -> SubmitterPriority,
    now: i64,
}

impl WarmMatchmaker<'_> {
    /// Applies `change` and runs a cycle with its reason updates. Returns the elapsed time and the number of matches.
    fn time_cycle(&mut self, change: impl FnOnce(&mut Matchmaker)) -> (Duration, usize) {
        let started = Instant::now();
        change(&mut self.matchmaker);
        let matches = self.matchmaker.run_cycle(self.now, 0, self.priorities).len();
        self.matchmaker.take_reason_updates(self.now, 0);
        (started.elapsed(), matches)
    }

    fn time_new_job(&mut self, number: usize, template: &Ad) -> Duration {
        let id = JobId { cluster: u32::MAX - number as u32, proc: 0 };
        // A unique `RequestDisk` puts the job in a new autocluster.
        let job = Arc::new(template.clone().with("RequestDisk", 1000 + number as i64));
        self.time_cycle(|matchmaker| matchmaker.put_request("", id, 1, job).expect("the snapshot's jobs have owners")).0
    }

    /// Advances the clock by one second, which invalidates policies that read `time()`.
    fn time_clock_tick(&mut self) -> Duration {
        self.now += 1;
        self.time_cycle(|_| {}).0
    }

    fn time_freed_slot(&mut self, ended: &Match) -> Duration {
        self.time_cycle(|matchmaker| matchmaker.remove_claim(ended.claim)).0
    }
}

/// Returns up to `count` evenly spaced items.
fn sample_evenly<T>(items: &[T], count: usize) -> impl Iterator<Item = &T> {
    items.iter().step_by((items.len() / count.max(1)).max(1)).take(count)
}

fn get_median_seconds(mut times: Vec<Duration>) -> Option<f64> {
    times.sort();
    times.get(times.len() / 2).map(Duration::as_secs_f64)
}
