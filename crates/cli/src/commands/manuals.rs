//! `completions` and `manpages`, which are generated from the clap definitions.

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use clap_complete::Shell;

use crate::build_command;

#[derive(Args)]
pub struct Completions {
    /// The shell to generate the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // The generator would panic at a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut build_command(), "kuntur", &mut script);
        Ok(stdout().write_all(&script)?)
    }
}

#[derive(Args)]
pub struct Manpages {
    /// A directory such as ~/.local/share/man/man1; it is created if missing
    directory: PathBuf,
}

impl Manpages {
    pub fn run(self) -> Result<()> {
        let result = fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(build_command(), &self.directory));
        result.with_context(|| format!("cannot write the man pages in {}", self.directory.display()))
    }
}
