//! Staging and committing a job's outputs on the schedd.
//!
//! An upload is staged in a hidden directory beside each file's destination, and renamed into place when the run's
//! result is accepted, so a partial file is never visible under its final name. The staging paths depend only on the
//! job ad, so they survive a restart, and a commit is idempotent.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use kuntur_classad::Ad;
use kuntur_model::transfer::{Stream, StreamChunk, TransferError, UploadOutputs};
use kuntur_model::{JobId, JobStatus, OFlags, Umask, attr, get_node_number};

use crate::manifest::get_stream_file_name;
use crate::permissions::{get_denied_bits, inherit_restrictions, restrict_mode};
use crate::remaps::OutputRemaps;
use crate::stager::{StagedArchive, stage_archive};
use crate::{ArchiveError, Manifest, OutputIndex, STAGING_PREFIX, Section, describe_io_error, describe_spool_error};

pub struct OutputStaging {
    pub(crate) remaps: OutputRemaps,
    pub(crate) umask: Umask,
    /// The name of the job's staging directories. Each has a subdirectory for each section of each upload.
    staging_name: String,
    saved_directory: PathBuf,
    index: Option<OutputIndex>,
}

/// What moving an upload's files has done, also if it has failed.
#[derive(Default)]
pub struct CommitReport {
    /// The outputs that got a suffix to avoid a name collision.
    pub renamed_paths: Vec<PathBuf>,
    /// The moves are durable once [`sync_directory`] has been called for each of these.
    pub modified_directories: BTreeSet<PathBuf>,
}

impl OutputStaging {
    /// `spool` is the directory that holds the saved files of all jobs.
    pub fn new(id: JobId, job: &Ad, spool: &Path) -> OutputStaging {
        // Jobs of two pools can have the same id, `QDate` and directory.
        let pool_id = spool.metadata().map_or(0, |spool| spool.ino());
        let manifest = Manifest::from_ad(job);
        OutputStaging {
            remaps: OutputRemaps::new(&manifest),
            umask: manifest.umask,
            staging_name: format!(
                "{STAGING_PREFIX}{}-{}-{pool_id}",
                get_directory_name(id, job),
                job.int(&*attr::Q_DATE).unwrap_or(0)
            ),
            saved_directory: OutputStaging::get_saved_directory(spool, id, job),
            index: OutputIndex::is_needed(job).then(|| OutputIndex::new(id, job, spool)),
        }
    }

    /// Returns true if `job`, which has left the queue, may have saved files or an uncommitted upload.
    pub fn may_need_cleanup(job: &Ad) -> bool {
        let run_count = job.int("NumShadowStarts").unwrap_or(0);
        let was_removed = || run_count > 0 && JobStatus::from_ad(job) == Some(JobStatus::Removed);
        run_count > 1 || was_removed()
    }

    pub fn remove_all(&self) {
        let staged =
            self.list_destination_directories().into_iter().map(|directory| directory.join(&self.staging_name));
        for directory in staged.chain([self.saved_directory.clone()]) {
            _ = fs::remove_dir_all(directory);
        }
        self.remove_staged_streams();
    }

    /// Returns the directory in which an evicted run's files are saved for the next run.
    pub fn get_saved_directory(spool: &Path, id: JobId, job: &Ad) -> PathBuf {
        spool.join(get_directory_name(id, job))
    }

    /// Extracts `archive` into the staging directories. An output that cannot be written is reported as
    /// [`ArchiveError::File`], and the others stay staged. If the archive itself is invalid or truncated, the whole
    /// upload is discarded.
    pub fn stage(&self, upload: UploadOutputs, archive: &mut dyn Read) -> Result<(), ArchiveError> {
        let staged = stage_archive(self, upload, archive, false).inspect_err(|_| self.discard(upload))?;
        staged.first_error.map_or(Ok(()), |transfer_error| Err(transfer_error.into()))
    }

    /// Like `stage` followed by `move_staged_files`. Nothing has to find the staged files again, so stdout and stderr
    /// need no staging directory.
    pub fn stage_and_move(
        &self,
        upload: UploadOutputs,
        mut archive: &[u8],
        includes_results: bool,
        report: &mut CommitReport,
    ) -> Result<(), TransferError> {
        let staged = stage_archive(self, upload, &mut archive, true).inspect_err(|_| {
            self.discard(upload);
            self.remove_staged_streams();
        });
        let StagedArchive { first_error, has_directories, streams } = staged.map_err(|error| match error {
            ArchiveError::Stream(error) => error.into(),
            ArchiveError::File(error) | ArchiveError::Machine(error) => error,
        })?;
        let mut outcome = first_error.map_or(Ok(()), Err);
        // An earlier run may have left a staging directory.
        if has_directories || upload.run.attempt > 1 || upload.sequence_number > 0 {
            outcome = outcome.and(self.move_staged_files(upload, includes_results, report));
        }
        for (source, destination) in streams {
            outcome =
                outcome.and(move_entry(&source, &destination).map_err(describe_move_error(&source, &destination)));
            report.modified_directories.extend(destination.parent().map(Path::to_owned));
        }
        outcome
    }

    fn remove_staged_streams(&self) {
        for directory in self.list_destination_directories() {
            for stream in [Stream::Out, Stream::Err] {
                _ = fs::remove_file(self.get_staged_stream_path(&directory, get_stream_file_name(stream)));
            }
        }
    }

    pub(crate) fn get_staged_stream_path(&self, directory: &Path, name: &str) -> PathBuf {
        directory.join([&self.staging_name, name].concat())
    }

    pub fn discard(&self, upload: UploadOutputs) {
        for directory in self.list_destination_directories() {
            for section in Section::ALL {
                _ = fs::remove_dir_all(self.get_staged_path(&directory, upload, section));
            }
            _ = fs::remove_dir(directory.join(&self.staging_name));
        }
    }

    /// Moves stdout, stderr and saved files to their destinations, and the other outputs if `includes_results`. A file
    /// that cannot be moved stays staged.
    pub fn move_staged_files(
        &self,
        upload: UploadOutputs,
        includes_results: bool,
        report: &mut CommitReport,
    ) -> Result<(), TransferError> {
        let mut outcome = self.commit_saved_files(upload).map_err(describe_spool_error(&self.saved_directory));
        for directory in self
            .list_destination_directories()
            .into_iter()
            .filter(|directory| directory.join(&self.staging_name).exists())
        {
            let sections = [Section::Files].into_iter().filter(|_| includes_results).chain([Section::Streams]);
            let moved = sections
                .map(|section| self.move_section(upload, section, &directory, report))
                .fold(Ok(()), Result::and);
            // After a failure the spool's staging directory still holds the saved files.
            if moved.is_ok() && (outcome.is_ok() || directory != self.get_spool_directory()) {
                _ = fs::remove_dir_all(directory.join(&self.staging_name));
            }
            outcome = outcome.and(moved);
        }
        outcome
    }

    fn move_section(
        &self,
        upload: UploadOutputs,
        section: Section,
        directory: &Path,
        report: &mut CommitReport,
    ) -> Result<(), TransferError> {
        let staged = self.get_staged_path(directory, upload, section);
        if !staged.exists() {
            return Ok(());
        }
        let index = self.index.as_ref().filter(|_| section == Section::Files);
        let _lock =
            index.map(|index| index.resolve_collisions(&staged, directory, &mut report.renamed_paths)).transpose()?;
        merge_directory(&staged, directory, 0, report)
    }

    /// Replaces the job's saved files with those in `upload`, if it has any.
    fn commit_saved_files(&self, upload: UploadOutputs) -> io::Result<()> {
        let staged = self.get_staged_path(self.get_spool_directory(), upload, Section::Saved);
        if self.saved_directory.exists() && staged.exists() {
            let old = self.get_spool_directory().join(&self.staging_name).join("old");
            _ = fs::remove_dir_all(&old);
            fs::create_dir_all(&old)?;
            fs::rename(&self.saved_directory, old)?;
        }
        if staged.exists() {
            fs::rename(staged, &self.saved_directory)?;
            File::open(self.get_spool_directory())?.sync_all()?;
        }
        Ok(())
    }

    pub(crate) fn get_spool_directory(&self) -> &Path {
        self.saved_directory.parent().unwrap_or(&self.saved_directory)
    }

    pub(crate) fn get_staged_path(&self, directory: &Path, upload: UploadOutputs, section: Section) -> PathBuf {
        directory.join(&self.staging_name).join(format!(
            "{}.{}.{}",
            upload.run.attempt,
            upload.sequence_number,
            section.name()
        ))
    }

    /// Returns every directory that can contain a staging directory of this job.
    fn list_destination_directories(&self) -> BTreeSet<PathBuf> {
        self.remaps.list_directories().chain([self.get_spool_directory()]).map(Path::to_owned).collect()
    }
}

/// Returns the job id, followed by the node number for a gang member.
fn get_directory_name(id: JobId, job: &Ad) -> String {
    get_node_number(job).map_or_else(|| id.to_string(), |node| format!("{id}.{node}"))
}

/// Writes `chunk` to a streamed stdout or stderr file. An empty chunk at offset 0 truncates the file.
pub fn append_stream(manifest: &Manifest, stream: Stream, chunk: &StreamChunk) -> Result<(), TransferError> {
    let Some(path) = manifest.get_destination(stream) else { return Ok(()) };
    let write = || {
        let truncate_flag = if chunk.offset == 0 && chunk.bytes.is_empty() { OFlags::TRUNC } else { OFlags::empty() };
        let file = manifest.umask.open_file(path, OFlags::WRONLY | OFlags::CREATE | truncate_flag)?;
        file.write_all_at(&chunk.bytes, chunk.offset)?;
        file.sync_data()
    };
    write().map_err(describe_io_error("write", path))
}

/// Moves the contents of `source_directory` into `target_directory`. It continues after a failure, and returns the
/// first.
///
/// `target_directory` keeps its own mode, so each entry loses `denied_bits` and the bits that the mode of
/// `source_directory` denies.
fn merge_directory(
    source_directory: &Path,
    target_directory: &Path,
    denied_bits: u32,
    report: &mut CommitReport,
) -> Result<(), TransferError> {
    let denied_bits = denied_bits
        | get_denied_bits(source_directory.metadata().map_err(describe_io_error("stat", source_directory))?.mode());
    let entries = fs::read_dir(source_directory)
        .and_then(Iterator::collect::<io::Result<Vec<_>>>)
        .map_err(describe_io_error("list", source_directory))?;
    report.modified_directories.insert(target_directory.to_owned());
    let merge_entry = |entry: fs::DirEntry| {
        let source = entry.path();
        let destination = target_directory.join(entry.file_name());
        let is_mergeable = || {
            entry.file_type().is_ok_and(|file_type| file_type.is_dir())
                && destination.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
        };
        if !is_mergeable() {
            let renamed = restrict_mode(&source, !denied_bits).and_then(|()| move_entry(&source, &destination));
            // Another job may have delivered a directory of this name since the check.
            if renamed.is_ok() || !is_mergeable() {
                return renamed.map_err(describe_move_error(&source, &destination));
            }
        }
        merge_directory(&source, &destination, denied_bits, report)
    };
    entries.into_iter().map(merge_entry).fold(Ok(()), Result::and)
}

fn move_entry(source: &Path, destination: &Path) -> io::Result<()> {
    inherit_restrictions(source, destination).and_then(|()| fs::rename(source, destination))
}

fn describe_move_error(source: &Path, destination: &Path) -> impl FnOnce(io::Error) -> TransferError {
    move |error| describe_io_error(&format!("move {source:?} to"), destination)(error)
}

pub fn sync_directory(path: &Path) -> Result<(), TransferError> {
    File::open(path).and_then(|directory| directory.sync_all()).map_err(describe_io_error("sync", path))
}
