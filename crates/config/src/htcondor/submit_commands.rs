//! HTCondor's submit commands that Kuntur does not implement, and the job attributes that request the same features.
//!
//! Underscores in a name are ignored, so `deferral_time` matches `DeferralTime`, and `*` ends an exact prefix. Every name
//! is accepted at the value `false`.

use super::{NameGroup, name_group};

/// Why the commands for notifications have no effect.
pub const NO_MAIL_REASON: &str = "Kuntur sends no mail";

/// The commands and attributes that do not affect a job's result, by reason.
#[rustfmt::skip]
pub const IGNORED_COMMANDS: &[NameGroup] = &[
    name_group(NO_MAIL_REASON, "notify_user email_attributes"),
    name_group("the event log has only the standard events and attributes",
        "submit_event_notes submit_event_user_notes ulog_execute_attrs job_ad_information_attrs"),
    name_group("container images are not transferred", "transfer_container container_is_common"),
    name_group("the syntax is detected from the quotes, and any script can be the executable",
        "allow_arguments_v1 allow_environment_v1 allow_startup_script"),
    name_group("group jobs with `batch_name`", "batch_id job_set"),
    name_group("a claim is reused at once for its user's next job", "keep_claim_idle next_job_start_delay"),
    name_group("the machine determines a job's account, limits, network and logs",
        "run_as_owner load_profile coresize want_job_networking starter_debug starter_log"),
    name_group("every transfer between hosts has TLS", "dont_encrypt_*"),
    name_group("a removed job gets its `kill_sig`", "remove_kill_sig"),
    name_group("Kuntur has no Chirp", "+WantIOProxy +WantRemoteIO +WantRemoteUpdates"),
    name_group("the job runs even if its outputs are newer than its inputs", "skip_if_dataflow +SkipIfDataflow"),
    name_group("Kuntur has no flocking", "+FlockTo"),
];

/// The unsupported commands and attributes, each group with its nearest equivalent.
#[rustfmt::skip]
pub const UNSUPPORTED_COMMANDS: &[NameGroup] = &[
    name_group("inputs can be `http`, `https` and `ftp` URLs; upload outputs from the job",
        "transfer_plugins public_input_files output_destination +OutputDestination +TransferPlugins"),
    name_group("use `initialdir` or `transfer_output_remaps`", "output_directory"),
    name_group("`request_disk` limits the scratch directory", "max_transfer_input_mb=-1 max_transfer_output_mb=-1"),
    name_group("inputs are read from the submit directory when the job starts", "stream_input copy_to_spool"),
    name_group("every transfer between hosts has TLS, and the scratch directory is not encrypted",
        "encrypt_input_files encrypt_output_files encrypt_execute_directory +EncryptExecuteDirectory"),
    name_group("keep the job's state on a shared file system, and restart the job with `on_exit_remove`",
        "checkpoint_exit_code checkpoint_destination transfer_checkpoint_files +SuccessCheckpointExitCode
        +SuccessCheckpointExitSignal +SuccessCheckpointExitBySignal +CheckpointExitCode +CheckpointExitSignal
        +CheckpointExitBySignal +WantFTOnCheckpoint +WantCheckpointSignal +CheckpointDestination"),
    name_group("make the executable a script that does this",
        "manifest manifest_dir stack_size primary_unix_group mount_under_scratch tool_daemon_* suspend_job_at_exec
        +PreCmd +PostCmd +ToolDaemonCmd"),
    name_group("Kuntur has no Chirp; follow a job with `kuntur tail`", "want_io_proxy"),
    name_group("only memory can be raised on a retry, with `retry_request_memory`", "retry_request_* on_evict_checks"),
    name_group("`kill_sig` and `job_max_vacate_time` set how a job is stopped",
        "want_graceful_removal hold_kill_sig kill_sig_timeout"),
    name_group("use `executable = /bin/true`, or `NOOP` in a DAG", "noop_job* +IsNoopJob"),
    name_group("write `requirements = time() >= START_TIME`, or submit from cron",
        "deferral_time deferral_window deferral_prep_time cron_minute cron_hour cron_day_of_month cron_month
        cron_day_of_week cron_prep_time cron_window +DeferralTime +CronMinute +CronHour +CronDayOfMonth +CronMonth
        +CronDayOfWeek"),
    name_group("use `concurrency_limits`", "concurrency_limits_expr"),
    name_group("use `require_gpus`", "gpus_minimum_* gpus_maximum_* cuda_version"),
    name_group("a container has the machine's network, and its runtime pulls an image that it lacks",
        "container_service_names docker_network_type=host docker_pull_policy docker_send_credentials"),
    name_group("use `universe = parallel` and `machine_count`",
        "want_parallel_scheduling parallel_script_shadow parallel_script_starter +WantParallelScheduling
        +WantParallelSchedulingGroups"),
    name_group("use `universe`", "+JobUniverse"),
    name_group("use `arguments` and `environment`, with the value in double quotes", "arguments2 environment2"),
    name_group("use `log`", "dagman_log"),
    name_group("use `job_machine_attrs`", "match_list_length"),
    name_group("Kuntur manages no credentials for jobs; list the file in `transfer_input_files`",
        "x509userproxy use_x509userproxy delegate_job_gsi_credentials_lifetime use_scitokens use_scitoken scitokens_file
        use_oauth_services use_oauth_service send_credential aws_access_key_id_file aws_secret_access_key_file aws_region
        s3_access_key_id_file s3_secret_access_key_file gs_access_key_id_file gs_secret_access_key_file"),
    name_group("there is no java universe; run `java` as the executable",
        "jar_files java_vm_args java_vm_arguments java_vm_arguments2"),
    name_group("there is no grid universe; add machines with `kuntur join -pilot`",
        "grid_resource batch_queue batch_project batch_runtime batch_extra_submit_args arc_application arc_data_staging
        arc_resources arc_rte cloud_label_* ec2_* gce_* azure_*"),
    name_group("there is no vm universe; use `container_image`",
        "vm_type vm_memory vm_disk vm_vcpus vm_macaddr vm_checkpoint vm_networking* vm_no_output_vm vm_vnc xen_*"),
];
