//! The executable. One that could not start fails the submission.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use kuntur_config::{Error, format_suggestion};
use kuntur_model::attr;

use super::files::{get_file_metadata, get_iwd, set_path, should_check_file, to_absolute_path};
use super::transfer::{TransferMode, reject_url};
use super::universe::Universe;
use crate::commands;
use crate::job::JobBuilder;

/// Linux reads no more than this of a script's first line.
const INTERPRETER_LINE_BYTES: u64 = 256;

/// The executable is relative to the directory that submit runs in. With `transfer_executable = false` it is relative to
/// the job's working directory.
pub fn set_executable(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let has_image = Universe::from_job(job)?.has_image();
    let transfer = TransferMode::from_job(job)?;
    // This validates the command even for a job without an executable.
    job.get_bool(commands::TRANSFER_EXECUTABLE)?;
    let value = match (job.get_value(commands::EXECUTABLE)?, job.get_value(commands::SHELL)?) {
        (Some(value), None) => value,
        (Some(_), Some(shell)) => return Err(shell.error("set shell or executable, not both")),
        (None, Some(_)) => return set_untransferred_executable(job, Path::new("/bin/sh")),
        // The image's entry point runs.
        (None, None) if has_image => return set_untransferred_executable(job, Path::new("")),
        (None, None) => return Err(missing_executable_error(job)),
    };
    reject_url(&value, &value.text)?;
    if !is_local_file(job, &value.text)? {
        // A relative name is then resolved in the image or the scratch directory.
        if has_image || transfer == TransferMode::Yes || value.text.starts_with('/') {
            return set_untransferred_executable(job, Path::new(&*value.text));
        }
        let remote_directory = job.get_value(commands::REMOTE_INITIALDIR)?.map_or_default(|directory| directory.text);
        return set_untransferred_executable(
            job,
            &to_absolute_path(&get_iwd(job)?.join(&*remote_directory), &value.text),
        );
    }
    let path = to_absolute_path(&job.options.submit_directory, &value.text);
    let is_copied = transfer == TransferMode::Yes;
    if should_check_file(job, &value.text)? && job.cache.checked_executables.insert((path.clone(), is_copied)) {
        check_executable(&path, is_copied).map_err(|error| {
            let hint = if error.kind() == io::ErrorKind::NotFound {
                format_not_found_hint(job, &value.text)
            } else {
                String::new()
            };
            value.error(format!("{}: {error}{hint}", path.display()))
        })?;
    }
    set_path(job, &*attr::CMD, &path)
}

/// Returns the size of the executable in bytes, or 0 if submit cannot read it or the job does not take it from here.
pub fn measure_executable(job: &mut JobBuilder<'_>) -> Result<u64, Error> {
    let Some(value) = job.get_value(commands::EXECUTABLE)? else { return Ok(0) };
    if !should_check_file(job, &value.text)? || !is_local_file(job, &value.text)? {
        return Ok(0);
    }
    if let Some(size) = job.cache.executable_sizes.get(&*value.text) {
        return Ok(*size);
    }
    let size = job.options.submit_directory.join(&*value.text).metadata().map_or(0, |metadata| metadata.len());
    job.cache.executable_sizes.insert(value.text.into_owned(), size);
    Ok(size)
}

/// Returns whether the executable `name` is a file on this host, and not only on the machine or in the image.
fn is_local_file(job: &JobBuilder<'_>, name: &str) -> Result<bool, Error> {
    let is_in_image = name.starts_with('/') && Universe::from_job(job)?.has_image();
    Ok(job.get_bool(commands::TRANSFER_EXECUTABLE)?.unwrap_or(!is_in_image))
}

/// Sets an executable that need only exist on the execute machine.
fn set_untransferred_executable(job: &mut JobBuilder<'_>, path: &Path) -> Result<(), Error> {
    job.set("TransferExecutable", false);
    set_path(job, &*attr::CMD, path)
}

fn missing_executable_error(job: &JobBuilder<'_>) -> Error {
    let is_misspelling = |name: &str| !format_suggestion(name, ["executable"]).is_empty();
    match job.variables.macros.iter().find(|definition| is_misspelling(&definition.name)) {
        Some(definition) => {
            definition.origin.error(format!("{} is not a submit command; did you mean executable?", definition.name))
        }
        None => job.origin.error("the job has no executable; name one before this line: executable = PROGRAM"),
    }
}

/// Returns the likely fix for a missing executable, as a message suffix.
fn format_not_found_hint(job: &JobBuilder<'_>, name: &str) -> String {
    let search_path = job.options.environment.get("PATH").map_or("", String::as_str);
    match std::env::split_paths(search_path).map(|directory| directory.join(name)).find(|path| path.is_file()) {
        Some(found) => format!("; PATH is not searched, so write {}", found.display()),
        None if name.contains(' ') => "; the text after the executable's path belongs in arguments".to_owned(),
        None => "; if it exists only on the execute machines, add transfer_executable = false".to_owned(),
    }
}

/// If `is_copied`, the file needs no execute permission, because the transfer sets it.
fn check_executable(path: &Path, is_copied: bool) -> io::Result<()> {
    let metadata = get_file_metadata(path)?;
    if !metadata.is_file() || (!is_copied && metadata.permissions().mode() & 0o111 == 0) {
        return Err(io::Error::other("it is not an executable file; try chmod +x"));
    }
    let mut header = Vec::new();
    // An executable that is not readable cannot be a script.
    if let Ok(file) = File::open(path) {
        file.take(INTERPRETER_LINE_BYTES).read_to_end(&mut header)?;
    }
    let line = header.split(|byte| *byte == b'\n').next().unwrap_or_default();
    if line.starts_with(b"#!") && line.contains(&b'\r') {
        return Err(io::Error::other(
            "the script has CRLF line endings, so its interpreter would not be found; try dos2unix",
        ));
    } else if line.starts_with("\u{feff}#!".as_bytes()) {
        return Err(io::Error::other(
            "the script starts with a byte-order mark, which hides its #! line; try dos2unix",
        ));
    }
    Ok(())
}
