//! What a machine publishes, measures, and changes about the way in which its jobs start.

use crate::devices::{NVIDIA_SMI, install_script};
use crate::harness::{AWAIT_GO, TestDirectory, assert_contains, wait_until};

#[test]
fn slots_describe_their_machine_and_version() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    assert_eq!(
        directory.run_ok("kuntur status -af:n CondorVersion CondorPlatform").trim(),
        directory.run_ok("condor_version").trim()
    );
    let versions = directory.run_ok("for daemon in '' -schedd; do kuntur status $daemon -af KunturVersion; done");
    assert_eq!(versions, concat!(env!("CARGO_PKG_VERSION"), "\n").repeat(2));
    assert_eq!(directory.run_ok("kuntur status -af UtsnameRelease"), directory.run_ok("uname -r"));
    let has_avx2 = directory.run_ok("grep -qw avx2 /proc/cpuinfo && echo true || echo undefined");
    assert_eq!(directory.run_ok("kuntur status -af has_avx2"), has_avx2);
    let condition =
        "MyCurrentTime >= DaemonStartTime && DetectedCpus > 0 && TotalVirtualMemory >= DetectedMemory * 1024";
    assert_eq!(directory.run_ok(&format!("kuntur status -af '{condition}'")), "true\n");
}

#[test]
fn periodic_expressions_see_the_disk_cpu_and_gpu_use_of_a_running_job() {
    let directory = TestDirectory::new();
    let usage = "case $1 in *utilization.gpu*) printf '%s\\n' 'GPU-aaaaaaaa-1, 25, 700' 'GPU-bbbbbbbb-2, 99, 9000'; exit;; esac";
    install_script(&directory, "bin/nvidia-smi", &format!("{usage}{NVIDIA_SMI}"));
    directory.configure("MACHINE_RESOURCE_GPUs = GPU-aaaaaaaa");
    let _pool = directory.start_pool();
    let work = "head -c 3000000 /dev/urandom > $TMPDIR/data; for n in $(seq 50000); do :; done";
    let condition = "DiskUsage > 2900 && RemoteUserCpu + RemoteSysCpu > 0 && GPUsMemoryUsage > 0";
    let lines = format!("request_gpus = 1\nperiodic_hold = JobStatus == 2 && {condition}\nqueue");
    directory.write_submit_file(&format!("{work}; {AWAIT_GO}"), &lines);
    directory.run_ok("kuntur submit job.sub");
    let attributes = "JobStatus GPUsAverageUsage GPUsMemoryUsage 'CpusUsage > 0' \
        'DiskUsage_RAW == DiskUsage && ImageSize_RAW > 0 && ResidentSetSize_RAW > 0'";
    directory.wait_until(&format!("kuntur q -af {attributes}"), "5 0.25 700 true true\n");
}

#[test]
fn disk_usage_includes_the_files_that_a_job_writes_last() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let lines = "should_transfer_files = YES\ntransfer_input_files = job.sh\nqueue";
    directory.write_submit_file("sleep 1.2; head -c 3000000 /dev/urandom > data", lines);
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur history -af 'DiskUsage > 2900'", "true\n");
}

#[test]
fn jobs_run_through_the_wrapper_with_their_nice_increment() {
    let directory = TestDirectory::new();
    let failure = "[ -e ready ] || { echo 'no licence server' > $_CONDOR_WRAPPER_ERROR_FILE; exit 1; }";
    install_script(&directory, "wrapper", &format!("{failure}\nexport SITE=\"wrapped $#\"; exec \"$@\""));
    let wrapper = directory.path("wrapper").display().to_string();
    directory.configure(&format!("USER_JOB_WRAPPER = {wrapper}\nJOB_RENICE_INCREMENT = MY.ProcId * 40"));
    let _pool = directory.start_pool();
    directory.write_submit_file("echo $SITE $(nice)", "output = out.$(Process)\nqueue 2");
    directory.run_ok("kuntur submit job.sub");
    let expected_reason = format!("USER_JOB_WRAPPER {wrapper:?} failed: no licence server\n");
    directory.wait_until("kuntur q 1.0 -af LastFailedStartReason", &expected_reason);

    // A wrapper that has been deleted is a fault of the machine too.
    directory.run_ok("mv wrapper moved");
    directory.wait_until("kuntur q 1.0 -af LastFailedStartReason | cut -c -29", "cannot start USER_JOB_WRAPPER\n");
    assert_contains(&directory.run_ok("kuntur reconfig 2>&1"), "is not the absolute path of an executable");

    // A relative path must not find a file in the job's directory.
    directory
        .run_ok("echo 'USER_JOB_WRAPPER = ./wrapper' >> pool.conf; kuntur reconfig; touch ready; mv moved wrapper");
    let expected_reason = "USER_JOB_WRAPPER \"./wrapper\" is not an absolute path\n";
    directory.wait_until("kuntur q 1.0 -af LastFailedStartReason", expected_reason);
    directory.run_ok("sed -i '$d' pool.conf; kuntur reconfig");
    directory.wait_until("kuntur history -af ExitCode NumHolds", "0 0\n0 0\n");
    assert_eq!(directory.run_ok("cat out.0 out.1"), format!("wrapped 3 {}wrapped 3 19\n", directory.run_ok("nice")));
}

#[test]
fn the_negotiator_and_the_startd_round_requests_alike() {
    let directory = TestDirectory::new();
    directory.configure(
        "NUM_CPUS = 4\nRESERVED_MEMORY = 24\nMODIFY_REQUEST_EXPR_REQUESTMEMORY = quantize(RequestMemory, {500})",
    );
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "request_memory = 100\nqueue 3");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur status -af Memory", "0\n500\n500\n");
    directory.wait_until("kuntur q 1.2 -af WaitingCode NumShadowStarts", "busy 0\n");
}

#[test]
fn a_user_suspends_and_continues_a_job() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue");
    directory.run_ok("kuntur submit job.sub");
    wait_until(|| directory.count_live_jobs(), 1);
    assert_eq!(directory.run_ok("condor_suspend 1.0"), "Job 1.0 suspended\n");
    directory.wait_until("cut -d' ' -f3 /proc/$(cat pids)/stat; kuntur status -run -af Activity", "T\nSuspended\n");
    assert_contains(&directory.run_ok("kuntur why 1.0"), "`kuntur continue 1.0` resumes it");
    directory.write("go", "");
    assert_eq!(directory.run_ok("condor_continue 1.0"), "Job 1.0 continued\n");
    directory.wait_until("kuntur history -af ExitCode TotalSuspensions SuspendReason", "0 1 undefined\n");
}

#[test]
fn why_names_the_expression_that_suspended_a_job() {
    let directory = TestDirectory::new();
    directory.configure("STARTD_NAME = node\nWANT_SUSPEND = true\nSUSPEND = TARGET.ProcId == 0\nCONTINUE = false");
    let _pool = directory.start_pool();
    directory.write_submit_file(AWAIT_GO, "queue 2");
    directory.run_ok("kuntur submit job.sub");
    directory.wait_until("kuntur why slot1@node | grep -c '^slot1@node runs 1 job and has suspended 1 job'", "1\n");
    directory.wait_until("kuntur q -af JobStatus", "7\n2\n");
    assert_contains(
        &directory.run_ok("kuntur why 1.0"),
        "SUSPEND became true (TARGET.ProcId == 0), and CONTINUE (false)",
    );
}
