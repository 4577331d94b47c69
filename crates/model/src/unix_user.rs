//! Unix accounts, and file access with another user's permissions.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::path::Path;

use nix::unistd::{User, geteuid, getgrouplist};
pub use rustix::fs::OFlags;
use rustix::fs::{CWD, Mode, ResolveFlags};
use rustix::process::{Gid, Uid, getegid, getgroups, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnixUser {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl UnixUser {
    /// Looks up the account `name`. It can block on a directory service.
    pub fn from_name(name: &str) -> io::Result<UnixUser> {
        let create_not_found_error =
            || io::Error::new(io::ErrorKind::NotFound, format!("there is no account named {name:?}"));
        let user = User::from_name(name)?.ok_or_else(create_not_found_error)?;
        let groups = getgrouplist(&CString::new(name)?, user.gid)?.iter().map(|group| group.as_raw()).collect();
        Ok(UnixUser { uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups })
    }

    /// Returns the user name of `uid`, or `uid` as text if it has no account.
    pub fn get_name(uid: u32) -> String {
        User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
    }

    /// Runs `work` with this user's effective uid, gid and groups, which needs root for any other user than the
    /// process's own. Only the calling thread changes, so `work` must not start a thread or process.
    pub fn run_as<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if self.uid == geteuid().as_raw() {
            return Ok(work());
        }
        let gid = getegid();
        let groups = getgroups()?;
        set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        let _restore = PrivilegeGuard { gid, groups };
        set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
        Ok(work())
    }
}

/// Opens a user-supplied `path` without blocking on a named pipe. Inside [`UnixUser::run_as`] it does not follow magic
/// links such as `/proc/self/fd`, which would expose files that the daemon has open for other users.
pub fn open_user_file(path: &Path, flags: OFlags) -> io::Result<File> {
    open_with_mode(path, flags, if flags.contains(OFlags::CREATE) { 0o666 } else { 0 })
}

pub(crate) fn open_with_mode(path: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
    let mode = Mode::from_raw_mode(mode);
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = match geteuid().as_raw() == getuid().as_raw() {
        true => rustix::fs::open(path, flags, mode),
        false => rustix::fs::openat2(CWD, path, flags, mode, ResolveFlags::NO_MAGICLINKS),
    };
    Ok(opened?.into())
}

/// Restores the thread's root privileges on drop.
struct PrivilegeGuard {
    gid: Gid,
    groups: Vec<Gid>,
}

impl Drop for PrivilegeGuard {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, Uid::ROOT, None)
            .and_then(|()| set_thread_res_gid(None, self.gid, None))
            .and_then(|()| set_thread_groups(&self.groups));
        restored.expect("the saved user id is still root's");
    }
}
