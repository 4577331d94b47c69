//! The job order rule: each submitter's queue of waiting jobs, indexed by autocluster.

mod account_queue;
mod request;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;
use std::sync::Arc;

pub use account_queue::{AccountQueue, AutoclustersByHead};
use kuntur_classad::{Ad, Reads};
use kuntur_model::JobId;
pub use request::{QueueKey, Request};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::autocluster::Autocluster;
use crate::cache::Cache;
use crate::shares::AccountId;

#[derive(Default)]
pub struct Queues {
    pub by_account: Vec<AccountQueue>,
    by_schedd: FxHashMap<Rc<str>, ScheddQueue>,
    autoclusters: AutoclusterTable,
    /// The maximum number of matched jobs, for each schedd that has one.
    pub start_allowances: FxHashMap<String, u32>,
}

#[derive(Default)]
struct AutoclusterTable {
    cache: Cache<(AccountId, Arc<Ad>), Autocluster>,
    /// The significant attributes: those that matching reads.
    reads: Reads,
}

impl AutoclusterTable {
    fn get_autocluster(&mut self, account: AccountId, job: &Ad) -> Rc<Autocluster> {
        let ad = Arc::new(self.reads.through(job).project(job));
        self.cache.get_or_insert_with((account, ad.clone()), || Autocluster::new(account, ad))
    }
}

#[derive(Default)]
struct ScheddQueue {
    /// Each request's account and queue key, by its last job.
    requests: BTreeMap<JobId, (AccountId, QueueKey)>,
    /// The jobs of open matches.
    matched: FxHashSet<JobId>,
}

impl Queues {
    pub fn reads(&self) -> &Reads {
        &self.autoclusters.reads
    }

    /// Sets the significant attributes to `reads`, and recomputes all autoclusters.
    pub fn set_significant_attributes(&mut self, reads: Reads) {
        self.autoclusters = AutoclusterTable { cache: Cache::default(), reads };
        for (account, queue) in self.by_account.iter_mut().enumerate() {
            let mut requests = std::mem::take(queue).requests;
            for (key, request) in &mut requests {
                request.autocluster = self.autoclusters.get_autocluster(account, &request.ad);
                queue.set_waiting(&request.autocluster, key, request.is_waiting(key));
            }
            queue.requests = requests;
        }
    }

    pub fn evict_unused(&mut self) {
        self.autoclusters.cache.evict_if_doubled();
        self.by_schedd.retain(|_, queue| !(queue.requests.is_empty() && queue.matched.is_empty()));
    }

    pub fn put_request(&mut self, account: AccountId, schedd: &str, last_job: JobId, count: u32, ad: Arc<Ad>) {
        self.remove_request(schedd, last_job);
        let Some(first_proc) = get_first_proc(last_job, count) else { return };
        let schedd = self.by_schedd.get_key_value(schedd).map_or_else(|| schedd.into(), |(name, _)| name.clone());
        let key = QueueKey::new(schedd.clone(), last_job, &ad);
        let schedd_queue = self.by_schedd.entry(schedd).or_default();
        schedd_queue.requests.insert(last_job, (account, key.clone()));
        let autocluster = self.autoclusters.get_autocluster(account, &ad);
        let mut request = Request::new(ad, autocluster, first_proc);
        request.skip_matched(&key, &schedd_queue.matched);
        self.by_account.resize_with(self.by_account.len().max(account + 1), AccountQueue::default);
        let queue = &mut self.by_account[account];
        queue.set_waiting(&request.autocluster, &key, request.is_waiting(&key));
        queue.requests.insert(key, request);
    }

    pub fn resize_request(&mut self, schedd: &str, last_job: JobId, count: u32) {
        let Some(first_proc) = get_first_proc(last_job, count) else { return self.remove_request(schedd, last_job) };
        let Some(ScheddQueue { requests, matched }) = self.by_schedd.get(schedd) else { return };
        let Some((account, key)) = requests.get(&last_job) else { return };
        self.by_account[*account].update_request(key, matched, |request| {
            let has_grown = first_proc < request.first_proc;
            request.next_proc = if has_grown { first_proc.into() } else { request.next_proc.max(first_proc.into()) };
            request.first_proc = first_proc;
        });
    }

    fn remove_request(&mut self, schedd: &str, last_job: JobId) {
        let Some((account, key)) = self.by_schedd.get_mut(schedd).and_then(|queue| queue.requests.remove(&last_job))
        else {
            return;
        };
        let queue = &mut self.by_account[account];
        if let Some(request) = queue.requests.remove(&key) {
            queue.set_waiting(&request.autocluster, &key, false);
            queue.unreported.remove(&key);
        }
    }

    /// Removes all requests of `schedd`.
    pub fn remove_requests(&mut self, schedd: &str) {
        while let Some(last_job) = self.by_schedd.get(schedd).and_then(|queue| queue.requests.keys().next_back()) {
            self.remove_request(schedd, *last_job);
        }
    }

    /// Returns whether `schedd` could not start another matched job.
    pub fn is_schedd_at_limit(&self, schedd: &str) -> bool {
        let count_matched = || self.by_schedd.get(schedd).map_or(0, |queue| queue.matched.len());
        self.start_allowances.get(schedd).is_some_and(|allowance| count_matched() >= *allowance as usize)
    }

    /// Returns whether every schedd that has a request is at its limit.
    pub fn are_all_schedds_at_limit(&self) -> bool {
        self.by_schedd.iter().all(|(schedd, queue)| queue.requests.is_empty() || self.is_schedd_at_limit(schedd))
    }

    pub fn mark_matched(&mut self, schedd: &Rc<str>, job: JobId) {
        self.by_schedd.entry(schedd.clone()).or_default().matched.insert(job);
        self.update_next_job(schedd, job);
    }

    /// Makes `job` eligible for matching again, if a request still contains it.
    pub fn release_job(&mut self, schedd: &str, job: JobId) {
        if let Some(queue) = self.by_schedd.get_mut(schedd) {
            queue.matched.remove(&job);
        }
        self.update_next_job(schedd, job);
    }

    /// Updates the request that contains `job`, if any, after `job` was matched or released.
    fn update_next_job(&mut self, schedd: &str, job: JobId) {
        let Some(ScheddQueue { requests, matched }) = self.by_schedd.get(schedd) else { return };
        let Some((_, (account, key))) = requests.range(job..).next() else { return };
        self.by_account[*account].update_request(key, matched, |request| {
            if contains_job(key, request, job) && !matched.contains(&job) {
                request.next_proc = request.next_proc.min(job.proc.into());
            }
        });
    }

    /// Returns the first unmatched job of the request at `key`, even if a schedd has sent overlapping requests.
    pub fn find_next_job(&mut self, account: AccountId, key: &QueueKey) -> Option<JobId> {
        self.by_account[account].update_request(key, &self.by_schedd[&key.schedd].matched, |_| {})
    }

    pub fn has_request_in_range(&self, schedd: &str, first: JobId, last_job: JobId) -> bool {
        let next = self.by_schedd.get(schedd).and_then(|queue| queue.requests.range(first..).next());
        next.is_some_and(|(request_last_job, (account, key))| {
            request_last_job.cluster == last_job.cluster
                && self.by_account[*account].requests[key].first_proc <= last_job.proc
        })
    }

    pub fn is_matched(&self, schedd: &str, job: JobId) -> bool {
        self.by_schedd.get(schedd).is_some_and(|queue| queue.matched.contains(&job))
    }

    #[cfg(feature = "audit")]
    pub fn list_matched_jobs(&self) -> impl Iterator<Item = (&Rc<str>, JobId)> {
        self.by_schedd.iter().flat_map(|(schedd, queue)| queue.matched.iter().map(move |job| (schedd, *job)))
    }

    /// Returns the request that contains `job`.
    pub fn find_request(&self, schedd: &str, job: JobId) -> Option<(&QueueKey, &Request)> {
        let (_, (account, key)) = self.by_schedd.get(schedd)?.requests.range(job..).next()?;
        let request = self.get_request(*account, key)?;
        contains_job(key, request, job).then_some((key, request))
    }

    pub fn find_autocluster(&self, schedd: &str, job: JobId) -> Option<Rc<Autocluster>> {
        self.find_request(schedd, job).map(|(_, request)| request.autocluster.clone())
    }

    /// Returns the first unmatched job of `account` at `schedd` whose significant attributes equal `ad`.
    pub fn find_job_with_ad(&self, account: AccountId, schedd: &str, ad: &Ad) -> Option<JobId> {
        let waiting = self.autoclusters.cache.get(&(account, Arc::new(ad.clone())))?.waiting_requests.borrow();
        let key = waiting.iter().find(|key| *key.schedd == *schedd)?;
        Some(self.get_request(account, key)?.get_next_job(key))
    }

    pub fn list_waiting_accounts(&self) -> impl Iterator<Item = AccountId> {
        (0..self.by_account.len()).filter(|account| !self.by_account[*account].requests.is_empty())
    }

    pub fn list_requests(&self, account: AccountId) -> impl Iterator<Item = (&QueueKey, &Request)> {
        self.by_account.get(account).into_iter().flat_map(|queue| &queue.requests)
    }

    pub fn get_request(&self, account: AccountId, key: &QueueKey) -> Option<&Request> {
        self.by_account.get(account)?.requests.get(key)
    }

    /// Returns how many waiting jobs the request at `key` has, or zero unless its significant attributes equal `ad`.
    pub fn count_waiting_with_ad(&self, account: AccountId, key: &QueueKey, ad: &Arc<Ad>) -> usize {
        let request = self.get_request(account, key).filter(|request| request.autocluster.ad == *ad);
        request.map_or(0, |request| request.count_waiting(key))
    }

    /// Returns the submitter's first request after `key` whose significant attributes equal `ad`.
    pub fn find_next_with_ad(&self, account: AccountId, key: &QueueKey, ad: &Arc<Ad>) -> Option<QueueKey> {
        let mut later_requests = self.by_account.get(account)?.requests.range((Excluded(key), Unbounded));
        later_requests.find(|(_, request)| request.autocluster.ad == *ad).map(|(key, _)| key.clone())
    }

    /// Returns the cores that the account's waiting jobs request, which approximates their weight.
    pub fn sum_requested_cores(&self, account: AccountId) -> f64 {
        self.list_requests(account).map(|(key, request)| request.count_waiting(key) as f64 * request.get_cores()).sum()
    }
}

/// Returns whether `request` contains `job`, which must not be after `key.last_job`.
fn contains_job(key: &QueueKey, request: &Request, job: JobId) -> bool {
    key.last_job.cluster == job.cluster && request.first_proc <= job.proc
}

fn get_first_proc(last_job: JobId, count: u32) -> Option<u32> {
    Some(last_job.proc.saturating_sub(count.checked_sub(1)?))
}
