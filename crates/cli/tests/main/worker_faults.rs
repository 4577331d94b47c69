//! Workers that are stopped, frozen, or short of disk space, processes or descriptors.

use std::os::unix::net::UnixListener;

use nix::sys::signal::Signal::{SIGCONT, SIGINT, SIGSTOP, SIGTERM};

use crate::harness::{ANA, AWAIT_GO, Process, TestDirectory, assert_contains, wait_until};

const TRANSFER: &str = "should_transfer_files = YES\ntransfer_input_files = job.sh\ntransfer_executable = false";
const COUNT_EXIT_CODES: &str = "kuntur history -af ExitCode NumHolds | sort | uniq -c | xargs";

/// A personal pool's negotiator and schedd, with no startd.
struct Pool {
    _daemons: [Process; 2],
    directory: TestDirectory,
}

impl std::ops::Deref for Pool {
    type Target = TestDirectory;

    fn deref(&self) -> &TestDirectory {
        &self.directory
    }
}

impl Pool {
    fn start(config: &str) -> Pool {
        Pool::start_in(TestDirectory::new(), config)
    }

    fn start_in(directory: TestDirectory, config: &str) -> Pool {
        directory.configure(config);
        let start_daemon = |daemon, probe: &str| {
            let process = directory.start(&format!("kuntur {daemon} --config pool.conf --log-level error"));
            directory.wait_until(&format!("kuntur {probe} > /dev/null && echo up"), "up\n");
            process
        };
        Pool { _daemons: [start_daemon("negotiator", "status"), start_daemon("schedd", "q")], directory }
    }

    /// Runs the shell commands `setup` first. The startd's `EXECUTE` is the directory `name`.
    fn start_startd(&self, name: &str, setup: &str) -> Process {
        let variables = format!("_CONDOR_STARTD_NAME={name} _CONDOR_EXECUTE=$PWD/{name}");
        let startd = self
            .directory
            .start(&format!("sh -c '{setup}\n{variables} exec kuntur startd --config pool.conf --log-level error'"));
        self.wait_until(&format!("kuntur status -af Name | grep -cx slot1@{name}"), "1\n");
        startd
    }

    fn submit(&self, script: &str, lines: &str) {
        self.write_submit_file(&format!("PATH=/usr/bin:/bin; top={}\n{script}", self.path("").display()), lines);
        self.run_ok("kuntur submit job.sub");
    }

    fn wait_until_faulty(&self, startd: &str, cause: &str) {
        self.wait_until(&format!("kuntur status slot1@{startd} -af State HasMachineFault"), "Drained true\n");
        assert_contains(&self.run_ok(&format!("kuntur why slot1@{startd}")), cause);
    }
}

#[test]
fn a_stopping_startd_saves_the_files_of_a_job_that_vacates() {
    let pool = Pool::start("");
    let startd = pool.start_startd("node", "");
    let script = format!(
        "[ -e checkpoint ] && exec cat checkpoint; scratch=$PWD
         trap 'sleep 2.5; echo saved > $scratch/checkpoint; exit' USR1; cd $top; {AWAIT_GO}"
    );
    let lines = "kill_sig = SIGUSR1\nwhen_to_transfer_output = ON_EXIT_OR_EVICT\noutput = out\nqueue";
    pool.submit(&script, &format!("{TRANSFER}\n{lines}"));
    wait_until(|| pool.count_live_jobs(), 1);
    assert_eq!(startd.stop(SIGTERM), Some(0));
    assert_eq!(pool.run_ok("kuntur q -af JobStatus VacateReason"), "1 the startd is stopping\n");
    let _startd = pool.start_startd("node", "");
    pool.wait_until(COUNT_EXIT_CODES, "1 0 0\n");
    assert_eq!(pool.read("out"), "saved\n");
}

#[test]
fn sigint_makes_a_stopping_startd_kill_its_jobs() {
    let pool = Pool::start("");
    let startd = pool.start_startd("node", "");
    pool.submit(&format!("trap 'echo term > signals' TERM; {AWAIT_GO}"), "queue");
    wait_until(|| pool.count_live_jobs(), 1);
    startd.signal(SIGINT);
    wait_until(|| pool.read("signals"), "term\n".into());
    assert_eq!(startd.stop(SIGINT), Some(0));
    assert_eq!((pool.count_live_jobs(), pool.run_ok("kuntur q -af JobStatus")), (0, "1\n".into()));
}

#[test]
fn a_drain_and_its_cancellation_survive_a_restart() {
    let pool = Pool::start("");
    let mut startd = pool.start_startd("node", "");
    for (options, expected) in [("-reason repairs", "Drained repairs\n"), ("-cancel", "Unclaimed undefined\n")] {
        pool.run_ok(&format!("kuntur drain {options} node"));
        assert_eq!(startd.stop(SIGTERM), Some(0));
        pool.wait_until("kuntur status -af Name", "");
        startd = pool.start_startd("node", "");
        assert_eq!(pool.run_ok("kuntur status -af State DrainReason"), expected);
    }
}

#[test]
fn jobs_that_were_matched_to_a_frozen_startd_run_elsewhere() {
    let pool = Pool::start("MATCH_TIMEOUT = 3600");
    let [frozen, _idle] = ["frozen", "idle"].map(|name| pool.start_startd(name, "export _CONDOR_NUM_CPUS=3"));
    frozen.signal(SIGSTOP);
    let rank = "rank = regexp(\"frozen\", Name)";
    pool.submit("", &format!("{rank}\nqueue"));
    pool.submit("", &format!("{rank}\nuniverse = parallel\nmachine_count = 2\nqueue"));
    pool.wait_until(COUNT_EXIT_CODES, "2 0 0\n");
    assert_eq!(pool.run_ok("kuntur status slot1@frozen -af State"), "Absent\n");

    frozen.signal(SIGCONT);
    pool.wait_until("kuntur status slot1@frozen -af State Cpus", "Unclaimed 3\n");
    pool.submit("", &format!("{rank}\nqueue"));
    pool.wait_until("kuntur history 3 -af LastRemoteHost", "slot1_1@frozen\n");
}

#[test]
fn jobs_get_the_descriptor_limit_that_the_startd_had_before_it_raised_its_own() {
    let pool = Pool::start("");
    let _startd = pool.start_startd("node", "ulimit -Sn 100; ulimit -Hn 900; echo $$ > startd_pid");
    pool.submit("ulimit -Sn; ulimit -Hn", "output = out\nqueue");
    pool.wait_until(COUNT_EXIT_CODES, "1 0 0\n");
    assert_eq!(pool.read("out"), "100\n900\n");
    assert_eq!(
        pool.run_ok("grep 'open files' /proc/$(cat startd_pid)/limits | xargs"),
        "Max open files 900 900 files\n"
    );
}

#[test]
fn a_startd_that_runs_out_of_descriptors_loses_no_output() {
    let pool = Pool::start("NUM_CPUS = 40\nMEMORY = 10000");
    let _startd = pool.start_startd("node", "ulimit -n 80");
    let script = "for n in $(seq 200); do [ -e $top/go ] && break; sleep 0.3; done; echo $1 > result.$1";
    pool.submit(script, &format!("{TRANSFER}\nqueue 40"));
    pool.wait_until("kuntur q -af LastFailedStartReason | grep -q 'Too many open files' && echo refused", "refused\n");
    pool.write("go", "");
    pool.wait_until(COUNT_EXIT_CODES, "40 0 0\n");
    assert_eq!(pool.run_ok("cat result.* | sort -u | wc -l; kuntur history -af NumJobStarts | uniq"), "40\n1\n");
}

#[test]
fn a_machine_with_an_unusable_execute_directory_takes_no_job_until_it_recovers() {
    let pool = Pool::start("");
    let _startd = pool.start_startd("node", "");
    pool.run_ok("mv node elsewhere");
    pool.submit("", &format!("{TRANSFER}\nqueue 4"));
    pool.wait_until_faulty("node", "machine fault: cannot write in");
    assert_contains(&pool.run_expecting_failure("kuntur doctor"), "disabled by a machine fault");
    pool.run_ok("mv elsewhere node");
    pool.wait_until(COUNT_EXIT_CODES, "4 0 0\n");
}

#[test]
fn a_gang_that_succeeds_after_a_machine_fault_is_not_rerun() {
    let pool = Pool::start("NUM_CPUS = 3");
    let _startd = pool.start_startd("node", "");
    // Node 1 runs until it is signalled.
    let script = format!("cd $top; [ $_CONDOR_PROCNO = 0 ] || {{ echo $$ >> pids; exec sleep 60; }}; {AWAIT_GO}");
    pool.submit(&script, &format!("{TRANSFER}\nuniverse = parallel\nmachine_count = 2\nqueue"));
    wait_until(|| pool.count_live_jobs(), 2);
    // A job that cannot start makes the startd probe.
    pool.run_ok("mv node elsewhere");
    pool.submit("", &format!("{TRANSFER}\nqueue"));
    pool.wait_until_faulty("node", "machine fault: cannot write in");
    pool.run_ok("mv elsewhere node; touch go");
    pool.wait_until("kuntur history 1 -af ExitCode NumVacates", "0 0\n");
}

#[test]
fn empty_files_count_against_a_jobs_disk_limit() {
    let pool = Pool::start("ENFORCE_DISK = true");
    let _startd = pool.start_startd("node", "");
    pool.submit(&format!("(cd $TMPDIR; touch $(seq 600)); {AWAIT_GO}"), "request_disk = 1M\nqueue");
    pool.wait_until("kuntur q -af HoldReasonCode HoldReasonSubCode", "34 104\n");
}

#[test]
#[ignore = "needs root"]
fn a_machine_that_cannot_start_processes_takes_no_job_until_it_can() {
    // Root is exempt from `RLIMIT_NPROC`, so `kuntur` becomes a script that switches to another user.
    let directory = TestDirectory::with_unix_users();
    let become_user = format!("setpriv --reuid {ANA} --regid {ANA} --init-groups");
    directory.write("wrapper", &format!("#!/bin/sh\nexec {become_user} {} \"$@\"", directory.path("binary").display()));
    directory.run_ok(&format!("mv bin/kuntur binary && install wrapper bin/kuntur && chown {ANA} . tmp"));
    let pool = Pool::start_in(directory, "");
    let _startd = pool.start_startd("node", "echo $$ > startd_pid");
    let set_limit = |limit| pool.run_ok(&format!("{become_user} prlimit --pid $(cat startd_pid) --nproc={limit}:"));
    set_limit("1");
    pool.submit("", &format!("{TRANSFER}\nqueue 4"));
    pool.wait_until_faulty("node", "machine fault: cannot start processes");
    set_limit("$(prlimit --nproc --noheadings --output HARD | xargs)");
    pool.wait_until(COUNT_EXIT_CODES, "4 0 0\n");
}

/// An 8 MiB file system at `small`.
struct SmallDisk<'a>(&'a Pool);

impl SmallDisk<'_> {
    fn mount(pool: &Pool) -> SmallDisk<'_> {
        pool.run_ok("mkdir small; mount -t tmpfs -o size=8m none small");
        SmallDisk(pool)
    }
}

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        self.0.run_unchecked("umount -l small");
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_holds_no_job_and_reruns_those_that_failed_because_of_it() {
    let pool = Pool::start("DISK = 1000000\nNUM_CPUS = 3");
    let _disk = SmallDisk::mount(&pool);
    let _small = pool.start_startd("small", "");
    // Job 0 has finished its output, job 1 fails to write it, and job 2 exits with 0 without it. The two write
    // more than the space that job 0 frees.
    let script = format!(
        "[ $1 = 0 ] && echo done > result; (cd $top; {AWAIT_GO})
         [ $1 = 0 ] || head -c 512K /dev/zero > result || {{ rm result; exit $((2 - $1)); }}
         [ $1 = 0 ] || echo done > result"
    );
    let lines =
        format!("{TRANSFER}\ntransfer_output_files = result\ntransfer_output_remaps = \"result = $(Process).out\"");
    pool.submit(&script, &format!("{lines}\nqueue 3"));
    wait_until(|| pool.read("pids").lines().count(), 3);
    pool.run_ok("cat /dev/zero > small/filler; touch go");
    pool.wait_until_faulty("small", "No space left on device");
    pool.wait_until("kuntur q -af JobStatus", "1\n1\n");

    let _healthy = pool.start_startd("healthy", "");
    pool.wait_until("kuntur history -af ProcId ExitCode NumJobStarts NumHolds | sort", "0 0 1 0\n1 0 2 0\n2 0 2 0\n");
    assert_eq!(pool.run_ok("cat 0.out 1.out 2.out"), "done\n".repeat(3));
    pool.run_ok("rm small/filler");
    pool.wait_until("kuntur status slot1@small -af State", "Unclaimed\n");
}

#[test]
#[ignore = "needs root"]
fn a_read_only_disk_holds_no_job() {
    let pool = Pool::start("DISK = 1000000");
    let _disk = SmallDisk::mount(&pool);
    let _small = pool.start_startd("small", "");
    pool.run_ok("mount -o remount,ro small");
    pool.submit("", "queue 4");
    pool.wait_until_faulty("small", "Read-only file system");
    pool.run_ok("mount -o remount,rw small");
    pool.wait_until(COUNT_EXIT_CODES, "4 0 0\n");
}

#[test]
#[ignore = "needs root"]
fn a_job_that_fills_the_disk_beyond_its_request_is_not_rerun() {
    let pool = Pool::start("DISK = 1000000");
    let _disk = SmallDisk::mount(&pool);
    let _small = pool.start_startd("small", "");
    pool.submit("cat /dev/zero > large", &format!("{TRANSFER}\ntransfer_output_files = \"\"\nqueue"));
    pool.wait_until("kuntur history -af ExitCode NumJobStarts", "1 1\n");
    pool.run_ok("head -c 9M /dev/urandom > large");
    pool.submit("", &format!("{TRANSFER}\ntransfer_input_files = large\nqueue"));
    pool.wait_until("kuntur q -af HoldReasonCode HoldReasonSubCode", "34 104\n");
}

#[test]
fn a_unix_socket_fits_in_tmpdir_whatever_the_host_name() {
    let directory = TestDirectory::new();
    directory.configure(&format!("STARTD_NAME = {}.cluster.physics.example.org", "compute-node-".repeat(4)));
    let _pool = directory.start_pool();
    directory.write_submit_file(&format!("echo $TMPDIR > tmpdir; {AWAIT_GO}"), "queue");
    directory.run_ok("kuntur submit job.sub");
    wait_until(|| directory.count_live_jobs(), 1);
    // As long as the path that Python's `multiprocessing` adds.
    UnixListener::bind(format!("{}/pymp-12345678-listener-12345678", directory.read("tmpdir").trim())).unwrap();
    directory.write("go", "");
}

#[test]
fn an_explicit_memory_request_is_enforced_although_it_equals_the_default() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 3");
    let _pool = directory.start_pool();
    let script = format!("dd if=/dev/zero bs=140M count=1 | sh -c '{AWAIT_GO}'");
    directory.write_submit_file(&script, "queue\nhold = true\nqueue\nhold = false\nrequest_memory = 128\nqueue");
    directory.run_ok("kuntur submit job.sub && kuntur qedit 1.1 RequestMemory 128 && kuntur release 1.1");
    directory.wait_until("kuntur q -af JobStatus 'MemoryUsage > 128'", "2 true\n5 true\n5 true\n");
    directory.write("go", "");
    directory.wait_until("kuntur history -af ProcId ExitCode", "0 0\n");
}
