//! Identifiers of claims and runs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::JobId;

/// The id of a match, and of the claim that it becomes. It is not secret; the ticket is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimId(pub u64);

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// One execution attempt of a job. At most one run of a job is current, and only its result is accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub job: JobId,
    pub attempt: u32,
}
