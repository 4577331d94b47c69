//! One submitter's requests, and the autoclusters that have a waiting request.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use kuntur_model::{JobId, PendingReason};
use rustc_hash::FxHashSet;

use super::{QueueKey, Request};
use crate::autocluster::Autocluster;
use crate::parking::ParkedGroup;

/// Autoclusters by their *head*, which is the key of their first waiting request.
pub type AutoclustersByHead = BTreeMap<QueueKey, Rc<Autocluster>>;

/// Each autocluster with a waiting request is either in `awake` or in one group of `parked`.
#[derive(Default)]
pub struct AccountQueue {
    pub requests: BTreeMap<QueueKey, Request>,
    pub awake: AutoclustersByHead,
    pub parked: Vec<ParkedGroup>,
    /// Whether the last cycle allows the account's autoclusters to be parked.
    pub is_parkable: bool,
    /// The requests whose `last_sent_reason` may differ from their autocluster's `reported_reason`.
    pub unreported: BTreeSet<QueueKey>,
}

impl AccountQueue {
    /// Applies `update` to the request at `key`, and advances it past the jobs in `matched`. Returns its next job.
    pub(super) fn update_request(
        &mut self,
        key: &QueueKey,
        matched: &FxHashSet<JobId>,
        update: impl FnOnce(&mut Request),
    ) -> Option<JobId> {
        let request = self.requests.get_mut(key)?;
        let was_waiting = request.is_waiting(key);
        update(request);
        request.skip_matched(key, matched);
        let next_job = request.is_waiting(key).then(|| request.get_next_job(key));
        if next_job.is_some() != was_waiting {
            let autocluster = request.autocluster.clone();
            self.set_waiting(&autocluster, key, !was_waiting);
        }
        next_job
    }

    /// Adds the request at `key` to the waiting requests of `autocluster`, or removes it, and wakes `autocluster`.
    pub(super) fn set_waiting(&mut self, autocluster: &Rc<Autocluster>, key: &QueueKey, is_waiting: bool) {
        self.remove_autocluster(autocluster);
        let mut waiting = autocluster.waiting_requests.borrow_mut();
        if is_waiting {
            waiting.insert(key.clone());
        } else {
            waiting.remove(key);
        }
        self.awake.extend(waiting.first().map(|head| (head.clone(), autocluster.clone())));
        self.unreported.insert(key.clone());
    }

    /// Records why the running cycle cannot place `autocluster`. A new `pending_reason` wakes it.
    pub fn set_cycle_reason(&mut self, autocluster: &Rc<Autocluster>, pending_reason: PendingReason) {
        let is_changed = autocluster.cycle_reason.borrow().as_ref() != Some(&pending_reason);
        autocluster.cycle_reason.replace(Some(pending_reason));
        if is_changed && !self.parked.is_empty() {
            self.remove_autocluster(autocluster);
            self.awake
                .extend(autocluster.waiting_requests.borrow().first().map(|head| (head.clone(), autocluster.clone())));
        }
    }

    fn remove_autocluster(&mut self, autocluster: &Autocluster) {
        if let Some(head) = autocluster.waiting_requests.borrow().first()
            && self.awake.remove(head).is_none()
        {
            self.parked.retain_mut(|group| {
                group.members.remove(head);
                !group.members.is_empty()
            });
        }
    }

    /// Returns the first member of each parked group, with its head.
    pub fn list_first_parked(&self) -> impl Iterator<Item = (&QueueKey, &Rc<Autocluster>)> {
        self.parked.iter().filter_map(|group| group.members.first_key_value())
    }
}
