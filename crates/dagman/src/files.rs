//! The names of the files that a workflow writes.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{DagOptions, DagSource};

/// Rescue files have three digits.
const MAX_RESCUE_NUMBER: u32 = 999;
const SAVE_DIRECTORY: &str = "save_files";

/// The files are named after the first DAG file. A *name* is relative to the DAG job's directory, and a *path* is not.
#[derive(Clone, Debug)]
pub struct DagFiles {
    pub source: DagSource,
    output_directory: Option<String>,
    lock_file: Option<String>,
}

impl DagFiles {
    /// `files` must not be empty.
    pub fn new(directory: PathBuf, files: Vec<String>, options: &DagOptions) -> DagFiles {
        DagFiles {
            source: DagSource { directory, files, uses_dag_directory: options.uses_dag_directory },
            output_directory: options.output_directory.clone(),
            lock_file: options.lock_file.clone(),
        }
    }

    pub fn get_dag_name(&self) -> &str {
        &self.source.files[0]
    }

    /// Returns the first DAG file without its directory.
    pub(crate) fn get_base_name(&self) -> &str {
        self.get_dag_name().rsplit('/').next().unwrap_or_default()
    }

    /// Returns `w.dag.SUFFIX`.
    pub fn get_name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.get_dag_name())
    }

    pub fn get_path(&self, suffix: &str) -> PathBuf {
        self.to_path(self.get_name(suffix))
    }

    pub(crate) fn to_path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.source.directory.join(name)
    }

    pub fn get_debug_log_name(&self) -> String {
        match &self.output_directory {
            Some(directory) => format!("{directory}/{}.dagman.out", self.get_base_name()),
            None => self.get_name("dagman.out"),
        }
    }

    pub(crate) fn get_lock_name(&self) -> String {
        self.lock_file.clone().unwrap_or_else(|| self.get_name("lock"))
    }

    pub fn get_lock_path(&self) -> PathBuf {
        self.to_path(self.get_lock_name())
    }

    pub fn get_rescue_name(&self, number: u32) -> String {
        let infix = if self.source.files.len() > 1 { "_multi" } else { "" };
        format!("{}{infix}.rescue{number:03}", self.get_dag_name())
    }

    /// Returns the highest number of an existing rescue file, or 0.
    pub fn find_last_rescue_number(&self) -> u32 {
        (1..=MAX_RESCUE_NUMBER).rfind(|number| self.to_path(self.get_rescue_name(*number)).exists()).unwrap_or(0)
    }

    /// Appends `.old` to the rescue files with numbers above `last_kept_number`.
    pub fn retire_rescue_files(&self, last_kept_number: u32) -> Result<()> {
        for number in last_kept_number.saturating_add(1)..=MAX_RESCUE_NUMBER {
            rename_to_old(&self.to_path(self.get_rescue_name(number)))?;
        }
        Ok(())
    }

    /// Returns the path of a save point file. A `name` without a directory is in `save_files`, beside the DAG file.
    pub(crate) fn get_save_path(&self, name: &str) -> PathBuf {
        match name.contains('/') {
            true => self.to_path(name),
            false => self.to_path(self.get_dag_name()).with_file_name(SAVE_DIRECTORY).join(name),
        }
    }

    /// Expands the `@(NAME)` macros of `DAGMAN_DEFAULT_NODE_LOG`.
    pub(crate) fn get_node_log_path(&self, template: &str, cluster: u32, owner: &str, node_name: &str) -> PathBuf {
        let dag_path = self.to_path(self.get_dag_name());
        let values = [
            ("DAG_DIR", dag_path.parent().map_or_default(|directory| directory.display().to_string())),
            ("DAG_FILE", self.get_base_name().to_owned()),
            ("CLUSTER", cluster.to_string()),
            ("OWNER", owner.to_owned()),
            ("NODE_NAME", node_name.to_owned()),
        ];
        let mut name = template.to_owned();
        for (macro_name, value) in values {
            name = name.replace(&format!("@({macro_name})"), &value);
        }
        self.to_path(name)
    }
}

pub(crate) fn rename_to_old(path: &Path) -> Result<()> {
    ignore_not_found(fs::rename(path, path.with_added_extension("old")))
        .with_context(|| format!("cannot rename {}", path.display()))
}

pub(crate) fn remove_if_present(path: &Path) -> Result<()> {
    ignore_not_found(fs::remove_file(path)).with_context(|| format!("cannot remove {}", path.display()))
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Whether a file must survive a power failure.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    Synced,
    Unsynced,
}

/// Replaces the file at `path` atomically with what `write` produces.
pub(crate) fn replace_file(
    path: &Path,
    durability: Durability,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let replace = || {
        let directory = path.parent().unwrap_or(Path::new("."));
        let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(directory)?;
        let mut out = BufWriter::new(file.as_file());
        write(&mut out)?;
        out.flush()?;
        drop(out);
        if durability == Durability::Synced {
            file.as_file().sync_data()?;
        }
        file.persist(path)?;
        io::Result::Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
