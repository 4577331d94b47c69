//! The pool directory, `KUNTUR_DIR`: a pool's state, its secrets, and its daemons' addresses.
//!
//! A shared pool's directory is world-readable, so that users can find its socket and `pool.json`. Every other file is
//! private.

mod locks;
mod secrets;

use std::env;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kuntur_config::{Config, split_address};
use kuntur_protocol::membership::{Membership, get_configured_managers, is_this_host};
use kuntur_protocol::{Daemon, DaemonAddress};
pub use locks::{DaemonLock, STARTUP_POLL_INTERVAL};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;

/// The default pool directory for root in a shared pool.
const SYSTEM_DIRECTORY: &str = "/var/lib/kuntur";
const MEMBERSHIP_FILE: &str = "pool.json";

#[derive(Clone, Debug)]
pub struct PoolDir(PathBuf);

impl PoolDir {
    pub fn new(path: impl AsRef<Path>) -> Result<PoolDir> {
        Ok(PoolDir(std::path::absolute(path)?))
    }

    /// Returns `KUNTUR_DIR`, or else `kuntur` in the user's XDG state directory.
    pub fn personal() -> Result<PoolDir> {
        let state = || get_path_variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
        let path = get_path_variable("KUNTUR_DIR").or_else(|| Some(state()?.join("kuntur")));
        PoolDir::new(path.context("there is no home directory for the pool; set KUNTUR_DIR")?)
    }

    /// Returns the directory in which a shared pool is created or joined.
    pub fn for_shared_pool() -> Result<PoolDir> {
        if get_path_variable("KUNTUR_DIR").is_none() && geteuid().is_root() {
            PoolDir::new(SYSTEM_DIRECTORY)
        } else {
            PoolDir::personal()
        }
    }

    /// Like [`PoolDir::for_shared_pool`], but needs root or `KUNTUR_DIR`. A daemon in a user's default directory would
    /// shadow the host's pool for that user.
    pub fn for_shared_daemon() -> Result<PoolDir> {
        let is_explicit = geteuid().is_root() || get_path_variable("KUNTUR_DIR").is_some();
        ensure!(
            is_explicit,
            "run this as root, so that it can act for other users; to run it as yourself, set KUNTUR_DIR"
        );
        PoolDir::for_shared_pool()
    }

    /// Returns the user's personal directory. If no pool is running or joined there, `KUNTUR_DIR` is unset and the host
    /// is in a shared pool, returns the system directory.
    pub fn from_env() -> Result<PoolDir> {
        let personal = PoolDir::personal();
        let system = PoolDir::new(SYSTEM_DIRECTORY)?;
        let is_in_use = |personal: &PoolDir| {
            personal.is_shared() || matches!(personal.read_lock_file(Daemon::Negotiator), Ok(Some(_)))
        };
        let uses_system =
            get_path_variable("KUNTUR_DIR").is_none() && system.is_shared() && !personal.as_ref().is_ok_and(is_in_use);
        if uses_system { Ok(system) } else { personal }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns true for a shared, multi-user pool, and false for a personal pool.
    pub fn is_shared(&self) -> bool {
        self.0.join(MEMBERSHIP_FILE).exists()
    }

    /// Creates the directory and, for a personal pool, the pool key.
    pub fn create(&self) -> Result<()> {
        self.create_directory(self.is_shared())?;
        if self.is_shared() { Ok(()) } else { self.create_key() }
    }

    /// Prepares the directory for a shared pool. Fails if it has a personal pool, whose files would be exposed.
    pub fn create_shared(&self) -> Result<()> {
        let is_personal = !self.is_shared() && self.get_lock_path(Daemon::Schedd).exists();
        ensure!(!is_personal, "{} has a personal pool in it; set KUNTUR_DIR to another directory", self.0.display());
        self.create_directory(true)
    }

    /// Creates the directory if necessary, and sets its mode to 755 if `is_world_readable` and to 700 otherwise.
    pub fn create_directory(&self, is_world_readable: bool) -> Result<()> {
        let attempt = || {
            fs::create_dir_all(&self.0)?;
            ensure!(fs::metadata(&self.0)?.uid() == geteuid().as_raw(), "it belongs to another user");
            let is_sticky = fs::metadata(&self.0)?.mode() & 0o1000 != 0;
            ensure!(!is_sticky, "it is shared by all users; set KUNTUR_DIR to a dedicated directory");
            Ok(fs::set_permissions(&self.0, Permissions::from_mode(if is_world_readable { 0o755 } else { 0o700 }))?)
        };
        attempt().with_context(|| format!("cannot keep a pool in {}", self.0.display()))
    }

    pub fn socket_path(&self) -> PathBuf {
        self.0.join("schedd.sock")
    }

    pub fn load_membership(&self) -> Result<Membership> {
        self.load(MEMBERSHIP_FILE)?.with_context(|| format!("{} is not part of a shared pool", self.0.display()))
    }

    pub fn save_membership(&self, pool: &Membership) -> Result<()> {
        if self.load_membership().is_ok_and(|saved| saved == *pool) {
            return Ok(());
        }
        self.save(MEMBERSHIP_FILE, pool, 0o644)
    }

    /// Returns a function that looks up the negotiator's current candidate addresses.
    pub fn create_negotiator_resolver(
        &self,
        config: &Config,
        token: String,
    ) -> Result<impl Fn() -> Vec<DaemonAddress> + Send + use<>> {
        let pool_dir = self.clone();
        let managers = get_configured_managers(config)?;
        if !self.is_shared() {
            check_personal_config(config)?;
        } else if !managers.is_empty() {
            self.save_membership(&Membership { managers, ..self.load_membership()? })?;
        }
        Ok(move || match pool_dir.load_membership() {
            Ok(pool) => pool.get_manager_addresses(&token),
            Err(_) => Vec::from_iter(pool_dir.get_daemon_address(Daemon::Negotiator, &token)),
        })
    }

    /// Returns the address of a personal pool's `daemon`, if it is running.
    pub fn get_daemon_address(&self, daemon: Daemon, token: &str) -> Option<DaemonAddress> {
        Some(DaemonAddress {
            address: self.read_address(daemon).ok()??.to_string(),
            pin: None,
            token: token.to_owned(),
        })
    }

    /// Parses the JSON file `name`. Returns `None` if it does not exist.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        path.exists().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, name: &str, value: &impl serde::Serialize, mode: u32) -> Result<()> {
        let write = || {
            let file = self.write_temporary_file(&serde_json::to_vec_pretty(value)?)?;
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.persist(self.0.join(name))?;
            anyhow::Ok(File::open(&self.0)?.sync_all()?)
        };
        write().with_context(|| format!("cannot write {name} in {}", self.0.display()))
    }

    /// Writes `bytes` to a synced temporary file with mode 600, which the caller then renames.
    fn write_temporary_file(&self, bytes: &[u8]) -> Result<tempfile::NamedTempFile> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        Ok(file)
    }
}

/// Fails if `config` is meant for a shared pool.
fn check_personal_config(config: &Config) -> Result<(), kuntur_config::Error> {
    let manager_knob = if config.is_set("COLLECTOR_HOST") { "COLLECTOR_HOST" } else { "CONDOR_HOST" };
    let names_other_host =
        |knob: &&str| config.get_list(knob).iter().any(|entry| !is_this_host(config, split_address(entry).0));
    let certificate_knob = Some("TLS_CERTIFICATE_FILE").filter(|knob| config.get_text(knob).is_some());
    let hint = "a shared pool is created with `kuntur manager`, and joined with `kuntur join`";
    match [manager_knob, "NETWORK_HOSTNAME"].into_iter().find(names_other_host).or(certificate_knob) {
        Some(knob) => Err(config.error(knob, format!("a personal pool has no other host; {hint}"))),
        None => Ok(()),
    }
}

fn get_path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
