use std::time::Duration;

use kuntur_model::{ClaimId, PendingReason, StateMachine};
use kuntur_protocol::credentials::{PoolKey, Ticket};
use kuntur_protocol::messages::{LinkEvent, NegotiatorToSchedd, RunOutcome, StartdToSchedd};
use kuntur_schedd::Event;

use crate::fixture::*;

fn finish_job(fixture: &mut Fixture, job: &str) -> String {
    fixture.send_from_startd(create_ended(1, create_run_id(job, 1), RunOutcome::Exited(0)))
}

#[test]
fn only_a_valid_ticket_gets_a_job() {
    let mut fixture = Fixture::new();
    fixture.submit(&["", ""]);
    let valid_ticket = fixture.create_ticket(1, "1.0");
    let build_fetch = |claim, ticket| StartdToSchedd::Fetch {
        claim: ClaimId(claim),
        ticket,
        slot: parse_ad(SLOT),
        offered: parse_ad(SLOT),
    };
    fixture.send_from_negotiator(NegotiatorToSchedd::ClaimGone(ClaimId(4)));
    fixture.send_from_negotiator(NegotiatorToSchedd::Welcome { term: 1, uid_domain: "pool".into() });
    let cases = [
        ("previous leader's term", create_fetch(&Ticket { term: 0, ..fixture.create_ticket(5, "1.0") })),
        ("signed with another key", build_fetch(1, PoolKey::new(&[8; 32]).sign_ticket(&valid_ticket))),
        ("for another claim", build_fetch(2, create_pool_key().sign_ticket(&valid_ticket))),
        ("for another schedd", create_fetch(&Ticket { schedd: "other".into(), ..valid_ticket.clone() })),
        ("for another startd", create_fetch(&Ticket { startd: "other".into(), ..valid_ticket.clone() })),
        ("expired", create_fetch(&Ticket { expires: fixture.now.unix(), ..fixture.create_ticket(3, "1.0") })),
        ("for a closed claim", create_fetch(&fixture.create_ticket(4, "1.0"))),
    ];
    for (description, message) in cases {
        assert_eq!(fixture.send_from_startd(message), "release", "{description}");
    }
    assert_eq!(fixture.send_from_startd(create_fetch(&valid_ticket)), "run 1.0#1");
    assert_eq!(finish_job(&mut fixture, "1.0"), "release");
    fixture.restart();
    assert_eq!(fixture.send_from_startd(create_fetch(&valid_ticket)), "release", "a ticket opens a claim once");
}

#[test]
fn tickets_and_leases_ignore_wall_clock_jumps() {
    let mut fixture = Fixture::new();
    fixture.submit(&["", "", ""]);
    let wall = fixture.now.wall;
    let day = std::time::Duration::from_secs(86_400);
    let first = fixture.create_ticket(1, "1.0");
    let second = fixture.create_ticket(2, "1.1");
    let expired = Ticket { expires: fixture.now.unix(), ..fixture.create_ticket(3, "1.2") };
    assert_eq!(fixture.send_from_startd(create_fetch(&first)), "run 1.0#1");
    fixture.now.wall = wall + day;
    assert_eq!(fixture.send_from_startd(create_fetch(&second)), "run 1.1#1");
    fixture.now.wall = wall - day;
    assert_eq!(fixture.send_from_startd(create_fetch(&expired)), "release");
    assert_eq!(fixture.query_queue("JobStatus"), ["2", "2", "1"]);
}

#[test]
fn another_startd_cannot_end_a_run() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""]);
    fixture.fetch_job(1, "1.0");
    fixture.schedd.handle(
        Event::Startd(
            "other".into(),
            LinkEvent::Received(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0))),
        ),
        fixture.now,
    );
    assert_eq!(fixture.query_queue("JobStatus"), ["2"]);
}

#[test]
fn a_ticket_for_a_held_or_removed_job_gets_an_equivalent_job() {
    for (next, expected) in [("", "run 1.1#1"), ("RequestMemory = 256", "release")] {
        for action in [HOLD, REMOVE] {
            let mut fixture = Fixture::new();
            fixture.submit(&["", next]);
            fixture.apply_action("1.0", action);
            assert_eq!(fixture.fetch_job(1, "1.0"), expected);
        }
    }
}

#[test]
fn a_claim_is_reused_only_for_an_equivalent_job() {
    let cases = [
        ("in order of id", "", "", "run 1.1#1"),
        ("priority first", "", "JobPrio = 1", "run 1.2#1"),
        ("sizes are compared after quantization", "RequestMemory = 100", "", "run 1.1#1"),
        ("a larger job is not skipped", "RequestMemory = 129", "", "release"),
        ("other limits", r#"ConcurrencyLimits = "db""#, "", "release"),
        ("the job's requirements", "Requirements = TARGET.Cpus > 1", "", "release"),
        ("the slot's requirements", "Banned = true", "", "release"),
        ("a lower machine rank", "Liked = -1", "", "release"),
        ("a higher machine rank", "Liked = 1", "", "run 1.1#1"),
        ("another submitter's job is ignored", r#"AccountingGroup = "lab""#, "", "run 1.2#1"),
    ];
    for (description, second, third, expected) in cases {
        let mut fixture = Fixture::new();
        fixture.submit(&["", second, third]);
        fixture.fetch_job(1, "1.0");
        fixture.restart();
        fixture.send_cycle_result(&[]);
        assert_eq!(finish_job(&mut fixture, "1.0"), expected, "{description}");
        fixture.reconnect(&[1]);
        assert_eq!(finish_job(&mut fixture, "1.0"), expected, "{description}, repeated");
    }
}

#[test]
fn reuse_skips_only_unschedulable_jobs() {
    for (reason, expected) in [(PendingReason::NoSlotMatches, "run 1.2#1"), (PendingReason::NoCapacity, "release")] {
        let mut fixture = Fixture::new();
        fixture.submit(&["", "RequestMemory = 9999", ""]);
        fixture.fetch_job(1, "1.0");
        fixture.send_cycle_result(&[("1.1", reason)]);
        assert_eq!(finish_job(&mut fixture, "1.0"), expected);
    }
}

#[test]
fn the_permission_to_reuse_expires() {
    let invalidations: [fn(&mut Fixture); 3] =
        [|fixture| fixture.advance_time(60), Fixture::connect_negotiator, Fixture::restart];
    for invalidate in invalidations {
        let mut fixture = Fixture::new();
        fixture.submit(&["", ""]);
        fixture.fetch_job(1, "1.0");
        fixture.send_cycle_result(&[]);
        invalidate(&mut fixture);
        assert_eq!(finish_job(&mut fixture, "1.0"), "release");
    }
}

#[test]
fn only_updates_caused_by_reuse_are_debounced() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""; 4]);
    fixture.fetch_job(1, "1.0");
    assert_eq!(fixture.requests[&parse_job_id("1.3")].0, 3);
    fixture.send_cycle_result(&[]);
    finish_job(&mut fixture, "1.0");
    finish_job(&mut fixture, "1.1");
    assert_eq!(fixture.requests[&parse_job_id("1.3")].0, 3);
    fixture.advance_time(1);
    assert_eq!(fixture.requests[&parse_job_id("1.3")].0, 1);
}

#[test]
fn a_lease_starts_at_the_last_message_or_the_restart() {
    for (job, lease) in [("", 100), ("JobLeaseDuration = 40", 40), ("JobLeaseDuration = 1", 10)] {
        let mut fixture = Fixture::new();
        fixture.submit(&[job]);
        fixture.fetch_job(1, "1.0");
        fixture.advance_time(lease - 1);
        fixture.restart();
        fixture.advance_time(lease - 1);
        assert_eq!(fixture.send_from_startd(StartdToSchedd::Heartbeat(Duration::ZERO)), "alive");
        fixture.advance_time(lease - 1);
        assert_eq!(fixture.query_queue("JobStatus"), ["2"], "{job}");
        fixture.advance_time(1);
        assert_eq!(fixture.query_queue("JobStatus"), ["1"], "{job}");
        assert_eq!(fixture.schedd.next_deadline(), None);
    }
}

#[test]
fn a_response_is_not_sent_on_the_next_connection() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""]);
    fixture.schedd.handle(
        Event::Startd("node".into(), LinkEvent::Received(create_fetch(&fixture.create_ticket(1, "1.0")))),
        fixture.now,
    );
    fixture.schedd.handle(Event::Startd("node".into(), LinkEvent::Opened), fixture.now);
    assert_eq!(fixture.schedd.flush(fixture.now).to_startds, []);
}

#[test]
fn jobs_of_a_dynamic_slot_are_evaluated_against_the_offered_slot() {
    let offered = r#"Name = "slot1@node"; PartitionableSlot = true; Cpus = 4; Memory = 4096; Disk = 4096
        Requirements = Memory >= 256"#;
    let cases = [
        ("Requirements = TARGET.Cpus >= 4", "run 1.1#1"),
        ("Requirements = TARGET.PartitionableSlot", "run 1.1#1"),
        ("Requirements = TARGET.Cpus > 4", "release"),
        ("RequestMemory = 129", "release"),
    ];
    for (second, expected) in cases {
        let mut fixture = Fixture::new();
        fixture.submit(&["Requirements = TARGET.Memory > 1000", second]);
        let ticket = create_pool_key().sign_ticket(&fixture.create_ticket(1, "1.0"));
        let fetch =
            StartdToSchedd::Fetch { claim: ClaimId(1), ticket, slot: parse_ad(SLOT), offered: parse_ad(offered) };
        assert_eq!(fixture.send_from_startd(fetch), "run 1.0#1");
        fixture.restart();
        fixture.send_cycle_result(&[]);
        assert_eq!(finish_job(&mut fixture, "1.0"), expected, "{second}");
    }
}

#[test]
fn claims_of_one_startd_keep_their_own_slot_attributes() {
    let mut fixture = Fixture::new();
    fixture.submit(&[r#"Args = "$$(Color:none)""#; 4]);
    let slots = [(r#"Color = "red""#, "red"), (r#"Color = "blue""#, "blue"), ("", "none"), (r#"Color = "red""#, "red")];
    for (index, (attributes, expected_color)) in (0..).zip(slots) {
        let ticket = fixture.create_ticket(index + 1, &format!("1.{index}"));
        let slot = parse_ad(&format!("{SLOT}; {attributes}"));
        let signed_ticket = create_pool_key().sign_ticket(&ticket);
        let offered = slot.clone();
        fixture.send_from_startd(StartdToSchedd::Fetch { claim: ticket.claim, ticket: signed_ticket, slot, offered });
        assert_eq!(fixture.last_run_ad.string("Args").unwrap(), expected_color);
    }
}
