//! Autoclusters: jobs of one submitter whose significant attributes are equal, with their cached match results.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::{Ad, Name};
use kuntur_model::attr::evaluate_without_target;
use kuntur_model::{Affinities, ConcurrencyLimits, Gang, JobId, PendingReason, PlacementInfo, attr};

use crate::index::{EvalContext, MemoizedExpr, RankExprs, RequirementsFilter, Row, SlotIndex, Version, compute_seed};
use crate::pool::ResourceDemand;
use crate::queues::QueueKey;
use crate::shares::{AccountId, Charge, Weight};

pub struct Autocluster {
    pub account: AccountId,
    /// Only the significant attributes.
    pub ad: Arc<Ad>,
    pub priority: i32,
    pub limits: ConcurrencyLimits,
    pub gang: Option<Gang>,
    pub placement: PlacementInfo,
    pub never_preempts: bool,
    /// Why its gang or affinity attributes are invalid. `submit` validates them, so only an edit or another client can
    /// cause this.
    pub validation_error: Option<String>,
    /// Whether evaluating `ConcurrencyLimits` exceeded its step budget. The limits are then unknown, and the jobs never
    /// run.
    pub limits_exceed_budget: bool,
    /// The time at which a search last exceeded its step budget.
    pub over_budget_since: Cell<Option<i64>>,
    /// The seed of `random()`. If a job can call it, all attributes are significant, including the id, so the job has
    /// its own autocluster.
    pub seed: u64,
    /// Its requests that have an unmatched job. `AccountQueue` maintains this set.
    pub waiting_requests: RefCell<BTreeSet<QueueKey>>,
    /// Why a cycle last failed to place one of its jobs.
    pub cycle_reason: RefCell<Option<PendingReason>>,
    /// The more specific reason that `take_reason_updates` last derived from `cycle_reason`.
    pub reported_reason: RefCell<Option<PendingReason>>,
    cache: RefCell<Option<Rc<MatchCache>>>,
    last_granted: RefCell<Arc<[(Name, i64)]>>,
}

/// An autocluster's compiled expressions and cached search results. It persists across cycles.
pub struct MatchCache {
    epoch: u64,
    time: i64,
    pub filter: RequirementsFilter,
    pub rank_exprs: OnceCell<RankExprs>,
    pub machine_rank: OnceCell<Rc<MemoizedExpr>>,
    /// The version of `Pool::free_slot_changes` at which no free slot matched.
    pub no_free_slot: Cell<Option<Version>>,
    /// The version of `Pool::claim_changes` at which Machine Rank allowed no preemption, and the pending reason.
    pub no_victims: RefCell<Option<(Version, PendingReason)>>,
    /// The job's demand on each slot layout, as of a generation of `Pool::layouts`.
    pub demands: RefCell<(u64, Vec<Option<Rc<ResourceDemand>>>)>,
    /// The best partial match, as of a version of `Pool::ad_changes`.
    pub best_partial_match: Cell<Option<(Version, BestPartialMatch)>>,
    /// Whether the gang fits in the empty pool, as of a version of `Pool::ad_changes`.
    pub gang_fits_empty_pool: Cell<Option<(Version, bool)>>,
}

/// How closely a slot would match a job if the pool were empty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatchLevel {
    None,
    /// The job's `Requirements` are true, but the slot's are not.
    JobOnly,
    /// Both will be true if the startd's probe finds that it can run containers.
    Probing,
    /// Both are true, but the slot's state accepts no jobs.
    OutOfService,
    Full,
}

/// The best match level, and a row that has it.
pub type BestPartialMatch = (MatchLevel, Row);

pub fn get_finite_number(job: &Ad, name: &Name) -> Option<f64> {
    evaluate_without_target(job, name)?.as_number().filter(|number| number.is_finite())
}

pub fn get_job_priority(job: &Ad) -> i32 {
    get_finite_number(job, &attr::JOB_PRIO).unwrap_or(0.0) as i32
}

impl Autocluster {
    pub fn new(account: AccountId, ad: Arc<Ad>) -> Autocluster {
        let seed = JobId::from_ad(&ad).map_or(0, compute_seed);
        let limits_exceed_budget = evaluate_without_target(&ad, &attr::CONCURRENCY_LIMITS).is_none();
        let limits = if limits_exceed_budget { ConcurrencyLimits::default() } else { ConcurrencyLimits::from_ad(&ad) };
        let gang = Gang::from_ad(&ad);
        let placement = PlacementInfo::from_ad(&ad);
        Autocluster {
            account,
            priority: get_job_priority(&ad),
            limits,
            validation_error: gang.clone().err().or_else(|| Affinities::from_ad(&ad).err()).map(String::from),
            gang: gang.unwrap_or_default(),
            placement,
            never_preempts: evaluate_without_target(&ad, &attr::NEVER_PREEMPTS).is_some_and(|value| value.holds()),
            limits_exceed_budget,
            over_budget_since: Default::default(),
            seed,
            ad,
            waiting_requests: Default::default(),
            cycle_reason: Default::default(),
            reported_reason: Default::default(),
            cache: Default::default(),
            last_granted: Default::default(),
        }
    }

    /// Returns the minimum number of slots with which a job can start.
    pub fn get_min_members(&self) -> u32 {
        self.gang.map_or(1, |gang| gang.min_size)
    }

    pub fn to_charge(&self, weight: Weight) -> Charge<'_> {
        Charge { account: self.account, weight, limits: &self.limits }
    }

    /// Returns `resources` as a shared list. Jobs of one autocluster usually get equal resources, and then share one
    /// allocation.
    pub fn intern_resources(&self, resources: Vec<(Name, i64)>) -> Arc<[(Name, i64)]> {
        if **self.last_granted.borrow() != *resources {
            self.last_granted.replace(resources.into());
        }
        self.last_granted.borrow().clone()
    }

    /// Records that a search exceeded its step budget at `now`, and invalidates the `MatchCache`.
    pub fn mark_over_budget(&self, now: i64) {
        self.over_budget_since.set(Some(now));
        self.cache.take();
    }

    pub fn get_cache(&self, index: &SlotIndex, eval_context: EvalContext) -> Rc<MatchCache> {
        let mut cache = self.cache.borrow_mut();
        cache.take_if(|cache| cache.epoch != index.epoch() || (cache.time != eval_context.now && cache.reads_clock()));
        let compile = || {
            // Charges for autoclustering, which read the whole ad.
            eval_context.meter.spend(self.ad.own().map(|(_, expr)| expr.size()).sum());
            let epoch = index.epoch();
            let filter = RequirementsFilter::new(index, eval_context);
            Rc::new(MatchCache {
                epoch,
                time: eval_context.now,
                filter,
                rank_exprs: Default::default(),
                machine_rank: Default::default(),
                no_free_slot: Default::default(),
                no_victims: Default::default(),
                demands: Default::default(),
                best_partial_match: Default::default(),
                gang_fits_empty_pool: Default::default(),
            })
        };
        cache.get_or_insert_with(compile).clone()
    }
}

impl MatchCache {
    pub fn reads_clock(&self) -> bool {
        self.filter.reads_clock()
            || self.rank_exprs.get().is_some_and(RankExprs::reads_clock)
            || self.machine_rank.get().is_some_and(|rank| rank.reads_clock())
    }
}
