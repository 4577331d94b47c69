//! Pre-hashed names of the attributes that Kuntur itself reads. Use them as `ad.get(&*attr::OWNER)`.

use std::sync::LazyLock;

use kuntur_classad::{Ad, Context, Meter, Name, Reads, Value};

use crate::JobAdError;

macro_rules! names {
    ($($constant:ident = $text:literal,)*) => {
        $(pub static $constant: LazyLock<Name> = LazyLock::new(|| Name::from($text));)*
    };
}

pub(crate) use names;

names! {
    // Job and slot ads
    ACCOUNTING_GROUP = "AccountingGroup",
    AFFINITY = "Affinity",
    ALLOWED_EXECUTE_DURATION = "AllowedExecuteDuration",
    ANTI_AFFINITY = "AntiAffinity",
    CONCURRENCY_LIMITS = "ConcurrencyLimits",
    DISRUPTION_BUDGET = "DisruptionBudget",
    DISRUPTION_MIN_RUNNING = "DisruptionMinRunning",
    JOB_LABELS = "JobLabels",
    RANK = "Rank",
    REQUIREMENTS = "Requirements",
    SPREAD = "Spread",
    // Jobs
    ALLOCATION_RULE = "AllocationRule",
    ALLOWED_JOB_DURATION = "AllowedJobDuration",
    ARGS = "Args",
    ARGUMENTS = "Arguments",
    BYTES_RECVD = "BytesRecvd",
    BYTES_SENT = "BytesSent",
    CLUSTER_ID = "ClusterId",
    CMD = "Cmd",
    COMMITTED_SLOT_TIME = "CommittedSlotTime",
    COMMITTED_SUSPENSION_TIME = "CommittedSuspensionTime",
    COMMITTED_TIME = "CommittedTime",
    COMPLETION_DATE = "CompletionDate",
    CONTAINER_TARGET_DIR = "ContainerTargetDir",
    CUMULATIVE_REMOTE_SYS_CPU = "CumulativeRemoteSysCpu",
    CUMULATIVE_REMOTE_USER_CPU = "CumulativeRemoteUserCpu",
    CUMULATIVE_SLOT_TIME = "CumulativeSlotTime",
    CUMULATIVE_SUSPENSION_TIME = "CumulativeSuspensionTime",
    DOCKER_OVERRIDE_ENTRYPOINT = "DockerOverrideEntrypoint",
    ENTERED_CURRENT_STATUS = "EnteredCurrentStatus",
    ENVIRONMENT = "Environment",
    EXIT_BY_SIGNAL = "ExitBySignal",
    EXIT_CODE = "ExitCode",
    EXIT_SIGNAL = "ExitSignal",
    FAILED_NODE = "FailedNode",
    FAILED_NODE_CODE = "FailedNodeExitCode",
    GANG_HOSTS = "GangHosts",
    GANG_RESTARTS = "NumGangRestarts",
    GANG_SIZE = "GangSize",
    GANG_SLOTS = "AllRemoteHosts",
    GLOBAL_JOB_ID = "GlobalJobId",
    HAS_EXPLICIT_REQUEST_MEMORY = "HasExplicitRequestMemory",
    HOLD_REASON = "HoldReason",
    HOLD_REASON_CODE = "HoldReasonCode",
    HOLD_REASON_SUB_CODE = "HoldReasonSubCode",
    IMAGE_SIZE = "ImageSize",
    INHERITED_ENVIRONMENT = "InheritedEnvironment",
    IWD = "Iwd",
    JOB_CURRENT_START_DATE = "JobCurrentStartDate",
    JOB_CURRENT_START_EXECUTING_DATE = "JobCurrentStartExecutingDate",
    JOB_LAST_START_DATE = "JobLastStartDate",
    JOB_LEASE_DURATION = "JobLeaseDuration",
    JOB_MACHINE_ATTRS = "JobMachineAttrs",
    JOB_MACHINE_ATTRS_HISTORY_LENGTH = "JobMachineAttrsHistoryLength",
    JOB_MATERIALIZE_LIMIT = "JobMaterializeLimit",
    JOB_MATERIALIZE_MAX_IDLE = "JobMaterializeMaxIdle",
    JOB_MAX_RETRIES = "JobMaxRetries",
    JOB_MAX_VACATE_TIME = "JobMaxVacateTime",
    JOB_PRIO = "JobPrio",
    JOB_RUN_COUNT = "JobRunCount",
    JOB_START_DATE = "JobStartDate",
    JOB_STATUS = "JobStatus",
    JOB_SUCCESS_EXIT_CODE = "JobSuccessExitCode",
    JOB_UNIVERSE = "JobUniverse",
    KILL_SIG = "KillSig",
    LAST_FAILED_START_HOST = "LastFailedStartHost",
    LAST_FAILED_START_REASON = "LastFailedStartReason",
    LAST_FAILED_START_TIME = "LastFailedStartTime",
    LAST_JOB_STATUS = "LastJobStatus",
    LAST_REMOTE_HOST = "LastRemoteHost",
    LAST_REMOTE_WALL_CLOCK_TIME = "LastRemoteWallClockTime",
    LAST_SUSPENSION_TIME = "LastSuspensionTime",
    LAST_VACATE_TIME = "LastVacateTime",
    LEAVE_JOB_IN_QUEUE = "LeaveJobInQueue",
    MACHINE_ATTR_SLOT_WEIGHT = "MachineAttrSlotWeight0",
    MAX_HOSTS = "MaxHosts",
    MAX_JOB_RETIREMENT_TIME = "MaxJobRetirementTime",
    MEMORY_USAGE = "MemoryUsage",
    MIN_HOSTS = "MinHosts",
    MOVABLE = "Movable",
    NEVER_PREEMPTS = "NeverPreempts",
    NODE = "Node",
    NUM_FAILED_STARTS = "NumFailedStarts",
    NUM_HOLDS = "NumHolds",
    NUM_HOLDS_BY_REASON = "NumHoldsByReason",
    NUM_JOB_COMPLETIONS = "NumJobCompletions",
    NUM_JOB_STARTS = "NumJobStarts",
    NUM_MEMBERS_KILLED = "NumMembersKilled",
    NUM_MEMBERS_LOST = "NumMembersLost",
    NUM_SHADOW_STARTS = "NumShadowStarts",
    NUM_SYSTEM_HOLDS = "NumSystemHolds",
    NUM_VACATES = "NumVacates",
    NUM_VACATES_BY_MACHINE_RANK = "NumVacatesByMachineRank",
    NUM_VACATES_BY_USER_PRIORITY = "NumVacatesByUserPriority",
    ON_EXIT_HOLD = "OnExitHold",
    ON_EXIT_REMOVE = "OnExitRemove",
    ON_MEMBER_LOSS = "OnMemberLoss",
    OWNER = "Owner",
    PERIODIC_HOLD = "PeriodicHold",
    PERIODIC_RELEASE = "PeriodicRelease",
    PERIODIC_REMOVE = "PeriodicRemove",
    PERIODIC_VACATE = "PeriodicVacate",
    PRIORITY_CLASS = "PriorityClass",
    PRIORITY_CLASS_VALUE = "PriorityClassValue",
    PRIORITY_GRACE = "PriorityEvictionGrace",
    PROC_ID = "ProcId",
    Q_DATE = "QDate",
    RELEASE_REASON = "ReleaseReason",
    REMOTE_HOST = "RemoteHost",
    REMOTE_SYS_CPU = "RemoteSysCpu",
    REMOTE_USER_CPU = "RemoteUserCpu",
    REMOTE_WALL_CLOCK_TIME = "RemoteWallClockTime",
    REMOVE_REASON = "RemoveReason",
    RENAMED_OUTPUTS = "RenamedOutputs",
    REPLACEMENT_TIMEOUT = "ReplacementTimeout",
    REQUEST_CPUS = "RequestCpus",
    REQUEST_DISK = "RequestDisk",
    REQUEST_MEMORY = "RequestMemory",
    REQUEUE_REASON = "RequeueReason",
    REQUIRE_GPUS = "RequireGPUs",
    RESERVED = "ReservedForWideJob",
    RESIDENT_SET_SIZE = "ResidentSetSize",
    RESIDENT_SET_SIZE_RAW = "ResidentSetSize_RAW",
    RETRY_REQUEST_MEMORY = "RetryRequestMemory",
    SERVER_TIME = "ServerTime",
    SHOULD_TRANSFER_FILES = "ShouldTransferFiles",
    SHUTDOWN_POLICY = "ParallelShutdownPolicy",
    SUSPEND_REASON = "SuspendReason",
    TOTAL_SUBMIT_PROCS = "TotalSubmitProcs",
    TOTAL_SUSPENSIONS = "TotalSuspensions",
    TRANSFER_EXECUTABLE = "TransferExecutable",
    UNCOMMITTED_SUSPENSION_TIME = "UncommittedSuspensionTime",
    UNTRANSFORMED = "Untransformed",
    USER = "User",
    USER_LOG = "UserLog",
    USER_LOG_ERROR = "UserLogError",
    USER_LOG_USE_XML = "UserLogUseXML",
    VACATED_WALL_CLOCK_TIME = "VacatedWallClockTime",
    VACATE_REASON = "VacateReason",
    WAITING_CODE = "WaitingCode",
    WAITING_REASON = "WaitingReason",
    WANT_CONTAINER = "WantContainer",
    WANT_DOCKER = "WantDocker",
    // Slots
    ACTIVITY = "Activity",
    AVAILABLE_GPUS = "AvailableGPUs",
    BEING_PROBED = "BeingProbed",
    CONDOR_LOAD_AVG = "CondorLoadAvg",
    CPUS = "Cpus",
    CURRENT_RANK = "CurrentRank",
    DISK = "Disk",
    DRAINING = "Draining",
    DRAIN_REASON = "DrainReason",
    DYNAMIC_SLOT = "DynamicSlot",
    ENTERED_CURRENT_ACTIVITY = "EnteredCurrentActivity",
    ENTERED_CURRENT_STATE = "EnteredCurrentState",
    GPUS = "GPUs",
    HAS_MACHINE_FAULT = "HasMachineFault",
    JOB_ID = "JobId",
    JOB_START = "JobStart",
    LOAD_AVG = "LoadAvg",
    MACHINE = "Machine",
    MACHINE_GPUS = "MachineGPUs",
    MACHINE_RESOURCES = "MachineResources",
    MEMORY = "Memory",
    NAME = "Name",
    NUM_DYNAMIC_SLOTS = "NumDynamicSlots",
    PARENT_SLOT = "ParentSlot",
    PARTITIONABLE_SLOT = "PartitionableSlot",
    PREEMPT_INPUTS = "PreemptInputs",
    PROTECTED_UNTIL = "SafeFromPriorityUntil",
    REMOTE_OWNER = "RemoteOwner",
    REMOTE_SCHEDD_NAME = "RemoteScheddName",
    REMOTE_USER = "RemoteUser",
    RESOURCE_QUANTA = "ResourceQuanta",
    SETTLED_CPUS = "SettledCpus",
    SLOT_TYPE = "SlotType",
    SLOT_WEIGHT = "SlotWeight",
    STATE = "State",
    SUSPEND_VICTIMS = "SuspendVictims",
    TOTAL_JOB_RUN_TIME = "TotalJobRunTime",
    WITHIN_RESOURCE_LIMITS = "WithinResourceLimits",
    // Accounts
    SHARE_LIMITED_BY = "ShareLimitedBy",
}

/// The value of `In`, `Out` or `Err` for a stream that is not redirected to a file.
pub const NULL_DEVICE: &str = "/dev/null";
/// The prefix of the attribute that holds another attribute's value in the last run, after `$$()` expansion.
pub const EXPANDED_PREFIX: &str = "MATCH_EXP_";

/// The attributes that only a job's owner and administrators can read.
pub static PRIVATE: LazyLock<Vec<Name>> = LazyLock::new(|| {
    with_expanded_names(["Environment", "Env", INHERITED_ENVIRONMENT.as_str(), UNTRANSFORMED.as_str()]).collect()
});

/// Returns each of `names`, with and without [`EXPANDED_PREFIX`].
pub fn with_expanded_names<'a>(names: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = Name> {
    names.into_iter().flat_map(|name| [Name::from(name), format!("{EXPANDED_PREFIX}{name}").into()])
}

/// The limits on the names in `JobMachineAttrs`, and on the runs for which their values are kept.
pub const MAX_JOB_MACHINE_ATTRS: usize = 20;
pub const MAX_MACHINE_ATTRS_HISTORY: i64 = 100;

/// The attributes that determine a job's account.
pub const ACCOUNTING: [&str; 3] = ["AccountingGroup", "AcctGroup", "AcctGroupUser"];

/// The integer counters that the schedd keeps for each job. They start at zero.
pub const JOB_COUNTERS: [&str; 18] = [
    "CommittedSuspensionTime",
    "CommittedTime",
    "CompletionDate",
    "CumulativeSuspensionTime",
    "CurrentHosts",
    "JobRunCount",
    "LastSuspensionTime",
    "NumFailedStarts",
    "NumHolds",
    "NumJobCompletions",
    "NumJobStarts",
    "NumRestarts",
    "NumShadowStarts",
    "NumSystemHolds",
    "NumVacates",
    "NumVacatesByMachineRank",
    "NumVacatesByUserPriority",
    "TotalSuspensions",
];
/// The real-valued totals, in seconds or bytes, that the schedd keeps for each job.
pub const JOB_TIMES: [&str; 10] = [
    "BytesRecvd",
    "BytesSent",
    "CommittedSlotTime",
    "CumulativeRemoteSysCpu",
    "CumulativeRemoteUserCpu",
    "CumulativeSlotTime",
    "RemoteSysCpu",
    "RemoteUserCpu",
    "RemoteWallClockTime",
    "VacatedWallClockTime",
];
const JOB_STATE_ATTRIBUTES: &str = "ClusterId EnteredCurrentStatus ExitBySignal ExitCode ExitSignal GlobalJobId HoldReason \
    HoldReasonCode HoldReasonSubCode JobCurrentStartDate JobCurrentStartExecutingDate JobStartDate LastFailedStartHost \
    LastFailedStartReason LastFailedStartTime LastHoldReason LastHoldReasonCode LastHoldReasonSubCode LastJobStatus \
    LastRemoteHost LastVacateTime NumHoldsByReason Owner PriorityEvictionGrace ProcId QDate ReleaseReason RemoteHost RemoveReason \
    CpusProvisioned DiskProvisioned GPUsProvisioned MemoryProvisioned MachineAttrCpus0 MachineAttrSlotWeight0 \
    JobLastStartDate LastMatchTime LastRemoteWallClockTime NumJobMatches RequeueReason ServerTime UncommittedSuspensionTime \
    PriorityClassValue SuspendReason TotalSubmitProcs Untransformed User UserLogError VacateReason WaitingReason \
    WaitingCode AllRemoteHosts GangHosts GangSize NumGangRestarts NumMembersLost NumMembersKilled \
    FailedNode FailedNodeExitCode RenamedOutputs";

/// The attributes of a job that only the schedd sets.
pub static SCHEDD_MANAGED: LazyLock<Reads> =
    LazyLock::new(|| JOB_STATE_ATTRIBUTES.split_whitespace().chain(JOB_COUNTERS).chain(JOB_TIMES).collect());

/// Attributes that must be short literals, because daemons read them at every state transition or store them with each
/// match.
const LITERAL_ONLY: &str = "AccountingGroup Cmd ConcurrencyLimits DisruptionBudget Iwd JobMaterializeLimit JobMaterializeMaxIdle \
    OnMemberLoss ParallelShutdownPolicy ReplacementTimeout JobMachineAttrs JobMachineAttrsHistoryLength UserLogUseXML \
    DAGManJobId DAGManNodesLog DAGNodeName \
    JobUniverse UserLog WantContainer WantDocker Affinity AllocationRule AntiAffinity JobLabels MaxHosts MinHosts Spread";
pub(crate) const MAX_LITERAL_BYTES: usize = 4096;

/// Fails if `layer` sets a `LITERAL_ONLY` attribute to a non-literal, or to a string longer than `MAX_LITERAL_BYTES`.
pub fn check_literal_attributes(layer: &Ad) -> Result<(), JobAdError> {
    static NAMES: LazyLock<Reads> = LazyLock::new(|| LITERAL_ONLY.split_whitespace().collect());
    let is_within_limit =
        |value: &Value| !matches!(value, Value::String(text) if text.as_bytes().len() > MAX_LITERAL_BYTES);
    match layer.own().find(|(name, expr)| NAMES.contains(name) && !expr.as_literal().is_some_and(is_within_limit)) {
        Some((name, _)) => Err(JobAdError::NotShortLiteral(name.clone())),
        None => Ok(()),
    }
}

/// Evaluates attribute `name` of `job` with no target ad. Returns `None` if that takes more than `MAX_STEPS` steps.
pub fn evaluate_without_target(job: &Ad, name: &Name) -> Option<Value> {
    const MAX_STEPS: usize = 200;
    if !job.contains(name) {
        return Some(Value::Undefined);
    }
    let meter = Meter::new(MAX_STEPS);
    let value = Context::new(job).metered(&meter).attribute(name);
    (!meter.is_spent()).then_some(value)
}

/// The attributes that are copied from a claim's job into its slot ad, in addition to `STARTD_JOB_ATTRS`.
pub const COPIED_FROM_JOB: &str = "AccountingGroup Affinity AllowedExecuteDuration AntiAffinity ConcurrencyLimits \
    DisruptionBudget DisruptionMinRunning GangSize JobLabels JobPrio JobUniverse Spread";

/// The slot attributes that change with each of a startd's measurements.
pub const MEASURED: [&str; 14] = [
    "LoadAvg",
    "CondorLoadAvg",
    "TotalLoadAvg",
    "TotalCondorLoadAvg",
    "SettledCpus",
    "LastKeyboardActivity",
    "LastConsoleActivity",
    "MemoryUsage",
    "ResidentSetSize",
    "ImageSize",
    "DiskUsage",
    "CpusUsage",
    "GPUsAverageUsage",
    "GPUsMemoryUsage",
];

/// The slot ad attributes that describe the victim's submitter to the preemption expressions.
pub static REMOTE_PRIORITY_ATTRIBUTES: LazyLock<[Name; 6]> = LazyLock::new(|| build_priority_names("Remote"));
/// The job ad attributes that describe the preemptor's submitter to the preemption expressions.
pub static SUBMITTER_PRIORITY_ATTRIBUTES: LazyLock<[Name; 6]> = LazyLock::new(|| build_priority_names("Submitter"));

fn build_priority_names(prefix: &str) -> [Name; 6] {
    let suffixes = ["UserPrio", "UserFloor", "UserResourcesInUse", "Group", "GroupQuota", "GroupResourcesInUse"];
    suffixes.map(|suffix| format!("{prefix}{suffix}").into())
}
