//! The capacity that is reserved for one job, and how its slots are selected.

use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::ConcurrencyLimits;

use super::Reservations;
use super::budget::ReservationPurpose;
use super::candidates::{self, AvailabilityEstimate, ReservationCandidate};
use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::{Pool, ResourceVector, STANDARD_RESOURCE_COUNT, covers};
use crate::shares::{AccountId, Charge, Demand, Weight};

#[derive(Clone)]
pub struct Reservation {
    pub(super) account: AccountId,
    pub(super) purpose: ReservationPurpose,
    /// The job's significant attributes. Any job of the submitter with an equal ad may use the capacity.
    pub(super) ad: Arc<Ad>,
    /// Empty if the job lacks only units of a cap.
    pub(super) slots: Vec<ReservedSlot>,
    weight: Weight,
    limits: ConcurrencyLimits,
    member_count: u32,
    /// When the slots will have the capacity, according to their jobs' time limits.
    pub(super) start: i64,
    /// The minimum of `start` so far. A job starts shortly after its match, and that lag must not move the deadline.
    pub(super) deadline: i64,
    pub(super) creation_time: i64,
}

#[derive(Clone)]
pub(super) struct ReservedSlot {
    pub name: Rc<str>,
    pub required_resources: ResourceVector,
    pub machine_rank: f64,
}

/// The slots that a job could reserve, best first.
pub struct ReservationCandidates {
    candidates: Vec<ReservationCandidate>,
    purpose: ReservationPurpose,
}

impl ReservationCandidates {
    /// Finds the candidates among the rows that `may_wait_for` accepts, ordered by when they have the capacity, then
    /// by the weight to free.
    ///
    /// Slots that must wait for a job that stalled an earlier reservation come last. For fair share, so do those that
    /// must wait for a job of the same submitter.
    pub fn find(
        pool: &Pool,
        reservations: &Reservations,
        context: &MatchContext,
        purpose: ReservationPurpose,
        may_wait_for: impl Fn(Row) -> bool,
    ) -> ReservationCandidates {
        let is_for_share = purpose == ReservationPurpose::FairShare;
        let account = context.autocluster.account;
        let now = context.eval_context().now;
        let stalled_since = reservations.get_stalled_since(account);
        let add_sort_key = |candidate: ReservationCandidate| {
            let parent_slot = &pool.parent_slots[candidate.row];
            if is_for_share && !candidate.increases_usage(pool, account) {
                return None;
            }
            let needs_own_job =
                is_for_share && candidate.get_weight_to_end(pool, |job| job.account == account).is_some();
            let stalled_weight =
                stalled_since.and_then(|time| candidate.get_weight_to_end(pool, |job| job.claim_info.started <= time));
            let estimate = AvailabilityEstimate::new(parent_slot, &candidate.get_required_resources());
            let penalties = (stalled_weight.is_some(), needs_own_job);
            Some(((penalties, estimate.available_at.max(now), estimate, &parent_slot.name), candidate))
        };
        let is_usable = |row: &Row| !reservations.is_reserved(*row) && may_wait_for(*row);
        let candidates = context
            .find_candidate_rows(pool)
            .into_ones()
            .filter(is_usable)
            .filter_map(|row| ReservationCandidate::new(pool, context, row));
        let mut keyed_candidates: Vec<_> = candidates.filter_map(add_sort_key).collect();
        keyed_candidates.sort_unstable_by(|left, right| left.0.cmp(&right.0));
        ReservationCandidates {
            candidates: keyed_candidates.into_iter().map(|(_, candidate)| candidate).collect(),
            purpose,
        }
    }

    /// Returns a reservation on the best slots that are still unreserved, or `None` if they are too few.
    pub fn plan_reservation(
        &self,
        pool: &Pool,
        reservations: &Reservations,
        context: &MatchContext,
    ) -> Option<Reservation> {
        let unreserved = self.candidates.iter().filter(|candidate| !reservations.is_reserved(candidate.row));
        let candidates = candidates::select_candidates(pool, context, unreserved.cloned())?;
        let to_slot = |candidate: &ReservationCandidate| ReservedSlot {
            name: pool.parent_slots[candidate.row].name.clone(),
            required_resources: candidate.get_required_resources(),
            machine_rank: context.get_machine_rank(pool, candidate.row),
        };
        let mut reservation = Reservation {
            account: context.autocluster.account,
            purpose: self.purpose,
            ad: context.autocluster.ad.clone(),
            slots: candidates.iter().map(to_slot).collect(),
            weight: candidates.iter().map(ReservationCandidate::get_weight).sum(),
            limits: context.autocluster.limits.clone(),
            member_count: context.autocluster.get_min_members(),
            start: AvailabilityEstimate::UNKNOWN,
            deadline: AvailabilityEstimate::UNKNOWN,
            creation_time: context.eval_context().now,
        };
        reservation.update_start(pool);
        Some(reservation)
    }
}

impl Reservation {
    pub fn get_demand(&self) -> Demand<'_> {
        let charge = Charge { account: self.account, weight: self.weight, limits: &self.limits };
        Demand { charge, member_count: self.member_count }
    }

    /// Returns the row of each reserved slot, or `None` for a slot that has left the pool.
    pub fn list_rows(&self, pool: &Pool) -> impl Iterator<Item = Option<Row>> {
        self.slots.iter().map(|slot| pool.get_row(&slot.name))
    }

    /// Returns whether the slots have the capacity now.
    pub fn is_available(&self) -> bool {
        self.start == AvailabilityEstimate::IMMEDIATE
    }

    /// Returns whether this is a reservation of one slot, whose cores, memory and disk are free on `row`. Other
    /// resources have different positions on different slots.
    pub(super) fn fits_free_resources(&self, pool: &Pool, row: Row) -> bool {
        let ([slot], Some(capacity)) = (&self.slots[..], pool.parent_slots[row].capacity()) else { return false };
        covers(&capacity.uncommitted[..STANDARD_RESOURCE_COUNT], &slot.required_resources)
    }

    /// Drops the slots if they already have the capacity, so that only units are reserved.
    pub fn drop_available_slots(&mut self) {
        if self.is_available() {
            self.slots.clear();
        }
    }

    /// Returns whether any reserved slot runs a job. If none does and the job still does not fit, waiting cannot help.
    pub fn has_occupied_slot(&self, pool: &Pool) -> bool {
        self.list_rows(pool).flatten().any(|row| !pool.parent_slots[row].allocations.is_empty())
    }

    /// Returns the weight that counts against `RESERVATION_MAX_SHARE`: that of its slots or, if it has none, of its
    /// job.
    pub fn get_covered_weight(&self, pool: &Pool) -> Weight {
        let weights = self.list_rows(pool).filter_map(|row| Some(pool.parent_slots[row?].info.as_ref()?.weight));
        if self.slots.is_empty() { self.weight } else { weights.sum() }
    }

    pub(super) fn update_start(&mut self, pool: &Pool) {
        let get_start = |slot: &ReservedSlot| {
            let parent_slot = &pool.parent_slots[pool.get_row(&slot.name)?];
            Some(AvailabilityEstimate::new(parent_slot, &slot.required_resources).available_at)
        };
        self.start = self.slots.iter().filter_map(get_start).max().unwrap_or(AvailabilityEstimate::IMMEDIATE);
        self.deadline = self.deadline.min(self.start);
    }
}
