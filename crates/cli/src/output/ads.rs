//! Whole ads: `-long`, `-json`, `-jsonl` and `-xml`.

use std::io::Write;

use anyhow::Result;
use kuntur_classad::{Ad, Format, Name};
use kuntur_model::inline_environment;

use super::{Stdout, View, buffered_stdout};
use crate::condor_args::Dialect;

pub struct AdView {
    out: Stdout,
    format: Format,
    /// The attributes to print. If empty, all are printed.
    attributes: Vec<Name>,
    dialect: Dialect,
    has_ads: bool,
}

impl AdView {
    pub fn new(format: Format, attributes: &[String], dialect: Dialect) -> AdView {
        let attributes = attributes.iter().flat_map(|names| names.split_whitespace()).map(Name::from).collect();
        AdView { out: buffered_stdout(), format, attributes, dialect, has_ads: false }
    }
}

impl View for AdView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        let [opening, separator, after, _] = self.format.get_delimiters();
        let before = if self.has_ads { separator } else { opening };
        let ad = &*inline_environment(ad);
        let projected: Ad = self.attributes.iter().filter_map(|name| Some((name, ad.get(name)?.clone()))).collect();
        self.has_ads = true;
        self.out.write_all(before.as_bytes())?;
        self.format.write_ad(&mut self.out, if self.attributes.is_empty() { ad } else { &projected })?;
        Ok(self.out.write_all(after.as_bytes())?)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let [opening, _, _, closing] = self.format.get_delimiters();
        match (self.format, self.has_ads, self.dialect) {
            (_, true, _) => write!(self.out, "{closing}")?,
            (Format::Json, false, Dialect::Kuntur) => writeln!(self.out, "[]")?,
            (Format::Xml, false, _) => write!(self.out, "{opening}{closing}")?,
            _ => {}
        }
        Ok(self.out.flush()?)
    }
}
