//! `kuntur why`, and the pending reasons in `kuntur q`.

use serde_json::{Value, json};

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains};

#[test]
fn a_live_pool_explains_its_jobs_and_its_slot() {
    let directory = TestDirectory::new();
    directory.configure(
        "STARTD_NAME = node\nDB_LIMIT = 1\nSTART = TARGET.Nice =!= false\nRANK = 7\nSTARTD_ATTRS = HasMatlab\nHasMatlab = true
         JOB_TRANSFORM_NAMES = Small\nJOB_TRANSFORM_Small = SET Requirements ($(MY.Requirements)) && TARGET.TotalCpus < 9",
    );
    let _pool = directory.start_pool();
    for lines in [
        "concurrency_limits = db\nqueue 4",
        "request_memory = 2G\nqueue",
        "requirements = HasMatlba\nqueue",
        "+Nice = false\nqueue",
    ] {
        directory.write_submit_file(AWAIT_GO, lines);
        directory.run_ok("kuntur submit job.sub");
    }
    directory
        .wait_until("kuntur q -af WaitingCode", "undefined\nlimit\nlimit\nlimit\nno-match\nno-match\nnot-admitted\n");
    directory.wait_until("kuntur status slot1_1@node -af JobId", "1.0\n");
    let first_lines = [
        ("1.0", "Job 1.0 runs on slot1_1@node, where it started "),
        (
            "1.3",
            "Job 1.3 waits: the concurrency limit db is used up. The limit db has 1 of 1 in use, and the job needs 1.\n",
        ),
        ("2", "matches it. The largest slot has 1 GiB of memory, and the job asks for 2 GiB.\n"),
        ("3.0", "No machine has the attribute HasMatlba; did you mean HasMatlab?\n"),
        ("4.0", "clause of the START: TARGET.Nice =!= false (for slot1@node, TARGET.Nice = false).\n"),
        ("slot1_1@node", "slot1_1@node runs job 1.0 of "),
        (
            "NODE",
            "and accepts no more: 3 waiting jobs would fit, but for 3 of them the concurrency limit db is used up.\n",
        ),
    ];
    for (subject, expected) in first_lines {
        assert_contains(&directory.run_ok(&format!("kuntur why {subject} | head -1")), expected);
    }
    assert_contains(
        &directory.run_ok("kuntur why 1.3"),
        "It is behind 2 waiting jobs of its own submitter, of which 1.1 goes first",
    );
    assert_contains(&directory.run_ok("kuntur why 1"), "2 other jobs in its cluster are waiting");

    let reports: Value = serde_json::from_str(&directory.run_ok("kuntur why 3.0 1.0 --json")).unwrap();
    let sources: Vec<_> =
        reports[0]["matching"]["clauses"].as_array().unwrap().iter().map(|clause| &clause["source"]).collect();
    assert_eq!(sources, ["user", "submit", "submit", "submit", "submit", "submit", "transform"]);
    assert_eq!([&reports[0]["code"], &reports[1]["orderings"][0]["value"]], [&json!("no-match"), &json!(7.0)]);

    assert_eq!(directory.run_ok("kuntur q | awk 'NR < 4 { print $NF }'"), "WHY\nlimit\nno-match\n");
    assert_eq!(directory.run_ok("kuntur q -nobatch | awk 'NR == 2 || NR == 3 { print $9 }'"), "_\nlimit\n");
    assert!(!directory.run_ok("condor_q; condor_q -nobatch").contains("WHY"));

    directory.run_ok("kuntur rm 4.0 -reason enough");
    directory.wait_until("kuntur why 4.0", "Job 4.0 was removed: enough.\n");
    directory.run_ok("kuntur hold 3 2");
    assert_contains(&directory.run_ok("kuntur why 3"), "`kuntur release 3.0`");
    directory.run_ok("kuntur rm 1.2 -reason odd && kuntur rm 1 -reason even");
    directory.wait_until("kuntur q 1 -af ProcId", "");
    let ended = "Job 1.0 was removed: even.\nJob 1.2 was removed: odd.\n";
    assert_eq!(directory.run_ok("kuntur why 1 | grep ^Job"), ended);
    assert_contains(&directory.run_expecting_failure("kuntur why 9.0"), "no job 9.0 is in the queue");
    assert_contains(
        &directory.run_expecting_failure("kuntur why slot7@node"),
        r#"no slot or machine named "slot7@node""#,
    );
}

#[test]
fn why_reports_that_no_schedd_is_connected() {
    let directory = TestDirectory::new();
    directory.configure("STARTD_NAME = node");
    let start = |daemon| directory.start(&format!("kuntur {daemon} --config pool.conf --log-level off"));
    let _daemons = ["negotiator", "startd"].map(start);
    let format_expected = |cause: &str| format!("slot1@node is idle and available.\n{cause}\n");
    let why = "kuntur why node 2> /dev/null | grep . | sed 's/^ *//'";
    directory.wait_until(
        why,
        &format_expected("Waiting jobs are omitted, because no schedd is connected to the negotiator."),
    );
    let _schedd = start("schedd");
    directory.wait_until(why, "slot1@node is idle: no job waits.\n");
}

#[test]
fn a_preemptor_is_told_until_when_its_victim_retires() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 1\nSTARTD_NAME = node\nRANK = TARGET.Urgent =?= true\nMAXJOBRETIREMENTTIME = 7200");
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur status slot1_1@node -af JobId", "1.0\n");
    directory.run_ok("kuntur submit job.sub +Urgent=true");
    directory.wait_until("kuntur status slot1_1@node -af Activity", "Retiring\n");
    let end_time: i64 = directory.run_ok("kuntur status slot1_1@node -af 'JobStart + 7200'").trim().parse().unwrap();
    for subject in ["2.0", "1.0", "node"] {
        let report: Value = serde_json::from_str(&directory.run_ok(&format!("kuntur why {subject} --json"))).unwrap();
        let findings = report[0]["findings"].as_array().unwrap();
        let finding = findings.iter().find(|finding| finding["kind"] == "retirement");
        assert_eq!(finding.map(|finding| &finding["until"]), Some(&json!(end_time)), "{report}");
    }
    assert_contains(&directory.run_ok("kuntur why 2.0 | head -1"), "The retirement time on slot1_1@node lasts until 2");
    directory.write("go", "");
}

#[test]
fn the_advice_of_a_memory_hold_works_in_qedit() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("buffer=$(yes | head -c 150000000); sleep 30", "request_memory = 100\nqueue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af HoldReasonCode", "34\n");
    assert_contains(&directory.run_ok("kuntur release 1 2>&1"), "`kuntur qedit JOB request_memory SIZE`");
    directory.wait_until("kuntur q -af HoldReasonCode RemoteHost", "34 undefined\n");
    let reason = directory.run_ok("kuntur q -af HoldReason");
    let advice = reason.split_once("; try ").unwrap().1.split_once(" or more").unwrap().0;
    directory.run_ok(&format!("kuntur qedit 1.0 {advice} Requirements false"));
    assert_eq!(directory.run_ok("kuntur release 1.0 2>&1"), "Job 1.0 released\n");
    directory.run_ok("condor_hold 1 -subcode -7");
    assert_eq!(directory.run_ok("kuntur q -af 'RequestMemory > 128' HoldReasonSubCode"), "true -7\n");
}
