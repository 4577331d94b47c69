//! Runs the cron jobs. Each run uses a starter, as a job does, so that all of its processes are cleaned up.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use kuntur_classad::Ad;
use kuntur_protocol::messages::RunOutcome;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::execute::ExecuteEnvironment;
use super::input::EventSender;
use super::signals::RunSignals;
use super::starter_process::Starter;
use super::task::Task;
use crate::Event;
use crate::cron_job::{CronJob, CronMode};
use crate::starter::Launch;

const MAX_OUTPUT_BYTES: u64 = 64 << 10;
const MAX_LOGGED_CHARACTERS: usize = 500;

pub struct CronRunner {
    execute: Arc<ExecuteEnvironment>,
    event_sender: EventSender,
    running: Vec<(CronJob, Task)>,
    started_count: u64,
}

impl CronRunner {
    pub fn new(execute: Arc<ExecuteEnvironment>, event_sender: EventSender) -> CronRunner {
        CronRunner { execute, event_sender, running: Vec::new(), started_count: 0 }
    }

    /// Starts new cron jobs and stops removed ones. Unchanged ones keep running.
    pub fn set_cron_jobs(&mut self, cron_jobs: &[CronJob]) {
        self.running.retain(|(cron_job, _)| cron_jobs.contains(cron_job));
        for cron_job in cron_jobs {
            if !self.running.iter().any(|(running_job, _)| running_job == cron_job) {
                self.started_count += 1;
                let task = Task::spawn(run_on_schedule(
                    cron_job.clone(),
                    self.started_count,
                    self.execute.clone(),
                    self.event_sender.clone(),
                ));
                self.running.push((cron_job.clone(), task));
            }
        }
    }
}

async fn run_on_schedule(cron_job: CronJob, number: u64, execute: Arc<ExecuteEnvironment>, event_sender: EventSender) {
    let mut last_error = None;
    for run_index in 0_u64.. {
        let start_time = Instant::now();
        let scratch = format!("{}/cron_{number}_{run_index}", execute.directory);
        let result = timeout(cron_job.timeout, run_once(&cron_job, &execute, scratch)).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("it timed out after {:?}", cron_job.timeout)));
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("cron job {} failed, so its attributes are removed: {error}", cron_job.name);
        }
        last_error = error;
        event_sender
            .send_event(Event::CronOutput { cron_job: cron_job.name.clone(), attributes: result.unwrap_or_default() });
        match cron_job.mode {
            CronMode::Periodic(period) => sleep_until(start_time + period).await,
            CronMode::WaitForExit(delay) => sleep(delay).await,
            CronMode::OneShot => return,
        }
    }
}

/// Dropping this future stops the starter, which kills the cron job's remaining processes.
async fn run_once(cron_job: &CronJob, execute: &ExecuteEnvironment, scratch: String) -> Result<Ad> {
    let pipes = tempfile::Builder::new().prefix("pipes").tempdir_in(&execute.directory)?;
    let [output_path, error_path] = ["output", "error"].map(|name| pipes.path().join(name));
    let (output, output_writer) = create_named_pipe(&output_path)?;
    let (error, error_writer) = create_named_pipe(&error_path)?;
    let to_strings =
        |(name, value): (std::ffi::OsString, std::ffi::OsString)| name.into_string().ok().zip(value.into_string().ok());
    let launch = Launch {
        program: cron_job.program.clone(),
        arguments: cron_job.arguments.clone(),
        environment: std::env::vars_os().filter_map(to_strings).collect(),
        iwd: "/".into(),
        output: Some(output_path),
        error: Some(error_path),
        scratch: scratch.into(),
        ..Launch::default()
    };
    let result = async {
        let (_signal_sender, mut signals) = RunSignals::channel();
        let result = Starter::spawn(execute)?.run(launch, &mut signals, || ()).await;
        drop((output_writer, error_writer));
        result.context("its starter was killed")
    };
    let ((outcome, _), output, error) = tokio::try_join!(result, read_output(output), read_output(error))?;
    let stderr: String = error.trim().chars().take(MAX_LOGGED_CHARACTERS).collect();
    match outcome {
        RunOutcome::Exited(0) => cron_job.parse_output(&output).map_err(anyhow::Error::msg),
        RunOutcome::Exited(code) => Err(anyhow!("it exited with code {code}; stderr: {stderr:?}")),
        RunOutcome::Signalled(signal) => Err(anyhow!("it was killed by signal {signal}; stderr: {stderr:?}")),
        RunOutcome::Held { reason, .. } | RunOutcome::Refused { reason } | RunOutcome::Evicted { reason, .. } => {
            Err(anyhow!(reason))
        }
    }
}

/// Returns both ends. While the sender is open, the receiver does not see end of file before the cron job opens the
/// pipe.
fn create_named_pipe(path: &Path) -> Result<(pipe::Receiver, pipe::Sender)> {
    mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    Ok((pipe::OpenOptions::new().open_receiver(path)?, pipe::OpenOptions::new().open_sender(path)?))
}

async fn read_output(stream: pipe::Receiver) -> Result<String> {
    let mut bytes = Vec::new();
    stream.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes).await?;
    ensure!(bytes.len() as u64 <= MAX_OUTPUT_BYTES, "its output exceeds the limit of {MAX_OUTPUT_BYTES} bytes");
    Ok(String::from_utf8_lossy_owned(bytes))
}
