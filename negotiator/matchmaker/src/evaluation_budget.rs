//! Bounds the evaluation steps spent on each submitter's jobs, so that expensive expressions do not delay other
//! submitters.
//!
//! One search may use a fraction of its submitter's steps. If it needs more, its autocluster is *over budget*. That
//! result is cached, and is charged in each cycle as if the search had been repeated, so the cache does not change the
//! plan. A submitter with no steps left is skipped for the rest of the cycle.

use kuntur_classad::Meter;
use kuntur_model::PendingReason;

use crate::autocluster::Autocluster;
use crate::match_context::MatchContext;
use crate::policy::Policy;
use crate::pool::Pool;
use crate::shares::AccountId;

/// A submitter's budget covers this many searches of the maximum length.
const SEARCHES_PER_SUBMITTER: usize = 5;
/// The pool size to which `NEGOTIATOR_STEPS_PER_SUBMITTER` applies. The budget grows in proportion in larger pools.
const REFERENCE_SLOT_COUNT: usize = 10_000;
/// The steps refunded for each match, so that the budget limits wasted work and not the number of matches.
const STEPS_PER_MATCH: usize = 2000;
/// How long an autocluster stays marked as over budget. The pool may have changed by then.
const RETRY_INTERVAL_SECONDS: i64 = 60;

pub struct EvaluationBudget {
    steps_per_search: usize,
    now: i64,
    used_steps: Vec<usize>,
}

impl EvaluationBudget {
    pub fn new(policy: &Policy, pool: &Pool, now: i64) -> EvaluationBudget {
        let steps_per_slot = policy.steps_per_submitter as f64 / (SEARCHES_PER_SUBMITTER * REFERENCE_SLOT_COUNT) as f64;
        EvaluationBudget {
            steps_per_search: (steps_per_slot * pool.count_slots().max(REFERENCE_SLOT_COUNT) as f64) as usize,
            now,
            used_steps: Vec::new(),
        }
    }

    /// Returns a meter for the searches of one autocluster.
    pub fn create_meter(&self) -> Meter {
        Meter::new(self.steps_per_search)
    }

    /// Fails if `account` has no steps left.
    pub fn check_submitter(&self, account: AccountId) -> Result<(), PendingReason> {
        let is_exhausted = self
            .used_steps
            .get(account)
            .is_some_and(|used_steps| used_steps / SEARCHES_PER_SUBMITTER >= self.steps_per_search);
        if is_exhausted { Err(PendingReason::SubmitterOverBudget) } else { Ok(()) }
    }

    /// Fails, and charges a full search, if `autocluster` is known to be over budget.
    pub fn check_autocluster(&mut self, autocluster: &Autocluster) -> Result<(), PendingReason> {
        let is_recent = |since: i64| (0..RETRY_INTERVAL_SECONDS).contains(&self.now.saturating_sub(since));
        if autocluster.limits_exceed_budget || autocluster.over_budget_since.get().is_some_and(is_recent) {
            return Err(self.charge_over_budget(autocluster));
        }
        Ok(())
    }

    /// Charges the steps that `context` has used. On failure, the search's result is invalid.
    pub fn charge_search(&mut self, context: &MatchContext) -> Result<(), PendingReason> {
        if context.meter.is_spent() {
            context.autocluster.mark_over_budget(self.now);
            return Err(self.charge_over_budget(&context.autocluster));
        }
        *self.get_used_steps_mut(context.autocluster.account) += context.meter.used();
        context.meter.reset();
        Ok(())
    }

    pub fn record_match(&mut self, account: AccountId) {
        let used_steps = self.get_used_steps_mut(account);
        *used_steps = used_steps.saturating_sub(STEPS_PER_MATCH);
    }

    fn charge_over_budget(&mut self, autocluster: &Autocluster) -> PendingReason {
        let steps = self.steps_per_search;
        *self.get_used_steps_mut(autocluster.account) += steps;
        PendingReason::OverBudget
    }

    fn get_used_steps_mut(&mut self, account: AccountId) -> &mut usize {
        if account >= self.used_steps.len() {
            self.used_steps.resize(account + 1, 0);
        }
        &mut self.used_steps[account]
    }
}
