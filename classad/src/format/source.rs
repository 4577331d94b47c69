//! A reader that tracks its line and column, and buffers the current chunk for parsing and error messages.

use std::io::{BufRead, Read};

use super::ReadError;
use crate::ParseError;
use crate::limits::MAX_SOURCE_BYTES;
use crate::parse::format_size_error;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Source<R> {
    input: R,
    /// The bytes consumed since the last `start_chunk`.
    chunk: Vec<u8>,
    /// The number of lines before the chunk, and of characters before it on its first line.
    lines: usize,
    columns: usize,
}

impl<R: BufRead> Source<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, chunk: Vec::new(), lines: 0, columns: 0 }
    }

    pub(super) fn start_chunk(&mut self) {
        if self.chunk.is_empty() {
            return;
        }
        let last_line = memchr::memrchr(b'\n', &self.chunk).map_or(0, |index| index + 1);
        self.lines += memchr::memchr_iter(b'\n', &self.chunk).count();
        let continued = if last_line == 0 { self.columns } else { 0 };
        self.columns = continued + self.chunk[last_line..].iter().filter(|byte| !is_continuation_byte(**byte)).count();
        self.chunk.clear();
    }

    pub(super) fn chunk(&self) -> &[u8] {
        &self.chunk
    }

    /// Parses the chunk, and makes an error's location relative to the whole input.
    pub(super) fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, ParseError>) -> Result<T, ReadError> {
        let text =
            str::from_utf8(&self.chunk).map_err(|error| self.error(error.valid_up_to(), "the text is not UTF-8"))?;
        Ok(parse(text).map_err(|error| error.with_offset(self.lines, self.columns))?)
    }

    pub(super) fn error(&self, offset: usize, message: impl Into<String>) -> ReadError {
        ParseError::new(&String::from_utf8_lossy(&self.chunk), offset, message)
            .with_offset(self.lines, self.columns)
            .into()
    }

    pub(super) fn peek(&mut self) -> Result<Option<u8>, ReadError> {
        Ok(self.input.fill_buf()?.first().copied())
    }

    pub(super) fn take(&mut self) -> Result<Option<u8>, ReadError> {
        let byte = self.peek()?;
        self.input.consume(byte.iter().len());
        self.chunk.extend(byte);
        self.check_size().map(|()| byte)
    }

    /// Consumes the rest of the line, including its line break.
    pub(super) fn take_line(&mut self) -> Result<(), ReadError> {
        self.input.by_ref().take(MAX_SOURCE_BYTES as u64 + 1).read_until(b'\n', &mut self.chunk)?;
        self.check_size()
    }

    /// Skips the input while it matches `lines` byte for byte, and returns the number of lines skipped. It may stop
    /// early, at the end of the buffer.
    pub(super) fn skip_lines<'l>(&mut self, lines: impl Iterator<Item = &'l [u8]>) -> Result<usize, ReadError> {
        self.start_chunk();
        let buffer = self.input.fill_buf()?;
        let mut rest = buffer;
        let count = lines.map_while(|line| rest.strip_prefix(line).map(|after| rest = after)).count();
        let skipped = buffer.len() - rest.len();
        self.input.consume(skipped);
        self.lines += count;
        Ok(count)
    }

    /// Consumes the rest of a comment whose first `/` was consumed. Returns false if no comment starts there.
    pub(super) fn take_comment(&mut self) -> Result<bool, ReadError> {
        match self.peek()? {
            Some(b'/') => self.take_line()?,
            Some(b'*') => {
                let opening = self.chunk.len() - 1;
                while !self.chunk[opening..].get(2..).is_some_and(|inside| inside.ends_with(b"*/")) {
                    self.take()?.ok_or_else(|| self.error(opening, "this comment is not closed"))?;
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Skips white space and comments, and peeks at the next byte.
    pub(super) fn next_significant(&mut self) -> Result<Option<u8>, ReadError> {
        loop {
            match self.peek()? {
                Some(b'#') => self.take_line()?,
                Some(byte) if byte.is_ascii_whitespace() || byte == b'/' => {
                    if self.take()? == Some(b'/') && !self.take_comment()? {
                        return Err(self.error(self.chunk.len() - 1, "expected an ad or a comment"));
                    }
                }
                other => return Ok(other),
            }
        }
    }

    /// Like [`Self::next_significant`], but first skips a byte-order mark at the start of the input.
    pub(super) fn first_significant(&mut self) -> Result<Option<u8>, ReadError> {
        while self.chunk.len() < BYTE_ORDER_MARK.len() && self.peek()? == Some(BYTE_ORDER_MARK[self.chunk.len()]) {
            self.take()?;
        }
        self.parse(|_| Ok(()))?;
        self.chunk.clear();
        self.next_significant()
    }

    fn check_size(&self) -> Result<(), ReadError> {
        if self.chunk.len() > MAX_SOURCE_BYTES { Err(self.error(0, format_size_error())) } else { Ok(()) }
    }
}

fn is_continuation_byte(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}
