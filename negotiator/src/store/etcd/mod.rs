//! The etcd store and leader election, for pools with standby negotiators.
//!
//! The leader is the creator of the key `leader`, which is deleted when its lease expires. Every write is conditional
//! on that key's creation revision, and a match is stored before it is sent, so a former leader cannot send matches.

mod client;
mod gateway;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use client::{Client, Write};
use kuntur_config::Config;
use kuntur_protocol::credentials::PoolKey;
use serde_json::to_vec as json;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout_at};

use super::records::find_next_claim_id;
use super::{Change, Store, StoredState};

const LEASE_TTL: Duration = Duration::from_secs(4);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(120);
const LAYOUT_VERSION: u32 = 1;

#[derive(Clone)]
pub struct Etcd(Client);

/// One term as the leader.
#[derive(Clone)]
pub struct Leadership {
    etcd: Client,
    runtime: Handle,
    lease: i64,
    /// The revision at which the key `leader` was created.
    term: i64,
    lease_start: Instant,
}

impl Etcd {
    /// Returns `None` unless `ETCD_ENDPOINTS` is set.
    pub fn from_config(config: &Config, key: &PoolKey) -> Result<Option<Etcd>> {
        Ok(Client::from_config(config, &key.pool_id())?.map(Etcd))
    }

    /// Reads the pool's state without becoming the leader. Returns `None` if etcd does not have it.
    pub async fn load_if_present(&self) -> Result<Option<StoredState>> {
        Ok(if is_initialized(&self.0).await? { Some(load_all(&self.0).await?) } else { None })
    }

    /// Becomes the leader under `name` if there is none. Otherwise returns the current leader's name as the inner
    /// error.
    pub async fn campaign(&self, name: &str) -> Result<Result<Leadership, String>> {
        if let Some(leader) = self.0.get("leader").await? {
            return Ok(Err(String::from_utf8_lossy_owned(leader)));
        }
        let lease_start = Instant::now();
        let lease = self.0.grant_lease(LEASE_TTL).await?;
        let revision = self.0.write_if("leader", 0, &[Write::Put("leader".into(), name.into(), lease)]).await?;
        let to_leadership =
            |term| Leadership { etcd: self.0.clone(), runtime: Handle::current(), lease, term, lease_start };
        Ok(revision.map(to_leadership).ok_or_else(|| "another negotiator".into()))
    }
}

impl Leadership {
    /// Renews the lease periodically, and returns once it may have expired.
    pub async fn keep_lease_alive(&self) {
        let mut lease_deadline = self.lease_start + LEASE_TTL;
        loop {
            let request_time = Instant::now();
            match timeout_at(lease_deadline, self.etcd.renew_lease(self.lease)).await {
                Ok(Ok(true)) => lease_deadline = request_time + LEASE_TTL,
                Ok(Err(error)) => tracing::debug!("cannot renew the leader's lease: {error:#}"),
                Ok(Ok(false)) | Err(_) => return,
            }
            sleep(RENEWAL_INTERVAL).await;
        }
    }

    /// Compacts etcd periodically. Otherwise it keeps every old revision, and rejects writes once its storage quota is
    /// full.
    pub async fn run_compaction_loop(&self) -> ! {
        let mut last_reason = None;
        loop {
            let reason = match self.etcd.compact_unless_shared().await {
                Ok(true) => None,
                Ok(false) => Some("it has keys outside /kuntur/".to_owned()),
                Err(error) => Some(format!("it may have keys outside /kuntur/ ({error:#})")),
            };
            if let Some(reason) = reason.as_ref().filter(|_| reason != last_reason) {
                tracing::warn!("etcd is not compacted, because {reason}; it must run with --auto-compaction-retention");
            }
            last_reason = reason;
            sleep(COMPACTION_INTERVAL).await;
        }
    }

    /// Revokes the lease, so that a standby can take over before it expires.
    pub async fn resign(&self) {
        _ = tokio::time::timeout(RENEWAL_INTERVAL * 2, self.etcd.revoke_lease(self.lease)).await;
    }

    /// Writes the result of `load_initial_state` if etcd does not have this pool's state yet.
    pub fn initialize_if_empty(&mut self, load_initial_state: impl FnOnce() -> Result<StoredState>) -> Result<()> {
        if self.runtime.block_on(is_initialized(&self.etcd))? {
            return Ok(());
        }
        self.commit(&load_initial_state()?.into_changes())?;
        self.write(vec![Write::Put("version".into(), json(&LAYOUT_VERSION)?, 0)])
    }

    fn write(&self, writes: Vec<Write>) -> Result<()> {
        for transaction in client::split_into_transactions(&writes) {
            let written = self.runtime.block_on(self.etcd.write_if("leader", self.term, transaction))?;
            written.context("another negotiator has become the leader")?;
        }
        Ok(())
    }
}

impl Store for Leadership {
    fn load(&self) -> Result<StoredState> {
        Ok(StoredState { term: self.term as u64, ..self.runtime.block_on(load_all(&self.etcd))? })
    }

    /// A large commit takes several transactions. If only some succeed, the next leader counts matches that were never
    /// sent until their startds reconnect, as it would after a crash.
    fn commit(&mut self, changes: &[Change]) -> Result<()> {
        // A transaction may write each key only once.
        let mut final_values = BTreeMap::new();
        for change in changes {
            match change {
                Change::PutAccount(name, account, stored_at) => {
                    final_values.insert(format!("accounts/{name}"), Some(json(&(name, account, stored_at))?))
                }
                Change::DeleteAccount(name) => final_values.insert(format!("accounts/{name}"), None),
                Change::PutMatch(record) => {
                    final_values.insert(format!("grants/{:016x}", record.claim.id.0), Some(json(record)?))
                }
                Change::DeleteMatch(claim) => final_values.insert(format!("grants/{:016x}", claim.0), None),
                Change::PutToken(token) => final_values.insert(format!("tokens/{}", token.id), Some(json(token)?)),
                Change::SetNextClaim(_) => continue,
                Change::SetDomain(domain) => final_values.insert("domain".into(), Some(json(domain)?)),
                Change::DeleteToken(id) => final_values.insert(format!("tokens/{id}"), None),
            };
        }
        // `claim_ids` sorts before `grants/`, so it is committed no later than any match.
        final_values
            .extend(find_next_claim_id(changes).map(|next| ("claim_ids".into(), Some(next.to_string().into()))));
        let to_write = |(key, value)| match value {
            Some(value) => Write::Put(key, value, 0),
            None => Write::Delete(key),
        };
        self.write(final_values.into_iter().map(to_write).collect())
    }
}

async fn load_all(client: &Client) -> Result<StoredState> {
    let mut stored = StoredState::default();
    for (key, value) in client.get_all().await? {
        let result = match key.split('/').next() {
            Some("accounts") => serde_json::from_slice(&value).map(|account| stored.accounts.push(account)),
            Some("grants") => serde_json::from_slice(&value).map(|record| stored.matches.push(record)),
            Some("tokens") => serde_json::from_slice(&value).map(|token| stored.tokens.push(token)),
            Some("domain") => serde_json::from_slice(&value).map(|domain| stored.domain = domain),
            Some("claim_ids") => serde_json::from_slice(&value).map(|next| stored.next_claim = next),
            _ => Ok(()),
        };
        result.with_context(|| format!("cannot read {key} in etcd"))?;
    }
    Ok(stored)
}

/// Returns true if etcd has the pool's state. Fails if its layout version is newer than `LAYOUT_VERSION`.
async fn is_initialized(client: &Client) -> Result<bool> {
    let Some(version) = client.get("version").await? else { return Ok(false) };
    let version: u32 = serde_json::from_slice(&version)?;
    ensure!(
        version <= LAYOUT_VERSION,
        "the data in etcd has layout version {version}, but this Kuntur supports at most {LAYOUT_VERSION}; upgrade Kuntur"
    );
    Ok(true)
}
