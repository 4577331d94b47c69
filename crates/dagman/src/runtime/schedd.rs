//! The DAG job's calls to its schedd.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use kuntur_classad::{Ad, Expr};
use kuntur_client::api::{
    Call, ClusterJobs, ControlDag, DagJournalPage, JobAction, JobActionRequest, JobActionResponse, JobSelection,
    JobSelector, JobsQuery, NewCluster, ReadDagJournal, SubmitRequest, UpdateDag,
};
use kuntur_client::{ApiError, Client, ClientError};
use kuntur_config::Config;
use kuntur_model::dag::{DagCommand, DagEntry, NodeLogEvent};
use kuntur_model::{JobId, RunId};

use crate::engine::{Record, Removal, encode_records};

const RATE_LIMIT_BACKOFF: Duration = Duration::from_millis(100);
/// These keep a request below the limits on its size.
const MAX_RECORDS_PER_REQUEST: usize = 2000;
const MAX_SELECTORS_PER_REQUEST: usize = 65_536;

type Result<T> = std::result::Result<T, ClientError>;

pub(super) struct ScheddSession<'a> {
    pub client: &'a Client,
    run: RunId,
    pub node_log: String,
    /// What the next commit adds to the journal and to the node log.
    pub pending_records: Vec<Record>,
    pub pending_log_events: Vec<NodeLogEvent>,
    /// The reserved cluster ids, in increasing order.
    pub cluster_ids: VecDeque<u32>,
}

impl<'a> ScheddSession<'a> {
    pub fn new(client: &'a Client, run: RunId) -> ScheddSession<'a> {
        ScheddSession {
            client,
            run,
            node_log: String::new(),
            pending_records: Vec::new(),
            pending_log_events: Vec::new(),
            cluster_ids: VecDeque::new(),
        }
    }

    pub fn get_dag_id(&self) -> u32 {
        self.run.job.cluster
    }

    /// Returns the schedd's configuration, which comes with a cluster id.
    pub async fn fetch_config(&mut self) -> Result<Config> {
        let reservation = call(self.client, &NewCluster).await?;
        self.cluster_ids.push_back(reservation.cluster);
        Ok(reservation.config)
    }

    /// Commits what is pending together with `clusters` and their `records`, and reserves `reserve_count` more ids. What
    /// is pending stays so if this fails.
    pub async fn commit(
        &mut self,
        clusters: Vec<ClusterJobs>,
        records: Vec<Record>,
        reserve_count: usize,
    ) -> Result<()> {
        let mut chunks = self.pending_records.chunks(MAX_RECORDS_PER_REQUEST);
        let records = [chunks.next_back().unwrap_or_default(), &records].concat();
        let mut committed_count = 0;
        for chunk in chunks {
            call(self.client, &self.build_update(chunk)?).await?;
            committed_count += chunk.len();
        }
        self.pending_records.drain(..committed_count);
        let request = UpdateDag {
            log_events: self.pending_log_events.clone(),
            submission: SubmitRequest { clusters },
            reserve_count,
            ..self.build_update(&records)?
        };
        self.cluster_ids.extend(call(self.client, &request).await?);
        self.pending_records.clear();
        self.pending_log_events.clear();
        Ok(())
    }

    fn build_update(&self, records: &[Record]) -> Result<UpdateDag> {
        let text = encode_records(records).map_err(|error| ApiError::BadRequest(error.to_string()))?;
        Ok(UpdateDag {
            records: (!records.is_empty()).then_some(text),
            node_log: self.node_log.clone(),
            ..UpdateDag::new(self.run)
        })
    }

    pub async fn commit_pending(&mut self) -> Result<()> {
        if self.pending_records.is_empty() && self.pending_log_events.is_empty() {
            return Ok(());
        }
        self.commit(Vec::new(), Vec::new(), 0).await
    }

    pub async fn edit_own_job(&self, attributes: Ad) -> Result<()> {
        self.apply_action(vec![JobSelector::Job(self.run.job)], JobAction::Edit { attributes }).await.map(drop)
    }

    pub async fn hold_own_job(&self, reason: String) -> Result<()> {
        self.apply_action(vec![JobSelector::Job(self.run.job)], JobAction::Hold { reason: Some(reason), subcode: 0 })
            .await
            .map(drop)
    }

    /// Returns the id of the job of `owner` with `global_job_id`, if it is in the queue and has not ended.
    pub async fn find_queued_job(&self, owner: &str, global_job_id: &str) -> Result<Option<JobId>> {
        let text = format!("GlobalJobId =?= {} && JobStatus != 3 && JobStatus != 4", Expr::from(global_job_id));
        let constraint = Expr::parse(&text).map_err(|error| ApiError::BadRequest(error.to_string()))?;
        let selection =
            JobSelection { selectors: vec![JobSelector::Owner(owner.to_owned())], constraint: Some(constraint) };
        let jobs = self.client.collect_ads(&JobsQuery { selection, limit: Some(1) }).await?;
        Ok(jobs.first().and_then(JobId::from_ad))
    }

    pub async fn remove_jobs(&self, removals: Vec<Removal>) -> Result<()> {
        let mut selectors_by_reason = BTreeMap::<_, Vec<_>>::new();
        for Removal { cluster, proc, reason } in removals {
            let selector = proc.map_or(JobSelector::Cluster(cluster), |proc| JobSelector::Job(JobId { cluster, proc }));
            selectors_by_reason.entry(reason).or_default().push(selector);
        }
        for (reason, selectors) in selectors_by_reason {
            for selectors in selectors.chunks(MAX_SELECTORS_PER_REQUEST) {
                self.apply_action(selectors.to_vec(), JobAction::Remove { reason: Some(reason.to_owned()) }).await?;
            }
        }
        Ok(())
    }

    async fn apply_action(&self, selectors: Vec<JobSelector>, action: JobAction) -> Result<JobActionResponse> {
        call(self.client, &JobActionRequest { selection: JobSelection { selectors, constraint: None }, action }).await
    }

    pub async fn send_command(&self, cluster: u32, command: DagCommand) -> Result<()> {
        match call(self.client, &ControlDag { cluster, command }).await {
            // The sub-DAG has just ended.
            Err(ClientError::Api(ApiError::BadRequest(_))) => Ok(()),
            result => result,
        }
    }
}

/// Returns all entries of the journal of DAG job `cluster`, and the position of the last one.
pub(super) async fn read_whole_journal(client: &Client, cluster: u32) -> Result<(Vec<DagEntry>, u64)> {
    let mut entries = Vec::new();
    let mut after = 0;
    loop {
        let page = call(client, &ReadDagJournal { cluster, after, is_replay: true }).await?;
        if page.entries.is_empty() {
            return Ok((entries, after));
        }
        entries.extend(page.entries);
        after = page.position;
    }
}

/// Waits for `delay`, and then for the entries that follow the position `after`.
pub(super) async fn wait_for_entries(
    client: &Client,
    cluster: u32,
    after: u64,
    delay: Duration,
) -> Result<DagJournalPage> {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    call(client, &ReadDagJournal { cluster, after, is_replay: false }).await
}

/// Repeats `request` while the schedd's rate limit rejects it.
async fn call<C: Call>(client: &Client, request: &C) -> Result<C::Response> {
    loop {
        match client.call(request).await {
            Err(ClientError::Api(ApiError::TooManyRequests(_))) => tokio::time::sleep(RATE_LIMIT_BACKOFF).await,
            result => return result,
        }
    }
}
