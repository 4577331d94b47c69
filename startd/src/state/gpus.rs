//! A machine's GPUs. They may differ, so a resource vector ends with a 0 or 1 for each GPU.

use std::sync::Arc;

use kuntur_classad::{Ad, BinaryOp, Context, Expr, Name, Value};
use kuntur_config::Setting;
use kuntur_model::{Now, attr, gpus};

use super::inventory::ResourceQuantity;
use super::layout::parse_custom_resource;

pub const RESOURCE_NAME: &str = "GPUs";
/// A job without `RequireGPUs` matches no GPU in `countMatches`, but may use any.
const HAS_ENOUGH_CARDS: &str = "(TARGET.RequestGPUs ?: 0) <= 1 || TARGET.RequestGPUs <= \
    (countMatches(TARGET.RequireGPUs, MY.MachineGPUs) == 0 ? countMatches(true, MY.AvailableCards) \
    : countMatches(TARGET.RequireGPUs, MY.AvailableCards))";

/// The properties of each GPU, in assignment order.
#[derive(Clone, Default)]
pub struct Gpus(Arc<[Arc<Ad>]>);

impl Gpus {
    /// Returns the number and properties of the GPUs to offer. `declared` is the value of `MACHINE_RESOURCE_GPUs`.
    pub fn select_offered(detected: &[Ad], declared: Option<&str>) -> Result<(i64, Gpus), String> {
        let quantity = declared.map_or(Ok(ResourceQuantity::from_count(detected.len() as i64)), |text| {
            parse_custom_resource(RESOURCE_NAME, text)
        })?;
        let mut gpus: Vec<Ad> = match &quantity.ids {
            None => detected.get(..quantity.amount as usize).unwrap_or_default().to_vec(),
            Some(ids) => ids
                .iter()
                .map(|id| find_by_uuid_prefix(detected, id).cloned().unwrap_or_else(|| Ad::new().with("Id", id)))
                .collect(),
        };
        if let Some(index) = (0..gpus.len()).find(|index| gpus[..*index].contains(&gpus[*index])) {
            return Err(format!("the GPU `{}` is listed twice", get_id(&gpus[index])));
        }
        // Assign the smallest GPU first, so that larger ones remain for jobs that require them.
        gpus.sort_by_key(|gpu| (gpu.int("GlobalMemoryMb"), gpu.number("Capability").map(f64::to_bits)));
        Ok((quantity.amount, Gpus(gpus.into_iter().map(Arc::new).collect())))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the resource names under which claims hold the GPUs.
    pub fn names(&self) -> impl Iterator<Item = Name> {
        self.0.iter().filter_map(|gpu| gpus::get_resource_name(gpu))
    }

    /// Adds the GPU attributes that all slots share to `machine`.
    pub fn publish_machine_attributes(&self, machine: &mut Ad) {
        if self.len() > 0 {
            machine.set("DetectedGPUs", self.0.iter().map(|gpu| get_id(gpu)).collect::<Vec<_>>().join(", "));
            machine.set(&*attr::MACHINE_GPUS, to_list(self.0.iter()));
        }
        for gpu in self.0.iter() {
            let name = get_id(gpu).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            machine.set(format!("GPUs_{name}"), Value::Ad(gpu.clone()));
        }
        if self.0.iter().any(|gpu| is_mig_instance(gpu)) {
            self.require_whole_cards(machine);
        }
    }

    /// Makes the slots' `Requirements` agree with the GPU selection. `AvailableCards` is an expression over
    /// `AvailableGPUs`, so it stays correct while the negotiator partitions the slot.
    fn require_whole_cards(&self, machine: &mut Ad) {
        let parse = |text: &str| text.parse::<Expr>().expect("a valid expression");
        let card_indices = (0..self.len()).filter(|index| !is_mig_instance(&self.0[*index]));
        let cards: Vec<_> = card_indices
            .map(|index| format!("MY.MachineGPUs[{index}]"))
            .map(|card| {
                format!("member({card}.Id, evalInEachContext(strcat(Id), MY.AvailableGPUs)) ? {card} : undefined")
            })
            .collect();
        machine.set("AvailableCards", parse(&format!("{{ {} }}", cards.join(", "))));
        let clauses = machine.get(&*attr::WITHIN_RESOURCE_LIMITS).cloned().into_iter().chain([parse(HAS_ENOUGH_CARDS)]);
        machine
            .extend(Expr::chain(BinaryOp::And, clauses.collect::<Vec<_>>()).map(|all| ("WithinResourceLimits", all)));
    }

    /// Adds to `slot` the properties that all GPUs in `capacity` have in common.
    pub fn publish_common_properties(&self, slot: &mut Ad, capacity: &[i64]) {
        for (name, value) in self.filter_assigned(capacity).take(1).flat_map(|first| first.iter()) {
            if self.filter_assigned(capacity).all(|gpu| gpu.get(name) == Some(value)) {
                slot.set(format!("GPUs_{name}"), value.clone());
            }
        }
    }

    pub fn publish_assigned(&self, slot: &mut Ad, amounts: &[i64]) {
        if self.len() > 0 {
            slot.set(
                "AssignedGPUs",
                self.filter_assigned(amounts).map(|gpu| get_id(gpu)).collect::<Vec<_>>().join(","),
            );
            slot.set(&*attr::AVAILABLE_GPUS, to_list(self.filter_assigned(amounts)));
        }
    }

    /// Selects the first `RequestGPUs` GPUs in `available` that meet the job's `RequireGPUs`.
    pub fn select_for_job(&self, job: &Ad, slot: &Ad, available: &[i64], now: Now) -> Result<Vec<i64>, String> {
        if self.len() == 0 {
            return Ok(Vec::new());
        }
        let context = Context::new(job).target(slot).at(now.unix());
        let count = context.attribute("RequestGPUs").as_number().unwrap_or(0.0).ceil() as i64;
        let selected: Vec<_> =
            gpus::select_gpus(job, context, count, self.get_gpu_amounts(available).iter().copied()).collect();
        if count > selected.iter().sum() {
            Err("too few of the slot's GPUs meet the job's RequireGPUs".to_owned())
        } else {
            Ok(selected)
        }
    }

    fn filter_assigned(&self, amounts: &[i64]) -> impl Iterator<Item = &Arc<Ad>> {
        self.0.iter().zip(self.get_gpu_amounts(amounts)).filter(|(_, amount)| **amount > 0).map(|(gpu, _)| gpu)
    }

    fn get_gpu_amounts<'a>(&self, amounts: &'a [i64]) -> &'a [i64] {
        &amounts[amounts.len() - self.len()..]
    }
}

/// Returns false if `MACHINE_RESOURCE_GPUs` is 0.
pub fn is_discovery_enabled(declared: Option<&str>) -> bool {
    declared.is_none_or(|text| i64::parse(text) != Ok(0))
}

/// Returns the only GPU whose UUID, including `GPU-` or `MIG-`, starts with `name`. CUDA accepts the same prefixes.
pub fn find_by_uuid_prefix<'a>(gpus: &'a [Ad], name: &str) -> Option<&'a Ad> {
    let (kind, prefix) = name.split_at_checked(4)?;
    let has_prefix = |gpu: &&Ad| {
        get_id(gpu).starts_with(kind) && gpu.string("DeviceUuid").is_some_and(|uuid| uuid.starts_with(prefix))
    };
    let mut matching = gpus.iter().filter(has_prefix);
    matching.next().filter(|_| matching.next().is_none())
}

fn is_mig_instance(gpu: &Ad) -> bool {
    get_id(gpu).starts_with("MIG-")
}

fn get_id(gpu: &Ad) -> String {
    gpu.string("Id").unwrap_or_default()
}

fn to_list<'a>(gpus: impl Iterator<Item = &'a Arc<Ad>>) -> Vec<Value> {
    gpus.cloned().map(Value::Ad).collect()
}
