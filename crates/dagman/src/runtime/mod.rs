//! The program of a DAG job. It starts or recovers the engine, and then runs the `event_loop`.
//!
//! It never retries a call that may have had an effect. It exits with [`RESTART_EXIT_CODE`] instead, so that the schedd
//! starts it again and it learns the outcome from its journal.

mod event_loop;
mod node_jobs;
mod schedd;
mod scripts;

use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result};
use event_loop::EventLoop;
use kuntur_classad::Ad;
use kuntur_client::{Client, ClientError};
use kuntur_config::Config;
use kuntur_model::dag::{DagEntry, attr as dag_attr};
use kuntur_model::{Clock, JobId, RunId, SCHEDULER_UNIVERSE, attr};
use node_jobs::NodeJobBuilder;
use schedd::ScheddSession;

use crate::engine::{DagStatus, Record, decode_records};
use crate::files::{Durability, remove_if_present, replace_file};
use crate::output::{DebugLog, LockFile, Outputs, RunIdentity, get_next_rescue_name};
use crate::submit_file::{find_rescue_file, load_config};
use crate::{Dag, DagFiles, DagOptions, Engine, Settings};

const FAILURE_EXIT_CODE: u8 = 1;
const RESTART_EXIT_CODE: u8 = 3;
const ENVIRONMENT_PREFIX: &str = "_CONDOR_";

/// Runs the workflow in `dag_files` as the job that started this process, and returns its exit code.
pub async fn run_dag_job(client: &Client, dag_files: Vec<String>, options: DagOptions) -> Result<u8> {
    let job = read_own_job_ad().context("this program runs only as a DAG job; use `kuntur submit_dag`")?;
    let id = JobId::from_ad(&job).context("the job ad has no id")?;
    let attempt = job.int(&*attr::NUM_SHADOW_STARTS).unwrap_or(0) as u32;
    let files = DagFiles::new(env::current_dir()?, dag_files, &options);
    let log_name = env::var("_CONDOR_DAGMAN_LOG").unwrap_or_else(|_| files.get_debug_log_name());
    let mut log = DebugLog::open(&files.to_path(log_name))?;
    let pid = std::process::id();
    log.write_line(format_args!("** condor_scheduniv_exec.{id} (CONDOR_DAGMAN) STARTING UP"));
    log.write_line(format_args!("** {}", kuntur_model::version::format_condor_version()));
    log.write_line(format_args!("** PID = {pid}"));
    log.flush();

    let mut session = ScheddSession::new(client, RunId { job: id, attempt });
    let exit_code = match start_and_run(&mut session, &job, files, options, &mut log).await {
        Ok(exit_code) => exit_code,
        Err(error) => report_failure(&session, &mut log, error).await,
    };
    log.write_line(format_args!(
        "**** condor_scheduniv_exec.{id} (condor_DAGMAN) pid {pid} EXITING WITH STATUS {exit_code}"
    ));
    log.flush();
    Ok(exit_code)
}

fn read_own_job_ad() -> Result<Ad> {
    let job: Ad = fs::read_to_string(env::var("_CONDOR_JOB_AD")?)?.parse()?;
    let is_dag_job = job.int(&*attr::JOB_UNIVERSE) == Some(SCHEDULER_UNIVERSE) && job.int(&*attr::PROC_ID) == Some(0);
    anyhow::ensure!(is_dag_job, "its job is not the first of a cluster in the scheduler universe");
    Ok(job)
}

/// Returns the exit code for `error`. A DAG job that has started its workflow is held, which keeps its journal and its
/// node jobs.
async fn report_failure(session: &ScheddSession<'_>, log: &mut DebugLog, error: anyhow::Error) -> u8 {
    log.write_line(format_args!("ERROR: {error:#}"));
    if error.is::<ClientError>() {
        return RESTART_EXIT_CODE;
    }
    let journal = schedd::read_whole_journal(session.client, session.get_dag_id()).await;
    if !journal.is_ok_and(|(entries, _)| matches!(find_start_record(&entries), Ok(None))) {
        log.flush();
        let result = session.hold_own_job(format!("{:.1000}", format!("{error:#}"))).await;
        log.write_if_error(result.map_err(Into::into));
        return RESTART_EXIT_CODE;
    }
    let attributes =
        Ad::new().with(&*dag_attr::DAG_STATUS, DagStatus::Error as i64).with("DAG_Error", format!("{error:#}"));
    log.write_if_error(session.edit_own_job(attributes).await.map_err(Into::into));
    FAILURE_EXIT_CODE
}

async fn start_and_run(
    session: &mut ScheddSession<'_>,
    job: &Ad,
    files: DagFiles,
    options: DagOptions,
    log: &mut DebugLog,
) -> Result<u8> {
    let clock = Clock::start();
    let start_time = clock.now().wall;
    let cluster = session.get_dag_id();
    log.write_line(format_args!("Parsing {} ...", files.source.files.join(" ")));
    let mut dag = Dag::read(&files.source)?;
    for warning in dag.warnings() {
        log.write_line(format_args!("Warning: {warning}"));
    }
    log.write_line(format_args!("Dag contains {} total jobs", dag.iter_nodes().count()));
    log.write_line("Bootstrapping...");
    log.flush();

    let pool_config = session.fetch_config().await?;
    let settings = load_settings(&files, &options, &dag, &pool_config)?;
    let lock_file =
        LockFile::acquire(files.get_lock_path(), job.string(&*attr::GLOBAL_JOB_ID).unwrap_or_default()).await?;
    let (journal, position) = schedd::read_whole_journal(session.client, cluster).await?;
    let owner = job.string(&*attr::OWNER).unwrap_or_default();
    let node_name = job.string(&*dag_attr::DAG_NODE_NAME).unwrap_or_default();
    let node_log = files.get_node_log_path(&settings.node_log_template, cluster, &owner, &node_name);
    log.write_line(format_args!("Default node log file is: <{}>", node_log.display()));
    let rescue_file = match find_start_record(&journal)? {
        Some(Record::Started { rescue_file, .. }) => {
            log.write_line("Running in RECOVERY mode...");
            rescue_file
        }
        _ => {
            if let Some(job_id) = lock_file.find_other_job()?
                && let Some(id) = session.find_queued_job(&owner, &job_id).await?
            {
                anyhow::bail!("DAG job {id} has started this workflow and is still in the queue; release or remove it");
            }
            remove_if_present(&node_log)?;
            let rescue_file = select_rescue_file(&files, &options, &settings, &lock_file)?;
            session
                .pending_records
                .push(Record::Started { source: files.source.clone(), rescue_file: rescue_file.clone() });
            rescue_file
        }
    };
    if let Some((path, _)) = &rescue_file {
        log.write_line(format_args!("USING RESCUE DAG {}", path.display()));
        dag.apply_rescue_file(path)?;
    }
    let is_recovering = session.pending_records.is_empty();
    let engine = Engine::new(Arc::new(dag), settings, cluster, journal).context("cannot decode the DAG's journal")?;
    if is_recovering {
        log.write_line("...done with RECOVERY mode");
    }

    session.node_log = node_log.display().to_string();
    let options = DagOptions { force: options.force && rescue_file.is_none(), ..options };
    let builder = NodeJobBuilder::new(job, &files, options, &pool_config, &session.node_log)?;
    let mut attributes = engine.build_progress_ad().with("DAG_InRecovery", 0);
    attributes.update(&engine.build_limits_ad());
    attributes.update(builder.get_batch_attributes());
    session.edit_own_job(attributes).await?;
    let identity = RunIdentity {
        cluster,
        parent_cluster: job.int(&*dag_attr::DAGMAN_JOB_ID),
        rescue_number: rescue_file.map_or(0, |(_, number)| number),
        start_time,
    };
    let outputs = Outputs::open(log, files.clone(), identity, lock_file, &engine)?;
    EventLoop::new(engine, session, builder, outputs, &files, clock).run(position).await
}

/// The workflow's own file takes precedence over `_CONDOR_DAGMAN_*` variables, and those over the pool's knobs.
fn load_settings(files: &DagFiles, options: &DagOptions, dag: &Dag, pool_config: &Config) -> Result<Settings> {
    let mut lines = String::new();
    for (name, value) in env::vars_os() {
        if let Some((name, value)) =
            name.to_str().and_then(|name| name.strip_prefix(ENVIRONMENT_PREFIX)).zip(value.to_str())
            && name.starts_with("DAGMAN_")
            && kuntur_config::knobs::find_knob(name).is_some()
        {
            lines.extend([name, " = ", value, "\n"]);
        }
    }
    let environment = Config::parse(&lines).context("a _CONDOR_DAGMAN_* variable is invalid")?;
    let default_path = [&environment, pool_config].into_iter().find_map(|config| config.get_text("DAGMAN_CONFIG_FILE"));
    let own_config = match load_config(files, options, dag)? {
        None => default_path.map(|path| Config::read(&files.to_path(path))).transpose()?,
        own_config => own_config,
    };
    let configs: Vec<_> = own_config.iter().chain([&environment, pool_config]).collect();
    Ok(Settings::new(options, &configs)?)
}

/// Returns the file that a new run resumes from. The nodes that an unfinished run left in `lock_file` become one.
fn select_rescue_file(
    files: &DagFiles,
    options: &DagOptions,
    settings: &Settings,
    lock_file: &LockFile,
) -> Result<Option<(std::path::PathBuf, u32)>> {
    let done_lines = lock_file.read_done_lines()?;
    if !done_lines.is_empty()
        && let Some((name, _)) = get_next_rescue_name(files, settings.max_rescue_number.max(1))
    {
        replace_file(&files.to_path(name), Durability::Synced, |out| {
            write!(out, "# Rescue DAG file, created from the lock file of an unfinished run\n\n{done_lines}")
        })?;
    }
    if let Some(number) = options.rescue_number.filter(|number| *number > 0) {
        files.retire_rescue_files(number)?;
    }
    Ok(find_rescue_file(files, options, settings.auto_rescue || !done_lines.is_empty()))
}

fn find_start_record(journal: &[DagEntry]) -> Result<Option<Record>> {
    let text = journal.iter().find_map(|entry| if let DagEntry::Records(text) = entry { Some(text) } else { None });
    Ok(text.map(|text| decode_records(text)).transpose()?.and_then(|records| records.into_iter().next()))
}

/// Returns the state of the queued DAG job `cluster`, as it would recover it now. Reads its DAG files.
pub async fn inspect_dag_job(client: &Client, cluster: u32) -> Result<Engine> {
    let (journal, _) = schedd::read_whole_journal(client, cluster).await?;
    let Some(Record::Started { source, rescue_file }) = find_start_record(&journal)? else {
        anyhow::bail!("job {cluster}.0 has not started a workflow");
    };
    let mut dag = Dag::read(&source)?;
    if let Some((path, _)) = rescue_file {
        dag.apply_rescue_file(&path)?;
    }
    // The journal has the limits, which the DAG job sets as its own attributes.
    let settings = Settings::new(&DagOptions::default(), &[&Config::default()])?;
    Ok(Engine::new(Arc::new(dag), settings, cluster, journal)?)
}
