//! The one binary: `kuntur`, and HTCondor's tools when it is called through a link named `condor_q` and so on.
//!
//! - [`condor_args`] rewrites HTCondor-style arguments into the form that clap parses, and [`condor_flags`] lists
//!   the flags that Kuntur lacks.
//! - [`address`] reads the flags that name a pool or a schedd.
//! - [`commands`] has a module for each command, and [`output`] the layouts that they share.
//! - [`pool`] runs the three daemons in one process.

mod ad_files;
mod address;
mod atomic_directory;
mod commands;
mod condor_args;
mod condor_flags;
mod output;
mod pool;
mod restart;
mod selection;

use std::process::ExitCode;
use std::{env, io};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::address::Address;
use crate::commands::{AlreadyReported, Command, POOL_TOOLS};
use crate::condor_args::Dialect;

/// A batch scheduler that reads HTCondor's files
#[derive(Parser)]
#[command(name = "kuntur", version, after_help = AFTER_HELP)]
struct Kuntur {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "Flags take one dash or two, and may be shortened.
KUNTUR_DIR is the pool's directory, and KUNTUR_CONFIG names its configuration; neither is needed.";

fn main() -> ExitCode {
    if env::args_os().nth(1).is_some_and(|first| first == "starter") {
        return kuntur_startd::starter_main();
    }
    run().map_or_else(report_error, |()| ExitCode::SUCCESS)
}

fn run() -> Result<()> {
    let dialect = Dialect::from_program_name(&env::args_os().next().unwrap_or_default());
    output::colour::configure(dialect);
    let mut command = build_command();
    let arguments = condor_args::normalise(&mut command, env::args_os())?;
    let matches = command.try_get_matches_from(arguments)?;
    if let Some(address) = Address::from_matches(&matches) {
        address.apply()?;
    }
    Kuntur::from_arg_matches(&matches)?.command.run(dialect)
}

fn build_command() -> clap::Command {
    Kuntur::command().mut_subcommands(|command| {
        let takes_address = POOL_TOOLS.contains(&command.get_name()) || command.get_name() == "why";
        if takes_address { Address::add_flags(command) } else { command }
    })
}

fn report_error(error: anyhow::Error) -> ExitCode {
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        drop(usage.print());
        return ExitCode::from(u8::from(usage.use_stderr()));
    }
    // The reader, such as `head`, closed the pipe, which is not a failure.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if !error.is::<AlreadyReported>() {
        output::print_notice(format_args!("error: {error:#}"));
    }
    ExitCode::FAILURE
}
