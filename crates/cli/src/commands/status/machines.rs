//! `status -startd`, whose ads are built in the client from the slots.

use std::collections::BTreeMap;

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_model::attr;
use kuntur_protocol::api::SlotsQuery;

pub const COLUMNS: &str = "Name
    Arch AS Platform PRINTAS PLATFORM
    KunturVersion AS Version
    int(TotalCpus) AS Cpus RIGHT
    TotalMemory AS Memory RIGHT PRINTAS READABLE_MB
    int(TotalGPUs ?: 0) AS GPUs RIGHT
    DaemonStartTime AS Uptime RIGHT PRINTAS ELAPSED_TIME";

/// The prefixes of the attributes that describe one slot or its job, and not the whole machine.
const SLOT_PREFIXES: &str = "Activity Assigned Child CondorLoadAvg Cpus CurrentRank Disk EnteredCurrent GPUs Job \
    LoadAvg Memory NumDynamicSlots Partitionable Preempting Remote Requirements Slot State TotalSlotCpus TotalSlotDisk \
    TotalSlotGPUs TotalSlotMemory WithinResourceLimits";
const RESOURCES: [&str; 4] = ["Cpus", "Memory", "Disk", "GPUs"];

/// Returns an ad for each startd that has one of the slots or machines in `names`, or for all if it is empty.
pub async fn build_startd_ads(client: &Client, names: &[String]) -> Result<Vec<Ad>> {
    let mut ads = BTreeMap::<String, Ad>::new();
    let names = names.iter().map(|name| get_startd_name(name).to_owned()).chain(names.iter().cloned()).collect();
    let add_slot = |slot: Ad| {
        let name = get_startd_name(&slot.string(&*attr::NAME).unwrap_or_default()).to_owned();
        let ad = ads.entry(name).or_insert_with_key(|name| create_startd_ad(name, &slot));
        let is_in_use = slot.contains(&*attr::REMOTE_USER);
        for resource in RESOURCES {
            let total_name = format!("TotalInUse{resource}");
            let amount = slot.int(resource).filter(|_| is_in_use).unwrap_or(0);
            ad.set(total_name.as_str(), ad.int(total_name.as_str()).unwrap_or(0).saturating_add(amount));
        }
    };
    client.for_each_ad(&SlotsQuery { names, ..SlotsQuery::default() }, add_slot).await?;
    Ok(ads.into_values().collect())
}

fn get_startd_name(slot_name: &str) -> &str {
    slot_name.split_once('@').map_or(slot_name, |(_, startd)| startd)
}

fn create_startd_ad(name: &str, slot: &Ad) -> Ad {
    let is_of_slot = |name: &str| SLOT_PREFIXES.split_whitespace().any(|prefix| name.starts_with(prefix));
    let attributes = slot.iter().filter(|(name, _)| !is_of_slot(name.as_str()));
    let mut ad: Ad = attributes.map(|(name, expr)| (name, expr.clone())).collect();
    ad.remove(&*attr::DYNAMIC_SLOT);
    ad.with("MyType", "StartD").with(&*attr::NAME, name)
}
