//! The schedd's knobs.

use super::Kind::*;
use super::{Knob, policy, startup};

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    policy("MAX_HISTORY_JOBS", Integer(1, i64::MAX), "5000000",
        "How many ended jobs the history keeps. Past that, the oldest are deleted as others end."),
    policy("MAX_LOCAL_JOBS", Integer(0, 100_000), "200",
        "How many local universe jobs run at once on the schedd's host."),
    policy("SYSTEM_PERIODIC_HOLD", Expression, "",
        "When to hold any job, with code 26."),
    policy("SYSTEM_PERIODIC_RELEASE", Expression, "",
        "When to release any job that a user did not hold."),
    policy("SYSTEM_PERIODIC_REMOVE", Expression, "",
        "When to remove any job."),
    policy("SYSTEM_PERIODIC_VACATE", Expression, "",
        "When to evict any running job."),
    policy("SYSTEM_ON_EXIT_HOLD", Expression, "",
        "When to hold any job that has just exited, with code 26."),
    policy("SYSTEM_ON_EXIT_HOLD_REASON", StringExpression, "",
        "That hold's reason."),
    policy("SYSTEM_ON_EXIT_HOLD_SUBCODE", Expression, "",
        "That hold's subcode."),
    policy("SYSTEM_ON_EXIT_REMOVE", Expression, "",
        "When a job that has just exited is complete, though its own policy would run it again."),
    policy("SYSTEM_PERIODIC_<action>_NAMES", List, "",
        "The names of further expressions for `HOLD`, `RELEASE`, `REMOVE` or `VACATE`, which are tried in this order."),
    policy("SYSTEM_PERIODIC_<rule>_REASON", StringExpression, "",
        "The reason that a rule such as `HOLD` or `REMOVE_<name>` gives."),
    policy("SYSTEM_PERIODIC_<rule>_SUBCODE", Expression, "",
        "The subcode that `HOLD` or `HOLD_<name>` gives."),
    policy("SYSTEM_PERIODIC_<action>_<name>", Expression, "",
        "One of the expressions that `SYSTEM_PERIODIC_<action>_NAMES` lists."),
    startup("SCHEDD_NAME", Text, "$(FULL_HOSTNAME)",
        "The schedd's name, which must be unique in the pool."),
    startup("SCHEDD_PORT", Integer(0, 65535), "0",
        "The port that the schedd listens on; 0 takes any free one."),
];
