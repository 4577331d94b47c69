//! Tests of the matchmaker through its public API.

mod backlog;
mod equivalence;
mod evaluation_budget;
mod gangs;
mod placement;
mod presets;
mod reference;
mod rules;
mod victims;
