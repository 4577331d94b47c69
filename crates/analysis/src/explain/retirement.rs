//! Explains until when preempted jobs may keep running.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use kuntur_classad::{Ad, Context};
use kuntur_model::format::format_count;
use kuntur_model::{JobId, attr};
use serde_json::json;

use super::{Finding, get_name};

/// Describes the jobs among `victims`, the ads of `VictimsQuery`, that `job` waits for.
pub fn describe_wait(job: &Ad, victims: &[Ad], now: i64) -> Option<Finding> {
    let id = JobId::from_ad(job)?.to_string();
    let schedd = crate::snapshot::get_schedd_name(job);
    let is_own_victim = |slot: &&Ad| {
        slot.value("PreemptingJobId").as_str() == Some(&id) && slot.string("PreemptingScheddName") == schedd
    };
    let victims: Vec<_> = victims.iter().filter(is_own_victim).collect();
    let (end_time, last_slot) =
        victims.iter().filter_map(|slot| Some((get_end_time(slot, now)?, get_name(slot)))).max()?;
    let text = format!(
        "It waits for {} to end. The retirement time on {last_slot} lasts until {}.",
        format_count(victims.len(), "preempted job"),
        format_end_time(end_time, now)
    );
    Some(Finding::new("retirement", text, json!({ "slot": last_slot, "until": end_time })))
}

/// Describes the retirement of the job in `slot`, if it is retiring.
pub fn describe_retirement(slot: &Ad, now: i64) -> Option<Finding> {
    let end_time = get_end_time(slot, now)?;
    let name = get_name(slot);
    let text = format!("The job on {name} is retiring, and may run until {}.", format_end_time(end_time, now));
    Some(Finding::new("retirement", text, json!({ "slot": name, "until": end_time })))
}

fn get_end_time(slot: &Ad, now: i64) -> Option<i64> {
    let remaining_seconds = Context::new(slot).at(now).attribute("RetirementTimeRemaining").as_number()?;
    (slot.value(&*attr::ACTIVITY).as_str() == Some("Retiring")).then(|| now.saturating_add(remaining_seconds as i64))
}

fn format_end_time(end_time: i64, now: i64) -> String {
    let minutes = end_time.saturating_sub(now).unsigned_abs().div_ceil(60);
    match Timestamp::from_second(end_time) {
        Ok(time) => format!("{} (in {minutes} min)", time.to_zoned_datetime(TimeZone::system()).strftime("%F %T %Z")),
        Err(_) => "it exits".into(),
    }
}
