//! A request: a range of equivalent jobs with consecutive ids.

use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::{Gang, JobId, JobPriorities, PendingReason, attr};
use rustc_hash::FxHashSet;

use crate::autocluster::{Autocluster, get_finite_number};

/// A request's sort key in its submitter's queue. The smallest key is served first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    priorities: JobPriorities,
    submit_time: i64,
    pub schedd: Rc<str>,
    pub last_job: JobId,
}

impl QueueKey {
    pub(super) fn new(schedd: Rc<str>, last_job: JobId, ad: &Ad) -> QueueKey {
        let submit_time = get_finite_number(ad, &attr::Q_DATE).unwrap_or(0.0) as i64;
        QueueKey { priorities: JobPriorities::from_ad(ad), submit_time, schedd, last_job }
    }
}

pub struct Request {
    pub ad: Arc<Ad>,
    pub autocluster: Rc<Autocluster>,
    cores: f64,
    pub(super) first_proc: u32,
    /// The proc id of the first unmatched job, or that of the last job plus one if all are matched.
    pub(super) next_proc: u64,
    pub last_sent_reason: Option<Option<PendingReason>>,
}

impl Request {
    pub(super) fn new(ad: Arc<Ad>, autocluster: Rc<Autocluster>, first_proc: u32) -> Request {
        let member_count = Gang::from_ad(&ad).unwrap_or_default().map_or(1, |gang| gang.max_size);
        let cores = get_finite_number(&ad, &attr::REQUEST_CPUS).unwrap_or(1.0).max(1.0) * f64::from(member_count);
        Request { ad, autocluster, cores, first_proc, next_proc: first_proc.into(), last_sent_reason: None }
    }

    /// Advances `next_proc` past the jobs in `matched`.
    pub(super) fn skip_matched(&mut self, key: &QueueKey, matched: &FxHashSet<JobId>) {
        while self.is_waiting(key) && matched.contains(&self.get_next_job(key)) {
            self.next_proc += 1;
        }
    }

    /// Returns whether any job is unmatched.
    pub fn is_waiting(&self, key: &QueueKey) -> bool {
        self.count_waiting(key) > 0
    }

    /// Returns the number of jobs from the first unmatched one on.
    pub fn count_waiting(&self, key: &QueueKey) -> usize {
        (u64::from(key.last_job.proc) + 1 - self.next_proc) as usize
    }

    /// Returns the first unmatched job. The request must be waiting.
    pub fn get_next_job(&self, key: &QueueKey) -> JobId {
        JobId { proc: self.next_proc as u32, ..key.last_job }
    }

    /// Returns the cores that each job requests.
    pub fn get_cores(&self) -> f64 {
        self.cores
    }

    /// Returns the number of jobs, matched or not.
    pub fn count_jobs(&self, key: &QueueKey) -> u64 {
        u64::from(key.last_job.proc - self.first_proc) + 1
    }
}
