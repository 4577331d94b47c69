//! HTCondor's `use` templates that Kuntur does not implement.

use super::ignored_knobs::{
    CREDENTIALS_REASON, DAEMON_LIST_REASON, MONITORING_REASON, RUNTIME_CONFIG_REASON, SCHEDD_CRON_REASON,
    SECURITY_REASON,
};
use super::{NameGroup, name_group};

/// The templates without effect, by reason.
#[rustfmt::skip]
pub const IGNORED_TEMPLATES: &[NameGroup] = &[
    name_group(DAEMON_LIST_REASON,
        "ROLE:CentralManager ROLE:Execute ROLE:Personal ROLE:Submit FEATURE:ChildCollector FEATURE:PelicanCache"),
    name_group(SECURITY_REASON, "SECURITY:FIPS SECURITY:Strong SECURITY:With_Authentication"),
    name_group(CREDENTIALS_REASON, "FEATURE:KRB FEATURE:OAUTH"),
    name_group(MONITORING_REASON, "FEATURE:ADSTASH FEATURE:GANGLIA"),
    name_group(RUNTIME_CONFIG_REASON, "FEATURE:Remote_Config FEATURE:Remote_Runtime_Config"),
    name_group(SCHEDD_CRON_REASON, "FEATURE:ScheddCronOneShot FEATURE:ScheddCronPeriodic FEATURE:ScheddCronContinuous"),
    name_group("its macros and attributes are always defined",
        "FEATURE:Policy_Expr_Fragments FEATURE:GPUsMonitor POLICY:Startd_Publish_CpusUsage"),
    name_group("it is for checkpoints, annexes or transfer plug-ins, and Kuntur rejects a job that needs them",
        "FEATURE:DefaultCheckpointDestination POLICY:OnlyRegisteredCheckpointDestinations FEATURE:HPC_Annex
        FEATURE:PelicanRetryPolicy"),
];

/// The unsupported templates, each group with its nearest equivalent.
#[rustfmt::skip]
pub const UNSUPPORTED_TEMPLATES: &[NameGroup] = &[
    name_group("use `POLICY : Desktop` or `POLICY : Always_Run_Jobs`, and restrict the hours with `ClockMin` and `ClockDay` in `START`",
        "POLICY:UWCS_Desktop POLICY:Desktop_Idle POLICY:Desktop_Hours FEATURE:Policy_Hours_To_Start
        FEATURE:UWCS_Desktop_Policy_Values FEATURE:TestingMode_Policy_Values"),
    name_group("a script's output is read when it exits; use `FEATURE : StartdCronPeriodic`",
        "FEATURE:StartdCronContinuous FEATURE:ContinuousCronHook FEATURE:Monitor"),
];
