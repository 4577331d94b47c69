//! Decodes a streamed query response into ads.

use anyhow::anyhow;
use kuntur_classad::Ad;
use kuntur_protocol::Daemon;
use kuntur_protocol::ad_stream::Line;

use crate::ClientError;

/// Calls `visit` for each ad in the `response` of `daemon` as it arrives.
pub(crate) async fn receive_ads<E: From<ClientError>>(
    daemon: Daemon,
    mut response: reqwest::Response,
    mut visit: impl FnMut(Ad) -> Result<(), E>,
) -> Result<(), E> {
    let mut buffer = Vec::new();
    let mut base = None;
    while let Some(chunk) = response.chunk().await.map_err(|error| ClientError::invalid_response(daemon, error))? {
        let previous_length = buffer.len();
        buffer.extend_from_slice(&chunk);
        let Some(last_newline) = chunk.iter().rposition(|byte| *byte == b'\n') else { continue };
        let complete_lines = buffer.drain(..=previous_length + last_newline);
        for line in serde_json::Deserializer::from_slice(complete_lines.as_slice()).into_iter() {
            match line.map_err(|error| ClientError::invalid_response(daemon, error))? {
                Line::Base(ad) => base = Some(ad),
                Line::Layer(ad) => {
                    let create_error =
                        || ClientError::invalid_response(daemon, anyhow!("a layer precedes its base ad"));
                    visit(ad.with_base(base.clone().ok_or_else(create_error)?))?;
                }
                Line::Failed(reason) => return Err(ClientError::QueryFailed(reason).into()),
                Line::End => return Ok(()),
            }
        }
    }
    Err(ClientError::invalid_response(daemon, anyhow!("it is truncated")).into())
}
