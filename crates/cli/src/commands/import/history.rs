//! Adds the jobs of history files to the store of a stopped schedd.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kuntur_classad::Ad;
use kuntur_client::PoolDir;
use kuntur_model::attr;
use kuntur_protocol::Daemon;
use kuntur_schedd::STORE_FILE;
use kuntur_schedd::store::{HistoryImport, Store};
use kuntur_server::database;

use super::DomainMapper;
use crate::ad_files::scan_ads;
use crate::commands::ConfigFile;
use crate::output::text::format_job_count;

/// Returns the line that reports the result.
pub fn import_history(paths: &[PathBuf], mapper: &mut DomainMapper, config_file: &ConfigFile) -> Result<String> {
    let dir = PoolDir::from_env()?;
    let store_path = dir.path().join(STORE_FILE);
    ensure!(
        database::has_existed(&store_path),
        "no schedd has run in {}; start and stop it once, or set KUNTUR_DIR to its directory",
        dir.path().display()
    );
    let config = if dir.is_shared() { config_file.load_shared(&dir, "") } else { config_file.load() }?;
    let config = config.for_daemon("SCHEDD");
    mapper.pool_domain = config.get_required("UID_DOMAIN")?;
    let _lock = dir.lock(Daemon::Schedd).context("the history can be imported only while the schedd is stopped")?;
    let add_files = |import: &mut HistoryImport| {
        for path in paths {
            let summary = scan_ads(path, |job| import.add_job(&map_user(job, mapper)?))?;
            ensure!(!summary.is_truncated, "{} is truncated: its last ad is incomplete", path.display());
        }
        Ok(())
    };
    let counts = Store::open(&store_path)?.import_history(config.get_required("MAX_HISTORY_JOBS")?, add_files);
    let counts = counts.context("no job was imported")?;
    Ok(format!("Imported {}, and skipped {} that the history has", format_job_count(counts.added), counts.skipped))
}

fn map_user(mut job: Ad, mapper: &mut DomainMapper) -> Result<Ad> {
    if let Some(user) = job.string(&*attr::USER) {
        job.set(&*attr::USER, mapper.map_name(&user)?);
    }
    Ok(job)
}
