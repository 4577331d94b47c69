//! Discovers NVIDIA GPUs with `nvidia-smi`, and converts their properties to HTCondor's attributes.

use std::env;
use std::num::{NonZeroI64, NonZeroU16};

use anyhow::Result;
use kuntur_classad::{Ad, Value};
use kuntur_config::Config;

use super::tool::Tool;
use crate::state::gpus::{find_by_uuid_prefix, is_discovery_enabled};

/// `name` is last because it may contain a comma.
const PROPERTIES_QUERY: &str =
    "--query-gpu=uuid,pci.bus_id,driver_version,memory.total,ecc.mode.current,mig.mode.current,name";
/// A separate query, because older drivers reject any query that includes `compute_cap`.
const CAPABILITIES_QUERY: &str = "--query-gpu=uuid,compute_cap";
pub const CSV_FORMAT: &str = "--format=csv,noheader,nounits";
/// The length of `GPU-` and the first group of the UUID.
const SHORT_ID_LENGTH: usize = 12;

/// Returns the GPUs that the startd may use, or `None` if there is no driver.
pub async fn discover_gpus(config: &Config) -> Result<Option<Vec<Ad>>> {
    let is_enabled = is_discovery_enabled(config.get_text("MACHINE_RESOURCE_GPUs").as_deref());
    let Some(smi) = Tool::from_knob(config, "NVIDIA_SMI")?.filter(|_| is_enabled) else { return Ok(None) };
    let (properties, capabilities, listing, summary, details) = tokio::join!(
        smi.run(&[PROPERTIES_QUERY, CSV_FORMAT]),
        smi.run(&[CAPABILITIES_QUERY, CSV_FORMAT]),
        smi.run(&["-L"]),
        smi.run(&[]),
        smi.run(&["-q"])
    );
    let properties = properties.inspect_err(|error| tracing::warn!("GPU discovery failed: {error:#}"));
    let [properties, capabilities, listing, summary, details] =
        [properties, capabilities, listing, summary, details].map(Result::unwrap_or_default);
    let cards = properties.lines().filter_map(|line| parse_card(line, &capabilities, &listing, &summary, &details));
    let cards: Vec<Vec<Ad>> = cards.collect();
    let mut gpus = select_allocated_gpus(&cards);
    shorten_ids(&mut gpus, &cards.concat());
    Ok(Some(gpus))
}

/// Parses one line of the properties query. Returns the card or, in MIG mode, its instances.
fn parse_card(line: &str, capabilities: &str, listing: &str, summary: &str, details: &str) -> Option<Vec<Ad>> {
    // An unavailable value is in brackets, such as `[N/A]` or `[Insufficient Permissions]`.
    let fields = line.splitn(7, ',').map(str::trim).map(|field| Some(field).filter(|field| !field.starts_with('[')));
    let [uuid, bus, driver, memory, ecc, mig, name] = fields.collect::<Vec<_>>().try_into().ok()?;
    let Some(uuid) = uuid.filter(|uuid| uuid.starts_with("GPU-")) else { return Some(Vec::new()) };
    let capability =
        capabilities.lines().find_map(|line| line.strip_prefix(uuid)?.strip_prefix(',')?.trim().parse().ok());
    let cuda = parse_cuda_version(summary);
    let properties: [(&str, Option<Value>); 9] = [
        ("DeviceName", name.map(Value::from)),
        ("DevicePciBusId", bus.map(|bus| bus[bus.len().saturating_sub("0000:00:00.0".len())..].into())),
        ("DeviceMinor", find_minor_number(details, uuid).map(Value::Int)),
        ("Capability", capability.map(Value::Real)),
        ("GlobalMemoryMb", memory.and_then(|memory| memory.parse().ok()).map(Value::Int)),
        ("ECCEnabled", Some((ecc == Some("Enabled")).into())),
        ("NvidiaDriver", driver.map(Value::from)),
        ("DriverVersion", cuda.and_then(|(major, minor)| format!("{major}.{minor}").parse().ok()).map(Value::Real)),
        ("MaxSupportedVersion", cuda.map(|(major, minor)| (major * 1000 + minor * 10).into())),
    ];
    let card: Ad = properties.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    if mig != Some("Enabled") {
        return Some(vec![with_uuid(card, uuid)]);
    }
    let following_lines = listing.lines().skip_while(|line| !line.contains(uuid)).skip(1);
    Some(following_lines.map_while(|line| parse_mig_instance(&card, line)).collect())
}

/// Parses `  MIG 1g.5gb  Device  0: (UUID: MIG-...)`. The memory size is available only from the profile name.
fn parse_mig_instance(card: &Ad, line: &str) -> Option<Ad> {
    let profile = line.trim().strip_prefix("MIG ")?.split_whitespace().next()?;
    let uuid = line.split_once("(UUID: ")?.1.trim_end().strip_suffix(')').filter(|uuid| uuid.starts_with("MIG-"))?;
    let name = format!("{} MIG {profile}", card.string("DeviceName").unwrap_or_default());
    let mut instance = with_uuid(card.clone(), uuid).with("DeviceName", name);
    instance.remove("GlobalMemoryMb");
    instance.extend(estimate_memory_mib(profile).map(|mib| ("GlobalMemoryMb", mib)));
    Some(instance)
}

/// `1c.3g.20gb` has one of the three slices of a GPU instance whose 20 GB all its compute instances share, and is given
/// that fraction.
fn estimate_memory_mib(profile: &str) -> Option<i64> {
    let find_count = |unit| {
        profile
            .split(['.', '+', '-'])
            .find_map(|part| part.strip_suffix(unit)?.parse::<NonZeroU16>().ok())
            .map(NonZeroI64::from)
    };
    let mib = (find_count("gb")?.get() * 1_000_000_000) >> 20;
    Some(find_count("c").zip(find_count("g")).map_or(mib, |(slices, all_slices)| mib * slices.get() / all_slices.get()))
}

/// Returns the N of the card's `/dev/nvidiaN`, which `nvidia-smi -q` lists a few lines below its UUID.
fn find_minor_number(details: &str, uuid: &str) -> Option<i64> {
    let (_, rest) = details.split_once(uuid)?.1.split_once("Minor Number")?;
    rest.lines().next()?.trim_start_matches([' ', ':']).trim_end().parse().ok()
}

/// Inside a Slurm job, `nvidia-smi` may also list other jobs' cards, and no variable is set if none was allocated.
fn select_allocated_gpus(cards: &[Vec<Ad>]) -> Vec<Ad> {
    if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
        return select_visible_gpus(cards, &list);
    }
    if env::var_os("SLURM_JOB_ID").is_none() {
        return cards.concat();
    }
    match env::var("SLURM_STEP_GPUS").or_else(|_| env::var("SLURM_JOB_GPUS")) {
        // The indices count all the node's cards, also where a cgroup has hidden the others.
        Ok(list) if list.split(',').count() == cards.len() => cards.concat(),
        Ok(list) => select_visible_gpus(cards, &list),
        Err(_) => Vec::new(),
    }
}

fn with_uuid(gpu: Ad, uuid: &str) -> Ad {
    gpu.with("Id", uuid).with("DeviceUuid", &uuid["GPU-".len()..])
}

/// Returns the highest CUDA version that the driver supports, from the header of `summary`.
fn parse_cuda_version(summary: &str) -> Option<(i64, i64)> {
    let (_, rest) = ["CUDA Version:", "CUDA UMD Version:"].iter().find_map(|label| summary.split_once(label))?;
    let mut numbers = rest.split_whitespace().next()?.split('.').map(|part| part.parse::<u16>().ok().map(i64::from));
    numbers.next()?.zip(numbers.next()?)
}

/// Applies a `CUDA_VISIBLE_DEVICES` list. As in CUDA, the list ends at the first invalid or duplicate entry.
fn select_visible_gpus(cards: &[Vec<Ad>], list: &str) -> Vec<Ad> {
    let all_gpus = cards.concat();
    let mut gpus = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let by_index = entry.parse().ok().and_then(|index: usize| cards.get(index).cloned());
        match by_index.or_else(|| Some(vec![find_by_uuid_prefix(&all_gpus, entry)?.clone()])) {
            Some(found) if !found.iter().any(|gpu| gpus.contains(gpu)) => gpus.extend(found),
            _ => break,
        }
    }
    gpus
}

/// Shortens each card's `Id` to a UUID prefix if that prefix is unique. CUDA accepts such prefixes.
fn shorten_ids(gpus: &mut [Ad], all_gpus: &[Ad]) {
    for gpu in gpus {
        let id = gpu.string("Id").unwrap_or_default();
        let short_id = id
            .get(..SHORT_ID_LENGTH)
            .filter(|short_id| short_id.starts_with("GPU-") && find_by_uuid_prefix(all_gpus, short_id).is_some());
        gpu.extend(short_id.map(|short_id| ("Id", short_id)));
    }
}
