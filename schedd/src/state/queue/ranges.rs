//! Partitions the queue into ranges of similar jobs with consecutive ids, so that a summary reads one job per range.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use kuntur_classad::Name;
use kuntur_model::{JobId, JobStatus, attr};

use super::Job;

pub static JOB_BATCH_NAME: LazyLock<Name> = LazyLock::new(|| Name::from("JobBatchName"));

/// The id of the last job of each range.
#[derive(Default)]
pub struct JobRanges(BTreeSet<JobId>);

impl JobRanges {
    /// Adds the ranges of new `jobs` of one cluster, which are in id order.
    pub fn add_jobs<'a>(&mut self, jobs: impl Iterator<Item = (&'a JobId, &'a Job)>) {
        let mut jobs = jobs.peekable();
        while let Some((id, job)) = jobs.next() {
            if !jobs.peek().is_some_and(|(next_id, next)| next_id.proc - 1 == id.proc && are_similar(job, next)) {
                self.0.insert(*id);
            }
        }
    }

    /// Updates the range boundaries around `id`, after that job has changed or has been removed from `jobs`.
    pub fn update(&mut self, id: JobId, jobs: &BTreeMap<JobId, Job>) {
        let find_neighbour = |proc: Option<u32>| jobs.get_key_value(&JobId { proc: proc?, ..id });
        let job = jobs.get(&id);
        if let Some((previous_id, previous)) = find_neighbour(id.proc.checked_sub(1)) {
            self.set_boundary(*previous_id, !job.is_some_and(|job| are_similar(previous, job)));
        }
        let next = find_neighbour(id.proc.checked_add(1));
        self.set_boundary(id, job.is_some_and(|job| !next.is_some_and(|(_, next)| are_similar(job, next))));
    }

    /// Returns the last job of the range that contains the queued job `id`.
    pub fn get_last_job(&self, id: JobId) -> JobId {
        *self.0.range(id..).next().expect("a queued job is in a range")
    }

    fn set_boundary(&mut self, id: JobId, is_last_job: bool) {
        if is_last_job {
            self.0.insert(id);
        } else {
            self.0.remove(&id);
        }
    }
}

/// Returns true if two jobs of one cluster are equal in all that a summary reports, apart from their match status.
fn are_similar(job: &Job, other: &Job) -> bool {
    let get_state =
        |job: &Job| (job.status, job.claim.is_some(), job.is_backing_off, job.is_unmaterialized, job.needs_replacement);
    let is_same_literal = |name: &Name| {
        let expr = job.ad.get(name);
        expr == other.ad.get(name) && expr.is_none_or(|expr| expr.as_literal().is_some())
    };
    let names =
        [&*JOB_BATCH_NAME, &*attr::ACCOUNTING_GROUP, &*attr::HOLD_REASON, &*attr::JOB_UNIVERSE, &*attr::USER_LOG_ERROR];
    // A summary reports how long idle jobs have waited.
    let has_same_age = || job.status != JobStatus::Idle || is_same_literal(&attr::ENTERED_CURRENT_STATUS);
    get_state(job) == get_state(other) && names.into_iter().all(is_same_literal) && has_same_age()
}
