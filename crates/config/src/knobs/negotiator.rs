//! The negotiator's knobs.

use super::Kind::*;
use super::{Knob, policy, startup};

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    policy("NEGOTIATOR_PRE_JOB_RANK", Expression, "MY.Rank",
        "The first key that orders a job's matching slots, before the Job Rank; higher is better. By default the Machine Rank."),
    policy("NEGOTIATOR_POST_JOB_RANK", Expression, "-(MY.Cpus * 1.0e9 + MY.Memory)",
        "The last key, after the Job Rank; higher is better. By default the tightest fit: fewest cores, then least memory."),
    policy("NEGOTIATOR_INTERVAL", Seconds(1.0), "60",
        "The longest time between cycles. A change in the pool starts one at once."),
    policy("NEGOTIATOR_CONSIDER_PREEMPTION", Boolean, "true",
        "Whether a running job may be evicted for a waiting one."),
    policy("PRIORITY_HALFLIFE", Seconds(0.001), "86400",
        "The time in which past usage loses half its weight in a user's priority."),
    policy("DEFAULT_PRIO_FACTOR", Number(1.0, f64::MAX), "1000",
        "The priority factor of a user who has not been given one; lower is better."),
    policy("CLASSAD_LIFETIME", Seconds(1.0), "900",
        "How long a daemon's ads are kept after it was last heard from."),
    policy("MATCH_TIMEOUT", Seconds(1.0), "120",
        "How long a match may stay unclaimed before its slot and job are free again."),
    startup("NEGOTIATOR_PORT", Integer(0, 65535), "0",
        "The port that the negotiator listens on; 0 takes any free one."),
];
