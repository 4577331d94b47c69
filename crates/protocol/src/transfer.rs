//! A startd's requests to a schedd for a run's files. Each uses a separate HTTP connection.

use kuntur_model::RunId;
use kuntur_model::transfer::{Stream, UploadOutputs};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The header that carries the JSON request, since the body carries the stream.
pub const REQUEST_HEADER: &str = "kuntur-request";

/// A request whose body or response is a byte stream of any length.
pub trait StreamingEndpoint: Serialize + DeserializeOwned + Send + 'static {
    const PATH: &str;
}

/// The response body is the archive of the run's inputs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DownloadInputs(pub RunId);

/// The request body is the next chunk of a streamed stdout or stderr. An empty chunk at offset 0 truncates the file.
/// The response is null or a [`TransferError`](kuntur_model::transfer::TransferError).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AppendStream {
    pub run: RunId,
    pub stream: Stream,
    pub offset: u64,
}

/// The response is null or the [`UnixUser`](kuntur_model::UnixUser) of the job's owner on the schedd's host.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GetSubmitterIds(pub RunId);

impl StreamingEndpoint for GetSubmitterIds {
    const PATH: &str = "/runs/submitter";
}

impl StreamingEndpoint for DownloadInputs {
    const PATH: &str = "/runs/inputs";
}

impl StreamingEndpoint for UploadOutputs {
    const PATH: &str = "/runs/outputs";
}

impl StreamingEndpoint for AppendStream {
    const PATH: &str = "/runs/stream";
}
