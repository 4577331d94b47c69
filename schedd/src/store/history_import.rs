//! Adds the jobs of another pool to the history.
//!
//! An imported job has a position of at most 0, and so precedes this schedd's own jobs. Its row has its whole ad,
//! because its cluster id may also be that of a cluster of this schedd.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use kuntur_classad::Ad;
use kuntur_model::{JobId, JobStatus, attr};
use rusqlite::{Connection, params};

use super::{Store, execute, json, read_json_column, select};

/// Until they are sorted, the imported jobs have positions from this one on, below all final positions.
const FIRST_TEMPORARY_POSITION: i64 = -(1 << 48);
/// Importing a higher cluster id would leave the schedd too few of its own.
const MAX_CLUSTER_ID: u32 = i32::MAX as u32;

/// Identifies a job among those of several schedds: its id, `QDate` and `GlobalJobId`.
type JobKey = (JobId, Option<i64>, Option<String>);

#[derive(Clone, Copy, Debug, Default)]
pub struct ImportCounts {
    pub added: usize,
    /// The jobs that had been imported before.
    pub skipped: usize,
}

pub struct HistoryImport<'a> {
    db: &'a Connection,
    keys: HashSet<JobKey>,
    /// When each imported job left its queue, its id and its temporary position.
    rows: Vec<(i64, JobId, i64)>,
    counts: ImportCounts,
}

impl Store {
    /// Imports the jobs that `add_jobs` passes to [`HistoryImport::add_job`], in one transaction. Fails if the history
    /// would then exceed `max_job_count`, because the schedd would delete the excess.
    pub fn import_history(
        &mut self,
        max_job_count: i64,
        add_jobs: impl FnOnce(&mut HistoryImport) -> Result<()>,
    ) -> Result<ImportCounts> {
        self.0.commit(|db| {
            let mut import = HistoryImport::begin(db)?;
            add_jobs(&mut import)?;
            import.finish(max_job_count)
        })
    }
}

impl HistoryImport<'_> {
    /// Moves the jobs of earlier imports to temporary positions.
    fn begin(db: &Connection) -> Result<HistoryImport<'_>> {
        let mut import = HistoryImport { db, keys: HashSet::new(), rows: Vec::new(), counts: ImportCounts::default() };
        let positions: Vec<i64> =
            select(db, "SELECT position FROM history WHERE position <= 0", [], |row| Ok(row.get(0)?))?;
        for position in positions {
            let sql = "SELECT ad FROM history WHERE position = ?";
            for job in select(db, sql, [position], |row| read_json_column(row, 0))? {
                let new_position = import.register_job(&job)?.context("the history has an imported job twice")?;
                move_row(db, position, new_position)?;
            }
        }
        Ok(import)
    }

    pub fn add_job(&mut self, job: &Ad) -> Result<()> {
        let id = get_job_id(job)?;
        let owner = job.string(&*attr::OWNER).with_context(|| format!("job {id} has no Owner"))?;
        ensure!(id.cluster <= MAX_CLUSTER_ID, "the ClusterId of job {id} exceeds {MAX_CLUSTER_ID}");
        ensure!(
            matches!(JobStatus::from_ad(job), Some(JobStatus::Completed | JobStatus::Removed)),
            "job {id} has not ended: its JobStatus is {}",
            job.value(&*attr::JOB_STATUS)
        );
        let Some(position) = self.register_job(job)? else {
            self.counts.skipped += 1;
            return Ok(());
        };
        let text = json(&job.flattened())?;
        // An ad that is too large to read back would make every query of the history fail.
        serde_json::from_str::<Ad>(&text).with_context(|| format!("cannot store job {id}"))?;
        self.counts.added += 1;
        execute(
            self.db,
            "INSERT INTO history VALUES (?, ?, ?, ?, ?)",
            params![position, id.cluster, id.proc, owner, text],
        )
    }

    /// Returns the temporary position of `job`, or `None` if it has one already.
    fn register_job(&mut self, job: &Ad) -> Result<Option<i64>> {
        let id = get_job_id(job)?;
        if !self.keys.insert((id, job.int(&*attr::Q_DATE), job.string(&*attr::GLOBAL_JOB_ID))) {
            return Ok(None);
        }
        let end_time = job.int("CompletionDate").filter(|time| *time > 0).or(job.int(&*attr::ENTERED_CURRENT_STATUS));
        let position = FIRST_TEMPORARY_POSITION + self.rows.len() as i64;
        self.rows.push((end_time.unwrap_or(0), id, position));
        Ok(Some(position))
    }

    /// Gives the newest job the position 0, and makes new cluster ids higher than the imported ones.
    fn finish(mut self, max_job_count: i64) -> Result<ImportCounts> {
        ensure!(self.counts.added + self.counts.skipped > 0, "the files have no job ads");
        let last_position: i64 =
            self.db.query_row("SELECT max(max(position), 0) FROM history", [], |row| row.get(0))?;
        let required_count = last_position + self.rows.len() as i64;
        ensure!(
            required_count <= max_job_count,
            "MAX_HISTORY_JOBS is {max_job_count}, and must be at least {required_count} to keep these jobs"
        );
        self.rows.sort_unstable();
        for (age, (.., position)) in self.rows.iter().rev().enumerate() {
            move_row(self.db, *position, -(age as i64))?;
        }
        let last_cluster = self.rows.iter().map(|(_, id, _)| id.cluster).max().unwrap_or(0);
        execute(self.db, "UPDATE counters SET last_cluster = max(last_cluster, ?)", [last_cluster])?;
        Ok(self.counts)
    }
}

fn get_job_id(job: &Ad) -> Result<JobId> {
    JobId::from_ad(job).context("it has no valid ClusterId and ProcId")
}

fn move_row(db: &Connection, position: i64, new_position: i64) -> Result<()> {
    execute(db, "UPDATE history SET position = ? WHERE position = ?", [new_position, position])
}
