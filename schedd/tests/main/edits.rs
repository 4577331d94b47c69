//! Editing jobs, forced removal, and `$$()` expansion.

use kuntur_protocol::api::{JobAction, JobActionPerSelector, JobActionRequest, JobSelection, JobSelector};
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_protocol::messages::{RunOutcome, StartdToSchedd};

use crate::daemon::TestDaemon;
use crate::fixture::*;

/// Fetches job 1.0 on a dynamic slot that is smaller than the offered slot.
fn fetch_on_dynamic_slot(fixture: &mut Fixture, claim: u64) -> String {
    let StartdToSchedd::Fetch { claim, ticket, slot, .. } = create_fetch(&fixture.create_ticket(claim, "1.0")) else {
        unreachable!()
    };
    let offered = slot.clone().with("Memory", 4096).with("Flavour", "mint");
    fixture.send_from_startd(StartdToSchedd::Fetch { claim, ticket, slot: slot.with("Flavour", "mint"), offered })
}

#[test]
fn a_rejected_edit_names_the_protected_attribute() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""]);
    fixture.fetch_job(1, "1.0");
    for name in [
        "Owner",
        "AcctGroupUser",
        "jobstatus",
        "NumJobStarts",
        "JobUniverse",
        "RequestCpus",
        "AccountingGroup",
        "Iwd",
        "JobPrio",
        "match_exp_Iwd",
    ] {
        let request = JobActionRequest {
            selection: JobSelection::default(),
            action: create_edit(&format!("Note = 1; {name} = \"x\"")),
        };
        let message = match fixture.schedd.apply_action(&create_user("ana"), request, fixture.now) {
            Ok(response) => response.skipped[0].0.clone(),
            Err(error) => error.to_string(),
        };
        assert!(message.to_lowercase().contains(&name.to_lowercase()), "{message}");
    }
    assert_eq!(fixture.apply_action_as(&create_user("ana"), "1.0", create_edit("JobMaterializeLimit = 1")).changed, 0);
    assert_eq!(fixture.apply_action_as(&create_user("ben"), "1.0", create_edit("Note = 1")).changed, 0);
    assert_eq!(fixture.query_queue("Note"), ["undefined"]);
}

#[test]
fn an_edited_job_is_rematched() {
    for change in ["RequestMemory = 256", r#"AccountingGroup = "other""#] {
        let mut fixture = Fixture::new();
        fixture.submit(&[""]);
        fixture.apply_action_as(&Identity { name: "root".into(), role: Role::Admin }, "1.0", create_edit(change));
        assert!(
            parse_ad(change)
                .iter()
                .all(|(name, value)| fixture.requests[&parse_job_id("1.0")].1.get(name) == Some(value))
        );
        assert_eq!(fetch_on_dynamic_slot(&mut fixture, 1), "release", "{change}");
    }
}

#[test]
fn force_remove_overrides_leave_in_queue_and_stops_the_run() {
    let mut fixture = Fixture::new();
    fixture.submit(&["LeaveJobInQueue = true"; 3]);
    fixture.fetch_job(1, "1.0");
    fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0)));
    fixture.fetch_job(2, "1.1");
    assert_eq!(["1.0", "1.1", "1.2"].map(|job| fixture.apply_action(job, REMOVE)), ["", "stop 1.1#1", ""]);
    assert_eq!(fixture.query_queue("JobStatus"), ["3"; 3]);
    assert_eq!(
        ["1.0", "1.1", "1.2"].map(|job| fixture.apply_action(job, JobAction::ForceRemove)),
        ["", "kill 1.1#1", ""]
    );
    fixture.send_from_startd(create_ended(2, create_run_id("1.1", 1), RunOutcome::Signalled(9)));
    assert_eq!((fixture.list_jobs().len(), fixture.read_event_codes()), (0, vec![0, 0, 0, 1, 5, 9, 9]));
}

#[test]
fn match_macros_are_expanded_once_per_run() {
    for (text, expected) in [
        ("$$(Flavour) $$(memory)", Ok("mint 128")),
        ("$$(Absent:a:b)$$(Absent:) $$ $$(DOLLARDOLLAR)(x)", Ok("a:b $$ $$(x)")),
        ("$$([(TARGET.Memory + RequestMemory) / 2]) $$([time()])", Ok("128 1800000000")),
        ("$$(Absent)", Err("Args on slot1_1@node: the slot has no Absent")),
        ("$$([Absent])", Err("$$([Absent]) is undefined")),
        ("$$(Flavour", Err("no closing")),
    ] {
        let mut fixture = Fixture::new();
        fixture.submit(&[&format!("Args = {text:?}")]);
        let response = fetch_on_dynamic_slot(&mut fixture, 1);
        match expected {
            Ok(expected) => {
                fixture.advance_time(5);
                fixture.restart();
                assert_eq!([response, fetch_on_dynamic_slot(&mut fixture, 1)], ["run 1.0#1"; 2]);
                assert_eq!(
                    [&fixture.last_run_ad, &fixture.list_jobs()[0]].map(|job| job.string("Args").unwrap()),
                    [expected, text]
                );
            }
            Err(reason) => {
                assert_eq!((response.as_str(), fixture.claims.len()), ("release", 0));
                assert!(
                    fixture.query_queue("HoldReason")[0].contains(reason),
                    "{:?}",
                    fixture.query_queue("HoldReason")
                );
            }
        }
    }
}

#[test]
fn a_job_ad_cannot_exceed_the_size_limit() {
    let build_large_attribute = |name: &str| format!("{name} = {:?}", "x".repeat(600_000));
    let mut fixture = Fixture::new();
    let message =
        fixture.try_submit(&[&format!("{}; {}", build_large_attribute("A"), build_large_attribute("B"))]).unwrap_err();
    assert!(message.to_string().contains("take more than 1 MiB"), "{message}");
    fixture.submit(&[r#"Arguments = "$$([A])$$([A])""#]);
    fixture.apply_action("2.0", create_edit(&build_large_attribute("A")));
    assert_eq!(
        fixture.apply_action_as(&create_user("ana"), "2.0", create_edit(&build_large_attribute("B"))).changed,
        0
    );
    fixture.fetch_job(1, "2.0");
    fixture.restart();
    assert!(
        fixture.query_queue("HoldReason")[0].contains("with $$() expanded"),
        "{:?}",
        fixture.query_queue("HoldReason")
    );
}

#[tokio::test]
async fn an_action_per_selector_equals_one_request_for_each() {
    use JobSelector::{Cluster, Job, Owner};
    let daemon = TestDaemon::start(Fixture::new()).await;
    for job_count in [3, 4100] {
        let mut submit = daemon.create_submission(&vec![""; job_count]).await;
        submit.clusters[0].ad.remove("UserLog");
        daemon.client.call(&submit).await.unwrap();
    }
    let [job, absent_job] = ["1.1", "1.7"].map(|id| Job(parse_job_id(id)));
    let selectors = vec![job.clone(), absent_job, job, Cluster(2), Cluster(1), Owner("nobody-else".into())];
    let selection = JobSelection { selectors, constraint: Some("ProcId > 0".parse().unwrap()) };
    let responses = daemon.client.call(&JobActionPerSelector(JobActionRequest { selection, action: HOLD })).await;
    let counts = responses.unwrap().into_iter().map(|response| (response.changed, response.skipped.len()));
    assert_eq!(counts.collect::<Vec<_>>(), [(1, 0), (0, 0), (0, 1), (4099, 0), (1, 1), (0, 0)]);
    daemon.stop().await;
}
