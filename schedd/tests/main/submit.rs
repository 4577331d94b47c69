use kuntur_protocol::api::{JobAction, JobActionRequest, JobSelection, JobSelector, JobsQuery};
use kuntur_protocol::credentials::{Identity, Role};

use crate::fixture::*;

#[test]
fn the_schedd_overrides_reserved_attributes() {
    let mut fixture = Fixture::new();
    fixture
        .submit(&[r#"owner = "root"; User = "root@pool"; QDate = 0; ProcId = 7; NumJobStarts = 4"#, "JobStatus = 5"]);
    fixture.restart();
    assert_eq!(
        fixture.query_queue("Owner User QDate GlobalJobId ProcId NumJobStarts JobStatus HoldReasonCode"),
        [
            r#""ana" "ana@pool" 1800000000 "schedd#1.0#1800000000" 0 0 1 undefined"#,
            r#""ana" "ana@pool" 1800000000 "schedd#1.1#1800000000" 1 0 5 15"#,
        ]
    );
}

#[test]
fn one_invalid_job_rejects_the_cluster_and_is_named() {
    let mut fixture = Fixture::new();
    for job in ["JobPrio = 2147483648", "JobPrio = 1.5", "Cmd = 3", r#"Cmd = """#, r#"Iwd = "here""#, "JobStatus = 2"] {
        let message = fixture.try_submit(&["", job]).unwrap_err().to_string();
        assert!(message.contains(&format!(".1: {}", job.split(' ').next().unwrap())), "{message}");
    }
    assert!(fixture.try_submit(&[]).is_err());
    assert!(fixture.list_jobs().is_empty() && !fixture.get_log_path().exists());
}

#[test]
fn a_reserved_cluster_id_is_usable_once_by_its_owner() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster, 1);
    for (caller, cluster, accepted) in [("ben", 1, false), ("ana", 2, false), ("ana", 1, true), ("ana", 1, false)] {
        assert_eq!(
            fixture.schedd.submit(&create_user(caller), fixture.create_submission(cluster, &[""]), fixture.now).is_ok(),
            accepted
        );
    }
    fixture.apply_action("1.0", REMOVE);
    fixture.restart();
    assert_eq!(fixture.submit(&[""]), 2);
}

#[test]
fn only_the_latest_released_id_is_reused() {
    for (caller, returned, next) in [("ana", 3, 3), ("ana", 2, 4), ("ana", 1, 4), ("ben", 3, 4)] {
        let mut fixture = Fixture::new();
        fixture.submit(&[""]);
        for _ in 0..2 {
            fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap();
        }
        fixture.schedd.release_cluster_id(&create_user(caller), returned);
        assert_eq!(fixture.submit(&[""]), next, "{caller} returns {returned}");
    }
}

#[test]
fn an_action_reports_its_skip_reasons() {
    let mut fixture = Fixture::new();
    fixture.submit(&["JobPrio = 2147483647"]);
    let admin = Identity { name: "root".into(), role: Role::Admin };
    let cases = [
        (create_user("ben"), REMOVE, Some("owned by another user")),
        (create_user("ana"), RELEASE, Some("not held")),
        (create_user("ana"), JobAction::ShiftPriority(1), Some("outside the range of JobPrio after this change")),
        (admin, HOLD, None),
        (create_user("ana"), HOLD, Some("already held")),
    ];
    for (caller, action, skip_reason) in cases {
        assert_eq!(
            fixture.apply_action_as(&caller, "1.0", action).skipped,
            Vec::from_iter(skip_reason.map(|skip_reason| (skip_reason.to_owned(), 1)))
        );
    }
}

#[test]
fn selectors_return_each_job_once_in_the_queue_and_the_history() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""; 600]);
    fixture.submit(&[""; 2]);
    let all: Vec<String> = fixture.query_queue("ClusterId ProcId");
    let cases = [
        (vec![], &all[..]),
        (
            vec![JobSelector::Owner("ana".into()), JobSelector::Cluster(1), JobSelector::Job(parse_job_id("1.0"))],
            &all[..],
        ),
        (
            vec![
                JobSelector::Cluster(2),
                JobSelector::Job(parse_job_id("1.599")),
                JobSelector::Job(parse_job_id("2.1")),
            ],
            &all[599..],
        ),
        (vec![JobSelector::Owner("ben".into()), JobSelector::Cluster(3)], &[]),
    ];
    let list = |selectors: &[JobSelector], constraint: Option<&str>, limit| {
        let selection =
            JobSelection { selectors: selectors.to_vec(), constraint: constraint.map(|text| text.parse().unwrap()) };
        fixture
            .schedd
            .list_jobs(JobsQuery { selection, limit }, fixture.now)
            .into_ads()
            .map(|job| format_values(&job, "ClusterId ProcId"))
            .collect::<Vec<_>>()
    };
    for (selectors, jobs) in &cases {
        assert_eq!(list(selectors, None, None), *jobs);
    }
    assert_eq!(list(&[], Some("ProcId > 4"), Some(2)), ["1 5", "1 6"]);
    fixture
        .schedd
        .apply_action(
            &create_user("ana"),
            JobActionRequest { selection: JobSelection::default(), action: REMOVE },
            fixture.now,
        )
        .unwrap();
    fixture.flush();
    for (selectors, jobs) in &cases {
        assert!(fixture.query_history(selectors, "ClusterId ProcId").iter().rev().eq(*jobs), "{selectors:?}");
    }
}

#[test]
fn the_history_keeps_its_last_jobs_and_the_clusters_that_are_needed() {
    let mut fixture = Fixture::new();
    let config = kuntur_config::Config::parse(&format!("{CONFIG}\nMAX_HISTORY_JOBS = 2")).unwrap();
    fixture.schedd.reconfigure(kuntur_protocol::messages::CommandId(1), Ok(config));
    for size in [1, 2, 3] {
        fixture.submit(&vec![""; size]);
    }
    for job in ["1.0", "2.0", "3.0", "3.1", "3.2"] {
        fixture.apply_action(job, REMOVE);
    }
    fixture.restart();
    assert_eq!(fixture.query_history(&[], "ClusterId ProcId"), ["3 2", "3 1"]);
    assert_eq!(fixture.query_queue("ClusterId ProcId"), ["2 1"]);
    let store = rusqlite::Connection::open(fixture.directory.path().join("store")).unwrap();
    assert_eq!(store.query_row("SELECT group_concat(id) FROM clusters", [], |row| row.get(0)), Ok("2,3".to_owned()));
}

#[test]
fn a_constraint_on_ids_or_owners_becomes_selectors() {
    use JobSelector::{Cluster, Job, Owner};
    let cases = [
        ("ClusterId == 3", Some(vec![Cluster(3)])),
        ("ExitCode != 0 && (2 =?= MY.procid && ClusterId == 3)", Some(vec![Job(parse_job_id("3.2"))])),
        ("JobStatus == 4 && (ClusterId == 3 || ClusterId == 5)", Some(vec![Cluster(3), Cluster(5)])),
        (r#"Owner == "ANA""#, Some(vec![Owner("ana".into()), Owner("ANA".into())])),
        ("ClusterId == 3 || ExitCode == 1", None),
        ("!(ClusterId == 3)", None),
        ("ClusterId != 3", None),
        ("ClusterId == 3.0", None),
        ("ProcId == 3", None),
        ("TARGET.ClusterId == 3", None),
    ];
    let owners = ["ana", "ben"].map(String::from);
    for (constraint, expected) in cases {
        assert_eq!(kuntur_schedd::derive_selectors(&constraint.parse().unwrap(), &owners), expected, "{constraint}");
    }
}
