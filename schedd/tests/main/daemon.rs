//! The whole daemon, over HTTP.

use kuntur_client::{Client, PoolDir};
use kuntur_config::Config;
use kuntur_protocol::Daemon;
use kuntur_protocol::api::{
    HistoryQuery, JobAction, JobActionRequest, JobActionResponse, JobSelection, JobsQuery, NewCluster, SubmitRequest,
    WatchCluster,
};
use kuntur_protocol::credentials::{Identity, Role, Ticket};
use kuntur_protocol::messages::{CLAIMS_LINK, LinkEvent, RunOutcome, ScheddToStartd, StartdToSchedd};
use kuntur_server::link;
use kuntur_server::link::Links;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::fixture::*;

pub struct TestDaemon {
    pub fixture: Fixture,
    pub dir: PoolDir,
    pub client: Client,
    shutdown: CancellationToken,
    task: JoinHandle<anyhow::Result<()>>,
}

impl TestDaemon {
    pub async fn start(fixture: Fixture) -> TestDaemon {
        let dir = PoolDir::new(fixture.directory.path().join("pool")).unwrap();
        let shutdown = CancellationToken::new();
        let config = Config::parse(CONFIG).unwrap();
        let (local_startd, _) = tokio::sync::mpsc::unbounded_channel();
        let task = tokio::spawn(kuntur_schedd::serve(dir.clone(), config, local_startd, shutdown.clone()));
        while dir.read_address(Daemon::Schedd).unwrap().is_none() {
            assert!(!task.is_finished(), "{:?}", task.await);
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
        TestDaemon { client: Client::new(dir.clone()), fixture, dir, shutdown, task }
    }

    pub async fn stop(self) -> Fixture {
        self.shutdown.cancel();
        self.task.await.unwrap().unwrap();
        self.fixture
    }

    pub async fn create_submission(&self, jobs: &[&str]) -> SubmitRequest {
        self.fixture.create_submission(self.client.call(&NewCluster).await.unwrap().cluster, jobs)
    }

    /// Simulates a startd that runs one job.
    async fn run_job(&self, job: &str) {
        let key = self.dir.load_key().unwrap();
        let (notification_sender, mut notifications) = tokio::sync::mpsc::unbounded_channel();
        let token = key.issue_self_token(&Identity { name: "node".into(), role: Role::Machine });
        let contacts = Vec::from_iter(self.dir.get_daemon_address(Daemon::Schedd, &token));
        let forward_notification = move |notification| drop(notification_sender.send(notification));
        let connection_task = tokio::spawn(link::maintain_link(
            "schedd".into(),
            move || contacts.clone(),
            CLAIMS_LINK,
            forward_notification,
        ));
        let submitter = format!("{}@pool", PoolDir::get_owner_identity().name);
        let mut links = Links::default();
        let ticket = Ticket { submitter, expires: i64::MAX, ..self.fixture.create_ticket(1, job) };
        loop {
            let response = match links.handle_notification(notifications.recv().await.unwrap()).unwrap().1 {
                LinkEvent::Opened => StartdToSchedd::Fetch {
                    claim: ticket.claim,
                    ticket: key.sign_ticket(&ticket),
                    slot: parse_ad(SLOT),
                    offered: parse_ad(SLOT),
                },
                LinkEvent::Received(ScheddToStartd::Run { run, job, .. }) => {
                    assert_eq!(format_values(&job, "Cmd"), r#""/bin/true""#);
                    create_ended(1, run, RunOutcome::Exited(3))
                }
                _ => return connection_task.abort(),
            };
            links.send("schedd", response);
        }
    }
}

#[tokio::test]
async fn a_cluster_goes_from_submit_to_history_across_a_restart() {
    let daemon = TestDaemon::start(Fixture::new()).await;
    daemon.client.call(&daemon.create_submission(&["", ""]).await).await.unwrap();
    assert_eq!(daemon.fixture.read_event_codes(), [0, 0]);
    let daemon = TestDaemon::start(daemon.stop().await).await;
    let client = &daemon.client;
    let watch = |last_progress| WatchCluster { cluster: 1, last_progress };
    let before = client.call(&watch(None)).await.unwrap();
    assert_eq!(before.idle, 2);
    daemon.run_job("1.0").await;
    assert_eq!(client.call(&watch(Some(before))).await.unwrap().ended, 1);
    client.call(&JobActionRequest { selection: JobSelection::default(), action: REMOVE }).await.unwrap();
    assert_eq!(daemon.fixture.read_event_codes(), [0, 0, 1, 5, 9]);
    assert_eq!(client.call(&watch(None)).await.unwrap().ended, 2);
    assert!(client.call(&WatchCluster { cluster: 2, last_progress: None }).await.is_err());
    let history = client.collect_ads(&HistoryQuery::default()).await.unwrap();
    assert!(history.iter().map(|job| format_values(job, "JobStatus ExitCode")).eq(["3 undefined", "4 3"]));
    assert_eq!(client.collect_ads(&HistoryQuery { limit: Some(1), ..HistoryQuery::default() }).await.unwrap().len(), 1);
    daemon.stop().await;
}

#[tokio::test]
async fn a_submission_whose_commit_fails_is_rejected_and_rolled_back() {
    let daemon = TestDaemon::start(Fixture::new()).await;
    let path = daemon.dir.path().join("schedd.sqlite");
    let flags = rusqlite::OpenFlags::default();
    let store = rusqlite::Connection::open_with_flags_and_vfs(path, flags, "unix-excl").unwrap();
    let trigger =
        "CREATE TRIGGER fault BEFORE INSERT ON jobs WHEN NEW.proc = 1 BEGIN SELECT RAISE(FAIL, 'disk is full'); END";
    store.execute_batch(trigger).unwrap();
    let error = daemon.client.call(&daemon.create_submission(&["", ""]).await).await.unwrap_err();
    assert!(error.to_string().contains("disk is full"), "{error}");
    assert!(
        daemon.client.collect_ads(&JobsQuery::default()).await.unwrap().is_empty()
            && !daemon.fixture.get_log_path().exists()
    );
    daemon.client.call(&daemon.create_submission(&[""]).await).await.unwrap();
    assert_eq!(format_values(&daemon.client.collect_ads(&JobsQuery::default()).await.unwrap()[0], "ClusterId"), "2");
    daemon.stop().await;
}

#[tokio::test]
async fn paged_queries_and_batched_actions_visit_each_job_once() {
    const JOBS: usize = 17_000;
    let daemon = TestDaemon::start(Fixture::new()).await;
    let mut submit = daemon.create_submission(&[""; JOBS]).await;
    submit.clusters[0].ad.remove("UserLog");
    daemon.client.call(&submit).await.unwrap();
    let select_where =
        |constraint: &str| JobSelection { selectors: Vec::new(), constraint: Some(constraint.parse().unwrap()) };
    for (constraint, limit, expected) in [("true", None, 0..JOBS), ("ProcId >= 16380", Some(9), 16_380..16_389)] {
        let jobs = daemon.client.collect_ads(&JobsQuery { selection: select_where(constraint), limit }).await.unwrap();
        assert!(jobs.iter().map(|job| job.int("ProcId").unwrap() as usize).eq(expected), "{constraint}");
    }
    let hold = |constraint| JobActionRequest {
        selection: select_where(constraint),
        action: JobAction::Hold { reason: None, subcode: 0 },
    };
    assert_eq!(daemon.client.call(&hold("ProcId % 1000 == 0")).await.unwrap().changed, 17);
    let response = daemon.client.call(&hold("ProcId % 500 == 0")).await.unwrap();
    assert_eq!(
        response,
        JobActionResponse { changed: 17, skipped: vec![("already held".into(), 17)], warnings: vec![] }
    );
    daemon.stop().await;
}
