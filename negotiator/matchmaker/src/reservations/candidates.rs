//! Finds which slots could hold a job or a gang if they were empty, and when each will have that capacity.

use std::rc::Rc;

use kuntur_model::{AllocationRule, ClaimStage};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::affinity::AffinityConstraints;
use crate::index::Row;
use crate::match_context::MatchContext;
use crate::pool::{Allocation, Domain, ParentSlot, Pool, ResourceVector, TopologyDomains, covers};
use crate::resource_grant::ResourceGrant;
use crate::shares::{AccountId, Weight};

/// The members that one parent slot could hold. A job that is not a gang counts as one member.
#[derive(Clone)]
pub struct ReservationCandidate {
    pub row: Row,
    member_count: u32,
    /// The resources that each member would get of a partitionable slot. `weight` is also per member.
    member_resources: ResourceVector,
    weight: Weight,
}

/// When a slot will have the required capacity, and the weight that must end first. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct AvailabilityEstimate {
    /// `UNKNOWN` if a job that must end has no time limit.
    pub available_at: i64,
    weight: Weight,
}

impl ReservationCandidate {
    pub fn new(pool: &Pool, context: &MatchContext, row: Row) -> Option<ReservationCandidate> {
        let parent_slot = &pool.parent_slots[row];
        let requested_count = get_members_per_host(context).unwrap_or(context.autocluster.get_min_members());
        let empty_slot_ad =
            parent_slot.empty_slot_ad().filter(|empty_slot_ad| context.matches_ad(pool, row, empty_slot_ad))?;
        let totals = parent_slot.capacity().map_or_default(|capacity| capacity.get_totals());
        let free_resources = totals.iter().copied().chain(std::iter::repeat(0));
        let ResourceGrant { resources, weight } =
            ResourceGrant::new(context, pool, row, empty_slot_ad, free_resources).with_weight(pool, row);
        let member_resources: ResourceVector = resources.iter().zip(&totals).map(|((_, amount), _)| *amount).collect();
        let member_count = parent_slot.capacity().map_or(1, |capacity| {
            let max_fit = totals
                .iter()
                .zip(&member_resources)
                .filter_map(|(total, amount)| total.checked_div(*amount))
                .min()
                .unwrap_or(0);
            // The last member may fit in less than the others' rounded amounts, and `Requirements` may demand more than
            // them.
            let has_capacity_after = |other_count: &u32| {
                let list_remaining = || {
                    totals.iter().zip(&member_resources).map(|(total, amount)| total - i64::from(*other_count) * amount)
                };
                list_remaining().next() > Some(0)
                    && capacity.with_amounts(list_remaining(), |slot| context.matches_ad(pool, row, slot))
            };
            let max_other_count = u32::try_from(max_fit).unwrap_or(u32::MAX).min(requested_count - 1);
            (1..=max_other_count).rev().find(has_capacity_after).unwrap_or(0) + u32::from(totals[0] > 0)
        });
        (member_count > 0).then_some(ReservationCandidate { row, member_count, member_resources, weight })
    }

    pub fn get_required_resources(&self) -> ResourceVector {
        self.member_resources.iter().map(|amount| amount.saturating_mul(self.member_count.into())).collect()
    }

    /// Returns whether `competitor` can start without delaying this job. That is so if the job waits for a resource
    /// that `competitor` does not use, such as a GPU, and the jobs that hold it will release all else that it needs.
    pub fn can_coexist_with(&self, pool: &Pool, competitor: &MatchContext) -> bool {
        let parent_slot = &pool.parent_slots[self.row];
        let required_resources = self.get_required_resources();
        let Some((capacity, competitor)) =
            parent_slot.capacity().zip(ReservationCandidate::new(pool, competitor, self.row))
        else {
            return false;
        };
        let is_awaited = |index: &usize| {
            competitor.member_resources[*index] == 0 && capacity.uncommitted[*index] < required_resources[*index]
        };
        let awaited: Vec<_> = (0..required_resources.len()).filter(is_awaited).collect();
        let mut free_resources = capacity.uncommitted.clone();
        for (free, taken) in free_resources.iter_mut().zip(competitor.get_required_resources()) {
            *free = free.saturating_sub(taken);
        }
        for allocation in parent_slot
            .allocations
            .iter()
            .filter(|allocation| !awaited.is_empty() && allocation.planned_stage != ClaimStage::Leaving)
        {
            let mut after_release = free_resources.clone();
            capacity.add_resources(allocation, &mut after_release);
            if awaited.iter().any(|index| after_release[*index] > free_resources[*index]) {
                free_resources = after_release;
            }
        }
        !awaited.is_empty() && covers(&free_resources, &required_resources)
    }

    /// Returns the weight of the jobs selected by `is_selected` that must end for the members to fit, once all other
    /// jobs on the slot have ended. Returns `None` if none of them must.
    pub fn get_weight_to_end(&self, pool: &Pool, is_selected: impl Fn(&Allocation) -> bool) -> Option<Weight> {
        let parent_slot = &pool.parent_slots[self.row];
        let required_resources = self.get_required_resources();
        let active =
            parent_slot.allocations.iter().filter(|allocation| allocation.planned_stage != ClaimStage::Leaving);
        let mut selected: Vec<_> = active.clone().filter(|allocation| is_selected(allocation)).collect();
        let Some(capacity) = parent_slot.capacity().filter(|_| !selected.is_empty()) else {
            return selected.first().map(|allocation| allocation.to_charge().weight);
        };
        let mut free = capacity.uncommitted.clone();
        let mut weight = None;
        for other in active.filter(|allocation| !is_selected(allocation)) {
            capacity.add_resources(other, &mut free);
        }
        selected.sort_by_key(|allocation| allocation.id);
        for allocation in selected {
            if covers(&free, &required_resources) {
                break;
            }
            capacity.add_resources(allocation, &mut free);
            *weight.get_or_insert_default() += allocation.to_charge().weight;
        }
        weight
    }

    /// Returns whether the members weigh more than the jobs of `account` that must end for them to fit.
    pub fn increases_usage(&self, pool: &Pool, account: AccountId) -> bool {
        self.get_weight_to_end(pool, |allocation| allocation.account == account)
            .is_none_or(|own| own < self.get_weight())
    }

    pub fn get_weight_for(&self, member_count: u32) -> Weight {
        self.weight * member_count.into()
    }

    pub fn get_weight(&self) -> Weight {
        self.get_weight_for(self.member_count)
    }
}

/// Returns how many members must share a host, if the allocation rule fixes that.
fn get_members_per_host(context: &MatchContext) -> Option<u32> {
    context.autocluster.gang.and_then(|gang| match gang.allocation_rule {
        AllocationRule::FillUp | AllocationRule::RoundRobin => None,
        AllocationRule::OneHost => Some(gang.min_size),
        AllocationRule::PerHost(per_host) => Some(per_host),
    })
}

/// Returns the first `candidates` that together hold the job's minimum size, within one domain if affinity requires
/// that.
pub fn select_candidates(
    pool: &Pool,
    context: &MatchContext,
    candidates: impl Iterator<Item = ReservationCandidate>,
) -> Option<Vec<ReservationCandidate>> {
    let affinity_domains =
        context.affinity_constraints.as_ref().map_or_default(AffinityConstraints::list_self_affinity_domains);
    if affinity_domains.is_empty() || context.autocluster.get_min_members() == 1 {
        return select_by_allocation_rule(pool, context, candidates);
    }
    let mut indexes = FxHashMap::default();
    let mut by_domains = FxHashMap::<Vec<Domain>, Vec<ReservationCandidate>>::default();
    for (index, candidate) in candidates.enumerate() {
        let Some(domains) = affinity_domains.iter().map(|table| table.get_domain(candidate.row)).collect() else {
            continue;
        };
        indexes.insert(candidate.row, index);
        by_domains.entry(domains).or_default().push(candidate);
    }
    let choices = by_domains
        .into_values()
        .filter_map(|candidates| select_by_allocation_rule(pool, context, candidates.into_iter()));
    choices.min_by_key(|selected| selected.iter().map(|candidate| indexes[&candidate.row]).max())
}

fn select_by_allocation_rule(
    pool: &Pool,
    context: &MatchContext,
    candidates: impl Iterator<Item = ReservationCandidate>,
) -> Option<Vec<ReservationCandidate>> {
    let count_members =
        |candidates: &[ReservationCandidate]| candidates.iter().map(|candidate| candidate.member_count).sum::<u32>();
    let hosts = get_members_per_host(context).map(|per_host| (per_host, pool.get_hosts()));
    let anti_affinity_domains = context
        .affinity_constraints
        .iter()
        .flat_map(|affinity_constraints| affinity_constraints.list_self_anti_affinity_domains());
    let mut used_domains: Vec<(Rc<TopologyDomains>, FxHashSet<Domain>)> =
        anti_affinity_domains.map(|table| (table, Default::default())).collect();
    let mut selected = Vec::new();
    let mut count = 0;
    let mut by_host = FxHashMap::<_, Option<Vec<ReservationCandidate>>>::default();
    for mut candidate in candidates {
        if used_domains
            .iter()
            .any(|(table, used)| table.get_domain(candidate.row).is_some_and(|domain| used.contains(&domain)))
        {
            continue;
        }
        for (table, used) in &mut used_domains {
            used.extend(table.get_domain(candidate.row).inspect(|_| candidate.member_count = 1));
        }
        let complete = match &hosts {
            None => {
                candidate.member_count = candidate.member_count.min(context.autocluster.get_min_members() - count);
                vec![candidate]
            }
            Some((per_host, hosts)) => {
                let partial = by_host.entry(hosts.get_domain(candidate.row)).or_insert(Some(Vec::new()));
                if let Some(partial) = partial {
                    partial.push(candidate);
                }
                partial.take_if(|partial| count_members(partial) >= *per_host).unwrap_or_default()
            }
        };
        count += count_members(&complete).min(get_members_per_host(context).unwrap_or(u32::MAX));
        selected.extend(complete);
        if count >= context.autocluster.get_min_members() {
            return Some(selected);
        }
    }
    None
}

/// Returns whether the gang would fit if all other jobs ended.
pub fn fits_in_empty_pool(pool: &Pool, context: &MatchContext) -> bool {
    let cached =
        context.cache.gang_fits_empty_pool.get().filter(|(version, _)| *version == pool.ad_changes.latest_version());
    let list_candidates = || {
        let mut rows: Vec<Row> = context.find_candidate_rows(pool).into_ones().collect();
        // With anti-affinity each selected slot excludes later ones, so sort them to be independent of the order of
        // updates.
        if context.affinity_constraints.is_some() {
            rows.sort_unstable_by(|left, right| pool.compare_names(*left, *right));
        }
        rows.into_iter().filter_map(|row| ReservationCandidate::new(pool, context, row))
    };
    let fits = cached.map_or_else(|| select_candidates(pool, context, list_candidates()).is_some(), |(_, fits)| fits);
    context.cache.gang_fits_empty_pool.set(Some((pool.ad_changes.latest_version(), fits)));
    fits
}

impl AvailabilityEstimate {
    /// The value of `available_at` for a slot that has the capacity now.
    pub const IMMEDIATE: i64 = i64::MIN;
    pub const UNKNOWN: i64 = i64::MAX;

    /// Estimates when `parent_slot` has `required_resources`, assuming that its jobs end at their time limits.
    pub fn new(parent_slot: &ParentSlot, required_resources: &ResourceVector) -> AvailabilityEstimate {
        let get_end_time = |allocation: &Allocation| {
            allocation.claim_info.placement.time_limit.map_or(AvailabilityEstimate::UNKNOWN, |limit| {
                allocation.claim_info.started.saturating_add(limit.into())
            })
        };
        let mut active: Vec<_> = parent_slot
            .allocations
            .iter()
            .filter(|allocation| allocation.planned_stage != ClaimStage::Leaving)
            .collect();
        active.sort_by_key(|allocation| (get_end_time(allocation), allocation.id));
        let mut free_resources = parent_slot.capacity().map_or_default(|capacity| capacity.uncommitted.clone());
        let mut estimate = AvailabilityEstimate { available_at: AvailabilityEstimate::IMMEDIATE, weight: Weight::ZERO };
        for allocation in active {
            if let Some(capacity) = parent_slot.capacity() {
                if free_resources.iter().zip(required_resources).all(|(free, required)| free >= required) {
                    break;
                }
                capacity.add_resources(allocation, &mut free_resources);
            }
            estimate = AvailabilityEstimate {
                available_at: get_end_time(allocation),
                weight: estimate.weight + allocation.to_charge().weight,
            };
        }
        estimate
    }
}
