//! The startd's outgoing connections to the negotiator and the schedds.

use std::collections::HashMap;

use kuntur_client::HttpTransport;
use kuntur_protocol::DaemonAddress;
use kuntur_protocol::messages::{CLAIMS_LINK, InlineArchive, STARTD_LINK, StartdToNegotiator, StartdToSchedd};
use kuntur_server::link::{Links, maintain_link, maintain_link_and_report};

use super::input::{EventSender, Input};
use super::schedd_addresses::ScheddAddresses;
use super::task::Task;
use super::transfer_client::TransferClient;
use crate::Event;

/// The negotiator's key in [`Connections::negotiator`], and its name in log messages.
pub const NEGOTIATOR: &str = "the negotiator";

pub struct Connections {
    pub negotiator: Links<StartdToNegotiator>,
    pub schedds: Links<StartdToSchedd>,
    pub schedd_addresses: ScheddAddresses,
    /// The task that maintains the link with each schedd, by name.
    schedd_tasks: HashMap<String, Task>,
    transport: HttpTransport,
    event_sender: EventSender,
}

impl Connections {
    pub fn new(schedd_addresses: ScheddAddresses, event_sender: EventSender) -> Connections {
        Connections {
            negotiator: Links::default(),
            schedds: Links::default(),
            schedd_addresses,
            schedd_tasks: HashMap::new(),
            transport: HttpTransport::default(),
            event_sender,
        }
    }

    /// Maintains a link with the negotiator until the returned task is dropped.
    pub fn connect_to_negotiator(&self, get_addresses: impl Fn() -> Vec<DaemonAddress> + Send + 'static) -> Task {
        let event_sender = self.event_sender.clone();
        let deliver = move |notification| event_sender.send(Input::Negotiator(notification));
        Task::spawn(maintain_link(NEGOTIATOR.to_owned(), get_addresses, STARTD_LINK, deliver))
    }

    /// Maintains a link with `schedd`, replacing any previous one.
    pub fn connect_to_schedd(&mut self, schedd: String) {
        let schedd_addresses = self.schedd_addresses.clone();
        let name = schedd.clone();
        let get_addresses = move || Vec::from_iter(schedd_addresses.get_address(&name));

        let event_sender = self.event_sender.clone();
        let deliver = move |notification| event_sender.send(Input::Schedd(notification));

        let event_sender = self.event_sender.clone();
        let name = schedd.clone();
        let report_unreachable =
            move |reason: &str| event_sender.send_event(Event::Unreachable(name.clone(), reason.into()));

        let link = maintain_link_and_report(schedd.clone(), get_addresses, CLAIMS_LINK, deliver, report_unreachable);
        self.schedd_tasks.insert(schedd, Task::spawn(link));
    }

    pub fn disconnect_from_schedd(&mut self, schedd: &str) {
        self.schedd_tasks.remove(schedd);
    }

    pub fn create_transfer_client(&self, schedd: String, inputs: Option<InlineArchive>) -> TransferClient {
        TransferClient {
            schedd,
            schedd_addresses: self.schedd_addresses.clone(),
            transport: self.transport.clone(),
            inputs,
        }
    }
}
