//! Shutdown and machine faults. Each row is a step and its expected effects.

use crate::fixture::{Fixture, Script};

const STOP: (&str, &str) = ("shut down", "signal 1 10, 1 is leaving");

fn start_job(config: &str, attributes: &str) -> Fixture {
    Fixture::with_running_jobs(
        &format!("MAXJOBRETIREMENTTIME = 3600; {config}"),
        &[&format!("KillSig = \"SIGUSR1\"; {attributes}")],
    )
}

#[test]
fn a_stopping_startd_gives_jobs_their_kill_signal_and_vacate_time() {
    let cases = [
        ("", "", 600),
        ("MachineMaxVacateTime = 50", "", 50),
        ("", "JobMaxVacateTime = 20", 20),
        ("SHUTDOWN_GRACEFUL_TIMEOUT = 40", "", 40),
    ];
    for (config, attributes, kill_time) in cases {
        let fixture = start_job(config, attributes).run_script(&[
            STOP,
            ("match 2 slot1", "refuse 2: the startd is stopping"),
            ("show State", "Drained | Preempting"),
            (&format!("until {}", kill_time - 1), ""),
            (&format!("until {kill_time}"), "signal 1 9"),
            ("exit 1", "ended 1 evicted last"),
            ("release 1", "end 1 served, goodbye"),
        ]);
        assert!(fixture.startd.has_stopped());
    }
}

#[test]
fn a_stopping_startd_waits_only_for_results_that_would_be_lost() {
    let scripts: [Script; 4] = [
        &[STOP, ("exit 1", "ended 1 evicted last"), ("until 29", ""), ("until 30", "end 1 served, goodbye")],
        &[STOP, ("schedd closes", ""), ("kill all", "signal 1 9"), ("exit 1", "disconnect, end 1 served, goodbye")],
        &[
            ("sends outputs 1", "exited 1"),
            ("shut down", ""),
            ("until 1799", ""),
            ("exit 1", "ended 1 exited last"),
            ("release 1", "end 1 served, goodbye"),
        ],
        &[
            ("schedd closes", ""),
            ("exit 1", ""),
            ("shut down", ""),
            ("until 29", ""),
            ("schedd opens", "hello 1, ended 1 exited more, heartbeat 29"),
            ("release 1", "end 1 served, goodbye"),
        ],
    ];
    for script in scripts {
        assert!(start_job("", "").run_script(script).startd.has_stopped());
    }
}

#[test]
fn a_faulty_machine_keeps_its_jobs_and_takes_no_other_until_it_recovers() {
    start_job("", "").run_script(&[
        ("fault: disk full", ""),
        ("show State HasMachineFault", "Drained true | Claimed true"),
        ("match 2 slot1", "refuse 2: machine fault: disk full"),
        ("until 5000", ""),
        ("exit 1", "ended 1 exited last"),
        ("release 1", "end 1 served"),
        ("show State Activity DrainReason", "Drained Idle machine fault: disk full"),
        ("recovered", ""),
        ("show State HasMachineFault Draining", "Unclaimed undefined undefined"),
        ("match 2 slot1", "fetch 2, claim 2 slot1_1@m x1"),
    ]);
}

#[test]
fn recovery_does_not_cancel_a_drain() {
    Fixture::new("").unwrap().run_script(&[
        ("drain graceful", "command ok"),
        ("fault: disk full", ""),
        ("recovered", ""),
        ("show State DrainReason", "Drained repairs"),
    ]);
}

#[test]
fn a_peaceful_stop_lets_jobs_finish_unless_the_owners_policy_evicts_them() {
    let fixture = start_job("", "").run_script(&[
        ("restart peaceful", "1 is leaving, command ok"),
        ("match 2 slot1", "refuse 2: the machine is draining"),
        ("until 100000", ""),
        ("exit 1", "ended 1 exited last"),
        ("release 1", "end 1 served, goodbye"),
    ]);
    assert!(fixture.startd.should_restart());
    let evictions = [("PREEMPT = TotalJobRunTime > 10", "until 3000"), ("", "vacate quick"), ("", "off quick")];
    for (config, step) in evictions {
        let mut fixture = start_job(config, "").run_script(&[("off peaceful", "1 is leaving, command ok")]);
        assert!(fixture.run_step(step).contains("signal 1 10"), "{step}");
        fixture = fixture.run_script(&[("exit 1", "ended 1 evicted last"), ("release 1", "end 1 served, goodbye")]);
        assert!(!fixture.startd.should_restart());
    }
}

#[test]
fn a_stop_can_be_cancelled_until_the_machine_is_empty() {
    start_job("", "").run_script(&[
        ("off peaceful", "1 is leaving, command ok"),
        ("cancel drain", "1 is running, command ok"),
        ("exit 1", "ended 1 exited more"),
        ("release 1", "end 1 served"),
        ("off graceful", "command ok, goodbye"),
    ]);
}

#[test]
fn daemon_shutdown_drains_the_machine_and_its_fast_form_kills_the_jobs() {
    start_job("DAEMON_SHUTDOWN = MyCurrentTime > 50; DAEMON_SHUTDOWN_FAST = TotalJobRunTime > 100", "").run_script(&[
        ("measured", ""),
        ("until 60", ""),
        ("measured", "1 is leaving"),
        ("show DrainReason", "DAEMON_SHUTDOWN is true | DAEMON_SHUTDOWN is true"),
        ("until 101", ""),
        ("measured", "signal 1 9"),
        ("exit 1", "ended 1 evicted last"),
        ("release 1", "end 1 served, goodbye"),
    ]);
}

#[test]
fn a_users_suspension_is_independent_of_the_owners_and_does_not_extend_retirement() {
    start_job("WANT_SUSPEND = true; SUSPEND = time() == 5; CONTINUE = time() >= 10", "").run_script(&[
        ("suspend 1 7", ""),
        ("suspend 1 0", "signal 1 19"),
        ("show Activity", "Idle | Suspended"),
        ("until 6", "suspended 1 true"),
        ("continue 1 0", "suspended 1 true"),
        ("suspend 1 0", ""),
        ("until 11", "suspended 1 false"),
        ("continue 1 0", "signal 1 18"),
        ("suspend 1 0", "signal 1 19"),
        ("drain graceful", "1 is leaving, command ok"),
        ("until 3004", ""),
        ("until 3005", "signal 1 10, signal 1 18"),
    ]);
}
