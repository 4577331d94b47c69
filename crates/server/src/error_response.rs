//! The HTTP response for a failed request.

use axum::Extension;
use axum::response::{IntoResponse, Response};
use kuntur_protocol::ApiError;

/// Converts `error` to a response. The error is also attached as an extension, so that the server can log it.
pub fn to_error_response(error: ApiError) -> Response {
    (error.status(), Extension(error.clone()), error.to_string()).into_response()
}
