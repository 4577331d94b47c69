//! Job policy expressions, and the local universe.

use nix::sys::signal::Signal;

use crate::harness::{AWAIT_GO, TestDirectory, assert_contains, wait_until};

#[test]
fn run_follows_a_job_through_retries_holds_and_leave_in_queue() {
    let directory = TestDirectory::new();
    let policy = "max_retries = 5\non_exit_hold = NumJobStarts == 2\nperiodic_release = true\nleave_in_queue = true";
    directory.write_submit_file(
        "echo $CORES >> runs; [ $(wc -l < runs) = 3 ]",
        &format!("{policy}\nenvironment = CORES=$$(Cpus)\nqueue"),
    );
    assert_contains(&directory.run_ok("kuntur run --config pool.conf job.sub"), "1 job succeeded");
    assert_eq!(directory.read("runs"), "1\n1\n1\n");
}

#[test]
fn a_job_that_exceeds_its_duration_reports_why_and_returns_its_output() {
    let directory = TestDirectory::new();
    let lines =
        "should_transfer_files = YES\ntransfer_input_files = job.sh\noutput = out\nallowed_execute_duration = 2\nqueue";
    directory.write_submit_file("echo so far; exec sleep 60", lines);
    assert_contains(
        &directory.run_expecting_failure("kuntur run --config pool.conf job.sub"),
        "raise allowed_execute_duration",
    );
    assert_eq!(directory.read("out"), "so far\n");
}

#[test]
fn policy_sees_the_memory_of_a_running_job() {
    let directory = TestDirectory::new();
    // A policy that references `MemoryUsage` makes the startd measure memory frequently.
    directory.configure("PREEMPT = MemoryUsage > 1000");
    directory.write_submit_file(AWAIT_GO, "periodic_hold = MemoryUsage > 0\nlog = log\nqueue");
    assert_contains(&directory.run_expecting_failure("kuntur run --config pool.conf job.sub"), "with MemoryUsage = ");
    assert_contains(&directory.read("log"), "Image size of job updated");
}

#[test]
fn local_jobs_need_only_a_schedd_and_survive_its_crash() {
    let directory = TestDirectory::new();
    directory.configure("MAX_LOCAL_JOBS = 2\nSTART = false");
    let start = || directory.start("kuntur schedd --config pool.conf --log-level error");
    let schedd = start();
    directory.wait_until("kuntur q -af ProcId && echo up", "up\n");
    directory.write_submit_file(AWAIT_GO, "universe = local\nrequest_memory = 100T\nqueue 3");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur q -af NumJobStarts", "1\n1\n0\n");
    directory.run_ok("kuntur rm 1.0");
    directory.wait_until("kuntur q -af NumJobStarts", "1\n1\n");
    schedd.stop(Signal::SIGKILL);
    wait_until(|| directory.count_live_jobs(), 0);

    let schedd = start();
    directory.wait_until("kuntur q -af NumJobStarts", "2\n2\n");
    directory.write("go", "");
    directory.wait_until("kuntur history -af JobStatus ExitCode", "4 0\n4 0\n3 undefined\n");
    assert_eq!(schedd.stop(Signal::SIGTERM), Some(0));
}

#[test]
fn a_job_and_its_printed_ad_have_the_whole_inherited_environment() {
    let directory = TestDirectory::new();
    for macro_value in ["1", "$$(Cpus)"] {
        let environment = format!("getenv = LAB_*\nenvironment = LAB_B=$(Process);LAB_D={macro_value}");
        directory.write_submit_file("echo $LAB_A $LAB_B $LAB_C $LAB_D", &format!("{environment}\noutput = out\nqueue"));
        directory.run_ok("LAB_A=a LAB_C='c c' kuntur run --config pool.conf job.sub");
        assert_eq!(directory.read("out"), "a 0 c c 1\n");
        let ad = directory.run_ok("LAB_A=a LAB_C='c c' kuntur submit -dry-run job.sub");
        assert_contains(&ad, &format!("Environment = \"LAB_A=a LAB_B=0 LAB_C=c' 'c LAB_D={macro_value}\""));
        assert!(!ad.contains("InheritedEnvironment"), "{ad}");
    }
}
