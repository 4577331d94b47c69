//! The reservation rule within a cycle: detects that a job is served in place of a larger one, and reserves capacity
//! for that one.

use std::cell::LazyCell;
use std::rc::Rc;

use kuntur_model::PendingReason;
use rustc_hash::FxHashSet;

use super::Cycle;
use crate::Matchmaker;
use crate::affinity::AffinityConstraints;
use crate::autocluster::{Autocluster, MatchLevel};
use crate::index::{Row, RowSet, to_ordinal};
use crate::match_context::MatchContext;
use crate::partial_match::find_best_match_level;
use crate::queues::QueueKey;
use crate::reservations::{
    Reservation, ReservationBudget, ReservationCandidate, ReservationCandidates, ReservationPurpose, fits_in_empty_pool,
};
use crate::shares::{AccountId, Contention, Demand, Weight};
use crate::view::CycleView;

/// The jobs that have found no capacity in this cycle.
#[derive(Default)]
pub struct StarvationTracker {
    /// Failures are examined only if a later job is placed.
    unexamined: Vec<(Rc<Autocluster>, QueueKey, Shortage)>,
    /// Each submitter has at most one blocked job for each shortage.
    examined: FxHashSet<(AccountId, Shortage)>,
    blocked_jobs: Vec<BlockedJob>,
    /// The starved submitters that still have a job that lacks only capacity.
    blocked_accounts: FxHashSet<AccountId>,
    /// The submitters that have tried to move a reservation to a slot that accepts their job. Each tries once per cycle.
    move_attempts: FxHashSet<AccountId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Shortage {
    Slots,
    /// Units of a quota, a ceiling or a concurrency limit.
    Units,
}

/// A job that is entitled to the capacity that a competitor is about to take.
pub enum StarvedJob {
    Unreserved(Box<BlockedJob>),
    /// It has reserved an occupied slot, and `replacement` reserves the competitor's free slot instead.
    Reserved {
        request: QueueKey,
        replacement: Reservation,
    },
}

/// A submitter's first job without a reservation that lacks only capacity, and has not been overtaken in this cycle.
pub struct BlockedJob {
    context: MatchContext,
    request: QueueKey,
    candidate_rows: RowSet,
    is_capped: bool,
    /// The job's weight on the first slot that it was compared on.
    weight: Option<Weight>,
}

impl Cycle<'_> {
    pub(super) fn record_failure(
        &mut self,
        autocluster: Rc<Autocluster>,
        request: &QueueKey,
        pending_reason: &PendingReason,
    ) {
        if self.matchmaker.policy.reservation_wait.is_none() {
            return;
        }
        let account = autocluster.account;
        let lacks_slots = pending_reason.is_lack_of_capacity();
        if self.matchmaker.reservations.is_starved(account) {
            self.review_reservations(&autocluster, request, pending_reason);
            if (lacks_slots || pending_reason.is_limit_reached())
                && !self.starvation.blocked_accounts.contains(&account)
                && self.examine_job(autocluster.clone()).is_some()
            {
                self.starvation.blocked_accounts.insert(account);
            }
        }
        let usage_tracker = &self.matchmaker.usage_tracker;
        let charge = autocluster.to_charge(Weight::ZERO);
        let (shortage, can_starve) = match lacks_slots {
            // A static slot is freed as a whole, so among static slots only a gang can starve.
            true => (Shortage::Slots, autocluster.gang.is_some() || self.has_partitionable),
            false => (Shortage::Units, pending_reason.is_limit_reached() && usage_tracker.has_unreserved_units(charge)),
        };
        if can_starve && !self.starvation.examined.contains(&(account, shortage)) {
            self.starvation.unexamined.push((autocluster, request.clone(), shortage));
        }
    }

    /// Releases the reservations of `request` that cannot help it.
    fn review_reservations(
        &mut self,
        autocluster: &Rc<Autocluster>,
        request: &QueueKey,
        pending_reason: &PendingReason,
    ) {
        let view = self.matchmaker.view();
        let account = autocluster.account;
        let own_reservations = view.reservations.get_for_request(account, request);
        if own_reservations.is_empty() {
            return;
        }
        let mut useful_flags = Vec::new();
        if pending_reason.is_lack_of_capacity() || pending_reason.is_limit_reached() {
            let context = self.create_context(autocluster.clone());
            useful_flags.extend(
                own_reservations.iter().map(|reservation| is_useful(view, &context, reservation, pending_reason)),
            );
            self.evaluation_budget.charge_search(&context).unwrap_or_else(|_| useful_flags.clear());
        }
        let Matchmaker { pool, reservations, usage_tracker, .. } = self.matchmaker;
        reservations.release_if(pool, usage_tracker, account, |_, other_request, index, _| {
            other_request == request && useful_flags.get(index) != Some(&true)
        });
    }

    /// Updates the reservations after the job of `context` is matched on `rows`.
    pub(super) fn update_reservations(&mut self, context: &MatchContext, rows: &[Row]) {
        let autocluster = &context.autocluster;
        let Matchmaker { pool, queues, usage_tracker, reservations, .. } = &mut *self.matchmaker;
        reservations.record_match(pool, queues, usage_tracker, autocluster, rows, self.now);
        if context.affinity_constraints.is_some() {
            // The match can add an anti-affinity rule that the contexts of its submitter's blocked jobs lack.
            for job in self
                .starvation
                .blocked_jobs
                .iter_mut()
                .filter(|job| job.context.autocluster.account == autocluster.account)
            {
                job.context = MatchContext::new(
                    job.context.autocluster.clone(),
                    pool,
                    self.now,
                    self.seed,
                    self.evaluation_budget.create_meter(),
                );
            }
        }
    }

    pub(super) fn stop_starvation_timers(&mut self) {
        let Matchmaker { reservations, usage_tracker, .. } = self.matchmaker;
        reservations.stop_timers(usage_tracker, |account| self.starvation.blocked_accounts.contains(&account));
    }

    /// Starts the timers of the submitters whose jobs `competitor` would overtake on `row`. Returns the first such job
    /// whose submitter has been starved for `RESERVATION_WAIT`.
    pub(super) fn find_starved_job(&mut self, competitor: &MatchContext, row: Row) -> Option<StarvedJob> {
        if let Some(job) = self.plan_reservation_move(competitor, row) {
            return Some(job);
        }
        self.examine_failures();
        let mut index = 0;
        loop {
            let view = self.matchmaker.view();
            let blocked_jobs = &mut self.starvation.blocked_jobs;
            let min_units =
                LazyCell::new(|| view.usage_tracker.get_min_unreserved_units(competitor.to_charge(Weight::ZERO)));
            index += blocked_jobs[index..].iter_mut().position(|job| {
                let may_be_overtaken =
                    job.candidate_rows.contains(row) || (job.is_capped && job.may_lack_units(*min_units));
                may_be_overtaken && job.is_overtaken(view, competitor, row)
            })?;
            let job = blocked_jobs.remove(index);
            let account = job.context.autocluster.account;
            let weight = job.weight.unwrap_or_default();
            self.starvation.blocked_accounts.insert(account);
            let since = self.matchmaker.reservations.record_overtaking(
                account,
                weight,
                competitor.autocluster.account,
                self.now,
            );
            if self.now.saturating_sub(since) >= self.matchmaker.policy.reservation_wait?.as_secs() as i64 {
                return Some(StarvedJob::Unreserved(Box::new(job)));
            }
        }
    }

    /// Returns a job with a reservation that can start on `row` now, and whose submitter this cycle has not yet tried.
    ///
    /// A reservation counts as usage, so it can put its submitter behind `competitor`. The submitter would then lose
    /// the slot that its own job has just freed, while it waits for another to drain.
    fn plan_reservation_move(&mut self, competitor: &MatchContext, row: Row) -> Option<StarvedJob> {
        let view @ CycleView { pool, usage_tracker, reservations, .. } = self.matchmaker.view();
        let mut movable: Vec<_> = reservations.list_movable(pool, usage_tracker, row, self.now).collect();
        // Account ids depend on the order of updates, so they must not decide.
        movable.sort_by_key(|(account, _)| {
            let account = &usage_tracker.accounts[*account];
            (to_ordinal(account.get_weighted_usage(Weight::ONE)), &account.name)
        });
        for (account, request) in movable {
            if account == competitor.autocluster.account
                || self.starvation.blocked_accounts.contains(&account)
                || self.evaluation_budget.check_submitter(account).is_err()
                || self.starvation.move_attempts.contains(&account)
            {
                continue;
            }
            let context =
                self.create_context(self.matchmaker.queues.get_request(account, request)?.autocluster.clone());
            let mut replacement = None;
            if context.matches_row(pool, row)
                && view.may_wait_for(&context, row)
                && competitor.get_machine_rank(pool, row) <= context.get_machine_rank(pool, row)
            {
                self.starvation.move_attempts.insert(account);
                let purpose = ReservationPurpose::FairShare;
                let candidates =
                    ReservationCandidates::find(pool, reservations, &context, purpose, |other| other == row);
                replacement =
                    candidates.plan_reservation(pool, reservations, &context).filter(Reservation::is_available);
            }
            if let Some(replacement) = self.evaluation_budget.charge_search(&context).ok().and(replacement) {
                return Some(StarvedJob::Reserved { request: request.clone(), replacement });
            }
        }
        None
    }

    fn examine_failures(&mut self) {
        for (autocluster, request, shortage) in std::mem::take(&mut self.starvation.unexamined) {
            let account = autocluster.account;
            if self.starvation.examined.contains(&(account, shortage)) || self.count_unreserved(account, &request) == 0
            {
                continue;
            }
            let Some(context) = self.examine_job(autocluster) else { continue };
            let candidate_rows = context.find_candidate_rows(&self.matchmaker.pool);
            if self.evaluation_budget.charge_search(&context).is_ok() {
                let is_capped = self.matchmaker.usage_tracker.is_capped(context.to_charge(Weight::ZERO));
                self.starvation.examined.insert((account, shortage));
                self.starvation.blocked_jobs.push(BlockedJob {
                    context,
                    request,
                    candidate_rows,
                    is_capped,
                    weight: None,
                });
            }
        }
    }

    /// Returns the match context of `autocluster` if its jobs lack only capacity.
    fn examine_job(&mut self, autocluster: Rc<Autocluster>) -> Option<MatchContext> {
        self.evaluation_budget.check_submitter(autocluster.account).ok()?;
        let context = self.create_context(autocluster);
        let lacks_only_capacity = could_run_in_empty_pool(self.matchmaker.view(), &context);
        (self.evaluation_budget.charge_search(&context).is_ok() && lacks_only_capacity).then_some(context)
    }

    /// Returns how many waiting jobs of `request` have no reservation.
    fn count_unreserved(&self, account: AccountId, request: &QueueKey) -> usize {
        let Matchmaker { queues, reservations, .. } = &*self.matchmaker;
        let waiting_count = queues.get_request(account, request).map_or(0, |queued| queued.count_waiting(request));
        waiting_count.saturating_sub(reservations.get_for_request(account, request).len())
    }

    /// Reserves for `job` the capacity that `competitor` would take from it.
    pub(super) fn reserve(&mut self, job: StarvedJob, competitor: &Autocluster) {
        match job {
            StarvedJob::Unreserved(job) => self.add_reservations(&job, competitor),
            StarvedJob::Reserved { request, replacement } => {
                let Matchmaker { pool, usage_tracker, reservations, .. } = self.matchmaker;
                reservations.replace_last(pool, usage_tracker, &request, replacement, self.now);
            }
        }
    }

    /// Reserves capacity for `job` and for as many of its request's other jobs as the deficit against `competitor`
    /// covers.
    fn add_reservations(&mut self, job: &BlockedJob, competitor: &Autocluster) {
        let context = &job.context;
        let account = job.context.autocluster.account;
        let weight = job.weight.unwrap_or_default();
        let purpose =
            if account == competitor.account { ReservationPurpose::JobOrder } else { ReservationPurpose::FairShare };
        let view = self.matchmaker.view();
        let mut budget = ReservationBudget::new(view.pool, view.policy, view.reservations, purpose);
        let must_yield = self.matchmaker.reservations.must_yield(account, purpose, self.now);
        if let Some(rejected_purpose) = budget.find_exceeded_limit(weight).or(must_yield.then_some(purpose)) {
            return self.matchmaker.reservations.record_rejection(account, rejected_purpose, self.now);
        }
        let candidates = ReservationCandidates::find(view.pool, view.reservations, context, purpose, |row| {
            view.may_wait_for(context, row)
        });
        for _ in 0..self.count_unreserved(account, &job.request) {
            let reservation = plan_reservation(self.matchmaker.view(), context, &candidates, competitor);
            let Some(reservation) = self.evaluation_budget.charge_search(context).ok().and(reservation) else { return };
            let Matchmaker { pool, usage_tracker, reservations, .. } = self.matchmaker;
            if let Err(rejected_purpose) = budget.add_coverage(reservation.get_covered_weight(pool)) {
                return reservations.record_rejection(account, rejected_purpose, self.now);
            }
            reservations.add(pool, usage_tracker, &job.request, reservation, self.now);
            if !is_entitled(self.matchmaker.view(), account, weight, competitor.account) {
                return;
            }
        }
    }
}

/// Returns whether `reservation` can still help its job, which has just failed with `pending_reason`.
fn is_useful(
    view: CycleView,
    context: &MatchContext,
    reservation: &Reservation,
    pending_reason: &PendingReason,
) -> bool {
    let is_suitable = |row: Row| context.is_feasible_when_empty(view.pool)(row) && view.may_wait_for(context, row);
    let can_wait = if pending_reason.is_lack_of_capacity() {
        reservation.has_occupied_slot(view.pool)
    } else {
        pending_reason.is_limit_reached()
    };
    can_wait
        && reservation.list_rows(view.pool).all(|row| row.is_some_and(is_suitable))
        && !view.usage_tracker.is_overreserved(reservation.get_demand().charge)
}

fn plan_reservation(
    view: CycleView,
    context: &MatchContext,
    candidates: &ReservationCandidates,
    competitor: &Autocluster,
) -> Option<Reservation> {
    let mut reservation = candidates.plan_reservation(view.pool, view.reservations, context)?;
    match view.usage_tracker.get_contention(reservation.get_demand(), competitor.to_charge(Weight::ZERO)) {
        Contention::Available => Some(reservation).filter(|reservation| reservation.has_occupied_slot(view.pool)),
        Contention::Contended => {
            reservation.drop_available_slots();
            Some(reservation)
        }
        Contention::Blocked => None,
    }
}

/// Returns whether the deficit of `account` against `competitor` covers another job of `weight`. Against itself, an
/// account is entitled to one job, except during a cooldown.
fn is_entitled(
    CycleView { usage_tracker, reservations, .. }: CycleView,
    account: AccountId,
    weight: Weight,
    competitor: AccountId,
) -> bool {
    if account == competitor {
        reservations.may_reserve_for_job_order(account)
    } else {
        usage_tracker.comes_before(account, weight, competitor)
    }
}

/// Returns whether the job would be placed in an empty pool, with the jobs that its affinity rules refer to left where
/// they are.
fn could_run_in_empty_pool(view @ CycleView { pool, .. }: CycleView, context: &MatchContext) -> bool {
    let satisfies_affinity = |affinity_constraints: &AffinityConstraints| {
        let mut rows = context.find_candidate_rows(pool);
        let mut excluded = RowSet::new();
        let is_feasible = context.is_feasible_when_empty(pool);
        affinity_constraints.add_excluded_rows(&pool.sets.advertised, &mut excluded, &is_feasible);
        rows.difference_with(&excluded);
        rows.ones().any(|row| view.may_wait_for(context, row) && is_feasible(row))
    };
    find_best_match_level(pool, context) == MatchLevel::Full
        && context.affinity_constraints.as_ref().is_none_or(satisfies_affinity)
        && (context.autocluster.gang.is_none() || fits_in_empty_pool(pool, context))
}

impl BlockedJob {
    fn get_demand(&self, weight: Weight) -> Demand<'_> {
        Demand { charge: self.context.to_charge(weight), member_count: self.context.autocluster.get_min_members() }
    }

    /// Returns false if no cap of a competitor, each with at least `min_units` left, can be too small for this job.
    /// This is a cheap precheck.
    fn may_lack_units(&self, min_units: Option<Weight>) -> bool {
        min_units.is_some_and(|units| self.weight.is_none_or(|weight| self.get_demand(weight).get_max_units() > units))
    }

    /// Returns whether `competitor`, by starting on `row`, takes capacity that this job is entitled to. Cheap checks
    /// come first.
    fn is_overtaken(
        &mut self,
        view @ CycleView { pool, usage_tracker, .. }: CycleView,
        competitor: &MatchContext,
        row: Row,
    ) -> bool {
        let context = &self.context;
        let autocluster = &self.context.autocluster;
        let competitor_charge = competitor.to_charge(Weight::ZERO);
        let has_deficit = |weight| is_entitled(view, autocluster.account, weight, competitor.autocluster.account);
        if !self.weight.is_none_or(has_deficit) {
            return false;
        }
        if self.is_capped
            && self.weight.is_none()
            && usage_tracker.have_common_cap(context.to_charge(Weight::ZERO), competitor_charge)
        {
            let candidate = ReservationCandidate::new(pool, context, row)
                .or_else(|| find_min_weight_allocation(view, context, &self.candidate_rows));
            self.weight = candidate.map(|candidate| candidate.get_weight_for(autocluster.get_min_members()));
        }
        match self
            .weight
            .filter(|_| self.is_capped)
            .map(|weight| (usage_tracker.get_contention(self.get_demand(weight), competitor_charge), weight))
        {
            Some((Contention::Contended, weight)) => return has_deficit(weight),
            Some((Contention::Blocked, _)) => return false,
            Some((Contention::Available, _)) | None => {}
        }
        if !self.candidate_rows.contains(row)
            || (autocluster.gang.is_none() && pool.parent_slots[row].capacity().is_none())
            || view.reservations.is_reserved(row)
            || !view.may_wait_for(context, row)
        {
            return false;
        }
        let Some(candidate) = ReservationCandidate::new(pool, context, row) else {
            self.candidate_rows.remove(row);
            return false;
        };
        let weight = *self.weight.get_or_insert(candidate.get_weight_for(autocluster.get_min_members()));
        has_deficit(weight)
            && usage_tracker.get_contention(self.get_demand(weight), competitor_charge) == Contention::Available
            && competitor.get_machine_rank(pool, row) <= context.get_machine_rank(pool, row)
            && !candidate.can_coexist_with(pool, competitor)
            && (autocluster.account == competitor.autocluster.account
                || candidate.increases_usage(pool, autocluster.account))
    }
}

/// Returns the job's allocation on the feasible slot in `rows` with the lowest minimum weight. Ties go by name.
fn find_min_weight_allocation(
    CycleView { pool, .. }: CycleView,
    context: &MatchContext,
    rows: &RowSet,
) -> Option<ReservationCandidate> {
    let get_key =
        |row: Row| (pool.parent_slots[row].info.as_ref().map(|slot| slot.min_weight), &pool.parent_slots[row].name);
    rows.ones().fold(None, |best: Option<ReservationCandidate>, row| match best {
        Some(best) if get_key(best.row) < get_key(row) => Some(best),
        best => ReservationCandidate::new(pool, context, row).or(best),
    })
}
