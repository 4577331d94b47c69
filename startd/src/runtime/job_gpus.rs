//! The GPUs that are passed to a job's container, and the device files that are hidden from the job.

use std::fs;
use std::path::PathBuf;

use kuntur_classad::{Ad, Value};
use kuntur_model::attr;

pub fn has_gpus(slot: &Ad) -> bool {
    slot.int(&*attr::GPUS).is_some_and(|count| count > 0)
        && slot.string("AssignedGPUs").is_none_or(|ids| !ids.is_empty())
}

/// Returns the job's GPUs as container runtimes name them: by UUID, or `all` if the UUIDs are unknown.
pub fn get_container_gpus(slot: &Ad) -> Vec<String> {
    let get_uuid = |gpu: &Ad| Some(format!("{}{}", gpu.string("Id")?.get(.."GPU-".len())?, gpu.string("DeviceUuid")?));
    map_assigned_gpus(slot, get_uuid).unwrap_or_else(|| vec!["all".to_owned()])
}

/// Returns the device files of the GPUs that the job was not assigned, or an empty list if its own minor numbers are
/// unknown.
pub fn find_unassigned_device_files(slot: &Ad) -> Vec<PathBuf> {
    let Some(assigned_minors) = map_assigned_gpus(slot, |gpu| gpu.int("DeviceMinor")) else { return Vec::new() };
    let is_unassigned = |path: &PathBuf| {
        let minor = path.to_str().and_then(|path| path.strip_prefix("/dev/nvidia")?.parse().ok());
        minor.is_some_and(|minor| !assigned_minors.contains(&minor))
    };
    fs::read_dir("/dev").into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_unassigned).collect()
}

/// Returns `None` if one of the job's GPUs lacks the property, or the machine has only a GPU count.
fn map_assigned_gpus<T>(slot: &Ad, get_property: impl Fn(&Ad) -> Option<T>) -> Option<Vec<T>> {
    if !has_gpus(slot) {
        return Some(Vec::new());
    }
    let gpus = slot.value(&*attr::AVAILABLE_GPUS);
    gpus.as_list()?.iter().map(|gpu| if let Value::Ad(gpu) = gpu { get_property(gpu) } else { None }).collect()
}
