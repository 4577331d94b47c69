//! Runs tentative moves on the matchmaker, with a bound on their number and cost.

use std::rc::Rc;

use kuntur_matchmaker::{Matchmaker, TentativeMove};
use kuntur_model::PendingReason;
use rustc_hash::FxHashSet;

use super::SkipReason;
use super::running_job::RunningJob;
use crate::PriorityTable;

/// Maximum number of tentative moves per strategy.
const MAX_ATTEMPTS_PER_STRATEGY: usize = 2000;
pub const NO_DESTINATION: SkipReason = "no other free slot matches it";

pub struct DryRunner<'a> {
    priorities: &'a PriorityTable,
    now: i64,
    seed: u64,
    remaining_attempts: usize,
    over_budget_submitters: FxHashSet<Rc<str>>,
}

impl<'a> DryRunner<'a> {
    pub fn new(priorities: &'a PriorityTable, now: i64, seed: u64) -> DryRunner<'a> {
        DryRunner {
            priorities,
            now,
            seed,
            remaining_attempts: MAX_ATTEMPTS_PER_STRATEGY,
            over_budget_submitters: FxHashSet::default(),
        }
    }

    /// Resets the attempt limit. If `runs` exceeds it, rotates them by a seeded random offset so that every job is
    /// eventually tried.
    pub fn start_strategy(&mut self, runs: &mut [&RunningJob]) {
        self.remaining_attempts = MAX_ATTEMPTS_PER_STRATEGY;
        if runs.len() > MAX_ATTEMPTS_PER_STRATEGY {
            runs.rotate_left(fastrand::Rng::with_seed(self.seed).usize(..runs.len()));
        }
    }

    pub fn try_move(&mut self, matchmaker: &mut Matchmaker, run: &RunningJob) -> Result<TentativeMove, SkipReason> {
        if self.over_budget_submitters.contains(&run.claim.submitter) {
            return Err("matching its submitter's jobs exceeds the step limit");
        }
        self.remaining_attempts =
            self.remaining_attempts.checked_sub(1).ok_or("the limit on jobs tried per strategy is reached")?;
        let get_priority = |submitter: &str| self.priorities.get(submitter);
        let tentative_move = matchmaker.try_move(run.claim, run.to_idle_ad(), (self.now, self.seed), &get_priority);
        if let Some(TentativeMove { outcome: Err(PendingReason::OverBudget), .. }) = tentative_move {
            self.over_budget_submitters.insert(run.claim.submitter.clone());
        }
        tentative_move.ok_or(NO_DESTINATION)
    }
}
