//! The attributes that record a job's slots and its slot time.

use kuntur_protocol::api::JobActionRequest;
use kuntur_protocol::messages::{RunOutcome, StartdToSchedd};

use crate::fixture::*;

/// Starts run `attempt` of job 1.0 on a slot with `attributes`.
fn start_run(fixture: &mut Fixture, attempt: u32, attributes: &str) {
    let StartdToSchedd::Fetch { claim, ticket, .. } = create_fetch(&fixture.create_ticket(attempt.into(), "1.0"))
    else {
        unreachable!()
    };
    let slot = parse_ad(&format!("{SLOT}; SlotWeight = Cpus * 2; {attributes}"));
    fixture.send_from_startd(StartdToSchedd::Fetch { claim, ticket, slot: slot.clone(), offered: slot });
    fixture.send_from_startd(create_started(attempt.into(), create_run_id("1.0", attempt)));
}

fn end_run(fixture: &mut Fixture, attempt: u32, outcome: RunOutcome) {
    fixture.send_from_startd(create_ended(attempt.into(), create_run_id("1.0", attempt), outcome));
}

fn create_eviction() -> RunOutcome {
    RunOutcome::Evicted { reason: "preempted".into(), preemption_reason: None }
}

#[test]
fn only_the_completing_run_is_committed() {
    let mut fixture = Fixture::new();
    fixture.submit(&["DiskUsage = 7"]);
    let names = "CumulativeSlotTime CommittedSlotTime CommittedTime CommittedSuspensionTime CurrentHosts NumJobMatches";
    assert_eq!(fixture.query_queue(names), ["0.0 0.0 0 0 0 undefined"]);
    for (attempt, suspended_seconds) in [(1, 3), (2, 2)] {
        start_run(&mut fixture, attempt, &format!("Cpus = {attempt}"));
        fixture.send_from_startd(create_suspended(attempt.into(), create_run_id("1.0", attempt), true));
        fixture.advance_time(suspended_seconds);
        assert_eq!(fixture.query_queue("CurrentHosts CpusProvisioned"), [format!("1 {attempt}")]);
        end_run(&mut fixture, attempt, if attempt == 1 { create_eviction() } else { RunOutcome::Exited(0) });
    }
    assert_eq!(fixture.query_history(&[], names), ["30.0 20.0 5 2 0 2"]);
    let names =
        "MachineAttrCpus0 MachineAttrSlotWeight0 MachineAttrCpus1 JobLastStartDate LastMatchTime MyType DiskUsage_RAW";
    assert_eq!(fixture.query_history(&[], names), [r#"2 4 undefined 1800000000 1800000003 "Job" 7"#]);
}

#[test]
fn machine_attributes_keep_the_values_of_earlier_runs() {
    let mut fixture = Fixture::with_config("SYSTEM_JOB_MACHINE_ATTRS = Rack");
    fixture.submit(&[r#"JobMachineAttrs = "Machine, rack, Long"; JobMachineAttrsHistoryLength = 2"#]);
    for attempt in 1..=3 {
        let attributes = format!(r#"Machine = "m{attempt}"; Rack = {attempt}; Long = "{}""#, "x".repeat(300));
        start_run(&mut fixture, attempt, &attributes);
        end_run(&mut fixture, attempt, create_eviction());
    }
    let names = "MachineAttrMachine0 MachineAttrMachine1 MachineAttrMachine2 MachineAttrRack1 MachineAttrLong0";
    assert_eq!(fixture.query_queue(names), [r#""m3" "m2" undefined 2 error"#]);
    assert_eq!(fixture.query_queue("CumulativeSlotTime"), ["30.0"]);
    let request = JobActionRequest { selection: Default::default(), action: create_edit("MachineAttrRack0 = 0") };
    let error = fixture.schedd.apply_action(&create_user("ana"), request, fixture.now).unwrap_err();
    assert!(error.to_string().contains("only the schedd sets it"), "{error}");
}

#[test]
fn a_request_that_reads_the_last_allocation_changes_only_after_a_start() {
    let mut fixture = Fixture::new();
    fixture.submit(&["RequestMemory = 2 * (MemoryProvisioned ?: 64)"]);
    fixture.fetch_job(1, "1.0");
    assert_eq!(format_values(&fixture.last_run_ad, "RequestMemory MemoryProvisioned"), "128 128");
    end_run(&mut fixture, 1, RunOutcome::Refused { reason: "busy".into() });
    assert_eq!(fixture.query_queue("RequestMemory"), ["128"]);
    start_run(&mut fixture, 2, "");
    end_run(&mut fixture, 2, create_eviction());
    assert_eq!(fixture.query_queue("RequestMemory"), ["256"]);
}

#[test]
fn queries_and_policy_see_the_server_time() {
    let mut fixture = Fixture::with_config("SYSTEM_PERIODIC_HOLD = ServerTime - QDate > 5");
    fixture.submit(&[""]);
    fixture.advance_time(6);
    assert_eq!(fixture.query_queue("ServerTime JobStatus NumSystemHolds"), ["1800000006 5 1"]);
    let schedd_ad = fixture.schedd.build_schedd_ad(fixture.now);
    assert_eq!(format_values(&schedd_ad, "MyCurrentTime TotalHeldJobs NumUsers JobsSubmitted"), "1800000006 1 1 1");
}
