//! Simulated links between hosts. An open link delivers each message once and in order. A broken link loses the last
//! messages in each direction, each end detects the failure independently, and the connecting host reconnects.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use fastrand::Rng;
use kuntur_protocol::messages::LinkEvent;

use crate::Host;
use crate::event_queue::{EventQueue, SimulationEvent};

/// The maximum time that a real link takes to detect a failure.
const MAX_DETECTION_DELAY: Duration = Duration::from_secs(90);
const MIN_DELAY: Duration = Duration::from_micros(100);

pub type UntypedLinkEvent = LinkEvent<Box<dyn Any>>;
/// A source and a destination. For a link, the source is the connecting host.
type Route = (Host, Host);
type LinkId = usize;

pub enum NetworkEvent {
    Delivery(LinkId, Route, UntypedLinkEvent),
    /// A partition may have ended.
    PartitionEnd,
}

struct Link {
    route: Route,
    /// For a broken link, the last times at which a message reaches the connecting host and the listening host.
    delivery_cutoff: Option<[Duration; 2]>,
}

struct Connector {
    /// `None` if the address is resolved on each attempt.
    address: Option<String>,
    link: Option<LinkId>,
}

pub struct Network {
    rng: Rng,
    pub max_delay: Duration,
    links: Vec<Link>,
    /// The link that each host considers open to each peer.
    open_links: BTreeMap<Route, LinkId>,
    connectors: BTreeMap<Route, Connector>,
    addresses: BTreeMap<Host, String>,
    last_arrival: BTreeMap<Route, Duration>,
    partitioned_until: BTreeMap<Route, Duration>,
}

/// Restores the message type of `event`.
pub fn downcast_event<Message: 'static>(event: UntypedLinkEvent) -> LinkEvent<Message> {
    match event {
        LinkEvent::Opened => LinkEvent::Opened,
        LinkEvent::Received(message) => {
            LinkEvent::Received(*message.downcast().expect("the message has the peer's type"))
        }
        LinkEvent::Closed => LinkEvent::Closed,
    }
}

impl Network {
    pub fn new(rng: Rng) -> Network {
        Network {
            rng,
            max_delay: Duration::from_millis(1),
            links: Vec::new(),
            open_links: BTreeMap::new(),
            connectors: BTreeMap::new(),
            addresses: BTreeMap::new(),
            last_arrival: BTreeMap::new(),
            partitioned_until: BTreeMap::new(),
        }
    }

    pub fn listen(&mut self, host: Host, address: String, event_queue: &mut EventQueue) {
        self.addresses.insert(host, address);
        self.open_pending_links(event_queue);
    }

    /// Keeps a link open on `route`, replacing any existing one.
    pub fn connect(&mut self, route: Route, address: Option<String>, event_queue: &mut EventQueue) {
        self.disconnect(route, event_queue);
        self.connectors.insert(route, Connector { address, link: None });
        self.open_pending_links(event_queue);
    }

    pub fn disconnect(&mut self, route: Route, event_queue: &mut EventQueue) {
        if let Some(link) = self.connectors.remove(&route).and_then(|connector| connector.link) {
            self.break_link(link, Duration::ZERO, event_queue);
        }
    }

    /// Sends `message` on `route`. It is dropped if no link is open.
    pub fn send(&mut self, route: Route, message: impl Any + Debug, event_queue: &mut EventQueue) {
        if let Some(link) = self.open_links.get(&route).copied() {
            tracing::trace!("{:.4?} {} to {}: {message:?}", event_queue.now(), route.0, route.1);
            self.schedule_delivery(link, route, LinkEvent::Received(Box::new(message)), event_queue);
        }
    }

    /// Breaks the links between two hosts, and prevents new ones for `duration`.
    pub fn partition(&mut self, (left, right): Route, duration: Duration, event_queue: &mut EventQueue) {
        for route in [(left, right), (right, left)] {
            let until = self.partitioned_until.entry(route).or_default();
            *until = (event_queue.now() + duration).max(*until);
            self.break_links(|link| link == route, event_queue);
        }
        event_queue.schedule(event_queue.now() + duration, SimulationEvent::Network(NetworkEvent::PartitionEnd));
    }

    /// Removes a stopped `host` and breaks its links.
    pub fn remove_host(&mut self, host: Host, event_queue: &mut EventQueue) {
        self.addresses.remove(&host);
        self.connectors.retain(|(connector, _), _| *connector != host);
        self.open_links.retain(|(end, _), _| *end != host);
        self.break_links(|(connector, listener)| host == connector || host == listener, event_queue);
        for link in &mut self.links {
            let ends = link.delivery_cutoff.iter_mut().flatten().zip([link.route.0, link.route.1]);
            for (delivery_cutoff, _) in ends.filter(|(_, end)| *end == host) {
                *delivery_cutoff = Duration::ZERO;
            }
        }
    }

    /// Returns the route and link event to deliver, or `None` if it was lost or its link has been replaced.
    pub fn deliver(
        &mut self,
        network_event: NetworkEvent,
        event_queue: &mut EventQueue,
    ) -> Option<(Route, UntypedLinkEvent)> {
        let NetworkEvent::Delivery(id, (from, to), event) = network_event else {
            self.open_pending_links(event_queue);
            return None;
        };
        let link = &self.links[id];
        let is_current = self.open_links.get(&(to, from)) == Some(&id);
        let is_lost =
            link.delivery_cutoff.is_some_and(|after| event_queue.now() > after[usize::from(to == link.route.1)]);
        let is_delivered = match event {
            LinkEvent::Opened if !is_lost => self.open_links.insert((to, from), id) != Some(id),
            LinkEvent::Closed => {
                self.connectors.get_mut(&(to, from)).and_then(|connector| connector.link.take_if(|link| *link == id));
                self.open_pending_links(event_queue);
                is_current && self.open_links.remove(&(to, from)).is_some()
            }
            _ => is_current && !is_lost,
        };
        is_delivered.then_some(((from, to), event))
    }

    /// Opens a link for each connector that has none and can reach its peer.
    fn open_pending_links(&mut self, event_queue: &mut EventQueue) {
        let mut opened = Vec::new();
        for (route, connector) in self.connectors.iter_mut().filter(|(_, connector)| connector.link.is_none()) {
            let is_target = |address: &String| connector.address.as_ref().is_none_or(|target| target == address);
            let is_partitioned = self.partitioned_until.get(route).is_some_and(|until| event_queue.now() < *until);
            if self.addresses.get(&route.1).is_some_and(is_target) && !is_partitioned {
                opened.push((*connector.link.insert(self.links.len()), *route));
                self.links.push(Link { route: *route, delivery_cutoff: None });
            }
        }
        for (link, (connector, listener)) in opened {
            self.schedule_delivery(link, (connector, listener), LinkEvent::Opened, event_queue);
            self.schedule_delivery(link, (listener, connector), LinkEvent::Opened, event_queue);
        }
    }

    fn schedule_delivery(&mut self, link: LinkId, route: Route, event: UntypedLinkEvent, event_queue: &mut EventQueue) {
        let time = event_queue.now() + MIN_DELAY + self.sample_delay(self.max_delay);
        let last = self.last_arrival.entry(route).or_default();
        *last = time.max(*last);
        event_queue.schedule(*last, SimulationEvent::Network(NetworkEvent::Delivery(link, route, event)));
    }

    fn break_links(&mut self, is_selected: impl Fn(Route) -> bool, event_queue: &mut EventQueue) {
        for link in 0..self.links.len() {
            if is_selected(self.links[link].route) {
                self.break_link(link, MAX_DETECTION_DELAY, event_queue);
            }
        }
    }

    fn break_link(&mut self, link: LinkId, max_detection_delay: Duration, event_queue: &mut EventQueue) {
        let Link { route: (connector, listener), delivery_cutoff: None } = self.links[link] else { return };
        let delivery_cutoff = [(listener, connector), (connector, listener)].map(|route| {
            let delivery_cutoff = event_queue.now() + self.sample_delay(self.max_delay);
            let detection_delay = if self.rng.bool() { self.sample_delay(max_detection_delay) } else { Duration::ZERO };
            event_queue.schedule(
                delivery_cutoff + detection_delay,
                SimulationEvent::Network(NetworkEvent::Delivery(link, route, LinkEvent::Closed)),
            );
            delivery_cutoff
        });
        self.links[link].delivery_cutoff = Some(delivery_cutoff);
    }

    /// Returns a random delay of up to `max_delay`, skewed towards zero.
    pub fn sample_delay(&mut self, max_delay: Duration) -> Duration {
        max_delay.mul_f64(self.rng.f64().powi(3))
    }
}
