//! Stopping and restarting workers, and daemons of different versions.

use nix::sys::signal::Signal;

use super::fixture::SharedPoolFixture;
use crate::devices::install_script;

#[test]
#[ignore = "needs root"]
fn a_running_job_survives_the_upgrade_of_its_manager_and_its_worker() {
    let pool = SharedPoolFixture::new();
    let manager = pool.start_manager();
    pool.add_host("w1", "");
    let mut worker = pool.start(&format!("prlimit --nofile=500: on w1 kuntur {} 2> w1.log", pool.invite("machine")));
    pool.write_submit_file("await go; ulimit -n", "output = out.$(Cluster)\nqueue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af JobStatus NumJobStarts", "2 1\n");

    // The new binary is a script that records each start of a startd.
    let script =
        format!("[ $1 = startd ] && echo $$ >> {0}/starts\nexec {0}/old/kuntur \"$@\"", pool.path("").display());
    pool.run_ok("mkdir old && mv bin/kuntur old");
    install_script(&pool, "bin/kuntur", &script);
    assert_eq!(manager.stop(Signal::SIGTERM), Some(0));
    let _manager = pool.start_manager();
    pool.wait_until("kuntur restart -peaceful w1", "Restarting w1\n");
    pool.run_ok("as ana kuntur submit ../job.sub");
    assert_eq!(pool.run_ok("kuntur status -af State Activity"), "Drained Retiring\nClaimed Retiring\n");
    assert_eq!(pool.read("starts"), "");

    pool.run_ok("touch go");
    pool.wait_until("kuntur history -af ExitCode NumJobStarts", "0 1\n0 1\n");
    assert_eq!(pool.run_ok("wc -l < starts; cat ana/out.*"), "1\n500\n500\n");

    assert_eq!(pool.run_ok("on w1 kuntur off -peaceful -daemon STARTD"), "Stopping w1\n");
    assert_eq!(worker.wait_for_exit(), Some(0));
    pool.wait_until("kuntur status -af Name", "");
}

#[test]
#[ignore = "needs root"]
fn a_drain_can_end_with_a_restart_or_an_exit() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let mut worker = pool.start_worker("w1", "");
    pool.run_ok("echo 'NUM_CPUS = 3' >> w1.conf; kuntur drain -restart-on-completion w1");
    pool.wait_until("kuntur status -af Cpus State", "3 Unclaimed\n");
    pool.run_ok("kuntur drain -quick -exit-on-completion w1");
    assert_eq!(worker.wait_for_exit(), Some(0));
}
