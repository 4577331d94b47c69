//! The lock files in a pool directory. A running daemon holds the lock on its file, and writes its address there.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kuntur_protocol::Daemon;

use super::PoolDir;

pub const STARTUP_POLL_INTERVAL: Duration = Duration::from_millis(2);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);

impl PoolDir {
    /// Takes the exclusive lock for `daemon`, which is held until it is dropped or the process exits.
    pub fn lock(&self, daemon: impl fmt::Display) -> Result<DaemonLock> {
        let path = self.get_lock_path(&daemon);
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        // Retries, because a client that tests the lock holds it briefly.
        for _ in 0..20 {
            match file.try_lock() {
                Ok(()) => {
                    return Ok(file
                        .set_len(0)
                        .map(|()| DaemonLock { file, host_path: self.get_host_path(&daemon) })?);
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
            }
        }
        bail!("a {daemon} is already running in {}; stop it, or set KUNTUR_DIR to another directory", self.0.display())
    }

    pub(super) fn get_lock_path(&self, daemon: impl fmt::Display) -> PathBuf {
        self.0.join(format!("{daemon}.lock"))
    }

    /// Returns the address of `daemon` if it is running. Another process may have taken a dead daemon's port, and must
    /// not be sent a token.
    pub fn read_address(&self, daemon: Daemon) -> Result<Option<SocketAddr>> {
        let address = self.read_lock_file(daemon)?.and_then(|text| text.parse().ok());
        if address.is_some() && !self.is_shared() {
            self.check_runs_on_this_host(daemon)?;
        }
        Ok(address)
    }

    /// On a network file system another host can hold the lock, and its loopback address is then invalid on this host.
    fn check_runs_on_this_host(&self, daemon: Daemon) -> Result<()> {
        let text = fs::read_to_string(self.get_host_path(daemon)).unwrap_or_default();
        if let Some((boot_id, host_name)) = text.split_once(' ') {
            ensure!(
                boot_id == read_boot_id()?,
                "the pool in {} runs on the host {}; use it there, or set KUNTUR_DIR to another directory",
                self.0.display(),
                host_name.trim()
            );
        }
        Ok(())
    }

    fn get_host_path(&self, daemon: impl fmt::Display) -> PathBuf {
        self.0.join(format!("{daemon}.host"))
    }

    /// Like [`PoolDir::read_address`], but waits for a daemon that is still starting, such as a schedd that loads a
    /// large queue.
    pub async fn wait_for_address(&self, daemon: Daemon) -> Result<Option<SocketAddr>> {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        while self.read_lock_file(daemon)?.is_some_and(|text| text.is_empty()) {
            ensure!(Instant::now() < deadline, "the {daemon} in {} is still starting; try again", self.0.display());
            tokio::time::sleep(STARTUP_POLL_INTERVAL).await;
        }
        self.read_address(daemon)
    }

    /// Returns the contents of the lock file of `daemon`, or `None` if no process holds the lock.
    pub(super) fn read_lock_file(&self, daemon: Daemon) -> Result<Option<String>> {
        let file = match File::open(self.get_lock_path(daemon)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("cannot use the pool in {}", self.0.display()))?,
        };
        if file.try_lock_shared().is_ok() {
            return Ok(None);
        }
        Ok(Some(std::io::read_to_string(file)?))
    }
}

pub struct DaemonLock {
    file: File,
    host_path: PathBuf,
}

impl DaemonLock {
    /// Writes the daemon's host and `address` for the pool's clients.
    pub fn publish(&self, address: SocketAddr) -> Result<()> {
        let host = format!("{} {}\n", read_boot_id()?, nix::unistd::gethostname()?.display());
        let host_file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.host_path);
        let written = host_file.and_then(|mut file| file.write_all(host.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.host_path.display()))?;
        Ok((&self.file).write_all(address.to_string().as_bytes())?)
    }
}

/// Identifies the running kernel. Unlike the host name, it does not change while a daemon runs.
fn read_boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?.trim().to_owned())
}
