//! Reconstructs job ads from an event log.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use jiff::tz::TimeZone;
use kuntur_classad::Ad;
use kuntur_client::event_log::{LogEntry, LogReader};
use kuntur_model::event_log::{Event, Exit, code};
use kuntur_model::{JobId, JobStatus, UnixUser};

pub struct UserLog {
    path: String,
    reader: LogReader,
    /// The attributes of a job that has no event yet.
    initial_ad: Ad,
    pub jobs: BTreeMap<JobId, Ad>,
}

impl UserLog {
    /// Reads the log at `path` up to its current end.
    pub fn read(path: &Path) -> Result<UserLog> {
        let opened = path.metadata().and_then(|metadata| Ok((metadata.uid(), LogReader::open(path)?)));
        let path = path.display().to_string();
        let (uid, reader) = opened.with_context(|| format!("cannot open {path}"))?;
        let initial_ad = Ad::new()
            .with("MyType", "Job")
            .with("Owner", UnixUser::get_name(uid))
            .with("Cmd", "???")
            .with("UserLog", path.as_str())
            .with("JobStatus", JobStatus::Idle as i64)
            .with("NumJobStarts", 0)
            .with("RemoteWallClockTime", 0.0);
        let mut log = UserLog { path, reader, initial_ad, jobs: BTreeMap::new() };
        log.read_new_events()?;
        Ok(log)
    }

    pub fn read_new_events(&mut self) -> Result<()> {
        while let Some(entry) = self.reader.next_entry().with_context(|| format!("cannot read {}", self.path))? {
            // A log can outlive its pool, so a job id may be reused.
            if entry.code == code::SUBMITTED {
                self.jobs.remove(&entry.job);
            }
            let JobId { cluster, proc } = entry.job;
            let create_ad =
                || self.initial_ad.clone().with("ClusterId", i64::from(cluster)).with("ProcId", i64::from(proc));
            apply_entry(self.jobs.entry(entry.job).or_insert_with(create_ad), entry);
        }
        Ok(())
    }
}

fn apply_entry(job: &mut Ad, entry: LogEntry) {
    let time = entry.local_time.and_then(|time| TimeZone::system().to_timestamp(time).ok());
    let time = time.map_or(0, |time| time.as_second());
    let status = match entry.event {
        Some(Event::Submitted { .. }) => {
            job.set("QDate", time);
            JobStatus::Idle
        }
        Some(Event::Executing { host, slot } | Event::NodeExecuting { node: 0, host, slot }) => {
            job.set("RemoteHost", if slot.is_empty() { host } else { slot });
            job.set("JobCurrentStartDate", time);
            job.set("NumJobStarts", job.int("NumJobStarts").unwrap_or(0) + 1);
            JobStatus::Running
        }
        Some(Event::ImageSize { image_kib, resident_kib }) => {
            job.set("ImageSize", image_kib as i64);
            job.set("MemoryUsage", resident_kib.div_ceil(1024) as i64);
            return job.set("ResidentSetSize", resident_kib as i64);
        }
        Some(Event::Terminated { exit, total, .. }) => {
            match exit {
                Exit::Code(exit_code) => job.set("ExitCode", i64::from(exit_code)),
                Exit::Signal(signal) => job.set("ExitSignal", i64::from(signal)),
            }
            job.set("ExitBySignal", matches!(exit, Exit::Signal(_)));
            job.set("RemoteUserCpu", total.user_cpu.as_secs_f64());
            job.set("RemoteSysCpu", total.system_cpu.as_secs_f64());
            job.set("CompletionDate", time);
            JobStatus::Completed
        }
        Some(Event::Aborted { reason }) => {
            job.set("RemoveReason", reason);
            JobStatus::Removed
        }
        Some(Event::Held { reason, code, subcode }) => {
            job.set("HoldReason", reason);
            job.extend([("HoldReasonCode", code), ("HoldReasonSubCode", subcode)]);
            JobStatus::Held
        }
        Some(Event::Released { .. }) => {
            for name in ["HoldReason", "HoldReasonCode", "HoldReasonSubCode"] {
                job.remove(name);
            }
            JobStatus::Idle
        }
        // A held job's run is evicted after its hold event.
        Some(Event::Evicted { .. } | Event::Requeued { .. }) if job.contains("RemoteHost") => JobStatus::Idle,
        Some(Event::Suspended) => JobStatus::Suspended,
        Some(Event::Unsuspended) => JobStatus::Running,
        _ => return,
    };
    if !matches!(status, JobStatus::Running | JobStatus::Suspended)
        && let Some(host) = job.remove("RemoteHost")
    {
        let run_seconds = (time - job.int("JobCurrentStartDate").unwrap_or(time)).max(0) as f64;
        job.set("RemoteWallClockTime", job.number("RemoteWallClockTime").unwrap_or(0.0) + run_seconds);
        job.set("LastRemoteHost", host);
    }
    job.extend([("JobStatus", status as i64), ("EnteredCurrentStatus", time)]);
}
