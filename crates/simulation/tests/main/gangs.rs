//! Gangs over time: atomic starts, no slots held while idle, and recovery from faults.

use kuntur_protocol::api::JobAction;
use kuntur_protocol::messages::{MachineCommand, VacateMode};
use kuntur_simulation::{GlobalJobId, Host, ShutdownMode};

use crate::fixture::*;

const URGENT_FIRST: &str = "RANK = TARGET.Urgent ?: 0";

fn build_gang_attributes(size: u32, attributes: &str) -> String {
    format!("JobUniverse = 11; MinHosts = {size}; MaxHosts = {size}; {attributes}")
}

fn drain(pool: &mut Fixture, startd: Host) {
    pool.0
        .send_machine_command(startd, MachineCommand::Drain { mode: VacateMode::Fast, resume: false, reason: None })
        .unwrap();
}

fn get_usage(pool: &mut Fixture, user: &str) -> f64 {
    pool.get_account_value(user, "WeightedResourcesUsed")
}

/// Starts a pool in which Ben's gang of two has one free slot, and waits for Ana's job to retire from the other.
fn start_gang_blocked_by_retiring_job() -> (Fixture, GlobalJobId) {
    let mut pool =
        Fixture::new(&format!("{URGENT_FIRST}; MAXJOBRETIREMENTTIME = {HOUR}; MachineMaxVacateTime = 1"), &[1, 1]);
    pool.submit("ana", 1, 2 * HOUR, "");
    pool.advance(1);
    let job = pool.submit("ben", 1, MINUTE, &build_gang_attributes(2, "Urgent = 1; JobLeaseDuration = 10"));
    pool.advance(10 * MINUTE);
    assert_eq!((pool.count_running("ana"), pool.count_running("ben"), get_usage(&mut pool, "ben")), (1, 0, 2.0));
    (pool, job)
}

#[test]
fn a_gang_that_does_not_fit_holds_no_slots() {
    let mut pool = Fixture::new("", &[2, 2, 2]);
    for user in &["ana", "ben"] {
        pool.submit(user, 1, HOUR, &build_gang_attributes(4, ""));
    }
    pool.advance(MINUTE);
    assert_eq!((pool.count_running("ana"), pool.count_running("ben"), get_usage(&mut pool, "ben")), (4, 0, 0.0));
    pool.run_until_idle();
    assert_eq!((pool.0.runs().len(), pool.0.list_jobs().len()), (8, 0));
}

#[test]
fn an_unschedulable_gang_causes_no_match_and_no_eviction() {
    let cases = [
        ("GROUP_NAMES = a; GROUP_QUOTA_a = 3", [4, 4], r#"AccountingGroup = "a.ben""#),
        (URGENT_FIRST, [1, 2], "Urgent = 1"),
    ];
    for (config, machines, attributes) in cases {
        let mut pool = Fixture::new(config, &machines);
        pool.submit("ana", 3, HOUR, "");
        pool.advance(1);
        pool.submit("ben", 1, HOUR, &build_gang_attributes(4, attributes));
        pool.run_until_idle();
        assert_eq!((pool.0.match_count(), pool.count_evictions()), (3, 0), "{config}");
    }
}

#[test]
fn machine_loss_follows_the_member_loss_policy() {
    // The policy, the machine count, the running members after a minute and after an hour, and the total starts.
    let cases = [
        ("restart", 5, [4, 4], 8),
        ("restart", 4, [0, 0], 4),
        ("wait", 5, [4, 4], 5),
        ("wait", 4, [3, 0], 4),
        ("fail", 5, [0, 0], 4),
    ];
    for (policy, machines, running, start_count) in cases {
        let mut pool = Fixture::new("", &vec![1; machines]);
        pool.submit("ana", 1, DAY, &build_gang_attributes(4, &format!("OnMemberLoss = {policy:?}")));
        pool.advance(MINUTE);
        drain(&mut pool, Host::Startd(1));
        let running_counts = [MINUTE, HOUR].map(|time| {
            pool.advance(time);
            pool.count_running("ana")
        });
        assert_eq!((running_counts, pool.0.runs().len()), (running, start_count), "{policy} on {machines}");
        assert_eq!(pool.0.list_jobs().is_empty(), policy == "fail");
    }
}

#[test]
fn waiting_members_survive_daemon_restarts_during_a_long_retirement() {
    for restarted in [None, Some(Host::Negotiator), Some(Host::Schedd(0))] {
        let (mut pool, _) = start_gang_blocked_by_retiring_job();
        if let Some(host) = restarted {
            pool.0.restart(host, ShutdownMode::Crash, seconds(5)).unwrap();
        }
        pool.run_until_idle();
        let starts: Vec<_> = pool.list_runs("ben").map(|run| (run.started.as_secs() + 30) / MINUTE).collect();
        assert_eq!((starts, pool.0.match_count()), (vec![60, 60], 4), "{restarted:?}");
    }
}

#[test]
fn an_aborted_gang_match_releases_its_slots_and_cancels_the_eviction() {
    type Disruption = fn(&mut Fixture, GlobalJobId);
    let disruptions: [(Disruption, u64); 4] = [
        (|pool, job| pool.0.apply_job_action(job, JobAction::Hold { reason: None, subcode: 0 }).unwrap(), 1),
        (|pool, _| drain(pool, Host::Startd(1)), 1),
        (|pool, _| pool.0.restart(Host::Startd(1), ShutdownMode::Crash, seconds(DAY)).unwrap(), 4 * MINUTE),
        (|pool, _| pool.0.restart(Host::Schedd(0), ShutdownMode::Crash, seconds(DAY)).unwrap(), 4 * MINUTE),
    ];
    for (case, (disrupt, timeout)) in disruptions.into_iter().enumerate() {
        let (mut pool, job) = start_gang_blocked_by_retiring_job();
        disrupt(&mut pool, job);
        pool.advance(timeout);
        assert_eq!(get_usage(&mut pool, "ben"), 0.0, "case {case}");
        pool.advance(2 * HOUR);
        assert_eq!((pool.count_finished("ana"), pool.0.runs().len()), (1, 1), "case {case}");
    }
}

#[test]
fn evicting_one_member_frees_all_slots_of_its_gang() {
    let mut pool = Fixture::new(URGENT_FIRST, &[2, 2]);
    pool.submit("ana", 1, HOUR, &build_gang_attributes(3, ""));
    pool.advance(MINUTE);
    pool.submit("ben", 1, HOUR, &build_gang_attributes(2, "Urgent = 1"));
    pool.advance(MINUTE);
    assert_eq!((pool.count_running("ben"), get_usage(&mut pool, "ana")), (2, 0.0));
    pool.run_until_idle();
    assert_eq!((pool.list_runs("ana").count(), pool.0.list_jobs().len()), (6, 0));
}
