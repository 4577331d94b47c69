//! Preemption. The machine has 4 cores and 4096 MiB, and ranks jobs by their attribute `R`.

use crate::fixture::Fixture;

const PARTITIONABLE: &str = "RANK = TARGET.R; MACHINE_RESOURCE_GPUs = a";
const STATIC: &str = "RANK = TARGET.R; NUM_SLOTS = 1";
const WIDE_MATCH: (&str, &str) = (
    "match 9 slot1 waits r1 r2 r3 r4: R = 1; RequestCpus = 4; Ticket = 60",
    "signal 1 15, signal 2 15, signal 3 15, signal 4 15, 1 is leaving, 2 is leaving, 3 is leaving, 4 is leaving, 9 is waiting",
);
const NO_FREE_RESOURCES: (&str, &str) =
    ("match 5 slot1", "refuse 5: slot1@m has insufficient free resources for the job");

fn start_job_with_retirement(config: &str, job: &str) -> Fixture {
    Fixture::with_running_jobs(&format!("{config}; MAXJOBRETIREMENTTIME = 100; MachineMaxVacateTime = 10"), &[job])
}

#[test]
fn resources_are_reserved_for_the_preemptor_until_it_starts_or_is_withdrawn() {
    let two_victims_ended = [
        WIDE_MATCH,
        ("until 5", ""),
        ("exit 1", "ended 1 evicted for machinerank last"),
        ("release 1", "end 1 served"),
        ("until 10", ""),
        ("exit 2", "ended 2 evicted for machinerank last"),
        ("release 2", "end 2 served"),
        NO_FREE_RESOURCES,
    ];
    Fixture::with_running_jobs(PARTITIONABLE, &[""; 4]).run_script(&two_victims_ended).run_script(&[
        ("withdraw 9 conditionally", ""),
        ("until 15", ""),
        ("exit 3", "ended 3 evicted for machinerank last"),
        ("release 3", "end 3 served"),
        NO_FREE_RESOURCES,
        ("until 20", ""),
        ("exit 4", "ended 4 evicted for machinerank last"),
        ("release 4", "fetch 9, 9 is running, end 4 served"),
        ("show Name Cpus", "slot1@m 0 | slot1_5@m 4"),
    ]);
    Fixture::with_running_jobs(PARTITIONABLE, &[""; 4]).run_script(&two_victims_ended).run_script(&[
        ("until 12", ""),
        ("withdraw 9", "end 9 withdrawn"),
        ("match 5 slot1: RequestCpus = 2", "fetch 5, claim 5 slot1_1@m x2"),
    ]);
}

#[test]
fn a_subordinate_job_is_suspended_and_resumes_with_no_restart() {
    Fixture::with_running_jobs(&format!("{PARTITIONABLE}; SUSPEND_VICTIMS = true"), &[""; 4]).run_script(&[
        ("until 10", ""),
        (
            "match 9 slot1 waits r4: R = 1",
            "signal 4 19, suspended 4 true, fetch 9, 4 is suspended, claim 9 slot1_5@m x1",
        ),
        ("show Cpus Memory", "0 3456 | 1 128 | 1 128 | 1 128 | 1 128 | 1 128"),
        ("run 9 0: R = 1", "launch 9"),
        ("schedd opens", "hello 5, started 1, started 2, started 3, started 4, suspended 4 true, heartbeat 10"),
        ("until 25", ""),
        ("exit 9", "ended 9 exited last"),
        ("release 9", "signal 4 18, suspended 4 false, 4 is running, end 9 served"),
        ("until 30", ""),
        ("show TotalJobRunTime TotalJobSuspendTime", "undefined undefined | 30 0 | 30 0 | 30 0 | 15 15"),
        NO_FREE_RESOURCES,
    ]);
}

#[test]
fn the_oldest_suspended_job_takes_the_first_released_core() {
    Fixture::with_running_jobs(&format!("{PARTITIONABLE}; SUSPEND_VICTIMS = true"), &[""; 4]).run_script(&[
        ("match 9 slot1 waits r3: R = 1; RequestMemory = 3600", "refuse 9: slot1@m has insufficient free resources for the job"),
        (
            "match 9 slot1 waits r3 r2: R = 1; RequestCpus = 2",
            "signal 2 19, suspended 2 true, signal 3 19, suspended 3 true, fetch 9, 2 is suspended, 3 is suspended, claim 9 slot1_5@m x2",
        ),
        ("exit 1", "ended 1 exited last"),
        ("release 1", "signal 2 18, suspended 2 false, 2 is running, end 1 served"),
        ("stop 3 0", "signal 3 15, signal 3 18, suspended 3 false"),
    ]);
}

#[test]
fn the_suspended_job_with_the_highest_rank_resumes_first() {
    Fixture::with_running_jobs(&format!("{PARTITIONABLE}; SUSPEND_VICTIMS = true"), &["", "", "R = 1", ""]).run_script(&[
        (
            "match 9 slot1 waits r3 r2: R = 2; RequestCpus = 2",
            "signal 2 19, suspended 2 true, signal 3 19, suspended 3 true, fetch 9, 2 is suspended, 3 is suspended, claim 9 slot1_5@m x2",
        ),
        ("exit 1", "ended 1 exited last"),
        ("release 1", "signal 3 18, suspended 3 false, 3 is running, end 1 served"),
    ]);
}

#[test]
fn the_preemption_reason_is_checked_against_the_current_job() {
    let cases = [
        ("R = 1", "r1: R = 1", false),
        ("R = 1", "r1: R = 2", true),
        ("JobPrio = 5", "r1: R = 1; JobPrio = 4", false),
        ("JobPrio = 5", "r1: R = 1; JobPrio = 5", true),
        ("JobPrio = 5", "r1: R = 1; Owner = \"ben\"", true),
        ("R = 1", "p1: R = 0", false),
        ("R = 1", "p1: R = 1", true),
        ("PriorityEvictionGrace = 11", "p1", false),
        ("PriorityEvictionGrace = 10", "p1", true),
        ("PriorityEvictionGrace = 11", "r1: R = 1", true),
        ("", "r7: R = 1", false),
    ];
    for (job, match_step, evicts) in cases {
        let mut fixture = Fixture::with_running_jobs(STATIC, &[""]);
        fixture.run_step("exit 1");
        assert_eq!(
            fixture.run_step(&format!("run 1 1: {job}")),
            if job == "R = 1" { "launch 1, 1 ranks 1" } else { "launch 1" }
        );
        fixture.run_step("until 10");
        let effects = fixture.run_step(&format!("match 2 slot1 waits {match_step}"));
        assert!(
            effects.starts_with(if evicts { "signal 1 15" } else { "refuse 2" }),
            "{job} / {match_step}: {effects}"
        );
    }
}

#[test]
fn no_job_is_evicted_for_a_job_whose_requirements_would_fail() {
    let cases = [
        (PARTITIONABLE, 4, "r1 r2: Requirements = TARGET.Cpus >= 3", false),
        (PARTITIONABLE, 4, "r1 r2 r3: Requirements = TARGET.Cpus >= 3", true),
        (STATIC, 1, "r1: Requirements = TARGET.Memory > 4096", false),
        (STATIC, 1, "r1: Requirements = TARGET.Memory >= 4096", true),
    ];
    for (config, running, match_step, evicts) in cases {
        let effects = Fixture::with_running_jobs(config, &vec![""; running])
            .run_step(&format!("match 9 slot1 waits {match_step}; R = 1"));
        assert!(
            effects.starts_with(if evicts { "signal 1 15" } else { "refuse 9: the job's" }),
            "{match_step}: {effects}"
        );
    }
}

#[test]
fn a_job_that_ended_by_itself_keeps_its_result_if_it_is_evicted_while_that_is_sent() {
    Fixture::with_running_jobs(STATIC, &[""]).run_script(&[
        ("sends outputs 1", "exited 1"),
        ("stop 1 0", "signal 1 15"),
        ("exit 1", "ended 1 exited more"),
    ]);
}

#[test]
fn no_job_is_evicted_for_a_waiting_claim_without_victims() {
    let mut fixture = start_job_with_retirement(PARTITIONABLE, "RequestCpus = 4");
    fixture.run_step("match 2 slot1 waits r1: R = 1; Ticket = 999");
    fixture.run_step("match 3 slot1 waits: Ticket = 999");
    let effects = fixture.run_step("withdraw 2");
    assert!(effects.contains("1 is running") && effects.contains("end 3 withdrawn"), "{effects}");
    assert_eq!(fixture.run_step("until 200"), "");
}

#[test]
fn a_victim_retires_and_vacates_for_as_long_as_machine_and_job_allow() {
    let cases = [
        ("", 90, 100),
        ("MaxJobRetirementTime = 50", 40, 50),
        ("MaxJobRetirementTime = 500", 90, 100),
        ("JobMaxVacateTime = 2", 98, 100),
        ("JobMaxVacateTime = 30", 70, 100),
    ];
    for (job, soft, hard) in cases {
        start_job_with_retirement(STATIC, job).run_script(&[
            ("match 2 slot1 waits p1: Owner = \"ben\"; Ticket = 999", "1 is leaving, 2 is waiting"),
            (
                "show State Activity PreemptingUser RetirementTimeRemaining",
                &format!("Claimed Retiring ben@pool {hard}"),
            ),
            (&format!("until {}", soft - 1), ""),
            (&format!("until {soft}"), "signal 1 15"),
            ("show State Activity", "Preempting Vacating"),
            (&format!("until {}", hard - 1), ""),
            (&format!("until {hard}"), "signal 1 9"),
            ("exit 1", "ended 1 evicted for userpriority last"),
            ("release 1", "fetch 2, 2 is running, end 1 served"),
            ("show State Activity RemoteUser PreemptingUser", "Claimed Idle ben@pool undefined"),
        ]);
    }
}

#[test]
fn a_victim_is_restored_when_the_preempting_claim_ends() {
    let waits = ("match 2 slot1 waits r1: R = 1; Ticket = 90", "1 is leaving, 2 is waiting");
    let scenarios: [&[_]; 4] = [
        &[("withdraw 2 conditionally", "1 is running, end 2 withdrawn")],
        &[("until 90", "1 is running, end 2 unused")],
        &[("renew 2", ""), ("until 21", ""), ("until 22", "1 is running, end 2 unused")],
        &[
            ("reloaded: START = false; RANK = TARGET.R; MAXJOBRETIREMENTTIME = 650", "command ok"),
            ("until 50", "1 is running, end 2 unused"),
        ],
    ];
    for config in [STATIC, PARTITIONABLE] {
        for scenario in scenarios {
            start_job_with_retirement(config, "")
                .run_script(&[waits])
                .run_script(scenario)
                .run_script(&[("until 999", ""), ("exit 1", "ended 1 exited more")]);
        }
    }
}

#[test]
fn a_higher_ranked_job_replaces_a_waiting_claim_and_gets_gpus_once_released() {
    start_job_with_retirement(PARTITIONABLE, "RequestGPUs = 1").run_script(&[
        ("match 2 slot1 waits r1: R = 1; RequestGPUs = 1", "1 is leaving, 2 is waiting"),
        ("match 3 slot1 waits r2 r1: R = 2; RequestGPUs = 1", "3 is waiting, end 2 withdrawn"),
        ("schedd opens", "hello 1, started 1, heartbeat 0"),
        ("show Cpus GPUs AssignedGPUs", "3 0  | 1 1 a"),
        ("exit 1", "ended 1 exited last"),
        ("release 1", "fetch 3, 3 is running, end 1 served"),
        ("show Name AssignedGPUs CurrentRank", "slot1@m  0.0 | slot1_3@m a 2.0"),
    ]);
}

#[test]
fn a_victim_between_jobs_starts_no_other() {
    Fixture::with_running_jobs(STATIC, &[""]).run_script(&[
        ("exit 1", "ended 1 exited more"),
        ("match 2 slot1 waits r1: R = 1", "1 is leaving, 2 is waiting"),
        ("run 1 1", "ended 1 refused last"),
        ("release 1", "fetch 2, 2 is running, end 1 served"),
    ]);
}

#[test]
fn claim_info_has_the_empty_slots_rank_and_the_jobs_attributes() {
    let job =
        "RequestCpus = 2; JobPrio = 3; PriorityEvictionGrace = 8; DisruptionBudget = \"db\"; DisruptionMinRunning = 2";
    let fixture = Fixture::with_running_jobs("RANK = Cpus", &["", job]);
    let info = &fixture.startd.claims().last().unwrap().0.info;
    assert_eq!((info.rank, info.weight, info.job_priority, info.protected_until), (4.0, 2.0, Some(3), 8));
    assert_eq!(*info.resources, [("Cpus".into(), 2), ("Memory".into(), 128), ("Disk".into(), 1024)]);
    assert_eq!(
        info.disruption_budget,
        Some(kuntur_model::DisruptionBudget { name: "db".into(), min_running: 2 }.into())
    );
    fixture.run_script(&[("reloaded: RANK = 7", "1 ranks 7, 2 ranks 7, command ok")]);
}

#[test]
fn a_member_evicts_no_job_until_its_whole_gang_is_accepted() {
    let matched = [("match 9 slot1 waits r1: R = 1; Member = true", "1 is leaving, 9 is waiting"), ("until 5", "")];
    Fixture::with_running_jobs(STATIC, &[""]).run_script(&matched).run_script(&[("renew 9", "signal 1 15")]);
    Fixture::with_running_jobs(STATIC, &[""])
        .run_script(&matched)
        .run_script(&[("withdraw 9", "1 is running, end 9 withdrawn"), ("until 50", "")]);
}

#[test]
fn a_member_is_bound_when_its_victim_times_out() {
    let mut fixture = Fixture::new(STATIC).unwrap();
    fixture.run_step("match 1 slot1");
    fixture.run_step("schedd opens");
    fixture.run_step("match 2 slot1 waits r1: R = 1; Member = true; Ticket = 60");
    fixture.run_script(&[("until 20", "fetch 2, heartbeat 20, 2 is running, end 1 unused")]);
}

#[test]
fn a_member_leaves_the_barrier_when_withdrawn_drained_preempted_or_expired() {
    let start_member_at_barrier = || {
        let mut fixture = Fixture::new(STATIC).unwrap();
        fixture.run_step("match 1 slot1: Member = true");
        assert_eq!(fixture.run_step("schedd opens"), "hello 1, fetch 1");
        fixture
    };
    start_member_at_barrier().run_script(&[("withdraw 1", "abandon 1, end 1 withdrawn")]);
    start_member_at_barrier().run_script(&[("drain graceful", "abandon 1, end 1 unused, command ok")]);
    start_member_at_barrier()
        .run_script(&[("match 2 slot1 waits r1: R = 1", "abandon 1, fetch 2, claim 2 slot1@m x4, end 1 unused")]);
    let mut fixture = start_member_at_barrier();
    assert!(fixture.run_step("until 20").ends_with("heartbeat 18, abandon 1, end 1 unused"));

    let mut fixture = start_member_at_barrier();
    fixture.run_step("until 19");
    assert_eq!(fixture.run_step("renew 1"), "fetch 1");
    fixture.run_step("until 31");
    fixture.run_script(&[("ack 30", ""), ("run 1 0: Lease = 10", "launch 1"), ("exit 1", "ended 1 exited last")]);
}
