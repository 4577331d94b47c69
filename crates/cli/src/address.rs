//! The `-name` and `-pool` flags, which every tool that calls a daemon accepts.
//!
//! `KUNTUR_DIR` alone selects the pool, so `-pool` is only validated: a command that is meant for another pool never
//! acts on this one. In a shared pool, `-name` selects a daemon or is rejected.

use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use clap::{Arg, ArgMatches, Command};
use kuntur_client::PoolDir;
use kuntur_config::Config;
use kuntur_protocol::membership::parse_host;

static SELECTED_DAEMON: OnceLock<String> = OnceLock::new();

/// The tools for which `-name` can select no daemon of a shared pool, each with the alternative.
const TOOLS_WITHOUT_SELECTION: [(&str, &str); 3] = [
    ("drain", "give the machine as an argument"),
    ("status", "give the machine as an argument, or use -constraint"),
    ("userprio", "the pool has one set of accounts, so omit -name"),
];
const COLLECTOR_PORT: &str = ":9618";
const OTHER_POOL_HINT: &str = "to reach another pool, set KUNTUR_DIR to its directory";

pub struct Address {
    tool: String,
    name: Option<String>,
    pool: Option<String>,
}

impl Address {
    pub fn add_flags(tool: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name).display_order(100);
        let name = flag("name").short('n').value_name("NAME");
        let name = match tool.get_name() {
            "reconfig" => name.help("Only this startd or schedd, or the daemons of this host"),
            "config_val" => name.help("In a shared pool, ask the startd of this machine"),
            tool if find_alternative(tool).is_some() => name.help("In a personal pool, fail unless this is its host"),
            _ => name.value_name("SCHEDD").help("The schedd to ask, if not this host's or the pool's only one"),
        };
        let has_own_name = ["off", "restart", "vacate"].contains(&tool.get_name());
        tool.args((!has_own_name).then_some(name))
            .arg(flag("pool").value_name("HOST").help("Fail unless this is the pool's manager"))
    }

    /// Returns `None` if neither flag was given.
    pub fn from_matches(matches: &ArgMatches) -> Option<Address> {
        let (tool, flags) = matches.subcommand()?;
        let [name, pool] = ["name", "pool"].map(|flag| flags.try_get_one::<String>(flag).ok().flatten().cloned());
        (name.is_some() || pool.is_some()).then_some(Address { tool: tool.to_owned(), name, pool })
    }

    /// Returns the value of `-name` in a shared pool.
    pub fn get_selected_daemon() -> Option<String> {
        SELECTED_DAEMON.get().cloned()
    }

    pub fn apply(self) -> Result<()> {
        let dir = PoolDir::from_env()?;
        if !dir.is_shared() {
            return self.check_personal_pool(&crate::commands::get_effective_config()?);
        }
        let managers = dir.load_membership()?.managers;
        if let Some(pool) = &self.pool {
            let is_this_pool = managers
                .iter()
                .flat_map(|manager| [manager, parse_host(manager)])
                .any(|manager| manager.eq_ignore_ascii_case(pool));
            ensure!(
                is_this_pool,
                "-pool {pool:?} is not this pool's manager, which is {}; {OTHER_POOL_HINT}",
                managers.join(" or ")
            );
        }
        if let Some(name) = self.name {
            if let Some(alternative) = find_alternative(&self.tool) {
                bail!("`{}` does not support -name in a shared pool; {alternative}", self.tool);
            }
            _ = SELECTED_DAEMON.set(name);
        }
        Ok(())
    }

    fn check_personal_pool(&self, config: &Config) -> Result<()> {
        let [schedd, host, short_host] =
            ["SCHEDD_NAME", "FULL_HOSTNAME", "HOSTNAME"].map(|knob| config.get_text(knob).unwrap_or_default());
        let is_host = |name: &str| {
            [&host, &short_host, "localhost", "127.0.0.1"].iter().any(|host_name| host_name.eq_ignore_ascii_case(name))
        };
        if let Some(name) = &self.name {
            let is_this_pool = name.eq_ignore_ascii_case(&schedd) || is_host(name);
            ensure!(is_this_pool, "-name {name:?} is not this pool's schedd, which is {schedd}; {OTHER_POOL_HINT}");
        }
        if let Some(pool) = &self.pool {
            let is_this_pool = is_host(pool.trim_suffix(COLLECTOR_PORT));
            ensure!(is_this_pool, "-pool {pool:?} is not this pool's host, which is {host}; {OTHER_POOL_HINT}");
        }
        Ok(())
    }
}

fn find_alternative(tool: &str) -> Option<&'static str> {
    TOOLS_WITHOUT_SELECTION.iter().find(|(name, _)| *name == tool).map(|(_, alternative)| *alternative)
}
