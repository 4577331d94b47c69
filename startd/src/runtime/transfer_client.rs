//! File transfer requests to a run's schedd, and their retry policy.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use kuntur_client::HttpTransport;
use kuntur_model::transfer::TransferError;
use kuntur_protocol::messages::InlineArchive;
use kuntur_protocol::transfer::StreamingEndpoint;
use kuntur_sandbox::ArchiveError;
use nix::libc::EIO;
use reqwest::{Body, Response, StatusCode};

use super::schedd_addresses::ScheddAddresses;

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();
/// About seven seconds of retries, for the policies that give up.
const MAX_RETRY_COUNT: u32 = 8;

#[derive(Clone)]
pub struct TransferClient {
    pub schedd: String,
    pub transport: HttpTransport,
    pub schedd_addresses: ScheddAddresses,
    /// The run's inputs, if the schedd has sent them in advance.
    pub inputs: Option<InlineArchive>,
}

pub enum AttemptError {
    Unreachable,
    Interrupted(String),
    File(TransferError),
    Machine(TransferError),
    /// The schedd no longer has the run, as after a restore from a backup.
    Rejected(String),
}

/// The error of a transfer that is not retried on this machine.
pub enum TransferFailure {
    /// The job's owner must fix it.
    Job(TransferError),
    /// The job is requeued.
    Machine(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum RetryPolicy {
    /// Waits for an unreachable schedd, and gives up on other failures, since the job can start on another machine.
    Inputs,
    /// Retries every failure that a retry could overcome, because giving up would discard finished work.
    Outputs,
    /// Gives up on an unreachable schedd too, so that the stdout and stderr of an evicted run do not delay its end.
    BestEffort,
}

impl From<ArchiveError> for AttemptError {
    fn from(archive_error: ArchiveError) -> AttemptError {
        match archive_error {
            ArchiveError::Stream(error) => error.into(),
            ArchiveError::File(error) => AttemptError::File(error),
            ArchiveError::Machine(error) => AttemptError::Machine(error),
        }
    }
}

impl From<std::io::Error> for AttemptError {
    fn from(error: std::io::Error) -> AttemptError {
        AttemptError::Interrupted(error.to_string())
    }
}

impl From<reqwest::Error> for AttemptError {
    fn from(error: reqwest::Error) -> AttemptError {
        if error.is_connect() {
            AttemptError::Unreachable
        } else {
            AttemptError::Interrupted(format!("{:#}", anyhow::Error::from(error)))
        }
    }
}

impl TransferClient {
    pub async fn post(&self, request: &impl StreamingEndpoint, body: Body) -> Result<Response, AttemptError> {
        let address = self.schedd_addresses.get_address(&self.schedd).ok_or(AttemptError::Unreachable)?;
        let response = self.transport.post(&address, request, body).await?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::FORBIDDEN => Err(AttemptError::Rejected(response.text().await?)),
            _ => Err(AttemptError::Interrupted(response.text().await?)),
        }
    }

    /// Sends a request whose response is a transfer error or null.
    pub async fn upload(
        &self,
        request: &impl StreamingEndpoint,
        body: Body,
    ) -> Result<Option<TransferError>, AttemptError> {
        Ok(self.post(request, body).await?.json().await?)
    }
}

/// If `policy` retries forever, the caller cancels this future when the run is killed, at the latest before its lease
/// expires.
pub async fn retry_with_backoff<T, F: Future<Output = Result<T, AttemptError>>>(
    policy: RetryPolicy,
    attempt: impl Fn() -> F,
) -> Result<T, TransferFailure> {
    let mut failure_count = 0;
    let mut delays = BACKOFF.build();
    loop {
        let counted_failure = match attempt().await {
            Ok(result) => return Ok(result),
            Err(AttemptError::File(error)) => return Err(TransferFailure::Job(error)),
            Err(AttemptError::Rejected(reason)) => return Err(TransferFailure::Machine(reason)),
            Err(AttemptError::Machine(error)) if policy == RetryPolicy::Inputs || error.errno == i64::from(EIO) => {
                return Err(TransferFailure::Machine(error.reason));
            }
            Err(AttemptError::Interrupted(cause) | AttemptError::Machine(TransferError { reason: cause, .. })) => {
                Some(cause)
            }
            Err(AttemptError::Unreachable) => {
                (policy == RetryPolicy::BestEffort).then(|| "the schedd is unreachable".into())
            }
        };
        failure_count += u32::from(counted_failure.is_some());
        if let Some(cause) = counted_failure.filter(|_| failure_count == MAX_RETRY_COUNT + 1) {
            let reason = format!("the transfer failed {failure_count} times: {cause}");
            if policy != RetryPolicy::Outputs {
                return Err(TransferFailure::Machine(reason));
            }
            tracing::warn!("{reason}; it is still being retried");
        }
        tokio::time::sleep(delays.next().expect("BACKOFF has no attempt limit")).await;
    }
}
