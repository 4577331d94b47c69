//! The file of `JOBSTATE_LOG`, whose lines are `TIME NODE EVENT ID TAG - ATTEMPT`.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use kuntur_model::dag::NOOP_JOB_ID;
use kuntur_model::{Clock, JobId};
use rustc_hash::FxHashMap;

use super::debug_log::get_event_name;
use crate::engine::Note;
use crate::{NodeId, ScriptKind};

const WRITE_ERROR: &str = "cannot write the job state log";

pub(super) struct JobStateLog {
    out: BufWriter<File>,
    /// Attempts are numbered across all nodes and runs.
    last_attempt_number: u64,
    attempts: FxHashMap<NodeId, Attempt>,
}

#[derive(Clone, Copy)]
struct Attempt {
    number: u64,
    last_job: Option<JobId>,
}

impl JobStateLog {
    pub fn open(path: &Path, dag_cluster: u32) -> Result<JobStateLog> {
        let mut out = super::open_for_append(path)?;
        let existing_file = File::open(path).ok().filter(|_| path.is_file());
        let lines = existing_file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        let last_attempt_number = lines.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).max().unwrap_or(0);
        writeln!(out, "{} INTERNAL *** DAGMAN_STARTED {dag_cluster}.0 ***", Clock::unix()).context(WRITE_ERROR)?;
        Ok(JobStateLog { out, last_attempt_number, attempts: FxHashMap::default() })
    }

    pub fn write_note(&mut self, node: NodeId, name: &str, note: &Note) -> Result<()> {
        if matches!(note, Note::Retrying { .. } | Note::RetryRequested | Note::Done | Note::Failed(_)) {
            self.attempts.remove(&node);
            return Ok(());
        }
        let attempt = self.attempts.entry(node).or_insert_with(|| {
            self.last_attempt_number += 1;
            Attempt { number: self.last_attempt_number, last_job: None }
        });
        if let Note::Job(id, _) = note {
            attempt.last_job = Some(*id);
        }
        let Attempt { number, last_job } = *attempt;
        let last_job = last_job.map_or("-".to_owned(), |id| id.to_string());
        let mut write = |event: &dyn Display, id: &dyn Display| {
            writeln!(self.out, "{} {name} {event} {id} - - {number}", Clock::unix()).context(WRITE_ERROR)
        };
        let get_result = |return_value: &i32| if *return_value == 0 { "SUCCESS" } else { "FAILURE" };
        match note {
            Note::ScriptStarted(kind) => write(&format_args!("{kind}_SCRIPT_STARTED"), &last_job),
            Note::ScriptEnded(kind, return_value) => {
                if *kind == ScriptKind::Post {
                    write(&"POST_SCRIPT_TERMINATED", &last_job)?;
                }
                write(&format_args!("{kind}_SCRIPT_{}", get_result(return_value)), &last_job)
            }
            Note::Submitted(cluster) => {
                (0..cluster.job_count).try_for_each(|proc| write(&"SUBMIT", &JobId { cluster: cluster.id, proc }))
            }
            Note::SubmitFailed(_) => write(&"SUBMIT_FAILURE", &"-"),
            Note::Job(id, event) => {
                if *id == NOOP_JOB_ID {
                    write(&"SUBMIT", id)?;
                }
                write(&get_event_name(event), id)
            }
            Note::ClusterEnded(return_value) => write(&format_args!("JOB_{}", get_result(return_value)), return_value),
            _ => Ok(()),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.out.flush().context(WRITE_ERROR)
    }

    pub fn finish(&mut self, exit_code: u8) -> Result<()> {
        writeln!(self.out, "{} INTERNAL *** DAGMAN_FINISHED {exit_code} ***", Clock::unix()).context(WRITE_ERROR)?;
        self.flush()
    }
}
