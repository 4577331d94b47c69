//! `import`: takes over the accounts or the job history of an HTCondor pool.

mod accounts;
mod history;

use std::collections::BTreeSet;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

use super::{ConfigFile, run_single_threaded};
use crate::output::print_warnings;

#[derive(Args)]
#[command(after_help = "Accounts need a running negotiator. The history needs this host's schedd to be stopped.")]
pub struct Import {
    kind: ImportKind,
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A domain in the files to replace with this pool's UID_DOMAIN; may be repeated. By default, the only one
    #[arg(long = "domain", value_name = "DOMAIN")]
    domains: Vec<String>,
    /// Overwrite the accounts that already exist
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    config: ConfigFile,
}

#[derive(Clone, ValueEnum)]
enum ImportKind {
    /// What `condor_userprio -allusers -long` printed
    Accounts,
    /// HTCondor's history files, or what `condor_history -long` printed
    History,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let mut mapper = DomainMapper { domains: self.domains, ..DomainMapper::default() };
        let report = match self.kind {
            ImportKind::Accounts => {
                run_single_threaded(accounts::import_accounts(&self.files, &mut mapper, self.replace))?
            }
            ImportKind::History => {
                ensure!(!self.replace, "-replace applies only to accounts");
                history::import_history(&self.files, &mut mapper, &self.config)?
            }
        };
        let pool_domain = &mapper.pool_domain;
        print_warnings(mapper.unmapped_domains.iter().map(|domain| {
            format!("the names in {domain} were kept; this pool's jobs are charged only to names in {pool_domain}")
        }));
        Ok(writeln!(stdout(), "{report}")?)
    }
}

/// Moves user names into the pool's domain.
#[derive(Default)]
struct DomainMapper {
    pool_domain: String,
    /// The domains to replace. If it is empty, the input may have only one besides `pool_domain`.
    domains: Vec<String>,
    inferred_domain: Option<String>,
    unmapped_domains: BTreeSet<String>,
}

impl DomainMapper {
    fn map_name(&mut self, name: &str) -> Result<String> {
        let (user, domain) = name.rsplit_once('@').unwrap_or((name, &self.pool_domain));
        let is_domain = |other: &String| other.eq_ignore_ascii_case(domain);
        if !is_domain(&self.pool_domain) && !self.domains.iter().any(is_domain) {
            if !self.domains.is_empty() {
                self.unmapped_domains.insert(domain.to_owned());
                return Ok(name.to_owned());
            }
            let first_domain = self.inferred_domain.get_or_insert_with(|| domain.to_owned());
            if !is_domain(first_domain) {
                bail!(
                    "there are users in both {first_domain:?} and {domain:?}; give -domain DOMAIN for each domain that \
                     becomes {}",
                    self.pool_domain
                );
            }
        }
        Ok(format!("{user}@{}", self.pool_domain))
    }
}
