//! HTCondor's knobs, templates and predefined macros.

use std::collections::BTreeSet;

use kuntur_classad::{Ad, Context};
use kuntur_config::htcondor::{IGNORED_KNOBS, NameGroup, UNSUPPORTED_KNOBS};
use kuntur_config::macros::iter_template_names;
use kuntur_config::{Config, knobs, split_address};

use crate::{assert_rejected, format_warnings};

fn list_ignored_names(text: &str) -> String {
    let config = Config::parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
    assert_eq!(format_warnings(&config), [""; 0], "{text}");
    config.get_ignored_settings().iter().map(|setting| setting.name.as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn no_name_has_two_classes() {
    let unimplemented = IGNORED_KNOBS.iter().chain(UNSUPPORTED_KNOBS).flat_map(NameGroup::iter).map(|(name, _)| name);
    let mut names = BTreeSet::new();
    let all_names = knobs::iter().map(|knob| knob.name).chain(unimplemented).chain(iter_template_names());
    let duplicates: Vec<_> = all_names.filter(|name| !names.insert(name.to_ascii_lowercase())).collect();
    assert_eq!(duplicates, [""; 0]);
}

#[test]
fn every_listed_knob_behaves_as_its_table_says() {
    let instantiate = |pattern: &str| pattern.replace("<n>", "1").replace("<x>", "zz");
    for group in IGNORED_KNOBS {
        let names: Vec<_> = group.iter().map(|(name, _)| instantiate(name)).collect();
        assert_eq!(list_ignored_names(&format!("{} = 7", names.join(" = 7\n"))), names.join(" "));
    }
    for (name, accepted_values) in UNSUPPORTED_KNOBS.iter().flat_map(NameGroup::iter) {
        let name = instantiate(name);
        assert_rejected(&format!("\n{name} = other"), &format!(":2: {name} is not supported: "));
        for value in accepted_values.split_terminator('|') {
            assert_eq!(list_ignored_names(&format!("{name} = {}", instantiate(value))), name);
        }
    }
}

#[test]
fn settings_without_effect_are_listed_unless_a_policy_uses_them() {
    let cases = [
        ("use ROLE : Execute, Submit\nuse security:strong", "ROLE:Execute ROLE:Submit SECURITY:Strong"),
        ("GROUP_AUTOREGROUP = No\nFLOCK_TO = $(NONE), $(NONE)", "GROUP_AUTOREGROUP"),
        ("LOG = /log\nSCHEDD_LOG = $(LOG)/$(NONE)", "LOG SCHEDD_LOG"),
        ("LOCAL_DIR = /var\nEXECUTE = $(LOCAL_DIR)/execute", ""),
        ("DedicatedScheduler = \"a\"\nSTARTD_ATTRS = DedicatedScheduler", ""),
        ("SLOT1_WEIGHT = 2\nDENY_USERS = \"ana@site\"\nRANK = $(SLOT1_WEIGHT) * (User != $(DENY_USERS))", ""),
        ("MASTER.UID_DOMAIN = a\nTOOL.SEC_CLIENT_INTEGRITY = NEVER", "MASTER.UID_DOMAIN TOOL.SEC_CLIENT_INTEGRITY"),
        ("NEGOTIATOR_DEPTH_FIRST = true\nNEGOTIATOR_POST_JOB_RANK = 1", "NEGOTIATOR_DEPTH_FIRST"),
        ("MINUTE = 60", ""),
    ];
    for (text, expected) in cases {
        assert_eq!(list_ignored_names(text), expected, "{text}");
    }
    let config = Config::parse("MAIL = a\nGROUP_QUOTA_ROUND_ROBIN_RATE = 1").unwrap();
    assert_eq!(config.find_with_prefix("GROUP_QUOTA_"), []);
    assert!(config.summarize_ignored_settings().unwrap().ends_with(": GROUP_QUOTA_ROUND_ROBIN_RATE, MAIL"));
}

#[test]
fn an_unsupported_setting_is_rejected_with_its_equivalent() {
    let cases = [
        ("GROUP_AUTOREGROUP_a = true", "GROUP_ACCEPT_SURPLUS"),
        ("FLOCK_TO = a\nRANK = size(\"$(FLOCK_TO)\")", ":1: FLOCK_TO is not supported"),
        ("STARTER.ENFORCE_DISK = true", "use the prefix STARTD"),
        ("SECOND = $(SCHEDD)\nSECOND.MAX_JOBS_PER_OWNER = 1", ":2: SECOND.MAX_JOBS_PER_OWNER is not supported"),
        ("CGROUP_MEMORY_LIMIT_POLICY = custom", ":1: CGROUP_MEMORY_LIMIT_POLICY = custom is not supported"),
        ("use POLICY : Desktop_Idle", ":1: the template POLICY:Desktop_Idle is not supported: use `POLICY : Desktop`"),
        ("use ROLE : Exeucte", "did you mean ROLE:Execute?"),
    ];
    for (text, expected) in cases {
        assert_rejected(text, expected);
    }
}

#[test]
fn an_access_rule_is_rejected_only_if_it_restricts_users() {
    let harmless_rules = [
        "ALLOW_WRITE = *",
        "ALLOW_WRITE = *.example.org, 10.0.0.0/8, fd00::/8",
        "ALLOW_WRITE = condor_pool@*, node7",
        "ALLOW_READ = *@*/*",
        "ALLOW_WRITE = *@*.example.org/10.*",
        "ALLOW_DAEMON = condor@*",
        "HOSTDENY_WRITE = node7",
        "DENY_WRITE = anonymous@*, *@unmapped, */node7",
        "use SECURITY : Recommended(condor)\nALLOW_WRITE = $(ALLOW_WRITE) ana@*",
    ];
    for rule in harmless_rules {
        assert_ne!(list_ignored_names(&format!("UID_DOMAIN = cs.example.org\n{rule}")), "", "{rule}");
    }
    let restrictions = [
        "ALLOW_WRITE = ana@cs.example.org, ben@cs.example.org/*",
        "SCHEDD.ALLOW_WRITE = ana/node7",
        "ALLOW_WRITE = ana@cs.example.org, *.workers.example.org",
        "COLLECTOR.ALLOW_READ = *@other.org",
        "ALLOW_WRITE_SCHEDD = +staff",
        "DENY_WRITE = anonymous@*, ana@*",
        "DENY_ADMINISTRATOR = ana@*",
        "DENY_READ = *",
    ];
    for rule in restrictions {
        assert_rejected(&format!("UID_DOMAIN = cs.example.org\n{rule}"), "restrict who submits with");
    }
}

#[test]
fn aliases_templates_and_predefined_macros_set_knobs() {
    let runtime_policy = |seconds| format!("MY.TotalJobRunTime > ({seconds})");
    let cases = [
        ("A = 1\nB = 2\nSTARTD_EXPRS = B\nSTARTD_ATTRS = A", "STARTD_ATTRS", "A B"),
        ("MaxVacateTime = 2 * $(MINUTE)", "MachineMaxVacateTime", "2 * 60"),
        ("MaxVacateTime = 1\nMachineMaxVacateTime = 2", "MachineMaxVacateTime", "2"),
        ("CGROUP_MEMORY_LIMIT_POLICY = Hard", "ENFORCE_MEMORY", "true"),
        ("CGROUP_MEMORY_LIMIT_POLICY = none", "ENFORCE_MEMORY", "false"),
        ("NEGOTIATOR_USE_SLOT_WEIGHTS = False", "SLOT_WEIGHT", "1"),
        ("START_LOCAL_UNIVERSE = TotalLocalJobsRunning < 3 * 5", "MAX_LOCAL_JOBS", "3 * 5"),
        ("START_SCHEDULER_UNIVERSE = TotalSchedulerJobsRunning < 9", "MAX_SCHEDULER_JOBS", "9"),
        ("START_LOCAL_UNIVERSE = False", "MAX_LOCAL_JOBS", "0"),
        ("START_LOCAL_UNIVERSE = True", "MAX_LOCAL_JOBS", "200"),
        ("DETECTED_CPUS = 8\nMAX_NUM_CPUS = 4", "NUM_CPUS", "min({8, min({8, 4})})"),
        ("NUM_CPUS = 8\nMAX_NUM_CPUS = 4", "NUM_CPUS", "8"),
        ("DETECTED_PHYSICAL_CPUS = 99\nCOUNT_HYPERTHREAD_CPUS = false", "NUM_CPUS", "99"),
        ("FULL_HOSTNAME = a\nDEFAULT_DOMAIN_NAME = org", "UID_DOMAIN", "a.org"),
        ("FULL_HOSTNAME = a.b\nDEFAULT_DOMAIN_NAME = org", "UID_DOMAIN", "a.b"),
        ("COLLECTOR_HOST = a:7000?sock=collector", "COLLECTOR_PORT", "7000"),
        ("COLLECTOR_HOST = a:$(COLLECTOR_PORT)", "COLLECTOR_PORT", "9618"),
        ("CONDOR_HOST = a:7000", "COLLECTOR_PORT", "9618"),
        ("EXECUTE = $(LOCAL_DIR)/execute", "EXECUTE", "./execute"),
        ("use POLICY : Hold_If_Runtime_Exceeds(9)\nMAX_JOB_RUNTIME = 2", "RUNTIME_EXCEEDED", &runtime_policy(2)),
        ("MAX_JOB_RUNTIME = 2\nuse POLICY : Hold_If_Runtime_Exceeds(9)", "RUNTIME_EXCEEDED", &runtime_policy(9)),
        ("use POLICY : Hold_If_Runtime_Exceeds(9), Limit_Job_Runtimes(5)", "RUNTIME_EXCEEDED", &runtime_policy(9)),
        ("use FEATURE : PeriodicCronHook(STARTD_CRON, a, 5m, /a, b)", "STARTD_CRON_a_EXECUTABLE", "/a"),
        ("LIBEXEC = /x\nuse FEATURE : CommonCloudAttributesGoogle(-a)", "STARTD_CRON_cloud_ARGS", "-a"),
    ];
    for (text, knob, expected) in cases {
        assert_eq!(Config::parse(text).unwrap().get_text(knob).unwrap(), expected, "{text}");
    }
    let get_rank = |text| Config::parse(text).unwrap().get_text("NEGOTIATOR_POST_JOB_RANK");
    assert_eq!(get_rank("NEGOTIATOR_DEPTH_FIRST = true"), get_rank("use POLICY : Pack"));
    assert_eq!(get_rank("NEGOTIATOR_DEPTH_FIRST = false"), get_rank(""));
}

#[test]
fn each_daemon_takes_its_own_branch_of_a_subsystem_condition() {
    let text = "if $(IsStartd)\nMEMORY = 768\nelse\nRANK = 5\nendif\nif $(IsSchedd)\nA = $(SUBSYSTEM)\nendif";
    let config = Config::parse(text).unwrap();
    let startd = config.for_daemon("STARTD");
    let schedd = config.for_daemon("SCHEDD");
    assert_eq!([startd.get_text("MEMORY").unwrap(), startd.get_text("RANK").unwrap()], ["768", "0"]);
    assert_eq!([schedd.get_text("A").unwrap(), schedd.get_text("RANK").unwrap()], ["SCHEDD", "5"]);
    assert_eq!((startd.get_text("A"), schedd.get_text("MEMORY")), (None, config.get_text("DETECTED_MEMORY")));
}

#[test]
fn a_detected_value_is_serialised_with_the_configuration() {
    let config = Config::parse("RANK = $(PID)").unwrap();
    assert!(serde_json::to_string(&config).unwrap().contains(&format!(r#""text":"{}""#, std::process::id())));
}

#[test]
fn addresses_are_split_into_host_and_port() {
    let cases = [
        ("a", ("a", None)),
        ("a:0", ("a", None)),
        ("a?sock=collector", ("a", None)),
        ("<10.0.0.1:7000?sock=collector>", ("10.0.0.1", Some(7000))),
        ("::1", ("::1", None)),
        ("[::1]", ("::1", None)),
        ("[::1]:7000", ("::1", Some(7000))),
    ];
    for (address, expected) in cases {
        assert_eq!(split_address(address), expected, "{address}");
    }
}

#[test]
fn a_start_condition_that_is_not_a_limit_is_rejected() {
    for condition in ["Owner == \"ana\"", "TotalLocalJobsRunning < 5 && Owner == \"ana\"", "TotalLocalJobsRunning <= 5"]
    {
        assert_rejected(
            &format!("START_LOCAL_UNIVERSE = {condition}"),
            ":1: START_LOCAL_UNIVERSE is supported only as",
        );
    }
}

#[test]
fn the_masters_shutdown_condition_is_added_to_the_startds() {
    let slot = Ad::new().with("DaemonStartTime", 5).with("Deadline", 9);
    for (text, expected) in [
        ("MASTER.DAEMON_SHUTDOWN = STARTD_StartTime =!= 5", false),
        ("MASTER.DAEMON_SHUTDOWN = time() > Deadline", true),
        ("MASTER.DAEMON_SHUTDOWN = false\nSTARTD.DAEMON_SHUTDOWN = Deadline == 9", true),
    ] {
        let condition = Config::parse(text).unwrap().for_daemon("STARTD").get_expr("DAEMON_SHUTDOWN").unwrap().unwrap();
        assert_eq!(Context::new(&slot).evaluate(&condition), expected.into(), "{text}");
    }
}
