//! The messages that tasks send to the event loop.

use kuntur_classad::Ad;
use kuntur_model::ClaimId;
use kuntur_protocol::messages::{
    InlineArchive, NegotiatorToStartd, ResourceUsage, RunOutcome, ScheddToStartd, StartdToNegotiator, StartdToSchedd,
};
use kuntur_server::link::LinkNotification;
use tokio::sync::mpsc;

use super::container_runtimes::ContainerRuntimes;
use super::resource_monitor::ResourceMonitor;
use super::starter_process::Starter;
use crate::{Event, Measurements};

pub enum Input {
    Event(Event),
    Negotiator(LinkNotification<NegotiatorToStartd, StartdToNegotiator>),
    Schedd(LinkNotification<ScheddToStartd, StartdToSchedd>),
    Measured(Box<ResourceMonitor>, Measurements),
    /// The container runtimes that passed their probes, and the slot attributes that describe them.
    Probed(ContainerRuntimes, Ad),
    Ended {
        claim: ClaimId,
        outcome: RunOutcome,
        usage: ResourceUsage,
        /// The outputs, if they have not been uploaded.
        outputs: Option<InlineArchive>,
        starter: Option<Box<Starter>>,
    },
}

#[derive(Clone)]
pub struct EventSender(mpsc::UnboundedSender<Input>);

impl EventSender {
    pub fn channel() -> (EventSender, mpsc::UnboundedReceiver<Input>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (EventSender(sender), receiver)
    }

    /// Discards `input` if the event loop has stopped.
    pub fn send(&self, input: Input) {
        let _ = self.0.send(input);
    }

    pub fn send_event(&self, event: Event) {
        self.send(Input::Event(event));
    }
}
