use kuntur_config::Config;
use kuntur_config::htcondor::{IGNORED_COMMANDS, UNSUPPORTED_COMMANDS};

use crate::Fixture;

#[test]
fn errors_name_the_line_and_the_cause() {
    let cases = [
        ("request_cpus 4", ":2: expected = after request_cpus"),
        ("executable =", ":3: the job has no executable"),
        ("executable = absent", ":2: executable: ./absent: No such file"),
        ("executable = items.txt", "not an executable file"),
        ("executable = dos.sh", "CRLF line endings"),
        ("executable = marked.sh", "byte-order mark"),
        ("initialdir = absent", ":2: initialdir: there is no directory ./absent"),
        ("input = data/$(d)/in.txt\nqueue d in (d e)", ":2: input: ./data/e/in.txt: No such file"),
        ("output = $(d)/out\nqueue d in (data logs)", ":2: output: there is no directory ./logs"),
        ("input = items.txt\noutput = items.txt", ":3: output: this would truncate the job's input"),
        ("log = logs/job.log", ":2: log: there is no directory ./logs"),
        ("error = data", ":2: error: data is a directory"),
        ("arguments = \"it's\"", ":2: arguments: a single quote is not closed"),
        ("arguments = \"a\" \"b\"", ":2: arguments: a value that starts with \""),
        ("arguments = -m \"a b\"", ":2: arguments: write \\\" for a double quote"),
        ("environment = \"A=1 B\"", ":2: environment: expected NAME=value, not `B`"),
        ("requirements = (a", ":2: requirements: not a ClassAd expression"),
        ("request_memory = 4GB # plenty", "# starts a comment only at the start of a line"),
        ("request_memory = \"4GB\"", ":2: request_memory: expected a number"),
        (
            "request_memroy = 4GB",
            ":2: request_memroy: this requests a custom resource called memroy; did you mean request_memory?",
        ),
        ("request_cpus = -1", "out of range"),
        ("request_disk = 1e30", "out of range"),
        ("priority = 2147483648", ":2: priority: 2147483648 is not between"),
        ("hold = maybe", ":2: hold: expected true or false"),
        ("kill_sig = SIGNAL", "there is no signal"),
        ("accounting_group = a b", "only letters"),
        ("accounting_group = lab\nnice_user = true", "a nice_user job is in the group nice-user"),
        ("concurrency_limits = a:0", "positive units"),
        ("concurrency_limits = a:b:2", "positive units"),
        ("concurrency_limits = a/b", "expected NAME or NAME:units"),
        ("concurrency_limits = :2", "expected NAME or NAME:units"),
        ("kill_sig = 0", "there is no signal"),
        ("disruption_budget = web", ":2: disruption_budget: this command needs disruption_min_running"),
        ("disruption_min_running = 2", ":2: disruption_min_running: this command needs disruption_budget"),
        ("disruption_budget = web\ndisruption_min_running = -1", "-1 is not between"),
        ("+PriorityEvictionGrace = 9999", "is set by the schedd"),
        ("+NumVacates = 0", ":2: MY.NumVacates is set by the schedd"),
        ("+totalsuspensions = 0", "is set by the schedd"),
        ("+VacateReason = \"none\"", "is set by the schedd"),
        ("max_job_retirement_time = -1", ":2: max_job_retirement_time: expected 0 or more seconds"),
        ("job_max_vacate_time = \"1h\"", ":2: job_max_vacate_time: expected 0 or more seconds"),
        ("+Title = my first job", "write +Title = \"my first job\""),
        ("+Owner = \"root\"", ":2: MY.Owner is set by the schedd"),
        ("queue n from seq 1 3", ":2: queue: cannot read ./seq 1 3"),
        ("queue x in (a b", ":2: this list is never closed"),
        ("queue a, b in (1 2)", "several need `from`"),
        ("queue in [::0] (a)", "positive step"),
        ("queue in [1] (a b)", "a slice is [start:end]"),
        ("queue -1", "negative"),
        ("queue ten", "expected an integer"),
        ("job_machine_attrs = Machine, 7up", ":2: job_machine_attrs: `7up` is not the name of an attribute"),
        ("queue 9223372036854775807 in (a b c)", "jobs (MAX_JOBS_PER_SUBMISSION)"),
        ("executable =\nexecutabel = run.sh", ":3: executabel is not a submit command; did you mean executable?"),
        ("executable = run.sh -v", "belongs in arguments"),
        ("input = $(nmae).txt\nqueue name in (items)", "\nwarning: job.sub:2: $(nmae) is not defined here"),
        ("input = items.txt # all", "\nwarning: job.sub:2: input: `# all` is part of the value"),
        ("requirements = \"Memory > 5\"", ":2: requirements: a string is never true"),
        ("transfer_input_files = items.txt, absent", ":2: transfer_input_files: ./absent: No such file"),
        ("transfer_input_files = items.txt dos.txt", "put commas between the names"),
        ("transfer_input_files = data/*.csv", "patterns are not expanded"),
        ("transfer_output_files = a\nshould_transfer_files = NO", ":2: transfer_output_files: no file is transferred"),
        (
            "should_transfer_files = IF_NEEDED\nwhen_to_transfer_output = ON_EXIT_OR_EVICT",
            "needs should_transfer_files = YES",
        ),
        ("transfer_output_remaps = \"a = b, c = d\"", ":2: transfer_output_remaps: expected \"name = path;"),
        ("remote_initialdir = /far", ":2: remote_initialdir: a directory other than initialdir needs"),
        ("log = $$(Name).log", "cannot use $$(...)"),
        ("periodic_hold_reason = ran too long", "write periodic_hold_reason = \"ran too long\""),
        ("allowed_job_duration = 2h", "expected 0 or more seconds"),
        ("max_idle = 0", "0 is not between 1 and"),
        ("retry_request_memory = 2G, 1G", "each amount must be more"),
        (
            "request_memory = 2G\nretry_request_memory_max = 1G",
            ":3: retry_request_memory_max: each amount must be more",
        ),
        ("retry_request_memory_increase = 1G", "this command needs retry_request_memory_max"),
        ("retry_request_memory_increase = 0\nretry_request_memory_max = 1G", "expected a size to add"),
        ("retry_request_memory_increase = 1\nretry_request_memory_max = 1T", "more than 100 steps"),
        ("gpus_minimum_runtime = new", "expected a CUDA version"),
        ("universe = docker", "universe = docker needs docker_image"),
        ("container_image = debian:12", "write docker://debian:12"),
        ("universe = local\ndocker_image = a", "cannot have a container"),
        ("universe = parallel", "universe = parallel needs machine_count"),
        ("universe = parallel\nmachine_count = 0", ":3: machine_count: 0 is not between 1 and 10000"),
        ("universe = parallel\nmachine_count = 2\nmin_machine_count = 3", "minimum size, 3, exceeds"),
        ("universe = parallel\nmachine_count = 3\nallocation_rule = 2", "no size from 3 to 3"),
        ("universe = parallel\nmachine_count = 2\nallocation_rule = any", ":4: allocation_rule: the allocation rule"),
        ("universe = parallel\nmachine_count = 2\nreplacement_timeout = 9", "this command needs on_member_loss = wait"),
        ("on_member_loss = fail", ":2: on_member_loss: this command needs universe = parallel"),
        ("universe = parallel\nmachine_count = 2\nlog = $(Node).log", ":4: log: a gang has one log"),
        (
            "erase_output_and_error_on_restart = false\nwhen_to_transfer_output = ON_EXIT_OR_EVICT",
            ":2: erase_output_and_error_on_restart: false is not supported",
        ),
        ("labels = app=web", ":2: labels: \"app=web\" is not a label"),
        ("labels = a b c d e f g h i j k l m n o p q", ":2: labels: a job may have 16 labels"),
        ("affinity = db web", "with commas between labels"),
        ("affinity = db:TARGET.Rack", "a machine's attribute must follow the label, as in db:Rack"),
        ("anti_affinity = db:Rack:2", ":2: anti_affinity: \"db:Rack:2\" is not a label, or a label and an attribute"),
        (
            "affinity = db:Rack\nanti_affinity = DB:rack",
            ":3: anti_affinity: this contradicts the job's affinity: it must share a Rack",
        ),
        ("spread = web:2", "as in web:Machine:2"),
        ("spread = web:Zone:0", ":2: spread: in \"web:Zone:0\", the skew must be a positive integer"),
        ("universe = local\naffinity = db", ":3: affinity: a job of the local universe"),
        // Unsupported features are rejected by name.
        ("universe = parallel\nmachine_count = 2\nqueue 2", "which HTCondor runs as one gang, is not supported"),
        ("universe = parallel\nmachine_count = 2\nallocation_rule = 1\non_member_loss = wait", "needs the allocation"),
        ("output_destination = a", ":2: output_destination is not supported"),
        ("transfer_output_remaps = \"a = s3://b/a?x=1\"", "a URL is not supported here"),
        ("output = https://h/out", ":2: output: a URL is not supported here"),
        ("container_image = oras://a", "oras:// is not supported"),
        ("machine_count = 2", ":2: machine_count: several machines need universe = parallel"),
        ("stream_input = true", ":2: stream_input is not supported"),
        ("DeferralTime = 5", ":2: DeferralTime is not supported"),
        ("+JobUniverse = 7", ":2: MY.JobUniverse is not supported"),
        ("executable =\ngrid_resource = x", ":3: grid_resource is not supported"),
        ("queue cron_hour in (1)", ":2: cron_hour is not supported"),
        ("universe = java", ":2: universe = java is not supported; use vanilla"),
    ];
    let fixture = Fixture::new();
    for (lines, expected) in cases {
        let error = fixture
            .submit(lines)
            .expect_err(lines)
            .to_string()
            .replace(fixture.directory.path().to_str().unwrap(), ".");
        assert!(error.starts_with("job.sub:") && error.contains(expected), "{lines:?} gave {error:?}");
    }
}

#[test]
fn likely_mistakes_get_one_warning_each() {
    let cases: [(&str, &[&str]); _] = [
        (
            "priority_class = top",
            &["job.sub:2: priority_class: this has no effect while the configuration has no PRIORITY_CLASS_NAMES"],
        ),
        ("ouput = a", &["job.sub:2: ouput is not a submit command and nothing uses it; did you mean output?"]),
        (
            "output = $(Proces)$(Process)\nqueue 9",
            &["job.sub:2: $(Proces) is not defined here, so it is empty; did you mean Process?"],
        ),
        (
            "request_cpu = 2\nqueue\nqueue",
            &["job.sub:2: request_cpu: this requests a custom resource called cpu; did you mean request_cpus?"],
        ),
        ("queue\nrequest_cpus = 8\nhold = true", &["job.sub:3: lines after the last queue statement have no effect"]),
        (
            "output = a\nstdout = b",
            &["job.sub:3: stdout has no effect, because another spelling of the command overrides it"],
        ),
        (
            "a = 1\nb_0 = $(a)\nb_1 = 2\nc = yes\nif $(c)\narguments = $(b_$(Process)) $(d:1)\nendif\n+X = 1\nqueue 2",
            &[],
        ),
    ];
    let fixture = Fixture::new();
    for (lines, expected) in cases {
        assert_eq!(
            fixture.submit(lines).unwrap().warnings.iter().map(ToString::to_string).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn a_lint_names_its_line_and_a_fix() {
    let cases = [
        ("memory = 4G", "did you mean request_memory?"),
        ("out = a", "did you mean output?"),
        ("rank = Memory + Mips", "rank: HTCondor publishes Mips and Kuntur does not"),
        ("output = a.out # results", "output: `# results` is part of the value; put a comment on a line of its own"),
        ("arguments = it's #2", "`#2` is part of the value"),
        ("queue arguments in a b # c", "queue: `# c` is part of the value"),
        ("+Project = physics", "if it is a string, write +Project = \"physics\""),
        ("+Project = TG-AB12", "write +Project = \"TG-AB12\""),
        ("+Project = 'big one'", "write +Project = \"big one\""),
        ("requirements = Cpus > 1 && (\"Site\" == \"home\")", "\"Site\" is a string, not the attribute"),
        ("requirements = 4000 < \"Memory\"", "write Memory without the quotes"),
        ("environment = \"A=1;B=2\"", "`A=1;B=2` is parsed as one variable"),
        ("environment = A=1 B=2", "write several as \"A=1 B=2\""),
        ("output = \"a.out\"", "output: the quotes are part of the file's name"),
        ("queue from noted.txt", "the row `# samples` creates a job"),
        ("queue name, size from (\nName,Size\na,1\n)", "looks like a header"),
        ("queue name, size from (\na,1\nleft lung,2\n)", "the row `left lung,2` has whitespace in a field"),
        ("queue name, size from (\n\"a\",1\n)", "has quotes"),
        ("queue name, size from (\na;1\n)", "has fewer fields"),
        ("queue name, size from (\na,1\n,\n)", "the row `,` has fewer fields"),
        ("environment = \"A=1; B=2\"", "`A=1;` is parsed as one variable"),
        ("output = out\nqueue 9", "output: jobs 7.0 and 7.1 both write out; put $(Cluster).$(Process) in the name"),
        ("error = $(x).err\nqueue x in (a b a)", "error: jobs 7.0 and 7.2 both write a.err"),
        ("output = $(Process)\nqueue\nexecutable = other.sh\nqueue", "jobs 7.0 and 8.0 both write 0"),
        ("transfer_output_files = plots, sum.csv\nqueue 2", "both write sum.csv; give each its own name"),
        ("transfer_output_remaps = \"a = b\"", "set should_transfer_files = YES"),
        ("spread = web:Zone", "only jobs labelled web are counted, and this job lacks that label; add labels = web"),
        ("labels = web\narguments = $(labels)", "labels: this is a variable and not a command"),
        ("movable = no\narguments = $(movable)", "movable: this is a variable and not a command"),
        ("gpus_minimum_memory = 8G", "add request_gpus = 1"),
        ("+SingularityImage = \"/images/a\"", "write container_image = /images/a"),
        ("notification = Error", "notification: this has no effect: Kuntur sends no mail"),
        ("notify_user = ana@example.org\nqueue 2", "notify_user: this has no effect: Kuntur sends no mail"),
        ("submit_event_notes = a", "submit_event_notes: this has no effect"),
        ("queue 0", "no job is queued"),
        ("requirements = Memory > 2048", "does not size the slot; set request_memory"),
        ("queue a, b from (\nsep=,\nx,1\n)", "the row `sep=,` names a spreadsheet's separator"),
        ("queue a, b from (\nx,1,\ny,2,\n)", "the row `x,1,` ends in a comma"),
        ("queue a, b, c from (\nx,1,2\ny,,2\n)", "the row `y,,2` has an empty field"),
        ("queue a, b, c from (\nx\t1\t2\ny\t\t2\n)", "the row `y\t\t2` has too few fields"),
        ("queue a, b from (\nx,1\ny,2\nTotal,3\n)", "the row `Total,3` looks like a total"),
    ];
    let fixture = Fixture::new();
    for (lines, expected) in cases {
        let warnings: Vec<_> = fixture.submit(lines).unwrap().warnings.iter().map(ToString::to_string).collect();
        let is_reported =
            matches!(&warnings[..], [warning] if warning.starts_with("job.sub:2: ") && warning.contains(expected));
        assert!(is_reported, "{lines:?} gave {warnings:?}");
    }
}

#[test]
fn every_unimplemented_command_has_its_class() {
    let fixture = Fixture::new();
    for (groups, is_unsupported) in [(IGNORED_COMMANDS, false), (UNSUPPORTED_COMMANDS, true)] {
        for group in groups {
            for (pattern, accepted_values) in group.iter() {
                let name = pattern.replace('*', "x");
                let result = fixture.submit(&format!("{name} = 1\nqueue"));
                assert_eq!(result.is_err(), is_unsupported, "{name}");
                let message = result.map_or_else(|error| error.to_string(), |jobs| jobs.warnings[0].to_string());
                assert!(message.starts_with("job.sub:2: ") && message.ends_with(group.reason), "{message}");
                for value in ["false", accepted_values] {
                    assert_eq!(
                        fixture.submit(&format!("{name} = {value}\nqueue")).unwrap().warnings,
                        [],
                        "{name} = {value}"
                    );
                }
            }
        }
    }
    Fixture::assert_cases(&[("+WantIOProxy = true", "WantIOProxy", "true")]);
}

#[test]
fn lints_have_no_false_positives() {
    let cases = [
        "arguments = \"--colour #fff\"\noutput = run#1",
        "+A = 1\n+B = A\n+C = RequestCpus\n+D = MemoryUsage/2\n+E = TARGET.Site\n+F = true\n+G = -1.5",
        "site = home\nrequirements = \"$(site)\" == \"home\" && OpSys == \"LINUX\"",
        "environment = \"LIST=a;b OPTIONS='x=1;y=2'\"",
        "output = out\ninitialdir = $(d)\nqueue d in (data data/d)",
        "output = /dev/null\nlog = one.log\ntransfer_output_files = plots\nqueue 2",
        "queue a, b, c from [:2] items.txt",
        "environment = A=two  words;B=-D x",
        "labels = data/y.csv\nspread = 0.5\narguments = $(labels) $(spread)",
        "output = both\nerror = both",
        "labels = web\nspread = Web:Zone\nanti_affinity = db",
        "should_transfer_files = YES\ntransfer_output_files = a.csv\ntransfer_output_remaps = \"a.csv = $(Process)\"\nqueue 2",
        "notification = never\ncopy_to_spool = False\nlog_xml = false\nmachine_count = 1\nrequirements =\n+projectname =",
        "universe = local\nshould_transfer_files = NO\nskip_filechecks = true\ntransfer_executable = false",
    ];
    let fixture = Fixture::new();
    for lines in cases {
        assert_eq!(fixture.submit(lines).unwrap().warnings, [], "{lines}");
    }
}

#[test]
fn a_group_is_checked_against_group_names() {
    let unknown = "job.sub:2: accounting_group: the pool's GROUP_NAMES has no phisics; did you mean Physics?";
    let cases = [
        ("Physics, art", "physics", "Physics.ana", None),
        ("Physics, art", "phisics", "phisics.ana", Some(unknown)),
        ("", "phisics", "phisics.ana", None),
    ];
    for (groups, group, account, warning) in cases {
        let fixture = Fixture { config: Config::parse(&format!("GROUP_NAMES = {groups}")).unwrap(), ..Fixture::new() };
        let submission = fixture.submit(&format!("accounting_group = {group}\nqueue 2")).unwrap();
        assert_eq!(submission.clusters[0].ad.string("AccountingGroup").unwrap(), account);
        assert_eq!(submission.warnings.iter().map(ToString::to_string).collect::<Vec<_>>(), warning.as_slice());
    }
}

#[test]
fn nothing_panics() {
    let prefixes = [
        "queue ",
        "queue x ",
        "arguments = ",
        "environment = ",
        "getenv = ",
        "request_memory = ",
        "request_",
        "+",
        "output = ",
        "+A = ",
        "transfer_input_files = ",
        "transfer_output_remaps = ",
        "retry_request_memory = ",
        "container_image = ",
    ];
    let tokens = [
        "in",
        "from",
        "matching",
        " ",
        " ",
        ",",
        "(",
        ")",
        "[",
        "]",
        ":",
        "-1",
        "2",
        "9223372036854775807",
        "é",
        "\"",
        "'",
        "\\",
        "\n",
        "=",
        "$(x)",
        "$(",
        "*",
        "#",
        ";",
        "://",
        "!",
        "G",
        ".",
        "items.txt",
    ];
    let fixture = Fixture::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let accepted = (0..3000).filter(|_| {
        let start = prefixes[rng.usize(..prefixes.len())];
        let rest: String = (0..rng.usize(..8)).map(|_| tokens[rng.usize(..tokens.len())]).collect();
        // No pair of digits, which could ask for a great many jobs.
        fixture.submit(&format!("{start}{}", rest.replace("22", "2"))).is_ok()
    });
    assert!((1..3000).contains(&accepted.count()));
}

#[test]
fn an_untrusted_file_causes_no_file_access_and_runs_no_command() {
    let fixture = Fixture::new();
    let create_untrusted_file = |lines| {
        let mut file = Fixture::create_file(lines);
        file.is_untrusted = true;
        file
    };
    for lines in [
        "include : run.sh",
        "include ifexist : absent",
        "include command : touch ran",
        "include : touch ran |",
        "queue from run.sh",
        "queue from -",
        "queue from touch ran |",
        "queue matching *",
    ] {
        let error = create_untrusted_file(lines).build_jobs(&fixture.create_options()).unwrap_err().to_string();
        assert!(error.starts_with("job.sub:2: ") && error.contains("reads no file"), "{lines}: {error}");
    }
    assert!(!fixture.directory.path().join("ran").exists());
    let unchecked_paths =
        "executable = absent\ninput = absent\noutput = data\nlog = absent/log\ntransfer_input_files = absent";
    assert_eq!(fixture.evaluate_jobs(&create_untrusted_file(unchecked_paths), "Cmd"), "./absent");
    assert_eq!(
        fixture.evaluate_jobs(&create_untrusted_file("arguments = $(Item)\nqueue from (\na\nb\n)"), "ProcId"),
        "0|1"
    );
}
