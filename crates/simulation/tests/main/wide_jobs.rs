//! Reservations over time: wide jobs among a stream of narrow ones.

use kuntur_model::AccountEdit;
use kuntur_protocol::api::JobAction;
use kuntur_simulation::GlobalJobId;

use crate::fixture::*;

const RESERVATION_WAIT: u64 = 60;
const JOB_SECONDS: u64 = 300;

/// Starts a full pool whose jobs end evenly over time, with more idle jobs than can run during a test.
fn start_saturated_pool(config: &str, machines: &[u32], attributes: &str) -> Fixture {
    let mut pool = Fixture::new(&format!("NEGOTIATOR_POST_JOB_RANK = MY.Cpus; {config}"), machines);
    let cores = machines.iter().sum::<u32>();
    for _ in 0..machines[0] {
        pool.submit("ana", cores / machines[0], JOB_SECONDS, attributes);
        pool.advance(JOB_SECONDS / u64::from(machines[0]));
    }
    pool.submit("ana", 20 * cores, JOB_SECONDS, attributes);
    pool
}

fn get_pending_reason(pool: &Fixture, job: GlobalJobId) -> String {
    pool.0.list_jobs().into_iter().find(|(other, _)| *other == job).unwrap().1.string("WaitingReason").unwrap()
}

#[test]
fn a_wide_job_starts_within_the_reservation_wait_plus_one_run_time() {
    let gang = "JobUniverse = 11; MinHosts = 2; MaxHosts = 2; RequestCpus = 16";
    for (owner, wide) in [("ben", "RequestCpus = 32"), ("ana", "RequestCpus = 32; JobPrio = 1"), ("ben", gang)] {
        let mut pool = start_saturated_pool("", &[32; 11], "");
        pool.submit(owner, 1, HOUR, wide);
        let mut waited = 0;
        while pool.0.running().all(|run| run.cores == 1) {
            assert!(waited <= RESERVATION_WAIT + JOB_SECONDS, "{wide} starves");
            let busy = pool.0.running().count();
            assert!(busy * 10 > 11 * 32 * 9, "only {busy} cores are busy after {waited} s");
            pool.advance(10);
            waited += 10;
        }
        assert!(waited > RESERVATION_WAIT && pool.count_evictions() == 0, "{waited}");
    }
}

#[test]
fn a_wide_job_starves_without_a_reservation() {
    let mut pool = start_saturated_pool("RESERVATION_WAIT = 100000", &[8; 2], "");
    pool.submit("ben", 1, HOUR, "RequestCpus = 8");
    pool.advance(HOUR);
    assert_eq!(pool.count_running("ben"), 0);
}

#[test]
fn a_reservation_counts_as_usage_and_ends_with_its_job() {
    let mut pool = start_saturated_pool("", &[8; 4], "");
    let wide = pool.submit("ben", 1, HOUR, "RequestCpus = 8");
    pool.advance(RESERVATION_WAIT + JOB_SECONDS / 2);
    assert!(get_pending_reason(&pool, wide).contains("has reserved"), "{}", get_pending_reason(&pool, wide));
    assert!(pool.count_running("ana") < 32);
    assert_eq!(pool.get_account_value("ben", "WeightedResourcesUsed"), 8.0);
    pool.0.apply_job_action(wide, JobAction::Remove { reason: None }).unwrap();
    pool.advance(2);
    assert_eq!((pool.count_running("ana"), pool.get_account_value("ben", "WeightedResourcesUsed")), (32, 0.0));
}

#[test]
fn backfill_never_delays_the_wide_job() {
    let limit = |minutes: u64| format!("AllowedExecuteDuration = {}", minutes * MINUTE + 1);
    let mut pool = Fixture::new("RESERVATION_WAIT = 0", &[1; 4]);
    pool.submit("old", 2, 100 * MINUTE, &limit(100));
    pool.advance(1);
    let gang = |size: u32| format!("JobUniverse = 11; MinHosts = {size}; MaxHosts = {size}");
    let wide = pool.submit("ana", 1, HOUR, &gang(4));
    let long = pool.submit("ana", 1, 200 * MINUTE, &format!("{}; {}", gang(2), limit(200)));
    let short = pool.submit("ana", 1, 60 * MINUTE, &format!("{}; {}", gang(2), limit(60)));
    pool.submit("ana", 99, 7 * MINUTE, &limit(7));
    pool.advance(5);
    assert!(pool.list_runs("ana").map(|run| run.job).eq([short, short]));
    assert!(get_pending_reason(&pool, wide).contains("should start by"), "{}", get_pending_reason(&pool, wide));
    pool.advance(100 * MINUTE);
    assert!(pool.0.running().map(|run| run.job).eq([wide; 4]));
    assert_eq!((pool.count_finished("ana"), pool.list_runs("ana").filter(|run| run.job == long).count()), (12, 0));
}

#[test]
fn a_job_that_waits_for_a_device_reserves_only_if_it_lacks_cores_too() {
    let device =
        |cores: u32| format!("RequestCpus = {cores}; RequestFpgas = 1; Requirements = Fpgas >= 1 && Cpus >= {cores}");
    for (cores, others) in [(1, 3), (2, 0)] {
        let mut pool = Fixture::new("MACHINE_RESOURCE_Fpgas = 1", &[4]);
        pool.submit("ben", 1, HOUR, &device(1));
        let next = pool.submit("ben", 1, HOUR, &device(cores));
        pool.submit("ben", 99, JOB_SECONDS, "");
        pool.advance(HOUR - MINUTE);
        assert_eq!(pool.count_running("ben"), 1 + others);
        pool.advance(2 * MINUTE);
        assert!(pool.0.running().any(|run| run.job == next));
    }
}

#[test]
fn a_job_that_needs_much_of_the_pool_reserves_before_later_and_smaller_ones() {
    let mut pool =
        Fixture::new("RESERVATION_WAIT = 10; RESERVATION_MAX_SHARE = 0.7; NEGOTIATOR_POST_JOB_RANK = MY.Cpus", &[4; 3]);
    pool.submit("ana", 3, DAY, "");
    pool.submit("ana", 999, 20, "");
    pool.0.edit_account("ana@pool", AccountEdit::Factor(1e6)).unwrap();
    let mut submit_and_wait = |owner, attributes| {
        pool.advance(1);
        let job = pool.submit(owner, 1, HOUR, attributes);
        pool.advance(MINUTE);
        job
    };
    let pair = "JobUniverse = 11; MinHosts = 2; MaxHosts = 2; RequestCpus = 4";
    let jobs = [
        submit_and_wait("ben", "RequestCpus = 4"),
        submit_and_wait("cho", pair),
        submit_and_wait("dev", "RequestCpus = 4"),
    ];
    let list_reservation_flags = |pool: &Fixture, jobs: &[GlobalJobId]| {
        Vec::from_iter(jobs.iter().map(|job| get_pending_reason(pool, *job).contains("has reserved")))
    };
    assert_eq!(list_reservation_flags(&pool, &jobs), [true, false, false]);
    pool.0.apply_job_action(jobs[0], JobAction::Remove { reason: None }).unwrap();
    pool.advance(MINUTE);
    assert_eq!(list_reservation_flags(&pool, &jobs[1..]), [true, false]);
}
