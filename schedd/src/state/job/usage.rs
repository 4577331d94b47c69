//! A job's resource usage, in its ad and in its event log.

use kuntur_classad::Ad;
use kuntur_model::event_log::{Event, ResourceRow, UsageSummary};
use kuntur_model::{Now, Resources, attr};
use kuntur_protocol::messages::{ResourceUsage, SampledUsage};

use super::transitions::get_duration;
use crate::state::Schedd;
use crate::state::claims::Claim;
use crate::state::claims::local::is_local_claim;
use crate::store::ClaimRecord;

impl Schedd {
    /// Records the usage so far of a current run. Only a change in memory of more than 10% is logged.
    pub(in crate::state) fn record_usage(&mut self, claim: &Claim, usage: ResourceUsage, now: Now) {
        let id = claim.run.id.job;
        let ad = &self.queue.get_job(id).ad;
        let get_kib = |name: &str| ad.int(name).unwrap_or(0).unsigned_abs();
        let previous_kib = get_kib("ResidentSetSize");
        let mut usage = usage;
        // A gang shows the sizes of its largest members, and gets its CPU times when it ends.
        let is_gang = claim.node().is_some();
        if is_gang {
            let previous =
                SampledUsage { peak_image_kib: get_kib("ImageSize"), peak_disk_kib: get_kib("DiskUsage"), gpus: None };
            let sampled = previous.merge(SampledUsage { gpus: None, ..usage.sampled.unwrap_or_default() });
            if usage.peak_memory_kib <= previous_kib && sampled == previous {
                return;
            }
            usage.peak_memory_kib = usage.peak_memory_kib.max(previous_kib);
            usage.sampled = Some(sampled);
        }
        self.edit_job(id, |job| {
            usage.set_size_attributes(job.ad_mut());
            if !is_gang {
                usage.set_processor_attributes(job.ad_mut());
            }
        });
        let resident_kib = usage.peak_memory_kib;
        let image_kib = usage.sampled.unwrap_or_default().peak_image_kib;
        if resident_kib > 0 && resident_kib.abs_diff(previous_kib) > previous_kib / 10 {
            self.log_event(id, Event::ImageSize { image_kib, resident_kib }, now);
        }
    }
}

pub fn set_usage_attributes(ad: &mut Ad, usage: ResourceUsage) {
    usage.set_size_attributes(ad);
    usage.set_processor_attributes(ad);
    for (name, time) in [
        (&*attr::REMOTE_WALL_CLOCK_TIME, usage.wall),
        (&*attr::CUMULATIVE_REMOTE_USER_CPU, usage.user_cpu),
        (&*attr::CUMULATIVE_REMOTE_SYS_CPU, usage.system_cpu),
    ] {
        ad.set(name, get_duration(ad, name).saturating_add(time).as_secs_f64());
    }
    // These attributes are named from the schedd's side, whereas the event log uses the job's side.
    for (name, bytes) in [
        (&*attr::BYTES_SENT, usage.transfer_stats.input_bytes),
        (&*attr::BYTES_RECVD, usage.transfer_stats.output_bytes),
    ] {
        if bytes > 0 {
            ad.set(name, ad.number(name).unwrap_or(0.0) + bytes as f64);
        }
    }
}

pub fn get_cumulative_usage(job: &Ad) -> UsageSummary {
    let get_bytes = |name| job.number(name).unwrap_or(0.0) as u64;
    UsageSummary {
        user_cpu: get_duration(job, &attr::CUMULATIVE_REMOTE_USER_CPU),
        system_cpu: get_duration(job, &attr::CUMULATIVE_REMOTE_SYS_CPU),
        input_bytes: get_bytes(&*attr::BYTES_SENT),
        output_bytes: get_bytes(&*attr::BYTES_RECVD),
    }
}

/// Returns the last run's usage, request and allocation of each resource of its slot.
pub fn list_resource_usage(job: &Ad, record: &ClaimRecord) -> Vec<ResourceRow> {
    let to_row = |resource: &kuntur_model::Resource| {
        let name = resource.name.as_str();
        let allocated = record.get_resource_amount(&resource.name);
        let used = match name {
            "Memory" => job.int(&*attr::MEMORY_USAGE),
            "Disk" => job.int("DiskUsage"),
            _ => None,
        };
        (allocated > 0).then(|| ResourceRow {
            label: ResourceRow::get_label(name).into(),
            used,
            requested: job.int(&resource.request),
            allocated,
        })
    };
    let has_slot = !is_local_claim(record.ticket.claim);
    Resources::from_ad(&record.offered_slot).iter().filter(|_| has_slot).filter_map(to_row).collect()
}
