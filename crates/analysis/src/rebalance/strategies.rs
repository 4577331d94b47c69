//! Each strategy's rule for selecting jobs and its rule for accepting a destination. The second rule prevents jobs from
//! being moved repeatedly.

use kuntur_classad::Ad;
use kuntur_matchmaker::{Match, Strategy};
use kuntur_model::{AffinityKind, attr};

use super::SkipReason;
use super::hosts::HostId;
use super::planner::Planner;
use super::running_job::{RunningJob, evaluate_condition};

impl Planner<'_> {
    /// Returns the user-facing reason why `strategy` would move `run`, or `None` if it would not.
    pub fn find_move_reason(&self, strategy: Strategy, run: &RunningJob) -> Option<String> {
        let policy = self.policy;
        let get_utilization = || self.utilization[self.get_host(run)];
        let describe_utilization = || format!("its machine is {:.0}% claimed", 100.0 * get_utilization());
        let age = self.now.saturating_sub(run.claim.claim_info.started);
        match strategy {
            _ if self.has_moved(run) => None,
            Strategy::Requirements => {
                // The empty slot excludes the effect of other jobs, and the vacated slot excludes the effect of this
                // job.
                let is_unmet = self.fails_requirements(run, self.matchmaker.get_empty_slot_ad(&run.claim.parent_slot)?)
                    && self.fails_requirements(run, &self.matchmaker.build_ad_without_claim(run.claim)?);
                is_unmet.then(|| "its machine no longer meets its requirements".into())
            }
            Strategy::Affinity | Strategy::Spread => {
                let rule = self.matchmaker.find_violated_affinity(run.claim.claim)?;
                (matches!(rule.kind, AffinityKind::Spread(_)) == (strategy == Strategy::Spread))
                    .then(|| rule.to_string())
            }
            Strategy::Overused => (get_utilization() > policy.overused_above).then(describe_utilization),
            Strategy::Underused => (get_utilization() < policy.underused_below).then(describe_utilization),
            Strategy::Lifetime => (age > policy.lifetime).then(|| format!("it has run for {age} s")),
        }
    }

    fn fails_requirements(&self, run: &RunningJob, slot: &Ad) -> bool {
        run.job
            .get(&*attr::REQUIREMENTS)
            .and_then(|requirements| evaluate_condition(run.job, slot, requirements, self.now))
            == Some(false)
    }

    /// Sorts `runs` in the order that `strategy` prefers. Otherwise they stay newest first.
    pub fn sort_candidates(&self, strategy: Strategy, runs: &mut [&RunningJob]) {
        let get_sort_key = |run: &&RunningJob| (self.utilization[self.get_host(run)].to_bits(), self.get_host(run));
        match strategy {
            Strategy::Overused => runs.sort_by_cached_key(|run| std::cmp::Reverse(get_sort_key(run).0)),
            Strategy::Underused => runs.sort_by_cached_key(get_sort_key),
            Strategy::Lifetime => runs.sort_by_key(|run| run.claim.claim_info.started),
            _ => {}
        }
    }

    /// For `Underused`, checks that every job on `host` can be moved, since a partly emptied host cannot be powered
    /// down.
    pub fn check_host_can_be_emptied(&mut self, strategy: Strategy, host: HostId) -> Result<(), SkipReason> {
        if strategy != Strategy::Underused {
            return Ok(());
        }
        let can_be_emptied =
            self.progress.can_be_emptied.get(&host).copied().unwrap_or_else(|| self.try_emptying(host));
        self.progress.can_be_emptied.insert(host, can_be_emptied);
        can_be_emptied.ok_or("not all of its machine's jobs can move to fuller machines")
    }

    fn try_emptying(&mut self, host: HostId) -> bool {
        let runs: Vec<_> = self.jobs_by_host[host].iter().copied().filter(|run| !self.has_moved(run)).collect();
        let try_move = |run: &RunningJob| {
            self.check_allowed(run).and_then(|()| self.find_destination(Strategy::Underused, run)).ok()
        };
        let tentative_moves: Vec<_> = runs.into_iter().map_while(try_move).collect();
        let is_empty = self.hosts.compute_utilization(host, self.matchmaker) == 0.0;
        for (tentative_move, _) in tentative_moves.into_iter().rev() {
            self.matchmaker.undo_move(tentative_move);
        }
        is_empty
    }

    /// Checks that the tentative match of `run` is an improvement under `strategy`.
    pub fn check_destination(
        &self,
        strategy: Strategy,
        run: &RunningJob,
        Match { claim, slot: destination, .. }: &Match,
    ) -> Result<(), SkipReason> {
        let source = self.get_host(run);
        let host = self.hosts.get_host(destination);
        let is_overused = || self.hosts.compute_utilization(host, self.matchmaker) > self.policy.overused_above;
        match strategy {
            Strategy::Requirements
                if self
                    .matchmaker
                    .get_empty_slot_ad(destination)
                    .is_some_and(|slot| self.fails_requirements(run, slot)) =>
            {
                Err("its destination would not meet its requirements when empty")
            }
            Strategy::Affinity | Strategy::Spread if self.matchmaker.find_violated_affinity(*claim).is_some() => {
                Err("its destination would also violate one of its affinity rules")
            }
            Strategy::Underused if host == source || self.utilization[host] < self.utilization[source] => {
                Err("its destination is not a fuller machine")
            }
            Strategy::Lifetime if host == source => Err("a cycle would match it to the same machine"),
            Strategy::Overused | Strategy::Underused | Strategy::Lifetime
                if self.policy.has_strategy(Strategy::Overused) && is_overused() =>
            {
                Err("its destination would be overused")
            }
            // A job's own requirements and affinity take precedence over those of its dependents.
            Strategy::Requirements | Strategy::Affinity => Ok(()),
            _ if self.dependents.is_broken_by_move(run, self.matchmaker) => Err("another job has affinity to it"),
            _ => Ok(()),
        }
    }
}
