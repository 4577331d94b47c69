//! Writes the event logs on other threads, so that a file system that blocks delays only the logs that are on it.
//!
//! A record is committed to the store with the change that it reports, and stays there until its log has been synced.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kuntur_model::JobId;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::owner_logs::OwnerLogs;
use super::{Append, Rotation};
use crate::Users;
use crate::store::AppendId;

/// How long a stopping schedd waits for syncs. The store keeps what is still unsynced after that.
const SHUTDOWN_SYNC_TIMEOUT: Duration = Duration::from_secs(2);

pub enum WriterReport {
    /// These were synced or abandoned, and can be deleted from the store.
    Finished(Vec<AppendId>),
    /// Records of these jobs were abandoned or are delayed, for this reason.
    Failed(Vec<JobId>, String),
}

/// State that is shared by the logs of all owners.
pub(super) struct WriterContext {
    pub users: Users,
    pub send_report: Box<dyn Fn(WriterReport) + Send + Sync>,
    pub shutdown: CancellationToken,
    pub rotation: Mutex<Rotation>,
}

#[derive(Clone)]
pub struct EventLogWriter {
    context: Arc<WriterContext>,
    owners: Arc<Mutex<HashMap<String, Arc<OwnerLogs>>>>,
}

impl EventLogWriter {
    pub fn new(users: Users, send_report: impl Fn(WriterReport) + Send + Sync + 'static) -> EventLogWriter {
        let context = WriterContext {
            users,
            send_report: Box::new(send_report),
            shutdown: CancellationToken::new(),
            rotation: Mutex::default(),
        };
        EventLogWriter { context: context.into(), owners: Arc::default() }
    }

    /// Sets how the pool's `EVENT_LOG` is rotated.
    pub fn set_rotation(&self, rotation: Rotation) {
        *self.context.rotation.lock().expect("not poisoned") = rotation;
    }

    /// Sets the `offset` of an append that is about to be stored.
    pub fn set_offset(&self, append: &mut Append) {
        append.offset = self.get_owner_logs(&append.owner).get_end_offset(&append.log);
    }

    /// Starts writing a stored append. If it `is_recovered` from an earlier process, the log may have it already.
    pub fn enqueue_append(&self, id: AppendId, append: Append, is_recovered: bool) {
        self.get_owner_logs(&append.owner).enqueue_append(id, append, is_recovered);
    }

    /// Waits until the records of `owner` that have been enqueued are in their logs, except for logs that are stalled.
    pub async fn wait_until_written(&self, owner: &str) {
        self.get_owner_logs(owner).wait_until_written().await;
    }

    /// Writes and syncs all logs that are not stalled.
    pub async fn shut_down(&self) {
        self.context.shutdown.cancel();
        let finish = |logs: Arc<OwnerLogs>| async move {
            logs.wait_until_written().await;
            _ = tokio::time::timeout(SHUTDOWN_SYNC_TIMEOUT, logs.wait_until_synced()).await;
        };
        let tasks: JoinSet<()> = self.owners.lock().expect("not poisoned").values().cloned().map(finish).collect();
        tasks.join_all().await;
    }

    fn get_owner_logs(&self, owner: &str) -> Arc<OwnerLogs> {
        let create = || OwnerLogs::new(owner.to_owned(), self.context.clone()).into();
        self.owners.lock().expect("not poisoned").entry(owner.to_owned()).or_insert_with(create).clone()
    }
}
