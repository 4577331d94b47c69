//! The errors of parsing and validating a job's attributes.

use kuntur_classad::Name;

use crate::Gang;
use crate::affinity::{MAX_IDENTIFIER_BYTES, MAX_ITEM_COUNT};
use crate::attr::MAX_LITERAL_BYTES;

/// Why an attribute of a job ad is invalid.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum JobAdError {
    /// Adds the attribute's name to an error about part of its value.
    #[error("{attribute}: {error}")]
    InAttribute { attribute: Name, error: Box<JobAdError> },
    #[error("{0} must be a literal of at most {MAX_LITERAL_BYTES} bytes, not an expression")]
    NotShortLiteral(Name),
    #[error("{0} must be a string")]
    NotString(Name),
    #[error("{0} must be a positive integer, in seconds")]
    InvalidDuration(Name),
    #[error("{attribute} must be one of the strings {keywords:?}")]
    UnknownKeyword { attribute: Name, keywords: &'static [&'static str] },

    #[error(
        "{0:?} is not a label: use up to {MAX_IDENTIFIER_BYTES} of A-Z, 0-9, `-`, `_` and `.`, with commas between labels"
    )]
    InvalidLabel(String),
    #[error("in {rule:?}, a machine's attribute must follow the label, as in {example}")]
    InvalidTopologyKey { rule: String, example: String },
    #[error("in {0:?}, the skew must be a positive integer")]
    InvalidSkew(String),
    #[error("{0:?} is not a label, or a label and an attribute such as db:Rack")]
    InvalidAffinityRule(String),
    #[error("a job may have {MAX_ITEM_COUNT} labels, and {MAX_ITEM_COUNT} rules about labels")]
    TooManyAffinityItems,

    #[error("a parallel job's {0} must be a number from 1 to {max}", max = Gang::MAX_MEMBERS)]
    InvalidGangSize(Name),
    #[error("the gang's minimum size, {min_size}, exceeds its maximum size, {max_size}")]
    MinSizeExceedsMax { min_size: u32, max_size: u32 },
    #[error("no size from {min_size} to {max_size} can be made of {members_per_host} members on each host")]
    IndivisibleGangSize { min_size: u32, max_size: u32, members_per_host: u32 },
    #[error("the allocation rule {0:?} is not fill_up, round_robin, one_host or a number of members per host")]
    UnknownAllocationRule(String),
    #[error("waiting for a replacement needs the allocation rule fill_up or round_robin")]
    ReplacementNotSupported,
}

impl JobAdError {
    pub(crate) fn in_attribute(self, attribute: &Name) -> JobAdError {
        JobAdError::InAttribute { attribute: attribute.clone(), error: Box::new(self) }
    }
}

/// Lets `?` propagate the error from a function that returns a message for the user.
impl From<JobAdError> for String {
    fn from(error: JobAdError) -> String {
        error.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a job id such as 12.0")]
pub struct ParseJobIdError(pub(crate) String);
