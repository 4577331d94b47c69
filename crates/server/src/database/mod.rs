//! A daemon's SQLite store: durable commits, bounded use of the disk, and detection of a lost file.
//!
//! SQLite's WAL mode normally keeps its index in a memory-mapped `-shm` file, which a network file system does not keep
//! coherent. The `unix-excl` VFS keeps the index on the heap and locks the database for one process, so the store is safe
//! on NFS. Other processes therefore cannot open it, and use [`copy`].

mod copy;
mod files;
mod marker;

use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use copy::copy;
use files::{Damage, StoreFiles};
pub use files::{belongs_to_store, has_existed};
use marker::Marker;
use rusqlite::config::DbConfig;
use rusqlite::types::FromSql;
use rusqlite::{Connection, OpenFlags};

/// A WAL that exceeds this size is checkpointed and truncated to it. Overwriting it syncs faster than appending would.
const WAL_LIMIT_BYTES: u64 = 4 << 20;

/// A store's file was deleted, truncated or replaced. Retrying does not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreLost(String);

/// Dereferences to its connection, for reading.
pub struct Database {
    connection: Connection,
    migrations: &'static [&'static str],
    /// None for a store in memory.
    files: Option<StoreFiles>,
    is_checkpoint_failing: bool,
}

impl Database {
    /// Opens or creates the store at `path`, and brings its schema up to date. Fails if committed data is missing.
    ///
    /// `migrations[n]` takes the schema from version `n` to `n + 1`. A released one is never edited.
    pub fn open(path: &Path, migrations: &'static [&'static str]) -> Result<Database> {
        let attempt = || {
            let mut connection = match Marker::read(path)? {
                Some(marker) => marker.connect_if_complete(path).map_err(|cause| marker::describe_loss(path, &cause)),
                None => files::create_private(path).and_then(|()| connect(path)),
            }?;
            migrate(&mut connection, migrations)?;
            connection.pragma_update(None, "wal_autocheckpoint", 0)?;
            connection.pragma_update(None, "journal_size_limit", WAL_LIMIT_BYTES.cast_signed())?;
            Marker::advance(path, &connection, &Marker::open(path)?)?;
            Marker::sync(path)?;
            let files = Some(StoreFiles::new(path)?);
            anyhow::Ok(Database { connection, migrations, files, is_checkpoint_failing: false })
        };
        attempt().with_context(|| format!("cannot open {}", path.display()))
    }

    /// Creates an in-memory store, for simulations.
    pub fn open_in_memory(migrations: &'static [&'static str]) -> Result<Database> {
        let mut connection = Connection::open_in_memory()?;
        migrate(&mut connection, migrations)?;
        Ok(Database { connection, migrations, files: None, is_checkpoint_failing: false })
    }

    /// Runs `write` in one transaction, which is on disk when this returns.
    pub fn commit<T>(&mut self, write: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.verify_files()?;
        let result = self.run_transaction(write);
        if !self.is_autocommit() {
            self.execute_batch("ROLLBACK")?;
        }
        if let (Err(_), Some(files)) = (&result, &self.files) {
            // The checkpoint may need the space that the failed transaction took.
            _ = files.discard_wal_growth();
        }
        self.verify_files()?;
        // On a full disk, a checkpoint lets later transactions reuse the WAL's space.
        if result.is_err() || self.files.as_ref().is_some_and(|files| files.get_wal_length() > WAL_LIMIT_BYTES) {
            let checkpointed = self.checkpoint_wal();
            if let (Err(error), false) = (&checkpointed, self.is_checkpoint_failing) {
                tracing::warn!("cannot checkpoint the store's write-ahead log: {error:#}");
            }
            self.is_checkpoint_failing = checkpointed.is_err();
        }
        result
    }

    /// Fails with [`StoreLost`] if a file was truncated or replaced. Rewrites a deleted one from its open descriptor.
    pub fn verify_files(&mut self) -> Result<()> {
        match self.files.as_mut().map(StoreFiles::find_damage).transpose()?.flatten() {
            None => Ok(()),
            Some(Damage::Overwritten(description)) => Err(StoreLost(description).into()),
            Some(Damage::Unlinked(description)) => {
                let rewritten = self.rewrite_files();
                *self = rewritten
                    .map_err(|error| StoreLost(format!("{description}, and cannot be rewritten: {error:#}")))?;
                tracing::error!("{description}; the store has been rewritten from the open files, with all its data");
                Ok(())
            }
        }
    }

    fn run_transaction<T>(&self, write: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        // The library's own transactions compile these two statements each time.
        self.prepare_cached("BEGIN")?.execute([])?;
        let value = write(self)?;
        if let Some(files) = &self.files {
            let page_count: u32 = self.prepare_cached("PRAGMA page_count")?.query_row([], |row| row.get(0))?;
            files.check_checkpoint_fits(page_count)?;
        }
        self.prepare_cached("COMMIT")?.execute([])?;
        Ok(value)
    }

    /// Does nothing while [`copy`] holds the marker's lock.
    fn checkpoint_wal(&self) -> Result<()> {
        let Some(files) = &self.files else { return Ok(()) };
        let marker_file = Marker::open(&files.path)?;
        if marker_file.try_lock().is_ok() && run_checkpoint(self, "RESTART")? {
            Marker::advance(&files.path, self, &marker_file)?;
        }
        Ok(())
    }

    fn rewrite_files(&self) -> Result<Database> {
        let files = self.files.as_ref().context("the store is in memory")?;
        files.replace_database(|temporary_path| {
            Ok(self.execute("VACUUM INTO CAST(? AS TEXT)", [temporary_path.as_os_str().as_bytes()]).map(drop)?)
        })?;
        Database::open(&files.path, self.migrations)
    }
}

impl Deref for Database {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Drop for Database {
    /// Moves the WAL into the database file. If that fails, the next open recovers the WAL.
    fn drop(&mut self) {
        if let Some(mut files) = self.files.take()
            && let Ok(None) = files.find_damage()
            && let Ok(marker_file) = Marker::open(&files.path)
            && marker_file.try_lock().is_ok()
        {
            _ = run_checkpoint(self, "TRUNCATE");
        }
    }
}

/// Opens an additional read-only connection to a [`Database`] that this process has open.
pub fn open_reader(path: &Path) -> Result<Connection> {
    let attempt = || {
        let connection = connect(path)?;
        connection.pragma_update(None, "query_only", true)?;
        anyhow::Ok(connection)
    };
    attempt().with_context(|| format!("cannot open {}", path.display()))
}

/// Returns the number of bytes that an unprivileged user can still write on the file system of `path`.
pub fn get_free_bytes(path: &Path) -> Result<u64> {
    let statistics = rustix::fs::statvfs(path).with_context(|| format!("cannot statvfs {}", path.display()))?;
    Ok(statistics.f_bavail.saturating_mul(statistics.f_frsize))
}

/// A read-only connection would take ordinary POSIX locks, which replace the process's exclusive one.
fn connect(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags_and_vfs(path, flags, "unix-excl")?;
    // Closing would otherwise write to a store that was refused or is being copied.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

/// Returns false if a reader kept the checkpoint from completing.
fn run_checkpoint(connection: &Connection, mode: &str) -> Result<bool> {
    let is_busy: bool = connection.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get(0))?;
    Ok(!is_busy)
}

fn check_integrity(connection: &Connection) -> Result<()> {
    let finding: String = query_pragma(connection, "quick_check")?;
    ensure!(finding == "ok", "SQLite's quick_check reports: {}", finding.replace('\n', " "));
    Ok(())
}

fn query_pragma<T: FromSql>(connection: &Connection, name: &str) -> Result<T> {
    Ok(connection.pragma_query_value(None, name, |row| row.get(0))?)
}

fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<()> {
    let version: u32 = query_pragma(connection, "user_version")?;
    let known = migrations.len() as u32;
    ensure!(version <= known, "a newer Kuntur wrote it: its schema is version {version}, and this one knows {known}");
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    // A statement with a parameter in its LIMIT would otherwise be compiled again at each use.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    for step in version..known {
        let transaction = connection.transaction()?;
        transaction.execute_batch(migrations[step as usize])?;
        transaction.pragma_update(None, "user_version", step + 1)?;
        transaction.commit()?;
    }
    Ok(())
}
