//! The data types of file transfer: upload ids, errors, byte ranges and totals.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RunId;

/// The request body is the archive of the run's outputs, which the schedd stages. The response is null, or the first
/// [`TransferError`]. Files without an error are staged in either case.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UploadOutputs {
    pub run: RunId,
    /// Numbers the upload attempts, so that a stale attempt cannot interfere with the next.
    pub sequence_number: u32,
}

/// An error in reading or writing one of a job's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransferError {
    pub errno: i64,
    pub reason: String,
}

impl TransferError {
    /// Returns true if the host ran out of descriptors, memory or threads, so that a retry can succeed.
    pub fn is_transient(&self) -> bool {
        [EMFILE, ENFILE, ENOMEM, ENOBUFS, EAGAIN].map(i64::from).contains(&self.errno)
    }
}

impl From<io::Error> for TransferError {
    fn from(error: io::Error) -> TransferError {
        TransferError { errno: error.raw_os_error().unwrap_or(0).into(), reason: error.to_string() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Stream {
    Out,
    Err,
}

/// A byte range of a stream. Without an `offset` it is the end of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ByteRange {
    pub offset: Option<u64>,
    #[serde(rename = "most")]
    pub max_bytes: u64,
}

impl ByteRange {
    /// The maximum length of a chunk.
    pub const MAX_BYTES: u64 = 4 << 20;

    /// Reads this range of `file`. An offset past the end restarts at 0, because the file has been truncated.
    pub fn read(self, file: &File) -> io::Result<StreamChunk> {
        let max_bytes = self.max_bytes.min(ByteRange::MAX_BYTES);
        let length = file.metadata()?.len();
        let offset =
            self.offset.map_or(length.saturating_sub(max_bytes), |offset| if offset > length { 0 } else { offset });
        let mut bytes = vec![0; max_bytes.min(length - offset) as usize];
        let count = file.read_at(&mut bytes, offset)?;
        bytes.truncate(count);
        Ok(StreamChunk { offset, bytes })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StreamChunk {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// The file transfers of one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TransferStats {
    pub input_bytes: u64,
    pub output_bytes: u64,
    /// The sequence number of the [`UploadOutputs`] that the schedd has staged, and commits with the run's result.
    #[serde(rename = "staged")]
    pub staged_upload: Option<u32>,
}
