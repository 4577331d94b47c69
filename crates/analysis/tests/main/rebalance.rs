//! Repeated rebalancer runs on a pool that applies each plan.

use kuntur_analysis::{NegotiationResult, RebalancePlan, Snapshot};
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_matchmaker::Policy;

const NOW: i64 = 1_000_000;
const SSD: &str = "Ssd = true";
const NEEDS_SSD: &str = "Requirements = TARGET.Ssd =?= true";
const BUDGET: &str = r#"DisruptionBudget = "web"; DisruptionMinRunning = 2"#;
const DB: &str = r#"JobLabels = "db""#;
const NEAR_DB: &str = r#"Affinity = "db:Rack""#;
const ANTI_AFFINITY: &str = r#"JobLabels = "web"; AntiAffinity = "web:Rack""#;
/// The attributes that a startd copies from a job to its slot.
const COPIED_ATTRIBUTES: &str =
    "DisruptionBudget DisruptionMinRunning ConcurrencyLimits JobLabels Affinity AntiAffinity Spread";

#[derive(Clone, Debug, Default)]
struct Pool {
    config: String,
    /// Empty partitionable slots.
    machines: Vec<Ad>,
    /// Job `N.0` is at index `N`.
    jobs: Vec<Job>,
}

#[derive(Clone, Debug)]
struct Job {
    ad: Ad,
    /// `None` if the job is idle.
    machine: Option<String>,
    /// Overrides for the ad of its slot.
    slot: Ad,
}

fn parse_ad(attributes: &str) -> Ad {
    format!("[{attributes}]").parse().unwrap()
}

fn plan_moves(snapshot: Snapshot) -> Option<RebalancePlan> {
    RebalancePlan::compute(&mut snapshot.negotiate(NOW, 0).unwrap(), NOW, 0)
}

impl Pool {
    fn new(strategies: &str, config: &str) -> Pool {
        let config = format!("UID_DOMAIN = pool\nREBALANCE_STRATEGIES = {strategies}\n{}", config.replace("; ", "\n"));
        Pool { config, ..Pool::default() }
    }

    /// Adds a machine that runs `jobs`. In each job's string, the attributes after `| ` are those of its slot.
    fn with_machine(mut self, name: &str, cores: i64, attributes: &str, jobs: &[&str]) -> Pool {
        self.machines.push(parse_ad(
            &format!(
                r#"Name = "{name}"; Machine = "{name}"; PartitionableSlot = true; Rank = 0; Disk = 1000000;
            TotalSlotCpus = {cores}; TotalSlotMemory = {}; {attributes};
            Requirements = TARGET.RequestCpus <= Cpus && TARGET.RequestMemory <= Memory"#,
                cores * 1024
            )
            .replace("; ;", ";"),
        ));
        jobs.iter().for_each(|job| self.add_job(Some(name), job));
        self
    }

    fn add_job(&mut self, machine: Option<&str>, attributes: &str) {
        let (job_attributes, slot) = attributes.split_once("| ").unwrap_or((attributes, ""));
        let defaults = r#"Owner = "ana"; ProcId = 0; RequestCpus = 1; RequestMemory = 128; Requirements = true"#;
        let job = parse_ad(&format!("{defaults}; ClusterId = {}; {job_attributes}", self.jobs.len()));
        self.jobs.push(Job { ad: job, machine: machine.map(str::to_owned), slot: parse_ad(slot) });
    }

    fn list_jobs_on(&self, machine: &Ad) -> impl Iterator<Item = &Job> {
        self.jobs.iter().filter(|job| job.machine == machine.string("Name"))
    }

    fn to_snapshot(&self) -> Snapshot {
        let mut slots = Vec::new();
        for machine in &self.machines {
            let get_free_amount = |resource: &str| {
                let taken =
                    self.list_jobs_on(machine).filter_map(|job| job.ad.int(format!("Request{resource}").as_str()));
                machine.int(format!("TotalSlot{resource}").as_str()).unwrap() - taken.sum::<i64>()
            };
            slots.push(machine.clone().with("Cpus", get_free_amount("Cpus")).with("Memory", get_free_amount("Memory")));
            slots.extend(self.list_jobs_on(machine).map(|job| job.build_slot_ad(machine)));
        }
        let job = |job: &Job| match job.machine {
            Some(_) => job.ad.clone().with("JobStatus", 2).with("RemoteHost", job.slot_name()),
            None => job.ad.clone().with("JobStatus", 1),
        };
        let (config, jobs) = (Config::parse(&self.config).unwrap(), self.jobs.iter().map(job).collect());
        Snapshot { config, slots, jobs, users: Vec::new() }
    }

    fn negotiate(&self) -> NegotiationResult {
        self.to_snapshot().negotiate(NOW, 0).unwrap()
    }

    fn plan(&self) -> RebalancePlan {
        plan_moves(self.to_snapshot()).unwrap()
    }

    /// Evicts the jobs of a plan one at a time, and asserts that a cycle matches each with its planned destination.
    fn rebalance(&mut self) -> RebalancePlan {
        let plan = self.plan();
        for planned_move in &plan.moves {
            let index = planned_move.candidate.job.cluster as usize;
            let job = &mut self.jobs[index];
            job.ad.set("NumVacates", job.ad.int("NumVacates").unwrap_or(0) + 1);
            job.machine = None;
            let matched =
                self.negotiate().matches.into_iter().find(|new_match| new_match.job == planned_move.candidate.job);
            assert_eq!(
                matched.as_ref().map(|new_match| &*new_match.slot),
                Some(&*planned_move.destination),
                "{planned_move}"
            );
            (self.jobs[index].machine, self.jobs[index].slot) =
                (Some(planned_move.destination.clone()), Ad::new().with("JobStart", NOW));
        }
        plan
    }

    /// Rebalances until a run moves nothing. `0>b 1>b, 2>c` means that one run moved jobs 0 and 1 to `b`, and the next
    /// moved job 2 to `c`.
    fn rebalance_until_stable(&mut self) -> String {
        let runs = std::iter::repeat_with(|| format_moves(&self.rebalance())).take_while(|moves| !moves.is_empty());
        runs.take(100).collect::<Vec<_>>().join(", ")
    }

    /// Returns the reasons why moves are skipped, without consecutive duplicates.
    fn list_skip_reasons(&self) -> String {
        let mut reasons: Vec<_> = self.plan().skipped.into_iter().map(|skipped| skipped.skip_reason).collect();
        reasons.dedup();
        reasons.join("; ")
    }
}

impl Job {
    fn slot_name(&self) -> String {
        format!("slot{}", self.ad.int("ClusterId").unwrap())
    }

    fn build_slot_ad(&self, machine: &Ad) -> Ad {
        let mut slot = machine.clone().with("PartitionableSlot", false).with("DynamicSlot", true);
        slot.update(&parse_ad(r#"State = "Claimed"; Activity = "Busy"; Disk = 0"#).with("JobStart", NOW - 100));
        slot.set("Name", self.slot_name());
        slot.set("ParentSlot", machine.value("Name"));
        slot.set("RemoteUser", format!("{}@pool", self.ad.string("Owner").unwrap()));
        slot.set("Cpus", self.ad.value("RequestCpus"));
        slot.set("Memory", self.ad.value("RequestMemory"));
        slot.extend(COPIED_ATTRIBUTES.split(' ').filter_map(|name| Some((name, self.ad.get(name)?.clone()))));
        slot.update(&self.slot);
        slot
    }
}

fn format_moves(plan: &RebalancePlan) -> String {
    plan.moves
        .iter()
        .map(|planned_move| format!("{}>{}", planned_move.candidate.job.cluster, planned_move.destination))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn jobs_with_unmet_requirements_move_in_batches_to_a_matching_machine() {
    let pool = Pool::new("requirements", "REBALANCE_MAX_MOVES = 2").with_machine("a", 8, "", &[NEEDS_SSD; 5]);
    assert_eq!(pool.clone().with_machine("b", 8, SSD, &[]).rebalance_until_stable(), "0>b 1>b, 2>b 3>b, 4>b");

    let mut pool = pool.with_machine("b", 8, "", &[]);
    assert_eq!(pool.rebalance_until_stable(), "");
    assert_eq!(pool.list_skip_reasons(), "no other free slot matches it");
}

#[test]
fn only_enabled_strategies_plan_moves() {
    let pool =
        |strategies| Pool::new(strategies, "").with_machine("a", 2, "", &[NEEDS_SSD]).with_machine("b", 2, SSD, &[]);
    assert_eq!(plan_moves(pool("").to_snapshot()), None);
    assert_eq!(pool("overused, underused, lifetime").plan(), RebalancePlan::default());
    assert_eq!(pool("Lifetime REQUIREMENTS").rebalance_until_stable(), "0>b");
}

#[test]
fn a_full_machine_still_meets_the_requirements_of_its_jobs() {
    let needs_resources = "Requirements = TARGET.Cpus >= RequestCpus && TARGET.Memory >= RequestMemory";
    let pool =
        Pool::new("requirements", "").with_machine("a", 2, "", &[needs_resources; 2]).with_machine("b", 2, "", &[]);
    assert_eq!(pool.plan(), RebalancePlan::default());
}

#[test]
fn free_capacity_is_counted_once_and_goes_first_to_idle_and_vacating_jobs() {
    let pool = Pool::new("requirements", "").with_machine("a", 8, "", &[NEEDS_SSD; 3]).with_machine("b", 2, SSD, &[]);
    assert_eq!(format_moves(&pool.plan()), "0>b 1>b");

    let mut with_idle_job = pool.clone();
    with_idle_job.add_job(None, NEEDS_SSD);
    assert_eq!(format_moves(&with_idle_job.plan()), "0>b");

    let leaving = format!(r#"{NEEDS_SSD} | State = "Preempting"; Activity = "Vacating""#);
    assert_eq!(format_moves(&pool.with_machine("c", 1, "", &[&leaving]).plan()), "0>b");
}

#[test]
fn a_move_evicts_no_other_job_and_uses_no_unavailable_machine() {
    let pool = Pool::new("requirements", "").with_machine("a", 8, "", &[&format!("{NEEDS_SSD}; Urgent = 1")]);
    for (machine, jobs) in [
        ("Rank = TARGET.Urgent", &[""][..]),
        (r#"State = "Drained""#, &[]),
        (r#"State = "Absent""#, &[]),
        ("ReservedForWideJob = true", &[]),
    ] {
        let pool = pool.clone().with_machine("b", 1, &format!("{SSD}; {machine}"), jobs);
        assert_eq!(pool.list_skip_reasons(), "no other free slot matches it", "{machine}");
    }
}

#[test]
fn a_moved_job_keeps_its_limit_units_unless_the_limit_was_reduced() {
    let job = &format!(r#"{NEEDS_SSD}; ConcurrencyLimits = "solver""#);
    let pool =
        |config| Pool::new("requirements", config).with_machine("a", 2, "", &[job, job]).with_machine("b", 2, SSD, &[]);
    assert_eq!(pool("SOLVER_LIMIT = 2").rebalance_until_stable(), "0>b 1>b");
    assert_eq!(pool("SOLVER_LIMIT = 1").rebalance_until_stable(), "");
}

#[test]
fn a_disruption_budget_allows_a_move_only_after_the_previous_replica_is_ready() {
    let replica = &*format!("{NEEDS_SSD}; {BUDGET}");
    let pool = || Pool::new("requirements", "");
    assert_eq!(
        pool().with_machine("a", 4, "", &[replica; 3]).with_machine("b", 4, SSD, &[]).rebalance_until_stable(),
        "0>b, 1>b, 2>b"
    );

    let others = r#"Owner = "ben""#;
    for (state, unready) in [
        ("leaving", r#"| State = "Preempting"; Activity = "Vacating""#),
        ("retiring", r#"| Activity = "Retiring""#),
        ("claimed", r#"| Activity = "Idle""#),
        ("fetching its inputs", "JobCurrentStartDate = 1"),
        ("suspended", r#"| Activity = "Suspended""#),
        ("disconnected", r#"| State = "Absent""#),
        ("another user's", others),
    ] {
        let pool = pool().with_machine("a", 4, "", &[replica; 2]).with_machine(
            "b",
            4,
            SSD,
            &[&format!("{replica}; {unready}")],
        );
        assert_eq!(format_moves(&pool.plan()), "", "{state}");
        assert_eq!(pool.list_skip_reasons(), "its disruption budget has no job to spare", "{state}");
    }
}

#[test]
fn caps_hold_for_each_machine_and_each_submitter() {
    let bens = &*format!(r#"{NEEDS_SSD}; Owner = "ben""#);
    for (cap, expected) in [
        ("REBALANCE_MAX_MOVES = 0", ""),
        ("REBALANCE_MAX_MOVES_PER_MACHINE = 1", "0>c 3>c, 1>c, 2>c"),
        ("REBALANCE_MAX_MOVES_PER_SUBMITTER = 1", "0>c 2>c, 1>c, 3>c"),
    ] {
        let pool = Pool::new("requirements", cap).with_machine("a", 4, "", &[NEEDS_SSD, NEEDS_SSD, bens]);
        assert_eq!(
            pool.with_machine("b", 4, "", &[NEEDS_SSD]).with_machine("c", 4, SSD, &[]).rebalance_until_stable(),
            expected,
            "{cap}"
        );
    }
}

#[test]
fn the_newest_job_goes_first() {
    let jobs = [1, 3, 2].map(|start| format!("{NEEDS_SSD} | JobStart = {start}"));
    let pool = Pool::new("requirements", "").with_machine("a", 4, "", &jobs.each_ref().map(String::as_str));
    assert_eq!(pool.with_machine("b", 4, SSD, &[]).rebalance_until_stable(), "1>b 2>b 0>b");
}

#[test]
fn some_jobs_are_never_moved() {
    for (job, expected_reason) in [
        ("JobUniverse = 11", "it is part of a gang"),
        ("| JobUniverse = 11", "it is part of a gang"),
        ("Movable = false", "its movable expression is not true"),
        ("Movable = time() - TARGET.JobStart < 60", "its movable expression is not true"),
        ("Precious = true", "REBALANCE_REQUIREMENTS is not true"),
        ("| RetirementTimeRemaining = 5", "it has retirement time remaining"),
        (r#"| Activity = "Suspended""#, "it is suspended, starting or disconnected"),
        ("NumVacates = 3", "REBALANCE_MAX_EVICTIONS_PER_JOB is reached"),
    ] {
        let pool = Pool::new("requirements", "REBALANCE_REQUIREMENTS = TARGET.Precious =!= true");
        let pool = pool.with_machine("a", 4, "", &[&format!("{NEEDS_SSD}; {job}")]).with_machine("b", 4, SSD, &[]);
        assert_eq!(
            (format_moves(&pool.plan()), pool.list_skip_reasons()),
            (String::new(), expected_reason.into()),
            "{job}"
        );
    }
}

#[test]
fn affinity_and_anti_affinity_violations_cause_moves() {
    let racks = |strategies, [a, b, c]: [&[&str]; 3]| {
        Pool::new(strategies, "")
            .with_machine("a", 4, "Rack = 1", a)
            .with_machine("b", 4, "Rack = 1", b)
            .with_machine("c", 4, "Rack = 2", c)
    };
    assert_eq!(racks("affinity", [&[NEAR_DB], &[DB], &[]]).plan(), RebalancePlan::default());
    assert_eq!(racks("affinity", [&[NEAR_DB], &[], &[DB]]).rebalance_until_stable(), "0>c");
    assert_eq!(racks("affinity", [&[NEAR_DB], &[], &[]]).list_skip_reasons(), "no other free slot matches it");
    assert_eq!(racks("affinity", [&[ANTI_AFFINITY], &[ANTI_AFFINITY], &[]]).rebalance_until_stable(), "0>c");
    assert_eq!(racks("affinity", [&[ANTI_AFFINITY], &[ANTI_AFFINITY], &[ANTI_AFFINITY]]).rebalance_until_stable(), "");
    assert_eq!(racks("spread", [&[ANTI_AFFINITY], &[ANTI_AFFINITY], &[]]).plan(), RebalancePlan::default());
}

#[test]
fn a_spread_violation_is_fixed_with_the_fewest_moves() {
    let zones = |strategies, skew| {
        let job = &*format!(r#"JobLabels = "web"; Spread = "web:Rack:{skew}""#);
        Pool::new(strategies, "")
            .with_machine("a", 8, "Rack = 1", &[job; 7])
            .with_machine("b", 8, "Rack = 2", &[])
            .with_machine("c", 8, "Rack = 3", &[])
    };
    assert_eq!(zones("spread", 1).rebalance_until_stable(), "0>b 1>c 2>b 3>c");
    assert_eq!(zones("spread", 7).plan(), RebalancePlan::default());
    assert_eq!(zones("affinity", 1).plan(), RebalancePlan::default());
}

#[test]
fn a_domain_that_jobs_cannot_use_does_not_keep_them_moving() {
    let job = &*format!(r#"{NEEDS_SSD}; JobLabels = "web"; Spread = "web:Rack""#);
    let pool = Pool::new("spread", "use POLICY : Spread").with_machine("a", 4, "Rack = 1; Ssd = true", &[job; 2]);
    let mut pool = pool.with_machine("b", 4, "Rack = 1; Ssd = true", &[]).with_machine("c", 4, "Rack = 2", &[]);
    assert_eq!(pool.rebalance_until_stable(), "");
    assert_eq!(pool.list_skip_reasons(), "its destination would also violate one of its affinity rules");
}

#[test]
fn an_affinity_target_moves_only_when_required_and_its_dependents_follow() {
    let pool = |strategies, db: &str| {
        let pool = Pool::new(strategies, "REBALANCE_LIFETIME = 60");
        pool.with_machine("a", 4, "Rack = 1", &[&format!("{DB}; {db}"), &format!("{NEAR_DB} | JobStart = {NOW}")])
            .with_machine("b", 4, "Rack = 2; Ssd = true", &[])
    };
    let mut by_choice = pool("lifetime", "Rank = TARGET.Rack");
    assert_eq!(by_choice.rebalance_until_stable(), "");
    assert_eq!(by_choice.plan().skipped[0].skip_reason, "another job has affinity to it");
    assert_eq!(
        by_choice.with_machine("c", 1, "Rack = 1", &[&format!("{DB}; Movable = false")]).rebalance_until_stable(),
        "0>b"
    );
    assert_eq!(pool("requirements, affinity", NEEDS_SSD).rebalance_until_stable(), "0>b 1>b");
}

#[test]
fn an_overused_machine_is_drained_to_the_threshold_without_overloading_others() {
    let pool = |config| Pool::new("overused", config).with_machine("a", 4, "", &[""; 4]);
    let half = "use POLICY : Spread; REBALANCE_OVERUSED_ABOVE = 0.5";
    assert_eq!(pool("use POLICY : Spread").with_machine("b", 4, "", &[]).rebalance_until_stable(), "0>b");
    assert_eq!(pool(half).with_machine("b", 4, "", &[]).rebalance_until_stable(), "0>b 1>b");

    let mut crowded = pool(half).with_machine("b", 4, "", &[""]);
    assert_eq!(crowded.rebalance_until_stable(), "0>b");
    assert_eq!(crowded.list_skip_reasons(), "a cycle would match it to the same slot");
    let crowded = pool(half).with_machine("b", 4, "", &[""; 2]);
    assert_eq!(crowded.list_skip_reasons(), "its destination would be overused");

    let by_memory = Pool::new("overused", half).with_machine("a", 4, "", &["RequestMemory = 1536"; 2]);
    assert_eq!(by_memory.with_machine("b", 4, "", &[]).rebalance_until_stable(), "0>b");
    assert_eq!(
        pool("use POLICY : Pack").with_machine("b", 4, "", &[]).list_skip_reasons(),
        "a cycle would match it to the same slot"
    );
}

#[test]
fn an_underused_machine_is_emptied_onto_fuller_ones_or_left_alone() {
    let pool = |jobs: &[&str]| Pool::new("underused", "use POLICY : Pack").with_machine("a", 8, "", jobs);
    assert_eq!(
        pool(&["", ""]).with_machine("b", 8, "", &[""; 4]).with_machine("c", 8, "", &[]).rebalance_until_stable(),
        "0>b 1>b"
    );
    assert_eq!(
        pool(&[""]).with_machine("b", 8, "", &[""]).with_machine("c", 8, "", &[""]).rebalance_until_stable(),
        "0>b 2>b"
    );

    let pinned = r#"DisruptionBudget = "one"; DisruptionMinRunning = 1"#;
    for (description, jobs, job_count) in
        [("no capacity", ["", ""], 7), ("all idle", ["", ""], 0), ("a budget", ["", pinned], 4)]
    {
        let mut pool = pool(&jobs).with_machine("b", 8, "", &vec![""; job_count]);
        assert_eq!(pool.rebalance_until_stable(), "", "{description}");
        assert!(pool.list_skip_reasons().starts_with("not all of its machine's jobs can move"), "{description}");
    }
}

#[test]
fn an_old_job_moves_if_a_cycle_would_now_place_it_elsewhere() {
    let jobs = [50, 100, 200].map(|age| format!("Rank = TARGET.Speed | JobStart = {}", NOW - age));
    let pool = Pool::new("lifetime", "REBALANCE_LIFETIME = 60");
    let pool = pool.with_machine("a", 4, "Speed = 2", &jobs.each_ref().map(String::as_str));
    assert_eq!(pool.clone().with_machine("b", 4, "Speed = 3", &[]).rebalance_until_stable(), "2>b 1>b");
    assert_eq!(
        pool.with_machine("b", 4, "Speed = 1", &[]).list_skip_reasons(),
        "a cycle would match it to the same slot"
    );
}

#[test]
fn a_job_with_an_oscillating_rank_stops_moving() {
    let oscillating = "Rank = TARGET.Side != NumVacates % 2; NumVacates = 0";
    let mut pool = Pool::new("lifetime", "REBALANCE_LIFETIME = 60");
    pool = pool.with_machine("a", 1, "Side = 1", &[oscillating]).with_machine("b", 1, "Side = 0", &[]);
    let mut age_and_rebalance = || {
        pool.jobs[0].slot = Ad::new();
        pool.rebalance_until_stable()
    };
    assert_eq!([(); 4].map(|()| age_and_rebalance()), ["0>b", "0>a", "0>b", ""]);
}

#[test]
fn a_hosts_static_slots_count_together() {
    let slot = |name: &str, attributes: &str| {
        let host = name.split_once('@').unwrap().1;
        parse_ad(&format!(
            r#"Name = "{name}"; Machine = "{host}"; Cpus = 1; Memory = 128; Requirements = true; {attributes}"#
        ))
    };
    let busy = r#"RemoteUser = "ana@pool"; State = "Claimed"; Activity = "Busy"; SlotID = 2"#;
    let mut pool = Pool::new("overused", "NEGOTIATOR_POST_JOB_RANK = -MY.SlotID");
    (0..2).for_each(|_| pool.add_job(Some("a"), ""));
    let mut snapshot = pool.to_snapshot();
    snapshot.slots = vec![slot("1@a", busy), slot("2@a", busy), slot("1@b", "SlotID = 1"), slot("2@b", "SlotID = 1")];
    snapshot.jobs.iter_mut().zip(["1@a", "2@a"]).for_each(|(job, slot)| job.set("RemoteHost", slot));
    let plan = plan_moves(snapshot).unwrap();
    assert_eq!((format_moves(&plan), plan.skipped), ("0>1@b".into(), Vec::new()));
}

#[test]
fn invalid_knobs_are_reported() {
    for (strategies, config, problem) in [
        ("lifetime, taints", "", "there is no strategy `taints`"),
        ("", "REBALANCE_INTERVAL = 60", "REBALANCE_STRATEGIES is empty"),
        ("overused underused", "REBALANCE_UNDERUSED_BELOW = 0.9", "a machine could be both"),
        ("overused", "REBALANCE_OVERUSED_ABOVE = 80", "REBALANCE_OVERUSED_ABOVE"),
    ] {
        let policy = Config::parse(&Pool::new(strategies, config).config).and_then(|config| Policy::new(&config));
        let error = policy.unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}

fn generate_pool(rng: &mut fastrand::Rng) -> Pool {
    let mut strategies = ["requirements", "affinity", "spread", "overused", "underused", "lifetime"];
    rng.shuffle(&mut strategies);
    let preset = ["Pack", "Spread"][rng.usize(..2)];
    let config = format!("use POLICY : {preset}; REBALANCE_MAX_MOVES = 4; REBALANCE_LIFETIME = 60");
    let mut pool = Pool::new(&strategies[..rng.usize(1..=strategies.len())].join(" "), &config);
    for name in ["a", "b", "c", "d", "e"] {
        let rule = [DB, NEAR_DB, ANTI_AFFINITY, r#"JobLabels = "app"; Spread = "app:Rack""#][rng.usize(..4)];
        let mut maybe = |attributes: &'static str| if rng.u8(..3) == 0 { attributes } else { "Plain = true" };
        let job_attributes = [rule, NEEDS_SSD, BUDGET, "RequestCpus = 2", "RequestMemory = 2048"];
        let jobs = [(); 4].map(|()| job_attributes.map(&mut maybe).join("; "));
        let machine = format!("Ssd = {}; Rack = {}", rng.bool(), rng.u8(..3));
        pool = pool.with_machine(name, 8, &machine, &jobs.each_ref().map(String::as_str)[..rng.usize(..=4)]);
    }
    pool
}

/// `Pool::rebalance` asserts that each job reaches its planned destination.
#[test]
fn random_pools_converge_within_caps_and_budgets_in_any_ad_order() {
    let mut move_count = 0;
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pool = generate_pool(&mut rng);
        let is_replica: Vec<_> = pool.jobs.iter().map(|job| job.ad.contains("DisruptionBudget")).collect();
        let allowed_disruptions = is_replica.iter().filter(|flag| **flag).count().saturating_sub(2);
        let converges = (0..20).any(|_| {
            let mut shuffled = pool.to_snapshot();
            [&mut shuffled.slots, &mut shuffled.jobs].into_iter().for_each(|ads| rng.shuffle(ads));
            let plan = pool.rebalance();
            assert_eq!(plan_moves(shuffled).as_ref(), Some(&plan), "seed {seed}");
            let replicas = plan
                .moves
                .iter()
                .filter(|planned_move| is_replica[planned_move.candidate.job.cluster as usize])
                .count();
            assert!(plan.moves.len() <= 4 && replicas <= allowed_disruptions, "seed {seed}: {plan:?}");
            move_count += plan.moves.len();
            plan.moves.is_empty()
        });
        assert!(converges, "seed {seed}");
    }
    assert!(move_count > 100, "only {move_count} moves were tried");
}
