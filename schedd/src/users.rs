//! Checks who may submit, and runs file operations with the privileges of a job's owner.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
use kuntur_classad::Ad;
use kuntur_client::PoolDir;
use kuntur_model::transfer::TransferError;
use kuntur_model::{UnixUser, attr};
use nix::unistd::geteuid;

/// The subdirectory of `KUNTUR_DIR` for the files that evicted jobs have saved.
pub const SPOOL_DIRECTORY: &str = "spool";
/// How long a Unix account lookup is cached.
const CACHE_TTL: Duration = Duration::from_secs(60);

type AccountCache = HashMap<String, (Instant, Arc<UnixUser>)>;

#[derive(Clone, Default)]
pub struct Users {
    /// The directory for files saved by evicted jobs. In a shared pool, it has a subdirectory for each user.
    spool: PathBuf,
    /// `None` in a personal pool, where everything runs with the daemon's privileges.
    accounts: Option<Arc<Mutex<AccountCache>>>,
}

impl Users {
    pub(crate) fn from_pool_dir(dir: &PoolDir) -> anyhow::Result<Users> {
        let spool = dir.path().join(SPOOL_DIRECTORY);
        let result =
            fs::create_dir_all(&spool).and_then(|()| fs::set_permissions(&spool, Permissions::from_mode(0o711)));
        result.with_context(|| format!("cannot make {}", spool.display()))?;
        Ok(Users { spool, accounts: dir.is_shared().then(Arc::default) })
    }

    pub(crate) fn is_multi_user(&self) -> bool {
        self.accounts.is_some()
    }

    /// Fails if the schedd cannot accept jobs from user `name`.
    pub(crate) fn authorize_submitter(&self, name: &str) -> Result<(), String> {
        let effective_uid = geteuid();
        match self.find_user(name).map_err(|error| {
            format!("on the schedd's host, {error}, and file transfer needs one; create it there with `useradd`")
        })? {
            Some(user) if user.uid == 0 => Err("root may not submit jobs to a shared pool; run `su USER` first".into()),
            Some(user) if !effective_uid.is_root() && user.uid != effective_uid.as_raw() => Err(format!(
                "this schedd cannot act as {name}, so it accepts only jobs of its own account; run `kuntur schedd` as root"
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn run_as_user<T>(&self, name: &str, operation: impl FnOnce() -> T) -> io::Result<T> {
        match self.find_user(name)? {
            Some(user) => user.run_as(operation),
            None => Ok(operation()),
        }
    }

    /// Runs `operation` as the owner of `job`, and passes it that user's spool directory.
    pub(crate) fn run_as_job_owner<T>(&self, job: &Ad, operation: impl FnOnce(&Path) -> T) -> Result<T, TransferError> {
        let owner = job.string(&*attr::OWNER).unwrap_or_default();
        let result = self.create_user_spool(&owner).and_then(|spool| self.run_as_user(&owner, || operation(&spool)));
        result.map_err(|error| TransferError {
            errno: error.raw_os_error().unwrap_or(0).into(),
            reason: format!("the schedd cannot act as {owner}: {error}"),
        })
    }

    pub(crate) fn find_user(&self, name: &str) -> io::Result<Option<Arc<UnixUser>>> {
        let Some(accounts) = &self.accounts else { return Ok(None) };
        let lock_accounts = || accounts.lock().expect("not poisoned");
        let cached = lock_accounts().get(name).cloned();
        let user = match cached {
            Some((cached_at, user)) if cached_at.elapsed() < CACHE_TTL => return Ok(Some(user)),
            // Keep the stale entry on an error, so that a directory service outage does not lose a job's results.
            Some((_, user)) => UnixUser::from_name(name).map_or(user, Arc::new),
            None => UnixUser::from_name(name)?.into(),
        };
        lock_accounts().insert(name.to_owned(), (Instant::now(), user.clone()));
        Ok(Some(user))
    }

    fn create_user_spool(&self, owner: &str) -> io::Result<PathBuf> {
        let Some(user) = self.find_user(owner)? else { return Ok(self.spool.clone()) };
        let spool = self.spool.join(user.uid.to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(&spool)?;
        chown(&spool, Some(user.uid), None).map(|()| spool)
    }
}
