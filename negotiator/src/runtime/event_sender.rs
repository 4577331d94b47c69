//! The channel to the event loop's thread.

use std::sync::{Arc, mpsc};

use kuntur_protocol::ApiError;
use kuntur_protocol::messages::{NegotiatorToSchedd, NegotiatorToStartd, ScheddToNegotiator, StartdToNegotiator};
use kuntur_server::link::LinkNotification;
use tokio::sync::{Notify, oneshot};

use super::dashboard::DashboardState;
use super::event_loop::EventLoop;

pub enum Input {
    Startd(LinkNotification<StartdToNegotiator, NegotiatorToStartd>),
    Schedd(LinkNotification<ScheddToNegotiator, NegotiatorToSchedd>),
    /// Runs on the event loop. The `Reply` that it returns is called with the result of committing the batch.
    Task(Box<dyn FnOnce(&mut EventLoop) -> Reply + Send>),
    /// The leader's lease may have expired.
    LeadershipLost,
    Stop,
}

pub type Reply = Box<dyn FnOnce(Result<(), ApiError>)>;

#[derive(Clone)]
pub struct EventSender {
    sender: mpsc::Sender<Input>,
    /// Notifies the rebalancer that the policy has been reloaded.
    pub reconfigured: Arc<Notify>,
    pub dashboard: Arc<DashboardState>,
}

impl EventSender {
    pub fn new(dashboard: DashboardState) -> (EventSender, mpsc::Receiver<Input>) {
        let (sender, inputs) = mpsc::channel();
        (EventSender { sender, reconfigured: Arc::default(), dashboard: dashboard.into() }, inputs)
    }

    pub fn send(&self, input: Input) {
        drop(self.sender.send(input));
    }

    pub async fn call<T: Send + 'static>(
        self,
        task: impl FnOnce(&mut EventLoop) -> Result<T, String> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (reply, receiver) = oneshot::channel();
        self.send(Input::Task(Box::new(|event_loop| {
            let result = task(event_loop).map_err(ApiError::BadRequest);
            Box::new(|commit_result| drop(reply.send(commit_result.and(result))))
        })));
        receiver.await.map_err(|_| ApiError::stopping())?
    }
}
