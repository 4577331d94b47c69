//! GPU assignment and memory limits.

use crate::fixture::Fixture;

/// GPU-aa and GPU-cc have 80 GiB, and GPU-bb has 16 GiB.
const MIXED: &str = "use FEATURE : GPUs; RANK = TARGET.R; FOUND = aa:80 bb:16 cc:80";
const ANY: &str = "RequestGPUs = 1";
const LARGE: &str = "RequestGPUs = 1; RequireGPUs = GlobalMemoryMb > 20000";
const TOO_FEW: &str = "too few of the slot's GPUs meet the job's RequireGPUs";

#[test]
fn the_configuration_overrides_the_detected_gpus() {
    #[rustfmt::skip]
    let cases = [
        ("", "3 GPU-bb,GPU-aa,GPU-cc undefined"),
        ("MACHINE_RESOURCE_GPUs = GPU-c, GPU-aa", "2 GPU-aa,GPU-cc 81920"),
        ("MACHINE_RESOURCE_GPUs = 1", "1 GPU-aa 81920"),
        ("MACHINE_RESOURCE_GPUs = 0", "0 undefined undefined"),
        ("MACHINE_RESOURCE_GPUs = 9", "9 undefined undefined"),
        ("MACHINE_RESOURCE_GPUs = CUDA7", "1 CUDA7 undefined"),
        ("NUM_SLOTS = 3", "1 GPU-bb 16384 | 1 GPU-aa 81920 | 1 GPU-cc 81920"),
    ];
    for (config, expected) in cases {
        let fixture = Fixture::new(&format!("{MIXED}; {config}")).unwrap();
        assert_eq!(fixture.format_collector_ads("GPUs AssignedGPUs GPUs_GlobalMemoryMb"), expected, "{config}");
    }
    let duplicate_error = Fixture::new(&format!("{MIXED}; MACHINE_RESOURCE_GPUs = GPU-a, GPU-aa")).err().unwrap();
    assert!(duplicate_error.contains("MACHINE_RESOURCE_GPUs: the GPU `GPU-aa` is listed twice"), "{duplicate_error}");
}

#[test]
fn a_job_gets_the_smallest_matching_gpus() {
    Fixture::with_running_jobs(MIXED, &[LARGE, LARGE, ""]).run_script(&[
        ("show GPUs AssignedGPUs", "1 GPU-bb | 1 GPU-aa | 1 GPU-cc | 0 "),
        (&format!("match 4 slot1: {LARGE}"), &format!("refuse 4: {TOO_FEW}")),
        ("exit 1", "ended 1 exited more"),
        ("release 1", "end 1 served"),
        (&format!("match 5 slot1: {ANY}"), "fetch 5, claim 5 slot1_1@m x1"),
        ("show GPUs AssignedGPUs", "1 GPU-aa | 1 GPU-bb | 1 GPU-cc | 0 "),
    ]);
}

#[test]
fn a_claim_rejects_a_job_that_its_gpus_do_not_match() {
    Fixture::with_running_jobs(MIXED, &[ANY]).run_script(&[
        ("exit 1", "ended 1 exited more"),
        (&format!("run 1 1: {ANY}"), "launch 1 on GPU-bb"),
        ("exit 1", "ended 1 exited more"),
        (&format!("run 1 2: {LARGE}"), "ended 1 refused last"),
    ]);
}

#[test]
fn on_a_static_slot_a_job_gets_only_the_requested_gpus() {
    Fixture::with_running_jobs(&format!("{MIXED}; NUM_SLOTS = 1"), &[ANY]).run_script(&[
        ("exit 1", "ended 1 exited more"),
        (&format!("run 1 1: {LARGE}"), "launch 1 on GPU-aa"),
        ("exit 1", "ended 1 exited more"),
        ("run 1 2", "launch 1"),
    ]);
}

#[test]
fn a_victims_gpu_is_reserved_for_its_preemptor() {
    Fixture::with_running_jobs(MIXED, &[LARGE, LARGE]).run_script(&[
        (&format!("match 3 slot1 waits r2: R = 1; {LARGE}"), "signal 2 15, 2 is leaving, 3 is waiting"),
        (&format!("match 4 slot1 waits: R = 1; {LARGE}"), &format!("refuse 4: {TOO_FEW}")),
        ("exit 2", "ended 2 evicted for machinerank last"),
        ("release 2", "fetch 3, 3 is running, end 2 served"),
        ("show AssignedGPUs", "GPU-bb | GPU-aa | GPU-cc"),
    ]);
}

#[test]
fn the_memory_limit_is_enforced_if_the_job_or_the_policy_enables_it() {
    let held = "ended 1 held 34/102 (the job used 300 MiB of memory, but it requested 200 MiB and its slot has 256 MiB; \
                try request_memory = 512M or more)";
    #[rustfmt::skip]
    let cases = [
        ("", "", "signal 1 9", format!("{held} more")),
        ("ENFORCE_MEMORY = false", "RetryRequestMemory = 512", "signal 1 9", format!("{held} more")),
        ("ENFORCE_MEMORY = false\nuse POLICY : Hold_If_Memory_Exceeded", "", "signal 1 15, 1 is leaving", format!("{held} last")),
        ("ENFORCE_MEMORY = false", "", "", "ended 1 exited more".to_owned()),
        ("JOB_DEFAULT_REQUESTMEMORY = 200", "", "", "ended 1 exited more".to_owned()),
        ("JOB_DEFAULT_REQUESTMEMORY = 200\nENFORCE_MEMORY = true", "", "signal 1 9", format!("{held} more")),
    ];
    for (policy, job, expected_signal, expected_end) in cases {
        let mut fixture = Fixture::with_running_jobs(policy, &[&format!("RequestMemory = 200; {job}")]);
        assert_eq!(fixture.run_step("measured: KiB = 256 * 1024") + &fixture.run_step("until 2"), "");
        assert_eq!(fixture.run_step("measured: KiB = 300 * 1024") + &fixture.run_step("until 4"), expected_signal);
        assert_eq!(fixture.startd.get_measurement_interval().as_secs(), 1);
        assert_eq!(fixture.run_step("exit 1"), expected_end);
    }
}
