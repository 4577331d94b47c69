//! Submitters' accounts: the group of `nice_user` jobs, and an administrator's changes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The accounting group of jobs with `nice_user = true`.
pub const NICE_GROUP: &str = "nice-user";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum AccountEdit {
    /// From 1 to 1e12.
    Factor(f64),
    /// From 0.5 to 1e12.
    RealPriority(f64),
    /// Resets the accumulated usage and the real priority.
    ResetUsage,
    Floor(f64),
    Ceiling(Option<f64>),
    /// The accumulated usage, in slot weight times seconds.
    WeightedUsage(f64),
    /// The accumulated usage, in slots times seconds.
    UnweightedUsage(f64),
    /// The Unix time of the first usage.
    FirstUsed(i64),
    /// The Unix time of the last usage.
    LastUsed(i64),
    /// Deletes the account.
    Delete,
}
