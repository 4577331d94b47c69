//! The routes for DAG jobs, and the requests that wait for a journal entry.

use std::collections::BTreeSet;
use std::time::Duration;

use kuntur_model::dag::DagEntry;
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{ClusterIds, ControlDag, DagJournalPage, ReadDagJournal, UpdateDag};
use kuntur_protocol::credentials::Identity;
use kuntur_server::Caller;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::accounting_acl::authorize_accounts;
use super::disk_space::SpaceDemand;
use super::event_loop::Input;
use super::routes::RouteState;
use crate::state::{Admission, PreparedSubmission};
use crate::store::{Change, Store};
use crate::{Schedd, SubmissionId, SubmissionPhase, update_cluster_counter};

/// A read returns after this timeout even if there is no entry. The engine then looks for its halt file.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// A submission with more jobs is prepared on another thread, so that jobs are dispatched meanwhile.
const MAX_INLINE_JOBS: usize = 64;

pub(super) async fn handle_control(state: RouteState, caller: Caller, request: ControlDag) -> Result<(), ApiError> {
    SpaceDemand::default().check_free_space(&state.store_path, 0)?;
    state.call(move |schedd, _| schedd.control_dag(&caller, request)).await
}

pub(super) async fn handle_update(
    state: RouteState,
    caller: Caller,
    update: UpdateDag,
) -> Result<ClusterIds, ApiError> {
    // Use a task, so that a disconnection does not leave the submission staged.
    tokio::spawn(apply_update(state, caller, update)).await.map_err(|_| ApiError::stopping())?
}

async fn apply_update(state: RouteState, caller: Caller, mut update: UpdateDag) -> Result<ClusterIds, ApiError> {
    let submission = authorize_accounts(&state, &caller, update.take_submission()).await?;
    let is_small = submission.job_count() <= MAX_INLINE_JOBS;
    let prepare = {
        let identity = state.identity.clone();
        let caller = caller.clone();
        move |admission: &Admission, now| PreparedSubmission::new(&identity, admission, &caller, submission, now)
    };
    let begin = {
        let state = state.clone();
        let caller = caller.clone();
        move |schedd: &mut Schedd, prepared: PreparedSubmission, now| {
            SpaceDemand::from_submission(&prepared).check_free_space(&state.store_path, schedd.count_jobs())?;
            let staged_id = schedd.begin_dag_update(&caller, &mut update, prepared, now)?;
            // The update has had its effect, so an error must not look like a rejection.
            let ids = reserve_cluster_ids(&state, schedd, &caller, update.reserve_count)
                .map_err(|error| ApiError::Unavailable(format!("{error:#}")));
            Ok((update, staged_id, ids))
        }
    };
    let (update, staged_id, ids) = if is_small {
        let prepare_and_begin = move |schedd: &mut Schedd, now| {
            let prepared = prepare(&schedd.get_admission(), now)?;
            begin(schedd, prepared, now)
        };
        state.call(prepare_and_begin).await?
    } else {
        let admission = state.call(|schedd, _| Ok(schedd.get_admission())).await?;
        let now = state.clock.now();
        let prepared = spawn_blocking(move || prepare(&admission, now)).await.map_err(|_| ApiError::stopping())??;
        state.call(move |schedd, now| begin(schedd, prepared, now)).await?
    };
    if let Some(id) = staged_id {
        complete_update(&state, &caller, update, id).await?;
    }
    ids
}

fn reserve_cluster_ids(
    state: &RouteState,
    schedd: &mut Schedd,
    caller: &Identity,
    count: usize,
) -> anyhow::Result<ClusterIds> {
    if count == 0 {
        return Ok(Vec::new());
    }
    update_cluster_counter(state.dir.path(), |last_id| {
        schedd.skip_clusters_through(*last_id);
        let ids = (0..count).map(|_| Ok(schedd.reserve_cluster_id(caller)?.cluster)).collect();
        *last_id = schedd.get_last_cluster();
        ids
    })?
}

async fn complete_update(
    state: &RouteState,
    caller: &Caller,
    mut update: UpdateDag,
    id: SubmissionId,
) -> Result<(), ApiError> {
    let mut phase = SubmissionPhase::Storing;
    while phase != SubmissionPhase::Complete {
        state.yield_between_batches(&caller.name).await;
        let caller = caller.clone();
        let advance = move |schedd: &mut Schedd, now| {
            let phase = schedd.advance_dag_update(&caller, &mut update, id, now)?;
            Ok((phase, update))
        };
        (phase, update) = state.call(advance).await?;
    }
    Ok(())
}

pub(super) async fn handle_read(
    state: RouteState,
    caller: Caller,
    request: ReadDagJournal,
) -> Result<DagJournalPage, ApiError> {
    let empty_page = DagJournalPage { entries: Vec::new(), position: request.after };
    let timeout = if request.is_replay { Duration::MAX } else { READ_TIMEOUT };
    let (response_sender, response) = oneshot::channel();
    let reader = JournalReader { caller: caller.credential.identity, request, response_sender };
    drop(state.input_sender.send(Input::DagJournal(reader)));
    match tokio::time::timeout(timeout, response).await {
        Ok(result) => result.map_err(|_| ApiError::stopping())?,
        Err(_) => Ok(empty_page),
    }
}

pub(super) struct JournalReader {
    caller: Identity,
    request: ReadDagJournal,
    response_sender: oneshot::Sender<Result<DagJournalPage, ApiError>>,
}

#[derive(Default)]
pub(super) struct JournalReaders {
    readers: Vec<JournalReader>,
    /// The journals that have a new reader or have changed since `respond`.
    changed_clusters: BTreeSet<u32>,
}

impl JournalReaders {
    pub fn add(&mut self, reader: JournalReader) {
        self.changed_clusters.insert(reader.request.cluster);
        self.readers.push(reader);
    }

    pub fn record_changes(&mut self, changes: &[Change]) {
        for change in changes.iter().take_while(|_| !self.readers.is_empty()) {
            if let Change::AppendDagJournal { cluster, .. } | Change::DeleteDagJournal(cluster) = change {
                self.changed_clusters.insert(*cluster);
            }
        }
    }

    /// Responds to the readers for which `store` has entries. Call it after a commit.
    pub fn respond(&mut self, schedd: &Schedd, store: &Store) {
        let changed_clusters = std::mem::take(&mut self.changed_clusters);
        if changed_clusters.is_empty() {
            return;
        }
        self.readers.retain(|reader| !reader.response_sender.is_closed());
        let is_affected = |reader: &mut JournalReader| changed_clusters.contains(&reader.request.cluster);
        for mut reader in self.readers.extract_if(.., is_affected).collect::<Vec<_>>() {
            match reader.read_page(schedd, store).transpose() {
                Some(result) => drop(reader.response_sender.send(result)),
                None => self.readers.push(reader),
            }
        }
    }
}

impl JournalReader {
    /// Returns `None` if the reader must wait.
    fn read_page(&mut self, schedd: &Schedd, store: &Store) -> Result<Option<DagJournalPage>, ApiError> {
        let ReadDagJournal { cluster, after, is_replay } = &mut self.request;
        schedd.authorize_dag_access(&self.caller, *cluster)?;
        // A page of only records is usually the last. After two, the caller must ask again, so that others are served.
        for _ in 0..2 {
            let page = store.read_dag_journal(*cluster, *after);
            let mut page = page.map_err(|error| ApiError::Unavailable(format!("{error:#}")))?;
            page.entries.retain(|entry| *is_replay || !matches!(entry, DagEntry::Records(_)));
            if *is_replay || !page.entries.is_empty() {
                return Ok(Some(page));
            } else if std::mem::replace(after, page.position) == page.position {
                return Ok(None);
            }
        }
        Ok(Some(DagJournalPage { entries: Vec::new(), position: *after }))
    }
}
