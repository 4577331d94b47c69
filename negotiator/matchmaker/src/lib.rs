//! Matches jobs to slots. It uses no network, store or clock.
//!
//! The caller reports slots, claims and requests as they change, and the matchmaker caches results between cycles. A
//! cycle's plan depends only on the current inputs, never on the order of updates or on cached state.
//!
//! [`Matchmaker::run_cycle`] is the entry point. Its main loop, in `cycle`, takes the next submitter from `shares` and
//! that submitter's next job from `queues`. `placement` looks for a free slot in the `pool`; failing that, `preemption`
//! looks for victims. Both evaluate expressions through `index`, and skip the slots that `affinity` or `reservations`
//! exclude. Afterwards, `reasons` explains why the remaining jobs are pending, and `parking` excludes
//! those that keep failing from later cycles. The [`Accountant`] keeps the usage history from which the caller
//! supplies priorities.
//!
//! A *parent slot* is a static or partitionable slot, and its *row* is its position in the index. An *open match* is a
//! match that its startd has not yet reported as a claim. A *cap* is a quota, a ceiling or a concurrency limit.

mod accountant;
mod affinity;
#[cfg(feature = "audit")]
mod audit;
mod autocluster;
mod cache;
mod constraints;
mod cycle;
mod dry_run;
mod error;
mod evaluation_budget;
mod index;
mod match_context;
mod parking;
mod partial_match;
mod placement;
mod policy;
mod pool;
mod preemption;
mod queues;
mod reasons;
mod rebalance_policy;
mod reservations;
mod resource_grant;
mod share_report;
mod shares;
mod view;

use std::sync::Arc;

pub use accountant::{Account, Accountant};
pub use cycle::{Match, Victim};
pub use dry_run::{RunningClaim, TentativeMove};
pub use error::InputError;
pub use index::{BooleanExpr, Row, RowSet, compute_seed};
use kuntur_classad::{Ad, Mentions, Reads};
use kuntur_model::{ClaimId, ClaimInfo, ClaimStage, Gang, JobId, Refusal, attr, get_submitter};
pub use policy::{Policy, PriorityPolicy, Quota, check_range, strip_nice_group};
pub use pool::compute_slot_weight;
pub use reasons::{ReasonUpdate, ReusePermission};
pub use rebalance_policy::{BUDGET_EXHAUSTED, RebalancePolicy, Strategy};
pub use share_report::ShareLimit;
pub use shares::{AccountId, Cap, Group, SubmitterPriority, Weight, check_config};

use crate::cycle::Cycle;
use crate::evaluation_budget::EvaluationBudget;
use crate::index::RankIndexCache;
use crate::match_context::MatchContext;
use crate::placement::SlotSelector;
use crate::pool::{Allocation, MatchBackoff, Pool};
use crate::preemption::{EvictionHistory, RankPreemptionIndex};
use crate::queues::Queues;
use crate::reservations::Reservations;
use crate::shares::{Charge, UsageTracker};
use crate::view::CycleView;

pub struct Matchmaker {
    policy: Policy,
    pool: Pool,
    queues: Queues,
    usage_tracker: UsageTracker,
    rank_indexes: RankIndexCache,
    rank_preemption_index: RankPreemptionIndex,
    eviction_history: EvictionHistory,
    reservations: Reservations,
    next_claim: u64,
    attempt_count: u64,
    /// The catalog version from which the significant attributes were derived.
    autoclustered_version: Option<u64>,
}

/// A claim that a startd has reported.
#[derive(Clone, Debug)]
pub struct ReportedClaim<'a> {
    pub id: ClaimId,
    pub submitter: &'a str,
    /// The static or partitionable slot. `slot` is the static or dynamic slot whose ad describes the claim.
    pub parent_slot: &'a str,
    pub slot: &'a str,
    pub claim_info: ClaimInfo,
}

impl Matchmaker {
    /// Creates an empty matchmaker. Matches are numbered from `first_claim`, which must exceed the id of every reported
    /// claim.
    pub fn new(policy: Policy, first_claim: ClaimId) -> Matchmaker {
        let pool = Pool::new(policy.slot_weight.clone());
        let usage_tracker = UsageTracker::new(policy.shares.clone());
        Matchmaker {
            policy,
            pool,
            queues: Default::default(),
            usage_tracker,
            rank_indexes: Default::default(),
            rank_preemption_index: Default::default(),
            eviction_history: Default::default(),
            reservations: Default::default(),
            next_claim: first_claim.0,
            attempt_count: 0,
            autoclustered_version: None,
        }
    }

    /// Makes the matchmaker read a partitionable slot's ad as its total resources, regardless of its claims. A replay
    /// then need not update the ad for each job. Call it before `put_slot`.
    pub fn with_constant_slot_ads(mut self) -> Matchmaker {
        self.pool.has_constant_ads = true;
        self
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.usage_tracker = self.usage_tracker.clone_without_usage(policy.shares.clone());
        self.pool.recompute_weights(&mut self.usage_tracker, policy.slot_weight.clone());
        if policy.slot_weight != self.policy.slot_weight {
            self.reservations.clear();
        }
        self.reservations.add_usage_to(&mut self.usage_tracker);
        self.policy = policy;
        self.autoclustered_version = None;
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Adds or replaces a static, partitionable or dynamic slot, or removes it if the policy excludes it.
    pub fn put_slot(&mut self, name: &str, ad: Arc<Ad>) {
        if self.policy.constraints.excludes_slot(&ad) {
            return self.remove_slot(name);
        }
        self.pool.put_slot(&mut self.usage_tracker, name, ad);
    }

    pub fn has_slot(&self, name: &str) -> bool {
        self.pool.has_slot(name)
    }

    pub fn remove_slot(&mut self, name: &str) {
        self.pool.remove_slot(&mut self.usage_tracker, name);
    }

    pub fn next_claim(&self) -> ClaimId {
        ClaimId(self.next_claim)
    }

    /// Adds or replaces a claim, or converts an open match into one. From now on the slot's ad must account for it.
    pub fn put_claim(&mut self, ReportedClaim { id, submitter, parent_slot, slot, claim_info }: ReportedClaim) {
        self.next_claim = self.next_claim.max(id.0.saturating_add(1));
        let allocation = Allocation {
            id,
            account: self.usage_tracker.get_or_insert_account(submitter),
            slot_name: Some(slot.into()),
            planned_stage: claim_info.stage,
            claim_info,
        };
        self.pool.put_allocation(&mut self.usage_tracker, parent_slot, allocation);
    }

    /// Removes a claim or an open match. Its job stays matched until `release_job`.
    pub fn remove_claim(&mut self, id: ClaimId) {
        self.pool.remove_allocation(&mut self.usage_tracker, id);
    }

    /// Keeps the slot and the units of an ended claim allocated until `remove_claim`, if its submitter has a waiting
    /// gang and no preemptor is waiting on the parent slot. Returns whether it did.
    pub fn retain_slot_for_gang(&mut self, id: ClaimId) -> bool {
        let Some((row, allocation)) = self.pool.get_claim_row(id).zip(self.get_allocation(id)) else { return false };
        let parent_slot = &self.pool.parent_slots[row];
        let has_waiting_gang =
            self.queues.list_requests(allocation.account).any(|(_, request)| Gang::is_gang_job(&request.ad));
        if !has_waiting_gang
            || parent_slot.allocations.iter().any(|other| other.claim_info.stage == ClaimStage::Waiting)
        {
            return false;
        }
        // As with an open match, no slot ad accounts for it. The infinite rank prevents its preemption.
        let claim_info = ClaimInfo {
            stage: ClaimStage::Running,
            rank: f64::INFINITY,
            disruption_budget: None,
            ..allocation.claim_info.clone()
        };
        let placeholder = Allocation {
            id,
            account: allocation.account,
            slot_name: None,
            claim_info,
            planned_stage: ClaimStage::Running,
        };
        self.pool.put_allocation(&mut self.usage_tracker, &parent_slot.name.clone(), placeholder);
        true
    }

    pub fn get_claim_info(&self, id: ClaimId) -> Option<&ClaimInfo> {
        self.get_allocation(id).map(|allocation| &allocation.claim_info)
    }

    /// Returns the static or dynamic slot of a reported claim.
    pub fn get_claim_slot(&self, id: ClaimId) -> Option<&str> {
        self.get_allocation(id)?.slot_name.as_deref()
    }

    /// Returns whether the claim `id` counts against any configured limit, quota or ceiling.
    pub fn is_capped(&self, id: ClaimId) -> bool {
        self.get_allocation(id).is_some_and(|allocation| {
            self.usage_tracker.is_capped(Charge { weight: Weight::ZERO, ..allocation.to_charge() })
        })
    }

    fn get_allocation(&self, id: ClaimId) -> Option<&Allocation> {
        self.pool.parent_slots[self.pool.get_claim_row(id)?].get_allocation(id)
    }

    /// Adds or replaces the request for the `count` equivalent jobs that end with `last`. Fails if `ad` has no
    /// submitter.
    pub fn put_request(&mut self, schedd: &str, last: JobId, count: u32, ad: Arc<Ad>) -> Result<(), InputError> {
        let submitter = get_submitter(&ad, &self.policy.uid_domain).ok_or(InputError::NoOwner(last))?;
        self.queues.put_request(self.usage_tracker.get_or_insert_account(&submitter), schedd, last, count, ad);
        Ok(())
    }

    /// Changes the job count of a request. A `count` of zero removes it.
    pub fn resize_request(&mut self, schedd: &str, last: JobId, count: u32) {
        self.queues.resize_request(schedd, last, count);
    }

    /// Limits the number of jobs of `schedd` that are matched at once. `None` removes the limit.
    pub fn set_start_allowance(&mut self, schedd: &str, allowance: Option<u32>) {
        match allowance {
            Some(allowance) => self.queues.start_allowances.insert(schedd.to_owned(), allowance),
            None => self.queues.start_allowances.remove(schedd),
        };
    }

    pub fn withdraw_requests(&mut self, schedd: &str) {
        self.queues.remove_requests(schedd);
    }

    /// Excludes `job` from matching, as a cycle does for the job of an open match.
    pub fn mark_job_matched(&mut self, schedd: &str, job: JobId) {
        self.queues.mark_matched(&schedd.into(), job);
    }

    /// Makes a matched job eligible again, if a request still contains it.
    pub fn release_job(&mut self, schedd: &str, job: JobId) {
        self.queues.release_job(schedd, job);
    }

    /// Returns whether a request contains any job from `first` to `last`, which must be in one cluster.
    pub fn has_request_in_range(&self, schedd: &str, first: JobId, last: JobId) -> bool {
        self.queues.has_request_in_range(schedd, first, last)
    }

    pub fn is_job_matched(&self, schedd: &str, job: JobId) -> bool {
        self.queues.is_matched(schedd, job)
    }

    /// Returns the significant attributes of `job`, if a request contains it.
    pub fn get_waiting_job_ad(&mut self, schedd: &str, job: JobId) -> Option<Arc<Ad>> {
        self.queues.find_autocluster(schedd, job).map(|autocluster| autocluster.ad.clone())
    }

    /// Returns the submitter's first unmatched job at `schedd` whose significant attributes equal `job_ad`.
    pub fn find_equivalent_job(&mut self, submitter: &str, schedd: &str, job_ad: &Ad) -> Option<JobId> {
        let account = self.usage_tracker.get_or_insert_account(submitter);
        self.queues.find_job_with_ad(account, schedd, job_ad)
    }

    /// Returns whether slot selection would place the job of the waiting `claim`. Always false for a gang. Call it
    /// after a cycle, with that cycle's `now` and `seed`.
    pub fn has_free_slot_for(&mut self, claim: ClaimId, schedd: &str, job: JobId, now: i64, seed: u64) -> bool {
        self.pool.set_time(now);
        let mut evaluation_budget = EvaluationBudget::new(&self.policy, &self.pool, now);
        let autocluster = self.queues.find_autocluster(schedd, job).filter(|autocluster| {
            autocluster.gang.is_none() && evaluation_budget.check_autocluster(autocluster).is_ok()
        });
        // The job's own labels must not count. Otherwise a spread could allow a slot that the next cycle rejects.
        let own_allocation = self.pool.get_claim_row(claim).zip(self.get_allocation(claim));
        let count_own_labels = |sign| {
            if let Some((row, allocation)) = own_allocation {
                self.pool.label_index.borrow_mut().apply_delta(row, allocation, sign);
            }
        };
        count_own_labels(-1);
        let has_slot = autocluster
            .map(|autocluster| MatchContext::new(autocluster, &self.pool, now, seed, evaluation_budget.create_meter()))
            .is_some_and(|context| {
                let found = SlotSelector::default().find_slot(self.view(), None, &context);
                evaluation_budget.charge_search(&context).and(found).is_ok()
            });
        count_own_labels(1);
        has_slot
    }

    /// Records that `slot` rejected `job`. Equivalent jobs are not matched to it before `until`, unless the job or the
    /// slot changes.
    pub fn record_rejection(&mut self, slot: &str, job: Arc<Ad>, until: i64, reason: Refusal) {
        let mut reads = self.queues.reads().through(&job);
        reads.extend([&*attr::STATE, &*attr::PREEMPT_INPUTS]);
        if let Some(row) = self.pool.get_row(slot) {
            self.pool.add_backoff(row, MatchBackoff { job, reads, until, reason });
        }
    }

    /// Returns the next time at which a back-off or an entry of the eviction rate limit expires, so that a cycle may
    /// match more jobs.
    pub fn get_next_retry_time(&self) -> Option<i64> {
        let is_rate_limited = self.policy.preemption.as_ref().is_some_and(|policy| policy.is_rate_limited());
        self.pool
            .list_backoffs()
            .map(|(_, backoff)| backoff.until)
            .chain(self.eviction_history.get_next_expiry().filter(|_| is_rate_limited))
            .min()
    }

    /// Returns the job attributes that must be equal within one request.
    pub fn get_significant_attributes(&mut self) -> Reads {
        self.update_autoclusters();
        let mut reads = self.queues.reads().clone();
        reads.extend([&*attr::OWNER, &*attr::ACCOUNTING_GROUP, &*attr::Q_DATE]);
        reads.extend(&*kuntur_model::JOB_PRIORITY_ATTRIBUTES);
        reads
    }

    /// Runs a negotiation cycle and returns its matches, which now count as open. `get_priority` is called for each
    /// submitter.
    pub fn run_cycle(&mut self, now: i64, seed: u64, get_priority: &dyn Fn(&str) -> SubmitterPriority) -> Vec<Match> {
        self.pool.expire_backoffs(now);
        self.rank_indexes.evict_unused();
        self.rank_preemption_index.evict_unused();
        self.queues.evict_unused();
        self.pool.evict_unused();
        self.pool.set_time(now);
        self.remove_unused_accounts();
        self.update_autoclusters();
        self.reservations.reconcile(&self.pool, &mut self.queues, &mut self.usage_tracker, now);
        self.usage_tracker.refresh(self.pool.weight, get_priority);
        Cycle::new(self, now, seed).run()
    }

    /// Removes the accounts without jobs or claims, once there are many.
    fn remove_unused_accounts(&mut self) {
        if self.usage_tracker.needs_compaction() {
            let allocations = self
                .pool
                .parent_slots
                .iter()
                .flat_map(|parent_slot| &parent_slot.allocations)
                .map(|allocation| allocation.account);
            let used_accounts =
                allocations.chain(self.queues.list_waiting_accounts()).chain(self.eviction_history.list_accounts());
            self.usage_tracker.retain_accounts(used_accounts.chain(self.reservations.list_accounts()).collect());
            // Autoclusters are keyed by account id, and ids are reused.
            self.autoclustered_version = None;
        }
    }

    /// Recomputes the autoclusters if the significant attributes have changed.
    fn update_autoclusters(&mut self) {
        let version = Some(self.pool.index.catalog_version());
        if self.autoclustered_version == version {
            return;
        }
        let mut reads =
            Reads::from_iter([&*attr::REQUIREMENTS, &*attr::RANK, &*attr::JOB_PRIO, &*attr::CONCURRENCY_LIMITS]);
        reads.extend([&*attr::JOB_UNIVERSE, &*attr::MIN_HOSTS, &*attr::MAX_HOSTS, &*attr::ALLOCATION_RULE]);
        reads.extend([&*attr::JOB_LABELS, &*attr::AFFINITY, &*attr::ANTI_AFFINITY, &*attr::SPREAD]);
        reads.extend([&*attr::GANG_RESTARTS, &*attr::NEVER_PREEMPTS, &*attr::ALLOWED_EXECUTE_DURATION]);
        reads.extend(&self.pool.request_attributes);
        for expr in self.policy.list_job_exprs() {
            reads.add(&Mentions::of(expr));
        }
        self.pool.index.add_job_reads(&mut reads);
        if std::mem::replace(&mut self.autoclustered_version, version).is_none() || reads != *self.queues.reads() {
            self.queues.set_significant_attributes(reads);
        }
    }

    /// Returns how many times all cycles so far have tried to place a job, which measures their work.
    pub fn attempt_count(&self) -> u64 {
        self.attempt_count
    }

    pub fn usage_tracker(&self) -> &UsageTracker {
        &self.usage_tracker
    }

    fn view(&self) -> CycleView<'_> {
        let Matchmaker { policy, pool, usage_tracker, rank_indexes, reservations, .. } = self;
        CycleView { policy, pool, usage_tracker, rank_indexes, reservations, gang_exclusions: None }
    }
}
