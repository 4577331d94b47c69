//! Reads ads from files, for the queries that need no pool and for `import`.

mod history;
mod user_log;

pub use self::history::{read_newest_first, scan_ads};
pub use self::user_log::UserLog;
