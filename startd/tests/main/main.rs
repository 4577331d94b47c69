//! Scenario tests of the state machine.

mod availability;
mod claims;
mod devices;
mod fixture;
mod layouts;
mod owner_policy;
mod preemption;
mod prefetch;
mod usage;
