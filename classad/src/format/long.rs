//! Reads the long form. Consecutive ads are usually similar, so a line that equals the corresponding line of the
//! previous ad is neither parsed nor stored again.

use std::io::BufRead;
use std::sync::Arc;

use super::{ReadError, Source};
use crate::limits::MAX_SOURCE_BYTES;
use crate::parse::{check_attribute_count, format_size_error, parse_long_attribute};
use crate::{Ad, Expr, Name};

#[derive(Default)]
pub(super) struct LongReader {
    /// The attribute lines of the previous ad. The next ad overwrites the lines that differ.
    lines: Vec<Line>,
    /// The total length of `lines`.
    bytes: usize,
    /// The base of the previous ad, as long as it has one attribute per entry of `lines`, in order.
    base: Option<Arc<Ad>>,
    /// The indexes of the lines overwritten since `base` was created.
    modified_indexes: Vec<usize>,
    /// The number of lines in which the previous ad differed from its predecessor. `None` if it became the base.
    last_change_count: Option<usize>,
}

struct Line {
    /// Includes the line break, so that it cannot match a prefix of a longer line.
    text: Vec<u8>,
    name: Name,
    expr: Expr,
}

impl LongReader {
    pub(super) fn next_ad(&mut self, source: &mut Source<impl BufRead>) -> Result<Option<Ad>, ReadError> {
        let mut count = 0;
        let mut change_count = 0;
        loop {
            count += source.skip_lines(self.lines[count..].iter().map(|line| &*line.text))?;
            source.take_line()?;
            match source.chunk().trim_ascii_start() {
                _ if source.chunk().is_empty() => break,
                // `condor_q` separates ads with a heading, and history files with a line of asterisks.
                [] | [b'-', b'-', ..] | [b'*', b'*', b'*', ..] if count > 0 => break,
                [] | [b'-', b'-', ..] | [b'*', b'*', b'*', ..] | [b'#', ..] | [b'/', b'/', ..] => {}
                _ => {
                    change_count += usize::from(self.overwrite(count, source)?);
                    count += 1;
                }
            }
        }
        if count < self.lines.len() {
            self.bytes -= self.lines.drain(count..).map(|line| line.text.len()).sum::<usize>();
            self.base = None;
        }
        if self.bytes > MAX_SOURCE_BYTES {
            return Err(build_size_error(source));
        }
        Ok((count > 0).then(|| self.build_layer(change_count).unwrap_or_else(|| self.rebase())))
    }

    /// Stores the line just read at `index`. Returns true if it differs from the line stored there.
    fn overwrite(&mut self, index: usize, source: &Source<impl BufRead>) -> Result<bool, ReadError> {
        let text = source.chunk();
        if self.lines.get(index).is_some_and(|line| line.text == text) {
            return Ok(false);
        }
        let expected_name = self.lines.get(index).map(|line| &line.name);
        let (name, expr) = source.parse(|line| parse_long_attribute(line.trim_ascii_end(), expected_name))?;
        self.bytes += text.len();
        match self.lines.get_mut(index) {
            Some(line) => {
                self.base.take_if(|_| !line.name.is_identical(&name) && line.name.as_str() != name.as_str());
                self.bytes -= line.text.len();
                text.clone_into(&mut line.text);
                (line.name, line.expr) = (name, expr);
            }
            None => {
                check_attribute_count(index + 1).map_err(|message| source.error(0, message))?;
                self.base = None;
                self.lines.push(Line { text: text.into(), name, expr });
            }
        }
        self.modified_indexes.push(index);
        // Until this ad ends, `bytes` includes the remaining lines of the previous ad.
        if self.bytes > 2 * MAX_SOURCE_BYTES { Err(build_size_error(source)) } else { Ok(true) }
    }

    /// Returns the ad as a layer on the current base, or `None` if it differs from the base by clearly more than
    /// consecutive ads differ from each other. `change_count` is the number of lines that differ from the previous ad.
    fn build_layer(&mut self, change_count: usize) -> Option<Ad> {
        let base = self.base.as_ref()?;
        self.modified_indexes.sort_unstable();
        self.modified_indexes.dedup();
        self.modified_indexes.retain(|&index| base.get(&self.lines[index].name) != Some(&self.lines[index].expr));
        let typical_change_count =
            self.last_change_count.replace(change_count).map_or(change_count, |last| last.min(change_count));
        let max_layer_size = (typical_change_count + 2).min(self.lines.len() / 4 + 2);
        (self.modified_indexes.len() <= max_layer_size)
            .then(|| collect_ad(self.modified_indexes.iter().map(|&index| &self.lines[index])).with_base(base.clone()))
    }

    fn rebase(&mut self) -> Ad {
        let base = Arc::new(collect_ad(self.lines.iter()));
        // If a name is duplicated, an unchanged line may override a changed one, so the base is not reusable.
        self.base = (base.len() == self.lines.len()).then(|| base.clone());
        self.modified_indexes.clear();
        self.last_change_count = None;
        Ad::over(base)
    }
}

fn collect_ad<'l>(lines: impl Iterator<Item = &'l Line>) -> Ad {
    lines.map(|line| (&line.name, line.expr.clone())).collect()
}

fn build_size_error(source: &Source<impl BufRead>) -> ReadError {
    source.error(0, format!("the ad up to here is {}", format_size_error()))
}
