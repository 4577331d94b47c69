//! `-print-format`: tables that are described in HTCondor's print format language.

mod functions;
mod parse;
mod view;

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use kuntur_classad::printf::Pattern;
use kuntur_classad::{Expr, Mentions, Reads};

use self::functions::PrintFunction;
use self::view::PrintFormatView;
use super::{Align, SortKey, View};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct PrintFormat {
    columns: Vec<Column>,
    pub constraint: Option<Expr>,
    pub sort_keys: Vec<SortKey>,
    has_header: bool,
    pub has_summary: bool,
    /// If set, each value follows its heading and this text, and there is no header.
    label_separator: Option<String>,
    record_prefix: String,
    record_suffix: String,
    /// This and `field_suffix` are written only between two columns.
    field_prefix: String,
    field_suffix: String,
}

#[derive(Clone)]
struct Column {
    expr: Expr,
    heading: String,
    function: Option<PrintFunction>,
    pattern: Option<Pattern>,
    /// `None` fits the column to its values.
    width: Option<usize>,
    align: Align,
    truncates: bool,
    has_prefix: bool,
    has_suffix: bool,
    /// The text for an undefined value.
    fallback: Option<String>,
}

impl PrintFormat {
    pub fn read(path: &str) -> Result<PrintFormat> {
        let mut bytes = Vec::new();
        let result = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        result.with_context(|| format!("cannot read {path}"))?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{path} exceeds the limit of {MAX_FILE_BYTES} bytes");
        parse::parse_print_format(&String::from_utf8_lossy(&bytes), path)
    }

    /// Parses the `columns` of a built-in table, one on each line.
    pub fn from_columns(columns: &str) -> PrintFormat {
        parse::parse_print_format(&format!("SELECT\n{columns}"), "built-in").expect("a built-in table is valid")
    }

    /// Adds the slot attributes that the columns read to `projection`.
    pub fn extend_projection(&self, projection: &mut Reads) {
        projection.extend(functions::SLOT_ATTRIBUTES);
        for expr in self.columns.iter().map(|column| &column.expr).chain(self.sort_keys.iter().map(|key| &key.expr)) {
            projection.add(&Mentions::of(expr));
        }
    }

    pub fn into_view(self) -> Box<dyn View> {
        Box::new(PrintFormatView::new(self))
    }
}
