//! Indexes the running claims that user priority may preempt, for evaluating `PREEMPTION_REQUIREMENTS`.
//!
//! The indexed ads contain priorities, so the index lasts one cycle, and is built only if preemption is possible. A
//! claim on a static slot has that slot's row. Claims on dynamic slots have rows after those of all parent slots.

use std::sync::Arc;

use kuntur_classad::Ad;
use kuntur_model::ClaimStage;

use super::dynamic_claims::DynamicClaims;
use super::priority_attributes::PriorityAttributes;
use super::protected_claims::ProtectedClaims;
use crate::index::{ClauseScope, EvalContext, Predicate, Row, RowSet, SlotIndex, should_reapply_prefilter};
use crate::match_context::MatchContext;
use crate::policy::PreemptionPolicy;
use crate::pool::{Allocation, Pool};
use crate::shares::{AccountId, Charge, UsageTracker, Weight};
use crate::view::CycleView;

pub struct RunningClaimIndex {
    /// An upper bound of every account's weighted usage.
    max_weighted_usage: f64,
    table: Option<IndexedClaims>,
}

#[derive(Default)]
struct IndexedClaims {
    index: SlotIndex,
    dynamic_claims: DynamicClaims,
    present: RowSet,
    /// Covers static slots only.
    protected_claims: ProtectedClaims,
}

/// `PREEMPTION_REQUIREMENTS`, compiled for one autocluster.
pub struct PreemptionPredicate {
    job_ad: Ad,
    compiled: Predicate,
    /// The claims for which the predicate may be true, and those for which it is known to be.
    rows: RowSet,
    verified_rows: RowSet,
    pub failure_count: usize,
}

impl PreemptionPredicate {
    pub fn rows(&self) -> &RowSet {
        &self.rows
    }

    fn prune_rows(&mut self, index: &SlotIndex, context: &MatchContext) {
        let eval_context = EvalContext { job_ad: &self.job_ad, ..context.eval_context() };
        self.compiled.prune_candidates(index, eval_context, ClauseScope::All, &mut self.rows, None);
    }

    pub fn was_just_pruned(&self) -> bool {
        should_reapply_prefilter(self.failure_count)
    }
}

impl RunningClaimIndex {
    pub fn new(usage_tracker: &UsageTracker) -> RunningClaimIndex {
        let usages = usage_tracker
            .accounts
            .iter()
            .filter(|account| account.claim_count > 0)
            .map(|account| account.get_weighted_usage(Weight::ONE));
        RunningClaimIndex { max_weighted_usage: usages.fold(0.0, f64::max), table: None }
    }

    /// Returns whether any account may exceed its fair share relative to `account`, once that has gained `gain`.
    pub fn may_have_victims(
        &self,
        view: CycleView,
        account: AccountId,
        policy: &PreemptionPolicy,
        gain: Weight,
    ) -> bool {
        self.max_weighted_usage > build_threshold(view, account, policy)(gain)
    }

    /// Builds the index if necessary, and updates it for the job of `context`.
    pub fn prepare(
        &mut self,
        view: CycleView,
        context: &MatchContext,
        policy: &PreemptionPolicy,
        priority_attributes: &PriorityAttributes,
    ) {
        let now = context.eval_context().now;
        let table = self.table.get_or_insert_with(|| RunningClaimIndex::build_table(view, priority_attributes, now));
        let threshold = build_threshold(view, context.autocluster.account, policy);
        table.protected_claims.unprotect_claims(view.usage_tracker, threshold, &table.present);
    }

    fn build_table(view: CycleView, priority_attributes: &PriorityAttributes, now: i64) -> IndexedClaims {
        let pool = view.pool;
        let mut table = IndexedClaims::default();
        for (parent_row, parent_slot) in pool.parent_slots.iter().enumerate() {
            let is_dynamic = parent_slot.capacity().is_some();
            for claim in &parent_slot.allocations {
                // On a partitionable slot, a victim selected in this cycle may still be deselected.
                let stage = if is_dynamic { claim.claim_info.stage } else { claim.planned_stage };
                if stage != ClaimStage::Running || claim.claim_info.protected_until > now {
                    continue;
                }
                let Some(slot) = priority_attributes.build_slot_ad(view, parent_row, claim) else { continue };
                let row =
                    if is_dynamic { pool.sets.occupied.len() + table.dynamic_claims.rows.len() } else { parent_row };
                if is_dynamic {
                    table.dynamic_claims.insert(claim, row, parent_row);
                } else {
                    let min_weight = parent_slot.info.as_ref().map_or(Weight::ZERO, |slot| slot.min_weight);
                    table.protected_claims.add_claim(claim.to_charge(), min_weight, row);
                }
                table.index.put_slot(row, Arc::new(slot), pool.index.get_seed(parent_row));
                table.present.grow_and_insert(row);
            }
        }
        table.index.prepare();
        table
    }

    pub fn get_dynamic_claims(&mut self, pool: &Pool) -> Option<&DynamicClaims> {
        let dynamic_claims = &mut self.table.as_mut()?.dynamic_claims;
        dynamic_claims.apply_changes(pool);
        Some(dynamic_claims)
    }

    pub fn is_built(&self) -> bool {
        self.table.is_some()
    }

    /// Returns the row of `claim` if it is running and has run long enough to be evicted for user priority.
    pub fn find_claim_row(&self, parent_row: Row, claim: &Allocation) -> Option<u32> {
        let table =
            self.table.as_ref().filter(|_| claim.slot_name.is_some() && claim.planned_stage == ClaimStage::Running)?;
        let row = table.dynamic_claims.rows.get(&claim.id).copied().unwrap_or(parent_row);
        table.present.contains(row).then_some(row as u32)
    }

    pub fn compile_predicate(
        &self,
        job_ad: Ad,
        context: &MatchContext,
        policy: &PreemptionPolicy,
    ) -> PreemptionPredicate {
        let mut predicate = PreemptionPredicate {
            job_ad,
            compiled: Predicate::Constant(false),
            rows: RowSet::new(),
            verified_rows: RowSet::new(),
            failure_count: 0,
        };
        if let Some(table) = &self.table {
            let eval_context = EvalContext { job_ad: &predicate.job_ad, ..context.eval_context() };
            predicate.compiled = Predicate::from_policy_expr(&table.index, &policy.requirements, eval_context);
            predicate.rows = table.present.clone();
            predicate.prune_rows(&table.index, context);
        }
        predicate
    }

    /// Returns whether `PREEMPTION_REQUIREMENTS` is true for the claim in `row`.
    pub fn permits_preemption(&self, predicate: &mut PreemptionPredicate, context: &MatchContext, row: Row) -> bool {
        let Some(table) = self.table.as_ref().filter(|table| table.present.contains(row)) else { return false };
        if predicate.verified_rows.contains(row) {
            return true;
        }
        let eval_context = EvalContext { job_ad: &predicate.job_ad, ..context.eval_context() };
        if predicate.compiled.matches_row(&table.index, eval_context, row) {
            predicate.verified_rows.grow(table.present.len());
            predicate.verified_rows.insert(row);
            return true;
        }
        predicate.rows.remove(row);
        predicate.failure_count += 1;
        if should_reapply_prefilter(predicate.failure_count) {
            predicate.prune_rows(&table.index, context);
        }
        false
    }

    /// Returns the claims that are not known to be within their submitters' fair shares.
    pub fn get_preemptible_rows(&self) -> Option<&RowSet> {
        self.table.as_ref().map(|table| table.protected_claims.preemptible())
    }

    /// Adds the static slots with a preemptible claim to `rows`.
    pub fn add_preemptible_slots(&self, predicate: &PreemptionPredicate, rows: &mut RowSet) {
        let Some(preemptible_rows) = self.get_preemptible_rows() else { return };
        let claim_words = preemptible_rows.as_slice().iter().zip(predicate.rows.as_slice());
        for (word, (preemptible, allowed)) in rows.as_mut_slice().iter_mut().zip(claim_words) {
            *word |= preemptible & allowed;
        }
    }

    /// Records that fair share protected the claim with `charge` from the job of `context`.
    pub fn record_unfair_preemption(
        &mut self,
        view: CycleView,
        context: &MatchContext,
        policy: &PreemptionPolicy,
        charge: Charge,
    ) {
        self.table.iter_mut().for_each(|table| {
            table.protected_claims.protect_claims(
                view.usage_tracker,
                build_threshold(view, context.autocluster.account, policy),
                charge,
            )
        });
    }

    pub fn record_usage_change(&mut self, usage_tracker: &UsageTracker, account: AccountId) {
        self.max_weighted_usage =
            self.max_weighted_usage.max(usage_tracker.accounts[account].get_weighted_usage(Weight::ONE));
        self.table.iter_mut().for_each(|table| table.protected_claims.record_usage_change(usage_tracker, account));
    }

    pub fn record_eviction(&mut self, parent_row: Row) {
        for table in self.table.iter_mut().filter(|table| table.present.contains(parent_row)) {
            table.present.remove(parent_row);
            table.protected_claims.remove_claim(parent_row);
        }
    }
}

/// Returns a function from the weight that the preemptor would gain to a threshold. A submitter is protected if its
/// weighted usage after losing a job is at most that. With accounting groups no single threshold exists, so none is
/// protected.
fn build_threshold(view: CycleView, account: AccountId, policy: &PreemptionPolicy) -> impl Fn(Weight) -> f64 + Copy {
    let (preemptor, has_groups) = (&view.usage_tracker.accounts[account], view.usage_tracker.has_groups());
    move |gain| if has_groups { -1.0 } else { preemptor.get_weighted_usage(gain) * (1.0 + policy.dead_zone) }
}
