//! Indexes the slots where Machine Rank may allow a job to preempt.

use std::cell::RefCell;
use std::rc::Rc;

use kuntur_model::PendingReason;

use crate::cache::Cache;
use crate::index::{MemoizedExpr, RowSet, Version};
use crate::match_context::MatchContext;
use crate::pool::Pool;

/// One set of slots per distinct Machine Rank expression. The sets persist across cycles and are updated incrementally.
#[derive(Default)]
pub struct RankPreemptionIndex(RefCell<Cache<*const MemoizedExpr, RefCell<RankEligibleSlots>>>);

pub struct RankEligibleSlots {
    /// Keeps the expression alive, since its address is this set's cache key.
    rank: Rc<MemoizedExpr>,
    pub rows: RowSet,
    count: usize,
    seen_version: Version,
}

impl RankPreemptionIndex {
    pub fn get_eligible_slots(&self, pool: &Pool, context: &MatchContext) -> Rc<RefCell<RankEligibleSlots>> {
        let rank = context.get_machine_rank_expr(&pool.index);
        let create =
            || RefCell::new(RankEligibleSlots { rank: rank.clone(), rows: RowSet::new(), count: 0, seen_version: 0 });
        let eligible_slots = self.0.borrow_mut().get_or_insert_with(Rc::as_ptr(rank), create);
        eligible_slots.borrow_mut().apply_claim_changes(pool, context);
        eligible_slots
    }

    pub fn evict_unused(&mut self) {
        self.0.get_mut().evict_unused(|eligible_slots| eligible_slots.borrow().rank.reads_clock());
    }
}

impl RankEligibleSlots {
    fn apply_claim_changes(&mut self, pool: &Pool, context: &MatchContext) {
        if self.seen_version == 0 {
            self.rank.precompute_column(&pool.index, context.eval_context(), pool.sets.occupied.count_ones(..));
        }
        self.rows.grow(pool.sets.occupied.len());
        for row in pool
            .claim_changes
            .list_changed_since(std::mem::replace(&mut self.seen_version, pool.claim_changes.latest_version()))
        {
            let outranks = pool.sets.occupied.contains(row)
                && context.get_machine_rank(pool, row) > pool.parent_slots[row].lowest_rank;
            self.count = self.count + usize::from(outranks) - usize::from(self.rows.contains(row));
            self.rows.set(row, outranks);
        }
        if context.meter.is_spent() {
            (self.rows, self.count, self.seen_version) = (RowSet::with_capacity(self.rows.len()), 0, 0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Returns the pending reason if it is known without a search that Machine Rank allows no preemption.
    pub fn get_cached_failure(&self, pool: &Pool, context: &MatchContext) -> Option<PendingReason> {
        if self.is_empty() {
            return Some(PendingReason::NoCapacity);
        }
        let mut cached = context.cache.no_victims.borrow_mut();
        cached.take_if(|(version, reason)| {
            let mut changed = pool.claim_changes.list_changed_since(std::mem::replace(version, pool.claim_changes.latest_version()));
            let is_named_slot = |row| matches!(&*reason, PendingReason::PriorityAgainstRank(slot) if pool.get_row(slot).is_none_or(|is_named_slot| is_named_slot == row));
            changed.any(|row| self.rows.contains(row) || is_named_slot(row))
        });
        cached.as_ref().map(|(_, reason)| reason.clone())
    }
}
