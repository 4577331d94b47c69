//! The flags that `submit_dag` passes to the DAG job's program, which passes some on to its sub-DAGs.

use clap::Args;

use crate::settings::Limit;

// Clap would show a doc comment as the command's summary.
#[derive(Args, Clone, Debug, Default)]
pub struct DagOptions {
    /// The maximum number of nodes that have jobs in the queue; 0 is no limit
    #[arg(long = "maxjobs", value_name = "N")]
    pub max_jobs: Option<usize>,
    /// Submit no node while this many jobs are idle or held; 0 is no limit
    #[arg(long = "maxidle", value_name = "N")]
    pub max_idle: Option<usize>,
    /// The maximum number of PRE scripts that run at once; 0 is no limit
    #[arg(long = "maxpre", value_name = "N")]
    pub max_pre_scripts: Option<usize>,
    /// The maximum number of POST scripts that run at once; 0 is no limit
    #[arg(long = "maxpost", value_name = "N")]
    pub max_post_scripts: Option<usize>,
    /// The maximum number of HOLD scripts that run at once; 0 is no limit
    #[arg(long = "maxhold", value_name = "N")]
    pub max_hold_scripts: Option<usize>,
    /// Add this to each node's PRIORITY, which becomes its job priority: higher runs first
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub priority: Option<i32>,
    /// A file with DAGMAN_* knobs for this workflow
    #[arg(long, value_name = "FILE")]
    pub config: Option<String>,
    /// Start from the beginning: replace an earlier run's files, and rename its rescue files to *.old
    #[arg(long)]
    pub force: bool,
    /// Whether to resume from the newest rescue file
    #[arg(long = "autorescue", value_name = "0|1", value_parser = clap::builder::BoolishValueParser::new())]
    pub auto_rescue: Option<bool>,
    /// Resume from the rescue file with this number, and rename the later ones to *.old
    #[arg(long = "dorescuefrom", value_name = "N")]
    pub rescue_number: Option<u32>,
    /// Resume from this rescue file
    #[arg(long = "rescuefile", value_name = "FILE")]
    pub rescue_file: Option<String>,
    /// Resume from this SAVE_POINT_FILE
    #[arg(long = "load_save", value_name = "FILE")]
    pub save_file: Option<String>,
    /// Resume a run that ended without a rescue file, from the nodes in its lock file
    #[arg(long = "dorecovery")]
    pub recovers: bool,
    /// Resolve the paths in each DAG file against that file's directory
    #[arg(long = "usedagdir")]
    pub uses_dag_directory: bool,
    /// Run a node's POST script even if its PRE script fails
    #[arg(long = "alwaysrunpost", conflicts_with = "skips_post")]
    pub always_runs_post: bool,
    /// Skip a node's POST script if its PRE script fails, which is the default
    #[arg(long = "dontalwaysrunpost")]
    pub skips_post: bool,
    /// The directory of the *.dagman.out file
    #[arg(long = "outfile_dir", value_name = "DIRECTORY")]
    pub output_directory: Option<String>,
    /// The lock file, instead of *.lock
    #[arg(long = "lockfile", value_name = "FILE")]
    pub lock_file: Option<String>,
    /// Give the DAG job the whole environment, which scripts and `getenv` in nodes see
    #[arg(long = "import_env")]
    pub imports_environment: bool,
    /// Give the DAG job these environment variables
    #[arg(long = "include_env", value_name = "NAME,...")]
    pub imported_variables: Vec<String>,
    /// Set these environment variables in the DAG job
    #[arg(long = "insert_env", value_name = "NAME=VALUE;...")]
    pub environment: Vec<String>,
    /// The program of the DAG job, which takes condor_dagman's arguments
    #[arg(long = "dagman", value_name = "PROGRAM")]
    pub program: Option<String>,
    #[command(flatten)]
    pub ignored: IgnoredFlags,
}

// HTCondor's flags that do not affect a workflow's results.
#[derive(Args, Clone, Debug, Default)]
pub struct IgnoredFlags {
    #[arg(long, hide = true)]
    notification: Option<String>,
    #[arg(long, hide = true)]
    debug: Option<String>,
    #[arg(long, hide = true)]
    submitmethod: Option<String>,
    #[arg(
        long,
        hide = true,
        action = clap::ArgAction::Count,
        aliases = [
            "v", "suppress_notification", "dont_suppress_notification", "allowversionmismatch", "do_recurse", "no_recurse"
        ]
    )]
    verbose: u8,
}

impl DagOptions {
    pub(crate) fn get_limit(&self, limit: Limit) -> Option<usize> {
        [self.max_jobs, self.max_idle, self.max_pre_scripts, self.max_post_scripts, self.max_hold_scripts]
            [limit as usize]
    }

    /// Returns the flags that reproduce these options.
    pub(crate) fn to_arguments(&self) -> Vec<String> {
        let mut values: Vec<(&str, Option<String>)> = Vec::new();
        for limit in Limit::ALL {
            values.push((limit.get_flag(), self.get_limit(limit).map(|count| count.to_string())));
        }
        values.extend([
            ("-Priority", self.priority.map(|priority| priority.to_string())),
            ("-Config", self.config.clone()),
            ("-AutoRescue", self.auto_rescue.map(|is_enabled| u8::from(is_enabled).to_string())),
            ("-DoRescueFrom", self.rescue_number.map(|number| number.to_string())),
            ("-RescueFile", self.rescue_file.clone()),
            ("-load_save", self.save_file.clone()),
            ("-Outfile_dir", self.output_directory.clone()),
            ("-Dagman", self.program.clone()),
        ]);
        values.extend(self.imported_variables.iter().map(|names| ("-Include_env", Some(names.clone()))));
        let switches = [
            ("-Force", self.force),
            ("-UseDagDir", self.uses_dag_directory),
            ("-AlwaysRunPost", self.always_runs_post),
            ("-DontAlwaysRunPost", self.skips_post),
            ("-Import_env", self.imports_environment),
        ];
        let mut arguments = Vec::new();
        for (flag, value) in values {
            arguments.extend(value.map(|value| [flag.to_owned(), value]).into_iter().flatten());
        }
        arguments.extend(switches.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.to_owned()));
        arguments
    }

    /// Returns the options that a sub-DAG inherits.
    pub(crate) fn for_sub_dag(&self) -> DagOptions {
        DagOptions {
            force: self.force,
            auto_rescue: self.auto_rescue,
            uses_dag_directory: self.uses_dag_directory,
            output_directory: self.output_directory.clone(),
            imports_environment: self.imports_environment,
            imported_variables: self.imported_variables.clone(),
            program: self.program.clone(),
            ..DagOptions::default()
        }
    }
}

/// Parses `NAME=value;NAME=value`, or the same in double quotes with spaces as separators. A leading `|` or `;` selects
/// the separator.
pub(crate) fn parse_environment(text: &str) -> Result<Vec<(String, String)>, String> {
    let text = text.trim();
    if let Some(quoted) = text.strip_circumfix('"', '"') {
        let unescaped = quoted.replace("\"\"", "\"");
        return kuntur_classad::words::split_environment(&unescaped).map_err(|error| error.to_string());
    }
    let separator = if text.starts_with('|') { '|' } else { ';' };
    let mut variables = Vec::new();
    for entry in text.split(separator).map(str::trim_start).filter(|entry| !entry.is_empty()) {
        let pair = entry.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains(char::is_whitespace));
        let (name, value) = pair.ok_or_else(|| format!("expected NAME=value, not `{entry:.100}`"))?;
        variables.push((name.to_owned(), value.to_owned()));
    }
    Ok(variables)
}
