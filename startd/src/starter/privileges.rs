//! A job's privileges, and running code and commands with them.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::lchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use kuntur_model::{OFlags, UnixUser, open_user_file};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::prctl;
use nix::sys::stat::Mode;
use nix::unistd::setsid;
use rustix::process::{Gid, Uid};
use rustix::thread::{clear_ambient_capability_set, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use super::landlock::LandlockRules;
use crate::proxy;

/// The variables, in upper or lower case, that a job's tools inherit from the startd, besides the proxies.
const TOOL_VARIABLES: &str = "PATH NO_PROXY CURL_CA_BUNDLE SSL_CERT_FILE SSL_CERT_DIR";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Privileges {
    /// The startd's own privileges.
    #[default]
    Daemon,
    Submitter(UnixUser),
    /// A uid that has no account and is leased to this job alone.
    LeasedUid(UnixUser),
    /// The startd's uid, restricted by Landlock.
    Landlock(LandlockRules),
}

impl Privileges {
    pub fn is_confined(&self) -> bool {
        !matches!(self, Privileges::Daemon)
    }

    pub fn get_user(&self) -> Option<&UnixUser> {
        if let Privileges::Submitter(user) | Privileges::LeasedUid(user) = self { Some(user) } else { None }
    }

    /// Runs `action` as the job's user. Landlock rules do not apply, so `action` must stay within the scratch
    /// directory.
    pub fn run_as_user<T>(&self, action: impl FnOnce() -> T) -> io::Result<T> {
        match self.get_user() {
            Some(user) => user.run_as(action),
            None => Ok(action()),
        }
    }

    /// Opens `path` with the job's privileges.
    pub fn open(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_CLOEXEC;
        let mode = Mode::from_bits_truncate(if flags.contains(OFlag::O_CREAT) { 0o666 } else { 0 });
        match self {
            Privileges::Landlock(landlock_rules) => landlock_rules.open(path, flags, mode),
            _ => self.run_as_user(|| open_user_file(path, OFlags::from_bits_retain(flags.bits() as u32)))?,
        }
    }

    /// Makes the job's user the owner of `path`.
    pub fn chown(&self, path: &Path) -> io::Result<()> {
        self.get_user().map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid)))
    }

    /// Builds a command for a host program. The job may be able to read its environment and memory, so proxy URLs are
    /// passed without credentials.
    pub fn build_tool_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        if self.is_confined() {
            let is_needed = |name: &OsStr| TOOL_VARIABLES.split(' ').any(|needed| name.eq_ignore_ascii_case(needed));
            command.env_clear().envs(env::vars_os().filter(|(name, _)| is_needed(name)));
            command.envs(proxy::get_variables().map(|(name, url)| (name, proxy::remove_credentials(&url))));
        }
        command
    }

    /// Makes the process of `command` drop irreversibly to these privileges before `exec`.
    #[allow(unsafe_code)]
    pub fn apply_to_command(&self, command: &mut Command) -> io::Result<()> {
        if let Some(hook) = self.create_drop_hook()? {
            // SAFETY: the hook only makes system calls, as required after `fork` in a multi-threaded process.
            unsafe { command.pre_exec(hook) };
        }
        Ok(())
    }

    /// Returns the function with which a child drops to these privileges, or `None` if they are the daemon's.
    pub fn create_drop_hook(&self) -> io::Result<Option<impl FnMut() -> io::Result<()> + Send + Sync + use<>>> {
        let (mut landlock_rules, filter) = match self {
            Privileges::Daemon => return Ok(None),
            Privileges::Landlock(landlock_rules) => {
                (Some(landlock_rules.create_job_ruleset()?), landlock_rules.build_socket_filter()?)
            }
            _ => (None, None),
        };
        let ids = self.get_user().map(|user| {
            let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
            (Uid::from_raw(user.uid), Gid::from_raw(user.gid), groups)
        });
        let drop_privileges = move || {
            // Detaches from the startd's terminal. It fails for a starter's child, which has no terminal.
            let _ = setsid();
            clear_ambient_capability_set()?;
            if let Some((uid, gid, groups)) = &ids {
                set_thread_groups(groups)?;
                set_thread_res_gid(*gid, *gid, *gid)?;
                set_thread_res_uid(*uid, *uid, *uid)?;
            }
            prctl::set_no_new_privs()?;
            filter.as_deref().map_or(Ok(()), seccompiler::apply_filter).map_err(|_| Errno::EPERM)?;
            landlock_rules.take().map_or(Ok(()), LandlockRules::restrict_self)
        };
        Ok(Some(drop_privileges))
    }

    /// Returns a suffix for `EACCES` messages that explains why the job may lack its submitter's permissions.
    pub fn get_permission_hint(&self) -> &'static str {
        match self {
            Privileges::Daemon | Privileges::Submitter(_) => "",
            Privileges::LeasedUid(_) => {
                "; this machine does not run the job under your account, so try should_transfer_files = YES"
            }
            Privileges::Landlock(_) => {
                "; this machine restricts the job to its scratch directory, so try should_transfer_files = YES"
            }
        }
    }
}
