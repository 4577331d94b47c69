//! Writing an archive.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use kuntur_model::file_lists::MAX_ENTRIES;
use kuntur_model::sparse::find_extents;
use kuntur_model::transfer::TransferError;
use tar::{Builder, Header};

use crate::entry::EntryHeader;
use crate::limits::ArchiveLimits;
use crate::{BUFFER_BYTES, STAGING_PREFIX, Section, describe_io_error, get_chunk, is_machine_fault};

const BLOCK_BYTES: u64 = 512;
const EXTENT_HEADER_BYTES: u64 = 16;

/// A file's device and inode.
type FileId = (u64, u64);

/// Writes an archive. Its methods fail only if the stream does. File errors are recorded in `first_omission` and
/// `fatal_error`.
pub struct Packer<'a> {
    archive: Builder<&'a mut dyn Write>,
    /// Opens a source file. It must not block on a named pipe.
    open: &'a dyn Fn(&Path) -> io::Result<File>,
    /// The source of each name so far, to detect name collisions.
    packed: HashMap<PathBuf, FileId>,
    /// The directories that are being packed, to detect symlink cycles.
    ancestors: Vec<FileId>,
    limits: ArchiveLimits,
    buffer: Vec<u8>,
    /// Whether a dangling or cyclic symlink inside a directory is skipped without an error.
    pub skips_broken_links: bool,
    /// The value of [`crate::entry::Extension::denied_bits`] for the next entries.
    pub denied_bits: u32,
    /// The error of the first file that was omitted.
    pub first_omission: Option<TransferError>,
    /// The first error that invalidates the whole archive: an incomplete file, or a fault of this machine.
    pub fatal_error: Option<TransferError>,
    pub byte_count: u64,
}

impl<'a> Packer<'a> {
    pub fn new(output: &'a mut dyn Write, open: &'a dyn Fn(&Path) -> io::Result<File>) -> Packer<'a> {
        Packer {
            archive: Builder::new(output),
            open,
            packed: HashMap::new(),
            ancestors: Vec::new(),
            limits: ArchiveLimits::default(),
            buffer: Vec::new(),
            skips_broken_links: false,
            denied_bits: 0,
            first_omission: None,
            fatal_error: None,
            byte_count: 0,
        }
    }

    /// Adds the file or directory tree `source` as `name`.
    pub fn add(&mut self, section: Section, source: &Path, name: &Path) -> io::Result<()> {
        if self.limits.is_exceeded() || self.fatal_error.is_some() {
            return Ok(());
        }
        match self.limits.count_entry(name).and_then(|()| self.open_source(section, source, name)) {
            Ok(Some((file, metadata))) => {
                let header = EntryHeader::new(section, name, &metadata, self.denied_bits);
                match metadata.is_dir() {
                    true => self.add_directory(&header, source, file, &metadata),
                    false => self.add_file(header, source, &file, &metadata),
                }
            }
            Ok(None) => Ok(()),
            Err(error) => {
                self.record_omission(describe_io_error("send", source)(error));
                Ok(())
            }
        }
    }

    /// Writes the end entry. If there is a `transfer_error`, the receiver discards the whole archive.
    pub fn finish(mut self, transfer_error: Option<&TransferError>) -> io::Result<()> {
        let text = serde_json::to_vec(&transfer_error)?;
        let mut header = Header::new_gnu();
        header.set_mode(0);
        header.set_size(text.len() as u64);
        self.archive.append_data(&mut header, Section::End.name(), &*text)?;
        self.archive.into_inner()?.flush()
    }

    fn record_omission(&mut self, transfer_error: TransferError) {
        if is_machine_fault(&transfer_error) { &mut self.fatal_error } else { &mut self.first_omission }
            .get_or_insert(transfer_error);
    }

    /// Returns `None` for a file that is in the archive already, and for a symlink that is skipped.
    fn open_source(&mut self, section: Section, source: &Path, name: &Path) -> io::Result<Option<(File, Metadata)>> {
        let skips_broken_link = self.skips_broken_links && !self.ancestors.is_empty();
        let file = match (self.open)(source) {
            Err(error) if skips_broken_link && error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let metadata = file.metadata()?;
        let file_id = (metadata.dev(), metadata.ino());
        let reason = match metadata.file_type() {
            file_type if file_type.is_dir() && !self.ancestors.contains(&file_id) => {
                return Ok(Some((file, metadata)));
            }
            file_type if file_type.is_dir() && skips_broken_link => return Ok(None),
            file_type if file_type.is_dir() => "it is a symlink to a directory that contains it",
            file_type if !file_type.is_file() => "it is neither a regular file nor a directory",
            _ if name.is_empty() => "it is not a directory",
            _ => match self.packed.insert(Path::new(section.name()).join(name), file_id) {
                None => return Ok(Some((file, metadata))),
                Some(earlier) if earlier == file_id => return Ok(None),
                Some(_) => "another file would arrive under the same name; try preserve_relative_paths = true",
            },
        };
        Err(io::Error::other(reason))
    }

    fn add_directory(
        &mut self,
        header: &EntryHeader,
        source: &Path,
        file: File,
        metadata: &Metadata,
    ) -> io::Result<()> {
        header.write_to(&mut self.archive, 0)?;
        let list_members = || {
            let entries = Dir::from_std_file(file).entries()?.take(MAX_ENTRIES);
            entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()
        };
        let members = list_members().unwrap_or_else(|error| {
            self.record_omission(describe_io_error("list", source)(error));
            Vec::new()
        });
        self.ancestors.push((metadata.dev(), metadata.ino()));
        for member in members.iter().filter(|member| !member.as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes()))
        {
            self.add(header.section, &source.join(member), &header.name.join(member))?;
        }
        self.ancestors.pop();
        Ok(())
    }

    fn add_file(&mut self, mut header: EntryHeader, source: &Path, file: &File, metadata: &Metadata) -> io::Result<()> {
        let data_length = match find_extents(file, metadata) {
            Ok(None) => {
                header.write_to(&mut self.archive, metadata.len())?;
                self.write_range(source, file, 0..metadata.len())?;
                metadata.len()
            }
            Ok(Some(extents)) => {
                let data_length = extents.iter().map(|extent| EXTENT_HEADER_BYTES + extent.end - extent.start).sum();
                header.extension.sparse_length = Some(metadata.len());
                header.write_to(&mut self.archive, data_length)?;
                for extent in extents {
                    let extent_header = [extent.start, extent.end - extent.start].map(u64::to_be_bytes);
                    self.archive.get_mut().write_all(extent_header.as_flattened())?;
                    self.write_range(source, file, extent)?;
                }
                data_length
            }
            Err(error) => {
                self.record_omission(describe_io_error("read", source)(error));
                0
            }
        };
        self.byte_count += data_length;
        let padding_length = data_length.next_multiple_of(BLOCK_BYTES) - data_length;
        self.archive.get_mut().write_all(&[0; BLOCK_BYTES as usize][..padding_length as usize])
    }

    /// Writes zeros after a read error, because the entry must have the size that its header states.
    fn write_range(&mut self, source: &Path, file: &File, range: Range<u64>) -> io::Result<()> {
        for offset in range.clone().step_by(BUFFER_BYTES) {
            let chunk = get_chunk(&mut self.buffer, range.end - offset);
            if self.fatal_error.is_none() {
                self.fatal_error = file.read_exact_at(chunk, offset).err().map(describe_io_error("read", source));
            }
            if self.fatal_error.is_some() {
                chunk.fill(0);
            }
            self.archive.get_mut().write_all(chunk)?;
        }
        Ok(())
    }
}
