//! The names of submit commands. HTCondor's other commands are in the tables of [`kuntur_config::htcondor`].

use kuntur_config::format_suggestion;
use kuntur_config::htcondor::{IGNORED_COMMANDS, NameGroup, UNSUPPORTED_COMMANDS};
use kuntur_model::attr;

/// A command's spellings in lower case. The first that is defined takes precedence.
pub type Command = &'static [&'static str];

macro_rules! commands {
    ($($name:ident = $spellings:expr;)*) => {
        $(pub const $name: Command = &$spellings;)*
        const SUPPORTED: &[Command] = &[$($name),*];
    };
}

commands! {
    UNIVERSE = ["universe"];
    EXECUTABLE = ["executable", "cmd"];
    SHELL = ["shell"];
    ARGUMENTS = ["arguments", "args"];
    ENVIRONMENT = ["environment", "env"];
    GETENV = ["getenv", "get_env"];
    INITIALDIR = ["initialdir", "initial_dir", "iwd", "job_iwd"];
    REMOTE_INITIALDIR = ["remote_initialdir", "remote_iwd", "remoteiwd"];
    SKIP_FILECHECKS = ["skip_filechecks"];
    INPUT = ["input", "stdin"];
    OUTPUT = ["output", "stdout"];
    ERROR = ["error", "stderr"];
    LOG = ["log", "userlog"];
    LOG_XML = ["log_xml", "userlogusexml"];
    IMAGE_SIZE = ["image_size", "imagesize"];
    DISK_USAGE = ["disk_usage", "diskusage"];
    JOB_MACHINE_ATTRS = ["job_machine_attrs", "jobmachineattrs"];
    JOB_MACHINE_ATTRS_HISTORY_LENGTH = ["job_machine_attrs_history_length", "jobmachineattrshistorylength"];
    REQUEST_CPUS = ["my.requestcpus", "request_cpus", "requestcpus"];
    REQUEST_MEMORY = ["my.requestmemory", "request_memory", "requestmemory"];
    REQUEST_DISK = ["my.requestdisk", "request_disk", "requestdisk"];
    REQUEST_GPUS = ["my.requestgpus", "request_gpus", "requestgpus"];
    RETRY_REQUEST_MEMORY = ["retry_request_memory", "retryrequestmemory"];
    RETRY_REQUEST_MEMORY_INCREASE = ["retry_request_memory_increase", "retryrequestmemoryincrease"];
    RETRY_REQUEST_MEMORY_MAX = ["retry_request_memory_max", "retryrequestmemorymax"];
    REQUIRE_GPUS = ["my.requiregpus", "require_gpus", "requiregpus"];
    GPUS_MINIMUM_CAPABILITY = ["gpus_minimum_capability"];
    GPUS_MAXIMUM_CAPABILITY = ["gpus_maximum_capability"];
    GPUS_MINIMUM_MEMORY = ["gpus_minimum_memory"];
    GPUS_MINIMUM_RUNTIME = ["gpus_minimum_runtime"];
    CONTAINER_IMAGE = ["my.containerimage", "container_image", "containerimage"];
    CONTAINER_TARGET_DIR = ["container_target_dir", "containertargetdir"];
    DOCKER_IMAGE = ["my.dockerimage", "docker_image", "dockerimage"];
    DOCKER_OVERRIDE_ENTRYPOINT = ["docker_override_entrypoint", "dockeroverrideentrypoint"];
    MACHINE_COUNT = ["machine_count", "machinecount", "node_count"];
    MIN_MACHINE_COUNT = ["min_machine_count"];
    ALLOCATION_RULE = ["allocation_rule"];
    ON_MEMBER_LOSS = ["on_member_loss"];
    REPLACEMENT_TIMEOUT = ["replacement_timeout"];
    PARALLEL_SHUTDOWN_POLICY = ["parallel_shutdown_policy", "parallelshutdownpolicy"];
    REQUIREMENTS = ["requirements"];
    RANK = ["rank", "preferences"];
    PRIORITY = ["priority", "prio", "jobprio"];
    PRIORITY_CLASS = ["priority_class"];
    NEVER_PREEMPTS = ["never_preempts"];
    ACCOUNTING_GROUP = ["accounting_group", "acctgroup"];
    ACCOUNTING_GROUP_USER = ["accounting_group_user", "acctgroupuser"];
    NICE_USER = ["nice_user", "niceuser"];
    CONCURRENCY_LIMITS = ["concurrency_limits", "concurrencylimits"];
    BATCH_NAME = ["batch_name", "jobbatchname"];
    DESCRIPTION = ["description", "jobdescription"];
    HOLD = ["hold"];
    SHOULD_TRANSFER_FILES = ["my.shouldtransferfiles", "should_transfer_files", "shouldtransferfiles"];
    TRANSFER_EXECUTABLE = ["transfer_executable", "transferexecutable"];
    WHEN_TO_TRANSFER_OUTPUT = ["when_to_transfer_output", "whentotransferoutput"];
    TRANSFER_INPUT_FILES = ["transfer_input_files", "transferinputfiles"];
    TRANSFER_OUTPUT_FILES = ["transfer_output_files", "transferoutputfiles"];
    TRANSFER_OUTPUT_REMAPS = ["transfer_output_remaps", "transferoutputremaps"];
    PRESERVE_RELATIVE_PATHS = ["preserve_relative_paths", "preserverelativepaths"];
    TRANSFER_INPUT = ["transfer_input", "transferin"];
    TRANSFER_OUTPUT = ["transfer_output", "transferout"];
    TRANSFER_ERROR = ["transfer_error", "transfererr"];
    STREAM_OUTPUT = ["stream_output", "streamout"];
    STREAM_ERROR = ["stream_error", "streamerr"];
    ERASE_OUTPUT_AND_ERROR_ON_RESTART = ["erase_output_and_error_on_restart"];
    ON_EXIT_REMOVE = ["on_exit_remove", "onexitremove"];
    ON_EXIT_HOLD = ["on_exit_hold", "onexithold"];
    ON_EXIT_HOLD_REASON = ["on_exit_hold_reason", "onexitholdreason"];
    ON_EXIT_HOLD_SUBCODE = ["on_exit_hold_subcode", "onexitholdsubcode"];
    PERIODIC_HOLD = ["periodic_hold", "periodichold"];
    PERIODIC_HOLD_REASON = ["periodic_hold_reason", "periodicholdreason"];
    PERIODIC_HOLD_SUBCODE = ["periodic_hold_subcode", "periodicholdsubcode"];
    PERIODIC_RELEASE = ["periodic_release", "periodicrelease"];
    PERIODIC_REMOVE = ["periodic_remove", "periodicremove"];
    PERIODIC_VACATE = ["periodic_vacate", "periodicvacate"];
    MAX_RETRIES = ["max_retries", "jobmaxretries"];
    SUCCESS_EXIT_CODE = ["success_exit_code", "jobsuccessexitcode"];
    RETRY_UNTIL = ["retry_until", "retryuntil"];
    ALLOWED_JOB_DURATION = ["allowed_job_duration", "allowedjobduration"];
    ALLOWED_EXECUTE_DURATION = ["allowed_execute_duration", "allowedexecuteduration"];
    LEAVE_IN_QUEUE = ["leave_in_queue", "leavejobinqueue"];
    MAX_MATERIALIZE = ["max_materialize", "jobmaterializelimit"];
    MAX_IDLE = ["max_idle", "materialize_max_idle", "jobmaterializemaxidle"];
    NOTIFICATION = ["notification", "jobnotification"];
    JOB_LEASE_DURATION = ["job_lease_duration", "jobleaseduration"];
    KILL_SIG = ["kill_sig", "killsig"];
    MAX_JOB_RETIREMENT_TIME = ["max_job_retirement_time", "maxjobretirementtime"];
    JOB_MAX_VACATE_TIME = ["job_max_vacate_time", "jobmaxvacatetime"];
    MOVABLE = ["movable"];
    LABELS = ["labels"];
    AFFINITY = ["affinity"];
    ANTI_AFFINITY = ["anti_affinity"];
    SPREAD = ["spread"];
    DISRUPTION_BUDGET = ["disruption_budget", "disruptionbudget"];
    DISRUPTION_MIN_RUNNING = ["disruption_min_running", "disruptionminrunning"];
}

/// The table entry of a command or attribute that Kuntur does not implement.
#[derive(Clone, Copy)]
pub struct UnimplementedCommand {
    /// Whether it is an error rather than a warning.
    pub is_unsupported: bool,
    pub reason: &'static str,
    pub accepted_values: &'static str,
}

/// What a definition of a name does, beyond defining a macro.
pub enum CommandKind<'a> {
    /// A command in [`SUPPORTED`], or only a macro.
    Plain,
    /// `MY.Name`.
    Attribute(&'a str),
    /// `request_name`, for a custom resource.
    Resource(&'a str),
    /// `MY.Name`, for an attribute that only the schedd sets.
    Reserved,
    Unimplemented(UnimplementedCommand),
}

pub fn classify_name(name: &str) -> CommandKind<'_> {
    let strip_prefix = |prefix: &str| {
        let (head, rest) = name.split_at_checked(prefix.len())?;
        (head.eq_ignore_ascii_case(prefix) && !rest.is_empty()).then_some(rest)
    };
    if is_supported(name) {
        CommandKind::Plain
    } else if let Some(entry) = find_unimplemented_command(name) {
        CommandKind::Unimplemented(entry)
    } else if let Some(attribute) = strip_prefix("my.") {
        let is_reserved = attr::SCHEDD_MANAGED.contains(&attribute.into()) || *attr::JOB_STATUS == attribute;
        if is_reserved { CommandKind::Reserved } else { CommandKind::Attribute(attribute) }
    } else {
        strip_prefix("request_").map_or(CommandKind::Plain, CommandKind::Resource)
    }
}

/// Returns the entry for `name`, which is a command or `+` and an attribute.
pub fn find_unimplemented_command(name: &str) -> Option<UnimplementedCommand> {
    let find_entry = |groups: &[NameGroup], is_unsupported| {
        groups.iter().find_map(|group| {
            let (_, accepted_values) = group.iter().find(|(pattern, _)| matches_pattern(pattern, name))?;
            Some(UnimplementedCommand { is_unsupported, reason: group.reason, accepted_values })
        })
    };
    find_entry(UNSUPPORTED_COMMANDS, true).or_else(|| find_entry(IGNORED_COMMANDS, false))
}

pub fn is_supported(name: &str) -> bool {
    iter_supported().any(|spelling| spelling.eq_ignore_ascii_case(name))
}

fn iter_supported() -> impl Iterator<Item = &'static str> {
    SUPPORTED.iter().copied().flatten().copied()
}

/// Returns a "did you mean" suffix for a name that is not a command, such as `ouput`, `out` or `memory`.
pub fn suggest_command(name: &str) -> String {
    let is_longer_form = |known: &&str| {
        ["request_", "transfer_"]
            .iter()
            .any(|prefix| known.strip_prefix(prefix).is_some_and(|rest| matches_pattern(rest, name)))
    };
    let find_stream = || {
        let is_stream =
            |command: &&Command| command[1].strip_prefix("std").is_some_and(|rest| matches_pattern(rest, name));
        [INPUT, OUTPUT, ERROR].iter().find(is_stream).map(|command| command[0])
    };
    match find_stream().or_else(|| iter_known().find(|known| matches_pattern(known, name) || is_longer_form(known))) {
        Some(known) => format!("; did you mean {known}?"),
        None => format_suggestion(name, iter_known()),
    }
}

fn iter_known() -> impl Iterator<Item = &'static str> {
    let others = IGNORED_COMMANDS.iter().chain(UNSUPPORTED_COMMANDS).flat_map(NameGroup::iter).map(|(name, _)| name);
    iter_supported().chain(others).filter(|name| !name.contains(['.', '*', '+']))
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    fn normalize(text: &str) -> impl Iterator<Item = u8> {
        text.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    match pattern.strip_suffix('*') {
        Some(prefix) => name.get(..prefix.len()).is_some_and(|head| head.eq_ignore_ascii_case(prefix)),
        None => normalize(pattern).eq(normalize(name)),
    }
}
