//! HTCondor's V2 syntax for a job's arguments and environment.
//!
//! White space separates words. Single quotes keep it inside a word, and inside them `''` is a single quote. The double
//! quotes that a submit file puts around the whole are not part of this syntax.
//!
//! ```
//! use kuntur_classad::words::{join_arguments, split_arguments};
//!
//! let words = split_arguments("-m 'it''s late' ''")?;
//! assert_eq!(words, ["-m", "it's late", ""]);
//! assert_eq!(split_arguments(&join_arguments(&words))?, words);
//! # Ok::<(), kuntur_classad::words::WordsError>(())
//! ```

/// A syntax error in arguments or an environment.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WordsError {
    /// A quote is opened and never closed.
    #[error("a single quote is not closed; for the character itself, write two inside single quotes")]
    UnclosedQuote,
    /// This entry of an environment has no name or no `=`.
    #[error("{0:?} is not of the form NAME=value")]
    NotAVariable(String),
}

fn is_separator(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\n' | '\r')
}

/// Splits `text` into arguments.
pub fn split_arguments(text: &str) -> Result<Vec<String>, WordsError> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quoted = false;
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        if !quoted && is_separator(c) {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        if c != '\'' || (quoted && rest.next_if_eq(&'\'').is_some()) {
            word.push(c);
        } else {
            quoted = !quoted;
        }
    }
    words.extend(word);
    if quoted { Err(WordsError::UnclosedQuote) } else { Ok(words) }
}

/// Joins `words`; the inverse of [`split_arguments`]. Like HTCondor, it quotes only the characters that need it.
pub fn join_arguments(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

fn quote(word: &str) -> String {
    let mut text = String::new();
    let mut quoted = false;
    for c in word.chars() {
        if quoted != (is_separator(c) || c == '\'') {
            quoted = !quoted;
            text.push('\'');
        }
        text.extend(std::iter::repeat_n(c, if c == '\'' { 2 } else { 1 }));
    }
    text + if word.is_empty() {
        "''"
    } else if quoted {
        "'"
    } else {
        ""
    }
}

/// Splits `text` into names and values, in source order and including duplicates.
pub fn split_environment(text: &str) -> Result<Vec<(String, String)>, WordsError> {
    split_arguments(text)?.iter().map(|entry| parse_variable(entry)).collect()
}

/// Joins `variables`; the inverse of [`split_environment`].
pub fn join_environment(variables: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> String {
    join_arguments(variables.into_iter().map(|(name, value)| format!("{}={}", name.as_ref(), value.as_ref())))
}

pub(crate) fn parse_variable(entry: &str) -> Result<(String, String), WordsError> {
    match entry.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err(WordsError::NotAVariable(entry.into())),
    }
}
