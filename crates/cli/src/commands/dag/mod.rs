//! `submit_dag`, `dagman` and `dag`.

pub mod explain;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::{env, process};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use kuntur_client::submit::submit_jobs;
use kuntur_dagman::engine::NodeStatus;
use kuntur_dagman::submit_file::{SUBMIT_FILE_SUFFIX, SubmitOptions, write_submit_file};
use kuntur_dagman::{DagFiles, DagOptions, inspect_dag_job, run_dag_job};
use kuntur_model::dag::DagCommand;
use kuntur_model::format::format_count;
use kuntur_protocol::api::{ControlDag, JobSelector};
use kuntur_submit::SubmitFile;

use super::create_client;
use super::submit::wait_for_pool_startup;
use crate::condor_args::Dialect;
use crate::output::{print_notice, print_warnings};
use crate::selection;

#[derive(Args)]
pub struct SubmitDag {
    /// The DAG files. Several form one workflow
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    /// Only write the *.condor.sub file, for `submit`
    #[arg(long = "no_submit")]
    skips_submission: bool,
    /// Replace the *.condor.sub file of an earlier run
    #[arg(long = "update_submit")]
    overwrites: bool,
    /// The name that `q` lists the workflow under
    #[arg(long, alias = "batch_name", value_name = "NAME")]
    batch_name: Option<String>,
    /// A line to add to the DAG job's submit file; may be repeated
    #[arg(long, short, value_name = "LINE")]
    append: Vec<String>,
    /// A file whose lines are added to the DAG job's submit file
    #[arg(long = "insert_sub_file", value_name = "FILE")]
    inserted_file: Option<PathBuf>,
    /// The same as -force
    #[arg(long = "f")]
    short_force: bool,
    #[command(flatten)]
    options: DagOptions,
}

impl SubmitDag {
    pub async fn run(mut self, dialect: Dialect) -> Result<()> {
        self.options.force |= self.short_force;
        let files = DagFiles::new(env::current_dir()?, self.files, &self.options);
        let submit_options = SubmitOptions {
            batch_name: self.batch_name,
            inserted_file: self.inserted_file,
            appended_lines: self.append,
            overwrites: self.overwrites,
        };
        let prepared = write_submit_file(&files, &self.options, &submit_options)?;
        let mut warnings = prepared.warnings;
        let mut out = stdout().lock();
        if let Some(path) = &prepared.rescue_path {
            writeln!(out, "Resuming from {}; -force starts from the beginning.", path.display())?;
        }
        if !self.skips_submission {
            wait_for_pool_startup().await?;
            let file = SubmitFile::read(files.get_name(SUBMIT_FILE_SUFFIX).as_ref())?;
            let result = submit_jobs(&file, &create_client()?).await;
            // The file would make the next attempt fail as a repetition of a run.
            let submitted = result.inspect_err(|_| drop(std::fs::remove_file(files.get_path(SUBMIT_FILE_SUFFIX))))?;
            if dialect == Dialect::Condor {
                writeln!(out, "Submitting job(s).")?;
            }
            for (cluster, job_count) in submitted.clusters {
                writeln!(out, "{job_count} job(s) submitted to cluster {cluster}.")?;
            }
            warnings.extend(submitted.warnings);
        }
        if dialect == Dialect::Condor || self.skips_submission {
            write_file_names(&mut out, &files)?;
        }
        print_warnings(&warnings);
        Ok(())
    }
}

fn write_file_names(out: &mut impl Write, files: &DagFiles) -> std::io::Result<()> {
    let rows = [
        ("File for submitting this DAG to HTCondor", files.get_name(SUBMIT_FILE_SUFFIX)),
        ("Log of DAGMan debugging messages", files.get_debug_log_name()),
        ("Log of HTCondor library output", files.get_name("lib.out")),
        ("Log of HTCondor library error messages", files.get_name("lib.err")),
        ("Log of the life of condor_dagman itself", files.get_name("dagman.log")),
    ];
    writeln!(out)?;
    for (label, name) in rows {
        writeln!(out, "{label:51}: {name}")?;
    }
    Ok(())
}

#[derive(Args)]
pub struct Dagman {
    /// A DAG file; may be repeated
    #[arg(long = "dag", required = true, value_name = "FILE")]
    files: Vec<String>,
    #[command(flatten)]
    options: DagOptions,
    // HTCondor's daemon flags, and those that repeat attributes of the DAG job.
    #[arg(long = "p", hide = true, aliases = ["l", "csdversion", "batch-name", "batch-id"])]
    ignored_values: Vec<String>,
    #[arg(long = "f", hide = true, alias = "update_submit", action = clap::ArgAction::Count)]
    ignored_switches: u8,
}

impl Dagman {
    pub async fn run(self) -> Result<()> {
        let exit_code = run_dag_job(&create_client()?, self.files, self.options).await?;
        process::exit(exit_code.into())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    /// Start no further node, also in its sub-DAGs
    Pause,
    /// Undo `pause`
    Resume,
    /// Run failed nodes again, and then their descendants
    Retry,
}

#[derive(Args)]
pub struct Control {
    action: Action,
    /// The DAG job, such as 12
    #[arg(value_parser = parse_dag_id)]
    dag: u32,
    /// The nodes to retry; by default, all that have failed
    nodes: Vec<String>,
}

impl Control {
    pub async fn run(self) -> Result<()> {
        let cluster = self.dag;
        ensure!(self.action == Action::Retry || self.nodes.is_empty(), "only `retry` takes node names");
        let (command, confirmation) = match self.action {
            Action::Pause => (DagCommand::Pause, "is paused; its queued jobs run on".to_owned()),
            Action::Resume => (DagCommand::Resume, "is resumed".to_owned()),
            Action::Retry => {
                let node_count = count_retried_nodes(cluster, &self.nodes).await?;
                (DagCommand::Retry(self.nodes), format!("runs {} again", format_count(node_count, "node")))
            }
        };
        create_client()?.call(&ControlDag { cluster, command }).await?;
        print_notice(format_args!("DAG {cluster} {confirmation}."));
        Ok(())
    }
}

/// Fails unless DAG job `cluster` can retry the nodes with `names`, or some node if that is empty.
async fn count_retried_nodes(cluster: u32, names: &[String]) -> Result<usize> {
    let engine = inspect_dag_job(&create_client()?, cluster).await?;
    ensure!(engine.accepts_retries(), "DAG {cluster} is ending; submit it again to resume from its rescue file");
    for name in names {
        let node = engine.dag().find_node(name).with_context(|| format!("DAG {cluster} has no node {name:?}"))?;
        ensure!(
            engine.get_status(node) == NodeStatus::Failed,
            "only a failed node can be retried. {}",
            engine.explain_node(node).summary
        );
    }
    let node_count = if names.is_empty() { engine.iter_failures().count() } else { names.len() };
    ensure!(node_count > 0, "no node of DAG {cluster} has failed");
    Ok(node_count)
}

pub fn parse_dag_id(argument: &str) -> Result<u32> {
    match selection::parse_selector(argument)? {
        JobSelector::Cluster(cluster) => Ok(cluster),
        JobSelector::Job(id) if id.proc == 0 => Ok(id.cluster),
        _ => anyhow::bail!("{argument:?} is not a DAG job, such as 12"),
    }
}
