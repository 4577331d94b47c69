//! The machine owner's policy and administrative commands.

use std::time::Duration;

use kuntur_model::StateMachine;

use crate::fixture::{Fixture, Script};

#[test]
fn a_desktop_runs_jobs_only_while_it_is_idle() {
    Fixture::new("NUM_SLOTS = 1; use POLICY : Desktop").unwrap().run_script(&[
        ("measured", ""),
        ("until 900", ""),
        ("show State KeyboardIdle", "Owner 900"),
        ("until 3660", ""),
        ("show State ClockMin ClockDay", "Unclaimed 1 4"),
        ("measured: Load = 0.4", ""),
        ("match 1 slot1", "refuse 1: START is not true for the job on slot1@m"),
        ("measured", ""),
        ("match 1 slot1", "connect here, claim 1 slot1@m x4"),
        ("schedd opens", "hello 1, fetch 1"),
        ("run 1 0: Lease = 1000000", "launch 1"),
        ("started 1", "started 1"),
        ("measured: Load = 4; JobLoad = 4", ""),
        ("until 4000", ""),
        ("measured: Typed = 4000", ""),
        ("until 4001", "signal 1 19, suspended 1 true"),
        ("until 4300", ""),
        ("until 4301", "signal 1 18, suspended 1 false"),
        ("measured: Typed = 4301; Load = 1", ""),
        ("until 4902", "signal 1 19, suspended 1 true"),
        ("until 4903", "signal 1 15, signal 1 18, suspended 1 false, 1 is leaving"),
        ("exit 1", "ended 1 evicted last"),
        ("release 1", "end 1 served"),
        ("show State Activity", "Owner Idle"),
    ]);
}

#[test]
fn policy_expressions_evict_and_hold_jobs() {
    let soft_kill = ("until 11", "signal 1 15, 1 is leaving");
    let evicted = ("exit 1", "ended 1 evicted last");
    #[rustfmt::skip]
    let cases: [(&str, Script); 9] = [
        ("PREEMPT = TotalJobRunTime > 10", &[("until 10", ""), soft_kill, ("until 610", ""), ("until 611", "signal 1 9"), evicted]),
        ("PREEMPT = TotalJobRunTime > 10; WANT_VACATE = false", &[("until 11", "signal 1 9, 1 is leaving"), evicted]),
        ("PREEMPT = TotalJobRunTime > 10; KILL = time() - EnteredCurrentActivity >= 5",
            &[soft_kill, ("until 15", ""), ("until 16", "signal 1 9"), ("show State Activity", "Preempting Killing")]),
        ("PREEMPT = time() == 11; MAXJOBRETIREMENTTIME = 700",
            &[("until 99", "1 is leaving"), ("until 100", "signal 1 15"), evicted]),
        ("PREEMPT = true; WANT_SUSPEND = true; WANT_HOLD = true", &[("until 99", ""), ("exit 1", "ended 1 exited more")]),
        ("PREEMPT = TARGET.Missing; IS_OWNER = time() > 5", &[("until 99", ""), ("exit 1", "ended 1 exited last")]),
        ("WANT_SUSPEND = true; MAXJOBRETIREMENTTIME = 5000; use POLICY : Limit_Job_Runtimes(10)", &[soft_kill, evicted]),
        ("use POLICY : Hold_If_Runtime_Exceeds(10), Hold_If_Memory_Exceeded, Preempt_If_Cpus_Exceeded",
            &[soft_kill, ("exit 1", "ended 1 held 21/103 (the job ran for 11 s, and the machine allows 10 s) last")]),
        ("Big = MemoryUsage > 2; use POLICY : Want_Hold_If(Big, 7, too big)",
            &[("measured: KiB = 2048", ""), ("until 10", ""), ("measured: KiB = 2049", ""), soft_kill,
              ("exit 1", "ended 1 held 21/7 (too big) last"), ("show MemoryUsage", "undefined")]),
    ];
    for (policy, script) in cases {
        println!("{policy}");
        Fixture::with_running_jobs(&format!("NUM_SLOTS = 1; {policy}"), &[""]).run_script(script);
    }
}

#[test]
fn a_job_that_would_be_evicted_immediately_is_not_started() {
    let cases = [
        ("PREEMPT = true", true),
        ("PREEMPT = TARGET.RequestCpus == 1", true),
        ("PREEMPT = TotalJobRunTime >= 0 && Activity == \"Busy\"", true),
        ("PREEMPT = true; WANT_SUSPEND = true; SUSPEND = true", true),
        ("PREEMPT = true; MAXJOBRETIREMENTTIME = 600", true),
        ("PREEMPT = true; MAXJOBRETIREMENTTIME = 600; WANT_VACATE = false", false),
        ("PREEMPT = true; MAXJOBRETIREMENTTIME = 601", false),
        ("PREEMPT = true; WANT_HOLD = true", false),
        ("PREEMPT = TotalJobRunTime > 0", false),
    ];
    for (policy, is_rejected) in cases {
        let effects = Fixture::new(policy).unwrap().run_step("match 1 slot1");
        let expected = if is_rejected {
            "refuse 1: PREEMPT would evict the job immediately on slot1@m"
        } else {
            "connect here, claim 1 slot1_1@m x1"
        };
        assert_eq!(effects, expected, "{policy}");
    }
    let fixture = Fixture::with_running_jobs("PREEMPT = TARGET.Bad", &[""])
        .run_script(&[("exit 1", "ended 1 exited more"), ("run 1 1: Bad = true", "ended 1 refused last")]);
    assert_eq!(fixture.startd.slots().count(), 2);
    assert!(fixture.startd.slots().all(|slot| slot.get("PreemptInputs").unwrap().to_string().contains("TARGET.Bad")));
}

#[test]
fn a_constant_policy_is_not_polled() {
    let fixture =
        Fixture::with_running_jobs("MAXJOBRETIREMENTTIME = 2 * 3600", &["RequestMemory = 128"]).run_script(&[]);
    assert_eq!(fixture.startd.next_deadline(), Some(Duration::from_secs(250_000)), "only the lease is renewed");
    assert_eq!(Fixture::new("").unwrap().startd.get_measurement_interval(), Duration::from_secs(10));
    assert_eq!(
        Fixture::new("START = KeyboardIdle > 9").unwrap().startd.get_measurement_interval(),
        Duration::from_secs(1)
    );
}

#[test]
fn memory_monitoring_does_not_publish_the_load_each_second() {
    let fixture = Fixture::with_running_jobs("NUM_SLOTS = 1", &["RequestMemory = 128; RetryRequestMemory = {256}"])
        .run_script(&[
            ("measured: Load = 1", ""),
            ("until 1", ""),
            ("measured: Load = 2", ""),
            ("show TotalLoadAvg", "1.0"),
            ("until 10", ""),
            ("measured: Load = 3", ""),
            ("show TotalLoadAvg", "3.0"),
        ]);
    assert_eq!(fixture.startd.get_measurement_interval(), Duration::from_secs(1));
}

#[test]
fn cron_and_job_attributes_do_not_override_protected_attributes() {
    let config =
        "NUM_SLOTS = 1; STARTD_JOB_ATTRS = Team; STARTD_ATTRS = Heat; Heat = 0; use FEATURE : StartdCronOneShot(a, /a)";
    Fixture::with_running_jobs(config, &["Team = 5"]).run_script(&[
        ("cron a: Heat = 70; Cpus = 99; state = 1; Requirements = 1; Start = 1; Team = 1; TotalCpus = 1", ""),
        ("show Heat Cpus State Start Team TotalCpus", "70 4 Claimed true 5 4"),
        ("cron a: Fan = 1", ""),
        ("show Heat Fan", "0 1"),
        ("reloaded: NUM_SLOTS = 1", "command ok"),
        ("show Heat Fan Team", "undefined undefined undefined"),
    ]);
}

#[test]
fn a_machine_drains_and_slots_are_vacated() {
    let graceful = ("drain graceful", "1 is leaving, 2 is leaving, command ok");
    let emptied = [
        ("exit 1", "ended 1 evicted last"),
        ("exit 2", "ended 2 evicted last"),
        ("release 1", "end 1 served"),
        ("release 2", "end 2 served"),
    ];
    #[rustfmt::skip]
    let cases: [Script; 6] = [
        &[graceful, ("match 3 slot1", "refuse 3: the machine is draining"),
          ("show State Activity DrainReason", "Drained Retiring repairs | Claimed Retiring repairs | Claimed Retiring repairs"),
          ("until 99", ""), ("until 100", "signal 1 15, signal 2 15"), emptied[0], emptied[1], emptied[2], emptied[3],
          ("show State Activity Draining", "Drained Idle true"), ("cancel drain", "command ok"),
          ("show State Draining", "Unclaimed undefined"), ("cancel drain", "command failed")],
        &[graceful, ("cancel drain", "1 is running, 2 is running, command ok"), ("until 999", ""), ("exit 1", "ended 1 exited more")],
        &[graceful, ("drain quick", "command ok, signal 1 15, signal 2 15"), ("drain fast resume", "command ok, signal 1 9, signal 2 9"),
          emptied[0], emptied[1], emptied[2], emptied[3], ("show State", "Unclaimed")],
        &[("match 3 slot1 waits p1", "1 is leaving, 3 is waiting"), ("drain graceful", "2 is leaving, end 3 unused, command ok")],
        &[("vacate quick slot1_2", "2 is leaving, command ok, signal 2 15"), ("vacate fast slot9", "command failed"),
          ("vacate fast slot1", "1 is leaving, command ok, signal 1 9, signal 2 9"), emptied[0]],
        &[("stop 1 0 fast", "signal 1 9"), ("exit 1", "ended 1 evicted more")],
    ];
    for script in cases {
        Fixture::with_running_jobs("MAXJOBRETIREMENTTIME = 700", &["", ""]).run_script(script);
    }
}

#[test]
fn a_move_evicts_only_the_run_that_it_was_planned_for() {
    Fixture::with_running_jobs("", &["", ""]).run_script(&[
        ("move slot1_2 1 0", "command failed"),
        ("move slot1_2 0 7", "command failed"),
        ("move slot1_3 0 0", "command failed"),
        ("move slot1_2 0 0", "2 is leaving, command ok, signal 2 15"),
        ("move slot1_2 0 0", "command failed"),
        ("exit 2", "ended 2 evicted last"),
    ]);
}
