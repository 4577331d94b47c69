//! Large submissions and actions, which the schedd processes in batches.

use kuntur_classad::Ad;
use kuntur_model::StateMachine;
use kuntur_protocol::api::{JobAction, JobActionRequest, JobSelection, JobsQuery, SubmitRequest};
use kuntur_schedd::{SubmissionId, SubmissionPhase};

use crate::daemon::TestDaemon;
use crate::fixture::*;

/// Jobs with this many bytes take 10 to 11 to a batch.
const VALUE_BYTES: usize = 100_000;
const JOB_COUNT: usize = 15;

fn build_large_job(attributes: &str) -> String {
    format!("{attributes}; Large = {:?}", "x".repeat(VALUE_BYTES))
}

/// Begins a submission of two clusters, each with `JOB_COUNT` large jobs.
fn begin_large_submission(fixture: &mut Fixture, attributes: &str) -> SubmissionId {
    let job = build_large_job(attributes);
    let mut clusters = Vec::new();
    for _ in 0..2 {
        let id = fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster;
        clusters.extend(fixture.create_submission(id, &[job.as_str(); JOB_COUNT]).clusters);
    }
    let result = fixture.schedd.begin_submission(&create_user("ana"), SubmitRequest { clusters }, fixture.now);
    fixture.flush();
    result.unwrap().1.expect("it takes several batches")
}

fn advance_submission(fixture: &mut Fixture, id: SubmissionId) -> SubmissionPhase {
    let phase = fixture.schedd.advance_submission(id, fixture.now).unwrap();
    fixture.flush();
    phase
}

#[test]
fn a_restart_after_any_batch_leaves_all_jobs_or_none() {
    use SubmissionPhase::*;
    let phases = [Storing, Storing, Enqueuing, Enqueuing, Enqueuing, Complete];
    for (last_index, last_phase) in phases.iter().enumerate() {
        let mut fixture = Fixture::new();
        let id = begin_large_submission(&mut fixture, "");
        for expected_phase in &phases[..=last_index] {
            assert_eq!(advance_submission(&mut fixture, id), *expected_phase);
        }
        let expected_count = if *last_phase == Storing { 0 } else { 2 * JOB_COUNT };
        for _ in 0..2 {
            fixture.restart();
            assert_eq!(fixture.list_jobs().len(), expected_count, "batch {last_index}");
        }
        let event_codes = if fixture.get_log_path().exists() { fixture.read_event_codes() } else { Vec::new() };
        assert_eq!(event_codes, vec![0; expected_count], "batch {last_index}");
        assert_eq!(fixture.store.get_cluster_size(1).unwrap().is_some(), expected_count > 0);
        assert!(fixture.store.load().unwrap().staged_clusters.is_empty());
    }
}

#[test]
fn counts_and_max_materialize_span_batches() {
    for (limit, expected_runnable_count) in [(3, 3), (13, 13), (99, JOB_COUNT)] {
        let mut fixture = Fixture::new();
        let id = begin_large_submission(&mut fixture, &format!("JobMaterializeLimit = {limit}"));
        while advance_submission(&mut fixture, id) != SubmissionPhase::Complete {}
        let runnable_count: u32 = fixture.requests.values().map(|(count, _)| count).sum();
        assert_eq!(runnable_count as usize, 2 * expected_runnable_count);
        for cluster in [1, 2] {
            let progress = fixture.schedd.get_progress(cluster).unwrap();
            assert_eq!((progress.idle as usize, progress.ended), (JOB_COUNT, 0));
        }
    }
}

#[test]
fn jobs_that_leave_between_batches_count_as_ended() {
    let mut fixture = Fixture::new();
    let id = begin_large_submission(&mut fixture, "");
    while fixture.list_jobs().is_empty() {
        advance_submission(&mut fixture, id);
    }
    let request = JobActionRequest { selection: JobSelection::default(), action: REMOVE };
    let removed_count = fixture.schedd.apply_action(&create_user("ana"), request, fixture.now).unwrap().changed;
    while advance_submission(&mut fixture, id) != SubmissionPhase::Complete {}
    let progress = fixture.schedd.get_progress(1).unwrap();
    assert_eq!([progress.ended, progress.idle].map(|count| count as usize), [removed_count, JOB_COUNT - removed_count]);
}

#[test]
fn staged_jobs_count_once_against_limits_and_quotas() {
    let job = r#"PriorityClass = "high"; AccountingGroup = "red.ana"; RequestCpus = 1"#;
    let quota = "PRIORITY_CLASS_NAMES = high\nPRIORITY_CLASS_high_VALUE = 1\nPRIORITY_CLASS_high_QUOTA_red = 31";
    for (config, expected_error) in [("MAX_JOBS_PER_OWNER = 31", "has 30 jobs"), (quota, "has 30")] {
        let mut fixture = Fixture::with_config(config);
        let id = begin_large_submission(&mut fixture, job);
        let mut phase = SubmissionPhase::Storing;
        while phase != SubmissionPhase::Complete {
            phase = advance_submission(&mut fixture, id);
            let error = fixture.try_submit(&[job; 2]).unwrap_err().to_string();
            assert!(error.contains(expected_error), "{error}");
        }
        fixture.submit(&[job]);
    }
}

#[test]
fn a_batch_writes_to_a_bounded_number_of_event_logs() {
    let mut fixture = Fixture::new();
    let jobs: Vec<_> = (0..1000).map(|index| format!("UserLog = \"{index}.log\"")).collect();
    let cluster = fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster;
    let submit = fixture.create_submission(cluster, &jobs.iter().map(String::as_str).collect::<Vec<_>>());
    let id = fixture.schedd.begin_submission(&create_user("ana"), submit, fixture.now).unwrap().1.unwrap();
    let mut record_counts = Vec::new();
    let mut phase = SubmissionPhase::Storing;
    while phase != SubmissionPhase::Complete {
        phase = fixture.schedd.advance_submission(id, fixture.now).unwrap();
        record_counts.push(fixture.schedd.flush(fixture.now).records.len());
    }
    assert_eq!(record_counts.iter().sum::<usize>(), jobs.len());
    assert!(record_counts.iter().all(|count| *count <= 256), "{record_counts:?}");
}

fn create_large_edit() -> JobActionRequest {
    let attributes = Ad::new().with("Large", "x".repeat(VALUE_BYTES));
    JobActionRequest { selection: JobSelection::default(), action: JobAction::Edit { attributes } }
}

#[test]
fn a_batch_of_an_action_ends_at_its_cost_limit() {
    let mut fixture = Fixture::new();
    fixture.submit(&[""; 10]);
    let caller = create_user("ana");
    let result = fixture.schedd.apply_action_batch(&caller, create_large_edit(), 4 * VALUE_BYTES, fixture.now);
    let (response, remaining_ids) = result.unwrap();
    assert_eq!((response.changed, remaining_ids.len()), (4, 6));
    // Any later action rewrites the large rows.
    let hold = JobActionRequest { selection: JobSelection::default(), action: HOLD };
    let (response, _) = fixture.schedd.apply_action_batch(&caller, hold, 2 * VALUE_BYTES, fixture.now).unwrap();
    assert_eq!(response.changed, 2);
}

#[tokio::test]
async fn a_large_edit_reaches_each_job_once() {
    let daemon = TestDaemon::start(Fixture::new()).await;
    daemon.client.call(&daemon.create_submission(&[""; 50]).await).await.unwrap();
    assert_eq!(daemon.client.call(&create_large_edit()).await.unwrap().changed, 50);
    let jobs = daemon.client.collect_ads(&JobsQuery::default()).await.unwrap();
    assert_eq!(jobs.iter().filter(|job| job.contains("Large")).count(), 50);
    daemon.stop().await;
}
