//! The files of an open store, and what has happened to them since it was opened.
//!
//! Nothing here opens the database file: closing any descriptor of it would release the process's POSIX lock.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{Marker, WAL_LIMIT_BYTES, get_free_bytes};

/// SQLite's default, which no store changes.
pub(super) const PAGE_BYTES: u64 = 4096;

pub(super) struct StoreFiles {
    /// The path as it was passed to `open`. It may be a symbolic link.
    pub path: PathBuf,
    database: TrackedFile,
    wal: TrackedFile,
}

struct TrackedFile {
    path: PathBuf,
    /// From the last check.
    metadata: Metadata,
}

/// Each has a description for the log.
pub(super) enum Damage {
    /// The open descriptors still have all the data.
    Unlinked(String),
    Overwritten(String),
}

impl StoreFiles {
    pub fn new(path: &Path) -> Result<StoreFiles> {
        let track = |path: PathBuf| io::Result::Ok(TrackedFile { metadata: path.metadata()?, path });
        Ok(StoreFiles {
            path: path.to_owned(),
            database: track(path.canonicalize()?)?,
            wal: track(get_wal_path(path)?)?,
        })
    }

    pub fn get_wal_length(&self) -> u64 {
        self.wal.metadata.len()
    }

    pub fn find_damage(&mut self) -> io::Result<Option<Damage>> {
        // A reader's connection recreates a deleted WAL, so a different inode there is only an unlinked file.
        let files = [
            (&mut self.database, u64::MAX, Damage::Overwritten as fn(String) -> Damage),
            (&mut self.wal, WAL_LIMIT_BYTES, Damage::Unlinked),
        ];
        for (file, max_retained_length, make_replacement_damage) in files {
            let describe = |event: &str| format!("{} was {event} while the daemon had it open", file.path.display());
            let metadata = match file.path.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Ok(Some(Damage::Unlinked(describe("deleted"))));
                }
                result => result?,
            };
            if metadata.ino() != file.metadata.ino() {
                return Ok(Some(make_replacement_damage(describe("replaced"))));
            }
            if metadata.len() < file.metadata.len().min(max_retained_length) {
                return Ok(Some(Damage::Overwritten(describe(&format!("truncated to {} bytes", metadata.len())))));
            }
            file.metadata = metadata;
        }
        Ok(None)
    }

    /// Truncates the WAL to its length at the last check. No transaction may have been committed since.
    pub fn discard_wal_growth(&self) -> io::Result<()> {
        let wal = File::options().write(true).open(&self.wal.path)?;
        if wal.metadata()?.len() > self.get_wal_length() { wal.set_len(self.get_wal_length()) } else { Ok(()) }
    }

    /// Fails if the disk cannot take a database of `page_count` pages. Such a commit would stay in the WAL for ever.
    pub fn check_checkpoint_fits(&self, page_count: u32) -> Result<()> {
        let growth_bytes = (u64::from(page_count) * PAGE_BYTES).saturating_sub(self.database.metadata.len());
        if growth_bytes > 2 * WAL_LIMIT_BYTES {
            let required_bytes = growth_bytes + 2 * WAL_LIMIT_BYTES;
            let free_bytes = get_free_bytes(&self.path)?;
            ensure!(
                free_bytes >= required_bytes,
                "the disk is full: {} needs {} MiB for this transaction, and {} MiB are free",
                self.path.display(),
                required_bytes >> 20,
                free_bytes >> 20
            );
        }
        Ok(())
    }

    /// Replaces the database and its WAL with the file that `write` fills.
    pub fn replace_database(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let directory = self.database.path.parent().expect("a file's canonical path has a parent");
        let replacement = tempfile::NamedTempFile::new_in(directory)?;
        write(replacement.path())?;
        replacement.as_file().sync_all()?;
        remove_if_present(&self.wal.path)?;
        replacement.persist(&self.database.path)?;
        Ok(File::open(directory)?.sync_all()?)
    }
}

/// Whether `file_name` is the store `store_name` or one of the files that accompany it.
pub fn belongs_to_store(file_name: &OsStr, store_name: &str) -> bool {
    let suffix = file_name.to_str().and_then(|name| name.strip_prefix(store_name));
    matches!(suffix, Some("" | "-wal" | "-shm")) || Marker::get_path(Path::new(store_name)) == file_name
}

/// Whether there is a store at `path`, or a marker that says there was one.
pub fn has_existed(path: &Path) -> bool {
    path.exists() || Marker::get_path(path).exists()
}

/// SQLite resolves symbolic links before it names the WAL.
pub(super) fn get_wal_path(store_path: &Path) -> io::Result<PathBuf> {
    let mut path = store_path.canonicalize()?.into_os_string();
    path.push("-wal");
    Ok(path.into())
}

/// SQLite would let everybody read a new file, and gives its journals the same mode.
pub(super) fn create_private(path: &Path) -> Result<()> {
    if !path.exists() {
        File::options().create(true).append(true).mode(0o600).open(path)?;
    }
    Ok(())
}

pub(super) fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
