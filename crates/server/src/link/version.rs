//! The versions that both ends of a link state in the WebSocket handshake.

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use kuntur_model::version::VERSION;
use kuntur_protocol::messages::PROTOCOL_VERSION;

const PROTOCOL_HEADER: HeaderName = HeaderName::from_static("kuntur-protocol");
const RELEASE_HEADER: HeaderName = HeaderName::from_static("kuntur-version");
/// The protocol of the releases that send neither header.
const IMPLICIT_PROTOCOL_VERSION: u32 = 1;
const MAX_RELEASE_BYTES: usize = 40;

pub fn add_headers(headers: &mut HeaderMap) {
    headers.insert(PROTOCOL_HEADER, PROTOCOL_VERSION.into());
    headers.insert(RELEASE_HEADER, HeaderValue::from_static(VERSION));
}

/// Fails if `headers`, which `peer` sent to `receiver`, state another protocol version than this program's.
pub fn check_headers(headers: &HeaderMap, peer: &str, receiver: &str) -> Result<(), String> {
    let get_text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let protocol = get_text(PROTOCOL_HEADER).and_then(|text| text.parse().ok()).unwrap_or(IMPLICIT_PROTOCOL_VERSION);
    if protocol == PROTOCOL_VERSION {
        return Ok(());
    }
    let release = get_text(RELEASE_HEADER).filter(|release| release.len() <= MAX_RELEASE_BYTES);
    let release = release.map_or_default(|release| format!(" (Kuntur {release})"));
    let older = if protocol < PROTOCOL_VERSION { peer } else { receiver };
    Err(format!(
        "protocol version mismatch: {peer} uses version {protocol}{release}, and {receiver} uses version \
         {PROTOCOL_VERSION} (Kuntur {VERSION}); upgrade {older}"
    ))
}
