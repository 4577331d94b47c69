//! Computes the reported fair shares, and what keeps a submitter below its share. Cycles do not use these results.

use std::rc::Rc;

use kuntur_model::attr;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Matchmaker;
use crate::autocluster::Autocluster;
use crate::evaluation_budget::EvaluationBudget;
use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::Allocation;
use crate::queues::{QueueKey, Request};
use crate::shares::{AccountId, SubmitterPriority, Weight, compute_fair_shares};

/// Why the slots that a submitter's waiting jobs could get add up to less than its deficit.
#[derive(Clone, Copy, PartialEq)]
pub enum ShareLimit {
    /// Too few slots match the jobs.
    Requirements,
    /// The jobs' affinity, anti-affinity or spread excludes too many of those.
    PlacementRules,
    /// The remaining slots run jobs with a higher Machine Rank.
    MachineRank,
}

impl ShareLimit {
    /// In order of application: each further restricts the slots that the previous one allows.
    pub const ALL: [ShareLimit; 3] = [ShareLimit::Requirements, ShareLimit::PlacementRules, ShareLimit::MachineRank];

    /// Returns the value of `ShareLimitedBy` in an account's ad.
    pub fn get_code(self) -> &'static str {
        match self {
            ShareLimit::Requirements => "requirements",
            ShareLimit::PlacementRules => "placement-rules",
            ShareLimit::MachineRank => "machine-rank",
        }
    }

    pub fn from_account_ad(account: &kuntur_classad::Ad) -> Option<ShareLimit> {
        let code = account.string(&*attr::SHARE_LIMITED_BY)?;
        ShareLimit::ALL.into_iter().find(|limit| limit.get_code() == code)
    }

    pub fn get_description(self) -> &'static str {
        match self {
            ShareLimit::Requirements => "too few machines match the waiting jobs",
            ShareLimit::PlacementRules => {
                "the waiting jobs' affinity, anti_affinity or spread rules out too many machines"
            }
            ShareLimit::MachineRank => {
                "the matching machines run jobs with a higher Machine Rank, which overrides fair share"
            }
        }
    }
}

/// The weight that a submitter could obtain after each of [`ShareLimit::ALL`].
type ReachableWeights = [Weight; ShareLimit::ALL.len()];

impl Matchmaker {
    /// Returns each account's fair share. Ignores the jobs that the last `take_reason_updates` found unschedulable.
    /// `get_requeued_weight` adds the demand of an account's evicted jobs that are not yet in any request.
    pub fn compute_fair_shares(
        &mut self,
        get_priority: &dyn Fn(&str) -> SubmitterPriority,
        get_requeued_weight: impl Fn(AccountId) -> f64,
    ) -> Vec<f64> {
        self.usage_tracker.refresh(self.pool.weight, get_priority);
        compute_fair_shares(&self.usage_tracker, |account| {
            // A job that has a reservation counts as usage already.
            let get_cores = |(key, request): (&QueueKey, &Request)| {
                let reserved_count = self.reservations.get_for_request(account, key).len();
                request.count_waiting(key).saturating_sub(reserved_count) as f64 * request.get_cores()
            };
            self.list_runnable_requests(account).map(get_cores).sum::<f64>() + get_requeued_weight(account)
        })
    }

    pub fn count_idle_jobs(&self, account: AccountId) -> u64 {
        self.queues.list_requests(account).map(|(key, request)| request.count_jobs(key)).sum()
    }

    fn list_runnable_requests(&self, account: AccountId) -> impl Iterator<Item = (&QueueKey, &Request)> {
        let is_runnable =
            |request: &Request| !request.last_sent_reason.iter().flatten().any(|reason| reason.is_unschedulable());
        self.queues.list_requests(account).filter(move |(_, request)| is_runnable(request))
    }

    /// Returns, for each account, what keeps it below its entry in `fair_shares`, or `None` if it only has to wait for
    /// jobs to end.
    pub fn find_share_limits(&mut self, fair_shares: &[f64], now: i64) -> Vec<Option<ShareLimit>> {
        self.pool.evict_unused();
        self.pool.set_time(now);
        let mut evaluation_budget = EvaluationBudget::new(&self.policy, &self.pool, now);
        let find_limit = |(account, fair_share): (AccountId, &f64)| {
            let deficit = Weight::from_f64(*fair_share) - self.usage_tracker.accounts[account].usage;
            (deficit >= Weight::ONE).then(|| self.find_share_limit(account, deficit, &mut evaluation_budget, now))?
        };
        fair_shares.iter().enumerate().map(find_limit).collect()
    }

    fn find_share_limit(
        &self,
        account: AccountId,
        deficit: Weight,
        evaluation_budget: &mut EvaluationBudget,
        now: i64,
    ) -> Option<ShareLimit> {
        let mut by_row = FxHashMap::<Row, ReachableWeights>::default();
        let mut totals = ReachableWeights::default();
        let mut seen_autoclusters = FxHashSet::default();
        for (_, request) in self.list_runnable_requests(account) {
            let autocluster = &request.autocluster;
            if !seen_autoclusters.insert(Rc::as_ptr(autocluster)) {
                continue;
            }
            evaluation_budget.check_submitter(account).ok()?;
            // Uses a copy, so that exceeding the step budget here does not affect later cycles.
            let autocluster = Rc::new(Autocluster::new(account, autocluster.ad.clone()));
            let context = MatchContext::new(autocluster, &self.pool, now, 0, evaluation_budget.create_meter());
            for row in context
                .find_candidate_rows(&self.pool)
                .into_ones()
                .filter(|row| context.is_feasible_when_empty(&self.pool)(*row))
            {
                let best_weights = by_row.entry(row).or_default();
                for (index, weight) in self.get_reachable_weights(&context, row).into_iter().enumerate() {
                    let gain = (weight - best_weights[index]).max(Weight::ZERO);
                    best_weights[index] += gain;
                    totals[index] += gain;
                }
                if totals.iter().all(|total| *total >= deficit) {
                    return None;
                }
            }
            evaluation_budget.charge_search(&context).ok()?;
        }
        ShareLimit::ALL.into_iter().zip(totals).find(|(_, total)| *total < deficit).map(|(limit, _)| limit)
    }

    /// Returns the weight that the job's submitter could gain on `row`, which must match the job.
    fn get_reachable_weights(&self, context: &MatchContext, row: Row) -> ReachableWeights {
        let pool = &self.pool;
        let account = context.autocluster.account;
        let parent_slot = &pool.parent_slots[row];
        let machine_rank = context.get_machine_rank(pool, row);
        let sum_weights = |is_counted: &dyn Fn(&Allocation) -> bool| -> Weight {
            parent_slot.allocations.iter().filter(|job| is_counted(job)).map(|job| job.to_charge().weight).sum()
        };
        let size = parent_slot.info.as_ref().map_or(Weight::ZERO, |slot| slot.weight);
        let matching = size - sum_weights(&|job| job.account == account);
        if context.affinity_constraints.as_ref().is_some_and(|constraints| {
            constraints.find_violated_rule(row, &context.is_feasible_when_empty(pool)).is_some()
        }) {
            return [matching, Weight::ZERO, Weight::ZERO];
        }
        [
            matching,
            matching,
            matching
                - sum_weights(&|job| {
                    job.account != account && job.slot_name.is_some() && job.claim_info.rank > machine_rank
                }),
        ]
    }
}
