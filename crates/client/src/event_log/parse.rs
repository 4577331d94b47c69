//! Parses the text of a record. Unknown lines are ignored and optional fields have defaults, because the lines that
//! HTCondor writes vary between its releases.

use std::str::FromStr;
use std::time::Duration;

use kuntur_model::event_log::{Event, Exit, Header, ResourceRow, UsageSummary, code};

use super::LogEntry;

/// Returns `None` unless the first of `lines` is a header.
pub(super) fn parse_record(lines: &[String]) -> Option<LogEntry> {
    let (header, body) = lines.split_first()?;
    let Header { code, job, text } = Header::parse(header)?;
    let mut fields = text.splitn(3, ' ');
    let timestamp = fields.by_ref().take(2).collect::<Vec<_>>().join(" ");
    let summary = fields.next().unwrap_or_default();
    let text = EventText { summary, body: body.iter().map(|line| line.trim()).collect() };
    Some(LogEntry { code, job, local_time: timestamp.parse().ok(), event: text.parse_event(code) })
}

struct EventText<'a> {
    /// The part of the header after the timestamp.
    summary: &'a str,
    body: Vec<&'a str>,
}

impl EventText<'_> {
    fn parse_event(&self, event_code: u16) -> Option<Event> {
        let first_line = self.body.first().copied().unwrap_or_default();
        Some(match event_code {
            code::SUBMITTED => Event::Submitted { host: self.parse_host() },
            code::EXECUTING => Event::Executing { host: self.parse_host(), slot: self.parse_slot() },
            code::EVICTED if first_line.ends_with("was requeued") => Event::Requeued {
                exit: self.parse_exit()?,
                reason: self.body.last()?.to_string(),
                run: self.parse_usage("Run"),
            },
            code::EVICTED => Event::Evicted {
                reason: self.find_after("Reason: ").unwrap_or_default().to_owned(),
                run: self.parse_usage("Run"),
            },
            code::TERMINATED => Event::Terminated {
                exit: self.parse_exit()?,
                run: self.parse_usage("Run"),
                total: self.parse_usage("Total"),
                resources: self.parse_resources().unwrap_or_default(),
            },
            code::IMAGE_SIZE => Event::ImageSize {
                image_kib: self.summary.rsplit_once(": ")?.1.parse().ok()?,
                resident_kib: self.parse_labelled("ResidentSetSize").unwrap_or(0),
            },
            code::GENERIC => parse_generic_event(self.summary)?,
            code::ABORTED => Event::Aborted { reason: first_line.to_owned() },
            code::SUSPENDED => Event::Suspended,
            code::UNSUSPENDED => Event::Unsuspended,
            code::HELD => {
                let (code, subcode) = self.parse_hold_codes().unwrap_or_default();
                Event::Held { reason: first_line.to_owned(), code, subcode }
            }
            code::RELEASED => Event::Released { reason: first_line.to_owned() },
            code::NODE_EXECUTING => Event::NodeExecuting {
                node: parse_node(self.summary)?,
                host: self.parse_host(),
                slot: self.parse_slot(),
            },
            code::NODE_TERMINATED => Event::NodeTerminated {
                node: parse_node(self.summary)?,
                exit: self.parse_exit()?,
                run: self.parse_usage("Run"),
            },
            _ => return None,
        })
    }

    /// Returns the rest of the first body line that starts with `prefix`.
    fn find_after(&self, prefix: &str) -> Option<&str> {
        self.body.iter().find_map(|line| line.strip_prefix(prefix))
    }

    /// Parses `VALUE` from the first body line of the form `VALUE  -  LABEL` whose label starts with `label_prefix`.
    fn parse_labelled<T: FromStr>(&self, label_prefix: &str) -> Option<T> {
        let mut pairs = self.body.iter().filter_map(|line| line.split_once("  -  "));
        let (value, _) = pairs.find(|(_, label)| label.starts_with(label_prefix))?;
        value.parse().ok()
    }

    fn parse_host(&self) -> String {
        self.summary.split_once('<').map_or_default(|(_, host)| host.trim_suffix('>').to_owned())
    }

    fn parse_slot(&self) -> String {
        self.find_after("SlotName: ").unwrap_or_default().to_owned()
    }

    fn parse_exit(&self) -> Option<Exit> {
        let parse_number = |line: &str, prefix: &str| line.strip_prefix(prefix)?.strip_suffix(')')?.parse().ok();
        self.body.iter().find_map(|line| {
            let exit_code = parse_number(line, "(1) Normal termination (return value ").map(Exit::Code);
            exit_code.or_else(|| parse_number(line, "(0) Abnormal termination (signal ").map(Exit::Signal))
        })
    }

    /// Reads only the second body line, because the first is a reason, which may contain any text.
    fn parse_hold_codes(&self) -> Option<(i64, i64)> {
        let (code, subcode) = self.body.get(1)?.strip_prefix("Code ")?.split_once(" Subcode ")?;
        Some((code.parse().ok()?, subcode.parse().ok()?))
    }

    /// `scope` is `Run` or `Total`.
    fn parse_usage(&self, scope: &str) -> UsageSummary {
        let cpu_times: String = self.parse_labelled(&format!("{scope} Remote Usage")).unwrap_or_default();
        UsageSummary {
            input_bytes: self.parse_labelled(&format!("{scope} Bytes Received")).unwrap_or(0),
            output_bytes: self.parse_labelled(&format!("{scope} Bytes Sent")).unwrap_or(0),
            ..parse_cpu_times(&cpu_times)
        }
    }

    /// A cell may be blank, so each column is located by the end of its right-aligned heading.
    fn parse_resources(&self) -> Option<Vec<ResourceRow>> {
        let heading_index = self.body.iter().position(|line| line.starts_with("Partitionable Resources"))?;
        let mut rows = self.body[heading_index..].iter().map_while(|line| line.split_once(" :"));
        let (_, headings) = rows.next()?;
        let find_end = |heading: &str| Some(headings.find(heading)? + heading.len());
        let usage_end = find_end("Usage")?;
        let request_end = find_end("Request")?;
        let allocated_end = find_end("Allocated")?;
        let parse_row = |(label, cells): (&str, &str)| {
            let parse_cell = |start: usize, end: usize| cells.get(start..end)?.trim().parse().ok();
            Some(ResourceRow {
                label: label.trim_end().to_owned(),
                used: parse_cell(0, usage_end),
                requested: parse_cell(usage_end, request_end),
                allocated: parse_cell(request_end, allocated_end)?,
            })
        };
        Some(rows.filter_map(parse_row).collect())
    }
}

pub(super) fn parse_generic_event(summary: &str) -> Option<Event> {
    let (label, detail) = summary.split_once(':')?;
    let detail = detail.trim_start().to_owned();
    if label.starts_with("Outputs were renamed") {
        Some(Event::OutputsRenamed { paths: detail })
    } else if label.ends_with(" was lost") {
        Some(Event::NodeLost { node: parse_node(summary)?, reason: detail })
    } else {
        None
    }
}

fn parse_node(summary: &str) -> Option<u32> {
    summary.strip_prefix("Node ")?.split_once(' ')?.0.parse().ok()
}

/// Parses `Usr TIME, Sys TIME`.
pub(super) fn parse_cpu_times(text: &str) -> UsageSummary {
    let (user_time, system_time) = text.trim_prefix("Usr ").split_once(", Sys ").unwrap_or_default();
    UsageSummary {
        user_cpu: parse_days_and_time(user_time).unwrap_or_default(),
        system_cpu: parse_days_and_time(system_time).unwrap_or_default(),
        ..UsageSummary::default()
    }
}

/// Parses `DAYS HH:MM:SS`.
fn parse_days_and_time(text: &str) -> Option<Duration> {
    let fields: Vec<u32> = text.split([' ', ':']).map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let [days, hours, minutes, seconds] = <[u32; 4]>::try_from(fields).ok()?.map(u64::from);
    Some(Duration::from_secs(days * 86400 + hours * 3600 + minutes * 60 + seconds))
}
