//! Running daemons in this process.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use kuntur_client::{PoolDir, STARTUP_POLL_INTERVAL};
use kuntur_config::Config;
use kuntur_protocol::Daemon;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;

/// Runs a negotiator, a schedd and, if `runs_jobs`, a startd, until `stop` is cancelled. A daemon that fails cancels
/// `stop`.
///
/// Each daemon starts once the previous one is ready, so a pool that lists slots can serve every command. They stop in
/// reverse order, so that the schedd receives its jobs' results.
pub async fn serve(dir: PoolDir, config: Config, runs_jobs: bool, stop: CancellationToken) -> Result<()> {
    let stop_schedd = CancellationToken::new();
    let stop_negotiator = CancellationToken::new();

    let negotiator = kuntur_negotiator::serve(dir.clone(), config.clone(), stop_negotiator.clone());
    let negotiator = spawn_daemon("negotiator", negotiator, [&stop]);
    if !wait_until_ready(Daemon::Negotiator, &dir, &stop).await {
        stop_negotiator.cancel();
        return negotiator.await;
    }
    let schedd = serve_schedd(dir.clone(), config.clone(), stop_schedd.clone());
    let schedd = spawn_daemon("schedd", schedd, [&stop, &stop_negotiator]);
    if !wait_until_ready(Daemon::Schedd, &dir, &stop).await {
        stop_schedd.cancel();
        return negotiator.await.and(schedd.await);
    }
    let stop_startd = stop.clone();
    let startd = async move {
        if runs_jobs {
            return kuntur_startd::serve(dir, config, stop_startd).await;
        }
        stop_startd.cancelled().await;
        Ok(())
    };
    let startd = spawn_daemon("startd", startd, [&stop, &stop_schedd]);

    let (negotiator, schedd, startd) = tokio::join!(negotiator, schedd, startd);
    negotiator.and(schedd).and(startd)
}

/// Runs a schedd and the startd for its local universe jobs. The startd stops first.
pub async fn serve_schedd(dir: PoolDir, config: Config, stop: CancellationToken) -> Result<()> {
    let (sender, matches) = mpsc::unbounded_channel();
    let stop_local = stop.child_token();
    let stop_schedd = CancellationToken::new();
    let schedd = async {
        let _stop_afterwards = stop_local.drop_guard_ref();
        kuntur_schedd::serve(dir.clone(), config.clone(), sender, stop_schedd.clone()).await
    };
    let local = async {
        if let Err(error) = kuntur_startd::serve_local(dir.clone(), config.clone(), matches, stop_local.clone()).await {
            tracing::error!("local universe jobs cannot run until the schedd is restarted: {error:#}");
        }
        stop_local.cancelled().await;
        stop_schedd.cancel();
    };
    tokio::join!(schedd, local).0
}

/// Waits until `daemon` has published its address. Returns false if `stop` is cancelled first.
pub async fn wait_until_ready(daemon: Daemon, dir: &PoolDir, stop: &CancellationToken) -> bool {
    while !stop.is_cancelled() && matches!(dir.read_address(daemon), Ok(None)) {
        tokio::time::sleep(STARTUP_POLL_INTERVAL).await;
    }
    !stop.is_cancelled()
}

/// Spawns `daemon` immediately. The tokens in `cancel_on_exit` are cancelled when it returns or panics.
fn spawn_daemon<F: Future<Output = Result<()>> + Send + 'static, const N: usize>(
    name: &'static str,
    daemon: F,
    cancel_on_exit: [&CancellationToken; N],
) -> impl Future<Output = Result<()>> + use<F, N> {
    let guards = cancel_on_exit.map(|token| token.clone().drop_guard());
    let task = tokio::spawn(async move {
        let _guards = guards;
        daemon.await
    });
    async move { task.await.unwrap_or_else(|panic| Err(panic.into())).with_context(|| format!("the {name} failed")) }
}

/// Returns a token that SIGTERM or SIGINT cancels.
pub fn listen_for_stop_signal() -> Result<CancellationToken> {
    cancel_on_signals([SignalKind::terminate(), SignalKind::interrupt()])
}

/// Returns a token that SIGTERM, SIGINT or SIGHUP cancels. An ignored SIGHUP, as under `nohup`, stays ignored.
pub fn listen_for_stop_or_hangup() -> Result<CancellationToken> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // SIGHUP is the mask's lowest bit.
    let hangup = ignored.is_none_or(|mask| mask & 1 == 0).then(SignalKind::hangup);
    cancel_on_signals([SignalKind::terminate(), SignalKind::interrupt()].into_iter().chain(hangup))
}

fn cancel_on_signals(kinds: impl IntoIterator<Item = SignalKind>) -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in kinds {
        let mut signal = signal(kind)?;
        let stop = stop.clone();
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

/// Sends the daemons' log to stderr, beginning with the configuration's warnings.
pub fn init_logging(level: LevelFilter, config: &Config) {
    let log = tracing_subscriber::fmt().with_max_level(level).with_writer(stderr).log_internal_errors(false);
    log.with_ansi(stderr().is_terminal()).init();
    for warning in config.warnings() {
        tracing::warn!("{warning}");
    }
    if let Some(summary) = config.summarize_ignored_settings() {
        tracing::warn!("{summary}");
    }
}
