//! The header of an archive entry.

use std::fs::Metadata;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tar::{Builder, Entry, EntryType, Header};

use crate::Section;
use crate::manifest::normalize_relative_path;

/// The pax record that holds an entry's [`Extension`] as JSON.
const EXTENSION_KEY: &str = "KUNTUR.metadata";
/// The type flag of a sparse file. Its data is a sequence of extents, each after its offset and length as big-endian `u64`s.
const SPARSE_TYPE_FLAG: u8 = b'H';

pub struct EntryHeader {
    pub section: Section,
    /// The path relative to `section`.
    pub name: PathBuf,
    pub is_directory: bool,
    pub mode: u32,
    pub extension: Extension,
}

/// The metadata for which a tar header has no field.
#[derive(Default, Serialize, Deserialize)]
pub struct Extension {
    /// Seconds and nanoseconds since the Unix epoch.
    mtime: Option<(i64, u32)>,
    /// The mode bits of the classes that cannot traverse a parent directory that is not itself in the archive.
    pub denied_bits: u32,
    /// The length of a sparse file, including its holes.
    pub sparse_length: Option<u64>,
}

impl EntryHeader {
    pub fn new(section: Section, name: &Path, metadata: &Metadata, denied_bits: u32) -> EntryHeader {
        let mtime = Some((metadata.mtime(), metadata.mtime_nsec() as u32));
        let extension = Extension { mtime, denied_bits, sparse_length: None };
        EntryHeader {
            section,
            name: name.to_owned(),
            is_directory: metadata.is_dir(),
            mode: metadata.mode(),
            extension,
        }
    }

    /// Fails unless `entry` is a file or directory inside one of the archive's sections.
    pub fn from_entry(entry: &mut Entry<impl Read>) -> io::Result<EntryHeader> {
        let path = entry.path()?.into_owned();
        let entry_type = entry.header().entry_type();
        let is_file = entry_type == EntryType::Regular || entry_type.as_byte() == SPARSE_TYPE_FLAG;
        let is_valid = |(section, name): &(Section, PathBuf)| {
            entry_type.is_dir() || (is_file && (*section == Section::End || name.file_name().is_some()))
        };
        let split_path =
            |section: Section| Some((section, normalize_relative_path(path.strip_prefix(section.name()).ok()?)?));
        let Some((section, name)) = Section::ALL.into_iter().find_map(split_path).filter(is_valid) else {
            return Err(io::Error::other(format!("{path:?} is not a file or directory within the sandbox")));
        };
        let mut records = entry.pax_extensions()?.into_iter().flatten().map_while(Result::ok);
        let record = records.find(|record| record.key() == Ok(EXTENSION_KEY));
        let extension = record.map(|record| serde_json::from_slice(record.value_bytes())).transpose()?;
        let mode = entry.header().mode().unwrap_or(0);
        let extension = extension.unwrap_or_default();
        Ok(EntryHeader { section, name, is_directory: entry_type.is_dir(), mode, extension })
    }

    /// Writes only the header. The caller then writes `data_length` bytes, and pads them to a whole block.
    pub fn write_to(&self, archive: &mut Builder<impl Write>, data_length: u64) -> io::Result<()> {
        archive.append_pax_extensions([(EXTENSION_KEY, &*serde_json::to_vec(&self.extension)?)])?;
        let mut header = Header::new_gnu();
        header.set_entry_type(match self.extension.sparse_length {
            Some(_) => EntryType::new(SPARSE_TYPE_FLAG),
            None if self.is_directory => EntryType::Directory,
            None => EntryType::Regular,
        });
        header.set_mode(self.mode);
        header.set_size(data_length);
        archive.append_data(&mut header, Path::new(self.section.name()).join(&self.name), io::empty())
    }

    /// The mode to create the entry with. Its owner can always read and replace it.
    pub fn get_creation_mode(&self) -> u32 {
        self.mode & self.get_parent_mode() | if self.is_directory { 0o700 } else { 0o600 }
    }

    /// The mode to create the entry's missing parent directories with.
    pub fn get_parent_mode(&self) -> u32 {
        0o777 & !(self.extension.denied_bits & 0o077)
    }

    pub fn get_mtime(&self) -> Option<SystemTime> {
        let (seconds, nanoseconds) = self.extension.mtime?;
        let epoch = SystemTime::UNIX_EPOCH;
        let offset = Duration::from_secs(seconds.unsigned_abs());
        let time = if seconds < 0 { epoch.checked_sub(offset) } else { epoch.checked_add(offset) };
        time?.checked_add(Duration::from_nanos(nanoseconds.into()))
    }
}
