//! Life cycle scenarios of one job, each run with and without restarts and duplicate messages.

use std::time::Duration;

use kuntur_model::{ClaimId, PreemptionReason};
use kuntur_protocol::api::JobAction;
use kuntur_protocol::messages::{NegotiatorToSchedd, ResourceUsage, RunOutcome, StartdToSchedd};

use crate::fixture::*;

#[derive(Clone)]
enum Step {
    /// Claim `n` carries attempt `n`.
    Fetch(u32),
    Start(u32),
    Suspend(bool),
    End(u32, RunOutcome),
    Act(JobAction),
    ClaimGone(u32),
    HelloWithoutClaim,
    AdvanceTime(u64),
}
use Step::*;

/// A step, the expected messages to the startd, and the expected `JobStatus`, which is 0 once the job has left the
/// queue.
type ScenarioStep = (Step, &'static str, u8);

struct Scenario {
    description: &'static str,
    steps: Vec<ScenarioStep>,
    expected_codes: &'static [u16],
    /// Attribute names, and their expected final values.
    expected_attributes: (&'static str, &'static str),
}

fn prepend_start(steps: &[ScenarioStep]) -> Vec<ScenarioStep> {
    [&[(Fetch(1), "run 1.0#1", 2), (Start(1), "", 2)], steps].concat()
}

fn list_scenarios() -> Vec<Scenario> {
    let exit = |attempt, code| End(attempt, RunOutcome::Exited(code));
    let evicted = End(1, RunOutcome::Evicted { reason: "owner".into(), preemption_reason: None });
    let second_run = [(Fetch(2), "run 1.0#2", 2), (Start(2), "", 2), (exit(2, 0), "release", 0)];
    let late_result = [(Fetch(2), "run 1.0#2", 2), (Start(1), "stop 1.0#1", 2), (exit(1, 9), "release", 2)];
    let lost_run_scenario = |description, step| Scenario {
        description,
        steps: prepend_start(&[&[(step, "", 1)], &late_result[..], &second_run[1..]].concat()),
        expected_codes: &[0, 1, 4, 1, 5],
        expected_attributes: ("ExitCode NumJobStarts", "0 2"),
    };
    let preempted = |attempt, preemption_reason| {
        End(attempt, RunOutcome::Evicted { reason: "preempted".into(), preemption_reason: Some(preemption_reason) })
    };
    let vacate = |fast| Act(JobAction::Vacate { fast });
    vec![
        Scenario {
            description: "suspensions are counted and timed, however they end",
            steps: prepend_start(&[
                (Suspend(true), "", 7),
                (AdvanceTime(30), "", 7),
                (Suspend(false), "", 2),
                (AdvanceTime(9), "", 2),
                (Suspend(true), "", 7),
                (AdvanceTime(5), "", 7),
                (Act(HOLD), "stop 1.0#1", 5),
                (Suspend(false), "", 5),
            ]),
            expected_codes: &[0, 1, 10, 11, 10, 12],
            expected_attributes: ("TotalSuspensions CumulativeSuspensionTime LastSuspensionTime", "2 35 0"),
        },
        Scenario {
            description: "evictions are counted by preemption reason",
            steps: prepend_start(&[
                (preempted(1, PreemptionReason::MachineRank), "release", 1),
                (Fetch(2), "run 1.0#2", 2),
                (preempted(2, PreemptionReason::UserPriority), "release", 1),
            ]),
            expected_codes: &[0, 1, 4, 1, 4],
            expected_attributes: (
                "NumVacates NumVacatesByMachineRank NumVacatesByUserPriority VacatedWallClockTime PriorityEvictionGrace",
                "2 1 1 10.0 10",
            ),
        },
        Scenario {
            description: "a vacated job is evicted, in the fastest mode that was requested",
            steps: prepend_start(&[
                (vacate(false), "stop 1.0#1", 2),
                (vacate(true), "kill 1.0#1", 2),
                (vacate(false), "kill 1.0#1", 2),
                (Start(1), "kill 1.0#1", 2),
                (evicted.clone(), "release", 1),
            ]),
            expected_codes: &[0, 1, 4],
            expected_attributes: (
                "NumVacates PriorityEvictionGrace VacateReason",
                r#"1 undefined "it was vacated with vacate_job""#,
            ),
        },
        Scenario {
            description: "a vacated job that has already exited completes",
            steps: prepend_start(&[(vacate(false), "stop 1.0#1", 2), (exit(1, 0), "release", 0)]),
            expected_codes: &[0, 1, 5],
            expected_attributes: ("ExitCode NumVacates", "0 0"),
        },
        Scenario {
            description: "a failure is still completed",
            steps: prepend_start(&[(exit(1, 3), "release", 0)]),
            expected_codes: &[0, 1, 5],
            expected_attributes: (
                "JobStatus ExitCode ExitBySignal RemoteHost LastRemoteHost RemoteUserCpu MemoryUsage JobStartDate",
                r#"4 3 false undefined "slot1_1@node" 3.0 3 1800000000"#,
            ),
        },
        Scenario {
            description: "a result implies the start that was lost",
            steps: vec![(Fetch(1), "run 1.0#1", 2), (End(1, RunOutcome::Signalled(9)), "release", 0)],
            expected_codes: &[0, 1, 5],
            expected_attributes: ("ExitBySignal ExitSignal ExitCode NumJobStarts", "true 9 undefined 1"),
        },
        Scenario {
            description: "an evicted job runs again",
            steps: prepend_start(&[&[(evicted.clone(), "release", 1)], &second_run[..]].concat()),
            expected_codes: &[0, 1, 4, 1, 5],
            expected_attributes: ("NumVacates NumJobStarts RemoteWallClockTime", "1 2 10.0"),
        },
        Scenario {
            description: "a refused start is not an eviction",
            steps: [
                &[(Fetch(1), "run 1.0#1", 2), (End(1, RunOutcome::Refused { reason: "no".into() }), "release", 1)],
                &second_run[..],
            ]
            .concat(),
            expected_codes: &[0, 1, 5],
            expected_attributes: (
                "NumVacates NumJobStarts NumFailedStarts LastFailedStartHost LastFailedStartReason LastFailedStartTime",
                r#"0 1 1 "slot1_1@node" "no" 1800000000"#,
            ),
        },
        Scenario {
            description: "a machine holds a job that cannot start",
            steps: vec![
                (Fetch(1), "run 1.0#1", 2),
                (End(1, RunOutcome::Held { code: 6, subcode: 2, reason: "missing".into() }), "release", 5),
            ],
            expected_codes: &[0, 12],
            expected_attributes: ("HoldReasonCode HoldReasonSubCode HoldReason NumJobStarts", r#"6 2 "missing" 0"#),
        },
        Scenario {
            description: "a released job cannot run until its stopped run has ended, whose result does not count",
            steps: prepend_start(
                &[
                    &[(Act(HOLD), "stop 1.0#1", 5), (Act(RELEASE), "", 1), (Fetch(9), "release", 1)],
                    &[(Start(1), "stop 1.0#1", 1), (exit(1, 9), "release", 1)][..],
                    &second_run,
                ]
                .concat(),
            ),
            expected_codes: &[0, 1, 12, 13, 1, 5],
            expected_attributes: (
                "ExitCode HoldReasonCode LastHoldReasonCode ReleaseReason",
                r#"0 undefined 1 "released by ana""#,
            ),
        },
        Scenario {
            description: "a removed job stays until its run has ended",
            steps: prepend_start(&[(Act(REMOVE), "stop 1.0#1", 3), (evicted, "release", 0)]),
            expected_codes: &[0, 1, 9],
            expected_attributes: ("JobStatus RemoveReason NumVacates", r#"3 "removed by ana" 0"#),
        },
        Scenario {
            description: "a removed job leaves when its lease expires",
            steps: prepend_start(&[
                (Act(REMOVE), "stop 1.0#1", 3),
                (AdvanceTime(99), "", 3),
                (AdvanceTime(100), "", 0),
            ]),
            expected_codes: &[0, 1, 9],
            expected_attributes: ("JobStatus", "3"),
        },
        Scenario {
            description: "an idle job leaves at once",
            steps: vec![(Act(REMOVE), "", 0)],
            expected_codes: &[0, 9],
            expected_attributes: ("JobStatus", "3"),
        },
        lost_run_scenario("a run ends with its lease", AdvanceTime(100)),
        lost_run_scenario("a run ends when the negotiator says that its claim is gone", ClaimGone(1)),
        lost_run_scenario("a run ends when its startd comes back without it", HelloWithoutClaim),
    ]
}

fn run_step(fixture: &mut Fixture, step: Step) -> String {
    match step {
        Fetch(attempt) => return fixture.fetch_job(attempt.into(), "1.0"),
        Start(attempt) => {
            return fixture.send_from_startd(create_started(attempt.into(), create_run_id("1.0", attempt)));
        }
        Suspend(is_suspended) => {
            return fixture.send_from_startd(create_suspended(1, create_run_id("1.0", 1), is_suspended));
        }
        End(attempt, outcome) => {
            return fixture.send_from_startd(create_ended(attempt.into(), create_run_id("1.0", attempt), outcome));
        }
        Act(action) => return fixture.apply_action("1.0", action),
        HelloWithoutClaim => return fixture.send_from_startd(StartdToSchedd::Hello { claims: Vec::new() }),
        ClaimGone(attempt) => fixture.send_from_negotiator(NegotiatorToSchedd::ClaimGone(ClaimId(attempt.into()))),
        AdvanceTime(seconds) => fixture.advance_time(seconds),
    }
    String::new()
}

#[test]
fn scenarios_are_unaffected_by_restarts_and_duplicate_messages() {
    for (restarts, repeats) in [(false, false), (true, false), (false, true), (true, true)] {
        for Scenario { description, steps, expected_codes, expected_attributes: (names, values) } in list_scenarios() {
            let mut fixture = Fixture::new();
            fixture.submit(&[""]);
            for (index, (step, expected, status)) in steps.into_iter().enumerate() {
                let context = format!("{description}: step {index}, restarts {restarts}, repeats {repeats}");
                let repeat_count =
                    if repeats && matches!(step, Fetch(_) | Start(_) | Suspend(_) | End(..)) { 2 } else { 1 };
                for _ in 0..repeat_count {
                    if restarts {
                        fixture.restart();
                    }
                    assert_eq!(run_step(&mut fixture, step.clone()), expected, "{context}");
                    assert_eq!(
                        fixture.query_queue("JobStatus").pop().unwrap_or("0".into()),
                        status.to_string(),
                        "{context}"
                    );
                    assert!(fixture.schedd.runs().map(|(claim, _)| claim).eq(fixture.claims.clone()), "{context}");
                }
            }
            assert_eq!(fixture.read_event_codes(), expected_codes, "{description}");
            assert_eq!(
                [fixture.query_queue(names), fixture.query_history(&[], names)].concat(),
                [values],
                "{description}"
            );
        }
    }
}

#[test]
fn a_reconnection_logs_only_real_suspension_changes() {
    let first = create_run_id("1.0", 1);
    let heartbeat = StartdToSchedd::Heartbeat(Duration::ZERO);
    let cases: [(_, &[u16], _); 3] = [
        (Some(create_suspended(1, first, true)), &[0, 1, 10], (0, 1)),
        (Some(heartbeat), &[0, 1, 10, 11], (1, 0)),
        (None, &[0, 1, 10, 11], (1, 0)),
    ];
    for (next, expected_codes, counts) in cases {
        let mut fixture = Fixture::new();
        fixture.submit(&[""]);
        for step in [Fetch(1), Start(1), Suspend(true)] {
            run_step(&mut fixture, step);
        }
        fixture.restart();
        fixture.reconnect(&[1]);
        fixture.send_from_startd(create_started(1, first));
        if let Some(message) = next {
            fixture.send_from_startd(message);
        }
        fixture.advance_time(10);
        let progress = fixture.schedd.get_progress(1).unwrap();
        assert_eq!(
            (fixture.read_event_codes().as_slice(), (progress.running, progress.suspended)),
            (expected_codes, counts)
        );
    }
}

#[test]
fn eviction_grace_never_decreases_and_ignores_the_submitted_value() {
    let mut fixture = Fixture::new();
    fixture.submit(&["PriorityEvictionGrace = 9999"]);
    for (attempt, seconds, grace) in [(1, 60, "120"), (2, 10, "120"), (3, 130, "260")] {
        let claim = ClaimId(attempt.into());
        let run = create_run_id("1.0", attempt);
        let outcome =
            RunOutcome::Evicted { reason: String::new(), preemption_reason: Some(PreemptionReason::UserPriority) };
        let usage = ResourceUsage { wall: Duration::from_secs(seconds), ..ResourceUsage::default() };
        fixture.fetch_job(claim.0, "1.0");
        fixture.send_from_startd(StartdToSchedd::Ended { claim, run, outcome, usage, accepts_next_job: false });
        assert_eq!(fixture.query_queue("PriorityEvictionGrace"), [grace]);
    }
}
