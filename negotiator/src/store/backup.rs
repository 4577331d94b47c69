//! The negotiator's part of `kuntur backup` and `kuntur restore`. A backup always uses SQLite, even if the pool uses
//! etcd.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_protocol::credentials::TokenId;
use kuntur_server::database;
use tokio::runtime::{Builder, Runtime};

use super::{
    Change, Etcd, Leadership, MOVED_TO_ETCD, STORE_FILE, Sqlite, Store, StoredState, Token, has_moved_to_etcd,
};

/// Longer than the lease of a leader that was killed.
const CAMPAIGN_TIMEOUT: Duration = Duration::from_secs(6);
const CAMPAIGN_INTERVAL: Duration = Duration::from_millis(200);

/// Writes the negotiator's state in `source`, if it has any, to the directory of a backup.
pub fn back_up_state(source: &PoolDir, config: &Config, backup: &PoolDir) -> Result<()> {
    let destination = backup.path().join(STORE_FILE);
    if !has_moved_to_etcd(source) {
        return database::copy(&source.path().join(STORE_FILE), &destination);
    }
    Sqlite::open(&destination)?.commit(&load_state(source, config)?.into_changes())?;
    Ok(fs::remove_file(backup.path().join(MOVED_TO_ETCD))?)
}

/// Loads the state of the pool in `dir` from SQLite or etcd. No negotiator may have the SQLite store open.
pub fn load_state(dir: &PoolDir, config: &Config) -> Result<StoredState> {
    let path = dir.path().join(STORE_FILE);
    if !has_moved_to_etcd(dir) {
        return if database::has_existed(&path) { Sqlite::open(&path)?.load() } else { Ok(StoredState::default()) };
    }
    let etcd = connect_to_etcd(dir, config)?.context(
        "this pool's accounts and tokens are in etcd, and ETCD_ENDPOINTS is not set; name the manager's configuration with --config",
    )?;
    create_runtime()?.block_on(etcd.load_if_present())?.context("etcd has lost this pool's accounts and tokens")
}

/// Merges into the SQLite store in `restored` the parts of `replaced` that must survive a restore: see
/// [`merge_states`].
pub fn carry_state_forward(restored: &PoolDir, replaced: StoredState, revoked_ids: &[TokenId]) -> Result<()> {
    let path = restored.path().join(STORE_FILE);
    if !path.exists() {
        return Ok(());
    }
    let mut store = Sqlite::open(&path)?;
    let merged = merge_states(store.load()?, replaced, revoked_ids);
    replace_state(&mut store, merged)
}

/// Writes the SQLite store in `dir` to etcd, if one is configured. If a negotiator is the leader, it writes nothing and
/// returns that negotiator's name.
pub fn restore_etcd(dir: &PoolDir, config: &Config) -> Result<Option<String>> {
    // In a backup from an earlier release, the SQLite store has only the state from before the move to etcd.
    if !dir.has_key() || has_moved_to_etcd(dir) {
        return Ok(None);
    }
    let Some(etcd) = connect_to_etcd(dir, config)? else { return Ok(None) };
    let restored = load_state(dir, config)?;
    let runtime = create_runtime()?;
    let mut leadership = match runtime.block_on(campaign_until_timeout(&etcd))? {
        Ok(leadership) => leadership,
        Err(leader_name) => return Ok(Some(leader_name)),
    };
    let renewed_leadership = leadership.clone();
    let renewal = runtime.spawn(async move { renewed_leadership.keep_lease_alive().await });
    let result = leadership.initialize_if_empty(|| Ok(restored.clone())).and_then(|()| {
        let merged = merge_states(restored, leadership.load()?, &[]);
        replace_state(&mut leadership, merged)
    });
    renewal.abort();
    runtime.block_on(leadership.resign());
    result.map(|()| None)
}

/// Takes the accounts from `restored`, and merges the tokens, open matches and claim ids of both states.
fn merge_states(restored: StoredState, replaced: StoredState, revoked_ids: &[TokenId]) -> StoredState {
    let matches: BTreeMap<_, _> =
        restored.matches.into_iter().chain(replaced.matches).map(|record| (record.claim.id, record)).collect();
    StoredState {
        tokens: merge_tokens(restored.tokens, replaced.tokens, revoked_ids),
        matches: matches.into_values().collect(),
        next_claim: restored.next_claim.max(replaced.next_claim),
        ..restored
    }
}

/// Merges the tokens of a backup (`restored`) and of the state that it replaces. A token that is revoked in either, or
/// is in `revoked_ids`, stays revoked. Named invitations that have been redeemed are dropped.
fn merge_tokens(restored: Vec<Token>, replaced: Vec<Token>, revoked_ids: &[TokenId]) -> Vec<Token> {
    let all_tokens = || restored.iter().chain(&replaced);
    let newly_revoked_ids = all_tokens().filter(|token| token.is_revoked).map(|token| token.id);
    let revoked_ids: BTreeSet<_> = newly_revoked_ids.chain(revoked_ids.iter().copied()).collect();
    let mut last_join_times = HashMap::new();
    for token in replaced.iter().filter(|token| !token.is_invitation) {
        let time = last_join_times.entry((token.role, &token.name)).or_insert(token.issued);
        *time = token.issued.max(*time);
    }
    // Redeeming a named invitation deletes it, so the issued token is the only evidence.
    let is_used = |token: &Token| {
        token.is_invitation && last_join_times.get(&(token.role, &token.name)).is_some_and(|time| *time >= token.issued)
    };
    let kept_tokens = restored.iter().filter(|token| !is_used(token)).chain(&replaced);
    let by_id: BTreeMap<_, _> = kept_tokens.map(|token| (token.id, token)).collect();
    by_id.into_values().map(|token| Token { is_revoked: revoked_ids.contains(&token.id), ..token.clone() }).collect()
}

/// Replaces the contents of `store` with `state`, which must include every open match in `store`.
fn replace_state(store: &mut dyn Store, state: StoredState) -> Result<()> {
    let current = store.load()?;
    let account_names: BTreeSet<_> = state.accounts.iter().map(|(name, ..)| name.clone()).collect();
    let token_ids: BTreeSet<_> = state.tokens.iter().map(|token| token.id).collect();
    let closed_accounts =
        current.accounts.into_iter().map(|(name, ..)| name).filter(|name| !account_names.contains(name));
    let removed_tokens = current.tokens.iter().map(|token| token.id).filter(|id| !token_ids.contains(id));
    let mut changes = state.into_changes();
    changes.extend(closed_accounts.map(Change::DeleteAccount).chain(removed_tokens.map(Change::DeleteToken)));
    store.commit(&changes)
}

async fn campaign_until_timeout(etcd: &Etcd) -> Result<Result<Leadership, String>> {
    let deadline = Instant::now() + CAMPAIGN_TIMEOUT;
    loop {
        match etcd.campaign("kuntur restore").await? {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(CAMPAIGN_INTERVAL).await,
            outcome => return Ok(outcome),
        }
    }
}

fn connect_to_etcd(dir: &PoolDir, config: &Config) -> Result<Option<Etcd>> {
    Etcd::from_config(&config.for_daemon("NEGOTIATOR"), &dir.load_key()?)
}

/// [`Leadership`] blocks on a handle, which drives no I/O unless the runtime has a worker thread.
fn create_runtime() -> Result<Runtime> {
    Ok(Builder::new_multi_thread().worker_threads(1).enable_all().build()?)
}
