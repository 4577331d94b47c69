//! `restore`: replaces a host's state with a backup, without reusing cluster ids or reviving revoked tokens.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{Write, stdout};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuntur_client::{DaemonLock, PoolDir};
use kuntur_config::Config;
use kuntur_model::Clock;
use kuntur_negotiator::store::StoredState;
use kuntur_negotiator::store::backup::{carry_state_forward, load_state, restore_etcd};
use kuntur_protocol::Daemon;
use kuntur_protocol::credentials::TokenId;
use kuntur_schedd::store::Store;
use kuntur_schedd::{REVOKED_FILE, update_cluster_counter};
use kuntur_server::database;
use nix::unistd::syncfs;
use tempfile::TempDir;

use super::{
    REPLACED_PREFIX, STORES, check_outside, copy_files, get_execute_directory, has_pool, is_excluded, load_config,
};
use crate::commands::ConfigFile;
use crate::output::print_notice;

/// The audit log is never rolled back.
const AUDIT_LOG: &str = "audit.log";

#[derive(Args)]
#[command(after_help = "Stop this host's daemons first. The state that is replaced stays in KUNTUR_DIR/replaced-*.")]
pub struct Restore {
    /// A directory that `kuntur backup` made. It is not changed
    directory: PathBuf,
    #[command(flatten)]
    config: ConfigFile,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let backup = PoolDir::new(&self.directory)?;
        ensure!(has_pool(&backup), "{} is not a backup: it has no pool.key or pool.json", backup.path().display());
        let dir = if backup.is_shared() { PoolDir::for_shared_daemon()? } else { PoolDir::personal()? };
        let source = backup.path().display();
        let destination = dir.path().display();
        let _locks =
            self.restore_files(&backup, &dir).with_context(|| format!("cannot restore {source} to {destination}"))?;

        let leader_name = load_config(&self.config, &dir).and_then(|config| restore_etcd(&dir, &config));
        let leader_name =
            leader_name.context("the files are restored, but the state in etcd may not be; run this again")?;
        if let Some(name) = leader_name {
            print_notice(format_args!(
                "The accounts and tokens in etcd are unchanged, because negotiator {name} is the leader."
            ));
        }
        Ok(writeln!(stdout(), "Restored {source} to {destination}")?)
    }

    /// Returns the locks that keep the daemons from starting.
    fn restore_files(&self, backup: &PoolDir, dir: &PoolDir) -> Result<Vec<DaemonLock>> {
        dir.create_directory(dir.is_shared())?;
        check_outside(backup.path(), dir)?;
        let staging_directory = create_private_directory(dir, ".kuntur-draft-")?;
        let staging_dir = PoolDir::new(staging_directory.path())?;
        copy_files(backup, staging_dir.path(), &get_execute_directory(backup, &Config::default())?)?;
        for store in STORES {
            database::copy(&backup.path().join(store), &staging_dir.path().join(store))?;
        }

        let locks = lock_daemons(dir)?;
        let config = read_or_warn("configuration", load_config(&self.config, dir));
        let last_id = find_last_cluster(dir);
        update_cluster_counter(staging_dir.path(), |counter| *counter = last_id.max(*counter))?;
        carry_tokens_forward(dir, &config, &staging_dir)?;
        syncfs(File::open(staging_dir.path())?)?;
        swap_entries(dir, &staging_dir, &get_execute_directory(dir, &config)?)?;
        dir.create_directory(dir.is_shared())?;
        Ok(locks)
    }
}

fn create_private_directory(dir: &PoolDir, prefix: &str) -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix(prefix).permissions(Permissions::from_mode(0o700)).tempdir_in(dir.path())?)
}

fn lock_daemons(dir: &PoolDir) -> Result<Vec<DaemonLock>> {
    let mut names = BTreeSet::from([Daemon::Negotiator, Daemon::Schedd].map(|daemon| daemon.to_string()));
    for entry in dir.path().read_dir()? {
        let file_name = entry?.file_name().to_string_lossy().into_owned();
        names.extend(file_name.strip_suffix(".lock").filter(|name| name.starts_with("startd-")).map(str::to_owned));
    }
    names.iter().map(|name| dir.lock(name)).collect()
}

/// Returns the default value and prints a warning if `result` is an error. Corruption of the replaced state is the
/// usual reason for a restore, so it must not fail the restore.
fn read_or_warn<T: Default>(description: &str, result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        print_notice(format_args!("warning: cannot read the replaced {description}: {}", error.root_cause()));
        T::default()
    })
}

fn find_last_cluster(dir: &PoolDir) -> u32 {
    let path = dir.path().join(kuntur_schedd::STORE_FILE);
    let counter_id = read_or_warn("cluster counter", update_cluster_counter(dir.path(), |last_id| *last_id));
    // A store whose last daemon was of an earlier release has no counter file.
    let read_store = || if path.exists() { Store::open(&path)?.get_last_cluster() } else { Ok(0) };
    if counter_id > 0 { read_store().unwrap_or(0).max(counter_id) } else { read_or_warn("queue", read_store()) }
}

fn carry_tokens_forward(dir: &PoolDir, config: &Config, staging_dir: &PoolDir) -> Result<()> {
    let mut revoked_ids: BTreeSet<TokenId> = staging_dir.load(REVOKED_FILE)?.unwrap_or_default();
    revoked_ids
        .extend(read_or_warn("list of revoked tokens", dir.load::<Vec<TokenId>>(REVOKED_FILE)).unwrap_or_default());
    let revoked_ids = Vec::from_iter(revoked_ids);
    staging_dir.save(REVOKED_FILE, &revoked_ids, 0o600)?;

    let is_other_pool =
        matches!((dir.load_key(), staging_dir.load_key()), (Ok(left), Ok(right)) if left.secret() != right.secret());
    let replaced_state = if is_other_pool {
        StoredState::default()
    } else {
        read_or_warn("tokens, so check `kuntur tokens` for revoked ones", load_state(dir, config))
    };
    carry_state_forward(staging_dir, replaced_state, &revoked_ids)
}

/// Moves the entries of `dir` into a new subdirectory, and those of `staging_dir` into `dir`, which may be a mount
/// point.
fn swap_entries(dir: &PoolDir, staging_dir: &PoolDir, execute_directory: &Path) -> Result<()> {
    let prefix = format!("{REPLACED_PREFIX}{}-", Clock::unix());
    let replaced_directory = create_private_directory(dir, &prefix)?.keep();
    let is_kept = |path: &Path| {
        path == execute_directory || path.ends_with(AUDIT_LOG) || path.file_name().is_some_and(is_excluded)
    };
    let mut renames = Vec::new();
    for entry in dir.path().read_dir()? {
        let entry = entry?;
        renames.extend((!is_kept(&entry.path())).then(|| (entry.path(), replaced_directory.join(entry.file_name()))));
    }
    for entry in staging_dir.path().read_dir()? {
        let entry = entry?;
        let destination = dir.path().join(entry.file_name());
        renames.extend((!is_kept(&destination) || !destination.exists()).then(|| (entry.path(), destination)));
    }
    for (index, (source, destination)) in renames.iter().enumerate() {
        if let Err(error) = fs::rename(source, destination) {
            for (source, destination) in renames[..index].iter().rev() {
                fs::rename(destination, source)?;
            }
            fs::remove_dir(&replaced_directory)?;
            return Err(error).with_context(|| format!("cannot move {}", source.display()));
        }
    }
    Ok(File::open(dir.path())?.sync_all()?)
}
