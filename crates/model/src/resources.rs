//! Resource allocation from partitionable slots, shared by the negotiator, the startd and the schedd.

use std::sync::LazyLock;

use kuntur_classad::{Ad, Context, Name, Value};

use crate::attr;

/// The resources that every slot has, each with the multiple to which requests are rounded up by default.
pub const DEFAULT_QUANTA: [(&str, i64); 3] = [("Cpus", 1), ("Memory", 128), ("Disk", 1024)];

/// A consumable resource that a slot provides and a job requests.
#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    /// The slot's attribute, such as `Memory`.
    pub name: Name,
    /// The job's attribute, such as `RequestMemory`.
    pub request: Name,
    /// The slot's attribute for its total capacity, such as `TotalSlotMemory`.
    pub total: Name,
    /// The job's attribute for the amount in its last slot, such as `MemoryProvisioned`.
    pub provisioned: Name,
    /// The minimum request, and the multiple to which requests are rounded up. It is 0 for custom resources.
    quantum: i64,
}

impl Resource {
    fn new(name: &str, quantum: i64) -> Resource {
        let prefixed = |prefix| Name::from(format!("{prefix}{name}").as_str());
        let provisioned = format!("{name}Provisioned").into();
        Resource { name: name.into(), request: prefixed("Request"), total: prefixed("TotalSlot"), provisioned, quantum }
    }

    /// Returns the job's request, rounded up to the quantum. `job` has the job as MY and the slot as TARGET.
    pub fn get_requested(&self, job: Context) -> i64 {
        let requested = job.attribute(&self.request).as_number().unwrap_or(0.0);
        let step = self.quantum.max(1);
        ((requested / step as f64).ceil() as i64).saturating_mul(step).max(self.quantum)
    }

    /// Returns the amount that the job is allocated from a partitionable slot that has `available` free.
    pub fn get_allocated(&self, job: Context, available: i64) -> i64 {
        self.get_requested(job).min(available.max(0))
    }
}

/// Cores, memory, disk and then a slot's custom resources.
#[derive(Clone, Debug, PartialEq)]
pub struct Resources(Vec<Resource>);

impl Resources {
    /// Reads the slot's `MachineResources` and `ResourceQuanta`.
    pub fn from_ad(slot: &Ad) -> Resources {
        let names = slot.string(&*attr::MACHINE_RESOURCES).unwrap_or_default();
        let mut resources = Resources::from_custom_names(names.split([' ', ',']));
        let quanta = slot.value(&*attr::RESOURCE_QUANTA);
        for (resource, quantum) in resources.0.iter_mut().zip(quanta.as_list().unwrap_or_default()) {
            resource.quantum = quantum.as_int().filter(|quantum| *quantum > 0).unwrap_or(resource.quantum);
        }
        resources
    }

    pub fn from_custom_names<'a>(custom: impl IntoIterator<Item = &'a str>) -> Resources {
        static STANDARD: LazyLock<[Resource; 3]> =
            LazyLock::new(|| DEFAULT_QUANTA.map(|(name, quantum)| Resource::new(name, quantum)));
        let mut resources = STANDARD.to_vec();
        for name in custom.into_iter().filter(|name| !name.is_empty()) {
            if !resources.iter().any(|existing| existing.name.as_str().eq_ignore_ascii_case(name)) {
                resources.push(Resource::new(name, 0));
            }
        }
        Resources(resources)
    }
}

impl std::ops::Deref for Resources {
    type Target = [Resource];

    fn deref(&self) -> &[Resource] {
        &self.0
    }
}

/// Returns `slot` with its total resources free, and with the attributes that are still `BeingProbed` assumed to be
/// present.
pub fn to_empty_slot_ad(mut slot: Ad) -> Ad {
    let resources = slot.string(&*attr::MACHINE_RESOURCES).unwrap_or_default();
    let sizes = resources.split_whitespace().map(|resource| (resource, ["TotalSlot", resource].concat()));
    for (name, total) in sizes.chain([("AvailableGPUs", "MachineGPUs".to_owned())]) {
        let total = slot.get(total.as_str()).filter(|_| slot.holds(&*attr::PARTITIONABLE_SLOT)).cloned();
        slot.extend(total.map(|total| (name, total)));
    }
    if let Value::Ad(probed_attributes) = slot.value("BeingProbed") {
        slot.update(&probed_attributes);
    }
    slot
}
