//! Gangs: parallel universe jobs, whose members are scheduled all-or-nothing.

use std::str::FromStr;

use kuntur_classad::{Ad, Expr, Name, Value};
use serde::{Deserialize, Serialize};

use crate::{ClaimId, JobAdError, attr};

pub const PARALLEL_UNIVERSE: i64 = 11;

/// A gang's size and layout. Each member has the job's resource requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gang {
    /// The gang starts with as many members as free resources allow, up to `max_size`, and preempts only to reach
    /// `min_size`.
    pub min_size: u32,
    pub max_size: u32,
    pub allocation_rule: AllocationRule,
    /// Whether the gang has been restarted, which restricts the jobs that it may preempt.
    pub has_restarted: bool,
}

/// How a gang's members are distributed over hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AllocationRule {
    #[default]
    FillUp,
    RoundRobin,
    OneHost,
    PerHost(u32),
}

/// A claim's position among the claims that one cycle matched to a gang.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GangPosition {
    /// The first of those claims, which identifies the group.
    #[serde(rename = "first")]
    pub first_claim: ClaimId,
    /// Zero-based.
    #[serde(rename = "place")]
    pub index: u32,
    #[serde(rename = "of")]
    pub member_count: u32,
}

impl Gang {
    pub const MAX_MEMBERS: u32 = 10_000;

    pub fn is_gang_job(job: &Ad) -> bool {
        job.get(&*attr::JOB_UNIVERSE).and_then(Expr::as_literal) == Some(&PARALLEL_UNIVERSE.into())
    }

    /// Returns `None` if `job` is not in the parallel universe.
    pub fn from_ad(job: &Ad) -> Result<Option<Gang>, JobAdError> {
        if !Gang::is_gang_job(job) {
            return Ok(None);
        }
        let evaluate = |name: &Name| attr::evaluate_without_target(job, name).unwrap_or(Value::Error);
        let get_size = |name: &Name| {
            let count = evaluate(name).as_int().and_then(|count| u32::try_from(count).ok());
            let count = count.filter(|count| (1..=Gang::MAX_MEMBERS).contains(count));
            count.ok_or_else(|| JobAdError::InvalidGangSize(name.clone()))
        };
        let min_size = get_size(&attr::MIN_HOSTS)?;
        let max_size = get_size(&attr::MAX_HOSTS)?;
        let rule = job.contains(&*attr::ALLOCATION_RULE).then(|| evaluate(&attr::ALLOCATION_RULE));
        let rule = rule.map(|rule| rule.as_str().map_or_else(|| rule.to_string(), str::to_owned).parse());
        let has_restarted = evaluate(&attr::GANG_RESTARTS).as_int().is_some_and(|restarts| restarts > 0);
        match rule.transpose()?.unwrap_or_default() {
            _ if min_size > max_size => Err(JobAdError::MinSizeExceedsMax { min_size, max_size }),
            AllocationRule::PerHost(members_per_host) if min_size.next_multiple_of(members_per_host) > max_size => {
                Err(JobAdError::IndivisibleGangSize { min_size, max_size, members_per_host })
            }
            allocation_rule => Ok(Some(Gang { min_size, max_size, allocation_rule, has_restarted })),
        }
    }
}

impl FromStr for AllocationRule {
    type Err = JobAdError;

    /// Also accepts Grid Engine's spellings, such as `$pe_slots`.
    fn from_str(text: &str) -> Result<AllocationRule, JobAdError> {
        match &*text.trim_start_matches('$').to_ascii_lowercase() {
            "fill_up" => Ok(AllocationRule::FillUp),
            "round_robin" => Ok(AllocationRule::RoundRobin),
            "one_host" | "pe_slots" => Ok(AllocationRule::OneHost),
            number => match number.parse() {
                Ok(members_per_host @ 1..=Gang::MAX_MEMBERS) => Ok(AllocationRule::PerHost(members_per_host)),
                _ => Err(JobAdError::UnknownAllocationRule(text.into())),
            },
        }
    }
}
