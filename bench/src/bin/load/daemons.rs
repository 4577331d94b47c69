//! The negotiator and schedd processes, in a temporary pool directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kuntur_client::PoolDir;
use kuntur_protocol::Daemon;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::units::{to_mebibytes, to_milliseconds};

/// The daemons are idle if they use less than 5% CPU during an interval of this length.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub struct Daemons {
    pub negotiator: Process,
    pub schedd: Process,
    pub pool_dir: PoolDir,
    kuntur: PathBuf,
    _directory: TempDir,
}

impl Daemons {
    pub async fn start(kuntur: &Path) -> Result<Daemons> {
        let directory = TempDir::new()?;
        let pool_dir = PoolDir::new(directory.path())?;
        let negotiator = Process::start(kuntur, &pool_dir, Daemon::Negotiator).await?;
        let schedd = Process::start(kuntur, &pool_dir, Daemon::Schedd).await?;
        Ok(Daemons { negotiator, schedd, pool_dir, kuntur: kuntur.to_owned(), _directory: directory })
    }

    pub async fn start_schedd(&mut self) -> Result<()> {
        self.schedd = Process::start(&self.kuntur, &self.pool_dir, Daemon::Schedd).await?;
        Ok(())
    }

    /// Returns a `kuntur` command that targets this pool.
    pub fn create_client_command(&self) -> Command {
        create_command(&self.kuntur, &self.pool_dir)
    }

    pub fn get_memory_report(&self) -> Result<Value> {
        Ok(
            json!({ "negotiator": to_mebibytes(self.negotiator.get_resident_bytes()?), "schedd": to_mebibytes(self.schedd.get_resident_bytes()?) }),
        )
    }

    /// Returns the cumulative CPU times of the negotiator and the schedd.
    pub fn get_cpu_times(&self) -> Result<[Duration; 2]> {
        Ok([self.negotiator.get_cpu_time()?, self.schedd.get_cpu_time()?])
    }

    /// Returns each daemon's CPU milliseconds since `before`, divided by `divisor`.
    pub fn get_cpu_report(&self, before: [Duration; 2], divisor: u32) -> Result<Value> {
        let now = self.get_cpu_times()?;
        let [negotiator, schedd] = [0, 1].map(|daemon| to_milliseconds((now[daemon] - before[daemon]) / divisor));
        Ok(json!({ "negotiator": negotiator, "schedd": schedd }))
    }

    /// Waits until both daemons are idle for `IDLE_CHECK_INTERVAL`.
    pub async fn wait_until_idle(&self) -> Result<()> {
        let get_total_cpu_time = || self.get_cpu_times().map(|[negotiator, schedd]| negotiator + schedd);
        loop {
            let before = get_total_cpu_time()?;
            tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
            if get_total_cpu_time()? - before < IDLE_CHECK_INTERVAL / 20 {
                return Ok(());
            }
        }
    }
}

fn create_command(kuntur: &Path, pool_dir: &PoolDir) -> Command {
    let mut command = Command::new(kuntur);
    command.env_clear().env("KUNTUR_DIR", pool_dir.path()).env("KUNTUR_LOG", "warn").stdin(Stdio::null());
    command
}

/// A child process that is killed on drop.
pub struct Process(Child);

impl Process {
    async fn start(kuntur: &Path, pool_dir: &PoolDir, daemon: Daemon) -> Result<Process> {
        let child = create_command(kuntur, pool_dir).arg(daemon.to_string()).stdout(Stdio::null()).spawn();
        let mut process = Process(child.with_context(|| format!("cannot run {}", kuntur.display()))?);
        while pool_dir.read_address(daemon)?.is_none() {
            ensure!(process.0.try_wait()?.is_none(), "the {daemon} did not start");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(process)
    }

    pub fn get_resident_bytes(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let resident = status.lines().find_map(|line| line.strip_circumfix("VmRSS:", "kB"));
        Ok(resident.context("a daemon has died")?.trim().parse::<u64>()? * 1024)
    }

    fn get_cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(Pid::from_raw(self.0.id().cast_signed()))?.now()?.into())
    }

    pub fn kill(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
