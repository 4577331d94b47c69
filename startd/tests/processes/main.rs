//! Tests with real processes. This executable acts as the test runner, the startd and its starters.

mod owner_policy;
mod pool;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_protocol::messages::{RunOutcome, StartdToNegotiator};
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signal::{kill, killpg};
use owner_policy::*;
use pool::{TestPool, wait_until};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some("starter") => return kuntur_startd::starter_main(),
        Some("startd") => run_startd(),
        _ => run_tests(),
    }
    ExitCode::SUCCESS
}

#[tokio::main(flavor = "current_thread")]
async fn run_startd() {
    let stop = CancellationToken::new();
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    let pool_directory = PoolDir::from_env().unwrap();
    let config = Config::read(&pool_directory.path().with_file_name("config")).unwrap();
    let serving = kuntur_startd::serve(pool_directory, config, stop.clone());
    tokio::spawn(async move { terminate.recv().await.map(|()| stop.cancel()) });
    serving.await.unwrap();
}

#[tokio::main(flavor = "current_thread")]
async fn run_tests() {
    macro_rules! run {
        ($($test:ident),*) => {$(
            tokio::time::timeout(Duration::from_secs(50), $test()).await.expect(stringify!($test));
            println!("test {} ... ok", stringify!($test));
        )*};
    }
    run!(
        a_job_gets_only_the_streams_and_environment_in_its_ad,
        a_job_that_cannot_start_is_held_with_the_cause,
        a_jobs_processes_and_files_are_cleaned_up,
        a_scratch_directory_has_no_state_of_the_previous_job,
        a_job_is_cleaned_up_when_its_starter_is_killed,
        a_job_is_cleaned_up_when_the_startd_is_killed,
        a_restarted_startd_cleans_up_orphaned_jobs,
        a_stopping_startd_evicts_its_jobs,
        a_starter_enforces_the_lease_of_a_frozen_startd,
        cron_output_suspends_and_resumes_every_process_of_a_job,
        memory_usage_sums_all_processes_of_a_job,
        a_cron_job_over_its_timeout_or_output_limit_is_killed_with_its_descendants
    );
}

async fn a_job_gets_only_the_streams_and_environment_in_its_ad() {
    let mut pool = TestPool::start().await;
    fs::write(pool.get_path("in"), "fed\n").unwrap();
    fs::write(pool.get_path("out"), "old text ".repeat(99)).unwrap();
    let script = "cat; echo $A, ${PRIVATE:-unset} $OMP_NUM_THREADS $GOMAXPROCS $CUDA_VISIBLE_DEVICES $_CONDOR_SLOT >&2
                  grep -h -e '^In =' -e '^Cpus =' $_CONDOR_JOB_AD $_CONDOR_MACHINE_AD; ls /proc/self/fd; exit 3";
    let job = pool.build_shell_job(script).with("Environment", "A='a b' GOMAXPROCS=9").with("In", "in");
    pool.send_job(job.with("Out", "out").with("Err", "./out"));
    let (outcome, usage) = pool.wait_for_result().await;
    assert_eq!(outcome, RunOutcome::Exited(3));
    assert!(usage.peak_memory_kib > 0);
    assert_eq!(pool.read_file("out"), "fed\na b, unset 2 9 3 slot1_1\nIn = \"in\"\nCpus = 2\n0\n1\n2\n3\n");

    let large = pool.build_shell_job("grep -c xxx $_CONDOR_JOB_AD").with("Large", "x".repeat(1 << 19));
    assert_eq!(pool.run_job(large).await, RunOutcome::Exited(0), "an ad that is larger than a socket's buffer");

    for signal in [2, 13, 40] {
        assert_eq!(
            pool.run_job(pool.build_shell_job(&format!("kill -{signal} $$"))).await,
            RunOutcome::Signalled(signal)
        );
    }
    pool.run_job(pool.build_job("/bin/grep").with("Args", "SigBlk  /proc/self/status").with("Out", "out")).await;
    assert_eq!(pool.read_file("out"), "SigBlk:\t0000000000000000\n");
}

async fn a_job_that_cannot_start_is_held_with_the_cause() {
    let mut pool = TestPool::start().await;
    fs::write(pool.get_path("crlf"), "#!/bin/sh\r\n").unwrap();
    fs::set_permissions(pool.get_path("crlf"), fs::Permissions::from_mode(0o755)).unwrap();
    let cases = [
        ("Cmd", "absent", 6, 2, "absent\": No such file"),
        ("Cmd", "crlf", 6, 2, "CRLF"),
        ("Cmd", "/", 6, 13, "Permission denied"),
        ("Arguments", "'open", 6, 22, "Arguments"),
        ("Arguments", "a\0b", 6, 22, "nul byte"),
        ("Out", "absent/out", 7, 2, "absent/out"),
        ("Err", ".", 7, 21, "Is a directory"),
        ("In", "absent", 8, 2, "absent"),
        ("Iwd", "/dev/null", 14, 20, "/dev/null"),
        ("Iwd", "relative", 14, 22, "Iwd"),
    ];
    for (attribute, value, expected_code, errno, cause) in cases {
        let outcome = pool.run_job(pool.build_job("/bin/true").with(attribute, value)).await;
        let RunOutcome::Held { code, subcode, reason } = outcome else { panic!("{attribute} = {value}: {outcome:?}") };
        assert!((code, subcode) == (expected_code, errno) && reason.contains(cause), "{code} {subcode} {reason}");
    }
}

async fn a_jobs_processes_and_files_are_cleaned_up() {
    let mut pool = TestPool::start().await;
    let [worker, _] = pool.start_sigterm_ignoring_job("env -i").await;
    pool.stop_job();
    assert!(matches!(pool.wait_for_result().await.0, RunOutcome::Evicted { .. }));
    assert!(!pool.job_has_processes());

    let script = "exec 9>lock; flock 9; setsid sleep 60 & echo $TMPDIR > scratch; echo $PPID > starter
                  mkdir -p $TMPDIR/a/b; ln -s $PWD $TMPDIR/a/link; chmod 0 $TMPDIR/a/b $TMPDIR/a $TMPDIR";
    assert_eq!(pool.run_job(pool.build_shell_job(script)).await, RunOutcome::Exited(0));
    assert!(!pool.job_has_processes());
    wait_until(|| !pool.has_scratch()).await;
    assert_eq!(pool.read_file("starter").trim(), worker.to_string(), "the starter is used again");
}

async fn a_scratch_directory_has_no_state_of_the_previous_job() {
    let mut pool = TestPool::start().await;
    let inspect_script =
        "echo $TMPDIR > scratch; cd $TMPDIR; ls -A; stat -c '%a %h' .job.ad; stat -c %a .; cat .job.ad";
    pool.run_job(pool.build_shell_job(inspect_script).with("Out", "new")).await;
    assert!(pool.read_file("new").starts_with(".job.ad\n.machine.ad\n"));
    let modifications = [
        "true",
        "touch file",
        "mkdir .hidden",
        "chmod 777 .",
        "chmod 400 .job.ad",
        "echo more >> .job.ad",
        "rm .machine.ad",
        "cp .job.ad copy; mv copy .job.ad",
        "ln .job.ad $_CONDOR_JOB_IWD/kept",
        "rm -r $TMPDIR",
    ];
    for modification in modifications {
        let previous_job =
            pool.build_shell_job(&format!("cd $TMPDIR; {modification}")).with("Secret", "long ".repeat(99));
        assert_eq!(pool.run_job(previous_job).await, RunOutcome::Exited(0));
        pool.run_job(pool.build_shell_job(inspect_script).with("Out", "old")).await;
        assert_eq!(pool.read_file("old").replace("\"old\"", "\"new\""), pool.read_file("new"), "after {modification}");
    }
    assert!(pool.read_file("kept").contains("Secret"));
    let execute = Path::new(pool.read_file("scratch").trim()).parent().unwrap().to_owned();
    wait_until(|| fs::read_dir(&execute).unwrap().next().is_none()).await;
}

async fn a_job_is_cleaned_up_when_its_starter_is_killed() {
    for (killed_count, child_environment) in [(1, "env -i"), (2, "")] {
        let mut pool = TestPool::start().await;
        let starter = pool.start_sigterm_ignoring_job(child_environment).await;
        for process in starter[..killed_count].iter().rev() {
            kill(*process, SIGKILL).unwrap();
        }
        assert!(matches!(pool.wait_for_result().await.0, RunOutcome::Evicted { .. }));
        assert!(!pool.job_has_processes() && !pool.has_scratch());
    }
}

async fn a_job_is_cleaned_up_when_the_startd_is_killed() {
    let mut pool = TestPool::start().await;
    pool.start_sigterm_ignoring_job("env -i").await;
    killpg(pool.get_startd_pid(), SIGKILL).unwrap();
    wait_until(|| !pool.job_has_processes() && !pool.has_scratch()).await;
}

async fn a_restarted_startd_cleans_up_orphaned_jobs() {
    let mut pool = TestPool::start().await;
    let [worker, guard] = pool.start_sigterm_ignoring_job("").await;
    // Stop all of them first, so that none observes the death of another.
    for signal in [SIGSTOP, SIGKILL] {
        for process in [worker, guard, pool.get_startd_pid()] {
            kill(process, signal).unwrap();
        }
    }
    pool.restart().await;
    assert!(!pool.job_has_processes() && !pool.has_scratch());
}

async fn a_stopping_startd_evicts_its_jobs() {
    let mut pool = TestPool::start().await;
    pool.start_sigterm_ignoring_job("env -i").await;
    kill(pool.get_startd_pid(), SIGTERM).unwrap();
    assert_eq!(
        pool.wait_for_result().await.0,
        RunOutcome::Evicted { reason: "the startd is stopping".into(), preemption_reason: None }
    );
    assert!(!pool.job_has_processes());
    pool.end_claim();
    pool.negotiator.receive_matching(|message| (message == StartdToNegotiator::Goodbye).then_some(())).await;
    assert!(pool.startd.wait().await.unwrap().success());
}

async fn a_starter_enforces_the_lease_of_a_frozen_startd() {
    let mut pool = TestPool::start().await;
    pool.lease = Duration::from_secs(4);
    let [worker, guard] = pool.start_sigterm_ignoring_job("env -i").await;
    for _ in 0..5 {
        pool.renew_lease().await;
    }
    assert!(pool.job_has_processes(), "a renewed lease lasts beyond its first deadline");
    for process in [pool.get_startd_pid(), worker, guard] {
        kill(process, SIGSTOP).unwrap();
    }
    wait_until(|| !pool.job_has_processes()).await;
    for process in [pool.get_startd_pid(), guard] {
        kill(process, SIGCONT).unwrap();
    }
}
