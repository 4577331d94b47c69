//! Concurrency limits of a cluster and of the local universe.

use kuntur_model::StateMachine;
use kuntur_protocol::messages::{LOCAL_STARTD, LinkEvent, RunOutcome, StartdToSchedd};
use kuntur_schedd::Event;

use crate::fixture::*;

fn count_advertised_jobs(fixture: &Fixture) -> u32 {
    fixture.requests.values().map(|(count, _)| count).sum()
}

#[test]
fn materialize_limits_bound_the_advertised_jobs() {
    // The advertised job count initially, after one job starts, after a second is held, and after the first ends.
    for (limit, expected) in [("JobMaterializeLimit = 3", [3, 2, 1, 2]), ("JobMaterializeMaxIdle = 2", [2, 2, 1, 1])] {
        let mut fixture = Fixture::new();
        fixture.submit(&[limit; 6]);
        let steps: [fn(&mut Fixture) -> String; 4] = [
            |fixture| fixture.take_startd_messages(),
            |fixture| fixture.fetch_job(1, "1.0"),
            |fixture| fixture.apply_action("1.1", HOLD),
            |fixture| fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0))),
        ];
        for (step, expected) in steps.into_iter().zip(expected) {
            step(&mut fixture);
            assert_eq!(count_advertised_jobs(&fixture), expected, "{limit}");
            fixture.restart();
            assert_eq!(count_advertised_jobs(&fixture), expected, "{limit}, after a restart");
        }
        assert!(fixture.query_queue("WaitingReason").last().unwrap().contains("max_idle or max_materialize"));
    }
}

#[test]
fn unmaterialized_jobs_skip_policy_and_count_as_held_behind_held_jobs() {
    let mut fixture = Fixture::new();
    fixture.submit(&["JobMaterializeLimit = 1; PeriodicHold = time() - EnteredCurrentStatus > 5"; 3]);
    fixture.advance_time(6);
    assert_eq!(fixture.query_queue("JobStatus"), ["5", "1", "1"]);
    assert_eq!(fixture.schedd.get_progress(1).unwrap().idle, 0);
    fixture.apply_action("1.0", REMOVE);
    assert_eq!(count_advertised_jobs(&fixture), 1);
    fixture.apply_action("1.2", create_edit("JobMaterializeLimit = 2"));
    assert_eq!(count_advertised_jobs(&fixture), 2);
}

#[test]
fn local_jobs_obey_max_local_jobs_and_bypass_the_negotiator() {
    let mut fixture = Fixture::with_config("MAX_LOCAL_JOBS = 1");
    let send_from_local_startd = |fixture: &mut Fixture, message| {
        fixture.schedd.handle(Event::Startd(LOCAL_STARTD.into(), LinkEvent::Received(message)), fixture.now);
        fixture.flush();
        fixture.take_startd_messages()
    };
    fixture.submit(&["JobUniverse = 12"; 2]);
    fixture.advance_time(30);
    assert_eq!(
        fixture.query_queue("NumFailedStarts"),
        ["1", "0"],
        "a match that was never fetched is recorded, and made again"
    );
    let local_match = fixture.local_matches.pop().unwrap();
    fixture.local_matches.clear();
    let fetch = StartdToSchedd::Fetch {
        claim: local_match.claim,
        ticket: local_match.ticket,
        slot: parse_ad(SLOT),
        offered: parse_ad(SLOT),
    };
    assert_eq!(send_from_local_startd(&mut fixture, fetch), "run 1.0#1");
    assert!(fixture.local_matches.is_empty() && fixture.requests.is_empty() && fixture.claims.is_empty());
    assert!(fixture.query_queue("WaitingReason")[1].contains("MAX_LOCAL_JOBS"));
    assert_eq!(
        send_from_local_startd(
            &mut fixture,
            create_ended(local_match.claim.0, create_run_id("1.0", 1), RunOutcome::Exited(0))
        ),
        "release"
    );
    assert_eq!(
        fixture.local_matches.iter().map(|local_match| local_match.job_id).collect::<Vec<_>>(),
        [parse_job_id("1.1")]
    );
}
