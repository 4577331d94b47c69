//! Reservations for non-gang jobs, within one cycle and with `RESERVATION_WAIT = 0`.

use kuntur_classad::Ad;
use kuntur_model::{JobId, PlacementInfo};

use super::caps::Cap;
use super::{Allocation, ReferenceMatcher, get_submitter, sum_amounts};

#[derive(Clone)]
pub struct Reservation {
    /// The allocation that the job will have on its machine.
    pub allocation: Allocation,
    /// False if only units of caps are reserved.
    has_machine: bool,
    /// Whether a job of its own submitter overtook it.
    is_for_job_order: bool,
    start: Option<i64>,
    /// The submitter's usage immediately after the reservation was made.
    target_usage: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    Machines,
    Units,
}

/// A submitter's first job that has this shortage and could run in an empty pool.
pub struct BlockedJob<'a> {
    pub id: JobId,
    pub job: &'a Ad,
    pub shortage: Shortage,
    /// The job's allocation on the first machine on which it was compared.
    pub allocation: Option<Allocation>,
    pub is_overtaken: bool,
}

#[derive(PartialEq)]
enum Contention {
    Available,
    Contended,
    Blocked,
}

impl Reservation {
    pub fn get_cluster(&self) -> u32 {
        self.allocation.job().unwrap().cluster
    }
}

impl ReferenceMatcher<'_> {
    /// Returns the allocation of `job` on `machine` if that were empty.
    fn allocate_alone(&self, id: JobId, job: &Ad, machine: &str) -> Option<Allocation> {
        self.try_match(id, job, machine, &self.build_slot_ad(machine, &[])).map(|(_, allocation)| allocation)
    }

    pub(super) fn is_feasible_when_empty(&self, job: &Ad, machine: &str) -> bool {
        self.allocate_alone(JobId { cluster: 0, proc: 0 }, job, machine).is_some()
    }

    fn get_size(&self, machine: &str) -> f64 {
        self.build_slot_ad(machine, &[]).number("Cpus").unwrap()
    }

    fn is_partitionable(&self, machine: &str) -> bool {
        self.pool.slots[machine].holds("PartitionableSlot")
    }

    fn get_min_weight(&self, machine: &str) -> f64 {
        if self.is_partitionable(machine) { 1.0 } else { self.get_size(machine) }
    }

    /// Returns what the unmatched `job` lacks, if another job could take that in this cycle.
    pub(super) fn find_shortage(&self, id: JobId, job: &Ad) -> Option<Shortage> {
        let is_refused = |machine: &String| {
            let is_free = self.is_partitionable(machine)
                || self.allocations.iter().all(|allocation| allocation.machine != *machine);
            let is_open = self.satisfies_affinity(job, machine) && self.reservations_allow(id, job, machine);
            is_free && is_open && self.try_match(id, job, machine, &self.build_unused_slot_ad(machine)).is_some()
        };
        let weight = self.machines().map(|machine| self.get_min_weight(machine)).fold(f64::INFINITY, f64::min);
        let min_allocation =
            Allocation { weight, ..self.machines().find_map(|machine| self.allocate_alone(id, job, machine))? };
        if self.list_excesses(&min_allocation, &[]).iter().all(|excess| *excess <= 0.0)
            && !self.machines().any(is_refused)
        {
            return self.machines().any(|machine| self.is_partitionable(machine)).then_some(Shortage::Machines);
        }
        let has_units = |(cap, size): &(Cap, f64)| {
            self.get_units(cap, &min_allocation) <= *size
                && self.get_held_units(cap) + self.get_reserved_units(cap, None) < *size
        };
        self.list_caps(&min_allocation).iter().all(has_units).then_some(Shortage::Units)
    }

    fn get_reservation(&self, machine: &str) -> Option<&Reservation> {
        self.reservations
            .iter()
            .find(|reservation| reservation.has_machine && reservation.allocation.machine == machine)
    }

    pub(super) fn reservations_allow(&self, id: JobId, job: &Ad, machine: &str) -> bool {
        self.get_reservation(machine).is_none_or(|reservation| {
            let end = PlacementInfo::from_ad(job).time_limit.map(|limit| self.pool.now + i64::from(limit));
            reservation.get_cluster() == id.cluster
                || end.zip(reservation.start).is_some_and(|(end, start)| end <= start)
                || self.get_machine_rank(job, machine) > reservation.allocation.rank
        })
    }

    /// Returns the number of idle jobs in `cluster` minus its number of reservations.
    pub(super) fn count_unreserved(&self, cluster: u32) -> isize {
        let (last, (job_count, _)) = self.pool.requests.iter().find(|(last, _)| last.cluster == cluster).unwrap();
        let procs = last.proc + 1 - job_count..=last.proc;
        let waiting_count = procs.skip_while(|proc| self.is_matched(JobId { cluster, proc: *proc })).count();
        waiting_count as isize
            - self.reservations.iter().filter(|other| other.get_cluster() == cluster).count() as isize
    }

    /// Returns true if the usage deficit of the submitter of `wide`, relative to `competitor`, covers that job's
    /// weight.
    fn is_entitled(&self, wide: &Allocation, competitor: &str) -> bool {
        let own_reservations = self.reservations.iter().filter(|other| other.allocation.submitter == wide.submitter);
        let reserved = sum_amounts(own_reservations.map(|reservation| reservation.allocation.weight));
        let get_load = |submitter: &str, added: f64| {
            let usage = self.get_usage(|other| other == submitter);
            let priority = self.pool.get_priority(submitter);
            (usage >= priority.floor, (usage + added) * priority.effective)
        };
        match self.find_diverging_branches(&wide.submitter, competitor) {
            _ if wide.submitter == competitor => reserved == 0.0,
            None => get_load(&wide.submitter, wide.weight) <= get_load(competitor, 1.0 - reserved),
            Some((ours, theirs)) => {
                self.get_branch_load(&ours, wide.weight) <= self.get_branch_load(&theirs, 1.0 - reserved)
            }
        }
    }

    fn get_contention(&self, wide: &Allocation, competitor: &Allocation) -> Contention {
        let get_required = |cap: &Cap| self.get_reserved_units(cap, None) + self.get_units(cap, wide);
        let mut lacking_caps = self.list_caps(wide);
        lacking_caps.retain(|(cap, size)| self.get_held_units(cap) + get_required(cap) > *size);
        let is_shared = |cap: &Cap| self.get_units(cap, competitor) > 0.0;
        let is_obtainable =
            |(cap, size): &(Cap, f64)| get_required(cap) <= *size && (is_shared(cap) || matches!(cap, Cap::Limit(_)));
        if lacking_caps.is_empty() {
            Contention::Available
        } else if lacking_caps.iter().all(is_obtainable) && lacking_caps.iter().any(|(cap, _)| is_shared(cap)) {
            Contention::Contended
        } else {
            Contention::Blocked
        }
    }

    /// Returns the shortest prefix of `jobs` that must end for `wide` to fit.
    fn list_jobs_to_end<'h>(&self, wide: &Allocation, mut jobs: Vec<&'h Allocation>) -> Vec<&'h Allocation> {
        let is_enough = |ended_count: &usize| {
            let slot = self.build_slot_ad(&wide.machine, &jobs[*ended_count..]);
            !wide.resources.is_empty() && wide.resources.iter().all(|(name, amount)| slot.int(name) >= Some(*amount))
        };
        let ended_count = (0..jobs.len()).find(is_enough).unwrap_or(jobs.len());
        jobs.truncate(ended_count);
        jobs
    }

    /// Returns the weight of the submitter's own jobs that must end for `wide` to fit, or 0 if `competitor` has the
    /// same submitter.
    fn get_own_weight_to_end(&self, wide: &Allocation, competitor: &Allocation) -> f64 {
        let is_own = |job: &&Allocation| job.machine == wide.machine && job.submitter == wide.submitter;
        let mut own_jobs: Vec<_> = self.allocations.iter().filter(is_own).collect();
        own_jobs.retain(|_| wide.submitter != competitor.submitter);
        own_jobs.sort_by_key(|job| job.serial);
        sum_amounts(self.list_jobs_to_end(wide, own_jobs).iter().map(|job| job.weight))
    }

    /// Returns true if the match `competitor` takes capacity that the blocked job is entitled to.
    pub(super) fn overtakes(
        &self,
        competitor: &Allocation,
        BlockedJob { id, job, allocation, .. }: &mut BlockedJob,
    ) -> bool {
        let on_same_machine = self.allocate_alone(*id, job, &competitor.machine);
        let get_key =
            |candidate: &Allocation| (self.get_min_weight(&candidate.machine) as i64, candidate.machine.clone());
        let min_allocation =
            self.machines().filter_map(|machine| self.allocate_alone(*id, job, machine)).min_by_key(get_key);
        let has_common_cap =
            |wide: &Allocation| self.list_caps(wide).iter().any(|(cap, _)| self.get_units(cap, competitor) > 0.0);
        let on_open_machine = on_same_machine.clone().filter(|wide| {
            !wide.resources.is_empty()
                && self.get_reservation(&wide.machine).is_none()
                && self.satisfies_affinity(job, &wide.machine)
        });
        if allocation.is_none() {
            *allocation = on_same_machine.or(min_allocation).filter(has_common_cap).or(on_open_machine.clone());
        }
        let Some(wide) = allocation.as_ref().filter(|wide| self.is_entitled(wide, &competitor.submitter)) else {
            return false;
        };
        match self.get_contention(wide, competitor) {
            Contention::Available => on_open_machine.is_some_and(|allocation_on_machine| {
                competitor.rank <= allocation_on_machine.rank
                    && self.get_own_weight_to_end(&allocation_on_machine, competitor) < allocation_on_machine.weight
            }),
            contention => contention == Contention::Contended,
        }
    }

    /// Reserves for as many of the cluster's jobs as the deficit covers.
    pub(super) fn reserve(&mut self, competitor: &Allocation, BlockedJob { id, job, allocation, .. }: &BlockedJob) {
        while self.count_unreserved(id.cluster) > 0
            && self.is_entitled(allocation.as_ref().unwrap(), &competitor.submitter)
            && let Some(reservation) = self.plan_reservation(competitor, *id, job)
        {
            self.reservations.push(reservation);
        }
    }

    fn plan_reservation(&self, competitor: &Allocation, id: JobId, job: &Ad) -> Option<Reservation> {
        let get_end = |allocation: &Allocation| {
            allocation
                .placement
                .time_limit
                .map_or(i64::MAX, |limit| allocation.started.min(self.pool.now) + i64::from(limit))
        };
        let add_sort_key = |wide: Allocation| {
            let mut jobs: Vec<_> =
                self.allocations.iter().filter(|allocation| allocation.machine == wide.machine).collect();
            jobs.sort_by_key(|allocation| (get_end(allocation), allocation.serial));
            let to_end = self.list_jobs_to_end(&wide, jobs);
            let own_weight = self.get_own_weight_to_end(&wide, competitor);
            let until = to_end.last().map_or(i64::MIN, |allocation| get_end(allocation));
            let weight = sum_amounts(to_end.iter().map(|allocation| allocation.weight));
            let key = (own_weight > 0.0, until.max(self.pool.now), until, weight, wide.machine.clone());
            (own_weight < wide.weight).then_some((key, wide))
        };
        let usable = self
            .machines()
            .filter(|other| self.get_reservation(other).is_none() && self.satisfies_affinity(job, other));
        let candidates = usable.filter_map(|machine| self.allocate_alone(id, job, machine)).filter_map(add_sort_key);
        let ((_, _, until, ..), allocation) = candidates.min_by(|left, right| left.0.partial_cmp(&right.0).unwrap())?;
        let has_machine = match self.get_contention(&allocation, competitor) {
            Contention::Available if self.allocations.iter().any(|other| other.machine == allocation.machine) => true,
            Contention::Contended => until != i64::MIN,
            _ => return None,
        };
        let target_usage = self.get_usage(|submitter| submitter == allocation.submitter) + allocation.weight;
        let start = Some(until).filter(|other| *other != i64::MAX);
        let is_for_job_order = allocation.submitter == competitor.submitter;
        let reservation = Reservation { allocation, has_machine, is_for_job_order, start, target_usage };
        let get_covered = |other: &Reservation| {
            if other.has_machine { self.get_size(&other.allocation.machine) } else { other.allocation.weight }
        };
        let fits = |knob: &str, is_counted: fn(&&Reservation) -> bool| {
            let counted: Vec<_> = self.reservations.iter().chain([&reservation]).filter(is_counted).collect();
            let pool_size = sum_amounts(self.machines().map(|machine| self.get_size(machine)));
            let max_covered = self.config.get_required::<f64>(knob).unwrap() * pool_size + 1e-6;
            counted.len() <= 1 || sum_amounts(counted.into_iter().map(get_covered)) <= max_covered
        };
        let is_allowed = fits("RESERVATION_MAX_SHARE", |_| true)
            && (!is_for_job_order || fits("RESERVATION_JOB_ORDER_MAX_SHARE", |other| other.is_for_job_order));
        is_allowed.then_some(reservation)
    }

    /// Releases the reservations that the match of job `id` has used or made unnecessary.
    pub(super) fn consume_reservations(&mut self, id: JobId, job: &Ad) {
        let machine = self.members(id).next().unwrap().machine.clone();
        let submitter = get_submitter(job);
        let latest = self.reservations.iter().rfind(|reservation| reservation.allocation.submitter == submitter);
        let Some(target_usage) = latest.map(|reservation| reservation.target_usage) else { return };
        let is_own = |reservation: &Reservation| reservation.get_cluster() == id.cluster;
        self.reservations.retain(|other| !(is_own(other) && other.has_machine && other.allocation.machine == machine));
        while (self.get_usage(|other| other == submitter) > target_usage || self.count_unreserved(id.cluster) < 0)
            && let Some(index) = self.reservations.iter().rposition(is_own)
        {
            self.reservations.remove(index);
        }
    }
}
