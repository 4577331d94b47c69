//! Rebalances the pool every `REBALANCE_INTERVAL` while this negotiator is the leader, outside the event loop.

use std::time::Duration;

use anyhow::Result;
use kuntur_analysis::plan_rebalance;
use kuntur_client::{Client, PoolDir};
use tokio::time::{sleep, timeout};

use super::event_loop::EventLoop;
use super::event_sender::EventSender;

/// How often a standby checks whether it has become the leader.
const STANDBY_POLL_INTERVAL: Duration = Duration::from_secs(5);

pub async fn run_rebalance_loop(dir: PoolDir, sender: EventSender) -> ! {
    let mut is_due = false;
    loop {
        let was_due = std::mem::take(&mut is_due);
        match sender.clone().call(get_rebalance_interval).await {
            Err(_) => sleep(STANDBY_POLL_INTERVAL).await,
            Ok(None) => sender.reconfigured.notified().await,
            Ok(Some(interval)) => {
                if was_due && let Err(error) = rebalance(&Client::new(dir.clone())).await {
                    tracing::warn!("cannot rebalance the pool: {error:#}");
                }
                is_due = timeout(interval, sender.reconfigured.notified()).await.is_err();
            }
        }
    }
}

fn get_rebalance_interval(event_loop: &mut EventLoop) -> Result<Option<Duration>, String> {
    Ok(event_loop.negotiator.matchmaker().policy().rebalancing.as_ref().and_then(|policy| policy.interval))
}

async fn rebalance(client: &Client) -> Result<()> {
    let (mut plan, warnings) = plan_rebalance(client).await?;
    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    let result = plan.execute(client).await;
    for planned_move in &plan.moves {
        tracing::info!("{planned_move}");
    }
    result
}
