//! The SQLite store, for a negotiator without a standby.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use kuntur_matchmaker::Account;
use kuntur_server::database::Database;
use rusqlite::{Connection, params};
use serde::de::DeserializeOwned;
use serde_json::to_string as json;

use super::records::find_next_claim_id;
use super::{Change, Store, StoredState};

const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE accounts (
        name TEXT PRIMARY KEY,
        average REAL NOT NULL,
        accumulated REAL NOT NULL,
        last_used INTEGER,
        factor REAL,
        floor REAL NOT NULL,
        ceiling REAL,
        stored_at REAL NOT NULL
    ) STRICT;
    CREATE TABLE grants (claim INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT;
    CREATE TABLE claim_ids (next INTEGER NOT NULL) STRICT;
    INSERT INTO claim_ids VALUES (1);
",
    "CREATE TABLE tokens (id INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT;
    CREATE TABLE domain (only INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT;",
    "ALTER TABLE accounts ADD accumulated_unweighted REAL NOT NULL DEFAULT 0;
    ALTER TABLE accounts ADD first_used INTEGER;",
];

pub struct Sqlite(Database);

impl Sqlite {
    pub fn open(path: &Path) -> Result<Sqlite> {
        Ok(Sqlite(Database::open(path, MIGRATIONS)?))
    }

    pub fn in_memory() -> Result<Sqlite> {
        Ok(Sqlite(Database::open_in_memory(MIGRATIONS)?))
    }

    fn select_json<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        self.0.prepare(sql)?.query_and_then([], |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?))?.collect()
    }
}

impl Store for Sqlite {
    fn load(&self) -> Result<StoredState> {
        let mut accounts = self.0.prepare(
            "SELECT name, average, accumulated, last_used, factor, floor, ceiling, stored_at, accumulated_unweighted, \
             first_used FROM accounts",
        )?;
        let accounts = accounts.query_and_then([], |row| {
            let (
                name,
                average,
                accumulated,
                last_used,
                factor,
                floor,
                ceiling,
                stored_at,
                accumulated_unweighted,
                first_used,
            ) = row.try_into()?;
            Ok((
                name,
                Account { average, accumulated, accumulated_unweighted, first_used, last_used, factor, floor, ceiling },
                Duration::try_from_secs_f64(stored_at)?,
            ))
        })?;
        let next_claim: i64 = self.0.query_row("SELECT next FROM claim_ids", [], |row| row.get(0))?;
        Ok(StoredState {
            accounts: accounts.collect::<Result<_>>()?,
            matches: self.select_json("SELECT json FROM grants ORDER BY claim")?,
            tokens: self.select_json("SELECT json FROM tokens")?,
            domain: self.select_json("SELECT json FROM domain")?.pop(),
            term: 0,
            next_claim: next_claim as u64,
        })
    }

    fn commit(&mut self, changes: &[Change]) -> Result<()> {
        if changes.is_empty() {
            return self.0.verify_files();
        }
        self.0.commit(|transaction| apply_changes(transaction, changes))
    }
}

fn apply_changes(transaction: &Connection, changes: &[Change]) -> Result<()> {
    let execute = |sql: &str, values: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(values);
    for change in changes {
        match change {
            Change::PutAccount(
                name,
                Account { average, accumulated, accumulated_unweighted, first_used, last_used, factor, floor, ceiling },
                stored_at,
            ) => execute(
                "REPLACE INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    name,
                    average,
                    accumulated,
                    last_used,
                    factor,
                    floor,
                    ceiling,
                    stored_at.as_secs_f64(),
                    accumulated_unweighted,
                    first_used
                ],
            ),
            Change::DeleteAccount(name) => execute("DELETE FROM accounts WHERE name = ?", params![name]),
            Change::PutMatch(record) => {
                execute("REPLACE INTO grants VALUES (?, ?)", params![record.claim.id.0 as i64, json(record)?])
            }
            Change::PutToken(token) => {
                execute("REPLACE INTO tokens VALUES (?, ?)", params![token.id.0 as i64, json(token)?])
            }
            Change::SetNextClaim(_) => continue,
            Change::SetDomain(domain) => execute("REPLACE INTO domain VALUES (1, ?)", params![json(domain)?]),
            Change::DeleteToken(id) => execute("DELETE FROM tokens WHERE id = ?", params![id.0 as i64]),
            Change::DeleteMatch(claim) => execute("DELETE FROM grants WHERE claim = ?", params![claim.0 as i64]),
        }?;
    }
    if let Some(next) = find_next_claim_id(changes) {
        execute("UPDATE claim_ids SET next = max(next, ?)", params![next as i64])?;
    }
    Ok(())
}
