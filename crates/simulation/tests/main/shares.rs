//! Shares of a full pool, over time.

use kuntur_simulation::{Host, ShutdownMode};

use crate::fixture::*;

#[test]
fn three_equal_users_of_one_slot_get_a_third_each() {
    let mut pool = Fixture::new("", &[1]);
    let users = ["ana", "ben", "cho"];
    for user in &users {
        pool.submit(user, 1600, 10 * MINUTE, "");
    }
    pool.advance(30 * DAY);
    for user in users {
        let share = pool.count_finished(user) as f64 * (10 * MINUTE) as f64 / (30 * DAY) as f64;
        assert!((share * 3.0 - 1.0).abs() < 0.02, "{user} got {share}");
    }
}

#[test]
fn a_backlog_of_short_jobs_yields_its_excess_share_without_evictions() {
    // Both counts exceed what can run during the test. A debug build takes too long to store a million jobs.
    let job_count = if cfg!(debug_assertions) { 50_000 } else { 1_000_000 };
    let mut pool = Fixture::new("PRIORITY_HALFLIFE = 864000", &[4, 4]);
    pool.submit("ana", job_count, 1, "");
    pool.advance(10);
    assert_eq!(pool.count_running("ana"), 8);
    pool.submit("ben", 100, HOUR, "");
    pool.advance(3);
    assert_eq!((pool.count_running("ben"), pool.count_evictions()), (4, 0));
}

#[test]
fn a_restarted_negotiator_enforces_an_exhausted_limit() {
    for shutdown in [ShutdownMode::Graceful, ShutdownMode::Crash] {
        let mut pool = Fixture::new("LICENCE_LIMIT = 2", &[2, 4]);
        pool.submit("ana", 6, 2 * HOUR, r#"ConcurrencyLimits = "licence""#);
        pool.advance(1);
        // The machine that holds the units is partitioned, so it cannot report them to the restarted negotiator.
        assert_eq!(Vec::from_iter(pool.0.running().map(|run| run.startd)), [Host::Startd(0); 2]);
        pool.0.partition(Host::Startd(0), Host::Negotiator, seconds(HOUR));
        pool.0.restart(Host::Negotiator, shutdown, seconds(1)).unwrap();
        pool.advance(HOUR + 10 * MINUTE);
        assert_eq!((pool.0.runs().len(), pool.0.match_count()), (2, 2), "{shutdown:?}");
        pool.run_until_idle();
        assert_eq!(pool.count_finished("ana"), 6);
    }
}

#[test]
fn a_refused_match_backs_off() {
    // Only the startd applies `PREEMPT`.
    let mut pool = Fixture::new("PREEMPT = TARGET.Unwelcome", &[4]);
    pool.submit("ana", 1, 1, "Unwelcome = true");
    pool.advance(MINUTE + 5);
    assert!((2..=8).contains(&pool.0.match_count()), "{} matches", pool.0.match_count());
    let reason = pool.0.list_jobs()[0].1.string("WaitingReason").unwrap();
    assert!(reason.contains("refused"), "{reason}");
    pool.submit("ben", 1, 1, "");
    pool.advance(2);
    assert_eq!((pool.count_finished("ben"), pool.list_runs("ana").count()), (1, 0));
}
