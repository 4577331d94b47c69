//! Checks a workflow, and writes the submit file of its DAG job.

use std::fmt::Write;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use kuntur_classad::words::{join_arguments, join_environment};
use kuntur_config::Config;
use kuntur_config::macros::{read_file, split_list};

use crate::files::{Durability, remove_if_present, replace_file};
use crate::options::parse_environment;
use crate::{Dag, DagFiles, DagOptions};

pub const SUBMIT_FILE_SUFFIX: &str = "condor.sub";
/// The files that show that a workflow has run before.
const RUN_SUFFIXES: [&str; 4] = [SUBMIT_FILE_SUFFIX, "lib.out", "lib.err", "dagman.log"];
const IMPORTED_VARIABLES: &str = "CONDOR_CONFIG,_CONDOR_*,KUNTUR_CONFIG,PATH,PYTHONPATH,PERL*,PEGASUS_*,TZ,HOME,USER,LANG,LC_ALL,BEARER_TOKEN,\
     BEARER_TOKEN_FILE,XDG_RUNTIME_DIR";
/// After any other exit, the schedd starts the DAG job again, and it recovers from its journal.
const ON_EXIT_REMOVE: &str = "(ExitSignal =?= 11 || (ExitCode =!= UNDEFINED && ExitCode >= 0 && ExitCode <= 2))";

/// The settings of a DAG job that its program does not read.
#[derive(Clone, Debug, Default)]
pub struct SubmitOptions {
    pub batch_name: Option<String>,
    /// A file whose lines are inserted before the queue statement.
    pub inserted_file: Option<PathBuf>,
    /// The lines that follow those.
    pub appended_lines: Vec<String>,
    /// Whether the files of an earlier run may exist although it left no rescue file.
    pub overwrites: bool,
}

pub struct PreparedWorkflow {
    /// The file that the run will resume from.
    pub rescue_path: Option<PathBuf>,
    pub warnings: Vec<String>,
}

/// Writes `*.condor.sub`.
pub fn write_submit_file(files: &DagFiles, options: &DagOptions, submit: &SubmitOptions) -> Result<PreparedWorkflow> {
    let mut dag = Dag::read(&files.source)?;
    let mut warnings: Vec<_> = dag.warnings().iter().map(ToString::to_string).collect();
    let mut auto_rescue = options.auto_rescue;
    if let Some(config) = load_config(files, options, &dag)? {
        auto_rescue = auto_rescue.or(config.get_bool("DAGMAN_AUTO_RESCUE")?);
        warnings.extend(config.warnings().iter().map(ToString::to_string));
    }
    let text = format_submit_file(files, options, submit, &dag)?;
    let is_running = File::open(files.get_lock_path())
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock)));
    ensure!(
        !is_running,
        "{} is already running: its DAG job has locked {}",
        files.get_dag_name(),
        files.get_lock_name()
    );
    if options.force {
        remove_earlier_run(files)?;
    }
    let rescue_path = find_rescue_file(files, options, auto_rescue.unwrap_or(true)).map(|(path, _)| path);
    match &rescue_path {
        Some(path) => dag.apply_rescue_file(path)?,
        None if submit.overwrites || options.recovers => {}
        None => reject_earlier_run(files)?,
    }
    warnings.extend(dag.list_missing_files(&files.source.directory));
    remove_if_present(&files.get_path("halt"))?;
    replace_file(&files.get_path(SUBMIT_FILE_SUFFIX), Durability::Unsynced, |out| out.write_all(text.as_bytes()))?;
    Ok(PreparedWorkflow { rescue_path, warnings })
}

/// Loads the file of `-config` or of the `CONFIG` command.
pub(crate) fn load_config(files: &DagFiles, options: &DagOptions, dag: &Dag) -> Result<Option<Config>> {
    let flag_path = options.config.as_ref().map(|name| files.to_path(name));
    let command_path = dag.directives.config_file.as_ref().map(|name| files.to_path(name));
    if let (Some(flag_path), Some(command_path)) = (&flag_path, &command_path) {
        ensure!(flag_path == command_path, "-config conflicts with the CONFIG file {}", command_path.display());
    }
    Ok(flag_path.or(command_path).map(|path| Config::read(&path)).transpose()?)
}

/// Returns the file that a new run resumes from, and its number, or 0 if it has none.
pub(crate) fn find_rescue_file(files: &DagFiles, options: &DagOptions, is_automatic: bool) -> Option<(PathBuf, u32)> {
    if let Some(name) = &options.save_file {
        return Some((files.get_save_path(name), 0));
    } else if let Some(name) = &options.rescue_file {
        return Some((files.to_path(name), 0));
    }
    let number = match options.rescue_number {
        None | Some(0) if is_automatic => files.find_last_rescue_number(),
        number => number?,
    };
    (number > 0).then(|| (files.to_path(files.get_rescue_name(number)), number))
}

fn remove_earlier_run(files: &DagFiles) -> Result<()> {
    for suffix in RUN_SUFFIXES {
        remove_if_present(&files.get_path(suffix))?;
    }
    remove_if_present(&files.get_lock_path())?;
    files.retire_rescue_files(0)
}

fn reject_earlier_run(files: &DagFiles) -> Result<()> {
    let Some(suffix) = RUN_SUFFIXES.into_iter().find(|suffix| files.get_path(suffix).exists()) else { return Ok(()) };
    let name = files.get_name(suffix);
    if files.get_lock_path().exists() {
        bail!(
            "{name} is from a run that has not finished; unless its DAG job is still in the queue, resume it with \
             -dorecovery, or start from the beginning with -force"
        );
    }
    bail!(
        "{name} is from an earlier run, which left no rescue file to resume from; start from the beginning with -force"
    )
}

fn format_submit_file(files: &DagFiles, options: &DagOptions, submit: &SubmitOptions, dag: &Dag) -> Result<String> {
    let (program, subcommand) = find_program(options)?;
    let lock_name = files.get_lock_name();
    let mut arguments: Vec<&str> = subcommand.into_iter().collect();
    arguments.extend(["-p", "0", "-f", "-l", ".", "-Lockfile", &lock_name]);
    for file in &files.source.files {
        arguments.extend(["-Dag", file]);
    }
    let option_arguments = options.to_arguments();
    arguments.extend(option_arguments.iter().map(String::as_str));

    let mut imported_variables = vec![IMPORTED_VARIABLES];
    let variable_lists = options.imported_variables.iter().chain(&dag.directives.imported_variables);
    imported_variables.extend(variable_lists.flat_map(|names| split_list(names)));
    let getenv = if options.imports_environment { "true".to_owned() } else { imported_variables.join(",") };
    let mut environment = vec![("_CONDOR_DAGMAN_LOG".to_owned(), files.get_debug_log_name())];
    environment.extend(dag.directives.environment.iter().cloned());
    for text in &options.environment {
        environment.extend(parse_environment(text).map_err(anyhow::Error::msg).context("-insert_env")?);
    }

    let quote = |words: String| format!("\"{}\"", words.replace('"', "\"\""));
    let commands = [
        ("universe", "scheduler".to_owned()),
        ("executable", program.display().to_string()),
        ("getenv", getenv),
        ("output", files.get_name("lib.out")),
        ("error", files.get_name("lib.err")),
        ("log", files.get_name("dagman.log")),
        ("on_exit_remove", ON_EXIT_REMOVE.to_owned()),
        ("arguments", quote(join_arguments(arguments))),
        ("environment", quote(join_environment(environment))),
    ];
    let mut text = String::from("# Written by condor_submit_dag.\n");
    for (name, value) in commands {
        writeln!(text, "{name} = {}", escape_value(&value)?)?;
    }
    match &submit.batch_name {
        Some(name) => writeln!(text, "batch_name = {}", escape_value(name)?)?,
        None => writeln!(text, "batch_name = {}+$(Cluster)", escape_value(files.get_base_name())?)?,
    }
    for definition in &dag.directives.job_attributes {
        writeln!(text, "+{definition}")?;
    }
    if let Some(path) = &submit.inserted_file {
        writeln!(text, "{}", read_file(path).map_err(anyhow::Error::msg)?)?;
    }
    for line in &submit.appended_lines {
        writeln!(text, "{line}")?;
    }
    Ok(text + "queue\n")
}

/// Returns `text` as the value of a submit command.
fn escape_value(text: &str) -> Result<String> {
    ensure!(
        !text.contains(char::is_control) && !text.ends_with('\\'),
        "{text:?} cannot be written to a submit file, because it has a control character or ends with a backslash"
    );
    Ok(escape_macros(text))
}

pub(crate) fn escape_macros(text: &str) -> String {
    text.replace('$', "$(DOLLAR)")
}

/// Returns the DAG job's program, and the subcommand that it needs. A `condor_dagman` link to this binary is preferred,
/// because Pegasus passes the arguments to one.
fn find_program(options: &DagOptions) -> Result<(PathBuf, Option<&'static str>)> {
    if let Some(program) = &options.program {
        return Ok((program.into(), None));
    }
    let binary = env::current_exe().context("cannot find the running binary")?;
    // The kernel appends this after an upgrade has replaced the file.
    let binary = binary.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(&*binary, Path::new);
    let search_path = env::var_os("PATH").unwrap_or_default();
    let mut links = env::split_paths(&search_path).map(|directory| directory.join("condor_dagman"));
    Ok(match links.find(|link| link.is_absolute() && link.canonicalize().is_ok_and(|target| target == binary)) {
        Some(link) => (link, None),
        None => (binary.to_owned(), Some("dagman")),
    })
}
