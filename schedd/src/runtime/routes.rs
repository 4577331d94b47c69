//! The HTTP route handlers.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kuntur_client::PoolDir;
use kuntur_model::{Clock, Now};
use kuntur_protocol::api::{
    AttestLocalUser, Attestation, ClusterProgress, ClusterReservation, EditUser, HistoryQuery, JobActionRequest,
    JobActionResponse, JobGroupsQuery, JobPageQuery, JobSelection, JobSelector, JobsQuery, NewCluster, OwnersQuery,
    ReturnCluster, ScheddAdQuery, SubmitRequest, SubmitResponse, TailRequest, TailResponse, UsersQuery, WatchCluster,
};
use kuntur_protocol::credentials::{Role, TokenId};
use kuntur_protocol::messages::CLAIMS_LINK;
use kuntur_protocol::{ApiError, Daemon};
use kuntur_server::metrics::Metrics;
use kuntur_server::{AdStream, Caller, Routes, stream_ads};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::disk_space::SpaceDemand;
use super::event_loop::{Input, ReplyCallback, Watcher};
use super::files::{self, TransferPermits};
use super::{accounting_acl, selector_actions, submit_text};
use crate::event_log::EventLogWriter;
use crate::state::batch::{MAX_BATCH_COST, MAX_BATCH_JOBS, estimate_write_cost};
use crate::state::{
    Admission, MIN_JOB_ID, PreparedSubmission, QueryFilter, Redaction, derive_selectors, derive_statuses,
};
use crate::store::HistoryReader;
use crate::{Schedd, ScheddIdentity, SubmissionId, SubmissionPhase, Users, update_cluster_counter};

/// A watch returns after this timeout, even if nothing has changed.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);
const TAIL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a query waits for the caller's event logs to catch up with its results.
const QUERY_EVENT_LOG_TIMEOUT: Duration = Duration::from_millis(250);
/// A query reads this many jobs at a time, which bounds the old ads that a stalled reader keeps in memory.
const PAGE_SIZE: usize = 16_384;
/// How often an action checks whether the submissions that it selects have been enqueued.
const ENQUEUE_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A committed submission waits for at most this many reloads of the store before it responds.
const MAX_RELOAD_ATTEMPTS: usize = 10;

#[derive(Clone)]
pub(super) struct RouteState {
    pub input_sender: mpsc::UnboundedSender<Input>,
    pub identity: Arc<ScheddIdentity>,
    pub dir: PoolDir,
    pub store_path: PathBuf,
    pub transfer_permits: Arc<TransferPermits>,
    pub event_logs: EventLogWriter,
    pub users: Users,
    /// The id of the schedd's own token.
    pub token_id: TokenId,
    pub clock: Clock,
}

pub(super) fn build_routes(state: RouteState) -> Routes<RouteState> {
    let input_sender = state.input_sender.clone();
    Routes::new(Daemon::Schedd, state)
        .call(Role::User, handle_new_cluster)
        .call(Role::User, handle_return_cluster)
        .call(Role::User, handle_submit)
        .call(Role::User, submit_text::handle_submit_text)
        .call(Role::User, handle_job_action)
        .call(Role::User, selector_actions::handle_action_per_selector)
        .call(Role::User, handle_watch)
        .call(Role::User, handle_tail)
        .call(Role::User, handle_attest_local_user)
        .call(Role::User, super::dag::handle_update)
        .call(Role::User, super::dag::handle_read)
        .call(Role::User, super::dag::handle_control)
        .call(Role::Admin, handle_edit_user)
        .query(Role::User, handle_users_query)
        .query(Role::User, handle_jobs_query)
        .query(Role::User, handle_page_query)
        .query(Role::User, handle_groups_query)
        .query(Role::User, handle_owners_query)
        .query(Role::User, handle_schedd_ad_query)
        .query(Role::User, handle_history_query)
        .monitoring(Role::User, get_metrics, check_health)
        .streaming(Role::Machine, files::handle_download)
        .streaming(Role::Machine, files::handle_upload)
        .streaming(Role::Machine, files::handle_append)
        .streaming(Role::Machine, files::handle_submitter_ids)
        .link(CLAIMS_LINK, Role::Machine, move |notification| drop(input_sender.send(Input::Startd(notification))))
}

pub(super) async fn handle_new_cluster(
    state: RouteState,
    caller: Caller,
    _: NewCluster,
) -> Result<ClusterReservation, ApiError> {
    if state.users.is_multi_user() {
        let users = state.users.clone();
        let name = caller.name.clone();
        spawn_blocking(move || users.authorize_submitter(&name))
            .await
            .map_err(|_| ApiError::stopping())?
            .map_err(ApiError::Forbidden)?;
    }
    SpaceDemand::default().check_free_space(&state.store_path, 0)?;
    state
        .call_with_cluster_counter(move |schedd, last_id| {
            schedd.skip_clusters_through(*last_id);
            schedd.reserve_cluster_id(&caller).inspect(|reservation| *last_id = reservation.cluster)
        })
        .await
}

pub(super) async fn handle_return_cluster(
    state: RouteState,
    caller: Caller,
    request: ReturnCluster,
) -> Result<(), ApiError> {
    state
        .call_with_cluster_counter(move |schedd, last_id| {
            let is_latest = [*last_id, schedd.get_last_cluster()] == [request.cluster; 2];
            schedd.release_cluster_id(&caller, request.cluster);
            if is_latest {
                *last_id = schedd.get_last_cluster();
            }
            Ok(())
        })
        .await
}

pub(super) async fn handle_submit(
    state: RouteState,
    caller: Caller,
    submit: SubmitRequest,
) -> Result<SubmitResponse, ApiError> {
    let submit = accounting_acl::authorize_accounts(&state, &caller, submit).await?;
    let is_small = is_single_batch(&submit);
    let owner = caller.name.clone();
    let identity = state.identity.clone();
    let store_path = state.store_path.clone();
    let prepare = move |admission: &Admission, now| {
        let prepared = PreparedSubmission::new(&identity, admission, &caller, submit, now)?;
        Ok((SpaceDemand::from_submission(&prepared), prepared))
    };
    // The server drops this future, and so the guard, when the client disconnects.
    let cancellation = CancellationToken::new();
    let _cancellation_guard = cancellation.clone().drop_guard();
    let accept_cancellation = cancellation.clone();
    let accept = move |schedd: &mut Schedd, (demand, prepared): (SpaceDemand, PreparedSubmission), now| {
        if accept_cancellation.is_cancelled() {
            return Err(build_cancellation_error());
        }
        demand.check_free_space(&store_path, schedd.count_jobs())?;
        schedd.accept_submission(prepared, now)
    };
    let run_submission = async move {
        let (response, staged_id) = if is_small {
            let prepare_and_accept = move |schedd: &mut Schedd, now| {
                let prepared = prepare(&schedd.get_admission(), now)?;
                accept(schedd, prepared, now)
            };
            state.call(prepare_and_accept).await?
        } else {
            let admission = state.call(|schedd, _| Ok(schedd.get_admission())).await?;
            let now = state.clock.now();
            let prepared =
                spawn_blocking(move || prepare(&admission, now)).await.map_err(|_| ApiError::stopping())??;
            state.call(move |schedd, now| accept(schedd, prepared, now)).await?
        };
        if let Some(id) = staged_id {
            complete_submission(&state, &owner, id, &cancellation).await?;
        }
        // `wait` fails on a log that does not mention the jobs yet.
        state.event_logs.wait_until_written(&owner).await;
        Ok(response)
    };
    // Use a task, so that a disconnection does not leave the submission staged.
    tokio::spawn(run_submission).await.map_err(|_| ApiError::stopping())?
}

fn is_single_batch(submit: &SubmitRequest) -> bool {
    let ads = submit.clusters.iter().flat_map(|cluster| cluster.jobs.iter().chain([&cluster.ad]));
    submit.job_count() <= MAX_BATCH_JOBS && ads.map(estimate_write_cost).sum::<usize>() <= MAX_BATCH_COST
}

fn build_cancellation_error() -> ApiError {
    ApiError::Unavailable("the client disconnected before the submission was committed".into())
}

async fn complete_submission(
    state: &RouteState,
    owner: &str,
    id: SubmissionId,
    cancellation: &CancellationToken,
) -> Result<(), ApiError> {
    let mut phase = SubmissionPhase::Storing;
    while phase != SubmissionPhase::Complete {
        state.yield_between_batches(owner).await;
        let cancellation = cancellation.clone();
        let cancel_or_advance = move |schedd: &mut Schedd, now| {
            if cancellation.is_cancelled() && schedd.cancel_submission(id) {
                return Err(build_cancellation_error());
            }
            schedd.advance_submission(id, now)
        };
        phase = match state.call(cancel_or_advance).await {
            // The submission is durable, and the schedd completes it when it reloads its store.
            Err(_) if phase == SubmissionPhase::Enqueuing => {
                state.wait_for_reload().await;
                SubmissionPhase::Complete
            }
            result => result?,
        };
    }
    Ok(())
}

pub(super) async fn handle_job_action(
    state: RouteState,
    caller: Caller,
    JobActionRequest { selection, action }: JobActionRequest,
) -> Result<JobActionResponse, ApiError> {
    let JobSelection { selectors, constraint } = selection;
    state.wait_until_enqueued(&selectors).await?;
    let mut targets = VecDeque::from(state.call(move |schedd, _| Ok(schedd.list_action_targets(&selectors))).await?);
    let mut response = JobActionResponse::default();
    let mut batch_size = MAX_BATCH_JOBS;
    while !targets.is_empty() {
        let job_count = batch_size.min(targets.len());
        let selectors = targets.drain(..job_count).map(JobSelector::Job).collect();
        let selection = JobSelection { selectors, constraint: constraint.clone() };
        let batch_caller = caller.clone();
        let request = JobActionRequest { selection, action: action.clone() };
        let demand = SpaceDemand::from_action(&action, job_count);
        let store_path = state.store_path.clone();
        let check_and_apply = move |schedd: &mut Schedd, now| {
            demand.map_or(Ok(()), |demand| demand.check_free_space(&store_path, schedd.count_jobs()))?;
            schedd.apply_action_batch(&batch_caller, request, MAX_BATCH_COST, now)
        };
        let (batch_response, remaining_ids) = state.call(check_and_apply).await?;
        response.merge(batch_response);
        // The remaining jobs are selected again, so a batch should not be much larger than what its cost allows.
        batch_size = MAX_BATCH_JOBS.min(2 * (job_count - remaining_ids.len()));
        for id in remaining_ids.into_iter().rev() {
            targets.push_front(id);
        }
        if !targets.is_empty() {
            state.yield_between_batches(&caller.name).await;
        }
    }
    state.event_logs.wait_until_written(&caller.name).await;
    Ok(response)
}

async fn handle_watch(state: RouteState, caller: Caller, watch: WatchCluster) -> Result<ClusterProgress, ApiError> {
    let immediate_watch = WatchCluster { cluster: watch.cluster, last_progress: None };
    let send_watch = |watch| state.send_request(|response_sender| Input::Watch(Watcher { watch, response_sender }));
    let progress = match tokio::time::timeout(WATCH_TIMEOUT, send_watch(watch)).await {
        Ok(progress) => progress,
        Err(_) => send_watch(immediate_watch).await,
    };
    state.wait_for_event_logs(&caller).await;
    progress
}

async fn handle_tail(state: RouteState, caller: Caller, tail: TailRequest) -> Result<TailResponse, ApiError> {
    let timeout_error = ApiError::Unavailable(format!("timed out waiting for the startd that runs job {}", tail.job));
    let response = state.send_request(|response_sender| Input::Tail(caller.credential.identity, tail, response_sender));
    tokio::time::timeout(TAIL_TIMEOUT, response).await.unwrap_or(Err(timeout_error))
}

/// Issues a token for a caller on the Unix socket. Over the network, this would let a caller renew a token past its
/// expiry.
async fn handle_attest_local_user(
    state: RouteState,
    caller: Caller,
    _: AttestLocalUser,
) -> Result<Attestation, ApiError> {
    if caller.remote_address.is_some() {
        return Err(ApiError::Forbidden("a schedd attests only users who connect to its Unix socket".into()));
    }
    let token = state.identity.key.attest_user(caller.name.clone(), state.token_id, Clock::unix());
    Ok(Attestation { schedd: state.identity.name.clone(), token })
}

async fn handle_jobs_query(
    state: RouteState,
    caller: Caller,
    JobsQuery { selection, limit }: JobsQuery,
) -> Result<AdStream, ApiError> {
    let runtime = Handle::current();
    let mut next_id = Some(MIN_JOB_ID);
    let JobSelection { selectors, constraint } = selection;
    let unfiltered_query = JobsQuery {
        limit: limit.filter(|_| constraint.is_none()),
        selection: JobSelection { selectors, constraint: None },
    };
    let statuses = constraint.as_ref().and_then(derive_statuses);
    let mut filter = QueryFilter::new(constraint, limit, state.clock.now());
    Ok(stream_ads(move |sink| {
        while let Some(start_id) = next_id.filter(|_| !filter.is_limit_reached()) {
            let unfiltered_query = unfiltered_query.clone();
            let statuses = statuses.clone();
            let list_page = move |schedd: &mut Schedd, now| {
                let selectors = &unfiltered_query.selection.selectors;
                Ok(match statuses {
                    Some(statuses) => schedd.list_job_page_by_status(selectors, &statuses, start_id, PAGE_SIZE, now),
                    None => schedd.list_job_page(unfiltered_query, start_id, PAGE_SIZE, now),
                })
            };
            let page = runtime.block_on(state.call(list_page))?;
            next_id = page.next_id;
            if !page.redact_for(&caller).into_ads().all(|ad| filter.send_if_matching(&ad, sink)) {
                break;
            }
        }
        runtime.block_on(state.wait_for_event_logs(&caller));
        Ok(())
    }))
}

async fn handle_page_query(state: RouteState, caller: Caller, query: JobPageQuery) -> Result<AdStream, ApiError> {
    let runtime = Handle::current();
    let mut next_query = Some(query);
    Ok(stream_ads(move |sink| {
        while let Some(query) = next_query.take().filter(|_| sink.send(None)) {
            let page = runtime
                .block_on(state.call(move |schedd, now| Ok(schedd.get_queue_page(query, MAX_BATCH_JOBS, now))))?;
            next_query = page.next_query.clone();
            _ = page.redact_for(&caller).all(|ad| sink.send(Some(&ad)));
        }
        Ok(())
    }))
}

async fn handle_groups_query(state: RouteState, caller: Caller, query: JobGroupsQuery) -> Result<AdStream, ApiError> {
    let runtime = Handle::current();
    let query = Arc::new(query);
    let mut next_id = Some(MIN_JOB_ID);
    Ok(stream_ads(move |sink| {
        while let Some(start_id) = next_id.filter(|_| sink.send(None)) {
            let query = query.clone();
            let page = runtime
                .block_on(state.call(move |schedd, _| Ok(schedd.list_job_ranges(&query, start_id, PAGE_SIZE))))?;
            next_id = page.next_id;
            _ = page.into_group_ads(&caller).all(|ad| sink.send(Some(&ad)));
        }
        runtime.block_on(state.wait_for_event_logs(&caller));
        Ok(())
    }))
}

async fn handle_owners_query(state: RouteState, _: Caller, _: OwnersQuery) -> Result<AdStream, ApiError> {
    state.call(|schedd, _| Ok(schedd.list_owner_ads())).await.map(AdStream::from_ads)
}

async fn handle_schedd_ad_query(state: RouteState, _: Caller, _: ScheddAdQuery) -> Result<AdStream, ApiError> {
    state.call(|schedd, now| Ok(vec![schedd.build_schedd_ad(now)])).await.map(AdStream::from_ads)
}

async fn handle_users_query(state: RouteState, _: Caller, _: UsersQuery) -> Result<AdStream, ApiError> {
    state.call(|schedd, _| Ok(schedd.list_user_ads())).await.map(AdStream::from_ads)
}

async fn handle_edit_user(state: RouteState, _: Caller, request: EditUser) -> Result<(), ApiError> {
    state.call(|schedd, _| schedd.edit_user(request)).await
}

async fn handle_history_query(
    state: RouteState,
    caller: Caller,
    HistoryQuery { selection, limit }: HistoryQuery,
) -> Result<AdStream, ApiError> {
    let runtime = Handle::current();
    let mut filter = QueryFilter::new(selection.constraint.clone(), limit, state.clock.now());
    Ok(stream_ads(move |sink| {
        let mut redaction = Redaction::for_viewer(&caller);
        let send_job = |job: &_| filter.send_if_matching(redaction.redact_job(job).as_ref().unwrap_or(job), sink);
        let history = HistoryReader::open(&state.store_path)?;
        let selectors = match &selection.constraint {
            Some(constraint) if selection.selectors.is_empty() => {
                derive_selectors(constraint, &history.list_owners()?).unwrap_or_default()
            }
            _ => selection.selectors,
        };
        history.scan(&selectors, send_job)?;
        // The scan may have read a commit whose records the event loop has not enqueued yet.
        _ = runtime.block_on(state.call(|_, _| Ok(())));
        runtime.block_on(state.wait_for_event_logs(&caller));
        Ok(())
    }))
}

async fn get_metrics(state: RouteState) -> Result<Metrics, ApiError> {
    state.call(|schedd, _| Ok(schedd.collect_metrics())).await
}

async fn check_health(state: RouteState) -> Result<(), ApiError> {
    state.call(|_, _| Ok(())).await
}

impl RouteState {
    /// Runs `operation` on the state machine, and returns its result once its batch has been committed.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Schedd, Now) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.send_request(|response_sender| {
            Input::Call(Box::new(move |schedd, now| -> ReplyCallback {
                let result = operation(schedd, now);
                Box::new(move |commit_result| drop(response_sender.send(commit_result.and(result))))
            }))
        })
        .await
    }

    /// Runs `operation` on the state machine and the value of the cluster counter file.
    async fn call_with_cluster_counter<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Schedd, &mut u32) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let dir = self.dir.clone();
        self.call(move |schedd, _| {
            let result = update_cluster_counter(dir.path(), |last_id| operation(schedd, last_id));
            result.map_err(|error| ApiError::Unavailable(format!("{error:#}")))?
        })
        .await
    }

    /// Waits briefly for the event logs of `caller`, so that they already have the events that a response implies.
    async fn wait_for_event_logs(&self, caller: &Caller) {
        _ = tokio::time::timeout(QUERY_EVENT_LOG_TIMEOUT, self.event_logs.wait_until_written(&caller.name)).await;
    }

    /// Waits until every committed job that `selectors` could match is in the queue.
    pub(super) async fn wait_until_enqueued(&self, selectors: &[JobSelector]) -> Result<(), ApiError> {
        let selectors = Arc::<[JobSelector]>::from(selectors);
        loop {
            let selectors = selectors.clone();
            if !self.call(move |schedd, _| Ok(schedd.is_enqueuing_jobs(&selectors))).await? {
                return Ok(());
            }
            tokio::time::sleep(ENQUEUE_POLL_INTERVAL).await;
        }
    }

    /// Waits for the first commit after a reload of the store, which has the submit events of recovered jobs.
    async fn wait_for_reload(&self) {
        for _ in 0..MAX_RELOAD_ATTEMPTS {
            if self.call(|_, _| Ok(())).await.is_ok() {
                return;
            }
        }
    }

    /// Lets other requests run, and keeps the event logs of `owner` from falling behind by more than a batch.
    pub(super) async fn yield_between_batches(&self, owner: &str) {
        // While a task and the event loop keep waking each other, tokio seldom polls its sockets.
        tokio::time::sleep(Duration::from_millis(1)).await;
        _ = tokio::time::timeout(QUERY_EVENT_LOG_TIMEOUT, self.event_logs.wait_until_written(owner)).await;
    }

    async fn send_request<T>(
        &self,
        build_input: impl FnOnce(oneshot::Sender<Result<T, ApiError>>) -> Input,
    ) -> Result<T, ApiError> {
        let (response_sender, response_receiver) = oneshot::channel();
        drop(self.input_sender.send(build_input(response_sender)));
        response_receiver.await.map_err(|_| ApiError::stopping())?
    }
}
