//! Copying a store that another process may have open, possibly on another host.
//!
//! Between checkpoints the database file is constant and the WAL only grows, so copies of the two are what a crash would
//! have left. SQLite recovers from them the last transaction that is complete.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};

use super::files::{get_wal_path, remove_if_present};
use super::{Marker, check_integrity, connect, marker, run_checkpoint};

const MAX_ATTEMPTS: usize = 10;
/// The header changes whenever SQLite starts the WAL again.
const WAL_HEADER_BYTES: u64 = 32;

/// Writes the store at `source` as it is at one moment to `destination`. Does nothing if there has never been a store.
pub fn copy(source: &Path, destination: &Path) -> Result<()> {
    copy_and_check(source, destination).with_context(|| format!("cannot copy {}", source.display()))
}

fn copy_and_check(source: &Path, destination: &Path) -> Result<()> {
    let checkpoint_lock = ignore_not_found(File::open(Marker::get_path(source)))?;
    checkpoint_lock.iter().try_for_each(File::lock_shared)?;
    let marker = Marker::read(source)?;
    if source.try_exists()? {
        copy_files(source, destination)?;
    } else if marker.is_none() {
        return Ok(());
    }
    drop(checkpoint_lock);

    let connection = match marker {
        Some(marker) => marker.connect_if_complete(destination).map_err(|cause| marker::describe_loss(source, &cause)),
        None => connect(destination),
    }?;
    check_integrity(&connection)?;
    run_checkpoint(&connection, "TRUNCATE")?;
    drop(connection);
    remove_if_present(&get_wal_path(destination)?)?;
    File::open(destination)?.sync_all()?;
    if let Some(marker) = marker {
        marker.write(&Marker::open(destination)?)?;
        Marker::sync(destination)?;
    }
    Ok(())
}

/// The lock does not stop a daemon from writing its WAL's header, nor one without markers from checkpointing.
fn copy_files(source: &Path, destination: &Path) -> Result<()> {
    for _ in 0..MAX_ATTEMPTS {
        let fingerprint = read_fingerprint(source)?;
        fs::copy(source, destination)?;
        let destination_wal = get_wal_path(destination)?;
        remove_if_present(&destination_wal)?;
        ignore_not_found(fs::copy(get_wal_path(source)?, destination_wal))?;
        if read_fingerprint(source)? == fingerprint {
            return Ok(());
        }
    }
    bail!("it was checkpointed during each of {MAX_ATTEMPTS} attempts; stop or restart its daemon, and try again")
}

/// The database's modification time and the WAL's header.
fn read_fingerprint(store_path: &Path) -> io::Result<(SystemTime, Vec<u8>)> {
    let mut wal_header = Vec::new();
    if let Some(wal) = ignore_not_found(File::open(get_wal_path(store_path)?))? {
        wal.take(WAL_HEADER_BYTES).read_to_end(&mut wal_header)?;
    }
    // Opening a file makes an NFS client revalidate its attributes.
    Ok((File::open(store_path)?.metadata()?.modified()?, wal_header))
}

fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
