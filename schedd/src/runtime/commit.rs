//! Makes a batch's effects durable: first in the store, then in the event logs.

use std::path::PathBuf;

use anyhow::Result;
use jiff::tz::TimeZone;

use crate::Effects;
use crate::event_log::{Append, EventLogWriter};
use crate::store::{AppendId, Store};

pub(super) struct Committer {
    pub store: Store,
    pub event_logs: EventLogWriter,
    /// The next commit deletes these from the store.
    pub finished_appends: Vec<AppendId>,
    zone: TimeZone,
    /// The directory against which relative paths in the configuration are resolved.
    pool_directory: PathBuf,
}

impl Committer {
    /// Resumes the writes that an earlier process did not finish.
    pub fn new(store: Store, event_logs: EventLogWriter, pool_directory: PathBuf) -> Result<Committer> {
        for (id, append) in store.load_appends()? {
            event_logs.enqueue_append(id, append, true);
        }
        Ok(Committer { store, event_logs, finished_appends: Vec::new(), zone: TimeZone::system(), pool_directory })
    }

    /// On an error, nothing of the batch is stored or logged.
    pub fn commit(&mut self, Effects { changes, records, history_files, .. }: &Effects) -> Result<()> {
        let mut appends = Append::from_records(records, &self.zone);
        appends.extend_from_slice(history_files);
        for append in &mut appends {
            if append.log.is_relative() {
                append.log = self.pool_directory.join(&append.log);
            }
            self.event_logs.set_offset(append);
        }
        let ids = self.store.commit(changes, &appends, &self.finished_appends)?;
        self.finished_appends.clear();
        for (id, append) in ids.into_iter().zip(appends) {
            self.event_logs.enqueue_append(id, append, false);
        }
        Ok(())
    }
}
