//! `snapshot`, `negotiate` on HTCondor's dumps, `config check` and `doctor`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{AWAIT_GO, TestDirectory, UNMATCHABLE, assert_contains, wait_until};

#[test]
fn a_saved_pool_keeps_its_policy_but_no_secret_and_replaces_nothing() {
    let directory = TestDirectory::new();
    directory.configure("UNITS = 1\ndb_LIMIT = $(UNITS)\nPASSWORD = hush");
    assert_contains(&directory.run_expecting_failure("kuntur snapshot saved"), "no pool is running");
    let _pool = directory.start_pool();
    directory.write_submit_file(
        AWAIT_GO,
        "concurrency_limits = db\nenvironment = WORD=hush\narguments = job.sh hush\nqueue 2",
    );
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af JobStatus | xargs; kuntur status -af JobId | grep -c 1.0", "2 1\n1\n");

    assert_contains(&directory.run_ok("kuntur snapshot saved"), "2 slot(s), 2 job(s) and 1 account(s)");
    assert_eq!(directory.read("saved/pool.conf"), "UID_DOMAIN = pool\ndb_LIMIT = 1\n");
    assert_eq!(directory.run_ok("stat -c %a saved; grep -rl hush saved; ls -A | grep draft; true"), "700\n");
    assert_contains(&directory.run_expecting_failure("kuntur snapshot saved"), "saved exists");
    directory.run_ok("kuntur rm -all");
    wait_until(|| directory.count_live_jobs(), 0);

    assert_contains(
        &directory.run_ok("kuntur negotiate saved"),
        "1 job(s) wait; for each, the concurrency limit db is used up",
    );
    let comparison: Value =
        serde_json::from_str(&directory.run_ok("kuntur negotiate saved -with 'db_LIMIT = 2' -json")).unwrap();
    assert_eq!(comparison["changed"], json!(["db_LIMIT"]));
    assert_eq!(comparison["submitters"][0]["after"], json!({"weight": 2.0, "due": 2.0, "started": 1, "evicted": 0}));
    assert_contains(&directory.run_ok("kuntur negotiate saved -against pool.conf"), "No submitter gains or loses");
    assert_contains(
        &directory.run_expecting_failure("kuntur negotiate saved -with 'PREEMPTION_DEAD_ZONE = x'"),
        "--with:1: PREEMPTION_DEAD_ZONE",
    );
    assert_contains(&directory.run_expecting_failure("kuntur negotiate saved -against absent.conf"), "absent.conf");
}

#[test]
fn htcondors_dumps_are_read_with_their_domain_and_time() {
    let directory = TestDirectory::new();
    let slot = "Name = \"slot1@node\"\nCpus = 1\nState = \"Unclaimed\"\nRequirements = time() == 1700000000\n\n";
    let job = |cluster, owner, universe| {
        format!(
            "ClusterId = {cluster}\nGlobalJobId = \"ap#{cluster}.0#1\"\nJobStatus = 1\nJobUniverse = {universe}\n\
            Owner = \"{owner}\"\nProcId = 0\nRequirements = true\nServerTime = 1700000000\nUser = \"{owner}@site\"\n\n"
        )
    };
    directory.run_ok("rm pool.conf");
    directory.write("slots.ads", slot);
    directory.write("jobs.ads", &[job(1, "ana", 5), job(2, "ben", 7), job(3, "ben", 5)].concat());
    let accounts = [("<none>", "0.0", true), ("ana@site", "900.0", false), ("ben@site", "600.0", false)];
    let lines = |suffix: &str, (name, priority, is_group): (&str, &str, bool)| {
        format!(
            "Ceiling{suffix} = -1\nIsAccountingGroup{suffix} = {is_group}\nName{suffix} = \"{name}\"\n\
            Priority{suffix} = {priority}\nPriorityFactor{suffix} = 1000.0\n"
        )
    };
    let modular = accounts.map(|account| lines("", account)).join("\n");
    let numbered: String = ["1", "2", "10"].into_iter().zip(accounts).map(|(n, account)| lines(n, account)).collect();
    for users in [modular, format!("LastUpdate = 1700000000\n{numbered}NumSubmittors = 3\n")] {
        directory.write("users.ads", &users);
        let plan = directory.run_ok("kuntur negotiate .");
        assert!(plan.starts_with("3.0 of ben@site runs on slot1@node\n1 job(s) matched"), "{plan}");
        assert_contains(&plan, "\n1 job(s) wait");
    }
    directory.write("jobs.ads", "All queues are empty\n");
    assert_contains(&directory.run_ok("kuntur negotiate ."), "0 job(s) matched");
}

#[test]
fn config_check_lists_each_error_at_its_line() {
    let directory = TestDirectory::new();
    assert_eq!(
        directory.run_ok("KUNTUR_CONFIG=pool.conf kuntur config check"),
        "0 error(s) and 0 warning(s) in pool.conf.\n"
    );
    assert_contains(&directory.run_expecting_failure("kuntur config check"), "name a file");
    assert_contains(&directory.run_expecting_failure("kuntur config check absent.conf"), "absent.conf");
    let cases = [
        ("PRIORITY_HALFLIVE = 60", "did you mean PRIORITY_HALFLIFE?"),
        ("START = Memory > 4096 && Memory < 1024", "can never be true"),
        ("GROUP_NAMES = physics", "physics has no quota"),
        ("SUBMIT_REQUIREMENT_NAMES = Small", "SUBMIT_REQUIREMENT_Small is not set"),
        ("STARTD_ATTRS = HasSsd", "HasSsd has no value"),
    ];
    directory.write("bad.conf", &cases.map(|(line, _)| line).join("\r\n"));
    let output = directory.run_expecting_failure("kuntur config check bad.conf");
    assert_eq!(output.lines().filter(|line| line.contains("bad.conf:")).count(), cases.len(), "{output}");
    for (number, (line, (_, expected))) in (1..).zip(output.lines().zip(cases)) {
        assert_contains(line, &format!("bad.conf:{number}: "));
        assert_contains(line, expected);
    }
    assert_contains(&output, "1 error(s) and 4 warning(s) in bad.conf.");

    let errors =
        "\nNUM_CPUS = many\nRANK 1\nuse POLICY : Desktp\nALLOW_WRITE = ana@*\nSTART = 5 * $(WEEK)\nKILL = KeybordIdle";
    directory.write("bad.conf", errors);
    let listed: Vec<Value> =
        serde_json::from_str(&directory.run_expecting_failure("kuntur config check bad.conf -json")).unwrap();
    assert_eq!(listed.iter().map(|error| &error["line"]).collect::<Vec<_>>(), [2, 3, 4, 5, 6, 6, 7]);
    assert_eq!([&listed[4]["severity"], &listed[5]["severity"]], ["error", "warning"]);
    assert_eq!(listed[5]["message"], "$(WEEK) is not defined");
    assert_contains(
        &directory.run_expecting_failure("kuntur config check bad.conf"),
        "expected a value\n    5 *\n       ^\n",
    );
    directory.write("bad.conf", "RANK 1\ninclude : bad.conf\ninclude : bad.conf");
    assert_contains(&directory.run_expecting_failure("kuntur config check bad.conf"), "does a file include itself?");
}

#[test]
fn config_check_exit_status_distinguishes_errors_warnings_and_ignored_settings() {
    let directory = TestDirectory::new();
    let check = |text: &str| {
        directory.write("site.conf", text);
        directory.run_ok("kuntur config check site.conf; echo status $?")
    };
    assert_eq!(
        check("DEFRAG_INTERVAL = 60\nDEFRAG_RANK = 1"),
        "no effect: DEFRAG_INTERVAL, DEFRAG_RANK: Kuntur has no defrag daemon; a large job reserves machines after \
         `RESERVATION_WAIT`\n0 error(s) and 0 warning(s) in site.conf.\nstatus 0\n"
    );
    assert_contains(&check("NUM_CPU = 1"), "0 error(s) and 1 warning(s) in site.conf.\nstatus 2\n");
    assert_contains(&check("NUM_CPU = 1\nFLOCK_TO = a"), "1 error(s) and 1 warning(s) in site.conf.\nstatus 1\n");
}

#[test]
fn the_doctor_follows_a_pool_from_nothing_to_a_running_job() {
    let directory = TestDirectory::new();
    let assert_broken = |step: &str, problem: &str, fix: &str| {
        directory.wait_until(&format!("kuntur doctor | grep -c '^BROKEN  {step}: .*{problem}'"), "1\n");
        assert_contains(directory.run_expecting_failure("kuntur doctor").lines().last().unwrap(), fix);
    };
    let start = |daemon| directory.start(&format!("kuntur {daemon} --config pool.conf --log-level off"));
    assert_broken("negotiator", "no pool is running", "`kuntur pool`");
    let _negotiator = start("negotiator");
    assert_broken("schedds", "no schedd", "`kuntur schedd`");
    let _schedd = start("schedd");
    assert_broken("machines", "no machine is in the pool", "`kuntur startd`");
    directory.configure("STARTD_NAME = node\nSTART = false");
    let startd = start("startd");
    assert_broken("machines", "rejecting every job", "change START on the machine of slot1@node");
    directory.configure("START = true");
    directory.run_ok("kuntur reconfig && kuntur drain node");
    assert_broken("machines", "drained", "`kuntur drain -cancel slot1@node`");
    directory.run_ok("kuntur drain -cancel slot1@node");
    directory.wait_until("kuntur doctor | grep -c '^ok'", "4\n");

    directory.write_submit_file(AWAIT_GO, &format!("{UNMATCHABLE}\nhold = true\nqueue"));
    directory.run_ok("kuntur submit job.sub");
    assert_broken("jobs", "every job is held", "`kuntur release 1.0`");
    directory.run_ok("kuntur release 1.0");
    assert_broken("jobs", "no machine in the pool matches", "`kuntur qedit 1.0 NAME VALUE`");
    directory.run_ok("kuntur qedit 1.0 Requirements true");
    directory.wait_until("kuntur doctor | tail -1", "ok      jobs: 1 running, 0 idle, 0 held\n");
    directory.run_ok("kuntur submit job.sub && kuntur release 2");
    directory.wait_until("kuntur doctor | grep ^note", "note    job 2.0 waits: no machine in the pool matches it\n");
    assert_contains(&directory.run_ok("kuntur doctor"), "`kuntur qedit 2.0 NAME VALUE`");
    directory.configure("PREEMPT = true");
    directory.run_ok("kuntur rm 1 && kuntur reconfig && kuntur qedit 2.0 Requirements true");
    assert_broken("jobs", "PREEMPT would evict", "change PREEMPT on that machine");

    directory.run_ok("mv pool/pool.key key; head -c 32 /dev/zero > pool/pool.key");
    let report: Value = serde_json::from_str(&directory.run_expecting_failure("kuntur doctor -json")).unwrap();
    assert_contains(report["steps"][0]["finding"].as_str().unwrap(), "the negotiator rejects your credential");
    directory.run_ok("mv key pool/pool.key; touch go");
    assert_eq!(startd.stop(Signal::SIGTERM), Some(0));
}

#[test]
fn a_pools_history_is_replayed_on_its_snapshot() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("true", "queue 3");
    directory.run_ok("kuntur run job.sub");
    directory.wait_until("kuntur history -af JobStatus | xargs", "4 4 4\n");
    directory.run_ok("kuntur history -long > past; kuntur snapshot saved");
    for pool in ["-snapshot saved", "-machines 1 -cores 1"] {
        let report: Value =
            serde_json::from_str(&directory.run_ok(&format!("kuntur simulate past {pool} -json"))).unwrap();
        assert_eq!(report["total"]["finished"], 3, "{report}");
    }
    assert_contains(
        &directory.run_ok("kuntur simulate past -snapshot saved -with 'START = false' 2>&1"),
        "does not use START",
    );
    assert_contains(
        &directory.run_expecting_failure("kuntur history > table; kuntur simulate table -snapshot saved"),
        "`history -long`",
    );
    assert_contains(&directory.run_expecting_failure("kuntur simulate past"), "--snapshot");
}

#[test]
fn a_replays_page_shows_names_as_text() {
    let directory = TestDirectory::new();
    directory.write("past", "Owner = \"<script>&\"\nQDate = 1\nRemoteWallClockTime = 60\n");
    directory.run_ok("kuntur simulate past -machines 1 -cores 2 -html page.html");
    let page = directory.read("page.html");
    assert_contains(&page, "<td>&lt;script&gt;&amp;@");
    assert_contains(&page, "d=\"M0.0 200V100.0H16.7V100.0H33.3");
    assert!(!page.contains("<script"), "{page}");
}
