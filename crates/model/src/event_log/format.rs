//! Formatting of event log records. Other tools parse this wording.

use std::fmt::{self, Write};
use std::time::Duration;

use jiff::civil::DateTime;

use super::{END_OF_RECORD, Event, Exit, ResourceRow, UsageSummary};
use crate::JobId;

/// Longer text from a user or a machine is truncated, because readers have fixed buffers.
const MAX_TEXT_CHARS: usize = 1000;

pub(super) fn write_record(out: &mut impl Write, job: JobId, local_time: DateTime, event: &Event) -> fmt::Result {
    write!(out, "{:03} ({:03}.{:03}.000) {} ", event.get_code(), job.cluster, job.proc, local_time.strftime("%F %T"))?;
    event.write(out)?;
    writeln!(out, "{END_OF_RECORD}")
}

/// Returns the single line of a generic event.
pub(super) fn format_generic_text(event: &Event) -> String {
    fmt::from_fn(|f| event.write(f)).to_string().trim_end().to_owned()
}

impl Event {
    fn write(&self, out: &mut impl Write) -> fmt::Result {
        match self {
            Event::Submitted { host } => writeln!(out, "Job submitted from host: <{}>", to_single_line(host)),
            Event::DagNodeSubmitted { host, node } => {
                Event::Submitted { host: host.clone() }.write(out)?;
                writeln!(out, "    DAG Node: {}", to_single_line(node))
            }
            Event::PostScriptTerminated { node, exit } => {
                writeln!(out, "POST Script terminated.")?;
                match exit {
                    Exit::Code(_) => exit.write(out)?,
                    Exit::Signal(signal) => writeln!(out, "\t(0) Abnormal termination (signal {signal})")?,
                }
                writeln!(out, "    DAG Node: {}", to_single_line(node))
            }
            Event::Executing { host, slot } => {
                writeln!(out, "Job executing on host: <{}>\n\tSlotName: {}", to_single_line(host), to_single_line(slot))
            }
            Event::Evicted { reason, run } => {
                writeln!(out, "Job was evicted.\n\t(0) CPU times")?;
                run.write_times(out, "Run")?;
                run.write_bytes(out, "Run", "Job")?;
                writeln!(out, "\tReason: {}", to_single_line(reason))
            }
            Event::Requeued { exit, reason, run } => {
                writeln!(out, "Job was evicted.\n\t(0) Job terminated and was requeued")?;
                run.write_times(out, "Run")?;
                run.write_bytes(out, "Run", "Job")?;
                exit.write(out)?;
                writeln!(out, "\t{}", to_single_line(reason))
            }
            Event::Terminated { exit, run, total, resources } => {
                writeln!(out, "Job terminated.")?;
                exit.write(out)?;
                run.write_times(out, "Run")?;
                total.write_times(out, "Total")?;
                run.write_bytes(out, "Run", "Job")?;
                total.write_bytes(out, "Total", "Job")?;
                write_table(out, resources)
            }
            Event::ImageSize { image_kib, resident_kib } => {
                writeln!(out, "Image size of job updated: {image_kib}")?;
                writeln!(out, "\t{}  -  MemoryUsage of job (MB)", resident_kib.div_ceil(1024))?;
                writeln!(out, "\t{resident_kib}  -  ResidentSetSize of job (KB)")
            }
            Event::Aborted { reason } => writeln!(out, "Job was aborted.\n\t{}", to_single_line(reason)),
            // Readers require the process count. A job is suspended as a unit, so it is always 1.
            Event::Suspended => writeln!(out, "Job was suspended.\n\tNumber of processes actually suspended: 1"),
            Event::Unsuspended => writeln!(out, "Job was unsuspended."),
            Event::Held { reason, code, subcode } => {
                writeln!(out, "Job was held.\n\t{}\n\tCode {code} Subcode {subcode}", to_single_line(reason))
            }
            Event::Released { reason } => writeln!(out, "Job was released.\n\t{}", to_single_line(reason)),
            Event::NodeExecuting { node, host, slot } => {
                writeln!(
                    out,
                    "Node {node} executing on host: <{}>\n\tSlotName: {}",
                    to_single_line(host),
                    to_single_line(slot)
                )
            }
            Event::NodeTerminated { node, exit, run } => {
                writeln!(out, "Node {node} terminated.")?;
                exit.write(out)?;
                run.write_times(out, "Run")?;
                run.write_times(out, "Total")?;
                run.write_bytes(out, "Run", "Node")?;
                run.write_bytes(out, "Total", "Node")
            }
            Event::OutputsRenamed { paths } => {
                writeln!(out, "Outputs were renamed to avoid a name collision: {}", to_single_line(paths))
            }
            Event::NodeLost { node, reason } => writeln!(out, "Node {node} was lost: {:.100}", to_single_line(reason)),
        }
    }
}

impl Exit {
    fn write(self, out: &mut impl Write) -> fmt::Result {
        match self {
            Exit::Code(code) => writeln!(out, "\t(1) Normal termination (return value {code})"),
            Exit::Signal(signal) => writeln!(out, "\t(0) Abnormal termination (signal {signal})\n\t(0) No core file"),
        }
    }
}

impl UsageSummary {
    /// Writes the remote and local CPU usage. There is no shadow process, so the local usage is always zero.
    fn write_times(self, out: &mut impl Write, scope: &str) -> fmt::Result {
        for (location, usage) in [("Remote", self), ("Local", UsageSummary::default())] {
            writeln!(out, "\t\t{}  -  {scope} {location} Usage", usage.format_times())?;
        }
        Ok(())
    }

    pub(super) fn format_times(self) -> String {
        format!("Usr {}, Sys {}", format_days_and_time(self.user_cpu), format_days_and_time(self.system_cpu))
    }

    fn write_bytes(self, out: &mut impl Write, scope: &str, subject: &str) -> fmt::Result {
        writeln!(out, "\t{}  -  {scope} Bytes Sent By {subject}", self.output_bytes)?;
        writeln!(out, "\t{}  -  {scope} Bytes Received By {subject}", self.input_bytes)
    }
}

/// Writes the resource table. Readers locate a column by the end of its heading, so each column is as wide as its
/// widest cell.
fn write_table(out: &mut impl Write, resources: &[ResourceRow]) -> fmt::Result {
    if resources.is_empty() {
        return Ok(());
    }
    let format_amount = |amount: Option<i64>| amount.map_or_default(|amount| amount.to_string());
    let to_cells = |row: &ResourceRow| {
        [
            format!("   {}", to_single_line(&row.label)),
            format_amount(row.used),
            format_amount(row.requested),
            row.allocated.to_string(),
        ]
    };
    let headings = ["Partitionable Resources", "   Usage", " Request", "Allocated"].map(str::to_owned);
    let rows: Vec<[String; 4]> = [headings].into_iter().chain(resources.iter().map(to_cells)).collect();
    let [label_width, used_width, requested_width, allocated_width] =
        [0, 1, 2, 3].map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for [label, used, requested, allocated] in &rows {
        writeln!(
            out,
            "\t{label:label_width$} : {used:>used_width$} {requested:>requested_width$} {allocated:>allocated_width$}"
        )?;
    }
    Ok(())
}

fn format_days_and_time(time: Duration) -> impl fmt::Display {
    let seconds = time.as_secs();
    fmt::from_fn(move |f| {
        write!(f, "{} {:02}:{:02}:{:02}", seconds / 86400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
    })
}

/// Truncates `text` and replaces line breaks, so that it cannot start a new record, and the characters that XML
/// forbids.
pub(super) fn to_single_line(text: &str) -> String {
    let is_separator = |c: char| c.is_control() || c.is_whitespace() || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.chars().take(MAX_TEXT_CHARS).map(|c| if is_separator(c) { ' ' } else { c }).collect()
}
