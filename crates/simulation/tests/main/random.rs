//! Random pools, commands and faults, with the invariants checked after every event.
//!
//! `SEEDS=0..10000` replaces the default seeds, and `TRACE=1` prints every message.

use std::panic::catch_unwind;
use std::time::Duration;

use fastrand::Rng;
use kuntur_classad::Ad;
use kuntur_model::AccountEdit;
use kuntur_protocol::api::JobAction;
use kuntur_protocol::messages::{MachineCommand, VacateMode};
use kuntur_simulation::{EXIT_DELAY_SECONDS, Host, PoolSpec, RUN_SECONDS, RunEnd, RunRecord, ShutdownMode, Simulation};

use crate::fixture::{DAY, build_job_ad, seconds, to_config_lines};

const SUBMITTERS: [&str; 5] = ["ana", "ben", "a.cho", "a.x.dev", "b.eve"];
const TIMERS: &str = "UID_DOMAIN = pool; JOB_DEFAULT_LEASE_DURATION = 120; MATCH_TIMEOUT = 30; CLASSAD_LIFETIME = 200; \
    NEGOTIATOR_INTERVAL = 100; PRIORITY_HALFLIFE = 600";
/// Job policies, each of which lets the job finish eventually.
const POLICIES: [&str; 12] = [
    "",
    "",
    "",
    "",
    "",
    "",
    "OnExitRemove = NumJobCompletions > 2",
    "OnExitHold = NumHolds < 2; PeriodicRelease = true",
    "PeriodicHold = NumHolds < 3 && JobStatus == 2; PeriodicRelease = NumHolds > 0",
    "PeriodicVacate = NumVacates < 2 && RemoteWallClockTime > 5",
    "JobMaterializeLimit = 2",
    "JobMaterializeMaxIdle = 1",
];
/// Longer than any fault, lease or timeout.
const IDLE_PERIOD: Duration = Duration::from_secs(500);

/// A few ordinary seeds, and some that reach edge cases: displaced claims under limits, and races with suspension.
const DEFAULT_SEEDS: [u64; 16] = [0, 2, 3, 4, 5, 6, 52, 121, 335, 381, 427, 922, 1039, 1366, 1446, 5662];

fn get_seeds() -> Vec<u64> {
    let Ok(range) = std::env::var("SEEDS") else { return DEFAULT_SEEDS.into() };
    let (first, end) = range.split_once("..").expect("SEEDS is like 0..10000");
    (first.parse().unwrap()..end.parse().unwrap()).collect()
}

#[test]
fn invariants_hold_in_random_pools() {
    if std::env::var_os("TRACE").is_some() {
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).without_time().with_ansi(false).init();
    }
    let mut failed = Vec::new();
    let mut counts = [0; 4];
    for seed in get_seeds() {
        let Ok(runs) = catch_unwind(|| run_random_pool(seed)) else {
            eprintln!("to reproduce: SEEDS={seed}..{}", seed + 1);
            failed.push(seed);
            continue;
        };
        for run in runs {
            let finished = matches!(run.ended, Some((_, RunEnd::Finished)));
            let flags = [true, finished, run.preempted.is_some(), run.suspension_count > 0];
            for (count, flag) in counts.iter_mut().zip(flags) {
                *count += usize::from(flag);
            }
        }
    }
    println!("runs started, finished, preempted and suspended: {counts:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    assert!(
        get_seeds() != DEFAULT_SEEDS || !counts.contains(&0),
        "the default seeds must cover starts, completions, preemptions and suspensions: {counts:?}"
    );
}

#[test]
fn the_same_seed_gives_the_same_run() {
    assert_eq!(run_random_pool(1), run_random_pool(1));
}

fn run_random_pool(seed: u64) -> Vec<RunRecord> {
    let mut generator = Generator(
        Rng::with_seed(seed),
        Features { gangs: seed % 4 == 1, placement: seed % 8 / 2 == 2, short_jobs: seed % 16 == 2 },
    );
    let startds = (0..generator.0.usize(1..=4)).map(|_| generator.generate_machine()).collect();
    let spec = PoolSpec {
        config: generator.generate_config(),
        schedd_count: generator.0.usize(1..=2),
        startd_configs: startds,
        verifies_cycles: true,
    };
    tracing::trace!("{spec:?}");
    let mut pool = Simulation::new(&spec, seed).unwrap();
    let has_faults = !seed.is_multiple_of(3);
    for _ in 0..generator.0.u32(20..60) {
        // A command fails if its daemon is down.
        let _ = if has_faults && generator.one_in(3) {
            generator.inject_random_fault(&mut pool)
        } else {
            generator.run_random_command(&mut pool, &spec)
        };
        // Short pauses make the next command arrive in the middle of a message exchange.
        let max_pause = if generator.1.short_jobs {
            generator.pick([0.002, 0.01, 0.1, 0.1, 5.0])
        } else {
            generator.pick([0.002, 0.01, 1.0, 30.0, 90.0])
        };
        pool.run_for(Duration::from_secs_f64(max_pause * generator.0.f64())).unwrap();
    }
    if has_faults {
        pool.set_max_message_delay(Duration::from_millis(1));
    }
    clear_faults(&mut pool);
    pool.run_until_idle(IDLE_PERIOD, seconds(2 * DAY)).unwrap();
    pool.runs().to_vec()
}

/// Waits until all faults have ended, then releases every job and cancels every drain.
fn clear_faults(pool: &mut Simulation) {
    pool.cancel_restarts();
    pool.run_for(IDLE_PERIOD).unwrap();
    for (job, _) in pool.list_jobs() {
        pool.apply_job_action(job, JobAction::Release { reason: None }).unwrap();
    }
    for startd in pool.hosts().into_iter().filter(|host| matches!(host, Host::Startd(_))) {
        pool.send_machine_command(startd, MachineCommand::CancelDrain).unwrap();
    }
}

struct Generator(Rng, Features);

struct Features {
    gangs: bool,
    /// Affinities, time limits and a short `RESERVATION_WAIT`.
    placement: bool,
    /// Many jobs of a few milliseconds, which claims prefetch.
    short_jobs: bool,
}

impl Generator {
    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.0.usize(..N)]
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.0.u32(..odds) == 0
    }

    fn generate_config(&mut self) -> String {
        let quota_a = self.0.u32(1..8);
        let quota_a_x = self.0.u32(..4);
        let fraction_b = self.pick([0.1, 0.5, 1.0]);
        let groups = format!(
            "GROUP_NAMES = a, a.x, b; GROUP_QUOTA_a = {quota_a}; GROUP_QUOTA_a.x = {quota_a_x}; GROUP_QUOTA_DYNAMIC_b = {fraction_b}; \
             GROUP_ACCEPT_SURPLUS = {}; GROUP_ACCEPT_SURPLUS_a.x = {}",
            self.0.bool(),
            self.0.bool()
        );
        let settings = [
            TIMERS,
            &format!("RED_LIMIT = {}; BLUE_LIMIT = {}", self.0.u32(1..5), self.0.u32(..6)),
            self.pick(["", &groups]),
            self.pick([
                "",
                "PREEMPTION_REQUIREMENTS = true",
                "PREEMPTION_REQUIREMENTS = RemoteUserPrio > SubmitterUserPrio * 1.2",
            ]),
            self.pick(["", "", "PREEMPTION_MAX_SHARE_PER_MINUTE = 0.2; PREEMPTION_RECLAIM_FRACTION = 0.5"]),
            self.pick(["", "", "NEGOTIATOR_POST_JOB_RANK = MY.Cpus"]),
            if self.one_in(12) { "NEGOTIATOR_CONSIDER_PREEMPTION = false" } else { "" },
            if self.1.placement { self.pick(["RESERVATION_WAIT = 0", "RESERVATION_WAIT = 20"]) } else { "" },
        ];
        to_config_lines(&settings.join("; "))
    }

    fn generate_machine(&mut self) -> String {
        let cores = self.pick([2, 4, 4, 8]);
        let size = format!("NUM_CPUS = {cores}; MEMORY = {}", cores * self.pick([512, 1024]));
        let mixed_slots = "SLOT_TYPE_1 = cpus=1, mem=512, disk=10%; NUM_SLOTS_TYPE_1 = 1; \
            SLOT_TYPE_2 = cpus=auto, mem=auto, disk=auto; NUM_SLOTS_TYPE_2 = 1; SLOT_TYPE_2_PARTITIONABLE = true";
        let settings = [
            size.as_str(),
            self.pick(["", "", "SUSPEND_VICTIMS = true", "NUM_SLOTS = 2", mixed_slots]),
            self.pick(["", "RANK = TARGET.Urgent", "RANK = TARGET.Urgent", r#"RANK = TARGET.Owner == "ben""#]),
            self.pick(["", "", "START = Memory >= 256", "START = TARGET.Urgent != 1"]),
            self.pick(["", "MAXJOBRETIREMENTTIME = 20", "MAXJOBRETIREMENTTIME = 200"]),
            self.pick(["", "MachineMaxVacateTime = 10"]),
            self.pick(["", "", "CLAIM_WORKLIFE = 0", "CLAIM_WORKLIFE = 100"]),
        ];
        to_config_lines(&settings.join("; "))
    }

    fn submit(&mut self, pool: &mut Simulation, schedd: Host) -> anyhow::Result<()> {
        let submitter = self.pick(SUBMITTERS);
        let attributes = format!(
            r#"AccountingGroup = "{submitter}"; RequestCpus = {}; RequestMemory = {}; Urgent = {}; JobPrio = {};
               ConcurrencyLimits = "{}"; {EXIT_DELAY_SECONDS} = {}; Requirements = {}; {}; {}"#,
            self.pick([1, 1, 1, 2, 4]),
            self.pick([128, 128, 500, 1024]),
            self.pick([0, 0, 1, 2]),
            self.pick([0, 0, 0, 5]),
            self.pick(["", "", "", "red", "blue", "red, blue:2"]),
            self.pick([0, 3, 50]),
            self.pick(["true", "true", "true", "TARGET.Memory > 1000", "TARGET.Cpus >= 4", "TARGET.PartitionableSlot"]),
            self.pick(["", "", "Rank = TARGET.Memory", r#"DisruptionBudget = "web"; DisruptionMinRunning = 1"#]),
            self.pick(POLICIES),
        );
        let attributes =
            if self.1.gangs && self.0.bool() { format!("{}; {attributes}", self.generate_gang()) } else { attributes };
        let attributes =
            if self.1.placement { format!("{}; {attributes}", self.generate_placement()) } else { attributes };
        let owner = submitter.rsplit('.').next().unwrap();
        if self.1.short_jobs {
            let run_seconds = self.pick([0.001, 0.001, 0.004, 0.015, 0.2]);
            let job = build_job_ad(0, &attributes).with(RUN_SECONDS, run_seconds);
            return pool.submit(schedd, owner, job, self.pick([2, 30, 100])).map(drop);
        }
        pool.submit(schedd, owner, build_job_ad(self.pick([1, 20, 100, 300]), &attributes), self.0.u32(1..6)).map(drop)
    }

    fn generate_placement(&mut self) -> String {
        let rule = self.pick(["Other", "Other", "AntiAffinity", "Affinity", "Spread"]);
        let label = self.pick(["x", "y"]);
        let limit = self.pick(["undefined", "50000", "100000"]);
        format!(r#"JobLabels = "{label}"; {rule} = "{label}"; AllowedExecuteDuration = {limit}"#)
    }

    fn generate_gang(&mut self) -> String {
        let on_loss = self.pick(["restart", "restart", "wait", "fail"]);
        let min_size = self.0.u32(1..5);
        let rule = self.pick(["fill_up", "round_robin", "fill_up", "one_host", "1"]);
        format!(
            r#"JobUniverse = 11; MinHosts = {min_size}; MaxHosts = {}; AllocationRule = "{}"; OnMemberLoss = "{on_loss}";
               ReplacementTimeout = {}; ParallelShutdownPolicy = "{}""#,
            min_size + self.pick([0, 0, 2]),
            if on_loss == "wait" { "fill_up" } else { rule },
            self.pick([10, 200]),
            self.pick(["WAIT_FOR_NODE0", "WAIT_FOR_ALL"]),
        )
    }

    fn run_random_command(&mut self, pool: &mut Simulation, spec: &PoolSpec) -> anyhow::Result<()> {
        let schedd = self.0.usize(..spec.schedd_count);
        let startd = Host::Startd(self.0.usize(..spec.startd_configs.len()));
        let mode = self.pick([VacateMode::Graceful, VacateMode::Quick, VacateMode::Fast]);
        match self.0.u32(..20) {
            0..9 => self.submit(pool, Host::Schedd(schedd)),
            9..14 => self
                .0
                .choice(pool.list_jobs())
                .map_or(Ok(()), |(job, _)| pool.apply_job_action(job, self.generate_action())),
            14 => {
                pool.send_machine_command(startd, MachineCommand::Drain { mode, resume: self.0.bool(), reason: None })
            }
            15 => pool.send_machine_command(startd, MachineCommand::Vacate { slot: None, mode }),
            16 => pool.send_machine_command(startd, MachineCommand::CancelDrain),
            17 => pool.reconfigure(&self.generate_config()),
            _ => pool.edit_account(&format!("{}@pool", self.pick(SUBMITTERS)), self.generate_account_edit()),
        }
    }

    fn generate_action(&mut self) -> JobAction {
        match self.0.u32(..7) {
            0 => JobAction::Remove { reason: None },
            1 => JobAction::Hold { reason: None, subcode: 0 },
            2 => JobAction::Release { reason: None },
            3 => JobAction::Vacate { fast: self.0.bool() },
            4 => JobAction::ForceRemove,
            5 => JobAction::Edit { attributes: Ad::new().with("RequestMemory", self.pick([128, 500, 1024])) },
            _ => JobAction::SetPriority(self.0.i32(-5..10)),
        }
    }

    fn generate_account_edit(&mut self) -> AccountEdit {
        let amount = f64::from(self.0.u32(1..5));
        let ceiling = AccountEdit::Ceiling(Some(amount));
        let floor = AccountEdit::Floor(amount);
        self.pick([ceiling, ceiling, AccountEdit::Ceiling(None), floor, AccountEdit::Factor(amount * amount * 100.0)])
    }

    fn inject_random_fault(&mut self, pool: &mut Simulation) -> anyhow::Result<()> {
        let hosts = pool.hosts();
        let random_host = hosts[self.0.usize(..hosts.len())];
        let host = self.pick([Host::Negotiator, random_host, random_host]);
        let duration = seconds(self.pick([0, 0, 2, 40, 300]));
        match self.0.u32(..8) {
            0..3 => pool.restart(
                host,
                self.pick([ShutdownMode::Graceful, ShutdownMode::Crash, ShutdownMode::CrashAfterCommit]),
                duration,
            )?,
            3..6 => pool.partition(host, hosts[self.0.usize(..hosts.len())], duration),
            6 => {
                for other in hosts {
                    pool.partition(host, other, duration);
                }
            }
            _ => pool.set_max_message_delay(Duration::from_millis(self.pick([1, 200, 5000, 40_000]))),
        }
        Ok(())
    }
}
