//! Copying a directory tree that daemons and users may be changing.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kuntur_model::sparse::copy_sparse_file;
use nix::fcntl::OFlag;
use nix::unistd::geteuid;

const MAX_ATTEMPTS: usize = 5;

/// Copies `source`, except for `excluded_path` and temporary files, with modes, modification times and holes.
///
/// Symbolic links are followed, so that the copy is self-contained. If `source` `has_user_files`, those below it are
/// copied as links, and root keeps each file's owner.
pub fn copy_tree(source: &Path, destination: &Path, has_user_files: bool, excluded_path: &Path) -> Result<()> {
    let root = Entry {
        path: source.to_owned(),
        access_path: source.to_owned(),
        destination: destination.to_owned(),
        is_user_file: false,
    };
    TreeCopy { has_user_files, excluded_path }.copy_entry(&root)
}

/// Returns true for staging directories, staged outputs, and the files that an NFS client keeps for open descriptors.
pub fn is_temporary(file_name: &str) -> bool {
    [".kuntur-", ".nfs", ".tmp"].iter().any(|prefix| file_name.starts_with(prefix))
}

struct TreeCopy<'a> {
    has_user_files: bool,
    excluded_path: &'a Path,
}

struct Entry {
    path: PathBuf,
    /// Starts at the descriptor of the parent directory, so that a user cannot redirect it by replacing an ancestor.
    access_path: PathBuf,
    destination: PathBuf,
    is_user_file: bool,
}

impl TreeCopy<'_> {
    /// Retries if `entry` is replaced during the copy, as a job's saved files are at each eviction.
    fn copy_entry(&self, entry: &Entry) -> Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            let Some(metadata) = entry.read_metadata()?.filter(|_| entry.path != self.excluded_path) else {
                return Ok(());
            };
            let result = self.copy_contents(entry, &metadata);
            if entry.read_metadata()?.is_some_and(|current| current.ino() == metadata.ino()) {
                return result;
            }
            _ = fs::remove_file(&entry.destination).or_else(|_| fs::remove_dir_all(&entry.destination));
        }
        bail!("{:?} was replaced during each of {MAX_ATTEMPTS} attempts to copy it", entry.path)
    }

    fn copy_contents(&self, entry: &Entry, metadata: &Metadata) -> Result<()> {
        let describe = || format!("cannot copy {:?}", entry.path);
        if metadata.is_symlink() {
            let created = entry.access_path.read_link().and_then(|target| symlink(target, &entry.destination));
            return created.and_then(|()| entry.copy_owner(metadata)).with_context(describe);
        }
        if !metadata.is_file() && !metadata.is_dir() {
            return Ok(());
        }
        let source = entry.open_source().with_context(describe)?;
        let metadata = source.metadata()?;
        if metadata.is_dir() {
            fs::create_dir(&entry.destination).with_context(describe)?;
            for child in self.list_children(entry, &source).with_context(describe)? {
                self.copy_entry(&child)?;
            }
        } else {
            File::create_new(&entry.destination)
                .and_then(|copy| copy_sparse_file(&source, &copy))
                .with_context(describe)?;
        }
        entry.copy_attributes(&metadata).with_context(describe)
    }

    fn list_children(&self, parent: &Entry, directory: &File) -> io::Result<Vec<Entry>> {
        let mut children = Vec::new();
        for child in fs::read_dir(format!("/proc/self/fd/{}", directory.as_raw_fd()))? {
            let child = child?;
            let name = child.file_name();
            // A job may save a file whose name starts with `.tmp`.
            if !name.as_encoded_bytes().starts_with(b".kuntur-") {
                children.push(Entry {
                    path: parent.path.join(&name),
                    access_path: child.path(),
                    destination: parent.destination.join(&name),
                    is_user_file: self.has_user_files,
                });
            }
        }
        Ok(children)
    }
}

impl Entry {
    /// Returns `None` if the entry has been deleted, or is a dangling link that would be followed.
    fn read_metadata(&self) -> Result<Option<Metadata>> {
        match if self.is_user_file { self.access_path.symlink_metadata() } else { self.access_path.metadata() } {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some).with_context(|| format!("cannot stat {:?}", self.path)),
        }
    }

    fn open_source(&self) -> io::Result<File> {
        let flags = OFlag::O_NONBLOCK | if self.is_user_file { OFlag::O_NOFOLLOW } else { OFlag::empty() };
        File::options().read(true).custom_flags(flags.bits()).open(&self.access_path)
    }

    fn copy_attributes(&self, metadata: &Metadata) -> io::Result<()> {
        File::open(&self.destination)?.set_modified(metadata.modified()?)?;
        self.copy_owner(metadata)?;
        fs::set_permissions(&self.destination, Permissions::from_mode(metadata.mode() & 0o777))
    }

    fn copy_owner(&self, metadata: &Metadata) -> io::Result<()> {
        if !self.is_user_file || !geteuid().is_root() {
            return Ok(());
        }
        lchown(&self.destination, Some(metadata.uid()), Some(metadata.gid()))
    }
}
