//! Reserves cluster ids, and validates a submission and converts it to job ads.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use kuntur_classad::{Ad, Context, Expr, Meter, Name, Value};
use kuntur_model::{GangFailurePolicy, JobId, JobStatus, Now, attr, hold_code};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{ClusterJobs, ClusterReservation, SubmitRequest, SubmitResponse};
use kuntur_protocol::credentials::Identity;

use super::formulas::fold_submission;
use super::staging::{Batch, SubmissionId, SubmissionPhase, split_into_batches};
use super::{Admission, AdmittedSubmission, QuotaUsage};
use crate::state::job::expansion;
use crate::state::job::transitions::mark_held;
use crate::state::policy::periodic::INLINE_STEP_BUDGET;
use crate::state::{Schedd, ScheddIdentity, Settings};
use crate::store::{Change, StoredCluster};

/// Above this count, the oldest reservation is dropped.
const MAX_RESERVED_IDS: usize = 100_000;

/// The cluster ids that are reserved and unused, with their owners. Reservations do not survive a restart.
pub struct ReservedClusterIds {
    last_id: u32,
    owners_by_id: BTreeMap<u32, String>,
}

impl ReservedClusterIds {
    pub fn starting_after(last_id: u32) -> ReservedClusterIds {
        ReservedClusterIds { last_id, owners_by_id: BTreeMap::new() }
    }
}

impl Schedd {
    pub fn reserve_cluster_id(&mut self, caller: &Identity) -> Result<ClusterReservation, ApiError> {
        let cluster = self.cluster_ids.last_id.checked_add(1);
        let cluster =
            cluster.ok_or_else(|| ApiError::Unavailable("this schedd has used all its cluster ids".into()))?;
        self.cluster_ids.last_id = cluster;
        self.cluster_ids.owners_by_id.insert(cluster, caller.name.clone());
        if self.cluster_ids.owners_by_id.len() > MAX_RESERVED_IDS {
            self.cluster_ids.owners_by_id.pop_first();
        }
        self.effects.changes.push(Change::LastCluster(cluster));
        Ok(ClusterReservation { cluster, config: self.settings.config.clone() })
    }

    pub(crate) fn get_last_cluster(&self) -> u32 {
        self.cluster_ids.last_id
    }

    /// Makes the next cluster id higher than `last_id`.
    pub(crate) fn skip_clusters_through(&mut self, last_id: u32) {
        self.cluster_ids.last_id = self.cluster_ids.last_id.max(last_id);
    }

    pub(crate) fn count_jobs(&self) -> usize {
        let queued_counts = self.queue.owners().map(|(_, counts)| counts.total());
        queued_counts.chain(self.staged_submissions.values().map(|staged| staged.pending_job_count)).sum()
    }

    /// Releases an unused reservation. Only the latest id is reused, because ids must increase in reservation order.
    pub fn release_cluster_id(&mut self, caller: &Identity, cluster: u32) {
        if self.cluster_ids.owners_by_id.get(&cluster) == Some(&caller.name) {
            self.cluster_ids.owners_by_id.remove(&cluster);
            if cluster == self.cluster_ids.last_id {
                self.cluster_ids.last_id -= 1;
                self.effects.changes.push(Change::LastCluster(self.cluster_ids.last_id));
            }
        }
    }

    /// Adds all the jobs of `submit` to the queue, however many batches they take.
    pub fn submit(&mut self, caller: &Identity, submit: SubmitRequest, now: Now) -> Result<SubmitResponse, ApiError> {
        let (response, staged_id) = self.begin_submission(caller, submit, now)?;
        if let Some(id) = staged_id {
            while self.advance_submission(id, now)? != SubmissionPhase::Complete {}
        }
        Ok(response)
    }

    /// Admits `submit`. If it takes several batches, this also returns the id for [`Self::advance_submission`].
    pub fn begin_submission(
        &mut self,
        caller: &Identity,
        submit: SubmitRequest,
        now: Now,
    ) -> Result<(SubmitResponse, Option<SubmissionId>), ApiError> {
        let prepared = PreparedSubmission::new(&self.identity, &self.settings.admission, caller, submit, now)?;
        self.accept_submission(prepared, now)
    }

    pub(crate) fn get_admission(&self) -> Arc<Admission> {
        self.settings.admission.clone()
    }

    pub(crate) fn accept_submission(
        &mut self,
        prepared: PreparedSubmission,
        now: Now,
    ) -> Result<(SubmitResponse, Option<SubmissionId>), ApiError> {
        let PreparedSubmission { owner, cluster_ids, job_count, batches, quota_usage, response } = prepared;
        if let Some(id) = cluster_ids.iter().find(|id| self.cluster_ids.owners_by_id.get(id) != Some(&owner)) {
            let cause = "the id is already used, belongs to another user, or was reserved before the schedd restarted";
            return Err(ApiError::BadRequest(format!("{owner} cannot submit cluster {id}: {cause}; submit again")));
        }
        self.check_user_enabled(&owner)?;
        self.check_job_limits(&owner, job_count).map_err(ApiError::PayloadTooLarge)?;
        self.settings.admission.check_quotas(&self.queue.quota_usage, &quota_usage).map_err(ApiError::BadRequest)?;
        for id in &cluster_ids {
            self.cluster_ids.owners_by_id.remove(id);
        }
        self.queue.quota_usage.add(quota_usage);
        Ok((response, self.add_submission(owner, job_count, batches, now)))
    }

    fn check_job_limits(&self, owner: &str, job_count: usize) -> Result<(), String> {
        let staged = self.staged_submissions.values().filter(|staged| staged.owner == owner);
        let queued_count =
            self.queue.count_owner_jobs(owner) + staged.map(|staged| staged.pending_job_count).sum::<usize>();
        let Settings { max_jobs_per_submission, max_jobs_per_owner, .. } = &self.settings;
        if job_count > *max_jobs_per_submission {
            Err(format!(
                "this submission has {job_count} jobs, and MAX_JOBS_PER_SUBMISSION is {max_jobs_per_submission}; submit it in parts"
            ))
        } else if queued_count + job_count > *max_jobs_per_owner {
            Err(format!(
                "{owner} has {queued_count} jobs in the queue, and {job_count} more would exceed MAX_JOBS_PER_OWNER, which is {max_jobs_per_owner}"
            ))
        } else {
            Ok(())
        }
    }
}

/// A submission that has been validated and converted to job ads. That does not need the queue, so it can run on
/// another thread.
pub struct PreparedSubmission {
    owner: String,
    cluster_ids: Vec<u32>,
    job_count: usize,
    batches: VecDeque<Batch>,
    quota_usage: QuotaUsage,
    response: SubmitResponse,
}

impl PreparedSubmission {
    pub fn new(
        identity: &ScheddIdentity,
        admission: &Admission,
        caller: &Identity,
        mut submit: SubmitRequest,
        now: Now,
    ) -> Result<PreparedSubmission, ApiError> {
        fold_submission(&mut submit, &caller.name, now).map_err(ApiError::BadRequest)?;
        if !submit.clusters.is_sorted_by(|previous, next| previous.id < next.id) {
            return Err(ApiError::BadRequest("the cluster ids of a submission must be strictly increasing".into()));
        }
        let job_count = submit.job_count();
        let clusters = submit.clusters.into_iter().map(|cluster| identity.prepare_cluster(&caller.name, cluster, now));
        let admitted = clusters.collect::<Result<_, _>>().and_then(|clusters| admission.admit(clusters, now));
        let AdmittedSubmission { clusters, quota_usage, warnings } = admitted.map_err(ApiError::BadRequest)?;
        let was_rewritten = clusters.iter().any(|cluster| cluster.ad.contains(&*attr::UNTRANSFORMED));
        Ok(PreparedSubmission {
            owner: caller.name.clone(),
            cluster_ids: clusters.iter().map(|cluster| cluster.id).collect(),
            job_count,
            batches: split_into_batches(clusters),
            quota_usage,
            response: SubmitResponse { warnings, was_rewritten },
        })
    }

    /// Iterates over its clusters. A large one is in several parts.
    pub fn iter_cluster_parts(&self) -> impl Iterator<Item = &StoredCluster> {
        self.batches.iter().flatten()
    }
}

impl ScheddIdentity {
    fn prepare_cluster(
        &self,
        owner: &str,
        ClusterJobs { id: cluster, ad: cluster_ad, jobs }: ClusterJobs,
        now: Now,
    ) -> Result<StoredCluster, String> {
        if jobs.is_empty() {
            return Err("a cluster needs at least one job".into());
        }
        cluster_ad.check_headroom().map_err(|error| format!("cluster {cluster}: {error}"))?;
        attr::check_literal_attributes(&cluster_ad)?;
        let size = jobs.len() as u32;
        let base = Arc::new(self.build_cluster_ad(cluster_ad, owner, cluster, size, now));
        let build_job = |(proc, layer)| {
            let id = JobId { cluster, proc };
            let ad = self.build_job_ad(layer, &base, id, now).map_err(|error| format!("job {id}: {error}"))?;
            Ok((proc, Arc::new(ad)))
        };
        let jobs = (0..).zip(jobs).map(build_job).collect::<Result<_, String>>()?;
        Ok(StoredCluster { id: cluster, size, ad: base, jobs })
    }

    fn build_cluster_ad(&self, submitted: Ad, owner: &str, cluster: u32, size: u32, now: Now) -> Ad {
        let mut ad = Ad::default().with(&*attr::JOB_STATUS, JobStatus::Idle as i64).with(&*attr::JOB_PRIO, 0);
        ad.extend(iter_user_attributes(&submitted));
        for name in attr::JOB_COUNTERS {
            ad.set(name, 0);
        }
        for name in attr::JOB_TIMES {
            ad.set(name, 0.0);
        }
        ad.with(&*attr::OWNER, owner)
            .with("MyType", "Job")
            .with("TargetType", "Machine")
            .with(&*attr::USER, format!("{owner}@{}", self.uid_domain))
            .with(&*attr::CLUSTER_ID, i64::from(cluster))
            .with(&*attr::TOTAL_SUBMIT_PROCS, i64::from(size))
            .with(&*attr::Q_DATE, now.unix())
            .with(&*attr::ENTERED_CURRENT_STATUS, now.unix())
            .with(&*attr::EXIT_BY_SIGNAL, false)
    }

    fn build_job_ad(&self, layer: Ad, base: &Arc<Ad>, id: JobId, now: Now) -> Result<Ad, String> {
        let global_id = format!("{}#{id}#{}", self.name, now.unix());
        let ids = [(&*attr::PROC_ID, i64::from(id.proc).into()), (&*attr::GLOBAL_JOB_ID, global_id.into())];
        // Layers built with `collect` share one name table, unlike those built with `set`.
        let mut ad = iter_user_attributes(&layer).chain(ids).collect::<Ad>().with_base(base.clone());
        validate_job(&mut ad)?;
        match fold_to_integer(&mut ad, &attr::JOB_STATUS).and_then(|_| JobStatus::from_ad(&ad)) {
            Some(JobStatus::Idle) => {}
            Some(JobStatus::Held) => mark_held(&mut ad, "submitted on hold", hold_code::SUBMITTED_ON_HOLD, 0),
            _ => return Err("JobStatus must be 1 (idle) or 5 (held)".into()),
        }
        Ok(ad)
    }
}

fn iter_user_attributes(ad: &Ad) -> impl Iterator<Item = (&Name, Expr)> {
    ad.iter()
        .filter(|(name, _)| !attr::SCHEDD_MANAGED.contains(name) && expansion::get_original_name(name).is_none())
        .map(|(name, expr)| (name, expr.clone()))
}

/// Checks the invariants that the schedd relies on in every job ad.
pub fn validate_job(job: &mut Ad) -> Result<(), String> {
    job.check_headroom()?;
    attr::check_literal_attributes(job)?;
    validate_paths(job)?;
    GangFailurePolicy::from_ad(job)?;
    let priority = fold_to_integer(job, &attr::JOB_PRIO).and_then(|priority| i32::try_from(priority).ok());
    priority.map(drop).ok_or_else(|| format!("JobPrio must be an integer from {} to {}", i32::MIN, i32::MAX))
}

fn validate_paths(job: &Ad) -> Result<(), &'static str> {
    let has_container_entrypoint = || job.holds(&*attr::WANT_DOCKER) || job.holds(&*attr::WANT_CONTAINER);
    if job.string(&*attr::CMD).is_none_or(|program| program.is_empty() && !has_container_entrypoint()) {
        return Err("Cmd must name the program to run");
    }
    if job.string(&*attr::IWD).is_none_or(|directory| !directory.starts_with('/')) {
        return Err("Iwd must be the absolute path of a directory");
    }
    Ok(())
}

/// Replaces attribute `name` with its integer value, because the queue's order must not change over time.
fn fold_to_integer(job: &mut Ad, name: &Name) -> Option<i64> {
    let Value::Int(value) = Context::new(job).metered(&Meter::new(INLINE_STEP_BUDGET)).attribute(name) else {
        return None;
    };
    if job.get(name) != Some(&Expr::from(value)) {
        job.set(name, value);
    }
    Some(value)
}
