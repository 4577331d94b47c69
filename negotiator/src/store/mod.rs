//! The negotiator's persistent state: accounts, tokens and open matches.

pub mod backup;
mod etcd;
mod records;
mod sqlite;

use anyhow::Result;
use kuntur_client::PoolDir;

pub(crate) use self::etcd::{Etcd, Leadership};
pub use self::records::{Change, MatchRecord, StoredState, Token};
pub use self::sqlite::Sqlite;

/// The name of the SQLite store in `KUNTUR_DIR`.
pub const STORE_FILE: &str = "negotiator.db";

/// A marker file in `KUNTUR_DIR`. If it exists, the state is in etcd and the SQLite store is stale.
pub(crate) const MOVED_TO_ETCD: &str = "moved-to-etcd";

pub(crate) fn has_moved_to_etcd(dir: &PoolDir) -> bool {
    dir.path().join(MOVED_TO_ETCD).exists()
}

pub trait Store {
    fn load(&self) -> Result<StoredState>;

    /// Stores `changes` durably. No message that depends on them may be sent unless this succeeds.
    fn commit(&mut self, changes: &[Change]) -> Result<()>;
}
