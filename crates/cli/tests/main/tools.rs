//! `qedit`, `q -analyze`, `history -since`, `wait`, `link`, and terminal styling.

use crate::harness::{AWAIT_GO, TestDirectory, UNMATCHABLE, assert_contains};

fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn qedit_sets_attributes_and_warns_of_bare_words() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue 2"));
    directory.run_ok("kuntur submit job.sub");
    let set = "Set attribute \"RequestMemory\" for 2 matching jobs.\n";
    assert_eq!(directory.run_ok("condor_qedit 1.0 1.1 RequestMemory 256 2>&1"), set);
    let cases = [
        ("1.1 A -1", "undefined\n-1\n", false),
        ("$(id -un) B=2 A B", "2\n2\n", false),
        ("-constraint 'ProcId == 0' A '\"x = y\"'", "x = y\n2\n", false),
        ("1 A undefined Rank Memory", "undefined\nundefined\n", false),
        ("1 A teal", "undefined\nundefined\n", true),
        ("1 A=out.txt", "error\nerror\n", true),
    ];
    for (arguments, values, expects_warning) in cases {
        let output = directory.run_ok(&format!("condor_qedit {arguments} 2>&1"));
        assert_eq!(output.contains("for a string, write"), expects_warning, "{arguments}: {output}");
        assert_eq!(directory.run_ok("condor_q -af A"), values, "{arguments}");
    }
    assert_contains(&directory.run_expecting_failure("condor_qedit 7 A 1"), "not found");
    assert_contains(&directory.run_expecting_failure("condor_qedit 1 Owner '\"ana\"'"), "Owner");
}

#[test]
fn jobs_left_in_the_queue_are_listed_until_rm_forcex() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", "hold = true\nrequirements = ProcId == 0\nqueue 2");
    directory
        .run_ok("kuntur submit job.sub && condor_qedit 1 LeaveJobInQueue true && condor_release 1 && condor_rm 1.1");
    directory.wait_until("condor_q -nobatch | awk '/^ *1/ { print $6 }'", "C\nX\n");
    assert_contains(
        &collapse_whitespace(&directory.run_ok("condor_q")),
        "2 _ _ 2 1.0-1 Total for query: 2 jobs; 1 completed, 1 removed,",
    );
    assert_eq!(directory.run_ok("condor_rm -forcex 1.0 1.1"), "Job 1.0 removed\nJob 1.1 removed\n");
    assert_eq!(directory.run_ok("condor_q -af ProcId"), "");
    assert_contains(&directory.run_expecting_failure("condor_rm -forcex 1.0"), "not found");
}

#[test]
fn a_full_machine_is_shown_and_analysed_at_its_total_size() {
    let directory = TestDirectory::new();
    directory.configure("START = TARGET.ProcId < 3");
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "request_cpus = 2\nrequirements = ProcId != 2\nqueue 4");
    directory.run_ok("kuntur submit job.sub && kuntur hold 1.3 -reason later");
    directory.wait_until("condor_status -compact | awk 'NR > 1 { print $3, $4, $5, $6, $7 }'", "1 2 0 1.00 0\n");
    directory.wait_until("condor_q -analyze 1.0 | head -1 | cut -d@ -f1", "Job 1.0 runs on slot1_1\n");
    directory.wait_until(
        "condor_q -analyze 1.1 | head -1 | cut -d. -f1,2",
        "Job 1.1 waits: the machines that match it are in use\n",
    );
    for (job, counts) in [("1.1", "1 1 1 1 0"), ("1.2", "1 0 1 0 0"), ("1.3", "1 1 0 0 0")] {
        let output =
            directory.run_ok(&format!("condor_q -better-analyze {job} | grep -A4 'in total' | awk '{{ print $1 }}'"));
        assert_eq!(collapse_whitespace(&output), counts, "{job}");
    }
    let held = directory.run_ok("condor_q -better 1.3");
    assert_contains(&held, "is held with code 1/0: later");
    assert_contains(&held, "ProcId != 2");
}

#[test]
fn gpus_are_listed_and_analysed_even_while_assigned() {
    let directory = TestDirectory::new();
    let cards = "echo 'GPU-aaaaaaaa-1, 0:3B:00.0, 550.54, 100, Enabled, [N/A], Small'
        echo 'GPU-bbbbbbbb-2, 0:5E:00.0, 550.54, 900, Enabled, [N/A], Large'";
    directory.write("script", &format!("#!/bin/sh\ncase $1 in *compute_cap) ;; --query-gpu=*) {cards};; esac\n"));
    directory.run_ok("install script bin/nvidia-smi");
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "request_gpus = 1\nrequire_gpus = GlobalMemoryMb > 500\nqueue 2");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until(
        "condor_status -gpus | awk 'NR > 1 { print $2, $4, $5, $6 }' | sort",
        "Cb 1 900 Large\nUi 1 100 Small\n",
    );
    assert!(
        collapse_whitespace(&directory.run_ok("condor_status -gpus -compact"))
            .ends_with(" 1 1 2 _ 100,900 Small,Large")
    );
    assert_contains(&directory.run_ok("condor_q -analyze 1.1"), "1 match both ways");
}

#[test]
fn the_history_since_a_job_and_from_a_file() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue 4"));
    directory.run_ok("kuntur submit job.sub && kuntur rm 1.2 1.0 1.3 1.1");
    directory.run_ok("kuntur history -long > long && kuntur history -json > json");
    directory
        .write("appended", "ClusterId = 5\nProcId = 0\n*** Offset = 0\nClusterId = 5\nProcId = 1\n*** Offset = 40\n");
    let cases = [
        ("-since 1.0", "1 3"),
        ("-since 1", ""),
        ("-since 9.0", "1 3 0 2"),
        ("-since 'ProcId == 2' -limit 2", "1 3"),
        ("-since 1.0 1.3 1.2", "3"),
        ("-since 1.0 -constraint 'ProcId > 1'", "3"),
        ("-file long", "1 3 0 2"),
        ("-file json -since 1.2 -constraint 'ProcId < 3'", "1 0"),
        ("-file appended", "1 0"),
        ("-file appended 5.0", "0"),
    ];
    for (flags, procs) in cases {
        assert_eq!(
            collapse_whitespace(&directory.run_ok(&format!("condor_history {flags} -af ProcId"))),
            procs,
            "{flags}"
        );
    }
    assert_eq!(directory.run_ok("condor_history | awk '/^1.3 / { print $6, $9 }'"), "X /bin/sh\n");
}

#[test]
fn a_hold_ends_kuntur_wait_but_not_condor_wait() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nlog = log\nqueue 3"));
    directory.run_ok("kuntur submit job.sub && kuntur hold 1 -reason first && kuntur release 1");
    assert_eq!(directory.run_expecting_failure("kuntur wait -wait 0 log"), "Time expired.\n");
    directory.run_ok("kuntur hold 1.1 1.2 -reason second");
    assert_contains(&directory.run_expecting_failure("kuntur wait log"), "Job 1.1 (and 1 more) is held: second");
    for command in ["condor_wait log", "kuntur wait -ignore-holds log", "kuntur wait log 1.0"] {
        assert_eq!(directory.run_expecting_failure(&format!("{command} -wait 0")), "Time expired.\n", "{command}");
    }
    directory.run_ok("kuntur rm 1");
    assert_eq!(directory.run_ok("kuntur wait log"), "All jobs done.\n");
}

#[test]
fn links_replace_only_links_to_kuntur() {
    let directory = TestDirectory::new();
    directory.run_ok("mkdir moved taken && ln -s /gone/kuntur moved/condor_q && echo real > taken/condor_wait");
    assert_contains(&directory.run_ok("PATH=/nowhere bin/kuntur link moved 2>&1"), "moved is not on your PATH");
    assert_contains(&directory.run_ok("moved/condor_q -version"), "$CondorVersion");
    assert_contains(&directory.run_expecting_failure("kuntur link taken"), "taken/condor_wait exists");
    assert_eq!(directory.run_ok("ls taken && cat taken/*"), "condor_wait\nreal\n");
    directory.run_ok("for tool in moved/*; do $tool -help || exit; done");
}

#[test]
fn colour_and_progress_are_for_terminals_only() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nlog = log\nqueue"));
    directory.run_ok("kuntur submit job.sub");
    let cases = [
        ("kuntur q", true),
        ("kuntur status", true),
        ("kuntur rm 1.x", true),
        ("kuntur wait -wait 0 log", true),
        ("NO_COLOR=1 kuntur q", false),
        ("CLICOLOR_FORCE=1 kuntur q | cat", false),
        ("condor_q", false),
        ("condor_q -goodput", false),
        ("condor_wait -wait 0 log", false),
    ];
    for (command, is_styled) in cases {
        let output = directory.run_unchecked(&format!("TERM=xterm script -qc '{command}' /dev/null")).stdout;
        assert!(!output.is_empty(), "{command}");
        assert_eq!(output.contains(&0x1b), is_styled, "{command}: {}", String::from_utf8_lossy(&output));
    }
}

#[test]
fn an_edit_of_a_misspelt_name_gets_a_warning() {
    let directory = TestDirectory::new();
    directory
        .write_submit_file("true", "accounting_group = lab\naccounting_group_user = ana\nleave_in_queue = true\nqueue");
    let _pool = directory.start_pool();
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af JobStatus", "4\n");
    directory.run_ok("kuntur submit job.sub hold=true");
    let cases = [
        ("qedit 2 job_prio 64", "warning: job_prio is a new attribute of the job; did you mean JobPrio?\n"),
        (
            "qedit 2 RequestMemroy 64",
            "warning: RequestMemroy is a new attribute of the job; did you mean RequestMemory?\n",
        ),
        ("qedit 2 requestmemory 64", ""),
        ("userprio -setfactor ana 9", "warning: ana had no account; did you mean lab.ana?\n"),
        ("userprio -setfactor lab.ana@pool 9", ""),
        ("userprio -setfactor newcomer 9", ""),
    ];
    for (command, warning) in cases {
        assert_eq!(directory.run_ok(&format!("kuntur {command} 2>&1 > /dev/null")), warning);
    }
}
