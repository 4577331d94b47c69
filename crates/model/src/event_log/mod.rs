//! The job event log, in the format that HTCondor's tools read.
//!
//! A record is a header such as `005 (012.000.000) 2025-03-04 10:00:09 Job terminated.`, body lines that start with a
//! tab, and a line of three dots. The schedd writes records, and the client library parses them. In an XML
//! log, a record is an ad.

mod ad;
mod format;
mod xml;

use std::fmt;
use std::time::Duration;

use jiff::civil::DateTime;
use kuntur_classad::Format;

pub use self::xml::{XML_RECORD_END, XML_RECORD_START, list_xml_jobs};
use crate::JobId;

pub const END_OF_RECORD: &str = "...";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    Xml,
}

impl LogFormat {
    pub fn write_record(
        self,
        out: &mut impl fmt::Write,
        job: JobId,
        local_time: DateTime,
        event: &Event,
    ) -> fmt::Result {
        match self {
            LogFormat::Text => format::write_record(out, job, local_time, event),
            LogFormat::Xml => out.write_str(&Format::Xml.text(&ad::build_event_ad(job, local_time, event))),
        }
    }
}

/// The number that starts a record.
pub mod code {
    pub const SUBMITTED: u16 = 0;
    pub const EXECUTING: u16 = 1;
    pub const EVICTED: u16 = 4;
    pub const TERMINATED: u16 = 5;
    pub const IMAGE_SIZE: u16 = 6;
    pub const GENERIC: u16 = 8;
    pub const ABORTED: u16 = 9;
    pub const SUSPENDED: u16 = 10;
    pub const UNSUSPENDED: u16 = 11;
    pub const HELD: u16 = 12;
    pub const RELEASED: u16 = 13;
    pub const NODE_EXECUTING: u16 = 14;
    pub const NODE_TERMINATED: u16 = 15;
    pub const POST_SCRIPT_TERMINATED: u16 = 16;
}

/// The first line of a record.
pub struct Header<'a> {
    pub code: u16,
    pub job: JobId,
    /// The date, the time and the start of the event's text.
    pub text: &'a str,
}

impl Header<'_> {
    /// Returns `None` if `line` is not a header.
    pub fn parse(line: &str) -> Option<Header<'_>> {
        let (code, rest) = line.split_once(" (")?;
        let (id, text) = rest.split_once(')')?;
        let (job, _subprocess) = id.rsplit_once('.')?;
        Some(Header { code: code.parse().ok()?, job: job.parse().ok()?, text: text.trim_start() })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Submitted { host: String },
    Executing { host: String, slot: String },
    Evicted { reason: String, run: UsageSummary },
    Requeued { exit: Exit, reason: String, run: UsageSummary },
    Terminated { exit: Exit, run: UsageSummary, total: UsageSummary, resources: Vec<ResourceRow> },
    ImageSize { image_kib: u64, resident_kib: u64 },
    Aborted { reason: String },
    Suspended,
    Unsuspended,
    Held { reason: String, code: i64, subcode: i64 },
    Released { reason: String },
    NodeExecuting { node: u32, host: String, slot: String },
    NodeTerminated { node: u32, exit: Exit, run: UsageSummary },
    NodeLost { node: u32, reason: String },
    OutputsRenamed { paths: String },
    DagNodeSubmitted { host: String, node: String },
    PostScriptTerminated { node: String, exit: Exit },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsageSummary {
    pub user_cpu: Duration,
    pub system_cpu: Duration,
    pub input_bytes: u64,
    pub output_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ResourceRow {
    pub label: String,
    pub used: Option<i64>,
    pub requested: Option<i64>,
    pub allocated: i64,
}

impl ResourceRow {
    /// Returns the label of `resource`, which has its unit.
    pub fn get_label(resource: &str) -> &str {
        match resource {
            "Memory" => "Memory (MB)",
            "Disk" => "Disk (KB)",
            other => other,
        }
    }
}

impl Event {
    pub fn get_code(&self) -> u16 {
        match self {
            Event::Submitted { .. } => code::SUBMITTED,
            Event::DagNodeSubmitted { .. } => code::SUBMITTED,
            Event::PostScriptTerminated { .. } => code::POST_SCRIPT_TERMINATED,
            Event::Executing { .. } => code::EXECUTING,
            Event::Evicted { .. } | Event::Requeued { .. } => code::EVICTED,
            Event::ImageSize { .. } => code::IMAGE_SIZE,
            Event::Terminated { .. } => code::TERMINATED,
            Event::Aborted { .. } => code::ABORTED,
            Event::Suspended => code::SUSPENDED,
            Event::Unsuspended => code::UNSUSPENDED,
            Event::Held { .. } => code::HELD,
            Event::Released { .. } => code::RELEASED,
            Event::NodeExecuting { .. } => code::NODE_EXECUTING,
            Event::NodeTerminated { .. } => code::NODE_TERMINATED,
            Event::NodeLost { .. } | Event::OutputsRenamed { .. } => code::GENERIC,
        }
    }
}
