//! Reads and writes a snapshot directory, which Kuntur or HTCondor's tools may have created.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use kuntur_classad::{Ad, Format, Name};
use kuntur_config::{Config, knobs};
use kuntur_model::{attr, redact_attribute};

use super::Snapshot;
use super::ad_file::read_file;

/// The time at which the ads were read. `condor_q` adds it to every ad.
const SERVER_TIME: &str = "ServerTime";
/// Attributes other than the environment that may contain a password or a signed URL.
const SENSITIVE_ATTRIBUTES: [&str; 5] =
    ["Args", "Arguments", "TransferInput", "TransferOutputRemaps", "OutputDestination"];

impl Snapshot {
    /// Reads `slots.ads` and `jobs.ads` from `directory`, and `users.ads` and `pool.conf` if they exist.
    pub fn read(directory: &Path) -> Result<Snapshot> {
        let optional = |name| Some(directory.join(name)).filter(|path| path.exists());
        let config = optional("pool.conf").map(|path| Config::read(&path)).transpose()?.unwrap_or_default();
        let users = optional("users.ads").map(|path| read_file(&path)).transpose()?.unwrap_or_default();
        let (slots, jobs) = std::thread::scope(|threads| {
            let slots = threads.spawn(|| read_file(&directory.join("slots.ads")));
            let jobs = read_file(&directory.join("jobs.ads"));
            (slots.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), jobs)
        });
        let is_user = |account: &Ad| !account.holds("IsAccountingGroup");
        let users = users.into_iter().flat_map(split_accounts).filter(is_user).collect();
        Ok(Snapshot { config, slots: slots?, jobs: jobs?, users })
    }

    /// Returns the Unix time at which the snapshot was taken, if its ads record it.
    pub fn get_time(&self) -> Option<i64> {
        [&self.jobs, &self.slots].into_iter().find_map(|ads| ads.first()?.int(SERVER_TIME))
    }

    /// Writes the snapshot to the empty `directory`. Omits private job attributes, and all knobs except the
    /// negotiator's policy.
    pub fn write(&self, directory: &Path, now: i64) -> Result<()> {
        let private: Vec<Name> =
            attr::PRIVATE.iter().cloned().chain(attr::with_expanded_names(SENSITIVE_ATTRIBUTES)).collect();
        let redact = |ad: &Ad| {
            let kept = ad.iter().filter(|(name, _)| !private.contains(name));
            let redacted =
                kept.map(|(name, expr)| (name, redact_attribute(name, expr).unwrap_or_else(|| expr.clone())));
            redacted.collect::<Ad>().with(SERVER_TIME, now)
        };
        for (name, ads) in [("slots.ads", &self.slots), ("jobs.ads", &self.jobs), ("users.ads", &self.users)] {
            let mut file = BufWriter::new(File::create(directory.join(name))?);
            Format::Long.write_ads(&mut file, ads.iter().map(redact))?;
            file.flush()?;
        }
        Ok(fs::write(directory.join("pool.conf"), self.format_policy()?)?)
    }

    /// Formats `pool.conf` with macros expanded, so that it has the same meaning on any host.
    fn format_policy(&self) -> Result<String> {
        let config = self.config.for_daemon("NEGOTIATOR");
        let line = |name: &str, text: &str| format!("{name} = {}\n", text.replace('$', "$(DOLLAR)").replace('\n', " "));
        let policy = config.get_defined_knobs().into_iter().filter(|name| knobs::is_negotiator_policy(name));
        let lines: String = policy.map(|name| line(&name, &config.get_text(&name).unwrap_or_default())).collect();
        Ok(line("UID_DOMAIN", &self.build_policy()?.uid_domain) + &lines)
    }
}

/// Splits a combined ad into one ad per account. Without `-modular`, `condor_userprio -long` prints one ad with
/// `Name1`, `Priority1`, `Name2` and so on.
pub fn split_accounts(ad: Ad) -> Vec<Ad> {
    if ad.contains(&*attr::NAME) || !["Name1", "NumSubmittors"].into_iter().any(|name| ad.contains(name)) {
        return vec![ad];
    }
    let mut accounts = BTreeMap::<u64, Ad>::new();
    for (name, expr) in ad.iter() {
        let stem = name.as_str().trim_end_matches(|character: char| character.is_ascii_digit());
        if let Ok(number) = name.as_str()[stem.len()..].parse() {
            accounts.entry(number).or_default().set(stem, expr.clone());
        }
    }
    accounts.into_values().collect()
}
