//! Writing an upload into its staging directories.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use kuntur_model::transfer::{Stream, TransferError, UploadOutputs};

use crate::entry::EntryHeader;
use crate::manifest::get_stream_file_name;
use crate::unpack::{Receiver, unpack};
use crate::{ArchiveError, OutputStaging, Section, describe_io_error, mark_full_spool_transient};

/// From this many entries on, one `syncfs` is quicker than an `fsync` for each file.
const SYNCFS_THRESHOLD: usize = 32;

pub struct StagedArchive {
    /// The first output that could not be staged.
    pub first_error: Option<TransferError>,
    /// Whether a staging directory was created.
    pub has_directories: bool,
    /// The staged path and the destination of each stream that is not in a staging directory.
    pub streams: Vec<(PathBuf, PathBuf)>,
}

/// Stages and syncs the outputs. If they are `moved_immediately`, streams are staged directly in their destination
/// directories, and an empty file is not synced, because the sync of its directory follows.
pub fn stage_archive(
    staging: &OutputStaging,
    upload: UploadOutputs,
    archive: &mut dyn Read,
    moved_immediately: bool,
) -> Result<StagedArchive, ArchiveError> {
    let mut stager = Stager {
        staging,
        upload,
        directories: BTreeSet::new(),
        used_paths: staging.remaps.in_use.clone(),
        entry_count: 0,
        first_error: None,
        is_saved_section_incomplete: false,
        moved_immediately,
        streams: Vec::new(),
        current_stream: None,
    };
    unpack(archive, &mut stager, staging.umask)?;
    // The previous run's saved files are a better starting point than part of this run's.
    if stager.is_saved_section_incomplete {
        let saved = staging.get_staged_path(staging.get_spool_directory(), upload, Section::Saved);
        if stager.directories.remove(&saved) {
            fs::remove_dir_all(&saved).map_err(describe_io_error("delete", &saved))?;
        }
    }
    for directory in stager.directories.iter().filter(|_| stager.entry_count >= SYNCFS_THRESHOLD) {
        File::open(directory)
            .and_then(|file| Ok(rustix::fs::syncfs(file)?))
            .map_err(describe_io_error("sync", directory))?;
    }
    let Stager { first_error, directories, streams, .. } = stager;
    Ok(StagedArchive { first_error, has_directories: !directories.is_empty(), streams })
}

struct Stager<'a> {
    staging: &'a OutputStaging,
    upload: UploadOutputs,
    /// The directories for this upload's sections that exist so far.
    directories: BTreeSet<PathBuf>,
    /// The destinations of earlier entries, and the files that are written while the job runs.
    used_paths: HashSet<PathBuf>,
    entry_count: usize,
    first_error: Option<TransferError>,
    is_saved_section_incomplete: bool,
    moved_immediately: bool,
    streams: Vec<(PathBuf, PathBuf)>,
    /// The element of `streams` for the current entry. It is added only once its file has been created and written.
    current_stream: Option<(PathBuf, PathBuf)>,
}

impl Stager<'_> {
    /// Returns the path in `destination` at which to stage the entry, if it is a stream that needs no staging directory.
    fn locate_stream(&self, header: &EntryHeader, destination: &Path, relative_path: &Path) -> Option<PathBuf> {
        let name =
            [Stream::Out, Stream::Err].map(get_stream_file_name).into_iter().find(|name| header.name == **name)?;
        let is_stream = header.section == Section::Streams && !header.is_directory;
        // A file that replaces another must stay private until it has that file's restrictions.
        let is_new = || destination.is_dir() && !destination.join(relative_path).exists();
        let is_direct = self.moved_immediately && is_stream && self.entry_count < SYNCFS_THRESHOLD && is_new();
        let staged = is_direct.then(|| self.staging.get_staged_stream_path(destination, name))?;
        // A crash may have left a file. One that cannot be removed may be another user's.
        let is_unused = fs::remove_file(&staged).err().is_none_or(|error| error.kind() == ErrorKind::NotFound);
        is_unused.then_some(staged)
    }

    /// Creates `staged`, the directory for one section, inside a private staging directory in `destination`.
    fn create_staging_directory(
        &self,
        header: &EntryHeader,
        destination: &Path,
        staged: &Path,
    ) -> Result<(), TransferError> {
        let umask = self.staging.umask;
        let iwd = &self.staging.remaps.iwd;
        if !destination.is_dir() {
            // A deleted initialdir must not be recreated as an ancestor of `destination`.
            iwd.metadata().map_err(describe_io_error("use the initialdir", iwd))?;
        }
        let staged_mode = if header.section == Section::Saved { 0o700 } else { 0o777 };
        let private_directory = staged.parent().unwrap_or(staged);
        umask
            .create_directories(destination, header.get_parent_mode())
            .and_then(|()| umask.create_directories(private_directory, 0o700))
            .and_then(|()| check_private_directory(private_directory, destination))
            .and_then(|()| umask.create_directories(staged, staged_mode))
            .map_err(describe_io_error("write in the directory", destination))
    }
}

/// Fails if another user has prepared `path`, whose name is predictable, in the shared directory `destination`. Some file
/// systems report one owner and mode for all files, so those of `destination` are accepted.
fn check_private_directory(path: &Path, destination: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_dir() && (metadata.mode() & 0o022 == 0 || metadata.uid() == destination.metadata()?.uid()) {
        return Ok(());
    }
    Err(io::Error::other(format!("{} exists, and is not a private directory", path.display())))
}

impl Receiver for Stager<'_> {
    fn locate_entry(&mut self, header: &EntryHeader) -> Result<Option<PathBuf>, TransferError> {
        let staging = self.staging;
        let name = &header.name;
        self.current_stream = None;
        self.entry_count += if header.is_directory { SYNCFS_THRESHOLD } else { 1 };
        let target = match header.section {
            Section::Saved => Some((staging.get_spool_directory().to_owned(), name.clone())),
            _ => staging
                .remaps
                .find_destination(name, header.is_directory)
                .map_err(describe_io_error("deliver", name))?,
        };
        let Some((destination, mut relative_path)) = target else { return Ok(None) };
        // A name collision adds a suffix instead of overwriting the earlier file.
        while !header.is_directory && !self.used_paths.insert(destination.join(&relative_path)) {
            relative_path.add_extension(name.file_name().unwrap_or_default());
        }
        if let Some(staged) = self.locate_stream(header, &destination, &relative_path) {
            self.current_stream = Some((staged.clone(), destination.join(relative_path)));
            return Ok(Some(staged));
        }
        let staged = staging.get_staged_path(&destination, self.upload, header.section);
        if !self.directories.contains(&staged) {
            self.create_staging_directory(header, &destination, &staged)?;
            self.directories.insert(staged.clone());
        }
        Ok(Some(staged.join(relative_path)))
    }

    fn handle_entry_error(&mut self, section: Section, transfer_error: TransferError) -> Result<(), ArchiveError> {
        let transfer_error =
            if section == Section::Saved { mark_full_spool_transient(transfer_error) } else { transfer_error };
        if transfer_error.is_transient() {
            return Err(transfer_error.into());
        }
        self.is_saved_section_incomplete |= section == Section::Saved;
        self.first_error.get_or_insert(transfer_error);
        Ok(())
    }

    fn requires_exclusive_creation(&self) -> bool {
        self.current_stream.is_some()
    }

    fn sync_file(&mut self, file: &File) -> io::Result<()> {
        let is_synced_later =
            self.entry_count >= SYNCFS_THRESHOLD || (self.moved_immediately && file.metadata()?.len() == 0);
        if !is_synced_later {
            file.sync_all()?;
        }
        self.streams.extend(self.current_stream.take());
        Ok(())
    }
}
