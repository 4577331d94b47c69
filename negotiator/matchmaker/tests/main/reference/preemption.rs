//! The selection of victims, disruption budgets, suspension, and the displacement of matches.

use std::cmp::Reverse;

use kuntur_classad::{Ad, Context};
use kuntur_model::{JobId, Resources};

use super::{Allocation, Candidate, ReferenceMatcher, get_submitter, sum_amounts};

impl<'a> ReferenceMatcher<'a> {
    pub(super) fn evaluate_preemption(&self, id: JobId, job: &Ad, machine: &str) -> Option<Candidate> {
        let empty_slot = self.build_slot_ad(machine, &[]);
        let is_static = !empty_slot.holds("PartitionableSlot");
        let rank = self.get_machine_rank(job, machine);
        let try_match_without = |victims: &[usize]| {
            let remaining = self.list_remaining(victims, rank);
            let taken = is_static && remaining.iter().any(|allocation| allocation.machine == machine);
            let slot = self.build_slot_ad(machine, &remaining.iter().collect::<Vec<_>>());
            self.try_match(id, job, machine, &slot).filter(|_| !taken)
        };
        let try_match_within_caps = |victims: &[usize]| {
            let credited = self.list_credited(victims, rank);
            try_match_without(victims)
                .filter(|(_, allocation)| self.list_excesses(allocation, &credited).iter().all(|excess| *excess <= 0.0))
        };
        let is_fair = |victims: &[usize]| self.is_victim_set_fair(job, &empty_slot, rank, victims);
        let select_victims = |eligible: &[usize]| {
            let mut eligible = eligible.iter().copied();
            let mut victims = Vec::new();
            while try_match_within_caps(&victims).is_none() {
                victims.push(eligible.next()?);
                if self.breaks_own_affinity(job, machine, &victims) || !is_fair(&victims) {
                    victims.pop();
                }
            }
            for index in (0..victims.len().saturating_sub(1)).rev() {
                let without = [&victims[..index], &victims[index + 1..]].concat();
                victims = if try_match_within_caps(&without).is_some() { without } else { victims };
            }
            Some(victims)
        };

        let is_eligible = |index: &usize| {
            self.allocations[*index].machine == machine && self.can_preempt(job, rank, &self.allocations[*index])
        };
        let mut eligible: Vec<_> = (0..self.allocations.len()).filter(is_eligible).collect();
        eligible.sort_by(|left, right| {
            self.get_victim_key(job, *left).partial_cmp(&self.get_victim_key(job, *right)).unwrap()
        });
        if try_match_without(&eligible).is_none() {
            eligible.clear();
        }
        let (within_budget, over_budget) = self.split_by_budgets(&eligible);
        let victims =
            select_victims(&within_budget).or_else(|| select_victims(&[within_budget, over_budget].concat()))?;
        let can_preempt = !victims.is_empty() || eligible.iter().any(|index| is_fair(&[*index]));
        let is_vacating = match is_static {
            true => self.vacating.iter().any(|allocation| allocation.machine == machine),
            false => {
                self.build_unused_slot_ad(machine)
                    != self.build_slot_ad(machine, &self.allocations.iter().collect::<Vec<_>>())
            }
        };
        let (keys, allocation) = try_match_within_caps(&victims).filter(|_| can_preempt || is_vacating)?;
        Some(Candidate { keys, allocation, victims, can_preempt })
    }

    fn suspends_victims(&self, machine: &str) -> bool {
        self.pool.slots[machine].holds("PartitionableSlot") && self.pool.slots[machine].holds("SuspendVictims")
    }

    /// Returns whether a preemptor with Machine Rank `rank` suspends `victim` instead of evicting it.
    fn would_suspend(&self, victim: &Allocation, rank: f64) -> bool {
        self.suspends_victims(&victim.machine) && victim.running.is_some() && rank > victim.rank
    }

    /// Returns whether `victim` is a match that could start, and then be suspended, before its startd learns of this cycle.
    pub(super) fn may_yet_suspend(&self, victim: &Allocation) -> bool {
        victim.is_waiting() && self.suspends_victims(&victim.machine)
    }

    /// Returns the allocations after a preemptor with Machine Rank `rank` has preempted `victims`.
    fn list_remaining(&self, victims: &[usize], rank: f64) -> Vec<Allocation> {
        let mut remaining = Vec::new();
        for (index, allocation) in self.allocations.iter().enumerate() {
            if !victims.contains(&index) {
                remaining.push(allocation.clone());
            } else if self.would_suspend(allocation, rank) {
                let mut suspended = Allocation { is_suspended: true, ..allocation.clone() };
                suspended.resources[0].1 = 0;
                remaining.push(suspended);
            }
        }
        remaining
    }

    /// Returns the `victims` that are certain to release their usage and their units of caps.
    fn list_credited(&self, victims: &[usize], rank: f64) -> Vec<&Allocation> {
        let victims = victims.iter().map(|index| &self.allocations[*index]);
        victims.filter(|victim| !self.would_suspend(victim, rank) && !self.may_yet_suspend(victim)).collect()
    }

    /// Partitions `victims` into those that their disruption budgets allow, in order, and the rest.
    pub(super) fn split_by_budgets(&self, victims: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let mut preempted = Vec::new();
        victims.iter().copied().partition(|index| {
            preempted.push(*index);
            let victim = &self.allocations[*index];
            victim.budget.as_ref().is_none_or(|budget| {
                let keeps_running = |(index, other): &(usize, &Allocation)| {
                    !preempted.contains(index)
                        && !other.is_suspended
                        && other.submitter == victim.submitter
                        && other.budget.as_ref().is_some_and(|other_budget| other_budget.name == budget.name)
                };
                self.allocations.iter().enumerate().filter(keeps_running).count() >= budget.min_running as usize
            })
        })
    }

    fn evaluate_with_priorities(&self, job: &Ad, victim: &Allocation, knob: &str) -> Option<f64> {
        let slot = self.pool.slots[&victim.running.as_ref()?.0]
            .clone()
            .with("RemoteUserPrio", self.pool.get_priority(&victim.submitter).effective);
        self.evaluate_number(
            &slot,
            &job.clone().with("SubmitterUserPrio", self.pool.get_priority(&get_submitter(job)).effective),
            &self.get_knob(knob),
        )
    }

    fn can_preempt(&self, job: &Ad, rank: f64, victim: &Allocation) -> bool {
        let is_protected = |allocation: &Allocation| {
            allocation.submitter == get_submitter(job)
                && allocation
                    .priority
                    .is_none_or(|job_priority| i64::from(job_priority) > job.int("JobPrio").unwrap_or(0))
        };
        let allowed =
            || self.evaluate_with_priorities(job, victim, "PREEMPTION_REQUIREMENTS").is_some_and(|value| value != 0.0);
        let waits = victim.job().is_some_and(|id| self.members(id).any(|member| member.is_waiting()));
        if victim.is_suspended
            || (victim.placement.is_in_gang() && waits)
            || (job.holds("NeverPreempts") && (waits || victim.running.is_some()))
        {
            return false;
        }
        (rank > victim.rank && !is_protected(victim) && !victim.victims().iter().any(is_protected))
            || (rank == victim.rank && victim.running.as_ref().is_some_and(|(_, old_enough)| *old_enough) && allowed())
    }

    fn get_victim_key(&self, job: &Ad, index: usize) -> impl PartialOrd + use<'a> {
        let victim = &self.allocations[index];
        let rank = if victim.running.is_some() {
            self.evaluate_with_priorities(job, victim, "PREEMPTION_RANK")
        } else {
            Some(-victim.rank)
        };
        (
            victim.running.is_some(),
            Reverse((rank, victim.started.min(self.pool.now))),
            victim.running.clone(),
            Reverse(index),
        )
    }

    fn is_victim_set_fair(&self, job: &Ad, empty_slot: &Ad, rank: f64, victims: &[usize]) -> bool {
        let requested = Resources::from_ad(empty_slot)[0]
            .get_requested(Context::new(job).target(empty_slot).at(self.pool.now)) as f64;
        let gained = if empty_slot.holds("PartitionableSlot") { requested } else { empty_slot.number("Cpus").unwrap() };
        let credited = self.list_credited(victims, rank);
        let mut reclaimed = victims.iter().map(|index| &self.allocations[*index]).filter(|victim| victim.rank == rank);
        reclaimed.all(|victim| self.is_preemption_fair(job, &victim.submitter, gained, &credited))
    }

    /// Returns true if `victim_submitter` keeps its floor and could not preempt the resources back.
    pub(super) fn is_preemption_fair(
        &self,
        job: &Ad,
        victim_submitter: &str,
        gained: f64,
        victims: &[&Allocation],
    ) -> bool {
        let get_evicted_weight = |is_included: &dyn Fn(&str) -> bool| {
            sum_amounts(victims.iter().filter(|victim| is_included(&victim.submitter)).map(|victim| victim.weight))
        };
        let preemptor = get_submitter(job);
        let victim_priority = self.pool.get_priority(victim_submitter);
        let remaining_usage =
            self.get_usage(|other| other == victim_submitter) - get_evicted_weight(&|other| other == victim_submitter);
        let is_stable = match self.find_diverging_branches(&preemptor, victim_submitter) {
            None => {
                let usage = self.get_usage(|other| other == preemptor) + gained;
                usage * self.pool.get_priority(&preemptor).effective * 1.1
                    < (remaining_usage + 1.0) * victim_priority.effective
            }
            Some((ours, theirs)) => {
                let lost = get_evicted_weight(&|other| self.is_in_branch(other, &theirs));
                self.get_branch_load(&ours, gained) < self.get_branch_load(&theirs, 1.0 - lost)
            }
        };
        victim_submitter != preemptor && remaining_usage >= victim_priority.floor && is_stable
    }

    /// Returns the state with a tentative match. Matches that it displaces are its victims until `commit_job`.
    pub(super) fn apply_candidate(&self, Candidate { mut allocation, victims, .. }: Candidate, waits: bool) -> Self {
        let to_victim = |index: &usize| {
            let victim = &self.allocations[*index];
            Allocation { is_suspended: self.would_suspend(victim, allocation.rank), ..victim.clone() }
        };
        allocation.matched = allocation.job().map(|id| (id, victims.iter().map(to_victim).collect()));
        allocation.started = if waits { i64::MAX } else { allocation.started };
        let mut next = self.clone();
        next.allocations = self.list_remaining(&victims, allocation.rank);
        next.allocations.push(allocation);
        next.match_count += 1;
        next
    }

    /// Returns the matches that the job `id` displaces to their queues. It inherits their victims, except those that it
    /// does not need.
    pub(super) fn commit_job(mut self, id: JobId, job: &Ad) -> Self {
        for serial in self.members(id).map(|member| member.serial).collect::<Vec<_>>() {
            let victims = self.get_victims_mut(serial);
            let displaced: Vec<_> = victims.extract_if(.., |victim| victim.running.is_none()).collect();
            let inherited: Vec<_> = displaced.iter().flat_map(|victim| victim.victims().to_vec()).collect();
            victims.extend(inherited.clone());
            for displaced_id in displaced.iter().filter_map(Allocation::job) {
                self.displaced.insert(displaced_id);
                // A gang is displaced as a whole.
                self.allocations.retain(|allocation| allocation.job() != Some(displaced_id));
                for (_, victims) in self.allocations.iter_mut().filter_map(|allocation| allocation.matched.as_mut()) {
                    victims.retain(|victim| victim.job() != Some(displaced_id));
                }
            }
            for victim in inherited.iter().rev().filter(|victim| !victim.resources.is_empty()) {
                self = self.spare_victim(id, job, serial, victim).unwrap_or(self);
            }
        }
        self
    }

    fn get_victims_mut(&mut self, serial: u64) -> &mut Vec<Allocation> {
        let preemptor = self.allocations.iter_mut().find(|allocation| allocation.serial == serial);
        &mut preemptor.unwrap().matched.as_mut().unwrap().1
    }

    /// Returns the state in which `victim` keeps running, unless the match `serial` needs its resources or its units.
    fn spare_victim(&self, id: JobId, job: &Ad, serial: u64, victim: &Allocation) -> Option<Self> {
        let mut next = self.clone();
        next.get_victims_mut(serial).retain(|other| other.serial != victim.serial);
        next.allocations.retain(|other| other.serial != victim.serial);
        next.allocations.insert(0, Allocation { is_suspended: false, ..victim.clone() });
        let remaining_slot = next.build_slot_ad(&victim.machine, &next.allocations.iter().collect::<Vec<_>>());
        let others: Vec<_> = next.allocations.iter().filter(|other| other.serial != serial).collect();
        let get_cap_excess =
            |matcher: &Self| sum_amounts(matcher.list_excesses(victim, &[]).into_iter().map(|excess| excess.max(0.0)));
        let is_unneeded = victim.resources.iter().all(|(name, _)| remaining_slot.int(name) >= Some(0))
            && self.try_match(id, job, &victim.machine, &next.build_slot_ad(&victim.machine, &others)).is_some()
            && get_cap_excess(&next) <= get_cap_excess(self);
        is_unneeded.then_some(next)
    }
}
