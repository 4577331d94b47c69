//! Detecting the machine's own faults: a full, read-only or failing `EXECUTE`, and a shortage of processes, memory or
//! file descriptors. Only a failed probe counts as a fault, so no error that a job provokes takes a machine out of service.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use kuntur_server::run_on_thread;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::execute::ExecuteEnvironment;
use super::input::EventSender;
use crate::Event;

const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const RECOVERY_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum time out of service doubles up to this while faults keep recurring.
const MAX_BACKOFF: Duration = Duration::from_secs(64);
const MIN_FREE_BYTES: u64 = 1 << 20;
const MIN_FREE_INODES: u64 = 16;
/// A starter's two processes and the job's first one.
const TASKS_PER_JOB: usize = 3;
/// No job starts with fewer free descriptors, so that the jobs that have finished can send their outputs.
const RESERVED_DESCRIPTORS: u64 = 128;
const START_PROCESSES: &str = "start processes (see free memory, TasksMax or ulimit -u)";

#[derive(Clone)]
struct Fault {
    detected_at: Instant,
    reason: String,
    /// False if only the startd's own descriptors ran out, which cannot make a job's process fail.
    affects_jobs: bool,
}

impl Fault {
    fn new(reason: String, affects_jobs: bool) -> Fault {
        Fault { detected_at: Instant::now(), reason, affects_jobs }
    }

    fn from_error(action: &str, error: &io::Error) -> Fault {
        Fault::new(format!("cannot {action}: {error}"), error.raw_os_error() != Some(Errno::EMFILE as i32))
    }
}

#[derive(Clone)]
pub struct HealthMonitor {
    execute: Arc<ExecuteEnvironment>,
    last_fault: watch::Sender<Option<Fault>>,
}

impl HealthMonitor {
    pub fn new(execute: Arc<ExecuteEnvironment>) -> HealthMonitor {
        HealthMonitor { execute, last_fault: watch::Sender::new(None) }
    }

    /// Probes the machine, and returns any fault that can have affected a run that began at `start_time`.
    pub async fn find_fault_since(&self, start_time: Instant) -> Option<String> {
        self.probe(false).await;
        let fault = self.last_fault.borrow().clone()?;
        (fault.affects_jobs && fault.detected_at >= start_time).then_some(fault.reason)
    }

    /// Sends [`Event::Health`] repeatedly while a fault lasts, and once when it has ended.
    pub async fn run(self, event_sender: EventSender) {
        let mut faults = self.last_fault.subscribe();
        let mut backoff = Duration::ZERO;
        let mut recovered_at = Instant::now();
        loop {
            while timeout(PROBE_INTERVAL, faults.changed()).await.is_err() {
                self.probe(false).await;
            }
            // A disk that has space for the probe but not for a job's inputs fails again as soon as a job arrives.
            let mut current_fault = faults.borrow().clone();
            let is_recurring =
                recovered_at.elapsed() < MAX_BACKOFF && current_fault.as_ref().is_some_and(|fault| fault.affects_jobs);
            backoff =
                if is_recurring { backoff * 2 } else { Duration::ZERO }.clamp(RECOVERY_PROBE_INTERVAL, MAX_BACKOFF);
            let mut delay = backoff;
            while let Some(fault) = current_fault {
                event_sender.send_event(Event::Health(Some(fault.reason)));
                sleep(std::mem::replace(&mut delay, RECOVERY_PROBE_INTERVAL)).await;
                current_fault = self.probe(true).await;
            }
            faults.mark_unchanged();
            recovered_at = Instant::now();
            event_sender.send_event(Event::Health(None));
        }
    }

    /// Records and returns the fault, if any. If `syncs` is true, the test write must reach the disk, not only the page
    /// cache.
    async fn probe(&self, syncs: bool) -> Option<Fault> {
        let execute = self.execute.clone();
        let directory = &self.execute.directory;
        let fault = match timeout(PROBE_TIMEOUT, run_on_thread(move || check_machine(&execute, syncs))).await {
            Ok(Ok(result)) => result.err()?,
            Ok(Err(error)) => Fault::from_error(START_PROCESSES, &error),
            Err(_) => Fault::new(format!("a write in {directory} did not complete within {PROBE_TIMEOUT:?}"), true),
        };
        self.last_fault.send_replace(Some(fault.clone()));
        Some(fault)
    }
}

fn check_machine(execute: &ExecuteEnvironment, syncs: bool) -> Result<(), Fault> {
    let directory = &execute.directory;
    check_storage(directory, syncs).map_err(|error| Fault::from_error(&format!("write in {directory}"), &error))?;
    check_tasks().map_err(|error| Fault::from_error(START_PROCESSES, &error))?;
    check_descriptors(execute).map_err(|error| Fault::from_error("open files (see LimitNOFILE or ulimit -Hn)", &error))
}

fn check_storage(directory: &str, syncs: bool) -> io::Result<()> {
    // The write alone would succeed in the blocks that are reserved for root, which jobs cannot use.
    let statistics = statvfs(directory)?;
    // A file system that has no fixed number of blocks or inodes reports a total of zero.
    let lacks_blocks = statistics.blocks() > 0
        && statistics.blocks_available().saturating_mul(statistics.fragment_size()) < MIN_FREE_BYTES;
    if lacks_blocks || (statistics.files() > 0 && statistics.files_available() < MIN_FREE_INODES) {
        return Err(Errno::ENOSPC.into());
    }
    let mut file = tempfile::tempfile_in(directory)?;
    file.write_all(&[1; 4096])?;
    if syncs { file.sync_data() } else { Ok(()) }
}

/// Threads count against the same limits as processes, and need memory as they do.
fn check_tasks() -> io::Result<()> {
    let lock = RwLock::new(());
    thread::scope(|scope| {
        // The threads block until all of them exist.
        let _guard = lock.write();
        (0..TASKS_PER_JOB).try_for_each(|_| thread::Builder::new().spawn_scoped(scope, || drop(lock.read())).map(drop))
    })
}

/// Fails if a job's descriptors would be among the reserved ones. The kernel allocates the lowest free number.
pub fn check_descriptors(execute: &ExecuteEnvironment) -> io::Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let lowest_free = execute.lock.try_clone()?.as_raw_fd() as u64;
    if lowest_free < limit - RESERVED_DESCRIPTORS.min(limit / 4) { Ok(()) } else { Err(Errno::EMFILE.into()) }
}
