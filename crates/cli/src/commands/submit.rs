//! `submit`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use kuntur_classad::Format;
use kuntur_client::PoolDir;
use kuntur_client::submit::{SubmitResult, submit_jobs};
use kuntur_config::macros::{is_name, read_text};
use kuntur_model::inline_environment;
use kuntur_protocol::Daemon;
use kuntur_submit::{Options, Submission, SubmitFile};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{ConfigFile, create_client};
use crate::condor_args::Dialect;
use crate::output::{AdView, View, create_output_file, print_warnings};
use crate::pool;

const POOL_STARTUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Submit {
    #[command(flatten)]
    submit_file: SubmitFileArgs,
    /// Print only the first and the last job id
    #[arg(long, conflicts_with = "dry_run")]
    terse: bool,
    /// Print the job ads and queue nothing; needs no pool. As condor_submit, it takes an output file, or `-` for stdout
    #[arg(long, num_args = 0.., value_name = "FILE")]
    dry_run: Option<Vec<String>>,
    /// With --dry-run, print them as JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
}

impl Submit {
    pub async fn run(mut self, dialect: Dialect) -> Result<()> {
        if let Some(mut arguments) = self.dry_run {
            ensure!(
                dialect == Dialect::Kuntur || !arguments.is_empty(),
                "-dry-run needs a file for the ads, or - for stdout"
            );
            let destination =
                (dialect == Dialect::Condor).then(|| arguments.remove(0)).filter(|argument| argument != "-");
            self.submit_file.arguments.append(&mut arguments);
            return print_job_ads(
                &self.submit_file.read()?,
                if self.json { Format::Json } else { Format::Long },
                destination,
            );
        }
        let file = self.submit_file.read()?;
        wait_for_pool_startup().await?;
        let SubmitResult { clusters, warnings, .. } = submit_jobs(&file, &create_client()?).await?;
        let mut out = io::stdout().lock();
        if dialect == Dialect::Condor && !self.terse {
            writeln!(out, "Submitting job(s){}", ".".repeat(clusters.values().sum()))?;
        }
        for (cluster, jobs) in clusters {
            if self.terse {
                writeln!(out, "{cluster}.0 - {cluster}.{}", jobs - 1)?;
            } else {
                writeln!(out, "{jobs} job(s) submitted to cluster {cluster}.")?;
            }
        }
        // Warnings go last: a client that merges stdout and stderr parses the first word as the job id.
        print_warnings(&warnings);
        Ok(())
    }
}

/// After `kuntur pool &`, a script can reach this point before the pool has created any file.
pub async fn wait_for_pool_startup() -> Result<()> {
    let dir = PoolDir::from_env()?;
    if !dir.is_shared() {
        _ = timeout(POOL_STARTUP_TIMEOUT, pool::wait_until_ready(Daemon::Schedd, &dir, &CancellationToken::new()))
            .await;
    }
    Ok(())
}

// A submit file and what the command line adds to it. Clap would show a doc comment as the command's summary.
#[derive(Args)]
pub struct SubmitFileArgs {
    /// The submit file (stdin if there is none, or `-`), and settings that are read before it
    #[arg(value_name = "FILE|NAME=VALUE")]
    arguments: Vec<String>,
    /// The submit file, even if its name looks like a setting
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// A line to insert before each queue statement, or the queue statement of a file that has none; may be repeated
    #[arg(long, short, value_name = "LINE")]
    append: Vec<String>,
    /// The queue statement for a file that has none; it takes the arguments up to the next flag
    #[arg(long, short, num_args = 1.., value_name = "ARGS")]
    queue: Option<Vec<String>>,
    /// The name that `q` lists the jobs under
    #[arg(long, value_name = "NAME")]
    batch_name: Option<String>,
    /// Do not check that the jobs' files exist, as with skip_filechecks = true
    #[arg(long = "disable")]
    skip_file_checks: bool,
}

impl SubmitFileArgs {
    pub fn read(&self) -> Result<SubmitFile> {
        let is_setting = |argument: &String| {
            argument.split_once('=').is_some_and(|(name, _)| is_name(name.trim().trim_start_matches('+')))
        };
        let (settings, paths): (Vec<_>, Vec<_>) = self.arguments.iter().cloned().partition(is_setting);
        let paths: Vec<_> = self.file.iter().cloned().chain(paths.into_iter().map(PathBuf::from)).collect();
        let mut file = match paths.as_slice() {
            [] | [_] if paths.iter().all(|path| path == "-") => {
                ensure!(!paths.is_empty() || !io::stdin().is_terminal(), "name a submit file, or `-` to type one");
                SubmitFile::from_text(read_text(io::stdin()).context("cannot read stdin")?, "stdin")
            }
            [path] => SubmitFile::read(path)?,
            _ => bail!("name one submit file, not {paths:?}"),
        };
        file.settings = settings;
        file.append = self.append.clone();
        file.append.extend(self.skip_file_checks.then(|| "skip_filechecks = true".to_owned()));
        file.queue = self.queue.as_ref().map(|arguments| arguments.join(" "));
        file.batch_name = self.batch_name.clone();
        Ok(file)
    }
}

fn print_job_ads(file: &SubmitFile, format: Format, destination: Option<String>) -> Result<()> {
    let config = ConfigFile::default().load()?.for_daemon("SUBMIT");
    let options = Options::from_process(&config)?;
    let Submission { clusters, warnings, .. } = file.build_jobs(&options)?;
    print_warnings(&warnings);
    let ads = clusters.iter().flat_map(|cluster| cluster.iter_complete_ads(&options));
    let Some(path) = destination else {
        let mut view = Box::new(AdView::new(format, &[], Dialect::Kuntur));
        for job in ads {
            view.add(&job)?;
        }
        return view.finish();
    };
    ensure!(format == Format::Long, "-json prints the ads on stdout; give -dry-run -");
    let write = |file| {
        let mut out = BufWriter::new(file);
        for job in ads {
            format.write_ad(&mut out, &inline_environment(&job))?;
            writeln!(out)?;
        }
        out.flush()
    };
    let is_dry_run_output =
        |text: &str| ["ClusterId = ", "ProcId = "].iter().all(|start| text.lines().any(|line| line.starts_with(start)));
    let output_file = create_output_file(path.as_ref(), "the output of a dry run", is_dry_run_output)?;
    write(output_file).with_context(|| format!("cannot write {path}"))
}
