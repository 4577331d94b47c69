//! The machine owner's policy with real processes.

use std::fs;

use kuntur_protocol::messages::{RunOutcome, StartdToSchedd};

use crate::pool::{TestPool, wait_until};

fn is_stopped(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

pub async fn cron_output_suspends_and_resumes_every_process_of_a_job() {
    let policy = "use FEATURE : StartdCronPeriodic(desk, 0.1, /bin/cat, $(HERE)/desk)\nSTARTD_CRON_desk_PREFIX = Desk
                  WANT_SUSPEND = true\nSUSPEND = DeskInUse\nCONTINUE = !DeskInUse";
    let mut pool = TestPool::with_policy(policy).await;
    pool.send_job(pool.build_shell_job("(setsid sleep 60 & echo $! $$ > ids); exec sleep 60"));
    wait_until(|| pool.read_file("ids").ends_with('\n')).await;
    let pids = pool.read_file("ids");
    assert_eq!(pids.split_whitespace().count(), 2);
    for in_use in [true, false, true] {
        fs::write(pool.get_path("desk"), format!("InUse = {in_use}\r\n-\r\n")).unwrap();
        let select = |message| {
            if let StartdToSchedd::Suspended { reason, .. } = message { Some(reason.is_some()) } else { None }
        };
        assert_eq!(pool.schedd.receive_matching(select).await, in_use);
        wait_until(|| pids.split_whitespace().all(|pid| is_stopped(pid) == in_use)).await;
    }
    pool.stop_job();
    assert!(matches!(pool.wait_for_result().await.0, RunOutcome::Evicted { .. }));
    assert!(pids.split_whitespace().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
}

pub async fn memory_usage_sums_all_processes_of_a_job() {
    let mut pool = TestPool::with_policy("use POLICY : Hold_If_Memory_Exceeded").await;
    // The slot has 128 MiB, and each `dd` holds 50 while it waits to write them.
    pool.send_job(pool.build_shell_job("for _ in 1 2 3; do dd if=/dev/zero bs=50M count=1 | sleep 60 & done; wait"));
    let (outcome, usage) = pool.wait_for_result().await;
    assert!(matches!(outcome, RunOutcome::Held { code: 34, subcode: 102, .. }), "{outcome:?}");
    assert!(usage.peak_memory_kib > 128 << 10);
}

pub async fn a_cron_job_over_its_timeout_or_output_limit_is_killed_with_its_descendants() {
    for (command, timeout) in [("wait", 2), ("yes", 600)] {
        let pool = TestPool::with_policy(&format!(
            "use FEATURE : StartdCronOneShot(bad, /bin/sh, \"-c 'setsid sleep 600 & echo $! > $(HERE)/id; {command}'\")
             STARTD_CRON_bad_TIMEOUT = {timeout}"
        ))
        .await;
        wait_until(|| pool.read_file("id").ends_with('\n')).await;
        wait_until(|| !fs::exists(format!("/proc/{}", pool.read_file("id").trim())).unwrap()).await;
    }
}
