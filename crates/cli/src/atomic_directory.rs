//! Creates a private directory atomically: it is written under a temporary name and then renamed. The path must not
//! exist.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub struct AtomicDirectory(PathBuf);

impl AtomicDirectory {
    pub fn new(path: &Path) -> Result<AtomicDirectory> {
        let path = std::path::absolute(path)?;
        ensure!(path.symlink_metadata().is_err(), "{} exists; name a new directory", path.display());
        Ok(AtomicDirectory(path))
    }

    pub fn create_with(self, write_contents: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let parent = self.0.parent().unwrap_or(&self.0);
        let private_permissions = fs::Permissions::from_mode(0o700);
        let staging_directory =
            tempfile::Builder::new().prefix(".kuntur-draft-").permissions(private_permissions).tempdir_in(parent)?;
        write_contents(staging_directory.path())?;
        File::open(staging_directory.path())?.sync_all()?;
        fs::rename(staging_directory.path(), &self.0)?;
        Ok(File::open(parent)?.sync_all()?)
    }
}
