//! The negotiator daemon: the collector of slot ads, the life cycle of matches, tokens, and their store.
//!
//! - [`Negotiator`] is the state machine. It feeds the matchmaker from the pool's daemons.
//! - [`serve`] is its runtime, which owns the sockets, the [`store`] and the clock.

mod runtime;
pub mod state;
pub mod store;
mod tokens;

pub use runtime::{initialize_pool, serve};
pub use state::Negotiator;
pub use store::STORE_FILE;
