//! The messages between daemons.
//!
//! Each pair of daemons uses one link. While a link is open, its messages arrive exactly once and in order. When it
//! breaks, any suffix of them can be lost; the client reconnects and sends a `Hello` with its complete state. So no
//! message is retried within a link, and no state carries over between links.

mod claims;
mod inline_archive;
mod requests;
mod slots;
mod usage;

pub use claims::*;
pub use inline_archive::InlineArchive;
pub use requests::*;
use serde::{Deserialize, Serialize};
pub use slots::*;
pub use usage::*;

/// Both ends of a link must have the same version. Increment it in a release whose daemons cannot exchange every
/// message with those of the previous release.
pub const PROTOCOL_VERSION: u32 = 2;

/// An event on the link with one peer, as a state machine receives it.
#[derive(Clone, Debug, PartialEq)]
pub enum LinkEvent<Message> {
    /// Replaces any link that was open with this peer.
    Opened,
    Received(Message),
    Closed,
}

/// Correlates a command from the negotiator with its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u64);

/// A daemon's notices if a command succeeded, or its error message.
pub type CommandResult = Result<Vec<String>, String>;
