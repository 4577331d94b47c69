//! `reconfig`.

use std::collections::HashSet;
use std::io::{Write, stdout};

use anyhow::Result;
use kuntur_client::PoolDir;
use kuntur_protocol::api::Reconfig;

use super::{AlreadyReported, create_admin_client};
use crate::address::Address;
use crate::output::print_notice;

pub async fn run() -> Result<()> {
    let responses = create_admin_client()?.call(&Reconfig(Address::get_selected_daemon())).await?.0;
    let is_shared = PoolDir::from_env()?.is_shared();
    let mut confirmations = String::new();
    let mut seen_warnings = HashSet::new();
    for (daemon, response) in &responses {
        match response {
            Ok(warnings) => {
                // The daemons of a personal pool read the same file, so their warnings are duplicates.
                let new_warnings = warnings.iter().filter(|warning| seen_warnings.insert(*warning) || is_shared);
                let prefix = if is_shared { format!("{daemon}: ") } else { String::new() };
                for warning in new_warnings {
                    print_notice(format_args!("warning: {prefix}{warning}"));
                }
                confirmations += &format!("Reconfigured {daemon}\n");
            }
            Err(reason) => print_notice(format_args!("error: {daemon} keeps its old configuration: {reason}")),
        }
    }
    AlreadyReported::unless(
        responses.iter().all(|(_, response)| response.is_ok()),
        stdout().write_all(confirmations.as_bytes()),
    )
}
