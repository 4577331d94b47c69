//! Creating files with a submitter's umask. The kernel's umask is shared by all threads, so a daemon cannot switch it.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use kuntur_classad::Ad;
use serde::{Deserialize, Serialize};

use crate::OFlags;
use crate::unix_user::open_with_mode;

/// The group and other bits of a umask. The default value leaves the process's own umask in effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Umask(Option<u32>);

impl Umask {
    /// The job attribute that holds the submitter's umask.
    pub const ATTRIBUTE: &str = "JobUmask";
    pub const PRIVATE: Umask = Umask::new(0o077);

    pub const fn new(bits: u32) -> Umask {
        Umask(Some(bits & 0o077))
    }

    pub fn from_job(job: &Ad) -> Umask {
        job.int(Umask::ATTRIBUTE).map_or_default(|bits| Umask::new(bits as u32))
    }

    /// Reads `/proc/self/status`, because `umask(2)` can read the value only by changing it for all threads.
    pub fn from_process() -> io::Result<Umask> {
        let status = fs::read_to_string("/proc/self/status")?;
        let field = status.lines().find_map(|line| line.strip_prefix("Umask:"));
        let bits = field.and_then(|text| u32::from_str_radix(text.trim(), 8).ok());
        bits.map(Umask::new).ok_or_else(|| io::Error::other("/proc/self/status has no Umask field"))
    }

    pub fn get_bits(self) -> Option<u32> {
        self.0
    }

    /// Like [`crate::open_user_file`], but a file that `flags` create gets this umask. An existing file keeps its mode.
    pub fn open_file(self, path: &Path, flags: OFlags) -> io::Result<File> {
        match open_with_mode(path, flags - OFlags::CREATE, 0) {
            Err(error) if error.kind() == ErrorKind::NotFound && flags.contains(OFlags::CREATE) => {
                self.create_file(path, flags, 0o666)
            }
            opened => opened,
        }
    }

    /// Opens `path` with `flags`, creating it with `mode` less this umask.
    pub fn create_file(self, path: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
        let flags = flags | OFlags::CREATE;
        let mode = self.mask_mode(mode);
        let file = match open_with_mode(path, flags | OFlags::EXCL, mode) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return open_with_mode(path, flags, mode),
            created => created?,
        };
        if let Some(permissions) = self.get_corrected_permissions(path, &file.metadata()?, mode) {
            // A file system without modes rejects this, and the file is then only less accessible than `mode`.
            _ = file.set_permissions(permissions);
        }
        Ok(file)
    }

    /// Creates `path` and its missing ancestors with `mode` less this umask. Existing directories keep their modes.
    pub fn create_directories(self, path: &Path, mode: u32) -> io::Result<()> {
        let mode = self.mask_mode(mode);
        match (DirBuilder::new().mode(mode).create(path), path.parent()) {
            (Ok(()), _) => {
                if let Some(permissions) = self.get_corrected_permissions(path, &path.metadata()?, mode) {
                    _ = fs::set_permissions(path, permissions);
                }
                Ok(())
            }
            (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound && !parent.exists() => {
                self.create_directories(parent, mode)?;
                self.create_directories(path, mode)
            }
            (Err(_), _) if path.is_dir() => Ok(()),
            (Err(error), _) => Err(error),
        }
    }

    fn mask_mode(self, mode: u32) -> u32 {
        mode & !self.0.unwrap_or(0)
    }

    /// Restores the bits of `mode` that the process's umask cleared in a new file. Returns `None` if the parent directory
    /// has a default ACL: the kernel then ignores the process's umask, and the ACL's restrictions must stay.
    fn get_corrected_permissions(self, path: &Path, created: &Metadata, mode: u32) -> Option<Permissions> {
        let has_default_acl = |parent| rustix::fs::getxattr(parent, "system.posix_acl_default", &mut [0u8; 0]).is_ok();
        (self.0.is_some() && mode & !created.mode() != 0 && !path.parent().is_some_and(has_default_acl))
            .then(|| Permissions::from_mode(created.mode() | mode))
    }
}
