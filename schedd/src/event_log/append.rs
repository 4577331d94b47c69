//! Blocking operations on an event log: appending records atomically and exactly once, and syncing them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use jiff::tz::TimeZone;
use kuntur_model::event_log::{Header, list_xml_jobs};
use kuntur_model::{JobId, OFlags, Umask, open_user_file};

use super::Record;
use super::pool_files::is_pool_owner;

/// The maximum number of bytes from other writers that a recovery search skips. A log's owner can make it any size.
const MAX_FOREIGN_BYTES: u64 = 16 << 20;

/// The records that one commit adds to one log.
#[derive(Clone, Debug, PartialEq)]
pub struct Append {
    /// The user whose privileges the write uses.
    pub owner: String,
    pub log: PathBuf,
    /// Applies if the write creates the log. It is not stored, so after a restart it is [`Umask::PRIVATE`].
    pub umask: Umask,
    /// A lower bound of the offset of `text` in the log, for the search after a crash. It is 0 if none is known.
    pub offset: u64,
    pub text: Vec<u8>,
}

/// A log file after a write.
#[derive(Clone, Copy, Debug)]
pub struct WriteOutcome {
    pub end_offset: u64,
    /// The write may have created the file, so its directory needs a sync too.
    pub may_be_new: bool,
    /// Devices and named pipes cannot be synced.
    pub is_regular_file: bool,
}

impl Append {
    /// Returns one `Append` for each distinct log and owner in `records`.
    pub fn from_records(records: &[Record], zone: &TimeZone) -> Vec<Append> {
        let mut texts = BTreeMap::new();
        for record in records {
            let (_, text) =
                texts.entry((record.log.as_os_str(), &*record.owner)).or_insert((record.umask, String::new()));
            record.write(text, zone).expect("writing to a String cannot fail");
        }
        texts
            .into_iter()
            .map(|((log, owner), (umask, text))| Append {
                owner: owner.into(),
                log: log.into(),
                umask,
                offset: 0,
                text: text.into(),
            })
            .collect()
    }

    /// Returns the job id of each record, if the log is a user's.
    pub fn list_jobs(&self) -> Vec<JobId> {
        if is_pool_owner(&self.owner) {
            return Vec::new();
        }
        let text = String::from_utf8_lossy(&self.text);
        text.lines().filter_map(Header::parse).map(|header| header.job).chain(list_xml_jobs(&text)).collect()
    }
}

/// Appends all of `text` to `log`, or none of it.
pub fn append_text(log: &Path, umask: Umask, text: &[u8]) -> io::Result<WriteOutcome> {
    let mut file = umask.open_file(log, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?;
    let metadata = file.metadata()?;
    // NFS reports a failed write when a descriptor is closed.
    let written = file.write_all(text).and_then(|()| Ok(nix::unistd::close(file.try_clone()?)?));
    // A full disk can cause a partial write.
    written.inspect_err(|_| drop(file.set_len(metadata.len())))?;
    Ok(WriteOutcome {
        end_offset: metadata.len() + text.len() as u64,
        may_be_new: metadata.len() == 0,
        is_regular_file: metadata.is_file(),
    })
}

/// Makes `log` durable. A log that its owner has deleted needs no sync.
pub(super) fn sync_log(log: &Path, with_directory: bool) -> io::Result<()> {
    let sync = || {
        open_user_file(log, OFlags::WRONLY | OFlags::APPEND)?.sync_data()?;
        match log.parent().filter(|_| with_directory) {
            Some(directory) => open_user_file(directory, OFlags::RDONLY | OFlags::DIRECTORY)?.sync_all(),
            None => Ok(()),
        }
    };
    // A directory may be writable and not readable, and some file systems cannot sync one.
    sync().or_else(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::InvalidInput => Ok(()),
        _ => Err(error),
    })
}

/// Returns how many leading bytes of the concatenated texts of `appends` reached `log` before a crash.
pub(super) fn count_written_bytes(log: &Path, appends: &[&Append]) -> usize {
    let Some(first) = appends.first() else { return 0 };
    let window_bytes = appends.iter().map(|append| append.text.len() as u64).sum::<u64>() + MAX_FOREIGN_BYTES;
    let window = open_user_file(log, OFlags::RDONLY).and_then(|file| read_window(file, first.offset, window_bytes));
    let window = window.unwrap_or_default();
    let mut written_bytes = 0;
    let mut remainder = window.as_slice();
    for Append { text, .. } in appends {
        let Some(index) = memchr::memmem::find(remainder, text) else {
            let mut suffixes = (remainder.len().saturating_sub(text.len())..).map(|index| &remainder[index..]);
            return written_bytes + suffixes.find(|suffix| text.starts_with(suffix)).map_or(0, <[u8]>::len);
        };
        remainder = &remainder[index + text.len()..];
        written_bytes += text.len();
    }
    written_bytes
}

/// Reads up to `max_bytes` from `offset` or, if that is 0 and so unknown, from the end of the file.
fn read_window(mut file: File, offset: u64, max_bytes: u64) -> io::Result<Vec<u8>> {
    let length = file.metadata()?.len();
    let mut window = Vec::new();
    let start = if offset == 0 { length.saturating_sub(max_bytes) } else { offset };
    file.seek(SeekFrom::Start(start))?;
    file.take(length.saturating_sub(start).min(max_bytes)).read_to_end(&mut window)?;
    Ok(window)
}
