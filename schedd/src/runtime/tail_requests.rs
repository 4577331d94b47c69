//! Tracks the `tail` requests that have been forwarded to startds.

use std::collections::HashMap;

use kuntur_model::transfer::StreamChunk;
use kuntur_protocol::ApiError;
use kuntur_protocol::api::TailRequest;
use kuntur_protocol::credentials::Identity;
use kuntur_protocol::messages::ScheddToStartd;
use tokio::sync::oneshot;

use crate::Schedd;

pub(super) type TailResponseSender = oneshot::Sender<Result<Option<StreamChunk>, ApiError>>;

#[derive(Default)]
pub(super) struct TailRequests {
    last_request_id: u64,
    /// By startd name and request id, so that only that startd can respond.
    pending: HashMap<(String, u64), TailResponseSender>,
}

impl TailRequests {
    /// Returns the startd that runs the job and the message to send it. On an error, responds at once and returns
    /// `None`.
    pub fn register_request(
        &mut self,
        schedd: &Schedd,
        caller: &Identity,
        tail: TailRequest,
        response_sender: TailResponseSender,
    ) -> Option<(String, ScheddToStartd)> {
        self.pending.retain(|_, response_sender| !response_sender.is_closed());
        match schedd.locate_run(caller, tail.job) {
            Ok((startd, claim)) => {
                self.last_request_id += 1;
                self.pending.insert((startd.clone(), self.last_request_id), response_sender);
                Some((
                    startd,
                    ScheddToStartd::Tail {
                        request_id: self.last_request_id,
                        claim,
                        stream: tail.stream,
                        range: tail.range,
                    },
                ))
            }
            Err(error) => response_sender.send(Err(error)).ok().and(None),
        }
    }

    pub fn complete_request(&mut self, startd: String, request_id: u64, result: Result<Option<StreamChunk>, String>) {
        if let Some(response_sender) = self.pending.remove(&(startd, request_id)) {
            drop(response_sender.send(result.map_err(ApiError::BadRequest)));
        }
    }
}
