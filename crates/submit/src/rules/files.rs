//! A job's initial directory, standard streams and event log. A path that the job could not use fails the submission.

use std::io;
use std::path::{Path, PathBuf};

use kuntur_classad::Name;
use kuntur_config::Error;
use kuntur_model::attr::NULL_DEVICE;
use kuntur_model::{Umask, attr};

use super::transfer::{TransferMode, reject_url};
use crate::command_value::CommandValue;
use crate::commands::{self, Command};
use crate::job::JobBuilder;

pub fn set_initial_directory(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let mut directory = get_iwd(job)?;
    if should_check_file(job, "")?
        && let Some(value) = job.get_value(commands::INITIALDIR)?
    {
        check_directory(job, "", &value)?;
    }
    if let Some(value) = job.get_value(commands::REMOTE_INITIALDIR)? {
        let remote = to_absolute_path(&directory, &value.text);
        if remote != directory && TransferMode::from_job(job)? != TransferMode::No {
            return Err(value.error("a directory other than initialdir needs should_transfer_files = NO"));
        }
        directory = remote;
        set_path(job, "RemoteIwd", &directory)?;
    }
    set_path(job, &*attr::IWD, &directory)
}

pub fn set_umask(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if let Some(bits) = job.options.umask.get_bits() {
        job.set(Umask::ATTRIBUTE, i64::from(bits));
    }
    Ok(())
}

pub fn set_input(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    if let Some(input) = job.get_value(commands::INPUT)?.filter(|input| input.text != NULL_DEVICE) {
        for destination in [job.get_value(commands::OUTPUT)?, job.get_value(commands::ERROR)?].into_iter().flatten() {
            if destination.text == input.text && TransferMode::from_job(job)? != TransferMode::Yes {
                return Err(
                    destination.error("this would truncate the job's input before it is read; choose another file")
                );
            }
        }
    }
    set_stream(job, commands::INPUT, commands::TRANSFER_INPUT, "In", check_source)
}

pub fn set_output(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    set_stream(job, commands::OUTPUT, commands::TRANSFER_OUTPUT, "Out", check_destination)
}

pub fn set_error(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    set_stream(job, commands::ERROR, commands::TRANSFER_ERROR, "Err", check_destination)
}

pub fn set_log(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    job.set_from_commands(&[(commands::LOG_XML, &*attr::USER_LOG_USE_XML)], CommandValue::parse::<bool>)?;
    let Some(value) = job.get_value(commands::LOG)? else { return Ok(()) };
    if value.text.contains(kuntur_model::NODE_PLACEHOLDER) {
        return Err(value.error("a gang has one log, so its name cannot use $(Node)"));
    }
    if value.text.contains("$$(") {
        return Err(value.error("the log is written before the job is matched, so it cannot use $$(...)"));
    }
    check_destination(job, &value)?;
    set_path(job, &*attr::USER_LOG, &to_absolute_path(&get_iwd(job)?, &value.text))
}

/// A stream that is not transferred is a file on the execute machine, so it is not checked.
fn set_stream(
    job: &mut JobBuilder<'_>,
    command: Command,
    transfer_command: Command,
    attribute: &'static str,
    check: fn(&mut JobBuilder<'_>, &CommandValue<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    let Some(value) = job.get_value(command)? else {
        job.set(attribute, NULL_DEVICE);
        return Ok(());
    };
    if job.get_bool(transfer_command)? != Some(false) {
        check(job, &value)?;
    }
    if job.get_value(commands::REMOTE_INITIALDIR)?.is_some() {
        return set_path(job, attribute, &to_absolute_path(&get_iwd(job)?, &value.text));
    }
    job.set(attribute, &*value.text);
    Ok(())
}

/// Returns whether to check the file `name` at submit time. A name with `$$(...)` is not known until the job is
/// matched.
pub fn should_check_file(job: &JobBuilder<'_>, name: &str) -> Result<bool, Error> {
    Ok(job.get_bool(commands::SKIP_FILECHECKS)? != Some(true) && !job.variables.is_untrusted && !name.contains("$$("))
}

fn check_source(job: &mut JobBuilder<'_>, value: &CommandValue<'_>) -> Result<(), Error> {
    reject_url(value, &value.text)?;
    let path = get_iwd(job)?.join(&*value.text);
    if should_check_file(job, &path.to_string_lossy())? {
        get_file_metadata(&path).map_err(|error| value.error(format!("{}: {error}", path.display())))?;
    }
    Ok(())
}

fn check_destination(job: &mut JobBuilder<'_>, value: &CommandValue<'_>) -> Result<(), Error> {
    reject_url(value, &value.text)?;
    let (directory, file) = value.text.split_at(value.text.rfind('/').map_or(0, |slash| slash + 1));
    // Only the first job's file is checked, since a `stat` costs more than building a job.
    if file.is_empty() || (job.is_first && !job.variables.is_untrusted && get_iwd(job)?.join(&*value.text).is_dir()) {
        return Err(value.error(format!("{} is a directory, not a file", value.text)));
    }
    check_directory(job, directory, value)
}

pub fn get_iwd(job: &JobBuilder<'_>) -> Result<PathBuf, Error> {
    let submit_directory = &job.options.submit_directory;
    Ok(job
        .get_value(commands::INITIALDIR)?
        .map_or_else(|| submit_directory.clone(), |value| to_absolute_path(submit_directory, &value.text)))
}

/// Drops `.` components, but keeps `..`, whose meaning depends on symbolic links.
pub fn to_absolute_path(base: &Path, path: &str) -> PathBuf {
    base.join(path).components().collect()
}

pub fn set_path(job: &mut JobBuilder<'_>, attribute: impl Into<Name>, path: &Path) -> Result<(), Error> {
    let text = path.to_str().ok_or_else(|| job.origin.error(format!("the path {} is not UTF-8", path.display())))?;
    job.set(attribute, text);
    Ok(())
}

/// `directory` is relative to `initialdir`.
fn check_directory(job: &mut JobBuilder<'_>, directory: &str, value: &CommandValue<'_>) -> Result<(), Error> {
    if !should_check_file(job, "")? {
        return Ok(());
    }
    let cache_key = (job.get_value(commands::INITIALDIR)?.map(|base| base.text.into_owned()), directory.to_owned());
    if job.cache.checked_directories.insert(cache_key) {
        let path = to_absolute_path(&get_iwd(job)?, directory);
        if should_check_file(job, &path.to_string_lossy())? && !path.is_dir() {
            return Err(value.error(format!("there is no directory {}; create it with mkdir -p", path.display())));
        }
    }
    Ok(())
}

pub fn get_file_metadata(path: &Path) -> io::Result<std::fs::Metadata> {
    let metadata = path.metadata()?;
    if metadata.is_dir() { Err(io::Error::other("it is a directory, not a file")) } else { Ok(metadata) }
}
