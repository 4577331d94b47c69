//! Reads the main file, and the files that `LOCAL_CONFIG_DIR` and `LOCAL_CONFIG_FILE` name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;

use crate::load::Loader;
use crate::macros::{self, Definition, Scope, StatementHandler, expand, read_command_output, read_file, split_list};
use crate::{Error, Origin, Setting};

/// The suffixes of scripts, and of editors' and package managers' backups, which are skipped in a directory.
const IGNORED_SUFFIXES: &str = "~ # .bak .swp .rpmnew .rpmsave .dpkg-old .dpkg-new .dpkg-dist .cfsaved .sh .py .pl";

/// Reads the file at `path` or, if it is a directory, its files.
pub(crate) fn read_path(loader: &mut Loader, path: &Path, referrer: &Origin) -> Result<(), Error> {
    let files = if path.is_dir() { list_config_files(loader, path, referrer)? } else { vec![path.to_owned()] };
    for file in files {
        let text = read_file(&file).map_err(|error| referrer.error(error))?;
        macros::read(&text, &Origin::new(&file.display().to_string()), loader)?;
    }
    Ok(())
}

/// A local file may name further ones. Each is read once.
pub(crate) fn read_local_files(loader: &mut Loader) -> Result<(), Error> {
    let mut visited = BTreeSet::new();
    loop {
        let visited_count = visited.len();
        for knob in ["LOCAL_CONFIG_DIR", "LOCAL_CONFIG_FILE"] {
            read_listed_sources(loader, knob, &mut visited)?;
        }
        if visited.len() == visited_count {
            return Ok(());
        }
    }
}

fn read_listed_sources(loader: &mut Loader, knob: &str, visited: &mut BTreeSet<PathBuf>) -> Result<(), Error> {
    let Some((text, origin)) = get_value::<String>(loader, knob)? else { return Ok(()) };
    let base_directory = loader.get_base_directory().to_owned();
    if let Some(command) = text.strip_suffix('|') {
        if !visited.insert(command.into()) {
            return Ok(());
        }
        let output = read_command_output(command, &base_directory).map_err(|message| origin.error(message))?;
        return macros::read(&output, &Origin::new(&format!("the output of `{}`", command.trim())), loader);
    }
    for path in split_list(&text).map(|name| base_directory.join(name)) {
        if !visited.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
            continue;
        }
        let is_missing = matches!(path.try_exists(), Ok(false));
        if is_missing && knob == "LOCAL_CONFIG_DIR" {
            loader.warn(origin.warning(format!("{knob}: {} does not exist, and is skipped", path.display())));
        } else if !is_missing || get_value(loader, "REQUIRE_LOCAL_CONFIG_FILE")?.is_none_or(|(flag, _)| flag) {
            read_path(loader, &path, &origin)?;
        }
    }
    Ok(())
}

/// Returns the value that `knob` has so far, and where it was set.
fn get_value<T: Setting>(loader: &Loader, knob: &str) -> Result<Option<(T, Origin)>, Error> {
    let Some(Definition { text, origin, .. }) = loader.state().macros.get(knob) else { return Ok(None) };
    let text = expand(text, origin, loader)?;
    let value = (!text.is_empty()).then(|| T::parse(&text)).transpose();
    Ok(value.map_err(|message| origin.error(format!("{knob}: {message}")))?.map(|value| (value, origin.clone())))
}

fn list_config_files(loader: &Loader, directory: &Path, referrer: &Origin) -> Result<Vec<PathBuf>, Error> {
    let excluded_names = get_value::<Regex>(loader, "LOCAL_CONFIG_DIR_EXCLUDE_REGEXP")?;
    let entries = std::fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> =
        entries.map_err(|error| referrer.error(format!("cannot read {}: {error}", directory.display())))?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let is_excluded = name.starts_with(['.', '#'])
            || IGNORED_SUFFIXES.split(' ').any(|suffix| name.ends_with(suffix))
            || excluded_names.as_ref().is_some_and(|(regex, _)| matches!(regex.is_match(&*name), Ok(true)));
        !file.is_dir() && !is_excluded
    });
    files.sort();
    Ok(files)
}

impl Setting for Regex {
    fn parse(text: &str) -> Result<Self, String> {
        Regex::new(text).map_err(|error| format!("not a regular expression: {error}"))
    }
}
