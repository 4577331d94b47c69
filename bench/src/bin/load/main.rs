//! Puts a real negotiator and a real schedd under the load of a large pool, and prints the measurements as JSON.
//!
//! [`daemons`] runs the two processes, [`machines`] and [`users`] connect to them on loopback, and [`phases`],
//! [`queries`] and [`churn`] take the measurements.

mod churn;
mod daemons;
mod machines;
mod phases;
mod queries;
mod units;
mod users;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Parser, value_parser};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::daemons::Daemons;
use crate::machines::Fleet;
use crate::users::Users;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures a negotiator and a schedd that serve simulated machines and users
#[derive(Parser)]
struct Options {
    /// The `kuntur` binary
    kuntur: PathBuf,
    /// Machines that the jobs fill. An extra 1% is reserved for the single jobs
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    machines: u32,
    /// Slots of each machine
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    cores: u32,
    /// Divide each machine into static slots instead of one partitionable slot
    #[arg(long)]
    static_slots: bool,
    /// Jobs in the queue, and also in the history
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
    jobs: u32,
    /// Jobs of each cluster
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    cluster_size: u32,
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    users: u32,
    /// Single jobs whose submit-to-match latency is measured
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    singles: u32,
    /// How long the idle daemons are sampled. Their slowest timer is one minute
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u64).range(1..))]
    idle_seconds: u64,
    /// Jobs that each have a unique submitter, attribute names and expressions
    #[arg(long, default_value_t = 20_000)]
    novelties: u32,
    /// Fail if the run takes longer than this
    #[arg(long, default_value_t = 1200)]
    timeout_seconds: u64,
}

/// A pool under load.
struct Pool {
    options: Options,
    daemons: Daemons,
    fleet: Fleet,
    users: Users,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let limit = Duration::from_secs(options.timeout_seconds);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // On every exit path, dropping the pool kills the daemons.
    let report = tokio::select! {
        report = measure(options) => report?,
        () = tokio::time::sleep(limit) => bail!("the run did not end in {limit:?}"),
        _ = terminate.recv() => bail!("terminated"),
        _ = interrupt.recv() => bail!("interrupted"),
    };
    println!("{report:#}");
    Ok(())
}

async fn measure(options: Options) -> Result<Value> {
    let Options { machines, cores, jobs, users, .. } = options;
    let mut report =
        json!({ "size": { "machines": machines, "slots": machines * cores, "jobs": jobs, "users": users } });
    let mut record_phase = |phase: &str, measurements: Value| {
        eprintln!("{phase}: {measurements}");
        report[phase] = measurements;
    };
    let mut pool = Pool::start(options).await?;
    record_phase("queue", pool.queue_jobs().await?);
    record_phase("fill", pool.fill().await?);
    record_phase("submit_to_match", pool.time_single_jobs().await?);
    record_phase("idle", pool.measure_idle().await?);
    record_phase("with_load_updates", pool.measure_with_load_updates().await?);
    record_phase("dashboard", pool.time_dashboard().await?);
    let (ended_cluster, stalls) = pool.end_jobs().await?;
    record_phase("large_commands", stalls);
    record_phase("queries", pool.time_queries(ended_cluster).await?);
    record_phase("with_slow_readers", pool.time_with_slow_readers(ended_cluster).await?);
    record_phase("schedd_restart", pool.restart_schedd().await?);
    record_phase("churn", Pool::start(pool.stop()).await?.measure_churn().await?);
    Ok(report)
}

impl Pool {
    async fn start(options: Options) -> Result<Pool> {
        let daemons = Daemons::start(&options.kuntur).await?;
        // Raised after the daemons start, so that they do not inherit the higher limit.
        kuntur_server::raise_open_file_limit();
        Ok(Pool {
            fleet: Fleet::new(daemons.pool_dir.clone()),
            users: Users::new(daemons.pool_dir.clone()),
            daemons,
            options,
        })
    }

    fn stop(self) -> Options {
        self.options
    }
}
