//! The execute directory, identities and cgroup in which jobs run, and cleanup after a previous startd of the same
//! name.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kuntur_classad::Ad;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_protocol::messages::LOCAL_STARTD;
use kuntur_server::raise_open_file_limit;
use nix::sys::prctl;
use nix::unistd::geteuid;
use ring::digest::{SHA256, digest};

use super::identity::{IdentityMapper, NOBODY_UID};
use super::uid_pool::build_anonymous_user;
use crate::starter::{cgroup, orphans, scratch};
use crate::{Confinement, Machine};

/// Any user can traverse a directory with this mode, but only its owner can list it.
const TRAVERSABLE_MODE: u32 = 0o711;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);
const RETRIES_BEFORE_WARNING: u32 = 100;

pub struct ExecuteEnvironment {
    /// A `String` because it is used in jobs' environment variables.
    pub directory: String,
    /// Every starter inherits this lock, so it is released only when all of them have exited.
    pub lock: File,
    pub identity_mapper: Arc<IdentityMapper>,
    /// The parent of the jobs' cgroups.
    pub cgroup: Option<PathBuf>,
    /// The soft `RLIMIT_NOFILE` that the startd was started with. A higher one breaks programs that call `select`.
    pub job_open_file_limit: u64,
    /// Whether a job is denied access to the device files of GPUs that it was not assigned.
    pub hides_gpus: bool,
}

impl ExecuteEnvironment {
    /// Returns once the starters, job processes and files of any previous startd have been removed.
    pub async fn acquire(pool_directory: &PoolDir, config: &Config, startd: &str) -> Result<ExecuteEnvironment> {
        if pool_directory.is_shared() {
            // Prevents other processes with the same uid from reading this process's memory and environment.
            prctl::set_dumpable(false)?;
        }
        let job_open_file_limit = raise_open_file_limit();
        let lock = wait_for_lock(&pool_directory.path().join(format!("starters-{startd}.lock"))).await?;
        let cgroup =
            config.get_required::<bool>("USE_CGROUPS")?.then(cgroup::acquire_delegated_cgroup).and_then(|result| {
                result.inspect_err(|error| tracing::info!("cgroups are disabled for jobs: {error:#}")).ok()
            });
        let base_directory = pool_directory.path().join(config.get_required::<String>("EXECUTE")?);
        let directory = base_directory.join(get_directory_name(pool_directory, startd)?);
        let format_error = || format!("cannot create scratch directories in {}; set EXECUTE", directory.display());
        reset_directory(&base_directory, &directory).with_context(format_error)?;
        let identity_mapper =
            Arc::new(IdentityMapper::new(pool_directory, config, &directory, startd == LOCAL_STARTD)?);
        if identity_mapper.get_confinement() == Confinement::Accounts {
            fs::set_permissions(&directory, Permissions::from_mode(TRAVERSABLE_MODE))?;
            let access_result = build_anonymous_user(NOBODY_UID).run_as(|| directory.join(".").metadata())?;
            access_result
                .context("a parent directory denies search permission to the jobs' users")
                .with_context(format_error)?;
        }
        let directory =
            directory.to_str().with_context(|| format!("{} is not UTF-8; set EXECUTE", directory.display()))?;
        let hides_gpus =
            config.get_required::<bool>("STARTER_HIDE_GPU_DEVICES")? && Path::new("/dev/nvidiactl").exists();
        Ok(ExecuteEnvironment {
            directory: directory.to_owned(),
            lock,
            identity_mapper,
            cgroup,
            job_open_file_limit,
            hides_gpus,
        })
    }

    pub fn detect_machine(&self, gpus: Option<Vec<Ad>>) -> Result<Machine> {
        let confinement = self.identity_mapper.get_confinement();
        let has_cgroups = self.cgroup.is_some();
        Ok(Machine { confinement, has_cgroups, ..Machine::detect(Path::new(&self.directory), gpus)? })
    }
}

/// Separates the startds and the pools that share `EXECUTE`. It is a short hash because it is part of each job's `TMPDIR`,
/// in which programs create Unix sockets, whose paths have at most 107 bytes.
fn get_directory_name(pool_directory: &PoolDir, startd: &str) -> io::Result<String> {
    let hash = digest(&SHA256, format!("{startd}-{}", pool_directory.path().metadata()?.ino()).as_bytes());
    Ok(hash.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Makes `directory` an empty directory that the startd's uid owns.
fn reset_directory(base_directory: &Path, directory: &Path) -> io::Result<()> {
    if !base_directory.exists() {
        fs::create_dir_all(base_directory)?;
        fs::set_permissions(base_directory, Permissions::from_mode(TRAVERSABLE_MODE))?;
    }
    orphans::kill_by_scratch_directory(directory);
    if !directory.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == geteuid().as_raw()) {
        return scratch::remove(directory).and_then(|()| scratch::create(directory));
    }
    // Entries are removed individually, each with its owner's privileges.
    for entry in fs::read_dir(directory)?.flatten().map(|entry| entry.path()) {
        let _ = scratch::remove(&entry).inspect_err(|error| tracing::warn!("cannot delete {entry:?}: {error}"));
    }
    Ok(())
}

async fn wait_for_lock(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    let mut retry_count = 0;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY_INTERVAL).await,
        }
        retry_count += 1;
        if retry_count == RETRIES_BEFORE_WARNING {
            tracing::warn!("waiting for a previous startd's starters to release {}", path.display());
        }
    }
}
