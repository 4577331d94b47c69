//! `kuntur backup` and `kuntur restore`.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::etcd::Etcd;
use crate::harness::{Process, TestDirectory, assert_contains, find_free_port};

const LIST_FACTORS: &str =
    "kuntur userprio -allusers -constraint 'PriorityFactor < 9' -af PriorityFactor | sort | xargs";
const LIST_TOKENS: &str =
    "kuntur tokens -constraint 'Name =!= undefined' -af Name Invitation Revoked | sort | xargs -d '\\n'";

fn create_manager_directory(knobs: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    let ports = format!("NEGOTIATOR_PORT = {}\nSCHEDD_PORT = {}", find_free_port(), find_free_port());
    directory.run_ok("mkdir pool");
    directory.write("pool/pool.conf", &format!("NETWORK_HOSTNAME = 127.0.0.1\n{ports}\n{knobs}\n"));
    directory
}

fn start_manager(directory: &TestDirectory) -> Process {
    let manager = directory.start("kuntur manager >> manager.log 2>&1");
    directory.wait_until("kuntur status -schedd -af true", "true\n");
    manager
}

/// Creates the backup `copy`. Then revokes ana, redeems ben's invitation, adds cleo and sets a priority factor.
fn back_up_and_change_tokens(directory: &TestDirectory) {
    directory.run_ok("kuntur invite user ana | KUNTUR_DIR=ana kuntur join && kuntur invite user ben > invitation");
    directory.run_ok("kuntur userprio -setfactor before 3 && kuntur backup copy && kuntur userprio -setfactor after 5");
    directory
        .run_ok("KUNTUR_DIR=ben kuntur join < invitation && kuntur invite user cleo | KUNTUR_DIR=cleo kuntur join");
    directory.run_ok("kuntur revoke ana");
    directory.wait_until("grep -c '[0-9]' pool/revoked.json", "1\n");
}

fn assert_tokens_are_current(directory: &TestDirectory) {
    assert_eq!(directory.run_ok(LIST_TOKENS), "ana false true ben false false cleo false false\n");
    directory.run_expecting_failure("KUNTUR_DIR=ana kuntur status");
    directory.run_ok("KUNTUR_DIR=cleo kuntur status");
}

#[test]
fn a_backup_has_subdirectories_and_a_restore_reuses_no_cluster_id() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    directory.write_submit_file("", "hold = true\nqueue");
    directory.run_ok("mkdir -p pool/config.d pool/spool/1.0/state && echo limit > limits.conf && echo step > pool/spool/1.0/state/.tmp");
    directory.run_ok("ln -s ../../limits.conf pool/config.d && ln -s ../../../job.sub pool/spool/1.0/link");
    directory.run_ok("chmod 750 pool/spool/1.0/state && touch -d @1000 pool/spool/1.0/state/.tmp");
    let listing_command = "find pool/spool/1.0 -printf '%p %y %m %l\\n' | sort; stat -c %Y pool/spool/1.0/state/.tmp; cat pool/config.d/*";
    let expected_files = directory.run_ok(listing_command);
    directory.run_ok(
        "kuntur submit job.sub && kuntur backup copy && kuntur submit job.sub && rm -r limits.conf pool/spool/1.0",
    );
    assert!(!directory.path("copy/execute").exists() && directory.path("pool/execute").exists());
    assert_contains(&directory.run_expecting_failure("kuntur backup pool/copy"), "a backup must be outside");
    assert_contains(&directory.run_expecting_failure("kuntur restore copy"), "is already running");
    assert_contains(&directory.run_expecting_failure("kuntur restore bin"), "is not a backup");
    pool.stop(SIGTERM);

    // Either the counter file or the store is enough to recover the last cluster id.
    for (damage, expected_ids) in [("rm pool/last-cluster", "1 3\n"), ("truncate -s 0 pool/schedd.sqlite", "1 4\n")] {
        directory.run_ok(&format!("{damage} && kuntur restore copy"));
        let pool = directory.start_pool();
        assert_eq!(
            directory.run_ok("kuntur submit job.sub > /dev/null && kuntur q -af ClusterId | xargs"),
            expected_ids
        );
        assert_eq!(directory.run_ok(listing_command), expected_files);
        pool.stop(SIGTERM);
    }
    assert_eq!(directory.run_ok("ls pool/replaced-*/schedd.sqlite | wc -l"), "2\n");
}

#[test]
fn a_backup_keeps_a_spooled_file_sparse() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.run_ok("mkdir pool/spool/1.0 && cd pool/spool/1.0 && echo first > state && truncate -s 8M state");
    directory.run_ok("cd pool/spool/1.0 && echo second >> state && truncate -s 32M state");
    directory.run_ok("kuntur backup copy && cmp pool/spool/1.0/state copy/spool/1.0/state");
    let allocated_bytes = directory.path("copy/spool/1.0/state").metadata().unwrap().blocks() * 512;
    assert!(allocated_bytes < 8 << 20, "{allocated_bytes} bytes");
}

#[test]
fn a_backup_of_a_busy_queue_has_each_acknowledged_submission_complete() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    // Each submission takes about 1 MiB, so the write-ahead log is checkpointed every few.
    directory
        .write_submit_file("", &format!("hold = true\nMY.Padding = \"{}$(Process)\"\nqueue 200", "x".repeat(1000)));
    let mut submitter =
        directory.start("sh -c 'for n in $(seq 20); do kuntur submit -terse job.sub >> acknowledged; done; touch end'");
    let mut has_ended = false;
    while !has_ended {
        has_ended = directory.path("end").exists();
        let acknowledged_count = directory.read("acknowledged").lines().count() as i64;
        directory.run_ok("rm -rf copy && kuntur backup copy");
        let store = rusqlite::Connection::open(directory.path("copy/schedd.sqlite")).unwrap();
        let job_count: i64 = store.query_row("SELECT count(*) FROM jobs", [], |row| row.get(0)).unwrap();
        assert!(job_count % 200 == 0 && job_count >= 200 * acknowledged_count, "{job_count} jobs");
    }
    assert_eq!((submitter.wait_for_exit(), directory.read("acknowledged").lines().count()), (Some(0), 20));
}

#[test]
fn a_restore_rolls_accounts_back_and_keeps_tokens_revoked() {
    let directory = create_manager_directory("");
    let manager = start_manager(&directory);
    back_up_and_change_tokens(&directory);
    manager.stop(SIGKILL);
    directory.run_ok("kuntur restore copy");
    let manager = start_manager(&directory);
    assert_eq!(directory.run_ok(LIST_FACTORS), "3.0\n");
    assert_tokens_are_current(&directory);
    assert_contains(&directory.read("pool/audit.log"), "revoke");
    manager.stop(SIGTERM);

    // Without the negotiator's store, the revoked tokens are read from the schedd's revocation list.
    let output = directory.run_ok("rm pool/negotiator.db && kuntur restore copy 2>&1");
    assert_contains(&output, "warning: cannot read the replaced tokens");
    let _manager = start_manager(&directory);
    assert_eq!(directory.run_ok(LIST_TOKENS), "ana false true ben true false\n");
}

#[test]
#[ignore = "needs etcd"]
fn a_backup_and_a_restore_include_etcd() {
    let etcd_directory = TestDirectory::new();
    let etcd = Etcd::start(&etcd_directory);
    let directory = create_manager_directory(&format!("ETCD_ENDPOINTS = {}", etcd.url));
    let manager = start_manager(&directory);
    back_up_and_change_tokens(&directory);
    assert_contains(
        &directory.run_expecting_failure("kuntur backup --config /dev/null other"),
        "ETCD_ENDPOINTS is not set",
    );
    assert_contains(&directory.run_ok("KUNTUR_DIR=standby kuntur restore copy 2>&1"), "in etcd are unchanged");
    assert_eq!(directory.run_ok(LIST_FACTORS), "3.0 5.0\n");
    manager.stop(SIGTERM);

    // When the host's directory is lost, only etcd has the changes made after the backup.
    directory.run_ok("rm -r pool && kuntur restore copy");
    let manager = start_manager(&directory);
    assert_eq!(directory.run_ok(LIST_FACTORS), "3.0\n");
    assert_tokens_are_current(&directory);
    manager.stop(SIGTERM);

    etcd_directory.run_ok("etcdctl del --prefix /kuntur/");
    assert_contains(&directory.run_expecting_failure("kuntur backup other"), "etcd has lost");
    directory.run_ok("kuntur restore copy");
    let _manager = start_manager(&directory);
    assert_eq!(directory.run_ok(LIST_FACTORS), "3.0\n");
    assert_eq!(directory.run_ok(LIST_TOKENS), "ana false true ben true false\n");
}
