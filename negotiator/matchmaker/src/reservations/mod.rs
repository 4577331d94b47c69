//! The reservation rule's state between cycles: the starved submitters, and the capacity that is reserved for them.

mod budget;
mod candidates;
mod reservation;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

pub use budget::{ReservationBudget, ReservationPurpose};
pub use candidates::{ReservationCandidate, fits_in_empty_pool};
use kuntur_classad::Ad;
use kuntur_model::{JobId, PendingReason, ReservationInfo};
pub use reservation::{Reservation, ReservationCandidates};
use rustc_hash::FxHashMap;

use self::budget::compute_cooldown_seconds;
use self::candidates::AvailabilityEstimate;
use crate::autocluster::Autocluster;
use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::Pool;
use crate::queues::{QueueKey, Queues};
use crate::shares::{AccountId, Demand, UsageTracker, Weight};

/// Seconds for which a submitter stays in the admission queue after its last rejected attempt to reserve.
const ADMISSION_QUEUE_TIMEOUT: i64 = 600;
/// Seconds without a job ending on its slots after which a submitter's first stalled reservation is released.
const INITIAL_STALL_TIMEOUT: i64 = 3600;

/// A schedd's name and a job id.
pub type GlobalJobId = (Rc<str>, JobId);

#[derive(Clone, Default)]
pub struct Reservations {
    starved: BTreeMap<AccountId, Starvation>,
    reserved_slots: FxHashMap<Row, SlotReservation>,
    /// By slot name. An entry outlives its reservation by one cycle, in case the slot is reserved again.
    progress: FxHashMap<Rc<str>, DrainProgress>,
    pub release_count: u64,
}

/// The state of a starved submitter.
#[derive(Clone, Default)]
struct Starvation {
    since: i64,
    /// The submitters that have overtaken it, which may include itself, and the weight of the job that each overtook.
    competitors: BTreeMap<AccountId, Weight>,
    /// By request. A request has no more reservations than waiting jobs, and no list is empty.
    reservations: BTreeMap<QueueKey, Vec<Reservation>>,
    /// Its usage just after it last reserved. Jobs that start beyond this replace reservations.
    target_usage: Weight,
    /// Its entry in the admission queue, if a reservation was rejected since it last made one.
    admission_entry: Option<AdmissionEntry>,
    /// When its last stalled reservation stopped making progress, and for how long it had made none.
    last_stall: Option<(i64, i64)>,
    /// The time until which it makes no `JobOrder` reservation.
    cooldown_end: Option<i64>,
}

#[derive(Clone, Copy)]
struct AdmissionEntry {
    first_time: i64,
    last_time: i64,
    /// `JobOrder` if it waits only for reservations with that purpose.
    rejected_purpose: ReservationPurpose,
}

/// The reservation on a slot, against which other jobs are checked.
#[derive(Clone)]
struct SlotReservation {
    account: AccountId,
    ad: Arc<Ad>,
    machine_rank: f64,
    deadline: i64,
}

/// The minimum job count of a reserved slot so far, and the time at which it was first reached.
#[derive(Clone, Copy)]
struct DrainProgress {
    job_count: usize,
    time: i64,
}

/// Queries.
impl Reservations {
    /// Returns the accounts that the timers refer to.
    pub fn list_accounts(&self) -> BTreeSet<AccountId> {
        self.starved
            .iter()
            .flat_map(|(account, starvation)| starvation.competitors.keys().chain([account]))
            .copied()
            .collect()
    }

    pub fn list_all(&self) -> impl Iterator<Item = &Reservation> {
        self.starved.values().flat_map(|starvation| starvation.reservations.values().flatten())
    }

    fn list_by_request(&self, account: AccountId) -> impl Iterator<Item = (&QueueKey, &Vec<Reservation>)> + Clone {
        self.starved.get(&account).into_iter().flat_map(|starvation| &starvation.reservations)
    }

    /// Returns the keys of the requests of `account` that have a reservation.
    pub fn list_requests(&self, account: AccountId) -> impl Iterator<Item = &QueueKey> {
        self.list_by_request(account).map(|(key, _)| key)
    }

    /// Returns the units that are reserved exclusively for jobs of `autocluster`.
    pub fn list_demands<'a>(&'a self, autocluster: &'a Autocluster) -> impl Iterator<Item = Demand<'a>> + Clone {
        let requests = std::iter::once(autocluster.account).flat_map(|account| self.list_by_request(account));
        requests
            .flat_map(|(_, list)| list)
            .filter(|reservation| reservation.ad == autocluster.ad)
            .map(Reservation::get_demand)
    }

    pub fn get_for_request(&self, account: AccountId, request: &QueueKey) -> &[Reservation] {
        self.starved.get(&account).and_then(|starvation| starvation.reservations.get(request)).map_or(&[], |list| list)
    }

    pub fn list_rows(&self) -> impl Iterator<Item = Row> {
        self.reserved_slots.keys().copied()
    }

    pub fn is_reserved(&self, row: Row) -> bool {
        self.reserved_slots.contains_key(&row)
    }

    pub fn is_starved(&self, account: AccountId) -> bool {
        self.starved.contains_key(&account)
    }

    fn has_reservation(&self, account: AccountId) -> bool {
        self.list_by_request(account).next().is_some()
    }

    /// Returns whether `account` may reserve against its own later jobs.
    pub fn may_reserve_for_job_order(&self, account: AccountId) -> bool {
        self.starved.get(&account).is_none_or(|entry| entry.reservations.is_empty() && entry.cooldown_end.is_none())
    }

    /// Returns the weight and the creation time of the account's `JobOrder` reservation. It has at most one.
    fn find_job_order_reservation(&self, account: AccountId) -> Option<(Weight, i64)> {
        self.list_by_request(account)
            .flat_map(|(_, list)| list)
            .find(|reservation| reservation.purpose == ReservationPurpose::JobOrder)
            .map(|reservation| (reservation.get_demand().charge.weight, reservation.creation_time))
    }

    /// Returns the requests whose last reservation could move to the free resources of `row`. Only submitters whose
    /// usage has fallen since they reserved are included, so a move replaces a job that has ended.
    pub fn list_movable(
        &self,
        pool: &Pool,
        usage_tracker: &UsageTracker,
        row: Row,
        now: i64,
    ) -> impl Iterator<Item = (AccountId, &QueueKey)> {
        self.starved.iter().filter_map(move |(account, starvation)| {
            let (request, list) = starvation.reservations.last_key_value()?;
            let reservation = list.last()?;
            let is_movable = usage_tracker.accounts[*account].usage < starvation.target_usage
                && reservation.purpose == ReservationPurpose::FairShare
                && reservation.creation_time < now
                && reservation.fits_free_resources(pool, row)
                && !self.is_reserved(row)
                && !usage_tracker.is_overcommitted(reservation.get_demand().charge);
            is_movable.then_some((*account, request))
        })
    }

    /// Returns when the account's last stalled reservation stopped making progress. Jobs that started by then are
    /// avoided.
    fn get_stalled_since(&self, account: AccountId) -> Option<i64> {
        self.starved.get(&account)?.last_stall.map(|(since, _)| since)
    }

    /// Returns whether a reservation excludes the job from `row`. Another job may use a reserved slot only if it ends
    /// before the deadline or has a higher Machine Rank.
    pub fn excludes_job(&self, pool: &Pool, context: &MatchContext, row: Row) -> bool {
        let Some(SlotReservation { account, ad, machine_rank, deadline }) = self.reserved_slots.get(&row) else {
            return false;
        };
        let end = context
            .autocluster
            .placement
            .time_limit
            .map(|limit| context.eval_context().now.saturating_add(limit.into()));
        let is_owner = *account == context.autocluster.account && *ad == context.autocluster.ad;
        let ends_in_time = *deadline != AvailabilityEstimate::UNKNOWN && end.is_some_and(|end| end <= *deadline);
        !(is_owner || ends_in_time || context.get_machine_rank(pool, row) > *machine_rank)
    }

    /// Returns whether a submitter without a reservation was rejected earlier than `account`. New reservations would
    /// starve it.
    pub fn must_yield(&self, account: AccountId, purpose: ReservationPurpose, now: i64) -> bool {
        let get_entry = |starvation: &Starvation| {
            starvation.admission_entry.filter(|entry| now.saturating_sub(entry.last_time) < ADMISSION_QUEUE_TIMEOUT)
        };
        let own_time = self.starved.get(&account).and_then(get_entry).map_or(i64::MAX, |own| own.first_time);
        let mut earlier_entries =
            self.starved.values().filter_map(get_entry).filter(|entry| entry.first_time < own_time);
        earlier_entries.any(|entry| {
            purpose == ReservationPurpose::JobOrder || entry.rejected_purpose == ReservationPurpose::FairShare
        })
    }

    /// Returns the pending reason of `job`, the first waiting job of `request`, if it has a reservation.
    pub fn get_reason(
        &self,
        usage_tracker: &UsageTracker,
        account: AccountId,
        request: &QueueKey,
        job: JobId,
    ) -> Option<PendingReason> {
        let reservation @ Reservation { slots, start, .. } = self.get_for_request(account, request).first()?;
        let slot_names =
            slots.iter().take(ReservationInfo::MAX_LISTED_SLOTS).map(|slot| slot.name.to_string()).collect();
        let is_known = ![AvailabilityEstimate::IMMEDIATE, AvailabilityEstimate::UNKNOWN].contains(start)
            && !usage_tracker.is_overcommitted(reservation.get_demand().charge);
        let start = is_known.then_some(*start);
        Some(PendingReason::Reserved(Box::new(ReservationInfo { job, slots: slot_names, count: slots.len(), start })))
    }
}

/// The timers.
impl Reservations {
    /// Records that `competitor` was served in place of a job of `weight`. Returns the time since which `account` is
    /// starved.
    pub fn record_overtaking(&mut self, account: AccountId, weight: Weight, competitor: AccountId, now: i64) -> i64 {
        let starvation = self.starved.entry(account).or_insert_with(|| Starvation { since: now, ..Default::default() });
        starvation.competitors.insert(competitor, weight);
        starvation.since
    }

    /// Puts a submitter that has no reservation into the admission queue.
    pub fn record_rejection(&mut self, account: AccountId, rejected_purpose: ReservationPurpose, now: i64) {
        if let Some(starvation) = self.starved.get_mut(&account).filter(|entry| entry.reservations.is_empty()) {
            let first_time = starvation.admission_entry.map_or(now, |entry| entry.first_time);
            starvation.admission_entry = Some(AdmissionEntry { first_time, last_time: now, rejected_purpose });
        }
    }

    /// After a cycle, stops the timers of submitters that have no blocked job, or no longer come before any competitor.
    pub fn stop_timers(&mut self, usage_tracker: &UsageTracker, is_blocked: impl Fn(AccountId) -> bool) {
        self.starved.retain(|account, Starvation { competitors, reservations, .. }| {
            if !reservations.is_empty() {
                return true;
            }
            while let Some(competitor) = competitors.first_entry()
                && !usage_tracker.comes_before(*account, *competitor.get(), *competitor.key())
            {
                competitor.remove();
            }
            is_blocked(*account) && !competitors.is_empty()
        });
    }
}

/// Adding and releasing.
impl Reservations {
    pub fn add(
        &mut self,
        pool: &Pool,
        usage_tracker: &mut UsageTracker,
        request: &QueueKey,
        reservation: Reservation,
        now: i64,
    ) {
        let Some(starvation) = self.starved.get_mut(&reservation.account) else { return };
        usage_tracker.post_reservation(reservation.get_demand(), 1);
        starvation.target_usage = usage_tracker.accounts[reservation.account].usage;
        starvation.admission_entry = None;
        mark_reserved_slots(pool, &reservation, &mut self.reserved_slots, &mut self.progress, now);
        starvation.reservations.entry(request.clone()).or_default().push(reservation);
    }

    /// Replaces the last reservation of `request` with `reservation`.
    pub fn replace_last(
        &mut self,
        pool: &Pool,
        usage_tracker: &mut UsageTracker,
        request: &QueueKey,
        reservation: Reservation,
        now: i64,
    ) {
        let count = self.get_for_request(reservation.account, request).len();
        self.release_if(pool, usage_tracker, reservation.account, |_, other_request, index, _| {
            other_request == request && index + 1 == count
        });
        self.add(pool, usage_tracker, request, reservation, now);
    }

    /// Releases the submitter's reservations for which `should_release` is true, last first. Its timer keeps running.
    pub fn release_if(
        &mut self,
        pool: &Pool,
        usage_tracker: &mut UsageTracker,
        account: AccountId,
        mut should_release: impl FnMut(&UsageTracker, &QueueKey, usize, &Reservation) -> bool,
    ) {
        let Some(starvation) = self.starved.get_mut(&account) else { return };
        for (request, list) in starvation.reservations.iter_mut().rev() {
            for index in (0..list.len()).rev() {
                if should_release(usage_tracker, request, index, &list[index]) {
                    let reservation = list.remove(index);
                    usage_tracker.post_reservation(reservation.get_demand(), -1);
                    for row in reservation.list_rows(pool).flatten() {
                        self.reserved_slots.remove(&row);
                    }
                    self.release_count += 1;
                }
            }
        }
        starvation.reservations.retain(|_, list| !list.is_empty());
    }

    /// Releases the reservations that a job of `autocluster` has used, or made unnecessary, by being matched on `rows`.
    /// Releasing a `JobOrder` reservation starts the submitter's cooldown.
    pub fn record_match(
        &mut self,
        pool: &Pool,
        queues: &mut Queues,
        usage_tracker: &mut UsageTracker,
        autocluster: &Autocluster,
        rows: &[Row],
        now: i64,
    ) {
        if self.starved.is_empty() || self.list_demands(autocluster).next().is_none() {
            return;
        }
        let account = autocluster.account;
        let target_usage = self.starved[&autocluster.account].target_usage;
        let job_order_reservation = self.find_job_order_reservation(account);
        let is_matched_row = |row: Option<Row>| row.is_some_and(|row| rows.contains(&row));
        for row in rows {
            self.progress.remove(&pool.parent_slots[*row].name);
        }
        self.release_if(pool, usage_tracker, account, |_, _, _, reservation| {
            reservation.ad == autocluster.ad && reservation.list_rows(pool).any(is_matched_row)
        });
        // A job that only replaces one that ended leaves the deficit as it was, so the next job keeps the reservation.
        self.release_if(pool, usage_tracker, account, |usage_tracker, _, _, reservation| {
            reservation.ad == autocluster.ad && usage_tracker.accounts[account].usage > target_usage
        });
        self.reassign_surplus(pool, queues, usage_tracker, account);
        if let Some((weight, creation_time)) = job_order_reservation
            && self.find_job_order_reservation(account).is_none()
        {
            let usage = usage_tracker.accounts[account].usage;
            let seconds = compute_cooldown_seconds(weight, usage, now.saturating_sub(creation_time));
            let cooldown_end = (seconds > 0).then_some(now.saturating_add(seconds));
            self.starved.entry(account).and_modify(|starvation| starvation.cooldown_end = cooldown_end);
        }
    }

    /// Moves the reservations that outnumber their request's waiting jobs to later equivalent jobs, or releases them.
    fn reassign_surplus(
        &mut self,
        pool: &Pool,
        queues: &mut Queues,
        usage_tracker: &mut UsageTracker,
        account: AccountId,
    ) {
        let Some(Starvation { reservations, .. }) = self.starved.get_mut(&account) else { return };
        let mut kept_counts = BTreeMap::new();
        let mut next_request = reservations.keys().next().cloned();
        while let Some(request) = next_request {
            let ad = reservations[&request][0].ad.clone();
            let waiting_count = queues.count_waiting_with_ad(account, &request, &ad);
            if reservations[&request].len() > waiting_count {
                let can_merge = |successor: &QueueKey| reservations.get(successor).is_none_or(|list| list[0].ad == ad);
                match queues.find_next_with_ad(account, &request, &ad).filter(can_merge) {
                    Some(successor) => {
                        let surplus = reservations.entry(request.clone()).or_default().split_off(waiting_count);
                        reservations.entry(successor).or_default().extend(surplus);
                    }
                    None => _ = kept_counts.insert(request.clone(), waiting_count),
                }
            }
            next_request = reservations.range(&request..).map(|(key, _)| key).find(|key| **key != request).cloned();
        }
        self.release_if(pool, usage_tracker, account, |_, request, index, _| {
            kept_counts.get(request).is_some_and(|kept_count| index >= *kept_count)
        });
    }

    /// Before a cycle: clears expired cooldowns, and releases the reservations whose jobs have left or changed and
    /// those that make no progress.
    pub fn reconcile(&mut self, pool: &Pool, queues: &mut Queues, usage_tracker: &mut UsageTracker, now: i64) {
        for starvation in self.starved.values_mut() {
            starvation.cooldown_end.take_if(|end| *end <= now);
        }
        let slots = self.list_all().flat_map(|reservation| &reservation.slots);
        self.progress = slots.filter_map(|slot| Some((slot.name.clone(), *self.progress.get(&slot.name)?))).collect();
        self.reserved_slots.clear();
        for reservation in self.starved.values_mut().flat_map(|entry| entry.reservations.values_mut().flatten()) {
            reservation.update_start(pool);
            mark_reserved_slots(pool, reservation, &mut self.reserved_slots, &mut self.progress, now);
        }
        let mut accounts: Vec<_> = self.starved.keys().copied().collect();
        accounts.retain(|account| self.has_reservation(*account));
        for account in accounts {
            self.reassign_surplus(pool, queues, usage_tracker, account);
            self.release_stalled(pool, usage_tracker, account, now);
        }
    }

    /// Releases the reservations that make no progress. The submitter reserves again when it is next overtaken, and
    /// then avoids the jobs that were already running. The timeout doubles, so that a reservation still completes where
    /// all jobs are long.
    fn release_stalled(&mut self, pool: &Pool, usage_tracker: &mut UsageTracker, account: AccountId, now: i64) {
        let mut last_stall = self.starved[&account].last_stall;
        let timeout = last_stall.map_or(INITIAL_STALL_TIMEOUT, |(_, duration)| duration.saturating_mul(2));
        let mut progress = std::mem::take(&mut self.progress);
        self.release_if(pool, usage_tracker, account, |_, _, _, Reservation { slots, start, creation_time, .. }| {
            let has_known_start = *start != AvailabilityEstimate::UNKNOWN && now <= *start;
            let last_progress = slots.iter().filter_map(|slot| Some(progress.get(&slot.name)?.time)).max();
            // A reservation of units only also expires, so that its submitter's entitlement is checked again.
            let last_progress = last_progress.or(slots.is_empty().then_some(*creation_time));
            let is_stalled = |since: &i64| !has_known_start && now.saturating_sub(*since) >= timeout;
            let Some(since) = last_progress.filter(is_stalled) else { return false };
            for slot in slots.iter() {
                progress.remove(&slot.name);
            }
            last_stall = Some((since, now.saturating_sub(since)));
            true
        });
        self.progress = progress;
        self.starved.entry(account).and_modify(|starvation| starvation.last_stall = last_stall);
    }

    /// Drops every reservation and timer. The caller must also replace the usage tracker, which still counts them.
    pub fn clear(&mut self) {
        *self = Reservations { release_count: self.release_count + 1, ..Reservations::default() };
    }

    /// Adds the reservations' usage and units to the new `usage_tracker`.
    pub fn add_usage_to(&self, usage_tracker: &mut UsageTracker) {
        for reservation in self.list_all() {
            usage_tracker.post_reservation(reservation.get_demand(), 1);
        }
    }
}

/// Enters the slots of `reservation` into `reserved_slots`, and updates their `progress`.
fn mark_reserved_slots(
    pool: &Pool,
    Reservation { account, ad, slots, deadline, .. }: &Reservation,
    reserved_slots: &mut FxHashMap<Row, SlotReservation>,
    progress: &mut FxHashMap<Rc<str>, DrainProgress>,
    now: i64,
) {
    for slot in slots {
        let Some(row) = pool.get_row(&slot.name) else { continue };
        let account = *account;
        let machine_rank = slot.machine_rank;
        let deadline = *deadline;
        reserved_slots.insert(row, SlotReservation { account, ad: ad.clone(), machine_rank, deadline });
        let current = DrainProgress { job_count: pool.parent_slots[row].allocations.len(), time: now };
        let recorded = progress.entry(slot.name.clone()).or_insert(current);
        if current.job_count < recorded.job_count {
            *recorded = current;
        }
    }
}
