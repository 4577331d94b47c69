//! The errors for invalid requests and account settings.

use kuntur_model::JobId;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InputError {
    #[error("job {0} has no Owner")]
    NoOwner(JobId),
    #[error("{0} has no account")]
    NoAccount(String),
    #[error("{description} must be at least 0, not {value}")]
    Negative { description: &'static str, value: f64 },
    #[error("{description} must be from {min} to {max:e}, not {value:?}")]
    OutOfRange { description: String, value: f64, min: f64, max: f64 },
}
