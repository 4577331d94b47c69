//! The lock file, which keeps two DAG jobs from running one workflow at once.
//!
//! It also lists the nodes that have succeeded. A DAG job that leaves the queue without a rescue file, such as one that
//! is removed while it is held, loses its journal, and the next run then resumes from this list.

use std::fs::{self, File, TryLockError};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::files::remove_if_present;
use crate::rescue::{write_done_node, write_done_nodes};
use crate::{Dag, Engine, NodeId};

/// After a crash of the schedd, the previous process of this DAG job may take a moment to exit.
const LOCK_ATTEMPTS: usize = 100;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// Starts the line with the `GlobalJobId` of the DAG job, which has no lock while it is held or idle.
const JOB_PREFIX: &str = "# DAG job ";

pub(crate) struct LockFile {
    path: PathBuf,
    out: BufWriter<File>,
    /// The `GlobalJobId` of this DAG job.
    job_id: String,
}

impl LockFile {
    pub async fn acquire(path: PathBuf, job_id: String) -> Result<LockFile> {
        let out = super::open_for_append(&path)?;
        for _ in 0..LOCK_ATTEMPTS {
            // Any other error is from a file system that has no locks.
            if !matches!(out.get_ref().try_lock(), Err(TryLockError::WouldBlock)) {
                return Ok(LockFile { path, out, job_id });
            }
            tokio::time::sleep(LOCK_RETRY_INTERVAL).await;
        }
        bail!("another DAG job is running this workflow: it has locked {}", path.display())
    }

    /// Returns the complete `DONE` lines that an earlier run has left.
    pub fn read_done_lines(&self) -> Result<String> {
        let is_done_line = |line: &&str| line.starts_with("DONE ") && line.ends_with('\n');
        Ok(self.read_text()?.split_inclusive('\n').filter(is_done_line).collect())
    }

    /// Returns the `GlobalJobId` of the DAG job that wrote the file, if that is another one.
    pub fn find_other_job(&self) -> Result<Option<String>> {
        let text = self.read_text()?;
        let job_id = text.lines().next().and_then(|line| line.strip_prefix(JOB_PREFIX));
        Ok(job_id.filter(|job_id| *job_id != self.job_id).map(str::to_owned))
    }

    fn read_text(&self) -> Result<String> {
        let bytes = fs::read(&self.path).with_context(|| format!("cannot read {}", self.path.display()))?;
        Ok(String::from_utf8_lossy_owned(bytes))
    }

    pub(super) fn rewrite(&mut self, engine: &Engine) -> Result<()> {
        let mut write = || {
            self.out.get_ref().set_len(0)?;
            writeln!(self.out, "{JOB_PREFIX}{}", self.job_id)?;
            write_done_nodes(&mut self.out, engine)?;
            self.out.flush()
        };
        write().with_context(|| self.describe_write_error())
    }

    pub(super) fn add_done_node(&mut self, dag: &Dag, node: NodeId) -> Result<()> {
        write_done_node(&mut self.out, dag, node).with_context(|| self.describe_write_error())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.out.flush().with_context(|| self.describe_write_error())
    }

    pub(super) fn remove(self) -> Result<()> {
        remove_if_present(&self.path)
    }

    fn describe_write_error(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
