//! `status -compact` and `status -gpus`: the total and free resources of machines.

use indexmap::IndexSet;
use kuntur_classad::{Ad, Context, Value};
use kuntur_model::to_empty_slot_ad;

use crate::output::slot::{format_platform, format_state_code, get_text};
use crate::output::{RowView, View, text};
use crate::selection::parse_expression;

/// The attributes that these tables read in addition to `slots::PROJECTION`.
pub const PROJECTION: &str = "Machine OpSysAndVer NumDynamicSlots Cpus TotalSlotCpus TotalSlotMemory TotalLoadAvg \
    PartitionableSlot GPUs TotalSlotGPUs AvailableGPUs MachineGPUs GPUs_DeviceName GPUs_GlobalMemoryMb GPUs_Capability";

pub fn create_machine_view() -> Box<dyn View> {
    let numeric_columns = ["Slots", "Cpus", "Gpus", "TotalGb", "FreCpu", "FreeGb", "CpuLoad", "ST"];
    RowView::boxed(["Machine", "Platform"], numeric_columns, |slot| {
        let load = slot.number("TotalLoadAvg").unwrap_or(0.0);
        vec![
            get_text(slot, "Machine"),
            format_platform(slot),
            format_count(slot, "NumDynamicSlots"),
            format_count(slot, "TotalSlotCpus"),
            format_count(slot, "TotalSlotGPUs"),
            format!("{:.2}", slot.number("TotalSlotMemory").unwrap_or(0.0) / 1024.0),
            text::format_number(Some(get_free_amount(slot, "Cpus"))),
            format!("{:.2}", get_free_amount(slot, "Memory") / 1024.0),
            format!("{load:.2}"),
            // Its dynamic slots have their own states.
            if slot.int("NumDynamicSlots") > Some(0) { "**".into() } else { format_state_code(slot) },
        ]
    })
}

pub fn create_gpu_slot_view() -> Box<dyn View> {
    RowView::boxed(["Name", "ST", "User"], ["GPUs", "GPU-Memory", "GPU-Name"], |slot| {
        let name = get_text(slot, "Name");
        let user = get_text(slot, "RemoteUser");
        vec![
            name,
            format_state_code(slot),
            user,
            format_count(slot, "GPUs"),
            format_gpu_property(slot, "GlobalMemoryMb"),
            format_gpu_property(slot, "DeviceName"),
        ]
    })
}

pub fn create_gpu_machine_view() -> Box<dyn View> {
    let numeric_columns = ["Slots", "FreGPU", "TotGPUs", "Capability", "GPUsMemory", "DeviceNames"];
    RowView::boxed(["Machine", "Platform"], numeric_columns, |slot| {
        let counts = [
            format_count(slot, "NumDynamicSlots"),
            get_free_amount(slot, "GPUs").to_string(),
            format_count(slot, "TotalSlotGPUs"),
        ];
        let empty_slot = to_empty_slot_ad(slot.clone());
        let properties =
            ["Capability", "GlobalMemoryMb", "DeviceName"].map(|property| format_gpu_property(&empty_slot, property));
        [get_text(slot, "Machine"), format_platform(slot)].into_iter().chain(counts).chain(properties).collect()
    })
}

fn format_count(slot: &Ad, name: &str) -> String {
    slot.int(name).unwrap_or(0).to_string()
}

/// Returns 0 unless `slot` is unclaimed, because a static slot advertises its resources even while it is claimed.
fn get_free_amount(slot: &Ad, resource: &str) -> f64 {
    slot.number(resource).filter(|_| get_text(slot, "State") == "Unclaimed").unwrap_or(0.0)
}

/// Returns the distinct values of `property` among the slot's GPUs, separated by commas.
fn format_gpu_property(slot: &Ad, property: &str) -> String {
    let per_gpu =
        parse_expression(&format!("evalInEachContext({property}, AvailableGPUs)")).expect("a call with two names");
    let per_gpu = Context::new(slot).evaluate(&per_gpu);
    let common = slot.value(format!("GPUs_{property}").as_str());
    let defined_values =
        per_gpu.as_list().unwrap_or_default().iter().chain([&common]).filter_map(|value| match value {
            Value::String(name) => Some(name.to_string()),
            other => other.as_number().map(|number| number.to_string()),
        });
    let values = Vec::from_iter(defined_values.collect::<IndexSet<_>>());
    if values.is_empty() { "_".into() } else { values.join(",") }
}
