//! Fair share does not depend on job size. Tested by replays with full queues and the default policy.
//!
//! `--nocapture` prints each scenario's share error and utilisation.

use std::fmt::Write;

use kuntur_analysis::Snapshot;
use kuntur_analysis::replay::{Options, Report, SimulatedPool, Workload};
use kuntur_config::Config;
use kuntur_fixtures::pool_builder::parse_ad;

const MAX_SHARE_ERROR: f64 = 0.05;
const MIN_UTILISATION: f64 = 0.95;
/// The standard deviation of the logarithm of log-normal run times.
const LOG_NORMAL_SIGMA: f64 = 1.5;
const SLOT: &str = r#"PartitionableSlot = true; Disk = 1048576; MachineResources = "Cpus Memory Disk GPUs"; GPUs = 0;
    Requirements = TARGET.RequestCpus <= Cpus && TARGET.RequestMemory <= Memory && TARGET.RequestGPUs <= GPUs"#;

/// A submitter with a full queue.
#[derive(Clone, Copy)]
struct User {
    group: &'static str,
    cores: u32,
    memory_mib: u32,
    gpu_count: u32,
    member_count: u32,
    mean_minutes: f64,
    factor: f64,
    /// Extra job attributes, in which `{index}` is replaced by the job's index and `{batch}` by the index divided by
    /// 50.
    attributes: &'static str,
    expected_cores: f64,
}

fn make_user(cores: u32, expected_cores: f64) -> User {
    let group = "";
    let attributes = "";
    let memory_mib = 1024 * cores;
    User {
        group,
        cores,
        memory_mib,
        gpu_count: 0,
        member_count: 1,
        mean_minutes: 30.0,
        factor: 1000.0,
        attributes,
        expected_cores,
    }
}

#[derive(Clone, Copy)]
enum Distribution {
    /// Between half and one and a half times the mean.
    Uniform,
    Exponential,
    LogNormal,
}

impl Distribution {
    /// Returns a run time as a multiple of the mean.
    fn draw_sample(self, rng: &mut fastrand::Rng) -> f64 {
        let mut draw_exponential = || -(1.0 - rng.f64()).ln();
        match self {
            Distribution::Uniform => 0.5 + rng.f64(),
            Distribution::Exponential => draw_exponential(),
            Distribution::LogNormal => {
                // The Box-Muller transform.
                let normal = (2.0 * draw_exponential()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
                (LOG_NORMAL_SIGMA * normal - LOG_NORMAL_SIGMA.powi(2) / 2.0).exp()
            }
        }
    }

    /// Returns the length of a replay, in mean run times of its longest jobs. Only the second half is measured, so the
    /// first must cover the initial drains, which take longer with a heavier tail.
    fn get_generation_count(self) -> f64 {
        match self {
            Distribution::Uniform => 40.0,
            Distribution::Exponential => 100.0,
            Distribution::LogNormal => 200.0,
        }
    }
}

struct Scenario {
    /// The count and the attributes of each machine type.
    machines: Vec<(u32, &'static str)>,
    policy: &'static str,
    users: Vec<User>,
    run_times: Distribution,
}

/// Builds a scenario with 20 machines of 16 cores and 32 GiB each.
fn make_scenario(users: &[User]) -> Scenario {
    Scenario {
        machines: vec![(20, "Cpus = 16; Memory = 32768")],
        policy: "",
        users: users.to_vec(),
        run_times: Distribution::Uniform,
    }
}

impl Scenario {
    fn get_name(&self, index: usize) -> String {
        format!("{}user{index}", self.users[index].group)
    }

    fn build_simulated_pool(&self) -> SimulatedPool {
        let machines =
            self.machines.iter().flat_map(|(count, attributes)| (0..*count).map(|_| parse_ad(SLOT, attributes)));
        let slots = machines.enumerate().map(|(index, slot)| slot.with("Name", format!("node{index:02}"))).collect();
        let to_account = |(index, user): (usize, &User)| {
            parse_ad("Priority = 1", "")
                .with("Name", self.get_name(index) + "@pool")
                .with("PriorityFactor", user.factor)
        };
        let users = self.users.iter().enumerate().map(to_account).collect();
        let snapshot = Snapshot { config: Config::parse("UID_DOMAIN = pool").unwrap(), slots, jobs: Vec::new(), users };
        SimulatedPool::from_snapshot(&snapshot, Config::parse(self.policy).unwrap()).unwrap()
    }

    /// Builds a job history in which users submit one minute apart, and no queue becomes empty within `seconds`.
    fn build_history(&self, seconds: f64) -> String {
        let mut history = String::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for (cluster, user) in self.users.iter().enumerate() {
            let User { cores, memory_mib, gpu_count, member_count, .. } = user;
            let job_core_seconds = f64::from(cores * member_count) * user.mean_minutes * 60.0;
            for index in 0..(1.25 * user.expected_cores * seconds / job_core_seconds) as u32 {
                let run_seconds = (user.mean_minutes * 60.0 * self.run_times.draw_sample(&mut rng)).round();
                let owner = self.get_name(cluster);
                let submit_time = 60 * cluster;
                writeln!(
                    history,
                    "ClusterId = {cluster}\nProcId = {index}\nOwner = {owner:?}\nQDate = {submit_time}\n\
                     RemoteWallClockTime = {run_seconds}\nRequirements = true\nRequestCpus = {cores}\n\
                     RequestMemory = {memory_mib}\nRequestGPUs = {gpu_count}"
                )
                .unwrap();
                if *member_count > 1 {
                    writeln!(history, "JobUniverse = 11\nMinHosts = {member_count}\nMaxHosts = {member_count}")
                        .unwrap();
                }
                let attributes = user.attributes.replace("{index}", &index.to_string());
                writeln!(history, "{}\n", attributes.replace("{batch}", &(index / 50).to_string())).unwrap();
            }
        }
        history
    }

    /// Returns each user's mean core count over the second half of the replay.
    fn measure_cores(&self) -> Vec<f64> {
        let seconds = self.run_times.get_generation_count()
            * 60.0
            * self.users.iter().map(|user| user.mean_minutes).fold(0.0, f64::max);
        let simulated_pool = self.build_simulated_pool();
        let workload = Workload::parse(self.build_history(seconds).as_bytes(), &simulated_pool).unwrap();
        let Report { submitters, mut periods, .. } =
            simulated_pool.replay(workload, Options::default(), |_| {}).unwrap();
        periods.retain(|period| seconds / 2.0 <= period.from as f64 && period.to as f64 <= seconds);
        assert!(!periods.is_empty(), "the replay ended before {} s", seconds / 2.0);
        let get_mean_cores = |index: usize| {
            let column = submitters.iter().position(|stats| stats.name == self.get_name(index) + "@pool").unwrap();
            periods.iter().map(|period| period.cores[column]).sum::<f64>() / periods.len() as f64
        };
        (0..self.users.len()).map(get_mean_cores).collect()
    }
}

/// Returns a submitter of 2, 8, 4 and 16 cores per job, in batches of 50 jobs.
fn make_mixed_user(expected_cores: f64) -> User {
    User { attributes: "RequestCpus = {2, 8, 4, 16}[{batch} % 4]", ..make_user(6, expected_cores) }
}

fn assert_fair_shares(scenarios: &[(&str, Scenario)]) {
    let mut failures = Vec::new();
    for (name, scenario) in scenarios {
        let cores = scenario.measure_cores();
        let expected = Vec::from_iter(scenario.users.iter().map(|user| user.expected_cores));
        let error = cores
            .iter()
            .zip(&expected)
            .map(|(actual, fair_share)| (actual / fair_share - 1.0).abs())
            .fold(0.0, f64::max);
        let utilisation = cores.iter().sum::<f64>() / expected.iter().sum::<f64>();
        let line = format!("{name}: error {error:.3}, utilisation {utilisation:.3}, cores {cores:.1?} of {expected:?}");
        println!("{line}");
        failures.extend((error > MAX_SHARE_ERROR || utilisation < MIN_UTILISATION).then_some(line));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn shares_do_not_depend_on_core_counts() {
    let make_pair = |narrow, wide| make_scenario(&[make_user(narrow, 160.0), make_user(wide, 160.0)]);
    let thirds = [1, 4, 8].map(|cores| make_user(cores, 106.7));
    let mixed_jobs = make_mixed_user(160.0);
    let distinct_jobs = User { attributes: "RequestDisk = {index}", ..make_user(16, 160.0) };
    assert_fair_shares(&[
        ("1 and 4 cores", make_pair(1, 4)),
        ("1 and 7 cores", make_pair(1, 7)),
        ("1 and 16 cores", make_pair(1, 16)),
        ("4 and 16 cores", make_pair(4, 16)),
        ("16 cores first", make_pair(16, 2)),
        ("1, 4 and 8 cores", make_scenario(&thirds)),
        ("large machines", Scenario { machines: vec![(5, "Cpus = 64; Memory = 131072")], ..make_pair(2, 16) }),
        ("3 and 5 cores", make_pair(3, 5)),
        ("2 and 12 cores", make_pair(2, 12)),
        ("mixed queues", make_scenario(&[mixed_jobs, mixed_jobs])),
        ("five mixed queues", make_scenario(&[make_mixed_user(64.0); 5])),
        ("2 cores and a mixed queue", make_scenario(&[make_user(2, 160.0), mixed_jobs])),
        ("five users", make_scenario(&[2, 2, 4, 8, 16].map(|cores| make_user(cores, 64.0)))),
        ("no two wide jobs equal", make_scenario(&[make_user(4, 160.0), distinct_jobs])),
    ]);
}

#[test]
fn shares_do_not_depend_on_memory_or_gpus() {
    let with_memory = |cores, memory_mib| User { memory_mib, ..make_user(cores, 160.0) };
    let with_gpu = |cores, expected_cores| User { gpu_count: 1, ..make_user(cores, expected_cores) };
    let make_gpu_scenario = |users: &[User]| Scenario {
        machines: vec![(10, "Cpus = 16; Memory = 32768; GPUs = 4"), (10, "Cpus = 16; Memory = 32768")],
        ..make_scenario(users)
    };
    assert_fair_shares(&[
        ("1 and 2.5 GiB a core", make_scenario(&[with_memory(2, 2048), with_memory(2, 5120)])),
        ("half a machine's memory", make_scenario(&[with_memory(2, 1024), with_memory(8, 20480)])),
        ("GPUs limit the share", make_gpu_scenario(&[make_user(2, 240.0), with_gpu(2, 80.0)])),
        ("cores limit the share", make_gpu_scenario(&[make_user(2, 160.0), with_gpu(8, 160.0)])),
    ]);
}

#[test]
fn shares_do_not_depend_on_gang_sizes() {
    let make_gang_scenario =
        |member_count, cores| make_scenario(&[make_user(2, 160.0), User { member_count, ..make_user(cores, 160.0) }]);
    assert_fair_shares(&[
        ("8 members of 1 core", make_gang_scenario(8, 1)),
        ("4 members of 4 cores", make_gang_scenario(4, 4)),
        ("2 members of 16 cores", make_gang_scenario(2, 16)),
    ]);
}

#[test]
fn shares_do_not_depend_on_run_times() {
    let with_minutes = |cores, mean_minutes| User { mean_minutes, ..make_user(cores, 160.0) };
    let make_pair = |narrow, wide| make_scenario(&[with_minutes(2, narrow), with_minutes(16, wide)]);
    let with_limit = |cores| User { attributes: "AllowedExecuteDuration = 2700", ..make_user(cores, 160.0) };
    assert_fair_shares(&[
        ("2 minutes", make_pair(2.0, 2.0)),
        ("12 hours", make_pair(720.0, 720.0)),
        ("short wide jobs", make_pair(120.0, 10.0)),
        ("long wide jobs", make_pair(30.0, 90.0)),
        ("time limits", make_scenario(&[with_limit(2), with_limit(16)])),
    ]);
}

#[test]
fn shares_hold_with_exponential_run_times() {
    let make_pair =
        |first, second| Scenario { run_times: Distribution::Exponential, ..make_scenario(&[first, second]) };
    assert_fair_shares(&[
        ("exponential, 4 and 16 cores", make_pair(make_user(4, 160.0), make_user(16, 160.0))),
        ("exponential, 4 cores and a mixed queue", make_pair(make_user(4, 160.0), make_mixed_user(160.0))),
    ]);
}

#[test]
fn shares_hold_with_log_normal_run_times() {
    let make_pair = |first, second| Scenario { run_times: Distribution::LogNormal, ..make_scenario(&[first, second]) };
    let between_job_counts = Scenario {
        machines: vec![(21, "Cpus = 16; Memory = 32768")],
        ..make_pair(make_user(2, 168.0), make_user(16, 168.0))
    };
    assert_fair_shares(&[
        ("log-normal, between two job counts", between_job_counts),
        ("log-normal, 8 cores and a mixed queue", make_pair(make_user(8, 160.0), make_mixed_user(160.0))),
    ]);
}

#[test]
fn shares_follow_priority_factors() {
    // Long-run shares are proportional to 1/sqrt(factor).
    let with_factor = |cores, factor, expected_cores| User { factor, ..make_user(cores, expected_cores) };
    assert_fair_shares(&[
        ("wide jobs favoured", make_scenario(&[with_factor(2, 4000.0, 106.7), with_factor(8, 1000.0, 213.3)])),
        ("narrow jobs favoured", make_scenario(&[with_factor(2, 1000.0, 213.3), with_factor(8, 4000.0, 106.7)])),
        ("between two job counts", make_scenario(&[with_factor(2, 1000.0, 168.0), with_factor(16, 1221.6, 152.0)])),
    ]);
}

#[test]
fn shares_hold_inside_quotas_and_limits() {
    let in_group = |group, cores, expected_cores| User { group, ..make_user(cores, expected_cores) };
    let with_policy = |policy, users: &[User]| Scenario { policy, ..make_scenario(users) };
    let one_group = "GROUP_NAMES = a\nGROUP_QUOTA_a = 160";
    let two_groups = "GROUP_NAMES = a, b\nGROUP_QUOTA_a = 192\nGROUP_QUOTA_b = 128";
    let with_surplus = "GROUP_NAMES = a, b\nGROUP_QUOTA_a = 96\nGROUP_QUOTA_b = 64\nGROUP_ACCEPT_SURPLUS = true";
    let with_licences = |cores, attributes| User { attributes, ..make_user(cores, 80.0) };
    let licensed = [with_licences(1, r#"ConcurrencyLimits = "db""#), with_licences(6, r#"ConcurrencyLimits = "db:6""#)];
    assert_fair_shares(&[
        ("a quota in an idle pool", with_policy(one_group, &[in_group("a.", 1, 80.0), in_group("a.", 6, 80.0)])),
        (
            "a quota in a full pool",
            with_policy(two_groups, &[in_group("b.", 2, 128.0), in_group("a.", 2, 96.0), in_group("a.", 8, 96.0)]),
        ),
        ("between quotas", with_policy(two_groups, &[in_group("a.", 2, 192.0), in_group("b.", 16, 128.0)])),
        ("with surplus", with_policy(with_surplus, &[in_group("a.", 2, 192.0), in_group("b.", 16, 128.0)])),
        ("a concurrency limit", with_policy("DB_LIMIT = 160", &licensed)),
    ]);
}

#[test]
fn a_share_of_a_few_jobs_is_met_to_within_half_a_job() {
    let six_users = make_scenario(&[4, 4, 4, 4, 8, 16].map(|cores| make_user(cores, 53.3)));
    let gangs = make_scenario(&[make_user(4, 160.0), User { member_count: 6, ..make_user(4, 160.0) }]);
    for (scenario, half_jobs) in [(six_users, &[2.0, 2.0, 2.0, 2.0, 4.0, 8.0][..]), (gangs, &[12.0, 12.0])] {
        let cores = scenario.measure_cores();
        assert_eq!(half_jobs.len(), cores.len());
        for ((measured, user), half_job) in cores.iter().zip(&scenario.users).zip(half_jobs) {
            let tolerance = f64::max(0.05 * user.expected_cores, *half_job);
            assert!((measured - user.expected_cores).abs() <= tolerance, "{cores:?}");
        }
        assert!(cores.iter().sum::<f64>() >= MIN_UTILISATION * 320.0, "{cores:?}");
    }
}
