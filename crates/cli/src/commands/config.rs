//! `config check`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use kuntur_client::PoolDir;
use kuntur_config::{Error, IgnoredSetting, Origin};
use serde_json::json;

use super::{AlreadyReported, ConfigFile, sharing};
use crate::output::{buffered_stdout, text};

const WARNINGS_EXIT_STATUS: i32 = 2;

#[derive(Args)]
#[command(
    after_help = "It exits with status 1 if it finds an error, and 2 if only warnings. `kuntur config_val` shows values."
)]
pub struct Config {
    action: Action,
    /// A file or a directory. By default, the one that KUNTUR_CONFIG names, or else this host's in a shared pool
    file: Option<PathBuf>,
    /// Print the findings as a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Clone, ValueEnum)]
enum Action {
    /// Find what the daemons would reject, likely mistakes in policies, and HTCondor's settings that have no effect
    Check,
}

#[derive(Default)]
struct Report {
    /// What a daemon would reject.
    errors: Vec<Error>,
    /// Likely mistakes, with which the daemons start.
    warnings: Vec<Error>,
    ignored_settings: BTreeSet<IgnoredSetting>,
}

impl Config {
    pub async fn run(self) -> Result<()> {
        let Config { action: Action::Check, file, json } = self;
        let find_host_config =
            || Some(PoolDir::from_env().ok().filter(PoolDir::is_shared)?.path().join(sharing::CONFIG_FILE));
        let file = ConfigFile { config: file }.path().or_else(|| find_host_config().filter(|path| path.exists()));
        let file = file.context("there is no configuration to check; name a file, or set KUNTUR_CONFIG")?;
        let report = Report::build(&file).await;
        let mut out = buffered_stdout();
        let write_result =
            if json { writeln!(out, "{}", report.to_json()) } else { report.write_text(&mut out, &file) };
        let write_result = write_result.and_then(|()| out.flush());
        if report.errors.is_empty() && !report.warnings.is_empty() {
            std::process::exit(WARNINGS_EXIT_STATUS);
        }
        AlreadyReported::unless(report.errors.is_empty(), write_result)
    }
}

impl Report {
    /// Collects what loading `file` and starting each daemon would report, and the lints.
    async fn build(file: &Path) -> Report {
        let (config, errors) = match kuntur_config::Config::load_collecting_errors(file) {
            Ok(loaded) => loaded,
            Err(errors) => return Report { errors, ..Report::default() },
        };
        let mut report =
            Report { errors, warnings: Vec::new(), ignored_settings: config.get_ignored_settings().clone() };
        // A daemon never receives a configuration that fails to load.
        if report.errors.is_empty() {
            report.add_daemon_checks(&config).await;
        }
        report.warnings.extend(config.warnings().iter().map(|warning| warning.origin.error(&warning.message)));
        report.warnings.extend(config.find_unsatisfiable_conditions());
        report.warnings.extend(config.find_attribute_typos());
        report.warnings.extend(config.find_missing_attributes());
        report.warnings.extend(config.find_undefined_rank_terms());
        report
    }

    async fn add_daemon_checks(&mut self, config: &kuntur_config::Config) {
        let to_config_error = |error: anyhow::Error| {
            error.downcast::<Error>().unwrap_or_else(|other| Origin::new("configuration").error(format!("{other:#}")))
        };
        match kuntur_matchmaker::Policy::new(config) {
            Ok(_) => self.warnings.extend(kuntur_matchmaker::check_config(config)),
            Err(error) => self.errors.push(error),
        }
        self.errors.extend(kuntur_schedd::check_config(config).err().map(to_config_error));
        match kuntur_startd::check_config(config).await {
            Ok(warnings) => self.warnings.extend(warnings),
            Err(error) => self.errors.push(to_config_error(error)),
        }
    }

    /// Returns each distinct error and warning as its origin, severity and message, in that order.
    fn list_problems(&self) -> BTreeSet<(&Origin, &'static str, &str)> {
        let mut problems = BTreeSet::new();
        for (severity, list) in [("error", &self.errors), ("warning", &self.warnings)] {
            problems.extend(list.iter().map(|problem| (&problem.origin, severity, problem.message.as_str())));
        }
        problems
    }

    fn to_json(&self) -> serde_json::Value {
        let build_object = |(origin, severity, message): (&Origin, &str, &str)| json!({"file": &*origin.source, "line": origin.line, "severity": severity, "message": message});
        let notes = self.ignored_settings.iter().map(|IgnoredSetting { origin, name, reason }| {
            build_object((origin, "note", &format!("{name} has no effect: {reason}")))
        });
        self.list_problems().into_iter().map(build_object).chain(notes).collect()
    }

    fn write_text(&self, out: &mut impl Write, file: &Path) -> io::Result<()> {
        let mut names_by_reason = BTreeMap::<_, Vec<_>>::new();
        for setting in &self.ignored_settings {
            names_by_reason.entry(&setting.reason).or_default().push(setting.name.as_str());
        }
        for (reason, names) in names_by_reason {
            writeln!(out, "no effect: {}: {reason}", names.join(", "))?;
        }
        let problems = self.list_problems();
        for (origin, severity, message) in &problems {
            // The continuation lines of a syntax error point at its location.
            let problem = format!("{origin}: {severity}: {message}");
            let lines: Vec<_> = problem.lines().map(text::escape_control_characters).collect();
            writeln!(out, "{}", lines.join("\n  "))?;
        }
        let error_count = problems.iter().filter(|(_, severity, _)| *severity == "error").count();
        writeln!(out, "{error_count} error(s) and {} warning(s) in {}.", problems.len() - error_count, file.display())
    }
}
