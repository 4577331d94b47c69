//! The attributes of both submitters that `PREEMPTION_REQUIREMENTS` and `PREEMPTION_RANK` can read in one cycle.

use std::cell::{OnceCell, RefCell};

use kuntur_classad::{Ad, Context, Expr, Name};
use kuntur_model::{ClaimId, attr};
use rustc_hash::FxHashMap;

use crate::index::{EvalContext, Row, SLOT};
use crate::match_context::MatchContext;
use crate::pool::Allocation;
use crate::shares::{AccountId, UsageTracker, Weight};
use crate::view::CycleView;

pub struct PriorityAttributes {
    /// The usage of each account and of its group at the start of the cycle.
    usage: Vec<(Weight, Weight)>,
    victim_ads: Vec<OnceCell<Ad>>,
    rank: Expr,
    /// Each victim's `PREEMPTION_RANK`, or `None` if it depends on the preemptor.
    ranks: RefCell<FxHashMap<ClaimId, Option<Option<f64>>>>,
}

impl PriorityAttributes {
    pub fn new(usage_tracker: &UsageTracker, rank: Expr) -> PriorityAttributes {
        let usage = usage_tracker
            .accounts
            .iter()
            .map(|account| (account.usage, usage_tracker.groups.0[account.group].subtree.usage));
        PriorityAttributes {
            usage: usage.collect(),
            victim_ads: vec![OnceCell::new(); usage_tracker.accounts.len()],
            rank,
            ranks: RefCell::default(),
        }
    }

    fn build_ad(&self, usage_tracker: &UsageTracker, id: AccountId, names: &[Name; 6]) -> Ad {
        let (account, (usage, group_usage)) = (&usage_tracker.accounts[id], self.usage[id]);
        let group = &usage_tracker.groups.0[account.group];
        let account_values: [Expr; 3] =
            [account.priority.effective.into(), account.priority.floor.into(), usage.to_f64().into()];
        let group_values = [group.policy.name.as_str().into(), group.subtree.quota.into(), group_usage.to_f64().into()];
        let values = account_values.into_iter().chain(group_values.into_iter().filter(|_| group.parent.is_some()));
        names.iter().zip(values).collect()
    }

    pub fn build_slot_ad(&self, view: CycleView, row: Row, claim: &Allocation) -> Option<Ad> {
        let attributes = self.victim_ads[claim.account]
            .get_or_init(|| self.build_ad(view.usage_tracker, claim.account, &attr::REMOTE_PRIORITY_ATTRIBUTES));
        Some(attributes.clone().with_base(view.pool.get_allocation_ad(row, claim)?.clone()))
    }

    pub fn build_job_ad(&self, view: CycleView, context: &MatchContext) -> Ad {
        self.build_ad(view.usage_tracker, context.autocluster.account, &attr::SUBMITTER_PRIORITY_ATTRIBUTES)
            .with_base(context.autocluster.ad.clone())
    }

    /// Returns the victim's `PREEMPTION_RANK` if it is the same for every preemptor. The inner value is `None` unless the
    /// rank is a number.
    pub fn get_shared_rank(&self, view: CycleView, row: Row, victim: &Allocation, now: i64) -> Option<Option<f64>> {
        let evaluate = || {
            let Some(slot) = self.build_slot_ad(view, row, victim) else { return Some(None) };
            Some(Context::new(&slot).at(now).evaluate_alone(&self.rank)?.as_number().filter(|rank| !rank.is_nan()))
        };
        *self.ranks.borrow_mut().entry(victim.id).or_insert_with(evaluate)
    }

    pub fn get_preemption_rank(
        &self,
        view: CycleView,
        context: &MatchContext,
        row: Row,
        victim: &Allocation,
    ) -> Option<f64> {
        self.get_shared_rank(view, row, victim, context.eval_context().now).unwrap_or_else(|| {
            let slot = self.build_slot_ad(view, row, victim)?;
            let eval_context = EvalContext { job_ad: &self.build_job_ad(view, context), ..context.eval_context() };
            let rank = eval_context.to_classad_context(&slot, view.pool.index.get_seed(row), SLOT).evaluate(&self.rank);
            rank.as_number().filter(|rank| !rank.is_nan())
        })
    }
}
