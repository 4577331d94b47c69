//! Reading an archive into directories that nothing else writes to. It creates no links, so none can lead out of them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use kuntur_model::transfer::TransferError;
use kuntur_model::{OFlags, Umask};
use tar::{Archive, Entry};

use crate::entry::EntryHeader;
use crate::limits::{ArchiveLimits, HeaderGuard};
use crate::permissions::restrict_mode;
use crate::{ArchiveError, BUFFER_BYTES, Section, describe_io_error, get_chunk};

const MAX_ERROR_BYTES: u64 = 1 << 16;

/// Decides where an archive's entries are created.
pub trait Receiver {
    /// Returns the path to create the entry at, or `None` to drop it.
    fn locate_entry(&mut self, header: &EntryHeader) -> Result<Option<PathBuf>, TransferError>;

    /// Is called for an entry that cannot be created. `Ok` deletes what was written of it, and continues with the next.
    fn handle_entry_error(&mut self, section: Section, transfer_error: TransferError) -> Result<(), ArchiveError>;

    /// Returns true if other users may write to the directory of the last located entry, so its file must be new.
    fn requires_exclusive_creation(&self) -> bool {
        false
    }

    /// Is called for each complete file.
    fn sync_file(&mut self, _: &File) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the number of bytes in the files.
pub fn unpack(stream: &mut dyn Read, receiver: &mut impl Receiver, umask: Umask) -> Result<u64, ArchiveError> {
    let guard = HeaderGuard::default();
    let mut limits = ArchiveLimits::default();
    let mut archive = Archive::new(guard.wrap_reader(stream));
    let mut byte_count = 0u64;
    let mut unpacker = Unpacker { receiver, umask, buffer: Vec::new() };
    let mut entries = archive.entries().map_err(ArchiveError::Stream)?;
    let mut directory_mtimes = Vec::new();
    while let Some(entry) =
        guard.read_bounded(|| entries.next()).map_err(describe_io_error("unpack", "the archive".as_ref()))?
    {
        let mut entry = entry.map_err(ArchiveError::Stream)?;
        let header = EntryHeader::from_entry(&mut entry).map_err(ArchiveError::Stream)?;
        if header.section == Section::End {
            let transfer_error: Option<TransferError> = serde_json::from_reader(entry.take(MAX_ERROR_BYTES))
                .map_err(|error| ArchiveError::Stream(error.into()))?;
            // Creating an entry changes its directory's mtime, so these are set last.
            for (path, mtime) in directory_mtimes {
                _ = File::open(path).and_then(|directory| directory.set_modified(mtime));
            }
            return transfer_error.map_or(Ok(byte_count), |transfer_error| Err(transfer_error.into()));
        }
        limits.count_entry(&header.name).map_err(describe_io_error("unpack", &header.name))?;
        let path = unpacker.extract_entry(&header, &mut entry)?;
        directory_mtimes.extend(path.filter(|_| header.is_directory).zip(header.get_mtime()));
        // Unread data would count against the limit on the next header.
        io::copy(&mut entry, &mut io::sink()).map_err(ArchiveError::Stream)?;
        byte_count = byte_count.saturating_add(entry.size());
    }
    Err(ArchiveError::Stream(io::Error::other("the archive is truncated")))
}

struct Unpacker<'a, R> {
    receiver: &'a mut R,
    umask: Umask,
    buffer: Vec<u8>,
}

impl<R: Receiver> Unpacker<'_, R> {
    /// Returns the entry's path, or `None` if it was skipped.
    fn extract_entry(
        &mut self,
        header: &EntryHeader,
        entry: &mut Entry<impl Read>,
    ) -> Result<Option<PathBuf>, ArchiveError> {
        // Of a directory with an empty name, only the contents are transferred.
        if header.name.is_empty() {
            return Ok(None);
        }
        let path = match self.receiver.locate_entry(header) {
            Ok(Some(path)) => path,
            Ok(None) => return Ok(None),
            Err(transfer_error) => {
                return self.receiver.handle_entry_error(header.section, transfer_error).map(|()| None);
            }
        };
        let result = match header.is_directory {
            true => {
                self.create_directory(header, &path).map_err(|error| describe_io_error("create", &path)(error).into())
            }
            false => self.write_file(header, entry, &path),
        };
        match result {
            Ok(()) => Ok(Some(path)),
            Err(ArchiveError::File(transfer_error)) => {
                self.receiver.handle_entry_error(header.section, transfer_error)?;
                _ = fs::remove_file(path);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn create_directory(&self, header: &EntryHeader, path: &Path) -> io::Result<()> {
        self.create_parents(header, path)?;
        self.umask.create_directories(path, header.get_creation_mode())?;
        // It may exist already, as the parent of an earlier entry.
        restrict_mode(path, header.get_creation_mode())
    }

    fn create_parents(&self, header: &EntryHeader, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), |parent| self.umask.create_directories(parent, header.get_parent_mode()))
    }

    fn write_file(
        &mut self,
        header: &EntryHeader,
        entry: &mut Entry<impl Read>,
        path: &Path,
    ) -> Result<(), ArchiveError> {
        let creation_flag = if self.receiver.requires_exclusive_creation() { OFlags::EXCL } else { OFlags::TRUNC };
        let create_file = || self.umask.create_file(path, OFlags::WRONLY | creation_flag, header.get_creation_mode());
        let file = match create_file() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.create_parents(header, path).and_then(|()| create_file())
            }
            file => file,
        };
        let file = file.map_err(describe_io_error("write", path))?;
        let mut remaining_bytes = entry.size();
        if let Some(length) = header.extension.sparse_length {
            file.set_len(length).map_err(describe_io_error("write", path))?;
            while remaining_bytes > 0 {
                let mut extent_header = [[0; 8]; 2];
                entry.read_exact(extent_header.as_flattened_mut()).map_err(ArchiveError::Stream)?;
                let [offset, length] = extent_header.map(u64::from_be_bytes);
                self.copy_range(entry, &file, offset, length, path)?;
                remaining_bytes -= size_of_val(&extent_header) as u64 + length;
            }
        } else {
            self.copy_range(entry, &file, 0, remaining_bytes, path)?;
        }
        // Some network file systems do not let a user set it, which is no reason to lose the file.
        _ = header.get_mtime().map(|mtime| file.set_modified(mtime));
        Ok(self.receiver.sync_file(&file).map_err(describe_io_error("write", path))?)
    }

    /// Copies the next `length` bytes of `entry` to `offset` in `file`.
    fn copy_range(
        &mut self,
        entry: &mut impl Read,
        file: &File,
        offset: u64,
        length: u64,
        path: &Path,
    ) -> Result<(), ArchiveError> {
        for copied_bytes in (0..length).step_by(BUFFER_BYTES) {
            let chunk = get_chunk(&mut self.buffer, length - copied_bytes);
            entry.read_exact(chunk).map_err(ArchiveError::Stream)?;
            file.write_all_at(chunk, offset.saturating_add(copied_bytes)).map_err(describe_io_error("write", path))?;
        }
        Ok(())
    }
}
