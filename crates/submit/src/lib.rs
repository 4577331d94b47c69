//! Turns a submit file into job ads.
//!
//! `reader` executes the file's statements, and `queue` parses each queue statement. For every job, `rules` translate
//! the `commands` into attributes, and `cluster` keeps only those that differ from the cluster ad. `lints` and
//! `collisions` warn of likely mistakes, and `precheck` of jobs that match no slot.
//!
//! ```
//! use kuntur_submit::{Options, SubmitFile};
//!
//! let config = kuntur_config::Config::default();
//! let file = SubmitFile::from_text("executable = /bin/sh\narguments = part$(Process).sh\nqueue 3", "parts.sub");
//! let submission = file.build_jobs(&Options::from_process(&config)?)?;
//! assert_eq!(submission.clusters[0].jobs.len(), 3);
//! # Ok::<(), kuntur_submit::Error>(())
//! ```

mod cluster;
mod collisions;
mod command_value;
mod commands;
mod defaults;
mod extensions;
mod item_lints;
mod job;
mod lints;
mod precheck;
mod queue;
mod reader;
mod rules;
mod variables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use kuntur_classad::Ad;
use kuntur_config::{Config, Origin, macros};
pub use kuntur_config::{Error, Warning};
use kuntur_model::{Umask, attr};
pub use precheck::MatchPrecheck;
pub use rules::parse_request_command;

/// A submit file, with the additions from the command line.
#[derive(Clone, Debug)]
pub struct SubmitFile {
    text: String,
    name: String,
    /// `name=value` arguments. They are read before the file, which overrides them.
    pub settings: Vec<String>,
    /// `-append` lines. They are read before each queue statement, and so override the file. One of them may be
    /// a queue statement, which is then used like `queue`.
    pub append: Vec<String>,
    /// `-queue`: what follows the word `queue`, for a file that has no such statement.
    pub queue: Option<String>,
    /// `-batch-name`, which overrides the file.
    pub batch_name: Option<String>,
    /// Built-in macros in addition to `$(Cluster)` and the like, such as `$(JOB)` in a DAG node.
    pub built_in_macros: Vec<(&'static str, String)>,
    /// Whether the text came from a client over HTTP. If so, building its jobs accesses no file and runs no command.
    pub is_untrusted: bool,
    /// The time at which building jobs fails, so that one file cannot occupy the schedd.
    pub deadline: Option<Instant>,
}

/// The submitter, directory, environment and time of a submission.
#[derive(Clone, Debug)]
pub struct Options<'a> {
    pub first_cluster_id: u32,
    /// The absolute path of the directory that submit runs in.
    pub submit_directory: PathBuf,
    pub owner: String,
    /// What `getenv` and `$ENV` read.
    pub environment: BTreeMap<String, String>,
    pub config: &'a Config,
    /// Seconds since the Unix epoch.
    pub now: i64,
    /// The umask for the jobs and for the files that are created for them.
    pub umask: Umask,
}

/// The jobs of one file.
#[derive(Clone, Debug)]
pub struct Submission {
    /// No cluster is empty. There is none if no queue statement creates a job.
    pub clusters: Vec<Cluster>,
    pub warnings: Vec<Warning>,
    /// Whether the file has an `output` command. If it has, discarding stdout is intentional.
    pub has_output_command: bool,
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub id: u32,
    /// The first job's attributes, which the other jobs inherit unless they override them.
    pub ad: Ad,
    /// Each job's own attributes, in ProcId order. A cluster attribute that a job lacks is `undefined` here.
    pub jobs: Vec<Ad>,
}

impl SubmitFile {
    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = macros::read_file(path).map_err(|error| Origin::new("submit file").error(error))?;
        Ok(Self::from_text(text, path.display().to_string()))
    }

    /// Creates a submit file from `text`. Diagnostics call it `name`.
    pub fn from_text(text: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            name: name.into(),
            settings: Vec::new(),
            append: Vec::new(),
            queue: None,
            batch_name: None,
            built_in_macros: Vec::new(),
            is_untrusted: false,
            deadline: None,
        }
    }

    /// Returns what diagnostics call the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Builds all the file's jobs, or fails. Each call reads the included files and runs the commands
    /// again.
    pub fn build_jobs(&self, options: &Options<'_>) -> Result<Submission, Error> {
        let mut cluster_ids = (options.first_cluster_id..=u32::MAX).skip(1);
        self.build_jobs_with_ids(options, || cluster_ids.next().ok_or_else(|| "cluster ids are exhausted".to_owned()))
    }

    /// Like [`build_jobs`](Self::build_jobs), but calls `next_cluster_id` for each cluster after the first.
    pub fn build_jobs_with_ids(
        &self,
        options: &Options<'_>,
        mut next_cluster_id: impl FnMut() -> Result<u32, String>,
    ) -> Result<Submission, Error> {
        let config = options.config.for_daemon("SUBMIT");
        reader::build_submission(self, &Options { config: &config, ..options.clone() }, &mut next_cluster_id)
    }
}

impl<'a> Options<'a> {
    /// Returns options for cluster 1, with the current time and this process's user, directory and environment.
    pub fn from_process(config: &'a Config) -> Result<Self, Error> {
        let submit_directory =
            std::env::current_dir().map_err(|error| Origin::new("the current directory").error(error))?;
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .collect();
        // `config` may come from a daemon that runs as another user.
        let owner = Config::default().get_required("USERNAME")?;
        let umask = Umask::from_process().map_err(|error| Origin::new("the umask").error(error))?;
        Ok(Self {
            first_cluster_id: 1,
            submit_directory,
            owner,
            environment,
            config,
            now: jiff::Timestamp::now().as_second(),
            umask,
        })
    }
}

impl Cluster {
    fn new(id: u32) -> Self {
        Self { id, ad: Ad::new(), jobs: Vec::new() }
    }

    /// Yields each job's complete ad, with the identity attributes that the schedd would set, for a dry run.
    pub fn iter_complete_ads(&self, options: &Options<'_>) -> impl Iterator<Item = Ad> + use<'_> {
        let cluster_ad = self.build_cluster_ad(options);
        (0_i64..)
            .zip(&self.jobs)
            .map(move |(proc, job_ad)| job_ad.clone().with_base(cluster_ad.clone()).with(&*attr::PROC_ID, proc))
    }

    fn build_cluster_ad(&self, options: &Options<'_>) -> Arc<Ad> {
        Arc::new(
            self.ad
                .clone()
                .with(&*attr::CLUSTER_ID, self.id)
                .with(&*attr::OWNER, &options.owner)
                .with(&*attr::Q_DATE, options.now),
        )
    }
}
