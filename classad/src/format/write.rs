//! Writes ads in HTCondor's formats.

use std::borrow::Borrow;
use std::fmt;
use std::io::{self, Write};

use super::{json, xml};
use crate::Ad;
use crate::print::{Printer, Style};

/// A way to write ads. [`read_ads`](crate::read_ads) reads all of them except `Xml`.
///
/// ```
/// # use kuntur_classad::{Ad, Format};
/// let ad: Ad = "[ Cpus = 4; Weight = Cpus ]".parse()?;
/// assert_eq!(Format::Long.text(&ad), "Cpus = 4\nWeight = Cpus\n");
/// assert_eq!(Format::New.text(&ad), "[ Cpus = 4; Weight = Cpus ]\n");
/// assert_eq!(Format::Json.text(&ad), "{\n  \"Cpus\": 4,\n  \"Weight\": \"\\/Expr(Cpus)\\/\"\n}\n");
/// # Ok::<(), kuntur_classad::ReadError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One `name = expression` per line. A string that this format cannot represent, such as one with a line break, is
    /// written as an equivalent call of `eval`.
    Long,
    /// `[ name = expression; ... ]` on one line.
    New,
    /// A JSON object.
    Json,
    /// A JSON object on one line.
    JsonLine,
    /// A `<c>` element of HTCondor's XML form.
    Xml,
}

impl Format {
    /// Formats `ad`, with a trailing line break.
    pub fn text(self, ad: &Ad) -> String {
        let mut bytes = Vec::new();
        self.write_ad(&mut bytes, ad).expect("writing to memory does not fail");
        String::from_utf8(bytes).expect("every form escapes what is not UTF-8")
    }

    /// Writes `ad`, with a trailing line break.
    pub fn write_ad(self, mut out: impl Write, ad: &Ad) -> io::Result<()> {
        match self {
            Self::Long => out.write_all(format_long(ad).map_err(io::Error::other)?.as_bytes()),
            Self::New => writeln!(out, "{ad}"),
            Self::Json => json::write(&mut out, ad, Some(0)).and_then(|()| writeln!(out)),
            Self::JsonLine => json::write(&mut out, ad, None).and_then(|()| writeln!(out)),
            Self::Xml => xml::write(&mut out, ad),
        }
    }

    /// Returns the texts that frame a list of ads: before the list, between two ads, after each ad and after the list.
    pub fn get_delimiters(self) -> [&'static str; 4] {
        match self {
            Self::Long => ["", "", "\n", ""],
            Self::New => ["{\n", ",\n", "", "}\n"],
            Self::Json => ["[\n", ",\n", "", "]\n"],
            Self::JsonLine => [""; 4],
            Self::Xml => [xml::HEADER, "", "", xml::FOOTER],
        }
    }

    /// Writes `ads`, framed by [`Format::get_delimiters`].
    pub fn write_ads(self, mut out: impl Write, ads: impl IntoIterator<Item = impl Borrow<Ad>>) -> io::Result<()> {
        let [opening, separator, terminator, closing] = self.get_delimiters();
        out.write_all(opening.as_bytes())?;
        for (index, ad) in ads.into_iter().enumerate() {
            out.write_all(if index > 0 { separator } else { "" }.as_bytes())?;
            self.write_ad(&mut out, ad.borrow())?;
            out.write_all(terminator.as_bytes())?;
        }
        out.write_all(closing.as_bytes())
    }
}

fn format_long(ad: &Ad) -> Result<String, fmt::Error> {
    let mut printer = Printer { out: String::new(), style: Style::Long };
    for (name, expr) in ad.iter() {
        printer.write_line(name, expr)?;
        printer.out.push('\n');
    }
    Ok(printer.out)
}
