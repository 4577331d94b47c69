//! Jobs that are suspended, vacated or preempted.

use crate::harness::{AWAIT_GO, Process, TestDirectory, assert_contains, wait_until};

const RANK_FAVOURED_JOBS: &str = "RANK = TARGET.Favoured =?= true";

/// Starts a one-core pool in which job 1.0 runs. The job records signals in `signals`, ignores SIGTERM and exits on
/// SIGUSR1.
fn start_busy_pool(config: &str, lines: &str) -> (TestDirectory, Process) {
    let directory = TestDirectory::new();
    directory.configure(&format!("NUM_CPUS = 1\nSTARTD_NAME = node\n{config}"));
    let pool = directory.start_pool();
    let traps = "trap 'echo term >> signals' TERM; trap 'echo usr1 >> signals; exit' USR1";
    directory.write_submit_file(&format!("{traps}; {AWAIT_GO}"), &format!("log = log\n{lines}\nqueue"));
    directory.run_ok("kuntur submit job.sub");
    wait_until(|| directory.count_live_jobs(), 1);
    (directory, pool)
}

/// Waits until job 1.0 has started `start_count` times and its script has installed its traps.
fn wait_until_started(directory: &TestDirectory, start_count: usize) {
    directory.wait_until("kuntur q 1.0 -af NumJobStarts JobStatus", &format!("{start_count} 2\n"));
    wait_until(|| directory.read("pids").lines().count(), start_count);
}

#[test]
fn a_vacated_job_gets_its_kill_signal_unless_the_vacate_is_fast() {
    let (directory, _pool) = start_busy_pool("", "kill_sig = SIGUSR1");
    let slot = "$(kuntur status -run -af Name)";
    let commands = [
        ("vacate_job 1.0", 1),
        ("vacate_job -fast 1", 1),
        ("vacate -name node", 2),
        (&format!("vacate -fast {slot}"), 2),
    ];
    for (index, (command, signal_count)) in commands.into_iter().enumerate() {
        directory.wait_until("kuntur status -run -af Activity", "Busy\n");
        directory.run_ok(&format!("kuntur {command}"));
        wait_until_started(&directory, index + 2);
        assert_eq!(directory.read("signals"), "usr1\n".repeat(signal_count), "{command}");
    }
    assert_eq!(directory.run_ok("kuntur q -af NumVacates; grep -c ^004 log"), "4\n4\n");
    assert_contains(&directory.run_expecting_failure("kuntur vacate elsewhere"), "no machine or slot named");
}

#[test]
fn a_drained_machine_takes_no_job_until_that_is_cancelled() {
    let (directory, _pool) = start_busy_pool("MAXJOBRETIREMENTTIME = 3600", "job_max_vacate_time = 1");
    assert_eq!(directory.run_ok("kuntur drain -quick -reason 'new disk' node"), "Draining node\n");
    directory.wait_until("kuntur status -af State Activity", "Drained Idle\n");
    directory.wait_until("kuntur q -af JobStatus NumVacates", "1 1\n");
    assert_eq!(directory.read("signals"), "term\n");
    assert_contains(&directory.run_ok("kuntur status"), "node is draining: new disk");
    assert_contains(&directory.run_expecting_failure("kuntur vacate_job 1.0"), "not running");

    directory.run_ok("kuntur drain -cancel node");
    wait_until_started(&directory, 2);
    directory.run_ok("kuntur drain -fast -resume-on-completion node");
    wait_until_started(&directory, 3);
}

#[test]
fn a_job_may_waive_its_retirement_time() {
    for waiver in ["nice_user = true", "max_job_retirement_time = 0"] {
        let config = format!("{RANK_FAVOURED_JOBS}\nMAXJOBRETIREMENTTIME = 3600");
        let (directory, _pool) = start_busy_pool(&config, &format!("kill_sig = USR1\n{waiver}"));
        directory.run_ok("kuntur submit job.sub -append '+Favoured = true'");
        directory.wait_until("kuntur q -af JobStatus NumVacatesByMachineRank", "1 1\n2 0\n");
        directory.run_ok("touch go && kuntur wait -wait 60 log");
        assert_eq!(directory.read("signals"), "usr1\n");
    }
}

#[test]
fn an_eviction_for_user_priority_grants_a_grace_period() {
    let (directory, _pool) =
        start_busy_pool("use POLICY : Fair_Share_Preemption(0)", "kill_sig = USR1\naccounting_group_user = ana");
    directory.run_ok("kuntur userprio -setfactor ben 1 && kuntur userprio -setfactor ana 1000000");
    directory.run_ok("kuntur submit job.sub -append 'accounting_group_user = ben'");
    directory.wait_until(
        "kuntur q -af JobStatus NumVacatesByUserPriority 'PriorityEvictionGrace > 0'",
        "1 1 true\n2 0 undefined\n",
    );
}

#[test]
fn q_reports_when_job_priority_conflicts_with_machine_rank() {
    let (directory, _pool) = start_busy_pool(RANK_FAVOURED_JOBS, "priority = 5");
    directory.run_ok("kuntur submit job.sub -append '+Favoured = true' -append 'priority = 0'");
    directory.wait_until("kuntur q | grep -c '^Job 2.0 waits: slot1@node would rather run it'", "1\n");
}

#[test]
fn a_suspended_job_keeps_its_slot() {
    let (directory, _pool) = start_busy_pool("WANT_SUSPEND = true", "");
    directory.configure("SUSPEND = true\nCONTINUE = false");
    directory.run_ok("kuntur reconfig");
    directory.wait_until("kuntur q -run -af JobStatus TotalSuspensions", "7 1\n");
    directory.wait_until("kuntur status | tail -1", "Suspended: 1 job\n");
    directory.configure("SUSPEND = false\nCONTINUE = true");
    directory.run_ok("touch go && kuntur reconfig");
    let expected_events =
        "1.0 submitted\n1.0 executing\n1.0 suspended\n1.0 unsuspended\n1.0 completed\nAll jobs done.\n";
    assert_eq!(directory.run_ok("kuntur wait -wait 60 -status log"), expected_events);
}
