//! Reads the history on a separate connection, and trims it to its size limit.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kuntur_classad::Ad;
use kuntur_protocol::api::JobSelector;
use kuntur_server::database;
use rusqlite::{Connection, ToSql};

use super::{execute, load_cluster_ad, read_json_column, select};
use crate::state::set_run_values;

/// No transaction is open between pages, so a slow reader does not make the write-ahead log grow.
const PAGE_SIZE: usize = 256;

pub struct HistoryReader(Connection);

impl HistoryReader {
    pub fn open(path: &Path) -> Result<HistoryReader> {
        database::open_reader(path).map(HistoryReader)
    }

    /// Returns the distinct owners, with one index lookup for each.
    pub fn list_owners(&self) -> Result<Vec<String>> {
        let sql = "WITH RECURSIVE owners (name) AS (SELECT min(owner) FROM history UNION ALL \
            SELECT (SELECT min(owner) FROM history WHERE owner > name) FROM owners WHERE name IS NOT NULL) \
            SELECT name FROM owners WHERE name IS NOT NULL";
        select(&self.0, sql, [], |row| Ok(row.get(0)?))
    }

    /// Calls `visit` on the jobs that match any of `selectors`, or on all if it is empty, newest first, until it
    /// returns false.
    pub fn scan(&self, selectors: &[JobSelector], mut visit: impl FnMut(&Ad) -> bool) -> Result<()> {
        let mut before_position = i64::MAX;
        loop {
            let snapshot = self.0.unchecked_transaction()?;
            let mut clusters = HashMap::new();
            let page = self.select_page(selectors, before_position)?;
            let jobs: Vec<Ad> =
                page.iter().map(|position| self.load_job(*position, &mut clusters)).collect::<Result<_>>()?;
            drop(snapshot);
            if !jobs.iter().all(&mut visit) || page.len() < PAGE_SIZE {
                return Ok(());
            }
            before_position = page[PAGE_SIZE - 1];
        }
    }

    fn select_page(&self, selectors: &[JobSelector], before_position: i64) -> Result<Vec<i64>> {
        let select_newest = |condition: &str, values: &[&dyn ToSql]| {
            let order = format!("ORDER BY position DESC LIMIT {PAGE_SIZE}");
            let sql = format!("SELECT position FROM history WHERE {condition} AND position < ? {order}");
            select(&self.0, &sql, &*[values, &[&before_position]].concat(), |row| Ok(row.get::<_, i64>(0)?))
        };
        if selectors.is_empty() {
            return select_newest("true", &[]);
        }
        let mut positions = BTreeSet::new();
        for selector in selectors {
            positions.extend(match selector {
                JobSelector::Cluster(cluster) => select_newest("cluster = ?", &[cluster]),
                JobSelector::Job(job) => select_newest("cluster = ? AND proc = ?", &[&job.cluster, &job.proc]),
                JobSelector::Owner(owner) => select_newest("owner = ?", &[owner]),
            }?);
        }
        Ok(positions.into_iter().rev().take(PAGE_SIZE).collect())
    }

    fn load_job(&self, position: i64, clusters: &mut HashMap<u32, Arc<Ad>>) -> Result<Ad> {
        let sql = "SELECT cluster, ad FROM history WHERE position = ?";
        let mut rows = select(&self.0, sql, [position], |row| Ok((row.get(0)?, read_json_column::<Ad>(row, 1)?)))?;
        let (cluster, layer) = rows.pop().context("a job left the history while it was being read")?;
        // An imported job has no cluster ad.
        if position <= 0 {
            return Ok(layer);
        }
        let base = clusters.remove(&cluster).map_or_else(|| load_cluster_ad(&self.0, cluster), Ok)?;
        clusters.insert(cluster, base.clone());
        let mut job = layer.with_base(base);
        set_run_values(&mut job);
        Ok(job)
    }
}

/// Deletes the oldest jobs, and the ad of each cluster that has no job left.
pub(super) fn trim_history(db: &Connection, keep_count: i64, max_deleted: i64) -> Result<()> {
    let sql = "SELECT position, cluster FROM history WHERE position <= (SELECT max(position) FROM history) - ? \
        ORDER BY position LIMIT ?";
    let oldest: Vec<(i64, u32)> = select(db, sql, [keep_count, max_deleted], |row| Ok(row.try_into()?))?;
    let Some((last_position, _)) = oldest.last() else { return Ok(()) };
    execute(db, "DELETE FROM history WHERE position <= ?", [last_position])?;
    let sql = "DELETE FROM clusters WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM history WHERE cluster = ?1) \
        AND NOT EXISTS (SELECT 1 FROM jobs WHERE cluster = ?1)";
    let clusters: BTreeSet<u32> = oldest.iter().map(|(_, cluster)| *cluster).collect();
    for cluster in clusters {
        execute(db, sql, [cluster])?;
    }
    Ok(())
}
