//! Workflows, from `submit_dag` and `run` to their files.

use nix::sys::signal::Signal;

use crate::harness::{TestDirectory, UNMATCHABLE, assert_contains, wait_until};

/// Appends its node's name to `order`. A node named `blocked*` waits for the file `go`, and one named `broken*` fails
/// unless the file `fixed` exists.
const NODE_SCRIPT: &str = r#"echo "$1" >> order
case $1 in
    blocked*) for n in $(seq 1200); do [ -e go ] && exit; sleep 0.05; done; exit 1;;
    broken*) [ -e fixed ] || { echo "no input for $1" >&2; exit 3; };;
esac"#;

/// Writes `node.sub` and `w.dag`, in whose `text` ` | ` separates lines.
fn create_workflow(text: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write("node.sh", NODE_SCRIPT);
    let lines = "request_disk = 1M\nshould_transfer_files = NO\nerror = $(JOB).err";
    directory.write("node.sub", &format!("executable = /bin/sh\narguments = node.sh $(JOB)\n{lines}\nqueue\n"));
    directory.write("w.dag", &text.replace(" | ", "\n"));
    directory
}

fn wait_for_exit_code(directory: &TestDirectory, cluster: u32, expected: u8) {
    directory.wait_until(&format!("kuntur history {cluster} -af ExitCode"), &format!("{expected}\n"));
}

/// Returns the cluster of the DAG job.
fn submit_dag(directory: &TestDirectory, flags: &str) -> u32 {
    let output = directory.run_ok(&format!("condor_submit_dag {flags} w.dag"));
    output.split_once("submitted to cluster ").unwrap().1.split('.').next().unwrap().parse().unwrap()
}

#[test]
fn run_reports_failed_nodes_and_resumes() {
    let directory = create_workflow(
        "JOB A node.sub | SUBDAG EXTERNAL S s.dag | JOB Z node.sub | PARENT A CHILD S | PARENT S CHILD Z",
    );
    directory.write("s.dag", "JOB B node.sub\nJOB broken node.sub\nPARENT B CHILD broken");
    let output = directory.run_expecting_failure("kuntur run w.dag");
    for expected in ["Node S/broken failed: job", "exit code 3", "    no input for broken", "again: kuntur run w.dag"] {
        assert_contains(&output, expected);
    }
    directory.write("fixed", "");
    assert_eq!(directory.run_ok("kuntur run w.dag"), "3 nodes succeeded.\n");
    assert_eq!(directory.run_ok("xargs < order; rm order"), "A B broken broken Z\n");
    directory.run_ok("kuntur run w.dag");
    assert_eq!(directory.run_ok("xargs < order"), "A B broken Z\n");
}

#[test]
fn run_fails_the_nodes_that_can_never_run() {
    let directory = create_workflow(
        "JOB A node.sub | JOB B missing.sub | JOB C unmatchable.sub | JOB D node.sub | VARS D hold=\"true\"",
    );
    directory.write("unmatchable.sub", &format!("{UNMATCHABLE}\n{}", directory.read("node.sub")));
    let output = directory.run_expecting_failure("kuntur run w.dag");
    let expected_parts = [
        "missing.sub does not exist",
        "Node B failed: it could not be submitted: cannot read",
        "because it waits: ",
        "because it is held: ",
        "has 4 nodes: 1 done, 3 failed.",
    ];
    for expected in expected_parts {
        assert_contains(&output, expected);
    }
}

#[test]
fn submit_dag_rejects_an_invalid_workflow_and_writes_nothing() {
    let directory = create_workflow("JOB A node.sub | JOB B node.sub | PARENT A CHILD B | PARENT B CHILD A");
    let output = directory.run_expecting_failure("condor_submit_dag -No_Submit w.dag");
    assert_contains(&output, "w.dag:4: this edge completes a cycle: A -> B -> A");
    assert!(!directory.path("w.dag.condor.sub").exists());
    assert_contains(&directory.run_expecting_failure("condor_dagman -Dag w.dag"), "runs only as a DAG job");
}

#[test]
fn the_output_files_have_htcondors_formats() {
    let directory = create_workflow(
        "JOB A node.sub | SCRIPT DEBUG pre.out ALL PRE A /bin/echo $JOB | SCRIPT POST A /bin/true | JOB N node.sub NOOP \
         | JOB broken node.sub | RETRY broken 1 | SAVE_POINT_FILE broken | JOB Z node.sub | PARENT A CHILD N \
         | PARENT N CHILD broken | PARENT broken CHILD Z | DOT w.dot UPDATE | JOBSTATE_LOG states",
    );
    let _pool = directory.start_pool();
    wait_for_exit_code(&directory, submit_dag(&directory, ""), 1);
    let states = directory.run_ok("cut -d ' ' -f 2,3,7 states | xargs");
    let expected = "INTERNAL *** A PRE_SCRIPT_STARTED 1 A PRE_SCRIPT_SUCCESS 1 A SUBMIT 1 A EXECUTE 1 A JOB_TERMINATED 1 \
        A JOB_SUCCESS 1 A POST_SCRIPT_STARTED 1 A POST_SCRIPT_TERMINATED 1 A POST_SCRIPT_SUCCESS 1 N SUBMIT 2 \
        N JOB_TERMINATED 2 N JOB_SUCCESS 2 broken SUBMIT 3 broken EXECUTE 3 broken JOB_TERMINATED 3 broken JOB_FAILURE 3 \
        broken SUBMIT 4 broken EXECUTE 4 broken JOB_TERMINATED 4 broken JOB_FAILURE 4 INTERNAL ***\n";
    assert_eq!(states, expected);
    let codes = directory.run_ok("grep -o '^0..' w.dag.nodes.log | xargs");
    assert_eq!(codes, "000 001 005 016 000 005 000 001 005 000 001 005\n");
    let cases = [
        ("pre.out", "A\n"),
        (
            "w.dag.nodes.log",
            "POST Script terminated.\n\t(1) Normal termination (return value 0)\n    DAG Node: A\n...\n",
        ),
        ("w.dag.nodes.log", ">\n    DAG Node: broken\n...\n"),
        ("w.dag.rescue001", "# Nodes that failed: 1\n#   broken,<ENDLIST>\n\nDONE A\nDONE N\nRETRY broken 1\n"),
        ("save_files/broken-w.dag.save", "\nDONE A\nDONE N\n"),
        ("w.dot", "    \"broken\" [shape=box label=\"broken (E)\"];\n"),
        ("w.dot", "    \"N\" -> \"broken\";\n"),
        ("w.dag.metrics", "\"nodes_succeeded\": 2,"),
        ("w.dag.dagman.out", " Event: ULOG_EXECUTE for HTCondor Node A (2.0.0) {"),
        ("w.dag.dagman.out", "     2       0        0       0       0          1        1\n"),
        ("w.dag.dagman.out", " EXITING WITH STATUS 1\n"),
    ];
    for (name, expected) in cases {
        assert_contains(&directory.read(name), expected);
    }
    directory.run_ok("touch fixed; rm order");
    wait_for_exit_code(&directory, submit_dag(&directory, "-f -load_save broken-w.dag.save"), 0);
    assert_eq!(directory.read("order"), "broken\nZ\n");
}

#[test]
fn a_running_workflow_is_explained_retried_and_paused() {
    let directory =
        create_workflow("JOB broken node.sub | JOB next node.sub | PARENT broken CHILD next | SUBDAG EXTERNAL S s.dag");
    directory.write("s.dag", "JOB blocked node.sub\nJOB last node.sub\nPARENT blocked CHILD last");
    let _pool = directory.start_pool();
    submit_dag(&directory, "");
    directory.wait_until("sort order | xargs; kuntur q 1 -af DAG_NodesFailed", "blocked broken\n1\n");
    assert_contains(&directory.run_ok("kuntur why 1"), "Node broken failed: job 2.0 failed with exit code 3");
    assert_contains(&directory.run_ok("kuntur why 1 -node next"), "ancestors have failed: broken");
    assert_contains(&directory.run_expecting_failure("kuntur dag retry 1 next"), "only a failed node can be retried");
    directory.run_ok("touch fixed; kuntur dag retry 1");
    directory.wait_until("kuntur q 1 -af DAG_NodesDone", "2\n");
    directory.run_ok("kuntur dag pause 1");
    directory.wait_until("kuntur q 3 -af DAG_WaitingReason", "the DAG is paused\n");
    directory.write("go", "");
    directory.wait_until("kuntur q 3 -af DAG_NodesDone DAG_NodesReady", "1 1\n");
    directory.run_ok("kuntur dag resume 1");
    wait_for_exit_code(&directory, 1, 0);
}

#[test]
fn q_shows_a_workflow_as_one_batch_or_as_a_tree() {
    let directory = create_workflow(
        "JOB A node.sub | JOB blocked node.sub | JOB Z node.sub | PARENT A CHILD blocked | PARENT blocked CHILD Z",
    );
    let _pool = directory.start_pool();
    submit_dag(&directory, "");
    directory.wait_until("condor_q | awk '/w.dag/ { print $2, $5, $6, $7, $8, $9 }'", "w.dag+1 1 1 _ 3 3.0\n");
    assert_contains(&directory.run_ok("condor_q"), "Total for query: 1 jobs;");
    assert_eq!(
        directory.run_ok("condor_q -dag -nobatch 1 | awk 'NR == 1 || NR == 3 { print $2 }'"),
        "OWNER/NODENAME\n|-blocked\n"
    );
    directory.write("go", "");
    wait_for_exit_code(&directory, 1, 0);
}

#[test]
fn no_node_runs_again_after_the_engine_or_the_pool_is_killed() {
    let directory = create_workflow(
        "JOB A node.sub | SCRIPT POST A /bin/sh node.sh post | JOB H node.sub | VARS H hold=\"true\" | PARENT A CHILD H",
    );
    let pool = directory.start_pool();
    submit_dag(&directory, "");
    directory.wait_until("kuntur q -af DAGNodeName JobStatus", "undefined 2\nH 5\n");
    directory.run_ok("kill -KILL $(sed -n 's/.*PID = //p' w.dag.dagman.out)");
    let count_recoveries = || directory.read("w.dag.dagman.out").matches("done with RECOVERY").count();
    wait_until(count_recoveries, 1);
    pool.stop(Signal::SIGKILL);
    let _pool = directory.start_pool();
    wait_until(count_recoveries, 2);
    directory.run_ok("kuntur release -all");
    wait_for_exit_code(&directory, 1, 0);
    assert_eq!(directory.read("order"), "A\npost\nH\n");
}

#[test]
fn a_workflow_that_is_removed_while_held_resumes_from_its_lock_file() {
    let directory = create_workflow("JOB A node.sub | JOB blocked node.sub | PARENT A CHILD blocked");
    let _pool = directory.start_pool();
    submit_dag(&directory, "");
    directory.wait_until("cat order; grep DONE w.dag.lock", "A\nblocked\nDONE A\n");
    assert_contains(&directory.run_expecting_failure("condor_submit_dag -force w.dag"), "is already running");
    directory.run_ok("kuntur hold 1");
    directory.wait_until("kuntur q 1 -af 'isUndefined(RemoteHost)'", "true\n");
    wait_for_exit_code(&directory, submit_dag(&directory, "-DoRecovery"), 1);
    assert_contains(
        &directory.read("w.dag.dagman.out"),
        "DAG job 1.0 has started this workflow and is still in the queue",
    );
    directory.run_ok("mv w.dag moved.dag; kuntur release 1");
    directory.wait_until(r#"kuntur q -af JobStatus 'regexp("cannot read", HoldReason) =?= true'"#, "5 true\n2 false\n");
    directory.run_ok("mv moved.dag w.dag");
    directory.run_ok("kuntur rm 1");
    directory.wait_until("kuntur q -af ClusterId", "");
    assert_contains(&directory.run_expecting_failure("condor_submit_dag w.dag"), "resume it with -dorecovery");
    directory.write("go", "");
    wait_for_exit_code(&directory, submit_dag(&directory, "-DoRecovery -autorescue 0"), 0);
    assert_eq!(directory.read("order"), "A\nblocked\nblocked\n");
}

#[test]
fn nodes_inherit_from_the_dag_job_and_a_rejected_one_fails_alone() {
    let directory = create_workflow(
        "CONFIG dag.conf | ENV SET COLOUR=$(red) | ENV GET SHAPE | JOB rejected node.sub | VARS rejected +Banned=\"true\" \
         | JOB A { | executable = /usr/bin/env | getenv = true | output = env.out | request_cpus = 2 | } | PRIORITY A 2 \
         | ABORT-DAG-ON A 0 RETURN 7",
    );
    directory.write("dag.conf", "DAGMAN_MAX_SUBMIT_ATTEMPTS = 1");
    directory.configure("SUBMIT_REQUIREMENT_NAMES = Ban\nSUBMIT_REQUIREMENT_Ban = TARGET.Banned =!= true");
    let _pool = directory.start_pool();
    directory.run_ok("SHAPE=round condor_submit_dag -priority -5 -append 'accounting_group = lab' w.dag");
    wait_for_exit_code(&directory, 1, 7);
    let node_job = directory.run_ok("kuntur history -constraint 'DAGManJobId == 1' -af DAGNodeName JobPrio AcctGroup");
    assert_eq!(node_job, "A -3 lab\n");
    assert_eq!(
        directory.run_ok("grep -E '^(COLOUR|SHAPE|OMP_NUM)' env.out | sort | xargs"),
        "COLOUR=$(red) OMP_NUM_THREADS=2 SHAPE=round\n"
    );
    assert_contains(&directory.read("w.dag.rescue001"), "#   rejected,<ENDLIST>\n\nDONE A\n");
}
