//! The file of `NODE_STATUS_FILE`: an ad for the workflow, one for each node, and one that marks the end.

use std::io::{self, Write};
use std::time::Duration;

use kuntur_classad::Value;
use kuntur_model::Clock;

use super::format_time;
use crate::Engine;
use crate::engine::NodeStatus;

/// `exit_code` is set once the workflow has ended.
pub(super) fn write_status_file(
    out: &mut dyn Write,
    engine: &Engine,
    dag_files: &[String],
    update_interval: Duration,
    exit_code: Option<u8>,
) -> io::Result<()> {
    let now = Clock::unix();
    write_dag_ad(out, engine, dag_files, now, exit_code)?;
    for node in engine.dag().iter_nodes() {
        let job_counts = engine.get_job_counts(node);
        writeln!(out, "[\n  Type = \"NodeStatus\";\n  Node = {};", Value::from(engine.dag().get_name(node)))?;
        write_status(out, "NodeStatus", engine.get_status(node))?;
        writeln!(out, "  StatusDetails = {};", Value::from(engine.get_status_details(node)))?;
        writeln!(out, "  RetryCount = {};", engine.get_retry_count(node))?;
        writeln!(out, "  JobProcsQueued = {};\n  JobProcsHeld = {};\n]", job_counts.count_queued(), job_counts.held)?;
    }
    writeln!(out, "[\n  Type = \"StatusEnd\";")?;
    write_time(out, "EndTime", now)?;
    match exit_code {
        Some(_) => writeln!(out, "  NextUpdate = 0; /* \"none\" */")?,
        None => write_time(out, "NextUpdate", now + update_interval.as_secs() as i64)?,
    }
    writeln!(out, "]")
}

fn write_dag_ad(
    out: &mut dyn Write,
    engine: &Engine,
    dag_files: &[String],
    now: i64,
    exit_code: Option<u8>,
) -> io::Result<()> {
    use NodeStatus::*;
    let progress = engine.get_progress();
    let files: Vec<_> = dag_files.iter().map(|file| Value::from(file).to_string()).collect();
    writeln!(out, "[\n  Type = \"DagStatus\";\n  DagFiles = {{\n    {}\n  }};", files.join(",\n    "))?;
    write_time(out, "Timestamp", now)?;
    write_status(out, "DagStatus", exit_code.map_or(Submitted, |code| if code == 0 { Done } else { Failed }))?;
    writeln!(out, "  NodesTotal = {};", progress.node_count)?;
    let statuses = [Done, PreScript, Submitted, PostScript, Ready, NotReady, Futile, Failed];
    for (name, status) in ["Done", "Pre", "Queued", "Post", "Ready", "Unready", "Futile", "Failed"].iter().zip(statuses)
    {
        writeln!(out, "  Nodes{name} = {};", progress.count(status))?;
    }
    writeln!(out, "  JobProcsHeld = {};", progress.job_counts.held)?;
    writeln!(out, "  JobProcsIdle = {}; /* includes held */\n]", progress.job_counts.idle + progress.job_counts.held)
}

fn write_status(out: &mut dyn Write, name: &str, status: NodeStatus) -> io::Result<()> {
    writeln!(out, "  {name} = {}; /* \"STATUS_{}\" */", status as i32, status.get_name())
}

fn write_time(out: &mut dyn Write, name: &str, time: i64) -> io::Result<()> {
    writeln!(out, "  {name} = {time}; /* \"{}\" */", format_time(time))
}
