//! The reasons for which a machine rejects a match.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("PREEMPT would evict the job immediately on {slot}")]
    WouldPreempt { slot: String },
    /// `error` starts with the schedd's name or address.
    #[error("{startd} cannot reach the schedd {error}")]
    ScheddUnreachable { startd: String, error: String },
    /// A reason that no code depends on. It is serialized as a plain string.
    #[error("{0}")]
    #[serde(untagged)]
    Other(String),
}

impl Refusal {
    pub const WOULD_PREEMPT_CODE: &str = "preempt";
    pub const SCHEDD_UNREACHABLE_CODE: &str = "schedd-unreachable";

    /// Returns the value of the `RefusalCode` attribute.
    pub fn code(&self) -> &'static str {
        match self {
            Refusal::WouldPreempt { .. } => Refusal::WOULD_PREEMPT_CODE,
            Refusal::ScheddUnreachable { .. } => Refusal::SCHEDD_UNREACHABLE_CODE,
            Refusal::Other(_) => "other",
        }
    }
}

impl From<String> for Refusal {
    fn from(message: String) -> Refusal {
        Refusal::Other(message)
    }
}

impl From<&str> for Refusal {
    fn from(message: &str) -> Refusal {
        Refusal::Other(message.to_owned())
    }
}
