//! Publishes measurements, cron output and probe results in the slot ads.

use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_model::{ClaimStage, Now, attr};

use super::accounting::CORES_INDEX;
use super::owner_policy::POLL_INTERVAL;
use super::slot::Slot;
use super::{IDLE_MEASUREMENT_INTERVAL, JobMeasurement, Startd};

/// The time after which a new claim is assumed to be fully reflected in the load average, as in Grid Engine.
const LOAD_SETTLING_SECONDS: f64 = 450.0;

#[derive(Clone, Debug, Default)]
pub struct Measurements {
    /// The machine's one-minute load average. `jobs_load` is the part that is due to jobs.
    pub load: f64,
    pub jobs_load: f64,
    /// The Unix time of the last input on any terminal or device. `last_console_activity` covers only local ones.
    pub last_keyboard_activity: i64,
    pub last_console_activity: i64,
    /// Local time minus UTC, in seconds.
    pub utc_offset: i64,
    pub jobs: Vec<JobMeasurement>,
}

impl Startd {
    pub(super) fn handle_measurements(&mut self, measurements: Measurements, now: Now) {
        let loads = measurements
            .jobs
            .iter()
            .filter_map(|job| Some((self.handle_job_measurement(job, now)?, job.load)))
            .collect();
        self.enforce_memory_limits(now);
        self.request_gpu_measurement_if_due(now);
        // Memory is measured every second, but updating every slot that often would overload a large pool's negotiator.
        if self.monitors_memory && !self.policy.reads_measurements && now.monotonic < self.next_load_update_at {
            return;
        }
        self.next_load_update_at = now.monotonic + IDLE_MEASUREMENT_INTERVAL - POLL_INTERVAL / 2;
        self.publish_loads(&measurements, &loads);
        self.publish_processor_usage();
        self.publish_settled_cpus(now);
        for (_, slot) in self.slots.iter_mut() {
            slot.ad.set("LastKeyboardActivity", measurements.last_keyboard_activity);
            slot.ad.set("LastConsoleActivity", measurements.last_console_activity);
            slot.ad.set("UtcOffset", measurements.utc_offset);
        }
        self.publish_all_slot_availability(now);
        self.apply_shutdown_policy(now);
    }

    /// A slot's load is its job's load plus a share of the owner's load, which is attributed to free cores first.
    fn publish_loads(&mut self, measurements: &Measurements, job_loads: &BTreeMap<String, f64>) {
        let count_cores = |slot: &Slot| match slot.is_claimed() {
            true => slot.accounting.capacity[CORES_INDEX] as f64,
            false => slot.accounting.unused[CORES_INDEX] as f64,
        };
        let [free, claimed] = [false, true].map(|claimed| -> f64 {
            self.slots.iter().filter(|(_, slot)| slot.is_claimed() == claimed).map(|(_, slot)| count_cores(slot)).sum()
        });
        let jobs_load = measurements.jobs_load.min(measurements.load);
        let owner_load = measurements.load - jobs_load;
        let load_on_free_cores = if claimed == 0.0 { owner_load } else { owner_load.min(free) };
        for (name, slot) in self.slots.iter_mut() {
            let per_core = if slot.is_claimed() {
                (owner_load - load_on_free_cores) / claimed
            } else {
                load_on_free_cores / free.max(1.0)
            };
            let job_load = job_loads.get(name).copied().unwrap_or(0.0);
            for (attribute, load) in [
                ("LoadAvg", job_load + per_core * count_cores(slot)),
                ("CondorLoadAvg", job_load),
                ("TotalLoadAvg", measurements.load),
                ("TotalCondorLoadAvg", jobs_load),
            ] {
                slot.ad.set(attribute, round_to_hundredths(load));
            }
        }
    }

    /// Publishes how many of a partitionable slot's claimed cores the load average reflects. A rank can count the rest
    /// as load.
    fn publish_settled_cpus(&mut self, now: Now) {
        let mut settled = BTreeMap::<&str, f64>::new();
        for claim in
            self.claims.iter().filter(|claim| matches!(claim.stage(), ClaimStage::Running | ClaimStage::Leaving))
        {
            let share = (now.monotonic.saturating_sub(claim.bound_at).as_secs_f64() / LOAD_SETTLING_SECONDS).min(1.0);
            *settled.entry(claim.parent_slot()).or_default() += claim.allocation.amounts[CORES_INDEX] as f64 * share;
        }
        for (name, slot) in self.slots.iter_mut().filter(|(_, slot)| slot.is_partitionable()) {
            slot.ad.set(&*attr::SETTLED_CPUS, round_to_hundredths(settled.get(name.as_str()).copied().unwrap_or(0.0)));
        }
    }

    pub(super) fn handle_cron_output(&mut self, cron_job: String, attributes: Ad, now: Now) {
        if self.cron_outputs.get(&cron_job) != Some(&attributes) {
            for (name, _) in attributes.iter().filter(|(name, _)| self.policy.is_protected(name)) {
                tracing::warn!("cron job {cron_job} cannot set {name}, which is reserved for the startd");
            }
            self.cron_outputs.insert(cron_job, attributes);
            self.republish_all_slots(now);
        }
    }

    pub(super) fn handle_probe_result(&mut self, runtimes: Ad, now: Now) {
        self.runtimes = runtimes;
        self.republish_all_slots(now);
    }

    /// Rebuilds every slot ad, after a change to the policy, the cron output or the drain state.
    pub(super) fn republish_all_slots(&mut self, now: Now) {
        self.slots.set_policies(&self.policy.slots, &self.build_shared_attributes());
        for id in self.claims.find_ids(|_| true) {
            let changed = self.claims.update(id, |claim| {
                let rank = self.slots.evaluate_rank(claim.parent_slot(), &claim.job, now);
                let old_rank = std::mem::replace(&mut claim.record.info.rank, rank);
                if claim.stage() != ClaimStage::Waiting {
                    self.slots.get_mut(claim.slot()).publish_job(claim);
                }
                claim.request_policy_evaluation();
                let weight = self.slots.get_claim_weight(claim, now);
                let old_weight = std::mem::replace(&mut claim.record.info.weight, weight);
                (rank, weight) != (old_rank, old_weight)
            });
            if changed == Some(true) {
                self.record_update(|updates| updates.record_claim_change(id));
            }
            self.publish_claim_status(id, now);
        }
        self.publish_all_slot_availability(now);
    }

    /// Builds the attributes that all slots publish besides their policy. Later cron jobs override earlier ones.
    fn build_shared_attributes(&self) -> Ad {
        let published = self.policy.cron_jobs.iter().filter_map(|cron_job| self.cron_outputs.get(&cron_job.name));
        let allowed = published.flat_map(Ad::iter).filter(|(name, _)| !self.policy.is_protected(name));
        let mut shared: Ad = self.runtimes.iter().chain(allowed).map(|(name, value)| (name, value.clone())).collect();
        let drain_reason = self.drain.as_ref().map(|drain| drain.reason.as_deref().unwrap_or("by command"));
        if let Some(reason) = drain_reason.or(self.get_unavailable_reason()) {
            shared.set(&*attr::DRAINING, true);
            shared.set(&*attr::DRAIN_REASON, reason);
        }
        if self.fault.is_some() {
            shared.set(&*attr::HAS_MACHINE_FAULT, true);
        }
        shared
    }
}

fn round_to_hundredths(load: f64) -> f64 {
    (load * 100.0).round() / 100.0
}
