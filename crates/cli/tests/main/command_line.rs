//! Argument errors, and commands that need no pool.

use crate::harness::{TestDirectory, assert_contains};

#[test]
fn invalid_arguments_are_named_in_the_error() {
    let directory = TestDirectory::new();
    let cases = [
        ("condor_q -goodput", "does not support -goodput"),
        ("condor_q -n other", r#"-name "other" is not this pool's schedd"#),
        ("condor_submit -pool other job.sub", r#"-pool "other" is not this pool's host"#),
        ("condor_rm -pool localhost:9999 1", "is not this pool's host"),
        ("condor_q -b", "does not support -b"),
        ("condor_q -wide:0", "zero"),
        ("condor_status -schedd -submitters", "cannot be used with"),
        ("condor_history -file absent", "cannot read absent"),
        ("kuntur q -long -totals", "cannot be used with"),
        ("kuntur userprio -setf ana 2", "could be -setfactor or -setfloor"),
        ("kuntur q -af:z Owner", "`z`"),
        ("kuntur q -json:j", "takes no `:j`"),
        ("kuntur q -long:j", "must be long, new, json, jsonl or xml"),
        ("condor_submit -inter job.sub", "does not support -interactive; there are no interactive jobs"),
        ("condor_history -completedsince 2026-11-11", "expected a Unix time"),
        ("condor_watch_q -exit all,gone", "STATE must be active, done, idle or held"),
        ("kuntur q -format %d", "needs 2"),
        ("kuntur q -constraint '1 +'", "cannot parse the expression"),
        ("kuntur rm 1.x", "is not a cluster"),
        ("kuntur drain -quick -fast node", "cannot be used with"),
        ("kuntur drain -cancel -reason why node", "cannot be used with"),
        ("kuntur vacate", "required"),
        ("kuntur status -groups -run", "cannot be used with"),
        ("kuntur prio 1", "give one of"),
        ("kuntur userprio -setfactor ana nan", "not a number"),
        ("kuntur config_val STRAT", "Not defined: STRAT"),
        ("kuntur submit absent.sub", "absent.sub"),
        ("condor_qedit 1", "nothing to set"),
        ("condor_qedit 1 Colour", "has no value"),
        ("condor_qedit RequestMemory 2048", "has no value"),
        ("condor_qedit 1 'a b' 2", "not an attribute's name"),
        ("condor_qedit 1 Out /data/out", r#"for a string, write '"/data/out"'"#),
        ("condor_qedit 1 RequestMemory 2G", "cannot have a unit"),
        ("condor_qedit 1 RequestMemory 4GB", "cannot have a unit"),
        ("ln -s kuntur bin/condor_ping && condor_ping", "condor_ping is not supported"),
        ("kuntur nonsense", "nonsense"),
    ];
    for (command, expected) in cases {
        assert_contains(&directory.run_expecting_failure(command), expected);
    }
}

#[test]
fn with_no_pool_a_client_says_how_to_start_one() {
    let directory = TestDirectory::new();
    directory.write_submit_file("", "queue");
    for command in ["q", "q -json", "status", "history", "userprio", "rm 1", "reconfig", "dashboard", "submit job.sub"]
    {
        let output = directory.run_expecting_failure(&format!("kuntur {command}"));
        assert!(output.starts_with("error: no pool is running"), "{output}");
        assert_contains(&output, "Start one with `kuntur pool`");
    }
}

#[test]
fn commands_that_need_no_pool() {
    let directory = TestDirectory::new();
    directory.write("my.ad", "Cpus = 4\n");
    let cases = [
        ("kuntur eval '1 + 2' -3 -my my.ad '-(Cpus)'", "3\n-3\n-4\n"),
        (r#"printf '1 +\r\n\nsize("\351")\r\n' | kuntur eval"#, "syntax error\nsyntax error\n1\n"),
        ("kuntur config_val PRIORITY_HALFLIFE", "86400\n"),
        ("KUNTUR_CONFIG=pool.conf kuntur config_val -dump uid_dom", "SOFT_UID_DOMAIN = false\nUID_DOMAIN = pool\n"),
        ("condor_q -version | head -c 15", "$CondorVersion:"),
        ("kuntur status -version | head -c 7", "kuntur "),
        ("kuntur -version | head -c 7", "kuntur "),
        ("condor_version | head -c 15", "$CondorVersion:"),
    ];
    for (command, expected) in cases {
        assert_eq!(directory.run_ok(command), expected, "{command}");
    }
}

#[test]
fn a_dry_run_creates_no_file() {
    let directory = TestDirectory::new();
    directory.write_submit_file("", "output = out\nlog = log\n+Colour = \"$(colour)\"");
    let before = directory.run_ok("ls");
    let json = directory.run_ok("kuntur submit --dry-run --json colour=teal -a 'priority = 3' job.sub -queue 2");
    let jobs: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!([&jobs[1]["ClusterId"], &jobs[1]["ProcId"], &jobs[1]["JobPrio"]], [1, 1, 3]);
    assert_eq!(jobs[0]["Colour"], "teal");
    assert_contains(&directory.run_ok("kuntur submit -dry colour=red job.sub -queue 1"), "Colour = \"red\"\n");
    assert_eq!(directory.run_ok("ls"), before);
}

#[test]
fn completions_and_man_pages_follow_the_definitions() {
    let directory = TestDirectory::new();
    directory.run_ok("kuntur completions bash > script && kuntur manpages man/man1");
    let complete = "COMP_WORDS=(kuntur q --po); COMP_CWORD=2; _kuntur kuntur --po q; echo ${COMPREPLY[@]}";
    assert_eq!(directory.run_ok(&format!("bash -c '. ./script; {complete}'")), "--pool\n");
    assert_contains(&directory.run_ok("kuntur completions ZSH"), "#compdef kuntur");
    assert_contains(&directory.run_expecting_failure("kuntur completions csh"), "possible values: bash");
    assert_contains(&directory.read("man/man1/kuntur.1"), r"kuntur\-submit(1)");
    assert_contains(&directory.read("man/man1/kuntur-q.1"), r"\-\-pool");
    assert_contains(
        &directory.run_expecting_failure("kuntur manpages script/man1"),
        "cannot write the man pages in script/man1",
    );
}
