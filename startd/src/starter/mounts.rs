//! Mounts in a job's private namespace. They need `CAP_SYS_ADMIN`, so they are made before the job's process drops its
//! privileges.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

pub const NONE: Option<&str> = None;

/// Enters a new mount namespace. Later host mounts, such as an automounter's, still propagate into it.
pub fn enter_private_namespace() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
}

/// Makes opening these device files fail with `EACCES` in the command's process, if the starter may mount.
///
/// Each is mounted on itself with `nodev`. Its metadata stays the same, so NVIDIA's libraries do not try to recreate it.
#[allow(unsafe_code)]
pub fn hide_devices(command: &mut Command, device_files: Vec<PathBuf>) {
    if device_files.is_empty() {
        return;
    }
    // In a user namespace, a remount that clears one of the last three flags fails with `EPERM`.
    let restrictions = MsFlags::MS_NODEV | MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC | MsFlags::MS_RDONLY;
    let hide = move || {
        if enter_private_namespace().is_ok() {
            for path in &device_files {
                mount(Some(path), path, NONE, MsFlags::MS_BIND, NONE)?;
                mount(NONE, path, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | restrictions, NONE)?;
            }
        }
        Ok(())
    };
    // SAFETY: a starter is single-threaded, so its child is not limited to async-signal-safe calls.
    unsafe { command.pre_exec(hide) };
}
