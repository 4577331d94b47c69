//! The knobs of a workflow. Its `CONFIG` file and `_CONDOR_` variables override the schedd's values.

use super::ValueType::*;
use super::{Knob, reloadable_knob};

const MAX_COUNT: i64 = i32::MAX as i64;

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    reloadable_knob("DAGMAN_MAX_JOBS_SUBMITTED", Integer(0, MAX_COUNT), "0",
        "The maximum number of a workflow's nodes that have jobs in the queue (`-maxjobs`). 0 is no limit, also in the next four."),
    reloadable_knob("DAGMAN_MAX_JOBS_IDLE", Integer(0, MAX_COUNT), "1000",
        "A workflow submits no node while this many of its jobs are idle or held (`-maxidle`)."),
    reloadable_knob("DAGMAN_MAX_PRE_SCRIPTS", Integer(0, MAX_COUNT), "20",
        "The maximum number of a workflow's PRE scripts that run at once (`-maxpre`)."),
    reloadable_knob("DAGMAN_MAX_POST_SCRIPTS", Integer(0, MAX_COUNT), "20",
        "The maximum number of a workflow's POST scripts that run at once (`-maxpost`)."),
    reloadable_knob("DAGMAN_MAX_HOLD_SCRIPTS", Integer(0, MAX_COUNT), "20",
        "The maximum number of a workflow's HOLD scripts that run at once (`-maxhold`)."),
    reloadable_knob("DAGMAN_MAX_SUBMIT_ATTEMPTS", Integer(1, 16), "6",
        "How often a node's submission may fail before its attempt does. The delay starts at 1 second and doubles."),
    reloadable_knob("DAGMAN_MAX_JOB_HOLDS", Integer(0, MAX_COUNT), "100",
        "A node's job is removed when it has been held this many times. 0 is no limit."),
    reloadable_knob("DAGMAN_ALWAYS_RUN_POST", Boolean, "false",
        "Whether a node's POST script runs after its PRE script has failed (`-AlwaysRunPost`)."),
    reloadable_knob("DAGMAN_SUBMIT_DEPTH_FIRST", Boolean, "false",
        "Whether a node that becomes ready goes before the ready nodes of its priority, instead of after them."),
    reloadable_knob("DAGMAN_RETRY_NODE_FIRST", Boolean, "false",
        "Whether a node that is retried goes before the ready nodes of its priority."),
    reloadable_knob("DAGMAN_DEFAULT_APPEND_VARS", Boolean, "false",
        "Whether `VARS` without `PREPEND` or `APPEND` override the submit file."),
    reloadable_knob("DAGMAN_AUTO_RESCUE", Boolean, "true",
        "Whether a workflow resumes from its newest rescue file (`-autorescue`)."),
    reloadable_knob("DAGMAN_MAX_RESCUE_NUM", Integer(0, 999), "100",
        "The number of the last rescue file, which later failures overwrite. With 0, none is written."),
    reloadable_knob("DAGMAN_RESET_RETRIES_UPON_RESCUE", Boolean, "true",
        "Whether a node has all its retries again when its workflow resumes from a rescue file."),
    reloadable_knob("DAGMAN_DEFAULT_NODE_LOG", Text, "@(DAG_DIR)/@(DAG_FILE).nodes.log",
        "The event log of all node jobs. It may also use `@(CLUSTER)`, `@(OWNER)` and `@(NODE_NAME)`."),
    reloadable_knob("DAGMAN_CONFIG_FILE", Text, "",
        "The file with these knobs for a workflow that has neither `CONFIG` nor `-config`."),
];
