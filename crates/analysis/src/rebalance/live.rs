//! Rebalances a running pool through the client API, with an administrator's permissions.

use anyhow::{Result, ensure};
use kuntur_client::{Client, ClientError};
use kuntur_matchmaker::Policy;
use kuntur_model::{Clock, attr};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{GetConfig, MachineCommandRequest};
use kuntur_protocol::messages::MachineCommand;

use super::{Move, MoveCandidate, RebalancePlan, SkippedMove};
use crate::Snapshot;

/// Plans moves for the current pool. Also returns a warning for each schedd that could not be queried.
///
/// Idle jobs are not fetched: a cycle runs after every change, so they cannot use the capacity that is still free.
pub async fn plan_rebalance(client: &Client) -> Result<(RebalancePlan, Vec<String>)> {
    let config = client.call(&GetConfig).await?;
    ensure!(
        Policy::new(&config)?.rebalancing.is_some(),
        "no rebalancing strategy is enabled; set REBALANCE_STRATEGIES"
    );
    let constraint = Some(format!("{} == 2 || {0} == 7", *attr::JOB_STATUS).parse()?);
    let (snapshot, failed_schedds) = Snapshot::fetch(client, config, constraint).await?;
    let now = Clock::unix();
    let warnings = failed_schedds
        .iter()
        .map(|(name, error)| format!("the jobs of schedd {name} are not moved: {error:#}"))
        .collect();
    let plan = move || {
        let seed = now as u64;
        let mut result = snapshot.negotiate(now, seed)?;
        anyhow::Ok(RebalancePlan::compute(&mut result, now, seed).unwrap_or_default())
    };
    Ok((tokio::task::spawn_blocking(plan).await??, warnings))
}

impl RebalancePlan {
    /// Asks the startds to evict the planned jobs, and stops at the first error. Each move that is not made is added to
    /// `skipped`.
    pub async fn execute(&mut self, client: &Client) -> Result<()> {
        let mut planned = std::mem::take(&mut self.moves).into_iter();
        while let Some(next) = planned.next() {
            match request_move(client, &next.candidate).await {
                Ok(Ok(())) => self.moves.push(next),
                Ok(Err(rejection)) => {
                    self.skipped.push(SkippedMove { candidate: next.candidate, skip_reason: rejection.into() })
                }
                Err(error) => {
                    let to_skipped = |Move { candidate, .. }| SkippedMove {
                        candidate,
                        skip_reason: "the rebalancer stopped after an error".into(),
                    };
                    self.skipped.extend([next].into_iter().chain(planned).map(to_skipped));
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

/// The inner error is a rejection that affects only this job.
async fn request_move(client: &Client, candidate: &MoveCandidate) -> Result<Result<(), String>> {
    let MoveCandidate { job, slot, started, strategy, reason, .. } = candidate;
    let reason = format!("it was moved by the {strategy} strategy: {reason}");
    let command = MachineCommand::Move { slot: slot.clone(), job: *job, started: *started, reason };
    match client.call(&MachineCommandRequest { name: slot.clone(), command }).await {
        Ok(responses) => Ok(responses.0.into_iter().try_for_each(|(_, response)| response.map(drop))),
        Err(ClientError::Api(ApiError::BadRequest(rejection))) => Ok(Err(rejection)),
        Err(error) => Err(error.into()),
    }
}
