//! Errors and warnings with a source location.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A source location: a line of a file, or a source without lines such as the environment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    /// The file's name, or a description of the source.
    pub source: Arc<str>,
    /// Counted from 1.
    pub line: Option<usize>,
}

impl Origin {
    /// Creates an origin without a line number.
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), line: None }
    }

    /// Creates an error at this location.
    pub fn error(&self, message: impl fmt::Display) -> Error {
        Error { origin: self.clone(), message: message.to_string() }
    }

    /// Creates a warning at this location.
    pub fn warning(&self, message: impl fmt::Display) -> Warning {
        Warning { origin: self.clone(), message: message.to_string() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}", self.source),
            None => f.write_str(&self.source),
        }
    }
}

/// An error that rejects a file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {message}")]
pub struct Error {
    pub origin: Origin,
    pub message: String,
}

/// A likely mistake in a file that was accepted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Warning {
    pub origin: Origin,
    pub message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.message)
    }
}

/// Returns `"; did you mean X?"` for the candidate closest to `name`, or an empty string if none is close.
pub fn format_suggestion(name: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    find_closest_name(name, candidates).map_or_default(|nearest| format!("; did you mean {nearest}?"))
}

/// Returns the candidate with the least edit distance from `name`, if any is close but not equal.
pub fn find_closest_name(name: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
    // Edit distance takes quadratic time, and a longer name is not a typo.
    if name.len() > 80 {
        return None;
    }
    let name = name.to_ascii_lowercase();
    let max_distance = (name.len() / 4).min(3);
    candidates
        .into_iter()
        .filter(|candidate| candidate.as_ref().len().abs_diff(name.len()) <= max_distance)
        .map(|candidate| (strsim::osa_distance(&name, &candidate.as_ref().to_ascii_lowercase()), candidate))
        .filter(|(distance, _)| (1..=max_distance).contains(distance))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, nearest)| nearest.as_ref().to_owned())
}
