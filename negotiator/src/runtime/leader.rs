//! Acquires leadership and runs the event loop, and retries after a lost lease or a store failure.
//!
//! Each attempt starts like a process restart: it loads the store and has no connections, so all daemons resend their
//! state.

use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_protocol::ApiError;
use kuntur_protocol::credentials::PoolKey;
use kuntur_server::{Authenticator, TokenPolicy};
use tokio::runtime::Handle;

use super::event_loop::{EventLoop, LoopExit};
use super::event_sender::{EventSender, Input};
use crate::store::{Etcd, Leadership, MOVED_TO_ETCD, STORE_FILE, Sqlite, Store, has_moved_to_etcd};

const RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct LeaderLoop {
    dir: PoolDir,
    config: Config,
    key: PoolKey,
    authenticator: Authenticator,
    sender: EventSender,
    etcd: Option<Etcd>,
    /// The reason why the last attempt ended, kept to avoid logging it repeatedly.
    last_failure: Option<ApiError>,
}

impl LeaderLoop {
    pub fn open(
        dir: &PoolDir,
        config: Config,
        key: PoolKey,
        authenticator: Authenticator,
        sender: EventSender,
    ) -> Result<LeaderLoop> {
        let etcd = Etcd::from_config(&config.for_daemon("NEGOTIATOR"), &key)?;
        let leader_loop = LeaderLoop { dir: dir.clone(), config, key, authenticator, sender, etcd, last_failure: None };
        if leader_loop.etcd.is_none() {
            leader_loop.check_not_moved("this pool's accounts and tokens are in etcd; set ETCD_ENDPOINTS")?;
        }
        if !has_moved_to_etcd(dir) {
            Sqlite::open(&leader_loop.sqlite_path())?.load()?;
        }
        Ok(leader_loop)
    }

    pub fn run(mut self, inputs: Receiver<Input>) -> Result<()> {
        loop {
            let exit = match self.etcd.clone() {
                Some(etcd) => self.campaign_and_lead(&etcd, &inputs),
                None => {
                    Sqlite::open(&self.sqlite_path()).and_then(|store| self.run_event_loop(Box::new(store), &inputs))
                }
            };
            let failure = match exit {
                Ok(LoopExit::Stopped(result)) => return result,
                Ok(LoopExit::Restart(failure)) => failure,
                Err(error) => ApiError::NotLeader(format!("the negotiator cannot use its store: {error:#}")),
            };
            if self.last_failure.replace(failure.clone()) != Some(failure.clone()) {
                tracing::warn!("{failure}");
            }
            self.authenticator.token_policy.send_replace(TokenPolicy::RejectAll(failure));
            if wait_for_stop(&inputs) {
                return Ok(());
            }
        }
    }

    fn campaign_and_lead(&mut self, etcd: &Etcd, inputs: &Receiver<Input>) -> Result<LoopExit> {
        let runtime = Handle::current();
        let name = self.config.get_text("NETWORK_HOSTNAME").or(self.config.get_text("FULL_HOSTNAME"));
        let leadership = match runtime.block_on(etcd.campaign(&name.unwrap_or_default()))? {
            Ok(leadership) => leadership,
            Err(leader) => {
                self.record_move_to_etcd()?;
                return Ok(LoopExit::Restart(ApiError::NotLeader(format!(
                    "this negotiator is a standby; the leader is {leader}"
                ))));
            }
        };
        let renewed_leadership = leadership.clone();
        let sender = self.sender.clone();
        let lease_task = runtime.spawn(async move {
            tokio::select! {
                () = renewed_leadership.keep_lease_alive() => {}
                never = renewed_leadership.run_compaction_loop() => never,
            }
            sender.send(Input::LeadershipLost);
        });
        let exit = self.lead_with_etcd(leadership.clone(), inputs);
        lease_task.abort();
        runtime.block_on(leadership.resign());
        exit
    }

    fn lead_with_etcd(&mut self, mut leadership: Leadership, inputs: &Receiver<Input>) -> Result<LoopExit> {
        let load_local_state = || {
            self.check_not_moved(
                "etcd has lost this pool's accounts and tokens; restore etcd, or run `kuntur restore`",
            )?;
            Sqlite::open(&self.sqlite_path())?.load()
        };
        leadership.initialize_if_empty(load_local_state).context("cannot initialize the pool's state in etcd")?;
        self.record_move_to_etcd()?;
        tracing::info!("this negotiator is the leader");
        self.last_failure = None;
        self.run_event_loop(Box::new(leadership), inputs)
    }

    fn run_event_loop(&mut self, store: Box<dyn Store>, inputs: &Receiver<Input>) -> Result<LoopExit> {
        let mut event_loop = EventLoop::new(self.config.clone(), self.key.clone(), store, self.authenticator.clone())?;
        let exit = event_loop.run(inputs);
        self.config = event_loop.config.clone();
        Ok(exit)
    }

    fn record_move_to_etcd(&self) -> Result<()> {
        if has_moved_to_etcd(&self.dir) { Ok(()) } else { self.dir.save(MOVED_TO_ETCD, &true, 0o600) }
    }

    fn check_not_moved(&self, problem: &str) -> Result<()> {
        let marker = self.dir.path().join(MOVED_TO_ETCD);
        if !marker.exists() {
            return Ok(());
        }
        let token_count = Sqlite::open(&self.sqlite_path())?.load()?.tokens.len();
        anyhow::bail!(
            "{problem}. Deleting {} would instead revert to the {token_count} tokens that this host stored before the move to etcd: all other \
             members would have to join again, and tokens revoked since then would be valid again",
            marker.display()
        )
    }

    fn sqlite_path(&self) -> PathBuf {
        self.dir.path().join(STORE_FILE)
    }
}

/// Returns true if `Stop` arrives within `RETRY_DELAY`. Other inputs belong to the previous attempt and are dropped.
fn wait_for_stop(inputs: &Receiver<Input>) -> bool {
    let deadline = Instant::now() + RETRY_DELAY;
    let mut received_inputs =
        std::iter::from_fn(|| inputs.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok());
    received_inputs.any(|input| matches!(input, Input::Stop))
}
