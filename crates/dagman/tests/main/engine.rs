use std::fmt::Write;

use kuntur_classad::Ad;
use kuntur_dagman::ScriptKind::{Hold, Post, Pre};
use kuntur_dagman::engine::Event;
use kuntur_model::dag::NodeJobEvent::{Aborted, Executing, Held, Released, Terminated};
use kuntur_model::dag::{DagCommand, DagEntry};

use crate::fixture::Fixture;

fn create_retry_command(names: &[&str]) -> DagEntry {
    DagEntry::Command(DagCommand::Retry(names.iter().map(|name| name.to_string()).collect()))
}

#[test]
fn the_first_flush_starts_the_expected_steps() {
    let cases = [
        ("", "", "exit 0"),
        ("JOB A x | JOB B x | JOB C x | PRIORITY C 1 | SERVICE S x", "", "submit S, submit C, submit A, submit B"),
        ("JOB A x | JOB B x | SERVICE S x", "DAGMAN_MAX_JOBS_SUBMITTED = 1", "submit S, submit A"),
        ("JOB A x | JOB B x | JOB C x", "DAGMAN_MAX_JOBS_IDLE = 2", "submit A, submit B"),
        ("JOB A x | JOB B x DONE | JOB C x | PARENT A CHILD B | PARENT B CHILD C", "", "submit A, submit C"),
        ("JOB A x NOOP | JOB B x NOOP | PARENT A CHILD B | FINAL F x", "", "submit F"),
        ("JOB A x | JOB B x | SCRIPT PRE ALL_NODES p $node", "DAGMAN_MAX_PRE_SCRIPTS = 1", "PRE A A"),
        ("JOB A x | JOB B x | SCRIPT PRE A p 1 | SCRIPT PRE ALL_NODES p 2 | SCRIPT PRE B p 3", "", "PRE A 2, PRE B 3"),
        ("SPLICE S s | SCRIPT PRE ALL_NODES p | SERVICE V x | == s | JOB A x", "", "submit V, submit S+A"),
        (
            "SPLICE S s | SPLICE T s | MAXJOBS +g 1 | == s | JOB A x | JOB B x | JOB C x | CATEGORY ALL_NODES c \
             | CATEGORY A +g | MAXJOBS c 1 | MAXJOBS +g 9",
            "",
            "submit S+A, submit S+B, submit T+B",
        ),
    ];
    for (text, knobs, expected) in cases {
        assert_eq!(Fixture::new(text, knobs).flush(), expected, "{text}");
    }
}

#[test]
fn a_weak_edge_needs_its_parent_only_to_have_run() {
    let text = "SPLICE S s | JOB B x | JOB C x | JOB D x | WEAK PARENT S CHILD B | PARENT S CHILD C \
        | WEAK PARENT C CHILD D | == s | JOB A x";
    let mut fixture = Fixture::new(text, "");
    assert_eq!(fixture.flush(), "submit S+A");
    assert_eq!(fixture.end_job("S+A", 1), "submit B");
    assert_eq!(fixture.explain("D"), "Node D cannot run, because ancestors have failed: S+A.");
    assert_eq!(fixture.end_job("B", 0), "exit 1");
}

#[test]
fn tolerance_decides_when_a_cluster_fails_and_whether_it_is_removed() {
    let cases = [("", "remove A", ""), ("TOLERANCE A 1", "", "remove A"), ("TOLERANCE A 49% WAIT", "", "")];
    for (command, after_first_failure, after_second_failure) in cases {
        let script = "SCRIPT POST A p $RETURN $JOBID $JOB_ABORT_COUNT $EXIT_CODE_COUNTS $SUCCESS";
        let mut fixture = Fixture::new(&format!("JOB A x | {script} | {command}"), "");
        fixture.job_count = 4;
        fixture.flush();
        assert_eq!(fixture.report_job("A", 1, Terminated(7)), after_first_failure);
        assert_eq!(fixture.report_job("A", 0, Terminated(-9)), after_second_failure);
        assert_eq!(fixture.report_job("A", 2, Terminated(7)), "");
        assert_eq!(fixture.report_job("A", 3, Aborted), "POST A 7 2.3 1 -9:1,7:2 False");
    }
    let mut fixture = Fixture::new("JOB A x | TOLERANCE A 50%", "");
    fixture.job_count = 2;
    fixture.flush();
    fixture.report_job("A", 0, Terminated(1));
    assert_eq!(fixture.report_job("A", 1, Terminated(0)), "exit 0");
}

#[test]
fn a_node_is_retried_even_if_its_other_jobs_succeed_before_their_removal() {
    let mut fixture = Fixture::new("JOB A x | RETRY A 1", "");
    fixture.job_count = 2;
    fixture.flush();
    assert_eq!(fixture.end_job("A", 1), "remove A");
    assert_eq!(fixture.report_job("A", 1, Terminated(0)), "submit A");
}

#[test]
fn a_failed_submission_is_repeated_with_a_growing_delay() {
    let mut fixture = Fixture::new("JOB A x | SCRIPT POST A p $RETURN", "DAGMAN_MAX_SUBMIT_ATTEMPTS = 3");
    fixture.job_count = 0;
    assert_eq!(fixture.flush(), "submit A");
    assert_eq!(fixture.explain("A"), "Node A will be submitted again after this error: no such file.");
    assert_eq!([1, 1, 1].map(|seconds| fixture.advance_time(seconds)), ["submit A", "", "submit A, POST A -1001"]);
}

#[test]
fn always_run_post_lets_the_post_script_hide_a_failed_pre_script() {
    let text = "JOB A x | SCRIPT PRE A p | SCRIPT DEFER 4 10 POST A p $RETURN $PRE_SCRIPT_RETURN";
    let mut fixture = Fixture::new(text, "DAGMAN_ALWAYS_RUN_POST = true");
    fixture.flush();
    assert_eq!(fixture.end_script(Pre, "A", 5), "POST A -1004 5");
    assert_eq!(fixture.end_script(Post, "A", 4), "");
    assert_eq!([9, 1].map(|seconds| fixture.advance_time(seconds)), ["", "POST A -1004 5"]);
    assert_eq!(fixture.end_script(Post, "A", 0), "exit 0");
}

#[test]
fn a_job_is_removed_at_its_last_allowed_hold() {
    let mut fixture = Fixture::new("JOB A x | SCRIPT HOLD A p", "DAGMAN_MAX_JOB_HOLDS = 2");
    fixture.flush();
    assert_eq!(fixture.report_job("A", 0, Held(String::new())), "HOLD A");
    assert_eq!(fixture.end_script(Hold, "A", 1), "");
    fixture.report_job("A", 0, Released);
    assert_eq!(fixture.report_job("A", 0, Held(String::new())), "remove A, HOLD A");
    assert_eq!(fixture.report_job("A", 0, Aborted), "exit 1");
}

#[test]
fn a_removed_workflow_runs_its_final_node_once_even_across_restarts() {
    let text = "JOB A x | JOB B x | SCRIPT PRE B p | FINAL F x | SCRIPT PRE F p $DAG_STATUS";
    let mut fixture = Fixture::new(text, "");
    assert_eq!(fixture.flush(), "submit A, PRE B");
    assert_eq!(fixture.append_entry(DagEntry::Removed), "kill scripts, remove A");
    assert_eq!(fixture.restart(), "remove A");
    assert_eq!(fixture.report_job("A", 0, Aborted), "PRE F 4");
    assert_eq!(fixture.end_script(Pre, "F", 0), "submit F");
    assert_eq!(fixture.restart(), "");
    assert_eq!(fixture.end_job("F", 0), "exit 2");
    assert_eq!(fixture.restart(), "exit 2");
}

#[test]
fn an_abort_can_be_a_success() {
    let mut fixture = Fixture::new("JOB A x | JOB B x | PARENT A CHILD B | ABORT-DAG-ON A 0 RETURN 0", "");
    fixture.flush();
    assert_eq!(fixture.end_job("A", 0), "kill scripts, exit 0");
    assert!(!fixture.engine.needs_rescue_file());
}

#[test]
fn a_retry_command_runs_a_failed_node_and_its_descendants() {
    let mut fixture = Fixture::new("JOB A x | JOB B x | JOB C x | JOB L x | PARENT A B CHILD C", "");
    fixture.flush();
    fixture.end_job("A", 1);
    fixture.end_job("B", -9);
    assert_eq!(fixture.explain("B"), "Node B has failed: job 3.0 was killed by signal 9.");
    assert_eq!(fixture.append_entry(create_retry_command(&["A", "L"])), "submit A");
    assert_eq!(fixture.end_job("A", 0), "");
    assert_eq!(fixture.explain("C"), "Node C cannot run, because ancestors have failed: B.");
    assert_eq!(fixture.append_entry(create_retry_command(&[])), "submit B");
    assert_eq!(fixture.explain("C"), "Node C waits for its parents: B.");
    assert_eq!(fixture.end_job("B", 1), "");
    assert_eq!(fixture.restart(), "", "a command is applied once");
    assert_eq!(fixture.append_entry(create_retry_command(&[])), "submit B");
    assert_eq!(fixture.end_job("B", 0), "submit C");
    fixture.end_job("L", 0);
    assert_eq!(fixture.end_job("C", 0), "exit 0");
}

#[test]
fn a_pause_reaches_the_sub_dags_and_survives_a_restart() {
    let mut fixture = Fixture::new("SUBDAG EXTERNAL S s | JOB A x | JOB B x | PARENT A CHILD B", "");
    fixture.flush();
    assert_eq!(fixture.append_entry(DagEntry::Command(DagCommand::Pause)), "Pause S");
    assert_eq!(fixture.end_job("A", 0), "");
    assert_eq!(fixture.restart(), "Pause S");
    assert_eq!(fixture.explain("B"), "Node B is ready, but the DAG is paused.");
    assert_eq!(fixture.append_entry(DagEntry::Command(DagCommand::Resume)), "submit B, Resume S");
}

#[test]
fn a_halted_workflow_ends_after_its_running_nodes() {
    let mut fixture = Fixture::new("JOB A x | SCRIPT POST A p | JOB B x | PARENT A CHILD B", "");
    fixture.flush();
    assert_eq!(fixture.handle(Event::Halted(true)), "");
    assert_eq!(fixture.end_job("A", 0), "POST A");
    assert_eq!(fixture.end_script(Post, "A", 0), "kill scripts, exit 1");
}

#[test]
fn the_binding_throttle_is_named_and_can_be_edited() {
    let text = "JOB A x | JOB B x | JOB C x | CATEGORY A big | CATEGORY C big | MAXJOBS big 1";
    let mut fixture = Fixture::new(text, "DAGMAN_MAX_JOBS_IDLE = 1");
    assert_eq!(fixture.flush(), "submit A");
    let expected = "Node B is ready, but the DAG has reached its limit on idle or held jobs, which is 1 (-maxidle).";
    assert_eq!(fixture.explain("B"), expected);
    assert_eq!(fixture.report_job("A", 0, Executing), "submit B");
    assert_eq!(fixture.append_entry(DagEntry::Edited(Ad::new().with("DAGMan_MaxIdle", 0))), "");
    let reason = fixture.engine.build_progress_ad().string("DAG_WaitingReason").unwrap();
    assert_eq!(reason, "category big has reached its limit on queued nodes, which is 1 (MAXJOBS)");
    assert_eq!(fixture.end_job("A", 0), "submit C");
}

#[test]
fn a_long_chain_needs_no_recursion() {
    let mut text = String::from("JOB n0 x");
    for index in 1..50_000 {
        write!(text, "\nJOB n{index} x NOOP\nPARENT n{} CHILD n{index}", index - 1).unwrap();
    }
    for exit_code in [0, 1] {
        let mut fixture = Fixture::new(&text, "");
        fixture.flush();
        assert_eq!(fixture.end_job("n0", exit_code), format!("exit {exit_code}"));
    }
}
