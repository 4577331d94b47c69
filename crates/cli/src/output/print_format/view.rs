//! Prints ads in a [`PrintFormat`].

use std::io::{self, Write};

use anyhow::Result;
use kuntur_classad::{Ad, Context, Value};

use super::{Column, PrintFormat};
use crate::output::table::SIZING_ROWS;
use crate::output::text::{escape_control_characters, format_value};
use crate::output::{Align, Stdout, View, buffered_stdout};

pub struct PrintFormatView {
    out: Stdout,
    format: PrintFormat,
    /// The width of each column. It grows to fit the buffered rows.
    widths: Vec<usize>,
    buffered_rows: Vec<Vec<String>>,
    /// True if the first buffered row is the header.
    has_buffered_header: bool,
}

impl PrintFormatView {
    pub fn new(format: PrintFormat) -> PrintFormatView {
        let has_header = format.has_header && format.label_separator.is_none();
        let header = has_header.then(|| format.columns.iter().map(|column| column.heading.clone()).collect());
        PrintFormatView {
            out: buffered_stdout(),
            widths: format.columns.iter().map(|column| column.width.unwrap_or(0)).collect(),
            buffered_rows: Vec::from_iter(header),
            has_buffered_header: has_header,
            format,
        }
    }

    fn flush_rows(&mut self) -> io::Result<()> {
        let rows = std::mem::take(&mut self.buffered_rows);
        let PrintFormat { label_separator, field_prefix, field_suffix, .. } = &self.format;
        // Labelled or delimited values are not aligned.
        if label_separator.is_none() && field_prefix == " " && field_suffix.is_empty() {
            for row in &rows {
                for (cell, width) in row.iter().zip(&mut self.widths) {
                    *width = cell.chars().count().max(*width);
                }
            }
        }
        for row in rows.iter().filter(|row| !row.is_empty()) {
            let is_header = std::mem::take(&mut self.has_buffered_header);
            self.write_row(row, is_header)?;
        }
        self.out.flush()
    }

    fn write_row(&mut self, cells: &[String], is_header: bool) -> io::Result<()> {
        let format = &self.format;
        let mut line = format.record_prefix.clone();
        for (index, ((column, cell), width)) in format.columns.iter().zip(cells).zip(&self.widths).enumerate() {
            if index > 0 && column.has_prefix {
                line += &format.field_prefix;
            }
            if let Some(separator) = &format.label_separator {
                line += &format!("{}{separator}", column.heading);
            }
            let padding = " ".repeat(width.saturating_sub(cell.chars().count()));
            // The headings of a column with a fixed width have their own padding.
            if column.align == Align::Right && !(is_header && column.width.is_some()) {
                line.extend([padding.as_str(), cell]);
            } else {
                line.extend([cell, padding.as_str()]);
            }
            if index + 1 < cells.len() && column.has_suffix {
                line += &format.field_suffix;
            }
        }
        write!(self.out, "{}{}", line.trim_end_matches(' '), format.record_suffix)
    }
}

impl Column {
    fn format_cell(&self, ad: &Ad) -> String {
        let mut value = Context::new(ad).evaluate(&self.expr);
        if let Some(function) = self.function {
            value = function(ad, &value).map_or(Value::Undefined, Value::from);
        }
        if let Value::String(text) = &value {
            value = Value::from(&*escape_control_characters(&text.to_string()));
        }
        let text = match (&value, &self.fallback, &self.pattern) {
            (Value::Undefined, Some(fallback), _) => match fallback.chars().collect::<Vec<_>>()[..] {
                [first, second] if first == second => first.to_string().repeat(self.width.unwrap_or(2)),
                _ => fallback.clone(),
            },
            (_, _, Some(pattern)) => pattern.format(&value).unwrap_or_default(),
            (Value::Undefined, ..) if self.function.is_some() => String::new(),
            _ => format_value(&value),
        };
        match self.width.filter(|_| self.truncates) {
            Some(width) => text.chars().take(width).collect(),
            None => text,
        }
    }
}

impl View for PrintFormatView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        self.buffered_rows.push(self.format.columns.iter().map(|column| column.format_cell(ad)).collect());
        if self.buffered_rows.len() > SIZING_ROWS {
            self.flush_rows()?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        Ok(self.flush_rows()?)
    }
}
