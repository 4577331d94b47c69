//! File transfer: whether it is used, for which files, and when.

use std::io;
use std::path::Path;

use kuntur_config::Error;
use kuntur_model::attr;
use kuntur_model::file_lists::{MAX_ENTRIES, parse_file_list, parse_remap_list};
use kuntur_model::sparse::count_data_bytes;
use walkdir::WalkDir;

use super::files::{get_iwd, should_check_file};
use super::universe::Universe;
use crate::command_value::CommandValue;
use crate::commands::{self, Command};
use crate::job::JobBuilder;

const BOOLEAN_COMMANDS: [(Command, &str); 6] = [
    (commands::PRESERVE_RELATIVE_PATHS, "PreserveRelativePaths"),
    (commands::STREAM_OUTPUT, "StreamOut"),
    (commands::STREAM_ERROR, "StreamErr"),
    (commands::TRANSFER_INPUT, "TransferIn"),
    (commands::TRANSFER_OUTPUT, "TransferOut"),
    (commands::TRANSFER_ERROR, "TransferErr"),
];
const ON_EXIT: &str = "ON_EXIT";
const ON_EXIT_OR_EVICT: &str = "ON_EXIT_OR_EVICT";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TransferMode {
    Yes,
    No,
    IfNeeded,
}

impl TransferMode {
    pub fn from_job(job: &JobBuilder<'_>) -> Result<Self, Error> {
        let value = job.get_value(commands::SHOULD_TRANSFER_FILES)?;
        if Universe::from_job(job)? == Universe::Local {
            return Ok(Self::No);
        }
        let Some(value) = value else {
            return Ok(if get_output_timing(job)? == ON_EXIT_OR_EVICT { Self::Yes } else { Self::IfNeeded });
        };
        match value.strip_quotes().to_ascii_uppercase().as_str() {
            "YES" | "TRUE" => Ok(Self::Yes),
            "NO" | "FALSE" => Ok(Self::No),
            "IF_NEEDED" => Ok(Self::IfNeeded),
            _ => Err(value.unsupported_error("YES, NO or IF_NEEDED")),
        }
    }
}

fn get_output_timing(job: &JobBuilder<'_>) -> Result<&'static str, Error> {
    job.get_choice(commands::WHEN_TO_TRANSFER_OUTPUT, &[ON_EXIT, ON_EXIT_OR_EVICT, "ON_SUCCESS"])
}

pub fn set_transfer_mode(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let transfer = TransferMode::from_job(job)?;
    let timing = get_output_timing(job)?;
    if let Some(value) = job.get_value(commands::WHEN_TO_TRANSFER_OUTPUT)?.filter(|_| timing != ON_EXIT) {
        check_transfer_enabled(job, &value)?;
        if timing == ON_EXIT_OR_EVICT && transfer == TransferMode::IfNeeded {
            return Err(value.error("ON_EXIT_OR_EVICT needs should_transfer_files = YES"));
        }
    }
    let mode_name = match transfer {
        TransferMode::Yes => "YES",
        TransferMode::No => "NO",
        TransferMode::IfNeeded => "IF_NEEDED",
    };
    job.set(&*attr::SHOULD_TRANSFER_FILES, mode_name);
    if transfer != TransferMode::No {
        job.set("WhenToTransferOutput", timing);
    }
    job.set("FileSystemDomain", job.options.config.get_required::<String>("FILESYSTEM_DOMAIN")?.as_str());
    job.set_from_commands(&BOOLEAN_COMMANDS, CommandValue::parse::<bool>)
}

/// Each run replaces stdout and stderr. HTCondor can append to them instead, but only with `ON_EXIT_OR_EVICT`.
pub fn check_restart_mode(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    match job.get_value(commands::ERASE_OUTPUT_AND_ERROR_ON_RESTART)? {
        Some(value) if !value.parse::<bool>()? && get_output_timing(job)? == ON_EXIT_OR_EVICT => Err(value.error(
            "false is not supported, because each run replaces stdout and stderr; \
             have the job append to an output file, which ON_EXIT_OR_EVICT keeps",
        )),
        _ => Ok(()),
    }
}

pub fn set_input_files(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let Some(value) = job.get_value(commands::TRANSFER_INPUT_FILES)? else { return Ok(()) };
    let names: Vec<_> = split_file_list(&value).collect();
    if names.is_empty() {
        return Ok(());
    }
    check_transfer_enabled(job, &value)?;
    measure_inputs(job)?;
    if names.iter().any(|name| get_url_scheme(name).is_some()) {
        warn_unless_always_transferred(job, &value, "fetches no URL")?;
    }
    job.set("TransferInput", names.join(","));
    Ok(())
}

pub fn set_output_files(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let Some(value) = job.get_value(commands::TRANSFER_OUTPUT_FILES)? else { return Ok(()) };
    let names: Vec<_> = split_file_list(&value).collect();
    if !names.is_empty() {
        check_transfer_enabled(job, &value)?;
    }
    for name in &names {
        reject_url(&value, name)?;
    }
    if names.iter().any(|name| name.contains('*')) {
        job.warn(
            &value,
            "patterns are not expanded; name the files or their directory, or remove this line to transfer all new files",
        );
    }
    job.set("TransferOutput", names.join(","));
    Ok(())
}

pub fn set_output_remaps(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let Some(value) = job.get_value(commands::TRANSFER_OUTPUT_REMAPS)? else { return Ok(()) };
    let malformed = |pair: &str| value.error(format!("expected \"name = path; name = path\", not `{pair}`"));
    for pair in parse_remap_list(value.strip_quotes()) {
        let (name, path) = pair.map_err(malformed)?;
        reject_url(&value, &path)?;
        if name.contains('"') || path.contains('"') {
            return Err(malformed(&format!("{name} = {path}")));
        }
    }
    warn_unless_always_transferred(job, &value, "has no output renamed")?;
    job.set("TransferOutputRemaps", value.strip_quotes());
    Ok(())
}

/// Returns the total bytes of `transfer_input_files`. Fails if one does not exist.
pub fn measure_inputs(job: &mut JobBuilder<'_>) -> Result<u64, Error> {
    let Some(value) = job.get_value(commands::TRANSFER_INPUT_FILES)? else { return Ok(0) };
    let directory = get_iwd(job)?;
    let mut bytes = 0;
    for name in split_file_list(&value) {
        if get_url_scheme(name).is_some() || !should_check_file(job, name)? {
            continue;
        }
        let path = directory.join(name);
        if !job.cache.input_sizes.contains_key(path.as_os_str()) {
            let size = measure_path(&path)
                .map_err(|error| value.error(format!("{}: {error}{}", path.display(), get_input_hint(name))))?;
            job.cache.input_sizes.insert(path.clone().into(), size);
        }
        bytes += job.cache.input_sizes[path.as_os_str()];
    }
    Ok(bytes)
}

fn measure_path(path: &Path) -> io::Result<u64> {
    let metadata = path.metadata()?;
    if !metadata.is_dir() {
        return Ok(count_data_bytes(path, &metadata));
    }
    let entries = WalkDir::new(path).follow_links(true).into_iter().take(MAX_ENTRIES);
    let files = entries.flatten().filter(|entry| entry.file_type().is_file());
    Ok(files.filter_map(|file| Some(count_data_bytes(file.path(), &file.path().metadata().ok()?))).sum())
}

fn get_input_hint(name: &str) -> &'static str {
    if name.contains('*') {
        "; patterns are not expanded, so name the files or their directory"
    } else if name.contains(' ') {
        "; put commas between the names"
    } else {
        "; if it is created before the job starts, add skip_filechecks = true"
    }
}

/// Returns the distinct schemes of the input URLs.
pub fn collect_url_schemes(job: &JobBuilder<'_>) -> Result<Vec<String>, Error> {
    let value = job.get_value(commands::TRANSFER_INPUT_FILES)?;
    let mut schemes: Vec<_> =
        value.iter().flat_map(split_file_list).filter_map(get_url_scheme).map(str::to_ascii_lowercase).collect();
    schemes.sort_unstable();
    schemes.dedup();
    Ok(schemes)
}

pub fn get_url_scheme(name: &str) -> Option<&str> {
    name.split_once("://").map(|(scheme, _)| scheme)
}

pub fn reject_url(value: &CommandValue<'_>, name: &str) -> Result<(), Error> {
    get_url_scheme(name).map_or(Ok(()), |_| Err(value.error(format!("a URL is not supported here: {name}"))))
}

fn split_file_list<'a>(value: &'a CommandValue<'_>) -> impl Iterator<Item = &'a str> {
    parse_file_list(value.strip_quotes())
}

fn check_transfer_enabled(job: &mut JobBuilder<'_>, value: &CommandValue<'_>) -> Result<(), Error> {
    if Universe::from_job(job)? == Universe::Local {
        job.warn(value, "this has no effect, since a job of the local universe runs in its initialdir");
    } else if TransferMode::from_job(job)? == TransferMode::No {
        return Err(
            value.error("no file is transferred with should_transfer_files = NO; set that to YES, or remove this line")
        );
    }
    Ok(())
}

fn warn_unless_always_transferred(
    job: &mut JobBuilder<'_>,
    value: &CommandValue<'_>,
    consequence: &str,
) -> Result<(), Error> {
    if Universe::from_job(job)? == Universe::Local {
        job.warn(value, format!("a job of the local universe {consequence}"));
    } else if TransferMode::from_job(job)? != TransferMode::Yes {
        job.warn(value, format!("a job that runs in its initialdir {consequence}; set should_transfer_files = YES"));
    }
    Ok(())
}
