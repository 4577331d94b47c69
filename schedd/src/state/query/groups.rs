//! Summaries of the queue. The event loop lists ranges of similar jobs, and another thread merges them into groups.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use kuntur_classad::{Ad, Expr, Name};
use kuntur_model::dag::attr as dag_attr;
use kuntur_model::{JobId, PendingReason, attr};
use kuntur_protocol::api::JobGroupsQuery;
use kuntur_protocol::credentials::Identity;

use super::listing::IdleCause;
use crate::state::queue::ranges::JOB_BATCH_NAME;
use crate::state::queue::requests::MatchStatus;
use crate::state::{Redaction, Schedd};

/// The stored attributes in which all jobs of a group are equal.
static KEY_ATTRIBUTES: LazyLock<[Name; 6]> = LazyLock::new(|| {
    ["Owner", "AccountingGroup", "JobUniverse", "JobStatus", "HoldReason", "UserLogError"].map(Name::from)
});

/// The `WaitingCode` values whose meaning depends on how long the job has been idle.
const STARTING_CODES: [&str; 3] = ["new", "matched", "gathering"];

/// Ranges of similar jobs, in id order.
pub struct JobRangePage {
    ranges: Vec<JobGroup>,
    by_cluster: bool,
    /// The first job of the next page, if there is one.
    pub next_id: Option<JobId>,
}

struct JobGroup {
    first_id: JobId,
    first_ad: Arc<Ad>,
    last_proc: u32,
    job_count: u32,
    /// The attributes that say why the jobs are idle.
    idle_attributes: Option<Arc<Ad>>,
}

impl Schedd {
    /// Returns up to `page_size` ranges of the jobs that `query` selects, starting at `start_id`.
    pub fn list_job_ranges(&self, query: &JobGroupsQuery, start_id: JobId, page_size: usize) -> JobRangePage {
        let mut selected =
            self.queue.select_job_ranges(&query.selectors, start_id, |id| self.find_last_similar_job(id));
        let mut ranges = Vec::new();
        let mut cached = None;
        for (first_id, job, last_id) in selected.by_ref().take(page_size) {
            let idle_attributes = self.find_idle_cause(first_id, job).map(|cause| match &cached {
                Some((cached_cause, attributes)) if *cached_cause == cause => Arc::clone(attributes),
                _ => cached.insert((cause, self.build_idle_attributes(cause))).1.clone(),
            });
            ranges.push(JobGroup {
                first_id,
                first_ad: job.ad.clone(),
                last_proc: last_id.proc,
                job_count: last_id.proc - first_id.proc + 1,
                idle_attributes,
            });
        }
        JobRangePage { ranges, by_cluster: query.by_cluster, next_id: selected.next().map(|(id, ..)| id) }
    }

    /// Returns the end of the range from `id` in which all jobs are similar and have the same `IdleCause`.
    fn find_last_similar_job(&self, id: JobId) -> JobId {
        let last_id = self.queue.ranges.get_last_job(id);
        let Some(request) = self.queue.requests.find_containing(id) else { return last_id };
        let last_id = last_id.min(request.last_job);
        match self.barriers.find_next_job(id) {
            Some(gang_id) if gang_id == id => id,
            Some(gang_id) if gang_id <= last_id => JobId { proc: gang_id.proc - 1, ..gang_id },
            _ => last_id,
        }
    }

    fn build_idle_attributes(&self, cause: IdleCause) -> Arc<Ad> {
        let names = [&*attr::WAITING_CODE, &*attr::WAITING_REASON];
        let mut attributes: Ad = names.into_iter().zip(self.describe_idle_cause(cause)).collect();
        if let IdleCause::Negotiated(MatchStatus::Unmatched(PendingReason::Refused(refusal))) = cause {
            attributes.set(JobGroupsQuery::REFUSAL_CODE, refusal.code());
        }
        Arc::new(attributes)
    }
}

impl JobRangePage {
    /// Merges the ranges, and returns the ads that `JobGroupsQuery` describes.
    pub fn into_group_ads(self, viewer: &Identity) -> impl Iterator<Item = Ad> {
        let mut groups = Vec::<JobGroup>::new();
        let mut indexes = HashMap::new();
        for range in self.ranges {
            let index = *indexes.entry(range.build_key(self.by_cluster)).or_insert(groups.len());
            match groups.get_mut(index) {
                Some(group) => {
                    group.last_proc = range.last_proc;
                    group.job_count += range.job_count;
                }
                None => groups.push(range),
            }
        }
        let mut redaction = Redaction::for_viewer(viewer);
        groups.into_iter().map(move |group| group.build_ad(self.by_cluster, &mut redaction))
    }
}

impl JobGroup {
    fn build_key(&self, by_cluster: bool) -> Vec<Option<Expr>> {
        let mut key: Vec<_> = KEY_ATTRIBUTES.iter().map(|name| self.first_ad.get(name).cloned()).collect();
        if by_cluster {
            key.push(Some(i64::from(self.first_id.cluster).into()));
            key.push(self.first_ad.get(&*JOB_BATCH_NAME).cloned());
            key.push(self.has_computed_batch_name().then(|| i64::from(self.first_id.proc).into()));
        }
        if !by_cluster && self.is_starting() {
            key.push(self.first_ad.get(&*attr::ENTERED_CURRENT_STATUS).cloned());
        }
        key.extend(self.idle_attributes.iter().flat_map(|ad| ad.own()).map(|(_, expr)| Some(expr.clone())));
        key
    }

    fn is_starting(&self) -> bool {
        let code = self.idle_attributes.as_ref().and_then(|ad| ad.string(&*attr::WAITING_CODE));
        code.is_some_and(|code| STARTING_CODES.contains(&&*code))
    }

    fn has_computed_batch_name(&self) -> bool {
        self.first_ad.get(&*JOB_BATCH_NAME).is_some_and(|expr| expr.as_literal().is_none())
    }

    fn build_ad(&self, by_cluster: bool, redaction: &mut Redaction) -> Ad {
        let redacted_job = redaction.redact_job(&self.first_ad);
        let job = redacted_job.as_ref().unwrap_or(&self.first_ad);
        let mut names = Vec::from_iter(&*KEY_ATTRIBUTES);
        names.extend([&*attr::CLUSTER_ID, &*attr::PROC_ID, &*attr::ENTERED_CURRENT_STATUS]);
        if by_cluster {
            names.extend([&*JOB_BATCH_NAME, &*attr::Q_DATE, &*attr::TOTAL_SUBMIT_PROCS]);
            names.extend([&*dag_attr::DAGMAN_JOB_ID, &*dag_attr::DAG_NODES_DONE, &*dag_attr::DAG_NODES_TOTAL]);
        }
        let mut ad: Ad = if by_cluster && self.has_computed_batch_name() {
            // The client evaluates the name, which can read any attribute.
            job.clone()
        } else {
            names.into_iter().filter_map(|name| Some((name, job.get(name)?.clone()))).collect()
        };
        if let Some(idle_attributes) = &self.idle_attributes {
            ad.update(idle_attributes);
        }
        ad.set(JobGroupsQuery::JOB_COUNT, i64::from(self.job_count));
        if by_cluster {
            ad.set(JobGroupsQuery::LAST_PROC_ID, i64::from(self.last_proc));
        }
        ad
    }
}
