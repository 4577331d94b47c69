//! Detected properties of the machine. The core count, memory size and host name are in the configuration instead.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kuntur_classad::Ad;
use kuntur_config::{Config, Error};
use sysinfo::System;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    /// The free space in the execute directory. `DISK` overrides it.
    pub disk_kib: i64,
    /// The `ID` and `VERSION_ID` of `/etc/os-release`, such as `ubuntu` and `24.04`.
    pub distribution: String,
    pub version: String,
    /// Whether `curl` is installed, which downloads input URLs.
    pub can_fetch_urls: bool,
    /// The properties of each usable GPU, or `None` if no GPU driver is installed.
    pub gpus: Option<Vec<Ad>>,
    pub confinement: Confinement,
    pub has_cgroups: bool,
    /// Slot attributes that the startd itself does not read, such as `Microarch`.
    pub description: Ad,
}

/// How jobs are isolated from the startd and from each other.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Confinement {
    /// No isolation, as in a personal pool.
    #[default]
    None,
    Accounts,
    Landlock,
    /// The startd runs only jobs with this `User`, which is its own account.
    OnlyUser(String),
}

impl Confinement {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Confinement::None => "None",
            Confinement::Accounts => "Accounts",
            Confinement::Landlock => "Landlock",
            Confinement::OnlyUser(_) => "OwnJobsOnly",
        }
    }
}

pub(crate) const URL_SCHEMES: &str = "http,https,ftp";

impl Machine {
    pub fn detect(execute_directory: &Path, gpus: Option<Vec<Ad>>) -> Result<Machine> {
        let disk = nix::sys::statvfs::statvfs(execute_directory);
        let disk = disk.with_context(|| format!("cannot measure the free space in {}", execute_directory.display()))?;
        Ok(Machine {
            disk_kib: (disk.blocks_available() as u128 * disk.fragment_size() as u128 / 1024) as i64,
            distribution: System::distribution_id(),
            version: System::os_version().unwrap_or_default(),
            can_fetch_urls: find_program("curl").is_some(),
            gpus,
            description: crate::description::describe_machine(),
            ..Machine::default()
        })
    }

    pub(crate) fn get_os_name(&self) -> String {
        kuntur_config::get_distribution_name(&self.distribution)
    }

    /// Returns the major and minor version numbers.
    pub(crate) fn get_os_version(&self) -> (i64, i64) {
        kuntur_config::parse_os_version(&self.version)
    }
}

/// Returns the absolute path of `name`, which is an absolute path or a program on `PATH`.
pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    let search_path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&search_path)
        .map(|directory| directory.join(name))
        .find(|path| path.is_absolute() && path.is_file())
}

/// Returns the directories that `knob` lists, each with whether it is writable.
pub(crate) fn get_directory_list(config: &Config, knob: &str) -> Result<Vec<(PathBuf, bool)>, Error> {
    let parse_entry = |entry: &String| {
        let (path, is_writable) = entry.strip_suffix(":ro").map_or((entry.as_str(), true), |path| (path, false));
        match path.starts_with('/') && Path::new(path).exists() {
            true => Ok((path.into(), is_writable)),
            false => Err(config.error(knob, format!("`{path}` is not an absolute path that exists"))),
        }
    };
    config.get_list(knob).iter().map(parse_entry).collect()
}

/// Returns `STARTD_NAME`, which is validated because it is used in file names.
pub(crate) fn get_startd_name(config: &Config) -> Result<String, Error> {
    let name: String = config.get_required("STARTD_NAME")?;
    let is_valid = name.len() <= 200 && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c));
    let message = "may have up to 200 letters, digits and the characters . _ - @";
    if is_valid { Ok(name) } else { Err(config.error("STARTD_NAME", message)) }
}
