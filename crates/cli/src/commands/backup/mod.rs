//! `backup` and `restore`.

mod restore;
mod tree;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Write, stdout};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_negotiator::store::backup::back_up_state;
use kuntur_server::database;
use nix::unistd::{geteuid, syncfs};
pub use restore::Restore;

use super::ConfigFile;
use crate::atomic_directory::AtomicDirectory;

const STORES: [&str; 2] = [kuntur_schedd::STORE_FILE, kuntur_negotiator::STORE_FILE];
/// The name prefix of the directories in `KUNTUR_DIR` that hold the state that a restore replaced.
const REPLACED_PREFIX: &str = "replaced-";

#[derive(Args)]
#[command(after_help = "To restore it, stop the daemons and run `kuntur restore DIRECTORY`.")]
pub struct Backup {
    /// A directory that does not exist yet, outside KUNTUR_DIR. It will hold the pool's secrets
    directory: PathBuf,
    #[command(flatten)]
    config: ConfigFile,
}

impl Backup {
    pub fn run(self) -> Result<()> {
        let dir = PoolDir::from_env()?;
        let destination = std::path::absolute(&self.directory)?;
        ensure!(has_pool(&dir), "there is no pool in {}; set KUNTUR_DIR", dir.path().display());
        let is_permitted = geteuid().is_root() || dir.path().metadata()?.uid() == geteuid().as_raw();
        ensure!(is_permitted, "{} belongs to another user; run this as root", dir.path().display());
        let config = load_config(&self.config, &dir)?;
        let result = AtomicDirectory::new(&destination)?.create_with(|staging_directory| {
            check_outside(staging_directory, &dir)?;
            copy_files(&dir, staging_directory, &get_execute_directory(&dir, &config)?)?;
            database::copy(
                &dir.path().join(kuntur_schedd::STORE_FILE),
                &staging_directory.join(kuntur_schedd::STORE_FILE),
            )?;
            back_up_state(&dir, &config, &PoolDir::new(staging_directory)?)?;
            Ok(syncfs(File::open(staging_directory)?)?)
        });
        result.with_context(|| format!("cannot back {} up in {}", dir.path().display(), destination.display()))?;
        Ok(writeln!(stdout(), "Backed {} up in {}", dir.path().display(), destination.display())?)
    }
}

fn has_pool(dir: &PoolDir) -> bool {
    dir.is_shared() || dir.has_key()
}

/// Loads the configuration that a daemon in `dir` would use.
fn load_config(file: &ConfigFile, dir: &PoolDir) -> Result<Config> {
    if dir.is_shared() { file.load_shared(dir, "") } else { file.load() }
}

fn get_execute_directory(dir: &PoolDir, config: &Config) -> Result<PathBuf> {
    Ok(dir.path().join(config.for_daemon("STARTD").get_required::<String>("EXECUTE")?))
}

/// A backup inside `KUNTUR_DIR` would be part of the state that it copies or replaces.
fn check_outside(backup_directory: &Path, dir: &PoolDir) -> Result<()> {
    let is_inside = backup_directory.canonicalize()?.starts_with(dir.path().canonicalize()?);
    ensure!(!is_inside, "a backup must be outside {}", dir.path().display());
    Ok(())
}

/// Returns true if the entry `name` of `KUNTUR_DIR` is neither backed up nor replaced by a restore.
fn is_excluded(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.ends_with(".lock")
        || name.ends_with(".host")
        || name.starts_with(REPLACED_PREFIX)
        || name == "lost+found"
        || tree::is_temporary(&name)
}

/// Copies `source` to `destination`, except for the stores, the excluded entries and `execute_directory`.
fn copy_files(source: &PoolDir, destination: &Path, execute_directory: &Path) -> Result<()> {
    for entry in source.path().read_dir()? {
        let name = entry?.file_name();
        if !is_excluded(&name) && !STORES.iter().any(|store| database::belongs_to_store(&name, store)) {
            let has_user_files = name == kuntur_schedd::SPOOL_DIRECTORY;
            tree::copy_tree(&source.path().join(&name), &destination.join(&name), has_user_files, execute_directory)?;
        }
    }
    Ok(())
}
