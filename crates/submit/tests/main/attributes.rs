use kuntur_classad::{Ad, Context};

use crate::Fixture;

#[test]
fn defaults() {
    Fixture::assert_cases(&[
        (
            "",
            "{Cmd, Iwd, In, Out, Err, UserLog}",
            r#"{ "./run.sh",".","/dev/null","/dev/null","/dev/null",undefined }"#,
        ),
        ("", "{RequestCpus, RequestMemory, RequestDisk, RequestGPUs}", "{ 1,128,1048576,undefined }"),
        ("", "{JobUniverse, JobStatus, JobPrio, JobLeaseDuration, ClusterId, ProcId}", "{ 5,1,0,2400,7,0 }"),
        ("output = a\noutput =\nrequirements =\ntransfer_input_files =", "Out", "/dev/null"),
    ]);
}

#[test]
fn arguments_and_environment() {
    Fixture::assert_cases(&[
        (r#"arguments = -a   'b c' say\"hi\" x\y"#, "Args", r#"-a 'b c' say"hi" x\y"#),
        (r#"arguments = "'a b' ""c"" '' 'it''s'""#, "Arguments", r#"a' 'b "c" '' it''''s"#),
        ("xenon = 1\narguments = $(xenon)", "Args", "1"),
        ("args = x\narguments = -v $(args)", "Args", "-v x"),
        ("arguments = $ENV(LAB_A) $(Cluster) $(USERNAME) $(SUBMIT_FILE)", "Args", "1 7 ana job.sub"),
        ("environment = B=two words; A=x=y;", "Environment", "A=x=y B=two' 'words"),
        (r#"environment = "A=a;B=2 E= Q='""x""'""#, "Environment", r#"A=a;B=2 E= Q="x""#),
        ("getenv = True\nenvironment = LAB_A=job", "Environment", "LAB_A=job LAB_KEY=it''''s OTHER=a' 'b"),
        ("getenv = LAB_*, !*KEY", "Environment", "LAB_A=1"),
        ("getenv = LAB_A;OTHER", "Environment", "LAB_A=1 OTHER=a' 'b"),
        ("arguments = \"'$$([Cpus * 2])' $$(Name)\"", "Arguments", "'$$([Cpus * 2])' $$(Name)"),
        ("getenv = false", "Environment", ""),
    ]);
}

#[test]
fn sizes_round_up_in_steps_of_1024() {
    let sizes =
        "request_memory = $(s)\nrequest_disk = $(s)\nqueue s from (\n2000\n4GB\n1.5 g\n1500K\n4 GiB\n2048.0\n3 * 5\n)";
    Fixture::assert_cases(&[
        (sizes, "RequestMemory", "2000|4096|1536|2|4096|2048|15"),
        (sizes, "RequestDisk", "2000|4194304|1572864|1500|4194304|2048|15"),
        ("request_memory = undefined\nrequest_gpus = UNDEFINED", "{RequestMemory, RequestGPUs}", "{ 128,undefined }"),
        ("+Cores = 3\nRequestCpus = MY.Cores + 1", "RequestCpus", "4"),
        ("request_GPUs = 2\nrequest_Widgets = 3", "{RequestGPUs, RequestWidgets}", "{ 2,3 }"),
    ]);
}

#[test]
fn paths() {
    let lines = "initialdir = ./data/d/\ninput = in.txt\nstdout = out\nlog = ../log";
    Fixture::assert_cases(&[
        (lines, "{Cmd, Iwd, In, Out, UserLog}", r#"{ "./run.sh","./data/d","in.txt","out","./data/d/../log" }"#),
        ("transfer_executable = false\ninitialdir = data", "Cmd", "./data/run.sh"),
        ("transfer_executable = false\nshould_transfer_files = NO\nremote_initialdir = /far", "Cmd", "/far/run.sh"),
        ("erase_output_and_error_on_restart = false", "JobUmask", "23"),
        ("executable = /opt/only/there\ntransfer_executable = false", "Cmd", "/opt/only/there"),
    ]);
}

#[test]
fn scheduling() {
    Fixture::assert_cases(&[
        ("priority = $(p)\nqueue p in (-2147483648 2147483647)", "JobPrio", "-2147483648|2147483647"),
        ("accounting_group = lab.optics", "AccountingGroup", "lab.optics.ana"),
        ("accounting_group = lab\naccounting_group_user = ben", "{AcctGroup, AcctGroupUser}", r#"{ "lab","ben" }"#),
        ("accounting_group_user = ben", "AccountingGroup", "ben"),
        ("nice_user = true", "{AccountingGroup, MaxJobRetirementTime}", r#"{ "nice-user.ana",0 }"#),
        ("concurrency_limits = Solver:2, database", "ConcurrencyLimits", "database,solver:2"),
        (
            "disruption_budget = web\ndisruption_min_running = 2",
            "{DisruptionBudget, DisruptionMinRunning}",
            r#"{ "web",2 }"#,
        ),
        ("movable = $(m)\nqueue m in (Yes no true)", "Movable", "true|false|true"),
        ("movable = ProcId > 0\nqueue 2", "Movable", "false|true"),
        ("kill_sig = $(s)\nqueue s in (2 usr1 SIGQUIT)", "KillSig", "SIGINT|SIGUSR1|SIGQUIT"),
        ("job_max_vacate_time = 9\nmax_job_retirement_time = 60", "JobMaxVacateTime + MaxJobRetirementTime", "69"),
        ("JobBatchName = \"night scan\"", "JobBatchName", "night scan"),
        ("hold = $(Process) == 1\nqueue 3", "{JobStatus, HoldReasonCode}", "{ 1,undefined }|{ 5,15 }|{ 1,undefined }"),
        ("ShouldTransferFiles = False\nUniverse = VANILLA\nNotification = Never", "ShouldTransferFiles", "NO"),
    ]);
}

#[test]
fn labels_and_affinity_rules() {
    let all = "{JobLabels, Affinity, AntiAffinity, Spread}";
    Fixture::assert_cases(&[
        ("", all, "{ undefined,undefined,undefined,undefined }"),
        (
            "labels = Web, v1.2\naffinity = db:Rack, cache\nanti_affinity = \"web\"\nspread = WEB : Zone : 2",
            all,
            r#"{ "Web, v1.2","db:Rack, cache","web","WEB : Zone : 2" }"#,
        ),
        ("labels = shard$(Process)\nqueue 2", "JobLabels", "shard0|shard1"),
        ("affinity = db:Rack\nanti_affinity = db", "{Affinity, AntiAffinity}", r#"{ "db:Rack","db" }"#),
        ("labels = web\nanti_affinity = $(labels)", "{JobLabels, AntiAffinity}", r#"{ "web","web" }"#),
        // A file's own variables may have these names.
        (
            "labels = data/y.csv\narguments = $(Labels) $(spread)\nqueue spread in (0.5)",
            "{Args, JobLabels, Spread}",
            r#"{ "data/y.csv 0.5",undefined,undefined }"#,
        ),
    ]);
}

#[test]
fn file_transfer() {
    let mode = "{ShouldTransferFiles, WhenToTransferOutput}";
    let program = "{Cmd, TransferExecutable}";
    Fixture::assert_cases(&[
        ("", mode, r#"{ "IF_NEEDED","ON_EXIT" }"#),
        ("when_to_transfer_output = on_exit_or_evict", mode, r#"{ "YES","ON_EXIT_OR_EVICT" }"#),
        ("universe = local\nshould_transfer_files = YES", mode, r#"{ "NO",undefined }"#),
        ("transfer_input_files = items.txt , data/,http://h/x,", "TransferInput", "items.txt,data/,http://h/x"),
        (
            "transfer_input_files = $$(Site).db\ninput = $$(Site)/in",
            "{TransferInput, In}",
            r#"{ "$$(Site).db","$$(Site)/in" }"#,
        ),
        ("transfer_input_files = later\nskip_filechecks = true", "TransferInput", "later"),
        ("transfer_output_files = \"\"", "size(TransferOutput)", "0"),
        (r#"transfer_output_remaps = "a\=b = c;""#, "TransferOutputRemaps", r"a\=b = c;"),
        (
            "stream_error = true\ntransfer_output = false\noutput = /no/where",
            "{StreamErr, TransferOut}",
            "{ true,false }",
        ),
        ("should_transfer_files = YES\nexecutable = items.txt", program, r#"{ "./items.txt",undefined }"#),
        ("should_transfer_files = YES\ntransfer_executable = false", program, r#"{ "run.sh",false }"#),
        (
            "executable =\nshell = wc *.txt > n # 2",
            "{Cmd, Arguments}",
            r##"{ "/bin/sh","-c wc' '*.txt' '>' 'n' '#' '2" }"##,
        ),
        ("ShouldTransferFiles = False\nRemote_Initialdir = /far\noutput = o", "{Iwd, Out}", r#"{ "/far","./o" }"#),
    ]);
}

#[test]
fn a_name_of_kunturs_own_commands_that_the_file_refers_to_is_a_variable() {
    let names = "labels affinity anti_affinity spread min_machine_count allocation_rule on_member_loss replacement_timeout \
        parallel_shutdown_policy priority_class never_preempts movable disruption_budget disruption_min_running";
    let fixture = Fixture::new();
    let expected = fixture.build_ads(&Fixture::create_file("arguments = cosine"));
    for name in names.split_whitespace() {
        for lines in [
            format!("{name} = cosine\narguments = $({name})"),
            format!("arguments = $Fn({})\nqueue {name} in cosine", name.to_uppercase()),
            format!("{name} = cosine\narguments = $(x)\nqueue x in $({name}:none)"),
            format!("{name} = x\nif defined {name}\narguments = cosine\nendif"),
        ] {
            assert_eq!(fixture.build_ads(&Fixture::create_file(&lines)), expected, "{lines}");
        }
    }
    Fixture::assert_cases(&[("labels = web\narguments = $$(labels) $ENV(labels) (labels)", "JobLabels", "web")]);
}

#[test]
fn a_gang_command_that_a_parallel_job_refers_to_is_still_a_command() {
    let lines = "universe = parallel\nmachine_count = 4\nmin_machine_count = 2\narguments = $(min_machine_count)";
    Fixture::assert_cases(&[(lines, "{MinHosts, MaxHosts}", "{ 2,4 }")]);
}

#[test]
fn the_default_disk_request_covers_the_inputs() {
    let fixture =
        Fixture { config: kuntur_config::Config::parse("JOB_DEFAULT_REQUESTDISK = 1024").unwrap(), ..Fixture::new() };
    std::fs::write(fixture.directory.path().join("data/d/big"), vec![1; 4 << 20]).unwrap();
    std::fs::File::create(fixture.directory.path().join("data/d/sparse")).unwrap().set_len(4 << 30).unwrap();
    let disk = |lines| fixture.evaluate_jobs(&Fixture::create_file(lines), "RequestDisk / 1024");
    assert_eq!(disk("queue transfer_input_files in (items.txt data)"), "1|5");
    assert_eq!(disk("transfer_input_files = data\nrequest_disk = 2M"), "2");
}

#[test]
fn policy() {
    Fixture::assert_cases(&[
        (
            "",
            "{OnExitRemove, PeriodicHold, LeaveJobInQueue, JobMaxRetries}",
            "{ undefined,undefined,undefined,undefined }",
        ),
        ("max_idle = 5\nmax_materialize = 9", "{JobMaterializeMaxIdle, JobMaterializeLimit}", "{ 5,9 }"),
        (
            "allowed_job_duration = 2 * 60\nPeriodicVacate = true",
            "{AllowedJobDuration, PeriodicVacate}",
            "{ 120,true }",
        ),
        ("retry_request_memory = 512, 2 GB", "RetryRequestMemory", "{ 512,2048 }"),
        ("retry_request_memory_max = 1G", "RetryRequestMemory", "{ 1024 }"),
        (
            "retry_request_memory_max = 1G\nretry_request_memory_increase = 400",
            "RetryRequestMemory",
            "{ 528,928,1024 }",
        ),
        (
            "retry_request_memory_max = 2G\nretry_request_memory_increase = RequestMemory * 4",
            "RetryRequestMemory",
            "{ 512,2048 }",
        ),
    ]);
}

#[test]
fn a_job_is_retried_until_any_exit_condition_is_true() {
    // Each case has `NumJobCompletions` and the last run's exit code.
    let cases = [
        ("max_retries = 1", 1, 3, false),
        ("max_retries = 1", 2, 3, true),
        ("success_exit_code = 3", 1, 3, true),
        ("success_exit_code = 3", 2, 0, false),
        ("retry_until = ExitCode > 5 ? true : false", 3, 1, true),
        ("max_retries = 9\non_exit_remove = ExitCode == 4", 1, 4, true),
    ];
    let fixture = Fixture::new();
    for (lines, completion_count, code, expected) in cases {
        let job = fixture
            .build_ads(&Fixture::create_file(lines))
            .remove(0)
            .with("NumJobCompletions", completion_count)
            .with("ExitCode", code);
        assert_eq!(job.value("OnExitRemove").as_bool(), Some(expected), "{lines}, run {completion_count}, code {code}");
    }
}

#[test]
fn containers() {
    let docker = "{WantDocker, DockerImage, Cmd, TransferExecutable}";
    Fixture::assert_cases(&[
        ("universe = docker\ndocker_image = debian:12\nexecutable =", docker, r#"{ true,"debian:12","",false }"#),
        ("docker_image = docker://a\nexecutable = /opt/tool", docker, r#"{ true,"a","/opt/tool",false }"#),
        ("docker_image = a", docker, r#"{ true,"a","./run.sh",undefined }"#),
        ("container_image = tools.sif", "{WantContainer, WantSIF, ContainerImage}", r#"{ true,true,"./tools.sif" }"#),
        (
            "container_image = /images/a/\ncontainer_target_dir = /w",
            "{ContainerImage, ContainerTargetDir}",
            r#"{ "/images/a","/w" }"#,
        ),
    ]);
}

#[test]
fn custom_attributes() {
    Fixture::assert_cases(&[
        ("+Label = \"part $(Process)\"\nqueue 2", "Label", "part 0|part 1"),
        ("MY.Id = \"$(Cluster).$(Process)\"\noutput = w-$F(MY.Id)", "Out", "w-7.0"),
        ("+Path = \"a\\b\"", "Path", "a\\b"),
        ("+Size = $(Size)\nSize = 3", "Size", "3"),
        ("+JobPrio = 9\npriority = $(Process)\nqueue 2", "JobPrio", "9|9"),
        ("+Tag = 1\nqueue\n+Tag =\nqueue", "Tag", "1|undefined"),
    ]);
}

#[test]
fn requirements_exclude_machines_that_cannot_run_the_job() {
    let matching_slot: Ad =
        "Arch = \"Z80\"\nOpSys = \"CPM\"\nFileSystemDomain = \"lab\"\nCpus = 2\nMemory = 128\nDisk = 1048576"
            .parse()
            .unwrap();
    let slot_with =
        |name: &str, value: &str| matching_slot.clone().with(name, value.parse::<kuntur_classad::Expr>().unwrap());
    let remote_slot_with = |name, value| slot_with(name, value).with("FileSystemDomain", "far");
    let container_slot_with = |kind| {
        remote_slot_with(kind, "true").with("HasContainer", true).with("HasFileTransfer", true).with("OpSys", "DOS")
    };
    let gpu = |capability, memory, version| {
        format!("[Capability = {capability}; GlobalMemoryMb = {memory}; MaxSupportedVersion = {version}]")
    };
    let gpus = slot_with("AvailableGPUs", &format!("{{{}, {}}}", gpu(7.5, 16384, 11080), gpu(9.0, 81920, 12010)));
    let cases = [
        ("", remote_slot_with("HasFileTransfer", "true"), true),
        ("should_transfer_files = NO", remote_slot_with("HasFileTransfer", "true"), false),
        ("should_transfer_files = YES", matching_slot.clone(), false),
        ("transfer_input_files = HTTP://h/a", slot_with("HasFileTransferPluginMethods", "\"ftp,http\""), true),
        ("transfer_input_files = osdf:///a", slot_with("HasFileTransferPluginMethods", "\"ftp,http\""), false),
        ("universe = local", Ad::new(), true),
        ("docker_image = a", container_slot_with("HasDocker"), true),
        ("docker_image = a", container_slot_with("HasSIF"), false),
        ("container_image = docker://a", container_slot_with("HasDockerURL"), true),
        ("container_image = /a.sif", container_slot_with("HasSIF"), true),
        ("container_image = /a", container_slot_with("HasSIF"), false),
        ("container_image = tools.sif", container_slot_with("HasSIF"), false),
        ("request_gpus = 2\ngpus_minimum_memory = 16G\ngpus_minimum_runtime = 11.8", gpus.clone(), true),
        ("request_gpus = 2\ngpus_minimum_runtime = 12", gpus.clone(), false),
        ("request_gpus = 1\ngpus_minimum_capability = 8\ngpus_maximum_capability = 8.9", gpus.clone(), false),
        ("request_gpus = 2\nrequire_gpus = true || false\ngpus_minimum_memory = 20000", gpus.clone(), false),
        ("", matching_slot.clone(), true),
        ("", slot_with("Arch", "\"ARM\""), false),
        ("", slot_with("OpSys", "\"DOS\""), false),
        ("", slot_with("Memory", "127"), false),
        ("", slot_with("Disk", "5"), false),
        ("should_transfer_files = NO", slot_with("FileSystemDomain", "\"far\""), false),
        ("should_transfer_files = IF_NEEDED", slot_with("FileSystemDomain", "\"far\""), false),
        ("requirements = arch == \"ARM\"", slot_with("Arch", "\"ARM\""), true),
        ("requirements = false || Memory > 1 // any", slot_with("Memory", "127"), false),
        ("request_cpus = 3", matching_slot.clone(), false),
        ("+RequestCpus = 3", matching_slot.clone(), false),
        ("request_gpus = 0\nrequest_widgets = 0", matching_slot.clone(), true),
        ("request_gpus = 1", matching_slot.clone(), false),
        ("request_widgets = 2", slot_with("Widgets", "1"), false),
        ("request_widgets = 2", slot_with("Widgets", "2"), true),
    ];
    let fixture = Fixture::new();
    for (lines, slot, expected) in cases {
        let job = &fixture.build_ads(&Fixture::create_file(lines))[0];
        assert_eq!(Context::new(job).target(&slot).attribute("Requirements").holds(), expected, "{lines} on {slot}");
    }
}

#[test]
fn settings_precede_the_file_and_appended_lines_follow_it() {
    let mut file =
        Fixture::create_file("colour = file\narguments = $(colour) $(shape)\nbatch_name = file\nqueue\nqueue");
    file.settings = vec!["colour=line".into(), "shape=round".into()];
    file.append = vec!["arguments = $(arguments) more".into()];
    file.batch_name = Some("trial".into());
    let fixture = Fixture::new();
    assert_eq!(fixture.evaluate_jobs(&file, "Args"), "file round more|file round more");
    assert_eq!(fixture.evaluate_jobs(&file, "JobBatchName"), "trial|trial");

    let mut file = kuntur_submit::SubmitFile::from_text("executable = run.sh\narguments = $(x)$(Step)", "job.sub");
    assert!(
        file.build_jobs(&fixture.create_options())
            .unwrap_err()
            .to_string()
            .starts_with("job.sub: there is no queue statement")
    );
    file.queue = Some("2 x in (a b)".into());
    assert_eq!(fixture.evaluate_jobs(&file, "Args"), "a0|a1|b0|b1");
}

#[test]
fn gangs() {
    let gang = |lines: &str| format!("universe = Parallel\nmachine_count = 4\n{lines}");
    let failure_policy = "{OnMemberLoss, ReplacementTimeout, ParallelShutdownPolicy}";
    Fixture::assert_cases(&[
        (&gang(""), "{JobUniverse, MinHosts, MaxHosts, AllocationRule}", "{ 11,4,4,undefined }"),
        (&gang("min_machine_count = 2\nallocation_rule = 2"), "{MinHosts, AllocationRule}", r#"{ 2,"2" }"#),
        (&gang(""), failure_policy, r#"{ "restart",undefined,"WAIT_FOR_NODE0" }"#),
        (
            &gang("on_member_loss = WAIT\nreplacement_timeout = 5\n+ParallelShutdownPolicy = \"WAIT_FOR_ALL\""),
            failure_policy,
            r#"{ "wait",5,"WAIT_FOR_ALL" }"#,
        ),
        (&gang("arguments = $(node)\ninput = in.$(Node)"), "{Arguments, In}", r#"{ "$$(Node)","in.$$(Node)" }"#),
        (&gang("docker_image = debian"), "{JobUniverse, WantDocker}", "{ 11,true }"),
        ("node = mine\nmachine_count = 1\narguments = $(Node)", "{Args, MaxHosts}", r#"{ "mine",undefined }"#),
    ]);
    let warnings = Fixture::new().submit(&gang("output = out\nerror = $(Node)")).unwrap().warnings;
    let warnings: Vec<_> = warnings.iter().map(ToString::to_string).collect();
    assert_eq!(warnings, ["job.sub:4: output: every member writes out; put $(Node) in the name"]);
}
