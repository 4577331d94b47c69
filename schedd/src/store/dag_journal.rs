//! The journals of DAG jobs. A row has the entries that one commit added to one journal.

use anyhow::Result;
use kuntur_model::dag::DagEntry;
use kuntur_protocol::api::DagJournalPage;
use rusqlite::{Connection, params};

use super::{Store, execute};

pub(super) const SCHEMA: &str = "CREATE TABLE dag_journals (cluster INTEGER NOT NULL, position INTEGER NOT NULL, \
    entries TEXT NOT NULL, PRIMARY KEY (cluster, position)) WITHOUT ROWID";
/// A page ends with the row that reaches this size.
const PAGE_BYTES: usize = 256 << 10;

impl Store {
    /// Returns the next entries of the journal of DAG job `cluster` that follow the position `after`.
    pub fn read_dag_journal(&self, cluster: u32, after: u64) -> Result<DagJournalPage> {
        let sql = "SELECT position, entries FROM dag_journals WHERE cluster = ? AND position > ? ORDER BY position";
        let mut statement = self.0.prepare_cached(sql)?;
        let mut rows = statement.query(params![cluster, i64::try_from(after).unwrap_or(i64::MAX)])?;
        let mut page = DagJournalPage { entries: Vec::new(), position: after };
        let mut byte_count = 0;
        while byte_count < PAGE_BYTES
            && let Some(row) = rows.next()?
        {
            let text = row.get_ref(1)?.as_str()?;
            byte_count += text.len();
            page.entries.extend(serde_json::from_str::<Vec<DagEntry>>(text)?);
            page.position = row.get::<_, i64>(0)?.cast_unsigned();
        }
        Ok(page)
    }
}

pub(super) fn append_entries(db: &Connection, cluster: u32, entries: &[DagEntry]) -> Result<()> {
    let sql = "INSERT INTO dag_journals \
        VALUES (?1, coalesce((SELECT max(position) FROM dag_journals WHERE cluster = ?1), 0) + 1, ?2)";
    execute(db, sql, params![cluster, serde_json::to_string(entries)?])
}

pub(super) fn delete_journal(db: &Connection, cluster: u32) -> Result<()> {
    execute(db, "DELETE FROM dag_journals WHERE cluster = ?", [cluster])
}
