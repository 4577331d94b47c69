//! The main loop of a negotiation cycle.

mod gang;
mod plan;
mod queue_cursor;
mod starvation;

use std::rc::Rc;

use kuntur_model::{ClaimId, ClaimStage, PendingReason};
pub use plan::{Match, Victim};

use self::gang::GangSearchCache;
use self::plan::Assignment;
use self::queue_cursor::QueueCursor;
use self::starvation::StarvationTracker;
use crate::Matchmaker;
use crate::autocluster::Autocluster;
use crate::evaluation_budget::EvaluationBudget;
use crate::match_context::MatchContext;
use crate::parking::Parking;
use crate::placement::{SlotSample, SlotSelector};
use crate::preemption::{Preemption, VictimSearch};
use crate::queues::QueueKey;
use crate::reservations::GlobalJobId;
use crate::shares::{AccountId, SubmitterQueue};
use crate::view::CycleView;

/// A submitter's parked autoclusters are checked after each of its matches. After this many turns all are woken, so
/// that the cost of a cycle is not the product of matches and autoclusters.
const MAX_PARKED_TURN_COUNT: usize = 4;

/// A submitter's progress through its queue.
#[derive(Default)]
struct QueueProgress {
    cursor: QueueCursor,
    turn_count: usize,
    search_state: Option<SearchState>,
    /// The search state that is suspended while a displaced job is placed again.
    interrupted: Option<SearchState>,
}

/// The search state of the autocluster at the head of a queue, which its next job resumes. Most autoclusters are known
/// to have no capacity and start no search, so the large states are boxed.
struct SearchState {
    context: MatchContext,
    slot_selector: SlotSelector,
    victim_search: Option<Box<VictimSearch>>,
    search_cache: Option<Box<GangSearchCache>>,
    /// A displaced gang frees static slots, which invalidates a victim search.
    displaced_gang_count: usize,
}

pub struct Cycle<'a> {
    matchmaker: &'a mut Matchmaker,
    now: i64,
    seed: u64,
    submitter_queue: SubmitterQueue,
    evaluation_budget: EvaluationBudget,
    parking_budget: EvaluationBudget,
    progress: Vec<QueueProgress>,
    preemption: Option<Preemption>,
    sample: Option<SlotSample>,
    starvation: StarvationTracker,
    has_partitionable: bool,
    /// The matches so far, indexed by claim id minus `first_claim`. A displaced match becomes `None`.
    matches: Vec<Option<Match>>,
    first_claim: u64,
    displacement_count: usize,
    displaced_gangs: Vec<GlobalJobId>,
}

impl<'a> Cycle<'a> {
    pub fn new(matchmaker: &'a mut Matchmaker, now: i64, seed: u64) -> Cycle<'a> {
        Cycle {
            now,
            seed,
            submitter_queue: SubmitterQueue::new(&matchmaker.usage_tracker, matchmaker.queues.list_waiting_accounts()),
            evaluation_budget: EvaluationBudget::new(&matchmaker.policy, &matchmaker.pool, now),
            parking_budget: EvaluationBudget::new(&matchmaker.policy, &matchmaker.pool, now),
            progress: matchmaker.usage_tracker.accounts.iter().map(|_| QueueProgress::default()).collect(),
            preemption: Preemption::new(matchmaker, now),
            sample: matchmaker
                .policy
                .sample
                .as_ref()
                .and_then(|policy| SlotSample::new(policy, &matchmaker.pool, seed)),
            starvation: StarvationTracker::default(),
            has_partitionable: !matchmaker.pool.sets.partitionable.is_clear(),
            matches: Vec::new(),
            first_claim: matchmaker.next_claim,
            displacement_count: 0,
            displaced_gangs: Vec::new(),
            matchmaker,
        }
    }

    pub fn run(mut self) -> Vec<Match> {
        while let Some(account) = self.submitter_queue.peek(&self.matchmaker.usage_tracker) {
            self.wake_autoclusters(account);
            self.run_turn(account);
            self.update_submitter_order();
        }
        self.stop_starvation_timers();
        self.finalize_plan()
    }

    /// Schedules the autoclusters of `account` that are awake, and the first member of each parked group. That member's
    /// failure represents its group in the reservation rule.
    fn wake_autoclusters(&mut self, account: AccountId) {
        let Matchmaker {
            policy, pool, usage_tracker, rank_indexes, reservations, rank_preemption_index, queues, ..
        } = &mut *self.matchmaker;
        let view = CycleView { policy, pool, usage_tracker, rank_indexes, reservations, gang_exclusions: None };
        let queue = &mut queues.by_account[account];
        let progress = &mut self.progress[account];
        if progress.turn_count == 0 {
            progress.cursor = QueueCursor::new(queue.awake.clone());
        }
        progress.turn_count += 1;
        queue.is_parkable = progress.turn_count <= MAX_PARKED_TURN_COUNT
            && self.evaluation_budget.check_submitter(account).is_ok()
            && reservations.list_requests(account).next().is_none()
            && !self.preemption.as_ref().is_some_and(|preemption| preemption.may_preempt_by_priority(view, account));
        let evaluation_budget = &mut self.parking_budget;
        let mut parking = Parking { view, rank_preemption_index, evaluation_budget, now: self.now, seed: self.seed };
        for autocluster in parking.wake_changed(queue) {
            progress.cursor.schedule_autocluster(autocluster);
        }
        for (_, autocluster) in queue.list_first_parked() {
            progress.cursor.schedule_autocluster(autocluster.clone());
        }
    }

    /// Tries the jobs of `account` in order until one changes the state of the cycle, or none is left.
    fn run_turn(&mut self, account: AccountId) {
        while let Some((key, autocluster)) = self.progress[account].cursor.visit_first() {
            if let Err(pending_reason) = self.evaluation_budget.check_submitter(account) {
                self.skip_submitter(account, &pending_reason);
                break;
            }
            let queue = &self.matchmaker.queues.by_account[account];
            // The turn began with a check that every parked autocluster still fails.
            let is_parked = queue.list_first_parked().any(|(_, parked)| Rc::ptr_eq(parked, &autocluster));
            let known_reason = is_parked.then(|| autocluster.cycle_reason.borrow().clone()).flatten();
            let result = known_reason.map_or_else(|| self.place_next_job(&autocluster, &key), Err);
            if let Err(pending_reason) = result {
                let is_repeatable = self.is_failure_repeatable(&autocluster, &key, &pending_reason);
                self.record_failure(autocluster.clone(), &key, &pending_reason);
                self.matchmaker.queues.by_account[account].set_cycle_reason(&autocluster, pending_reason);
                if is_repeatable {
                    self.progress[account].cursor.defer(&key);
                    // A gang's tentative members change usage, which the preemption caches must see restored.
                    self.update_submitter_order();
                    continue;
                }
                self.progress[account].cursor.advance(&key);
            }
            return self.progress[account].cursor.resume_deferred();
        }
        self.finish_submitter(account);
    }

    /// Calls `place_job` for the first unmatched job of the request at `key`, and advances past a request that has no other.
    fn place_next_job(&mut self, autocluster: &Rc<Autocluster>, key: &QueueKey) -> Result<(), PendingReason> {
        if let Some(job) = self.matchmaker.queues.find_next_job(autocluster.account, key) {
            self.matchmaker.attempt_count += 1;
            self.place_job(autocluster.clone(), &(key.schedd.clone(), job))?;
        }
        if !autocluster.waiting_requests.borrow().contains(key) {
            self.progress[autocluster.account].cursor.advance(key);
        }
        Ok(())
    }

    /// Returns whether the failure of the request at `key` changes no state, and implies that of the later requests of
    /// `autocluster`.
    fn is_failure_repeatable(&self, autocluster: &Autocluster, key: &QueueKey, pending_reason: &PendingReason) -> bool {
        if *pending_reason == PendingReason::ScheddLimit && !self.matchmaker.queues.are_all_schedds_at_limit() {
            return false;
        }
        // The failure of a request with reservations can release them.
        let mut reserved_requests = self.matchmaker.reservations.list_requests(autocluster.account);
        let has_reservation = reserved_requests
            .any(|reserved_key| reserved_key >= key && autocluster.waiting_requests.borrow().contains(reserved_key));
        // A gang's tentative members advance the sample, and a displaced gang has stricter rules for preemption.
        let is_special_gang = autocluster.gang.is_some() && (self.sample.is_some() || !self.displaced_gangs.is_empty());
        !has_reservation && !is_special_gang && *pending_reason != PendingReason::OverBudget
    }

    /// Matches `job`, or returns why it stays pending. If it triggers a reservation for a larger job instead, returns
    /// `Ok` and the job is tried again.
    fn place_job(&mut self, autocluster: Rc<Autocluster>, job: &GlobalJobId) -> Result<(), PendingReason> {
        self.evaluation_budget.check_autocluster(&autocluster)?;
        if let Some(validation_error) = &autocluster.validation_error {
            return Err(PendingReason::Malformed(validation_error.clone()));
        }
        if self.matchmaker.queues.is_schedd_at_limit(&job.0) {
            return Err(PendingReason::ScheddLimit);
        }
        let account = autocluster.account;
        let gang = autocluster.gang;
        let mut search_state = self.take_search_state(autocluster);
        let result = match gang {
            Some(gang) => self.place_gang(gang, &mut search_state, job),
            None => self.place_single_job(&mut search_state, job),
        };
        self.progress[account].search_state = (result != Err(PendingReason::OverBudget)).then_some(search_state);
        result
    }

    fn place_single_job(&mut self, search_state: &mut SearchState, job: &GlobalJobId) -> Result<(), PendingReason> {
        let assignment = self.find_assignment(search_state);
        let assignment = self.evaluation_budget.charge_search(&search_state.context).and(assignment)?;
        let starts_immediately = assignment.allocation.planned_stage == ClaimStage::Running;
        match starts_immediately.then(|| self.find_starved_job(&search_state.context, assignment.row)).flatten() {
            Some(starved_job) => {
                search_state.slot_selector = SlotSelector::default();
                self.reserve(starved_job, &search_state.context.autocluster);
            }
            None => self.commit_assignment(&search_state.context, job, assignment),
        }
        Ok(())
    }

    fn take_search_state(&mut self, autocluster: Rc<Autocluster>) -> SearchState {
        let progress = &mut self.progress[autocluster.account];
        let displaced_gang_count = self.displaced_gangs.len();
        let can_resume = |current: &SearchState| {
            Rc::ptr_eq(&current.context.autocluster, &autocluster)
                && current.displaced_gang_count == displaced_gang_count
        };
        let current = progress.search_state.take().filter(can_resume);
        current.or_else(|| progress.interrupted.take_if(|earlier| can_resume(earlier))).unwrap_or_else(|| SearchState {
            context: self.create_context(autocluster),
            slot_selector: Default::default(),
            victim_search: Default::default(),
            search_cache: Default::default(),
            displaced_gang_count,
        })
    }

    fn create_context(&self, autocluster: Rc<Autocluster>) -> MatchContext {
        MatchContext::new(
            autocluster,
            &self.matchmaker.pool,
            self.now,
            self.seed,
            self.evaluation_budget.create_meter(),
        )
    }

    /// Tries slot selection and, only if that finds nothing, preemption.
    fn find_assignment(
        &mut self,
        SearchState { context, slot_selector, victim_search, .. }: &mut SearchState,
    ) -> Result<Assignment, PendingReason> {
        let view = self.matchmaker.view();
        let id = ClaimId(self.matchmaker.next_claim);
        let pending_reason = match slot_selector.find_slot(view, self.sample.as_ref(), context) {
            Ok((row, grant)) => return Ok(self.build_assignment(context, id, row, grant, None)),
            Err(pending_reason) => pending_reason,
        };
        match self.preemption.as_mut().map(|preemption| {
            preemption.find_candidate(view, &self.matchmaker.rank_preemption_index, context, victim_search)
        }) {
            Some(Ok(candidate)) => {
                Ok(self.build_assignment(context, id, candidate.row, candidate.grant, Some(candidate.victims)))
            }
            Some(Err(reason)) if pending_reason == PendingReason::NoCapacity => Err(reason),
            _ => Err(pending_reason),
        }
    }

    /// Gives `pending_reason` to the autoclusters of `account` that this cycle has not tried.
    fn skip_submitter(&mut self, account: AccountId, pending_reason: &PendingReason) {
        self.wake_autoclusters(account);
        let Matchmaker { pool, queues, reservations, usage_tracker, .. } = self.matchmaker;
        let cursor = &mut self.progress[account].cursor;
        // The reservations of skipped requests would otherwise keep their slots idle indefinitely.
        reservations.release_if(pool, usage_tracker, account, |_, key, _, _| cursor.is_remaining(key));
        for (key, autocluster) in cursor.skip_remaining() {
            if autocluster.waiting_requests.borrow().first() == Some(&key) {
                queues.by_account[account].set_cycle_reason(&autocluster, pending_reason.clone());
            }
        }
    }

    fn finish_submitter(&mut self, account: AccountId) {
        self.submitter_queue.remove(&self.matchmaker.usage_tracker, account);
        let progress = &mut self.progress[account];
        progress.search_state = None;
        progress.interrupted = None;
    }

    /// Updates the queue positions of the submitters whose usage has changed.
    fn update_submitter_order(&mut self) {
        let mut changed_accounts = std::mem::take(&mut self.matchmaker.usage_tracker.changed_accounts);
        changed_accounts.sort_unstable();
        changed_accounts.dedup();
        for account in changed_accounts.drain(..) {
            self.submitter_queue.update(&self.matchmaker.usage_tracker, account);
            if let Some(preemption) = &mut self.preemption {
                preemption.record_usage_change(&self.matchmaker.usage_tracker, account);
            }
        }
        self.matchmaker.usage_tracker.changed_accounts = changed_accounts;
    }
}
