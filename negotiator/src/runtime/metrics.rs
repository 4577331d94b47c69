//! Prometheus metrics, computed from the ads that queries return.

use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_model::{SLOT_STATES, attr, get_slot_state};
use kuntur_protocol::ApiError;
use kuntur_server::metrics::Metrics;

use super::event_loop::EventLoop;
use super::event_sender::EventSender;
use super::routes::PAGE_SIZE;

/// A gauge's name, its source attribute and its help text.
type GaugeSpec = (&'static str, &'static str, &'static str);

const SUBMITTER_GAUGES: &[GaugeSpec] = &[
    ("submitter_usage", "WeightedResourcesUsed", "The slot weight that the submitter holds."),
    ("submitter_due_share", "DueShare", "The slot weight that fair share gives the submitter."),
    ("submitter_idle_jobs", "IdleJobs", "The submitter's jobs that wait for a match."),
    ("submitter_priority", "Priority", "Effective user priority; lower is better."),
    ("submitter_priority_factor", "PriorityFactor", "What real priority is multiplied by; lower is better."),
];
const GROUP_GAUGES: &[GaugeSpec] = &[
    ("group_usage", "WeightedResourcesUsed", "The slot weight that the group and its subgroups hold."),
    ("group_due_share", "DueShare", "The slot weight that fair share gives the group."),
    ("group_idle_jobs", "IdleJobs", "The group's jobs that wait for a match."),
    ("group_quota", "EffectiveQuota", "The group's quota, in slot weight."),
];
const LIMIT_GAUGES: &[GaugeSpec] = &[
    ("limit_usage", "InUse", "The units of the concurrency limit that jobs hold."),
    ("limit_size", "Limit", "The units that the concurrency limit has."),
];

/// The name and help text of each gauge, in the order of [`get_slot_totals`].
const SLOT_GAUGES: [(&str, &str); 4] = [
    ("slots", "Slots, by state."),
    ("cores", "Cores, by the state of their slot."),
    ("memory_bytes", "Memory, by the state of its slot."),
    ("gpus", "GPUs, by the state of their slot."),
];
type SlotTotals = [f64; SLOT_GAUGES.len()];

pub async fn collect_metrics(sender: EventSender) -> Result<Metrics, ApiError> {
    let mut metrics = sender.clone().call(|event_loop| Ok(collect_pool_metrics(event_loop))).await?;
    let by_state = sum_slots(sender).await?;
    for (index, (name, help)) in SLOT_GAUGES.into_iter().enumerate() {
        let mut family = metrics.gauge(name, help);
        for (state, sums) in &by_state {
            family.add(&[("state", state)], sums[index]);
        }
    }
    Ok(metrics)
}

fn collect_pool_metrics(event_loop: &mut EventLoop) -> Metrics {
    let mut metrics = Metrics::default();
    let negotiator = &mut event_loop.negotiator;
    let now = event_loop.clock.now();
    let accounts = negotiator.list_accounts(None, now);
    add_gauges(&mut metrics, "submitter", SUBMITTER_GAUGES, &accounts);
    let mut limited =
        metrics.gauge("submitter_share_limited", "1 while this cause keeps the submitter from its fair share.");
    for (submitter, cause) in accounts.iter().filter_map(|ad| ad.string(&*attr::NAME).zip(ad.string("ShareLimitedBy")))
    {
        limited.add(&[("submitter", &submitter), ("cause", &cause)], 1.0);
    }
    add_gauges(&mut metrics, "group", GROUP_GAUGES, &negotiator.list_groups(now));
    add_gauges(&mut metrics, "limit", LIMIT_GAUGES, &negotiator.list_limits());
    metrics.gauge("machines", "Connected startds.").add(&[], negotiator.count_startds() as f64);
    metrics.gauge("schedds", "Connected schedds.").add(&[], negotiator.schedd_addresses().count() as f64);

    let stats = negotiator.stats();
    metrics.counter("matches_total", "Matches sent to machines.").add(&[], stats.match_count as f64);
    let mut victims = metrics.counter("preemptions_total", "Preempted jobs, by preemption reason.");
    victims.add(&[("ground", "machine_rank")], stats.rank_preemption_count as f64);
    victims.add(&[("ground", "user_priority")], stats.priority_preemption_count as f64);
    metrics.histogram("cycle_duration_seconds", "How long cycles took.", &event_loop.cycle_times);
    metrics
}

fn add_gauges(metrics: &mut Metrics, label: &str, specs: &[GaugeSpec], ads: &[Ad]) {
    for (name, attribute, help) in specs {
        let mut family = metrics.gauge(name, help);
        for (owner, value) in ads.iter().filter_map(|ad| ad.string(&*attr::NAME).zip(ad.number(*attribute))) {
            family.add(&[(label, &owner)], value);
        }
    }
}

/// Sums the slots by state, one page at a time so that cycles are not blocked.
async fn sum_slots(sender: EventSender) -> Result<BTreeMap<&'static str, SlotTotals>, ApiError> {
    // Every state is reported, so that its series drops to zero instead of disappearing.
    let mut by_state = BTreeMap::from(SLOT_STATES.map(|state| (state, SlotTotals::default())));
    let mut after = Some(String::new());
    while let Some(slot) = after {
        let page =
            sender.clone().call(move |event_loop| Ok(event_loop.negotiator.list_slots(&[], &slot, PAGE_SIZE))).await?;
        for (_, slot) in &page {
            let sums = by_state.entry(get_slot_state(slot)).or_default();
            for (sum, value) in sums.iter_mut().zip(get_slot_totals(slot)) {
                *sum += value;
            }
        }
        after = page.get(PAGE_SIZE - 1).map(|(slot, _)| slot.clone());
    }
    Ok(by_state)
}

fn get_slot_totals(slot: &Ad) -> SlotTotals {
    let [cores, memory_mib, gpus] = ["Cpus", "Memory", "GPUs"].map(|name| slot.number(name).unwrap_or(0.0));
    [1.0, cores, memory_mib * f64::from(1 << 20), gpus]
}
