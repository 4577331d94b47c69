//! The checkpoint marker: a file beside a store that records what the store must contain, so that a loss is detected.
//!
//! The first transaction of each WAL increments a generation number, which the marker then repeats. A store with a lower
//! generation than its marker has lost its WAL, or is an older copy. The marker's lock also excludes checkpoints.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::files::PAGE_BYTES;
use super::{check_integrity, connect, query_pragma};

/// An integer in the database header that SQLite leaves to the application. Using it needs no table.
const GENERATION_PRAGMA: &str = "application_id";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Marker {
    generation: i32,
    database_bytes: u64,
}

impl Marker {
    pub fn get_path(store_path: &Path) -> PathBuf {
        store_path.with_file_name(format!("checkpoint-{}.json", store_path.file_stem().unwrap_or_default().display()))
    }

    /// Opens the marker of `store_path` for writing, and creates it if necessary.
    pub fn open(store_path: &Path) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(Marker::get_path(store_path))
    }

    /// None for a new store, and for one that was last opened by a release without markers.
    pub fn read(store_path: &Path) -> Result<Option<Marker>> {
        let path = Marker::get_path(store_path);
        let parse = || match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Ok(bytes) if bytes.is_empty() => Ok(None),
            result => anyhow::Ok(Some(serde_json::from_slice(&result?)?)),
        };
        parse().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Commits the next generation and then records it. It needs no sync, since an outdated marker only demands less.
    pub fn advance(store_path: &Path, connection: &Connection, marker_file: &File) -> Result<()> {
        let generation = query_pragma::<i32>(connection, GENERATION_PRAGMA)?.saturating_add(1);
        connection.pragma_update(None, GENERATION_PRAGMA, generation)?;
        Marker { generation, database_bytes: store_path.metadata()?.len() }.write(marker_file)
    }

    /// The length is fixed, so that one write replaces the contents, also on a full disk.
    pub fn write(self, marker_file: &File) -> Result<()> {
        Ok(marker_file.write_all_at(format!("{:<79}\n", serde_json::to_string(&self)?).as_bytes(), 0)?)
    }

    /// Makes the marker and the directory entries of the store durable.
    pub fn sync(store_path: &Path) -> io::Result<()> {
        let path = std::path::absolute(Marker::get_path(store_path))?;
        path.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())
    }

    pub fn connect_if_complete(self, store_path: &Path) -> Result<Connection> {
        // SQLite would take an empty file for a new database, and delete its WAL.
        ensure!(store_path.try_exists()?, "the file is missing");
        let length = store_path.metadata()?.len();
        let has_shrunk = length < self.database_bytes;
        ensure!(
            !has_shrunk || (length > 0 && length.is_multiple_of(PAGE_BYTES)),
            "the file is truncated to {length} of {} bytes",
            self.database_bytes
        );
        let connection = connect(store_path)?;
        if has_shrunk {
            // VACUUM also shrinks a database.
            check_integrity(&connection)
                .with_context(|| format!("the file is truncated to {length} of {} bytes", self.database_bytes))?;
        }
        let generation: i32 = query_pragma(&connection, GENERATION_PRAGMA)?;
        ensure!(
            generation >= self.generation,
            "its generation is {generation} and was {}, so its -wal file is lost or it is an older copy",
            self.generation
        );
        Ok(connection)
    }
}

/// Adds the remedies to the `cause` for which a store does not match its marker.
pub(super) fn describe_loss(store_path: &Path, cause: &anyhow::Error) -> anyhow::Error {
    // Another process has the store open, which says nothing about its contents.
    if cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) == Some(rusqlite::ErrorCode::DatabaseBusy) {
        return anyhow!("{cause:#}");
    }
    anyhow!(
        "{cause:#}. Restore a backup with `kuntur restore`, or delete {} to accept the loss",
        Marker::get_path(store_path).display()
    )
}
