//! Accumulates the measurements of a run, and passes them to its slot ad, the owner's policy and its schedd.

use std::time::Duration;

use kuntur_classad::{Ad, Value};
use kuntur_model::{ClaimId, Now, RunId, attr};
use kuntur_protocol::messages::{GpuUsage, ResourceUsage, SampledUsage, StartdToSchedd};

use super::claim::Claim;
use super::run::KillPolicy;
use super::slot::Slot;
use super::{Effect, Startd};
use crate::limits::build_disk_hold;

/// The schedd stores each report, so the interval between periodic ones is this fraction of the run's age.
const REPORT_INTERVAL_DIVISOR: u32 = 4;
const MIN_REPORT_INTERVAL: Duration = Duration::from_secs(5);
const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(300);
const GPU_SAMPLE_INTERVAL: Duration = Duration::from_secs(10);

/// The combined resource usage of a run's processes.
#[derive(Clone, Debug)]
pub struct JobMeasurement {
    pub claim: ClaimId,
    pub run: RunId,
    pub load: f64,
    /// Excludes file-backed pages, and counts shared pages once.
    pub resident_kib: u64,
    /// The largest resident file-backed size of any one process.
    pub file_kib: u64,
    pub image_kib: u64,
    /// The CPU times of the live processes and of the children that they have reaped.
    pub user_cpu: Duration,
    pub system_cpu: Duration,
}

/// The current use of one GPU.
#[derive(Clone, Debug)]
pub struct GpuMeasurement {
    /// Its `DeviceUuid`.
    pub uuid: String,
    /// From 0 to 1.
    pub utilization: f64,
    pub memory_mib: u32,
}

/// The usage of a run so far. It is created at the run's first measurement, which a short job does not reach.
#[derive(Default)]
pub struct RunUsage {
    /// Its `sampled` field is unused.
    totals: ResourceUsage,
    sampled: SampledUsage,
    /// The highest measured resident file-backed size of any one process.
    peak_file_kib: u64,
    gpu_sample_count: u32,
    gpu_utilization_sum: f64,
    /// The memory and disk of the last report to the schedd, in MiB.
    reported_sizes: [u64; 2],
    next_report_at: Duration,
    /// The job's ad with its usage attributes, if the owner's policy can read them.
    pub job: Option<Ad>,
}

impl RunUsage {
    fn to_resource_usage(&self) -> ResourceUsage {
        ResourceUsage { sampled: Some(self.sampled), ..self.totals }
    }

    fn record_measurement(&mut self, measurement: &JobMeasurement, wall: Duration) {
        let totals = &mut self.totals;
        totals.wall = wall;
        totals.user_cpu = totals.user_cpu.max(measurement.user_cpu);
        totals.system_cpu = totals.system_cpu.max(measurement.system_cpu);
        totals.peak_memory_kib = totals.peak_memory_kib.max(measurement.resident_kib);
        self.peak_file_kib = self.peak_file_kib.max(measurement.file_kib);
        self.sampled.peak_image_kib = self.sampled.peak_image_kib.max(measurement.image_kib);
    }

    fn record_gpu_sample(&mut self, utilization: f64, memory_mib: u32) {
        self.gpu_sample_count += 1;
        let gpus = self.sampled.gpus.get_or_insert_with(GpuUsage::default);
        self.gpu_utilization_sum += utilization;
        gpus.utilization_permille =
            (self.gpu_utilization_sum * 1000.0 / f64::from(self.gpu_sample_count)).round() as u32;
        gpus.peak_memory_mib = gpus.peak_memory_mib.max(memory_mib);
    }

    /// Returns the usage if memory or disk has grown by a MiB since the last report, or a periodic report is due.
    fn take_report(&mut self, now: Duration) -> Option<ResourceUsage> {
        let sizes = [self.totals.peak_memory_kib.div_ceil(1024), self.sampled.peak_disk_kib / 1024];
        if sizes == self.reported_sizes && now < self.next_report_at {
            return None;
        }
        self.reported_sizes = sizes;
        let interval = self.totals.wall / REPORT_INTERVAL_DIVISOR;
        self.next_report_at = now + interval.clamp(MIN_REPORT_INTERVAL, MAX_REPORT_INTERVAL);
        Some(self.to_resource_usage())
    }

    /// Adds the measurements to `usage`, which the starter reported when the run ended.
    pub fn add_to_final_usage(&self, usage: &mut ResourceUsage) {
        // `ru_maxrss` captures peaks between two measurements, but includes file-backed pages.
        usage.peak_memory_kib =
            usage.peak_memory_kib.saturating_sub(self.peak_file_kib).max(self.totals.peak_memory_kib);
        usage.sampled = Some(self.sampled);
    }

    fn publish_sizes(&self, slot: &mut Slot) {
        slot.publish_run_detail("MemoryUsage", self.totals.peak_memory_kib.div_ceil(1024) as i64);
        slot.publish_run_detail("ResidentSetSize", self.totals.peak_memory_kib as i64);
        slot.publish_run_detail("ImageSize", self.sampled.peak_image_kib as i64);
        if self.sampled.peak_disk_kib > 0 {
            slot.publish_run_detail("DiskUsage", self.sampled.peak_disk_kib as i64);
        }
    }

    fn publish_processor_usage(&self, slot: &mut Slot) {
        slot.publish_run_detail("CpusUsage", self.totals.get_cpus_usage());
        if let Some(gpus) = self.sampled.gpus {
            slot.publish_run_detail("GPUsAverageUsage", gpus.get_average_usage());
            slot.publish_run_detail("GPUsMemoryUsage", i64::from(gpus.peak_memory_mib));
        }
    }
}

impl Startd {
    /// Returns the slot's name, or `None` if the run has ended.
    pub(super) fn handle_job_measurement(&mut self, measurement: &JobMeasurement, now: Now) -> Option<String> {
        let update_claim = |claim: &mut Claim| {
            let slot_name = claim.slot().to_owned();
            let job = claim.job.clone();
            let run = claim.run_mut().filter(|run| run.id == measurement.run)?;
            let Some(started_at) = run.started_at.filter(|_| !run.has_exited) else { return Some(slot_name) };
            let usage = run.usage.get_or_insert_default();
            usage.record_measurement(measurement, now.monotonic.saturating_sub(started_at));
            let slot = self.slots.get_mut(&slot_name);
            usage.publish_sizes(slot);
            if slot.policy.rules.can_change {
                let current = usage.to_resource_usage();
                let job = usage.job.get_or_insert_with(|| Ad::over(job));
                current.set_size_attributes(job);
                current.set_processor_attributes(job);
            }
            if let Some(usage) = usage.take_report(now.monotonic) {
                let message = StartdToSchedd::Usage { claim: measurement.claim, run: measurement.run, usage };
                self.effects.push(Effect::ToSchedd(claim.record.schedd.clone(), message));
            }
            Some(slot_name)
        };
        self.claims.update(measurement.claim, update_claim).flatten()
    }

    /// These attributes change with each measurement, so they are published only as often as the loads.
    pub(super) fn publish_processor_usage(&mut self) {
        for claim in self.claims.iter() {
            if let Some(usage) = claim.run().and_then(|run| run.usage.as_ref()) {
                usage.publish_processor_usage(self.slots.get_mut(claim.slot()));
            }
        }
    }

    pub(super) fn handle_disk_measurement(&mut self, id: ClaimId, used_kib: u64, now: Now) {
        self.claims.update(id, |claim| {
            let Some(run) = claim.run_mut() else { return };
            let sampled = &mut run.usage.get_or_insert_default().sampled;
            sampled.peak_disk_kib = sampled.peak_disk_kib.max(used_kib);
        });
        let Some(claim) = self.claims.get(id).filter(|claim| claim.run().is_some_and(|run| !run.has_exited)) else {
            return;
        };
        let limits = self.policy.enforcement.get_limits(&claim.job, &self.slots[claim.slot()].ad);
        if let Some(limit_kib) = limits.disk_kib.filter(|limit_kib| used_kib > *limit_kib as u64) {
            self.evict(id, build_disk_hold(used_kib, limit_kib), KillPolicy::IMMEDIATE, now);
        }
    }

    pub(super) fn request_gpu_measurement_if_due(&mut self, now: Now) {
        if self.layout.gpus.len() > 0
            && self.next_gpu_measurement_at <= now.monotonic
            && self.claims.iter().any(|claim| !self.list_measured_gpus(claim, now).is_empty())
        {
            self.next_gpu_measurement_at = now.monotonic + GPU_SAMPLE_INTERVAL;
            self.effects.push(Effect::MeasureGpus);
        }
    }

    pub(super) fn handle_gpu_measurements(&mut self, measurements: &[GpuMeasurement], now: Now) {
        for id in self.claims.find_ids(|_| true) {
            let uuids = self.list_measured_gpus(&self.claims[id], now);
            let assigned: Vec<_> = measurements.iter().filter(|gpu| uuids.contains(&gpu.uuid)).collect();
            if assigned.is_empty() {
                continue;
            }
            let utilization = assigned.iter().map(|gpu| gpu.utilization).sum();
            let memory_mib = assigned.iter().map(|gpu| gpu.memory_mib).fold(0, u32::saturating_add);
            self.claims.update(id, |claim| {
                if let Some(usage) = claim.run_mut().and_then(|run| run.usage.as_mut()) {
                    usage.record_gpu_sample(utilization, memory_mib);
                }
            });
        }
    }

    /// Returns the UUIDs of the GPUs of the claim's job, if it is executing and has been measured.
    fn list_measured_gpus(&self, claim: &Claim, now: Now) -> Vec<String> {
        if !claim.run().is_some_and(|run| run.usage.is_some() && !run.has_exited) {
            return Vec::new();
        }
        let gpus = self.slots[claim.slot()].to_ad_for_job(&claim.job, now).value(&*attr::AVAILABLE_GPUS);
        let get_uuid = |gpu: &Value| if let Value::Ad(gpu) = gpu { gpu.string("DeviceUuid") } else { None };
        gpus.as_list().unwrap_or_default().iter().filter_map(get_uuid).collect()
    }
}
