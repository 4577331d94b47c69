//! The startd: slots, the machine owner's policy and job execution.
//!
//! - [`Startd`] is the state machine. It takes events and the time, and returns effects.
//! - [`serve`] is its runtime, which owns the connections, the starters and the clock.
//! - [`starter_main`] is a starter: a process that runs one job at a time and cleans up after it.

mod cron_job;
mod description;
mod launch_policy;
mod limits;
mod machine;
mod proxy;
mod runtime;
mod starter;
mod state;

pub use machine::{Confinement, Machine};
pub use runtime::local::serve_local;
pub use runtime::{RestartRequested, check_config, restore_open_file_limit, serve};
pub use starter::starter_main;
pub use state::{Effect, Event, GpuMeasurement, JobMeasurement, Measurements, Startd};
