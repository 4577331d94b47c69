//! A synthetic account that only one job sees, because Apptainer rejects a uid without a passwd entry.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use kuntur_model::UnixUser;
use nix::mount::{MsFlags, mount};
use tempfile::NamedTempFile;

use super::mounts::{NONE, enter_private_namespace};

const USER_NAME: &str = "kuntur-job";

/// Makes `command` mount copies of `/etc/passwd` and `/etc/group` that include the user, before it drops privileges.
#[allow(unsafe_code)]
pub fn add_account(command: &mut Command, UnixUser { uid, gid, .. }: &UnixUser, scratch: &Path) -> io::Result<()> {
    let copy_with_line = |database, line: String| {
        let mut copy = NamedTempFile::new_in(scratch.parent().unwrap_or(scratch))?;
        copy.write_all(&[line.into_bytes(), fs::read(database)?].concat())?;
        copy.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        io::Result::Ok((copy, database))
    };
    let copies = [
        copy_with_line("/etc/passwd", format!("{USER_NAME}:x:{uid}:{gid}::{}:/bin/sh\n", scratch.display()))?,
        copy_with_line("/etc/group", format!("{USER_NAME}:x:{gid}:\n"))?,
    ];
    let mount_copies = move || {
        enter_private_namespace()?;
        Ok(copies
            .iter()
            .try_for_each(|(copy, database)| mount(Some(copy.path()), *database, NONE, MsFlags::MS_BIND, NONE))?)
    };
    // SAFETY: a starter is single-threaded, so its child is not limited to async-signal-safe calls.
    unsafe { command.pre_exec(mount_copies) };
    Ok(())
}
