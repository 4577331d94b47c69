//! Reservations over time: the submitter's timer, units of caps, and reservations that make no progress.

use kuntur_model::AccountEdit;
use kuntur_simulation::{Host, RUN_SECONDS};

use crate::fixture::*;

/// Submits jobs of 100 to 200 seconds, which end at different times.
fn submit_stream(pool: &mut Fixture, owner: &str, attributes: &str) {
    pool.submit(owner, 400, 0, &format!("{RUN_SECONDS} = 100 + ProcId * 37 % 100; {attributes}"));
    pool.advance(1);
}

fn list_reserved_slots(pool: &mut Fixture) -> Vec<String> {
    let slots = pool.0.list_slots().unwrap().into_iter().filter(|slot| slot.holds("ReservedForWideJob"));
    slots.filter_map(|slot| slot.string("Name")).collect()
}

#[test]
fn the_timer_keeps_running_while_the_submitters_jobs_start() {
    let mut pool = Fixture::new("RESERVATION_WAIT = 300", &[4; 4]);
    // Each of these ends, and is replaced by the next, well within RESERVATION_WAIT.
    pool.submit("ben", 99, 50, "RequestCpus = 4");
    pool.0.edit_account("ben@pool", AccountEdit::Ceiling(Some(4.0))).unwrap();
    submit_stream(&mut pool, "ana", "");
    pool.0.edit_account("ben@pool", AccountEdit::Ceiling(None)).unwrap();
    pool.advance(300);
    assert_eq!(pool.count_running("ben"), 1);
    pool.advance(400);
    assert_eq!((pool.count_running("ben"), pool.count_running("ana")), (2, 8));
}

#[test]
fn a_wide_job_reserves_units_of_a_cap_and_no_machine() {
    let cases = [
        ("GROUP_NAMES = lab; GROUP_QUOTA_lab = 8", r#"AccountingGroup = "lab.ana""#, r#"AccountingGroup = "lab.ben""#),
        ("DB_LIMIT = 8", r#"ConcurrencyLimits = "db""#, r#"AccountingGroup = "ben"; ConcurrencyLimits = "db:6""#),
        ("", r#"AccountingGroup = "capped""#, r#"AccountingGroup = "capped"; JobPrio = 1"#),
    ];
    for (config, narrow, wide) in cases {
        let mut pool = Fixture::new(config, &[24]);
        pool.0.edit_account("capped@pool", AccountEdit::Ceiling(Some(8.0))).unwrap();
        submit_stream(&mut pool, "ana", narrow);
        let wide_job = pool.submit("ana", 1, HOUR, &format!("RequestCpus = 6; {wide}"));
        let is_reserving = |pool: &Fixture| {
            let job = pool.0.list_jobs().into_iter().find(|(job, _)| *job == wide_job).unwrap().1;
            job.string("WaitingReason").is_some_and(|reason| reason.contains("has reserved units"))
        };
        while !is_reserving(&pool) {
            assert!(pool.0.time() < seconds(300), "{wide} does not reserve");
            pool.advance(10);
        }
        pool.submit("cho", 4, HOUR, "");
        pool.advance(1);
        assert_eq!((pool.count_running("cho"), list_reserved_slots(&mut pool)), (4, Vec::new()), "{wide}");
        pool.advance(200);
        assert!(pool.0.running().any(|run| run.job == wide_job), "{wide} starves");
    }
}

#[test]
fn a_reservation_that_makes_no_progress_moves() {
    let mut pool = Fixture::new("NEGOTIATOR_INTERVAL = 600", &[4; 2]);
    pool.submit("cho", 1, 10 * DAY, "");
    pool.advance(1);
    let blocked_startd: Host = pool.0.running().next().unwrap().startd;
    submit_stream(&mut pool, "ana", "");
    pool.0.edit_account("ana@pool", AccountEdit::Factor(1e6)).unwrap();
    pool.submit("ben", 1, DAY, "RequestCpus = 4");
    pool.advance(HOUR);
    assert_eq!((pool.count_running("ben"), pool.count_running("ana")), (0, 4), "it first reserves {blocked_startd}");
    pool.advance(20 * MINUTE);
    assert_eq!((pool.count_running("ben"), pool.count_running("ana"), pool.count_running("cho")), (1, 3, 1));
}

#[test]
fn a_reservation_moves_to_the_slot_that_its_submitters_job_frees() {
    let mut pool = Fixture::new("NEGOTIATOR_POST_JOB_RANK = MY.Cpus", &[4; 3]);
    pool.0.edit_account("ben@pool", AccountEdit::Ceiling(Some(4.0))).unwrap();
    pool.submit("ben", 9, 1000, "RequestCpus = 4");
    pool.advance(1);
    // One job on each other machine, so that neither can drain.
    pool.submit("ana", 2, DAY, "");
    submit_stream(&mut pool, "ana", "");
    pool.0.edit_account("ben@pool", AccountEdit::Ceiling(None)).unwrap();
    pool.advance(900);
    assert_eq!((pool.count_running("ben"), pool.count_running("ana"), list_reserved_slots(&mut pool).len()), (1, 5, 1));
    // When ben's job ends, its reservation alone puts it behind ana.
    pool.0.edit_account("ana@pool", AccountEdit::Factor(1000.0)).unwrap();
    pool.0.edit_account("ben@pool", AccountEdit::Factor(3000.0)).unwrap();
    pool.advance(200);
    assert_eq!((pool.count_finished("ben"), pool.count_running("ben"), pool.count_running("ana")), (1, 1, 8));
}

#[test]
fn a_reservation_for_job_order_is_followed_by_a_cooldown() {
    let mut pool = Fixture::new("", &[4; 4]);
    submit_stream(&mut pool, "ana", "");
    pool.submit("ana", 2, DAY, "RequestCpus = 4; JobPrio = 1");
    let mut measure_seconds_until = |reserved_count: usize| {
        let start = pool.0.time();
        while list_reserved_slots(&mut pool).len() != reserved_count {
            assert!(pool.0.time() < seconds(HOUR), "the reserved slot count never becomes {reserved_count}");
            pool.advance(1);
        }
        (pool.0.time() - start).as_secs()
    };
    measure_seconds_until(1);
    let reserved_seconds = measure_seconds_until(0);
    let cooldown_seconds = measure_seconds_until(1);
    measure_seconds_until(0);
    // The next reservation is made when a job next ends, and the measurements are to the second.
    let expected = 2 * reserved_seconds - 3..2 * reserved_seconds + 60;
    assert!(expected.contains(&cooldown_seconds), "{cooldown_seconds} s after a reservation of {reserved_seconds} s");
    assert_eq!(pool.0.running().filter(|run| run.cores == 4).count(), 2);
}

#[test]
fn a_gang_reuses_the_slots_of_the_previous_gang() {
    let mut pool = Fixture::new("RESERVATION_WAIT = 100000", &[4; 4]);
    let gang =
        r#"JobUniverse = 11; MinHosts = 2; MaxHosts = 2; RequestCpus = 4; ParallelShutdownPolicy = "WAIT_FOR_ALL""#;
    pool.0.edit_account("ben@pool", AccountEdit::Ceiling(Some(8.0))).unwrap();
    pool.submit("ben", 5, 100, gang);
    pool.advance(1);
    submit_stream(&mut pool, "ana", "");
    pool.advance(510);
    assert_eq!((pool.count_finished("ben"), pool.count_running("ana")), (10, 16));
}

#[test]
fn a_reservation_of_units_ends_once_its_submitter_is_no_longer_entitled() {
    let mut pool = Fixture::new("GROUP_NAMES = lab; GROUP_QUOTA_lab = 10; NEGOTIATOR_INTERVAL = 60", &[24]);
    pool.submit("ana", 2, 10 * DAY, r#"RequestCpus = 6; AccountingGroup = "lab.ana""#);
    pool.0.edit_account("lab.ana@pool", AccountEdit::Factor(1.0)).unwrap();
    pool.advance(1);
    submit_stream(&mut pool, "ben", r#"AccountingGroup = "lab.ben""#);
    pool.advance(10 * MINUTE);
    assert_eq!((pool.count_running("lab.ana"), pool.count_running("lab.ben")), (1, 0));
    pool.0.edit_account("lab.ana@pool", AccountEdit::Factor(1e6)).unwrap();
    pool.advance(HOUR);
    assert_eq!((pool.count_running("lab.ana"), pool.count_running("lab.ben")), (1, 4));
}
