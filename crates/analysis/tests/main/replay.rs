//! Replays of small workloads, with manually calculated results.

use kuntur_analysis::Snapshot;
use kuntur_analysis::replay::{Options, Report, SimulatedPool, Workload};
use kuntur_classad::read_ads;
use kuntur_config::Config;

/// A job's user number (also its group number), submit time, run time, cores and requested time.
type Job = [i64; 5];

fn format_trace(jobs: &[Job]) -> String {
    let line = |[user, submitted, run, cores, limit]: &Job| {
        format!("1 {submitted} -1 {run} {cores} -1 -1 -1 {limit} -1 1 {user} {user} -1 -1 -1 -1 -1\n")
    };
    jobs.iter().map(line).collect()
}

fn build_uniform_pool(machines: u32, cores: u32, policy: &str) -> SimulatedPool {
    SimulatedPool::uniform(machines, cores, Config::parse(policy).unwrap()).unwrap()
}

fn build_snapshot_pool(slots: &str, users: &str, policy: &str) -> SimulatedPool {
    let [slots, users] = [slots, users].map(|text| read_ads(text.as_bytes()).map(Result::unwrap).collect());
    let snapshot = Snapshot { config: Config::parse("UID_DOMAIN = pool").unwrap(), slots, jobs: Vec::new(), users };
    SimulatedPool::from_snapshot(&snapshot, Config::parse(policy).unwrap()).unwrap()
}

fn replay(pool: &SimulatedPool, workload: &str) -> Report {
    pool.replay(Workload::parse(workload.as_bytes(), pool).unwrap(), Options::default(), |_| {}).unwrap()
}

fn list_max_waits(report: &Report) -> Vec<(&str, i64)> {
    report.submitters.iter().map(|stats| (&*stats.name, stats.max_wait)).collect()
}

#[test]
fn past_usage_decides_who_is_next() {
    let report = replay(
        &build_uniform_pool(1, 1, ""),
        &format_trace(&[[1, 0, 1000, 1, -1], [1, 10, 100, 1, -1], [2, 20, 100, 1, -1]]),
    );
    assert_eq!(list_max_waits(&report), [("user1@trace", 1090), ("user2@trace", 980)]);
    assert_eq!((report.seconds, report.utilization, report.submitters[1].share), (1200, 1.0, 1.0 / 12.0));
    assert_eq!((report.total.mean_wait, report.total.median_wait, report.total.p95_wait), (690.0, 980, 1090));
    // The second period is seconds 6 to 12, and the 168th is 1002 to 1008.
    assert_eq!((report.periods[1].waiting, &*report.periods[1].cores), (1.0 / 3.0, &[1.0, 0.0][..]));
    assert_eq!((report.periods[167].waiting, &*report.periods[167].cores), (1.0, &[0.0, 1.0][..]));
}

#[test]
fn only_a_job_whose_requested_time_ends_before_a_reservation_backfills() {
    // The gang can run from 1000 to 1100. The small job starts at 20, or else at 1100.
    for (requested, seconds) in [(980, 1100), (981, 1150), (-1, 1150)] {
        let jobs = [[1, 0, 1000, 2, 1000], [1, 10, 100, 8, 100], [1, 20, 50, 2, requested]];
        let report = replay(&build_uniform_pool(2, 4, "RESERVATION_WAIT = 0"), &format_trace(&jobs));
        assert_eq!((report.seconds, report.total.core_seconds), (seconds, 2900.0), "{requested}");
    }
}

#[test]
fn an_eviction_comes_with_a_timed_cycle_and_loses_the_run() {
    let policy = "PREEMPTION_REQUIREMENTS = TotalJobRunTime >= 600";
    let statics: String = (1..=4).map(|n| format!("Name = \"s{n}\"\nCpus = 1\nRequirements = true\n\n")).collect();
    for pool in [build_uniform_pool(1, 4, policy), build_snapshot_pool(&statics, "", policy)] {
        let report = replay(&pool, &(format_trace(&[[1, 0, 1000, 1, -1]; 4]) + &format_trace(&[[2, 300, 100, 1, -1]])));
        let [first, second] = &report.submitters[..] else { panic!("{report:?}") };
        assert_eq!((first.evictions, first.lost_core_seconds, first.core_seconds), (1, 600.0, 4600.0));
        assert_eq!((first.max_wait, second.max_wait, report.seconds, report.total.finished), (100, 300, 1700, 5));
    }
}

#[test]
fn a_gap_between_cycles_delays_starts_but_not_ends() {
    let pool = build_uniform_pool(1, 4, "");
    let jobs = format_trace(&[[1, 0, 5, 1, -1], [1, 10, 5, 1, -1], [1, 20, 5, 1, -1]]);
    let workload = Workload::parse(jobs.as_bytes(), &pool).unwrap();
    let report = pool.replay(workload, Options { cycle_gap: 60, seed: 0 }, |_| {}).unwrap();
    assert_eq!((report.cycles, report.total.max_wait, report.seconds, report.total.core_seconds), (2, 50, 65, 15.0));
}

#[test]
fn a_gang_is_evicted_atomically() {
    let slot = |name| format!("Name = \"{name}\"\nCpus = 1\nRequirements = true\nRank = TARGET.Owner == \"user2\"\n\n");
    let report = replay(
        &build_snapshot_pool(&(slot("a") + &slot("b")), "", ""),
        &format_trace(&[[1, 0, 500, 2, -1], [2, 100, 50, 1, -1]]),
    );
    assert_eq!((report.total.evictions, report.total.lost_core_seconds, report.seconds), (1, 200.0, 650));
}

#[test]
fn a_quota_holds_for_a_traces_group() {
    let report = replay(
        &build_uniform_pool(1, 4, "GROUP_NAMES = group1\nGROUP_QUOTA_group1 = 1"),
        &format_trace(&[[1, 0, 100, 1, -1]; 3]),
    );
    assert_eq!(list_max_waits(&report), [("group1.user1@trace", 200)]);
}

#[test]
fn each_job_is_accounted_for() {
    let jobs = [[1, 0, 500, 1, 200], [1, 0, 0, 1, -1], [1, 0, 10, 9, -1], [1, 0, -1, 1, -1], [1, 0, 10, -1, -1]];
    let Report { total, skipped, idle_by_reason, seconds, .. } =
        replay(&build_uniform_pool(2, 4, ""), &format_trace(&jobs));
    assert_eq!((total.jobs, total.over_limit, total.finished, skipped, seconds), (3, 1, 1, 2, 200));
    assert_eq!(idle_by_reason.into_values().collect::<Vec<_>>(), [1]);
}

#[test]
fn a_history_runs_on_an_emptied_snapshot_with_its_ceilings() {
    let slots = "Name = \"node\"\nPartitionableSlot = true\nCpus = 1\nMemory = 1024\nRequirements = true\n\n\
        Name = \"node_1\"\nDynamicSlot = true\nParentSlot = \"node\"\nCpus = 3\nMemory = 1024\nRemoteUser = \"x@pool\"\n";
    let job = |cluster, rest| {
        format!(
            "ClusterId = {cluster}\nProcId = 0\nOwner = \"ana\"\nQDate = 5000\nRequestCpus = 1\nRequestMemory = 1024\n\
            Requirements = TARGET.Memory >= RequestMemory\n{rest}\n\n"
        )
    };
    let done = "JobStatus = 4\nJobCurrentStartDate = 9000\nCompletionDate = 9100\nRemoteWallClockTime = 777.0";
    let history =
        [job(4, "JobStatus = 3"), job(3, "JobStatus = 3\nRemoteWallClockTime = 30.0"), job(2, done), job(1, done)];
    let seconds = |pool: SimulatedPool| replay(&pool, &history.concat()).seconds;
    assert_eq!(seconds(build_snapshot_pool(slots, "", "")), 130, "the memory holds two at a time");
    assert_eq!(seconds(build_snapshot_pool(slots, "Name = \"ana@pool\"\nCeiling = 1\n", "")), 230);
    assert_eq!(seconds(build_uniform_pool(1, 4, "")), 100);
}

#[test]
fn a_trace_may_have_a_bom_comments_crlf_and_blank_lines() {
    let text = format!("\u{feff}\n; UnixStartTime: 7000\n;\n\n  {}\n", format_trace(&[[-1, 5, 10, 1, -1]]))
        .replace('\n', "\r\n");
    let report = replay(&build_uniform_pool(1, 1, ""), &text);
    assert_eq!((report.start, report.seconds, &*report.submitters[0].name), (7005, 10, "unknown@trace"));
}

#[test]
fn an_invalid_workload_is_rejected_with_its_location() {
    let good = format_trace(&[[1, 0, 10, 1, -1]]);
    for (text, expected) in [
        (format!("; header\n\n{good}1 2 3\n"), "line 4: a job has 18 fields, but this has 3"),
        (good.replace("10", "NaN"), "line 1: field 4 is \"NaN\", which is not a number"),
        (good.replace("10", "1e30"), "line 1: field 4 is above 10000000000"),
        ("; header\n".into(), "it has no job that ran on a slot"),
        (format!("; header\r{good}"), "line 1: expected lines that end in LF or CRLF"),
        (String::new(), "it has no job that ran on a slot"),
        ("QDate = 1\nOwner = \"ana\"\n\nQDate = 1\n".into(), "in ad 2: Owner is missing"),
    ] {
        let error = Workload::parse(text.as_bytes(), &build_uniform_pool(1, 1, "")).err().unwrap();
        assert_eq!(format!("{error:#}"), expected);
    }
}
