//! `version`.

use std::io::{Write, stdout};

use anyhow::Result;
use kuntur_model::version::{VERSION, format_condor_platform, format_condor_version};

use crate::condor_args::Dialect;

pub fn run(dialect: Dialect) -> Result<()> {
    let text = match dialect {
        Dialect::Kuntur => format!("kuntur {VERSION}"),
        Dialect::Condor => format!("{}\n{}", format_condor_version(), format_condor_platform()),
    };
    Ok(writeln!(stdout(), "{text}")?)
}
