//! A deterministic simulation of a whole pool: the daemons' real state machines and stores, on a simulated clock and
//! network.
//!
//! - [`Simulation`] runs the pool, and accepts commands and injected faults. The same seed and calls give the same
//!   result.
//! - `hosts` simulates the daemons' runtimes and the jobs' processes, and `network` their connections.
//! - `audit` checks the pool's invariants, and panics if one is violated.

mod audit;
mod environment;
mod event_queue;
mod hosts;
mod network;
mod simulation;

pub use audit::{GangNode, GlobalJobId, RunEnd, RunRecord, ShareOutcome};
pub use hosts::{EXIT_DELAY_SECONDS, Host, RUN_SECONDS, ShutdownMode};
pub use simulation::{PoolSpec, Simulation};
