//! Warnings about rows of `queue from` that are valid but seldom intended, such as those that a spreadsheet adds.

use std::collections::BTreeSet;

use kuntur_config::macros::split_list;
use kuntur_config::{Origin, Warning};

use crate::queue::QueueStatement;

const TOTAL_LABELS: [&str; 4] = ["total", "totals", "grand total", "sum"];
/// The message for a header has its index, so a file can have any number of distinct problems.
const MAX_WARNINGS: usize = 10;

/// Warns of the first row that has each kind of problem.
pub fn check_rows(queue: &QueueStatement, origin: &Origin) -> Vec<Warning> {
    let mut reported_problems = BTreeSet::new();
    let mut warnings = Vec::new();
    for (position, (index, row)) in queue.rows.iter().enumerate().filter(|_| queue.is_table) {
        let is_last = position > 0 && position + 1 == queue.rows.len();
        let problem = match find_non_data_row(row, &queue.variables, *index) {
            Some(problem) => problem,
            None if is_last && queue.variables.len() > 1 && is_total(row) => {
                format!("looks like a total, but creates a job; to skip it, write from [{}:-1]", queue.rows[0].0)
            }
            None if let Some(problem) = find_malformed_field(row, queue.variables.len()) => problem.to_owned(),
            None => continue,
        };
        if reported_problems.len() < MAX_WARNINGS && reported_problems.insert(problem.clone()) {
            warnings.push(origin.warning(format!("queue: the row `{row}` {problem}")));
        }
    }
    warnings
}

fn is_total(row: &str) -> bool {
    let first_cell = row.split([',', ';', '\t']).next().unwrap_or_default().trim_matches([' ', '"', ':']);
    TOTAL_LABELS.iter().any(|label| label.eq_ignore_ascii_case(first_cell))
}

/// Describes a comment or a leading row that is not meant to be a job.
fn find_non_data_row(row: &str, names: &[String], index: usize) -> Option<String> {
    let words = || split_list(row);
    let describe_leading_row =
        |kind| Some(format!("{kind}, but creates a job; to skip it, write from [{}:]", index + 1));
    if row.starts_with('#') {
        Some("creates a job, because an item file has no comment syntax".into())
    } else if index == 0 && row.trim_matches('"').strip_prefix("sep=").is_some_and(|rest| rest.len() <= 1) {
        describe_leading_row("names a spreadsheet's separator")
    } else if words().count() == names.len() && words().zip(names).all(|(word, name)| word.eq_ignore_ascii_case(name)) {
        describe_leading_row("looks like a header")
    } else {
        None
    }
}

/// Describes a row that is not split into the intended values of `variable_count` variables.
fn find_malformed_field(row: &str, variable_count: usize) -> Option<&'static str> {
    let cells = row.split(',').map(str::trim);
    let cell_count = cells.clone().count();
    let word_count = split_list(row).count();
    if row.ends_with(',') && cell_count > variable_count {
        Some("ends in a comma, which stays in the last variable's value")
    } else if variable_count == 1 {
        None
    } else if cell_count == variable_count
        && cells.clone().take(variable_count - 1).any(|cell| cell.contains([' ', '\t']))
    {
        Some(
            "has whitespace in a field, which ends the field as a comma does; only the last field can contain whitespace",
        )
    } else if row.starts_with('"') {
        Some("has quotes, which do not group and stay in the values")
    } else if word_count == 0 || (word_count < variable_count && row.contains(';')) {
        Some("has fewer fields than there are variables; commas or whitespace separate them")
    } else if cells.clone().next().is_some_and(|cell| cell.contains(';') && !cell.contains([' ', '\t'])) {
        Some("has a semicolon in its first field; only commas or whitespace separate fields")
    } else if cell_count > 1 && cells.take(variable_count).any(str::is_empty) {
        Some("has an empty field, so a variable is empty")
    } else if word_count < variable_count && row.contains('\t') {
        Some("has too few fields; tabs cannot delimit an empty field, so later values move to earlier variables")
    } else {
        None
    }
}
