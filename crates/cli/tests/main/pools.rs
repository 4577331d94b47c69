//! A personal pool's life cycle: start, submit, reconfig, crash and restart.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal::{SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::{AWAIT_GO, TestDirectory, UNMATCHABLE, assert_contains, wait_until};

#[test]
fn jobs_go_from_submit_to_history() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    directory.write_submit_file("echo job $1; exit $1", "output = $(Process).out\nlog = log\nqueue 2");
    assert_eq!(directory.run_ok("condor_submit job.sub"), "Submitting job(s)..\n2 job(s) submitted to cluster 1.\n");
    assert_eq!(directory.run_ok("kuntur wait log"), "All jobs done.\n");
    directory.wait_until("kuntur history -af:j ExitCode | sort", "1.0 0\n1.1 1\n");
    assert_eq!(directory.run_ok("cat 0.out 1.out"), "job 0\njob 1\n");
    assert_eq!(
        directory.run_ok("kuntur wait log 1.1 -status"),
        "1.1 submitted\n1.1 executing\n1.1 completed\nAll jobs done.\n"
    );
    assert_contains(&directory.run_expecting_failure("kuntur wait log 7"), "no such job");
    assert_eq!(pool.stop(SIGTERM), Some(0));
}

#[test]
fn every_command_works_as_soon_as_slots_show() {
    for (command, expected) in [("submit job.sub", "submitted to cluster 1"), ("reconfig", "Reconfigured schedd")] {
        let directory = TestDirectory::new();
        directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue"));
        let _pool = directory.start("kuntur pool --config pool.conf --log-level error");
        let slots = "for n in $(seq 5000); do kuntur status -af Name 2> /dev/null | grep -q . && break; done";
        assert_contains(&directory.run_ok(&format!("{slots}; kuntur {command}")), expected);
    }
}

#[test]
fn submit_retries_while_no_pool_is_running() {
    let directory = TestDirectory::new();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue"));
    assert_contains(&directory.run_expecting_failure("kuntur submit job.sub"), "no pool is running");

    // With a FIFO as the schedd's lock file, each attempt to connect blocks until a writer opens it, and then finds no
    // pool.
    directory.run_ok("mkdir -p pool && mkfifo pool/schedd.lock");
    let mut submit = directory.start("kuntur submit -terse job.sub > id 2> stderr");
    directory.run_ok("for look in 1 2 3 4; do timeout 60 sh -c ': > pool/schedd.lock' || exit; done");
    submit.signal(SIGSTOP);
    directory.run_ok("rm pool/schedd.lock");
    let _pool = directory.start_pool();
    submit.signal(SIGCONT);
    assert_eq!(
        (submit.wait_for_exit(), &*directory.read("id")),
        (Some(0), "1.0 - 1.0\n"),
        "{}",
        directory.read("stderr")
    );
}

#[test]
fn a_file_with_an_error_uses_no_cluster_id() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue"));
    for invalid_line in ["'request_memory = 1 +'", "'executable = absent'"] {
        directory.run_expecting_failure(&format!("kuntur submit job.sub -append {invalid_line}"));
    }
    assert_eq!(directory.run_ok("kuntur submit -terse < job.sub"), "1.0 - 1.0\n");
}

#[test]
fn hold_release_and_rm() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "log = log\nqueue");
    directory.run_ok("kuntur submit job.sub");
    wait_until(|| directory.count_live_jobs(), 1);

    assert_eq!(directory.run_ok("kuntur hold 1.0 -reason 'for now'"), "Job 1.0 held\n");
    wait_until(|| directory.count_live_jobs(), 0);
    assert_contains(&directory.run_ok("kuntur q -hold"), "for now");
    assert_contains(&directory.run_expecting_failure("kuntur hold 1.0"), "skipped");
    assert_eq!(directory.run_expecting_failure("condor_wait -wait 0 log"), "Time expired.\n");

    assert_eq!(directory.run_ok("kuntur release 1"), "All jobs in cluster 1 have been released\n");
    wait_until(|| directory.count_live_jobs(), 1);

    assert_contains(&directory.run_expecting_failure("kuntur rm"), "-all");
    assert_contains(&directory.run_expecting_failure("kuntur rm 9"), "not found");
    assert_eq!(directory.run_ok("kuntur rm 1.0"), "Job 1.0 marked for removal\n");
    directory.wait_until("kuntur history -af JobStatus", "3\n");
    wait_until(|| directory.count_live_jobs(), 0);
}

#[test]
fn a_killed_pool_leaves_no_process_and_loses_no_job() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue 3");
    directory.run_ok("kuntur submit job.sub");
    wait_until(|| directory.count_live_jobs(), 2);
    pool.stop(SIGKILL);
    wait_until(|| directory.count_live_jobs(), 0);
    assert_contains(&directory.run_expecting_failure("kuntur q"), "no pool is running");

    directory.write("go", "");
    let _pool = directory.start_pool();
    directory.wait_until("kuntur history -af:j ExitCode | sort", "1.0 0\n1.1 0\n1.2 0\n");
    assert_eq!(directory.run_ok("kuntur q -af ProcId"), "");
}

#[test]
fn the_daemons_work_as_separate_processes() {
    let directory = TestDirectory::new();
    let daemons = ["startd", "schedd", "negotiator"]
        .map(|name| directory.start(&format!("env KUNTUR_CONFIG=pool.conf kuntur {name} -log-level error")));
    directory.wait_until_ready();
    directory.write_submit_file("echo apart", "output = out\nqueue");
    assert_contains(&directory.run_ok("kuntur run job.sub"), "    apart\n");
    assert_eq!(directory.run_ok("kuntur history -af:j ExitCode"), "1.0 0\n");
    assert_eq!(daemons.map(|daemon| daemon.stop(SIGINT)), [Some(0); 3]);
}

#[test]
fn a_daemon_that_fails_ends_the_pool() {
    let directory = TestDirectory::new();
    directory.write("bad.conf", "NUM_CPUS = 1\nSLOT_TYPE_1 = cpus=2\nNUM_SLOTS_TYPE_1 = 1\n");
    assert_contains(&directory.run_expecting_failure("kuntur pool --config bad.conf"), "the startd failed");
    let _pool = directory.start_pool();
    assert_contains(&directory.run_expecting_failure("kuntur pool"), "already running");
}

#[test]
fn an_invalid_reconfig_is_rejected_and_the_old_policy_stays() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.run_ok("echo 'START = Cpus > 9' >> pool.conf && kuntur reconfig");
    directory.wait_until("kuntur status -af:r Start", "Cpus > 9\n");
    assert_contains(
        &directory.run_expecting_failure("echo 'START = (' >> pool.conf && kuntur reconfig"),
        "pool.conf:5",
    );
    assert_eq!(directory.run_ok("kuntur config_val start"), "Cpus > 9\n");
    assert_contains(&directory.run_ok("kuntur config_val -verbose START"), "pool.conf:4");
}

#[test]
fn a_request_without_a_credential_gets_401() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    for (daemon, path) in [("schedd", "/jobs"), ("negotiator", "/slots")] {
        let mut socket = TcpStream::connect(directory.read(&format!("pool/{daemon}.lock"))).unwrap();
        let request =
            format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        socket.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        assert_contains(&response, "HTTP/1.1 401");
    }
}
