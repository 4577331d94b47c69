//! The planning loop. It applies each strategy in order, on a matchmaker that includes the moves planned so far.

use std::collections::BTreeMap;
use std::rc::Rc;

use kuntur_matchmaker::{Matchmaker, RebalancePolicy, Strategy, TentativeMove};
use kuntur_model::{ClaimId, JobId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::dependents::AffinityDependents;
use super::dry_runner::{DryRunner, NO_DESTINATION};
use super::hosts::{HostId, Hosts};
use super::move_limits::MoveLimiter;
use super::running_job::{RunningJob, pair_claims_with_jobs};
use super::{Move, MoveCandidate, RebalancePlan, SkipReason, SkippedMove};
use crate::NegotiationResult;

pub(super) struct Planner<'a> {
    pub matchmaker: &'a mut Matchmaker,
    pub policy: &'a RebalancePolicy,
    pub now: i64,
    pub hosts: Hosts,
    /// The utilisation of each host after the moves planned so far.
    pub utilization: Vec<f64>,
    pub jobs_by_host: Vec<Vec<&'a RunningJob<'a>>>,
    pub dependents: AffinityDependents,
    limiter: MoveLimiter<'a>,
    dry_runner: DryRunner<'a>,
    pub progress: Progress,
}

#[derive(Default)]
pub(super) struct Progress {
    moves: Vec<Move>,
    skipped: BTreeMap<(JobId, String), SkippedMove>,
    /// The claims that the plan moves or that were already being evicted.
    moved_claims: FxHashSet<ClaimId>,
    /// The parent slots of `moved_claims`. An eviction can take time, so these slots are not used as destinations.
    vacating_slots: FxHashSet<Rc<str>>,
    /// Caches whether all jobs of a host can be moved.
    pub can_be_emptied: FxHashMap<HostId, bool>,
}

impl RebalancePlan {
    /// Plans the moves that would follow the cycle of `result`, or returns `None` if no strategy is enabled. Afterwards
    /// `result.matchmaker` includes the moves and has no idle jobs.
    pub fn compute(result: &mut NegotiationResult, now: i64, seed: u64) -> Option<RebalancePlan> {
        let NegotiationResult { matchmaker, jobs, priorities, .. } = result;
        let policy = &matchmaker.policy().rebalancing.clone()?;
        matchmaker.begin_dry_run();
        let claims: Vec<_> = matchmaker.list_running_claims().collect();
        let hosts = Hosts::new(matchmaker);
        let running_jobs = pair_claims_with_jobs(&claims, jobs);
        let (leaving, staying): (Vec<_>, Vec<_>) = running_jobs.iter().partition(|run| run.is_leaving());

        let mut jobs_by_host = vec![Vec::new(); hosts.ids().count()];
        for run in &staying {
            jobs_by_host[hosts.get_host(&run.claim.parent_slot)].push(*run);
        }
        let utilization = hosts.ids().map(|host| hosts.compute_utilization(host, matchmaker)).collect();
        let limiter = MoveLimiter::new(policy, &claims, &running_jobs);
        let dry_runner = DryRunner::new(priorities, now, seed);
        let mut dependents = AffinityDependents::default();
        let progress = Progress::default();
        for claim in &claims {
            dependents.add(&claim.submitter, claim.claim, matchmaker);
        }
        let mut planner = Planner {
            matchmaker,
            policy,
            now,
            hosts,
            utilization,
            jobs_by_host,
            dependents,
            limiter,
            dry_runner,
            progress,
        };

        for run in leaving.iter().filter(|run| !run.is_in_gang()) {
            planner.account_for_leaving_job(run);
        }
        for strategy in &policy.strategies {
            planner.apply_strategy(*strategy, &staying);
        }
        Some(RebalancePlan { moves: planner.progress.moves, skipped: planner.progress.skipped.into_values().collect() })
    }
}

impl Planner<'_> {
    /// Tentatively moves a job that is already being evicted, since it has first claim on free capacity.
    fn account_for_leaving_job(&mut self, run: &RunningJob) {
        if let Ok(tentative_move) = self.dry_runner.try_move(self.matchmaker, run) {
            self.commit_move(run, &tentative_move);
        }
    }

    fn apply_strategy(&mut self, strategy: Strategy, running_jobs: &[&RunningJob]) {
        let mut candidates: Vec<_> =
            running_jobs.iter().copied().filter(|run| self.find_move_reason(strategy, run).is_some()).collect();
        self.sort_candidates(strategy, &mut candidates);
        self.dry_runner.start_strategy(&mut candidates);
        for run in candidates {
            self.plan_move(strategy, run);
        }
    }

    fn plan_move(&mut self, strategy: Strategy, run: &RunningJob) {
        // An earlier move may have removed the reason.
        let Some(reason) = self.find_move_reason(strategy, run) else { return };
        let submitter = run.claim.submitter.to_string();
        let started = run.claim.claim_info.started;
        let candidate = MoveCandidate { job: run.id, submitter, slot: run.slot.clone(), started, strategy, reason };
        let key = (run.id, run.slot.clone());
        match self.move_if_allowed(strategy, run) {
            Ok(destination) => {
                self.progress.skipped.remove(&key);
                self.progress.moves.push(Move { candidate, destination: destination.to_string() });
            }
            Err(skip_reason) => {
                let skipped_move = SkippedMove { candidate, skip_reason: skip_reason.into() };
                self.progress.skipped.entry(key).or_insert(skipped_move);
            }
        }
    }

    fn move_if_allowed(&mut self, strategy: Strategy, run: &RunningJob) -> Result<Rc<str>, SkipReason> {
        let host = self.get_host(run);
        self.check_allowed(run)?;
        self.check_host_can_be_emptied(strategy, host)?;
        let (tentative_move, destination) = self.find_destination(strategy, run)?;
        self.limiter.record_move(run.claim, host);
        self.commit_move(run, &tentative_move);
        Ok(destination)
    }

    pub fn check_allowed(&mut self, run: &RunningJob) -> Result<(), SkipReason> {
        run.check_movable(self.policy, self.now)?;
        self.limiter.check(run.claim, self.get_host(run))
    }

    /// Tentatively moves `run` and returns its destination. The move is undone if the destination is not acceptable.
    pub fn find_destination(
        &mut self,
        strategy: Strategy,
        run: &RunningJob,
    ) -> Result<(TentativeMove, Rc<str>), SkipReason> {
        let tentative_move = self.dry_runner.try_move(self.matchmaker, run)?;
        let result = match &tentative_move.outcome {
            Err(_) => Err(NO_DESTINATION),
            Ok(destination) if destination.slot == run.claim.parent_slot => {
                Err("a cycle would match it to the same slot")
            }
            Ok(destination) if self.progress.vacating_slots.contains(&destination.slot) => {
                Err("another job is still vacating its destination")
            }
            Ok(destination) => self.check_destination(strategy, run, destination).map(|()| destination.slot.clone()),
        };
        match result {
            Ok(destination) => Ok((tentative_move, destination)),
            Err(skip_reason) => {
                self.matchmaker.undo_move(tentative_move);
                Err(skip_reason)
            }
        }
    }

    fn commit_move(&mut self, run: &RunningJob, tentative_move: &TentativeMove) {
        self.progress.moved_claims.insert(run.claim.claim);
        self.progress.vacating_slots.insert(run.claim.parent_slot.clone());
        self.update_utilization(self.get_host(run));
        if let Ok(placed) = &tentative_move.outcome {
            let host = self.hosts.get_host(&placed.slot);
            self.update_utilization(host);
            self.progress.can_be_emptied.insert(host, false);
            self.dependents.add(&placed.submitter, placed.claim, self.matchmaker);
        }
    }

    fn update_utilization(&mut self, host: HostId) {
        self.utilization[host] = self.hosts.compute_utilization(host, self.matchmaker);
    }

    pub fn get_host(&self, run: &RunningJob) -> HostId {
        self.hosts.get_host(&run.claim.parent_slot)
    }

    pub fn has_moved(&self, run: &RunningJob) -> bool {
        self.progress.moved_claims.contains(&run.claim.claim)
    }
}
