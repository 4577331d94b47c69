//! A test fixture that sets up and inspects a simulated pool.

use std::time::Duration;

use kuntur_classad::Ad;
use kuntur_simulation::{EXIT_DELAY_SECONDS, GlobalJobId, Host, PoolSpec, RUN_SECONDS, RunEnd, RunRecord, Simulation};

pub const MINUTE: u64 = 60;
pub const HOUR: u64 = 3600;
pub const DAY: u64 = 24 * HOUR;
pub const PRIORITY_PREEMPTION: &str = "PREEMPTION_REQUIREMENTS = true";

/// Lengthens the periodic timers, whose work events also trigger, so that simulating days is fast.
const BASE_CONFIG: &str = "UID_DOMAIN = pool; NEGOTIATOR_INTERVAL = 86400; JOB_DEFAULT_LEASE_DURATION = 864000";

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Converts `A = 1; B = 2` to one line per setting.
pub fn to_config_lines(text: &str) -> String {
    text.replace("; ", "\n")
}

/// Builds the ad of a one-core job. `attributes` overrides the defaults.
pub fn build_job_ad(run_seconds: u64, attributes: &str) -> Ad {
    let defaults = format!(
        "RequestCpus = 1; RequestMemory = 128; RequestDisk = 1; {RUN_SECONDS} = {run_seconds}; {EXIT_DELAY_SECONDS} = 0;
         Requirements = TARGET.Cpus >= RequestCpus && TARGET.Memory >= RequestMemory"
    );
    let mut ad: Ad = format!("[{defaults}]").parse().unwrap();
    ad.update(&format!("[{attributes}]").parse().unwrap());
    ad
}

pub struct Fixture(pub Simulation);

impl Fixture {
    /// Starts a pool with one schedd, and one partitionable slot for each core count in `machines`.
    pub fn new(config: &str, machines: &[u32]) -> Fixture {
        let startds = machines.iter().map(|cores| format!("NUM_CPUS = {cores}\nMEMORY = {}", cores * 1024)).collect();
        let spec = PoolSpec {
            config: to_config_lines(&format!("{BASE_CONFIG}; {config}")),
            schedd_count: 1,
            startd_configs: startds,
            verifies_cycles: false,
        };
        let mut fixture = Fixture(Simulation::new(&spec, 1).unwrap());
        fixture.advance(1);
        fixture
    }

    pub fn submit(&mut self, owner: &str, count: u32, run_seconds: u64, attributes: &str) -> GlobalJobId {
        self.0.submit(Host::Schedd(0), owner, build_job_ad(run_seconds, attributes), count).unwrap()
    }

    pub fn advance(&mut self, duration_seconds: u64) {
        self.0.run_for(seconds(duration_seconds)).unwrap();
    }

    pub fn list_runs(&self, submitter: &str) -> impl Iterator<Item = &RunRecord> {
        self.0.runs().iter().filter(move |run| run.submitter.strip_suffix("@pool") == Some(submitter))
    }

    pub fn count_running(&self, submitter: &str) -> usize {
        self.list_runs(submitter).filter(|run| run.ended.is_none()).count()
    }

    pub fn count_finished(&self, submitter: &str) -> usize {
        self.list_runs(submitter).filter(|run| matches!(run.ended, Some((_, RunEnd::Finished)))).count()
    }

    /// Returns the number of processes that have received a termination signal.
    pub fn count_evictions(&self) -> usize {
        self.0.runs().iter().filter(|run| run.signalled.is_some()).count()
    }

    pub fn get_account_value(&mut self, submitter: &str, attribute: &str) -> f64 {
        let name = Some(format!("{submitter}@pool"));
        let account = self.0.list_accounts().unwrap().into_iter().find(|account| account.string("Name") == name);
        account.unwrap().number(attribute).unwrap()
    }

    /// Runs until no job runs any more, and checks the final state.
    pub fn run_until_idle(&mut self) {
        self.0.run_until_idle(seconds(HOUR), seconds(100 * DAY)).unwrap();
    }
}
