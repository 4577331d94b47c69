//! Creating a pool, joining it, and revoking tokens.

use nix::sys::signal::Signal::SIGTERM;

use super::fixture::SharedPoolFixture;
use crate::harness::{ANA, assert_contains};

#[test]
#[ignore = "needs root"]
fn a_worker_joins_with_the_printed_line_and_no_secret_is_logged() {
    let pool = SharedPoolFixture::new();
    let manager = pool.start("on pool kuntur manager -log-level trace > printed 2> pool.log");
    pool.wait_until("grep -c 'kuntur join' printed", "1\n");
    let line = pool.run_ok("grep 'kuntur join' printed");
    pool.add_host("w1", "");
    pool.run_ok(&format!("export KUNTUR_DIR=w1 KUNTUR_CONFIG=w1.conf; {} -no-start", line.trim()));
    let worker = pool.start_daemon("w1", "startd -log-level trace");
    pool.wait_until("as ana kuntur status -af Name", "slot1@w1\n");
    pool.write_submit_file("echo $WORD", "environment = WORD=hush-hush\noutput = out\nlog = log\nqueue");
    assert_contains(&pool.run_ok("as ana kuntur run ../job.sub"), "    hush-hush\n");
    pool.run_ok("kuntur userprio -setfactor someone 7");

    assert_eq!([worker.stop(SIGTERM), manager.stop(SIGTERM)], [Some(0); 2]);
    // Every token and ticket starts with `eyJ0eXAi`.
    let logs = pool.run_ok("cat pool.log w1.log pool/audit.log ana/log");
    assert!(!logs.contains("hush-hush") && !logs.contains("eyJ0eXAi"), "{logs}");
    assert_contains(&pool.read("pool/audit.log"), r#""request":{"edit":{"Factor":7.0},"submitter":"someone"}"#);
    assert_eq!(
        pool.run_ok("find pool w1 -maxdepth 1 -type f -size +0 -perm /077 | sort"),
        "pool/pool.json\nw1/pool.json\n"
    );

    let _manager = pool.start_manager();
    let _worker = pool.start_daemon("w1", &pool.format_join_arguments(&line));
    pool.wait_until("kuntur status -af Name", "slot1@w1\n");
    assert_eq!(pool.run_ok("kuntur tokens -constraint '!Invitation' -af Name"), "w1\n");
}

#[test]
#[ignore = "needs root"]
fn an_invalid_join_line_is_rejected_with_a_reason() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    pool.add_host("new", "");
    let [used, revoked, short] = ["machine a", "machine b", "machine -open-for 1s"].map(|invitee| pool.invite(invitee));
    pool.run_ok(&format!("on first env -u KUNTUR_CONFIG kuntur {used} -no-start; kuntur revoke b"));
    pool.wait_until("kuntur tokens | grep -c expired", "1\n");
    let line = pool.run_ok("kuntur invite machine");
    let valid = pool.format_join_arguments(&line);
    let pin = line.split('/').nth(1).unwrap();
    let cases = [
        (used, "", "has been used or revoked"),
        (revoked, "", "has been used or revoked"),
        (short, "", "has expired"),
        (
            pool.format_join_arguments(&line.replace(pin, &"0".repeat(64))),
            "",
            "does not match the pin in the join token",
        ),
        (pool.format_join_arguments(&line[..60]), "", "not a complete join token"),
        (valid.clone(), "_CONDOR_STARTD_NAME=W1", "`kuntur invite machine W1`"),
        (valid.clone(), "_CONDOR_STARTD_NAME=x@w1", "the name w1 belongs to a machine"),
        (valid.clone(), "_CONDOR_STARTD_NAME=local-universe", "is not a valid name"),
        (pool.invite("schedd"), "_CONDOR_SCHEDD_NAME=Pool", "the name Pool belongs to a schedd"),
    ];
    for (line, setting, reason) in cases {
        assert_contains(&pool.run_expecting_failure(&format!("on new env {setting} kuntur {line}")), reason);
    }
    pool.wait_until_logged("pool", "TLS handshake with 127.0.0.1");

    pool.write("pasted", &format!("\u{feff}{}\r\n  {}\r\n", &line[..90], &line[90..]));
    pool.run_ok(r#"KUNTUR_JOIN=$(cat pasted) on new kuntur join -no-start"#);
    assert_contains(&pool.run_expecting_failure("on new kuntur q"), "kuntur invite user root");
    assert_contains(
        &pool.run_expecting_failure("on new kuntur doctor"),
        "Fix: have an administrator run `kuntur invite user root`",
    );
    pool.run_ok(&format!("on new kuntur {}; kuntur revoke bob", pool.invite("user bob")));
    let stderr = pool.run_expecting_failure("on new kuntur doctor");
    assert_contains(&stderr, "the negotiator rejects your credential");
    assert_contains(&stderr, "Fix: have an administrator run `kuntur invite user bob`");
    assert_contains(&pool.run_expecting_failure("on new kuntur schedd"), "has not joined as a schedd");
    assert_contains(&pool.run_expecting_failure("on new kuntur pool"), "part of a shared pool");
}

#[test]
#[ignore = "needs root"]
fn a_revoked_or_impersonating_machine_is_disconnected() {
    let pool = SharedPoolFixture::new();
    pool.configure("JOB_DEFAULT_LEASE_DURATION = 10");
    let _manager = pool.start_manager();
    let _first = pool.start_worker("w1", "");
    pool.write_submit_file("await go", "queue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af RemoteHost", "slot1_1@w1\n");
    pool.run_ok("kuntur revoke w1");
    pool.wait_until_logged("w1", "has been revoked; `kuntur invite machine w1`");

    pool.add_host("w2", "");
    pool.run_ok(&format!("on w2 kuntur {} -no-start", pool.invite("machine")));
    pool.add_host("w2", "FULL_HOSTNAME = w3\nSTARTD.FULL_HOSTNAME = w3");
    let _impersonator = pool.start_daemon("w2", "startd");
    pool.wait_until_logged("w2", "may advertise only slots named SLOT@w2");
    pool.wait_until_logged("pool", "may advertise only slots named SLOT@w2");

    let _third = pool.start_worker("w3", "");
    pool.wait_until("kuntur q -allusers -af RemoteHost", "slot1_1@w3\n");
}

#[test]
#[ignore = "needs root"]
fn site_certificates_are_verified_by_host_name() {
    let pool = SharedPoolFixture::new();
    pool.create_certificate("authority", "");
    for (certificate, name) in [("right", "IP:127.0.0.1"), ("wrong", "DNS:elsewhere.example")] {
        pool.create_certificate(certificate, name);
    }
    let certificate =
        |name: &str| format!("TLS_CERTIFICATE_FILE = {0}.pem\nTLS_KEY_FILE = {0}.key", pool.path(name).display());
    pool.configure(&certificate("right"));
    let manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    assert!(!pool.path("pool/authority.pem").exists());

    drop(manager);
    pool.configure(&certificate("wrong"));
    let manager = pool.start_daemon("pool", "manager");
    pool.wait_until_logged("w1", "not valid for name");

    drop(manager);
    pool.create_certificate("renewed", "IP:127.0.0.1");
    pool.configure(&certificate("renewed"));
    let _manager = pool.start_manager();
    pool.write_submit_file("", "queue");
    pool.run_ok("as ana kuntur run ../job.sub");
}

#[test]
#[ignore = "needs root"]
fn schedds_share_a_negotiator_and_are_reached_by_name() {
    let pool = SharedPoolFixture::new();
    pool.configure("LICENCE_LIMIT = 1");
    let _manager = pool.start_manager();
    pool.add_host("second", "UID_DOMAIN = another");
    let _schedd = pool.start_daemon("second", &pool.invite("schedd"));
    let _worker = pool.start_worker("w1", "");
    pool.wait_until("as ana kuntur status -schedd -af Name", "pool\nsecond\n");
    pool.write_submit_file("await go", "concurrency_limits = licence\nqueue 2");
    pool.run_ok("as ana kuntur submit ../job.sub; on second as ben kuntur submit ../job.sub");
    pool.wait_until("on second as ben kuntur q -global -allusers -af JobStatus | sort | xargs", "1 1 1 2\n");
    assert_contains(&pool.run_ok("kuntur q -global"), "-- Schedd: second\n");

    pool.add_host("laptop", "");
    pool.run_ok(&format!("on laptop kuntur {}", pool.invite(&format!("user {ANA}"))));
    assert_contains(
        &pool.run_expecting_failure("on laptop kuntur q"),
        "choose a schedd with -name; there are pool, second",
    );
    assert_eq!(pool.run_ok("on laptop kuntur q -name pool -af Owner | uniq"), format!("{ANA}\n"));
    assert_contains(&pool.run_expecting_failure("on laptop kuntur rm -name second 1"), "owned by another user");
    assert_contains(
        &pool.run_expecting_failure("on laptop kuntur rm -name pool -pool elsewhere 1"),
        "not this pool's manager",
    );

    pool.write("go", "");
    pool.wait_until(
        "for schedd in pool second; do kuntur history -name $schedd -af ExitCode; done | xargs",
        "0 0 0 0\n",
    );
}

#[test]
#[ignore = "needs root"]
fn a_pilot_joins_runs_a_job_and_cleans_up() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    pool.write_submit_file("", "queue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.add_host("node", "STARTD_NOCLAIM_SHUTDOWN = 2");
    assert_eq!(pool.start_daemon("node", &format!("{} -pilot", pool.invite("machine"))).wait_for_exit(), Some(0));
    assert_contains(&pool.run_ok("kuntur history -af ExitCode LastRemoteHost"), "0 slot1_1@pilot-");
    pool.wait_until("kuntur status -af Name; ls tmp", "");
}

#[test]
#[ignore = "needs root"]
fn hosts_can_be_renamed() {
    let pool = SharedPoolFixture::new();
    pool.write("pool.conf", &pool.read("pool.conf").replace("UID_DOMAIN = site\n", ""));
    let manager = pool.start_manager();
    let worker = pool.start_worker("w1", "");
    pool.run_ok(&format!("kuntur userprio -setceiling {ANA} 1"));

    drop((manager, worker));
    pool.configure("FULL_HOSTNAME = head\nSCHEDD_NAME = pool\nNETWORK_HOSTNAME = localhost");
    let _manager = pool.start_manager();
    let worker = pool.start_daemon("w1", "startd");
    pool.write_submit_file("await go", "queue 2");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af WaitingReason | grep -c ceiling", "1\n");
    pool.wait_until("kuntur status -run -af RemoteUser", &format!("{ANA}@pool\n"));

    drop(worker);
    pool.add_host("w1", "STARTD_NAME = node");
    assert_contains(&pool.run_expecting_failure("on w1 kuntur startd"), "`kuntur invite machine node`");
    let _worker = pool.start_daemon("w1", &pool.invite("machine node"));
    pool.wait_until("kuntur status node -limit 1 -af Machine", "node\n");
    assert_contains(&pool.run_expecting_failure("as ana env -u KUNTUR_DIR HOME=. kuntur manager"), "run this as root");
}
