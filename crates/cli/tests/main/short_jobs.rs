//! Long sequences of short jobs, which claims prefetch.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::TestDirectory;

const JOB_COUNT: usize = 150;

#[test]
fn each_job_runs_once_and_its_outputs_arrive_across_schedd_crashes() {
    let directory = TestDirectory::new();
    let start_daemon = |name| directory.start(&format!("kuntur {name} --config pool.conf --log-level error"));
    let _negotiator = start_daemon("negotiator");
    let mut schedd = start_daemon("schedd");
    let _startd = start_daemon("startd");
    directory.wait_until_ready();
    let runs_path = directory.path("runs");
    // Every 50th job has an output that is too large for a message.
    let script =
        format!("echo $1 >> {runs_path:?}; echo $1; echo $1 > result.$1; [ $(($1 % 50)) != 49 ] || seq 30000 >&2");
    let files = "should_transfer_files = YES\ntransfer_executable = false\ntransfer_input_files = job.sh";
    let streams = "output = out.$(Process)\nerror = err.$(Process)\nlog = log";
    directory.write_submit_file(&script, &format!("{files}\n{streams}\nqueue {JOB_COUNT}"));
    directory.run_ok("kuntur submit job.sub");
    for proc in [45, 100] {
        directory.wait_until(&format!("cat out.{proc}"), &format!("{proc}\n"));
        schedd.stop(SIGKILL);
        schedd = start_daemon("schedd");
    }
    directory.wait_until("grep -c 'Normal termination (return value 0)' log", &format!("{JOB_COUNT}\n"));
    let expected: String = (0..JOB_COUNT).map(|proc| format!("{proc}\n")).collect();
    for pattern in ["runs", "out.*", "result.*"] {
        assert_eq!(directory.run_ok(&format!("sort -n {pattern}")), expected, "{pattern}");
    }
    assert_eq!(directory.run_ok("ls err.* | wc -l; cat err.* | wc -l"), format!("{JOB_COUNT}\n90000\n"));
    assert_eq!(directory.run_ok("find . -name '.kuntur-staging*'"), "");
}
