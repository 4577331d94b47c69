//! Creating the file that a command was told to write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// It exceeds the size of one job ad.
const SAMPLE_BYTES: u64 = 4 << 20;

/// Creates or truncates `path`. A regular file with contents is replaced only if `is_earlier_output` accepts their start.
///
/// That protects every input, whichever link, include or script refers to it. `description` names the kind of output.
pub fn create_output_file(path: &Path, description: &str, is_earlier_output: impl Fn(&str) -> bool) -> Result<File> {
    let create = || {
        if path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0) && !is_standard_stream(path) {
            let mut sample = Vec::new();
            File::open(path)?.take(SAMPLE_BYTES).read_to_end(&mut sample)?;
            ensure!(
                is_earlier_output(&String::from_utf8_lossy(&sample)),
                "it exists and is not {description}, so it may be an input; delete it, or name another file"
            );
        }
        Ok(File::create(path)?)
    };
    create().with_context(|| format!("cannot write {}", path.display()))
}

/// These lead to a regular file when the shell has redirected the stream.
fn is_standard_stream(path: &Path) -> bool {
    path == "/dev/stdout" || path == "/dev/stderr"
}
