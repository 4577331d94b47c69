//! The reference matcher: a direct implementation of the scheduling rules without indexes or caches, used as the test
//! oracle.

mod affinity;
mod caps;
mod gangs;
mod groups;
mod preemption;
mod reservations;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kuntur_classad::{Ad, Context, Expr, Name};
use kuntur_config::Config;
use kuntur_fixtures::pool_state::{Claim, Decision, FIRST_MATCH_ID, PoolState};
use kuntur_model::{ClaimId, ClaimStage, ConcurrencyLimits, DisruptionBudget, Gang, JobId, PlacementInfo, Resources};

use self::groups::Branch;
use self::reservations::{BlockedJob, Reservation};

/// A running job, or a match of this cycle.
#[derive(Clone)]
struct Allocation {
    submitter: String,
    machine: String,
    weight: f64,
    limits: ConcurrencyLimits,
    resources: Vec<(Name, i64)>,
    rank: f64,
    priority: Option<i32>,
    started: i64,
    placement: PlacementInfo,
    /// Increases with the claim id.
    serial: u64,
    /// A running job's slot, and whether it is old enough to be evicted for user priority.
    running: Option<(String, bool)>,
    /// A match's job id and victims.
    matched: Option<(JobId, Vec<Allocation>)>,
    budget: Option<Box<DisruptionBudget>>,
    /// A suspended job is both a victim and, without its cores, an allocation.
    is_suspended: bool,
}

#[derive(Clone)]
struct ReferenceMatcher<'a> {
    pool: &'a PoolState,
    config: Config,
    group_names: Vec<String>,
    quotas: BTreeMap<Branch, f64>,
    /// The running jobs that are not evicted, followed by the matches in order.
    allocations: Vec<Allocation>,
    /// The jobs that were already being evicted when the cycle began.
    vacating: Vec<Allocation>,
    reservations: Vec<Reservation>,
    displaced: BTreeSet<JobId>,
    match_count: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum SearchMode {
    FreeSlots,
    Preemption,
    /// A gang member may use resources that victims are vacating, even if it cannot preempt any job itself.
    PreemptionOrVacating,
}

pub fn compute_matches(pool: &PoolState) -> Vec<Decision> {
    let list_claims = |stage| pool.claims.iter().filter(move |(_, claim)| claim.info.stage == stage);
    let to_allocation = |(id, claim): (&ClaimId, &Claim)| Allocation {
        placement: claim.info.placement.clone(),
        serial: id.0,
        submitter: claim.submitter.clone(),
        machine: claim.parent_slot.clone(),
        weight: claim.info.weight,
        limits: claim.info.limits.clone(),
        resources: claim.info.resources.to_vec(),
        rank: claim.info.rank,
        priority: claim.info.job_priority,
        started: claim.info.started,
        running: Some((claim.slot.clone(), claim.info.protected_until <= pool.now)),
        matched: None,
        budget: claim.info.disruption_budget.clone(),
        is_suspended: false,
    };
    let mut matcher = ReferenceMatcher {
        pool,
        config: pool.parse_config(),
        group_names: pool.parse_config().get_list("GROUP_NAMES"),
        allocations: list_claims(ClaimStage::Running).map(to_allocation).collect(),
        vacating: list_claims(ClaimStage::Leaving).map(to_allocation).collect(),
        quotas: BTreeMap::new(),
        reservations: Vec::new(),
        displaced: BTreeSet::new(),
        match_count: 0,
    };
    matcher.quotas = matcher.compute_quotas();
    let mut blocked_jobs = Vec::<BlockedJob>::new();
    let mut failures = Vec::new();
    let expand_request = |(last, (count, ad)): (&JobId, &'_ (u32, Ad))| -> Vec<(JobId, Ad)> {
        (last.proc + 1 - count..=last.proc).map(|proc| (JobId { proc, ..*last }, ad.clone())).collect()
    };
    let mut jobs: Vec<_> = pool.requests.iter().flat_map(expand_request).collect();
    jobs.sort_by_key(|(id, ad)| (Reverse(ad.int("JobPrio").unwrap_or(0)), ad.int("QDate"), *id));
    let mut tried = BTreeSet::<JobId>::new();
    loop {
        let untried = jobs.iter().filter(|(id, _)| !tried.contains(id) && !matcher.is_matched(*id));
        let keyed_jobs = untried.map(|job| (matcher.get_submitter_key(&get_submitter(&job.1)), job));
        let Some((_, (id, job))) = keyed_jobs.min_by(|left, right| left.0.partial_cmp(&right.0).unwrap()) else {
            break;
        };
        let Some(mut next) = matcher.place_job(*id, job) else {
            tried.insert(*id);
            let reserves = matcher.config.get_text("RESERVATION_WAIT").as_deref() == Some("0");
            let shortage = reserves.then(|| matcher.find_shortage(*id, job)).flatten();
            failures.extend(shortage.map(|shortage| (*id, job, shortage)));
            continue;
        };
        if let Some(competitor) = next.allocations.last().filter(|allocation| !allocation.is_waiting()) {
            for (id, job, shortage) in failures.drain(..) {
                let is_first = blocked_jobs.iter().all(|blocked_job| {
                    (get_submitter(blocked_job.job), blocked_job.shortage) != (get_submitter(job), shortage)
                });
                let could_run = matcher.machines().any(|machine| {
                    matcher.is_feasible_when_empty(job, machine) && matcher.satisfies_affinity(job, machine)
                });
                if is_first && could_run && matcher.count_unreserved(id.cluster) > 0 {
                    blocked_jobs.push(BlockedJob { id, job, shortage, allocation: None, is_overtaken: false });
                }
            }
            if let Some(index) = blocked_jobs
                .iter_mut()
                .position(|blocked_job| !blocked_job.is_overtaken && matcher.overtakes(competitor, blocked_job))
            {
                blocked_jobs[index].is_overtaken = true;
                matcher.reserve(competitor, &blocked_jobs[index]);
                continue;
            }
        }
        next.consume_reservations(*id, job);
        // A displaced job is tried again, together with the rest of its cluster.
        for (displaced_id, _) in jobs.iter().filter(|(id, _)| matcher.is_matched(*id) && !next.is_matched(*id)) {
            tried.retain(|id| id.cluster != displaced_id.cluster);
        }
        matcher = next;
    }
    let to_decision = |allocation: Allocation| {
        let (job, victims) = allocation.matched?;
        let slots: BTreeSet<_> = victims.into_iter().filter_map(|victim| Some(victim.running?.0)).collect();
        Some((job, allocation.machine, slots.into_iter().collect()))
    };
    matcher.allocations.into_iter().filter_map(to_decision).collect()
}

fn get_submitter(job: &Ad) -> String {
    kuntur_model::get_submitter(job, "pool").unwrap()
}

fn sum_amounts(amounts: impl Iterator<Item = f64>) -> f64 {
    amounts.fold(0.0, |sum, amount| sum + amount)
}

impl Allocation {
    fn job(&self) -> Option<JobId> {
        self.matched.as_ref().map(|(id, _)| *id)
    }

    fn victims(&self) -> &[Allocation] {
        self.matched.as_ref().map_or(&[], |(_, victims)| victims)
    }

    /// Returns the victims that will release all their resources.
    fn list_leaving_victims(&self) -> impl Iterator<Item = &Allocation> {
        self.victims().iter().filter(|victim| !victim.is_suspended)
    }

    fn is_waiting(&self) -> bool {
        self.started == i64::MAX
    }

    /// Returns this allocation and, recursively, its leaving victims.
    fn list_with_victims(&self) -> Vec<&Allocation> {
        self.list_leaving_victims().flat_map(Allocation::list_with_victims).chain([self]).collect()
    }
}

impl<'a> ReferenceMatcher<'a> {
    fn is_matched(&self, job: JobId) -> bool {
        self.members(job).next().is_some()
    }

    fn evaluate_number(&self, my: &Ad, target: &Ad, expr: &Expr) -> Option<f64> {
        Context::new(my).target(target).at(self.pool.now).evaluate(expr).as_number().filter(|number| !number.is_nan())
    }

    fn get_knob(&self, name: &str) -> Expr {
        self.config.get_required(name).unwrap()
    }

    fn get_usage(&self, is_included: impl Fn(&str) -> bool) -> f64 {
        let all = self.allocations.iter().chain(self.reservations.iter().map(|reservation| &reservation.allocation));
        sum_amounts(all.filter(|allocation| is_included(&allocation.submitter)).map(|allocation| allocation.weight))
    }

    /// Returns the sort key of `submitter` in the submitter order.
    fn get_submitter_key(&self, submitter: &str) -> impl PartialOrd + use<'a> {
        let priority = self.pool.get_priority(submitter);
        let usage = self.get_usage(|other| other == submitter);
        let get_key = |branch| (self.get_branch_load(&branch, 1.0), -self.get_quota(&branch), branch);
        let group_key: Vec<_> = self.list_branches(submitter).into_iter().map(get_key).collect();
        (
            group_key,
            usage >= priority.floor,
            (usage + 1.0) * priority.effective,
            priority.effective,
            submitter.to_owned(),
        )
    }

    fn machines(&self) -> impl Iterator<Item = &String> {
        self.pool.slots.iter().filter(|(_, ad)| !ad.holds("DynamicSlot")).map(|(name, _)| name)
    }

    /// Returns the allocations, and the jobs that are leaving but still have their resources.
    fn list_with_leaving(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().flat_map(Allocation::list_with_victims).chain(&self.vacating)
    }

    /// Returns the ad of `machine` as if it had only `allocations`.
    fn build_slot_ad(&self, machine: &str, allocations: &[&Allocation]) -> Ad {
        let mut ad = self.pool.slots[machine].clone();
        let returned = self
            .pool
            .claims
            .values()
            .filter(|claim| claim.parent_slot == machine)
            .flat_map(|claim| claim.info.resources.to_vec());
        let taken = allocations
            .iter()
            .filter(|allocation| allocation.machine == machine)
            .flat_map(|allocation| &allocation.resources);
        for (name, amount) in returned.chain(taken.map(|(name, amount)| (name.clone(), -amount))) {
            ad.set(&name, ad.int(&name).unwrap() + amount);
        }
        ad
    }

    /// Returns the ad of `machine` with the resources that are neither committed to a match nor used by a victim.
    fn build_unused_slot_ad(&self, machine: &str) -> Ad {
        let mut ad = self.build_slot_ad(machine, &self.allocations.iter().collect::<Vec<_>>());
        let present = self.list_with_leaving().filter(|allocation| !allocation.is_waiting());
        let physical = self.build_slot_ad(machine, &present.collect::<Vec<_>>());
        for resource in Resources::from_ad(&ad).iter() {
            ad.set(&resource.name, ad.int(&resource.name).min(physical.int(&resource.name)).unwrap());
        }
        ad
    }

    /// Applies slot selection and partitioning. Returns the rank keys and the allocation if `job` can use `slot`.
    fn try_match(&self, id: JobId, job: &Ad, machine: &str, slot: &Ad) -> Option<([f64; 3], Allocation)> {
        let accepts = |my, target| Context::new(my).target(target).at(self.pool.now).attribute("Requirements").holds();
        let is_partitionable = slot.holds("PartitionableSlot");
        if !accepts(job, slot) || !accepts(slot, job) || (is_partitionable && slot.int("Cpus")? < 1) {
            return None;
        }
        let context = Context::new(job).target(slot).at(self.pool.now);
        let allocate = |resource: &kuntur_model::Resource| {
            (resource.name.clone(), resource.get_allocated(context, slot.int(&resource.name).unwrap()))
        };
        let resources: Vec<_> = Resources::from_ad(slot).iter().filter(|_| is_partitionable).map(allocate).collect();
        let rank: Expr = "MY.Rank".parse().unwrap();
        let evaluate_pool_rank =
            |name| self.evaluate_number(slot, job, &self.get_knob(name)).unwrap_or(f64::NEG_INFINITY);
        let keys = [
            evaluate_pool_rank("NEGOTIATOR_PRE_JOB_RANK"),
            self.evaluate_number(job, slot, &rank).unwrap_or(0.0),
            evaluate_pool_rank("NEGOTIATOR_POST_JOB_RANK"),
        ];
        let allocation = Allocation {
            submitter: get_submitter(job),
            machine: machine.to_owned(),
            weight: resources.first().map_or(slot.number("Cpus")?, |cores| cores.1 as f64),
            limits: ConcurrencyLimits::from_ad(job),
            resources,
            rank: self.get_machine_rank(job, machine),
            placement: PlacementInfo::from_ad(job),
            serial: FIRST_MATCH_ID + self.match_count,
            priority: Some(job.int("JobPrio").unwrap_or(0) as i32),
            started: self.pool.now,
            running: None,
            matched: Some((id, Vec::new())),
            budget: None,
            is_suspended: false,
        };
        Some((keys, allocation))
    }

    fn get_machine_rank(&self, job: &Ad, machine: &str) -> f64 {
        self.evaluate_number(&self.build_slot_ad(machine, &[]), job, &"MY.Rank".parse().unwrap()).unwrap_or(0.0)
    }

    fn place_job(&self, id: JobId, job: &Ad) -> Option<Self> {
        match Gang::from_ad(job).unwrap() {
            Some(gang) => self.place_gang(id, job, gang).map(|matcher| matcher.commit_job(id, job)),
            None => [SearchMode::FreeSlots, SearchMode::Preemption]
                .into_iter()
                .find_map(|mode| self.place_on_best_machine(id, job, mode, &|_| true))
                .map(|matcher| matcher.commit_job(id, job)),
        }
    }

    /// Returns the state after placing `job` on the best machine for which `is_included` is true, by slot selection or
    /// preemption.
    fn place_on_best_machine(
        &self,
        id: JobId,
        job: &Ad,
        mode: SearchMode,
        is_included: &dyn Fn(&str) -> bool,
    ) -> Option<Self> {
        Some(self.apply_candidate(self.find_best_candidate(id, job, mode, is_included)?, mode != SearchMode::FreeSlots))
    }

    fn find_best_candidate(
        &self,
        id: JobId,
        job: &Ad,
        mode: SearchMode,
        is_included: &dyn Fn(&str) -> bool,
    ) -> Option<Candidate> {
        if mode != SearchMode::FreeSlots && !self.config.get_required::<bool>("NEGOTIATOR_CONSIDER_PREEMPTION").unwrap()
        {
            return None;
        }
        let evaluate_machine = |machine: &String| match mode {
            SearchMode::FreeSlots => self.evaluate_free_slot(id, job, machine),
            _ => self.evaluate_preemption(id, job, machine),
        };
        let is_open = |machine: &&String| {
            is_included(machine) && self.satisfies_affinity(job, machine) && self.reservations_allow(id, job, machine)
        };
        let candidates: Vec<_> =
            self.machines().filter(is_open).filter_map(|machine| Some((evaluate_machine(machine)?, machine))).collect();
        // Resources that are being vacated are used only if the alternative is an eviction.
        candidates.iter().find(|(candidate, _)| mode != SearchMode::Preemption || candidate.can_preempt)?;
        let get_sort_key = |(candidate, machine): &(Candidate, &String)| {
            let evicted = || {
                candidate
                    .victims
                    .iter()
                    .map(|index| &self.allocations[*index])
                    .filter(|victim| victim.running.is_some())
            };
            let lost_work =
                sum_amounts(evicted().map(|victim| victim.weight * (self.pool.now - victim.started) as f64));
            let violation_count = self.split_by_budgets(&candidate.victims).1.len();
            (
                candidate.victims.is_empty(),
                Reverse(violation_count),
                candidate.keys,
                Reverse((evicted().count(), lost_work, machine.to_string())),
            )
        };
        let (candidate, _) = candidates
            .into_iter()
            .max_by(|left, right| get_sort_key(left).partial_cmp(&get_sort_key(right)).unwrap())?;
        Some(candidate)
    }

    fn evaluate_free_slot(&self, id: JobId, job: &Ad, machine: &str) -> Option<Candidate> {
        let slot = self.build_unused_slot_ad(machine);
        let taken = !slot.holds("PartitionableSlot")
            && self.list_with_leaving().any(|allocation| allocation.machine == machine);
        let (keys, allocation) = self.try_match(id, job, machine, &slot).filter(|_| !taken)?;
        let within_caps = self.list_excesses(&allocation, &[]).iter().all(|excess| *excess <= 0.0);
        within_caps.then_some(Candidate { keys, allocation, victims: Vec::new(), can_preempt: false })
    }
}

struct Candidate {
    keys: [f64; 3],
    allocation: Allocation,
    /// Indexes into `allocations`.
    victims: Vec<usize>,
    can_preempt: bool,
}
