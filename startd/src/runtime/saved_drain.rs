//! The file in `KUNTUR_DIR` that persists a drain across a restart.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use kuntur_client::PoolDir;
use kuntur_protocol::messages::MachineCommand;

pub struct SavedDrain {
    pool_directory: PoolDir,
    file_name: String,
}

impl SavedDrain {
    pub fn new(pool_directory: PoolDir, startd: &str) -> SavedDrain {
        SavedDrain { pool_directory, file_name: format!("drain-{startd}.json") }
    }

    pub fn load(&self) -> Result<Option<MachineCommand>> {
        self.pool_directory.load(&self.file_name)
    }

    /// If `command` is `None`, deletes the file, which also works on a full disk.
    pub fn save(&self, command: Option<MachineCommand>) -> Result<()> {
        if let Some(command) = command {
            return self.pool_directory.save(&self.file_name, &command, 0o600);
        }
        let path = self.pool_directory.path().join(&self.file_name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot delete {}", path.display())),
        }
    }
}
