//! Ads in files: the long, new and JSON forms.

mod bracketed;
mod json;
mod long;
mod source;
mod write;
mod xml;

use std::io::{self, BufRead};
use std::str::FromStr;
use std::sync::Arc;

use self::bracketed::BracketedReader;
use self::long::LongReader;
use self::source::Source;
pub use self::write::Format;
use crate::{Ad, ParseError};

/// An error from reading ads.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    /// Reading the input failed.
    #[error(transparent)]
    Io(Arc<io::Error>),
    /// A syntax error, located relative to the start of the input.
    #[error(transparent)]
    Syntax(#[from] ParseError),
    /// The input has several ads, where one was expected.
    #[error("expected one ad, but there are several")]
    Several,
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

enum Reader {
    Long(LongReader),
    Bracketed(BracketedReader),
}

/// Reads ads one at a time, detecting the format from the start of `input`. Iteration stops after the first error.
///
/// Long-form ads are separated by blank lines. New-form and JSON ads may follow each other or be in a list; an
/// outermost `[]` or `{}` is read as a list of no ads. Long-form ads that resemble their neighbours, as the jobs of a
/// cluster do, are returned as small layers on a shared [base](Ad::base).
///
/// ```
/// # use kuntur_classad::read_ads;
/// for text in ["Cpus = 1\n\nCpus = 2", "[Cpus = 1] [Cpus = 2]", r#"[{"Cpus": 1}, {"Cpus": 2}]"#] {
///     let cpus: Vec<_> = read_ads(text.as_bytes()).map(|ad| ad.unwrap().int("Cpus")).collect();
///     assert_eq!(cpus, [Some(1), Some(2)]);
/// }
/// ```
pub fn read_ads(input: impl BufRead) -> impl Iterator<Item = Result<Ad, ReadError>> {
    let mut source = Source::new(input);
    let mut reader = None;
    let mut ended = false;
    std::iter::from_fn(move || {
        let next = if ended { None } else { next_ad(&mut source, &mut reader).transpose() };
        ended = !matches!(next, Some(Ok(_)));
        next
    })
}

fn next_ad(source: &mut Source<impl BufRead>, reader: &mut Option<Reader>) -> Result<Option<Ad>, ReadError> {
    let reader = match reader {
        Some(reader) => reader,
        None => reader.insert(match source.first_significant()? {
            Some(b'[' | b'{') => Reader::Bracketed(BracketedReader::default()),
            _ => Reader::Long(LongReader::default()),
        }),
    };
    match reader {
        Reader::Long(reader) => reader.next_ad(source),
        Reader::Bracketed(reader) => reader.next_ad(source),
    }
}

/// Reads one ad in any form, as a single layer. A text with no ad in it gives the empty ad.
impl FromStr for Ad {
    type Err = ReadError;

    fn from_str(text: &str) -> Result<Self, ReadError> {
        let mut ads = read_ads(text.as_bytes());
        let ad = ads.next().transpose()?.unwrap_or_default();
        if ads.next().transpose()?.is_some() { Err(ReadError::Several) } else { Ok(ad.flattened()) }
    }
}
