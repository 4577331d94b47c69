//! The response to a query: a JSON array of complete ads, or [`AD_LINES_MEDIA_TYPE`] if the client accepts it.

use std::sync::Arc;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use kuntur_classad::{Ad, Format};
use kuntur_model::inline_environment;
use kuntur_protocol::ad_stream::{AD_LINES_MEDIA_TYPE, Line};
use tokio::sync::mpsc;

const CHUNK_BYTES: usize = 64 << 10;

/// A lazily produced query response.
pub struct AdStream(Box<Producer>);

type Producer = dyn FnOnce(&mut AdSink) -> anyhow::Result<()> + Send;

/// `produce` runs on a dedicated thread, so that a slow reader or an expensive constraint delays no other request.
pub fn stream_ads(produce: impl FnOnce(&mut AdSink) -> anyhow::Result<()> + Send + 'static) -> AdStream {
    AdStream(Box::new(produce))
}

impl AdStream {
    pub fn from_ads(ads: Vec<Ad>) -> AdStream {
        stream_ads(move |sink| {
            for ad in &ads {
                if !sink.send(Some(ad)) {
                    break;
                }
            }
            Ok(())
        })
    }

    pub(super) fn build_response(self, request_headers: &HeaderMap) -> Response {
        let (media_type, encoder) = match request_headers.get(ACCEPT) {
            Some(accepted) if accepted == AD_LINES_MEDIA_TYPE => (AD_LINES_MEDIA_TYPE, Encoder::Lines { base: None }),
            _ => ("application/json", Encoder::Array { is_open: false }),
        };
        let (chunks, mut receiver) = mpsc::channel(4);
        let produce_body = move || {
            let mut sink = AdSink { chunks, chunk: Vec::new(), encoder };
            let outcome = self.0(&mut sink);
            sink.encoder.write_end(outcome, &mut sink.chunk);
            drop(sink.chunks.blocking_send(sink.chunk));
        };
        // Stalled readers would exhaust the runtime's blocking pool. If the thread cannot be spawned, the response is
        // truncated.
        drop(std::thread::Builder::new().spawn(produce_body));
        let chunks =
            futures_util::stream::poll_fn(move |task| receiver.poll_recv(task).map(|next| next.map(Ok::<_, !>)));
        ([(CONTENT_TYPE, media_type)], Body::from_stream(chunks)).into_response()
    }
}

pub struct AdSink {
    chunks: mpsc::Sender<Vec<u8>>,
    chunk: Vec<u8>,
    encoder: Encoder,
}

impl AdSink {
    /// Sends `ad` unless it is `None`, and returns false if the client has disconnected. Call it for every ad that is
    /// examined, so that a scan that selects nothing also stops on disconnection.
    pub fn send(&mut self, ad: Option<&Ad>) -> bool {
        if let Some(ad) = ad {
            self.encoder.write_ad(ad, &mut self.chunk);
        }
        if self.chunk.len() >= CHUNK_BYTES {
            _ = self.chunks.blocking_send(std::mem::take(&mut self.chunk));
        }
        !self.chunks.is_closed()
    }
}

enum Encoder {
    Array { is_open: bool },
    Lines { base: Option<Arc<Ad>> },
}

impl Encoder {
    fn write_ad(&mut self, ad: &Ad, output: &mut Vec<u8>) {
        match self {
            Encoder::Array { is_open } => {
                output.push(if std::mem::replace(is_open, true) { b',' } else { b'[' });
                Format::Json.write_ad(output, &inline_environment(ad)).expect("writing to memory does not fail");
            }
            Encoder::Lines { base: last_base } => {
                let (base, layer) = split_into_layers(ad, last_base.as_ref());
                if !last_base.replace(base.clone()).is_some_and(|last_base| Arc::ptr_eq(&last_base, &base)) {
                    Line::Base(base).write(output);
                }
                Line::Layer(layer).write(output);
            }
        }
    }

    /// After a failure the array is left unterminated, so that it cannot be parsed as a complete result.
    fn write_end(&self, outcome: anyhow::Result<()>, output: &mut Vec<u8>) {
        match (self, outcome) {
            (Encoder::Array { is_open: true }, Ok(())) => output.extend(b"]\n"),
            (Encoder::Array { is_open: false }, Ok(())) => output.extend(b"[]\n"),
            (Encoder::Array { .. }, Err(error)) => output.extend(format!("failed: {error:#}\n").bytes()),
            (Encoder::Lines { .. }, Ok(())) => Line::End.write(output),
            (Encoder::Lines { .. }, Err(error)) => Line::Failed(format!("{error:#}")).write(output),
        }
    }
}

/// Returns the base and the top layer of `ad`. An ad without a base is encoded as a diff against `last_base` if at most
/// half of its attributes differ.
fn split_into_layers(ad: &Ad, last_base: Option<&Arc<Ad>>) -> (Arc<Ad>, Ad) {
    if let Some(base) = ad.base() {
        return (base.clone(), ad.own_ad());
    }
    let diff_against = |last_base: &Arc<Ad>| {
        let changes = ad.own().zip(last_base.own()).filter(|((_, new), (_, old))| new != old);
        let changes: Ad = changes.map(|((name, new), _)| (name, new.clone())).collect();
        (changes.len() <= ad.len() / 2).then(|| (last_base.clone(), changes))
    };
    let similar_base = last_base.filter(|last_base| last_base.base().is_none() && last_base.has_same_names(ad));
    similar_base.and_then(diff_against).unwrap_or_else(|| (Arc::new(ad.clone()), Ad::new()))
}
