//! Jobs that a user or their machine suspends.

use kuntur_protocol::api::JobAction::{Continue, Suspend};
use kuntur_protocol::messages::RunOutcome;

use crate::fixture::*;

const BY_USER: &str = "suspended by ana; `kuntur continue 1.0` resumes it";

fn start_job() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.submit(&["", ""]);
    fixture.fetch_job(1, "1.0");
    fixture.send_from_startd(create_started(1, create_run_id("1.0", 1)));
    fixture
}

#[track_caller]
fn assert_status(fixture: &Fixture, status: u8, reason: Option<&str>) {
    let job = &fixture.list_jobs()[0];
    assert_eq!((job.int("JobStatus"), job.string("SuspendReason").as_deref()), (Some(status.into()), reason));
}

#[test]
fn a_users_suspension_outlasts_the_machines_and_a_restart() {
    let mut fixture = start_job();
    let run = create_run_id("1.0", 1);
    fixture.send_from_startd(create_suspended(1, run, true));
    assert_status(&fixture, 7, Some("SUSPEND is true"));
    assert_eq!(fixture.apply_action("1.0", Suspend), "suspend 1.0#1");
    fixture.send_from_startd(create_suspended(1, run, false));
    assert_status(&fixture, 7, Some(BY_USER));

    fixture.restart();
    fixture.reconnect(&[1]);
    assert_eq!(fixture.send_from_startd(create_started(1, run)), "suspend 1.0#1");
    fixture.advance_time(10);
    assert_status(&fixture, 7, Some(BY_USER));

    // A `continue` that was lost with its connection is sent again.
    assert_eq!(fixture.apply_action("1.0", Continue), "continue 1.0#1");
    assert_status(&fixture, 2, None);
    fixture.reconnect(&[1]);
    assert_eq!(fixture.send_from_startd(create_started(1, run)), "continue 1.0#1");
    assert_eq!(fixture.read_event_codes(), [0, 0, 1, 10, 11]);
}

#[test]
fn a_suspension_ends_with_its_run() {
    let mut fixture = start_job();
    fixture.apply_action("1.0", Suspend);
    let eviction = RunOutcome::Evicted { reason: "drained".into(), preemption_reason: None };
    fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), eviction));
    assert_status(&fixture, 1, None);
    fixture.fetch_job(2, "1.0");
    assert_eq!(fixture.send_from_startd(create_started(2, create_run_id("1.0", 2))), "");
}

#[test]
fn jobs_in_other_states_are_skipped_with_the_reason() {
    let mut fixture = start_job();
    fixture.send_from_startd(create_suspended(1, create_run_id("1.0", 1), true));
    let cases = [
        ("ana", "1.1", Suspend, Some("not running")),
        ("ana", "1.1", Continue, Some("not suspended")),
        ("ben", "1.0", Suspend, Some("owned by another user")),
        ("ana", "1.0", Continue, Some("suspended by its machine's policy, which decides when it continues")),
        ("ana", "1.0", Suspend, None),
        ("ana", "1.0", Suspend, Some("already suspended")),
        ("ana", "1.0", HOLD, None),
        ("ana", "1.0", Continue, Some("not suspended")),
    ];
    for (user, job, action, expected_reason) in cases {
        let response = fixture.apply_action_as(&create_user(user), job, action);
        assert_eq!(response.skipped.first().map(|(reason, _)| reason.as_str()), expected_reason);
    }
}
