//! The state machine's runtime. `event_loop` drives the state machine, `connections` links it to the other daemons,
//! and `starter_pool` starts a `supervisor` task for each run.

mod ad_printer;
mod cleanup;
mod connections;
mod container_runtimes;
mod cron_runner;
mod disk;
mod event_loop;
mod execute;
mod failure;
mod gpu_monitor;
mod health;
mod identity;
mod input;
mod job_container;
mod job_gpus;
mod job_process;
pub mod local;
mod nvidia;
mod resource_monitor;
mod saved_drain;
mod schedd_addresses;
mod signals;
mod starter_pool;
mod starter_process;
mod submitter_lookup;
mod supervisor;
mod task;
mod tool;
mod transfer;
mod transfer_client;
mod uid_pool;
mod unreclaimable_memory;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use event_loop::EventLoop;
use execute::ExecuteEnvironment;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_model::Clock;
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_server::{raise_open_file_limit, run_on_dedicated_thread};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use saved_drain::SavedDrain;
use schedd_addresses::ScheddAddresses;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::machine::get_startd_name;
use crate::{Machine, Startd};

/// How long the first advertisement waits for the output of the cron jobs.
const INITIAL_CRON_TIMEOUT: Duration = Duration::from_secs(5);

/// The error with which [`serve`] asks its caller to execute the program again.
#[derive(Debug)]
pub struct RestartRequested;

impl fmt::Display for RestartRequested {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the startd stopped for a restart, which this command cannot perform")
    }
}

/// Call this before a restart, because jobs get the soft `RLIMIT_NOFILE` that the process starts with.
pub fn restore_open_file_limit() -> Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, raise_open_file_limit(), hard_limit)?)
}

/// Runs a startd until `stop` is cancelled, or a command or its policy stops it. Its starters are this executable: see
/// [`crate::starter_main`].
pub async fn serve(pool_directory: PoolDir, config: Config, stop: CancellationToken) -> Result<()> {
    run_on_dedicated_thread(stop, |stop| serve_on_current_thread(pool_directory, config, stop)).await
}

async fn serve_on_current_thread(pool_directory: PoolDir, config: Config, stop: CancellationToken) -> Result<()> {
    let config = config.for_daemon("STARTD");
    config.load_user_maps("STARTD")?.install("STARTD");
    let name = get_startd_name(&config)?;
    pool_directory.create()?;
    let _lock = pool_directory.lock(format!("startd-{name}"))?;
    let token = pool_directory.get_daemon_credentials(Identity { name: name.clone(), role: Role::Machine })?.token;
    let resolve_negotiators = pool_directory.create_negotiator_resolver(&config, token.clone())?;
    let schedd_addresses = ScheddAddresses::new(&pool_directory, &token);
    let execute = stop.run_until_cancelled(ExecuteEnvironment::acquire(&pool_directory, &config, &name)).await;
    let Some(execute) = execute else { return Ok(()) };
    let Some(gpus) = stop.run_until_cancelled(nvidia::discover_gpus(&config)).await else { return Ok(()) };
    let execute = Arc::new(execute?);
    let machine = execute.detect_machine(gpus?)?;

    let mut event_loop = EventLoop::new(schedd_addresses, config, machine, execute.clone())?;
    event_loop.restore_drain(SavedDrain::new(pool_directory, &name))?;
    let _health_monitor = event_loop.spawn_health_monitor();
    let probes = event_loop.spawn_runtime_probes(execute)?;
    stop.run_until_cancelled(timeout(INITIAL_CRON_TIMEOUT, event_loop.wait_for_cron_jobs())).await;
    let _negotiator = event_loop.connections.connect_to_negotiator(resolve_negotiators);

    stop.run_until_cancelled(event_loop.run()).await;
    drop(probes);
    let should_restart = event_loop.should_restart();
    event_loop.shut_down().await;
    anyhow::ensure!(!should_restart || stop.is_cancelled(), RestartRequested);
    Ok(())
}

/// Returns the errors and warnings that a startd on this host would report for `config`, assuming enough disk space and
/// cgroups.
pub async fn check_config(config: &Config) -> Result<Vec<kuntur_config::Error>> {
    config.load_user_maps("STARTD")?;
    let gpus = nvidia::discover_gpus(&config.for_daemon("STARTD")).await?;
    let machine = Machine { gpus, disk_kib: 1 << 40, has_cgroups: true, ..Machine::default() };
    Ok(Startd::new(config, machine, Clock::start().now())?.warnings().to_vec())
}
