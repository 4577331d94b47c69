//! Stores that are deleted, truncated or replaced, and the locks that make them safe on a network file system.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::{Process, TestDirectory, assert_contains};

const STORES: [(&str, &str); 2] = [("schedd", "pool/schedd.sqlite"), ("negotiator", "pool/negotiator.db")];
const LIST_FACTORS: &str =
    "kuntur userprio -allusers -constraint 'PriorityFactor < 9' -af PriorityFactor | sort | xargs";

/// The pool has one held job and one account with a factor. It logs to `pool.log`.
fn start_populated_pool(directory: &TestDirectory) -> Process {
    let pool = directory.start("kuntur pool --config pool.conf 2> pool.log");
    directory.wait_until_ready();
    directory.write_submit_file("", "hold = true\nqueue");
    directory.run_ok("kuntur submit job.sub && kuntur userprio -setfactor first 3");
    pool
}

#[test]
fn a_daemon_refuses_a_store_that_lost_data_while_it_was_stopped() {
    let cases = [
        (SIGTERM, "rm STORE*", "the file is missing"),
        (SIGTERM, "truncate -s 0 STORE", "truncated to 0 of"),
        (SIGTERM, "truncate -s 8192 STORE", "malformed"),
        (SIGKILL, "truncate -s 0 STORE", "truncated to 0 of"),
        (SIGKILL, "rm STORE-wal", "its -wal file is lost"),
    ];
    for (signal, damage, expected_cause) in cases {
        let directory = TestDirectory::new();
        start_populated_pool(&directory).stop(signal);
        for (daemon, store) in STORES {
            directory.run_ok(&damage.replace("STORE", store));
            let error = directory.run_expecting_failure(&format!("timeout 30 kuntur {daemon}"));
            assert_contains(&error, store);
            assert_contains(&error, expected_cause);
        }
        assert_contains(&directory.run_expecting_failure("kuntur backup copy"), expected_cause);
    }
}

#[test]
fn an_accepted_loss_starts_an_empty_queue_with_new_cluster_ids() {
    let directory = TestDirectory::new();
    start_populated_pool(&directory).stop(SIGTERM);
    assert_contains(
        &directory.run_expecting_failure("rm pool/schedd.sqlite*; kuntur schedd"),
        "checkpoint-schedd.json",
    );
    directory.run_ok("rm pool/checkpoint-schedd.json");
    let _pool = directory.start_pool();
    assert_eq!(directory.run_ok("kuntur submit job.sub > /dev/null; kuntur q -af ClusterId"), "2\n");
}

#[test]
fn a_cluster_counter_that_a_power_failure_zeroed_is_recovered_from_the_store() {
    let directory = TestDirectory::new();
    start_populated_pool(&directory).stop(SIGKILL);
    directory.write("pool/last-cluster", &"\0".repeat(11));
    let _pool = directory.start_pool();
    assert_eq!(directory.run_ok("kuntur submit job.sub > /dev/null; kuntur q -af ClusterId"), "1\n2\n");
}

#[test]
fn a_store_that_is_deleted_under_its_daemon_is_rewritten() {
    for pattern in ["STORE*", "STORE", "STORE-wal"] {
        let directory = TestDirectory::new();
        let pool = start_populated_pool(&directory);
        for (_, store) in &STORES {
            directory.run_ok(&format!("rm {}", pattern.replace("STORE", store)));
        }
        directory.run_ok("kuntur submit job.sub && kuntur userprio -setfactor second 5");
        pool.stop(SIGKILL);
        assert_eq!(
            directory.read("pool.log").matches("was deleted while the daemon had it open").count(),
            2,
            "{pattern}"
        );
        let _pool = directory.start_pool();
        assert_eq!(directory.run_ok("kuntur q -af ClusterId"), "1\n2\n", "{pattern}");
        assert_eq!(directory.run_ok(LIST_FACTORS), "3.0 5.0\n", "{pattern}");
    }
}

#[test]
fn a_store_that_is_truncated_under_its_daemon_acknowledges_nothing() {
    for suffix in ["", "-wal"] {
        let directory = TestDirectory::new();
        let mut pool = start_populated_pool(&directory);
        directory.run_expecting_failure(&format!(
            "truncate -s 0 pool/negotiator.db{suffix}; kuntur userprio -setfactor b 5"
        ));
        directory.wait_until_logged("pool", &format!("negotiator.db{suffix} was truncated"));
        directory.run_expecting_failure(&format!("truncate -s 0 pool/schedd.sqlite{suffix}; kuntur submit job.sub"));
        assert_eq!(pool.wait_for_exit(), Some(1));
        assert_contains(&directory.read("pool.log"), &format!("schedd.sqlite{suffix} was truncated"));
    }
}

/// SQLite's shared-memory index is what a network file system breaks.
#[test]
fn an_open_store_has_no_shared_memory_file_and_excludes_other_processes() {
    let directory = TestDirectory::new();
    let _pool = start_populated_pool(&directory);
    directory.run_ok("kuntur history && kuntur backup copy");
    assert_eq!(directory.run_ok("find pool -name '*-shm'"), "");
    for (_, store) in STORES {
        let connection = rusqlite::Connection::open(directory.path(store)).unwrap();
        connection.busy_timeout(std::time::Duration::ZERO).unwrap();
        let error = connection.execute_batch("SELECT * FROM sqlite_schema").unwrap_err();
        assert_eq!(error.sqlite_error_code(), Some(rusqlite::ErrorCode::DatabaseBusy), "{store}");
    }
}

#[test]
fn a_client_sends_nothing_to_the_port_of_a_pool_on_another_host() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write("pool/schedd.host", "another-boot-id login2\n");
    assert_contains(&directory.run_expecting_failure("kuntur q"), "runs on the host login2");
}
