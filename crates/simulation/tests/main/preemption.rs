//! Preemption over time: convergence, rate limits, and no unnecessary evictions.

use kuntur_protocol::api::JobAction;
use kuntur_simulation::{EXIT_DELAY_SECONDS, GlobalJobId};

use crate::fixture::*;

const URGENT_FIRST: &str = "RANK = TARGET.Urgent ?: 0";
const TWO_GROUPS: &str = "GROUP_NAMES = a, b; GROUP_ACCEPT_SURPLUS = true; PREEMPTION_REQUIREMENTS = true";
const IN_A: &str = r#"AccountingGroup = "a.ana""#;
const IN_B: &str = r#"AccountingGroup = "b.ben""#;

#[test]
fn two_equal_users_of_one_slot_both_keep_finishing_long_jobs() {
    let mut pool = Fixture::new(PRIORITY_PREEMPTION, &[1]);
    let users = ["ana", "ben"];
    for user in &users {
        pool.submit(user, 60, 8 * HOUR, "");
    }
    let mut before = [0, 0];
    for period in 0..4 {
        pool.advance(4 * DAY);
        let after = users.map(|user| pool.count_finished(user));
        assert!(after[0] > before[0] && after[1] > before[1], "period {period}: {before:?}, then {after:?}");
        before = after;
    }
}

#[test]
fn evictions_between_wide_and_narrow_jobs_converge() {
    for wide_first in [true, false] {
        let mut pool = Fixture::new(&format!("{PRIORITY_PREEMPTION}; NEGOTIATOR_INTERVAL = 1800"), &[8]);
        let mut jobs = [("ana", 1, "RequestCpus = 8"), ("ben", 16, "")];
        jobs.rotate_left(usize::from(!wide_first));
        for (user, count, size) in jobs {
            pool.submit(user, count, 8 * HOUR, size);
            pool.advance(HOUR);
        }
        pool.run_until_idle();
        assert_eq!((pool.count_finished("ana"), pool.count_finished("ben")), (1, 16));
        assert!(pool.0.runs().iter().all(|run| run.attempt <= 4), "{} evictions", pool.count_evictions());
    }
}

#[test]
fn slowly_vacating_victims_cause_no_extra_evictions() {
    let mut pool =
        Fixture::new(&format!("{URGENT_FIRST}; MachineMaxVacateTime = 900; NEGOTIATOR_INTERVAL = 20"), &[4, 4]);
    pool.submit("ana", 20, DAY, &format!("{EXIT_DELAY_SECONDS} = 600"));
    pool.advance(10);
    pool.submit("ben", 2, DAY, "Urgent = 1");
    pool.advance(599);
    assert_eq!((pool.count_evictions(), pool.count_running("ben")), (2, 0));
    pool.advance(2);
    assert_eq!((pool.count_evictions(), pool.count_running("ben"), pool.0.match_count()), (2, 2, 10));
}

/// Starts a pool in which an urgent job needs a whole machine, whose four jobs exit after 5, 10, 15 and 20 s. Ten small
/// jobs are idle.
fn start_nominated_preemptor() -> (Fixture, GlobalJobId) {
    let mut pool = Fixture::new(URGENT_FIRST, &[4]);
    for time in &[5, 10, 15, 20] {
        pool.submit("ana", 1, HOUR, &format!("{EXIT_DELAY_SECONDS} = {time}"));
    }
    pool.advance(1);
    pool.submit("cho", 10, HOUR, "");
    pool.advance(1);
    let urgent = pool.submit("ben", 1, HOUR, "Urgent = 1; RequestCpus = 4");
    (pool, urgent)
}

#[test]
fn a_nominated_node_holds_freed_resources_for_the_preemptor() {
    let (mut pool, _) = start_nominated_preemptor();
    pool.advance(20);
    assert_eq!(pool.0.runs().len(), 4);
    pool.advance(1);
    assert_eq!((pool.count_running("ben"), pool.0.runs().len(), pool.count_evictions()), (1, 5, 4));
    pool.run_until_idle();
}

#[test]
fn a_nominated_node_is_released_when_the_preemptor_is_removed() {
    let (mut pool, urgent) = start_nominated_preemptor();
    pool.advance(12);
    pool.0.apply_job_action(urgent, JobAction::Remove { reason: None }).unwrap();
    pool.advance(1);
    assert_eq!((pool.0.runs().len(), pool.0.running().count(), pool.count_running("ben")), (6, 4, 0));
    pool.run_until_idle();
}

#[test]
fn yarn_rate_limited_preemption_reclaims_the_whole_quota() {
    let quotas = "GROUP_QUOTA_a = 50; GROUP_QUOTA_b = 50; MachineMaxVacateTime = 15";
    let rate_limit = "PREEMPTION_MAX_SHARE_PER_MINUTE = 0.1; PREEMPTION_RECLAIM_FRACTION = 0.2";
    let mut pool = Fixture::new(&format!("{TWO_GROUPS}; {quotas}; {rate_limit}"), &[10; 10]);
    pool.submit("ana", 100, DAY, &format!("{IN_A}; {EXIT_DELAY_SECONDS} = 1000"));
    pool.advance(10);
    pool.submit("ben", 50, DAY, IN_B);
    pool.advance(14);
    assert_eq!((pool.count_evictions(), pool.count_running("a.ana")), (10, 100), "victims get their vacate time");
    pool.advance(16);
    // Each minute reclaims a fifth of the excess, rounded up, and at most a tenth of the pool.
    for running_count in [90, 82, 75, 70, 66, 62, 59, 57, 55, 54, 53, 52, 51, 50, 50, 50] {
        assert_eq!((pool.count_running("a.ana"), pool.count_running("b.ben")), (running_count, 100 - running_count));
        pool.advance(MINUTE);
    }
    assert_eq!(pool.count_evictions(), 50);
}

#[test]
fn yarn_2297_a_quota_smaller_than_one_job_causes_no_endless_eviction() {
    let config =
        format!("{TWO_GROUPS}; GROUP_QUOTA_DYNAMIC_a = 0.01; GROUP_QUOTA_DYNAMIC_b = 0.99; NEGOTIATOR_INTERVAL = 60");
    let mut pool = Fixture::new(&config, &[1, 1]);
    pool.submit("ana", 3, 4 * HOUR, IN_A);
    pool.advance(100 * MINUTE);
    assert_eq!((pool.count_running("a.ana"), pool.count_evictions()), (2, 0), "with the large group idle");
    pool.submit("ben", 4, 2 * HOUR, IN_B);
    pool.advance(100 * MINUTE);
    let evictions = pool.count_evictions();
    assert!((1..=2).contains(&evictions) && pool.count_running("b.ben") == evictions, "{evictions} evictions");
    assert_eq!(pool.list_runs("a.ana").count(), 2, "no freed slot returns to the small group");
    pool.run_until_idle();
    assert_eq!((pool.count_finished("a.ana"), pool.count_finished("b.ben"), pool.count_evictions()), (3, 4, evictions));
}

#[test]
fn subordinate_queues_suspend_the_fewest_and_newest_jobs_without_restarts() {
    for (cores, expected_suspended) in [(1, [false, false, false, true]), (4, [true; 4])] {
        let mut pool = Fixture::new(&format!("{URGENT_FIRST}; SUSPEND_VICTIMS = true"), &[4]);
        for _ in 0..4 {
            pool.submit("ana", 1, HOUR, "");
            pool.advance(10);
        }
        pool.submit("ben", 1, 100, &format!("Urgent = 1; RequestCpus = {cores}"));
        pool.advance(1);
        let suspended = |pool: &Fixture| pool.list_runs("ana").map(|run| run.is_suspended).collect::<Vec<_>>();
        assert_eq!((suspended(&pool), pool.count_running("ben")), (expected_suspended.to_vec(), 1));
        pool.advance(100);
        assert_eq!((suspended(&pool), pool.count_finished("ben")), (vec![false; 4], 1));
        pool.run_until_idle();
        assert_eq!((pool.count_finished("ana"), pool.0.runs().len(), pool.count_evictions()), (4, 5, 0));
    }
}

#[test]
fn a_victim_that_is_already_ending_is_waited_for_and_not_suspended() {
    let mut pool = Fixture::new(&format!("{URGENT_FIRST}; SUSPEND_VICTIMS = true"), &[1]);
    let low = pool.submit("ana", 1, HOUR, &format!("{EXIT_DELAY_SECONDS} = 20"));
    pool.advance(1);
    pool.0.apply_job_action(low, JobAction::Hold { reason: None, subcode: 0 }).unwrap();
    pool.advance(1);
    pool.submit("ben", 1, HOUR, "Urgent = 1");
    pool.advance(18);
    assert_eq!((pool.count_running("ana"), pool.count_running("ben")), (1, 0));
    pool.advance(2);
    assert_eq!((pool.count_running("ana"), pool.count_running("ben")), (0, 1));
}

#[test]
fn an_eviction_is_cancelled_when_the_preemptor_gets_a_lower_job_priority() {
    let mut pool = Fixture::new(&format!("{URGENT_FIRST}; MAXJOBRETIREMENTTIME = 1800"), &[1]);
    pool.submit("ana", 1, HOUR, "JobPrio = 5");
    pool.advance(1);
    let urgent = pool.submit("ana", 1, HOUR, "Urgent = 1; JobPrio = 10");
    pool.advance(10);
    pool.0.apply_job_action(urgent, JobAction::SetPriority(0)).unwrap();
    pool.run_until_idle();
    assert_eq!(pool.count_evictions(), 0);
}

#[test]
fn a_waiting_match_does_not_count_itself_when_it_looks_for_a_free_slot() {
    let mut pool = Fixture::new(&format!("{URGENT_FIRST}; MAXJOBRETIREMENTTIME = 1800"), &[1, 2]);
    let spread = r#"Urgent = 1; JobLabels = "web"; Spread = "web""#;
    for (owner, attributes) in [("ben", ""), ("ana", spread), ("ana", spread)] {
        pool.0.set_max_message_delay(seconds(1) / 10);
        pool.submit(owner, 1, HOUR, attributes);
        pool.advance(MINUTE);
    }
    assert_eq!(pool.0.match_count(), 3);
}
