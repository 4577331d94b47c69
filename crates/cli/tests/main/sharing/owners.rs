//! What root on a worker can do with the machine's token, and the machine checks of `doctor`.

use serde_json::Value;

use super::fixture::SharedPoolFixture;
use crate::harness::assert_contains;

#[test]
#[ignore = "needs root"]
fn a_machine_token_can_query_and_control_its_own_machine() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _workers = [pool.start_worker("w1", ""), pool.start_worker("w2", "START = false")];
    assert_contains(&pool.run_ok("on w1 kuntur why"), "slot1@w1 is idle and available.");
    assert_contains(&pool.run_ok("on w2 kuntur why w2"), "slot1@w2 is idle: its START rejects every job");
    pool.write_submit_file("await go", "queue\nrequest_cpus = 2\nqueue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("on w1 kuntur status -af Name JobId", "slot1@w1 undefined\nslot1_1@w1 1.0\n");
    assert_contains(&pool.run_ok("on w1 kuntur status 2>&1"), "Only w1 is shown");
    let why = pool.run_ok("on w1 kuntur why slot1@w1");
    assert!(why.starts_with("slot1@w1 runs job 1.0 of kuntur-test-ana@site, and has free capacity.\n"), "{why}");
    assert_contains(&why, "Waiting jobs and user priorities are omitted");
    for (command, expected_error) in [
        ("status w2", "w1 advertises no slot named w2"),
        ("why w2", "its token cannot read other machines"),
        ("drain w2", "is valid only for that machine and its slots"),
        ("vacate slot1@w2", "is valid only for that machine and its slots"),
        ("why 1.0", "kuntur invite user root"),
        ("status -submitters", "kuntur invite user root"),
    ] {
        assert_contains(&pool.run_expecting_failure(&format!("on w1 kuntur {command}")), expected_error);
    }
    assert_contains(&pool.run_expecting_failure("on w1 as ana kuntur drain w1"), "you have no user's token");

    pool.run_ok("echo 'RANK = 7' | tee -a w1.conf w2.conf pool.conf");
    assert_eq!(pool.run_ok("on w1 kuntur reconfig"), "Reconfigured startd w1\n");
    pool.wait_until("kuntur status -constraint PartitionableSlot -af Rank", "7\n0\n");
    assert_eq!(pool.run_ok("env -u KUNTUR_CONFIG kuntur config_val RANK"), "0\n");
    pool.wait_until("kuntur q -allusers 1.0 -af JobStatus NumJobStarts", "2 1\n");

    // A user token adds read access to the pool, and the machine token still works.
    pool.run_ok(&format!("kuntur rm 1.1 && on w1 kuntur {}", pool.invite("user bob")));
    assert_eq!(pool.run_ok("on w1 kuntur status w2 -af Name"), "slot1@w2\n");
    assert_eq!(pool.run_ok("on w1 kuntur vacate -fast slot1_1@w1"), "Vacating slot1_1@w1\n");
    pool.wait_until("kuntur q -allusers 1.0 -af NumVacates", "1\n");
    pool.run_ok("on w1 kuntur drain -fast w1");
    pool.wait_until("kuntur status w1 -af State", "Drained\n");
    pool.run_ok("touch go; on w1 kuntur drain -cancel w1");
    pool.wait_until("kuntur history 1.0 -af ExitCode", "0\n");

    let log: Vec<Value> = pool.read("pool/audit.log").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let calls = |path: &str| log.iter().filter(|line| line["name"] == "w1" && line["call"] == path).collect::<Vec<_>>();
    let failed: Vec<_> = calls("/machines/order").iter().map(|line| line["error"].is_string()).collect();
    assert_eq!(failed, [true, true, false, false, false]);
    assert_eq!([&calls("/reconfig")[0]["role"], &calls("/slots")[0]["role"]], ["machine"; 2]);
    pool.add_host("w3", "");
    pool.run_ok(&format!("on w3 kuntur {} -no-start", pool.invite("machine")));
    assert_contains(
        &pool.run_expecting_failure("on w3 kuntur why"),
        "w3 advertises no slot; check that its startd is running",
    );
    assert_contains(&pool.run_expecting_failure("kuntur revoke w1 && on w1 kuntur reconfig"), "has been revoked");
}

#[test]
#[ignore = "needs root"]
fn doctor_lists_the_unusable_slots_of_a_working_pool() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _healthy = pool.start_worker("sound", "");
    let _others = [("shut", "START = false"), ("owned", "IS_OWNER = true"), ("drained", "")]
        .map(|(name, lines)| pool.start_worker(name, lines));
    drop(pool.start_worker("gone", ""));
    pool.run_ok("kuntur drain drained");
    let notes = [
        "note    1 slot(s) drained or draining",
        "        run `kuntur drain -cancel slot1@drained`",
        "note    1 slot(s) rejecting every job by START",
        "        change START on the machine of slot1@shut, and run `kuntur reconfig`; `kuntur why slot1@shut` shows which clause fails",
        "note    1 slot(s) disconnected",
        "        run `kuntur startd` on the machine of slot1@gone, or repair its network\n",
    ];
    pool.wait_until("kuntur doctor | grep -v ^ok", &notes.join("\n"));
    assert_contains(&pool.run_ok("kuntur doctor"), "1 slot(s) in the owner's use");
}

#[test]
#[ignore = "needs root"]
fn why_does_not_report_an_empty_queue_when_a_schedd_is_unreachable() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    assert_contains(&pool.run_ok("as ana kuntur why w1"), "slot1@w1 is idle: no job waits.");
    // With the schedd's port appended this address is invalid, so no connection is attempted.
    pool.add_host("hidden", "NETWORK_HOSTNAME = 127.0.0.1:1");
    let _schedd = pool.start_daemon("hidden", &pool.invite("schedd"));
    pool.wait_until("kuntur status -schedd -af Name", "hidden\npool\n");
    let why = pool.run_ok("as ana kuntur why w1 2>&1");
    for part in [
        "the jobs of schedd hidden are omitted",
        "slot1@w1 is idle and available.",
        "because a schedd did not respond.",
    ] {
        assert_contains(&why, part);
    }
}
