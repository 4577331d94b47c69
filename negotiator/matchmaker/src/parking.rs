//! Parks the autoclusters that keep failing, so that neither a cycle nor the reason updates visit them.
//!
//! A submitter's parked autoclusters form groups with equal [`WaitCondition`]s. While no change in the pool can affect
//! a group, it costs one check per cycle. Otherwise each member is checked against the changed slots, and is woken if
//! its result may differ. A change to an autocluster's waiting requests wakes it too.

use std::rc::Rc;

use kuntur_model::{ConcurrencyLimits, PendingReason};
use rustc_hash::FxHashSet;

use crate::autocluster::{Autocluster, MatchLevel};
use crate::evaluation_budget::EvaluationBudget;
use crate::index::{MemoizedExpr, Row, Version};
use crate::match_context::MatchContext;
use crate::placement::{find_cap_reason, still_has_no_slot};
use crate::pool::Pool;
use crate::preemption::RankPreemptionIndex;
use crate::queues::{AccountQueue, AutoclustersByHead, QueueKey};
use crate::reasons::refine_reason;
use crate::shares::Weight;
use crate::view::CycleView;

/// The maximum number of groups per submitter. An autocluster that fits none of them stays awake.
const MAX_GROUP_COUNT: usize = 32;

pub struct ParkedGroup {
    /// Never empty.
    pub members: AutoclustersByHead,
    condition: WaitCondition,
    /// The state of the pool in which the members were last known to fail.
    versions: PoolVersions,
    /// For each member with `MatchLevel::Full`, a row that has that level.
    matching_rows: FxHashSet<Row>,
}

/// An autocluster's pending reason, and what its failure depends on other than the slots.
#[derive(PartialEq)]
struct WaitCondition {
    epoch: u64,
    /// The time of the failure, if an evaluated expression reads the clock.
    time: Option<i64>,
    limits: ConcurrencyLimits,
    cap_state: Option<CapState>,
    /// Identifies the Machine Rank expression, if preemption is enabled. The members' caches keep it alive.
    machine_rank: Option<*const MemoizedExpr>,
    has_full_match: bool,
    reported_reason: Option<PendingReason>,
}

/// The state of a cap that has too few units for any slot.
#[derive(PartialEq)]
struct CapState {
    pending_reason: PendingReason,
    /// Whether another job could take units, which decides whether the failure can lead to a reservation.
    has_unreserved_units: bool,
}

#[derive(Clone, Copy)]
struct PoolVersions {
    free_slots: Version,
    claims: Version,
    ads: Version,
}

impl PoolVersions {
    fn new(pool: &Pool) -> PoolVersions {
        PoolVersions {
            free_slots: pool.free_slot_changes.latest_version(),
            claims: pool.claim_changes.latest_version(),
            ads: pool.ad_changes.latest_version(),
        }
    }
}

/// Parks and wakes autoclusters in the current state of the pool.
pub struct Parking<'a> {
    pub view: CycleView<'a>,
    pub rank_preemption_index: &'a RankPreemptionIndex,
    /// Separate from the budgets of the cycle and of the reasons. An autocluster that exceeds it is awake.
    pub evaluation_budget: &'a mut EvaluationBudget,
    pub now: i64,
    pub seed: u64,
}

impl Parking<'_> {
    /// Parks the awake autocluster at `head` if cached results prove that it would fail again for the same reason.
    pub fn try_park(&mut self, queue: &mut AccountQueue, head: &QueueKey) -> Option<()> {
        let (condition, matching_row) = self.verify_failure(&queue.awake[head])?;
        let mut index = queue.parked.iter().position(|group| group.condition == condition);
        if index.is_none() && queue.parked.len() < MAX_GROUP_COUNT {
            index = Some(queue.parked.len());
            queue.parked.push(ParkedGroup {
                members: AutoclustersByHead::new(),
                condition,
                versions: PoolVersions::new(self.view.pool),
                matching_rows: FxHashSet::default(),
            });
        }
        let group = &mut queue.parked[index?];
        group.members.extend(queue.awake.remove_entry(head));
        group.matching_rows.extend(matching_row);
        Some(())
    }

    /// Wakes and returns the autoclusters of `queue` whose result may have changed, or all unless `queue.is_parkable`.
    pub fn wake_changed(&mut self, queue: &mut AccountQueue) -> Vec<Rc<Autocluster>> {
        let mut woken = Vec::new();
        for group in &mut queue.parked {
            if !queue.is_parkable || !self.is_condition_unchanged(group) {
                woken.extend(std::mem::take(&mut group.members));
            } else if self.has_relevant_slot_change(group) {
                group.matching_rows.clear();
                woken.extend(group.members.extract_if(.., |_, member| match self.verify_failure(member) {
                    Some((condition, matching_row)) if condition == group.condition => {
                        group.matching_rows.extend(matching_row);
                        false
                    }
                    _ => true,
                }));
            }
            group.versions = PoolVersions::new(self.view.pool);
        }
        queue.parked.retain(|group| !group.members.is_empty());
        queue.awake.extend(woken.iter().cloned());
        woken.into_iter().map(|(_, autocluster)| autocluster).collect()
    }

    fn is_condition_unchanged(&self, ParkedGroup { members, condition, .. }: &ParkedGroup) -> bool {
        condition.epoch == self.view.pool.index.epoch()
            && condition.time.is_none_or(|time| time == self.now)
            && members.values().next().is_some_and(|member| self.get_cap_state(member) == condition.cap_state)
    }

    fn has_relevant_slot_change(&mut self, group: &ParkedGroup) -> bool {
        let ParkedGroup { members, condition, versions, matching_rows } = group;
        let pool = self.view.pool;
        let may_change_level = |row| !condition.has_full_match || matching_rows.contains(&row);
        pool.list_backoffs().next().is_some()
            || pool.ad_changes.list_changed_since(versions.ads).any(may_change_level)
            || (condition.cap_state.is_none()
                && pool.free_slot_changes.list_changed_since(versions.free_slots).next().is_some())
            || (condition.machine_rank.is_some()
                && versions.claims != pool.claim_changes.latest_version()
                && members.values().next().is_some_and(|member| self.outranks_changed_claim(member, versions.claims)))
    }

    /// Returns whether Machine Rank may allow `autocluster` to preempt on a slot that changed after `version`.
    fn outranks_changed_claim(&mut self, autocluster: &Rc<Autocluster>, version: Version) -> bool {
        let pool = self.view.pool;
        let Some(context) = self.create_context(autocluster) else { return true };
        let eligible_slots = self.rank_preemption_index.get_eligible_slots(pool, &context);
        self.evaluation_budget.charge_search(&context).is_err()
            || pool.claim_changes.list_changed_since(version).any(|row| eligible_slots.borrow().rows.contains(row))
    }

    /// Checks without a search that `autocluster` still has its `cycle_reason` and `reported_reason`. Returns what
    /// those depend on, and a row with `MatchLevel::Full` if there is one.
    fn verify_failure(&mut self, autocluster: &Rc<Autocluster>) -> Option<(WaitCondition, Option<Row>)> {
        let cap_state = self.get_cap_state(autocluster);
        let cycle_reason = cap_state.as_ref().map_or(&PendingReason::NoCapacity, |state| &state.pending_reason);
        // The results of gangs and of affinity rules depend on slots that the job does not match.
        if autocluster.gang.is_some()
            || autocluster.placement.affinities.is_some()
            || autocluster.cycle_reason.borrow().as_ref() != Some(cycle_reason)
        {
            return None;
        }
        let mut context = self.create_context(autocluster)?;
        let pool = self.view.pool;
        let is_unchanged = (cap_state.is_some() || still_has_no_slot(pool, &context))
            && self.has_no_rank_victims(&context)
            && match refine_reason(self.view, &mut context, cycle_reason) {
                // A back-off can expire without a change to a free slot.
                PendingReason::Refused(_) => false,
                reason => Some(reason) == *autocluster.reported_reason.borrow(),
            };
        if self.evaluation_budget.charge_search(&context).is_err() || !is_unchanged {
            return None;
        }
        let (_, (level, row)) = context.cache.best_partial_match.get()?;
        let condition = WaitCondition {
            epoch: pool.index.epoch(),
            time: context.cache.reads_clock().then_some(self.now),
            limits: autocluster.limits.clone(),
            cap_state,
            machine_rank: self.view.policy.preemption.as_ref().and(context.cache.machine_rank.get()).map(Rc::as_ptr),
            has_full_match: level == MatchLevel::Full,
            reported_reason: autocluster.reported_reason.borrow().clone(),
        };
        Some((condition, (level == MatchLevel::Full).then_some(row)))
    }

    fn has_no_rank_victims(&self, context: &MatchContext) -> bool {
        let pool = self.view.pool;
        self.view.policy.preemption.is_none()
            || self.rank_preemption_index.get_eligible_slots(pool, context).borrow().get_cached_failure(pool, context)
                == Some(PendingReason::NoCapacity)
    }

    fn get_cap_state(&self, autocluster: &Autocluster) -> Option<CapState> {
        Some(CapState {
            pending_reason: find_cap_reason(self.view, autocluster)?,
            has_unreserved_units: self.view.usage_tracker.has_unreserved_units(autocluster.to_charge(Weight::ZERO)),
        })
    }

    fn create_context(&mut self, autocluster: &Rc<Autocluster>) -> Option<MatchContext> {
        self.evaluation_budget.check_submitter(autocluster.account).ok()?;
        self.evaluation_budget.check_autocluster(autocluster).ok()?;
        let meter = self.evaluation_budget.create_meter();
        Some(MatchContext::new(autocluster.clone(), self.view.pool, self.now, self.seed, meter))
    }
}
