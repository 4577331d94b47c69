//! Commands do not overwrite their inputs or an earlier run's outputs.

use nix::sys::signal::Signal::SIGTERM;

use crate::harness::{TestDirectory, assert_contains};

#[test]
fn temporary_pools_and_the_personal_pool_never_repeat_a_cluster_id() {
    let directory = TestDirectory::new();
    directory
        .write("job.sub", "executable = /bin/echo\narguments = $(value)\noutput = $(Cluster).$(Process).out\nqueue");
    directory.run_ok("kuntur run job.sub value=first && kuntur run job.sub value=second");
    let pool = directory.start_pool();
    directory.run_ok("kuntur run job.sub value=third && kuntur run --config pool.conf job.sub value=fourth");
    directory.run_ok("kuntur run job.sub value=fifth");
    pool.stop(SIGTERM);
    directory.run_ok("kuntur run job.sub value=sixth");
    assert_eq!(directory.run_ok("cat *.out | xargs"), "first second third fourth fifth sixth\n");
}

#[test]
fn a_run_without_a_writable_state_directory_warns_that_ids_repeat() {
    let directory = TestDirectory::new();
    directory.write_submit_file("", "queue");
    let output = directory.run_ok("KUNTUR_DIR=job.sh/pool kuntur run --config pool.conf job.sub 2>&1");
    assert_contains(&output, "warning: cluster ids start at 1");
}

#[test]
fn an_output_file_replaces_only_an_earlier_output() {
    let directory = TestDirectory::new();
    directory.write("history.ads", "Owner = \"ana\"\nQDate = 1\nRemoteWallClockTime = 60\n");
    directory.write("policy.conf", "include : pool.conf\n");
    directory.write("items.txt", "one\ntwo\n");
    directory.write_submit_file("", "queue item from items.txt");
    directory.run_ok("ln history.ads hard-link && ln -s history.ads symbolic-link");
    let simulate = "kuntur simulate history.ads -machines 1 -cores 2 -policy policy.conf -html";
    let cases = [
        (simulate, ["history.ads", "hard-link", "symbolic-link", "policy.conf", "pool.conf"].as_slice()),
        ("condor_submit job.sub -dry-run", &["job.sub", "items.txt", "job.sh"]),
    ];
    directory.write("job.sh", "true\n");
    for (command, inputs) in cases {
        for input in inputs {
            let contents = directory.read(input);
            assert_contains(&directory.run_expecting_failure(&format!("{command} {input}")), "so it may be an input");
            assert_eq!(directory.read(input), contents);
        }
        directory.run_ok(&format!("{command} output && {command} output && rm output && {command} /dev/null"));
    }
}
