//! Job ids, statuses, hold codes and accessors for job ads.

use std::fmt;
use std::str::FromStr;

use kuntur_classad::{Ad, Context, Expr, Node};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Now, ParseJobIdError, attr};

/// `cluster.proc`, unique within one schedd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct JobId {
    pub cluster: u32,
    pub proc: u32,
}

impl JobId {
    pub fn from_ad(job: &Ad) -> Option<JobId> {
        let get_u32 = |name| u32::try_from(job.int(name)?).ok();
        Some(JobId { cluster: get_u32(&*attr::CLUSTER_ID)?, proc: get_u32(&*attr::PROC_ID)? })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.cluster, self.proc)
    }
}

impl FromStr for JobId {
    type Err = ParseJobIdError;

    fn from_str(text: &str) -> Result<JobId, ParseJobIdError> {
        let parsed = text.split_once('.').and_then(|(cluster, proc)| cluster.parse().ok().zip(proc.parse().ok()));
        let (cluster, proc) = parsed.ok_or_else(|| ParseJobIdError(text.into()))?;
        Ok(JobId { cluster, proc })
    }
}

/// The values of `JobStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum JobStatus {
    Idle = 1,
    Running = 2,
    Removed = 3,
    Completed = 4,
    Held = 5,
    Suspended = 7,
}

impl JobStatus {
    pub fn from_ad(job: &Ad) -> Option<JobStatus> {
        use JobStatus::*;
        let code = job.int(&*attr::JOB_STATUS)?;
        [Idle, Running, Removed, Completed, Held, Suspended].into_iter().find(|status| *status as i64 == code)
    }
}

/// The exit code with which a job succeeds: its `JobSuccessExitCode`, or 0.
#[derive(Clone, Copy, Debug)]
pub struct SuccessExitCode(i64);

impl SuccessExitCode {
    pub fn from_ad(job: &Ad) -> SuccessExitCode {
        SuccessExitCode(job.int(&*attr::JOB_SUCCESS_EXIT_CODE).unwrap_or(0))
    }

    pub fn matches(self, exit_code: impl Into<i64>) -> bool {
        exit_code.into() == self.0
    }
}

/// The `JobUniverse` of a job that runs on its schedd's host.
pub const LOCAL_UNIVERSE: i64 = 12;
/// The `JobUniverse` of a DAG job. It also runs on its schedd's host, under limits of its own.
pub const SCHEDULER_UNIVERSE: i64 = 7;

/// Returns true if `job` uses no slot of the pool.
pub fn runs_on_schedd_host(job: &Ad) -> bool {
    matches!(job.int(&*attr::JOB_UNIVERSE), Some(LOCAL_UNIVERSE | SCHEDULER_UNIVERSE))
}

/// The values of `HoldReasonCode`, which users' expressions test by number.
pub mod hold_code {
    pub const BY_USER: i64 = 1;
    pub const JOB_POLICY: i64 = 3;
    pub const POLICY_UNDEFINED: i64 = 5;
    pub const CANNOT_START: i64 = 6;
    pub const CANNOT_OPEN_OUTPUT: i64 = 7;
    pub const CANNOT_OPEN_INPUT: i64 = 8;
    pub const OUTPUT_TRANSFER: i64 = 12;
    pub const INPUT_TRANSFER: i64 = 13;
    pub const BAD_IWD: i64 = 14;
    pub const SUBMITTED_ON_HOLD: i64 = 15;
    pub const MACHINE_POLICY: i64 = 21;
    pub const POOL_POLICY: i64 = 26;
    pub const OUT_OF_RESOURCES: i64 = 34;
    pub const JOB_DURATION: i64 = 46;
    pub const EXECUTE_DURATION: i64 = 47;
    /// The subcode of `OUT_OF_RESOURCES` for memory.
    pub const OUT_OF_MEMORY: i64 = 102;
    /// The subcode of `OUT_OF_RESOURCES` for the scratch directory.
    pub const OUT_OF_DISK: i64 = 104;

    /// Returns HTCondor's name for `code`, which is its key in `NumHoldsByReason`.
    pub fn get_name(code: i64) -> &'static str {
        match code {
            BY_USER => "UserRequest",
            JOB_POLICY => "JobPolicy",
            POLICY_UNDEFINED => "JobPolicyUndefined",
            CANNOT_START => "FailedToCreateProcess",
            CANNOT_OPEN_OUTPUT => "UnableToOpenOutput",
            CANNOT_OPEN_INPUT => "UnableToOpenInput",
            OUTPUT_TRANSFER => "TransferOutputError",
            INPUT_TRANSFER => "TransferInputError",
            BAD_IWD => "IwdError",
            SUBMITTED_ON_HOLD => "SubmittedOnHold",
            MACHINE_POLICY => "StartdHeldJob",
            POOL_POLICY => "SystemPolicy",
            OUT_OF_RESOURCES => "JobOutOfResources",
            JOB_DURATION => "JobDurationExceeded",
            EXECUTE_DURATION => "JobExecuteExceeded",
            _ => "Unspecified",
        }
    }
}

/// Returns the account that `job` is charged to: its `AccountingGroup`, else its `Owner`, qualified with `uid_domain`.
pub fn get_submitter(job: &Ad, uid_domain: &str) -> Option<String> {
    let name = job.string(&*attr::ACCOUNTING_GROUP).or_else(|| job.string(&*attr::OWNER))?;
    Some(if name.contains('@') { name } else { format!("{name}@{uid_domain}") })
}

/// The units of each concurrency limit that a job holds while it runs, by lower-case name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConcurrencyLimits(Box<[(String, f64)]>);

impl ConcurrencyLimits {
    /// Parses `ConcurrencyLimits = "matlab, database:2.5"`. A missing or non-positive amount is 1.
    pub fn from_ad(ad: &Ad) -> ConcurrencyLimits {
        let text = ad.string(&*attr::CONCURRENCY_LIMITS).unwrap_or_default().to_ascii_lowercase();
        let mut units = std::collections::BTreeMap::<String, f64>::new();
        for item in text.split([',', ' ']).filter(|item| !item.is_empty()) {
            let (name, amount) = item.split_once(':').unwrap_or((item, ""));
            let amount = amount.parse().ok().filter(|amount: &f64| *amount > 0.0 && amount.is_finite());
            *units.entry(name.to_owned()).or_default() += amount.unwrap_or(1.0);
        }
        ConcurrencyLimits(units.into_iter().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Returns true if the `Requirements` of `my` evaluate to true against `target`.
pub fn meets_requirements(my: &Ad, target: &Ad, now: Now) -> bool {
    Context::new(my).target(target).at(now.unix()).attribute(&*attr::REQUIREMENTS).holds()
}

/// Returns the nested ad in `Untransformed`: the values that attributes had before admission transforms changed them.
pub fn get_untransformed_attributes(ad: &Ad) -> Option<&Ad> {
    if let Node::Ad(originals) = ad.get(&*attr::UNTRANSFORMED)?.node()? { Some(originals) } else { None }
}

/// Returns `job` as its user submitted and edited it, without the changes of admission transforms.
pub fn to_untransformed_ad(job: &Ad) -> Ad {
    let mut untransformed = job.clone();
    let layers = job.base().map(|base| &**base).into_iter().chain([job]);
    for (name, expr) in layers.filter_map(get_untransformed_attributes).flat_map(Ad::own) {
        if *expr == Expr::default() { drop(untransformed.remove(name)) } else { untransformed.set(name, expr.clone()) }
    }
    untransformed.remove(&*attr::UNTRANSFORMED);
    untransformed
}
