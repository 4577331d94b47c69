//! The tokio runtime of the schedd. Routes and connections send inputs to one channel, which the event loop consumes.
//! All run on one thread, so data that arrives during a commit waits in its socket.

mod access;
mod accounting_acl;
mod commit;
mod dag;
mod disk_space;
mod event_loop;
mod files;
mod input_packing;
mod output_commits;
mod output_delivery;
mod routes;
mod selector_actions;
mod spool_cleanup;
mod submit_text;
mod tail_requests;

use std::time::Duration;

use access::AccessControl;
pub use access::REVOKED_FILE;
use anyhow::Result;
use commit::Committer;
use event_loop::{EventLoop, Input};
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_model::Clock;
use kuntur_protocol::Daemon;
use kuntur_protocol::credentials::{Identity, PoolKey, Role};
use kuntur_protocol::membership::{format_address, get_advertised_host, get_listening_address};
use kuntur_protocol::messages::{NegotiatorToStartd, SCHEDD_LINK};
use kuntur_server::tls::CertificateChain;
use kuntur_server::{Server, link, run_on_dedicated_thread};
use routes::RouteState;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::event_log::EventLogWriter;
use crate::store::Store;
use crate::{ScheddIdentity, Users, update_cluster_counter};

pub const STORE_FILE: &str = "schedd.sqlite";
const CERTIFICATE_FILE: &str = "schedd.pem";
const NEGOTIATOR: &str = "the negotiator";
/// The maximum delay before serving clients, if a negotiator is running but does not respond.
const NEGOTIATOR_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends the matches of local universe jobs to the local startd.
pub type LocalStartdSender = mpsc::UnboundedSender<NegotiatorToStartd>;

/// Runs the schedd of the pool in `dir` until `shutdown` is cancelled.
pub async fn serve(
    dir: PoolDir,
    config: Config,
    local_startd: LocalStartdSender,
    shutdown: CancellationToken,
) -> Result<()> {
    run_on_dedicated_thread(shutdown, |shutdown| serve_on_current_thread(dir, config, local_startd, shutdown)).await
}

async fn serve_on_current_thread(
    dir: PoolDir,
    config: Config,
    local_startd: LocalStartdSender,
    shutdown: CancellationToken,
) -> Result<()> {
    dir.create()?;
    let lock = dir.lock(Daemon::Schedd)?;
    let config = config.for_daemon("SCHEDD");
    config.load_user_maps("SCHEDD")?.install("SCHEDD");
    let clock = Clock::start();
    let store_path = dir.path().join(STORE_FILE);
    let credentials =
        dir.get_daemon_credentials(Identity { name: config.get_required("SCHEDD_NAME")?, role: Role::Schedd })?;
    let negotiators = dir.create_negotiator_resolver(&config, credentials.token)?;
    let (server, identity) = bind_server(&dir, &config, PoolKey::new(&credentials.key))?;

    let (input_sender, input_receiver) = mpsc::unbounded_channel();
    let users = Users::from_pool_dir(&dir)?;
    let access = AccessControl::new(&dir, &identity, server.address(), local_startd)?;
    let authenticator = access.authenticator.clone();
    let report_sender = input_sender.clone();
    let event_logs =
        EventLogWriter::new(users.clone(), move |report| drop(report_sender.send(Input::EventLog(report))));
    let recover = || {
        let committer = Committer::new(Store::open(&store_path)?, event_logs.clone(), dir.path().to_owned())?;
        let last_stored_id = committer.store.get_last_cluster()?;
        update_cluster_counter(dir.path(), |last_id| *last_id = last_stored_id.max(*last_id))?;
        let event_loop = EventLoop::new(identity.clone(), config, committer, &users, &input_sender, access, clock)?;
        event_loop.spool_cleaner.clean_up_after_restart(store_path.clone());
        anyhow::Ok(event_loop)
    };
    let event_loop = recover().map_err(|error| match error.is::<kuntur_config::Error>() {
        true => error,
        false => error.context(format!("cannot load the queue in {}", store_path.display())),
    })?;
    let transfer_permits = event_loop.transfer_permits.clone();
    // As a task, the event loop is polled after all readable connections, so that their messages share a commit.
    let event_loop = tokio::spawn(event_loop.run(input_receiver, shutdown));

    let routes = routes::build_routes(RouteState {
        input_sender: input_sender.clone(),
        identity: identity.into(),
        dir: dir.clone(),
        store_path,
        transfer_permits,
        event_logs,
        users,
        token_id: credentials.credential.id,
        clock,
    });
    let handshake_done = CancellationToken::new();
    let forward_notification = {
        let handshake_done = handshake_done.clone();
        move |notification: link::LinkNotification<_, _>| {
            if notification.is_message() {
                handshake_done.cancel();
            }
            drop(input_sender.send(Input::Negotiator(notification)));
        }
    };
    let serve_clients = async {
        // Commands such as `reconfig` are routed through the negotiator, and would miss a schedd that has not
        // registered yet.
        if dir.read_address(Daemon::Negotiator)?.is_some() {
            _ = timeout(NEGOTIATOR_HANDSHAKE_TIMEOUT, handshake_done.cancelled()).await;
        }
        lock.publish(server.address())?;
        tracing::info!("the schedd listens on {}", server.address());
        server.serve(authenticator, routes).await
    };
    tokio::select! {
        result = event_loop => result?,
        result = serve_clients => result,
        () = link::maintain_link(NEGOTIATOR.into(), negotiators, SCHEDD_LINK, forward_notification) => Ok(()),
    }
}

/// Binds the server. In a shared pool, the negotiator distributes the certificate's pin, so it may be self-signed.
fn bind_server(dir: &PoolDir, config: &Config, key: PoolKey) -> Result<(Server, ScheddIdentity)> {
    let port = config.get_required::<i64>("SCHEDD_PORT")?.try_into()?;
    if !dir.is_shared() {
        let server = Server::bind(None, port, None)?;
        let identity = ScheddIdentity::new(config, key, server.address().to_string())?;
        return Ok((server, identity));
    }
    let certificate = CertificateChain::from_config(config, "TLS")?
        .map_or_else(|| CertificateChain::load_or_generate(dir, CERTIFICATE_FILE, false), Ok)?;
    let pin = Some(certificate.get_leaf_pin());
    let mut server = Server::bind(get_listening_address(config)?, port, Some(certificate))?;
    server.bind_unix_socket(&dir.socket_path())?;
    let identity =
        ScheddIdentity::new(config, key, format_address(&get_advertised_host(config)?, server.address().port()))?;
    Ok((server, ScheddIdentity { pin, ..identity }))
}
