//! A streaming writer of tables with aligned columns.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::sync::OnceLock;

use super::text::escape_control_characters;
use super::{Stdout, buffered_stdout, colour};

/// This many rows are buffered to compute the column widths. A later, wider cell shifts the rest of its row and is not
/// truncated.
pub const SIZING_ROWS: usize = 1000;

static LINE_WIDTH: OnceLock<NonZeroUsize> = OnceLock::new();

/// Applies to every table that this process prints.
pub fn set_max_line_width(width: NonZeroUsize) {
    LINE_WIDTH.get_or_init(|| width);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Align {
    Left,
    Right,
}

pub struct Table {
    out: Stdout,
    columns: Vec<(Align, usize)>,
    /// The rows that are buffered until the column widths are known.
    buffered_rows: Option<Vec<Vec<String>>>,
    /// The column headings, which select the cell colours. `None` disables colour.
    colour_headings: Option<Vec<String>>,
    cell: String,
    line: String,
}

impl Table {
    pub fn new<'a>(headings: impl IntoIterator<Item = (&'a str, Align)>) -> Table {
        let (titles, columns): (Vec<String>, _) =
            headings.into_iter().map(|(title, align)| (escape_control_characters(title).into(), (align, 0))).unzip();
        // Truncation would count, and might split, the escape sequences that set colours.
        let colour_headings = (console::colors_enabled() && LINE_WIDTH.get().is_none()).then(|| titles.clone());
        Table {
            out: buffered_stdout(),
            columns,
            buffered_rows: Some(vec![titles]),
            colour_headings,
            cell: String::new(),
            line: String::new(),
        }
    }

    /// Cells beyond the table's last column are ignored.
    pub fn add_row(&mut self, cells: &[&dyn Display]) -> io::Result<()> {
        self.add_cells(cells)
    }

    pub fn add_cells(&mut self, cells: impl IntoIterator<Item: Display>) -> io::Result<()> {
        let Some(buffered_rows) = &mut self.buffered_rows else { return self.write_row(cells) };
        buffered_rows.push(cells.into_iter().map(|cell| escape_control_characters(&cell.to_string()).into()).collect());
        if buffered_rows.len() > SIZING_ROWS { self.flush_buffered_rows() } else { Ok(()) }
    }

    /// Writes the buffered rows, and returns the stream for a footer. The caller must flush it.
    pub fn finish(mut self) -> io::Result<Stdout> {
        self.flush_buffered_rows()?;
        Ok(self.out)
    }

    fn flush_buffered_rows(&mut self) -> io::Result<()> {
        let rows = self.buffered_rows.take().unwrap_or_default();
        for row in &rows {
            for (cell, (_, width)) in row.iter().zip(&mut self.columns) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in &rows {
            self.write_row(row)?;
        }
        Ok(())
    }

    fn write_row(&mut self, cells: impl IntoIterator<Item: Display>) -> io::Result<()> {
        self.line.clear();
        let mut pending_spaces = 0;
        for (cell, (column, (align, width))) in cells.into_iter().zip(self.columns.iter().enumerate()) {
            self.cell.clear();
            write!(self.cell, "{cell}").map_err(io::Error::other)?;
            let text = escape_control_characters(&self.cell);
            let padding = width.saturating_sub(text.chars().count());
            let (before, after) = if *align == Align::Right { (padding, 0) } else { (0, padding) };
            self.line.extend(std::iter::repeat_n(' ', pending_spaces + before));
            match &self.colour_headings {
                Some(headings) => {
                    self.line += &colour::get_cell_style(&headings[column], &text).apply_to(&text).to_string()
                }
                None => self.line += &text,
            }
            pending_spaces = after + 1;
        }
        if let Some((end, _)) = LINE_WIDTH.get().and_then(|width| self.line.char_indices().nth(width.get())) {
            self.line.truncate(end);
        }
        writeln!(self.out, "{}", self.line.trim_end())
    }
}
