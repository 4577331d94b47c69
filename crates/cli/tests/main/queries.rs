//! The output formats of the query commands.

use crate::harness::{AWAIT_GO, TestDirectory, UNMATCHABLE, assert_contains};

fn split_line(text: &str, line_index: usize) -> Vec<&str> {
    text.lines().nth(line_index).unwrap().split_whitespace().collect()
}

#[test]
fn layouts_that_scripts_parse() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\n+Colour = \"sea green\"\n+Twice = ProcId * 2\nqueue 2"));
    directory.run_ok("kuntur submit job.sub && condor_prio -15 1.0 && condor_prio -p -3 1.1 && condor_prio +5 -a");
    let cases = [
        ("condor_q -af Colour Twice Absent -lim 1", "sea green 0 undefined\n"),
        ("condor_q -af JobPrio", "-10\n2\n"),
        ("condor_q -const 'ProcId > 0' -af:jr Colour Twice", "1.1 \"sea green\" ProcId * 2\n"),
        ("kuntur q 1.1 --af:t Colour Twice", "sea green\t2\n"),
        ("kuntur q 1.1 -af:, Colour 'Twice + 1'", "sea green, 3\n"),
        ("kuntur q 1.1 -af:ln Colour Twice", "Colour = sea green\nTwice = 2\n"),
        ("condor_q 1. -af:lng ProcId Twice", "\nProcId = 0\nTwice = 0\n\nProcId = 1\nTwice = 2\n"),
        ("condor_q 1.1 -af:V Colour Twice", "\"sea green\" 2\n"),
        ("condor_q 1.1 -wide:7 -af:h Colour Twice", "Colour\nsea gre\n"),
        ("condor_q -global -wide -pool localhost:9618 -name $(hostname) -af ProcId", "0\n1\n"),
        ("condor_q -submitter $(id -un) -af ProcId", "0\n1\n"),
        ("condor_q -submitter $(id -un)@pool -af ProcId", "0\n1\n"),
        ("condor_q -submitter $(id -un)@other -af ProcId", ""),
        ("condor_q -nobatch -batch -idle | head -c 5", "OWNER"),
        ("condor_status -submitters -af 'splitUserName(Name)[1]' RunningJobs IdleJobs", "pool 0 2\n"),
        ("condor_status -schedd -af TotalIdleJobs TotalHeldJobs", "2 0\n"),
        ("condor_status -gpus -af Name", ""),
        ("kuntur q 1.1 -af:h Colour Twice", "Colour    Twice\nsea green 2\n"),
        (r"condor_q -format '-%02d' ProcId -format '<%s>' Absent -format '\n' true", "-00\n-01\n"),
        ("condor_q -l -attributes Twice", "Twice = ProcId * 2\n\nTwice = ProcId * 2\n\n"),
        ("condor_q -json -attr ProcId | tr -d ' \n'", r#"[{"ProcId":0},{"ProcId":1}]"#),
        ("condor_q 9 -json", ""),
        ("kuntur q 9 --json | tr -d '\n'", "[]"),
        ("kuntur status -available -af Cpus", "2\n"),
        ("kuntur status -run -af Cpus", ""),
        ("kuntur status $(kuntur status -af Name) -af Cpus", "2\n"),
        ("kuntur status $(kuntur status -af 'toUpper(Machine)') -format '%d' 'Cpus + 1'", "3"),
    ];
    for (command, expected) in cases {
        assert_eq!(directory.run_ok(command), expected, "{command}");
    }
}

#[test]
fn the_queue_by_batch_and_by_job() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nimage_size = 2M\nqueue 3"));
    directory.run_ok("kuntur submit job.sub -batch-name 'a\x1b[2Jb' && kuntur hold 1.2 && kuntur rm 1.0");
    directory.wait_until("kuntur q | grep waits", "Job 1.1 waits: no machine in the pool matches it\n");

    let batches = directory.run_ok("condor_q");
    assert_eq!(split_line(&batches, 0).join(" "), "OWNER BATCH_NAME SUBMITTED DONE RUN IDLE HOLD TOTAL JOB_IDS");
    assert_eq!(split_line(&batches, 1)[1], r"a\u{1b}[2Jb");
    assert_eq!(split_line(&batches, 1)[4..], ["1", "_", "1", "1", "3", "1.1-2"]);
    assert!(batches.ends_with("2 jobs; 0 completed, 0 removed, 1 idle, 0 running, 1 held, 0 suspended\n"), "{batches}");

    let jobs = directory.run_ok("condor_q -nob");
    assert!(jobs.starts_with(" ID "), "{jobs}");
    assert_eq!(split_line(&jobs, 2)[4..], ["0+00:00:00", "H", "0", "2.0", "sh", "job.sh", "2"]);
    assert_contains(&directory.run_ok("kuntur q -nobatch"), "higher runs first");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue 2000"));
    directory.run_ok("kuntur submit job.sub");
    directory.run_ok("(kuntur q -long; echo status $? >&2) 2> stderr | head -1");
    assert_eq!(directory.read("stderr"), "status 0\n");
}

#[test]
fn userprio_changes_accounts() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let cases = [
        ("-setfactor ana 10", "5.0 0.0 undefined"),
        ("-setfloor ana 1", "5.0 1.0 undefined"),
        ("-setceil ana 2", "5.0 1.0 2.0"),
        ("-setprio ana 300", "3000.0 1.0 2.0"),
        ("-resetusage ana", "5.0 1.0 2.0"),
        ("-setceiling ana -1", "5.0 1.0 undefined"),
    ];
    for (edit, expected) in cases {
        directory.run_ok(&format!("kuntur userprio {edit}"));
        // Priority decays while the test runs.
        let output = directory.run_ok("kuntur userprio -allusers -af Name 'quantize(Priority, 5.0)' Floor Ceiling");
        assert_eq!(output, format!("ana@pool {expected}\n"), "{edit}");
    }
}

#[test]
fn groups_limits_and_bounds_are_shown() {
    let directory = TestDirectory::new();
    directory.configure("GROUP_NAMES = lab\nGROUP_QUOTA_lab = 2\nDB_LIMIT = 3");
    let _pool = directory.start_pool();
    directory.write_submit_file(
        AWAIT_GO,
        "accounting_group = lab\naccounting_group_user = ana\nconcurrency_limits = db:2\nqueue 2",
    );
    directory.run_ok("kuntur userprio -setceiling lab.ana 7 && kuntur submit job.sub");
    directory.wait_until("kuntur q | grep waits", "Job 1.1 waits: the concurrency limit db is used up\n");
    directory.wait_until("kuntur q -run -af ProcId", "0\n");
    directory
        .wait_until("kuntur status -groups -af Name EffectiveQuota WeightedResourcesUsed IdleJobs", "lab 2.0 1.0 1\n");

    let groups = directory.run_ok("kuntur userprio -quotas");
    let limits = directory.run_ok("kuntur userprio -limits");
    assert_eq!(split_line(&groups, 1)[..5], ["lab", "2.0", "no", "1.0", "50.0"]);
    assert_eq!(split_line(&limits, 1), ["db", "2", "3"]);
    assert_eq!(directory.run_ok("kuntur status -limits -constraint 'InUse > 2' -af Name"), "");
    assert_eq!(split_line(&directory.run_ok("kuntur userprio"), 1)[8..], ["-", "7"]);
    for command in ["status", "userprio"] {
        assert!(
            directory.run_ok(&format!("kuntur {command}")).ends_with(&format!("\n{groups}\n{limits}")),
            "{command}"
        );
    }
    assert_eq!(directory.run_ok("kuntur userprio -af Name"), "lab.ana@pool\n");
}

#[test]
fn a_log_that_cannot_be_written_is_reported_with_its_job() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nlog = logs/log\nqueue"));
    directory.run_ok("mkdir logs && kuntur submit job.sub && rm -r logs && kuntur hold 1");
    directory
        .wait_until("kuntur q | grep -c 'Job 1.0 is missing an event in its log: cannot write the event log'", "1\n");
}

#[test]
fn an_action_reports_on_each_id_in_a_list() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue 3"));
    directory.run_ok("kuntur submit job.sub && kuntur submit job.sub");
    let expected =
        "Job 1.2 held\nJob 1.0 held\njob 1.2: 1 job skipped: already held\njob 9.0: not found in the queue\n";
    assert_eq!(directory.run_expecting_failure("kuntur hold 1.2 1.0 1.2 9.0"), expected);
    assert_eq!(
        directory.run_ok("kuntur rm 1.1 2"),
        "Job 1.1 marked for removal\nAll jobs in cluster 2 have been marked for removal\n"
    );

    let cases = [
        ("ClusterId == 2 && ProcId > 0", "2.2 2.1 "),
        ("ClusterId == 1 || ClusterId == 2 && ProcId == 0", "2.0 1.1 "),
        (r#"Owner == \"$(id -un | tr a-z A-Z)\" && ProcId == 1"#, "2.1 1.1 "),
        (r#"Owner == \"nobody-else\""#, ""),
    ];
    for (constraint, expected) in cases {
        let command =
            format!(r#"kuntur history -constraint "{constraint}" -format %d. ClusterId -format '%d ' ProcId"#);
        assert_eq!(directory.run_ok(&command), expected, "{constraint}");
    }
}

#[test]
fn summaries_from_groups_equal_those_from_single_jobs() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue 9"));
    directory.run_ok("for name in a b a; do kuntur submit job.sub -batch-name $name; done; kuntur hold 1.3 1.4 3.8");
    directory
        .run_ok(r#"kuntur qedit 2.4 2.5 2.6 JobBatchName 'string(ProcId % 2)' && kuntur qedit 2.1 JobBatchName '"a"'"#);
    directory.wait_until("kuntur q -af WaitingCode | sort -u", "no-match\nundefined\n");
    assert_eq!(directory.run_ok("kuntur q -hold -af ClusterId ProcId"), "1 3\n1 4\n3 8\n");
    assert_eq!(directory.run_ok("kuntur q 3 1.4 1.5 -idle -limit 2 -af ClusterId ProcId"), "1 5\n3 0\n");
    assert_eq!(directory.run_ok("kuntur q -run -af ProcId"), "");
    // A constraint makes `q` fetch each job. It also changes DONE, the fifth column.
    for command in ["kuntur q", "kuntur q -totals", "condor_q -allusers", "kuntur q 1.2 1.3 2.1 3"] {
        let run_with =
            |flags| directory.run_ok(&format!(r#"{command} {flags} > out && awk '{{ $5 = ""; print }}' out"#));
        assert_eq!(run_with(""), run_with("-constraint true"), "{command}");
    }
}
