//! The slot selection rule: finds the best free slot for a job.

mod sample;
mod search;

use kuntur_model::PendingReason;
pub use sample::SlotSample;

use self::search::{SlotSearch, build_heap_entry};
use crate::autocluster::Autocluster;
use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::Pool;
use crate::resource_grant::ResourceGrant;
use crate::shares::Weight;
use crate::view::CycleView;

/// With more changed slots than this, searching the pool is faster than checking each of them.
const MAX_RECHECKED_SLOTS: usize = 16;

/// One autocluster's search of the free slots. It lasts while that autocluster is at the head of its queue.
#[derive(Default)]
pub struct SlotSelector(Option<Box<SlotSearch>>);

pub type PlacementResult = Result<(Row, ResourceGrant), PendingReason>;

impl SlotSelector {
    pub fn find_slot(
        &mut self,
        view: CycleView,
        sample: Option<&SlotSample>,
        context: &MatchContext,
    ) -> PlacementResult {
        let pool = view.pool;
        if let Some(reason) = find_cap_reason(view, &context.autocluster) {
            return Err(reason);
        }
        if let Some(sample) = sample {
            return sample.find_slot(view, context);
        }
        self.0.take_if(|search| search.is_stale(view, context));
        if self.0.is_none() && still_has_no_slot(pool, context) {
            return Err(PendingReason::NoCapacity);
        }
        let search = self.0.get_or_insert_with(|| Box::new(SlotSearch::new(view, context)));
        search.find_best(view, context).ok_or_else(|| {
            let reason = search.min_rejected_weight.get_pending_reason(view, context);
            let nothing_matches = reason == PendingReason::NoCapacity && !search.has_exclusions();
            context.cache.no_free_slot.set(nothing_matches.then(|| pool.free_slot_changes.latest_version()));
            reason
        })
    }
}

/// Returns the pending reason if a cap has too few units for a job of `autocluster` on any slot.
pub fn find_cap_reason(
    view @ CycleView { usage_tracker, .. }: CycleView,
    autocluster: &Autocluster,
) -> Option<PendingReason> {
    let min_charge = autocluster.to_charge(view.pool.get_min_weight());
    let cap = usage_tracker.find_exceeded_cap(min_charge, &[], view.reservations.list_demands(autocluster))?;
    Some(
        usage_tracker.find_too_small_cap_reason(min_charge, 1).unwrap_or_else(|| usage_tracker.get_pending_reason(cap)),
    )
}

/// Returns the best of the first `max_candidates` slots in `rows` that the job can use.
pub fn find_best_slot(
    view: CycleView,
    context: &MatchContext,
    rows: impl Iterator<Item = Row>,
    max_candidates: usize,
) -> PlacementResult {
    let pool = view.pool;
    let mut min_rejected_weight = MinRejectedWeight::default();
    let is_eligible = |row: &Row| {
        pool.sets.free.contains(*row) && context.matches_row(pool, *row) && view.find_exclusion(context, *row).is_none()
    };
    let candidates =
        rows.filter(is_eligible).filter_map(|row| Some((row, min_rejected_weight.try_grant(view, context, row)?)));
    let best = candidates.take(max_candidates).max_by_key(|(row, _)| build_heap_entry(view, context, *row));
    best.ok_or_else(|| min_rejected_weight.get_pending_reason(view, context))
}

/// The lowest weight that a cap has rejected.
#[derive(Default)]
struct MinRejectedWeight(Option<Weight>);

impl MinRejectedWeight {
    /// Returns the job's grant on `row`, which must match it, unless that exceeds a cap.
    fn try_grant(
        &mut self,
        view @ CycleView { pool, .. }: CycleView,
        context: &MatchContext,
        row: Row,
    ) -> Option<ResourceGrant> {
        let free = pool.parent_slots[row].capacity().into_iter().flat_map(|capacity| capacity.list_free_amounts());
        let grant = ResourceGrant::new(context, pool, row, pool.index.get_ad(row)?, free).with_weight(pool, row);
        if view.find_exceeded_cap(context, grant.weight, &[]).is_none() {
            return Some(grant);
        }
        self.0 = Some(self.0.map_or(grant.weight, |min| min.min(grant.weight)));
        None
    }

    fn get_pending_reason(
        &self,
        view @ CycleView { usage_tracker, .. }: CycleView,
        context: &MatchContext,
    ) -> PendingReason {
        let cap = self.0.and_then(|weight| view.find_exceeded_cap(context, weight, &[]));
        cap.map_or(PendingReason::NoCapacity, |cap| usage_tracker.get_pending_reason(cap))
    }
}

/// Returns true if the autocluster found no slot before, and a cheap check shows that no changed slot matches either.
pub fn still_has_no_slot(pool: &Pool, context: &MatchContext) -> bool {
    let Some(version) = context.cache.no_free_slot.get() else { return false };
    let has_no_slot = pool
        .free_slot_changes
        .list_changed_since(version)
        .enumerate()
        .all(|(checked_count, row)| checked_count < MAX_RECHECKED_SLOTS && !context.matches_row(pool, row));
    if has_no_slot {
        context.cache.no_free_slot.set(Some(pool.free_slot_changes.latest_version()));
    }
    has_no_slot
}
