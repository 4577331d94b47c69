//! One user's event logs that have records to write or sync. Each log has at most one write task and one sync task.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::append::{WriteOutcome, append_text, count_written_bytes, sync_log};
use super::pool_files::{EVENT_LOG_OWNER, HISTORY_OWNER, append_to_event_log, is_pool_owner, write_history_file};
use super::writer::{WriterContext, WriterReport};
use super::{Append, Rotation};
use crate::store::AppendId;

/// The limit on one user's concurrent writes.
const MAX_THREADS: usize = 16;
/// No request waits for the syncs of logs, so they must leave the disk free for the store's commits.
const MAX_SYNC_THREADS: usize = 2;
/// A log is stalled once a write has blocked for this long, or has failed on a full disk.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The minimum interval between writes to one log, so that the records of several short jobs share a thread switch and
/// an `open`.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(4);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The records of this interval share a sync. It also ensures that a log's end offset is known for as long as a record
/// with the same timestamp, and so possibly the same text, can follow.
const SYNC_DELAY: Duration = Duration::from_secs(1);
const MAX_BATCH_BYTES: usize = 1 << 20;
/// Past these limits for one user, further records for stalled logs are abandoned.
const MAX_STALLED_LOGS: usize = 100;
const MAX_UNWRITTEN_BYTES: usize = 64 << 20;

/// Only its blocking pool is used. That of the schedd's own runtime has a limit, which blocked writes would exhaust.
static THREAD_POOL: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().max_blocking_threads(1 << 20).thread_name("event-log").build();
    runtime.expect("a runtime without drivers needs no resources")
});

pub(super) struct OwnerLogs {
    owner: String,
    context: Arc<WriterContext>,
    state: Mutex<OwnerState>,
    /// Notified whenever a write or a sync ends, or a log stalls.
    progress: Notify,
    write_permits: Semaphore,
    sync_permits: Semaphore,
}

#[derive(Default)]
struct OwnerState {
    logs: HashMap<PathBuf, LogState>,
    next_sequence: u64,
    /// The sequence numbers of the unwritten appends of logs that are not stalled.
    awaited_sequences: BTreeSet<u64>,
    unwritten_bytes: usize,
    stalled_log_count: usize,
}

#[derive(Default)]
struct LogState {
    /// The write task runs while this is not empty.
    unwritten: VecDeque<Arc<Entry>>,
    /// The sync task runs while this is not empty.
    unsynced: Vec<AppendId>,
    needs_directory_sync: bool,
    end_offset: u64,
    next_write_time: Option<Instant>,
    stall_reason: Option<String>,
}

struct Entry {
    id: AppendId,
    append: Append,
    sequence: u64,
    is_recovered: bool,
}

impl OwnerLogs {
    pub fn new(owner: String, context: Arc<WriterContext>) -> OwnerLogs {
        let write_permits = Semaphore::new(MAX_THREADS);
        let sync_permits = Semaphore::new(MAX_SYNC_THREADS);
        OwnerLogs { owner, context, state: Mutex::default(), progress: Notify::new(), write_permits, sync_permits }
    }

    /// Returns the length of `path` after its last write, or 0 if that is unknown.
    pub fn get_end_offset(&self, path: &Path) -> u64 {
        self.lock_state().logs.get(path).map_or(0, |log| log.end_offset)
    }

    pub fn enqueue_append(self: &Arc<Self>, id: AppendId, append: Append, is_recovered: bool) {
        let state = &mut *self.lock_state();
        let stall_reason = state.logs.get(&append.log).and_then(|log| log.stall_reason.as_ref());
        let is_blocked = stall_reason.is_some() || state.stalled_log_count >= MAX_THREADS;
        if is_blocked && state.unwritten_bytes >= MAX_UNWRITTEN_BYTES {
            let cause = format!("{} MiB of its owner's records are already queued", MAX_UNWRITTEN_BYTES >> 20);
            self.send_report(WriterReport::Failed(append.list_jobs(), describe_failure(&append.log, cause)));
            return self.send_report(WriterReport::Finished(vec![id]));
        }
        let sequence = state.next_sequence;
        state.next_sequence += 1;
        state.unwritten_bytes += append.text.len();
        match stall_reason {
            Some(reason) => self.send_report(WriterReport::Failed(append.list_jobs(), reason.clone())),
            None => _ = state.awaited_sequences.insert(sequence),
        }
        let log = state.logs.entry(append.log.clone()).or_default();
        if log.unwritten.is_empty() {
            tokio::spawn(self.clone().run_write_task(append.log.clone()));
        }
        log.unwritten.push_back(Entry { id, append, sequence, is_recovered }.into());
    }

    /// Waits until the enqueued records of all logs that are not stalled are written, or until there has been no
    /// progress for `STALL_TIMEOUT`.
    pub async fn wait_until_written(&self) {
        let end = self.lock_state().next_sequence;
        self.wait_until(|state| state.awaited_sequences.first().is_none_or(|sequence| *sequence >= end)).await;
    }

    pub async fn wait_until_synced(&self) {
        self.wait_until(|state| state.logs.values().all(|log| log.unsynced.is_empty())).await;
    }

    async fn wait_until(&self, is_satisfied: impl Fn(&OwnerState) -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_satisfied(&self.lock_state()) || timeout(STALL_TIMEOUT, progress).await.is_err() {
                return;
            }
        }
    }

    async fn run_write_task(self: Arc<Self>, path: PathBuf) {
        loop {
            let next_write_time = self.lock_state().logs[&path].next_write_time;
            if let Some(time) = next_write_time.filter(|time| *time > Instant::now()) {
                sleep_until(time).await;
            }
            let (entry_count, result) = self.write_batch(&path).await;
            if let Err(error) = &result
                && matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
                && self.mark_stalled(&path, error)
            {
                sleep(RETRY_INTERVAL).await;
            } else if !self.finish_batch(&path, entry_count, result) {
                return;
            }
        }
    }

    /// Writes the first unwritten entries of `path`, and returns how many those were.
    async fn write_batch(&self, path: &Path) -> (usize, io::Result<WriteOutcome>) {
        let _permit = self.write_permits.acquire().await;
        let mut batch_bytes = 0;
        let fits = |entry: &&Arc<Entry>| {
            let has_capacity = entry.is_recovered || batch_bytes < MAX_BATCH_BYTES;
            batch_bytes += entry.append.text.len();
            has_capacity
        };
        let batch: Vec<_> = self.lock_state().logs[path].unwritten.iter().take_while(fits).cloned().collect();
        let entry_count = batch.len();
        let rotation = *self.context.rotation.lock().expect("not poisoned");
        let mut write = pin!(self.run_as_owner(move || write_entries(&batch, rotation)));
        if let Ok(result) = timeout(STALL_TIMEOUT, &mut write).await {
            return (entry_count, result);
        }
        self.mark_stalled(path, format!("a write has been blocked for {} s", STALL_TIMEOUT.as_secs()));
        (entry_count, write.await)
    }

    /// Marks `path` as stalled. Returns false if the user already has `MAX_STALLED_LOGS` stalled logs.
    fn mark_stalled(&self, path: &Path, cause: impl std::fmt::Display) -> bool {
        let state = &mut *self.lock_state();
        let log = state.logs.get_mut(path).expect("its write task is running");
        if log.stall_reason.is_some() || state.stalled_log_count >= MAX_STALLED_LOGS {
            return log.stall_reason.is_some();
        }
        let reason = format!("{}; its records are kept until they can be written", describe_failure(path, cause));
        self.report_failure(log.unwritten.iter(), reason.clone());
        log.stall_reason = Some(reason);
        state.stalled_log_count += 1;
        for entry in &log.unwritten {
            state.awaited_sequences.remove(&entry.sequence);
        }
        self.progress.notify_waiters();
        true
    }

    /// Passes the first `entry_count` entries of `path` on to be synced or deleted. Returns whether others remain.
    fn finish_batch(self: &Arc<Self>, path: &Path, entry_count: usize, result: io::Result<WriteOutcome>) -> bool {
        let state = &mut *self.lock_state();
        let log = state.logs.get_mut(path).expect("its write task is running");
        let batch: Vec<_> = log.unwritten.drain(..entry_count).collect();
        for entry in &batch {
            state.unwritten_bytes -= entry.append.text.len();
            state.awaited_sequences.remove(&entry.sequence);
        }
        if log.stall_reason.take().is_some() {
            state.stalled_log_count -= 1;
            state.awaited_sequences.extend(log.unwritten.iter().map(|entry| entry.sequence));
        }
        let ids = batch.iter().map(|entry| entry.id);
        match result {
            Ok(WriteOutcome { end_offset, may_be_new, is_regular_file: true }) => {
                if log.unsynced.is_empty() {
                    tokio::spawn(self.clone().run_sync_task(path.to_owned()));
                }
                log.unsynced.extend(ids);
                log.end_offset = end_offset;
                log.next_write_time = Some(Instant::now() + MIN_WRITE_INTERVAL);
                log.needs_directory_sync |= may_be_new || batch[0].is_recovered;
            }
            Ok(_) => self.send_report(WriterReport::Finished(ids.collect())),
            Err(error) => {
                self.report_failure(batch.iter(), describe_failure(path, error));
                self.send_report(WriterReport::Finished(ids.collect()));
            }
        }
        let has_unwritten = !log.unwritten.is_empty();
        self.record_progress(state, path);
        has_unwritten
    }

    async fn run_sync_task(self: Arc<Self>, path: PathBuf) {
        loop {
            self.context.shutdown.run_until_cancelled(sleep(SYNC_DELAY)).await;
            let permit = self.sync_permits.acquire().await;
            let (append_count, with_directory) = {
                let mut state = self.lock_state();
                let log = state.logs.get_mut(&path).expect("its sync task is running");
                (log.unsynced.len(), std::mem::take(&mut log.needs_directory_sync))
            };
            let log_path = path.clone();
            let result = self.run_as_owner(move || sync_log(&log_path, with_directory)).await;
            drop(permit);
            let state = &mut *self.lock_state();
            let log = state.logs.get_mut(&path).expect("its sync task is running");
            let ids = log.unsynced.drain(..append_count).collect();
            match result {
                Ok(()) => self.send_report(WriterReport::Finished(ids)),
                // A second sync could succeed although the kernel has discarded the data. So the store keeps the
                // records, and the next start checks the log for them.
                Err(error) => tracing::warn!("cannot sync the event log {path:?}: {error}"),
            }
            let has_unsynced = !log.unsynced.is_empty();
            self.record_progress(state, &path);
            if !has_unsynced {
                return;
            }
        }
    }

    /// Wakes the waiters, and removes the state of `path` if it has no task.
    fn record_progress(&self, state: &mut OwnerState, path: &Path) {
        if state.logs[path].unwritten.is_empty() && state.logs[path].unsynced.is_empty() {
            state.logs.remove(path);
        }
        self.progress.notify_waiters();
    }

    async fn run_as_owner<T: Send + 'static>(
        &self,
        operation: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if is_pool_owner(&self.owner) {
            return THREAD_POOL.spawn_blocking(operation).await?;
        }
        let context = self.context.clone();
        let owner = self.owner.clone();
        THREAD_POOL.spawn_blocking(move || context.users.run_as_user(&owner, operation).flatten()).await?
    }

    fn report_failure<'a>(&self, entries: impl Iterator<Item = &'a Arc<Entry>>, reason: String) {
        tracing::warn!("{reason}");
        self.send_report(WriterReport::Failed(entries.flat_map(|entry| entry.append.list_jobs()).collect(), reason));
    }

    fn send_report(&self, report: WriterReport) {
        (self.context.send_report)(report);
    }

    fn lock_state(&self) -> MutexGuard<'_, OwnerState> {
        self.state.lock().expect("not poisoned")
    }
}

/// Appends the entries, which are for one log, without the part that an earlier process wrote.
fn write_entries(entries: &[Arc<Entry>], rotation: Rotation) -> io::Result<WriteOutcome> {
    let Append { owner, log, umask, text, .. } = &entries[0].append;
    if owner == HISTORY_OWNER {
        return write_history_file(log, text);
    }
    let recovered: Vec<_> = entries.iter().take_while(|entry| entry.is_recovered).map(|entry| &entry.append).collect();
    let texts: Vec<&[u8]> = entries.iter().map(|entry| entry.append.text.as_slice()).collect();
    let text = &texts.concat()[count_written_bytes(log, &recovered)..];
    if owner == EVENT_LOG_OWNER { append_to_event_log(log, text, rotation) } else { append_text(log, *umask, text) }
}

fn describe_failure(path: &Path, cause: impl std::fmt::Display) -> String {
    format!("cannot write the event log {path:?}: {cause}")
}
