//! The commands, and which runtime each needs.

mod backup;
mod config;
mod config_val;
mod daemons;
mod dag;
mod dashboard;
mod doctor;
mod eval;
mod groups_and_limits;
mod history;
mod import;
mod job_actions;
mod link;
mod machines;
mod manuals;
mod negotiate;
mod q;
mod qedit;
mod qusers;
mod rebalance;
mod reconfig;
mod run;
mod sharing;
mod simulate;
mod snapshot;
mod status;
mod submit;
mod tail;
mod userprio;
mod version;
mod wait;
mod watch_q;
mod why;

use std::path::PathBuf;
use std::{env, fmt, io};

use anyhow::Result;
use clap::{Args, Subcommand};
use kuntur_client::{Client, ClientError, PoolDir};
use kuntur_config::Config;
use kuntur_protocol::api::{GetConfig, JobAction};
use kuntur_protocol::credentials::Role;
use tokio::runtime::Builder;

use crate::address::Address;
use crate::condor_args::Dialect;
use crate::restart::restart_if_requested;

/// The commands that replace HTCondor's tools of the same names, and call a daemon.
pub const POOL_TOOLS: [&str; 23] = [
    "config_val",
    "continue",
    "drain",
    "history",
    "hold",
    "off",
    "prio",
    "q",
    "qedit",
    "qusers",
    "reconfig",
    "release",
    "restart",
    "rm",
    "status",
    "submit",
    "submit_dag",
    "suspend",
    "tail",
    "userprio",
    "vacate",
    "vacate_job",
    "watch_q",
];
const OFFLINE_TOOLS: [&str; 3] = ["dagman", "version", "wait"];

// `defer` builds the flags of only the subcommand that runs.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Submit jobs or a *.dag workflow, wait, and show their results; starts a pool for the duration if none is running
    Run(run::Run),
    /// Run a personal pool in the foreground, until SIGTERM or Ctrl-C
    Pool(daemons::Options),
    /// Run the manager of a shared pool; the first run initialises the pool and prints a join token for workers
    Manager(sharing::manager::Manager),
    /// Join a shared pool with a join token from its manager, and run the startd or schedd that the token is for
    Join(sharing::join::Join),
    /// Print a join token for a machine, a schedd, a user or an administrator of the shared pool
    Invite(sharing::tokens::Invite),
    /// List the shared pool's tokens and invitations
    Tokens(sharing::tokens::Tokens),
    /// Revoke a token or an invitation, immediately and on every daemon
    Revoke(sharing::tokens::Revoke),
    /// Print a user's token for a program that calls the daemons over HTTP, such as Prometheus
    Pass(sharing::pass::Pass),
    /// Copy this host's queue, accounts and secrets; the daemons may be running
    Backup(backup::Backup),
    /// Replace this host's state with a backup; cluster ids are not reused, and revoked tokens stay revoked
    Restore(backup::Restore),
    /// Run only the negotiator, which matches jobs to slots
    Negotiator(daemons::Options),
    /// Run only the schedd, which keeps the job queue
    Schedd(daemons::Options),
    /// Run only the startd, which runs jobs on this machine
    Startd(daemons::Options),
    /// Queue the jobs of a submit file
    Submit(submit::Submit),
    /// Queue the workflow in a DAG file
    #[command(name = "submit_dag", alias = "submit-dag")]
    SubmitDag(dag::SubmitDag),
    /// Pause or resume a running workflow, or retry its failed nodes
    Dag(dag::Control),
    /// The program of a DAG job
    #[command(hide = true)]
    Dagman(dag::Dagman),
    /// List the jobs in the queue
    Q(q::Q),
    /// Explain why a job is idle, running or held, or why a slot is idle or claimed
    Why(why::Why),
    /// List the pool's slots
    Status(status::Status),
    /// Open the pool's dashboard in a browser, until Ctrl-C
    Dashboard(dashboard::Dashboard),
    /// Remove jobs, and stop those that are running
    Rm(job_actions::Remove),
    /// Stop jobs, and keep them in the queue until they are released
    Hold(job_actions::Hold),
    /// Let held jobs run again
    Release(job_actions::TargetsWithReason),
    /// Stop the processes of running jobs, which keep their slots
    Suspend(job_actions::Targets),
    /// Resume jobs after `suspend`
    Continue(job_actions::Targets),
    /// Evict running jobs, which become idle again
    #[command(name = "vacate_job", alias = "vacate-job")]
    VacateJob(job_actions::VacateJob),
    /// Evict the jobs of machines or slots
    Vacate(machines::Vacate),
    /// Evict the jobs of machines, and stop them from accepting more
    Drain(machines::Drain),
    /// Drain machines, and then stop their startds
    Off(machines::Stop),
    /// Drain machines, and then restart their startds with the installed binary
    Restart(machines::Stop),
    /// Move running jobs that are no longer well placed, by the strategies in REBALANCE_STRATEGIES
    Rebalance(rebalance::Rebalance),
    /// Change job priority, which orders one user's own jobs: higher runs first
    Prio(job_actions::Prio),
    /// Change attributes of jobs in the queue
    Qedit(qedit::Qedit),
    /// List the jobs that have left the queue, newest first
    History(history::History),
    /// Wait until the jobs in an event log have finished
    Wait(wait::Wait),
    /// Show the progress of jobs, until Ctrl-C or an exit condition
    #[command(name = "watch_q", alias = "watch-q")]
    WatchQ(watch_q::WatchQ),
    /// Show the end of a running job's output
    Tail(tail::Tail),
    /// Show or change user priority, which sets each user's share of the pool: lower is better
    Userprio(userprio::Userprio),
    /// List a schedd's users, or disable or enable one
    Qusers(qusers::Qusers),
    /// Take over the accounts or the job history of an HTCondor pool
    Import(import::Import),
    /// Reload the daemons' configuration
    Reconfig,
    /// Show configuration values
    #[command(name = "config_val", alias = "config-val")]
    ConfigVal(config_val::ConfigVal),
    /// Check a configuration file for mistakes, as `config check FILE`
    Config(config::Config),
    /// Diagnose a pool that does not run jobs: show the first failed check and its fix
    Doctor(doctor::Doctor),
    /// Evaluate ClassAd expressions
    Eval(eval::Eval),
    /// Save the running pool as files, for `negotiate`
    Snapshot(snapshot::Snapshot),
    /// Show what one cycle would decide for a pool saved as files, or compare two policies on it; changes nothing
    Negotiate(negotiate::Negotiate),
    /// Replay past jobs or a trace under a policy, and report wait times, utilisation, shares and lost work; changes
    /// nothing
    Simulate(simulate::Simulate),
    /// Create links named condor_q, condor_submit and so on, for scripts and clients that call HTCondor's tools
    Link(link::Link),
    /// Print a shell completion script
    Completions(manuals::Completions),
    /// Write a man page for each command
    Manpages(manuals::Manpages),
    /// Show the version
    Version,
}

impl Command {
    pub fn run(self, dialect: Dialect) -> Result<()> {
        match self {
            Command::Run(command) => run_multi_threaded(command.run()),
            Command::Pool(options) => restart_if_requested(run_multi_threaded(options.run_personal_pool()), "pool"),
            Command::Manager(command) => run_multi_threaded(command.run()),
            Command::Join(command) => {
                let restart_command = command.get_restart_command();
                restart_if_requested(run_multi_threaded(command.run()), restart_command)
            }
            Command::Invite(command) => run_single_threaded(command.run()),
            Command::Tokens(command) => run_single_threaded(command.run(dialect)),
            Command::Revoke(command) => run_single_threaded(command.run()),
            Command::Pass(command) => run_single_threaded(command.run()),
            Command::Backup(command) => command.run(),
            Command::Restore(command) => command.run(),
            Command::Negotiator(options) => run_multi_threaded(options.run(kuntur_negotiator::serve)),
            Command::Schedd(options) => run_multi_threaded(options.run(crate::pool::serve_schedd)),
            Command::Startd(options) => {
                restart_if_requested(run_multi_threaded(options.run(kuntur_startd::serve)), "startd")
            }
            Command::Submit(command) => run_single_threaded(command.run(dialect)),
            Command::SubmitDag(command) => run_single_threaded(command.run(dialect)),
            Command::Dag(command) => run_single_threaded(command.run()),
            Command::Dagman(command) => run_single_threaded(command.run()),
            Command::Q(command) => run_single_threaded(command.run(dialect)),
            Command::Why(command) => run_single_threaded(command.run()),
            Command::Status(command) => run_single_threaded(command.run(dialect)),
            Command::Dashboard(command) => run_single_threaded(command.run()),
            Command::Rm(command) => run_single_threaded(command.run()),
            Command::Hold(command) => run_single_threaded(command.run()),
            Command::Release(jobs) => run_single_threaded(jobs.run(|reason| JobAction::Release { reason }, "released")),
            Command::Suspend(jobs) => run_single_threaded(jobs.run(JobAction::Suspend, "suspended")),
            Command::Continue(jobs) => run_single_threaded(jobs.run(JobAction::Continue, "continued")),
            Command::VacateJob(command) => run_single_threaded(command.run()),
            Command::Vacate(command) => run_single_threaded(command.run()),
            Command::Drain(command) => run_single_threaded(command.run()),
            Command::Off(command) => run_single_threaded(command.run(false)),
            Command::Restart(command) => run_single_threaded(command.run(true)),
            Command::Rebalance(command) => run_single_threaded(command.run()),
            Command::Prio(command) => run_single_threaded(command.run(dialect)),
            Command::Qedit(command) => run_single_threaded(command.run()),
            Command::History(command) => run_single_threaded(command.run(dialect)),
            Command::Wait(command) => command.run(dialect),
            Command::WatchQ(command) => run_single_threaded(command.run()),
            Command::Tail(command) => run_single_threaded(command.run()),
            Command::Userprio(command) => run_single_threaded(command.run(dialect)),
            Command::Reconfig => run_single_threaded(reconfig::run()),
            Command::ConfigVal(command) => command.run(),
            Command::Config(command) => run_single_threaded(command.run()),
            Command::Qusers(command) => run_single_threaded(command.run(dialect)),
            Command::Import(command) => command.run(),
            Command::Doctor(command) => run_single_threaded(command.run()),
            Command::Snapshot(command) => run_single_threaded(command.run()),
            Command::Eval(command) => command.run(),
            Command::Negotiate(command) => command.run(),
            Command::Simulate(command) => command.run(),
            Command::Link(command) => command.run(),
            Command::Completions(command) => command.run(),
            Command::Manpages(command) => command.run(),
            Command::Version => version::run(dialect),
        }
    }
}

/// Client commands start no threads, which keeps their startup fast.
fn run_single_threaded<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    Builder::new_current_thread().enable_all().build()?.block_on(command)
}

fn run_multi_threaded(command: impl Future<Output = Result<()>>) -> Result<()> {
    Builder::new_multi_thread().enable_all().build()?.block_on(command)
}

/// Creates a client of the pool in `KUNTUR_DIR`.
fn create_client() -> Result<Client> {
    Ok(Client::new(PoolDir::from_env()?).for_schedd(Address::get_selected_daemon()))
}

/// Creates a client for machine commands. On a worker with no admin token, it uses the machine's own token.
fn create_admin_client() -> Result<Client> {
    let client = create_client()?;
    Ok(client.as_machine(Role::Admin).map_or(client, |(machine_client, _)| machine_client))
}

/// Returns the running pool's configuration, or else the one that a pool would start with. On a host that has joined a
/// shared pool, returns that host's own configuration.
pub fn get_effective_config() -> Result<Config> {
    let dir = PoolDir::from_env()?;
    if !dir.has_key() && dir.path().join(sharing::CONFIG_FILE).exists() && dir.is_shared() {
        return ConfigFile::default().load_shared(&dir, "");
    }
    match run_single_threaded(async { Ok(create_client()?.call(&GetConfig).await) })? {
        Err(ClientError::NotRunning { .. } | ClientError::NoCredential { .. }) => ConfigFile::default().load(),
        result => Ok(result?),
    }
}

#[derive(Args, Default)]
struct ConfigFile {
    /// The configuration file; by default, the one that KUNTUR_CONFIG names
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    fn path(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| env::var_os("KUNTUR_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from))
    }

    /// Returns the defaults if there is no file.
    fn load(&self) -> Result<Config> {
        Ok(Config::load(self.path().as_deref())?)
    }

    fn load_shared(&self, dir: &PoolDir, defaults: &str) -> Result<Config> {
        let path = self.path().map_or_else(|| sharing::ensure_host_config_file(dir), Ok)?;
        Ok(Config::load_with_defaults(&(sharing::build_default_config(dir)? + defaults), &path)?)
    }
}

/// An error that the command has already printed, so that only the exit status is left to set.
#[derive(Debug)]
pub struct AlreadyReported;

impl AlreadyReported {
    /// Returns this error unless `succeeded`. It takes precedence over `write_result`, because a closed pipe alone
    /// exits with status 0.
    fn unless(succeeded: bool, write_result: io::Result<()>) -> Result<()> {
        if succeeded { Ok(write_result?) } else { Err(anyhow::Error::msg(AlreadyReported)) }
    }
}

impl fmt::Display for AlreadyReported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the command failed")
    }
}
