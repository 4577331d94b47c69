//! Checks that at least one machine accepts jobs.

use std::collections::BTreeMap;

use kuntur_classad::{Ad, Context};
use kuntur_client::{Client, PoolDir};
use kuntur_model::{Clock, attr};
use kuntur_protocol::api::SlotsQuery;

use super::daemons::diagnose_call_error;
use super::{CheckFailure, CheckResult};

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SlotCondition {
    Busy,
    Free,
    Drained,
    Faulty,
    RejectingJobs,
    InOwnerState,
    Absent,
}

impl SlotCondition {
    fn from_ad(slot: &Ad, now: i64) -> SlotCondition {
        let start = || Context::new(slot).at(now).evaluate_alone(slot.get("Start")?);
        match slot.string(&*attr::STATE).as_deref() {
            Some("Absent") => SlotCondition::Absent,
            _ if slot.holds("HasMachineFault") => SlotCondition::Faulty,
            _ if slot.holds("Draining") => SlotCondition::Drained,
            Some("Claimed" | "Preempting") => SlotCondition::Busy,
            Some("Owner") => SlotCondition::InOwnerState,
            _ if start().is_some_and(|start| !start.holds()) => SlotCondition::RejectingJobs,
            _ => SlotCondition::Free,
        }
    }

    fn describe(self) -> &'static str {
        match self {
            SlotCondition::Busy => "running jobs",
            SlotCondition::Free => "free",
            SlotCondition::Drained => "drained or draining",
            SlotCondition::Faulty => "disabled by a machine fault",
            SlotCondition::RejectingJobs => "rejecting every job by START",
            SlotCondition::InOwnerState => "in the owner's use",
            SlotCondition::Absent => "disconnected",
        }
    }

    /// Returns `None` if a slot in this condition accepts jobs.
    fn suggest_fix(self, slot: &str) -> Option<String> {
        let suggest_knob_change = |knob| format!("change {knob} on the machine of {slot}, and run `kuntur reconfig`");
        Some(match self {
            SlotCondition::Busy | SlotCondition::Free => return None,
            SlotCondition::Drained => format!("run `kuntur drain -cancel {slot}`"),
            SlotCondition::Faulty => format!("repair the machine of {slot}; `kuntur why {slot}` names the fault"),
            SlotCondition::RejectingJobs => {
                format!("{}; `kuntur why {slot}` shows which clause fails", suggest_knob_change("START"))
            }
            SlotCondition::InOwnerState => {
                format!("wait for the owner to leave, or {}", suggest_knob_change("IS_OWNER"))
            }
            SlotCondition::Absent => format!("run `kuntur startd` on the machine of {slot}, or repair its network"),
        })
    }
}

/// Also sets `is_busy` to whether any slot is running a job.
pub async fn check_machines(
    dir: &PoolDir,
    client: &Client,
    is_busy: &mut bool,
    notes: &mut Vec<CheckFailure>,
) -> CheckResult {
    let attributes = Some(["Name", "State", "Draining", "HasMachineFault", "Start"].into_iter().collect());
    // For each condition: the slot count and the first slot's name.
    let mut slots_by_condition = BTreeMap::<SlotCondition, (usize, String)>::new();
    let now = Clock::unix();
    let add_slot = |slot: Ad| {
        let new_entry = || (0, slot.string(&*attr::NAME).unwrap_or_default());
        slots_by_condition.entry(SlotCondition::from_ad(&slot, now)).or_insert_with(new_entry).0 += 1;
    };
    let result = client.for_each_ad(&SlotsQuery { attributes, ..SlotsQuery::default() }, add_slot).await;
    result.map_err(|error| diagnose_call_error(dir, None, error))?;

    let Some((best, (_, slot))) = slots_by_condition.first_key_value() else {
        let fix = if dir.is_shared() {
            "run `kuntur invite machine` on the manager, and run its output on a worker"
        } else {
            "run `kuntur startd`"
        };
        return Err(CheckFailure::new("no machine is in the pool", fix));
    };
    *is_busy = *best == SlotCondition::Busy;
    let format_count = |condition: &SlotCondition, count| format!("{count} slot(s) {}", condition.describe());
    let counts = slots_by_condition
        .iter()
        .map(|(condition, (count, _))| format_count(condition, *count))
        .collect::<Vec<_>>()
        .join(", ");
    if let Some(fix) = best.suggest_fix(slot) {
        return Err(CheckFailure::new(format!("no machine accepts jobs: {counts}"), fix));
    }
    for (condition, (count, slot)) in
        slots_by_condition.iter().filter(|(condition, _)| **condition != SlotCondition::InOwnerState)
    {
        notes.extend(condition.suggest_fix(slot).map(|fix| CheckFailure::new(format_count(condition, *count), fix)));
    }
    Ok(counts)
}
