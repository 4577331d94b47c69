//! Fetches a snapshot from a running pool through the client API.

use anyhow::Result;
use kuntur_classad::Expr;
use kuntur_client::{Client, ClientError};
use kuntur_config::Config;
use kuntur_protocol::api::{AccountsQuery, JobSelection, JobsQuery, SlotsQuery};

use super::Snapshot;

impl Snapshot {
    /// Fetches the slots, the accounts and the jobs that match `constraint`. Also returns each schedd that could not be
    /// queried, with its error.
    pub async fn fetch(
        client: &Client,
        config: Config,
        constraint: Option<Expr>,
    ) -> Result<(Snapshot, Vec<(String, ClientError)>)> {
        let query = JobsQuery { selection: JobSelection { selectors: Vec::new(), constraint }, limit: None };
        let mut jobs = Vec::new();
        let mut failed_schedds = Vec::new();
        for (name, schedd) in client.connect_all_schedds().await? {
            match schedd.collect_ads(&query).await {
                Ok(ads) => jobs.extend(ads),
                Err(error) => failed_schedds.push((name, error)),
            }
        }
        // Fetch the slots last, since disruption budgets are counted from them and need the most recent state.
        let users = client.collect_ads(&AccountsQuery::default()).await?;
        let slots = client.collect_ads(&SlotsQuery::default()).await?;
        Ok((Snapshot { config, slots, jobs, users }, failed_schedds))
    }
}
