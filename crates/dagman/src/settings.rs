//! The settings of one workflow, from its flags and the `DAGMAN_*` knobs.

use kuntur_classad::Ad;
use kuntur_config::{Config, Error, Setting};

use crate::{DagOptions, ScriptKind};

/// A throttle. Its value is a count, and 0 is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Jobs,
    Idle,
    PreScripts,
    PostScripts,
    HoldScripts,
}

impl Limit {
    pub const ALL: [Limit; 5] = [Limit::Jobs, Limit::Idle, Limit::PreScripts, Limit::PostScripts, Limit::HoldScripts];

    pub(crate) fn for_script(kind: ScriptKind) -> Limit {
        Limit::ALL[Limit::PreScripts as usize + kind as usize]
    }

    pub(crate) fn get_flag(self) -> &'static str {
        ["-MaxJobs", "-MaxIdle", "-MaxPre", "-MaxPost", "-MaxHold"][self as usize]
    }

    /// Returns the DAG job's attribute that shows the limit, and that changes it when it is edited.
    pub(crate) fn get_attribute(self) -> &'static str {
        ["DAGMan_MaxJobs", "DAGMan_MaxIdle", "DAGMan_MaxPreScripts", "DAGMan_MaxPostScripts", "DAGMan_MaxHoldScripts"]
            [self as usize]
    }

    fn get_knob(self) -> &'static str {
        [
            "DAGMAN_MAX_JOBS_SUBMITTED",
            "DAGMAN_MAX_JOBS_IDLE",
            "DAGMAN_MAX_PRE_SCRIPTS",
            "DAGMAN_MAX_POST_SCRIPTS",
            "DAGMAN_MAX_HOLD_SCRIPTS",
        ][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    limits: [usize; 5],
    pub(crate) always_runs_post: bool,
    pub(crate) max_submit_attempts: u32,
    /// 0 is no limit.
    pub(crate) max_job_holds: u32,
    pub(crate) retries_first: bool,
    pub(crate) is_depth_first: bool,
    pub(crate) appends_variables: bool,
    pub(crate) auto_rescue: bool,
    pub(crate) max_rescue_number: u32,
    pub(crate) resets_retries: bool,
    pub(crate) node_log_template: String,
}

impl Settings {
    /// A flag takes precedence over `configs`, of which the first that sets a knob applies. There must be at least one.
    pub fn new(options: &DagOptions, configs: &[&Config]) -> Result<Settings, Error> {
        let get_count = |knob| get_knob::<i64>(configs, knob).map(|count| count as u32);
        let mut limits = [0; 5];
        for limit in Limit::ALL {
            limits[limit as usize] = options.get_limit(limit).unwrap_or(get_count(limit.get_knob())? as usize);
        }
        let always_runs_post = options.always_runs_post || get_knob(configs, "DAGMAN_ALWAYS_RUN_POST")?;
        Ok(Settings {
            limits,
            always_runs_post: always_runs_post && !options.skips_post,
            max_submit_attempts: get_count("DAGMAN_MAX_SUBMIT_ATTEMPTS")?,
            max_job_holds: get_count("DAGMAN_MAX_JOB_HOLDS")?,
            retries_first: get_knob(configs, "DAGMAN_RETRY_NODE_FIRST")?,
            is_depth_first: get_knob(configs, "DAGMAN_SUBMIT_DEPTH_FIRST")?,
            appends_variables: get_knob(configs, "DAGMAN_DEFAULT_APPEND_VARS")?,
            auto_rescue: options.auto_rescue.unwrap_or(get_knob(configs, "DAGMAN_AUTO_RESCUE")?),
            max_rescue_number: get_count("DAGMAN_MAX_RESCUE_NUM")?,
            resets_retries: get_knob(configs, "DAGMAN_RESET_RETRIES_UPON_RESCUE")?,
            node_log_template: get_knob(configs, "DAGMAN_DEFAULT_NODE_LOG")?,
        })
    }

    pub(crate) fn get_limit(&self, limit: Limit) -> usize {
        self.limits[limit as usize]
    }

    /// Returns how far `count` is below `limit`.
    pub(crate) fn get_capacity(&self, limit: Limit, count: usize) -> usize {
        match self.get_limit(limit) {
            0 => usize::MAX,
            max_count => max_count.saturating_sub(count),
        }
    }

    /// Replaces the limits for which `attributes` has a non-negative integer.
    pub(crate) fn update_limits(&mut self, attributes: &Ad) {
        for limit in Limit::ALL {
            if let Some(count) = attributes.int(limit.get_attribute()).and_then(|count| count.try_into().ok()) {
                self.limits[limit as usize] = count;
            }
        }
    }
}

fn get_knob<T: Setting>(configs: &[&Config], knob: &str) -> Result<T, Error> {
    configs.iter().find(|config| config.is_set(knob)).unwrap_or(&configs[0]).get_required(knob)
}
