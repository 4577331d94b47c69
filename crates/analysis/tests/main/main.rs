//! Tests of explanations, replays, rebalancing and policy comparisons.

mod explain;
mod fair_share;
mod rebalance;
mod replay;
mod snapshot_files;
mod what_if;
