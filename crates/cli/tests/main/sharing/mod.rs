//! Shared pools on loopback, with a directory for each host. They need root, to switch Unix users and mount file
//! systems.

mod certificates;
mod client;
mod dashboard;
mod failover;
mod faults;
mod fixture;
mod joining;
mod monitoring;
mod name_flag;
mod network;
mod owners;
mod rebalancing;
mod routes;
mod scripts;
mod storage;
mod upgrades;
mod users;
