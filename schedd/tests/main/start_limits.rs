//! `MAX_JOBS_RUNNING`, the start rate, and the order of claim reuse.

use kuntur_model::PendingReason;
use kuntur_protocol::messages::RunOutcome;

use crate::fixture::*;

fn complete_job(fixture: &mut Fixture, claim: u64, job: &str) -> String {
    fixture.send_from_startd(create_ended(claim, create_run_id(job, 1), RunOutcome::Exited(0)))
}

#[test]
fn max_jobs_running_bounds_the_claims_but_allows_their_reuse() {
    let mut fixture = Fixture::with_config("MAX_JOBS_RUNNING = 2");
    fixture.submit(&[""; 4]);
    for (claim, job, expected) in [(1, "1.0", "run 1.0#1"), (2, "1.1", "run 1.1#1"), (3, "1.2", "release")] {
        assert_eq!(fixture.start_allowance, Some(3 - claim as u32));
        assert_eq!(fixture.fetch_job(claim, job), expected);
    }
    fixture.send_cycle_result(&[("1.3", PendingReason::ScheddLimit)]);
    assert_eq!(fixture.query_queue("WaitingReason")[3], r#""its schedd has reached MAX_JOBS_RUNNING, which is 2""#);
    assert_eq!(complete_job(&mut fixture, 1, "1.0"), "run 1.2#1");
    fixture.restart();
    assert_eq!(fixture.start_allowance, Some(0));
    assert_eq!(complete_job(&mut fixture, 2, "1.1"), "release");
    assert_eq!(fixture.start_allowance, Some(1));
}

#[test]
fn the_start_rate_is_renewed_after_each_delay() {
    let mut fixture = Fixture::with_config("JOB_START_COUNT = 2\nJOB_START_DELAY = 10");
    fixture.submit(&[""; 4]);
    fixture.fetch_job(1, "1.0");
    fixture.send_cycle_result(&[]);
    assert_eq!(complete_job(&mut fixture, 1, "1.0"), "release");
    fixture.fetch_job(2, "1.1");
    fixture.advance_time(9);
    assert_eq!(fixture.fetch_job(3, "1.2"), "release");
    assert_eq!(fixture.start_allowance, Some(0));
    fixture.advance_time(1);
    assert_eq!(fixture.start_allowance, Some(2));
    assert_eq!(fixture.fetch_job(4, "1.2"), "run 1.2#1");
}

#[test]
fn a_claim_is_reused_in_the_order_of_all_five_priorities() {
    let mut fixture = Fixture::new();
    fixture.submit(&[
        "",
        "",
        "PostJobPrio2 = 9",
        "PostJobPrio1 = 1",
        "JobPrio = 1",
        "PreJobPrio2 = 9",
        "PreJobPrio1 = 1",
    ]);
    fixture.fetch_job(1, "1.0");
    fixture.send_cycle_result(&[]);
    for [job, next_job] in ["1.0", "1.6", "1.5", "1.4", "1.3", "1.2", "1.1"].array_windows() {
        assert_eq!(complete_job(&mut fixture, 1, job), format!("run {next_job}#1"));
    }
}
