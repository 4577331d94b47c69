//! The audit log: one JSON line for each audited request by an administrator, a machine or a guest.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use kuntur_client::PoolDir;
use kuntur_protocol::ApiError;
use serde_json::{Value, json};

use crate::Caller;

/// The length to which an error, or a machine's request, is truncated.
const MAX_TEXT_CHARS: usize = 2000;

#[derive(Clone)]
pub struct AuditLog(PathBuf);

impl AuditLog {
    /// Returns `None` for a personal pool.
    pub fn from_pool_dir(pool_dir: &PoolDir) -> Option<AuditLog> {
        pool_dir.is_shared().then(|| AuditLog(pool_dir.path().join("audit.log")))
    }

    /// Appends a record. If that fails, the record goes to the daemon's log, so that a full disk does not block an
    /// administrator.
    pub(super) fn record(&self, caller: &Caller, path: &str, mut request: Value, api_error: Option<&ApiError>) {
        // Edited values can hold secrets, such as a job's environment.
        if let Some(Value::Object(edits)) = request.pointer_mut("/action/Edit/attributes") {
            for value in edits.values_mut() {
                *value = Value::Null;
            }
        }
        if let Some(text) =
            caller.machine_name().map(|_| request.to_string()).filter(|text| text.len() > MAX_TEXT_CHARS)
        {
            request = truncate_text(text).into();
        }
        let line = json!({
            "time": format!("{:.0}", jiff::Timestamp::now()),
            "name": caller.name,
            "role": caller.role.to_string(),
            "token": caller.credential.id.to_string(),
            "from": caller.remote_address.map_or("local".into(), |address| address.to_string()),
            "call": path,
            "request": request,
            "error": api_error.map(ApiError::to_string).map(truncate_text),
        });
        let file = File::options().create(true).append(true).mode(0o600).open(&self.0);
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())) {
            tracing::error!("cannot append to {}: {error}: {line}", self.0.display());
        }
    }
}

fn truncate_text(text: String) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}
