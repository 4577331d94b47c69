//! The event loop that owns the state machine and the store. Inputs that arrive during one commit form the next batch.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kuntur_config::Config;
use kuntur_model::{Clock, Now, StateMachine};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{ClusterProgress, TailRequest, WatchCluster};
use kuntur_protocol::credentials::Identity;
use kuntur_protocol::messages::{
    CommandId, InlineArchive, LinkEvent, NegotiatorToSchedd, ScheddToNegotiator, ScheddToStartd, StartdToSchedd,
};
use kuntur_server::database::StoreLost;
use kuntur_server::link::{LinkNotification, Links};
use kuntur_server::sleep_until_deadline;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::NEGOTIATOR;
use super::access::AccessControl;
use super::commit::Committer;
use super::dag::{JournalReader, JournalReaders};
use super::files::TransferPermits;
use super::input_packing::{InputPacker, PrefetchedTransfer};
use super::output_commits::OutputCommits;
use super::output_delivery::{Delivery, DeliveryOutcome};
use super::spool_cleanup::SpoolCleaner;
use super::tail_requests::{self, TailRequests};
use crate::event_log::WriterReport;
use crate::{Effects, Event, Schedd, ScheddIdentity, Users};

/// The maximum interval between commits. An empty commit deletes finished event log records and verifies the store's
/// files.
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// The delay after a failed commit. Peers resend their state on reconnection, so a failing disk would otherwise cause a
/// busy loop.
const COMMIT_FAILURE_BACKOFF: Duration = Duration::from_millis(500);
/// The delay before exiting that lets a submission completed during shutdown send its response.
const SUBMIT_RESPONSE_GRACE_PERIOD: Duration = Duration::from_millis(100);

/// Sends the response to a call, given the result of committing its batch.
pub(super) type ReplyCallback = Box<dyn FnOnce(Result<(), ApiError>) + Send>;
type Call = Box<dyn FnOnce(&mut Schedd, Now) -> ReplyCallback + Send>;

pub(super) enum Input {
    Call(Call),
    Watch(Watcher),
    DagJournal(JournalReader),
    Tail(Identity, TailRequest, tail_requests::TailResponseSender),
    InputsPacked(Vec<(PrefetchedTransfer, InlineArchive)>),
    OutputsCommitted(Arc<Delivery>, DeliveryOutcome),
    EventLog(WriterReport),
    Startd(LinkNotification<StartdToSchedd, ScheddToStartd>),
    Negotiator(LinkNotification<NegotiatorToSchedd, ScheddToNegotiator>),
}

pub(super) struct Watcher {
    pub watch: WatchCluster,
    pub response_sender: oneshot::Sender<Result<ClusterProgress, ApiError>>,
}

pub(super) struct EventLoop {
    identity: ScheddIdentity,
    schedd: Schedd,
    committer: Committer,
    clock: Clock,
    commit_deadline: Duration,
    startds: Links<ScheddToStartd>,
    negotiator: Links<ScheddToNegotiator>,
    access: AccessControl,
    replies: Vec<ReplyCallback>,
    watchers: Vec<Watcher>,
    journal_readers: JournalReaders,
    input_packer: InputPacker,
    output_commits: OutputCommits,
    pub transfer_permits: Arc<TransferPermits>,
    pub spool_cleaner: SpoolCleaner,
    tail_requests: TailRequests,
}

impl EventLoop {
    pub fn new(
        identity: ScheddIdentity,
        config: Config,
        committer: Committer,
        users: &Users,
        input_sender: &mpsc::UnboundedSender<Input>,
        access: AccessControl,
        clock: Clock,
    ) -> Result<EventLoop> {
        let mut schedd = Schedd::new(identity.clone(), config, committer.store.load()?, clock.now())?;
        schedd.requeue_local_runs(clock.now());
        committer.event_logs.set_rotation(schedd.get_event_log_rotation());
        let transfer_permits = Arc::<TransferPermits>::default();
        Ok(EventLoop {
            schedd,
            access,
            identity,
            committer,
            clock,
            commit_deadline: Duration::ZERO,
            startds: Links::default(),
            negotiator: Links::default(),
            replies: Vec::new(),
            watchers: Vec::new(),
            journal_readers: JournalReaders::default(),
            input_packer: InputPacker {
                users: users.clone(),
                permits: transfer_permits.clone(),
                input_sender: input_sender.clone(),
            },
            output_commits: OutputCommits::new(users.clone(), transfer_permits.clone(), input_sender.clone()),
            transfer_permits,
            spool_cleaner: SpoolCleaner { users: users.clone(), input_sender: input_sender.clone() },
            tail_requests: TailRequests::default(),
        })
    }

    pub async fn run(
        mut self,
        mut input_receiver: mpsc::UnboundedReceiver<Input>,
        shutdown: CancellationToken,
    ) -> Result<()> {
        let mut batch = Vec::new();
        self.finish_batch().await?;
        let mut was_enqueuing = false;
        // The jobs of a committed submission run after a restart, so its client must not get an error.
        while !shutdown.is_cancelled() || self.schedd.is_enqueuing_jobs(&[]) {
            was_enqueuing = self.schedd.is_enqueuing_jobs(&[]);
            let deadline = self.schedd.next_deadline().into_iter().chain([self.commit_deadline]).min();
            tokio::select! {
                biased;
                _ = input_receiver.recv_many(&mut batch, usize::MAX) => {}
                () = shutdown.cancelled(), if !was_enqueuing => {}
                () = sleep_until_deadline(self.clock, deadline) => {}
            }
            for input in batch.drain(..) {
                self.handle_input(input);
            }
            self.finish_batch().await?;
        }
        // Lets the HTTP tasks send the last responses.
        tokio::task::yield_now().await;
        self.committer.event_logs.shut_down().await;
        if was_enqueuing {
            tokio::time::sleep(SUBMIT_RESPONSE_GRACE_PERIOD).await;
        }
        while let Ok(input) = input_receiver.try_recv() {
            if let Input::EventLog(report) = input {
                self.handle_writer_report(report);
            }
        }
        self.committer.commit(&Effects::default())
    }

    fn handle_input(&mut self, input: Input) {
        let now = self.clock.now();
        match input {
            Input::Call(call) => self.replies.push(call(&mut self.schedd, now)),
            Input::Watch(watcher) => self.watchers.push(watcher),
            Input::DagJournal(reader) => self.journal_readers.add(reader),
            Input::Tail(caller, tail, response_sender) => {
                if let Some((startd, request)) =
                    self.tail_requests.register_request(&self.schedd, &caller, tail, response_sender)
                {
                    self.startds.send(&startd, request);
                }
            }
            Input::EventLog(report) => self.handle_writer_report(report),
            Input::Startd(notification) => match self.startds.handle_notification(notification) {
                Some((startd, LinkEvent::Received(StartdToSchedd::TailResult { request_id, result }))) => {
                    self.tail_requests.complete_request(startd, request_id, result);
                }
                Some((startd, event)) => {
                    if let Some(event) = self.output_commits.intercept_result(&mut self.schedd, &startd, event) {
                        self.schedd.handle(Event::Startd(startd, event), now);
                    }
                }
                None => {}
            },
            Input::InputsPacked(archives) => {
                for (transfer, archive) in archives {
                    if let Some((startd, message)) = transfer.into_message(&self.schedd, archive) {
                        self.startds.send(&startd, message);
                    }
                }
            }
            Input::OutputsCommitted(delivery, DeliveryOutcome { error, renamed_paths }) => {
                if !renamed_paths.is_empty() {
                    self.schedd.record_renamed_outputs(delivery.upload.run.job, &renamed_paths, now);
                }
                for message in self.output_commits.release_messages(&delivery, error) {
                    self.schedd.handle(Event::Startd(delivery.startd.clone(), LinkEvent::Received(message)), now);
                }
            }
            Input::Negotiator(notification) => match self.negotiator.handle_notification(notification) {
                Some((_, LinkEvent::Received(NegotiatorToSchedd::RevokedTokens(tokens)))) => {
                    self.access.set_revoked_tokens(tokens)
                }
                Some((_, event)) => self.schedd.handle(Event::Negotiator(event), now),
                None => {}
            },
        }
    }

    fn handle_writer_report(&mut self, report: WriterReport) {
        match report {
            WriterReport::Finished(ids) => self.committer.finished_appends.extend(ids),
            WriterReport::Failed(jobs, reason) => {
                for job in jobs {
                    self.schedd.record_event_log_error(job, &reason);
                }
            }
        }
    }

    async fn finish_batch(&mut self) -> Result<()> {
        self.output_commits.start_deliveries(&self.schedd);
        let effects = self.schedd.flush(self.clock.now());
        match self.commit(&effects) {
            Ok(()) => self.dispatch_effects(effects),
            Err(error) => self.reload_from_store(error).await?,
        }
        self.notify_watchers();
        self.journal_readers.respond(&self.schedd, &self.committer.store);
        Ok(())
    }

    fn commit(&mut self, effects: &Effects) -> Result<()> {
        let now = self.clock.now().monotonic;
        if effects.changes.is_empty() && effects.records.is_empty() && now < self.commit_deadline {
            return Ok(());
        }
        self.commit_deadline = now + MAX_COMMIT_INTERVAL;
        self.committer.commit(effects)
    }

    /// Sends the messages and responses of a batch that has been committed.
    fn dispatch_effects(&mut self, effects: Effects) {
        self.journal_readers.record_changes(&effects.changes);
        self.input_packer.start_packing(&self.schedd, &effects.to_startds);
        self.spool_cleaner.remove_spooled_files(&effects.changes);
        self.spool_cleaner.remove_output_indexes(&self.schedd, &effects.changes);
        for (startd, message) in effects.to_startds {
            self.startds.send(&startd, message);
        }
        for message in effects.to_negotiator {
            self.negotiator.send(NEGOTIATOR, message);
        }
        for message in effects.to_local_startd {
            self.access.send_to_local_startd(message);
        }
        for reply in self.replies.drain(..) {
            reply(Ok(()));
        }
        for command_id in effects.reconfig_commands {
            let response = self.reload_config(command_id);
            self.negotiator.send(NEGOTIATOR, response);
        }
    }

    /// Reloads the configuration and the user maps. If either is invalid, both stay unchanged.
    fn reload_config(&mut self, command_id: CommandId) -> ScheddToNegotiator {
        let mut user_maps = None;
        let config = self.schedd.config().reload().map_err(Into::into).and_then(|config| {
            user_maps = Some(config.load_user_maps("SCHEDD")?);
            Ok(config)
        });
        let response = self.schedd.reconfigure(command_id, config);
        if let (ScheddToNegotiator::CommandResult(_, Ok(_)), Some(user_maps)) = (&response, user_maps) {
            user_maps.install("SCHEDD");
        }
        self.committer.event_logs.set_rotation(self.schedd.get_event_log_rotation());
        // A flush sends the new start allowance.
        self.commit_deadline = Duration::ZERO;
        response
    }

    /// Discards a batch whose commit failed, and reloads the state as a restart would. Closing the connections makes
    /// peers resend their state.
    async fn reload_from_store(&mut self, error: anyhow::Error) -> Result<()> {
        let reason = format!("the schedd cannot write its queue to disk: {error:#}");
        tracing::error!("{reason}");
        for reply in self.replies.drain(..) {
            reply(Err(ApiError::Unavailable(reason.clone())));
        }
        self.startds = Links::default();
        self.negotiator = Links::default();
        self.output_commits.disable_claim_reuse(|_| true);
        tokio::time::sleep(COMMIT_FAILURE_BACKOFF).await;
        if error.is::<StoreLost>() {
            return Err(error.context("the queue is lost; restore a backup with `kuntur restore`"));
        }
        let stored_state = self.committer.store.load().context("cannot reload the queue after a failed commit")?;
        self.schedd = Schedd::new(self.identity.clone(), self.schedd.config().clone(), stored_state, self.clock.now())?;
        Ok(())
    }

    fn notify_watchers(&mut self) {
        for watcher in std::mem::take(&mut self.watchers) {
            match self.get_progress(watcher.watch.cluster) {
                _ if watcher.response_sender.is_closed() => {}
                Ok(progress) if watcher.watch.last_progress.as_ref() == Some(&progress) => self.watchers.push(watcher),
                result => drop(watcher.response_sender.send(result)),
            }
        }
    }

    fn get_progress(&self, cluster: u32) -> Result<ClusterProgress, ApiError> {
        if let Some(progress) = self.schedd.get_progress(cluster) {
            return Ok(progress);
        }
        let size = self
            .committer
            .store
            .get_cluster_size(cluster)
            .map_err(|error| ApiError::Unavailable(format!("{error:#}")))?;
        let ended_count = size.ok_or_else(|| ApiError::BadRequest(format!("there is no cluster {cluster}")))?;
        Ok(ClusterProgress { ended: ended_count, ..ClusterProgress::default() })
    }
}
