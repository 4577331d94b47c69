//! The attributes that record the slots of a job's runs, and the slot time that those have used.

use std::time::Duration;

use anyhow::Result;
use kuntur_classad::{Ad, Context, Expr, Meter, Name, Value};
use kuntur_config::Config;
use kuntur_config::macros::split_list;
use kuntur_model::attr::{self, MAX_JOB_MACHINE_ATTRS, MAX_MACHINE_ATTRS_HISTORY};
use kuntur_model::{Now, Resource, Resources};

use super::transitions::get_duration;
use crate::state::claims::local::is_local_claim;
use crate::state::policy::periodic::INLINE_STEP_BUDGET;
use crate::store::ClaimRecord;

/// A longer name is ignored and a longer value is recorded as `error`, which bounds the growth of a job ad.
const MAX_NAME_BYTES: usize = 64;
const MAX_VALUE_BYTES: usize = 256;

/// The slot attributes that the pool records in every job.
pub struct MachineAttributes {
    attributes: Vec<MachineAttribute>,
    history_length: i64,
}

struct MachineAttribute {
    slot_name: Name,
    /// The job attribute for the latest run.
    job_name: Name,
}

impl MachineAttributes {
    pub fn new(config: &Config) -> Result<MachineAttributes> {
        Ok(MachineAttributes {
            attributes: config.get_list("SYSTEM_JOB_MACHINE_ATTRS").iter().map(|name| name.as_str().into()).collect(),
            history_length: config.get_required("SYSTEM_JOB_MACHINE_ATTRS_HISTORY_LENGTH")?,
        })
    }

    /// Records the slot of a run that has started. Before that, the new values would change the job's requests while
    /// its machine still checks them.
    pub fn record_slot(&self, job: &mut Ad, record: &ClaimRecord, now: Now) {
        if is_local_claim(record.ticket.claim) {
            return;
        }
        set_provisioned_amounts(job, record, &Resources::from_ad(&record.offered_slot));
        let job_history_length = job.int(&*attr::JOB_MACHINE_ATTRS_HISTORY_LENGTH).unwrap_or(0);
        let history_length = self.history_length.max(job_history_length).min(MAX_MACHINE_ATTRS_HISTORY);
        let job_attributes = self.list_job_attributes(job);
        let slot = record.build_slot_ad();
        let meter = Meter::new(INLINE_STEP_BUDGET);
        for attribute in self.attributes.iter().chain(&job_attributes).filter(|_| history_length > 0) {
            let value = Context::new(&slot).target(job).at(now.unix()).metered(&meter).attribute(&attribute.slot_name);
            attribute.push_value(job, value, history_length);
        }
    }

    /// Returns the distinct attributes in the job's `JobMachineAttrs` that the pool does not record.
    fn list_job_attributes(&self, job: &Ad) -> Vec<MachineAttribute> {
        let list = job.string(&*attr::JOB_MACHINE_ATTRS).unwrap_or_default();
        let mut attributes = Vec::new();
        for name in split_list(&list).filter(|name| name.len() <= MAX_NAME_BYTES).take(MAX_JOB_MACHINE_ATTRS) {
            if self.attributes.iter().chain(&attributes).all(|known| known.slot_name != name) {
                attributes.push(name.into());
            }
        }
        attributes
    }
}

impl From<&str> for MachineAttribute {
    fn from(name: &str) -> MachineAttribute {
        MachineAttribute { slot_name: name.into(), job_name: format!("MachineAttr{name}0").into() }
    }
}

impl MachineAttribute {
    /// Stores `value` at index 0, and moves the values of earlier runs to the next index.
    fn push_value(&self, job: &mut Ad, value: Value, history_length: i64) {
        let get_name = |index: i64| Name::from(format!("MachineAttr{}{index}", self.slot_name));
        for index in (1..history_length).rev() {
            if let Some(previous) = job.get(&get_name(index - 1)).cloned() {
                job.set(get_name(index), previous);
            }
        }
        let is_storable = matches!(value, Value::Int(_) | Value::Real(_)) || value.to_string().len() <= MAX_VALUE_BYTES;
        job.set(&self.job_name, if is_storable { value } else { Value::Error });
    }
}

/// Adds the `<Resource>Provisioned` attributes to the copy of a job that is sent to its machine. A request that is a
/// formula is first replaced by its value, because it may read them.
pub fn add_allocation(job: &mut Ad, record: &ClaimRecord) {
    let resources = Resources::from_ad(&record.offered_slot);
    for Resource { request, .. } in resources.iter() {
        if job.get(request).is_some_and(|expr| expr.as_literal().is_none()) {
            let meter = Meter::new(INLINE_STEP_BUDGET);
            let amount = Context::new(job).target(&record.offered_slot).metered(&meter).attribute(request);
            job.extend(amount.as_number().map(|_| (request, Expr::from(amount))));
        }
    }
    set_provisioned_amounts(job, record, &resources);
}

fn set_provisioned_amounts(job: &mut Ad, record: &ClaimRecord, resources: &[Resource]) {
    for Resource { name, provisioned, .. } in resources {
        job.set(provisioned, record.get_resource_amount(name));
    }
}

/// Adds a run that has ended to the job's slot time.
pub fn record_slot_time(job: &mut Ad, record: &ClaimRecord, wall_time: Duration) {
    let total = job.number(&*attr::CUMULATIVE_SLOT_TIME).unwrap_or(0.0) + get_slot_time(job, record, wall_time);
    job.set(&*attr::CUMULATIVE_SLOT_TIME, total);
    job.set(&*attr::LAST_REMOTE_WALL_CLOCK_TIME, wall_time.as_secs_f64());
}

/// Records the last run as the one that completed the job.
pub fn commit_last_run(job: &mut Ad, record: &ClaimRecord) {
    let wall_time = get_duration(job, &attr::LAST_REMOTE_WALL_CLOCK_TIME);
    job.set(&*attr::COMMITTED_TIME, wall_time.as_secs_f64().round() as i64);
    job.set(&*attr::COMMITTED_SLOT_TIME, get_slot_time(job, record, wall_time));
    if let Some(seconds) = job.remove(&*attr::UNCOMMITTED_SUSPENSION_TIME) {
        job.set(&*attr::COMMITTED_SUSPENSION_TIME, seconds);
    }
}

/// Returns `wall_time` in seconds, times the weight of the run's slots. A local job has no slot.
fn get_slot_time(job: &Ad, record: &ClaimRecord, wall_time: Duration) -> f64 {
    if is_local_claim(record.ticket.claim) {
        return 0.0;
    }
    let evaluate_weight = || attr::evaluate_without_target(&record.build_slot_ad(), &attr::SLOT_WEIGHT)?.as_number();
    let weight = job.number(&*attr::MACHINE_ATTR_SLOT_WEIGHT).or_else(evaluate_weight);
    let member_count = job.number(&*attr::GANG_SIZE).unwrap_or(1.0);
    wall_time.as_secs_f64() * weight.filter(|weight| weight.is_finite()).unwrap_or(1.0) * member_count
}
