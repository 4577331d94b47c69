//! A schedd's limits on running jobs and on its start rate.

use crate::fixture::*;

#[test]
fn users_share_max_jobs_running_and_no_match_is_wasted() {
    let mut pool = Fixture::new("MAX_JOBS_RUNNING = 4", &[16]);
    for owner in ["ana", "ben"] {
        pool.submit(owner, 40, HOUR, "");
        pool.advance(MINUTE);
    }
    assert_eq!([pool.count_running("ana"), pool.count_running("ben")], [4, 0]);
    pool.advance(10 * HOUR);
    let running_counts = ["ana", "ben"].map(|owner| pool.count_running(owner));
    assert!(matches!(running_counts, [1, 3] | [2, 2] | [3, 1]), "{running_counts:?}");
    pool.run_until_idle();
    assert_eq!(pool.count_finished("ana") + pool.count_finished("ben"), 80);
    assert!(pool.0.match_count() <= 80, "{} matches", pool.0.match_count());
}

#[test]
fn a_gang_counts_as_one_job() {
    let mut pool = Fixture::new("MAX_JOBS_RUNNING = 2", &[16]);
    pool.submit("ana", 3, HOUR, "JobUniverse = 11; MinHosts = 3; MaxHosts = 3");
    pool.advance(MINUTE);
    assert_eq!(pool.count_running("ana"), 6);
    pool.run_until_idle();
    assert_eq!(pool.list_runs("ana").count(), 9);
}

#[test]
fn jobs_start_at_the_configured_rate() {
    let mut pool = Fixture::new("JOB_START_COUNT = 2; JOB_START_DELAY = 60", &[16]);
    pool.submit("ana", 5, HOUR, "");
    pool.advance(MINUTE / 2);
    for expected_count in [2, 4, 5] {
        assert_eq!((pool.count_running("ana"), pool.0.match_count()), (expected_count, expected_count));
        pool.advance(MINUTE);
    }
}
