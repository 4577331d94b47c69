//! The startd's side of file transfer: a scratch directory that no path or symlink can escape.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use cap_std::fs::MetadataExt as _;
use kuntur_model::transfer::{ByteRange, Stream, StreamChunk, TransferError};
use kuntur_model::{Umask, redact_url};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};

use crate::entry::EntryHeader;
use crate::manifest::{get_stream_file_name, normalize_relative_path};
use crate::pack::Packer;
use crate::permissions::{add_execute_bits, get_denied_bits};
use crate::scratch_directory::ScratchDirectory;
use crate::unpack::{Receiver, unpack};
use crate::{ArchiveError, Manifest, Section, describe_io_error, is_machine_fault};

/// The coarsest timestamp resolution of any file system.
const MAX_CLOCK_TICK: Duration = Duration::from_secs(2);

pub struct Sandbox {
    pub manifest: Manifest,
    path: PathBuf,
    directory: ScratchDirectory,
    /// The top-level file names that are never outputs.
    reserved: Vec<&'static str>,
    saved: HashSet<OsString>,
    inputs: HashMap<OsString, FileFingerprint>,
}

/// A file's inode, size, and mtime in seconds and nanoseconds.
type FileFingerprint = (u64, u64, i64, i64);

fn get_fingerprint(file: &Metadata) -> FileFingerprint {
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

/// Which files are sent in addition to stdout and stderr.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputSelection {
    StreamsOnly,
    Results,
    /// The outputs that exist so far, which are saved for the next run.
    Checkpoint,
}

#[derive(Clone)]
pub struct SendSummary {
    pub byte_count: u64,
    /// The error of the first output that could not be sent. The other outputs were sent.
    pub first_omission: Option<TransferError>,
}

impl Sandbox {
    /// `path` is an empty directory. The `reserved` names in it are never sent as outputs.
    pub fn new(manifest: Manifest, path: &Path, reserved: &[&'static str]) -> io::Result<Sandbox> {
        let directory = ScratchDirectory::open(path)?;
        let reserved = [reserved, &[Stream::Out, Stream::Err].map(get_stream_file_name)].concat();
        let (saved, inputs) = Default::default();
        Ok(Sandbox { manifest, path: path.to_owned(), directory, reserved, saved, inputs })
    }

    /// Registers another absolute `path` of the scratch directory, such as its mount point in a container.
    pub fn add_alias(&mut self, path: &Path) {
        self.directory.aliases.push(path.to_owned());
    }

    /// Unpacks the inputs, and returns their size in bytes. It may be retried until the job starts.
    pub fn receive_inputs(&mut self, archive: &mut dyn Read) -> Result<u64, ArchiveError> {
        // Inputs keep their exact modes, whatever the startd's umask is.
        let byte_count = unpack(archive, self, Umask::new(0))?;
        if let Some(program) = self.manifest.executable.as_ref().map(|item| self.path.join(&item.name)) {
            let permissions = program.metadata().map(|file| Permissions::from_mode(add_execute_bits(file.mode())));
            let result = permissions.and_then(|permissions| fs::set_permissions(&program, permissions));
            result.map_err(describe_io_error("run", &program)).map_err(ArchiveError::from_worker_error)?;
        }
        Ok(byte_count)
    }

    /// Creates the empty file that the input at `url` is to be written to. Returns `None` if a saved file replaces that input.
    pub fn create_url_file(&self, url: &str) -> Result<Option<File>, ArchiveError> {
        let redacted_url = redact_url(url);
        let location = redacted_url.split(['?', '#']).next().unwrap_or_default();
        let name = location.splitn(4, '/').nth(3).and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let file = match self.path.join(name) {
            _ if !name.is_empty() && self.saved.contains(OsStr::new(name)) => Ok(None),
            path if path.exists() => Err(io::Error::other("it does not end in a file name of its own")),
            path => File::create_new(path).map(Some),
        };
        file.map_err(describe_io_error("fetch", Path::new(&redacted_url))).map_err(ArchiveError::from_worker_error)
    }

    /// Records the current files as inputs, which are sent back only if the job modifies them.
    pub fn snapshot_inputs(&mut self) -> Result<(), ArchiveError> {
        self.record_inputs().map_err(describe_io_error("list", &self.path)).map_err(ArchiveError::from_worker_error)
    }

    /// Writes the archive of the outputs in `selection`.
    pub fn send_outputs(
        &self,
        selection: OutputSelection,
        output: &mut dyn Write,
    ) -> Result<SendSummary, ArchiveError> {
        let open = |path: &Path| self.directory.open_file(path);
        let mut packer = Packer::new(output, &open);
        packer.skips_broken_links = true;
        let section = if selection == OutputSelection::Checkpoint { Section::Saved } else { Section::Files };
        for (source, name) in self.list_outputs(selection).map_err(ArchiveError::from_worker_error)? {
            packer.denied_bits = self.get_parent_restrictions(&source, &name).map_err(ArchiveError::Machine)?;
            packer.add(section, &source, &name).map_err(ArchiveError::Stream)?;
        }
        packer.denied_bits = 0;
        for name in self.manifest.list_streams(false).map(get_stream_file_name).map(Path::new) {
            if self.is_file(name).map_err(ArchiveError::Machine)? {
                packer.add(Section::Streams, name, name).map_err(ArchiveError::Stream)?;
            }
        }
        let summary = SendSummary { byte_count: packer.byte_count, first_omission: packer.first_omission.take() };
        let fatal_error = packer.fatal_error.take();
        packer.finish(fatal_error.as_ref()).map_err(ArchiveError::Stream)?;
        fatal_error.map_or(Ok(summary), |transfer_error| Err(ArchiveError::from_worker_error(transfer_error)))
    }

    /// Returns `range` of what the job has written to `stream`, or `None` if the stream is not in the scratch
    /// directory.
    pub fn read_stream(&self, stream: Stream, range: ByteRange) -> io::Result<Option<StreamChunk>> {
        let Some(name) = self.manifest.get_scratch_file_name(stream).map(Path::new) else { return Ok(None) };
        match self.is_file(name).map_err(|transfer_error| io::Error::from_raw_os_error(transfer_error.errno as i32))? {
            true => range.read(&self.directory.open_file(name)?).map(Some),
            false => Ok(Some(StreamChunk::default())),
        }
    }

    fn record_inputs(&mut self) -> io::Result<()> {
        let mut newest_mtime = SystemTime::UNIX_EPOCH;
        for entry in fs::read_dir(&self.path)? {
            let (name, metadata) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
            if metadata.is_file() && !self.saved.contains(&name) {
                if metadata.modified()? <= SystemTime::now() {
                    newest_mtime = newest_mtime.max(metadata.modified()?);
                }
                self.inputs.insert(name, get_fingerprint(&metadata));
            }
        }
        self.wait_for_clock_tick(newest_mtime)
    }

    /// Waits until the file system's clock has passed `mtime`, so that any write to an input changes its
    /// [`FileFingerprint`].
    fn wait_for_clock_tick(&self, mtime: SystemTime) -> io::Result<()> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let deadline = Instant::now() + MAX_CLOCK_TICK;
        while self.path.metadata()?.modified()? <= mtime && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            utimensat(CWD, &self.path, &Timestamps { last_access: now, last_modification: now }, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Returns each output's path in the scratch directory and its name in the archive.
    fn list_outputs(&self, selection: OutputSelection) -> Result<Vec<(PathBuf, PathBuf)>, TransferError> {
        let keep_name = |name: PathBuf| (name.clone(), name);
        let declared = match &self.manifest.outputs {
            _ if selection == OutputSelection::StreamsOnly => return Ok(Vec::new()),
            None => return Ok(self.detect_outputs()?.into_iter().map(keep_name).collect()),
            Some(declared) => declared,
        };
        let mut outputs = Vec::new();
        for item in declared {
            match normalize_relative_path(&item.source) {
                Some(relative_path) if relative_path.is_empty() => {
                    outputs.extend(self.list_top_level()?.into_iter().map(keep_name))
                }
                Some(path) if selection == OutputSelection::Checkpoint => outputs.push(keep_name(path)),
                _ => outputs.push((item.source.clone(), item.name.clone())),
            }
        }
        Ok(outputs)
    }

    fn list_top_level(&self) -> Result<Vec<PathBuf>, TransferError> {
        let mut names = self.directory.list_names().map_err(describe_io_error("list", &self.path))?;
        names.retain(|name| !self.reserved.iter().any(|reserved| name.as_os_str() == OsStr::new(reserved)));
        Ok(names)
    }

    /// Returns the top-level files that are new or modified.
    fn detect_outputs(&self) -> Result<Vec<PathBuf>, TransferError> {
        let mut outputs = Vec::new();
        for name in self.list_top_level()? {
            let is_unchanged = |input| {
                self.path.join(&name).symlink_metadata().is_ok_and(|metadata| get_fingerprint(&metadata) == input)
            };
            if self.is_file(&name)? && !self.inputs.get(name.as_os_str()).copied().is_some_and(is_unchanged) {
                outputs.push(name);
            }
        }
        Ok(outputs)
    }

    /// Returns the mode bits that are denied by the directories that contain `source` and are not transferred with it.
    fn get_parent_restrictions(&self, source: &Path, name: &Path) -> Result<u32, TransferError> {
        // With an empty `name`, `source` is such a directory itself.
        let parents = source.ancestors().skip(usize::from(!name.is_empty()));
        parents.filter(|parent| parent.file_name().is_some()).try_fold(0, |denied_bits, parent| {
            Ok(denied_bits | self.get_metadata(parent)?.map_or(0, |metadata| get_denied_bits(metadata.mode())))
        })
    }

    fn is_file(&self, name: &Path) -> Result<bool, TransferError> {
        Ok(self.get_metadata(name)?.is_some_and(|metadata| metadata.is_file()))
    }

    /// Returns `None` if `path` is missing or resolves outside the scratch directory. Fails only on a machine fault.
    fn get_metadata(&self, path: &Path) -> Result<Option<cap_std::fs::Metadata>, TransferError> {
        match self.directory.get_metadata(path).map_err(describe_io_error("stat", path)) {
            Err(transfer_error) if is_machine_fault(&transfer_error) => Err(transfer_error),
            metadata => Ok(metadata.ok()),
        }
    }
}

impl Receiver for Sandbox {
    fn locate_entry(&mut self, header: &EntryHeader) -> Result<Option<PathBuf>, TransferError> {
        let path = self.path.join(&header.name);
        if header.section == Section::Saved {
            self.saved.insert(header.name.clone().into());
            // A saved file replaces the input of the same name, and must not inherit its mode.
            _ = fs::remove_file(&path);
        }
        Ok(Some(path))
    }

    fn handle_entry_error(&mut self, _: Section, transfer_error: TransferError) -> Result<(), ArchiveError> {
        Err(ArchiveError::from_worker_error(transfer_error))
    }
}
