//! The knobs that `kuntur submit` reads.

use super::ValueType::*;
use super::{Knob, reloadable_knob};

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    reloadable_knob("JOB_DEFAULT_REQUESTCPUS", Expression, "1",
        "The cores of a job that has no `request_cpus`."),
    reloadable_knob("JOB_DEFAULT_REQUESTMEMORY", Expression, "128",
        "The memory of a job that has no `request_memory`, in MiB."),
    reloadable_knob("JOB_DEFAULT_REQUESTDISK", Expression, "1048576",
        "The disk of a job that has no `request_disk`, in KiB. A constant is raised to at least 1.25 times the size of the job's inputs."),
    reloadable_knob("JOB_DEFAULT_LEASE_DURATION", Integer(1, 1_000_000_000), "2400",
        "The seconds that a job with no `job_lease_duration` keeps running while its schedd cannot be reached."),
    reloadable_knob("SUBMIT_ATTRS", List, "",
        "Macros that become attributes of every job whose submit file does not set them."),
    reloadable_knob("SUBMIT_EXPRS", List, "",
        "More macros, as in `SUBMIT_ATTRS`."),
    reloadable_knob("DEFAULT_JOB_MAX_RETRIES", Integer(0, 1_000_000_000), "2",
        "The retries of a job that has `retry_until` or `success_exit_code` but no `max_retries`."),
    reloadable_knob("MAX_JOBS_PER_SUBMISSION", Integer(1, 5_000_000), "2000000",
        "The maximum number of jobs in one submit file, and in one submission to the schedd."),
];
