//! HTCondor's knobs that Kuntur rejects, because ignoring them would change who may do what or which job runs where.

use super::{NameGroup, name_group};

/// The unsupported knobs, each group with its nearest equivalent. `<n>` matches a number and `<x>` any text.
#[rustfmt::skip]
pub const UNSUPPORTED_KNOBS: &[NameGroup] = &[
    name_group("only a job's owner and the admins may change it; `kuntur invite admin` adds an admin",
        "QUEUE_ALL_USERS_TRUSTED=false IGNORE_DOMAIN_FOR_JOB_OWNER_CHECK=false"),
    name_group("a job runs as its submitter if its `UID_DOMAIN` is the machine's; to prevent that, set `STARTER_ALLOW_RUNAS_OWNER = false`",
        "TRUST_UID_DOMAIN=true"),
    name_group("restrict who submits what with `SUBMIT_REQUIREMENT_NAMES`",
        "ALLOW_SUBMIT_FROM_KNOWN_USERS_ONLY=false JOB_OWNER_MUST_BE_FROM_UID_DOMAIN SUBMIT_ALLOW_GETENV=true
        SUBMIT_REQUEST_MISSING_UNITS SUBMIT_PREVENT_MULTI_QUEUE=false ENABLE_URL_TRANSFERS=true LIMIT_DIRECTORY_ACCESS
        MAX_TRANSFER_INPUT_MB=-1 MAX_TRANSFER_OUTPUT_MB=-1 PROTECTED_URL_TRANSFER_MAPFILE"),
    name_group("transforms and `SUBMIT_REQUIREMENT_NAMES` also apply to edits, so protect an attribute with one of them",
        "IMMUTABLE_JOB_ATTRS PROTECTED_JOB_ATTRS SECURE_JOB_ATTRS SYSTEM_IMMUTABLE_JOB_ATTRS SYSTEM_PROTECTED_JOB_ATTRS
        SYSTEM_SECURE_JOB_ATTRS"),
    name_group("a host joins with a token, and `kuntur revoke` removes it", "COLLECTOR_REQUIREMENTS"),
    name_group("a submitter's name ends in `UID_DOMAIN`, and nice users are in the group `nice-user`",
        "ACCOUNTING_DOMAIN NICE_USER_ACCOUNTING_GROUP_NAME=nice-user SCHEDDS_ARE_SUBMITTERS=false
        SCHEDDS_ARE_SUBMITTERS_FOR_FLOCKERS=false"),
    name_group("groups are served by usage over quota, and share unused quota with `GROUP_ACCEPT_SURPLUS`",
        "GROUP_AUTOREGROUP=false GROUP_AUTOREGROUP_<x>=false GROUP_SORT_EXPR NEGOTIATOR_STRICT_ENFORCE_QUOTA=true
        NEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT=true GROUP_DYNAMIC_MACH_CONSTRAINT=true"),
    name_group("change the order of users with `kuntur userprio`, and that of slots with `NEGOTIATOR_PRE_JOB_RANK`",
        "NEGOTIATOR_IGNORE_USER_PRIORITIES=false NEGOTIATOR_IGNORE_JOB_RANKS=false NEGOTIATOR_CROSS_SLOT_PRIOS=false
        NEGOTIATOR_DISCOUNT_SUSPENDED_RESOURCES=false NEGOTIATOR_PRIORITY_<x>_CONSTRAINT"),
    name_group("restrict matches with `START`",
        "NEGOTIATOR_JOB_CONSTRAINT=true
        START_VANILLA_UNIVERSE=true"),
    name_group("the negotiator copies no expressions into job ads; set them with `JOB_TRANSFORM_NAMES`",
        "NEGOTIATOR_MATCH_EXPRS"),
    name_group("parallel jobs preempt by `RANK` and `PREEMPTION_REQUIREMENTS`, as other jobs do",
        "SCHEDD_PREEMPTION_REQUIREMENTS=false SCHEDD_PREEMPTION_RANK ParallelSchedulingGroup"),
    name_group("Kuntur has no flocking and no job router; join the other machines to this pool, or run pilots on them",
        "FLOCK_TO FLOCK_HOSTS FLOCK_COLLECTOR_HOSTS FLOCK_NEGOTIATOR_HOSTS JOB_ROUTER_<x> STARTD_DIRECT_ATTACH_<x> SCHEDD_LOCAL_CM"),
    name_group("change submitted jobs with `JOB_TRANSFORM_NAMES`",
        "APPEND_REQUIREMENTS APPEND_REQ_VANILLA APPEND_RANK APPEND_RANK_VANILLA DEFAULT_RANK DEFAULT_RANK_VANILLA
        DEFAULT_UNIVERSE=vanilla JOB_DEFAULT_REQUESTGPUS=0 SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES=IF_NEEDED
        SUBMIT_GENERATE_CUSTOM_RESOURCE_REQUIREMENTS=true EXTENDED_SUBMIT_COMMANDS SUBMIT_TEMPLATE_<x> SYSTEM_SUBMIT_ATTRS
        STARTER_JOB_ENVIRONMENT JOB_INHERITS_STARTER_ENVIRONMENT=false ENVIRONMENT_FOR_<x> ENVIRONMENT_VALUE_FOR_<x>
        USE_DEFAULT_CONTAINER=false DEFAULT_CONTAINER_IMAGE"),
    name_group("limit the queue with `MAX_JOBS_PER_OWNER`, `MAX_JOBS_PER_SUBMISSION` and `MAX_LOCAL_JOBS`",
        "MAX_JOBS_SUBMITTED=2147483647 SUBMIT_MAX_PROCS_IN_CLUSTER=0 MAX_MATERIALIZED_JOBS_PER_CLUSTER"),
    name_group("use `SYSTEM_PERIODIC_HOLD`, `SYSTEM_PERIODIC_RELEASE` or `SYSTEM_ON_EXIT_HOLD`",
        "SYSTEM_ON_EXIT_<x> SYSTEM_ON_VACATE_COOL_DOWN SYSTEM_MAX_RELEASES=-1"),
    name_group("a removed job has `KILLING_TIMEOUT` to exit", "GRACEFULLY_REMOVE_JOBS=true"),
    name_group("only requests for cores, memory and disk are rounded", "MODIFY_REQUEST_EXPR_<x> CONSUMPTION_<x>"),
    name_group("give `submit_dag` the flag `-insert_sub_file`, `-include_env` or `-append`",
        "DAGMAN_INSERT_SUB_FILE DAGMAN_MANAGER_JOB_APPEND_GETENV DAGMAN_ON_EXIT_REMOVE"),
    name_group("set a node's attributes with `VARS`",
        "DAGMAN_INHERIT_ATTRS DAGMAN_INHERIT_ATTRS_PREFIX DAGMAN_NODE_RECORD_INFO DAGMAN_RECORD_MACHINE_ATTRS"),
    name_group("expressions have only the built-in functions, and the daemons load no plug-ins",
        "CLASSAD_USER_LIBS CLASSAD_USER_PYTHON_MODULES STRICT_CLASSAD_EVALUATION=false PLUGINS PLUGIN_DIR"),
    name_group("Kuntur has no hooks, and runs only jobs from a schedd",
        "<x>_JOB_HOOK_KEYWORD SHADOW_JOB_HOOK_KEYWORD <x>_HOOK_<x> FetchWorkDelay ENABLE_BACKFILL=false"),
    name_group("use the knob without this suffix",
        "WANT_SUSPEND_VANILLA SUSPEND_VANILLA CONTINUE_VANILLA PREEMPT_VANILLA WANT_VACATE_VANILLA KILL_VANILLA"),
    name_group("a draining machine starts no jobs", "DEFAULT_DRAINING_START_EXPR=false"),
    name_group("a slot has no attributes of other slots; publish a shared value with `STARTD_CRON_JOBLIST`",
        "STARTD_SLOT_ATTRS STARTD_SLOT_EXPRS STARTD_EVAL_SLOT_ATTRS STARTD_LATCH_EXPRS"),
    name_group("a slot can override only the `SLOT_TYPE_<n>_*` knobs and the macros that `STARTD_ATTRS` lists",
        "SLOT_TYPE_<n>_BACKFILL=false SLOT_TYPE_<n>_<x> SLOT<n>_<x> STARTD_RESOURCE_PREFIX=slot"),
    name_group("a cron script's attributes go to every slot; set its directory and environment in a wrapper",
        "STARTD_CRON_<x>_CWD STARTD_CRON_<x>_ENV STARTD_CRON_<x>_SLOTS STARTD_CRON_<x>_CONDITION STARTD_CRON_<x>_METRICS"),
    name_group("set what the machine offers with `MEMORY`, `DISK` and `MACHINE_RESOURCE_<name>`; `NVIDIA_SMI` discovers GPUs",
        "MACHINE_RESOURCE_NAMES=GPUs OFFLINE_MACHINE_RESOURCE_<x>
        MACHINE_RESOURCE_INVENTORY_GPUs=<x>condor_gpu_discovery-properties|<x>condor_gpu_discovery-properties-extra
        GPU_DISCOVERY_EXTRA=-extra|-nested|-not-nested STARTD_DETECT_GPUS=-properties|-properties-extra"),
    name_group("a job is limited to its slot's memory, or with `ENFORCE_MEMORY = false` not at all",
        "CGROUP_HARD_MEMORY_LIMIT_EXPR CGROUP_SOFT_MEMORY_LIMIT_EXPR STARTER_RLIMIT_AS=0"),
    name_group("jobs are isolated by their uids or by Landlock, and can use `container_image`",
        "USE_PID_NAMESPACES=false NAMED_CHROOT NO_JOB_NETWORKING=false GLEXEC_JOB=false ENCRYPT_EXECUTE_DIRECTORY=false
        STARTD_ENCRYPT_EXECUTE_DISK=false"),
    name_group("a container has the machine's network, and the mounts in `CONTAINER_BINDS`, `SINGULARITY_BIND_EXPR` and `DOCKER_MOUNT_VOLUMES`",
        "DOCKER_NETWORKS=host DOCKER_EXTRA_ARGUMENTS DOCKER_MAP_ALL_GPUS=false SINGULARITY_MOUNT_HOME=false
        SINGULARITY_EXTRA_ARGUMENTS SINGULARITY_<x>"),
];
