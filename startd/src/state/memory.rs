//! Enforces memory limits from measurements.

use kuntur_classad::{Ad, Context};
use kuntur_model::{Now, attr};
use kuntur_protocol::messages::RunOutcome;

use super::Startd;
use super::run::KillPolicy;
use crate::limits::build_memory_hold;

/// Returns a hold if `MemoryUsage` exceeds `Memory` in the slot, which is MY in `context`.
pub fn check_memory_limit(context: Context, job: &Ad) -> Option<RunOutcome> {
    let [used, limit] = ["MemoryUsage", attr::MEMORY.as_str()].map(|name| context.attribute(name).as_int());
    let (used, limit) = used.zip(limit).filter(|(used, limit)| used > limit)?;
    let requested = job.int(&*attr::REQUEST_MEMORY).unwrap_or(limit);
    let rounded = if requested == limit { String::new() } else { format!(" and its slot has {limit} MiB") };
    let cause = format!("the job used {used} MiB of memory, but it requested {requested} MiB{rounded}");
    Some(build_memory_hold(&cause, used as u64))
}

impl Startd {
    pub(super) fn enforce_memory_limits(&mut self, now: Now) {
        let limited_claims = self
            .claims
            .find_ids(|claim| claim.run().is_some() && self.policy.enforcement.limits_job_memory(&claim.job));
        self.monitors_memory = self.claims.iter().any(|claim| claim.run().is_some());
        for id in limited_claims {
            let claim = &self.claims[id];
            let is_evicting = claim.run().is_some_and(|run| run.eviction.is_some());
            if let Some(hold) =
                check_memory_limit(self.slots[claim.slot()].get_job_context(&claim.job, now), &claim.job)
                    .filter(|_| !is_evicting)
            {
                self.evict(id, hold, KillPolicy::IMMEDIATE, now);
            }
        }
    }
}
