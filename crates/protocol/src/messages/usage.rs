//! The resource usage of a run, and the job attributes that show it.

use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_model::attr;
use kuntur_model::event_log::UsageSummary;
use kuntur_model::format::round_to_thousandths;
use kuntur_model::transfer::TransferStats;
use serde::{Deserialize, Serialize};

/// The resource usage of a run, over all its processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceUsage {
    pub wall: Duration,
    pub user_cpu: Duration,
    pub system_cpu: Duration,
    pub peak_memory_kib: u64,
    /// `None` if the run ended before its first measurement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampled: Option<SampledUsage>,
    #[serde(rename = "traffic")]
    pub transfer_stats: TransferStats,
}

/// The usage that is known only from periodic measurements. A size of 0 has not been measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SampledUsage {
    pub peak_image_kib: u64,
    pub peak_disk_kib: u64,
    pub gpus: Option<GpuUsage>,
}

/// Totals over a run's GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUsage {
    /// The mean number of busy GPUs, in thousandths.
    pub utilization_permille: u32,
    pub peak_memory_mib: u32,
}

impl ResourceUsage {
    /// Returns the mean number of busy cores. A run counts as at least a second, because CPU time is measured in ticks.
    pub fn get_cpus_usage(&self) -> f64 {
        let cpu_seconds = self.user_cpu.saturating_add(self.system_cpu).as_secs_f64();
        round_to_thousandths(cpu_seconds / self.wall.as_secs_f64().max(1.0))
    }

    /// Sets the attributes for memory and disk, with their `_RAW` forms. Unlike HTCondor's, neither form is rounded.
    pub fn set_size_attributes(&self, job: &mut Ad) {
        if self.peak_memory_kib > 0 {
            let resident_kib = to_saturating_i64(self.peak_memory_kib);
            job.set(&*attr::RESIDENT_SET_SIZE, resident_kib);
            job.set(&*attr::MEMORY_USAGE, to_saturating_i64(self.peak_memory_kib.div_ceil(1024)));
            if self.sampled.is_some() || job.contains(&*attr::RESIDENT_SET_SIZE_RAW) {
                job.set(&*attr::RESIDENT_SET_SIZE_RAW, resident_kib);
            }
        }
        let Some(sampled) = self.sampled else { return };
        for (name, kib) in [("ImageSize", sampled.peak_image_kib), ("DiskUsage", sampled.peak_disk_kib)] {
            if kib > 0 {
                job.set(name, to_saturating_i64(kib));
                job.set(format!("{name}_RAW"), to_saturating_i64(kib));
            }
        }
    }

    /// Sets the attributes for the CPU and GPU use of this run.
    pub fn set_processor_attributes(&self, job: &mut Ad) {
        job.set(&*attr::REMOTE_USER_CPU, self.user_cpu.as_secs_f64());
        job.set(&*attr::REMOTE_SYS_CPU, self.system_cpu.as_secs_f64());
        let Some(sampled) = self.sampled else { return };
        job.set("CpusUsage", self.get_cpus_usage());
        if let Some(gpus) = sampled.gpus {
            job.set("GPUsAverageUsage", gpus.get_average_usage());
            job.set("GPUsMemoryUsage", i64::from(gpus.peak_memory_mib));
        }
    }
}

impl SampledUsage {
    /// Combines the usage of two gang members: sizes are maxima, and GPU utilization is a sum.
    pub fn merge(self, other: SampledUsage) -> SampledUsage {
        let merge_gpus = |left: GpuUsage, right: GpuUsage| GpuUsage {
            utilization_permille: left.utilization_permille.saturating_add(right.utilization_permille),
            peak_memory_mib: left.peak_memory_mib.max(right.peak_memory_mib),
        };
        SampledUsage {
            peak_image_kib: self.peak_image_kib.max(other.peak_image_kib),
            peak_disk_kib: self.peak_disk_kib.max(other.peak_disk_kib),
            gpus: self.gpus.into_iter().chain(other.gpus).reduce(merge_gpus),
        }
    }
}

impl GpuUsage {
    /// Returns the mean number of busy GPUs.
    pub fn get_average_usage(self) -> f64 {
        f64::from(self.utilization_permille) / 1000.0
    }
}

impl From<ResourceUsage> for UsageSummary {
    fn from(ResourceUsage { user_cpu, system_cpu, transfer_stats, .. }: ResourceUsage) -> UsageSummary {
        let TransferStats { input_bytes, output_bytes, .. } = transfer_stats;
        UsageSummary { user_cpu, system_cpu, input_bytes, output_bytes }
    }
}

fn to_saturating_i64(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}
