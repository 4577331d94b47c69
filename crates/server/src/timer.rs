//! Waiting for a state machine's deadline.

use std::time::Duration;

use kuntur_model::Clock;

/// Sleeps until the monotonic time `deadline` of `clock`, or forever if it is `None`.
pub async fn sleep_until_deadline(clock: Clock, deadline: Option<Duration>) {
    match deadline.and_then(|deadline| clock.to_instant(deadline)) {
        Some(instant) => tokio::time::sleep_until(instant.into()).await,
        None => std::future::pending().await,
    }
}
