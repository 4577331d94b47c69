//! A job's own policy expressions, and the pool's.

use kuntur_config::Config;
use kuntur_model::{ClaimId, StateMachine};
use kuntur_protocol::messages::{CommandId, RunOutcome, StartdToSchedd};

use crate::fixture::*;

/// Returns the values of `names` for the first job in the queue or the history.
fn get_first_job_values(fixture: &Fixture, names: &str) -> String {
    fixture.query_queue(names).into_iter().chain(fixture.query_history(&[], names)).next().unwrap()
}

fn start_job(config: &str, job: &str) -> Fixture {
    let mut fixture = Fixture::with_config(config);
    fixture.submit(&[job]);
    fixture.fetch_job(1, "1.0");
    fixture.send_from_startd(create_started(1, create_run_id("1.0", 1)));
    fixture
}

fn run_with_outcome(fixture: &mut Fixture, attempt: u32, outcome: RunOutcome) {
    assert_eq!(fixture.fetch_job(attempt.into(), "1.0"), format!("run 1.0#{attempt}"));
    fixture.send_from_startd(create_ended(attempt.into(), create_run_id("1.0", attempt), outcome));
}

#[test]
fn an_exit_completes_holds_or_requeues() {
    use RunOutcome::{Exited, Signalled};
    let completed = "4 undefined undefined";
    let requeued = "1 undefined undefined";
    let system_hold_config = "SYSTEM_ON_EXIT_HOLD = ExitCode > 1\nSYSTEM_ON_EXIT_HOLD_SUBCODE = ExitCode";
    let cases = [
        ("", "OnExitRemove = ExitCode == 0", vec![Exited(1)], requeued),
        ("", "OnExitRemove = ExitCode == 0", vec![Exited(1), Exited(0)], completed),
        ("", "OnExitRemove = ExitCode == 0", vec![Exited(1), Signalled(9)], completed),
        ("", "OnExitHold = ExitCode > 0; OnExitHoldSubCode = 40 + ExitCode", vec![Exited(2)], "5 3 42"),
        ("", "OnExitHold = ExitCode > 0", vec![Signalled(9)], completed),
        ("", "OnExitRemove = ExitCode == Cmd", vec![Exited(0)], "5 5 0"),
        ("", "JobMaxRetries = 1", vec![Signalled(9)], requeued),
        ("", "JobMaxRetries = 1", vec![Exited(1), Exited(1)], completed),
        ("", "JobMaxRetries = 1; JobSuccessExitCode = 7", vec![Exited(7)], completed),
        (system_hold_config, "", vec![Exited(2)], "5 26 2"),
        (system_hold_config, "", vec![Exited(1)], completed),
        ("SYSTEM_ON_EXIT_REMOVE = NumJobStarts > 1", "OnExitRemove = false", vec![Exited(0), Exited(0)], completed),
    ];
    for (config, job, outcomes, expected) in cases {
        let mut fixture = Fixture::with_config(config);
        fixture.submit(&[job]);
        for (attempt, outcome) in (1..).zip(outcomes) {
            run_with_outcome(&mut fixture, attempt, outcome);
        }
        assert_eq!(
            get_first_job_values(&fixture, "JobStatus HoldReasonCode HoldReasonSubCode"),
            expected,
            "{config} {job}"
        );
    }
}

#[test]
fn a_time_dependent_policy_stops_a_run_at_its_deadline() {
    let named_rule_config = "SYSTEM_PERIODIC_HOLD_NAMES = long\nSYSTEM_PERIODIC_HOLD_long = RemoteWallClockTime > 10\n\
        SYSTEM_PERIODIC_HOLD_long_REASON = strcat(Owner, \" ran long\")";
    let cases = [
        ("", "AllowedJobDuration = 10", "5 46", "after 11 s, and is allowed 10 s; raise allowed_job_duration"),
        ("", "AllowedExecuteDuration = 10", "5 47", "raise allowed_execute_duration"),
        ("", "PeriodicHold = time() - JobCurrentStartDate > 10", "5 3", "job attribute PeriodicHold expression"),
        ("", "PeriodicRemove = RemoteWallClockTime - CumulativeSuspensionTime > 10", "3 undefined", "Time = 11.0"),
        ("", "PeriodicVacate = RemoteWallClockTime > 10", "1 undefined", "periodic vacate"),
        ("SYSTEM_PERIODIC_REMOVE = time() - QDate > 10", "", "3 undefined", "system macro SYSTEM_PERIODIC_REMOVE"),
        (named_rule_config, "", "5 26", "ana ran long"),
    ];
    for (config, job, expected, reason) in cases {
        let mut fixture = start_job(config, job);
        fixture.advance_time(5);
        fixture.restart();
        fixture.send_from_startd(create_started(1, create_run_id("1.0", 1)));
        fixture.advance_time(5);
        assert_eq!(fixture.take_startd_messages(), "", "{config} {job}");
        fixture.advance_time(1);
        assert_eq!(fixture.take_startd_messages(), "stop 1.0#1", "{config} {job}");
        fixture.send_from_startd(create_ended(
            1,
            create_run_id("1.0", 1),
            RunOutcome::Evicted { reason: "stopped".into(), preemption_reason: None },
        ));
        assert_eq!(get_first_job_values(&fixture, "JobStatus HoldReasonCode"), expected, "{config} {job}");
        let reasons = get_first_job_values(&fixture, "HoldReason RemoveReason VacateReason");
        assert!(reasons.contains(reason), "{reasons}");
    }
}

#[test]
fn execute_duration_applies_only_in_the_executing_phase() {
    let mut fixture = start_job("", "AllowedExecuteDuration = 10");
    fixture.restart();
    fixture.advance_time(20);
    assert_eq!(
        fixture.send_from_startd(StartdToSchedd::Exited { claim: ClaimId(1), run: create_run_id("1.0", 1) }),
        ""
    );
    fixture.advance_time(20);
    fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0)));
    assert_eq!(get_first_job_values(&fixture, "JobStatus"), "4");
}

#[test]
fn a_pinned_run_result_cannot_be_invalidated() {
    let mut fixture = start_job("", "AllowedJobDuration = 10");
    let startd = fixture.create_ticket(1, "1.0").startd;
    assert!(fixture.schedd.pin_run_result(&startd, create_run_id("1.0", 1)));
    assert_eq!(fixture.apply_action_as(&create_user("ana"), "1.0", HOLD).changed, 0);
    fixture.advance_time(20);
    fixture.reconnect(&[]);
    fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0)));
    assert_eq!(get_first_job_values(&fixture, "JobStatus NumHolds"), "4 0");
}

#[test]
fn runs_and_holds_are_counted_under_htcondors_names() {
    let mut fixture = Fixture::new();
    fixture.submit(&["OnExitHold = true; PeriodicRelease = JobRunCount < 2"]);
    for attempt in 1..=2 {
        run_with_outcome(&mut fixture, attempt, RunOutcome::Exited(1));
    }
    assert_eq!(get_first_job_values(&fixture, "JobStatus NumHoldsByReason"), "5 [ JobPolicy = 2 ]");
}

#[test]
fn policy_sees_the_suspension_time_and_memory_of_the_current_run() {
    let mut fixture =
        start_job("", "PeriodicRemove = RemoteWallClockTime - CumulativeSuspensionTime > 10 || MemoryUsage > 2");
    fixture.send_from_startd(create_suspended(1, create_run_id("1.0", 1), true));
    fixture.advance_time(50);
    let memory_usage = |resident_kib| create_usage(1, create_run_id("1.0", 1), resident_kib, 1);
    assert_eq!(fixture.send_from_startd(memory_usage(2048)), "");
    assert_eq!(fixture.send_from_startd(memory_usage(2049)), "stop 1.0#1");
}

#[test]
fn policy_releases_once_the_run_has_ended_but_never_what_a_user_held() {
    let mut fixture = start_job("", "PeriodicHold = JobStatus == 2 && Sick; PeriodicRelease = true; Sick = false");
    assert_eq!(fixture.apply_action("1.0", create_edit("Sick = true")), "stop 1.0#1");
    assert_eq!(
        (get_first_job_values(&fixture, "JobStatus"), fixture.schedd.get_progress(1).unwrap().running),
        ("5".into(), 1)
    );
    fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0)));
    assert_eq!(get_first_job_values(&fixture, "JobStatus LastHoldReasonCode"), "1 3");
    fixture.apply_action("1.0", HOLD);
    fixture.advance_time(60);
    assert_eq!(get_first_job_values(&fixture, "JobStatus"), "5");
}

#[test]
fn repeated_requeues_back_off() {
    let mut fixture = Fixture::new();
    fixture.submit(&["PeriodicHold = true; PeriodicRelease = true"]);
    for _ in 0..100 {
        fixture.advance_time(1);
    }
    assert_eq!(get_first_job_values(&fixture, "NumHolds"), "12");

    let mut fixture = Fixture::new();
    fixture.submit(&[""]);
    for attempt in 1..=2 {
        run_with_outcome(&mut fixture, attempt, RunOutcome::Refused { reason: "no".into() });
    }
    assert!(fixture.requests.is_empty() && get_first_job_values(&fixture, "WaitingReason").contains("backing off"));
    fixture.advance_time(1);
    assert_eq!(fixture.requests.len(), 1);
}

#[test]
fn only_a_time_dependent_policy_sets_a_deadline() {
    for (job, has_deadline) in [
        ("", false),
        ("PeriodicRemove = RemoteWallClockTime > 10", false),
        ("PeriodicRemove = JobStatus == 2 && time() > QDate", false),
        ("Late = time() > QDate + 100; PeriodicRemove = Late", true),
    ] {
        let mut fixture = Fixture::new();
        fixture.submit(&[job]);
        fixture.advance_time(2);
        assert_eq!(fixture.schedd.next_deadline().is_some(), has_deadline, "{job}");
    }
}

#[test]
fn a_large_cluster_is_scanned_in_batches_and_delays_no_other() {
    let mut fixture = Fixture::new();
    let job = r#"PeriodicHold = time() > QDate + 10; UserLog = """#;
    fixture.submit(&[job; 2500]);
    fixture.submit(&[job]);
    let count_held = |fixture: &Fixture| [1, 2].map(|cluster| fixture.schedd.get_progress(cluster).unwrap().held);
    for _ in 0..10 {
        fixture.advance_time(1);
    }
    assert_eq!(count_held(&fixture), [0, 0]);
    fixture.advance_time(1);
    assert!(matches!(count_held(&fixture), [1..1200, 1]), "{:?}", count_held(&fixture));
    for _ in 0..10 {
        fixture.advance_time(1);
    }
    assert_eq!(count_held(&fixture), [2500, 1]);
}

#[test]
fn a_new_system_rule_applies_to_queued_jobs() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""]);
    for (lines, expected) in [("SYSTEM_PERIODIC_HOLD_NAMES = typo", "1"), ("SYSTEM_PERIODIC_HOLD = true", "5")] {
        fixture.schedd.reconfigure(CommandId(1), Ok(Config::parse(&format!("{CONFIG}\n{lines}")).unwrap()));
        fixture.advance_time(0);
        assert_eq!(get_first_job_values(&fixture, "JobStatus"), expected, "{lines}");
    }
}

#[test]
fn a_job_that_runs_out_of_memory_tries_each_larger_amount() {
    let mut fixture = Fixture::new();
    fixture.submit(&["RetryRequestMemory = {256, 1024}"]);
    for (attempt, expected) in (1..).zip(["1 256", "1 1024", "5 1024"]) {
        run_with_outcome(&mut fixture, attempt, RunOutcome::Held { code: 34, subcode: 102, reason: "memory".into() });
        assert_eq!(get_first_job_values(&fixture, "JobStatus RequestMemory"), expected);
    }
    assert_eq!(fixture.read_event_codes(), [0, 1, 4, 1, 4, 1, 12]);
}

#[test]
fn an_ended_job_stays_while_leave_in_queue_is_true() {
    let mut fixture = Fixture::new();
    fixture.submit(&["LeaveJobInQueue = time() - CompletionDate < 10"]);
    run_with_outcome(&mut fixture, 1, RunOutcome::Exited(0));
    fixture.restart();
    fixture.advance_time(9);
    assert_eq!(
        (fixture.query_queue("JobStatus"), fixture.schedd.get_progress(1).unwrap().ended),
        (vec!["4".into()], 1)
    );
    fixture.advance_time(1);
    assert_eq!(
        (fixture.list_jobs().len(), get_first_job_values(&fixture, "JobStatus BytesSent BytesRecvd")),
        (0, "4 700.0 40.0".into())
    );
}

/// Returns attributes of which `A0` takes about 200,000 steps to evaluate.
fn build_expensive_attributes() -> String {
    (0..16).map(|n| format!("A{n} = A{0} + A{0}; ", n + 1)).collect::<String>() + "A16 = 1"
}

#[test]
fn an_expensive_constraint_is_rejected_and_changes_nothing() {
    use kuntur_protocol::api::{JobActionRequest, JobSelection};
    let mut fixture = Fixture::new();
    fixture.submit(&[build_expensive_attributes().as_str(); 10]);
    let selection = JobSelection { selectors: Vec::new(), constraint: Some("A0 > 0".parse().unwrap()) };
    let error = fixture
        .schedd
        .apply_action(&create_user("ana"), JobActionRequest { selection, action: HOLD }, fixture.now)
        .unwrap_err();
    assert!(error.to_string().contains("the constraint exceeds the evaluation step limit"), "{error}");
    assert_eq!(fixture.query_queue("JobStatus"), ["1"; 10]);
}

#[test]
fn expensive_policies_are_throttled_and_delay_no_other() {
    let expensive = format!("{}; PeriodicHold = A0 > 0", build_expensive_attributes());
    let mut fixture = Fixture::new();
    fixture.submit(&[expensive.as_str(); 5]);
    fixture.submit(&["PeriodicHold = ProcId == 0"]);
    assert_eq!(fixture.query_queue("JobStatus"), ["5", "1", "1", "1", "1", "5"]);
    for _ in 0..4 {
        fixture.advance_time(1);
    }
    assert_eq!(fixture.query_queue("JobStatus"), ["5"; 6]);
}
