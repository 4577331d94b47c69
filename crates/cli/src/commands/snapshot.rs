//! `snapshot`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use kuntur_model::Clock;
use kuntur_protocol::api::GetConfig;

use super::create_client;
use crate::atomic_directory::AtomicDirectory;
use crate::output::{print_notice, text};

#[derive(Args)]
#[command(after_help = "It omits jobs' environments, arguments and lists of files, and holds no key or token.")]
pub struct Snapshot {
    /// A directory that does not exist yet
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Snapshot {
    pub async fn run(self) -> Result<()> {
        let directory = AtomicDirectory::new(&self.directory)?;
        let client = create_client()?;
        let path = self.directory.display();
        let config = client.call(&GetConfig).await?;
        let (pool, failed_schedds) = kuntur_analysis::Snapshot::fetch(&client, config, None).await?;
        for (schedd, error) in failed_schedds {
            print_notice(text::escape_control_characters(&format!(
                "warning: the jobs of {schedd} are left out: {error:#}"
            )));
        }
        let result = directory.create_with(|staging_directory| pool.write(staging_directory, Clock::unix()));
        result.with_context(|| format!("cannot save the pool in {path}"))?;
        let [slots, jobs, users] = [&pool.slots, &pool.jobs, &pool.users].map(Vec::len);
        Ok(writeln!(stdout(), "Saved {slots} slot(s), {jobs} job(s) and {users} account(s) in {path}")?)
    }
}
