//! Enforces the `REBALANCE_MAX_MOVES*` limits and users' disruption budgets during one rebalancer run.

use std::rc::Rc;

use kuntur_matchmaker::{BUDGET_EXHAUSTED, RebalancePolicy, RunningClaim};
use rustc_hash::FxHashMap;

use super::SkipReason;
use super::hosts::HostId;
use super::running_job::RunningJob;

pub struct MoveLimiter<'a> {
    policy: &'a RebalancePolicy,
    move_count: i64,
    moves_by_host: FxHashMap<HostId, i64>,
    moves_by_submitter: FxHashMap<Rc<str>, i64>,
    budgets: FxHashMap<(Rc<str>, String), BudgetState>,
}

#[derive(Default)]
struct BudgetState {
    /// Excludes jobs that are being evicted, and runs that have not started executing.
    running_count: i64,
    /// The largest `min_running` among the budget's jobs.
    min_running: i64,
}

impl<'a> MoveLimiter<'a> {
    pub fn new(policy: &'a RebalancePolicy, claims: &[RunningClaim], runs: &[RunningJob]) -> MoveLimiter<'a> {
        let (moves_by_host, moves_by_submitter, budgets) = Default::default();
        let mut limiter = MoveLimiter { policy, move_count: 0, moves_by_host, moves_by_submitter, budgets };
        for (claim, budget) in
            claims.iter().filter_map(|claim| Some((claim, claim.claim_info.disruption_budget.as_ref()?)))
        {
            let state = limiter.budgets.entry((claim.submitter.clone(), budget.name.clone())).or_default();
            state.min_running = state.min_running.max(budget.min_running.into());
        }
        for run in runs.iter().filter(|run| run.is_executing()) {
            if let Some(state) = limiter.get_budget_state(run.claim) {
                state.running_count += 1;
            }
        }
        limiter
    }

    pub fn check(&mut self, claim: &RunningClaim, host: HostId) -> Result<(), SkipReason> {
        let is_at_limit =
            |moves: Option<&i64>, limit: Option<i64>| limit.is_some_and(|limit| *moves.unwrap_or(&0) >= limit);
        if self.get_budget_state(claim).is_some_and(|state| state.running_count <= state.min_running) {
            Err(BUDGET_EXHAUSTED)
        } else if self.move_count >= self.policy.max_moves {
            Err("REBALANCE_MAX_MOVES is reached")
        } else if is_at_limit(self.moves_by_host.get(&host), self.policy.max_moves_per_machine) {
            Err("REBALANCE_MAX_MOVES_PER_MACHINE is reached")
        } else if is_at_limit(self.moves_by_submitter.get(&claim.submitter), self.policy.max_moves_per_submitter) {
            Err("REBALANCE_MAX_MOVES_PER_SUBMITTER is reached")
        } else {
            Ok(())
        }
    }

    pub fn record_move(&mut self, claim: &RunningClaim, host: HostId) {
        if let Some(state) = self.get_budget_state(claim) {
            state.running_count -= 1;
        }
        self.move_count += 1;
        *self.moves_by_host.entry(host).or_default() += 1;
        *self.moves_by_submitter.entry(claim.submitter.clone()).or_default() += 1;
    }

    fn get_budget_state(&mut self, claim: &RunningClaim) -> Option<&mut BudgetState> {
        self.budgets.get_mut(&(claim.submitter.clone(), claim.claim_info.disruption_budget.as_ref()?.name.clone()))
    }
}
