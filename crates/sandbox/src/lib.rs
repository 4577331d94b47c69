//! File transfer between a job's submit directory and its scratch directory. It reads and writes streams, and has no
//! network code.
//!
//! ```text
//! schedd                             startd
//! send_inputs           ──archive──▶ Sandbox::receive_inputs
//! OutputStaging::stage  ◀──archive── Sandbox::send_outputs
//! OutputStaging::move_staged_files
//! ```
//!
//! The [`Manifest`] lists the files and their destinations. An archive is a tar stream of regular files and directories.

mod collisions;
mod entry;
mod inputs;
mod limits;
mod manifest;
mod output_staging;
mod pack;
mod permissions;
mod remaps;
mod sandbox;
mod scratch_directory;
mod stager;
mod unpack;

use std::io;
use std::path::Path;

pub use collisions::OutputIndex;
pub use inputs::{send_complete_inputs, send_input_error, send_inputs};
use kuntur_model::transfer::TransferError;
pub use manifest::{Manifest, OutputTransferMode};
use nix::libc::{EAGAIN, EDQUOT, EINVAL, EIO, ENOSPC, EROFS};
pub use output_staging::{CommitReport, OutputStaging, append_stream, sync_directory};
pub use sandbox::{OutputSelection, Sandbox, SendSummary};

/// Why sending or receiving an archive failed.
#[derive(Debug)]
pub enum ArchiveError {
    /// The stream failed or is malformed, so a retry may succeed.
    Stream(io::Error),
    File(TransferError),
    /// The worker lacks a resource or has a failing disk, so the job did not cause the error.
    Machine(TransferError),
}

impl ArchiveError {
    /// Classifies an error in the worker's own scratch directory.
    pub fn from_worker_error(transfer_error: TransferError) -> ArchiveError {
        if is_machine_fault(&transfer_error) {
            ArchiveError::Machine(transfer_error)
        } else {
            ArchiveError::File(transfer_error)
        }
    }
}

fn is_machine_fault(transfer_error: &TransferError) -> bool {
    transfer_error.is_transient() || [ENOSPC, EDQUOT, EROFS, EIO].map(i64::from).contains(&transfer_error.errno)
}

impl From<TransferError> for ArchiveError {
    fn from(transfer_error: TransferError) -> ArchiveError {
        ArchiveError::File(transfer_error)
    }
}

/// The first component of each path in an archive.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Section {
    /// Inputs or outputs.
    Files,
    /// The files that an evicted run saved for the next run.
    Saved,
    Streams,
    /// The last entry, which distinguishes a complete archive from a truncated one. It holds the sender's error, if
    /// any.
    End,
}

impl Section {
    const ALL: [Section; 4] = [Section::Files, Section::Saved, Section::Streams, Section::End];

    fn name(self) -> &'static str {
        match self {
            Section::Files => "files",
            Section::Saved => "saved",
            Section::Streams => "streams",
            Section::End => "end",
        }
    }
}

/// The name prefix of the directories in which outputs are staged.
const STAGING_PREFIX: &str = ".kuntur-staging-";
const BUFFER_BYTES: usize = 256 << 10;

/// Returns the part of `buffer` for the next chunk of `remaining_bytes`. It grows on demand, since most files are small.
fn get_chunk(buffer: &mut Vec<u8>, remaining_bytes: u64) -> &mut [u8] {
    let length = remaining_bytes.min(BUFFER_BYTES as u64) as usize;
    buffer.resize(buffer.len().max(length), 0);
    &mut buffer[..length]
}

/// Returns a `map_err` function that builds the message "cannot `action` `path`".
fn describe_io_error<'a>(action: &'a str, path: &'a Path) -> impl FnOnce(io::Error) -> TransferError + 'a {
    move |error| TransferError {
        errno: error.raw_os_error().unwrap_or(EINVAL).into(),
        reason: format!("cannot {action} {path:?}: {error}"),
    }
}

/// Like [`describe_io_error`], for a path in the schedd's spool.
fn describe_spool_error(path: &Path) -> impl FnOnce(io::Error) -> TransferError + '_ {
    move |error| mark_full_spool_transient(describe_io_error("write", path)(error))
}

/// The job does not cause a full spool, so the operation is retried and the job is not held.
fn mark_full_spool_transient(transfer_error: TransferError) -> TransferError {
    if transfer_error.errno == i64::from(ENOSPC) {
        TransferError { errno: EAGAIN.into(), ..transfer_error }
    } else {
        transfer_error
    }
}
