use std::fs;

use kuntur_protocol::api::JobAction;
use kuntur_protocol::messages::RunOutcome;

use crate::fixture::*;

/// HTCondor's `condor_wait` reads this file.
const EVERY_RECORD: &str = include_str!("every_record.log");

#[test]
fn records_have_the_wording_that_other_tools_read() {
    let mut fixture = Fixture::new();
    fixture.submit(&["RequestCpus = 1", "JobMaxRetries = 1", ""]);
    fixture.fetch_job(1, "1.0");
    fixture.send_from_startd(create_started(1, create_run_id("1.0", 1)));
    for resident_kib in [1500, 1501] {
        fixture.send_from_startd(create_usage(1, create_run_id("1.0", 1), resident_kib, 9000));
    }
    fixture.send_from_startd(create_suspended(1, create_run_id("1.0", 1), true));
    fixture.send_from_startd(create_suspended(1, create_run_id("1.0", 1), false));
    fixture.send_from_startd(create_ended(
        1,
        create_run_id("1.0", 1),
        RunOutcome::Evicted { reason: "its owner is back".into(), preemption_reason: None },
    ));
    fixture
        .apply_action("1.0", JobAction::Hold { reason: Some("a\n...\n005 (001.000.000) forged".into()), subcode: 0 });
    fixture.apply_action("1.0", RELEASE);
    fixture.fetch_job(2, "1.0");
    fixture.send_from_startd(create_ended(2, create_run_id("1.0", 2), RunOutcome::Exited(3)));
    fixture.fetch_job(3, "1.1");
    fixture.send_from_startd(create_ended(3, create_run_id("1.1", 1), RunOutcome::Signalled(9)));
    fixture.fetch_job(4, "1.1");
    fixture.send_from_startd(create_ended(4, create_run_id("1.1", 2), RunOutcome::Signalled(9)));
    fixture.apply_action("1.2", JobAction::Remove { reason: Some("...".into()) });
    assert_eq!(fs::read_to_string(fixture.get_log_path()).unwrap(), EVERY_RECORD);
    assert_eq!(fixture.read_event_codes(), [0, 0, 0, 1, 6, 10, 11, 4, 12, 13, 1, 5, 1, 4, 1, 5, 9]);
}
