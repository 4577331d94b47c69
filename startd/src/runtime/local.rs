//! The startd that runs a schedd's local and scheduler universe jobs. It receives matches from that schedd and does not
//! connect to a negotiator.

use anyhow::Result;
use kuntur_classad::Value;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_protocol::messages::{LOCAL_STARTD, LinkEvent, NegotiatorToStartd};
use kuntur_server::run_on_dedicated_thread;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;

use super::event_loop::EventLoop;
use super::execute::ExecuteEnvironment;
use super::schedd_addresses::ScheddAddresses;
use crate::Event;

/// Its resources are effectively unlimited, because the schedd limits the number of local jobs.
const SETTINGS: &str = "NUM_CPUS = 1000000\nMEMORY = 1000000000000\nDISK = 1000000000000000\nCLAIM_WORKLIFE = 0
                        USE_CGROUPS = false\nENFORCE_MEMORY = false\nENFORCE_DISK = false
                        MachineMaxVacateTime = $(KILLING_TIMEOUT)\n";
/// The slot attribute from which a scheduler universe job gets `KUNTUR_DIR`, so that it calls its own schedd.
pub(super) const POOL_DIRECTORY: &str = "PoolDirectory";
/// The knobs that are copied from the pool's configuration. The machine owner's policy does not apply.
const INHERITED_KNOBS: [&str; 5] =
    ["EXECUTE", "KILLING_TIMEOUT", "MIN_USER_UID", "STARTER_HIDE_GPU_DEVICES", "UID_DOMAIN"];

/// Serves until `stop` is cancelled. Nothing is started before the first match.
pub async fn serve_local(
    pool_directory: PoolDir,
    config: Config,
    mut matches: UnboundedReceiver<NegotiatorToStartd>,
    stop: CancellationToken,
) -> Result<()> {
    let Some(Some(first_message)) = stop.run_until_cancelled(matches.recv()).await else { return Ok(()) };
    run_on_dedicated_thread(stop, |stop| serve_on_current_thread(pool_directory, config, first_message, matches, stop))
        .await
}

async fn serve_on_current_thread(
    pool_directory: PoolDir,
    config: Config,
    first_message: NegotiatorToStartd,
    mut matches: UnboundedReceiver<NegotiatorToStartd>,
    stop: CancellationToken,
) -> Result<()> {
    let config = build_local_config(&config.for_daemon("SCHEDD"), &pool_directory)?;
    let execute = stop.run_until_cancelled(ExecuteEnvironment::acquire(&pool_directory, &config, LOCAL_STARTD)).await;
    let Some(execute) = execute.transpose()? else { return Ok(()) };

    let machine = execute.detect_machine(None)?;
    // In a shared pool, the schedd sends a scoped token with the first match.
    let token = pool_directory
        .load_key()
        .map(|key| key.issue_self_token(&Identity { name: LOCAL_STARTD.into(), role: Role::Machine }));
    let schedd_addresses = ScheddAddresses::new(&pool_directory, &token.unwrap_or_default());
    let mut event_loop = EventLoop::new(schedd_addresses, config, machine, execute.into())?;
    let event_sender = event_loop.event_sender.clone();
    let relay = async {
        let mut next = Some(first_message);
        while let Some(message) = next {
            event_sender.send_event(Event::Negotiator(LinkEvent::Received(message)));
            next = matches.recv().await;
        }
    };
    stop.run_until_cancelled(async { tokio::join!(event_loop.run(), relay) }).await;
    event_loop.shut_down().await;
    Ok(())
}

fn build_local_config(pool_config: &Config, pool_directory: &PoolDir) -> Result<Config> {
    let format_line = |name| Some(format!("{name} = {}\n", pool_config.get_text(name)?.replace('$', "$(DOLLAR)")));
    let inherited: String = INHERITED_KNOBS.into_iter().filter_map(format_line).collect();
    let path = Value::from(&*pool_directory.path().to_string_lossy()).to_string().replace('$', "$(DOLLAR)");
    let published = format!("STARTD_ATTRS = {POOL_DIRECTORY}\n{POOL_DIRECTORY} = {path}\n");
    Ok(Config::parse(&format!("STARTD_NAME = {LOCAL_STARTD}\n{SETTINGS}{inherited}{published}"))?)
}
