//! The files that the schedd writes for the administrator: `EVENT_LOG`, and the ads in `PER_JOB_HISTORY_DIR`.
//!
//! They are stored and retried as appends, like users' logs, under two owners that are not valid user names.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use kuntur_classad::{Ad, Format};
use kuntur_config::Config;
use kuntur_model::event_log::{Event, LogFormat};
use kuntur_model::{JobId, OFlags, Umask};

use super::{Append, Record, WriteOutcome, append_text};

pub(super) const EVENT_LOG_OWNER: &str = "/EVENT_LOG";
pub(super) const HISTORY_OWNER: &str = "/PER_JOB_HISTORY_DIR";
/// Monitoring and accounting programs read these files under their own accounts.
const UMASK: Umask = Umask::new(0o022);

/// A relative path is relative to `KUNTUR_DIR`.
#[derive(Clone, Default)]
pub(crate) struct PoolFiles {
    pub event_log: Option<(PathBuf, LogFormat)>,
    pub history_directory: Option<PathBuf>,
    pub rotation: Rotation,
}

/// The event log is not rotated if either field is zero.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rotation {
    max_bytes: u64,
    max_file_count: u64,
}

impl PoolFiles {
    pub fn new(config: &Config) -> Result<PoolFiles> {
        let format = if config.get_required("EVENT_LOG_USE_XML")? { LogFormat::Xml } else { LogFormat::Text };
        let max_bytes = match config.get_integer("EVENT_LOG_MAX_SIZE")? {
            Some(max_bytes @ 0..) => max_bytes,
            _ => config.get_required("MAX_EVENT_LOG")?,
        };
        Ok(PoolFiles {
            event_log: config.get_text("EVENT_LOG").map(|path| (path.into(), format)),
            history_directory: config.get_text("PER_JOB_HISTORY_DIR").map(PathBuf::from),
            rotation: Rotation {
                max_bytes: max_bytes.try_into()?,
                max_file_count: config.get_required::<i64>("EVENT_LOG_MAX_ROTATIONS")?.try_into()?,
            },
        })
    }
}

impl Record {
    pub(crate) fn for_pool_log(log: &Path, format: LogFormat, job: JobId, time: i64, event: Event) -> Record {
        Record { owner: EVENT_LOG_OWNER.into(), log: log.into(), umask: UMASK, format, job, time, event }
    }
}

impl Append {
    /// Returns the write of a job's final `ad` to its file in `directory`.
    pub(crate) fn from_history_ad(directory: &Path, id: JobId, ad: &Ad) -> Append {
        let log = directory.join(format!("history.{id}"));
        Append { owner: HISTORY_OWNER.into(), log, umask: UMASK, offset: 0, text: Format::Long.text(ad).into() }
    }
}

/// Returns whether the appends of `owner` are written with the schedd's own privileges.
pub(super) fn is_pool_owner(owner: &str) -> bool {
    owner == EVENT_LOG_OWNER || owner == HISTORY_OWNER
}

/// Appends `text` to the event log, after a rotation if it would exceed its size limit.
pub(super) fn append_to_event_log(log: &Path, text: &[u8], rotation: Rotation) -> io::Result<WriteOutcome> {
    let size = fs::metadata(log).ok().filter(fs::Metadata::is_file).map_or(0, |metadata| metadata.len());
    let Rotation { max_bytes, max_file_count } = rotation;
    if size == 0 {
        create_parent_directory(log)?;
    } else if max_bytes > 0 && max_file_count > 0 && !text.is_empty() && size + text.len() as u64 > max_bytes {
        rotate_files(log, max_file_count)?;
    }
    append_text(log, UMASK, text)
}

/// Renames `log` to `log.old` if `max_file_count` is 1. Otherwise it becomes `log.1`, which becomes `log.2` and so on.
fn rotate_files(log: &Path, max_file_count: u64) -> io::Result<()> {
    // The pending sync of its last records will open the new file.
    super::append::sync_log(log, false)?;
    let get_path = |number: u64| log.with_added_extension(number.to_string());
    for number in (1..max_file_count).rev() {
        match fs::rename(get_path(number), get_path(number + 1)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => result?,
        }
    }
    fs::rename(log, if max_file_count == 1 { log.with_added_extension("old") } else { get_path(1) })
}

/// Creates `path` by a rename, so that a program that polls its directory never reads a partial ad.
pub(super) fn write_history_file(path: &Path, text: &[u8]) -> io::Result<WriteOutcome> {
    create_parent_directory(path)?;
    let temporary_path = path.with_file_name(format!(".{}.tmp", path.file_name().unwrap_or_default().display()));
    // The directory is often writable by the account that collects the files, so no existing entry is opened.
    _ = fs::remove_file(&temporary_path);
    let flags = OFlags::WRONLY | OFlags::EXCL;
    UMASK.create_file(&temporary_path, flags, 0o666)?.write_all(text)?;
    fs::rename(temporary_path, path)?;
    Ok(WriteOutcome { end_offset: 0, may_be_new: true, is_regular_file: true })
}

fn create_parent_directory(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| UMASK.create_directories(parent, 0o777))
}
