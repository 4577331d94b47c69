//! Restarts, full disks, clock jumps and backups. `tests/faults/run.py` tests network faults.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use super::fixture::SharedPoolFixture;
use crate::harness::{ANA, assert_contains};

#[test]
#[ignore = "needs root"]
fn a_running_job_survives_manager_restarts() {
    let pool = SharedPoolFixture::new();
    let mut manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    pool.write_submit_file("await go; echo done", "output = out\nqueue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af NumJobStarts", "1\n");
    for signal in [SIGTERM, SIGKILL] {
        manager.stop(signal);
        manager = pool.start_manager();
        pool.wait_until("kuntur status -run -af RemoteUser", &format!("{ANA}@site\n"));
    }
    manager.stop(SIGKILL);
    pool.write("go", "");
    // Reporting the result needs no negotiator.
    let _schedd = pool.start_daemon("pool", "schedd");
    pool.wait_until("kuntur history -af ExitCode NumJobStarts", "0 1\n");
    assert_eq!(pool.read("ana/out"), "done\n");
}

#[test]
#[ignore = "needs root"]
fn a_job_is_requeued_when_its_worker_restarts() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let worker = pool.start_worker("w1", "");
    pool.write_submit_file("await go", "queue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af NumJobStarts", "1\n");
    worker.stop(SIGKILL);
    let _worker = pool.start_daemon("w1", "startd");
    pool.wait_until("kuntur q -allusers -af NumJobStarts", "2\n");
}

/// Unmounts the manager's directory when dropped.
struct SmallDisk<'a>(&'a SharedPoolFixture);

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        self.0.run_unchecked("umount -l pool");
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_rejects_new_jobs_without_corruption() {
    let pool = SharedPoolFixture::new();
    pool.run_ok("mkdir pool; mount -t tmpfs -o size=80m,mode=755 none pool");
    let _disk = SmallDisk(&pool);
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    pool.write_submit_file("await go", "log = log\nqueue 20");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -run -af ProcId", "0\n1\n");

    pool.run_unchecked("head -c 90M /dev/zero > pool/.filler");
    assert_contains(&pool.run_expecting_failure("as ana kuntur submit ../job.sub"), "the schedd's disk is nearly full");
    assert_contains(&pool.run_expecting_failure("kuntur userprio -setfactor someone 5"), "disk is full");
    pool.write("go", "");
    pool.wait_until_logged("pool", "the schedd cannot write its queue to disk");

    pool.run_ok("rm pool/.filler");
    pool.wait_until("kuntur history -af ExitCode NumJobStarts | uniq -c | xargs", "20 0 1\n");
    pool.wait_until("grep -c '^005' ana/log", "20\n");
}

#[test]
#[ignore = "needs root and libfaketime"]
fn a_jump_of_the_wall_clock_breaks_neither_leases_nor_accounts() {
    let pool = SharedPoolFixture::new();
    pool.configure("JOB_DEFAULT_LEASE_DURATION = 30");
    let library = pool.run_ok("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
    let clock = format!(
        "FAKETIME_TIMESTAMP_FILE={} FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1",
        pool.path("clock").display()
    );
    let set_clock = |offset| pool.run_ok(&format!("echo {offset} > clock.new; mv clock.new clock"));
    set_clock("+0");
    // The negotiator's clock moves, and the schedd's and the worker's do not.
    let start = || {
        pool.start(&format!(
            "on pool env LD_PRELOAD={} {clock} kuntur manager -no-schedd >> pool.log 2>&1",
            library.trim()
        ))
    };
    let manager = start();
    pool.wait_until("kuntur tokens > /dev/null && echo up", "up\n");
    let _schedd = pool.start_daemon("pool", "schedd");
    let _worker = pool.start_worker("w1", "");
    pool.wait_until("kuntur status -schedd -af Name", "pool\n");
    pool.write_submit_file("await go", "queue");
    pool.run_ok("as ana kuntur submit ../job.sub; kuntur userprio -setprio someone 100");
    pool.wait_until("kuntur q -allusers -af NumJobStarts", "1\n");

    pool.write_submit_file("", "queue");
    let priority = "kuntur userprio -allusers -constraint 'Name == \"someone@site\"' -af 'round(RealPriority)'";
    for (offset, expected) in [("-30d", "0\n"), ("+30d", "0\n0\n")] {
        set_clock(offset);
        pool.run_ok("as ana kuntur submit ../job.sub");
        pool.wait_until("kuntur history -af ExitCode", expected);
        pool.wait_until(priority, "100\n");
    }
    manager.stop(SIGKILL);
    let _manager = start();
    pool.wait_until(priority, "100\n");
    assert_eq!(pool.run_ok("kuntur q -allusers -af JobStatus NumJobStarts"), "2 1\n");
}

#[test]
#[ignore = "needs root"]
fn a_backup_of_a_running_pool_can_replace_its_directory() {
    let pool = SharedPoolFixture::new();
    let manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    pool.write_submit_file("", "queue 200\nhold = true\nqueue");
    pool.run_ok("kuntur userprio -setfactor someone 7; as ana kuntur submit ../job.sub; kuntur backup copy");
    assert_contains(&pool.run_expecting_failure("kuntur backup copy"), "exists");
    assert_eq!(pool.run_ok("stat -c %a copy"), "700\n");
    manager.stop(SIGKILL);

    pool.run_ok("rm -r pool; mv copy pool");
    let _manager = pool.start_manager();
    pool.run_ok("kuntur release 1.200");
    pool.wait_until("kuntur history -af ExitCode | uniq -c | xargs", "201 0\n");
    assert_eq!(pool.run_ok("kuntur userprio -allusers -constraint 'PriorityFactor == 7' -af Name"), "someone@site\n");
}

#[test]
#[ignore = "needs root"]
fn a_store_with_a_newer_schema_is_rejected_unmodified() {
    let pool = SharedPoolFixture::new();
    pool.start_manager().stop(SIGKILL);
    for (daemon, store) in [("negotiator", "pool/negotiator.db"), ("schedd", "pool/schedd.sqlite")] {
        let newer = rusqlite::Connection::open(pool.path(store)).unwrap();
        newer.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
        newer.pragma_update(None, "user_version", 99).unwrap();
        drop(newer);
        let checksum_command = format!("cksum {store} {store}-wal");
        let before = pool.run_ok(&checksum_command);
        assert_contains(
            &pool.run_expecting_failure(&format!("on pool kuntur {daemon}")),
            "a newer Kuntur wrote it: its schema is version 99",
        );
        assert_eq!(pool.run_ok(&checksum_command), before);
    }
}

#[test]
#[ignore = "needs root"]
fn an_unreachable_schedd_is_reported_and_keeps_no_slot() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    // The kernel rejects a link-local address that names no interface, so nothing is sent.
    pool.add_host("hidden", "NETWORK_HOSTNAME = fe80::1");
    let _schedd = pool.start_daemon("hidden", &pool.invite("schedd"));
    pool.wait_until("kuntur status -schedd -af Name", "hidden\npool\n");
    pool.write_submit_file("", "request_cpus = 2\nqueue");
    pool.run_ok("on hidden as ben kuntur submit ../job.sub");
    pool.wait_until(
        "on hidden kuntur q -allusers -af WaitingReason | grep -c 'w1 cannot reach .*NETWORK_HOSTNAME'",
        "1\n",
    );
    pool.run_ok("as ana kuntur run ../job.sub");
}
