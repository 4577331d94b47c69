//! The simulated schedd: adds requests when jobs arrive, removes them when jobs start, and requeues evicted jobs.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use kuntur_classad::{Ad, Reads};
use kuntur_matchmaker::{Match, Matchmaker};
use kuntur_model::{Gang, JobId, PreemptionReason, attr};
use rustc_hash::FxHashMap;

use super::JobIndex;
use super::workload::Job;

/// Evicted jobs use a second schedd name, so that their requests cannot overlap the original ones. `EVICTED` sorts
/// first.
const EVICTED: &str = "evicted";
const NEW: &str = "fresh";

/// A request's cluster id is the index of its first job, so `cluster + proc` is any job's index.
pub struct Queue {
    pub jobs: Vec<Job>,
    significant: Reads,
    arrived_count: usize,
    /// Maps (is new, cluster id) to the request's size and its number of idle jobs.
    requests: FxHashMap<(bool, u32), (u32, u32)>,
}

impl Queue {
    pub fn new(jobs: Vec<Job>, significant: Reads) -> Queue {
        Queue { jobs, significant, arrived_count: 0, requests: FxHashMap::default() }
    }

    pub fn has_idle_jobs(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn next_arrival(&self) -> Option<i64> {
        self.jobs.get(self.arrived_count).map(|job| job.submit_time)
    }

    /// Adds the jobs submitted by `now`. Equivalent jobs with the same submit time form one request, which a cycle can
    /// skip in one step.
    pub fn submit_arrivals(&mut self, matchmaker: &mut Matchmaker, now: i64) -> Result<()> {
        while let Some(first) = self.jobs.get(self.arrived_count).filter(|job| job.submit_time <= now) {
            let reads = self.significant.through(&first.ad);
            let is_equivalent = |job: &&Job| job.submit_time == first.submit_time && reads.alike(&first.ad, &job.ad);
            let count = 1 + self.jobs[self.arrived_count + 1..].iter().take_while(is_equivalent).count();
            self.add_request(matchmaker, NEW, self.arrived_count, count as u32)?;
            self.arrived_count += count;
        }
        Ok(())
    }

    fn add_request(&mut self, matchmaker: &mut Matchmaker, schedd: &str, first: JobIndex, count: u32) -> Result<()> {
        let last = JobId { cluster: first as u32, proc: count - 1 };
        self.requests.insert((schedd == NEW, last.cluster), (count, count));
        matchmaker.put_request(schedd, last, count, self.jobs[first].ad.clone()).map_err(|reason| anyhow!(reason))
    }

    /// Returns the index of the matched job, and removes its request if that has no idle job left.
    pub fn take_matched_job(&mut self, matchmaker: &mut Matchmaker, Match { schedd, job, .. }: &Match) -> JobIndex {
        let key = (**schedd == *NEW, job.cluster);
        self.requests.entry(key).and_modify(|(_, idle_count)| *idle_count -= 1);
        if let Some(&(count, 0)) = self.requests.get(&key) {
            self.requests.remove(&key);
            matchmaker.resize_request(schedd, JobId { proc: count - 1, ..*job }, 0);
            for proc in 0..count {
                matchmaker.release_job(schedd, JobId { proc, ..*job });
            }
        }
        (job.cluster + job.proc) as JobIndex
    }

    /// Requeues an evicted job and updates its preemption grace period as a schedd does, so that it cannot be evicted
    /// indefinitely.
    pub fn requeue(
        &mut self,
        matchmaker: &mut Matchmaker,
        job: JobIndex,
        reason: PreemptionReason,
        lost_seconds: i64,
    ) -> Result<()> {
        let ad: &mut Ad = Arc::make_mut(&mut self.jobs[job].ad);
        if reason == PreemptionReason::UserPriority {
            ad.set(&*attr::PRIORITY_GRACE, (2 * lost_seconds).max(ad.int(&*attr::PRIORITY_GRACE).unwrap_or(1)));
        }
        if Gang::is_gang_job(ad) {
            ad.set(&*attr::GANG_RESTARTS, ad.int(&*attr::GANG_RESTARTS).unwrap_or(0) + 1);
        }
        self.add_request(matchmaker, EVICTED, job, 1)
    }
}
