//! Splits a DAG file into commands, and a command into words.

use std::borrow::Cow;
use std::str::FromStr;

pub struct Lines<'a>(std::iter::Zip<std::ops::RangeFrom<usize>, std::str::Lines<'a>>);

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Lines<'a> {
        Lines((1..).zip(text.trim_start_matches('\u{feff}').lines()))
    }

    /// Returns the next command with its continuation lines joined, and the number of its first line.
    pub fn next_command(&mut self) -> Option<(usize, Cow<'a, str>)> {
        let (number, first_line) = std::iter::from_fn(|| self.next_line()).find(|(_, line)| !line.is_empty())?;
        let mut command = Cow::Borrowed(first_line);
        while command.ends_with('\\') {
            command.to_mut().pop();
            match self.next_line() {
                Some((_, line)) if !line.is_empty() => command.to_mut().push_str(line),
                _ => break,
            }
        }
        Some((number, command))
    }

    /// Returns the next line that is not a comment, trimmed.
    fn next_line(&mut self) -> Option<(usize, &'a str)> {
        // With CR line endings, a leading comment would span the whole file, so it is returned and then rejected.
        let is_comment = |line: &str| line.starts_with('#') && !line.contains('\r');
        self.0.by_ref().map(|(number, line)| (number, line.trim_ascii())).find(|(_, line)| !is_comment(line))
    }

    /// Returns the lines before the one that equals `terminator`.
    pub fn read_block(&mut self, terminator: &str) -> Result<String, String> {
        let mut text = String::new();
        for (_, line) in &mut self.0 {
            if line.trim_ascii() == terminator {
                return Ok(text);
            }
            text.extend([line, "\n"]);
        }
        Err(format!("no line `{terminator}` ends this submit description"))
    }
}

/// The unread part of a command. Each `what` parameter describes the expected word, for an error message.
#[derive(Clone)]
pub struct Words<'a>(pub &'a str);

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_ascii_start();
        let word;
        (word, self.0) = text.split_at(text.bytes().position(|byte| byte.is_ascii_whitespace()).unwrap_or(text.len()));
        (!word.is_empty()).then_some(word)
    }
}

impl<'a> Words<'a> {
    pub fn get_rest(&self) -> &'a str {
        self.0.trim_ascii()
    }

    pub fn read_word(&mut self, what: &str) -> Result<&'a str, String> {
        self.next().ok_or_else(|| format!("expected {what} at the end of the line"))
    }

    /// Reads a word, or any text between double quotes.
    pub fn read_path(&mut self, what: &str) -> Result<&'a str, String> {
        let Some(quoted) = self.get_rest().strip_prefix('"') else { return self.read_word(what) };
        let path;
        (path, self.0) = quoted.split_once('"').ok_or_else(|| format!("{what} has no closing double quote"))?;
        if path.is_empty() { Err(format!("expected {what}, not an empty string")) } else { Ok(path) }
    }

    pub fn read_number<T: FromStr>(&mut self, what: &str) -> Result<T, String> {
        let word = self.read_word(what)?;
        word.parse().map_err(|_| format!("expected {what}, not `{word:.100}`"))
    }

    /// Reads the next word only if it is `keyword`, in any case.
    pub fn skip_keyword(&mut self, keyword: &str) -> bool {
        let mut remaining = self.clone();
        let is_found = remaining.next().is_some_and(|word| word.eq_ignore_ascii_case(keyword));
        if is_found {
            *self = remaining;
        }
        is_found
    }

    /// Reads the next word if it is one of `keywords`, and returns its value.
    pub fn read_option<T: Copy>(&mut self, keywords: &[(&str, T)]) -> Option<T> {
        keywords.iter().find(|(keyword, _)| self.skip_keyword(keyword)).map(|(_, value)| *value)
    }

    pub fn expect_end(&mut self) -> Result<(), String> {
        match self.next() {
            Some(word) if word.starts_with('#') => Err("a comment must be on a line of its own".to_owned()),
            Some(word) => Err(format!("unexpected `{word:.100}`")),
            None => Ok(()),
        }
    }
}
