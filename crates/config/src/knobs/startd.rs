//! The startd's knobs.

use super::Kind::*;
use super::{Knob, policy, startup};

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    policy("START", Expression, "true",
        "Which jobs the machine accepts. It never evicts a running job."),
    policy("RANK", Expression, "0",
        "The Machine Rank: which jobs the machine prefers; higher is better."),
    policy("STARTD_ATTRS", List, "",
        "Macros to publish as attributes of every slot. Each value is an expression, so a string needs its quotes. \
         `SLOT_TYPE_<n>_<macro>` or `SLOT<n>_<macro>` gives a type or one slot its own value."),
    policy("CLAIM_WORKLIFE", Number(-1.0, f64::MAX), "1200",
        "For how many seconds a claim takes further jobs without a new match. 0 is one job; -1 is for ever."),
    policy("KILLING_TIMEOUT", Seconds(0.0), "30",
        "How long a job that is removed or held has to end after its kill signal, before all of it is killed."),
    startup("STARTD_NAME", Text, "$(FULL_HOSTNAME)",
        "The part of its slots' names after the `@`. Each startd of a pool needs its own."),
    startup("EXECUTE", Text, "execute",
        "Where jobs' scratch folders go. A relative path is in `KUNTUR_DIR`."),
    startup("NUM_CPUS", Integer(1, 1_000_000), "$(DETECTED_CPUS)",
        "The cores that the machine offers."),
    startup("MEMORY", Integer(1, i64::MAX), "$(DETECTED_MEMORY)",
        "The memory that the machine offers, in MiB."),
    startup("DISK", Integer(1, i64::MAX), "",
        "The scratch space that the machine offers, in KiB. By default, what is free in `EXECUTE` at start-up."),
    startup("MACHINE_RESOURCE_<name>", Text, "",
        "A custom resource that jobs ask for with `request_<name>`: a count, or a list of ids."),
    startup("NUM_SLOTS", Integer(1, 100_000), "",
        "Divides a machine with no slot types into this many equal static slots."),
    startup("SLOT_TYPE_<n>", Text, "",
        "The size of a kind of slot, such as `cpus=2, mem=25%, disk=1/4`. With no types there is one partitionable slot."),
    startup("NUM_SLOTS_TYPE_<n>", Integer(0, 100_000), "0",
        "How many slots of that type there are."),
    startup("SLOT_TYPE_<n>_PARTITIONABLE", Boolean, "",
        "Whether jobs carve up slots of that type. A type that is declared is static unless this is true."),
    policy("SLOT_TYPE_<n>_START", Expression, "",
        "`START` for slots of that type."),
    policy("SLOT_TYPE_<n>_RANK", Expression, "",
        "`RANK` for slots of that type; higher is better."),
    policy("SLOT_TYPE_<n>_STARTD_ATTRS", List, "",
        "Further macros that slots of that type publish."),
    policy("SLOT_TYPE_<n>_CLAIM_WORKLIFE", Number(-1.0, f64::MAX), "",
        "`CLAIM_WORKLIFE` for slots of that type."),
    policy("SLOT_TYPE_<n>_KILLING_TIMEOUT", Seconds(0.0), "",
        "`KILLING_TIMEOUT` for slots of that type."),
];
