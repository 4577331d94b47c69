//! Keeping an output from becoming more accessible when it is moved to its destination.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};

const ACL_XATTR: &str = "system.posix_acl_access";
const MAX_XATTR_BYTES: usize = 64 << 10;

/// Returns all the group bits if the group cannot traverse a directory with `directory_mode`, and likewise for others.
pub fn get_denied_bits(directory_mode: u32) -> u32 {
    (!directory_mode & 0o011) * 0o7
}

/// Adds execute permission for each class that has read permission in `mode`.
pub fn add_execute_bits(mode: u32) -> u32 {
    mode | (mode & 0o444) >> 2
}

/// Clears every permission of `path` that is not in `allowed_bits`.
pub fn restrict_mode(path: &Path, allowed_bits: u32) -> io::Result<()> {
    let mode = path.symlink_metadata()?.mode();
    let excess_bits = mode & 0o077 & !allowed_bits;
    if excess_bits == 0 { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(mode & !excess_bits)) }
}

/// Gives `staged` the group and ACL of the file at `destination`, and no permission that this lacks.
pub fn inherit_restrictions(staged: &Path, destination: &Path) -> io::Result<()> {
    let Some(existing) = destination.metadata().ok().filter(Metadata::is_file) else { return Ok(()) };
    let metadata = staged.symlink_metadata()?;
    let mut allowed_bits = add_execute_bits(existing.mode());
    if !metadata.is_file() {
        return Ok(());
    }
    let has_same_group = metadata.gid() == existing.gid() || chown(staged, None, Some(existing.gid())).is_ok();
    if !copy_acl(destination, staged) {
        allowed_bits = 0;
    } else if !has_same_group {
        // The members of the new group were "others" to the existing file.
        allowed_bits &= 0o707 | (allowed_bits & 0o007) << 3;
    }
    restrict_mode(staged, allowed_bits & metadata.mode())
}

/// Returns false if `source` has an ACL that cannot be set on `target`.
fn copy_acl(source: &Path, target: &Path) -> bool {
    let mut acl = vec![0u8; MAX_XATTR_BYTES];
    match getxattr(source, ACL_XATTR, &mut acl[..]) {
        Ok(length) => setxattr(target, ACL_XATTR, &acl[..length], XattrFlags::empty()).is_ok(),
        Err(_) => {
            // `target` may have inherited one from its directory's default ACL.
            _ = removexattr(target, ACL_XATTR);
            true
        }
    }
}
