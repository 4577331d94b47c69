//! Splits new-form or JSON input at ad boundaries, so that a long list is parsed one ad at a time.
//!
//! The two formats use opposite brackets: `{ [ad], [ad] }` and `[ {ad}, {ad} ]`.

use std::io::BufRead;

use super::{ReadError, Source, json};
use crate::{Ad, parse};

#[derive(Default)]
pub(super) struct BracketedReader {
    /// The closing bracket of the current list, if inside one.
    list_end: Option<u8>,
}

impl BracketedReader {
    pub(super) fn next_ad(&mut self, source: &mut Source<impl BufRead>) -> Result<Option<Ad>, ReadError> {
        loop {
            source.next_significant()?;
            source.start_chunk();
            match source.take()? {
                None if self.list_end.is_none() => return Ok(None),
                None => return Err(source.error(0, "the list of ads is not closed")),
                Some(b',') => {}
                byte if byte == self.list_end => self.list_end = None,
                Some(opening @ (b'[' | b'{')) => {
                    let (closing, member) = if opening == b'[' { (b']', b'{') } else { (b'}', b'[') };
                    let next = source.next_significant()?;
                    if self.list_end.is_some() || (next != Some(member) && next != Some(closing)) {
                        take_to_closing_bracket(source)?;
                        return source.parse(if opening == b'[' { parse::parse_new_ad } else { json::read }).map(Some);
                    }
                    self.list_end = Some(closing);
                }
                Some(_) => {
                    source.take_line()?;
                    return Err(source.error(0, "expected an ad in brackets"));
                }
            }
        }
    }
}

/// Consumes input up to the matching bracket. End of input is not an error here, because the parser reports it more
/// precisely.
fn take_to_closing_bracket(source: &mut Source<impl BufRead>) -> Result<(), ReadError> {
    let mut depth = 1;
    let mut quote = None;
    while depth > 0
        && let Some(byte) = source.take()?
    {
        match (quote, byte) {
            (Some(_), b'\\') => drop(source.take()?),
            (Some(quote_character), _) if byte == quote_character => quote = None,
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'/') => drop(source.take_comment()?),
            (None, b'[' | b'{') => depth += 1,
            (None, b']' | b'}') => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}
