//! Visits one submitter's waiting requests in job order, and skips those that are known to fail.
//!
//! A failure changes no state, so the later requests of the same autocluster would fail too. The autocluster is
//! therefore *deferred* until the submitter's next match, and then resumes at its first request after that match.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;

use crate::autocluster::Autocluster;
use crate::queues::{AutoclustersByHead, QueueKey};

#[derive(Default)]
pub struct QueueCursor {
    /// The next request of each autocluster that is not deferred, and the requests of displaced jobs.
    scheduled: BTreeMap<QueueKey, Rc<Autocluster>>,
    deferred: Vec<Rc<Autocluster>>,
    /// The greatest key that has been visited.
    position: Option<QueueKey>,
    /// Whether the cursor has passed all requests. It then visits only those of displaced jobs.
    is_at_end: bool,
}

impl QueueCursor {
    pub fn new(autoclusters: AutoclustersByHead) -> QueueCursor {
        QueueCursor { scheduled: autoclusters, ..QueueCursor::default() }
    }

    /// Moves to the first scheduled request and returns it. It stays scheduled until `advance` or `defer`.
    pub fn visit_first(&mut self) -> Option<(QueueKey, Rc<Autocluster>)> {
        let Some((key, autocluster)) = self.scheduled.first_key_value() else {
            self.is_at_end = true;
            return None;
        };
        if self.position.as_ref() < Some(key) {
            self.position = Some(key.clone());
        }
        Some((key.clone(), autocluster.clone()))
    }

    /// Replaces the request at `key` with the next one of its autocluster.
    pub fn advance(&mut self, key: &QueueKey) {
        if let Some(autocluster) = self.scheduled.remove(key) {
            self.schedule_autocluster(autocluster);
        }
    }

    /// Skips the request at `key`, and the later ones of its autocluster until `resume_deferred`.
    pub fn defer(&mut self, key: &QueueKey) {
        let autocluster = self.scheduled.remove(key);
        self.deferred
            .extend(autocluster.filter(|autocluster| autocluster.waiting_requests.borrow().last() > Some(key)));
    }

    pub fn resume_deferred(&mut self) {
        while let Some(autocluster) = self.deferred.pop() {
            self.schedule_autocluster(autocluster);
        }
    }

    /// Schedules the first waiting request of `autocluster` that the cursor has not reached.
    pub fn schedule_autocluster(&mut self, autocluster: Rc<Autocluster>) {
        let start = self.position.as_ref().map_or(Unbounded, Excluded);
        let next_key = autocluster.waiting_requests.borrow().range((start, Unbounded)).next().cloned();
        if let Some(key) = next_key.filter(|_| !self.is_at_end) {
            self.scheduled.insert(key, autocluster);
        }
    }

    /// Schedules the request at `key`, even if the cursor has passed it.
    pub fn schedule_request(&mut self, key: QueueKey, autocluster: Rc<Autocluster>) {
        self.scheduled.insert(key, autocluster);
    }

    /// Returns whether the cursor has yet to finish with the request at `key`.
    pub fn is_remaining(&self, key: &QueueKey) -> bool {
        self.scheduled.contains_key(key) || (!self.is_at_end && self.position.as_ref() < Some(key))
    }

    /// Moves to the end. Returns the requests that were scheduled.
    pub fn skip_remaining(&mut self) -> BTreeMap<QueueKey, Rc<Autocluster>> {
        self.is_at_end = true;
        std::mem::take(&mut self.scheduled)
    }
}
