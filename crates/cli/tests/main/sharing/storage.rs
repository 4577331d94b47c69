//! File systems that are frozen, lose power or fill up.

use kuntur_server::database::Database;

use super::fixture::SharedPoolFixture;
use crate::harness::{ANA, assert_contains, wait_until};

/// A file system that is mounted on a directory of the fixture until this is dropped.
struct Mount<'a>(&'a SharedPoolFixture, &'a str);

impl Drop for Mount<'_> {
    fn drop(&mut self) {
        self.0.run_unchecked(&format!("mountpoint {0} && {{ fsfreeze --unfreeze {0}; umount -l {0}; }}", self.1));
    }
}

/// Mounts the ext4 file system in the file `image` on `ana/disk`.
fn mount_image(pool: &SharedPoolFixture) -> Mount<'_> {
    pool.run_ok("truncate -s 32M image && mkfs.ext4 -q image && mkdir ana/disk && mount -o loop image ana/disk");
    let mount = Mount(pool, "ana/disk");
    pool.run_ok(&format!("chown {ANA} ana/disk"));
    mount
}

#[test]
#[ignore = "needs root, a loop device and e2fsprogs"]
fn a_frozen_event_log_stops_neither_jobs_nor_other_logs() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    let _mount = mount_image(&pool);
    pool.write_submit_file("await go", "log = $(events)\nqueue 3");
    pool.run_ok("as ana kuntur submit ../job.sub events=disk/events && fsfreeze --freeze ana/disk && touch go");

    pool.run_ok("as ben timeout 60 kuntur run ../job.sub events=events");
    pool.wait_until("timeout 60 kuntur history 1 -af ExitCode", "0\n0\n0\n");
    pool.run_ok("as ana timeout 60 kuntur run ../job.sub events=events");
    pool.wait_until("grep -c ^005 ana/events ben/events", "ana/events:3\nben/events:3\n");
    pool.wait_until_logged("pool", "a write has been blocked for");
    assert_eq!(pool.read("ana/disk/events").matches("Job terminated").count(), 0);

    pool.run_ok("fsfreeze --unfreeze ana/disk");
    pool.wait_until("grep -o '^00[015]' ana/disk/events | sort | uniq -c | xargs", "3 000 3 001 3 005\n");
}

#[test]
#[ignore = "needs root, a loop device and e2fsprogs"]
fn blocked_uploads_do_not_stop_another_users_uploads() {
    // Exceeds the limit on one user's concurrent uploads.
    const JOB_COUNT: usize = 66;
    let pool = SharedPoolFixture::new();
    let _manager = pool.start("sh -c 'echo $$ > manager.pid; exec on pool kuntur manager' > pool.log 2>&1");
    pool.wait_until("kuntur status -schedd -af Name", "pool\n");
    let _worker = pool.start_worker("w1", "NUM_CPUS = 67\nMEMORY = 16384");
    let _mount = mount_image(&pool);
    // A smaller output would travel in the claim's messages instead of an upload.
    pool.write_submit_file("seq 30000", "should_transfer_files = YES\noutput = $(Process).out\nqueue $(count)");
    pool.run_ok("fsfreeze --freeze ana/disk");
    pool.run_ok(&format!("as ana kuntur submit -disable ../job.sub initialdir=disk count={JOB_COUNT}"));
    // Counts the threads that are in uninterruptible sleep.
    pool.wait_until("cat /proc/$(cat manager.pid)/task/*/stat | grep -c -m64 ') D '", "64\n");

    pool.run_ok("as ben timeout 60 kuntur run ../job.sub count=1");
    assert_eq!(pool.read("ben/0.out"), pool.run_ok("seq 30000"));
    pool.run_ok("fsfreeze --unfreeze ana/disk");
    pool.wait_until("kuntur history 1 -af ExitCode | grep -cx 0", &format!("{JOB_COUNT}\n"));
}

#[test]
#[ignore = "needs root, a loop device and e2fsprogs"]
fn a_record_is_on_its_disk_before_the_store_deletes_it() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _mount = mount_image(&pool);
    pool.write_submit_file("", "log = disk/events\nqueue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    let count_stored_records = || {
        pool.run_ok("rm -rf copy && kuntur backup copy");
        let store = rusqlite::Connection::open(pool.path("copy/schedd.sqlite")).unwrap();
        store.query_row("SELECT count(*) FROM appends", [], |row| row.get::<_, i64>(0)).unwrap()
    };
    wait_until(count_stored_records, 0);

    // The image has what a power failure would leave.
    pool.run_ok("cp image crashed-image && mkdir recovered && mount -o loop crashed-image recovered");
    let _recovered_mount = Mount(&pool, "recovered");
    assert_contains(&pool.read("recovered/events"), "Job submitted");
}

#[test]
#[ignore = "needs root"]
fn no_request_takes_the_disk_space_that_the_queue_needs() {
    let pool = SharedPoolFixture::new();
    pool.run_ok("mkdir pool; mount -t tmpfs -o size=90m,mode=755 none pool");
    let _mount = Mount(&pool, "pool");
    let _manager = pool.start_manager();
    let padding = "x".repeat(10_000);
    pool.write_submit_file("", &format!("MY.Padding = \"{padding}$(Process)\"\nqueue $(count)"));
    pool.write("small.sub", "executable = /bin/true\nqueue $(count)");
    pool.run_ok("as ana kuntur submit ../job.sub count=500");

    let requests = [
        "submit ../job.sub count=2000".to_owned(),
        "submit ../small.sub count=30000".to_owned(),
        format!("qedit 1 Extra '\"{}\"'", padding.repeat(10)),
    ];
    for request in requests {
        assert_contains(&pool.run_expecting_failure(&format!("as ana kuntur {request}")), "disk is nearly full");
    }
    pool.run_ok("as ben kuntur submit ../small.sub count=1 && as ana kuntur rm -all");
    assert_eq!(pool.run_ok("kuntur q -allusers -af ProcId"), "0\n");
    assert_eq!(pool.run_ok("find pool -name '*-wal' -size +4096k"), "");
}

#[test]
#[ignore = "needs root"]
fn saved_files_keep_their_owner_through_a_backup_and_a_restore() {
    let pool = SharedPoolFixture::new();
    pool.start_manager().stop(nix::sys::signal::Signal::SIGTERM);
    pool.run_ok(&format!("install -d -m 700 -o {ANA} pool/spool/ana"));
    pool.run_ok(
        "as ana sh -c 'cd ../pool/spool/ana && mkdir 1.0 && echo step > 1.0/state && ln -s ../../pool.key link'",
    );
    let listing_command = "find pool/spool -printf '%p %y %u %m %l\\n' | sort; stat -c %a pool";
    let expected_files = pool.run_ok(listing_command);
    pool.run_ok("kuntur backup copy && rm -r pool && kuntur restore copy");
    assert_eq!(pool.run_ok(listing_command), expected_files);
}

#[test]
#[ignore = "needs root"]
fn a_transaction_that_does_not_fit_twice_is_rolled_back_and_frees_its_space() {
    let pool = SharedPoolFixture::new();
    pool.run_ok("mkdir pool; mount -t tmpfs -o size=40m none pool");
    let _mount = Mount(&pool, "pool");
    let mut database = Database::open(&pool.path("pool/store"), &["CREATE TABLE blobs (data BLOB)"]).unwrap();
    // 50 MiB exceed the disk, and 25 MiB fit only into the write-ahead log.
    for (size_mib, expected_to_fit) in [(50, false), (25, false), (12, true), (1, true)] {
        let result = database.commit(|db| Ok(db.execute("INSERT INTO blobs VALUES (zeroblob(?))", [size_mib << 20])?));
        assert_eq!(result.is_ok(), expected_to_fit, "{size_mib} MiB: {result:?}");
        assert_eq!(pool.run_ok("find pool -name '*-wal' -size +4096k"), "", "{size_mib} MiB");
    }
}
