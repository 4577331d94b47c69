//! The simplest view: a table with a row for each ad.

use std::io::Write;

use anyhow::Result;
use kuntur_classad::Ad;

use super::Align::{Left, Right};
use super::{Table, View};

pub struct RowView {
    table: Table,
    format_row: fn(&Ad) -> Vec<String>,
}

impl RowView {
    /// `text_columns` come first and are left-aligned, and `numeric_columns` are right-aligned.
    pub fn boxed<'a>(
        text_columns: impl IntoIterator<Item = &'a str>,
        numeric_columns: impl IntoIterator<Item = &'a str>,
        format_row: fn(&Ad) -> Vec<String>,
    ) -> Box<dyn View> {
        let text_columns = text_columns.into_iter();
        let numeric_columns = numeric_columns.into_iter();
        let table =
            Table::new(text_columns.map(|title| (title, Left)).chain(numeric_columns.map(|title| (title, Right))));
        Box::new(RowView { table, format_row })
    }
}

impl View for RowView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        Ok(self.table.add_cells((self.format_row)(ad))?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.table.finish()?.flush()?)
    }
}
