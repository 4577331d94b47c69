//! Tracks the status of the jobs in an event log.

use std::collections::{BTreeMap, HashSet};

use kuntur_model::JobId;
use kuntur_model::event_log::{Event, code};

use super::LogEntry;

#[derive(Debug, Default)]
pub struct JobTracker {
    /// The jobs that were submitted and have not finished, including running and held jobs.
    pub queued: HashSet<JobId>,
    pub running: HashSet<JobId>,
    /// The hold reason of each held job.
    pub held: BTreeMap<JobId, String>,
    /// The number of submitted jobs that have terminated or were removed.
    pub finished_count: usize,
}

impl JobTracker {
    pub fn record_entry(&mut self, entry: &LogEntry) {
        let job = entry.job;
        match (entry.code, &entry.event) {
            (code::SUBMITTED, _) => {
                self.queued.insert(job);
                // A log can outlive its pool, so a job id may be reused.
                self.held.remove(&job);
            }
            (code::EXECUTING, _) => _ = self.running.insert(job),
            (code::EVICTED, _) => _ = self.running.remove(&job),
            (_, Some(Event::Held { reason, .. })) => {
                self.running.remove(&job);
                self.held.insert(job, reason.clone());
            }
            (code::RELEASED, _) => _ = self.held.remove(&job),
            (code::TERMINATED | code::ABORTED, _) => {
                self.running.remove(&job);
                self.held.remove(&job);
                self.finished_count += usize::from(self.queued.remove(&job));
            }
            _ => {}
        }
    }
}
