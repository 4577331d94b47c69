//! Output delivery: name collisions, partial failures, gangs and file modes.

use super::submit;
use crate::harness::{TestDirectory, assert_contains};

#[test]
fn jobs_of_one_cluster_keep_outputs_of_the_same_name() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let lines = "should_transfer_files = YES\ntransfer_input_files = job.sh\nlog = log\nqueue 3";
    directory.write_submit_file("echo $1 > result", lines);
    assert_contains(
        &directory.run_ok("kuntur run job.sub"),
        "outputs renamed to avoid a name collision: result.job-1.",
    );
    assert_eq!(directory.run_ok("sort result*"), "0\n1\n2\n");
    assert_eq!(
        directory.run_ok("kuntur history -af RenamedOutputs | grep job | sort"),
        directory.run_ok("ls result.*")
    );
    directory.wait_until("grep -c '^008.*result.job-1' log", "2\n");
}

#[test]
fn the_other_outputs_are_delivered_when_one_cannot_be_staged() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let lines = "transfer_output_files = a, b, c\ntransfer_output_remaps = \"b = job.sh/b\"";
    submit(&directory, "echo data | tee a b c", lines);
    directory.wait_until("kuntur q -af HoldReasonCode", "12\n");
    assert_eq!(directory.run_ok("cat a c out"), "data\ndata\ndata\n");
}

#[test]
fn a_gangs_members_return_their_files_when_node_0_exits() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 4\nKILLING_TIMEOUT = 1");
    let _pool = directory.start_pool();
    let ready = directory.path("ready").display().to_string();
    // Node 1 dies of its signal, node 2 handles it, and node 3 has to be killed.
    let script = format!(
        "echo $_CONDOR_PROCNO > result
        case $_CONDOR_PROCNO in
            0) touch unique; await ready1; await ready2; await ready3; exit 0;;
            2) trap 'exit 0' TERM;;
            3) trap '' TERM;;
        esac
        touch {ready}$_CONDOR_PROCNO; await never"
    );
    for (cluster, lines) in
        [(1, ""), (2, "transfer_output_files = result, unique\nwhen_to_transfer_output = ON_SUCCESS")]
    {
        submit(&directory, &script, &format!("universe = parallel\nmachine_count = 4\n{lines}"));
        directory.wait_until(&format!("kuntur history {cluster} -af ExitCode NumGangRestarts"), "0 0\n");
        assert_eq!(
            directory.run_ok(&format!("cat result result.job-{cluster}.0.node-?; rm ready? result")),
            "0\n1\n2\n3\n"
        );
    }
    directory.wait_until("ls -A pool/spool", "");
}

#[test]
fn the_submitters_umask_applies_with_and_without_transfer() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let cases = [("077", "YES", "600"), ("077", "NO", "600"), ("002", "YES", "664"), ("002", "NO", "664")];
    for (cluster, (umask, transfer, expected_mode)) in (1..).zip(cases) {
        let files = "output = out\nerror = err\nstream_error = true";
        directory
            .write("job.sub", &format!("shell = touch result\nshould_transfer_files = {transfer}\n{files}\nqueue"));
        directory.run_ok(&format!("rm -f out err result; umask {umask}; kuntur submit job.sub request_disk=1M"));
        directory.wait_until(&format!("kuntur history {cluster} -af ExitCode"), "0\n");
        assert_eq!(directory.run_ok("stat -c %a out err result | uniq"), format!("{expected_mode}\n"), "{transfer}");
    }
}
