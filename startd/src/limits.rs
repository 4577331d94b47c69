//! The resource limits that are enforced on a job, and the holds for exceeding them.

use kuntur_classad::Ad;
use kuntur_config::{Config, Error};
use kuntur_model::attr;
use kuntur_model::hold_code::{OUT_OF_DISK, OUT_OF_MEMORY, OUT_OF_RESOURCES};
use kuntur_protocol::messages::RunOutcome;
use serde::{Deserialize, Serialize};

pub struct LimitEnforcement {
    enforces_memory: bool,
    /// The default `RequestMemory`, if jobs that did not set their own are exempt from the memory limit.
    exempt_memory_request: Option<i64>,
    enforces_cpus: bool,
    enforces_disk: bool,
    max_tasks_per_core: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ResourceLimits {
    pub memory_mib: Option<i64>,
    pub disk_kib: Option<i64>,
    pub cores: i64,
    /// Whether the job is limited to `cores` even while other cores are idle.
    pub has_cpu_quota: bool,
    /// The maximum number of processes and threads.
    pub max_tasks: Option<i64>,
}

impl LimitEnforcement {
    /// In a personal pool a job competes only with its owner's jobs, so by default only an explicit memory request is
    /// enforced.
    pub fn from_config(config: &Config, is_shared: bool) -> Result<LimitEnforcement, Error> {
        let memory = config.get_bool("ENFORCE_MEMORY")?;
        let default_request = config.get_integer("JOB_DEFAULT_REQUESTMEMORY").unwrap_or_default();
        Ok(LimitEnforcement {
            enforces_memory: memory.unwrap_or(true),
            exempt_memory_request: default_request.filter(|_| memory.is_none() && !is_shared),
            enforces_cpus: config.get_bool("ENFORCE_CPUS")?.unwrap_or(is_shared),
            enforces_disk: config.get_bool("ENFORCE_DISK")?.unwrap_or(is_shared),
            max_tasks_per_core: config.get_integer("MAX_TASKS_PER_CORE")?.filter(|count| *count > 0),
        })
    }

    pub fn limits_job_memory(&self, job: &Ad) -> bool {
        let is_exempt =
            self.exempt_memory_request.is_some_and(|default| job.int(&*attr::REQUEST_MEMORY) == Some(default))
                && !job.holds(&*attr::HAS_EXPLICIT_REQUEST_MEMORY);
        // A job with `RetryRequestMemory` relies on the limit to be rerun with more memory.
        (self.enforces_memory && !is_exempt) || job.contains(&*attr::RETRY_REQUEST_MEMORY)
    }

    pub fn get_limits(&self, job: &Ad, slot: &Ad) -> ResourceLimits {
        let cores = slot.int(&*attr::CPUS).unwrap_or(1);
        ResourceLimits {
            memory_mib: slot.int(&*attr::MEMORY).filter(|_| self.limits_job_memory(job)),
            disk_kib: slot.int(&*attr::DISK).filter(|_| self.enforces_disk),
            cores,
            max_tasks: self.max_tasks_per_core.map(|count| count.saturating_mul(cores.max(1))),
            has_cpu_quota: self.enforces_cpus,
        }
    }
}

pub fn build_memory_hold(cause: &str, used_mib: u64) -> RunOutcome {
    build_resource_hold(OUT_OF_MEMORY, cause, "request_memory", used_mib)
}

pub fn build_disk_hold(used_kib: u64, limit_kib: i64) -> RunOutcome {
    let cause = format!("the job's scratch directory used {used_kib} KiB, but its slot has {limit_kib} KiB");
    build_resource_hold(OUT_OF_DISK, &cause, "request_disk", used_kib / 1024)
}

fn build_resource_hold(subcode: i64, cause: &str, submit_command: &str, used_mib: u64) -> RunOutcome {
    // Add 50%, because the job was killed while its usage may still have been growing.
    let suggested_mib = (used_mib * 3 / 2).next_multiple_of(128);
    RunOutcome::Held {
        code: OUT_OF_RESOURCES,
        subcode,
        reason: format!("{cause}; try {submit_command} = {suggested_mib}M or more"),
    }
}
