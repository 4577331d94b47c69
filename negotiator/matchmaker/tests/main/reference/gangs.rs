//! Gangs and their allocation rules.

use kuntur_classad::Ad;
use kuntur_model::{AllocationRule, Gang, JobId};

use super::{Allocation, ReferenceMatcher, SearchMode};

impl ReferenceMatcher<'_> {
    /// Returns the state after placing the whole gang, or `None` if it does not fit.
    pub(super) fn place_gang(&self, id: JobId, job: &Ad, gang: Gang) -> Option<Self> {
        let step = if let AllocationRule::PerHost(per_host) = gang.allocation_rule { per_host } else { 1 };
        let place_without_preemption = |tried: &[String]| {
            self.place_members(id, job, gang, gang.max_size - gang.max_size % step, SearchMode::FreeSlots, tried)
        };
        let affinity_keys = self.list_self_affinity_keys(job);
        let mut tried = Vec::new();
        loop {
            let pool = place_without_preemption(&tried);
            if pool.members(id).count() >= gang.min_size as usize {
                return Some(pool);
            }
            let Some(first) = pool.members(id).next().filter(|_| !affinity_keys.is_empty()) else { break };
            let is_in_same_domain = |machine: &&String| {
                affinity_keys.iter().all(|key| self.get_domain(machine, key) == self.get_domain(&first.machine, key))
            };
            tried.extend(self.machines().filter(is_in_same_domain).cloned());
        }
        let target_size = gang.min_size.next_multiple_of(step);
        let pool = place_without_preemption(&[]).place_members(
            id,
            job,
            gang,
            target_size,
            SearchMode::PreemptionOrVacating,
            &[],
        );
        let min_rank = pool.members(id).map(|member| member.rank).fold(f64::INFINITY, f64::min);
        let is_fair = |member: &Allocation| {
            member.victims().iter().all(|victim| match victim.rank == member.rank {
                true => pool.is_preemption_fair(job, &victim.submitter, 0.0, &[]),
                false => victim.rank < min_rank || !(gang.has_restarted || self.displaced.contains(&id)),
            })
        };
        let evicts = pool.members(id).any(|member| !member.victims().is_empty());
        (pool.members(id).count() >= gang.min_size as usize && evicts && pool.members(id).all(is_fair)).then_some(pool)
    }

    pub(super) fn members(&self, id: JobId) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().filter(move |allocation| allocation.job() == Some(id))
    }

    fn place_members(
        &self,
        id: JobId,
        job: &Ad,
        gang: Gang,
        target_size: u32,
        search: SearchMode,
        tried: &[String],
    ) -> Self {
        let host = |machine: &str| self.get_domain(machine, &"Machine".into());
        let size = |pool: &Self| pool.members(id).count() as u32;
        let revisits = matches!(gang.allocation_rule, AllocationRule::FillUp | AllocationRule::RoundRobin);
        let mut visited: Vec<_> = self.members(id).filter(|_| !revisits).map(|member| host(&member.machine)).collect();
        let mut pool = self.clone();
        let mut size_at_round = size(self);
        while size(&pool) < target_size && !(gang.allocation_rule == AllocationRule::OneHost && size(&pool) > 0) {
            let is_untried = |machine: &str| tried.iter().all(|old| old != machine);
            let is_new = |machine: &str| !visited.contains(&host(machine)) && is_untried(machine);
            let Some(candidate) = pool.find_best_candidate(id, job, search, &is_new) else {
                if !revisits || std::mem::replace(&mut size_at_round, size(&pool)) == size(&pool) {
                    break;
                }
                visited.clear();
                continue;
            };
            let (min_count, max_count) = match gang.allocation_rule {
                AllocationRule::FillUp => (1, target_size - size(&pool)),
                AllocationRule::RoundRobin => (1, 1),
                AllocationRule::OneHost => (gang.min_size, target_size),
                AllocationRule::PerHost(per_host) => (per_host, per_host),
            };
            let is_on_host =
                &|machine: &str| host(machine) == host(&candidate.allocation.machine) && is_untried(machine);
            let place_next_member = |pool: &Self| {
                pool.place_on_best_machine(id, job, SearchMode::FreeSlots, is_on_host)
                    .or_else(|| pool.place_on_best_machine(id, job, search, is_on_host))
            };
            let filled = std::iter::successors(Some(pool.clone()), place_next_member)
                .take(max_count as usize + 1)
                .last()
                .unwrap();
            if size(&filled) >= size(&pool) + min_count {
                pool = filled;
            }
            visited.push(host(&candidate.allocation.machine));
        }
        pool
    }
}
