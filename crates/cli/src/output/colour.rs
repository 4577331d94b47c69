//! Colours for output to a terminal.

use std::io::{IsTerminal, stderr, stdout};

use console::Style;

use crate::condor_args::Dialect;

/// Enables colour only on a terminal in the `Kuntur` dialect. The `console` crate handles `NO_COLOR` and dumb
/// terminals.
pub fn configure(dialect: Dialect) {
    let allows_colour = dialect == Dialect::Kuntur;
    console::set_colors_enabled(allows_colour && stdout().is_terminal() && console::colors_enabled());
    console::set_colors_enabled_stderr(allows_colour && stderr().is_terminal() && console::colors_enabled_stderr());
}

/// Returns the style of a table cell with `text` in the column `heading`.
pub fn get_cell_style(heading: &str, text: &str) -> Style {
    let style = Style::new();
    match (heading, text) {
        _ if heading == text => style.bold(),
        (_, "_") => style.dim(),
        ("ST", "R") | ("RUN", _) | ("State", "Claimed") => style.green(),
        ("ST", "I" | "S") | ("IDLE", _) | ("State", "Preempting" | "Drained") => style.yellow(),
        ("ST", "H") | ("HOLD", _) | ("State", "Absent") => style.red(),
        ("ST", "C") | ("DONE", _) => style.cyan(),
        _ => style,
    }
}

/// Colours the `error` or `warning` prefix of a line for stderr.
pub fn highlight_severity(line: String) -> String {
    let style = Style::new().for_stderr().bold();
    let (label, rest) = line.split_once(':').unwrap_or_default();
    match label {
        "error" => format!("{}:{rest}", style.red().apply_to(label)),
        "warning" => format!("{}:{rest}", style.yellow().apply_to(label)),
        _ => line,
    }
}
