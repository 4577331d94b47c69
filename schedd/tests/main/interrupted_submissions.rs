//! A removal, a disconnection or a shutdown while the daemon processes the batches of a large submission.

use std::time::Duration;

use kuntur_client::{Client, ClientError};
use kuntur_protocol::api::{JobActionRequest, JobSelection, JobSelector, JobsQuery, SubmitResponse};
use kuntur_schedd::SubmissionPhase;
use rusqlite::{Connection, OpenFlags};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::daemon::TestDaemon;
use crate::fixture::*;

/// Jobs that have their own `UserLog` attribute take about 60 to a batch.
const JOB_COUNT: usize = 1000;

/// A daemon whose next commit waits for the write lock that `store` holds.
struct PausedSubmission {
    daemon: TestDaemon,
    store: Connection,
    response: JoinHandle<Result<SubmitResponse, ClientError>>,
}

/// Submits cluster 1, and pauses the daemon in the first half of `phase`. Starts again if the polling misses that.
async fn pause_submission(phase: SubmissionPhase) -> PausedSubmission {
    let progress = match phase {
        SubmissionPhase::Storing => "(SELECT count(*) FROM jobs)",
        _ => "next_proc",
    };
    let sql = format!("SELECT count(*) FROM staged_clusters WHERE {progress} < {}", JOB_COUNT / 2);
    loop {
        let daemon = TestDaemon::start(Fixture::new()).await;
        let path = daemon.dir.path().join("schedd.sqlite");
        let store = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-excl").unwrap();
        store.busy_timeout(Duration::ZERO).unwrap();
        let submit = daemon.create_submission(&[r#"UserLog = "./log""#; JOB_COUNT]).await;
        let client = Client::new(daemon.dir.clone());
        let response = tokio::spawn(async move { client.call(&submit).await });
        while !response.is_finished() {
            if store.execute_batch("BEGIN IMMEDIATE").is_ok() {
                if store.query_row(&sql, [], |row| row.get(0)).unwrap() {
                    return PausedSubmission { daemon, store, response };
                }
                store.execute_batch("ROLLBACK").unwrap();
            }
            sleep(Duration::from_millis(1)).await;
        }
        daemon.stop().await;
    }
}

/// Releases the write lock, after letting the test's other tasks reach the daemon's sockets.
async fn resume_daemon(store: &Connection) {
    sleep(Duration::from_millis(100)).await;
    store.execute_batch("ROLLBACK").unwrap();
}

/// Asserts that `expected_count` jobs are queued, each with one submit event, and stops the daemon.
async fn assert_submitted_count(daemon: TestDaemon, expected_count: usize) {
    assert_eq!(daemon.client.collect_ads(&JobsQuery::default()).await.unwrap().len(), expected_count);
    let fixture = daemon.stop().await;
    let event_codes = if fixture.get_log_path().exists() { fixture.read_event_codes() } else { Vec::new() };
    assert_eq!(event_codes, vec![0; expected_count]);
}

#[tokio::test]
async fn a_removal_includes_the_committed_jobs_that_are_not_enqueued_yet() {
    let PausedSubmission { daemon, store, response } = pause_submission(SubmissionPhase::Enqueuing).await;
    let selection = JobSelection { selectors: vec![JobSelector::Cluster(1)], constraint: None };
    let request = JobActionRequest { selection, action: REMOVE };
    let (removal, ()) = tokio::join!(daemon.client.call(&request), resume_daemon(&store));
    assert_eq!(removal.unwrap().changed, JOB_COUNT);
    response.await.unwrap().unwrap();
    assert_eq!(daemon.client.collect_ads(&JobsQuery::default()).await.unwrap(), []);
    assert_eq!(daemon.stop().await.read_event_codes(), [[0; JOB_COUNT], [9; JOB_COUNT]].concat());
}

/// Ctrl-C in `submit` closes its connection.
#[tokio::test]
async fn a_disconnection_cancels_a_submission_only_before_its_commit() {
    for (phase, expected_count) in [(SubmissionPhase::Storing, 0), (SubmissionPhase::Enqueuing, JOB_COUNT)] {
        let PausedSubmission { daemon, store, response } = pause_submission(phase).await;
        response.abort();
        resume_daemon(&store).await;
        let count_rows = |table| store.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0));
        while count_rows("staged_clusters") != Ok(0) {
            sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(count_rows("jobs"), Ok(expected_count as u32), "{phase:?}");
        assert_submitted_count(daemon, expected_count).await;
    }
}

/// SIGTERM cancels the token that `TestDaemon::stop` cancels.
#[tokio::test]
async fn a_shutdown_acknowledges_a_submission_only_if_its_jobs_will_run() {
    for (phase, expected_count) in [(SubmissionPhase::Storing, 0), (SubmissionPhase::Enqueuing, JOB_COUNT)] {
        let PausedSubmission { daemon, store, response } = pause_submission(phase).await;
        let (fixture, ()) = tokio::join!(daemon.stop(), async move { resume_daemon(&store).await });
        assert_eq!(response.await.unwrap().is_ok(), expected_count > 0, "{phase:?}");
        assert_submitted_count(TestDaemon::start(fixture).await, expected_count).await;
    }
}
