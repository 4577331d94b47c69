//! `drain`, `off`, `restart` and `vacate`.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{ArgGroup, Args};
use kuntur_client::PoolDir;
use kuntur_protocol::api::{GetConfig, MachineCommandRequest};
use kuntur_protocol::messages::{MachineCommand, VacateMode};

use super::{AlreadyReported, ConfigFile, create_admin_client};
use crate::output::{print_notice, text};

#[derive(Args)]
#[command(group = ArgGroup::new("mode"))]
pub struct Drain {
    /// Machines, each by its own name or that of one of its slots
    #[arg(required = true)]
    machines: Vec<String>,
    /// Give jobs their retirement time, and then their vacate time; this is the default
    #[arg(long, group = "mode")]
    graceful: bool,
    /// Give jobs only their vacate time
    #[arg(long, group = "mode")]
    quick: bool,
    /// Kill jobs immediately
    #[arg(long, group = "mode")]
    fast: bool,
    /// Accept jobs again as soon as the machine is empty
    #[arg(long, group = "completion")]
    resume_on_completion: bool,
    /// Stop the startd as soon as the machine is empty
    #[arg(long, group = "completion")]
    exit_on_completion: bool,
    /// Restart the startd as soon as the machine is empty
    #[arg(long, group = "completion")]
    restart_on_completion: bool,
    /// The reason to record in the slots' ads
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Stop draining, and accept jobs again
    #[arg(long, group = "mode", conflicts_with_all = ["completion", "reason"])]
    cancel: bool,
}

impl Drain {
    pub async fn run(self) -> Result<()> {
        let mode = match self {
            Drain { cancel: true, .. } => {
                return send_command(self.machines, MachineCommand::CancelDrain, "Cancelled the draining of").await;
            }
            Drain { fast: true, .. } => VacateMode::Fast,
            Drain { quick: true, .. } => VacateMode::Quick,
            _ => VacateMode::Graceful,
        };
        let reason = self.reason;
        let command = match self.exit_on_completion || self.restart_on_completion {
            true => MachineCommand::Stop { mode: Some(mode), restart: self.restart_on_completion, reason },
            false => MachineCommand::Drain { mode, resume: self.resume_on_completion, reason },
        };
        send_command(self.machines, command, "Draining").await
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("mode"), after_help = "`kuntur drain -cancel` withdraws the request.")]
pub struct Stop {
    /// Machines, each by its own name or that of one of its slots; by default, this host
    machines: Vec<String>,
    /// Another way to name a machine
    #[arg(long = "name", short, value_name = "NAME")]
    name_flags: Vec<String>,
    /// Let jobs run to their end
    #[arg(long, group = "mode")]
    peaceful: bool,
    /// Give jobs their retirement time, and then their vacate time; this is the default
    #[arg(long, group = "mode")]
    graceful: bool,
    /// Kill jobs immediately
    #[arg(long, group = "mode")]
    fast: bool,
    /// Act on the startd, which is the only daemon that this command can stop
    #[arg(long)]
    startd: bool,
    /// The same as -startd
    #[arg(long, value_parser = ["startd"], ignore_case = true)]
    daemon: Option<String>,
    /// The reason to record in the slots' ads
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Stop {
    pub async fn run(self, restart: bool) -> Result<()> {
        let mut machines = [self.machines, self.name_flags].concat();
        if machines.is_empty() {
            machines.push(get_local_startd_name().await?);
        }
        let mode = if self.fast { VacateMode::Fast } else { VacateMode::Graceful };
        let command = MachineCommand::Stop { mode: (!self.peaceful).then_some(mode), restart, reason: self.reason };
        send_command(machines, command, if restart { "Restarting" } else { "Stopping" }).await
    }
}

pub async fn get_local_startd_name() -> Result<String> {
    let dir = PoolDir::from_env()?;
    let config = match dir.is_shared() {
        true => ConfigFile::default().load_shared(&dir, "")?,
        false => create_admin_client()?.call(&GetConfig).await?,
    };
    Ok(config.for_daemon("STARTD").get_required("STARTD_NAME")?)
}

#[derive(Args)]
pub struct Vacate {
    /// Machines or slots
    #[arg(required_unless_present = "name_flags")]
    names: Vec<String>,
    /// Another way to name a machine or slot
    #[arg(long = "name", value_name = "NAME")]
    name_flags: Vec<String>,
    /// Give jobs their retirement time, and then their vacate time; this is the default
    #[arg(long, conflicts_with = "fast")]
    graceful: bool,
    /// Kill jobs immediately
    #[arg(long)]
    fast: bool,
}

impl Vacate {
    pub async fn run(self) -> Result<()> {
        let mode = if self.fast { VacateMode::Fast } else { VacateMode::Graceful };
        send_command([self.names, self.name_flags].concat(), MachineCommand::Vacate { slot: None, mode }, "Vacating")
            .await
    }
}

/// Sends `command` to each of `names`, continuing after a failure.
async fn send_command(names: Vec<String>, command: MachineCommand, confirmation: &str) -> Result<()> {
    let client = create_admin_client()?;
    let mut confirmations = String::new();
    let mut succeeded = true;
    for name in names {
        let display_name = text::escape_control_characters(&name).into_owned();
        let responses = match client.call(&MachineCommandRequest { name, command: command.clone() }).await {
            Ok(responses) => responses.0.into_iter().map(|(_, response)| response).collect(),
            Err(error) => vec![Err(format!("{error:#}"))],
        };
        for response in responses {
            succeeded &= response.is_ok();
            match response {
                Ok(notices) => {
                    for notice in &notices {
                        print_notice(format_args!("{display_name}: {}", text::escape_control_characters(notice)));
                    }
                    confirmations += &format!("{confirmation} {display_name}\n");
                }
                Err(reason) => {
                    print_notice(format_args!("error: {display_name}: {}", text::escape_control_characters(&reason)))
                }
            }
        }
    }
    AlreadyReported::unless(succeeded, stdout().write_all(confirmations.as_bytes()))
}
