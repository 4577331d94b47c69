//! Maps a job's submitter to the uid and privileges that the job runs with.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kuntur_classad::Ad;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_model::hold_code::CANNOT_START;
use kuntur_model::{UnixUser, attr};
use kuntur_protocol::messages::RunOutcome;
use nix::unistd::{Group, User, geteuid};

use super::job_process::hold_for_attribute;
use super::submitter_lookup::SubmitterLookup;
use super::uid_pool::{LeasedUid, UidPool};
use crate::machine::{Confinement, get_directory_list};
use crate::proxy;
use crate::starter::Privileges;
use crate::starter::container::ContainerRuntime;
use crate::starter::landlock::LandlockRules;

/// How long the result of an account lookup is cached.
const ACCOUNT_CACHE_TTL: Duration = Duration::from_secs(60);
/// `nobody` is a system account despite its high uid.
pub const NOBODY_UID: u32 = 65534;

/// The identity that a job runs with.
#[derive(Default)]
pub struct JobIdentity {
    pub privileges: Privileges,
    /// If `None`, `HOME` is the scratch directory.
    pub home: Option<String>,
    pub leased_uid: Option<LeasedUid>,
    /// For a job that runs under its submitter's account: the pool that leases uids to its downloads, and its scratch
    /// directory.
    download_uid_pool: Option<(Arc<UidPool>, PathBuf)>,
}

impl JobIdentity {
    fn from_account((user, home): Account, uid_pool: &Option<Arc<UidPool>>, scratch: &Path) -> JobIdentity {
        let download_uid_pool = uid_pool.clone().map(|uid_pool| (uid_pool, scratch.to_owned()));
        JobIdentity { privileges: Privileges::Submitter(user), home, leased_uid: None, download_uid_pool }
    }

    /// Creates a command that downloads one of the job's URLs to stdout, with the proxy credentials. The submitter's
    /// other processes could read those from a process with the same uid, so the command then runs under the returned
    /// uid, which must be kept until it has exited.
    pub fn create_download_command(&self, program: &str) -> io::Result<(Command, Option<LeasedUid>)> {
        let lease_uid = |(uid_pool, scratch): &(Arc<UidPool>, PathBuf)| {
            uid_pool.lease_uid(&scratch.with_added_extension("download"))
        };
        let leased_uid =
            self.download_uid_pool.as_ref().filter(|_| proxy::has_credentials()).map(lease_uid).transpose()?;
        let privileges =
            leased_uid.as_ref().map_or_else(|| self.privileges.clone(), |uid| Privileges::LeasedUid(uid.to_user()));
        let mut command = privileges.build_tool_command(program);
        if !matches!(privileges, Privileges::Submitter(_)) {
            command.envs(proxy::get_variables());
        }
        privileges.apply_to_command(&mut command)?;
        Ok((command, leased_uid))
    }
}

pub struct IdentityMapper {
    uid_domain: String,
    /// The name of the startd's own account. `home` is its home directory.
    daemon_user: String,
    home: Option<String>,
    mode: MappingMode,
    /// Whether a job of the machine's `UID_DOMAIN` gets its submitter's account.
    allows_run_as_owner: bool,
    /// Whether a submitter who has no account on this machine keeps their uid.
    pub has_soft_uid_domain: bool,
}

enum MappingMode {
    Personal,
    /// The local universe has no uid pool.
    Accounts(AccountCache, Option<Arc<UidPool>>),
    Landlock(LandlockRules),
    OwnJobsOnly,
}

impl IdentityMapper {
    pub fn new(
        pool_directory: &PoolDir,
        config: &Config,
        execute_directory: &Path,
        is_local: bool,
    ) -> Result<IdentityMapper> {
        let daemon_user = UnixUser::get_name(geteuid().as_raw());
        let own_jobs_only = config.get_required("OWN_JOBS_ONLY")?;
        let mode = match (pool_directory.is_shared(), geteuid().is_root()) {
            (false, _) => MappingMode::Personal,
            (true, true) if own_jobs_only => {
                bail!(config.error("OWN_JOBS_ONLY", "cannot be true for a startd that runs as root in a shared pool"))
            }
            (true, true) => MappingMode::Accounts(
                AccountCache { min_uid: config.get_required::<i64>("MIN_USER_UID")? as u32, entries: Mutex::default() },
                (!is_local).then(|| UidPool::acquire(config, execute_directory).map(Arc::new)).transpose()?,
            ),
            (true, false) if own_jobs_only || is_local => MappingMode::OwnJobsOnly,
            (true, false) => build_landlock_rules(config, [pool_directory.path(), execute_directory])?
                .map_or(MappingMode::OwnJobsOnly, MappingMode::Landlock),
        };
        let home = std::env::home_dir().and_then(|home| home.into_os_string().into_string().ok());
        let has_soft_uid_domain = config.get_required("SOFT_UID_DOMAIN")? && matches!(mode, MappingMode::Accounts(..));
        let uid_domain = config.get_required("UID_DOMAIN")?;
        let can_confine = matches!(mode, MappingMode::Accounts(_, Some(_)) | MappingMode::Landlock(_));
        let allows_run_as_owner = config.get_required("STARTER_ALLOW_RUNAS_OWNER")? || !can_confine;
        Ok(IdentityMapper { uid_domain, daemon_user, home, mode, allows_run_as_owner, has_soft_uid_domain })
    }

    pub fn get_confinement(&self) -> Confinement {
        match self.mode {
            MappingMode::Personal => Confinement::None,
            MappingMode::Accounts(..) => Confinement::Accounts,
            MappingMode::Landlock(_) => Confinement::Landlock,
            MappingMode::OwnJobsOnly => Confinement::OnlyUser(format!("{}@{}", self.daemon_user, self.uid_domain)),
        }
    }

    pub fn check_runtime_allowed(&self, runtime: ContainerRuntime) -> Result<()> {
        match (&self.mode, runtime) {
            (MappingMode::Accounts(..), ContainerRuntime::Docker) => {
                bail!("its engine would open a job's paths as root; use Apptainer")
            }
            (MappingMode::Accounts(..), ContainerRuntime::Podman) => {
                bail!("it needs setuid helpers, which jobs cannot run; use Apptainer")
            }
            (MappingMode::Landlock(_), _) => {
                bail!("Landlock does not allow jobs to mount file systems; set OWN_JOBS_ONLY, or run as root")
            }
            _ => Ok(()),
        }
    }

    pub async fn resolve_identity(
        self: &Arc<Self>,
        job: &Ad,
        scratch: &Path,
        submitter_lookup: Option<SubmitterLookup>,
    ) -> Result<JobIdentity, RunOutcome> {
        if matches!(self.mode, MappingMode::Personal) {
            return Ok(self.get_daemon_identity());
        }
        let user = job.string(&*attr::USER).unwrap_or_default();
        if let MappingMode::Accounts(accounts, uid_pool) = &self.mode
            && let Some(account) = self.get_local_name(&user).and_then(|name| accounts.get_cached_account(name))
        {
            return Ok(JobIdentity::from_account(account, uid_pool, scratch));
        }
        let mapper = self.clone();
        let scratch = scratch.to_owned();
        let mut remote_ids = None;
        if let Some(submitter_lookup) = submitter_lookup
            && let Some(name) = self.get_local_name(&user).map(str::to_owned)
            && run_lookup(move || User::from_name(&name).map_err(|error| to_rejection(&error))).await?.is_none()
        {
            remote_ids = submitter_lookup.fetch_ids().await?;
        }
        run_lookup(move || mapper.map_user(&user, remote_ids, &scratch)).await
    }

    /// Returns the least privileged identity that a job can have on this machine.
    pub fn get_anonymous_identity(&self, scratch: &Path) -> io::Result<JobIdentity> {
        Ok(match &self.mode {
            MappingMode::Accounts(_, Some(uid_pool)) => {
                let leased_uid = uid_pool.lease_uid(scratch)?;
                JobIdentity {
                    privileges: Privileges::LeasedUid(leased_uid.to_user()),
                    leased_uid: Some(leased_uid),
                    ..JobIdentity::default()
                }
            }
            MappingMode::Accounts(_, None) => return Err(io::Error::other("the local universe has no uid pool")),
            MappingMode::Landlock(rules) => JobIdentity {
                privileges: Privileges::Landlock(rules.clone().with_path(scratch, true)),
                ..JobIdentity::default()
            },
            MappingMode::Personal | MappingMode::OwnJobsOnly => self.get_daemon_identity(),
        })
    }

    fn get_daemon_identity(&self) -> JobIdentity {
        JobIdentity { home: self.home.clone(), ..JobIdentity::default() }
    }

    /// Returns the name in `user` if its domain is the machine's `UID_DOMAIN`, and jobs may run as their submitters.
    fn get_local_name<'a>(&self, user: &'a str) -> Option<&'a str> {
        let (name, domain) = user.rsplit_once('@')?;
        (self.allows_run_as_owner && domain.eq_ignore_ascii_case(&self.uid_domain)).then_some(name)
    }

    /// `remote_ids` are the ids on the schedd's host of a user who has no account here.
    fn map_user(&self, user: &str, remote_ids: Option<UnixUser>, scratch: &Path) -> Result<JobIdentity, RunOutcome> {
        let name = self.get_local_name(user);
        match &self.mode {
            MappingMode::Accounts(accounts, uid_pool) => {
                let account = match (remote_ids.zip(uid_pool.as_ref()), name) {
                    (Some((ids, uid_pool)), _) => accounts.accept_remote_ids(ids, uid_pool),
                    (None, Some(name)) => accounts.find_account(name),
                    (None, None) => Ok(None),
                };
                match account.map_err(|error| to_rejection(&error))? {
                    Some(account) => return Ok(JobIdentity::from_account(account, uid_pool, scratch)),
                    None if uid_pool.is_some() => {}
                    None => {
                        let message = format!("{user} has no account here, or one that is below MIN_USER_UID");
                        return Err(hold_for_attribute(CANNOT_START, "User", message));
                    }
                }
            }
            // The account's owner can already read everything that the startd can.
            _ if name == Some(&self.daemon_user) => return Ok(self.get_daemon_identity()),
            MappingMode::Landlock(_) => {}
            _ => {
                return Err(hold_for_attribute(
                    CANNOT_START,
                    "User",
                    format!("a daemon that is not root cannot run it as {user}"),
                ));
            }
        }
        self.get_anonymous_identity(scratch).map_err(|error| to_rejection(&error))
    }
}

/// Runs `lookup` on another thread, because a slow directory service must not block lease renewal.
async fn run_lookup<T: Send + 'static>(
    lookup: impl FnOnce() -> Result<T, RunOutcome> + Send + 'static,
) -> Result<T, RunOutcome> {
    tokio::task::spawn_blocking(lookup).await.map_err(|error| to_rejection(&error))?
}

fn to_rejection(error: &dyn std::error::Error) -> RunOutcome {
    RunOutcome::Refused { reason: format!("cannot assign a uid to the job: {error}") }
}

/// Returns `None` if the kernel cannot deny jobs access to `private_directories`.
fn build_landlock_rules(config: &Config, private_directories: [&Path; 2]) -> Result<Option<LandlockRules>> {
    let Some(system_rules) = LandlockRules::with_system_paths(config.get_bool("JOB_UNIX_SOCKETS")?) else {
        tracing::warn!(
            "only this account's jobs can run here; other users' jobs require a root startd or Landlock (Linux 6.2 or later)"
        );
        return Ok(None);
    };
    let job_directories = get_directory_list(config, "JOB_FOLDERS")?;
    let rules = job_directories
        .iter()
        .fold(system_rules, |rules, (directory, is_writable)| rules.with_path(directory, *is_writable));
    for directory in private_directories {
        if let Some(allowed) = rules.find_allowed_ancestor(directory) {
            bail!(
                "jobs can read {allowed:?}, so {directory:?} must not be in it; change KUNTUR_DIR, EXECUTE or JOB_FOLDERS"
            );
        }
    }
    if !LandlockRules::can_scope_signals() {
        tracing::warn!("before Linux 6.12 any job can signal this account's processes; see OWN_JOBS_ONLY");
    }
    Ok(Some(rules))
}

/// A user and their home directory.
type Account = (UnixUser, Option<String>);

struct AccountCache {
    min_uid: u32,
    entries: Mutex<HashMap<String, (Instant, Account)>>,
}

impl AccountCache {
    fn is_regular_id(&self, id: u32) -> bool {
        // The system calls that set ids take `u32::MAX` to mean no change.
        id >= self.min_uid && id != NOBODY_UID && id != u32::MAX
    }

    /// Returns `None` if the uid is a system uid, or has another meaning on this machine. Such gids are dropped.
    fn accept_remote_ids(&self, mut user: UnixUser, uid_pool: &UidPool) -> io::Result<Option<Account>> {
        let is_usable = |id: &u32| self.is_regular_id(*id) && !uid_pool.contains(*id);
        if !is_usable(&user.uid) || User::from_uid(user.uid.into())?.is_some() {
            return Ok(None);
        }
        let is_usable_group = |gid: &u32| is_usable(gid) && matches!(Group::from_gid((*gid).into()), Ok(None));
        user.groups.retain(is_usable_group);
        user.gid = Some(user.gid).filter(is_usable_group).unwrap_or(NOBODY_UID);
        Ok(Some((user, None)))
    }

    /// Returns `None` if `name` has no account or is a system account.
    fn find_account(&self, name: &str) -> io::Result<Option<Account>> {
        if let Some(account) = self.get_cached_account(name) {
            return Ok(Some(account));
        }
        let Some(user) = User::from_name(name)?.filter(|user| self.is_regular_id(user.uid.as_raw())) else {
            return Ok(None);
        };
        let account = (UnixUser::from_name(name)?, user.dir.into_os_string().into_string().ok());
        self.lock_entries().insert(name.to_owned(), (Instant::now(), account.clone()));
        Ok(Some(account))
    }

    fn get_cached_account(&self, name: &str) -> Option<Account> {
        let entries = self.lock_entries();
        let (cached_at, account) = entries.get(name)?;
        (cached_at.elapsed() < ACCOUNT_CACHE_TTL).then(|| account.clone())
    }

    fn lock_entries(&self) -> MutexGuard<'_, HashMap<String, (Instant, Account)>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
