//! The table, the progress bar and the summary of `watch_q`.

use std::io::{self, Write};

use clap::{Args, ValueEnum};
use console::Style;
use indexmap::IndexMap;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::clusters::{JobCounts, Progress};
use crate::output::Align::{Left, Right};
use crate::output::{Table, buffered_stdout};

const BAR_WIDTH: usize = 77;
const ROW_BAR_WIDTH: usize = 30;

#[derive(Args)]
pub struct ReportOptions {
    /// Omit the table
    #[arg(long)]
    no_table: bool,
    /// Omit the progress bar of all jobs
    #[arg(long)]
    no_progress: bool,
    /// Omit the progress bar of each row
    #[arg(long)]
    no_row_progress: bool,
    /// Omit the summary line
    #[arg(long)]
    no_summary: bool,
    /// Omit the time of the report
    #[arg(long)]
    no_updated_at: bool,
    /// What the summary line shows
    #[arg(long, value_name = "TYPE", default_value = "totals")]
    summary_type: SummaryType,
    /// Use colour even if the output is not a terminal
    #[arg(long, overrides_with = "no_color")]
    color: bool,
    /// Use no colour
    #[arg(long)]
    no_color: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum SummaryType {
    Totals,
    Percentages,
}

impl ReportOptions {
    pub fn print_report(&self, heading: &str, rows: &IndexMap<String, Progress>, total: &JobCounts) -> io::Result<()> {
        if self.color || self.no_color {
            console::set_colors_enabled(self.color);
        }
        let mut out =
            if self.no_table { buffered_stdout() } else { self.build_table(heading, rows, total)?.finish()? };
        let now = TimeZone::system().to_datetime(Timestamp::now());
        let paragraphs = [
            (!self.no_progress).then(|| format_bar(total, BAR_WIDTH, console::colors_enabled())),
            (!self.no_summary).then(|| self.format_summary(total)),
            (!self.no_updated_at).then(|| format!("Updated at {}", now.strftime("%F %T"))),
        ];
        for (index, paragraph) in paragraphs.into_iter().flatten().enumerate() {
            writeln!(out, "{}{paragraph}", if index > 0 || !self.no_table { "\n" } else { "" })?;
        }
        out.flush()
    }

    fn build_table(&self, heading: &str, rows: &IndexMap<String, Progress>, total: &JobCounts) -> io::Result<Table> {
        let first_column = usize::from(total.held == 0);
        let count_columns = ["HELD", "IDLE", "RUN", "DONE", "TOTAL"].map(|title| (title, Right));
        let mut columns = vec![(heading, Left)];
        columns.extend(&count_columns[first_column..]);
        columns.push(("JOB_IDS", Left));
        columns.extend((!self.no_row_progress).then_some(("", Left)));
        let mut table = Table::new(columns);
        for (name, Progress { counts, active_ids }) in rows {
            let mut cells = vec![name.clone()];
            for count in &[counts.held, counts.idle, counts.running, counts.done, counts.count_all()][first_column..] {
                cells.push(if *count == 0 { "-".into() } else { count.to_string() });
            }
            cells.push(match active_ids {
                Some((first, last)) if first == last => first.to_string(),
                Some((first, last)) => format!("{first} ... {last}"),
                None => String::new(),
            });
            cells.push(format_bar(counts, ROW_BAR_WIDTH, false));
            table.add_cells(cells)?;
        }
        Ok(table)
    }

    fn format_summary(&self, counts: &JobCounts) -> String {
        let total = counts.count_all();
        let mut parts = Vec::new();
        for (count, label) in
            [(counts.done, "completed"), (counts.idle, "idle"), (counts.running, "running"), (counts.held, "held")]
        {
            parts.extend(match self.summary_type {
                SummaryType::Totals => (count > 0).then(|| format!("{count} {label}")),
                SummaryType::Percentages => Some(format!("{:.0}% {label}", 100.0 * count as f64 / total as f64)),
            });
        }
        format!("Total: {total} jobs; {}", parts.join(", "))
    }
}

fn format_bar(counts: &JobCounts, width: usize, has_colour: bool) -> String {
    let style = Style::new().force_styling(has_colour);
    let segments = [
        (counts.done, "#", style.clone().cyan()),
        (counts.running, "=", style.clone().green()),
        (counts.idle, "-", style.clone().yellow()),
        (counts.held, "!", style.red()),
    ];
    let get_position = |job_count: usize| job_count * width / counts.count_all().max(1);
    let mut bar = String::new();
    let mut drawn_count = 0;
    for (count, symbol, style) in segments {
        bar +=
            &style.apply_to(symbol.repeat(get_position(drawn_count + count) - get_position(drawn_count))).to_string();
        drawn_count += count;
    }
    format!("[{bar}]")
}
