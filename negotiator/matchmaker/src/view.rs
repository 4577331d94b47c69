//! The read-only state that searches use, and the exclusions that keep a job off a matching slot.

use kuntur_model::PendingReason;

use crate::affinity::AffinityConstraint;
use crate::index::{RankIndexCache, Row, RowSet};
use crate::match_context::MatchContext;
use crate::policy::Policy;
use crate::pool::Pool;
use crate::reservations::Reservations;
use crate::shares::{Cap, Charge, UsageTracker, Weight};

#[derive(Clone, Copy)]
pub struct CycleView<'a> {
    pub policy: &'a Policy,
    pub pool: &'a Pool,
    pub usage_tracker: &'a UsageTracker,
    pub rank_indexes: &'a RankIndexCache,
    pub reservations: &'a Reservations,
    pub gang_exclusions: Option<&'a GangExclusions>,
}

/// The slots from which a gang's allocation rule excludes its next member.
#[derive(Default)]
pub struct GangExclusions {
    pub rows: RowSet,
    /// How many times `rows` has been reset.
    pub reset_count: u64,
}

pub enum Exclusion<'a> {
    Gang,
    Reserved,
    Affinity(&'a AffinityConstraint),
}

impl CycleView<'_> {
    pub fn is_excluded_for_gang(&self, row: Row) -> bool {
        self.gang_exclusions.is_some_and(|exclusions| exclusions.rows.contains(row))
    }

    pub fn find_exclusion<'a>(&self, context: &'a MatchContext, row: Row) -> Option<Exclusion<'a>> {
        if self.is_excluded_for_gang(row) {
            return Some(Exclusion::Gang);
        }
        let rule = context
            .affinity_constraints
            .as_ref()
            .and_then(|constraints| constraints.find_violated_rule(row, &context.is_feasible_when_empty(self.pool)));
        rule.map(Exclusion::Affinity)
            .or_else(|| self.reservations.excludes_job(self.pool, context, row).then_some(Exclusion::Reserved))
    }

    /// Returns whether only a lack of capacity keeps the job of `context` off `row`, which must match it.
    pub fn may_wait_for(&self, context: &MatchContext, row: Row) -> bool {
        self.pool.parent_slots[row].is_in_service()
            && !self.pool.has_backoff(row, &context.autocluster.ad)
            && !matches!(self.find_exclusion(context, row), Some(Exclusion::Affinity(_)))
    }

    /// Returns the first cap that a job of `weight` would exceed, with the units of `victims` and of its reservations
    /// credited.
    pub fn find_exceeded_cap<'a>(
        &self,
        context: &'a MatchContext,
        weight: Weight,
        victims: &[Charge],
    ) -> Option<Cap<'a>> {
        self.usage_tracker.find_exceeded_cap(
            context.to_charge(weight),
            victims,
            self.reservations.list_demands(&context.autocluster),
        )
    }

    /// Returns a version that changes whenever an exclusion may have ended.
    pub fn get_exclusion_version(&self, context: &MatchContext) -> (u64, u64) {
        let affinity_version = context
            .affinity_constraints
            .as_ref()
            .map_or(0, |constraints| constraints.get_exclusion_version(&context.is_feasible_when_empty(self.pool)));
        (
            affinity_version,
            self.reservations.release_count + self.gang_exclusions.map_or(0, |exclusions| exclusions.reset_count),
        )
    }

    /// Returns whether the job has gang or affinity constraints, which make exclusions likely.
    pub fn has_constraints(&self, context: &MatchContext) -> bool {
        self.gang_exclusions.is_some() || context.affinity_constraints.is_some()
    }

    pub fn get_exclusion_reason(&self, context: &MatchContext, row: Row) -> Option<PendingReason> {
        match self.find_exclusion(context, row)? {
            Exclusion::Gang => None,
            Exclusion::Reserved => Some(PendingReason::ReservedForOther(self.pool.parent_slots[row].name.to_string())),
            Exclusion::Affinity(rule) => Some(rule.get_pending_reason()),
        }
    }
}
