//! The negotiator's support for the rebalancer: the disruption budget check on each move, and the marking of reserved
//! slots.

use kuntur_classad::Ad;
use kuntur_protocol::messages::MachineCommand;
use kuntur_simulation::{EXIT_DELAY_SECONDS, Host};

use crate::fixture::*;

#[test]
fn independent_moves_respect_a_shared_disruption_budget() {
    let mut pool = Fixture::new("", &[3]);
    pool.submit(
        "ana",
        3,
        HOUR,
        &format!(r#"DisruptionBudget = "web"; DisruptionMinRunning = 2; {EXIT_DELAY_SECONDS} = 5"#),
    );
    pool.advance(1);
    let to_move_command = |slot: &Ad| {
        let job = slot.string("JobId")?.parse().ok()?;
        let started = slot.int("JobStart")?;
        Some(MachineCommand::Move { slot: slot.string("Name")?, job, started, reason: "a test".into() })
    };
    let commands: Vec<_> = pool.0.list_slots().unwrap().iter().filter_map(to_move_command).collect();
    let is_forwarded = |pool: &mut Fixture, index: usize| {
        pool.0.send_machine_command(Host::Startd(0), commands[index].clone()).is_ok()
    };

    assert!(is_forwarded(&mut pool, 0));
    assert!(!is_forwarded(&mut pool, 1), "the first move is still pending");
    pool.advance(1);
    assert!(!is_forwarded(&mut pool, 1), "the first job is vacating");
    pool.advance(10);
    assert!(is_forwarded(&mut pool, 1));
    pool.run_until_idle();
    assert_eq!((pool.count_evictions(), pool.count_finished("ana")), (2, 3));
}

#[test]
fn a_reserved_slot_is_marked_until_its_job_starts() {
    let mut pool = Fixture::new("RESERVATION_WAIT = 60; NEGOTIATOR_INTERVAL = 20", &[2]);
    let count_reserved_slots = |pool: &mut Fixture| {
        pool.0.list_slots().unwrap().iter().filter(|slot| slot.holds("ReservedForWideJob")).count()
    };
    pool.submit("ana", 1, HOUR, "");
    pool.advance(1);
    pool.submit("ben", 1, HOUR, "RequestCpus = 2");
    pool.submit("ana", 100, 10, "");
    assert_eq!(count_reserved_slots(&mut pool), 0);
    pool.advance(5 * MINUTE);
    assert_eq!(count_reserved_slots(&mut pool), 1);
    pool.advance(HOUR);
    assert_eq!((count_reserved_slots(&mut pool), pool.count_running("ben")), (0, 1));
}
