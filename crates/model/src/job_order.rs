//! The priorities by which a submitter's jobs are ordered.

use std::cmp::Reverse;
use std::sync::LazyLock;

use kuntur_classad::{Ad, Name};

use crate::attr::evaluate_without_target;

/// The attributes of a [`JobPriorities`], most significant first.
pub static JOB_PRIORITY_ATTRIBUTES: LazyLock<[Name; 5]> =
    LazyLock::new(|| ["PreJobPrio1", "PreJobPrio2", "JobPrio", "PostJobPrio1", "PostJobPrio2"].map(Name::from));

/// A job's priorities as a sort key. The job with the smallest key, and so the highest priorities, is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobPriorities(Reverse<[i32; 5]>);

impl JobPriorities {
    pub const HIGHEST: JobPriorities = JobPriorities(Reverse([i32::MAX; 5]));

    /// An attribute that is not a finite number counts as 0.
    pub fn from_ad(job: &Ad) -> JobPriorities {
        let get_priority = |name: &Name| {
            let number = evaluate_without_target(job, name).and_then(|value| value.as_number());
            number.filter(|number| number.is_finite()).unwrap_or(0.0) as i32
        };
        JobPriorities(Reverse(JOB_PRIORITY_ATTRIBUTES.each_ref().map(get_priority)))
    }

    /// Returns `JobPrio`.
    pub fn get_job_priority(self) -> i32 {
        let Reverse([_, _, job_priority, _, _]) = self.0;
        job_priority
    }
}
