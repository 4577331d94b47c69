//! Splits an event log, in text or XML, into records.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use jiff::civil::DateTime;
use kuntur_model::JobId;
use kuntur_model::event_log::{END_OF_RECORD, Event, Header, XML_RECORD_END, XML_RECORD_START};

use super::parse::parse_record;
use super::xml;

/// One parsed record.
#[derive(Clone, Debug, PartialEq)]
pub struct LogEntry {
    /// One of [`code`](kuntur_model::event_log::code), or another of HTCondor's event codes.
    pub code: u16,
    pub job: JobId,
    /// In the writer's time zone. `None` for HTCondor's legacy format, which has no year.
    pub local_time: Option<DateTime>,
    /// `None` if Kuntur does not write this kind of event, or if a required field such as the exit status is missing.
    pub event: Option<Event>,
}

pub struct LogReader {
    file: BufReader<File>,
    /// The part of the current line that has been read.
    partial_line: Vec<u8>,
    /// The complete lines of the current record, starting with its header.
    record_lines: Vec<String>,
}

impl LogReader {
    pub fn open(path: impl AsRef<Path>) -> io::Result<LogReader> {
        Ok(LogReader { file: BufReader::new(File::open(path)?), partial_line: Vec::new(), record_lines: Vec::new() })
    }

    /// Returns the next complete record, or `None` if there is none yet. Call it again later to follow the log.
    ///
    /// Skips text outside records, and any record that is interrupted by another header.
    pub fn next_entry(&mut self) -> io::Result<Option<LogEntry>> {
        while let Some(line) = self.read_line()? {
            if line == END_OF_RECORD {
                if let Some(entry) = parse_record(&std::mem::take(&mut self.record_lines)) {
                    return Ok(Some(entry));
                }
            } else if line == XML_RECORD_END {
                if let Some(entry) = xml::parse_record(&(std::mem::take(&mut self.record_lines).concat() + &line)) {
                    return Ok(Some(entry));
                }
            } else if line == XML_RECORD_START || Header::parse(&line).is_some() {
                self.record_lines = vec![line];
            } else if !self.record_lines.is_empty() {
                self.record_lines.push(line);
            }
        }
        Ok(None)
    }

    /// Returns the next complete line, without a byte order mark or trailing whitespace.
    fn read_line(&mut self) -> io::Result<Option<String>> {
        self.file.read_until(b'\n', &mut self.partial_line)?;
        if !self.partial_line.ends_with(b"\n") {
            return Ok(None);
        }
        let line = String::from_utf8_lossy(&self.partial_line).trim_start_matches('\u{feff}').trim_end().to_owned();
        self.partial_line.clear();
        Ok(Some(line))
    }
}
