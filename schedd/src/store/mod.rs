//! The queue and the history, in SQLite.

mod dag_journal;
mod history;
mod history_import;
mod records;

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use history::HistoryReader;
pub use history_import::{HistoryImport, ImportCounts};
use kuntur_classad::Ad;
use kuntur_model::{ClaimId, JobId, Umask};
use kuntur_server::database;
use kuntur_server::database::Database;
pub use records::{
    Change, ClaimRecord, GangNode, GangState, MemberExit, PrefetchedRun, ReuseKey, RunRecord, StoredCluster,
    StoredState, VacateMode,
};
use rusqlite::{Connection, OptionalExtension, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::to_string as json;

use crate::event_log::Append;

const MIGRATIONS: &[&str] = &[
    include_str!("schema_1.sql"),
    "ALTER TABLE appends ADD owner TEXT NOT NULL DEFAULT ''",
    "CREATE TABLE crews (cluster INTEGER NOT NULL, proc INTEGER NOT NULL, crew TEXT NOT NULL, PRIMARY KEY (cluster, proc))",
    "CREATE TABLE staged_clusters (id INTEGER PRIMARY KEY, submission INTEGER NOT NULL, next_proc INTEGER)",
    dag_journal::SCHEMA,
    "CREATE TABLE disabled_users (name TEXT PRIMARY KEY, reason TEXT NOT NULL)",
    "CREATE TABLE prefetched_runs (claim INTEGER PRIMARY KEY, runs TEXT NOT NULL)",
];

#[derive(Clone, Copy, Debug)]
pub struct AppendId(i64);

pub struct Store(Database);

impl Store {
    pub fn open(path: &Path) -> Result<Store> {
        Database::open(path, MIGRATIONS).map(Store)
    }

    pub fn in_memory() -> Result<Store> {
        Database::open_in_memory(MIGRATIONS).map(Store)
    }

    /// In one transaction, applies the changes, inserts `appends` and deletes the `finished` ones. With nothing to write,
    /// it only verifies the store's files.
    pub fn commit(&mut self, changes: &[Change], appends: &[Append], finished: &[AppendId]) -> Result<Vec<AppendId>> {
        if changes.is_empty() && appends.is_empty() && finished.is_empty() {
            return self.0.verify_files().map(|()| Vec::new());
        }
        self.0.commit(|db| {
            for change in skip_superseded_changes(changes) {
                apply_change(db, change)?;
            }
            for AppendId(id) in finished {
                execute(db, "DELETE FROM appends WHERE id = ?", [id])?;
            }
            appends.iter().map(|append| insert_append(db, append)).collect()
        })
    }

    /// Returns the highest cluster id that has been reserved.
    pub fn get_last_cluster(&self) -> Result<u32> {
        Ok(self.0.query_row("SELECT last_cluster FROM counters", [], |row| row.get(0))?)
    }

    pub fn load(&self) -> Result<StoredState> {
        let read_claim = |row: &Row| Ok((read_json_column(row, 0)?, read_json_column(row, 1)?));
        let read_closed_claim = |row: &Row| Ok((ClaimId(row.get::<_, i64>(0)?.cast_unsigned()), row.get(1)?));
        let read_cluster = |row: &Row| self.load_cluster(row.get(0)?);
        let read_gang = |row: &Row| Ok((JobId { cluster: row.get(0)?, proc: row.get(1)? }, read_json_column(row, 2)?));
        let committed_clusters_sql = "SELECT DISTINCT cluster FROM jobs \
            WHERE cluster NOT IN (SELECT id FROM staged_clusters WHERE next_proc IS NULL) ORDER BY cluster";
        Ok(StoredState {
            last_cluster: self.get_last_cluster()?,
            clusters: select(&self.0, committed_clusters_sql, [], read_cluster)?,
            staged_clusters: select(&self.0, "SELECT id, next_proc FROM staged_clusters", [], |row| {
                Ok(row.try_into()?)
            })?,
            claims: select(&self.0, "SELECT terms, run FROM claims JOIN runs ON claim = id", [], read_claim)?,
            prefetched_runs: select(&self.0, "SELECT claim, runs FROM prefetched_runs", [], |row| {
                Ok((ClaimId(row.get::<_, i64>(0)?.cast_unsigned()), read_json_column(row, 1)?))
            })?,
            closed_claims: select(&self.0, "SELECT id, ticket_expires FROM closed_claims", [], read_closed_claim)?,
            disabled_users: select(&self.0, "SELECT name, reason FROM disabled_users", [], |row| Ok(row.try_into()?))?,
            gangs: select(&self.0, "SELECT cluster, proc, crew FROM crews", [], read_gang)?,
        })
    }

    fn load_cluster(&self, id: u32) -> Result<StoredCluster> {
        let ad = load_cluster_ad(&self.0, id)?;
        let read_job = |row: &Row| Ok((row.get(0)?, Arc::new(read_json_column::<Ad>(row, 1)?.with_base(ad.clone()))));
        let jobs = select(&self.0, "SELECT proc, ad FROM jobs WHERE cluster = ? ORDER BY proc", [id], read_job);
        let jobs = jobs.with_context(|| format!("cannot read the jobs of cluster {id}"))?;
        let size =
            self.0.prepare_cached("SELECT size FROM clusters WHERE id = ?")?.query_row([id], |row| row.get(0))?;
        Ok(StoredCluster { id, size, ad, jobs })
    }

    /// Returns the number of jobs that cluster `id` was submitted with, even if all have left the queue. Returns `None`
    /// for a staged cluster, whose jobs may not have entered it yet.
    pub fn get_cluster_size(&self, id: u32) -> Result<Option<u32>> {
        let sql = "SELECT size FROM clusters WHERE id = ? AND id NOT IN (SELECT id FROM staged_clusters)";
        let mut statement = self.0.prepare_cached(sql)?;
        Ok(statement.query_row([id], |row| row.get(0)).optional()?)
    }

    /// Returns the event log records that are not known to be synced.
    pub fn load_appends(&self) -> Result<Vec<(AppendId, Append)>> {
        select(&self.0, "SELECT id, log, start, text, owner FROM appends ORDER BY id", [], |row| {
            let log = OsString::from_vec(row.get(1)?).into();
            let offset = row.get::<_, i64>(2)?.cast_unsigned();
            Ok((
                AppendId(row.get(0)?),
                Append { log, umask: Umask::PRIVATE, offset, text: row.get(3)?, owner: row.get(4)? },
            ))
        })
    }
}

/// Returns an upper bound of the file space of a row that has `value` as JSON.
pub(crate) fn estimate_row_bytes(value: &impl Serialize) -> u64 {
    /// A longer row of a table without rowids continues in overflow pages, of which the last may be nearly empty.
    const MAX_INLINE_BYTES: u64 = 980;
    const MAX_OVERFLOW_WASTE_BYTES: u64 = 4608;
    let length = serde_json::to_vec(value).map_or(0, |text| text.len() as u64);
    if length <= MAX_INLINE_BYTES { length * 3 / 2 + 16 } else { length + length / 512 + MAX_OVERFLOW_WASTE_BYTES }
}

/// Returns the total length of the queued jobs' rows in the store at `path`, which this process has open.
pub(crate) fn measure_queue_bytes(path: &Path) -> Result<u64> {
    let sql = "SELECT coalesce(sum(octet_length(ad)), 0) FROM jobs";
    Ok(database::open_reader(path)?.query_row(sql, [], |row| row.get::<_, i64>(0))?.cast_unsigned())
}

fn insert_append(db: &Connection, Append { owner, log, offset, text, .. }: &Append) -> Result<AppendId> {
    let row = params![log.as_os_str().as_bytes(), offset.cast_signed(), text, owner];
    execute(db, "INSERT INTO appends (log, start, text, owner) VALUES (?, ?, ?, ?)", row)?;
    Ok(AppendId(db.last_insert_rowid()))
}

/// Omits each write of a job or a run that a later one of `changes` replaces, as most do in a batch of short jobs.
fn skip_superseded_changes(changes: &[Change]) -> impl Iterator<Item = &Change> {
    let mut written_jobs = HashSet::new();
    let mut written_runs = HashSet::new();
    let is_needed = |change: &&Change| match change {
        Change::PutJob(id, _) => written_jobs.insert(*id),
        Change::PutRun(claim, _) => written_runs.insert(*claim),
        Change::ArchiveJob { id, .. } => {
            written_jobs.insert(*id);
            true
        }
        _ => true,
    };
    changes.iter().rev().filter(is_needed).collect::<Vec<_>>().into_iter().rev()
}

fn apply_change(db: &Connection, change: &Change) -> Result<()> {
    let to_key = |claim: &ClaimId| claim.0.cast_signed();
    match change {
        Change::LastCluster(id) => execute(db, "UPDATE counters SET last_cluster = ?", [id]),
        Change::AddCluster { id, size, ad } => {
            execute(db, "INSERT INTO clusters VALUES (?, ?, ?)", params![id, size, json(ad)?])
        }
        Change::StageCluster { id, submission } => {
            execute(db, "INSERT INTO staged_clusters VALUES (?, ?, NULL)", [id, submission])
        }
        Change::CommitSubmission(id) => {
            execute(db, "UPDATE staged_clusters SET next_proc = 0 WHERE submission = ?", [id])
        }
        Change::AdvanceStagedCluster { id, next_proc } => {
            execute(db, "UPDATE staged_clusters SET next_proc = ? WHERE id = ?", [next_proc, id])
        }
        Change::UnstageCluster(id) => execute(db, "DELETE FROM staged_clusters WHERE id = ?", [id]),
        Change::DeleteCluster(id) => {
            execute(db, "DELETE FROM jobs WHERE cluster = ?", [id])?;
            execute(db, "DELETE FROM clusters WHERE id = ?", [id])
        }
        Change::PutJob(id, ad) => {
            execute(db, "REPLACE INTO jobs VALUES (?, ?, ?)", params![id.cluster, id.proc, json(&ad.own_ad())?])
        }
        Change::ArchiveJob { id, owner, ad } => {
            execute(db, "DELETE FROM jobs WHERE cluster = ? AND proc = ?", [id.cluster, id.proc])?;
            let row = params![id.cluster, id.proc, owner, json(&ad.own_ad())?];
            execute(db, "INSERT INTO history (cluster, proc, owner, ad) VALUES (?, ?, ?, ?)", row)
        }
        Change::TrimHistory { keep_count, max_deleted } => history::trim_history(db, *keep_count, *max_deleted),
        Change::AppendDagJournal { cluster, entries } => dag_journal::append_entries(db, *cluster, entries),
        Change::DeleteDagJournal(cluster) => dag_journal::delete_journal(db, *cluster),
        Change::OpenClaim(record) => {
            execute(db, "INSERT INTO claims VALUES (?, ?)", params![to_key(&record.ticket.claim), json(record)?])
        }
        Change::PutRun(claim, run) => {
            execute(db, "REPLACE INTO runs VALUES (?, ?)", params![to_key(claim), json(run)?])
        }
        Change::PutPrefetchedRuns(claim, runs) if runs.is_empty() => {
            execute(db, "DELETE FROM prefetched_runs WHERE claim = ?", [to_key(claim)])
        }
        Change::PutPrefetchedRuns(claim, runs) => {
            execute(db, "REPLACE INTO prefetched_runs VALUES (?, ?)", params![to_key(claim), json(runs)?])
        }
        Change::CloseClaim { id, ticket_expires } => {
            execute(db, "DELETE FROM claims WHERE id = ?", [to_key(id)])?;
            execute(db, "DELETE FROM runs WHERE claim = ?", [to_key(id)])?;
            execute(db, "REPLACE INTO closed_claims VALUES (?, ?)", [to_key(id), *ticket_expires])
        }
        Change::SetUserDisabled { name, reason: Some(reason) } => {
            execute(db, "REPLACE INTO disabled_users VALUES (?, ?)", [name, reason])
        }
        Change::SetUserDisabled { name, reason: None } => {
            execute(db, "DELETE FROM disabled_users WHERE name = ?", [name])
        }
        Change::DeleteClosedClaim(id) => execute(db, "DELETE FROM closed_claims WHERE id = ?", [to_key(id)]),
        Change::PutGangState(id, Some(read_gang)) => {
            execute(db, "REPLACE INTO crews VALUES (?, ?, ?)", params![id.cluster, id.proc, json(read_gang)?])
        }
        Change::PutGangState(id, None) => {
            execute(db, "DELETE FROM crews WHERE cluster = ? AND proc = ?", [id.cluster, id.proc])
        }
    }
}

fn load_cluster_ad(db: &Connection, id: u32) -> Result<Arc<Ad>> {
    let mut rows = select(db, "SELECT ad FROM clusters WHERE id = ?", [id], |row| read_json_column(row, 0));
    rows = rows.with_context(|| format!("cannot read the ad of cluster {id}"));
    rows?.pop().with_context(|| format!("cluster {id} has jobs but no ad"))
}

fn execute(db: &Connection, sql: &str, values: impl Params) -> Result<()> {
    db.prepare_cached(sql)?.execute(values)?;
    Ok(())
}

fn select<T>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read_row: impl FnMut(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_and_then(values, read_row)?.collect()
}

fn read_json_column<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    Ok(serde_json::from_str(row.get_ref(column)?.as_str()?)?)
}
