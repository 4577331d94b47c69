//! The configuration of a startd cron job: a script whose output is published in the slot ads.

use std::path::PathBuf;
use std::time::Duration;

use kuntur_classad::{Ad, read_ads, words};
use kuntur_config::{Config, Error, Setting};

const JOB_LIST_KNOB: &str = "STARTD_CRON_JOBLIST";
const MAX_CRON_JOBS: usize = 100;
const MIN_PERIOD: Duration = Duration::from_millis(100);
const MAX_PERIOD: Duration = Duration::from_secs(1_000_000_000);

#[derive(Clone, Debug, PartialEq)]
pub struct CronJob {
    pub name: String,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub mode: CronMode,
    pub timeout: Duration,
    prefix: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CronMode {
    /// The period is measured from one start to the next.
    Periodic(Duration),
    /// The period is measured from an exit to the next start.
    WaitForExit(Duration),
    OneShot,
}

impl CronJob {
    pub fn list_from_config(config: &Config) -> Result<Vec<CronJob>, Error> {
        let mut cron_jobs: Vec<CronJob> = Vec::new();
        for name in config.get_list(JOB_LIST_KNOB) {
            if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') || cron_jobs.len() == MAX_CRON_JOBS {
                return Err(config.error(
                    JOB_LIST_KNOB,
                    format!("must list at most {MAX_CRON_JOBS} names, each made of letters, digits and _"),
                ));
            }
            if !cron_jobs.iter().any(|cron_job| cron_job.name.eq_ignore_ascii_case(&name)) {
                cron_jobs.push(CronJob::from_config(config, name)?);
            }
        }
        Ok(cron_jobs)
    }

    fn from_config(config: &Config, name: String) -> Result<CronJob, Error> {
        let get_knob_name = |suffix: &str| format!("STARTD_CRON_{name}_{suffix}");
        let get_text = |suffix| config.get_text(&get_knob_name(suffix)).unwrap_or_default();
        let build_error = |suffix, message: String| match config.get_text(&get_knob_name(suffix)) {
            Some(_) => config.error(&get_knob_name(suffix), message),
            None => config.error(JOB_LIST_KNOB, format!("cron job {name} requires {}", get_knob_name(suffix))),
        };
        let program = PathBuf::from(get_text("EXECUTABLE"));
        if !program.is_absolute() {
            return Err(build_error(
                "EXECUTABLE",
                format!("must be an absolute path, because {JOB_LIST_KNOB} lists {name}"),
            ));
        }
        let get_period = || parse_period(&get_text("PERIOD")).map_err(|message| build_error("PERIOD", message));
        let mode = match get_text("MODE").to_ascii_lowercase().as_str() {
            "periodic" => CronMode::Periodic(get_period()?),
            "waitforexit" => CronMode::WaitForExit(get_period()?),
            "oneshot" => CronMode::OneShot,
            _ => {
                return Err(build_error(
                    "MODE",
                    format!("`{}` is not Periodic, WaitForExit or OneShot", get_text("MODE")),
                ));
            }
        };
        let arguments = parse_arguments(&get_text("ARGS")).map_err(|message| build_error("ARGS", message))?;
        let timeout = config.get_required(&get_knob_name("TIMEOUT"))?;
        let prefix = get_text("PREFIX");
        Ok(CronJob { name, program, arguments, mode, timeout, prefix })
    }

    /// Parses `Name = expression` lines. Lines that start with a dash, which end an ad in HTCondor, are ignored.
    pub(crate) fn parse_output(&self, output: &str) -> Result<Ad, String> {
        let lines: Vec<&str> = output.lines().map(|line| if line.starts_with('-') { "" } else { line }).collect();
        let mut attributes = Ad::new();
        for ad in read_ads(lines.join("\n").as_bytes()) {
            let ad = ad.map_err(|message| format!("cannot parse its output as attributes: {message}"))?;
            for (name, value) in ad.iter() {
                attributes.set(format!("{}{name}", self.prefix), value.clone());
            }
        }
        Ok(attributes)
    }
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let mut units = [(['s', 'S'], 1), (['m', 'M'], 60), (['h', 'H'], 3600)].into_iter();
    let (number, unit) = units.find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit))).unwrap_or((text, 1));
    let period = Duration::parse(number).ok().and_then(|period| period.checked_mul(unit));
    let period = period.filter(|period| (MIN_PERIOD..=MAX_PERIOD).contains(period));
    period.ok_or_else(|| format!("expected a time of at least 0.1 s, such as 30, 30s, 5m or 1h, not `{text}`"))
}

/// Parses submit file syntax: whitespace-separated arguments, or a double-quoted list in which single quotes group.
fn parse_arguments(text: &str) -> Result<Vec<String>, String> {
    match text.strip_circumfix('"', '"') {
        Some(quoted) => words::split_arguments(&quoted.replace("\"\"", "\"")).map_err(|message| message.to_string()),
        None => Ok(text.split_whitespace().map(str::to_owned).collect()),
    }
}
