//! Results derived after a cycle: why each job is pending, and whose claims may be reused.

use std::rc::Rc;

use kuntur_model::{ConcurrencyLimits, JobId, PendingReason};
use rustc_hash::FxHashSet;

use crate::Matchmaker;
use crate::affinity::AffinityConstraints;
use crate::autocluster::{Autocluster, MatchLevel};
use crate::evaluation_budget::EvaluationBudget;
use crate::match_context::MatchContext;
use crate::parking::Parking;
use crate::partial_match::find_best_match_level;
use crate::placement::SlotSelector;
use crate::queues::{AccountQueue, QueueKey};
use crate::reservations::{Reservations, fits_in_empty_pool};
use crate::shares::{AccountId, Cap, Charge, SubmitterQueue, Weight};
use crate::view::CycleView;

/// A request whose pending reason has changed. `None` means that all its jobs are matched.
#[derive(Clone, Debug, PartialEq)]
pub struct ReasonUpdate {
    pub schedd: Rc<str>,
    pub last_job: JobId,
    pub unmatched_count: u64,
    pub pending_reason: Option<PendingReason>,
}

/// The claim reuse rule: a submitter whose claims may run its next job without a new match.
#[derive(Clone, Debug, PartialEq)]
pub struct ReusePermission {
    pub submitter: Rc<str>,
    /// The schedd of its first waiting job, if it has one. Only that schedd's claims may be reused.
    pub schedd: Option<Rc<str>>,
}

impl Matchmaker {
    /// Returns the pending reasons that have changed since the last call, and parks the autoclusters whose reason has
    /// not. Call it after a cycle, with that cycle's `now` and `seed`.
    pub fn take_reason_updates(&mut self, now: i64, seed: u64) -> Vec<ReasonUpdate> {
        self.pool.set_time(now);
        let mut updates = Vec::new();
        let mut reason_budget = EvaluationBudget::new(&self.policy, &self.pool, now);
        let evaluation_budget = &mut EvaluationBudget::new(&self.policy, &self.pool, now);
        let Matchmaker {
            policy, pool, usage_tracker, rank_indexes, reservations, rank_preemption_index, queues, ..
        } = self;
        let view = CycleView { policy, pool, usage_tracker, rank_indexes, reservations, gang_exclusions: None };
        let mut parking = Parking { view, rank_preemption_index, evaluation_budget, now, seed };
        // Only a reservation lets a change after a submitter's last turn affect its reasons.
        let has_reservations = view.reservations.list_all().next().is_some();
        for (account, queue) in queues.by_account.iter_mut().enumerate() {
            if has_reservations {
                queue.is_parkable &= view.reservations.list_requests(account).next().is_none();
                queue.unreported.extend(view.reservations.list_requests(account).cloned());
                parking.wake_changed(queue);
            }
            let mut stable_heads = Vec::new();
            for (head, autocluster) in &queue.awake {
                let reason = compute_reason(view, autocluster, &mut reason_budget, now, seed);
                if reason != *autocluster.reported_reason.borrow() {
                    autocluster.reported_reason.replace(reason);
                    queue.unreported.extend(autocluster.waiting_requests.borrow().iter().cloned());
                } else if queue.is_parkable {
                    stable_heads.push(head.clone());
                }
            }
            for head in &stable_heads {
                parking.try_park(queue, head);
            }
            for key in std::mem::take(&mut queue.unreported) {
                updates.extend(report_request(view, queue, key));
            }
        }
        updates
    }

    /// Returns the submitters whose claims no other submitter is entitled to. Call it after `take_reason_updates`.
    ///
    /// The result is conservative. Omitting a submitter costs a cycle between two jobs, and changes no decision.
    pub fn list_reuse_permissions(&self) -> Vec<ReusePermission> {
        let find_first_waiting_schedd = |account: AccountId| {
            let queue = self.queues.by_account.get(account)?;
            let needs_capacity =
                |key: &&QueueKey| match queue.requests.get(*key).map(|request| &request.last_sent_reason) {
                    None | Some(Some(None | Some(PendingReason::AtCeiling))) => false,
                    Some(Some(Some(reason))) => !reason.is_unschedulable(),
                    Some(None) => true,
                };
            let first_awake = queue.awake.keys().find(needs_capacity);
            let parked = queue.list_first_parked().map(|(key, _)| key);
            let reserved = self.reservations.list_requests(account);
            parked.chain(reserved).filter(needs_capacity).chain(first_awake).min().map(|key| key.schedd.clone())
        };
        let competitors = SubmitterQueue::new(
            &self.usage_tracker,
            self.queues.list_waiting_accounts().filter(|account| find_first_waiting_schedd(*account).is_some()),
        );
        let are_limits_respected =
            self.usage_tracker.list_limits().all(|(_, held, max)| max.is_none_or(|max| held <= Weight::from_f64(max)));
        let blocking_accounts = self.find_accounts_on_reserved_capacity();
        let accounts = self.usage_tracker.accounts.iter().enumerate().filter(|(id, account)| {
            let is_within_caps = || {
                !self.usage_tracker.is_overcommitted(Charge {
                    account: *id,
                    weight: Weight::ZERO,
                    limits: &ConcurrencyLimits::default(),
                })
            };
            account.claim_count > 0
                && are_limits_respected
                && !blocking_accounts.contains(id)
                && is_within_caps()
                && !competitors.has_submitter_before(&self.usage_tracker, *id, account.max_claim_weight)
        });
        accounts
            .map(|(id, account)| ReusePermission {
                submitter: account.name.clone(),
                schedd: find_first_waiting_schedd(id),
            })
            .collect()
    }

    /// Returns the accounts with a claim on a reserved slot, or on a concurrency limit that a reservation waits for.
    fn find_accounts_on_reserved_capacity(&self) -> FxHashSet<AccountId> {
        let Matchmaker { pool, usage_tracker, reservations, .. } = self;
        let is_awaited = |(name, held, size): &(&str, Weight, Option<f64>)| {
            size.is_some_and(|size| *held + usage_tracker.get_reserved_units(Cap::Limit(name)) > Weight::from_f64(size))
        };
        let awaited_limits: Vec<_> = usage_tracker.list_limits().filter(is_awaited).map(|(name, ..)| name).collect();
        let parent_slots = if awaited_limits.is_empty() { &[][..] } else { &pool.parent_slots };
        let limit_users = parent_slots
            .iter()
            .flat_map(|parent_slot| &parent_slot.allocations)
            .filter(|allocation| allocation.claim_info.limits.iter().any(|(name, _)| awaited_limits.contains(&name)));
        let on_reserved_slots = reservations.list_rows().flat_map(|row| &pool.parent_slots[row].allocations);
        on_reserved_slots.chain(limit_users).map(|allocation| allocation.account).collect()
    }
}

/// Returns the reason of the waiting jobs of `autocluster`, or `None` if no cycle has tried them.
fn compute_reason(
    view: CycleView,
    autocluster: &Rc<Autocluster>,
    evaluation_budget: &mut EvaluationBudget,
    now: i64,
    seed: u64,
) -> Option<PendingReason> {
    let cycle_reason = autocluster.cycle_reason.borrow().clone()?;
    if matches!(cycle_reason, PendingReason::SubmitterOverBudget | PendingReason::Malformed(_)) {
        return Some(cycle_reason);
    }
    let budget_check = evaluation_budget.check_submitter(autocluster.account);
    if let Err(reason) = budget_check.and_then(|()| evaluation_budget.check_autocluster(autocluster)) {
        return Some(reason);
    }
    let mut context = MatchContext::new(autocluster.clone(), view.pool, now, seed, evaluation_budget.create_meter());
    let reason = refine_reason(view, &mut context, &cycle_reason);
    Some(evaluation_budget.charge_search(&context).err().unwrap_or(reason))
}

/// Returns an update if the reason of the request at `key` differs from the last one sent.
fn report_request(view: CycleView, queue: &mut AccountQueue, key: QueueKey) -> Option<ReasonUpdate> {
    let request = queue.requests.get_mut(&key)?;
    let mut pending_reason = None;
    if request.is_waiting(&key) {
        let account = request.autocluster.account;
        pending_reason = view.reservations.get_reason(view.usage_tracker, account, &key, request.get_next_job(&key));
        // A reservation can change or end without a change to its request.
        queue.unreported.extend(pending_reason.is_some().then(|| key.clone()));
        pending_reason = pending_reason.or_else(|| request.autocluster.reported_reason.borrow().clone());
    }
    if request.last_sent_reason.as_ref() == Some(&pending_reason) {
        return None;
    }
    request.last_sent_reason = Some(pending_reason.clone());
    let unmatched_count = request.count_waiting(&key) as u64;
    Some(ReasonUpdate { schedd: key.schedd, last_job: key.last_job, unmatched_count, pending_reason })
}

/// Makes `cycle_reason` more specific. A cycle only finds that no free slot matches; this distinguishes a full pool
/// from a job that can never run.
pub fn refine_reason(
    view @ CycleView { pool, .. }: CycleView,
    context: &mut MatchContext,
    cycle_reason: &PendingReason,
) -> PendingReason {
    match find_best_match_level(pool, context) {
        MatchLevel::None if pool.sets.advertised.is_clear() => return PendingReason::NoMachines,
        MatchLevel::None => return PendingReason::NoSlotMatches,
        MatchLevel::JobOnly => return PendingReason::NotAdmitted,
        MatchLevel::Probing => return PendingReason::Probing,
        MatchLevel::OutOfService => return PendingReason::OutOfService,
        MatchLevel::Full => {}
    }
    if let Some(reason) = context.affinity_constraints.as_ref().and_then(AffinityConstraints::find_unsatisfiable_rule) {
        return reason;
    }
    if cycle_reason.is_lack_of_capacity() {
        if context.autocluster.gang.is_some() && !fits_in_empty_pool(pool, context) {
            return PendingReason::GangTooLarge(context.autocluster.get_min_members());
        }
        if let Some(reason) = explain_best_free_slot_exclusion(view, context) {
            return reason;
        }
    }
    let backoffs = pool
        .list_backoffs()
        .filter(|(_, backoff)| *cycle_reason == PendingReason::NoCapacity && backoff.job == context.autocluster.ad);
    let latest = backoffs.max_by_key(|(row, backoff)| (backoff.until, &pool.parent_slots[*row].name));
    latest.map_or_else(|| cycle_reason.clone(), |(_, backoff)| PendingReason::Refused(backoff.reason.clone()))
}

fn explain_best_free_slot_exclusion(view: CycleView, context: &mut MatchContext) -> Option<PendingReason> {
    if context.affinity_constraints.is_none() && view.reservations.list_rows().next().is_none() {
        return None;
    }
    let affinity_constraints = context.affinity_constraints.take();
    let found =
        SlotSelector::default().find_slot(CycleView { reservations: &Reservations::default(), ..view }, None, context);
    context.affinity_constraints = affinity_constraints;
    view.get_exclusion_reason(context, found.ok()?.0)
}
