//! Ranks only a sample of a job's slots, for rank expressions that are too expensive to evaluate on all.

use std::cell::Cell;

use super::{PlacementResult, find_best_slot};
use crate::index::{ClauseScope, Row};
use crate::match_context::MatchContext;
use crate::policy::SamplePolicy;
use crate::pool::Pool;
use crate::view::CycleView;

/// One cycle's circular scan of the pool.
pub struct SlotSample {
    /// The slots, interleaved by zone.
    order: Vec<Row>,
    size: usize,
    /// The position at which the previous job's scan stopped.
    next: Cell<usize>,
}

impl SlotSample {
    /// Returns `None` if the sample would cover the whole pool.
    pub fn new(policy: &SamplePolicy, pool: &Pool, seed: u64) -> Option<SlotSample> {
        let slot_count = pool.sets.advertised.count_ones(..);
        let size = Some(policy.get_sample_size(slot_count)).filter(|size| *size < slot_count)?;
        let zones = pool.get_domains(&policy.zone);
        let mut rows: Vec<Row> = pool.sets.advertised.ones().collect();
        rows.sort_unstable_by_key(|row| &pool.parent_slots[*row].name);
        let mut zone_counts = vec![0; zones.len() + 1];
        let mut with_round = |row: Row| {
            let round = &mut zone_counts[zones.get_domain(row).unwrap_or(zones.len())];
            *round += 1;
            (*round, row)
        };
        let mut rounds: Vec<_> = rows.into_iter().map(&mut with_round).collect();
        rounds.sort_by_key(|(round, _)| *round);
        let next = Cell::new((seed % slot_count as u64) as usize);
        Some(SlotSample { order: rounds.into_iter().map(|(_, row)| row).collect(), size, next })
    }

    pub fn find_slot(&self, view: CycleView, context: &MatchContext) -> PlacementResult {
        let mut candidates = view.pool.sets.free.clone();
        let start = self.next.get();
        context.cache.filter.prune_candidates(
            &view.pool.index,
            context.eval_context(),
            ClauseScope::All,
            &mut candidates,
        );
        let positions =
            (start..self.order.len()).chain(0..start).take(if candidates.is_clear() { 0 } else { usize::MAX });
        let rows = positions.map(|position| {
            self.next.set((position + 1) % self.order.len());
            self.order[position]
        });
        find_best_slot(view, context, rows.filter(|row| candidates.contains(*row)), self.size)
    }
}
