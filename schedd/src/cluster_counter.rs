//! The last reserved cluster id, in a file next to the store.
//!
//! The file survives a lost or restored store, and the temporary pools of `kuntur run` share it with the personal pool,
//! so `$(Cluster)` in a file name never repeats. It is not synced, because the store has the durable copy.

use std::fs::File;
use std::io::read_to_string;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

pub const CLUSTER_COUNTER_FILE: &str = "last-cluster";

/// Passes the value in `directory` to `update`, and saves any change. The file is locked meanwhile.
pub fn update_cluster_counter<T>(directory: &Path, update: impl FnOnce(&mut u32) -> T) -> Result<T> {
    let path = directory.join(CLUSTER_COUNTER_FILE);
    let try_update = || {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        file.lock()?;
        let text = read_to_string(&file)?;
        // After a power failure, a file that was not synced can consist of NUL bytes.
        let previous_id = if text.bytes().all(|byte| byte == 0) { 0 } else { text.trim().parse()? };
        let mut last_id = previous_id;
        let result = update(&mut last_id);
        if last_id != previous_id {
            // The width is fixed, so that one write replaces the contents.
            file.write_all_at(format!("{last_id:<10}\n").as_bytes(), 0)?;
        }
        anyhow::Ok(result)
    };
    try_update().with_context(|| format!("cannot update the last cluster id in {}", path.display()))
}
