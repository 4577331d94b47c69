//! How the configuration divides the machine into slots. It is read once, at start-up.

use std::collections::BTreeSet;

use kuntur_config::{Config, Error, Setting};
use kuntur_model::Resources;

use super::gpus::{self, Gpus};
use super::inventory::{ResourceInventory, ResourceQuantity};
use super::policy::is_reserved;
use crate::Machine;

const MAX_SLOTS: i64 = 100_000;
/// Cores, memory and disk are the first three resources, and every slot needs a positive amount of each.
pub const BUILT_IN_RESOURCE_COUNT: usize = 3;

pub struct SlotLayout {
    pub resources: Resources,
    pub total: ResourceInventory,
    pub gpus: Gpus,
    /// Slot 1 comes first.
    pub slots: Vec<SlotDefinition>,
}

pub struct SlotDefinition {
    pub type_id: u32,
    pub partitionable: bool,
    pub inventory: ResourceInventory,
}

struct SlotType {
    id: u32,
    count: i64,
    partitionable: bool,
    /// Each slot's amount of each resource. `None` means an equal share of the remainder.
    amounts: Vec<Option<i64>>,
    /// The knob at which errors are reported.
    knob: String,
}

impl SlotLayout {
    pub fn from_config(config: &Config, machine: &Machine) -> Result<SlotLayout, Error> {
        let mut custom = config.find_with_prefix("MACHINE_RESOURCE_");
        let is_gpus = |name: &str| name.eq_ignore_ascii_case(gpus::RESOURCE_NAME);
        if machine.gpus.is_some() && !custom.iter().any(|(_, name)| is_gpus(name)) {
            custom.push(("MACHINE_RESOURCE_GPUs".to_owned(), gpus::RESOURCE_NAME.to_owned()));
        }
        let resources = Resources::from_custom_names(custom.iter().map(|(_, name)| name.as_str()));
        let disk = match config.get_integer("DISK")? {
            Some(disk_kib) => disk_kib,
            None => subtract_reserved(config, "RESERVED_DISK", machine.disk_kib, 1024)?,
        };
        let memory = subtract_reserved(config, "RESERVED_MEMORY", config.get_required("MEMORY")?, 1)?;
        let mut quantities =
            [config.get_required("NUM_CPUS")?, memory, disk].map(ResourceQuantity::from_count).to_vec();
        let mut gpus = Gpus::default();
        let mut gpu_resource_index = 0;
        for (knob, name) in &custom {
            let text = config.get_text(knob);
            let error = |message| config.error(knob, message);
            if is_gpus(name) {
                let detected = machine.gpus.as_deref().unwrap_or_default();
                let (count, offered) = Gpus::select_offered(detected, text.as_deref()).map_err(error)?;
                gpus = offered;
                gpu_resource_index = quantities.len();
                quantities.push(ResourceQuantity::from_count(count));
            } else {
                quantities.push(parse_custom_resource(name, &text.unwrap_or_default()).map_err(error)?);
            }
        }
        let mut layout = SlotLayout { resources, total: ResourceInventory(quantities), gpus, slots: Vec::new() };
        let types = layout.read_slot_types(config)?;
        layout.create_slots(&types).map_err(|(knob, message)| config.error(knob, message))?;
        layout.assign_gpus(gpu_resource_index);
        Ok(layout)
    }

    pub fn has_gpu_resource(&self) -> bool {
        self.find_resource_index(gpus::RESOURCE_NAME).is_ok()
    }

    /// Assigns GPUs to the slots. `resource_index` is the index of the GPU count in each inventory.
    fn assign_gpus(&mut self, resource_index: usize) {
        let mut assigned = 0..0_usize;
        for SlotDefinition { inventory, .. } in &mut self.slots {
            assigned = assigned.end..assigned.end.saturating_add(inventory.0[resource_index].amount as usize);
            inventory
                .0
                .extend((0..self.gpus.len()).map(|gpu| ResourceQuantity::from_count(assigned.contains(&gpu).into())));
        }
    }

    fn read_slot_types(&self, config: &Config) -> Result<Vec<SlotType>, Error> {
        let list_type_ids =
            |prefix| config.find_with_prefix(prefix).into_iter().filter_map(|(_, rest)| rest.parse::<u32>().ok());
        let ids: BTreeSet<u32> = list_type_ids("NUM_SLOTS_TYPE_").collect();
        if let Some(id) = list_type_ids("SLOT_TYPE_").find(|id| !ids.contains(id)) {
            let message = format!("needs NUM_SLOTS_TYPE_{id}, the number of such slots");
            return Err(config.error(&format!("SLOT_TYPE_{id}"), message));
        }
        let mut types = ids.into_iter().map(|id| self.read_slot_type(config, id)).collect::<Result<Vec<_>, _>>()?;
        types.retain(|slot_type| slot_type.count > 0);
        let typed_slot_count = types.iter().map(|slot_type| slot_type.count).sum::<i64>();
        let num_slots = config.get_integer("NUM_SLOTS")?;
        if typed_slot_count == 0 {
            let partitionable = config.get_bool("SLOT_TYPE_1_PARTITIONABLE")?.unwrap_or(num_slots.is_none());
            let count = num_slots.unwrap_or(1);
            let amounts = vec![None; self.resources.len()];
            let knob = if num_slots.is_some() { "NUM_SLOTS" } else { "DISK" }.to_owned();
            types.push(SlotType { id: 1, count, partitionable, amounts, knob });
        } else if num_slots.is_some_and(|num_slots| num_slots != typed_slot_count) {
            return Err(
                config.error("NUM_SLOTS", format!("the slot types define {typed_slot_count} slots; remove this line"))
            );
        }
        Ok(types)
    }

    fn read_slot_type(&self, config: &Config, id: u32) -> Result<SlotType, Error> {
        let size_knob = format!("SLOT_TYPE_{id}");
        let count_knob = format!("NUM_SLOTS_TYPE_{id}");
        let count = config.get_required(&count_knob)?;
        let size = config.get_text(&size_knob);
        let amounts = self.parse_amounts(size.as_deref().unwrap_or_default());
        let amounts = amounts.map_err(|message| config.error(&size_knob, message))?;
        let partitionable = config.get_bool(&format!("{size_knob}_PARTITIONABLE"))?.unwrap_or(false);
        Ok(SlotType { id, count, partitionable, amounts, knob: if size.is_some() { size_knob } else { count_knob } })
    }

    /// Parses a size such as `cpus=2, mem=25%, 1/4`, where an unnamed share applies to all unnamed resources.
    fn parse_amounts(&self, text: &str) -> Result<Vec<Option<i64>>, String> {
        let trim_around =
            |text: &str, separator| text.split(separator).map(str::trim).collect::<Vec<_>>().join(separator);
        let text = trim_around(&trim_around(text, "="), "/");
        let mut shares = vec![None; self.resources.len()];
        let mut default_share = "auto";
        for item in text.split([',', ' ', '\t', '\n']).filter(|item| !item.is_empty()) {
            match item.split_once('=') {
                Some((name, share)) if name.eq_ignore_ascii_case(gpus::RESOURCE_NAME) && !self.has_gpu_resource() => {
                    if let Some(count @ 1..) = parse_amount(share, 0)? {
                        return Err(format!("each slot needs {count} GPUs, and the machine has none"));
                    }
                }
                // Swap is not divided among slots.
                Some((name, share)) if is_swap(name) && self.find_resource_index(name).is_err() => {
                    parse_amount(share, 0)?;
                }
                Some((name, share)) => shares[self.find_resource_index(name)?] = Some(share),
                None if item.contains(['%', '/']) || item.eq_ignore_ascii_case("auto") => default_share = item,
                None => return Err(format!("`{item}` is neither a share, such as 1/4, nor an amount, such as cpus=2")),
            }
        }
        shares
            .iter()
            .zip(&self.total.0)
            .map(|(share, total)| parse_amount(share.unwrap_or(default_share), total.amount))
            .collect()
    }

    fn find_resource_index(&self, name: &str) -> Result<usize, String> {
        let exact = self.resources.iter().position(|resource| resource.name.as_str().eq_ignore_ascii_case(name));
        exact.map(Ok).unwrap_or_else(|| match name.to_ascii_lowercase().as_str() {
            "c" | "cpu" => Ok(0),
            "m" | "mem" | "r" | "ram" => Ok(1),
            "d" => Ok(2),
            _ => Err(format!("the machine has no resource `{name}`; MACHINE_RESOURCE_{name} would declare one")),
        })
    }

    fn create_slots<'a>(&mut self, types: &'a [SlotType]) -> Result<(), (&'a str, String)> {
        let even_shares = (0..self.resources.len()).map(|index| self.compute_even_share(types, index));
        let even_shares = even_shares.collect::<Result<Vec<_>, _>>()?;
        let mut remaining = self.total.clone();
        for slot_type in types {
            let amounts: Vec<i64> = slot_type
                .amounts
                .iter()
                .zip(&even_shares)
                .map(|(explicit, even_shares)| explicit.unwrap_or(*even_shares))
                .collect();
            if let Some(index) = amounts[..BUILT_IN_RESOURCE_COUNT].iter().position(|amount| *amount < 1) {
                let name = self.resources[index].name.as_str();
                let total = self.total.0[index].amount;
                return Err((&slot_type.knob, format!("these slots would get no {name}; the machine has {total}")));
            }
            if self.slots.len() as i64 + slot_type.count > MAX_SLOTS {
                return Err((&slot_type.knob, format!("a machine can have at most {MAX_SLOTS} slots")));
            }
            let create_slot = |_| SlotDefinition {
                type_id: slot_type.id,
                partitionable: slot_type.partitionable,
                inventory: remaining.allocate(&amounts),
            };
            self.slots.extend((0..slot_type.count).map(create_slot));
        }
        Ok(())
    }

    /// Returns the amount of resource `index` for each slot whose share is `auto`.
    fn compute_even_share<'a>(&self, types: &'a [SlotType], index: usize) -> Result<i64, (&'a str, String)> {
        let total = self.total.0[index].amount;
        let mut allocated = 0_i128;
        let mut auto_slot_count = 0;
        for slot_type in types {
            match slot_type.amounts[index] {
                Some(amount) => allocated += i128::from(amount) * i128::from(slot_type.count),
                None => auto_slot_count += slot_type.count,
            }
            if allocated > total.into() {
                let name = self.resources[index].name.as_str();
                return Err((
                    &slot_type.knob,
                    format!("the slots need {allocated} {name}, and the machine has {total}"),
                ));
            }
        }
        Ok((total - allocated as i64) / auto_slot_count.max(1))
    }
}

/// Returns `total` minus the MiB in `knob`. `total` and the result have `units_per_mib` units in a MiB.
fn subtract_reserved(config: &Config, knob: &str, total: i64, units_per_mib: i64) -> Result<i64, Error> {
    let reserved_mib: i64 = config.get_required(knob)?;
    let remainder = total - reserved_mib.saturating_mul(units_per_mib);
    if reserved_mib > 0 && remainder < 1 {
        let total_mib = total / units_per_mib;
        return Err(config.error(knob, format!("{reserved_mib} MiB leaves nothing of the machine's {total_mib} MiB")));
    }
    Ok(remainder)
}

fn is_swap(name: &str) -> bool {
    ["s", "swap", "v", "virtualmemory"].iter().any(|swap_name| name.eq_ignore_ascii_case(swap_name))
}

fn parse_amount(share: &str, total: i64) -> Result<Option<i64>, String> {
    if share.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let amount = match share.strip_suffix('%').map(|percent| (percent, "100")).or_else(|| share.split_once('/')) {
        Some((numerator, denominator)) => (numerator.parse::<f64>().ok().zip(denominator.parse::<f64>().ok()))
            .filter(|(numerator, denominator)| *denominator > 0.0 && (0.0..=*denominator).contains(numerator))
            .map(|(numerator, denominator)| (total as f64 * numerator / denominator) as i64),
        None => share.parse().ok().filter(|amount| *amount >= 0),
    };
    let forms = "an integer (MiB of memory, KiB of disk), a share such as 25% or 1/4, or auto";
    amount.map(Some).ok_or_else(|| format!("`{share}` is not {forms}"))
}

pub fn parse_custom_resource(name: &str, text: &str) -> Result<ResourceQuantity, String> {
    let upper = name.to_ascii_uppercase();
    if upper == "NAMES" || upper.starts_with("INVENTORY_") {
        return Err("is not supported; declare each resource as MACHINE_RESOURCE_<name>".to_owned());
    }
    if is_reserved(name) {
        return Err(format!("`{name}` cannot be the name of a resource"));
    }
    match i64::parse(text) {
        Ok(count) if count >= 0 => return Ok(ResourceQuantity::from_count(count)),
        _ if f64::parse(text).is_ok() => return Err(format!("`{text}` is not a count or a list of ids")),
        _ => {}
    }
    let mut ids: Vec<String> = text.split([',', ' ', '\t', '"']).filter(|id| !id.is_empty()).map(Into::into).collect();
    ids.sort();
    match ids.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(format!("the id `{}` is listed twice", pair[0])),
        None => Ok(ResourceQuantity::from_ids(ids)),
    }
}
