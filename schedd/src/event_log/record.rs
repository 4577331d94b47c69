//! An event that is waiting to be written to a job's log.

use std::fmt::{self, Write};
use std::path::PathBuf;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use kuntur_model::event_log::{Event, LogFormat};
use kuntur_model::{JobId, Umask};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub owner: String,
    pub log: PathBuf,
    pub umask: Umask,
    pub format: LogFormat,
    pub job: JobId,
    /// In Unix time.
    pub time: i64,
    pub event: Event,
}

impl Record {
    pub(super) fn write(&self, out: &mut impl Write, zone: &TimeZone) -> fmt::Result {
        let local_time = zone.to_datetime(Timestamp::from_second(self.time).unwrap_or_default());
        self.format.write_record(out, self.job, local_time, &self.event)
    }
}
