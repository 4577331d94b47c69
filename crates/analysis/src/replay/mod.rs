//! A discrete-event simulation that runs a workload through the matchmaker and the accountant.
//!
//! `workload` and `swf` read the jobs, `pool` simulates the startds, `queue` simulates the schedd, and `report`
//! computes the statistics. Starts and evictions take no time, so all events of one second share a cycle.

mod pool;
mod queue;
mod report;
mod swf;
mod workload;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use kuntur_matchmaker::{Accountant, Match, Matchmaker, compute_seed};
use kuntur_model::{ClaimId, Now, PreemptionReason};
pub use pool::SimulatedPool;
pub use report::{Period, Report, SubmitterStats};
use rustc_hash::FxHashMap;
pub use workload::Workload;

use self::pool::SimulatedClaim;
use self::queue::Queue;
use self::report::{RunOutcome, StatsRecorder};

/// A job's index in the workload.
type JobIndex = usize;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The seed for `random()`.
    pub seed: u64,
    /// The minimum interval between cycles, in seconds. A longer interval makes a replay faster and its wait times
    /// longer.
    pub cycle_gap: u32,
}

struct ActiveRun {
    /// One claim per gang member.
    claims: Vec<SimulatedClaim>,
    start_time: i64,
    end_time: i64,
    outcome: RunOutcome,
}

struct Replay<'a> {
    pool: &'a SimulatedPool,
    matchmaker: Matchmaker,
    accountant: Accountant,
    queue: Queue,
    runs: FxHashMap<JobIndex, ActiveRun>,
    job_by_claim: FxHashMap<ClaimId, JobIndex>,
    end_times: BTreeSet<(i64, JobIndex)>,
    recorder: StatsRecorder,
    now: i64,
    options: Options,
    earliest_cycle_time: i64,
    is_cycle_deferred: bool,
}

impl SimulatedPool {
    /// Runs `workload` until no job is running or still to arrive. `progress` receives the number of jobs that have
    /// ended.
    pub fn replay(&self, workload: Workload, options: Options, mut progress: impl FnMut(usize)) -> Result<Report> {
        let start = workload.jobs[0].submit_time;
        let policy = self.build_policy(&workload)?;
        let mut matchmaker = self.build_matchmaker(policy.clone());
        let mut replay = Replay {
            pool: self,
            accountant: Accountant::new(policy.priorities.clone(), self.accounts(), to_now(start)),
            recorder: StatsRecorder::new(&workload, &policy, self.compute_total_weight(&policy)),
            queue: Queue::new(workload.jobs, matchmaker.get_significant_attributes()),
            matchmaker,
            runs: FxHashMap::default(),
            job_by_claim: FxHashMap::default(),
            end_times: BTreeSet::new(),
            now: start,
            options,
            earliest_cycle_time: start,
            is_cycle_deferred: false,
        };
        loop {
            replay.end_due_runs();
            replay.queue.submit_arrivals(&mut replay.matchmaker, replay.now)?;
            replay.negotiate()?;
            progress(replay.recorder.ended_count);
            let Some(next) = replay.get_next_event_time() else { return Ok(replay.finish()) };
            replay.now = next;
        }
    }
}

fn to_now(time: i64) -> Now {
    let time = Duration::from_secs(time.unsigned_abs());
    Now { wall: time, monotonic: time }
}

impl Replay<'_> {
    fn end_due_runs(&mut self) {
        while let Some(&(_, job)) = self.end_times.first().filter(|(time, _)| *time <= self.now) {
            self.end_run(job, self.runs[&job].outcome);
        }
        self.charge_usage();
    }

    /// Runs cycles until one evicts nothing, since victims are requeued immediately.
    fn negotiate(&mut self) -> Result<()> {
        self.is_cycle_deferred = self.now < self.earliest_cycle_time && self.queue.has_idle_jobs();
        let mut needs_cycle = !self.is_cycle_deferred;
        while needs_cycle && self.queue.has_idle_jobs() {
            self.recorder.cycles += 1;
            self.earliest_cycle_time = self.now + i64::from(self.options.cycle_gap);
            let now = to_now(self.now);
            let accountant = &self.accountant;
            let seed = compute_seed((self.options.seed, self.recorder.cycles));
            let matches = self
                .matchmaker
                .run_cycle(self.now, seed, &|submitter| accountant.get_submitter_priority(submitter, now));
            let victims = || matches.iter().flat_map(|planned| &planned.victims);
            for victim in victims() {
                self.evict(victim.claim, victim.reason)?;
            }
            needs_cycle = victims().next().is_some();
            let jobs = matches.chunk_by(|previous, next| (&previous.schedd, previous.job) == (&next.schedd, next.job));
            for members in jobs {
                self.start_run(members);
            }
            self.charge_usage();
        }
        Ok(())
    }

    fn start_run(&mut self, members: &[Match]) {
        let job_index = self.queue.take_matched_job(&mut self.matchmaker, &members[0]);
        let now = self.now;
        let job = &self.queue.jobs[job_index];
        let claim = |member| self.pool.start_claim(&mut self.matchmaker, member, &job.ad, members.len());
        let claims: Vec<_> = members.iter().filter_map(claim).collect();
        let (duration, outcome) = match job.get_time_limit() {
            Some(limit) if limit < job.duration => (limit, RunOutcome::OverLimit),
            _ => (job.duration, RunOutcome::Finished),
        };
        self.recorder.record_start(job_index, now);
        self.job_by_claim.extend(claims.iter().map(|claim| (claim.id, job_index)));
        self.end_times.insert((now + duration, job_index));
        self.runs.insert(job_index, ActiveRun { claims, start_time: now, end_time: now + duration, outcome });
    }

    /// Evicts the job that holds `claim`. A gang is evicted as a whole with its first victim.
    fn evict(&mut self, claim: ClaimId, reason: PreemptionReason) -> Result<()> {
        let Some(&job) = self.job_by_claim.get(&claim) else { return Ok(()) };
        let lost_seconds = self.now - self.runs[&job].start_time;
        self.end_run(job, RunOutcome::Evicted);
        self.queue.requeue(&mut self.matchmaker, job, reason, lost_seconds)
    }

    fn end_run(&mut self, job: JobIndex, outcome: RunOutcome) {
        let Some(ActiveRun { claims, start_time, end_time, .. }) = self.runs.remove(&job) else { return };
        self.end_times.remove(&(end_time, job));
        self.recorder.record_end(job, start_time..self.now, claims.iter().map(|claim| claim.weight).sum(), outcome);
        for claim in claims {
            self.job_by_claim.remove(&claim.id);
            self.pool.release_claim(&mut self.matchmaker, claim);
        }
    }

    fn charge_usage(&mut self) {
        for account in &self.matchmaker.usage_tracker().accounts {
            self.accountant.set_usage(&account.name, account.usage.to_f64(), account.claim_count, to_now(self.now));
        }
    }

    /// Returns the time of the next arrival, run end or periodic cycle. An empty pool has no periodic cycle, so that a
    /// job that never fits cannot prevent termination.
    fn get_next_event_time(&self) -> Option<i64> {
        let end = self.end_times.first().map(|(time, _)| *time);
        let interval = self.now + (self.matchmaker.policy().interval.as_secs() as i64).max(1);
        let timer =
            self.matchmaker.get_next_retry_time().filter(|time| *time > self.now).into_iter().fold(interval, i64::min);
        let timer = (end.is_some() && self.queue.has_idle_jobs()).then_some(timer);
        let deferred_cycle = self.is_cycle_deferred.then_some(self.earliest_cycle_time);
        [self.queue.next_arrival(), end, timer, deferred_cycle].into_iter().flatten().min()
    }

    fn finish(mut self) -> Report {
        let reasons = self.matchmaker.take_reason_updates(self.now, self.options.seed);
        self.recorder.build_report(self.now, &reasons)
    }
}
