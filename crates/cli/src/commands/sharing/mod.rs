//! The commands that create a shared pool and manage its membership.

pub mod join;
pub mod manager;
pub mod pass;
pub mod tokens;

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kuntur_client::PoolDir;
use kuntur_protocol::credentials::{Role, get_host_name};
use kuntur_protocol::membership::SCHEDD_PORT;

pub const CONFIG_FILE: &str = "pool.conf";

/// Returns the default knob values for a daemon of a shared pool, as configuration text.
pub fn build_default_config(dir: &PoolDir) -> Result<String> {
    let mut lines = format!("NEGOTIATOR_PORT = $(COLLECTOR_PORT)\nSCHEDD_PORT = {SCHEDD_PORT}\n");
    // Errors are ignored: other users cannot read the tokens, but may query the configuration.
    let find_joined_name = |role| Some(dir.load_credentials(role).ok()??.credential.identity.name);
    if let Some(name) = find_joined_name(Role::Machine) {
        writeln!(lines, "STARTD_NAME = {name}\nSTARTD.FULL_HOSTNAME = {}", get_host_name(&name))?;
    }
    if let Some(name) = find_joined_name(Role::Schedd) {
        writeln!(lines, "SCHEDD_NAME = {name}")?;
    }
    Ok(lines)
}

/// Returns the path of this host's default configuration file. Creates the file if it is missing, so that `reconfig`
/// can read it.
pub fn ensure_host_config_file(dir: &PoolDir) -> Result<PathBuf> {
    let path = dir.path().join(CONFIG_FILE);
    if !path.exists() {
        let text = "# This host's configuration. After a change, run `kuntur reconfig` on the manager.\n";
        fs::write(&path, text).with_context(|| format!("cannot create {}", path.display()))?;
    }
    Ok(path)
}
