//! The files that a running workflow writes for people and for other programs. The engine never reads them.

mod debug_log;
mod dot;
mod job_state_log;
mod lock_file;
mod metrics;
mod status_file;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
pub(crate) use debug_log::DebugLog;
use job_state_log::JobStateLog;
use kuntur_model::Now;
pub(crate) use lock_file::LockFile;
pub(crate) use metrics::RunIdentity;

use crate::engine::{Note, Progress};
use crate::files::{Durability, rename_to_old, replace_file};
use crate::rescue::write_rescue_file;
use crate::{DagFiles, Engine, NodeId};

/// The minimum interval between updates of a DOT file.
const DOT_INTERVAL: Duration = Duration::from_secs(5);
/// A status file has every node, so an interval of 0 would take quadratic time.
const MIN_STATUS_INTERVAL: Duration = Duration::from_secs(1);

/// A failure to write a file is logged and does not stop the workflow, except for the rescue file.
pub(crate) struct Outputs<'a> {
    pub log: &'a mut DebugLog,
    files: DagFiles,
    identity: RunIdentity,
    lock_file: LockFile,
    job_state_log: Option<JobStateLog>,
    status_schedule: Option<RewriteSchedule>,
    dot_schedule: Option<RewriteSchedule>,
    dot_file_count: u32,
}

/// When to rewrite a file that shows the status of every node.
struct RewriteSchedule {
    min_interval: Duration,
    is_unconditional: bool,
    is_stale: bool,
    earliest_time: Duration,
}

impl RewriteSchedule {
    fn new(min_interval: Duration, is_unconditional: bool) -> RewriteSchedule {
        RewriteSchedule { min_interval, is_unconditional, is_stale: true, earliest_time: Duration::ZERO }
    }

    fn next_deadline(&self) -> Option<Duration> {
        (self.is_stale || self.is_unconditional).then_some(self.earliest_time)
    }

    /// Returns true if a rewrite is due, and then schedules the next one.
    fn take_due_rewrite(&mut self, now: Now) -> bool {
        let is_due = self.next_deadline().is_some_and(|deadline| deadline <= now.monotonic);
        if is_due {
            self.is_stale = false;
            self.earliest_time = now.monotonic + self.min_interval;
        }
        is_due
    }
}

impl<'a> Outputs<'a> {
    pub fn open(
        log: &'a mut DebugLog,
        files: DagFiles,
        identity: RunIdentity,
        mut lock_file: LockFile,
        engine: &Engine,
    ) -> Result<Outputs<'a>> {
        let directives = &engine.dag().directives;
        lock_file.rewrite(engine)?;
        let open_job_state_log = |name| JobStateLog::open(&files.to_path(name), identity.cluster);
        let create_status_schedule = |file: &crate::dag::StatusFile| {
            RewriteSchedule::new(file.min_interval.max(MIN_STATUS_INTERVAL), file.always_updates)
        };
        Ok(Outputs {
            job_state_log: directives.job_state_log.as_ref().map(open_job_state_log).transpose()?,
            status_schedule: directives.status_file.as_ref().map(create_status_schedule),
            dot_schedule: directives.dot_file.as_ref().map(|_| RewriteSchedule::new(DOT_INTERVAL, false)),
            dot_file_count: 0,
            log,
            files,
            identity,
            lock_file,
        })
    }

    pub fn write_notes(&mut self, engine: &Engine, notes: &[(NodeId, Note)]) {
        for (node, note) in notes {
            let name = engine.dag().get_name(*node);
            self.log.write_note(name, note);
            let mut result = self.job_state_log.as_mut().map_or(Ok(()), |log| log.write_note(*node, name, note));
            match note {
                Note::Done => result = result.and(self.lock_file.add_done_node(engine.dag(), *node)),
                Note::SavePoint(file_name) => result = result.and(self.write_save_point(engine, name, file_name)),
                _ => {}
            }
            self.log.write_if_error(result);
        }
        if !notes.is_empty() {
            for schedule in self.status_schedule.iter_mut().chain(&mut self.dot_schedule) {
                schedule.is_stale = true;
            }
        }
    }

    /// Rewrites the files that are due, and flushes the logs.
    pub fn update(&mut self, engine: &Engine, now: Now) {
        if self.status_schedule.as_mut().is_some_and(|schedule| schedule.take_due_rewrite(now)) {
            self.write_status_file(engine, None);
        }
        if self.dot_schedule.as_mut().is_some_and(|schedule| schedule.take_due_rewrite(now)) {
            self.write_dot_file(engine);
        }
        let result = self.lock_file.flush().and(self.job_state_log.as_mut().map_or(Ok(()), JobStateLog::flush));
        self.log.write_if_error(result);
        self.log.flush();
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.status_schedule.iter().chain(&self.dot_schedule).filter_map(RewriteSchedule::next_deadline).min()
    }

    pub fn write_progress(&mut self, progress: &Progress) {
        self.log.write_progress(progress);
    }

    /// Writes the final files. If the rescue file cannot be written, the lock file keeps the finished nodes.
    pub fn finish(mut self, engine: &Engine, exit_code: u8) -> Result<()> {
        self.write_status_file(engine, Some(exit_code));
        if self.dot_schedule.is_some() {
            self.write_dot_file(engine);
        }
        let result = self.job_state_log.as_mut().map_or(Ok(()), |log| log.finish(exit_code));
        self.log.write_if_error(result);
        let write_metrics =
            |out: &mut dyn std::io::Write| metrics::write_metrics(out, engine, &self.identity, exit_code);
        let result = replace_file(&self.files.get_path("metrics"), Durability::Unsynced, write_metrics);
        self.log.write_if_error(result);
        if engine.needs_rescue_file()
            && let Some(name) =
                get_next_rescue_name(&self.files, engine.settings().max_rescue_number).map(|next| next.0)
        {
            self.log.write_line(format_args!("Writing Rescue DAG to {name}..."));
            self.write_rescue_file(engine, &self.files.to_path(name))?;
        }
        self.lock_file.remove()
    }

    fn write_rescue_file(&self, engine: &Engine, path: &Path) -> Result<()> {
        replace_file(path, Durability::Synced, |out| write_rescue_file(out, engine, &self.files.source))
    }

    fn write_save_point(&self, engine: &Engine, node_name: &str, file_name: &Option<String>) -> Result<()> {
        let default_name = || format!("{}-{}.save", node_name.replace('/', "_"), self.files.get_base_name());
        let path = self.files.get_save_path(&file_name.clone().unwrap_or_else(default_name));
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
        }
        rename_to_old(&path)?;
        self.write_rescue_file(engine, &path)
    }

    fn write_status_file(&mut self, engine: &Engine, exit_code: Option<u8>) {
        let Some(file) = &engine.dag().directives.status_file else { return };
        let result = replace_file(&self.files.to_path(&file.path), Durability::Unsynced, |out| {
            status_file::write_status_file(out, engine, &self.files.source.files, file.min_interval, exit_code)
        });
        self.log.write_if_error(result);
    }

    fn write_dot_file(&mut self, engine: &Engine) {
        let Some(file) = &engine.dag().directives.dot_file else { return };
        let mut path = self.files.to_path(&file.path);
        while !file.overwrites && path.with_added_extension(self.dot_file_count.to_string()).exists() {
            self.dot_file_count += 1;
        }
        if !file.overwrites {
            path.add_extension(self.dot_file_count.to_string());
        }
        let header_path = file.header_path.as_ref().map(|name| self.files.to_path(name));
        let result =
            replace_file(&path, Durability::Unsynced, |out| dot::write_dot(out, engine, header_path.as_deref()));
        self.log.write_if_error(result);
        self.dot_schedule.take_if(|_| !file.updates);
    }
}

/// Returns the name and the number of the next rescue file. At `max_number`, it replaces the last one.
pub(crate) fn get_next_rescue_name(files: &DagFiles, max_number: u32) -> Option<(String, u32)> {
    let last_number = files.find_last_rescue_number();
    let number = (last_number + 1).min(max_number).max(last_number);
    (max_number > 0).then(|| (files.get_rescue_name(number), number))
}

fn open_for_append(path: &Path) -> Result<BufWriter<File>> {
    let file = File::options().append(true).create(true).open(path);
    Ok(BufWriter::new(file.with_context(|| format!("cannot open {}", path.display()))?))
}

/// Formats a Unix time as `Thu Jan  7 16:30:29 2027`, in the local time zone.
fn format_time(seconds: i64) -> String {
    let time = jiff::Timestamp::from_second(seconds).unwrap_or_default();
    jiff::tz::TimeZone::system().to_datetime(time).strftime("%a %b %e %H:%M:%S %Y").to_string()
}
