//! How stored records reach their event logs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use kuntur_protocol::api::JobsQuery;
use kuntur_schedd::event_log::Append;
use kuntur_schedd::store::Store;

use crate::daemon::TestDaemon;
use crate::fixture::Fixture;

const HELD: &str = "012 (001.000.000) 2027-01-15 08:00:00 Job was held.\n...\n";
const RELEASED: &str = "013 (001.000.000) 2027-01-15 08:00:00 Job was released.\n...\n";
const FOREIGN: &str = "000 (077.000.000) 2027-01-15 08:00:00 Job submitted from host: <other>\n...\n";

fn open_store(fixture: &Fixture) -> Store {
    fs::create_dir_all(fixture.directory.path().join("pool")).unwrap();
    Store::open(&fixture.directory.path().join("pool/schedd.sqlite")).unwrap()
}

#[tokio::test]
async fn a_restart_completes_the_stored_records_without_duplicates() {
    let all_records = [HELD, RELEASED, HELD].concat();
    let interleaved = [HELD, FOREIGN, RELEASED].concat();
    // The offset of the stored records, the log at the crash, and the expected log.
    let mut cases = vec![
        (0, interleaved.clone(), interleaved + HELD),
        (0, FOREIGN.to_owned(), [FOREIGN, &all_records].concat()),
        (HELD.len(), HELD.to_owned(), [HELD, &all_records].concat()),
    ];
    for length in [0, 1, HELD.len(), HELD.len() + 30, all_records.len() - 1, all_records.len()] {
        cases.push((0, all_records[..length].to_owned(), all_records.clone()));
    }
    for (offset, initial_log, expected_log) in cases {
        let fixture = Fixture::new();
        let appends = [HELD, RELEASED, HELD].map(|text| Append {
            owner: "ana".into(),
            log: fixture.get_log_path(),
            umask: Default::default(),
            offset: offset as u64,
            text: text.into(),
        });
        open_store(&fixture).commit(&[], &appends, &[]).unwrap();
        fs::write(fixture.get_log_path(), &initial_log).unwrap();
        let fixture = TestDaemon::start(fixture).await.stop().await;
        assert_eq!(fs::read_to_string(fixture.get_log_path()).unwrap(), expected_log, "initial log: {initial_log:?}");
        assert_eq!(open_store(&fixture).load_appends().unwrap().len(), 0);
    }
}

#[tokio::test]
async fn a_restart_completes_the_pools_event_log_and_history_files() {
    let fixture = Fixture::new();
    let log = fixture.get_log_path();
    let history_file = fixture.directory.path().join("ads/history.1.0");
    let stored = [
        ("/EVENT_LOG", &log, HELD),
        ("/EVENT_LOG", &log, RELEASED),
        ("/PER_JOB_HISTORY_DIR", &history_file, "A = 1\n"),
    ];
    let appends = stored.map(|(owner, log, text)| Append {
        owner: owner.into(),
        log: log.clone(),
        umask: Default::default(),
        offset: 0,
        text: text.into(),
    });
    open_store(&fixture).commit(&[], &appends, &[]).unwrap();
    fs::write(&log, HELD).unwrap();
    let fixture = TestDaemon::start(fixture).await.stop().await;
    assert_eq!(fs::read_to_string(log).unwrap(), [HELD, RELEASED].concat());
    assert_eq!(fs::read_to_string(history_file).unwrap(), "A = 1\n");
    assert_eq!(open_store(&fixture).load_appends().unwrap().len(), 0);
}

#[tokio::test]
async fn a_write_error_is_reported_on_the_job_and_only_a_full_disk_is_retried() {
    for (log, expected_append_count) in [("/dev/full", 1), ("no/such/directory", 0)] {
        let daemon = TestDaemon::start(Fixture::new()).await;
        let submission = daemon.create_submission(&[&format!("UserLog = {log:?}"), ""]).await;
        daemon.client.call(&submission).await.unwrap();
        let jobs = daemon.client.collect_ads(&JobsQuery::default()).await.unwrap();
        assert!(jobs[0].string("UserLogError").is_some_and(|error| error.contains(log)), "{log}");
        assert_eq!((jobs[1].string("UserLogError"), daemon.fixture.read_event_codes()), (None, vec![0]));
        let fixture = daemon.stop().await;
        assert_eq!(open_store(&fixture).load_appends().unwrap().len(), expected_append_count, "{log}");
    }
}

#[tokio::test]
async fn a_new_log_has_the_submitters_umask() {
    let daemon = TestDaemon::start(Fixture::new()).await;
    for (umask, expected_mode) in [(0o077, 0o600), (0o002, 0o664)] {
        let submission = daemon.create_submission(&[&format!("JobUmask = {umask}")]).await;
        daemon.client.call(&submission).await.unwrap();
        assert_eq!(daemon.fixture.get_log_path().metadata().unwrap().mode() & 0o777, expected_mode);
        fs::remove_file(daemon.fixture.get_log_path()).unwrap();
    }
    daemon.stop().await;
}
