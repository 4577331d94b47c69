//! The runnable jobs, grouped into requests: ranges of equivalent jobs with consecutive ids. Each submitter's requests
//! are ordered by their priorities, then `QDate`, then id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kuntur_classad::{Ad, Reads};
use kuntur_model::{JOB_PRIORITY_ATTRIBUTES, JobId, JobPriorities, PendingReason, attr, get_submitter};

use super::get_id_range;

/// The attributes that the schedd itself needs to order and serve requests, regardless of the pool's policies.
const ALWAYS_SIGNIFICANT: [&str; 6] =
    ["AccountingGroup", "ConcurrencyLimits", "JobPrio", "Owner", "QDate", "Requirements"];

/// The negotiator's last result for a request.
#[derive(Clone, Debug, PartialEq)]
pub enum MatchStatus {
    New,
    Matched,
    Unmatched(PendingReason),
}

/// The sort key of a request. Job ids break ties.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct PriorityKey {
    submitter: Arc<str>,
    priorities: JobPriorities,
    queued_at: i64,
}

#[derive(Clone)]
pub struct Request {
    first_proc: u32,
    pub last_job: JobId,
    /// The ad that one of its jobs had when it was added.
    sample: Arc<Ad>,
    /// The significant attributes, and all attributes that they reference in `sample`.
    attribute_names: Arc<Reads>,
    priority_key: PriorityKey,
    pub match_status: MatchStatus,
    /// Whether the negotiator has been sent this ad under this `last_job`.
    pub is_advertised: bool,
}

impl Request {
    pub fn count(&self) -> u32 {
        self.last_job.proc - self.first_proc + 1
    }

    pub fn build_ad(&self) -> Ad {
        self.attribute_names.project(&self.sample)
    }

    fn is_followed_by(&self, job: JobId) -> bool {
        job.cluster == self.last_job.cluster && job.proc.checked_sub(1) == Some(self.last_job.proc)
    }

    fn is_equivalent_to(&self, job: &Ad) -> bool {
        self.attribute_names.alike(&self.sample, job)
    }

    fn is_unmatchable(&self) -> bool {
        matches!(&self.match_status, MatchStatus::Unmatched(reason) if reason.is_permanent())
    }

    /// Returns true if claim reuse may skip this request without a negotiation cycle.
    fn is_skippable(&self) -> bool {
        matches!(&self.match_status, MatchStatus::Unmatched(reason) if reason.is_unschedulable())
    }

    fn with_last_proc(self, proc: u32) -> Request {
        Request { last_job: JobId { proc, ..self.last_job }, is_advertised: false, ..self }
    }
}

pub struct RequestTable {
    /// A change takes effect at the next `regroup`.
    pub uid_domain: String,
    significant: Reads,
    by_last_job: BTreeMap<JobId, Request>,
    /// The requests that claim reuse may not skip, in priority order.
    reuse_order: BTreeSet<(PriorityKey, JobId)>,
    unmatchable_by_cluster: BTreeMap<u32, u32>,
    /// The attribute set of the most recently created request, for the next one to share.
    cached_attribute_names: Arc<Reads>,
    /// The requests that were added, removed or resized since the last update to the negotiator.
    pub dirty: BTreeSet<JobId>,
    /// Whether any of those changes has a cause other than claim reuse.
    pub is_urgent: bool,
}

impl RequestTable {
    pub fn new(uid_domain: String) -> RequestTable {
        RequestTable::with_significant_attributes(ALWAYS_SIGNIFICANT.into_iter().collect(), uid_domain)
    }

    fn with_significant_attributes(significant: Reads, uid_domain: String) -> RequestTable {
        RequestTable {
            uid_domain,
            cached_attribute_names: Arc::new(significant.clone()),
            significant,
            by_last_job: BTreeMap::new(),
            reuse_order: BTreeSet::new(),
            unmatchable_by_cluster: BTreeMap::new(),
            dirty: BTreeSet::new(),
            is_urgent: false,
        }
    }

    /// Rebuilds all requests from `jobs`. The new requests are unadvertised, with status `New`.
    pub fn regroup(&mut self, mut significant: Reads, jobs: impl Iterator<Item = (JobId, Arc<Ad>)>) {
        significant.extend(ALWAYS_SIGNIFICANT);
        significant.extend(&*JOB_PRIORITY_ATTRIBUTES);
        *self = RequestTable::with_significant_attributes(significant, std::mem::take(&mut self.uid_domain));
        self.extend(jobs);
    }

    /// Adds `jobs`, which must be in id order and belong to clusters that have no request yet.
    pub fn extend(&mut self, jobs: impl Iterator<Item = (JobId, Arc<Ad>)>) {
        let mut jobs = jobs.peekable();
        while let Some((id, ad)) = jobs.next() {
            let mut request = self.create_request(id, &ad);
            while let Some((id, _)) =
                jobs.next_if(|(id, ad)| request.is_followed_by(*id) && request.is_equivalent_to(ad))
            {
                request.last_job = id;
            }
            self.insert_and_mark_dirty(request);
            self.is_urgent = true;
        }
    }

    /// Adds a job, merging it with the adjacent requests that are equivalent.
    pub fn insert(&mut self, id: JobId, ad: &Arc<Ad>) {
        self.is_urgent = true;
        let mut take_neighbour = |proc: Option<u32>| {
            let last_job = self
                .find_containing(JobId { proc: proc?, ..id })
                .filter(|request| request.is_equivalent_to(ad))?
                .last_job;
            self.remove_and_mark_dirty(last_job)
        };
        let request = match (take_neighbour(id.proc.checked_sub(1)), take_neighbour(id.proc.checked_add(1))) {
            (before, Some(after)) => {
                Request { first_proc: before.map_or(id.proc, |before| before.first_proc), ..after }
            }
            (Some(before), None) => before.with_last_proc(id.proc),
            (None, None) => self.create_request(id, ad),
        };
        self.insert_and_mark_dirty(request);
    }

    fn create_request(&mut self, id: JobId, ad: &Arc<Ad>) -> Request {
        let attribute_names = self.significant.through(ad);
        if attribute_names != *self.cached_attribute_names {
            self.cached_attribute_names = Arc::new(attribute_names);
        }
        let priority_key = PriorityKey {
            submitter: get_submitter(ad, &self.uid_domain).unwrap_or_default().into(),
            priorities: JobPriorities::from_ad(ad),
            queued_at: ad.int(&*attr::Q_DATE).unwrap_or(0),
        };
        let sample = ad.clone();
        let attribute_names = self.cached_attribute_names.clone();
        Request {
            first_proc: id.proc,
            last_job: id,
            sample,
            attribute_names,
            priority_key,
            match_status: MatchStatus::New,
            is_advertised: false,
        }
    }

    /// Removes a job, if it is present.
    pub fn remove(&mut self, id: JobId) {
        self.is_urgent |= self.remove_without_urgency(id);
    }

    /// Removes a job without forcing an immediate update. Returns true if it was present.
    pub fn remove_without_urgency(&mut self, id: JobId) -> bool {
        let Some(request) = self
            .find_containing(id)
            .map(|request| request.last_job)
            .and_then(|last_job| self.remove_and_mark_dirty(last_job))
        else {
            return false;
        };
        if request.first_proc < id.proc {
            self.insert_and_mark_dirty(request.clone().with_last_proc(id.proc - 1));
        }
        if id < request.last_job {
            self.insert_and_mark_dirty(Request { first_proc: id.proc + 1, ..request });
        }
        true
    }

    /// Sets the status of a request, unless its ad has changed since it was advertised.
    pub fn set_match_status(&mut self, last_job: JobId, match_status: MatchStatus) {
        if self
            .by_last_job
            .get(&last_job)
            .is_some_and(|request| request.is_advertised && request.match_status != match_status)
            && let Some(request) = self.remove_from_indexes(last_job)
        {
            self.add_to_indexes(Request { match_status, ..request });
        }
    }

    pub fn get_mut(&mut self, last_job: JobId) -> Option<&mut Request> {
        self.by_last_job.get_mut(&last_job)
    }

    pub fn find_containing(&self, id: JobId) -> Option<&Request> {
        let (_, request) = self.by_last_job.range(id..=*get_id_range(id.cluster).end()).next()?;
        (request.first_proc <= id.proc).then_some(request)
    }

    /// Returns the first runnable job of `submitter`, skipping unschedulable requests.
    pub fn find_next_job(&self, submitter: &str) -> Option<JobId> {
        let min_key =
            PriorityKey { submitter: submitter.into(), priorities: JobPriorities::HIGHEST, queued_at: i64::MIN };
        let (priority_key, last_job) = self.reuse_order.range((min_key, *get_id_range(0).start())..).next()?;
        (*priority_key.submitter == *submitter)
            .then(|| JobId { proc: self.by_last_job[last_job].first_proc, ..*last_job })
    }

    pub fn find_first_job(&self, cluster: u32) -> Option<JobId> {
        self.by_last_job
            .range(get_id_range(cluster))
            .next()
            .map(|(_, request)| JobId { cluster, proc: request.first_proc })
    }

    pub fn find_first_pending_reason(&self, cluster: u32) -> Option<PendingReason> {
        match &self.by_last_job.range(get_id_range(cluster)).next()?.1.match_status {
            MatchStatus::Unmatched(reason) => Some(reason.clone()),
            MatchStatus::New | MatchStatus::Matched => None,
        }
    }

    pub fn count_unmatchable(&self, cluster: u32) -> u32 {
        self.unmatchable_by_cluster.get(&cluster).copied().unwrap_or(0)
    }

    fn insert_and_mark_dirty(&mut self, request: Request) {
        self.dirty.insert(request.last_job);
        self.add_to_indexes(request);
    }

    fn remove_and_mark_dirty(&mut self, last_job: JobId) -> Option<Request> {
        self.dirty.insert(last_job);
        self.remove_from_indexes(last_job)
    }

    fn add_to_indexes(&mut self, request: Request) {
        if request.is_unmatchable() {
            *self.unmatchable_by_cluster.entry(request.last_job.cluster).or_default() += request.count();
        }
        if !request.is_skippable() {
            self.reuse_order.insert((request.priority_key.clone(), request.last_job));
        }
        self.by_last_job.insert(request.last_job, request);
    }

    fn remove_from_indexes(&mut self, last_job: JobId) -> Option<Request> {
        let request = self.by_last_job.remove(&last_job)?;
        if request.is_unmatchable() {
            match self.count_unmatchable(last_job.cluster) - request.count() {
                0 => self.unmatchable_by_cluster.remove(&last_job.cluster),
                remaining_count => self.unmatchable_by_cluster.insert(last_job.cluster, remaining_count),
            };
        }
        if !request.is_skippable() {
            self.reuse_order.remove(&(request.priority_key.clone(), last_job));
        }
        Some(request)
    }
}
