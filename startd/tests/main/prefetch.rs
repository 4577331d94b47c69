//! Prefetched jobs, and results that the schedd has not acknowledged. Claim 1 starts by running job 0.

use crate::fixture::{Fixture, Script};

const PREFETCHED: Script = &[("prefetch 1 1 during 0", ""), ("prefetch 1 2 during 0", "")];

#[track_caller]
fn run_script(config: &str, script: Script) {
    Fixture::with_running_jobs(config, &[""]).run_script(&[PREFETCHED, script].concat());
}

#[test]
fn prefetched_jobs_start_in_order_without_a_response() {
    let script = [
        ("exit 1", "continued 0-1, launch 1"),
        ("exit 1", "continued 1-2, launch 1"),
        ("exit 1", "ended 1 exited more"),
        ("prefetch 1 3 during 2", ""),
        ("run 1 3", "launch 1"),
        ("exit 1", "ended 1 exited more"),
    ];
    run_script("", &script);
}

#[test]
fn a_claim_discards_its_prefetched_jobs_unless_it_may_start_the_next() {
    run_script("", &[("recall 1", "returned 1"), ("prefetch 1 3 during 0", ""), ("exit 1", "ended 1 exited more")]);
    run_script("", &[("stop 1 0", "signal 1 15"), ("exit 1", "ended 1 evicted more"), ("recall 1", "")]);
    run_script("", &[("fault: full", ""), ("exit 1", "ended 1 exited last")]);
    run_script("CLAIM_WORKLIFE = 10", &[("until 10", ""), ("exit 1", "ended 1 exited last")]);
    run_script("", &[("reloaded: START = false", "command ok"), ("exit 1", "ended 1 exited more")]);
    run_script("", &[("schedd closes", ""), ("exit 1", "")]);
}

#[test]
fn stop_applies_to_a_prefetched_job_only_once_it_has_started() {
    run_script("", &[("stop 1 1", ""), ("exit 1", "continued 0-1, launch 1"), ("stop 1 1", "signal 1 15")]);
}

#[test]
fn a_new_connection_gets_the_unacknowledged_results_and_ends_prefetching() {
    let script = [
        ("exit 1", "continued 0-1, launch 1"),
        ("packed 1", "outputs 1"),
        ("exit 1", "continued 1-2, launch 1"),
        ("prefetch 1 3 during 1", ""),
        ("schedd opens", "hello 1, outputs 1, continued 1-2, heartbeat 0"),
        ("prefetch 1 4 during 2", ""),
        ("exit 1", "ended 1 exited more"),
        ("schedd opens", "hello 1, ended 1 exited more, heartbeat 0"),
    ];
    run_script("", &script);
}

#[test]
fn results_wait_briefly_while_enough_jobs_are_queued() {
    let mut fixture = Fixture::with_running_jobs("", &[""]);
    for proc in 1..=10 {
        fixture.run_step(&format!("prefetch 1 {proc} during 0"));
    }
    fixture.run_script(&[
        ("exit 1", "launch 1"),
        ("exit 1", "launch 1"),
        ("until 0.015", "continued 0-1, continued 1-2"),
        ("exit 1", "launch 1"),
        ("started 1", "continued 2-3, started 1"),
        ("exit 1", "launch 1"),
        ("exit 1", "continued 3-4, continued 4-5, launch 1"),
    ]);
}
