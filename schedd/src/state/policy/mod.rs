//! Job policy: periodic and on-exit expressions, and when they are evaluated.

pub mod periodic;
pub mod rules;
pub mod schedule;
