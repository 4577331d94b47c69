//! Prefetching on a claim whose jobs are very short.

use std::time::Duration;

use kuntur_model::ClaimId;
use kuntur_protocol::api::{EditUser, JobAction};
use kuntur_protocol::messages::{NegotiatorToSchedd, ResourceUsage, RunOutcome, StartdToSchedd};

use crate::fixture::*;

const CLAIM: ClaimId = ClaimId(1);

fn create_usage(milliseconds: u64) -> ResourceUsage {
    ResourceUsage { wall: Duration::from_millis(milliseconds), ..ResourceUsage::default() }
}

fn end_job(fixture: &mut Fixture, job: &str, milliseconds: u64) -> String {
    let run = create_run_id(job, 1);
    let usage = create_usage(milliseconds);
    let outcome = RunOutcome::Exited(0);
    fixture.send_from_startd(StartdToSchedd::Ended { claim: CLAIM, run, outcome, usage, accepts_next_job: true })
}

fn continue_with(fixture: &mut Fixture, job: &str, next_job: &str) -> String {
    let [run, next_run] = [job, next_job].map(|job| create_run_id(job, 1));
    let outcome = RunOutcome::Exited(0);
    fixture.send_from_startd(StartdToSchedd::Continued { claim: CLAIM, run, outcome, usage: create_usage(1), next_run })
}

fn return_jobs(fixture: &mut Fixture, current_job: &str) {
    fixture.send_from_startd(StartdToSchedd::Returned { claim: CLAIM, run: create_run_id(current_job, 1) });
}

/// Runs the eight jobs of cluster 1, so that the claim runs 2.0, the first of `jobs`, and has not prefetched yet.
fn run_short_jobs(jobs: &[&str]) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.submit(&[r#"UserLog = """#; 8]);
    fixture.submit(jobs);
    fixture.fetch_job(1, "1.0");
    fixture.send_cycle_result(&[]);
    for proc in 0..8 {
        assert!(!end_job(&mut fixture, &format!("1.{proc}"), 1).contains("prefetch"));
    }
    fixture
}

/// Returns a fixture whose claim runs 2.1 and has prefetched 2.2, the last job.
fn create_prefetching_fixture() -> Fixture {
    let mut fixture = run_short_jobs(&[""; 3]);
    assert_eq!(end_job(&mut fixture, "2.0", 1), "run 2.1#1, prefetch 2.2#1");
    fixture
}

#[test]
fn only_a_job_that_could_reuse_the_claim_after_a_short_run_is_prefetched() {
    let cases = [
        (1, "", "run 2.1#1, prefetch 2.2#1"),
        (21, "", "run 2.1#1"),
        (1, "RequestMemory = 129", "run 2.1#1"),
        (1, "JobLeaseDuration = 40", "run 2.1#1"),
        (1, r#"Args = "$$(Cpus)""#, "run 2.1#1"),
    ];
    for (milliseconds, last_job, expected) in cases {
        let mut fixture = run_short_jobs(&["", "", last_job]);
        assert_eq!(end_job(&mut fixture, "2.0", milliseconds), expected, "{last_job}");
    }
}

#[test]
fn the_number_of_prefetched_jobs_grows_to_its_limit() {
    let mut fixture = run_short_jobs(&[""; 60]);
    end_job(&mut fixture, "2.0", 1);
    let count_prefetches = |proc| {
        continue_with(&mut fixture, &format!("2.{proc}"), &format!("2.{}", proc + 1)).matches("prefetch").count()
    };
    assert_eq!((1..=20).map(count_prefetches).collect::<Vec<_>>(), [&[2; 15][..], &[1; 5]].concat());
}

#[test]
fn a_prefetched_job_is_idle_until_its_start_is_reported_even_across_a_restart() {
    let mut fixture = create_prefetching_fixture();
    fixture.restart();
    assert_eq!(fixture.take_startd_messages(), "recall");
    assert_eq!(fixture.query_queue("JobStatus WaitingCode"), ["2 undefined", r#"1 "matched""#]);
    assert!(fixture.requests.is_empty());
    for _resend in 0..2 {
        assert_eq!(continue_with(&mut fixture, "2.1", "2.2"), "");
        assert_eq!(fixture.query_queue("ProcId JobStatus NumShadowStarts"), ["2 2 1"]);
    }
    assert_eq!(end_job(&mut fixture, "2.2", 1), "release");
    assert_eq!(fixture.read_event_codes(), [0, 0, 0, 1, 5, 1, 5, 1, 5]);
    assert!(fixture.store.load().unwrap().prefetched_runs.is_empty());
}

#[test]
fn jobs_behind_a_long_run_are_recalled_until_they_are_returned() {
    let mut fixture = create_prefetching_fixture();
    for _ in 0..2 {
        fixture.advance_time(1);
        assert_eq!((fixture.take_startd_messages(), fixture.requests.len()), ("recall".into(), 0));
    }
    return_jobs(&mut fixture, "2.1");
    assert_eq!(fixture.fetch_job(2, "2.2"), "run 2.2#1");
}

#[test]
fn ended_returns_the_prefetched_jobs() {
    let mut fixture = create_prefetching_fixture();
    assert_eq!(end_job(&mut fixture, "2.1", 1), "run 2.2#1");
}

#[test]
fn a_lost_claim_may_have_run_its_prefetched_jobs() {
    let mut fixture = create_prefetching_fixture();
    fixture.reconnect(&[]);
    assert_eq!(fixture.fetch_job(2, "2.2"), "run 2.2#2");
}

#[test]
fn an_action_recalls_a_prefetched_job_and_applies_as_to_a_running_one_if_that_is_too_late() {
    // The action, the queue if the job is returned, and the response and the queue if it has been started.
    let cases: [(_, &[&str], _, &[&str]); 3] = [
        (HOLD, &["2", "5"], "stop 2.2#1", &["5"]),
        (REMOVE, &["2"], "stop 2.2#1", &[]),
        (JobAction::SetPriority(3), &["2", "1"], "", &[]),
    ];
    for (action, expected_after_return, expected_response, expected_after_run) in cases {
        let expected_recall = if expected_response.is_empty() { "recall" } else { "recall, stop 2.2#1" };
        let mut fixture = create_prefetching_fixture();
        assert_eq!(fixture.apply_action("2.2", action.clone()), expected_recall);
        return_jobs(&mut fixture, "2.1");
        assert_eq!(fixture.query_queue("JobStatus"), expected_after_return, "{action:?}");

        let mut fixture = create_prefetching_fixture();
        fixture.apply_action("2.2", action.clone());
        fixture.take_startd_messages();
        fixture.restart();
        assert_eq!(fixture.take_startd_messages(), expected_recall);
        assert_eq!(continue_with(&mut fixture, "2.1", "2.2"), expected_response, "{action:?}");
        end_job(&mut fixture, "2.2", 1);
        assert_eq!(fixture.query_queue("JobStatus"), expected_after_run, "{action:?}");
    }
}

#[test]
fn a_claim_is_lost_only_after_the_results_whose_outputs_are_being_committed() {
    let mut fixture = create_prefetching_fixture();
    assert!(fixture.schedd.pin_run_result("node", create_run_id("2.2", 1)));
    assert_eq!(fixture.apply_action_as(&create_user("ana"), "2.2", HOLD).changed, 0);
    fixture.reconnect(&[]);
    continue_with(&mut fixture, "2.1", "2.2");
    assert_eq!(fixture.query_queue("ProcId JobStatus"), ["2 2"]);

    let mut fixture = create_prefetching_fixture();
    assert!(fixture.schedd.pin_run_result("node", create_run_id("2.1", 1)));
    fixture.reconnect(&[]);
    continue_with(&mut fixture, "2.1", "2.2");
    assert_eq!(fixture.query_queue("ProcId JobStatus"), ["2 1"]);
}

#[test]
fn returned_may_precede_the_report_that_its_run_has_started() {
    let mut fixture = run_short_jobs(&[""; 5]);
    end_job(&mut fixture, "2.0", 1);
    assert_eq!(continue_with(&mut fixture, "2.1", "2.2"), "prefetch 2.3#1, prefetch 2.4#1");
    for _resend in 0..2 {
        return_jobs(&mut fixture, "2.3");
        assert_eq!(Vec::from_iter(fixture.requests.keys().copied()), [parse_job_id("2.4")]);
    }
    assert_eq!(continue_with(&mut fixture, "2.2", "2.3"), "");
    assert_eq!(fixture.query_queue("ProcId JobStatus"), ["3 2", "4 1"]);
    assert!(fixture.store.load().unwrap().prefetched_runs.is_empty());
    assert_eq!(fixture.fetch_job(2, "2.4"), "run 2.4#1");
}

#[test]
fn prefetching_resumes_with_the_next_run_after_returned() {
    let mut fixture = run_short_jobs(&[""; 4]);
    end_job(&mut fixture, "2.0", 1);
    return_jobs(&mut fixture, "2.1");
    assert_eq!(end_job(&mut fixture, "2.1", 1), "run 2.2#1, prefetch 2.3#1");
}

#[test]
fn disabling_a_user_recalls_the_prefetched_jobs() {
    let mut fixture = create_prefetching_fixture();
    fixture.schedd.edit_user(EditUser { name: "ana".into(), disable_reason: Some("unpaid".into()) }).unwrap();
    fixture.flush();
    assert_eq!(fixture.take_startd_messages(), "recall");
    assert_eq!(end_job(&mut fixture, "2.1", 1), "release");
}

#[test]
fn the_end_of_the_reuse_permission_recalls_the_prefetched_jobs() {
    let mut fixture = create_prefetching_fixture();
    fixture.send_from_negotiator(NegotiatorToSchedd::CycleResult {
        last_sequence_number: fixture.sequence_number,
        pending_reasons: Default::default(),
        reusing_submitters: Default::default(),
        reuse_duration: Duration::from_secs(60),
    });
    assert_eq!(fixture.take_startd_messages(), "recall");

    let mut fixture = run_short_jobs(&[""; 5]);
    end_job(&mut fixture, "2.0", 1);
    continue_with(&mut fixture, "2.1", "2.2");
    fixture.now.monotonic += Duration::from_secs(60);
    assert_eq!(continue_with(&mut fixture, "2.2", "2.3"), "recall");
}

#[test]
fn only_a_job_of_higher_priority_recalls_the_prefetched_jobs() {
    for (job, expected) in [("JobPrio = 1", "recall"), ("JobPrio = 0", ""), ("JobPrio = -1", "")] {
        let mut fixture = create_prefetching_fixture();
        fixture.submit(&[job]);
        fixture.send_cycle_result(&[]);
        assert_eq!(fixture.take_startd_messages(), expected, "{job}");
    }
}
