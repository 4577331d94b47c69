//! `kuntur run`.

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};

use crate::harness::{AWAIT_GO, TestDirectory, UNMATCHABLE, assert_contains, wait_until};

const RUN: &str = "kuntur run --config pool.conf job.sub";

#[test]
fn failures_are_printed_first() {
    let cases = [
        ("seq 30 >&2; exit $1", "error = $(Process).err\nqueue 2", "Job 1.1 failed with exit code 1", "    21\n"),
        (
            "echo broken >&2; exit 3",
            "should_transfer_files = YES\ntransfer_input_files = job.sh\ntransfer_output_files = unmade\nerror = e\nqueue",
            "Job 1.0 failed with exit code 3",
            "    broken\n",
        ),
        (
            "",
            "leave_in_queue = true\nqueue\nexecutable = /bin/false\nqueue",
            "Job 2.0 failed with exit code 1",
            "1 of 2 jobs did not succeed",
        ),
        (
            "exit $1",
            "success_exit_code = 1\nmax_retries = 0\nqueue 2",
            "Job 1.0 failed with exit code 0",
            "Job 1.1 succeeded",
        ),
        (
            "echo full >&2; exit 2",
            "on_exit_hold = true\nerror = $$(Cpus).err\nqueue",
            "Job 1.0 failed with exit code 2",
            "    full\n",
        ),
        ("", "hold = true\nmax_idle = 1\nqueue 2", "Job 1.0 is held: ", "2 of 2 jobs did not succeed"),
        ("kill -9 $$", "queue", "Job 1.0 was killed by signal 9", "1 of 1 job did not succeed"),
        ("", "hold = true\nqueue", "Job 1.0 is held: ", "1 of 1 job did not succeed"),
        (
            "",
            &format!("queue\n{UNMATCHABLE}\nqueue"),
            "Job 1.1 was removed: no machine in the pool matches",
            "Job 1.0 succeeded",
        ),
    ];
    for (script, lines, expected_prefix, expected) in cases {
        let directory = TestDirectory::new();
        directory.write_submit_file(script, lines);
        let output = directory.run_expecting_failure(RUN);
        assert!(output.starts_with(expected_prefix), "{output}");
        assert_contains(&output, expected);
    }
}

#[test]
fn it_hints_at_misspellings_and_at_output_that_was_discarded() {
    let directory = TestDirectory::new();
    let discarded = "A job's output was discarded. To keep it, add the line: output = ";
    directory.write_submit_file("", "requirements = TARGET.Memroy > 1\nqueue 30\n");
    let output = directory.run_expecting_failure(RUN);
    let hint = "Why job 1.0 could not run: No machine has the attribute Memroy; did you mean Memory?\n";
    assert_contains(&output, &format!("30 of 30 jobs did not succeed.\n{hint}"));
    assert!(output.matches("Why job").count() == 1 && !output.contains(discarded), "{output}");

    directory.write_submit_file("", "queue\nrequirements = OpSys == \"LINXU\"\nqueue\nrequirements = Cpsu > 0\nqueue");
    let output = directory.run_expecting_failure(RUN);
    assert_contains(&output, "did you mean \"LINUX\"?\nWhy job 2.2 could not run: No machine has the attribute Cpsu");
    assert_contains(&output, discarded);
    for output in ["out", "/dev/null"] {
        directory.write_submit_file("", &format!("output = {output}\nqueue"));
        assert!(directory.run_ok(RUN).ends_with("1 job succeeded.\n"), "{output}");
    }
}

#[test]
fn a_held_job_that_will_release_itself_is_waited_for() {
    let directory = TestDirectory::new();
    let policy = "on_exit_hold = ExitCode != 0\nperiodic_release = time() > EnteredCurrentStatus + 1\nqueue";
    directory.write_submit_file("[ -e tried ] || { touch tried; exit 1; }", policy);
    assert_contains(&directory.run_ok(RUN), "on attempt 2\n1 job succeeded.");
}

#[test]
fn ctrl_c_or_a_hangup_removes_the_jobs_and_leaves_no_process() {
    for (pool_is_running, signal) in [(false, SIGINT), (true, SIGINT), (false, SIGHUP)] {
        let directory = TestDirectory::new();
        let pool = pool_is_running.then(|| directory.start_pool());
        directory.write_submit_file(AWAIT_GO, "queue 3");
        let run = directory.start("env --default-signal=HUP KUNTUR_CONFIG=pool.conf kuntur run job.sub 2> stderr");
        wait_until(|| directory.count_live_jobs(), 2);
        assert_eq!(run.stop(signal), Some(1));
        assert_contains(&directory.read("stderr"), "3 jobs removed");
        assert_eq!(directory.count_live_jobs(), 0);
        assert_eq!(directory.run_ok("ls tmp"), "");
        if pool.is_some() {
            assert_eq!(directory.run_ok("kuntur history -af JobStatus"), "3\n3\n3\n");
        }
    }
}

#[test]
fn temporary_pools_are_isolated_from_each_other_and_from_a_stopped_pool() {
    let directory = TestDirectory::new();
    directory.write("closed.conf", "START = false\n");
    let pool = directory.start("kuntur pool --config closed.conf --log-level error");
    directory.wait_until_ready();
    directory.write_submit_file(AWAIT_GO, "queue");
    directory.run_ok("kuntur submit job.sub");
    pool.stop(SIGTERM);

    let mut runs = [(); 2].map(|()| directory.start("kuntur run job.sub > /dev/null 2>&1"));
    wait_until(|| directory.count_live_jobs(), 2);
    directory.write("go", "");
    assert_eq!(runs.each_mut().map(|run| run.wait_for_exit()), [Some(0); 2]);
    assert_eq!(directory.read("pids").lines().count(), 2);
}

#[test]
fn jobs_stay_queued_when_their_pool_stops() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue");
    let mut run = directory.start("kuntur run job.sub 2> stderr");
    wait_until(|| directory.count_live_jobs(), 1);
    assert_contains(
        &directory.run_expecting_failure("kuntur status nowhere"),
        "there is no machine or slot named nowhere",
    );
    pool.stop(SIGTERM);
    assert_eq!(run.wait_for_exit(), Some(1));
    assert_contains(&directory.read("stderr"), "jobs of cluster 1 are still queued");
}

#[test]
fn a_temporary_pool_waits_while_start_is_false() {
    let directory = TestDirectory::new();
    directory.write("closed.conf", "START = false\n");
    directory.write("stderr", "");
    directory.write_submit_file("", "queue");
    let run = directory.start("kuntur run --config closed.conf job.sub 2> stderr");
    wait_until(|| directory.read("stderr").contains("START"), true);
    assert_eq!(run.stop(SIGINT), Some(1));
    assert_contains(&directory.read("stderr"), "interrupted; 1 job removed");
}

#[test]
fn a_temporary_pool_that_cannot_start_says_why() {
    let directory = TestDirectory::new();
    directory.write_submit_file("", "queue");
    let output = directory.run_expecting_failure(&format!("echo 'JOB_TRANSFORM_NAMES = A' >> pool.conf; {RUN}"));
    assert_contains(&output, "JOB_TRANSFORM_A is not set");
    assert!(!output.contains("cannot load the queue"), "{output}");
}
