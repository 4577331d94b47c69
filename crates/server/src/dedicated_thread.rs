//! Runs a daemon's sockets and state machine on one thread.

use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Builder;
use tokio_util::sync::CancellationToken;

/// `spawn_blocking` panics if it has no idle thread and cannot create one, so a thread must outlive the intervals
/// between a daemon's periodic calls.
const BLOCKING_THREAD_KEEP_ALIVE: Duration = Duration::from_secs(60);

/// Runs `serve` and all its tasks on a single-threaded runtime, so that handling a message wakes no other thread. The
/// token passed to `serve` is cancelled with `stop`, or when this future is dropped.
pub async fn run_on_dedicated_thread<F: Future<Output = Result<()>>>(
    stop: CancellationToken,
    serve: impl FnOnce(CancellationToken) -> F + Send + 'static,
) -> Result<()> {
    let stop = stop.child_token();
    let _stop_on_drop = stop.clone().drop_guard();
    let run = move || {
        let runtime =
            Builder::new_current_thread().enable_all().thread_keep_alive(BLOCKING_THREAD_KEEP_ALIVE).build()?;
        runtime.spawn_blocking(|| ());
        let result = runtime.block_on(serve(stop));
        runtime.shutdown_background();
        result
    };
    tokio::task::spawn_blocking(run).await?
}
