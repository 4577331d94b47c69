//! HTCondor's knobs that set one of Kuntur's. `htcondor/aliases.rs` translates them.

use super::ValueType::*;
use super::{Knob, reloadable_knob, startup_knob};

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    startup_knob("DEFAULT_DOMAIN_NAME", Text, "",
        "The domain that is appended to `FULL_HOSTNAME` if that has no dot."),
    reloadable_knob("NEGOTIATOR_DEPTH_FIRST", Boolean, "false",
        "If true, `use POLICY : Pack`, unless `NEGOTIATOR_POST_JOB_RANK` is set."),
    reloadable_knob("NEGOTIATOR_USE_SLOT_WEIGHTS", Boolean, "true",
        "If false, `SLOT_WEIGHT = 1`."),
    reloadable_knob("STARTD_EXPRS", List, "",
        "Appended to `STARTD_ATTRS`."),
    reloadable_knob("STARTD_JOB_EXPRS", List, "",
        "Appended to `STARTD_JOB_ATTRS`."),
    reloadable_knob("MaxVacateTime", Expression, "600",
        "The default of `MachineMaxVacateTime`."),
    reloadable_knob("CGROUP_MEMORY_LIMIT_POLICY", Text, "",
        "The default of `ENFORCE_MEMORY`: true for `hard`, and false for `soft` or `none`."),
    reloadable_knob("MASTER.DAEMON_SHUTDOWN", Expression, "",
        "Added to the startd's `DAEMON_SHUTDOWN` with `||`. `STARTD_StartTime` is the startd's start time."),
    reloadable_knob("MASTER.DAEMON_SHUTDOWN_FAST", Expression, "",
        "The same for `DAEMON_SHUTDOWN_FAST`."),
    reloadable_knob("START_LOCAL_UNIVERSE", Expression, "",
        "The default of `MAX_LOCAL_JOBS`: N for `TotalLocalJobsRunning < N`, and 0 for false. True changes nothing."),
    reloadable_knob("START_SCHEDULER_UNIVERSE", Expression, "",
        "The same for `MAX_SCHEDULER_JOBS` and `TotalSchedulerJobsRunning`."),
    startup_knob("COUNT_HYPERTHREAD_CPUS", Boolean, "true",
        "If false, `DETECTED_CPUS` is `DETECTED_PHYSICAL_CPUS`."),
    startup_knob("DETECTED_CPUS_LIMIT", Integer(1, 1_000_000), "$(DETECTED_CPUS)",
        "An upper bound on the default of `NUM_CPUS`."),
    startup_knob("MAX_NUM_CPUS", Integer(0, 1_000_000), "0",
        "An upper bound on the default of `NUM_CPUS`; 0 sets none."),
];
