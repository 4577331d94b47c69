//! Withholds a run's result from the state machine until its outputs are committed, so that they exist by the time the
//! job leaves the queue. The later messages of its claim wait behind it, except `Returned`.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use kuntur_model::hold_code::OUTPUT_TRANSFER;
use kuntur_model::transfer::{TransferError, UploadOutputs};
use kuntur_model::{ClaimId, RunId, attr};
use kuntur_protocol::messages::{InlineArchive, LinkEvent, RunOutcome, StartdToSchedd};
use tokio::sync::mpsc;

use super::event_loop::Input;
use super::files::{TransferKind, TransferPermits};
use super::output_delivery::{Delivery, deliver_outputs};
use crate::{Schedd, Users};

type StartdEvent = LinkEvent<StartdToSchedd>;

pub(super) struct OutputCommits {
    users: Users,
    permits: Arc<TransferPermits>,
    input_sender: mpsc::UnboundedSender<Input>,
    /// The last `Outputs` message of each startd, until the result that follows it arrives.
    inline_archives: HashMap<String, (RunId, InlineArchive)>,
    /// By startd and claim. The first message of each is a result whose run is in `committing_runs`.
    withheld_messages: HashMap<(String, ClaimId), VecDeque<StartdToSchedd>>,
    committing_runs: HashSet<RunId>,
    /// The deliveries that start at the end of this batch.
    new_deliveries: Vec<Delivery>,
}

impl OutputCommits {
    pub fn new(
        users: Users,
        permits: Arc<TransferPermits>,
        input_sender: mpsc::UnboundedSender<Input>,
    ) -> OutputCommits {
        OutputCommits {
            users,
            permits,
            input_sender,
            inline_archives: HashMap::new(),
            withheld_messages: HashMap::new(),
            committing_runs: HashSet::new(),
            new_deliveries: Vec::new(),
        }
    }

    /// Returns `event`, unless it must wait for [`Input::OutputsCommitted`]. In place of an `Ended` that must wait, returns
    /// the `Returned` that it implies.
    pub fn intercept_result(&mut self, schedd: &mut Schedd, startd: &str, event: StartdEvent) -> Option<StartdEvent> {
        let inline_archive = self.inline_archives.remove(startd);
        let message = match event {
            LinkEvent::Received(StartdToSchedd::Outputs { run, archive }) => {
                self.inline_archives.insert(startd.to_owned(), (run, archive));
                return None;
            }
            LinkEvent::Received(StartdToSchedd::Returned { .. }) => return Some(event),
            LinkEvent::Received(message) => message,
            LinkEvent::Opened | LinkEvent::Closed => {
                self.disable_claim_reuse(|name| name == startd);
                return Some(event);
            }
        };
        let has_outputs = self.plan_delivery(schedd, startd, &message, inline_archive).is_some();
        match message.get_claim().map(|claim| (startd.to_owned(), claim)) {
            Some(key) if has_outputs || self.withheld_messages.contains_key(&key) => {
                let implied_return = get_implied_return(&message);
                self.withheld_messages.entry(key).or_default().push_back(message);
                implied_return.map(LinkEvent::Received)
            }
            _ => Some(LinkEvent::Received(message)),
        }
    }

    /// Returns `None` unless `message` is the result of a valid run that has outputs.
    fn plan_delivery(
        &mut self,
        schedd: &mut Schedd,
        startd: &str,
        message: &StartdToSchedd,
        inline_archive: Option<(RunId, InlineArchive)>,
    ) -> Option<()> {
        let (&StartdToSchedd::Ended { claim, run, ref outcome, usage, .. }
        | &StartdToSchedd::Continued { claim, run, ref outcome, usage, .. }) = message
        else {
            return None;
        };
        let upload = UploadOutputs { run, sequence_number: usage.transfer_stats.staged_upload? };
        let job = schedd.get_job_for_run(startd, run)?;
        let has_results = matches!(
            outcome,
            RunOutcome::Exited(_) | RunOutcome::Signalled(_) | RunOutcome::Held { code: OUTPUT_TRANSFER, .. }
        );
        let includes_results = has_results && schedd.pin_run_result(startd, run);
        if self.committing_runs.insert(run) {
            let archive = inline_archive.filter(|(archive_run, _)| *archive_run == run).map(|(_, archive)| archive);
            self.new_deliveries.push(Delivery {
                startd: startd.to_owned(),
                claim,
                job,
                upload,
                archive,
                includes_results,
            });
        }
        Some(())
    }

    /// Starts the deliveries of this batch. The small ones of each owner form a group, which shares a thread and its
    /// directory syncs.
    pub fn start_deliveries(&mut self, schedd: &Schedd) {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for delivery in self.new_deliveries.drain(..) {
            let separate_run = delivery.archive.is_none().then_some(delivery.upload.run);
            groups.entry((delivery.job.string(&*attr::OWNER), separate_run)).or_default().push(delivery);
        }
        for group in groups.into_values() {
            // A staged upload has already had a permit.
            let semaphore = group[0].archive.is_some().then(|| {
                self.permits.get_owner_semaphore(&group[0].job, TransferKind::Upload, schedd.get_transfer_limits())
            });
            tokio::spawn(deliver_outputs(self.users.clone(), self.input_sender.clone(), group, semaphore));
        }
    }

    /// Stops the withheld results of the affected startds from requesting another job. A startd measures the lease from
    /// a request on its current connection, so a request from an earlier one must not be answered with a job.
    pub fn disable_claim_reuse(&mut self, is_affected: impl Fn(&str) -> bool) {
        let queues = self.withheld_messages.iter_mut().filter(|((startd, _), _)| is_affected(startd));
        for message in queues.flat_map(|(_, messages)| messages) {
            if let StartdToSchedd::Ended { accepts_next_job, .. } = message {
                *accepts_next_job = false;
            }
        }
    }

    /// Returns the messages that no longer wait once `delivery` is done. With an `error`, a job that has exited is held.
    pub fn release_messages(&mut self, delivery: &Delivery, error: Option<TransferError>) -> Vec<StartdToSchedd> {
        let run = delivery.upload.run;
        self.committing_runs.remove(&run);
        let key = (delivery.startd.clone(), delivery.claim);
        let mut messages = self.withheld_messages.remove(&key).unwrap_or_default();
        if let Some(error) = error {
            for (_, outcome) in messages.iter_mut().filter_map(get_result).filter(|(other_run, _)| *other_run == run) {
                match outcome {
                    RunOutcome::Evicted { .. } | RunOutcome::Refused { .. } => {
                        tracing::warn!("job {}: {}", run.job, error.reason)
                    }
                    _ => *outcome = outcome.clone().with_transfer_error(error.clone()),
                }
            }
        }
        let is_ready =
            |message: &mut _| get_result(message).is_none_or(|(run, _)| !self.committing_runs.contains(&run));
        let ready_messages = std::iter::from_fn(|| messages.pop_front_if(is_ready)).collect();
        self.withheld_messages.extend((!messages.is_empty()).then_some((key, messages)));
        ready_messages
    }
}

fn get_implied_return(message: &StartdToSchedd) -> Option<StartdToSchedd> {
    match *message {
        // A startd also refuses a resent `Run` after it has continued with a prefetched job.
        StartdToSchedd::Ended { outcome: RunOutcome::Refused { .. }, .. } => None,
        StartdToSchedd::Ended { claim, run, .. } => Some(StartdToSchedd::Returned { claim, run }),
        _ => None,
    }
}

fn get_result(message: &mut StartdToSchedd) -> Option<(RunId, &mut RunOutcome)> {
    match message {
        StartdToSchedd::Ended { run, outcome, .. } | StartdToSchedd::Continued { run, outcome, .. } => {
            Some((*run, outcome))
        }
        _ => None,
    }
}
