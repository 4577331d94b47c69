//! `*.dagman.out`. Other programs parse the wording that it shares with HTCondor's.

use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use jiff::tz::TimeZone;
use kuntur_model::dag::{NOOP_JOB_ID, NodeJobEvent};
use kuntur_model::{Clock, JobId, escape_control_characters};

use crate::ScriptKind;
use crate::engine::{NodeStatus, Note, Progress};

/// Errors are ignored, because there is nowhere to report them.
pub(crate) struct DebugLog {
    out: BufWriter<File>,
    zone: TimeZone,
    /// A Unix time and its text, which many lines share.
    timestamp: (i64, String),
}

impl DebugLog {
    pub fn open(path: &Path) -> Result<DebugLog> {
        Ok(DebugLog { out: super::open_for_append(path)?, zone: TimeZone::system(), timestamp: (0, String::new()) })
    }

    fn update_timestamp(&mut self) {
        let seconds = Clock::unix();
        if seconds != self.timestamp.0 {
            let time = self.zone.to_datetime(jiff::Timestamp::from_second(seconds).unwrap_or_default());
            self.timestamp = (seconds, time.strftime("%m/%d/%y %H:%M:%S").to_string());
        }
    }

    pub fn write_line(&mut self, message: impl fmt::Display) {
        self.update_timestamp();
        let text = message.to_string();
        _ = match text.strip_prefix('\t') {
            Some(text) => writeln!(self.out, "{} \t{}", self.timestamp.1, escape_control_characters(text)),
            None => writeln!(self.out, "{} {}", self.timestamp.1, escape_control_characters(&text)),
        };
    }

    pub fn write_if_error(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.write_line(format_args!("ERROR: {error:#}"));
        }
    }

    pub fn flush(&mut self) {
        _ = self.out.flush();
    }

    /// Writes the table with the seven columns that pycondor expects, so `Un-Ready` includes the futile nodes.
    pub fn write_progress(&mut self, progress: &Progress) {
        use NodeStatus::*;
        let [done, pre, queued, post, ready, unready, failed, futile] =
            [Done, PreScript, Submitted, PostScript, Ready, NotReady, Failed, Futile]
                .map(|status| progress.count(status));
        let unready = unready + futile;
        self.write_line(format_args!(
            "DAG status: {} (DAG_STATUS_{})",
            progress.status as i32,
            progress.status.get_name()
        ));
        self.write_line(format_args!("Of {} nodes total:", progress.node_count));
        self.write_line(" Done     Pre   Queued    Post   Ready   Un-Ready   Failed");
        self.write_line("  ===     ===      ===     ===     ===        ===      ===");
        self.write_line(format_args!("{done:5} {pre:7} {queued:8} {post:7} {ready:7} {unready:10} {failed:8}"));
        self.write_line(format_args!("{} job proc(s) currently held", progress.job_counts.held));
    }

    pub fn write_note(&mut self, node: &str, note: &Note) {
        match note {
            Note::ScriptStarted(kind) => self.write_line(format_args!("Running {kind} script of Node {node}...")),
            Note::ScriptEnded(kind, return_value) => {
                let subject = if *kind == ScriptKind::Pre && *return_value != 0 { "Node" } else { "node" };
                self.write_line(format_args!("{kind} Script of {subject} {node} {}", describe_result(*return_value)));
            }
            Note::Submitted(cluster) => {
                self.write_line(format_args!("Submitting HTCondor Node {node} job(s)..."));
                self.write_line(format_args!("\tassigned HTCondor ID ({}.0.0)", cluster.id));
                for proc in 0..cluster.job_count {
                    self.write_event("SUBMIT", node, JobId { cluster: cluster.id, proc });
                }
            }
            Note::SubmitFailed(error) => self.write_line(format_args!("ERROR: cannot submit node {node}: {error}")),
            Note::Job(id, event) => self.write_job_event(node, *id, event),
            Note::Retrying { retry_count, max_count } => {
                self.write_line(format_args!("Retrying node {node} (retry #{retry_count} of {max_count})..."))
            }
            Note::RetryRequested => self.write_line(format_args!("Running node {node} again, as requested")),
            Note::Failed(reason) => self.write_line(format_args!("ERROR: node {node} has failed: {reason}")),
            Note::ClusterEnded(0) => self.write_line(format_args!("Node {node} job completed")),
            Note::ClusterEnded(_) | Note::SavePoint(_) | Note::Done => {}
        }
    }

    fn write_job_event(&mut self, node: &str, id: JobId, event: &NodeJobEvent) {
        if id == NOOP_JOB_ID {
            self.write_event("SUBMIT", node, id);
        }
        self.write_event(get_event_name(event), node, id);
        match event {
            NodeJobEvent::Held(reason) => self.write_line(format_args!("  Hold reason: {reason}")),
            NodeJobEvent::Terminated(return_value) => {
                self.write_line(format_args!("Node {node} job proc ({id}.0) {}", describe_result(*return_value)))
            }
            _ => {}
        }
    }

    fn write_event(&mut self, name: &str, node: &str, id: JobId) {
        self.update_timestamp();
        let time = self.timestamp.1.clone();
        self.write_line(format_args!("Event: ULOG_{name} for HTCondor Node {node} ({id}.0) {{{time}}}"));
    }
}

/// Returns HTCondor's name of the event, without `ULOG_`.
pub(super) fn get_event_name(event: &NodeJobEvent) -> &'static str {
    match event {
        NodeJobEvent::Executing => "EXECUTE",
        NodeJobEvent::Evicted => "JOB_EVICTED",
        NodeJobEvent::Held(_) => "JOB_HELD",
        NodeJobEvent::Released => "JOB_RELEASED",
        NodeJobEvent::Terminated(_) => "JOB_TERMINATED",
        NodeJobEvent::Aborted => "JOB_ABORTED",
    }
}

fn describe_result(return_value: i32) -> String {
    match return_value {
        0 => "completed successfully.".to_owned(),
        ..0 => format!("failed with signal {}.", return_value.unsigned_abs()),
        code => format!("failed with status {code}."),
    }
}
