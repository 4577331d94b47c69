//! The claim life cycle. Each row is a step and its expected effects.

use kuntur_model::{ClaimId, StateMachine};
use kuntur_protocol::messages::{ResourceUsage, RunOutcome, StartdToSchedd};
use kuntur_startd::{Effect, Event};

use crate::fixture::{Fixture, Script, parse_step};

const CLAIMED: Script =
    &[("match 1 slot1", "connect here, claim 1 slot1_1@m x1"), ("schedd opens", "hello 1, fetch 1")];
const RUNNING: Script = &[CLAIMED[0], CLAIMED[1], ("run 1 0", "launch 1"), ("started 1", "started 1")];

#[track_caller]
fn run_script(config: &str, setup: Script, script: Script) -> Fixture {
    Fixture::new(config).unwrap().run_script(&[setup, script].concat())
}

#[test]
fn a_claim_runs_jobs_until_there_is_no_work_and_the_link_stays() {
    let script = [
        ("exit 1", "ended 1 exited more"),
        ("run 1 1", "launch 1"),
        ("exit 1", "ended 1 exited more"),
        ("other schedd releases 1", ""),
        ("release 1", "end 1 served"),
        ("match 2 slot1: RequestCpus = 2", "fetch 2, claim 2 slot1_1@m x2"),
        ("release 2", "end 2 served"),
        ("schedd closes", "disconnect"),
        ("until 1", ""),
    ];
    assert_eq!(run_script("", RUNNING, &script).startd.next_deadline(), None);
}

#[test]
fn a_match_is_checked_against_fresh_state() {
    let script = [
        ("match 1 slot1", ""),
        ("match 2 slot9", "refuse 2: there is no slot \"slot9@m\""),
        ("match 2 slot1_1", "refuse 2: slot1_1@m is already claimed"),
        ("match 2 slot1: RequestCpus = 4", "refuse 2: slot1@m has insufficient free resources for the job"),
        ("match 2 slot1: RequestToys = 2", "refuse 2: slot1@m has insufficient free resources for the job"),
        ("match 2 slot1: Bad = true", "refuse 2: START is not true for the job on slot1@m"),
        ("match 2 slot1: Least = 4", "refuse 2: START is not true for the job on slot1@m"),
        ("run 1 0: Bad = true", "ended 1 refused last"),
        ("release 1", "end 1 served"),
    ];
    let config = "MACHINE_RESOURCE_Toys = 1; START = TARGET.Bad =!= true && (Cpus < TARGET.Least) =!= true";
    assert_eq!(run_script(config, CLAIMED, &script).format_collector_ads("Cpus"), "4");
}

#[test]
fn worklife_ends_a_claim_between_jobs() {
    let script = [
        ("exit 1", "ended 1 exited more"),
        ("run 1 1", "launch 1"),
        ("until 10", ""),
        ("exit 1", "ended 1 exited last"),
        ("run 1 2", "ended 1 refused last"),
    ];
    run_script("CLAIM_WORKLIFE = 10", RUNNING, &script);
    run_script("CLAIM_WORKLIFE = 0", RUNNING, &[("exit 1", "ended 1 exited last")]);
    run_script("CLAIM_WORKLIFE = -1", RUNNING, &[("exit 1", "ended 1 exited more")]);
}

#[test]
fn a_stopped_job_gets_its_kill_signal_and_sigkill_after_the_timeout() {
    let script = [
        ("run 1 0: KillSig = \"SIGINT\"", "launch 1"),
        ("stop 1 5", ""),
        ("stop 1 0", "signal 1 2"),
        ("until 4", ""),
        ("stop 1 0", ""),
        ("until 5", "signal 1 9"),
        ("exit 1", "ended 1 evicted more"),
        ("stop 1 0", ""),
    ];
    run_script("KILLING_TIMEOUT = 5", CLAIMED, &script);
}

#[test]
fn a_finishing_member_is_not_evicted_while_it_sends_its_outputs() {
    let script = [
        ("run 1 0: KillSig = \"SIGINT\"", "launch 1"),
        ("finish 1 5", ""),
        ("finish 1 0", "finish 1 2 5s"),
        ("until 10", ""),
        ("exit 1", "ended 1 exited more"),
    ];
    run_script("KILLING_TIMEOUT = 5", CLAIMED, &script);
}

#[test]
fn a_reconnection_resends_the_claim_state() {
    let script = [
        ("run 1 0", ""),
        ("schedd closes", ""),
        ("address there", "connect there"),
        ("schedd opens", "hello 1, started 1, heartbeat 0"),
        ("schedd closes", ""),
        ("negotiator closes", ""),
        ("exit 1", ""),
        ("negotiator opens", "hello with 1 claims"),
        ("schedd opens", "hello 1, ended 1 exited more, heartbeat 0"),
        ("run 1 0", ""),
        ("run 1 1", "launch 1"),
    ];
    run_script("", RUNNING, &script);
}

#[test]
fn a_run_is_killed_before_its_lease_ends() {
    let script = [
        ("until 25", "heartbeat 25"),
        ("until 40", ""),
        ("ack 25", ""),
        ("until 114", "heartbeat 50, heartbeat 75, heartbeat 100"),
        ("schedd closes", ""),
        ("until 115", "signal 1 9"),
        ("exit 1", ""),
        ("until 124", ""),
        ("until 125", "disconnect, end 1 served"),
    ];
    run_script("", RUNNING, &script);
}

#[test]
fn a_lease_starts_when_the_job_was_requested() {
    let late = [("exit 1", "ended 1 exited more"), ("until 20", ""), ("run 1 1", "launch 1")];
    run_script("", &[RUNNING, &late].concat(), &[("schedd closes", ""), ("until 89", ""), ("until 90", "signal 1 9")]);
    let too_late = [
        late[0],
        ("until 95", "heartbeat 25, heartbeat 50, heartbeat 75"),
        ("run 1 1", "ended 1 refused last, heartbeat 95"),
    ];
    run_script("", RUNNING, &too_late);
}

#[test]
fn a_match_with_no_job_expires() {
    run_script("", CLAIMED, &[("until 19", ""), ("until 20", "end 1 unused"), ("run 1 0", "ended 1 refused last")]);
}

#[test]
fn a_reconfig_is_atomic_and_keeps_running_jobs() {
    let script = [
        ("reloaded: START = false; STARTD_ATTRS = State", "command failed"),
        ("match 2 slot1", "fetch 2, claim 2 slot1_2@m x1"),
        ("reloaded: START = false", "command ok"),
        ("match 3 slot1", "refuse 3: START is not true for the job on slot1@m"),
        ("exit 1", "ended 1 exited more"),
        ("run 1 1", "ended 1 refused last"),
    ];
    run_script("", RUNNING, &script);
}

#[test]
fn a_dynamic_slots_jobs_are_evaluated_against_the_offered_slot() {
    let starts = ["Memory >= 4096", "Cpus == 4", "PartitionableSlot", r#"Name == "slot1@m""#, "NumDynamicSlots == 0"];
    for start in starts {
        run_script(&format!("START = {start}"), RUNNING, &[("exit 1", "ended 1 exited more"), ("run 1 1", "launch 1")]);
    }
}

#[test]
fn a_static_slots_jobs_are_evaluated_against_its_unclaimed_ad() {
    for start in [r#"State == "Unclaimed""#, "RemoteOwner =?= undefined"] {
        let config = format!("NUM_SLOTS = 4\nSTART = {start}");
        let claimed = [("match 1 slot1", "connect here, claim 1 slot1@m x1")];
        run_script(
            &config,
            &[&claimed, &RUNNING[1..]].concat(),
            &[("exit 1", "ended 1 exited more"), ("run 1 1", "launch 1")],
        );
    }
}

#[test]
fn a_claims_weight_follows_slot_weight() {
    let fixture = Fixture::new("SLOT_WEIGHT = Memory / 64").unwrap().run_script(&[
        ("match 1 slot1", "connect here, claim 1 slot1_1@m x2"),
        ("show SlotWeight", "62 | 2"),
        ("reloaded: SLOT_WEIGHT = Cpus * 5", "command ok"),
        ("show SlotWeight", "15 | 5"),
    ]);
    assert_eq!(fixture.startd.claims().map(|(claim, _)| claim.info.weight).collect::<Vec<_>>(), [5.0]);
}

#[test]
fn a_startd_shuts_down_after_the_noclaim_timeout() {
    let config = "STARTD_NOCLAIM_SHUTDOWN = 10";
    assert!(run_script(config, &[], &[("until 9", ""), ("until 10", "goodbye")]).startd.has_stopped());
    let mut fixture = Fixture::with_running_jobs(config, &[""]);
    for step in ["until 50", "exit 1", "release 1", "until 59"] {
        assert!(!fixture.run_step(step).contains("goodbye"), "at {step}");
    }
    assert_eq!(fixture.run_step("until 60"), "goodbye");
}

#[test]
fn remote_owner_is_the_jobs_user_whatever_the_machines_domain() {
    let script = [
        ("match 1 slot1: Owner = \"ben\"", "connect here, claim 1 slot1_1@m x1"),
        ("show RemoteOwner", "undefined | ben@pool"),
        ("schedd opens", "hello 1, fetch 1"),
        ("run 1 0: Owner = \"ben\"; User = \"ben@schedd\"", "launch 1"),
        ("show RemoteOwner", "undefined | ben@schedd"),
    ];
    run_script("UID_DOMAIN = worker", &[], &script);
}

#[test]
fn a_machine_without_gpus_has_zero_of_them() {
    let config =
        "NUM_SLOTS_TYPE_1 = 1; SLOT_TYPE_1_PARTITIONABLE = true; SLOT_WEIGHT = Cpus + 10 * GPUs; SLOT_TYPE_1 =";
    let script = [("match 1 slot1: RequestCpus = 3", "connect here, claim 1 slot1_1@m x3"), ("show GPUs", "0 | 0")];
    run_script(&format!("{config} cpus=100%, gpus=100%"), &[], &script);
    assert!(Fixture::new(&format!("{config} gpus=2")).is_err_and(|error| error.contains("the machine has none")));
}

#[test]
fn peak_memory_excludes_file_pages() {
    for (max_rss_kib, expected_kib) in [(305_000, 5000), (300_000, 4000), (400_000, 100_000)] {
        let mut fixture = run_script("", RUNNING, &[("measured: KiB = 4000; FileKiB = 300000", "")]);
        let usage = ResourceUsage { peak_memory_kib: max_rss_kib, ..ResourceUsage::default() };
        fixture.startd.handle(Event::Ended { claim: ClaimId(1), outcome: RunOutcome::Exited(0), usage }, fixture.now);
        let effects = fixture.startd.flush(fixture.now);
        let [Effect::ToSchedd(_, StartdToSchedd::Ended { usage, .. })] = &effects[..] else { panic!("{effects:?}") };
        assert_eq!(usage.peak_memory_kib, expected_kib);
    }
}

#[test]
fn a_new_connection_gets_no_message_that_was_buffered_for_the_previous_one() {
    let mut fixture = Fixture::with_running_jobs("", &[""]);
    let batch = ["exit 1", "vacate fast slot9", "schedd closes", "negotiator closes", "schedd opens"];
    for step in batch {
        fixture.startd.handle(parse_step(step), fixture.now);
    }
    fixture.run_script(&[("negotiator opens", "hello 1, ended 1 exited more, heartbeat 0, hello with 1 claims")]);
}
