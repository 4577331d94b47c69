//! Jobs of the parallel universe.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains, wait_until};

#[test]
fn members_get_their_node_numbers_and_their_own_files() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 3\nFULL_HOSTNAME = here");
    directory
        .write("job.sh", "echo $1 $_CONDOR_PROCNO of $_CONDOR_NPROCS on $KUNTUR_GANG_HOSTS; tr a-z A-Z > result.$1");
    directory.run_ok("for node in 0 1 2; do echo word $node > in.$node; done");
    let gang = "universe = parallel\nmachine_count = 8\nmin_machine_count = 2\nparallel_shutdown_policy = WAIT_FOR_ALL";
    let files = "should_transfer_files = YES\ntransfer_input_files = job.sh\ninput = in.$(Node)\noutput = out.$(Node)";
    let program = "executable = /bin/sh\narguments = job.sh $(Node)\nrequest_disk = 8M\nlog = log";
    directory.write("job.sub", &format!("{gang}\n{files}\n{program}\nqueue"));
    let output = directory.run_ok("kuntur run --config pool.conf job.sub");
    assert_contains(&output, "Job 1.0 succeeded on slot1_1@here, slot1_2@here, slot1_3@here\n");
    for node in 0..3 {
        assert_contains(&output, &format!("    {node} {node} of 3 on here,here,here\n"));
    }
    assert_eq!(directory.run_ok("cat result.0 result.1 result.2"), "WORD 0\nWORD 1\nWORD 2\n");
    assert_eq!(directory.run_ok("grep -c '^015.* Node . terminated' log; ls -A | grep '^[.]' | wc -l"), "3\n0\n");
}

#[test]
fn run_reports_a_member_that_fails() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 2");
    let run = |script: &str, lines: &str| {
        directory.write_submit_file(
            script,
            &format!("universe = parallel\nmachine_count = 2\nerror = err.$(Node)\n{lines}\nqueue"),
        );
        let output = directory.run_unchecked("kuntur run --config pool.conf job.sub");
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    let failing_script = "[ $_CONDOR_PROCNO = 0 ] || { echo broken >&2; exit 3; }";
    let wait_for_all = "parallel_shutdown_policy = WAIT_FOR_ALL";
    let (succeeded, output) = run(failing_script, wait_for_all);
    assert!(!succeeded, "{output}");
    assert_contains(&output, "Job 1.0 failed with exit code 3 in node 1 on ");
    assert_contains(&output, "    broken\n");

    let (succeeded, output) =
        run(&format!("{failing_script}; until grep -q '^015' log; do sleep 0.05; done"), "log = log");
    assert!(succeeded, "{output}");
    assert_contains(&output, "node 1 failed with exit code 3, but only node 0 counts");

    let fail_once_script = "if [ $_CONDOR_PROCNO = 1 ] && mkdir tried; then exit 3; fi";
    let (succeeded, output) =
        run(fail_once_script, &format!("{wait_for_all}\non_exit_remove = FailedNode =?= undefined"));
    assert!(succeeded && output.contains("on attempt 2"), "{output}");
}

#[test]
fn on_member_loss_applies_to_a_killed_member() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let cases = [("restart", 4, 2, "2 1 1\n"), ("wait", 3, 2, "2 0 1\n"), ("fail", 2, 0, "3 0 1\n")];
    for (policy, started_count, live_count, expected) in cases {
        let lines = format!("universe = parallel\nmachine_count = 2\non_member_loss = {policy}\nleave_in_queue = true");
        directory.write_submit_file(&format!("echo $$ > node$_CONDOR_PROCNO; {AWAIT_GO}"), &format!("{lines}\nqueue"));
        directory.run_ok("rm -f pids; kuntur submit job.sub");
        wait_until(|| directory.count_live_jobs(), 2);
        directory.run_ok("kill -KILL $(cat node1)");
        wait_until(
            || (directory.read("pids").lines().count(), directory.count_live_jobs()),
            (started_count, live_count),
        );
        directory.wait_until("kuntur q -af JobStatus NumGangRestarts NumMembersLost", expected);
        directory.run_ok("kuntur rm -forcex -all");
        directory.wait_until("kuntur q -af ProcId", "");
    }
}

#[test]
fn a_gang_waits_for_its_last_slot_and_survives_schedd_and_negotiator_restarts() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 4");
    let start = |daemon| directory.start(&format!("kuntur {daemon} --config pool.conf --log-level error"));
    let [negotiator, schedd, _startd] = ["negotiator", "schedd", "startd"].map(start);
    directory.wait_until_ready();
    directory.write_submit_file("exec sleep 60", "queue");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af NumJobStarts", "1\n");
    let script = format!("[ $_CONDOR_PROCNO = 0 ] || {{ echo $$ >> pids; exec sleep 60; }}; {AWAIT_GO}");
    directory.write("gang.sh", &script);
    directory.run_ok("kuntur submit job.sub -append 'arguments = gang.sh' universe=parallel machine_count=4");
    directory.wait_until("kuntur q 2 -af WaitingCode | grep -cEx 'busy|gang'", "1\n");
    assert_eq!(
        (directory.run_ok("kuntur status -run -af State"), directory.count_live_jobs()),
        ("Claimed\n".into(), 0)
    );

    directory.run_ok("kuntur rm 1");
    wait_until(|| directory.count_live_jobs(), 4);
    for daemon in [negotiator, schedd] {
        daemon.stop(SIGKILL);
    }
    let _daemons = ["negotiator", "schedd"].map(start);
    directory.write("go", "");
    directory.wait_until("kuntur history 2 -af JobStatus ExitCode JobRunCount", "4 0 1\n");
    assert_eq!((directory.read("pids").lines().count(), directory.count_live_jobs()), (4, 0));
}
