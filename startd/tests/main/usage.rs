//! The measured usage of a run, in its slot ad, in the owner's policy and in reports to the schedd.

use std::time::Duration;

use crate::fixture::Fixture;

fn start_job(config: &str, attributes: &str) -> Fixture {
    Fixture::with_running_jobs(&format!("NUM_SLOTS = 1; {config}"), &[attributes])
}

#[test]
fn a_slot_shows_the_peaks_and_means_of_its_run() {
    start_job("FOUND = aa:16 bb:80", "RequestGPUs = 1; GlobalJobId = \"s#1.0#7\"").run_script(&[
        ("show GlobalJobId DiskUsage CpusUsage", "s#1.0#7 undefined undefined"),
        ("until 2", ""),
        ("measured: KiB = 3000; UserCpu = 1", "measure gpus"),
        ("disk 900", ""),
        ("disk 40", ""),
        ("gpu aa 1 500", ""),
        ("gpu bb 1 9000", ""),
        ("gpu aa 0.5 200", ""),
        ("measured: KiB = 1000; UserCpu = 1", ""),
        ("until 20", ""),
        ("measured: KiB = 1000; UserCpu = 30", "measure gpus"),
        ("show ImageSize DiskUsage CpusUsage GPUsAverageUsage GPUsMemoryUsage", "3000 900 1.5 0.75 500"),
        ("exit 1", "ended 1 exited more"),
        ("show GlobalJobId DiskUsage CpusUsage GPUsMemoryUsage", "undefined undefined undefined undefined"),
    ]);
}

#[test]
fn the_owners_policy_reads_usage_from_the_job() {
    let conditions = [
        "TARGET.DiskUsage > 800",
        "DiskUsage_RAW > 800",
        "TARGET.ResidentSetSize_RAW > 2000",
        "RemoteUserCpu + RemoteSysCpu > 3",
        "TARGET.CpusUsage > Cpus / 4",
    ];
    for condition in conditions {
        start_job(&format!("PREEMPT = {condition}"), "DiskUsage = 1").run_script(&[
            ("measured: KiB = 1", ""),
            ("until 2", ""),
            ("disk 900", ""),
            ("measured: KiB = 3000; UserCpu = 4", ""),
            ("until 3", "signal 1 15, 1 is leaving"),
        ]);
    }
}

#[test]
fn the_disk_limit_applies_only_until_the_job_exits() {
    start_job("ENFORCE_DISK = true", "").run_script(&[("disk 8192", ""), ("disk 8193", "signal 1 9")]);
    start_job("ENFORCE_DISK = true", "").run_script(&[("sends outputs 1", "exited 1"), ("disk 8193", "")]);
    start_job("", "").run_script(&[("disk 8193", "")]);
}

#[test]
fn reports_become_rarer_with_the_age_of_a_run_unless_its_size_grows() {
    let mut fixture = start_job("", "");
    for second in 1..=3600 {
        fixture.run_step(&format!("until {second}"));
        fixture.run_step(&format!("measured: KiB = 1; UserCpu = {second}"));
    }
    let report_times: Vec<_> = fixture.usage_reports.iter().map(|usage| usage.wall.as_secs()).collect();
    assert_eq!(report_times[..7], [1, 6, 11, 16, 21, 27, 34]);
    assert_eq!(report_times.len(), 30);
    assert!(report_times.array_windows().all(|[previous, next]| next - previous <= 300));

    fixture.run_step("disk 5000");
    fixture.run_step("measured: KiB = 1");
    let report = fixture.usage_reports[30];
    assert_eq!((report.user_cpu, report.sampled.unwrap().peak_disk_kib), (Duration::from_secs(3600), 5000));
}
