//! `link`.

use std::io::{ErrorKind, Write, stdout};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::{OFFLINE_TOOLS, POOL_TOOLS};
use crate::output::print_notice;

#[derive(Args)]
pub struct Link {
    /// A directory on your PATH, such as ~/.local/bin; it is created if missing
    directory: PathBuf,
}

impl Link {
    pub fn run(self) -> Result<()> {
        let binary = env::current_exe().context("cannot find the running binary")?;
        let tools = POOL_TOOLS.iter().chain(&OFFLINE_TOOLS);
        let links: Vec<_> = tools.map(|tool| self.directory.join(format!("condor_{tool}"))).collect();
        for link in &links {
            ensure!(
                is_replaceable(link, &binary),
                "{} exists and is not a link to Kuntur, so no link was created; remove it, or name another directory",
                link.display()
            );
        }
        fs::create_dir_all(&self.directory).with_context(|| format!("cannot create {}", self.directory.display()))?;
        for link in &links {
            replace_link(link, &binary).with_context(|| format!("cannot create the link {}", link.display()))?;
        }
        self.warn_if_shadowed(&binary);
        let count = links.len();
        let directory = self.directory.display();
        Ok(writeln!(stdout(), "Linked {count} condor_* tools in {directory} to {}", binary.display())?)
    }

    fn warn_if_shadowed(&self, binary: &Path) {
        let path = env::var_os("PATH").unwrap_or_default();
        match env::split_paths(&path).map(|directory| directory.join("condor_q")).find(|tool| tool.exists()) {
            Some(first_tool) if first_tool.canonicalize().is_ok_and(|target| target == binary) => {}
            Some(first_tool) => print_notice(format_args!("warning: your PATH finds {} instead", first_tool.display())),
            None => print_notice(format_args!("warning: {} is not on your PATH", self.directory.display())),
        }
    }
}

/// Returns true if `link` does not exist, or points to any `kuntur` binary, even a deleted one.
fn is_replaceable(link: &Path, binary: &Path) -> bool {
    let is_kuntur = |target: PathBuf| target == binary || target.ends_with("kuntur");
    link.symlink_metadata().is_err() || link.read_link().is_ok_and(is_kuntur)
}

fn replace_link(link: &Path, binary: &Path) -> std::io::Result<()> {
    match fs::remove_file(link) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => symlink(binary, link),
    }
}
