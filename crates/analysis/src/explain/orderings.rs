//! Machine Rank, Job Rank, user priority and job priority, for one job on one slot.

use kuntur_classad::{Ad, Value};
use kuntur_model::attr;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Ordering {
    pub name: &'static str,
    /// `None` if the slot or the account is unknown.
    pub value: Option<f64>,
    /// `higher` or `lower`.
    pub better: &'static str,
    #[serde(rename = "meaning")]
    pub description: String,
}

/// The Machine Rank and the Job Rank of a job on a slot.
pub struct Ranks {
    pub slot: String,
    pub machine_rank: f64,
    pub job_rank: f64,
}

/// Converts `value` to a rank. NaN and non-numeric values rank as zero.
pub fn to_rank(value: &Value) -> f64 {
    value.as_number().filter(|rank| !rank.is_nan()).unwrap_or(0.0)
}

pub fn build_orderings(job: &Ad, ranks: Option<&Ranks>, submitter: &str, account: Option<&Ad>) -> Vec<Ordering> {
    let slot = ranks.map_or("a machine", |ranks| &ranks.slot);
    let user_priority = account.and_then(|account| account.number("Priority"));
    let job_priority = job.number(&*attr::JOB_PRIO);
    let rows = [
        ("Machine Rank", ranks.map(|ranks| ranks.machine_rank), "higher", format!("how much {slot} prefers the job")),
        ("Job Rank", ranks.map(|ranks| ranks.job_rank), "higher", format!("how much the job prefers {slot}")),
        ("User priority", user_priority, "lower", format!("sets the share of {submitter}")),
        ("Job priority", job_priority.or(Some(0.0)), "higher", "orders that submitter's own jobs".into()),
    ];
    rows.into_iter().map(|(name, value, better, description)| Ordering { name, value, better, description }).collect()
}
