//! Asks a job's schedd for its submitter's uid and groups, for `SOFT_UID_DOMAIN`.

use kuntur_model::{RunId, UnixUser};
use kuntur_protocol::messages::RunOutcome;
use kuntur_protocol::transfer::GetSubmitterIds;
use reqwest::Body;

use super::transfer_client::{RetryPolicy, TransferClient, TransferFailure, retry_with_backoff};

pub struct SubmitterLookup {
    pub run: RunId,
    pub client: TransferClient,
}

impl SubmitterLookup {
    /// Returns `None` if the schedd does not map users to accounts.
    pub async fn fetch_ids(&self) -> Result<Option<UnixUser>, RunOutcome> {
        let request = GetSubmitterIds(self.run);
        let attempt = || async { Ok(self.client.post(&request, Body::default()).await?.json().await?) };
        retry_with_backoff(RetryPolicy::Inputs, attempt).await.map_err(|failure| {
            let cause = match failure {
                TransferFailure::Job(error) => error.reason,
                TransferFailure::Machine(cause) => cause,
            };
            RunOutcome::Refused { reason: format!("cannot get the submitter's uid for SOFT_UID_DOMAIN: {cause}") }
        })
    }
}
