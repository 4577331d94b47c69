//! Gangs. Job 1.0 has three members, whose claims are 1 to 3 and whose runs are its attempts 1 to 3.

use kuntur_model::{ClaimId, GangPosition, PreemptionReason};
use kuntur_protocol::api::JobAction;
use kuntur_protocol::credentials::Ticket;
use kuntur_protocol::messages::*;

use crate::fixture::*;

const GANG: &str = "JobUniverse = 11; MinHosts = 3; MaxHosts = 3";
const ALL_MEMBERS_RUN: &str = "run 1.0#1, run 1.0#2, run 1.0#3";
const WAIT_FOR_REPLACEMENT: &str = r#"OnMemberLoss = "wait"; ReplacementTimeout = 50"#;
const WAIT_FOR_ALL: &str = r#"ParallelShutdownPolicy = "WAIT_FOR_ALL""#;

fn submit_gang(attributes: &str) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.submit(&[&format!("{GANG}; {attributes}")]);
    fixture
}

fn start_gang(attributes: &str) -> Fixture {
    let mut fixture = submit_gang(attributes);
    assert_eq!(fetch_all_members(&mut fixture, 1, 3), ALL_MEMBERS_RUN);
    for claim in 1..=3 {
        fixture.send_from_startd(create_started(claim, create_run_id("1.0", claim as u32)));
    }
    fixture
}

fn create_member_ticket(fixture: &Fixture, first_claim: u64, index: u32, gang_size: u32) -> Ticket {
    let gang_position = Some(GangPosition { first_claim: ClaimId(first_claim), index, member_count: gang_size });
    Ticket { gang_position, ..fixture.create_ticket(first_claim + u64::from(index), "1.0") }
}

fn fetch_member(fixture: &mut Fixture, first_claim: u64, index: u32, gang_size: u32) -> String {
    fixture.send_from_startd(create_fetch(&create_member_ticket(fixture, first_claim, index, gang_size)))
}

fn fetch_all_members(fixture: &mut Fixture, first_claim: u64, gang_size: u32) -> String {
    (0..gang_size).map(|index| fetch_member(fixture, first_claim, index, gang_size)).collect()
}

/// Ends the run on `claim`, whose attempt number equals the claim id.
fn end_member(fixture: &mut Fixture, claim: u64, outcome: RunOutcome) -> String {
    fixture.send_from_startd(create_ended(claim, create_run_id("1.0", claim as u32), outcome))
}

fn create_eviction() -> RunOutcome {
    RunOutcome::Evicted { reason: "its owner is back".into(), preemption_reason: Some(PreemptionReason::UserPriority) }
}

fn list_requested_sizes(fixture: &Fixture) -> Vec<String> {
    fixture.requests.values().map(|(_, ad)| format_values(ad, "MinHosts MaxHosts")).collect()
}

#[test]
fn no_member_gets_the_job_until_all_have_fetched() {
    let mut fixture = submit_gang(r#"Args = "$$(Node) in $$(Memory)"; Out = "out.$$(Node)""#);
    assert_eq!([2, 0, 0].map(|index| fetch_member(&mut fixture, 1, index, 3)), ["", "", ""]);
    assert!(fixture.query_queue("JobStatus WaitingReason")[0].starts_with(r#"1 "2 of its 3 members have their slots"#));
    assert!(fixture.claims.is_empty());
    assert_eq!(fetch_member(&mut fixture, 1, 1, 3), ALL_MEMBERS_RUN);
    assert_eq!(
        format_values(&fixture.last_run_ad, "Node GangSize GangHosts Args Out"),
        r#"2 3 "node,node,node" "2 in 128" "out.2""#
    );
    assert_eq!(fixture.query_queue("JobStatus JobRunCount MATCH_EXP_Out"), [r#"2 1 "out.0""#]);
    assert_eq!((fixture.claims.len(), fixture.requests.len()), (3, 0));

    fixture.restart();
    assert_eq!(fetch_member(&mut fixture, 1, 1, 3), "run 1.0#2");
    assert_eq!(format_values(&fixture.last_run_ad, "Node Args"), r#"1 "1 in 128""#);
}

#[test]
fn only_connected_members_with_valid_tickets_count() {
    let disruptions: [fn(&mut Fixture); 4] = [
        |fixture| fixture.restart(),
        |fixture| fixture.reconnect(&[1, 2]),
        |fixture| fixture.advance_time(1000),
        |fixture| fixture.send_from_negotiator(NegotiatorToSchedd::Welcome { term: 2, uid_domain: "pool".into() }),
    ];
    for disrupt in disruptions {
        let mut fixture = submit_gang("");
        for index in 0..2 {
            fetch_member(&mut fixture, 1, index, 3);
        }
        disrupt(&mut fixture);
        let responses = [2, 0, 1].map(|index| {
            fixture.send_from_startd(create_fetch(&Ticket { term: 2, ..create_member_ticket(&fixture, 1, index, 3) }))
        });
        assert_eq!(responses, ["", "", ALL_MEMBERS_RUN]);
    }
}

#[test]
fn members_at_the_barrier_are_rejected_when_the_gang_cannot_start() {
    let disruptions: [fn(&mut Fixture) -> String; 5] = [
        |fixture| fixture.apply_action("1.0", HOLD),
        |fixture| fixture.apply_action("1.0", REMOVE),
        |fixture| fixture.send_from_startd(StartdToSchedd::ClaimAbandoned { claim: ClaimId(2) }),
        |fixture| fixture.apply_action("1.0", create_edit("Banned = true")) + &fetch_member(fixture, 1, 2, 3),
        |fixture| fixture.apply_action("1.0", create_edit(r#"Args = "$$(Absent)""#)) + &fetch_member(fixture, 1, 2, 3),
    ];
    for disrupt in disruptions {
        let mut fixture = submit_gang("");
        for index in 0..2 {
            fetch_member(&mut fixture, 1, index, 3);
        }
        let messages = disrupt(&mut fixture);
        assert!(messages.starts_with("release, release") && !messages.contains("run"), "{messages}");
        assert_eq!(fetch_member(&mut fixture, 1, 0, 3), "release");
    }
}

#[test]
fn a_gang_starts_at_any_size_that_it_allows_and_never_on_a_reused_claim() {
    let mut fixture = submit_gang("MinHosts = 2");
    assert_eq!([fixture.fetch_job(9, "1.0"), fetch_member(&mut fixture, 10, 0, 1)], ["release", "release"]);
    fixture.submit(&["JobPrio = 5", ""]);
    fixture.send_cycle_result(&[]);
    assert_eq!(fixture.fetch_job(11, "2.0"), "run 2.0#1");
    assert_eq!(fixture.send_from_startd(create_ended(11, create_run_id("2.0", 1), RunOutcome::Exited(0))), "release");
    assert_eq!(fetch_all_members(&mut fixture, 1, 2), "run 1.0#1, run 1.0#2");
    assert_eq!(end_member(&mut fixture, 2, RunOutcome::Exited(0)), "release");
}

#[test]
fn node_zero_ends_the_job_once_the_rest_have_been_stopped() {
    let mut fixture = start_gang("");
    assert_eq!(end_member(&mut fixture, 3, RunOutcome::Exited(7)), "release");
    assert_eq!(end_member(&mut fixture, 1, RunOutcome::Exited(4)), "stop 1.0#2, release");
    fixture.restart();
    assert_eq!(fixture.apply_action_as(&create_user("ana"), "1.0", HOLD).changed, 0);
    assert_eq!(fixture.query_queue("JobStatus"), ["2"]);
    end_member(&mut fixture, 2, RunOutcome::stopped());
    let names = "JobStatus ExitCode NumJobStarts NumVacates RemoteWallClockTime RemoteUserCpu GangSize";
    assert_eq!(fixture.query_history(&[], names), ["4 4 1 0 5.0 9.0 3"]);
    assert_eq!(fixture.read_event_codes(), [0, 1, 14, 14, 14, 15, 15, 5]);
}

#[test]
fn a_gang_that_transfers_files_completes_only_with_every_members_outputs() {
    let attributes = r#"ShouldTransferFiles = "YES"; WhenToTransferOutput = "ON_SUCCESS"; LeaveJobInQueue = true"#;
    let finish = "finish 1.0#2, finish 1.0#3, release";
    let stop = "stop 1.0#2, stop 1.0#3, release";
    let cases = [
        (0, finish, RunOutcome::Signalled(15), "4 0"),
        (0, finish, create_eviction(), "1 1"),
        (1, stop, RunOutcome::stopped(), "4 0"),
    ];
    for (exit_code, expected_messages, member_outcome, expected_state) in cases {
        let mut fixture = start_gang(attributes);
        assert_eq!(end_member(&mut fixture, 1, RunOutcome::Exited(exit_code)), expected_messages);
        end_member(&mut fixture, 2, RunOutcome::Exited(0));
        end_member(&mut fixture, 3, member_outcome);
        assert_eq!(fixture.query_queue("JobStatus NumGangRestarts"), [expected_state]);
    }
}

#[test]
fn wait_for_all_completes_only_after_every_member_exits() {
    for (last, status) in [(RunOutcome::Exited(1), "4"), (create_eviction(), "1")] {
        let mut fixture = start_gang(&format!("{WAIT_FOR_ALL}; LeaveJobInQueue = true"));
        assert_eq!([1, 2].map(|claim| end_member(&mut fixture, claim, RunOutcome::Exited(0))), ["release", "release"]);
        assert_eq!(fixture.query_queue("JobStatus"), ["2"]);
        end_member(&mut fixture, 3, last);
        assert_eq!(fixture.query_queue("JobStatus"), [status]);
    }
}

#[test]
fn the_first_member_that_fails_unprompted_is_recorded() {
    let run_gang = |attributes: &str, exit_codes: [(u64, i32); 3]| {
        let mut fixture = start_gang(&format!("{attributes}; LeaveJobInQueue = true"));
        for (claim, code) in exit_codes {
            end_member(&mut fixture, claim, RunOutcome::Exited(code));
        }
        fixture.query_queue("ExitCode FailedNode FailedNodeExitCode")
    };
    assert_eq!(run_gang(WAIT_FOR_ALL, [(1, 0), (3, 7), (2, 8)]), ["0 2 7"]);
    assert_eq!(run_gang("JobSuccessExitCode = 7", [(3, 7), (2, 8), (1, 7)]), ["7 1 8"]);
    // These two members had been sent `Stop`.
    assert_eq!(run_gang("JobPrio = 0", [(1, 0), (3, 7), (2, 8)]), ["0 undefined undefined"]);
}

#[test]
fn a_member_failure_applies_the_loss_policy() {
    let fail_policy = r#"OnMemberLoss = "fail""#;
    let refused = RunOutcome::Refused { reason: "no".into() };
    let held = RunOutcome::Held { code: 6, subcode: 2, reason: "no program".into() };
    let cases = [
        ("", create_eviction(), "VacateReason PriorityEvictionGrace", r#"1 1 "node 1 was lost: its owner is back" 10"#),
        ("", RunOutcome::Signalled(9), "VacateReason", r#"1 1 "node 1 was lost: it was killed by signal 9""#),
        (fail_policy, create_eviction(), "RemoveReason", r#"3 0 "node 1 was lost: its owner is back""#),
        (fail_policy, refused, "VacateReason", r#"1 1 "node 1 was not started: no""#),
        (WAIT_FOR_REPLACEMENT, held, "HoldReason", r#"5 0 "node 1: no program""#),
    ];
    for (policy, outcome, names, expected) in cases {
        let mut fixture = start_gang(&format!("{policy}; LeaveJobInQueue = true"));
        assert_eq!(end_member(&mut fixture, 2, outcome), "stop 1.0#1, stop 1.0#3, release");
        fixture.restart();
        // Node 0 exits because it lost its peer, so its result is discarded.
        assert!(!fixture.schedd.pin_run_result("node", create_run_id("1.0", 1)));
        end_member(&mut fixture, 1, RunOutcome::Exited(1));
        assert!(fixture.requests.is_empty());
        end_member(&mut fixture, 3, RunOutcome::stopped());
        assert_eq!(fixture.query_queue(&format!("JobStatus NumGangRestarts {names}")), [expected]);
        assert_eq!(fixture.requests.len(), usize::from(expected.starts_with('1')));
    }
}

#[test]
fn a_failure_of_node_zero_is_ignored_if_a_machine_was_lost() {
    let custom_code = "JobSuccessExitCode = 7";
    for (attributes, code, status) in [("", 1, "1"), ("", 0, "4"), (custom_code, 0, "1"), (custom_code, 7, "4")] {
        let mut fixture = start_gang(&format!("{attributes}; LeaveJobInQueue = true"));
        end_member(&mut fixture, 1, RunOutcome::Exited(code));
        end_member(&mut fixture, 2, RunOutcome::stopped());
        fixture.advance_time(100);
        assert_eq!(fixture.query_queue("JobStatus"), [status]);
    }
}

#[test]
fn a_gang_whose_members_keep_dying_is_held() {
    let mut fixture = submit_gang("MinHosts = 2");
    for (first_claim, status) in [(1, "1"), (3, "1"), (5, "5")] {
        assert!(fetch_all_members(&mut fixture, first_claim, 2).starts_with("run"));
        end_member(&mut fixture, first_claim + 1, RunOutcome::Signalled(11));
        end_member(&mut fixture, first_claim, RunOutcome::stopped());
        assert_eq!(fixture.query_queue("JobStatus"), [status]);
    }
}

#[test]
fn remaining_members_keep_running_while_replacements_start() {
    let mut fixture = start_gang(WAIT_FOR_REPLACEMENT);
    assert_eq!([1, 3].map(|claim| end_member(&mut fixture, claim, create_eviction())), ["release", "release"]);
    fixture.restart();
    fixture.set_significant_attributes(&["MinHosts", "MaxHosts"]);
    assert_eq!(fetch_all_members(&mut fixture, 20, 3), "release".repeat(3));
    for (claim, node) in [(4, "0 3"), (5, "2 3")] {
        assert_eq!(list_requested_sizes(&fixture), ["1 1"]);
        assert_eq!(fetch_all_members(&mut fixture, claim, 1), format!("run 1.0#{claim}"));
        assert_eq!(format_values(&fixture.last_run_ad, "Node GangSize"), node);
    }
    fixture.advance_time(60);
    assert_eq!((fixture.take_startd_messages(), list_requested_sizes(&fixture)), (String::new(), Vec::new()));
    assert_eq!(fixture.query_queue("JobStatus NumMembersLost NumGangRestarts NumJobStarts"), ["2 2 0 1"]);
    assert_eq!(end_member(&mut fixture, 4, RunOutcome::Exited(0)), "stop 1.0#2, stop 1.0#5, release");
    assert_eq!(fixture.read_event_codes(), [0, 1, 14, 14, 14, 8, 8, 14, 15]);
}

#[test]
fn with_no_replacement_in_time_the_gang_restarts() {
    let mut fixture = start_gang(WAIT_FOR_REPLACEMENT);
    fixture.set_significant_attributes(&["MinHosts", "MaxHosts"]);
    end_member(&mut fixture, 2, create_eviction());
    fixture.advance_time(49);
    assert_eq!(fixture.take_startd_messages(), "");
    fixture.advance_time(1);
    assert_eq!(fixture.take_startd_messages(), "stop 1.0#1, stop 1.0#3");
    assert_eq!(fetch_all_members(&mut fixture, 4, 1), "release");
    for claim in [1, 3] {
        end_member(&mut fixture, claim, RunOutcome::stopped());
    }
    assert!(
        fixture.query_queue("JobStatus VacateReason")[0]
            .ends_with(r#"; no replacement started within replacement_timeout""#)
    );
    assert_eq!(list_requested_sizes(&fixture), ["3 3"]);
}

#[test]
fn users_act_on_the_whole_gang() {
    for (action, status) in [(HOLD, "5"), (REMOVE, "3"), (JobAction::Vacate { fast: false }, "1")] {
        let mut fixture = start_gang(r#"OnMemberLoss = "fail"; LeaveJobInQueue = true"#);
        assert_eq!(fixture.apply_action_as(&create_user("ana"), "1.0", create_edit("MaxHosts = 4")).changed, 0);
        assert_eq!(fixture.apply_action("1.0", action), "stop 1.0#1, stop 1.0#2, stop 1.0#3");
        for claim in 1..=3 {
            end_member(&mut fixture, claim, RunOutcome::stopped());
        }
        assert_eq!(
            (fixture.query_queue("JobStatus RemoteHost"), fixture.claims.len()),
            (vec![format!("{status} undefined")], 0)
        );
    }
}

#[test]
fn an_invalid_gang_is_rejected() {
    for invalid_attribute in
        ["MinHosts = 4", "MaxHosts = 1 + 2", r#"OnMemberLoss = "shrug""#, "ParallelShutdownPolicy = 1"]
    {
        assert!(Fixture::new().try_submit(&[&format!("{GANG}; {invalid_attribute}")]).is_err(), "{invalid_attribute}");
    }
}
