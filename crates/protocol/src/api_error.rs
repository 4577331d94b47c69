//! The error responses of the HTTP API. Each has a message for the user.

use http::StatusCode;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    BadRequest(String),
    /// The caller has no valid credential.
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    PayloadTooLarge(String),
    #[error("{0}")]
    TooManyRequests(String),
    /// The request is valid, but the daemon is stopping or its disk is failing.
    #[error("{0}")]
    Unavailable(String),
    /// The request had no effect, and should be sent to another manager.
    #[error("{0}")]
    NotLeader(String),
}

type Constructor = fn(String) -> ApiError;

impl ApiError {
    /// Each variant's constructor, and its description in the OpenAPI document.
    pub const VARIANTS: [(Constructor, &str); 7] = [
        (ApiError::BadRequest, "The request is malformed or invalid."),
        (ApiError::Unauthorized, "The token is missing, invalid, expired or revoked."),
        (ApiError::Forbidden, "The caller lacks the required permission."),
        (ApiError::PayloadTooLarge, "The request is too large, or has too many jobs."),
        (ApiError::TooManyRequests, "The caller has too many requests or connections, and can try again shortly."),
        (ApiError::Unavailable, "The daemon is stopping, its disk is failing, or a machine does not respond."),
        (ApiError::NotLeader, "The request had no effect, and should be sent to another manager."),
    ];

    pub fn stopping() -> ApiError {
        ApiError::Unavailable("the daemon is stopping".into())
    }

    /// Returns true if the daemon logs this error.
    pub fn is_rejection(&self) -> bool {
        matches!(
            self,
            ApiError::Unauthorized(_)
                | ApiError::Forbidden(_)
                | ApiError::PayloadTooLarge(_)
                | ApiError::TooManyRequests(_)
        )
    }

    /// Converts an HTTP error response. An unknown `status` becomes `BadRequest`.
    pub fn from_response(status: StatusCode, text: String) -> ApiError {
        let mut constructors = ApiError::VARIANTS.into_iter().map(|(constructor, _)| constructor);
        let constructor = constructors.find(|constructor| constructor(String::new()).status() == status);
        constructor.unwrap_or(ApiError::BadRequest)(text)
    }

    pub fn status(&self) -> StatusCode {
        match self {
            ApiError::BadRequest(_) => StatusCode::BAD_REQUEST,
            ApiError::Unauthorized(_) => StatusCode::UNAUTHORIZED,
            ApiError::Forbidden(_) => StatusCode::FORBIDDEN,
            ApiError::PayloadTooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            ApiError::TooManyRequests(_) => StatusCode::TOO_MANY_REQUESTS,
            ApiError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            ApiError::NotLeader(_) => StatusCode::MISDIRECTED_REQUEST,
        }
    }
}
