//! The negotiator's sockets, store and clock. The state machine runs on its own thread, because a cycle does not yield.

mod dashboard;
mod event_loop;
mod event_sender;
mod leader;
mod metrics;
mod rebalancer;
mod routes;
mod validation;

use anyhow::Result;
use event_sender::{EventSender, Input};
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_matchmaker::Policy;
use kuntur_protocol::Daemon;
use kuntur_protocol::membership::{
    Membership, format_address, get_advertised_host, get_configured_managers, get_listening_address, parse_host,
};
use kuntur_server::tls::CertificateChain;
use kuntur_server::{AuditLog, Authenticator, Server, TokenPolicy};
use leader::LeaderLoop;
use tokio_util::sync::CancellationToken;

const AUTHORITY_FILE: &str = "authority.pem";

/// Makes this host a manager of a shared pool. Creates a new pool unless `dir` already has a pool key.
pub fn initialize_pool(dir: &PoolDir, config: &Config) -> Result<()> {
    let has_joined = dir.is_shared() && !dir.has_key();
    anyhow::ensure!(
        !has_joined,
        "{} has joined another host's pool; set KUNTUR_DIR to another directory",
        dir.path().display()
    );
    dir.create_shared()?;
    dir.create_key()?;
    prepare_certificate(dir, &config.for_daemon("NEGOTIATOR")).map(drop)
}

/// Returns the server certificate, and saves the current manager addresses and authority pin in `dir`.
fn prepare_certificate(dir: &PoolDir, config: &Config) -> Result<CertificateChain> {
    anyhow::ensure!(get_port(config)? != 0, config.error("NEGOTIATOR_PORT", "a shared pool needs a fixed port, not 0"));
    let mut managers = get_configured_managers(config)?;
    if managers.is_empty() {
        managers.push(format_address(&get_advertised_host(config)?, get_port(config)?));
    }
    let hosts = managers.iter().map(|manager| parse_host(manager).to_owned()).collect();
    let certificate = match CertificateChain::from_config(config, "TLS")? {
        Some(site_certificate) => site_certificate,
        None => CertificateChain::load_or_generate(dir, AUTHORITY_FILE, true)?.issue(hosts)?,
    };
    let current_pin = dir.load_membership().ok().map(|membership| membership.pin);
    let pin = certificate.choose_authority_pin(current_pin);
    let pin = pin.map_err(|error| config.error("TLS_CERTIFICATE_FILE", format!("{error:#}")))?;
    if current_pin.is_some_and(|pin| !certificate.contains(pin)) {
        tracing::warn!(
            "the pool's certificate authority has changed, so every host must join again with a token from `kuntur invite`"
        );
    }
    dir.save_membership(&Membership { managers, pin })?;
    Ok(certificate)
}

fn get_port(config: &Config) -> Result<u16> {
    Ok(config.get_required::<i64>("NEGOTIATOR_PORT")?.try_into()?)
}

/// Runs a negotiator for the pool in `dir` until `stop` is cancelled.
pub async fn serve(dir: PoolDir, config: Config, stop: CancellationToken) -> Result<()> {
    Policy::new(&config)?;
    config.load_user_maps("NEGOTIATOR")?.install("NEGOTIATOR");
    dir.create()?;
    let lock = dir.lock(Daemon::Negotiator)?;
    let key = dir.load_key()?;
    let daemon_config = config.for_daemon("NEGOTIATOR");
    let server = Server::bind(
        if dir.is_shared() { get_listening_address(&daemon_config)? } else { None },
        get_port(&daemon_config)?,
        dir.is_shared().then(|| prepare_certificate(&dir, &daemon_config)).transpose()?,
    )?;
    let authenticator = Authenticator::new(key.clone(), TokenPolicy::Pending, AuditLog::from_pool_dir(&dir));
    let (sender, inputs) = EventSender::new(dashboard::DashboardState::new(dir.clone()));
    let leader_loop = LeaderLoop::open(&dir, config, key, authenticator.clone(), sender.clone())?;
    let mut loop_task = tokio::task::spawn_blocking(move || leader_loop.run(inputs));
    lock.publish(server.address())?;
    tracing::info!("the negotiator listens on {}", server.address());
    tokio::select! {
        never = server.serve(authenticator, routes::build_routes(sender.clone())) => never,
        never = rebalancer::run_rebalance_loop(dir, sender.clone()) => never,
        never = dashboard::run_sampling_loop(sender.clone()) => never,
        result = &mut loop_task => return result?,
        () = stop.cancelled() => sender.send(Input::Stop),
    };
    loop_task.await?
}
