//! `config_val`.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use kuntur_protocol::api::MachineCommandRequest;
use kuntur_protocol::messages::{CommandResult, MachineCommand};

use super::machines::get_local_startd_name;
use super::{AlreadyReported, ConfigFile, create_admin_client, get_effective_config, run_single_threaded};
use crate::address::Address;
use crate::output::{buffered_stdout, print_notice, text};

#[derive(Args)]
#[command(after_help = "With no file, the values are those in force in the running pool, or else the defaults.")]
pub struct ConfigVal {
    /// The knobs to show; with -dump, substrings of their names
    #[arg(required_unless_present = "dump")]
    names: Vec<String>,
    /// Also show where each was set, and its text before macro expansion
    #[arg(long, short)]
    verbose: bool,
    /// Show every knob that has a value
    #[arg(long)]
    dump: bool,
    /// Ask a running startd: the one that -name selects, or else this host's
    #[arg(long, conflicts_with = "config")]
    startd: bool,
    #[command(flatten)]
    config: ConfigFile,
}

impl ConfigVal {
    pub fn run(self) -> Result<()> {
        let results = match self.startd || Address::get_selected_daemon().is_some() {
            true => run_single_threaded(self.query_startd())?,
            false => self.format_values()?,
        };
        let mut out = buffered_stdout();
        for result in &results {
            match result {
                Ok(values) => values.iter().try_for_each(|value| writeln!(out, "{value}"))?,
                Err(message) => print_notice(message),
            }
        }
        AlreadyReported::unless(results.iter().all(Result::is_ok), out.flush())
    }

    fn format_values(&self) -> Result<Vec<CommandResult>> {
        let config = if self.config.path().is_some() { self.config.load() } else { get_effective_config() }?;
        if self.dump {
            return Ok(vec![Ok(config.format_matching_definitions(&self.names, self.verbose))]);
        }
        Ok(self.names.iter().map(|name| config.format_value(name, self.verbose).map(|value| vec![value])).collect())
    }

    async fn query_startd(&self) -> Result<Vec<CommandResult>> {
        let startd = match Address::get_selected_daemon() {
            Some(name) => name,
            None => get_local_startd_name().await?,
        };
        let verbose = self.verbose;
        let commands = match self.dump {
            true => vec![MachineCommand::DumpConfig { substrings: self.names.clone(), verbose }],
            false => self.names.iter().cloned().map(|name| MachineCommand::ShowConfigValue { name, verbose }).collect(),
        };
        let client = create_admin_client()?;
        let escape = |line: &str| text::escape_control_characters(line).into_owned();
        let mut results = Vec::new();
        for command in commands {
            for (_, result) in client.call(&MachineCommandRequest { name: startd.clone(), command }).await?.0 {
                let lines = result.map(|values| values.join("\n").split('\n').map(escape).collect());
                results.push(lines.map_err(|message| escape(&message)));
            }
        }
        Ok(results)
    }
}
